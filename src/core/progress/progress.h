/* The progress engine: it advances whatever can go on, at a cost that depends on what has happened
 * and not on how much is pending. It knows nothing of calls. All of it expects context->lock.
 *
 * A runnable is in one of four places:
 *
 *   asleep   in no queue, until progress_wake; a transfer or a nested call does that when it ends
 *   ready    it has been woken, or got further last time, and runs in the next pass
 *   hot      nothing will wake it, as with a flag in shared memory; it is polled in every pass
 *   cold     the same, but too many are hot. A notice for its team wakes it; see doorbell.h. Since
 *            those are only hints, each pass polls at least one, and all before the rank sleeps.
 */
#ifndef CORE_PROGRESS_PROGRESS_H
#define CORE_PROGRESS_PROGRESS_H

#include "core/context/context.h"
#include "core/progress/doorbell.h"
#include "core/progress/timers.h"

#define PROGRESS_WATCH_SECONDS 10e-3

typedef enum { RUN_ASLEEP, RUN_READY, RUN_HOT, RUN_COLD, RUN_QUEUES } run_queue_t;

/* Setting `queue` to RUN_ASLEEP initialises one. */
typedef struct {
    list_t link;
    run_queue_t queue;
    uint64_t team_id;  /* while it is hot or cold */
    list_t topic_link; /* while it is cold */
} runnable_t;

/* The two numbers say how many of the job's callbacks had begun by then. */
typedef struct {
    list_t link;
    uint64_t posted_after, due_after;
} callback_t;

typedef struct {
    /* Advances a runnable, which is now asleep, by one step. Returns whether it got further. */
    bool (*advance)(runnable_t *runnable);
    void (*expire)(wheel_timer_t *timer);
    /* Once in each pass, for other sources of work. Returns whether there was any. */
    bool (*poll)(context_t *context);
    /* It may release the lock in between. */
    void (*call_back)(callback_t *callback);
} progress_hooks_t;

typedef struct progress {
    context_t *context;
    const progress_hooks_t *hooks;
    struct {
        list_t list;
        size_t count;
    } queues[RUN_QUEUES];
    list_t *cold_by_topic;         /* made for the first cold one, if there is the memory */
    const runnable_t *being_swept; /* it was cold, and stays so unless it gets further */
    list_t callbacks;              /* that are due */
    uint64_t callbacks_begun;
    _Atomic uint32_t polls; /* of the libraries; the monitor reads it without the lock */

    /* From these a deadline learns whether a call has had its chance. */
    unsigned productive_turns;
    double attended;            /* the seconds in which a thread has polled, or slept ready to */
    double looked_at, looks_by; /* at the timers: when last, and when next unless it goes away */
    bool wants_thorough_pass;   /* the user may set it */

    /* Kept by the engine's user. */
    size_t pending;    /* what has begun and not ended, asleep or not */
    size_t unattended; /* what no caller is blocked in, and so is left to the progress thread */
    size_t on_device;  /* what waits for a GPU, which rings no doorbell, so the rank only naps */
    /* While `watched` is not 0, the progress thread makes a pass every PROGRESS_WATCH_SECONDS, or
     * after each nap if anything is `enqueued`. No doorbell wakes it for those. */
    size_t watched, enqueued;
    bool naps; /* the progress thread is in such naps */

    int waiters;   /* threads in progress_wait */
    bool sleeping; /* one of them polls the descriptors, and any others sleep on `woken` */
    pthread_t sleeper;
    bool has_thread;
    bool stands_by; /* the thread leaves the work to callers for as long as they keep coming */
    /* The thread on standby is giving callers their chance, and will look again by itself. */
    bool dozes;
    unsigned visits;            /* by callers, to wait or to poll */
    void (*on_idle)(void *arg); /* the program's */
    void *on_idle_arg;
    pthread_t thread;
    pthread_cond_t woken, work_for_thread;
    doorbell_t doorbell;
    timer_wheel_t timers;
} progress_t;

/* ---- progress.c ---- */

/* Sets context->progress. Its doorbell is still to be opened. */
tutti_status_t progress_create(context_t *context, const progress_hooks_t *hooks);
void progress_destroy(context_t *context);

