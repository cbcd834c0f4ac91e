#include "transport/ring_pool.h"

#include <stdlib.h>

#include "utils/assertion.h"

/* A rank's usual rings together take this much, but each is between a small and a large one. */
#define USUAL_RINGS_BYTES (4 * MIB)
#define LARGE_RING_BYTES (256 * KIB)
#define SMALL_RING_BYTES (16 * KIB)

enum { MAX_LARGE_RINGS = 8 };

/* A request looks at so many lent rings, since each look may be a cache miss. */
enum { MAX_PROBES = 4 };
/* A failed allocation takes system calls, which a rank that is short of memory should not make for
 * every packet. */
enum { PAUSE_AFTER_FAILURE = 1000 };

static const char *allocate(const tutti_memory_ops_t *memory, ring_t *ring, size_t bytes, int node)
{
    void *base;
    const char *problem = memory->reserve(bytes, &base);
    if (problem)
        return problem;
    problem = memory->commit(base, bytes, node);
    if (problem) {
        memory->release(base, NULL);
        return problem;
    }
    tutti_handle_t handle;
    memory->share(base, bytes, &handle);
    ring->base = base;
    ring->offset = handle.offset;
    return NULL;
}

static bool add_ring(ring_pool_t *pool, ring_class_t size_class, int node)
{
    struct ring_list *list = &pool->lists[size_class];
    ring_t *ring = malloc(sizeof(*ring));
    if (ring)
        *ring = (ring_t){.size_class = size_class};
    const char *problem =
        ring ? allocate(pool->memory, ring, list->ring_bytes, node) : "out of memory";
    if (problem) {
        free(ring);
        pool->problem = problem;
        pool->pause = PAUSE_AFTER_FAILURE;
        return false;
    }
    list_append(&list->spare, &ring->link);
    list->count++;
    pool->bytes += list->ring_bytes;
    return true;
}

static bool take_one_back(ring_pool_t *pool, struct ring_list *list, int probes)
{
    for (int probe = 0; probe < probes && probe < list->count; probe++) {
        ring_t *ring = LIST_FIRST(&list->lent, ring_t, link);
        if (pool->take_back(pool->arg, ring->reader)) {
            ring_pool_return(pool, ring);
            return true;
        }
        list_remove(&ring->link);
        list_append(&list->lent, &ring->link);
    }
    return false;
}

bool ring_pool_find_spare(ring_pool_t *pool, ring_class_t size_class, int node)
{
    struct ring_list *list = &pool->lists[size_class];
    if (!list_empty(&list->spare))
        return true;
    if (size_class == RING_SMALL)
        return add_ring(pool, size_class, node) || take_one_back(pool, list, list->count);
    bool may_add = size_class == RING_USUAL || list->count < MAX_LARGE_RINGS;
    if (pool->pause > 0)
        pool->pause--;
    else if (may_add && add_ring(pool, size_class, node))
        return true;
    return take_one_back(pool, list, MAX_PROBES);
}

ring_t *ring_pool_lend(ring_pool_t *pool, ring_class_t size_class, void *reader)
{
    struct ring_list *list = &pool->lists[size_class];
    ASSERT(!list_empty(&list->spare));
    ring_t *ring = LIST_FIRST(&list->spare, ring_t, link);
    list_remove(&ring->link);
    list_append(&list->lent, &ring->link);
    ring->reader = reader;
    return ring;
}

void ring_pool_return(ring_pool_t *pool, ring_t *ring)
{
    ASSERT(ring->reader);
    ring->reader = NULL;
    list_remove(&ring->link);
    list_append(&pool->lists[ring->size_class].spare, &ring->link);
}

void ring_pool_open(ring_pool_t *pool, int host_size)
{
    size_t usual = pool->lists[RING_LARGE].ring_bytes = LARGE_RING_BYTES;
    while (usual > SMALL_RING_BYTES && usual * (size_t)host_size > USUAL_RINGS_BYTES)
        usual /= 2;
    pool->lists[RING_USUAL].ring_bytes = usual;
    pool->lists[RING_SMALL].ring_bytes = SMALL_RING_BYTES;
    for (struct ring_list *list = pool->lists; list < pool->lists + RING_CLASSES; list++) {
        list_init(&list->spare);
        list_init(&list->lent);
    }
}

static void release_all(const ring_pool_t *pool, list_t *rings, const uint32_t *users)
{
    LIST_FOR_EACH (ring, rings, ring_t, link) {
        pool->memory->release(ring->base, users);
        free(ring);
    }
}

void ring_pool_close(ring_pool_t *pool, const uint32_t *users)
{
    for (struct ring_list *list = pool->lists; list < pool->lists + RING_CLASSES; list++) {
        release_all(pool, &list->spare, users);
        release_all(pool, &list->lent, users);
    }
}
