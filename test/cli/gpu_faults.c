/* Preloaded before the stand-in device, this gives it the fault that GPU_FAULT names. CUDA's
 * enumerations and handles are spelled as int and void *, so that it needs no toolkit. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PEER_ACCESS_UNSUPPORTED = 217, DELAY_MICROSECONDS = 100000 };

int cudaDeviceEnablePeerAccess(int peer, unsigned flags);
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream);
int stand_in_enqueue(void *stream, void (*run)(void *), const void *data, size_t bytes);

/* The head of ucp_context_attr_t. */
typedef struct {
    uint64_t field_mask;
    size_t request_size;
    int thread_mode;
    uint64_t memory_types;
} ucx_attributes_t;

int ucp_context_query(void *context, ucx_attributes_t *attributes);

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static bool has_fault(const char *name)
{
    const char *fault = getenv("GPU_FAULT");
    return fault && strcmp(fault, name) == 0;
}

int cudaDeviceEnablePeerAccess(int peer, unsigned flags)
{
    if (has_fault("unreachable") && peer == 2)
        return PEER_ACCESS_UNSUPPORTED;
    return REAL(cudaDeviceEnablePeerAccess)(peer, flags);
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream)
{
    return REAL(cudaMemcpyAsync)(to, from, has_fault("lossy") ? bytes / 2 : bytes, kind, stream);
}

/* The stand-in NCCL launches its calls through this. */
int stand_in_enqueue(void *stream, void (*run)(void *), const void *data, size_t bytes)
{
    if (has_fault("slow_nccl"))
        usleep(DELAY_MICROSECONDS);
    return REAL(stand_in_enqueue)(stream, run, data, bytes);
}

/* Tutti asks only whether UCX takes CUDA memory. */
int ucp_context_query(void *context, ucx_attributes_t *attributes)
{
    (void)context;
    attributes->memory_types = has_fault("cuda_in_ucx") ? UINT64_MAX : 0;
    return 0;
}
