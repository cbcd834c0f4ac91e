#include "elements.h"

#include <stdlib.h>
#include <string.h>

#include "errors.h"

/* ---- Types ---- */

typedef struct {
    tutti_type_t type;
    size_t size;
} type_info_t;

/* By NCCL's numbers, of which an older nccl.h lacks the last. */
static const type_info_t types[] = {
    {TUTTI_INT8, 1},    {TUTTI_UINT8, 1},    {TUTTI_INT32, 4},       {TUTTI_UINT32, 4},
    {TUTTI_INT64, 8},   {TUTTI_UINT64, 8},   {TUTTI_FLOAT16, 2},     {TUTTI_FLOAT32, 4},
    {TUTTI_FLOAT64, 8}, {TUTTI_BFLOAT16, 2}, {TUTTI_FLOAT8_E4M3, 1}, {TUTTI_FLOAT8_E5M2, 1}};

static ncclResult_t check_type(const char *function, ncclDataType_t type)
{
    if ((size_t)type >= COUNT_OF(types))
        return error_refuse("%s: %d is not a type (ncclDataType_t)", function, (int)type);
    return ncclSuccess;
}

ncclResult_t elements_read_type(call_t *call, ncclDataType_t type)
{
    ncclResult_t result = check_type(call->function, type);
    if (result != ncclSuccess)
        return result;
    call->type = types[type].type;
    if (__builtin_mul_overflow(call->count, types[type].size, &call->bytes) || call->bytes >> 48)
        return error_refuse("%s: the count %zu overflows the limit of 2^48 - 1 bytes in a buffer",
                            call->function, call->count);
    return ncclSuccess;
}

/* ---- PreMulSum ----
 *
 * Such an op is a place in its communicator's table, below bits that differ from one table to the
 * next. So one that is given to another communicator is refused. */

enum { PLACE_BITS = 20, MAX_OPS = 1 << PLACE_BITS, TABLE_MARKS = ncclMaxRedOp >> PLACE_BITS };

typedef struct {
    bool is_used;
    int next_free; /* if it is not */
    tutti_type_t type;
    scalar_t scalar;
} place_t;

struct scalars {
    int mark; /* from 1 */
    int capacity, first_free;
    place_t places[];
};

/* NULL if the communicator has no such op. */
static place_t *find_place(ncclComm_t comm, ncclRedOp_t op)
{
    struct scalars *table = comm->scalars;
    int index = (int)(op % MAX_OPS);
    bool is_known =
        table && (int)(op / MAX_OPS) == table->mark && index >= 0 && index < table->capacity;
    return is_known && table->places[index].is_used ? &table->places[index] : NULL;
}

static ncclResult_t refuse_op(const char *function, ncclRedOp_t op)
{
    return error_refuse(
        "%s: %d is neither one of NCCL's ops nor a PreMulSum that this communicator has", function,
        (int)op);
}

ncclResult_t elements_read_op(call_t *call, ncclRedOp_t op)
{
    static const tutti_op_t ops[] = {[ncclSum] = TUTTI_SUM,
                                     [ncclProd] = TUTTI_PROD,
                                     [ncclMax] = TUTTI_MAX,
                                     [ncclMin] = TUTTI_MIN,
                                     [ncclAvg] = TUTTI_AVG};
    if ((size_t)op < COUNT_OF(ops)) {
        bool is_integer = call->type <= TUTTI_UINT64;
        call->op = op == ncclAvg && is_integer ? TUTTI_WRAPPED_AVG : ops[op];
        return ncclSuccess;
    }
    const place_t *place = find_place(call->comm, op);
    if (!place)
        return refuse_op(call->function, op);
    if (place->type != call->type)
        return error_refuse("%s: the PreMulSum was made for another type", call->function);
    call->op = TUTTI_SCALED_SUM;
    call->scalar = place->scalar;
    return ncclSuccess;
}

static ncclResult_t make_room(const char *function, ncclComm_t comm)
{
    static atomic_uint tables_so_far;
    struct scalars *table = comm->scalars;
    int old_capacity = table ? table->capacity : 0;
    if (table && table->first_free < old_capacity)
        return ncclSuccess;
    if (old_capacity == MAX_OPS)
        return error_set(ncclInvalidUsage,
                         "%s: the communicator has %d ops, which is the limit; "
                         "give those that are done to ncclRedOpDestroy",
                         function, MAX_OPS);
    int capacity = table ? 2 * old_capacity : 4;
    if (!(table = realloc(table, sizeof(*table) + (size_t)capacity * sizeof(place_t))))
        return error_no_memory(function);
    if (old_capacity == 0)
        table->mark = (int)(tables_so_far++ % TABLE_MARKS) + 1;
    table->capacity = capacity;
    table->first_free = old_capacity;
    for (int i = old_capacity; i < capacity; i++)
        table->places[i] = (place_t){.next_free = i + 1};
    comm->scalars = table;
    return ncclSuccess;
}

NCCL_FUNCTION(ncclResult_t, RedOpCreatePreMulSum, ncclRedOp_t *op, void *scalar,
              ncclDataType_t type, ncclScalarResidence_t residence, ncclComm_t comm)
{
    const char *function = "ncclRedOpCreatePreMulSum";
    if (!op || !scalar)
        return error_refuse("%s: %s is NULL", function, op ? "the scalar" : "the place for the op");
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate)
        return error_refuse("%s: %d is not a residence (ncclScalarResidence_t)", function,
                            (int)residence);
    ncclResult_t result = comm_check(function, comm, WITH_TEAM);
    if (result != ncclSuccess || (result = check_type(function, type)) != ncclSuccess ||
        (result = make_room(function, comm)) != ncclSuccess)
        return result;
    struct scalars *table = comm->scalars;
    place_t *place = &table->places[table->first_free];
    *op = (ncclRedOp_t)(table->mark * MAX_OPS + table->first_free);
    table->first_free = place->next_free;
    *place = (place_t){.is_used = true, .type = types[type].type};
    if (residence == ncclScalarDevice)
        place->scalar.on_device = scalar;
    else
        memcpy(&place->scalar.element, scalar, types[type].size);
    return ncclSuccess;
}

NCCL_FUNCTION(ncclResult_t, RedOpDestroy, ncclRedOp_t op, ncclComm_t comm)
{
    const char *function = "ncclRedOpDestroy";
    ncclResult_t result = comm_check(function, comm, WITH_TEAM);
    if (result != ncclSuccess)
        return result;
    if ((unsigned)op < ncclNumOps)
        return error_refuse("%s: %d is one of NCCL's own ops", function, (int)op);
    place_t *place = find_place(comm, op);
    if (!place)
        return refuse_op(function, op);
    *place = (place_t){.next_free = comm->scalars->first_free};
    comm->scalars->first_free = (int)(place - comm->scalars->places);
    return ncclSuccess;
}

void elements_free_ops(ncclComm_t comm)
{
    free(comm->scalars);
    comm->scalars = NULL;
}
