/* How a sleeping rank is woken by the others of its host, and by its own threads.
 *
 * The sleeper raises its flag, issues a fence, and looks for work once more before it polls.
 * Whoever makes work stores it, issues a fence, and looks at the flag. One of the two sees the
 * other. */
#ifndef CORE_PROGRESS_DOORBELL_H
#define CORE_PROGRESS_DOORBELL_H

#include "core/bootstrap/bootstrap.h"

typedef struct {
    _Alignas(
        128) uint32_t sleepers; /* how many flags are up, so that wakers mostly read one word */
    _Alignas(128) uint32_t users;
    uint32_t asleep[]; /* by rank within the host */
} bell_page_t;

typedef struct {
    bell_page_t *page; /* the lowest rank's */
    bool owned, shared;
    int fd;
    const tutti_job_t *job;
    const card_t *cards;
} bell_t;

/* Collective. */
tutti_status_t bell_open(bell_t *bell, bootstrap_t *boot, const tutti_job_t *job);
void bell_close(bell_t *bell);

void bell_raise_flag(bell_t *bell);
void bell_lower_flag(bell_t *bell);
/* Does nothing unless that rank is asleep. The caller has issued the fence. */
void bell_ring(const bell_t *bell, int world_rank);

#endif
