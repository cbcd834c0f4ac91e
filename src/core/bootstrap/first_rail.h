/* The first rail: the address and the interface with which the control links have worked. */
#ifndef CORE_BOOTSTRAP_FIRST_RAIL_H
#define CORE_BOOTSTRAP_FIRST_RAIL_H

#include "core/bootstrap/exchange.h"

/* The lowest rank on another machine than this one's, or -1. */
int first_rail_far_rank(const context_t *context);

/* Collective. */
tutti_status_t first_rail_find(bootstrap_t *boot, tutti_rail_t *rail);

/* Without links: by the route to that address, or within this machine if it is NULL. */
void first_rail_towards(const context_t *context, const ip_t *peer, tutti_rail_t *rail);

/* Adds the other interfaces that this rank's links use, as where each pair of hosts has a cable. */
void first_rail_add_others(const context_t *context, const tutti_rail_t *rail, char *list,
                           size_t capacity);

#endif
