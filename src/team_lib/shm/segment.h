/* The control segment: how the ranks of a team on one host pass small messages, with plain loads
 * and stores.
 *
 * Each rank owns one region of the segment, which all can map. A region has a FIFO for each of the
 * team's task slots, so calls in different slots share nothing here. A FIFO is a ring of FIFO_CELLS
 * cells and a release counter. The calls of a slot run in the same order on every rank and take the
 * same number of steps, so all ranks number a FIFO's steps alike. Step s uses cell s % FIFO_CELLS.
 *
 * A rank may publish one cell at a step, for some or all ranks to read. A cell has these states:
 *
 *   free       its last readers have released the step that last used the cell
 *   claimed    its owner is writing the payload                          segment_claim
 *   published  its ticket holds the step, and peers may read it          segment_publish, _read
 *   free       its readers have released the step, read or not           segment_release
 *
 * Invariants
 *   - A cell and a release counter have one writer, their owner. So a rank that is stopped or
 *     killed holds no lock, and leaves nothing half done that a peer could see.
 *   - A rank releases a FIFO's steps in order, and publishes no step that it has released.
 *   - released_by_all <= every rank's release counter. Steps wrap, so they are compared by their
 *     difference.
 *   - A cell's payload is used only after its signature has been compared with the reader's own.
 *
 * Memory ordering
 *   - A ticket is stored with release order, after the payload and any data that the payload
 *     points to, and is loaded with acquire order.
 *   - A release counter is stored with release order, after the last read of the step's cells and
 *     of what they point to, and is loaded with acquire order before any of those is overwritten.
 *   - Waking sleepers and the `failed` flag each use a pair of fences, described below.
 *
 * A region outlives its owner's team, since a late peer may still read it: see segment.c. */
#ifndef TEAM_LIB_SHM_SEGMENT_H
#define TEAM_LIB_SHM_SEGMENT_H

#include <stdatomic.h>

#include "team_lib/shm/copy.h"
#include "tutti_team_lib.h"
#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/list.h"

enum { FIFO_CELLS = 8, CELL_PAYLOAD = 608 };

/* The first 32 bytes of the payload share the ticket's cache line. */
typedef struct {
    _Atomic uint64_t ticket;
    tutti_signature_t signature;
    tutti_scale_t scale;
    _Alignas(32) char payload[CELL_PAYLOAD];
} cell_t;

/* For a reader that waits: the lines of the payload that it wants then come with the ticket's, and
 * not one trip between the cores later. */
static inline void cell_prefetch(const cell_t *cell, size_t start, size_t bytes)
{
    size_t at = offsetof(cell_t, payload) + start;
    for (size_t line = max_size(at / CACHE_LINE, 1); line * CACHE_LINE < at + bytes; line++)
        __builtin_prefetch((const char *)cell + line * CACHE_LINE);
}

/* Consecutive ranks, which go on with rank 0 after the team's last. */
typedef struct {
    int first, count;
} ranks_t;

static inline int ranks_at(ranks_t ranks, int index, int size)
{
    int rank = ranks.first + index;
    return rank < size ? rank : rank - size;
}

/* One rank's part of the segment. Processors fetch cache lines in pairs, hence the 128. */
typedef struct {
    uint32_t users;      /* ranks that have not detached; first, so that rings can share it */
    _Atomic bool failed; /* rank 0's stands for the team */
    process_t process;   /* the owner */
    /* For each FIFO, the first step that the owner has not released. The counters lie together so
     * that one cache miss brings a peer all of them. */
    _Alignas(128) _Atomic uint64_t released[TUTTI_MAX_SLOTS];
    /* Readers tell the owner these two; see ways.h and staging.h. */
    _Alignas(128) _Atomic float report;
    _Atomic bool needs_staging;
    /* The cells are followed by each rank's membership word, and then by the team ring. */
    _Alignas(128) cell_t cells[][FIFO_CELLS];
} region_t;

/* What this rank knows of the FIFOs of one task slot, its own and its peers'. */
typedef struct {
    uint64_t step;            /* the first that this rank has not released */
    uint64_t released_by_all; /* a lower bound on the same for all ranks */
    size_t slot;
    ranks_t readers[FIFO_CELLS]; /* of what each of this rank's cells last held */
    ranks_t polled;              /* the last readers that were not all ranks, */
    uint64_t released_by_polled; /* and the same bound for them */
    int laggard;                 /* the rank that was last found not to have released a step */
} fifo_t;

/* What the segments of one job share. */
typedef struct {
    const tutti_services_t *services;
    const tutti_job_t *job;
    list_t retired; /* regions of closed teams, which peers may still use */
    size_t retired_count;
    struct retired_region *spare; /* one that they have left, for the next team */
    process_t process;
    uint64_t stamp;
    uint64_t counters_read; /* for the debug log */
} segment_owner_t;

typedef struct {
    int rank, size;
    region_t *own;
    region_t **regions;       /* by rank; NULL where not attached */
    const uint32_t *sleepers; /* the job's */
    size_t staging_offset;    /* in every region */
    int fifo_count;
    bool shares_users; /* the heap keeps a ring together with the region */
    fifo_t fifos[TUTTI_MAX_SLOTS];
    segment_owner_t *owner;
    const tutti_group_t *group;
    struct retired_region *retired; /* made in advance, so that closing cannot fail */
} segment_t;

/* ---- Life cycle ---- */

/* The segment's words of a rank's team info. */
enum { INFO_HAS_REGION, INFO_HEAP, INFO_OFFSET, SEGMENT_INFO_WORDS };

void segment_owner_open(segment_owner_t *owner, const tutti_services_t *services,
                        const tutti_job_t *job);
