/* Where the data of a step lies when it is too long for a cell. The writer alone decides, and its
 * cell carries a descriptor that says where:
 *
 *   team staging     STAGING_AREAS areas at the end of the writer's region, taken in turn by the
 *                    steps of all slots. An area is left alone until every rank has released its
 *                    step, so the call need not wait for its readers.
 *   pooled staging   a ring that one call has from the job's pool, until all its readers are done.
 *                    A large ring is asked for; a small one is the fallback for team staging.
 *   caller's buffer  if that is in the shared heap. The call waits for its readers likewise.
 *
 * Ranks may start the calls of different slots in different orders, and may hold a call back until
 * an earlier one has ended. So a step waits for a busy area only if this rank has itself released
 * the step that used it, and that step is not of a later call. Every wait is then for an earlier
 * call or an earlier step, and there can be no cycle. If all areas are busy otherwise, the call
 * takes a small ring. Calls that run one at a time never do.
 *
 * A failed call takes back its ring and its buffers at once. A rank that has read either checks
 * segment_failed before it lets the result count. */
#ifndef TEAM_LIB_SHM_STAGING_H
#define TEAM_LIB_SHM_STAGING_H

#include "team_lib/shm/segment.h"

/* A call has at most STAGING_AREAS steps staged at once, in a ring too. */
enum { STAGING_AREAS = 4 };
#define TEAM_AREA_BYTES (48 * KIB)
#define MAX_AREA_BYTES MIB

/* ---- The job's pool ---- */

typedef struct staging_ring staging_ring_t;

typedef struct {
    size_t bytes;
    staging_ring_t *idle; /* a stack, so that the ring in use is the one in the caches */
    int idle_count, count;
} ring_list_t;

typedef struct {
    ring_list_t large, small;
    size_t large_area; /* the most that one step puts into a large ring */
    uint64_t fallbacks;
} staging_pool_t;

void staging_pool_open(staging_pool_t *pool, size_t large_ring_bytes, size_t large_area);
void staging_pool_close(staging_pool_t *pool);

/* ---- A team's staging ---- */

/* The last use of an area. */
typedef struct {
    fifo_t *fifo;
    uint64_t end; /* the area is free once all ranks have released the steps before this */
    uint64_t sequence;
} area_use_t;

typedef struct {
    segment_t *segment;
    staging_pool_t *pool;
    area_use_t areas[STAGING_AREAS];
    unsigned next_area;
    fifo_t *last_fifo; /* in which this rank last wrote or read a descriptor */
} staging_t;

void staging_open(staging_t *staging, segment_t *segment, staging_pool_t *pool);

/* ---- A call's use of it ---- */

/* "This rank has released the steps of that slot before `step`." A rank learns from a call's cells
 * that the slot's earlier calls are released, but the areas that it needs next were used in other
 * slots. So descriptors piggyback this for the call that staged before theirs, and a run of
 * blocking calls never has to fetch the peers' release counters. */
typedef struct {
    uint64_t step;
    uint32_t slot;
} __attribute__((packed)) credit_t;

typedef enum { IN_TEAM_STAGING, IN_POOLED_STAGING, IN_CALLERS_BUFFER } location_t;

/* The payload of a cell whose data is elsewhere. It fits the ticket's cache line. */
typedef struct {
    uint64_t heap;   /* unused for team staging */
    uint64_t offset; /* in that heap, or in the writer's region */
    credit_t credit;
    location_t location;
} descriptor_t;

typedef struct {
    staging_t *staging;
    const tutti_task_t *task;
    fifo_t *fifo;
    staging_ring_t *ring; /* or NULL */
    descriptor_t own;     /* this rank's credit, and the place of the step that it is writing */
    int equal_credits;    /* among the peers' descriptors of the current step */
    bool exposes;         /* peers read the caller's buffers */
    bool read_revocable;  /* this rank has read memory that its owner takes back on failure */
} staging_call_t;

static inline void staging_begin(staging_call_t *call, staging_t *staging, const tutti_task_t *task)
{
    *call = (staging_call_t){.staging = staging,
                             .task = task,
                             .fifo = segment_fifo(staging->segment, task),
                             .own.credit = {.step = staging->last_fifo->step,
                                            .slot = (uint32_t)staging->last_fifo->slot}};
}

/* Before the call's first step. It leaves `ring` NULL if no large ring is to be had. */
void staging_take_large_ring(staging_call_t *call);

/* Claims room for `bytes` at a step. The caller must then fill `*place`, and describe and publish
 * its cell. TUTTI_IN_PROGRESS while the room may still be read. */
tutti_status_t staging_claim(staging_call_t *call, uint64_t step, size_t bytes, char **place);

/* Whether peers can read this buffer in place. staging_expose takes such a one in place of room. */
bool staging_can_expose(const char *buffer);
void staging_expose(staging_call_t *call, const char *buffer);

/* Puts what was last claimed or exposed into a cell. Do so only after the data is written: readers
 * spin on the cell's line, and would take it back before the ticket follows. That cost a call of
 * 1 KiB a tenth of its time. */
static inline void staging_describe(const staging_call_t *call, cell_t *cell)
{
    *(descriptor_t *)cell->payload = call->own;
}

/* The slow part of staging_find. */
tutti_status_t staging_map(staging_call_t *call, const descriptor_t *descriptor, const char **data);

static inline const descriptor_t *staging_descriptor(const cell_t *cell)
{
    return (const descriptor_t *)cell->payload;
}

/* Finds what the cell of `writer` describes. At most once for each writer and step. */
static inline tutti_status_t staging_find(staging_call_t *call, int writer, const cell_t *cell,
                                          const char **data)
{
    const descriptor_t *descriptor = staging_descriptor(cell);
    call->equal_credits += descriptor->credit.step == call->own.credit.step &&
                           descriptor->credit.slot == call->own.credit.slot;
    if (descriptor->location != IN_TEAM_STAGING)
        return staging_map(call, descriptor, data);
    *data = (const char *)call->staging->segment->regions[writer] + descriptor->offset;
    return TUTTI_OK;
}

/* Follows the reads of each step whose cells are descriptors. */
static inline void staging_end_step(staging_call_t *call)
{
    segment_t *segment = call->staging->segment;
    ASSERT(call->equal_credits < segment->size);
    if (call->equal_credits == segment->size - 1)
        fifo_assume_released(&segment->fifos[call->own.credit.slot], call->own.credit.step);
    call->equal_credits = 0;
    call->staging->last_fifo = call->fifo;
}

/* Whether what the call has read so far may have been changed under it. */
static inline bool staging_is_revoked(const staging_call_t *call)
{
    return call->read_revocable && segment_failed(call->staging->segment);
}

/* Gives back the ring, if there is one. Either the readers are done, or the segment has failed. */
void staging_return_ring(staging_call_t *call);

/* Polled after the call's last step, until the call may end. If a peer has taken its memory back,
 * that is never: the core hears of the failure, and cancels the task. */
static inline tutti_status_t staging_finish(staging_call_t *call)
{
    if (staging_is_revoked(call))
        return TUTTI_IN_PROGRESS;
    call->read_revocable = false;
    if (!call->ring && !call->exposes)
        return TUTTI_OK;
    if (!segment_released(call->staging->segment, call->fifo, call->fifo->step))
        return TUTTI_IN_PROGRESS;
    staging_return_ring(call);
    return TUTTI_OK;
}

#endif
