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
} doorbell_page_t;

typedef struct {
    doorbell_page_t *page; /* the lowest rank's */
    bool owned, shared;
    int fd;
    const tutti_job_t *job;
    const process_info_t *infos;
} doorbell_t;

/* Collective. */
tutti_status_t doorbell_open(doorbell_t *doorbell, bootstrap_t *boot, const tutti_job_t *job);
void doorbell_close(doorbell_t *doorbell);

void doorbell_raise_flag(doorbell_t *doorbell);
void doorbell_lower_flag(doorbell_t *doorbell);
/* Does nothing unless that rank is asleep. The caller has issued the fence. */
void doorbell_ring(const doorbell_t *doorbell, int world_rank);

#endif
