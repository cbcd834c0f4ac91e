/* The writer's choice of staging, and the job's pool of rings. staging.h has the rules. */
#include "team_lib/shm/staging.h"

#include <stdlib.h>

#include "memory/host/heap.h"

/* Large rings take megabytes each, and a call can do without. It cannot do without a small one, so
 * only the idle ones of those are limited. */
enum { MAX_LARGE_RINGS = 4, MAX_IDLE_RINGS = 8 };

_Static_assert(sizeof(descriptor_t) <= CACHE_LINE - offsetof(cell_t, payload),
               "a descriptor must cost its reader no cache miss of its own");

struct staging_ring {
    ring_list_t *list;
    staging_ring_t *next_idle;
    char *base;
    uint64_t heap, offset; /* of `base` */
    size_t length;         /* of the part that the current call goes round */
    size_t next;
};

/* ---- The pool ---- */

/* Room for a call's staged steps, and for the gap that one may leave at the end. */
static size_t min_ring_bytes(size_t area_bytes)
{
    return (STAGING_AREAS + 1) * area_bytes;
}

void staging_pool_open(staging_pool_t *pool, size_t large_ring_bytes, size_t large_area)
{
    ASSERT(large_area >= TEAM_AREA_BYTES && large_area <= MAX_AREA_BYTES);
    *pool = (staging_pool_t){.large.bytes = max_size(large_ring_bytes, min_ring_bytes(large_area)),
                             .small.bytes = min_ring_bytes(TEAM_AREA_BYTES),
                             .large_area = large_area};
}

static staging_ring_t *create_ring(ring_list_t *list)
{
    staging_ring_t *ring = calloc(1, sizeof(*ring));
    void *base;
    if (!ring || heap_allocate(list->bytes, list->bytes, &base) != 0) {
        free(ring);
        return NULL;
    }
    ring->list = list;
    ring->base = base;
    heap_locate(base, list->bytes, &ring->heap, &ring->offset);
    list->count++;
    return ring;
}

static void destroy_ring(staging_ring_t *ring)
{
    ring->list->count--;
    heap_free(ring->base, NULL);
    free(ring);
}

/* NULL for lack of memory. */
static staging_ring_t *take_ring(ring_list_t *list)
{
    staging_ring_t *ring = list->idle;
    if (!ring)
        return create_ring(list);
    list->idle = ring->next_idle;
    list->idle_count--;
    return ring;
}

static void close_list(ring_list_t *list)
{
    ASSERT(list->idle_count == list->count);
    while (list->idle)
        destroy_ring(take_ring(list));
}

void staging_pool_close(staging_pool_t *pool)
{
    close_list(&pool->large);
    close_list(&pool->small);
}

void staging_take_large_ring(staging_call_t *call)
{
    staging_pool_t *pool = call->staging->pool;
    ASSERT(!call->ring);
    if (pool->large.idle || pool->large.count < MAX_LARGE_RINGS)
        call->ring = take_ring(&pool->large);
    if (!call->ring)
        return;
    /* A call that streams through the shared cache needs the room there more. */
    bool is_short = call->task->args->bytes <= pool->large.bytes / 4;
    call->ring->length = is_short ? pool->large.bytes : min_ring_bytes(pool->large_area);
}

static tutti_status_t take_small_ring(staging_call_t *call)
{
    staging_pool_t *pool = call->staging->pool;
    const segment_t *segment = call->staging->segment;
    call->ring = take_ring(&pool->small);
    if (!call->ring)
        return segment->owner->services->fail(
            segment->group, TUTTI_ERR_NO_MEMORY,
            "no shared memory is left to stage one more call in flight; check `ulimit -f`, or "
            "post fewer calls at once");
    call->ring->length = pool->small.bytes;
    pool->fallbacks++;
    return TUTTI_OK;
}

void staging_return_ring(staging_call_t *call)
{
    staging_ring_t *ring = call->ring;
    call->ring = NULL;
    if (!ring)
        return;
    if (ring->list->idle_count == MAX_IDLE_RINGS) {
        destroy_ring(ring);
        return;
    }
    ring->next_idle = ring->list->idle;
    ring->list->idle = ring;
    ring->list->idle_count++;
}

