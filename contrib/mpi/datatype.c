#include "datatype.h"

#include <limits.h>
#include <pthread.h>
#include <string.h>

#include "errors.h"
#include "job.h"

predefined_t predefined_types[1 << PREDEFINED_BITS];

/* ---- Predefined types ---- */

static void list(type_group_t group, const MPI_Datatype *handles, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        predefined_t *entry = predefined_entry(handles[i]);
        if (handles[i] == MPI_DATATYPE_NULL || entry->is_listed)
            continue;
        entry->type = (datatype_t){.handle = handles[i], .group = group};
        entry->is_listed = true;
    }
}

#define LIST(group, ...)                             \
    list(group, (const MPI_Datatype[]){__VA_ARGS__}, \
         sizeof((const MPI_Datatype[]){__VA_ARGS__}) / sizeof(MPI_Datatype))

void datatypes_open(void)
{
    LIST(GROUP_FLOAT, MPI_DOUBLE, MPI_FLOAT, MPI_LONG_DOUBLE, MPI_REAL, MPI_DOUBLE_PRECISION);
    LIST(GROUP_SIGNED, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_SHORT, MPI_SIGNED_CHAR, MPI_INT8_T,
         MPI_INT16_T, MPI_INT32_T, MPI_INT64_T);
    LIST(GROUP_BYTE, MPI_BYTE);
    LIST(GROUP_NONE, MPI_CHAR, MPI_WCHAR, MPI_CHARACTER, MPI_PACKED);
    LIST(GROUP_UNSIGNED, MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG,
         MPI_UNSIGNED_SHORT, MPI_UNSIGNED_CHAR, MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T,
         MPI_UINT64_T);
    LIST(GROUP_FORTRAN_INTEGER, MPI_INTEGER, MPI_AINT, MPI_OFFSET, MPI_COUNT);
    LIST(GROUP_COMPLEX, MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_C_LONG_DOUBLE_COMPLEX,
         MPI_CXX_FLOAT_COMPLEX, MPI_CXX_DOUBLE_COMPLEX, MPI_CXX_LONG_DOUBLE_COMPLEX, MPI_COMPLEX,
         MPI_DOUBLE_COMPLEX);
    LIST(GROUP_BOOL, MPI_C_BOOL, MPI_CXX_BOOL);
    LIST(GROUP_FORTRAN_LOGICAL, MPI_LOGICAL);
    LIST(GROUP_PAIR, MPI_2INT, MPI_FLOAT_INT, MPI_DOUBLE_INT, MPI_LONG_INT, MPI_SHORT_INT,
         MPI_LONG_DOUBLE_INT, MPI_2INTEGER, MPI_2REAL, MPI_2DOUBLE_PRECISION);
#ifdef MPI_REAL8 /* an Open MPI without Fortran names none of these */
    LIST(GROUP_FORTRAN_INTEGER, MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4, MPI_INTEGER8);
    LIST(GROUP_FLOAT, MPI_REAL4, MPI_REAL8);
    LIST(GROUP_COMPLEX, MPI_COMPLEX8, MPI_COMPLEX16);
#endif
}

static int tutti_type_of(type_group_t group, size_t size)
{
    static const struct {
        type_group_t group;
        size_t size;
        tutti_type_t type;
    } types[] = {{GROUP_SIGNED, 1, TUTTI_INT8},       {GROUP_SIGNED, 2, TUTTI_INT16},
                 {GROUP_SIGNED, 4, TUTTI_INT32},      {GROUP_SIGNED, 8, TUTTI_INT64},
                 {GROUP_UNSIGNED, 1, TUTTI_UINT8},    {GROUP_UNSIGNED, 2, TUTTI_UINT16},
                 {GROUP_UNSIGNED, 4, TUTTI_UINT32},   {GROUP_UNSIGNED, 8, TUTTI_UINT64},
                 {GROUP_FLOAT, 4, TUTTI_FLOAT32},     {GROUP_FLOAT, 8, TUTTI_FLOAT64},
                 {GROUP_COMPLEX, 8, TUTTI_COMPLEX64}, {GROUP_COMPLEX, 16, TUTTI_COMPLEX128},
                 {GROUP_BOOL, 1, TUTTI_BOOL},         {GROUP_BYTE, 1, TUTTI_UINT8}};
    group = group == GROUP_FORTRAN_INTEGER ? GROUP_SIGNED : group;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].group == group && types[i].size == size)
            return (int)types[i].type;
    return NO_TUTTI_TYPE;
}

