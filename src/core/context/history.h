/* A team's calls in a form that two ranks can compare even when one is far ahead: the last few
 * signatures, and the running hash of all at ever sparser checkpoints. Checkpoint k is the latest
 * call whose number ends in exactly k zero bits.
 *
 * One thread writes. The monitor reads without a lock, and discards what may have been overwritten
 * meanwhile; the release stores keep the writes in order for it. */
#ifndef CORE_CONTEXT_HISTORY_H
#define CORE_CONTEXT_HISTORY_H

#include <stdatomic.h>

#include "tutti_team_lib.h"

enum { HISTORY_RECENT = 32, HISTORY_CHECKPOINTS = 48 };

typedef struct {
    _Atomic uint64_t posted;
    uint64_t hash;
    _Atomic uint64_t recent[HISTORY_RECENT][2];
    _Atomic uint64_t checkpoints[HISTORY_CHECKPOINTS];
} history_t;

static inline uint64_t history_posted(const history_t *history)
{
    return atomic_load_explicit(&history->posted, memory_order_acquire);
}

static inline void history_add(history_t *history, tutti_signature_t signature)
{
    uint64_t number = history_posted(history) + 1;
    int level = __builtin_ctzll(number | (uint64_t)1 << (HISTORY_CHECKPOINTS - 1));
    history->hash =
        ((history->hash << 29 | history->hash >> 35) ^ signature.what) * 0x9e3779b97f4a7c15U +
        signature.which;
    atomic_store_explicit(&history->recent[number % HISTORY_RECENT][0], signature.what,
                          memory_order_release);
    atomic_store_explicit(&history->recent[number % HISTORY_RECENT][1], signature.which,
                          memory_order_release);
    atomic_store_explicit(&history->checkpoints[level], history->hash, memory_order_release);
    atomic_store_explicit(&history->posted, number, memory_order_release);
}

static inline tutti_signature_t history_signature(const history_t *history, uint64_t number)
{
    return (tutti_signature_t){history->recent[number % HISTORY_RECENT][0],
                               history->recent[number % HISTORY_RECENT][1]};
}

#endif
