#include "transport/ring_pool.h"

#include <stdlib.h>

#include "utils/assertion.h"

/* The quotas make 4.25 MiB. Each class but the largest has a ring for every peer of a plan that
 * takes a logarithmic number of steps. */
const ring_shape_t ring_shapes[RING_CLASSES] = {
    [RING_SMALL] = {8 * KIB, 4 * KIB, 32},
    [RING_MEDIUM] = {64 * KIB, 16 * KIB, 32},
    [RING_LARGE] = {256 * KIB, 64 * KIB, 8},
};

/* A request looks at so many lent rings, since each look may be a cache miss. */
enum { MAX_PROBES = 4 };
/* A failed allocation takes system calls, which a rank that is short of memory should not make for
 * every packet. */
enum { PAUSE_AFTER_FAILURE = 1000 };

static const char *allocate(const tutti_memory_ops_t *memory, ring_t *ring, int node)
{
    size_t bytes = ring_shapes[ring->size_class].bytes;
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
    const char *problem = ring ? allocate(pool->memory, ring, node) : "out of memory";
    if (problem) {
        free(ring);
        pool->problem = problem;
        list->pause = PAUSE_AFTER_FAILURE;
        return false;
    }
    list_append(&list->spare, &ring->link);
    list->count++;
    pool->bytes += ring_shapes[size_class].bytes;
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
    if (list->pause > 0)
        list->pause--;
    else if (list->count < ring_shapes[size_class].quota && add_ring(pool, size_class, node))
        return true;
    if (take_one_back(pool, list, MAX_PROBES))
        return true;
    return size_class == RING_SMALL &&
           (add_ring(pool, size_class, node) || take_one_back(pool, list, list->count));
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

void ring_pool_open(ring_pool_t *pool)
{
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
