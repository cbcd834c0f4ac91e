/* How a caller or the progress thread waits: it spins briefly, then yields, and then sleeps until
 * it is woken. */
#include <math.h>
#include <poll.h>
#include <sched.h>

#include "core/context/clock.h"
#include "core/progress/progress.h"
#include "utils/thread.h"

enum { PASSES_PER_CLOCK = 32 };

/* Waking costs about 50 us, and peers in one job often drift apart by some hundreds. */
#define SPIN_SECONDS 50e-6
#define YIELD_SECONDS 2e-3
/* On a busy hypervisor waking takes milliseconds, in which the waker would fall asleep in turn. So
 * a caller with a core of its own stays awake for longer. */
#define LONG_YIELD_SECONDS 20e-3
/* Under a CPU quota, yielding is spinning if the host has idle cores, and uses the quota up. */
#define QUOTA_YIELD_SECONDS SPIN_SECONDS
#define LONGEST_SLEEP CLOCK_READ_SECONDS
/* A thread that has not looked at the timers for longer was away. */
#define ATTENTION_SECONDS 5e-3
#define DEVICE_NAP 100e-6
/* The progress thread naps on for this long, since rousing it costs an enqueued call microseconds.
 */
#define LINGER_SECONDS 50e-3
/* Each look of a thread on standby takes some microseconds from a caller on the same core. */
#define STANDBY_SECONDS 1e-3
/* Most waits within a host are shorter, and would be drawn out by the program's own polling. */
#define ON_IDLE_SECONDS 5e-6

/* ---- Sleeping ---- */

/* Adds the libraries' descriptors. False if one of them has work. */
static bool arm_libs(const context_t *context, struct pollfd *polls, nfds_t *count)
{
    for (const job_lib_t *lib = context->libs; lib < context->libs + context->lib_names.count;
         lib++) {
        if (!lib->table || !lib->table->arm)
            continue;
        polls[*count] = (struct pollfd){-1, POLLIN, 0};
        if (!lib->table->arm(lib->state, &polls[(*count)++].fd))
            return false;
    }
    return true;
}

static void end_sleep(progress_t *progress)
{
    progress->sleeping = false;
    pthread_cond_broadcast(&progress->woken);
}

/* If the sleeper is this thread, a signal handler has interrupted it, and calls from there on its
 * way to exit. */
static bool another_thread_sleeps(progress_t *progress)
{
    if (progress->sleeping && pthread_equal(progress->sleeper, pthread_self())) {
        end_sleep(progress);
        doorbell_lower_flag(&progress->doorbell);
    }
    return progress->sleeping;
}

/* One thread polls the descriptors, and any others wait for it. Returns whether there was work. */
static bool sleep_until(progress_t *progress, double until)
{
    context_t *context = progress->context;
    if (another_thread_sleeps(progress) || context->closed) {
        struct timespec deadline = timespec_of(context->closed ? clock_seconds() + 1e-3 : until);
        lock_wait(&context->lock, &progress->woken, &deadline);
        return false;
    }
    struct pollfd polls[1 + MAX_LIBS] = {{progress->doorbell.fd, POLLIN, 0}};
    nfds_t count = 1;
    doorbell_raise_flag(&progress->doorbell);
    bool progressed = progress_pass(progress, true);
    if (!progressed && arm_libs(context, polls, &count) && !progress->queues[RUN_READY].count) {
        struct timespec duration = timespec_of(max_double(until - clock_seconds(), 0));
        progress->sleeping = true;
        progress->sleeper = pthread_self();
        context_unlock(context);
        if (ppoll(polls, count, &duration, NULL) < 0)
            rest_after_failed_poll();
        context_held = context;
        lock_take(&context->lock);
        end_sleep(progress);
    }
    doorbell_lower_flag(&progress->doorbell);
    return progressed;
}

/* ---- Waiting ---- */

typedef struct {
    progress_t *progress;
    double until;
    double idle_since; /* 0 while things happen */
    unsigned passes;
    bool in_background;
    void (*on_cancel)(void *arg);
    void *arg;
} waiter_t;

static void end_cancelled_wait(void *arg)
{
    const waiter_t *waiter = arg;
    waiter->progress->waiters--;
    waiter->on_cancel(waiter->arg);
}

static void allow_cancellation(waiter_t *waiter)
{
    pthread_cleanup_push(end_cancelled_wait, waiter);
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    pthread_testcancel();
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_cleanup_pop(false);
}

/* How long the waiter stays awake while nothing happens. */
static double patience_of(const waiter_t *waiter)
{
    const context_t *context = waiter->progress->context;
    if (context->exceeds_cpu_quota)
        return QUOTA_YIELD_SECONDS;
    return context->job.oversubscribed || waiter->in_background ? YIELD_SECONDS
                                                                : LONG_YIELD_SECONDS;
}

static void expire_timers(progress_t *progress, double now)
{
    progress->attended += max_double(min_double(now, progress->looks_by) - progress->looked_at, 0);
    progress->looked_at = now;
    progress->looks_by = now + ATTENTION_SECONDS;
    for (wheel_timer_t *timer; (timer = timers_take_due(&progress->timers, now)) != NULL;)
        progress->hooks->expire(timer);
}

static double wake_up_time(const waiter_t *waiter, double now)
{
    progress_t *progress = waiter->progress;
    double longest = progress->watched ? PROGRESS_WATCH_SECONDS : LONGEST_SLEEP;
    double latest = now + (progress->on_device ? DEVICE_NAP : longest);
    return min_double(min_double(waiter->until, latest), timers_next(&progress->timers));
}

