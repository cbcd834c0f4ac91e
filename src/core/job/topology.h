/* Where the ranks are: their hosts, packages and NUMA nodes, whether they compete for cores, and
 * the way to other hosts. */
#ifndef CORE_JOB_TOPOLOGY_H
#define CORE_JOB_TOPOLOGY_H

#include "core/bootstrap/bootstrap.h"

/* Collective. Completes the peer table and context->job, and attaches the heaps of this host. */
tutti_status_t topology_discover(context_t *context, bootstrap_t *boot);

#endif
