/* Start-up: the ranks find each other, build the overlay, and exchange over it what the rest of
 * tutti_init needs. A failure on one rank reaches the others with its text. */
#ifndef CORE_BOOTSTRAP_BOOTSTRAP_H
#define CORE_BOOTSTRAP_BOOTSTRAP_H

#include "core/bootstrap/exchange.h"

/* Sets job.rank and job.size as soon as they are known, fills the peer table and links
 * context->overlay. `so_far` tells whether the settings were loaded. Follow it with bootstrap_end,
 * whatever it returns. */
tutti_status_t bootstrap_begin(bootstrap_t *boot, context_t *context,
                               const tutti_options_t *options, tutti_status_t so_far);

/* The first step of that, and of a newcomer's start-up: fills in the overlay's own process info,
 * and opens the local listener, which is the caller's. */
tutti_status_t bootstrap_prepare_overlay(context_t *context, int *listener);

/* Tells the neighbours how start-up went here. An error is the calling thread's last one. */
void bootstrap_end(bootstrap_t *boot, tutti_status_t status);

#endif
