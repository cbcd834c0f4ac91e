/* The clock for deadlines that blame a peer. It stands still while this process does not run, as
 * under SIGSTOP or a cgroup's freezer, so a job that is suspended and resumed goes on.
 *
 * A process cannot see that it is stopped, only that time has jumped. So somebody must read this
 * clock at least every CLOCK_READ_SECONDS: the monitor does, and before that, start-up must. A much
 * longer gap between two readings is a pause. Any thread may read it, without a lock. */
#ifndef CORE_CONTEXT_CLOCK_H
#define CORE_CONTEXT_CLOCK_H

#include "core/context/context.h"

#define CLOCK_READ_SECONDS 0.25

/* In seconds, above zero. It never goes back. */
double context_clock(context_t *context);

/* The time of clock_seconds at which context_clock shows `time`, unless a pause comes between. */
double context_clock_to_monotonic(const context_t *context, double time);

#endif
