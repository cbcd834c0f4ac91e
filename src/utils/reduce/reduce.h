/* Reductions on the processor. fold_kernels.c is compiled once for each instruction set, and the
 * best that the processor has is chosen at run time. All give the same bits, NaN payloads aside. */
#ifndef UTILS_REDUCE_REDUCE_H
#define UTILS_REDUCE_REDUCE_H

#include "tutti_team_lib.h"
#include "utils/types.h"

typedef void fold_kernel_t(const tutti_fold_t *fold);

typedef struct {
    const char *name;
    fold_kernel_t *kernels[TYPE_COUNT][OP_COUNT];
} fold_set_t;

/* The sets that run on this processor, best first, then NULL. */
const fold_set_t *fold_set(int index);

/* For any op but TUTTI_CUSTOM. The caller's rounding and flush-to-zero modes do not apply. */
void fold_on_host(const tutti_fold_t *fold);

#endif