/* ---- Whether a derived type is dense ----
 *
 * A type without gaps may still list its bytes out of order, so its constructors are followed. Only
 * the usual ones are; packing is right for any type. */

enum { MAX_MEMBERS = 32, MAX_DEPTH = 8 };

typedef struct {
    int combiner;
    int integers[1 + MAX_MEMBERS];
    MPI_Aint addresses[MAX_MEMBERS];
    MPI_Datatype members[MAX_MEMBERS];
    MPI_Count integer_count, address_count, large_count, member_count;
} contents_t;

/* MPI 4's function, which alone may be asked about a type that was made with large counts. */
int envelope_function(MPI_Datatype, MPI_Count *, MPI_Count *, MPI_Count *, MPI_Count *, int *);

static void read_envelope(MPI_Datatype handle, contents_t *contents)
{
    __typeof__(envelope_function) *large = REAL_LIKE(envelope_function, Type_get_envelope_c);
    if (large) {
        large(handle, &contents->integer_count, &contents->address_count, &contents->large_count,
              &contents->member_count, &contents->combiner);
        return;
    }
    int counts[3];
    PMPI_Type_get_envelope(handle, &counts[0], &counts[1], &counts[2], &contents->combiner);
    contents->integer_count = counts[0];
    contents->address_count = counts[1];
    contents->member_count = counts[2];
    contents->large_count = 0;
}

static bool is_predefined(int combiner)
{
    return combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_REAL ||
           combiner == MPI_COMBINER_F90_COMPLEX || combiner == MPI_COMBINER_F90_INTEGER;
}

static int measure(MPI_Datatype handle, datatype_t *type)
{
    MPI_Count size;
    int error = PMPI_Type_size_x(handle, &size);
    if (error)
        return error_of_mpi(error, "MPI_Type_size");
    PMPI_Type_get_extent(handle, &type->lb, &type->extent);
    PMPI_Type_get_true_extent(handle, &type->true_lb, &type->true_extent);
    type->size = (size_t)size;
    type->is_dense = type->true_lb == 0 && type->extent == size && type->true_extent == size;
    return MPI_SUCCESS;
}

/* NOLINTBEGIN(misc-no-recursion): up to MAX_DEPTH */
static bool is_in_order(MPI_Datatype handle, int depth);

static bool members_are_in_order(contents_t *contents, int depth)
{
    bool is_struct = contents->combiner == MPI_COMBINER_STRUCT;
    bool in_order = true;
    MPI_Aint end = 0;
    for (int i = 0; i < contents->member_count; i++) {
        datatype_t member = {0};
        contents_t inner;
        in_order = in_order && measure(contents->members[i], &member) == MPI_SUCCESS &&
                   member.is_dense && (!is_struct || contents->addresses[i] == end) &&
                   is_in_order(contents->members[i], depth + 1);
        if (in_order && is_struct)
            end += contents->integers[1 + i] * member.extent;
        read_envelope(contents->members[i], &inner);
        if (!is_predefined(inner.combiner))
            REAL(Type_free)(&contents->members[i]);
    }
    return in_order;
}

static bool is_in_order(MPI_Datatype handle, int depth)
{
    contents_t contents;
    read_envelope(handle, &contents);
    int combiner = contents.combiner;
    if (is_predefined(combiner))
        return true;
    if ((combiner != MPI_COMBINER_DUP && combiner != MPI_COMBINER_CONTIGUOUS &&
         combiner != MPI_COMBINER_RESIZED && combiner != MPI_COMBINER_STRUCT) ||
        contents.large_count > 0 || contents.member_count > MAX_MEMBERS || depth == MAX_DEPTH)
        return false;
    PMPI_Type_get_contents(handle, (int)contents.integer_count, (int)contents.address_count,
                           (int)contents.member_count, contents.integers, contents.addresses,
                           contents.members);
    return members_are_in_order(&contents, depth);
}
/* NOLINTEND(misc-no-recursion) */

/* ---- Any type ---- */

static void remember(predefined_t *entry, const datatype_t *type)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    datatype_t *known = &entry->type;
    if (!entry->is_described) { /* others are reading its handle and group */
        known->size = type->size;
        known->lb = type->lb;
        known->extent = type->extent;
        known->true_lb = type->true_lb;
        known->true_extent = type->true_extent;
        known->is_dense = type->is_dense;
        known->tutti_type = type->tutti_type;
        entry->is_described = true;
    }
    pthread_mutex_unlock(&lock);
}

