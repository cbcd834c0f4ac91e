/* How the monitor's thread serves the transports of a rank that computes, so that its peers can
 * connect to it, send to it and leave.
 *
 * The rank's own threads only count their polls. From that count the monitor sees one of two
 * states:
 *
 *   active   it has polled since the last visit. The monitor looks again after a pause, and does
 *            not wait for the network, whose every message would wake it.
 *   away     it has not. The monitor drains the transports, arms them, and waits for their
 *            descriptors, so an idle rank costs nothing. */
#ifndef CORE_JOB_BACKGROUND_H
#define CORE_JOB_BACKGROUND_H

#include "core/context/context.h"

/* The hook serve_transports. */
void background_serve(context_t *context, transport_wait_t *wait, bool is_tick);

#endif
