#include "reduction.h"

#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "report.h"

/* Both operands of a chunk stay in a core's cache. */
enum { CHUNK_BYTES = 128 << 10, ALIGNMENT = 16 };

predefined_op_t predefined_ops[PREDEFINED_OPS];

#define BIT(group) (1U << GROUP_##group)

void reductions_open(void)
{
    unsigned c_integers = BIT(SIGNED) | BIT(UNSIGNED);
    unsigned ordered = c_integers | BIT(FORTRAN_INTEGER) | BIT(FLOAT);
    unsigned logical = c_integers | BIT(BOOL) | BIT(FORTRAN_LOGICAL);
    unsigned bitwise = c_integers | BIT(FORTRAN_INTEGER) | BIT(BYTE);
    const predefined_op_t ops[PREDEFINED_OPS] = {{MPI_SUM, TUTTI_SUM, ordered | BIT(COMPLEX)},
                                                 {MPI_MAX, TUTTI_MAX, ordered},
                                                 {MPI_MIN, TUTTI_MIN, ordered},
                                                 {MPI_PROD, TUTTI_PROD, ordered | BIT(COMPLEX)},
                                                 {MPI_LAND, TUTTI_LAND, logical},
                                                 {MPI_LOR, TUTTI_LOR, logical},
                                                 {MPI_LXOR, TUTTI_LXOR, logical},
                                                 {MPI_BAND, TUTTI_BAND, bitwise},
                                                 {MPI_BOR, TUTTI_BOR, bitwise},
                                                 {MPI_BXOR, TUTTI_BXOR, bitwise},
                                                 {MPI_MAXLOC, TUTTI_CUSTOM, BIT(PAIR)},
                                                 {MPI_MINLOC, TUTTI_CUSTOM, BIT(PAIR)},
                                                 {MPI_REPLACE, TUTTI_CUSTOM, 0},
                                                 {MPI_NO_OP, TUTTI_CUSTOM, 0}};
    memcpy(predefined_ops, ops, sizeof(ops));
}

/* ---- The reducer ---- */

/* An op may assign whole structs, and so touch their extent beyond the bytes that the type lists.
 */
static span_t operand_span(const reduction_t *reduction)
{
    datatype_t whole = reduction->type;
    MPI_Aint end = whole.true_lb + whole.true_extent;
    if (whole.extent > 0) {
        end = whole.lb + whole.extent > end ? whole.lb + whole.extent : end;
        whole.true_lb = whole.lb < whole.true_lb ? whole.lb : whole.true_lb;
    }
    whole.true_extent = end - whole.true_lb;
    return datatype_span(&whole, reduction->chunk);
}

/* The room for one operand, in which its elements are aligned as in the program's own memory. */
static size_t operand_bytes(const reduction_t *reduction)
{
    return (operand_span(reduction).bytes / ALIGNMENT + 2) * ALIGNMENT;
}

static char *operand_at(const reduction_t *reduction, size_t index)
{
    MPI_Aint lowest = operand_span(reduction).lowest;
    return reduction->scratch + index * operand_bytes(reduction) - (lowest & -(MPI_Aint)ALIGNMENT);
}

/* MPI_Reduce_local leaves its result in the right operand. */
static int apply_to_chunk(const reduction_t *reduction, char *out, const char *left,
                          const char *right, size_t count)
{
    const datatype_t *type = &reduction->type;
    char *result = type->is_dense && out != left ? out : operand_at(reduction, 1);
    int error = result == right ? MPI_SUCCESS : datatype_unpack(type, result, count, right);
    if (!error && !type->is_dense) {
        error = datatype_unpack(type, operand_at(reduction, 0), count, left);
        left = operand_at(reduction, 0);
    }
    if (!error)
        error = PMPI_Reduce_local(left, result, (int)count, type->handle, reduction->op);
    return error || result == out ? error : datatype_pack(type, result, count, out);
}

static void apply(void *out, const void *left, const void *right, size_t count, void *arg)
{
    reduction_t *reduction = arg;
    for (size_t done = 0; !reduction->error && done < count; done += reduction->chunk) {
        size_t at = done * reduction->type.size;
        reduction->error = apply_to_chunk(
            reduction, (char *)out + at, (const char *)left + at, (const char *)right + at,
            count - done < reduction->chunk ? count - done : reduction->chunk);
    }
}

void reduction_apply_in_order(reduction_t *reduction, char *out, char *vectors, int vector_count,
                              size_t count)
{
    size_t bytes = count * reduction->type.size;
    for (int i = 1; i < vector_count; i++, vectors += bytes)
        apply(vectors + bytes, vectors, vectors + bytes, count, reduction);
    memcpy(out, vectors, bytes);
}

int reduction_outcome(reduction_t *reduction)
{
    int error = reduction->error;
    reduction->error = MPI_SUCCESS;
    return error_of_mpi(error, "applying the op");
}

/* ---- Choosing ---- */

static int open_custom(reduction_t *reduction, MPI_Op op, size_t count)
{
    const datatype_t *type = &reduction->type;
    int commutative;
    int error = PMPI_Op_commutative(op, &commutative);
    if (error)
        return error_of_mpi(error, "MPI_Op_commutative");
    size_t stride =
        (size_t)labs(type->extent) > type->size ? (size_t)labs(type->extent) : type->size;
    size_t most = CHUNK_BYTES / stride;
    reduction->chunk = count < most ? count : most;
    reduction->chunk += reduction->chunk == 0;
    reduction->tutti_type = TUTTI_UINT8;
    reduction->tutti_op = TUTTI_CUSTOM;
    reduction->reducer = (tutti_reducer_t){apply, reduction, type->size, commutative};
    reduction->op = op;
    reduction->scratch = malloc(2 * operand_bytes(reduction));
    return reduction->scratch ? MPI_SUCCESS : error_no_memory();
}

int reduction_open(reduction_t *reduction, MPI_Op op, MPI_Datatype type, size_t count)
{
    const predefined_op_t *predefined = predefined_op(op);
    if (op == MPI_OP_NULL || !op)
        return error_set(MPI_ERR_OP, "the op is MPI_OP_NULL");
    int error = datatype_describe(type, &reduction->type);
    if (error)
        return error;
    if (reduction->type.size == 0 ||
        (predefined && !(predefined->groups >> reduction->type.group & 1)))
        return leave_to_mpi(LEFT_FOR_REDUCTION);
    if (!reduction_is_native(predefined, &reduction->type))
        return open_custom(reduction, op, count);
    reduction->tutti_type = (tutti_type_t)reduction->type.tutti_type;
    reduction->tutti_op = predefined->tutti_op;
    return MPI_SUCCESS;
}

void reduction_close(reduction_t *reduction)
{
    free(reduction->scratch);
}
