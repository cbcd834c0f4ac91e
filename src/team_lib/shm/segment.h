/* Publish, read, release: how the ranks of a host talk without atomic read-modify-writes.
 *
 * All ranks count the same steps. At a step a rank may publish one note, which any rank may read.
 * Each rank then releases the step, whether it read anything or not, and a note's slot is reused
 * once all have. Every word has a single writer: a note's ticket is stored with release order after
 * its contents, and `released` after the last read of anything that the step's notes point to. */
#ifndef TEAM_LIB_SHM_SEGMENT_H
#define TEAM_LIB_SHM_SEGMENT_H

#include <stdatomic.h>

#include "tutti_team_lib.h"
#include "utils/basics.h"

enum { BOARD_SLOTS = 16, NOTE_PAYLOAD = 224 };

/* The first 32 bytes of the payload share the ticket's cache line. */
typedef struct {
    _Atomic uint64_t ticket;
    tutti_signature_t signature;
    double scale;
    _Alignas(32) char payload[NOTE_PAYLOAD];
} note_t;

/* One rank's part. Processors fetch lines in pairs, hence the 128. */
typedef struct {
    _Alignas(128) _Atomic uint64_t released; /* the first step that it has not */
    _Alignas(128) _Atomic bool failed;       /* rank 0's counts for all */
    uint32_t users;
    _Alignas(256) note_t notes[BOARD_SLOTS];
    _Alignas(4096) char reserve[];
} board_page_t;

typedef struct {
    const tutti_services_t *services;
    const tutti_group_t *group;
    int rank, size;
    board_page_t *mine;
    board_page_t **pages;
    uint64_t step;            /* the first that this rank has not released */
    uint64_t released_by_all; /* a lower bound */
    bool unannounced;         /* sleeping peers have not been told of a store */
} board_t;

/* Each page ends in `reserve_bytes` for the caller. Both return NULL, or what went wrong. */
const char *board_open(board_t *board, const tutti_services_t *services, const tutti_group_t *group,
                       size_t reserve_bytes, tutti_card_t *card);
const char *board_connect(board_t *board, const tutti_card_t *cards);
void board_close(board_t *board, bool declined);

bool board_poll_releases(board_t *board, uint64_t step);
void board_wake_sleepers(const board_t *board);

/* Whether every rank has released all steps before `step`. */
static inline bool board_released(board_t *board, uint64_t step)
{
    return (int64_t)(board->released_by_all - step) >= 0 || board_poll_releases(board, step);
}

/* Having read every rank's note of a call, a rank knows that all have finished the calls before.
 * Saying so saves reading their counters. */
static inline void board_assume_released(board_t *board, uint64_t step)
{
    if ((int64_t)(step - board->released_by_all) > 0)
        board->released_by_all = step;
}

/* This rank's note for a step, or NULL while the slot's last note may still be read. */
static inline note_t *board_claim(board_t *board, uint64_t step)
{
    return board_released(board, step - BOARD_SLOTS + 1) ? &board->mine->notes[step % BOARD_SLOTS]
                                                         : NULL;
}

static inline void board_publish(board_t *board, note_t *note, uint64_t step,
                                 tutti_signature_t signature)
{
    note->signature = signature;
    atomic_store_explicit(&note->ticket, step, memory_order_release);
    board->unannounced = true;
}

/* NULL until that rank has published at the step. */
static inline const note_t *board_read(const board_t *board, int rank, uint64_t step)
{
    const note_t *note = &board->pages[rank]->notes[step % BOARD_SLOTS];
    return atomic_load_explicit(&note->ticket, memory_order_acquire) == step ? note : NULL;
}

/* The same, for a note that must belong to `call`; if it does not, this fails the team. */
static inline tutti_status_t board_read_for(const board_t *board, const tutti_descriptor_t *call,
                                            int rank, uint64_t step, const note_t **note)
{
    if (!(*note = board_read(board, rank, step)))
        return TUTTI_IN_PROGRESS;
    if (UNLIKELY(!tutti_same_call((*note)->signature, call->signature)))
        return board->services->mismatch(board->group, call, rank, (*note)->signature);
    return TUTTI_OK;
}

static inline void board_release(board_t *board)
{
    atomic_store_explicit(&board->mine->released, ++board->step, memory_order_release);
    board->unannounced = true;
}

/* Must follow publishing and releasing before the rank waits or returns. The fence pairs with the
 * one that a peer issues between declaring itself asleep and looking for the last time. */
static inline void board_announce(board_t *board)
{
    if (!board->unannounced)
        return;
    board->unannounced = false;
    atomic_thread_fence(memory_order_seq_cst);
    if (UNLIKELY(__atomic_load_n(board->group->job->sleepers, __ATOMIC_RELAXED)))
        board_wake_sleepers(board);
}

/* A rank that gives up calls this before it lets its buffers change... */
static inline void board_fail(board_t *board)
{
    board->pages[0]->failed = true;
    atomic_thread_fence(memory_order_seq_cst);
}

/* ...so what a peer has read from them is sound if this is still false afterwards. */
static inline bool board_failed(const board_t *board)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&board->pages[0]->failed, memory_order_relaxed);
}

#endif
