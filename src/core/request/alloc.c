/* The buffers of tutti_alloc, and tutti_free. They belong to the process, and outlive any job. */
#include "core/request/alloc.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "core/context/memories.h"
#include "core/request/extents.h"
#include "core/team/team.h"

typedef struct allocation {
    extent_t extent; /* first, so that an extent is a key */
    void *buffer;
    const tutti_memory_ops_t *memory;
    int users;  /* calls in progress */
    bool freed; /* by the caller; it is out of the tree, and its last user releases it */
} allocation_t;

/* Taken last, with or without a context's lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static atomic_size_t allocation_count;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void release_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void)
{
    pthread_atfork(take_lock, release_lock, release_lock);
}

/* Extents that overlap are equal. */
static int compare(const void *left, const void *right)
{
    const extent_t *a = left;
    const extent_t *b = right;
    return (a->start >= b->end) - (a->end <= b->start);
}

static allocation_t *find(uintptr_t address)
{
    allocation_t **node = tfind(&(extent_t){address, address + 1}, &tree, compare);
    return node ? *node : NULL;
}

static void release(allocation_t *allocation)
{
    allocation->memory->release(allocation->buffer, NULL);
    free(allocation);
}

/* ---- Calls in progress ---- */

/* Without the memory for a longer list, a call holds only its first buffers. */
static void hold(held_buffers_t *held, allocation_t *allocation, int team_size)
{
    if (!allocation || (held->count > 0 && held->list[held->count - 1] == allocation))
        return;
    if (held->count == COUNT_OF(held->usual)) {
        allocation_t **list = malloc((2 * (size_t)team_size + 1) * sizeof(allocation_t *));
        if (!list)
            return;
        held->list = memcpy(list, held->usual, sizeof(held->usual));
    }
    held->list[held->count++] = allocation;
    allocation->users++;
}

void buffers_hold(held_buffers_t *held, const tutti_args_t *args, int team_size)
{
    held->count = 0;
    held->list = held->usual;
    if (atomic_load_explicit(&allocation_count, memory_order_relaxed) == 0)
        return;
    const tutti_buffer_t *buffers[] = {&args->src, &args->dst};
    take_lock();
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        for (int index = 0; index < extent_count(buffers[i], team_size); index++) {
            extent_t block = extent_at(buffers[i], args->element_size, team_size, index);
            if (block.start < block.end)
                hold(held, find(block.start), team_size);
        }
    release_lock();
}

void buffers_drop(held_buffers_t *held)
{
    for (int i = 0; i < held->count; i++) {
        allocation_t *allocation = held->list[i];
        take_lock();
        ASSERT(allocation->users > 0);
        bool is_last = --allocation->users == 0 && allocation->freed;
        release_lock();
        if (is_last)
            release(allocation);
    }
    if (held->list != held->usual)
        free(held->list);
    held->count = 0;
}

/* ---- Allocating and freeing ---- */

const char *buffers_allocate(const tutti_memory_ops_t *memory, size_t bytes, void **buffer)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    allocation_t *allocation = calloc(1, sizeof(*allocation));
    if (!allocation)
        return "out of memory";
    const char *problem = memory->allocate(bytes, &allocation->buffer);
    if (problem) {
        free(allocation);
        return problem;
    }
    uintptr_t start = (uintptr_t)allocation->buffer;
    allocation->extent = (extent_t){start, start + max_size(bytes, 1)};
    allocation->memory = memory;
    take_lock();
    bool added = tsearch(allocation, &tree, compare) != NULL;
    allocation_count += added;
    release_lock();
    if (!added) {
        release(allocation);
        return "out of memory";
    }
    *buffer = allocation->buffer;
    return NULL;
}

/* Freeing CUDA memory waits for the device. A call's end must not wait, so unlike host memory, a
 * CUDA buffer cannot be freed later by its last user. */
static tutti_status_t check_free(const allocation_t *allocation, const void *buffer)
{
    if (!allocation || allocation->buffer != buffer)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "tutti_free: %p did not come from tutti_alloc, or has been freed already",
                         buffer);
    if (allocation->users > 0 && allocation->memory != memory_table(TUTTI_MEMORY_HOST))
        return error_set(
            TUTTI_ERR_ARGUMENT,
            "tutti_free: a call in progress uses the CUDA buffer %p; wait for it first", buffer);
    return TUTTI_OK;
}

tutti_status_t tutti_free(void *buffer)
{
    SET_CALLER_ASIDE();
    if (!buffer)
        return TUTTI_OK;
    take_lock();
    allocation_t *allocation = find((uintptr_t)buffer);
    tutti_status_t status = check_free(allocation, buffer);
    if (status != TUTTI_OK) {
        release_lock();
        return status;
    }
    tdelete(allocation, &tree, compare);
    allocation_count--;
    allocation->freed = true;
    bool is_unused = allocation->users == 0;
    release_lock();
    if (is_unused)
        release(allocation);
    return TUTTI_OK;
}
