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
const char *cuda_memory_load(const tutti_memory_ops_t *host_memory);
extern const tutti_memory_ops_t *cuda_host_memory;

/* -1 if it is not CUDA memory. */
int cuda_device_of(const void *address);
bool cuda_detect(const void *address);

/* Makes a device current until cuda_leave, and leaves no trace of that in the thread. Meanwhile the
 * thread is in relaxed capture mode, so that its CUDA calls break no capture that is going on. They
 * nest. */
const char *cuda_enter(int device);
void cuda_leave(void);

/* A handle's `owner` in this process. */
uint64_t cuda_process_id(void);

/* The device of the calling thread's context, or -1 if it has none. */
int cuda_current_device(void);
/* 0 until the program has initialised CUDA. */
int cuda_device_count(void);
uint64_t cuda_identity_of(int device);
bool cuda_has_context(int device); /* its primary one, in this process */
void cuda_probe(tutti_gpu_t *gpu);

/* A job opens or closes. When the last has closed, idle memory and mappings are given up. */
void cuda_note_job(int change);
/* Calls begin or end that have work on the device which may wait for a peer or for the host.
 * Nothing is freed or unmapped while there are any, since that would wait for them and hold up the
 * launches that they wait for. A call begins before its first launch, and may be held back there
 * for some milliseconds. */
void cuda_note_busy(int change);
bool cuda_is_busy(void);

/* cudaMalloc and cudaHostAlloc. If memory is short, what the process keeps idle is freed first. */
const char *cuda_malloc(size_t bytes, void **buffer);
const char *cuda_malloc_pinned(size_t bytes, void **buffer);
/* Frees memory of either kind, and waits for the device. */
void cuda_free(void *buffer);
/* Leaves that to the janitor. It calls no CUDA function, and takes NULL too. */
void cuda_free_later(void *buffer);

const char *cuda_query_stream(cudaStream_t stream, bool *is_idle);
const char *cuda_query_event(cudaEvent_t event, bool *reached);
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
/* Whether it came from the memory table's `allocate`. */
bool cuda_is_from_tutti_alloc(const cuda_allocation_t *allocation);

bool cuda_share(const void *address, size_t bytes, tutti_handle_t *handle);
/* The allocation has been freed, so peers are to unmap it. */
void cuda_withdraw(const cuda_allocation_t *allocation);
/* When an allocation was last withdrawn, by that function or by the janitor, on clock_seconds. */
double cuda_last_withdrawal(void);

/* For the current device. Until cuda_unmap, another process's memory stays at the address even if
 * its owner frees it or dies. Afterwards it stays while a job is open and the owner has it. */
const char *cuda_map(const tutti_handle_t *handle, void **address);
void cuda_unmap(void *address);

#endif
