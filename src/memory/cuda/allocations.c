/* Getting memory from CUDA and giving it back, for the pool, arenas and tutti_alloc alike. */
#include <stdlib.h>
#include <unistd.h>

#include "memory/cuda/janitor.h"
#include "memory/cuda/memory.h"
#include "utils/basics.h"

/* Memory that was shared is free only once the peers' janitors have unmapped it, in a few rounds.
 */
#define UNMAPPING_SECONDS 0.5
enum { RETRY_MICROSECONDS = 20000 };

typedef struct unwanted {
    struct unwanted *next;
    void *buffer;
} unwanted_t;

static _Atomic(unwanted_t *) unwanted; /* a stack, from which only the janitor takes */

static cudaError_t try_to_allocate(bool is_pinned, size_t bytes, void **buffer)
{
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed; /* as in cuda_enter */
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t error =
        is_pinned ? cudaHostAlloc(buffer, bytes, cudaHostAllocPortable | cudaHostAllocMapped)
                  : cudaMalloc(buffer, bytes);
    cudaGetLastError(); /* or the next launch would report it */
    cudaThreadExchangeStreamCaptureMode(&mode);
    return error;
}

static cudaError_t allocate(bool is_pinned, size_t bytes, void **buffer)
{
    cudaError_t error = try_to_allocate(is_pinned, bytes, buffer);
    if (error != cudaErrorMemoryAllocation || !janitor_hurry())
        return error;
    for (double end = cuda_last_withdrawal() + UNMAPPING_SECONDS;; usleep(RETRY_MICROSECONDS)) {
        error = try_to_allocate(is_pinned, bytes, buffer);
        if (error != cudaErrorMemoryAllocation || clock_seconds() > end)
            return error;
    }
}

const char *cuda_malloc(size_t bytes, void **buffer)
{
    return cuda_problem(allocate(false, bytes, buffer));
}

const char *cuda_malloc_pinned(size_t bytes, void **buffer)
{
    return cuda_problem(allocate(true, bytes, buffer));
}

void cuda_free(void *buffer)
{
    cuda_allocation_t allocation = cuda_allocation_of(buffer);
    if (cuda_enter(allocation.ordinal))
        return;
    if (allocation.device < 0) {
        cudaFreeHost(buffer);
    } else {
        cudaFree(buffer); /* waits for the enqueued calls, in which a peer may still map it */
        cuda_withdraw(&allocation);
    }
    cuda_leave();
}

static bool free_unwanted(void)
{
    while (unwanted && janitor_may_wait_for_device()) {
        unwanted_t *first = unwanted;
        while (!atomic_compare_exchange_weak(&unwanted, &first, first->next))
            ;
        cuda_free(first->buffer);
        free(first);
    }
    return unwanted != NULL;
}

void cuda_free_later(void *buffer)
{
    static duty_t duty = {.patrol = free_unwanted};
    unwanted_t *entry = buffer ? malloc(sizeof(*entry)) : NULL;
    if (!entry)
        return;
    *entry = (unwanted_t){unwanted, buffer};
    while (!atomic_compare_exchange_weak(&unwanted, &entry->next, entry))
        ;
    janitor_assign(&duty);
    janitor_prompt(); /* before the program goes on to kernels of its own that wait for each other
                       */
}
