/* A card, like a business card in MPICH, is what a rank publishes through the control plane so that
 * ranks which have not met it can reach it. A full card has a process info, the rank's binding, and
 * its addresses in the libraries that it has opened after start-up. A newcomer's first card has
 * only the process info, and a founder has no card until something changes.
 *
 * All functions expect context->watch, and what they return is valid until that is released. */
#ifndef CORE_JOB_INTRODUCTION_CARDS_H
#define CORE_JOB_INTRODUCTION_CARDS_H

#include "core/context/peers.h"

/* False for lack of memory. */
bool card_publish(context_t *context);

/* False until the rank has published a full card. */
bool card_binding(context_t *context, int world_rank, binding_t *binding);
/* Its base is NULL if the card has none. */
struct iovec card_address(context_t *context, int world_rank, int lib);

#endif
