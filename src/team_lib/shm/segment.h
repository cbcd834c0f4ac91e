/* Publish, read, release: how the ranks of a host talk without atomic read-modify-writes.
 *
 * All ranks count the same steps. At a step a rank may publish one slot, which any rank may read.
 * Each rank then releases the step, whether it read anything or not, and a slot's slot is reused
 * once all have. Every word has a single writer: a slot's ticket is stored with release order after
 * its contents, and `released` after the last read of anything that the step's slots point to. */
#ifndef TEAM_LIB_SHM_SEGMENT_H
#define TEAM_LIB_SHM_SEGMENT_H

#include <stdatomic.h>

#include "tutti_team_lib.h"
#include "utils/basics.h"

enum { SEGMENT_SLOTS = 16, SLOT_PAYLOAD = 224 };

/* The first 32 bytes of the payload share the ticket's cache line. */
typedef struct {
    _Atomic uint64_t ticket;
    tutti_signature_t signature;
    double scale;
    _Alignas(32) char payload[SLOT_PAYLOAD];
} segment_slot_t;

/* One rank's part. Processors fetch lines in pairs, hence the 128. */
typedef struct {
    _Alignas(128) _Atomic uint64_t released; /* the first step that it has not */
    _Alignas(128) _Atomic bool failed;       /* rank 0's counts for all */
    uint32_t users;
    _Alignas(256) segment_slot_t slots[SEGMENT_SLOTS];
    _Alignas(4096) char reserve[];
} segment_page_t;

typedef struct {
    const tutti_services_t *services;
    const tutti_group_t *group;
    int rank, size;
    segment_page_t *mine;
    segment_page_t **pages;
    uint64_t step;            /* the first that this rank has not released */
    uint64_t released_by_all; /* a lower bound */
    bool unannounced;         /* sleeping peers have not been told of a store */
} segment_t;

/* Each page ends in `staging_bytes` for the caller. Both return NULL, or what went wrong. */
const char *segment_open(segment_t *segment, const tutti_services_t *services,
                         const tutti_group_t *group, size_t staging_bytes, tutti_team_info_t *info);
const char *segment_connect(segment_t *segment, const tutti_team_info_t *infos);
void segment_close(segment_t *segment, bool declined);

bool segment_poll_releases(segment_t *segment, uint64_t step);
void segment_wake_sleepers(const segment_t *segment);

/* Whether every rank has released all steps before `step`. */
static inline bool segment_released(segment_t *segment, uint64_t step)
{
    return (int64_t)(segment->released_by_all - step) >= 0 || segment_poll_releases(segment, step);
}

/* Having read every rank's slot of a call, a rank knows that all have finished the calls before.
 * Saying so saves reading their counters. */
static inline void segment_assume_released(segment_t *segment, uint64_t step)
{
    if ((int64_t)(step - segment->released_by_all) > 0)
        segment->released_by_all = step;
}

/* This rank's slot for a step, or NULL while the slot's last slot may still be read. */
static inline segment_slot_t *segment_claim(segment_t *segment, uint64_t step)
{
    return segment_released(segment, step - SEGMENT_SLOTS + 1)
               ? &segment->mine->slots[step % SEGMENT_SLOTS]
               : NULL;
}

static inline void segment_publish(segment_t *segment, segment_slot_t *slot, uint64_t step,
                                   tutti_signature_t signature)
{
    slot->signature = signature;
    atomic_store_explicit(&slot->ticket, step, memory_order_release);
    segment->unannounced = true;
}

/* NULL until that rank has published at the step. */
static inline const segment_slot_t *segment_read(const segment_t *segment, int rank, uint64_t step)
{
    const segment_slot_t *slot = &segment->pages[rank]->slots[step % SEGMENT_SLOTS];
    return atomic_load_explicit(&slot->ticket, memory_order_acquire) == step ? slot : NULL;
}

/* The same, for a slot that must belong to `call`; if it does not, this fails the team. */
static inline tutti_status_t segment_read_for(const segment_t *segment, const tutti_task_t *task,
                                              int rank, uint64_t step, const segment_slot_t **slot)
{
    if (!(*slot = segment_read(segment, rank, step)))
        return TUTTI_IN_PROGRESS;
    if (UNLIKELY(!tutti_same_call((*slot)->signature, task->signature)))
        return segment->services->mismatch(task, rank, (*slot)->signature);
    return TUTTI_OK;
}

static inline void segment_release(segment_t *segment)
{
    atomic_store_explicit(&segment->mine->released, ++segment->step, memory_order_release);
    segment->unannounced = true;
}

/* Must follow publishing and releasing before the rank waits or returns. The fence pairs with the
 * one that a peer issues between declaring itself asleep and looking for the last time. */
static inline void segment_announce(segment_t *segment)
{
    if (!segment->unannounced)
        return;
    segment->unannounced = false;
    atomic_thread_fence(memory_order_seq_cst);
    if (UNLIKELY(__atomic_load_n(segment->group->job->sleepers, __ATOMIC_RELAXED)))
        segment_wake_sleepers(segment);
}

/* A rank that gives up calls this before it lets its buffers change... */
static inline void segment_fail(segment_t *segment)
{
    segment->pages[0]->failed = true;
    atomic_thread_fence(memory_order_seq_cst);
}

/* ...so what a peer has read from them is sound if this is still false afterwards. */
static inline bool segment_failed(const segment_t *segment)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&segment->pages[0]->failed, memory_order_relaxed);
}

#endif
