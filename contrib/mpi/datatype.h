/* What the layer knows of MPI's datatypes. Between the ranks, data is always packed: the bytes of
 * the type map in its order, with no gaps. So each rank may describe it by a type of its own. */
#ifndef MPI_DATATYPE_H
#define MPI_DATATYPE_H

#include "layer.h"

/* The groups by which MPI says which ops a predefined type takes. */
typedef enum {
    GROUP_NONE,
    GROUP_SIGNED,
    GROUP_UNSIGNED,
    GROUP_FORTRAN_INTEGER,
    GROUP_FLOAT,
    GROUP_COMPLEX,
    GROUP_BOOL,
    GROUP_FORTRAN_LOGICAL,
    GROUP_BYTE,
    GROUP_PAIR
} type_group_t;

enum { NO_TUTTI_TYPE = -1 };

typedef struct {
    MPI_Datatype handle;
    size_t size;
    MPI_Aint lb, extent, true_lb, true_extent;
    bool is_dense; /* elements in memory are their own packed form */
    type_group_t group;
    int tutti_type; /* that does the same arithmetic, or NO_TUTTI_TYPE */
} datatype_t;

/* A predefined type. The MPI is asked about it at its first use, since it may lack Fortran's. */
typedef struct {
    datatype_t type;
    bool is_listed;
    atomic_bool is_described;
} predefined_t;

enum { PREDEFINED_BITS = 8 };
extern predefined_t predefined_types[1 << PREDEFINED_BITS];

/* The entry of that handle, or the free one where it belongs. */
ALWAYS_INLINE predefined_t *predefined_entry(MPI_Datatype handle)
{
    size_t index = hash_of_handle((uintptr_t)handle, PREDEFINED_BITS);
    while (predefined_types[index].type.handle != handle && predefined_types[index].is_listed)
        index = (index + 1) % COUNT_OF(predefined_types);
    return &predefined_types[index];
}

/* NULL unless it is predefined and has been used before. */
ALWAYS_INLINE const datatype_t *datatype_if_known(MPI_Datatype handle)
{
    predefined_t *entry = predefined_entry(handle);
    return atomic_load_explicit(&entry->is_described, memory_order_acquire) ? &entry->type : NULL;
}

void datatypes_open(void);

int datatype_describe(MPI_Datatype handle, datatype_t *type);

/* The bytes that `count` elements touch, from `lowest` after their address. `count` is above 0. */
typedef struct {
    MPI_Aint lowest;
    size_t bytes;
} span_t;

span_t datatype_span(const datatype_t *type, size_t count);

/* On host memory. For a dense type they make no MPI call. */
int datatype_pack(const datatype_t *type, const char *elements, size_t count, char *packed);
int datatype_unpack(const datatype_t *type, char *elements, size_t count, const char *packed);

#endif
