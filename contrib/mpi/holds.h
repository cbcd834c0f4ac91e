/* A program may free a datatype or an op while a call uses it. The layer holds those that it will
 * still give to MPI, and frees them when the last such call is over. */
#ifndef MPI_HOLDS_H
#define MPI_HOLDS_H

#include "layer.h"

typedef struct hold hold_t;

/* NULL for lack of memory. */
hold_t *hold_type(MPI_Datatype type);
hold_t *hold_op(MPI_Op op);
void hold_release(hold_t *hold);

#endif