/* ---- Writing ---- */

void staging_open(staging_t *staging, segment_t *segment, staging_pool_t *pool)
{
    fifo_t *first = &segment->fifos[0];
    *staging = (staging_t){.segment = segment, .pool = pool, .last_fifo = first};
    for (int area = 0; area < STAGING_AREAS; area++)
        staging->areas[area] = (area_use_t){.fifo = first, .end = first->step};
}

static void set_place(staging_call_t *call, location_t location, uint64_t heap, uint64_t offset)
{
    call->own.location = location;
    call->own.heap = heap;
    call->own.offset = offset;
}

/* Writing a line that a reader still has in its cache takes twice as long or more, so the steps of
 * one call after another move on through a large ring, which outgrows that cache. */
static tutti_status_t claim_in_ring(staging_call_t *call, uint64_t step, size_t bytes, char **place)
{
    staging_ring_t *ring = call->ring;
    bytes = round_up(bytes, CACHE_LINE);
    ASSERT(min_ring_bytes(bytes) <= ring->length);
    if (!segment_released(call->staging->segment, call->fifo, step - STAGING_AREAS + 1))
        return TUTTI_IN_PROGRESS;
    size_t start = ring->next + bytes <= ring->length ? ring->next : 0;
    ring->next = start + bytes;
    set_place(call, IN_POOLED_STAGING, ring->heap, ring->offset + start);
    *place = ring->base + start;
    return TUTTI_OK;
}

static char *take_area(staging_call_t *call, unsigned area, uint64_t step)
{
    staging_t *staging = call->staging;
    size_t offset = staging->segment->staging_offset + area * TEAM_AREA_BYTES;
    staging->areas[area] =
        (area_use_t){.fifo = call->fifo, .end = step + 1, .sequence = call->task->sequence};
    staging->next_area = area + 1;
    set_place(call, IN_TEAM_STAGING, 0, offset);
    return (char *)staging->segment->own + offset;
}

/* Whether the peers will release a busy area however this call fares. */
static bool may_wait_for(const staging_call_t *call, const area_use_t *use)
{
    bool released_here = !step_before(use->fifo->step, use->end);
    bool of_later_call = (int64_t)(use->sequence - call->task->sequence) > 0;
    return released_here && !of_later_call;
}

tutti_status_t staging_claim(staging_call_t *call, uint64_t step, size_t bytes, char **place)
{
    if (call->ring)
        return claim_in_ring(call, step, bytes, place);
    ASSERT(bytes <= TEAM_AREA_BYTES);
    staging_t *staging = call->staging;
    for (unsigned tried = 0; tried < STAGING_AREAS; tried++) {
        unsigned area = (staging->next_area + tried) % STAGING_AREAS;
        const area_use_t *use = &staging->areas[area];
        if (segment_released(staging->segment, use->fifo, use->end)) {
            *place = take_area(call, area, step);
            return TUTTI_OK;
        }
        if (may_wait_for(call, use))
            return TUTTI_IN_PROGRESS;
    }
    tutti_status_t status = take_small_ring(call);
    return status == TUTTI_OK ? claim_in_ring(call, step, bytes, place) : status;
}

bool staging_can_expose(const char *buffer)
{
    uint64_t heap;
    uint64_t offset;
    return buffer && heap_locate(buffer, 1, &heap, &offset);
}

void staging_expose(staging_call_t *call, const char *buffer)
{
    uint64_t heap = 0;
    uint64_t offset = 0;
    ASSERT(staging_can_expose(buffer));
    heap_locate(buffer, 1, &heap, &offset);
    set_place(call, IN_CALLERS_BUFFER, heap, offset);
    call->exposes = true;
}

/* ---- Reading ---- */

tutti_status_t staging_map(staging_call_t *call, const descriptor_t *descriptor, const char **data)
{
    const segment_t *segment = call->staging->segment;
    call->read_revocable = true;
    *data = heap_map(descriptor->heap, descriptor->offset);
    if (*data)
        return TUTTI_OK;
    return segment->owner->services->fail(segment->group, TUTTI_ERR_NO_MEMORY,
                                          "a peer's buffer could not be mapped; check `ulimit -v`");
}
