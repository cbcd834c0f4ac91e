/* What UCX and the devices report about the way to a peer. */
#ifndef TEAM_LIB_UCX_LINK_H
#define TEAM_LIB_UCX_LINK_H

#include "team_lib/ucx/worker.h"

/* `endpoint` is one on the first rail, or NULL if there is no peer to reach. The rank sends on that
 * many rails at once, and `reads` says whether large messages are read in place. */
tutti_link_t link_estimate(const tutti_job_t *job, ucp_ep_h endpoint, int rails, bool reads);

/* Adds the endpoint's transports and devices to a list such as "tcp/eth0, tcp/eth1". */
void link_list_carriers(ucp_ep_h endpoint, char *list, size_t capacity);

/* Whether one of its transports reads a peer's memory without that peer's processor. */
bool link_is_one_sided(ucp_ep_h endpoint);

#endif