/* One turn of a wait. False once the time is up. */
static bool take_turn(waiter_t *waiter)
{
    progress_t *progress = waiter->progress;
    context_t *context = progress->context;
    bool oversubscribed = context->job.oversubscribed;
    bool progressed = progress_pass(progress, progress->wants_thorough_pass);
    progress->wants_thorough_pass = false;
    if (progressed) {
        progress->productive_turns++;
        waiter->idle_since = 0;
        progress_notify(progress);
    }
    if (UNLIKELY(!list_empty(&progress->callbacks)))
        progressed |= progress_run_callbacks(progress);
    bool spins = progressed || (!oversubscribed && waiter->idle_since == 0);
    bool contended = context_is_contended(context);
    if (waiter->until > 0 && spins && !contended && ++waiter->passes % PASSES_PER_CLOCK) {
        if (!progressed)
            cpu_relax();
        return true;
    }

    double now = clock_seconds();
    if (waiter->idle_since == 0 && !progressed)
        waiter->idle_since = now;
    double idle = progressed ? 0 : now - waiter->idle_since;
    expire_timers(progress, now);
    bool runs_on_idle = progress->on_idle && !waiter->in_background && now < waiter->until;
    if (idle > patience_of(waiter) && now < waiter->until && !runs_on_idle) {
        double until = wake_up_time(waiter, now);
        progress->looks_by = max_double(until, now) + ATTENTION_SECONDS;
        context_clock(context); /* timeouts must not depend on the monitor's readings alone */
        if (sleep_until(progress, until))
            waiter->idle_since = 0;
        if (waiter->on_cancel)
            allow_cancellation(waiter);
        return true;
    }
    context_unlock(context);
    if (runs_on_idle && idle > ON_IDLE_SECONDS)
        progress->on_idle(progress->on_idle_arg);
    if (contended || (!progressed && (oversubscribed || idle > SPIN_SECONDS)))
        sched_yield();
    context_lock(context);
    return now < waiter->until;
}

void progress_turn(progress_t *progress)
{
    progress->visits++;
    take_turn(&(waiter_t){.progress = progress});
}

void progress_wait(progress_t *progress, bool (*is_done)(void *arg), void (*on_cancel)(void *arg),
                   void *arg, double until)
{
    waiter_t waiter = {progress, .on_cancel = on_cancel, .arg = arg};
    if (!is_done(arg))
        waiter.until = until < 0 ? clock_seconds() - until : until;
    progress->waiters++;
    progress->visits++;
    bool has_time;
    do
        has_time = take_turn(&waiter);
    while (!is_done(arg) && has_time);
    progress->waiters--;
}

/* ---- The progress thread ---- */

/* Spinning would take the lock, and the caches, from a caller who is launching one call after the
 * other. `busy_at` is when anything was last enqueued. */
static void keep_watch(progress_t *progress, double *busy_at)
{
    context_t *context = progress->context;
    bool was_busy = progress->enqueued > 0;
    waiter_t waiter = {progress, .in_background = true};
    while (progress->waiters == 0 && !context->closed && waiter.idle_since == 0)
        take_turn(&waiter);
    if (context->closed || progress_needs_thread(progress))
        return;
    double now = clock_seconds();
    *busy_at = was_busy || progress->enqueued > 0 ? now : *busy_at;
    progress->naps = now < *busy_at + LINGER_SECONDS;
    struct timespec until =
        timespec_of(now + (progress->naps ? DEVICE_NAP : PROGRESS_WATCH_SECONDS));
    lock_wait(&context->lock, &progress->work_for_thread, &until);
}

/* Returns whether no caller has come meanwhile. */
static bool stand_by(progress_t *progress)
{
    unsigned visits = progress->visits;
    struct timespec until = timespec_of(clock_seconds() + STANDBY_SECONDS);
    progress->dozes = true;
    lock_wait(&progress->context->lock, &progress->work_for_thread, &until);
    progress->dozes = false;
    return progress->visits == visits;
}

/* Advances the calls that no caller attends to, for as long as there are any. */
static void take_over(progress_t *progress)
{
    waiter_t waiter = {progress, INFINITY, .in_background = true};
    if (progress->stands_by && !stand_by(progress))
        return;
    unsigned visits = progress->visits;
    while (!progress->context->closed && progress_needs_thread(progress) &&
           (!progress->stands_by || progress->visits == visits))
        take_turn(&waiter);
}

static void *run_thread(void *arg)
{
    progress_t *progress = arg;
    context_t *context = progress->context;
    double busy_at = 0;
    lock_take(&context->lock);
    while (!context->closed) {
        if (progress_needs_thread(progress)) {
            take_over(progress);
        } else if (progress->watched) {
            keep_watch(progress, &busy_at);
        } else {
            progress->naps = false;
            lock_wait(&context->lock, &progress->work_for_thread, NULL);
        }
    }
    context->references--;
    context_exit(context);
    return NULL;
}

tutti_status_t progress_start_thread(progress_t *progress)
{
    int error = start_thread(&progress->thread, "tutti-progress", run_thread, progress);
    if (error)
        return error_no_thread(error, "the progress thread");
    progress->context->references++;
    progress->has_thread = true;
    return TUTTI_OK;
}

void progress_stop(progress_t *progress)
{
    context_t *context = progress->context;
    ASSERT(context->closed);
    while (another_thread_sleeps(progress)) {
        doorbell_ring(&progress->doorbell, context->job.rank);
        lock_wait(&context->lock, &progress->woken, NULL);
    }
    if (!progress->has_thread)
        return;
    progress->has_thread = false;
    if (pthread_equal(progress->thread, pthread_self())) {
        pthread_detach(progress->thread);
        return;
    }
    pthread_cond_signal(&progress->work_for_thread);
    context_unlock(context);
    pthread_join(progress->thread, NULL);
    lock_take(&context->lock);
}
