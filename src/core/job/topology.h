/* Where the ranks are: their hosts, packages and NUMA nodes, whether they compete for cores, and
 * the way to other hosts. */
#ifndef CORE_JOB_TOPOLOGY_H
#define CORE_JOB_TOPOLOGY_H

#include "core/bootstrap/bootstrap.h"

/* Collective. Completes the peer table and context->job, and attaches the heaps of this host. */
tutti_status_t topology_discover(context_t *context, bootstrap_t *boot);

/* The same for a newcomer that is in the peer table, with both locks and without the rails. The
 * sizes are those of another rank of its machine, or 0. */
void topology_follow(context_t *context, size_t core_cache_bytes, size_t shared_cache_bytes);

/* Sets job.oversubscribed and context->exceeds_cpu_quota, counting the ranks that are known and
 * present. */
void topology_find_oversubscription(context_t *context);

#endif
