/* Reductions on the processor. kernels.c and compress.c are compiled once for each instruction set,
 * and the best that the processor has is chosen at run time. All give the same bits, NaN payloads
 * aside. */
#ifndef UTILS_REDUCE_REDUCE_H
#define UTILS_REDUCE_REDUCE_H

#include "tutti_team_lib.h"
#include "utils/types.h"

typedef void reduce_kernel_t(const tutti_local_reduce_t *reduce);

typedef struct {
    const char *name;
    reduce_kernel_t *kernels[TYPE_COUNT][OP_COUNT];
    reduce_kernel_t *compressed; /* for all types and ops that have a compression */
} reduce_kernel_set_t;

/* The sets that run on this processor, best first, then NULL. */
const reduce_kernel_set_t *reduce_kernel_set(int index);

/* For any op but TUTTI_CUSTOM. The caller's rounding and flush-to-zero modes do not apply. */
void reduce_on_host(const tutti_local_reduce_t *reduce);

/* The scale of a call of that type, from one element of its real part. */
tutti_scale_t reduce_read_scale(tutti_type_t type, const void *element);

#endif
