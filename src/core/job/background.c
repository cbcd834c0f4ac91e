#include "core/job/background.h"

#include <math.h>

#include "core/progress/progress.h"

/* A peer waits for two of these at most, and each costs an active rank one wake-up of the monitor.
 */
#define PAUSE_SECONDS 10e-3
/* The longest that the monitor drains before it looks at its links again. */
#define DRAIN_SECONDS 2e-3
/* The lock's holder may be making call after call that ends at once, without a poll. Or it may be
 * stuck, and then the monitor must go on answering. */
#define PATIENCE_SECONDS 2e-3
#define PATIENCE_AT_TICK_SECONDS 50e-3

/* A transport skips some of a spinning rank's polls, but not this many. */
enum { ENOUGH_POLLS = 256 };

/* Returns whether anything happened. */
static bool drain(context_t *context)
{
    double until = clock_seconds() + DRAIN_SECONDS;
    bool progressed = false;
    while (progress_libs(context, true)) {
        progressed = true;
        if (context_is_contended(context) || clock_seconds() > until)
            break;
    }
    return progressed;
}

/* False if a library has work, or cannot announce any. */
static bool arm(const context_t *context, transport_wait_t *wait)
{
    wait->armed_count = 0;
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++) {
        int fd = -1;
        if (lib->table && lib->table->arm && !lib->table->arm(lib->state, &fd))
            return false;
        if (fd >= 0)
            wait->fds[wait->armed_count++] = fd;
    }
    return true;
}

static void wait_for_descriptors(transport_wait_t *wait)
{
    wait->count = wait->armed_count;
    wait->until = INFINITY;
}

static void visit(context_t *context, transport_wait_t *wait, bool is_away)
{
    if (context->closed)
        return;
    /* A sleeper has armed the transports, and will serve them once a descriptor is ready. */
    if (context->progress->sleeping) {
        if (is_away && !wait->was_woken && wait->armed_count > 0)
            wait_for_descriptors(wait);
        return;
    }
    bool progressed = drain(context);
    if (context_is_contended(context))
        return;
    /* A descriptor that is ready for nothing must not keep the monitor awake. */
    bool is_spurious = wait->was_woken && !progressed && wait->was_fruitless;
    wait->was_fruitless = !progressed;
    if (!is_away && wait->armed_count > 0)
        return;
    if (!arm(context, wait)) {
        if (progressed && is_away)
            wait->until = 0;
    } else if (is_away && !is_spurious && (wait->armed_count > 0 || !progressed)) {
        wait_for_descriptors(wait);
    } else if (progressed) {
        wait->until = clock_seconds() + DRAIN_SECONDS;
    }
}

static uint32_t polls_of(const context_t *context)
{
    return atomic_load_explicit(&context->progress->polls, memory_order_relaxed);
}

void background_serve(context_t *context, transport_wait_t *wait, bool is_tick)
{
    uint32_t polls = polls_of(context) - wait->seen_polls;
    wait->seen_polls += polls;
    wait->count = 0;
    wait->until = clock_seconds() + PAUSE_SECONDS;
    bool is_first = !wait->has_visited;
    if ((is_tick || is_first || polls < ENOUGH_POLLS) &&
        lock_try_for(&context->lock,
                     is_tick || is_first ? PATIENCE_AT_TICK_SECONDS : PATIENCE_SECONDS)) {
        visit(context, wait, polls == 0 && polls_of(context) == wait->seen_polls);
        wait->has_visited = true;
        wait->seen_polls = polls_of(context);
        context_unlock(context);
    }
    /* Without a network, the ticks are enough for a rank that is active. */
    if (polls > 0 && context->job.host_count == 1 && wait->has_visited && wait->armed_count == 0)
        wait->until = INFINITY;
}