/* Looks at that many retired regions, and frees those that no living rank uses. */
void segment_owner_sweep(segment_owner_t *owner, size_t max_regions);
void segment_owner_close(segment_owner_t *owner);

/* Allocates this rank's region, which ends in `staging_bytes` for the caller. Returns NULL, or what
 * went wrong; `info` then tells the peers so, and there is nothing to close. */
const char *segment_open(segment_t *segment, segment_owner_t *owner, const tutti_group_t *group,
                         int fifo_count, size_t staging_bytes, tutti_team_info_t *info);
/* Whether every rank has a region. If not, no rank may attach. */
bool segment_is_complete(const segment_t *segment, const tutti_team_info_t *infos);
/* Maps the peers' regions. If a peer has given up making the team, this is TUTTI_IN_PROGRESS for
 * good, so that the creation ends with the peer's reason when the core hears of it. */
tutti_status_t segment_attach(segment_t *segment, const tutti_team_info_t *infos);
void segment_close(segment_t *segment);
/* False once this rank has left the job: its peers then free their regions without waiting. */
bool segment_sees_peers(const segment_t *segment);

/* ---- Steps ---- */

static inline bool step_before(uint64_t a, uint64_t b)
{
    return (int64_t)(a - b) < 0;
}

static inline fifo_t *segment_fifo(segment_t *segment, const tutti_task_t *task)
{
    ASSERT(task->slot >= 0 && task->slot < segment->fifo_count);
    return &segment->fifos[task->slot];
}

/* The slow part of segment_released, which reads the readers' counters. */
bool segment_poll_releases(segment_t *segment, fifo_t *fifo, ranks_t readers, uint64_t step);

/* Whether those ranks have released all steps before `step`. */
static inline bool segment_released(segment_t *segment, fifo_t *fifo, ranks_t readers,
                                    uint64_t step)
{
    return !step_before(fifo->released_by_all, step) ||
           segment_poll_releases(segment, fifo, readers, step);
}

/* For a caller that has learnt the same from the peers' cells, which saves reading their counters.
 * A rank that publishes a cell of some call has, for one, released the slot's earlier calls. */
static inline void fifo_assume_released(fifo_t *fifo, uint64_t step)
{
    ASSERT(!step_before(fifo->step, step));
    if (step_before(fifo->released_by_all, step))
        fifo->released_by_all = step;
}

static inline cell_t *region_cell(region_t *region, const fifo_t *fifo, uint64_t step)
{
    return &region->cells[fifo->slot][step % FIFO_CELLS];
}

/* This rank's cell for a step, or NULL while the cell is not free. Claiming changes nothing, so a
 * rank may claim a cell and not publish it. */
static inline cell_t *segment_claim(segment_t *segment, fifo_t *fifo, uint64_t step)
{
    ASSERT(step - fifo->step < FIFO_CELLS);
    cell_t *cell = region_cell(segment->own, fifo, step);
    if (UNLIKELY(step_before(fifo->released_by_all, step - FIFO_CELLS + 1)) &&
        !segment_released(segment, fifo, fifo->readers[step % FIFO_CELLS],
                          atomic_load_explicit(&cell->ticket, memory_order_relaxed) + 1))
        return NULL;
    return cell;
}

static inline void segment_publish(fifo_t *fifo, cell_t *cell, uint64_t step, ranks_t readers,
                                   const tutti_task_t *task)
{
    ASSERT(step_before(atomic_load_explicit(&cell->ticket, memory_order_relaxed), step));
    cell->signature = task->signature;
    cell->scale = task->args->scale;
    atomic_store_explicit(&cell->ticket, step, memory_order_release);
    fifo->readers[step % FIFO_CELLS] = readers;
}

/* The signature check. It fails the team if the cell of `rank` belongs to some other call. */
static inline tutti_status_t segment_check_signature(const segment_t *segment,
                                                     const tutti_task_t *task, int rank,
                                                     const cell_t *cell)
{
    if (UNLIKELY(!tutti_same_call(cell->signature, task->signature)))
        return segment->owner->services->mismatch(task, rank, cell->signature);
    return TUTTI_OK;
}

/* Finds the cell of `rank` at the FIFO's current step: TUTTI_IN_PROGRESS until it is published. */
static inline tutti_status_t segment_read(const segment_t *segment, const fifo_t *fifo,
                                          const tutti_task_t *task, int rank, const cell_t **cell)
{
    uint64_t step = fifo->step;
    *cell = region_cell(segment->regions[rank], fifo, step);
    if (atomic_load_explicit(&(*cell)->ticket, memory_order_acquire) != step)
        return TUTTI_IN_PROGRESS;
    return segment_check_signature(segment, task, rank, *cell);
}

/* Releases the FIFO's current step, and so moves on to the next. */
static inline void segment_release(segment_t *segment, fifo_t *fifo)
{
    atomic_store_explicit(&segment->own->released[fifo->slot], ++fifo->step, memory_order_release);
}

/* ---- Waking ---- */

/* Must follow publishing and releasing before the rank waits or returns. The fence pairs with the
 * one that a peer issues between declaring itself asleep and looking for the last time. */
static inline void segment_notify(const segment_t *segment)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (UNLIKELY(__atomic_load_n(segment->sleepers, __ATOMIC_RELAXED)))
        segment->owner->services->wake_team(segment->group);
}

/* ---- Failure ---- */

/* A rank that gives up a call sets the `failed` flag and issues a fence, before it lets any memory
 * change that the call's cells point to. */
void segment_fail(segment_t *segment);

/* So what a peer has read from such memory is sound if the flag is still clear afterwards. */
static inline bool segment_failed(const segment_t *segment)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&segment->regions[0]->failed, memory_order_relaxed);
}

#endif
