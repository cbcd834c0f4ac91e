/* Proves with real packets which of the possible rails connect the hosts.
 *
 * The ranks form rings that pass through every machine. On each possible rail a rank listens, and
 * sends a token in one packet of full size to the next rank. The rail has passed at a rank that has
 * read the token and then the end of the connection from the rank before it. So a rank's work does
 * not depend on the size of the job, and a link that drops large packets fails too. */
#ifndef CORE_BOOTSTRAP_RAIL_PROBE_H
#define CORE_BOOTSTRAP_RAIL_PROBE_H

#include "core/bootstrap/exchange.h"

enum { MAX_PROBES = 16 };

/* Collective. `own` has this rank's address on each. With `checks_routes`, a rail fails if the
 * kernel sends its traffic through another interface. *passed gets a bit for each that has passed
 * at this rank. */
tutti_status_t rail_probe_run(bootstrap_t *boot, const own_address_t *const *own, int count,
                              bool checks_routes, uint32_t *passed);

#endif
