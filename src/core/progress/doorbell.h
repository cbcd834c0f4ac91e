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
 * Invariants:
 * - `sleepers` is never less than the number of raised flags.
 * - Whoever takes a flag down, by an exchange, counts `sleepers` down: one datagram for each sleep.
 * - The page is in the heap of the host's lowest rank, which reuses it only when `users` is zero.
 *   Each rank is counted off once: by itself, or by a rank that closes after its process is gone.
 */
#ifndef CORE_PROGRESS_DOORBELL_H
#define CORE_PROGRESS_DOORBELL_H

#include "core/bootstrap/bootstrap.h"

typedef struct {
    _Alignas(128) uint32_t sleepers; /* so that wakers mostly read one word */
    _Alignas(128) uint32_t users;
    struct {
        uint32_t is_asleep, is_counted_off;
    } ranks[]; /* by rank within the host */
} doorbell_page_t;

/* A closed one is all zeros, with an `fd` of -1. */
typedef struct {
    doorbell_page_t *page;
    int fd;
    const context_t *context;
    int host, host_rank, host_size;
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

#endif
