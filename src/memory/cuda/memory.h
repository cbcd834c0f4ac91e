/* The memory table and the executor table for CUDA. The runtime is linked in statically and the
 * driver is looked up when the module loads, so one build serves machines with and without a GPU.
 * Functions that return text return NULL on success. */
#ifndef MEMORY_CUDA_MEMORY_H
#define MEMORY_CUDA_MEMORY_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "tutti_team_lib.h"

enum { CUDA_MAX_DEVICES = 64 };

/* Their functions work on the calling thread's current device. */
extern const tutti_memory_ops_t cuda_memory;
extern const tutti_executor_ops_t cuda_executor;

/* Finds the driver, without initialising it. */
const char *cuda_memory_load(void);

/* -1 if it is not CUDA memory. */
int cuda_device_of(const void *address);

/* Makes a device current for a while, and leaves no trace of that in the thread. */
const char *cuda_enter(int device);
void cuda_leave(void);

/* A handle's `owner` in this process. */
uint64_t cuda_process_id(void);

/* The device of the calling thread's context, or -1 if it has none. */
int cuda_current_device(void);
void cuda_probe(tutti_gpu_t *gpu);

/* Closes idle mappings of peers' memory: all, or those that are stale or too many. It may wait for
 * the device. */
void cuda_trim_mappings(bool all);

const char *cuda_memory_operations(cudaStream_t stream, CUstreamBatchMemOpParams *operations,
                                   unsigned count);
/* Either result may be NULL. */
cudaError_t cuda_capture_of(cudaStream_t stream, unsigned long long *id, cudaGraph_t *graph);

/* NULL for success. The text names the step, and is good until the thread's next problem. */
#define cuda_problem(error) cuda_problem_in(__func__, error)
const char *cuda_problem_in(const char *step, cudaError_t error);

typedef struct {
    int device;  /* -1 if it is not CUDA memory */
    int ordinal; /* of its context, for pinned memory too */
    bool exportable;
    uint64_t id, base, bytes;
} cuda_allocation_t;

cuda_allocation_t cuda_allocation_of(const void *address);
bool cuda_share(const void *address, size_t bytes, tutti_handle_t *handle);
const char *cuda_map(const tutti_handle_t *handle, void **address);
void cuda_unmap(void *address);

#endif
