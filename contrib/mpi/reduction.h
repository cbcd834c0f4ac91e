/* How a pair of op and datatype is reduced: by Tutti's own arithmetic, or by MPI_Reduce_local. */
#ifndef MPI_REDUCTION_H
#define MPI_REDUCTION_H

#include "datatype.h"

typedef struct {
    MPI_Op handle;
    tutti_op_t tutti_op; /* TUTTI_CUSTOM if Tutti lacks it */
    unsigned groups;     /* a bit for each type_group_t that MPI defines it for */
} predefined_op_t;

enum { PREDEFINED_OPS = 14 };
extern predefined_op_t predefined_ops[PREDEFINED_OPS];

/* NULL for a user's op. */
ALWAYS_INLINE const predefined_op_t *predefined_op(MPI_Op handle)
{
    for (int i = 0; i < PREDEFINED_OPS; i++)
        if (predefined_ops[i].handle == handle)
            return &predefined_ops[i];
    return NULL;
}

ALWAYS_INLINE bool reduction_is_native(const predefined_op_t *op, const datatype_t *type)
{
    return op && op->groups >> type->group & 1 && op->tutti_op != TUTTI_CUSTOM &&
           type->tutti_type != NO_TUTTI_TYPE;
}

/* A reduction of all zeros needs no closing. */
typedef struct {
    tutti_type_t tutti_type;
    tutti_op_t tutti_op;
    /* The rest is for TUTTI_CUSTOM. The reducer calls MPI. */
    tutti_reducer_t reducer;
    MPI_Op op;
    datatype_t type;
    char *scratch; /* for the two operands in the type's own layout */
    size_t chunk;  /* the elements that it has room for */
    int error;     /* the code with which MPI has refused them */
} reduction_t;

void reductions_open(void);

/* For up to `count` elements. NOT_SERVED for a pair that MPI does not define, as some MPIs still
 * take it. */
int reduction_open(reduction_t *reduction, MPI_Op op, MPI_Datatype type, size_t count);
void reduction_close(reduction_t *reduction);

/* Reduces that many packed vectors, which follow each other and are overwritten, in their order. */
void reduction_apply_in_order(reduction_t *reduction, char *out, char *vectors, int vector_count,
                              size_t count);

/* After the reducer has run. */
int reduction_outcome(reduction_t *reduction);

#endif