int datatype_describe(MPI_Datatype handle, datatype_t *type)
{
    predefined_t *entry = predefined_entry(handle);
    if (entry->is_described) {
        *type = entry->type;
        return MPI_SUCCESS;
    }
    if (handle == MPI_DATATYPE_NULL || !handle)
        return error_set(MPI_ERR_TYPE, "the datatype is MPI_DATATYPE_NULL");
    *type = (datatype_t){.handle = handle, .group = entry->type.group};
    int error = measure(handle, type);
    if (error)
        return error;
    type->tutti_type = tutti_type_of(type->group, type->size);
    if (entry->is_listed) {
        remember(entry, type);
        return MPI_SUCCESS;
    }
    type->is_dense = type->is_dense && is_in_order(handle, 0);
    /* Packing nothing tells whether it is committed, before any rank has begun the call. */
    char nothing[2];
    return error_of_mpi(PMPI_Pack(nothing, 0, handle, nothing + 1, 0, &(int){0}, job.self),
                        "checking the datatype");
}

span_t datatype_span(const datatype_t *type, size_t count)
{
    MPI_Aint last = (MPI_Aint)(count - 1) * type->extent;
    return (span_t){type->true_lb + (last < 0 ? last : 0),
                    (size_t)(type->true_extent + (last < 0 ? -last : last))};
}

/* ---- Packing ---- */

/* Through a message from this process to itself. */
static int convert_by_message(const datatype_t *type, char *elements, int count, char *packed,
                              bool packs)
{
    enum { PIECE = 1 << 30, TAGS = 32767 };
    static atomic_uint messages;
    int tag = 1 + (int)(messages++ % TAGS);
    size_t bytes = (size_t)count * type->size;
    MPI_Datatype piece;
    MPI_Datatype all;
    PMPI_Type_contiguous(PIECE, MPI_BYTE, &piece);
    PMPI_Type_create_struct(2, (int[]){(int)(bytes / PIECE), (int)(bytes % PIECE)},
                            (MPI_Aint[]){0, (MPI_Aint)(bytes / PIECE * PIECE)},
                            (MPI_Datatype[]){piece, MPI_BYTE}, &all);
    PMPI_Type_commit(&all);
    int error = packs ? PMPI_Sendrecv(elements, count, type->handle, 0, tag, packed, 1, all, 0, tag,
                                      job.self, MPI_STATUS_IGNORE)
                      : PMPI_Sendrecv(packed, 1, all, 0, tag, elements, count, type->handle, 0, tag,
                                      job.self, MPI_STATUS_IGNORE);
    REAL(Type_free)(&all);
    REAL(Type_free)(&piece);
    return error;
}

/* MPI_Pack counts bytes in an int, and MPICH's refuses MPI_BOTTOM. */
static int convert_some(const datatype_t *type, char *elements, int count, char *packed, bool packs)
{
    if (type->size > INT_MAX || elements == MPI_BOTTOM)
        return convert_by_message(type, elements, count, packed, packs);
    int position = 0;
    int bytes = count * (int)type->size;
    if (packs)
        return PMPI_Pack(elements, count, type->handle, packed, bytes, &position, job.self);
    return PMPI_Unpack(packed, bytes, &position, elements, count, type->handle, job.self);
}

static int convert(const datatype_t *type, char *elements, size_t count, char *packed, bool packs)
{
    if (count == 0 || type->size == 0)
        return MPI_SUCCESS;
    if (type->is_dense) {
        memcpy(packs ? packed : elements, packs ? elements : packed, count * type->size);
        return MPI_SUCCESS;
    }
    size_t most = type->size > INT_MAX ? 1 : INT_MAX / type->size;
    int error = MPI_SUCCESS;
    for (size_t done = 0; !error && done < count; done += most)
        error = convert_some(type, elements + (MPI_Aint)done * type->extent,
                             (int)(count - done < most ? count - done : most),
                             packed + done * type->size, packs);
    return error_of_mpi(error, packs ? "MPI_Pack" : "MPI_Unpack");
}

int datatype_pack(const datatype_t *type, const char *elements, size_t count, char *packed)
{
    return convert(type, (char *)elements, count, packed, true);
}

int datatype_unpack(const datatype_t *type, char *elements, size_t count, const char *packed)
{
    return convert(type, elements, count, (char *)packed, false);
}
