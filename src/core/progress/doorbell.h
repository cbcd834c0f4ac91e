/* How a sleeping rank is woken by the others of its host, and by its own threads.
 *
 * A host's ranks share a page with a flag for each, and each rank polls a datagram socket.
 *
 *   sleeper   raises its flag, issues a fence, looks for work once more, polls, lowers its flag
 *   waker     stores the work, issues a fence, and if it can take the flag down sends one datagram
 *
 * Both fences are sequentially consistent, so at least one of the two sees the other's store, and
 * no wake-up is lost. test/models/doorbell.pml checks this.
 *
 * A rank that has too many tasks to poll them all *listens*. A waker then also leaves a notice: one
 * of DOORBELL_TOPICS bits, chosen by the team that has news. Notices are only hints, so they need
 * no ordering beyond making the news visible.
 *
 * Invariants:
 * - `sleepers` is never less than the number of raised flags and listening ranks.
 * - Whoever takes a flag down, by an exchange, counts `sleepers` down: one datagram for each sleep.
 * - The page is in the heap of the host's lowest rank, which reuses it only when `users` is zero.
 *   Each rank is counted off once: by itself, or by a rank that closes after its process is gone.
 */
#ifndef CORE_PROGRESS_DOORBELL_H
#define CORE_PROGRESS_DOORBELL_H

#include "core/bootstrap/bootstrap.h"

/* A notice wakes the tasks of all teams that share its topic, so there are more topics than teams
 * in a large job. */
enum { DOORBELL_GROUP_WORDS = 4, DOORBELL_WORDS = 64 * DOORBELL_GROUP_WORDS };
enum { DOORBELL_TOPICS = 64 * DOORBELL_WORDS };

typedef struct {
    uint32_t is_asleep, is_counted_off, is_listening;
} doorbell_rank_t;

typedef struct {
    _Alignas(128) uint64_t groups; /* a bit for each group of `words` that may not be all zeros */
    uint64_t words[DOORBELL_WORDS];
} doorbell_notices_t;

/* The ranks' notices follow. Their flags lie together, since waking a team reads them all. */
typedef struct {
    _Alignas(128) uint32_t sleepers; /* so that wakers mostly read one word */
    _Alignas(128) uint32_t users;
    doorbell_rank_t ranks[]; /* by rank within the host */
} doorbell_page_t;

/* A closed one is all zeros, with an `fd` of -1. */
typedef struct {
    doorbell_page_t *page;
    int fd;
    const context_t *context;
    int host, host_rank, host_size;
    bool is_listening;
} doorbell_t;

/* Collective. Follow it with doorbell_close, whatever it returns. */
tutti_status_t doorbell_open(doorbell_t *doorbell, bootstrap_t *boot, context_t *context);
/* While the heaps are still attached. */
void doorbell_close(doorbell_t *doorbell);

/* It includes the sleeper's fence. */
void doorbell_raise_flag(doorbell_t *doorbell);
void doorbell_lower_flag(doorbell_t *doorbell);
/* Wakes a rank of this host if it is asleep. The caller has issued the fence, and needs no lock. */
void doorbell_ring(const doorbell_t *doorbell, int world_rank);

static inline unsigned doorbell_topic(uint64_t team_id)
{
    return (unsigned)(hash_mix(team_id, 0) % DOORBELL_TOPICS);
}

void doorbell_listen(doorbell_t *doorbell, bool listens);
/* Before doorbell_ring. It does nothing unless that rank listens. */
void doorbell_leave_notice(const doorbell_t *doorbell, int world_rank, unsigned topic);
void doorbell_take_notices(doorbell_t *doorbell, void (*handle)(void *arg, unsigned topic),
                           void *arg);

#endif