void progress_move(progress_t *progress, runnable_t *runnable, run_queue_t queue);

static inline void progress_wake(progress_t *progress, runnable_t *runnable)
{
    if (runnable->queue != RUN_READY)
        progress_move(progress, runnable, RUN_READY);
}

static inline void progress_remove(progress_t *progress, runnable_t *runnable)
{
    if (UNLIKELY(runnable->queue != RUN_ASLEEP))
        progress_move(progress, runnable, RUN_ASLEEP);
}

/* For a runnable that nothing will wake. */
void progress_poll(progress_t *progress, runnable_t *runnable, uint64_t team_id);

/* A caller waits for this runnable, so it must not stay cold. */
static inline void progress_attend(progress_t *progress, runnable_t *runnable)
{
    if (runnable->queue == RUN_COLD)
        progress_wake(progress, runnable);
}

static inline bool progress_is_idle(const progress_t *progress)
{
    return progress->pending == 0 && list_empty(&progress->callbacks);
}

static inline void progress_note_poll(progress_t *progress)
{
    uint32_t polls = atomic_load_explicit(&progress->polls, memory_order_relaxed);
    atomic_store_explicit(&progress->polls, polls + 1, memory_order_relaxed);
}

/* The first polls the team libraries, and the second also the run queues. Both return whether
 * anything happened. With `thorough`, no poll of a library or of a cold runnable is skipped; that
 * is for callers that do not spin. */
bool progress_libs(context_t *context, bool thorough);
bool progress_pass(progress_t *progress, bool thorough);

static inline bool progress_needs_thread(const progress_t *progress)
{
    return progress->waiters == 0 && (progress->unattended || !list_empty(&progress->callbacks));
}

/* Tells the other threads that there may be work for them, or that what they wait for is done. */
static inline void progress_notify(progress_t *progress)
{
    if (UNLIKELY(progress->sleeping))
        doorbell_ring(&progress->doorbell, progress->context->job.rank);
    if (UNLIKELY(progress->has_thread) && progress_needs_thread(progress) && !progress->dozes)
        pthread_cond_signal(&progress->work_for_thread);
}

/* After `watched` or `enqueued` has grown. */
static inline void progress_rouse_watch(progress_t *progress)
{
    if (!progress->naps)
        pthread_cond_signal(&progress->work_for_thread);
    progress->naps = true;
}

/* ---- callbacks.c. These release the lock in between. ---- */

static inline void progress_expect_callback(const progress_t *progress, callback_t *callback)
{
    callback->posted_after = progress->callbacks_begun;
}

static inline void progress_queue_callback(progress_t *progress, callback_t *callback)
{
    callback->due_after = progress->callbacks_begun;
    list_append(&progress->callbacks, &callback->link);
}

/* Runs the callbacks that are due, unless this thread is inside one of the job's already. Returns
 * whether it ran any. */
bool progress_run_callbacks(progress_t *progress);

/* The rest is for a thread that may be inside a callback. This runs one that is due inside it, and
 * returns whether it could. */
bool progress_await_callback(progress_t *progress, callback_t *callback);
/* Whether the thread is so deep in callbacks that none may run until those have returned. */
bool progress_callbacks_are_held(const progress_t *progress);
/* Returns whether a callback is polling in a loop. */
bool progress_count_poll(progress_t *progress);
/* For a callback that polls in a loop: runs the callback of a call that was posted after the first
 * began, if one is due. */
void progress_run_own_callback(progress_t *progress);

/* ---- wait.c. These release the lock in between. ---- */

/* Makes passes until `is_done` or the time `until`, and at least one. An `until` below zero is a
 * duration. With `on_cancel`, the end of each sleep is a cancellation point; that function then
 * runs in place of a return, and must release the lock. */
void progress_wait(progress_t *progress, bool (*is_done)(void *arg), void (*on_cancel)(void *arg),
                   void *arg, double until);
/* One pass, with its callbacks and timers. */
void progress_turn(progress_t *progress);

tutti_status_t progress_start_thread(progress_t *progress);
/* Once the context is closed: returns when no other thread uses the libraries or the doorbell. */
void progress_stop(progress_t *progress);

#endif
