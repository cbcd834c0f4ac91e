/* The one kernel: it works through a table of reductions and copies, callable from C.
 *
 * A table is a header, the flag arrays of `peers` ranks, and then the tasks, each followed by its
 * sources, its outputs and, for TUTTI_SCALED_SUM, a scale for each source. Tasks run in no order.
 * The table can be filled in after the launch, as long as the kernel has not begun. */
#ifndef UTILS_CUDA_KERNELS_TASKS_H
#define UTILS_CUDA_KERNELS_TASKS_H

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

/* Block b of each rank meets block b of the others before its tasks and after them, by storing the
 * call's token in their flags. */
typedef struct {
    uint64_t tokens[2][CUDA_MAX_FLAG_BLOCKS][CUDA_MAX_FLAG_RANKS];
} cuda_flags_t;

typedef struct {
    uint32_t bytes, task_count; /* in use */
    uint32_t rank, peers;       /* 0 peers: it meets nobody */
    uint64_t token;
} cuda_table_t;

typedef struct {
    uint64_t bytes;
    uint16_t source_count, output_count;
    uint16_t scale_count;
    uint16_t aligned; /* all its addresses are multiples of 16 */
    int64_t divisor;  /* for TUTTI_AVG; 0 marks a plain copy */
} cuda_task_t;

typedef struct {
    tutti_type_t type;
    tutti_op_t op; /* 0 if all tasks are copies */
    unsigned blocks;
    const cuda_table_t *table; /* in pinned memory, unless it is final and short */
    uint32_t table_bytes;
    bool final;
    void *device_table;       /* room for a copy, unless it is final and short */
    const uint32_t *released; /* in pinned memory. Once it is set, the kernel gives up */
} cuda_launch_t;

cudaError_t cuda_launch_tasks(const cuda_launch_t *launch, cudaStream_t stream);
/* Loads the kernel now. A launch that has to do so waits for all other kernels of the process. */
cudaError_t cuda_load_tasks(tutti_type_t type, tutti_op_t op);

#ifdef __cplusplus
}
#endif

#endif
