/* Staging rings, and the job's pool of them.
 *
 * A ring is shared memory that one rank writes in order, a step's data at a time. It remembers each
 * *use* until that step's readers have released it, and only then writes there again. So a call may
 * end as soon as its data is staged, and what is staged never changes under a reader.
 *
 * All uses of a ring are steps of one team. A pooled ring serves one running call at a time, and
 * passes to another team only when it has drained. If its team fails or closes first, the ring
 * leaves the pool and lasts as long as this rank's region of that team. */
#ifndef TEAM_LIB_SHM_STAGING_RING_H
#define TEAM_LIB_SHM_STAGING_RING_H

#include "team_lib/shm/segment.h"

/* A ring has room for so many of its call's largest steps, less the gap that one leaves at the end.
 * A call needs two: with `slices`, a fragment's input and its result are staged at once. */
enum { RING_AREAS = 4, MIN_RING_AREAS = 2, RING_USES = 32 };

typedef struct {
    fifo_t *fifo;
    uint64_t step;
    uint64_t sequence; /* of the step's call */
    uint64_t position; /* in bytes, over all laps */
    ranks_t readers;
} ring_use_t;

typedef struct {
    char *base;
    size_t bytes;
    uint64_t heap, offset; /* of `base` */
    segment_t *segment;    /* of the uses */
    uint64_t lap;          /* the position of `base` in this lap */
    size_t head;           /* the offset at which the next use begins, if it fits */
    unsigned oldest, next; /* the uses between these are not known to be released */
    list_t link;           /* while it is idle in the pool */
    bool is_temporary;     /* it is not the pool's, and ends with its call */
    ring_use_t uses[RING_USES];
} staging_ring_t;

/* `base` lies in this process's heap. */
void staging_ring_open(staging_ring_t *ring, char *base, size_t bytes, segment_t *segment);

static inline const ring_use_t *staging_ring_oldest(const staging_ring_t *ring)
{
    return &ring->uses[ring->oldest % RING_USES];
}

static inline bool staging_ring_drop_oldest(staging_ring_t *ring)
{
    const ring_use_t *use = staging_ring_oldest(ring);
    if (!segment_released(ring->segment, use->fifo, use->readers, use->step + 1))
        return false;
    ring->oldest++;
    return true;
}

/* Room for `bytes`, on a cache line. NULL while the oldest use is in the way. */
static inline char *staging_ring_claim(staging_ring_t *ring, ring_use_t use, size_t bytes)
{
    ASSERT(bytes <= ring->bytes / MIN_RING_AREAS);
    if (ring->head + bytes > ring->bytes) {
        ring->lap += ring->bytes;
        ring->head = 0;
    }
    use.position = ring->lap + ring->head;
    while (ring->next - ring->oldest == RING_USES ||
           (ring->oldest != ring->next &&
            use.position + bytes - staging_ring_oldest(ring)->position > ring->bytes))
        if (!staging_ring_drop_oldest(ring))
            return NULL;
    ring->uses[ring->next++ % RING_USES] = use;
    char *place = ring->base + ring->head;
    ring->head += round_up(bytes, CACHE_LINE);
    return place;
}

/* ---- The pool ---- */

typedef struct {
    list_t idle;           /* the latest first, since that one is in the caches */
    int idle_count, count; /* the second without temporary rings */
} staging_pool_t;

void staging_pool_open(staging_pool_t *pool);
/* After all teams have closed. */
void staging_pool_close(staging_pool_t *pool);

/* A ring of `bytes`, whose uses are all of that team's earlier calls. While the pool's rings are
 * all in use, or memory is short, it is a temporary one of `min_bytes`. NULL if that fails too. */
staging_ring_t *staging_pool_take(staging_pool_t *pool, segment_t *segment, uint64_t sequence,
                                  size_t bytes, size_t min_bytes);

/* After a call's last step. Only a few idle rings may wait for their readers, so that late ones tie
 * up little memory. If this one cannot, the result is false and the call must ask again. */
bool staging_pool_give_back(staging_pool_t *pool, staging_ring_t *ring);

/* For the ring of a call that is cancelled. */
void staging_pool_abandon(staging_pool_t *pool, staging_ring_t *ring);
/* Before a segment closes. */
void staging_pool_forget(staging_pool_t *pool, const segment_t *segment);

#endif
