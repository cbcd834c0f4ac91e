/* The slow paths of staging. staging.h has the rules. */
#include "team_lib/shm/staging.h"

#include "memory/host/heap.h"
#include "memory/host/memory.h"
#include "utils/shortage.h"

_Static_assert(sizeof(descriptor_t) <= CACHE_LINE - offsetof(cell_t, payload),
               "a descriptor must cost its reader no cache miss of its own");

void staging_open(staging_t *staging, segment_t *segment, staging_pool_t *pool, size_t area_bytes)
{
    *staging = (staging_t){.segment = segment, .pool = pool, .area_bytes = area_bytes};
    staging_ring_open(&staging->team_ring, (char *)segment->own + segment->staging_offset,
                      TEAM_RING_BYTES, segment);
}

/* ---- Writing ---- */

/* Whether the peers will release a use of the team ring however this call fares. */
static bool may_wait_for(const staging_call_t *call, const ring_use_t *use)
{
    bool released_here = step_before(use->step, use->fifo->step);
    return released_here && !step_before(call->task->sequence, use->sequence);
}

size_t staging_ring_bytes(const staging_call_t *call)
{
    size_t area = call->is_large ? call->staging->area_bytes : SMALL_STAGING_BYTES;
    while (area < call->step_bytes)
        area *= 2;
    return RING_AREAS * area;
}

static tutti_status_t take_ring(staging_call_t *call)
{
    staging_t *staging = call->staging;
    segment_t *segment = staging->segment;
    if (!call->is_large && may_wait_for(call, staging_ring_oldest(&staging->team_ring)))
        return TUTTI_IN_PROGRESS;
    staging->fallbacks += !call->is_large;
    size_t min_bytes = MIN_RING_AREAS * (size_t)call->step_bytes;
    call->ring = staging_pool_take(staging->pool, segment, call->task->sequence,
                                   staging_ring_bytes(call), min_bytes);
    if (call->ring)
        return TUTTI_OK;
    const char *limit = shortage_of_some_memory();
    limit = limit ? limit : shortage_explain_file_size(min_bytes);
    return segment->owner->services->fail(
        segment->group, TUTTI_ERR_NO_MEMORY,
        "no shared memory is left for %zu KiB in which to stage a call; %s%sfewer calls in flight "
        "need less",
        divide_up(min_bytes, KIB), limit ? limit : "", limit ? "; " : "");
}

tutti_status_t staging_claim_pooled(staging_call_t *call, ring_use_t use, size_t bytes,
                                    room_t *room)
{
    tutti_status_t status = call->ring ? TUTTI_OK : take_ring(call);
    if (status != TUTTI_OK)
        return status;
    /* A temporary ring has no room for a gap, which steps of one size do not leave. */
    char *place =
        staging_ring_claim(call->ring, use, call->ring->is_temporary ? call->step_bytes : bytes);
    if (!place)
        return TUTTI_IN_PROGRESS;
    *room = (room_t){place,
                     {.heap = call->ring->heap,
                      .offset = call->ring->offset + (uint64_t)(place - call->ring->base),
                      .location = IN_POOLED_RING,
                      .reporter = NO_REPORTER}};
    return TUTTI_OK;
}

bool staging_can_expose(const char *buffer)
{
    uint64_t heap;
    uint64_t offset;
    return buffer && heap_locate(buffer, 1, &heap, &offset);
}

room_t staging_expose(staging_call_t *call, const char *buffer)
{
    room_t room = {.descriptor = {.location = IN_CALLERS_BUFFER, .reporter = NO_REPORTER}};
    ASSERT(staging_can_expose(buffer));
    heap_locate(buffer, 1, &room.descriptor.heap, &room.descriptor.offset);
    call->exposes = true;
    return room;
}

void staging_offer(staging_call_t *call, room_t *room, const char *buffer)
{
    ASSERT(room->descriptor.location == IN_POOLED_RING);
    room->descriptor.buffer = buffer;
    room->descriptor.location = IN_CALLERS_MEMORY;
    call->exposes = true;
}

char *staging_empty_room(staging_call_t *call, uint64_t step, ranks_t readers)
{
    segment_t *segment = call->staging->segment;
    const cell_t *cell = region_cell(segment->own, call->fifo, step);
    /* The cell and the room of a released step may have been used again. */
    if (segment_released(segment, call->fifo, readers, step + 1) ||
        staging_location(cell) != IN_CALLERS_MEMORY)
        return NULL;
    return call->ring->base + (staging_descriptor(cell)->offset - call->ring->offset);
}

void staging_redirect(staging_call_t *call, uint64_t step)
{
    cell_t *cell = region_cell(call->staging->segment->own, call->fifo, step);
    __atomic_store_n(&((descriptor_t *)cell->payload)->location, IN_POOLED_RING, __ATOMIC_RELEASE);
}

/* ---- Reading ---- */

tutti_status_t staging_map(staging_call_t *call, const cell_t *cell, const char **data)
{
    const segment_t *segment = call->staging->segment;
    ASSERT(staging_location(cell) != IN_CALLERS_MEMORY);
    call->read_exposed |= staging_location(cell) == IN_CALLERS_BUFFER;
    tutti_handle_t handle = {.owner = staging_descriptor(cell)->heap,
                             .offset = staging_descriptor(cell)->offset};
    void *mapped;
    const char *problem = host_memory.map(&handle, &mapped);
    *data = mapped;
    if (!problem)
        return TUTTI_OK;
    return segment->owner->services->fail(segment->group, TUTTI_ERR_NO_MEMORY,
                                          "a peer's buffer could not be mapped: %s", problem);
}

bool staging_fetch(staging_call_t *call, int writer, const cell_t *cell, size_t start, char *to,
                   size_t bytes)
{
    region_t *region = call->staging->segment->regions[writer];
    if (atomic_load_explicit(&region->needs_staging, memory_order_relaxed))
        return false;
    if (copy_from_process(&region->process, to, staging_descriptor(cell)->buffer + start, bytes)) {
        call->read_exposed = true;
        return true;
    }
    atomic_store_explicit(&region->needs_staging, true, memory_order_relaxed);
    return false;
}

/* ---- The end of a call ---- */

tutti_status_t staging_let_go(staging_call_t *call, ranks_t readers)
{
    staging_t *staging = call->staging;
    if (call->exposes && !segment_released(staging->segment, call->fifo, readers, call->fifo->step))
        return TUTTI_IN_PROGRESS;
    if (call->ring && !staging_pool_give_back(staging->pool, call->ring))
        return TUTTI_IN_PROGRESS;
    call->ring = NULL;
    return TUTTI_OK;
}

void staging_cancel(staging_call_t *call)
{
    if (call->ring)
        staging_pool_abandon(call->staging->pool, call->ring);
    call->ring = NULL;
}
