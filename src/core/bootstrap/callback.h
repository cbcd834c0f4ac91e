/* Start-up through the caller's own allgather, which takes the place of TUTTI_ROOT. It gives every
 * rank's bytes to every rank, often through one store, so only the way to rank 0 goes through it.
 * All but a few ranks say the same, which a store can make use of. */
#ifndef CORE_BOOTSTRAP_CALLBACK_H
#define CORE_BOOTSTRAP_CALLBACK_H

#include "core/bootstrap/exchange.h"

/* Agrees on the nonce, opens the listeners, and fills in as much of `root` as it takes to reach
 * rank 0. A rank that has already failed, as `so_far` says, still takes part, or the others would
 * wait in the callback. */
tutti_status_t callback_find_root(bootstrap_t *boot, const tutti_options_t *options,
                                  tutti_status_t so_far, process_info_t *root);

#endif
