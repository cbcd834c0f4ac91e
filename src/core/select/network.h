/* The link that a job's choices of algorithms rest on: the slowest that any rank reports, under the
 * figures of the setting NET_LINK. */
#ifndef CORE_SELECT_NETWORK_H
#define CORE_SELECT_NETWORK_H

#include "core/context/context.h"

typedef struct {
    /* By library: copies of the transports between hosts, which have the agreed links. */
    tutti_transport_t transports[MAX_LIBS];
    const tutti_transport_t *best; /* of those, or NULL; job->network is its link */
    unsigned given;                /* a bit for each link_figure_t that NET_LINK has */
} network_t;

/* Checks NET_LINK. */
tutti_status_t network_init(network_t *network, const settings_t *settings);

/* Replaces a library's transport with a copy, given the links that all ranks report for it. */
void network_adopt(network_t *network, context_t *context, int lib, const tutti_link_t *reports);

/* The same after start-up, in two steps. A newcomer expects what the job has agreed on, and a
 * library that the job has deferred gets round figures for TCP. False if `own` is not direct and
 * has to be. */
void network_expect(network_t *network, int lib, const tutti_link_t *link, bool is_direct);
bool network_follow(network_t *network, context_t *context, int lib, const tutti_transport_t *own);

/* Sets figures, in the form of NET_LINK, on every transport that has been adopted. */
tutti_status_t network_override(network_t *network, const value_t *figures);

#endif
