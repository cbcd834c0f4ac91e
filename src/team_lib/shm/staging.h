/* Where the data of a step lies when it is too long for a cell. The writer alone decides, and its
 * cell carries a descriptor that says where:
 *
 *   team ring        at the end of the writer's region, shared by the small calls of all slots
 *   pooled ring      for a large call, and for a small one that finds the team ring blocked
 *   caller's buffer  if that is in the shared heap, where the readers map it
 *   caller's memory  anywhere else, from where the kernel copies it for the readers
 *
 * A call that has staged its data may end at once; see staging_ring.h. One that *exposes* its
 * buffer in either of the other two ways waits for its readers. If it fails, it takes the buffer
 * back at once, so a rank that has read one checks segment_failed before it lets the result count.
 *
 * Ranks may start the calls of different slots in different orders, and may hold a call back until
 * an earlier one has ended. So a step waits for room in the team ring only if this rank has itself
 * released the step that is in the way, and that step is not of a later call. Every wait is then
 * for an earlier call or an earlier step, and there can be no cycle. Calls that run one at a time
 * never find the team ring blocked.
 *
 * The kernel may refuse a copy at any time, so a step in the caller's memory has its room in a ring
 * too. A reader that is refused sets `needs_staging` in the writer's region. The writer then fills
 * that room and changes the descriptor's location, with release order. */
#ifndef TEAM_LIB_SHM_STAGING_H
#define TEAM_LIB_SHM_STAGING_H

#include "team_lib/shm/staging_ring.h"

/* A call is small if it stages no more than this in all. */
#define SMALL_STAGING_BYTES (32 * KIB)
#define TEAM_RING_BYTES (RING_AREAS * SMALL_STAGING_BYTES)

typedef struct {
    segment_t *segment;
    staging_pool_t *pool;
    size_t area_bytes;
    uint64_t fallbacks; /* small calls that took a pooled ring */
    staging_ring_t team_ring;
} staging_t;

void staging_open(staging_t *staging, segment_t *segment, staging_pool_t *pool, size_t area_bytes);

typedef enum { IN_TEAM_RING, IN_POOLED_RING, IN_CALLERS_BUFFER, IN_CALLERS_MEMORY } location_t;

enum { NO_REPORTER = -1 };

/* The payload of a cell whose data is elsewhere. It fits the ticket's cache line. */
typedef struct {
    uint64_t heap, offset;
    const char *buffer; /* in the caller's memory */
    location_t location;
    int reporter; /* the reader that is to time this step, for the writer's tuner */
} descriptor_t;

typedef struct {
    staging_t *staging;
    const tutti_task_t *task;
    fifo_t *fifo;
    staging_ring_t *ring; /* from the pool, or NULL */
    uint32_t step_bytes;  /* the most that the call stages at one step */
    bool is_large;
    bool exposes;
    bool read_exposed; /* this rank has read a peer's buffer */
} staging_call_t;

static inline void staging_begin(staging_call_t *call, staging_t *staging, const tutti_task_t *task,
                                 size_t step_bytes, bool is_large)
{
    *call = (staging_call_t){.staging = staging,
                             .task = task,
                             .fifo = segment_fifo(staging->segment, task),
                             .step_bytes = (uint32_t)round_up(step_bytes, CACHE_LINE),
                             .is_large = is_large};
}

/* The size of the pooled ring that suits the call. */
size_t staging_ring_bytes(const staging_call_t *call);

/* ---- Writing ---- */

/* A step's room, and what its cell is to say of it. */
typedef struct {
    char *place; /* NULL for an exposed buffer */
    descriptor_t descriptor;
} room_t;

/* The slow part of staging_claim. */
tutti_status_t staging_claim_pooled(staging_call_t *call, ring_use_t use, size_t bytes,
                                    room_t *room);

/* Claims room for `bytes` at a step. The caller must then fill it, and describe and publish its
 * cell. TUTTI_IN_PROGRESS while the room may still be read. */
static inline tutti_status_t staging_claim(staging_call_t *call, uint64_t step, ranks_t readers,
                                           size_t bytes, room_t *room)
{
    ring_use_t use = {call->fifo, step, call->task->sequence, .readers = readers};
    char *place = call->is_large || call->ring
                      ? NULL
                      : staging_ring_claim(&call->staging->team_ring, use, bytes);
    if (!place)
        return staging_claim_pooled(call, use, bytes, room);
    *room = (room_t){place,
                     {.offset = (uint64_t)(place - (char *)call->staging->segment->own),
                      .location = IN_TEAM_RING,
                      .reporter = NO_REPORTER}};
    return TUTTI_OK;
}

/* Whether peers can map this buffer. staging_expose takes such a one in place of room. */
bool staging_can_expose(const char *buffer);
room_t staging_expose(staging_call_t *call, const char *buffer);

/* Leaves claimed room empty, and has the readers ask the kernel for this buffer. */
void staging_offer(staging_call_t *call, room_t *room, const char *buffer);

/* Do this only after the data is written: readers spin on the cell's line, and would take it back
 * before the ticket follows. That cost a call of 1 KiB a tenth of its time. */
static inline void staging_describe(cell_t *cell, const room_t *room)
{
    *(descriptor_t *)cell->payload = room->descriptor;
}

/* Whether a reader of this team has been refused this rank's memory. */
static inline bool staging_is_needed(const staging_t *staging)
{
    return atomic_load_explicit(&staging->segment->own->needs_staging, memory_order_relaxed);
}

/* The empty room of a published step that its readers may still need, or NULL. Once the caller has
 * filled it, staging_redirect sends them there. */
char *staging_empty_room(staging_call_t *call, uint64_t step, ranks_t readers);
void staging_redirect(staging_call_t *call, uint64_t step);

/* ---- Reading ---- */

static inline const descriptor_t *staging_descriptor(const cell_t *cell)
{
    return (const descriptor_t *)cell->payload;
}

static inline location_t staging_location(const cell_t *cell)
{
    return __atomic_load_n(&staging_descriptor(cell)->location, __ATOMIC_ACQUIRE);
}

/* The slow part of staging_find. */
tutti_status_t staging_map(staging_call_t *call, const cell_t *cell, const char **data);

/* Finds what the cell of `writer` describes, unless that is in the caller's memory. */
static inline tutti_status_t staging_find(staging_call_t *call, int writer, const cell_t *cell,
                                          const char **data)
{
    if (staging_location(cell) != IN_TEAM_RING)
        return staging_map(call, cell, data);
    *data =
        (const char *)call->staging->segment->regions[writer] + staging_descriptor(cell)->offset;
    return TUTTI_OK;
}

/* Copies from `start` in the caller's memory of `writer`. If the kernel refuses, the result is
 * false and the writer will stage the step; the caller must notify it. */
bool staging_fetch(staging_call_t *call, int writer, const cell_t *cell, size_t start, char *to,
                   size_t bytes);

/* ---- The end of a call ---- */

/* The slow part of staging_finish. */
tutti_status_t staging_let_go(staging_call_t *call, ranks_t readers);

/* Polled after the call's last step, until the call may end. If a peer has taken its buffer back,
 * that is never: the core hears of the failure, and cancels the task. */
static inline tutti_status_t staging_finish(staging_call_t *call, ranks_t readers)
{
    if (call->read_exposed && segment_failed(call->staging->segment))
        return TUTTI_IN_PROGRESS;
    call->read_exposed = false;
    return call->ring || call->exposes ? staging_let_go(call, readers) : TUTTI_OK;
}

/* Follows segment_fail. */
void staging_cancel(staging_call_t *call);

#endif
