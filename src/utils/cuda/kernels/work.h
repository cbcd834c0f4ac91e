/* The one kernel: it works through a table of reductions and copies, callable from C.
 *
 * A table is a header, the addresses of the flags of `peers` ranks, and then the work items, each
 * followed by its sources, its outputs and, for TUTTI_SCALED_SUM, a scale for each source. Work
 * items run in no order. The table can be filled in after the launch, as long as the kernel has not
 * begun. */
#ifndef UTILS_CUDA_KERNELS_WORK_H
#define UTILS_CUDA_KERNELS_WORK_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#include "tutti.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CUDA_TILE_BYTES = 16384,  /* what a block takes at a time */
    CUDA_INLINE_TABLE = 1024, /* a table of up to this size can travel as an argument */
    CUDA_MAX_FLAG_BLOCKS = 64,
    CUDA_MAX_FLAG_RANKS = 32
};

/* The flags of two barriers between the ranks' kernels, one before the work items and one after.
 * Block b of rank r stores the call's token in tokens[barrier][b][r] of every rank, and then waits
 * for all ranks' tokens in its own flags. A system-wide fence stands before the store and after the
 * wait. No rank can get two barriers ahead of another, so no token is overwritten unseen. */
typedef struct {
    uint64_t tokens[2][CUDA_MAX_FLAG_BLOCKS][CUDA_MAX_FLAG_RANKS];
} cuda_flags_t;

typedef struct {
    uint32_t bytes, item_count; /* in use */
    uint32_t rank, peers;       /* with 0 peers the kernel has no barriers */
    uint64_t token;
} cuda_table_t;

typedef struct {
    uint64_t bytes;
    uint16_t source_count, output_count;
    uint16_t scale_count;
    uint16_t aligned; /* all its addresses are multiples of 16 */
    int64_t divisor;  /* for TUTTI_AVG; 0 marks a plain copy */
} cuda_work_item_t;

typedef struct {
    tutti_type_t type;
    tutti_op_t op; /* 0 if all work items are copies */
    unsigned blocks;
    const cuda_table_t *table; /* in pinned memory, unless it is final and short */
    uint32_t table_bytes;
    bool final;               /* the table is filled in before the launch */
    void *device_table;       /* room for a copy, unless it is final and short */
    const uint32_t *released; /* in pinned memory. Once it is set, the kernel gives up */
} cuda_launch_t;

cudaError_t cuda_launch_kernel(const cuda_launch_t *launch, cudaStream_t stream);
/* Loads the kernel now. A launch that has to do so waits for all other kernels of the process. */
cudaError_t cuda_load_kernel(tutti_type_t type, tutti_op_t op);

#ifdef __cplusplus
}
#endif

#endif
