/* The one kernel: it works through a table of reductions and copies, callable from C.
 *
 * A table is a header and then the work items, each followed by its sources, its outputs and, for
 * TUTTI_SCALED_SUM, a word of scale for each source. Work items run in no order. The table can be
 * filled in after the launch, as long as the kernel has not begun. */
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
    CUDA_TILE_BYTES = 16384, /* what a block takes at a time */
    CUDA_INLINE_TABLE = 1024 /* a table of up to this size can travel as an argument */
};

typedef struct {
    uint32_t bytes, item_count; /* in use */
    struct cuda_ring *ring;     /* if set, this begins a cuda_relay_table_t, and has no items */
} cuda_table_t;

/* What a work item's words of scale hold: each a tutti_scale_t, or the address of an element. */
enum { CUDA_NO_SCALES, CUDA_SCALES, CUDA_SCALE_ADDRESSES };

typedef struct {
    uint64_t bytes; /* of elements of the type, even where accumulators are wider */
    uint32_t source_count, output_count;
    int32_t divisor; /* for an average; 0 marks a plain copy */
    uint8_t scales;
    uint8_t compression; /* 0, or the tutti_compression_t of its accumulators */
    bool aligned;        /* all its addresses are multiples of 16 */
    /* The sources, or the outputs, are accumulators that are compressed or wider than the type. */
    bool wide_sources : 1, wide_outputs : 1;
    bool as_tree : 1; /* only where tree_differs */
} cuda_work_item_t;

/* All work items of a table are unusual, or none is. */
static inline __host__ __device__ bool cuda_is_unusual(const cuda_work_item_t *item)
{
    return item->as_tree || item->compression;
}

/* ---- The kernel as a relay, which works through the tables of a ring. memory/cuda/relay.h has the
 * protocol. ---- */

enum { CUDA_RING_ENTRIES = 16 };

typedef struct {
    tutti_type_t type;
    tutti_op_t op;
    uint64_t ends; /* the relay, and so it has no table */
    cuda_table_t table;
} cuda_ring_entry_t;

/* In pinned memory, with its entries behind it. Each side writes to a cache line of its own. */
typedef struct cuda_ring {
    uint64_t posted, hosts_line[7];
    uint64_t done;
    uint32_t has_ended, kernels_line[13];
} cuda_ring_t;

/* The blocks use the last three fields of its copy on the device, where `entry` has `entry_bytes`.
 */
typedef struct {
    cuda_table_t table;
    uint64_t first; /* the number of the entry to begin with */
    uint64_t entry_bytes;
    unsigned long long fetched, finished; /* entries, and entries times blocks; both from 0 */
    cuda_ring_entry_t entry;
} cuda_relay_table_t;

/* ---- Launching ---- */

typedef struct {
    tutti_type_t type;
    tutti_op_t op; /* 0 if all work items are copies */
    unsigned blocks;
    const cuda_table_t *table; /* in pinned memory, unless it is final and short */
    uint32_t table_bytes;
    bool final;               /* the table is filled in, and no `released` can stop it */
    void *device_table;       /* room for a copy, unless it is final and short */
    const uint32_t *released; /* in pinned memory. Once it is set, the kernel gives up */
} cuda_launch_t;

cudaError_t cuda_launch_kernel(const cuda_launch_t *launch, cudaStream_t stream);
/* For a final table of any size, in any memory, which is copied before this returns. It takes only
 * the first four fields. */
cudaError_t cuda_launch_by_value(const cuda_launch_t *launch, cudaStream_t stream);
/* Loads the kernel now. A launch that has to do so waits for all other kernels of the process. */
cudaError_t cuda_load_kernel(void);

#ifdef __cplusplus
}
#endif

#endif
