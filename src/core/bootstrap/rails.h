/* Finds the rails: the separate ways between the hosts over IP.
 *
 * The first is that of the control links. If every rank has another interface, rank 0 proposes its
 * addresses on those. Each rank matches a proposal with the interface that its own route to it
 * takes. Those that all have matched are probed, and become rails unless one shares an interface
 * with an earlier rail on some rank. */
#ifndef CORE_BOOTSTRAP_RAILS_H
#define CORE_BOOTSTRAP_RAILS_H

#include "core/bootstrap/exchange.h"

/* Collective, once the hosts are known. Sets the job's rails and interfaces. */
tutti_status_t rails_discover(bootstrap_t *boot);

/* The same after start-up, with both locks: as many of another rank's rails as this one can match,
 * in their order. */
void rails_follow(context_t *context, const tutti_rail_t *theirs, int count, bool is_same_machine);
/* Whether the first is on loopback. */
bool rails_stay_in_machine(const context_t *context);

#endif
