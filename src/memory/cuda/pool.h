/* Device and pinned memory for calls in progress. It is kept for the next call and not freed, since
 * freeing waits for the whole device, which may be waiting for this library. The janitor frees the
 * large blocks that stay idle. Taking and giving cost the same however many blocks there are. */
#ifndef MEMORY_CUDA_POOL_H
#define MEMORY_CUDA_POOL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "utils/list.h"

enum { POOL_PINNED = -1 };

typedef struct block {
    list_t link;
    char *base;
    size_t bytes;
    int device; /* or POOL_PINNED */
    atomic_int references;
    const _Atomic uint32_t *idle; /* if set, the device uses it until this word is set */
    struct block *device_copy;    /* see pool_add_device_copy */
    struct bin *bin;              /* this field and the next two are the pool's */
    bool is_allocation;           /* and not a part of one, so it can be freed */
    double given_at;
} block_t;

/* Where a block comes from if none is idle. An allocation waits while any thread is in cudaFree,
 * which may be waiting for a call that is already running. So the reserve is for those alone. */
typedef enum { POOL_ALLOCATE, POOL_RESERVE_FIRST } pool_source_t;

/* On the current device. It comes with one reference. Returns NULL, or what went wrong. */
const char *pool_take(int device, size_t bytes, pool_source_t source, block_t **block);
/* Sets memory aside, so that blocks of this many bytes in all can be taken without a call of CUDA.
 */
const char *pool_reserve(int device, size_t bytes);
/* Gives a pinned block as much memory on a device, which stays with it. */
const char *pool_add_device_copy(block_t *block, int device, pool_source_t source);
block_t *pool_retain(block_t *block);
/* These two take NULL too, and call no CUDA function. A retired block is never used again, nor
 * freed. */
void pool_give(block_t *block);
void pool_retire(block_t *block);

#endif
