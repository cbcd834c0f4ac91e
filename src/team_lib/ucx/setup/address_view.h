/* Makes UCX's TCP listen at a rail's address.
 *
 * UCX takes an interface's first address that is not link-local, and has no setting for another.
 * Where that is the wrong one, the calls between UCX's own libraries that look it up are redirected
 * here. They get the rail's address in a thread that is opening Tutti's worker, and UCX's own
 * answer everywhere else. Nothing is redirected on a host that does not need it, but `bind` under a
 * port range.
 *
 * Two redirections outlast the opening, since UCX connects later. Each changes only a call that
 * would have failed: a link-local IPv6 address without a scope gets the rail's, and a peer counts
 * as reachable through the rail's interface whichever one its route takes. */
#ifndef TEAM_LIB_UCX_SETUP_ADDRESS_VIEW_H
#define TEAM_LIB_UCX_SETUP_ADDRESS_VIEW_H

#include "team_lib/ucx/worker.h"
#include "utils/socket.h"

/* False if UCX would take another address, and cannot be kept from it. */
bool address_view_begin(const tutti_rail_t *rail);
/* Takes the descriptor, and closes it as late as it can before UCX listens on the same port, so
 * that no other rank takes that. Connections of an earlier job may still linger on the port. */
void address_view_hand_over(int listener);
/* Ends both. */
void address_view_end(void);

ip_t rail_ip(const tutti_rail_t *rail);

#endif
