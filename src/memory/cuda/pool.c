#include "memory/cuda/pool.h"

#include <pthread.h>
#include <stdlib.h>

#include "memory/cuda/memory.h"
#include "utils/assertion.h"
#include "utils/basics.h"

/* Allocating takes a millisecond however little it is, so small blocks are cut from slabs. */
#define SLAB_BYTES (2 * MIB)
#define MIN_BYTES (4 * KIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Idle blocks go to the front, and those that the device still uses to the back. */
static list_t spares = {&spares, &spares};

/* Steps of a quarter, so that sizes which creep upward leave a bounded amount behind. */
static size_t size_class(size_t bytes)
{
    size_t power = MIN_BYTES;
    while (power < bytes)
        power *= 2;
    return power < 64 * MIB ? power : round_up(bytes, power / 8);
}

static bool is_idle(const block_t *block)
{
    return !block->idle || atomic_load_explicit(block->idle, memory_order_acquire);
}

static block_t *find_spare(int device, size_t bytes)
{
    block_t *found = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (block, &spares, block_t, link)
        if (block->device == device && block->bytes == bytes && is_idle(block)) {
            ASSERT(block->references == 0);
            list_remove(&block->link);
            block->references = 1;
            block->idle = NULL;
            found = block;
            break;
        }
    pthread_mutex_unlock(&lock);
    return found;
}

static const char *allocate(int device, size_t bytes, void **base)
{
    if (device == POOL_PINNED)
        return cuda_problem(
            cudaHostAlloc(base, bytes, cudaHostAllocPortable | cudaHostAllocMapped));
    return cuda_problem(cudaMalloc(base, bytes));
}

static const char *add_spares(int device, size_t bytes)
{
    size_t count = max_size(SLAB_BYTES / bytes, 1);
    block_t *blocks = calloc(count, sizeof(*blocks));
    if (!blocks)
        return "out of memory";
    void *base = NULL;
    const char *problem = allocate(device, count * bytes, &base);
    if (problem) {
        free(blocks);
        return problem;
    }
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++) {
        blocks[i] = (block_t){.base = (char *)base + i * bytes, .bytes = bytes, .device = device};
        list_append(spares.next, &blocks[i].link);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

const char *pool_take(int device, size_t bytes, block_t **block)
{
    const char *problem = NULL;
    while (!problem && !(*block = find_spare(device, size_class(bytes))))
        problem = add_spares(device, size_class(bytes));
    return problem;
}

const char *pool_add_device_copy(block_t *block, int device)
{
    if (block->device_copy && block->device_copy->device == device)
        return NULL;
    pool_give(block->device_copy);
    return pool_take(device, block->bytes, &block->device_copy);
}

block_t *pool_retain(block_t *block)
{
    ASSERT(block->references > 0);
    block->references++;
    return block;
}

void pool_give(block_t *block)
{
    ASSERT(!block || block->references > 0);
    if (!block || --block->references > 0)
        return;
    pthread_mutex_lock(&lock);
    list_append(is_idle(block) ? spares.next : &spares, &block->link);
    pthread_mutex_unlock(&lock);
}

void pool_retire(block_t *block)
{
    static const _Atomic uint32_t never;
    if (block)
        block->idle = &never;
}

void pool_trim(void)
{
    list_t unwanted;
    list_init(&unwanted);
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (block, &spares, block_t, link)
        if (block->bytes >= SLAB_BYTES && is_idle(block) && !block->device_copy) {
            list_remove(&block->link);
            list_append(&unwanted, &block->link);
        }
    pthread_mutex_unlock(&lock);
    LIST_FOR_EACH (block, &unwanted, block_t, link) {
        if (!cuda_enter(cuda_allocation_of(block->base).ordinal)) {
            if (block->device == POOL_PINNED)
                cudaFreeHost(block->base);
            else
                cudaFree(block->base);
            cuda_leave();
        }
        free(block);
    }
}
