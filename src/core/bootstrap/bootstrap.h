/* Start-up: the ranks find each other, build the overlay, and exchange over it what the rest of
 * tutti_init needs. A failure on one rank reaches the others with its text. */
#ifndef CORE_BOOTSTRAP_BOOTSTRAP_H
#define CORE_BOOTSTRAP_BOOTSTRAP_H

#include "core/bootstrap/exchange.h"

/* Loads the settings, sets job.rank and job.size as soon as they are known, fills the peer table
 * and links context->overlay. Follow it with bootstrap_end, whatever it returns. */
tutti_status_t bootstrap_begin(bootstrap_t *boot, context_t *context,
                               const tutti_options_t *options);

/* Tells the neighbours how start-up went here. An error is the calling thread's last one. */
void bootstrap_end(bootstrap_t *boot, tutti_status_t status);

#endif
