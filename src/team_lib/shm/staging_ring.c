#include "team_lib/shm/staging_ring.h"

#include <stdlib.h>

#include "memory/host/heap.h"

enum { MAX_RINGS = 8, MAX_UNREAD_RINGS = 4 };

void staging_ring_open(staging_ring_t *ring, char *base, size_t bytes, segment_t *segment)
{
    *ring = (staging_ring_t){.base = base,
                             .bytes = bytes,
                             .segment = segment,
                             .lap = NEAR_WRAP_64,
                             .oldest = NEAR_WRAP_32,
                             .next = NEAR_WRAP_32};
    heap_locate(base, bytes, &ring->heap, &ring->offset);
}

static bool is_empty(const staging_ring_t *ring)
{
    return ring->oldest == ring->next;
}

/* Drops the uses that are released, and returns whether that was all. */
static bool drain(staging_ring_t *ring)
{
    while (!is_empty(ring) && segment_sees_peers(ring->segment) && staging_ring_drop_oldest(ring))
        continue;
    return is_empty(ring);
}

static staging_ring_t *create(segment_t *segment, size_t bytes)
{
    staging_ring_t *ring = malloc(sizeof(*ring));
    void *base;
    if (!ring || heap_allocate(bytes, bytes, &base) != 0) {
        free(ring);
        return NULL;
    }
    staging_ring_open(ring, base, bytes, segment);
    return ring;
}

static void destroy(staging_pool_t *pool, staging_ring_t *ring)
{
    pool->count -= !ring->is_temporary;
    bool is_in_use = !is_empty(ring);
    if (is_in_use)
        ring->segment->shares_users = true;
    heap_free(ring->base, is_in_use ? &ring->segment->own->users : NULL);
    free(ring);
}

/* ---- The pool ---- */

static staging_ring_t *remove_idle(staging_pool_t *pool, staging_ring_t *ring)
{
    list_remove(&ring->link);
    pool->idle_count--;
    return ring;
}

static void add_idle(staging_pool_t *pool, staging_ring_t *ring)
{
    list_append(pool->idle.next, &ring->link); /* before the first */
    pool->idle_count++;
}

/* Frees the empty ring that has been idle for longest, if there is one. */
static void free_stalest(staging_pool_t *pool)
{
    staging_ring_t *stalest = NULL;
    LIST_FOR_EACH (idle, &pool->idle, staging_ring_t, link)
        if (is_empty(idle))
            stalest = idle;
    if (stalest)
        destroy(pool, remove_idle(pool, stalest));
}

void staging_pool_open(staging_pool_t *pool)
{
    list_init(&pool->idle);
    pool->idle_count = pool->count = 0;
}

void staging_pool_close(staging_pool_t *pool)
{
    LIST_FOR_EACH (ring, &pool->idle, staging_ring_t, link) {
        ASSERT(is_empty(ring));
        destroy(pool, ring);
    }
}

/* A ring serves its team's calls in order, so the newest use is that of the latest. */
static bool has_only_earlier_calls(const staging_ring_t *ring, const segment_t *segment,
                                   uint64_t sequence)
{
    return !is_empty(ring) && ring->segment == segment &&
           !step_before(sequence, ring->uses[(ring->next - 1) % RING_USES].sequence);
}

staging_ring_t *staging_pool_take(staging_pool_t *pool, segment_t *segment, uint64_t sequence,
                                  size_t bytes, size_t min_bytes)
{
    LIST_FOR_EACH (ring, &pool->idle, staging_ring_t, link)
        if (ring->bytes == bytes &&
            (has_only_earlier_calls(ring, segment, sequence) || drain(ring))) {
            ring->segment = segment;
            return remove_idle(pool, ring);
        }
    if (pool->count == MAX_RINGS)
        free_stalest(pool);
    staging_ring_t *ring = pool->count < MAX_RINGS ? create(segment, bytes) : NULL;
    if (ring) {
        pool->count++;
        return ring;
    }
    ring = create(segment, min_bytes);
    if (ring)
        ring->is_temporary = true;
    return ring;
}

static int count_unread(staging_pool_t *pool)
{
    int count = 0;
    LIST_FOR_EACH (ring, &pool->idle, staging_ring_t, link)
        count += !drain(ring);
    return count;
}

bool staging_pool_give_back(staging_pool_t *pool, staging_ring_t *ring)
{
    bool may_be_unread = !ring->is_temporary && (pool->idle_count < MAX_UNREAD_RINGS ||
                                                 count_unread(pool) < MAX_UNREAD_RINGS);
    if (!may_be_unread && !drain(ring))
        return false;
    if (ring->is_temporary)
        destroy(pool, ring);
    else
        add_idle(pool, ring);
    return true;
}

void staging_pool_abandon(staging_pool_t *pool, staging_ring_t *ring)
{
    if (drain(ring) && !ring->is_temporary)
        add_idle(pool, ring);
    else
        destroy(pool, ring);
}

void staging_pool_forget(staging_pool_t *pool, const segment_t *segment)
{
    LIST_FOR_EACH (ring, &pool->idle, staging_ring_t, link)
        if (ring->segment == segment && !drain(ring))
            destroy(pool, remove_idle(pool, ring));
}
