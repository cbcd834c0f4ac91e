/* Start-up through the caller's own allgather, in place of a rendezvous. */
#ifndef CORE_BOOTSTRAP_CALLBACK_H
#define CORE_BOOTSTRAP_CALLBACK_H

#include "core/bootstrap/exchange.h"

/* Fills the peer table on all ranks. A rank that has already failed, as `so_far` says, still takes
 * part, or the others would wait in the callback. */
tutti_status_t callback_exchange_infos(bootstrap_t *boot, const tutti_options_t *options,
                                       tutti_status_t so_far);

#endif
