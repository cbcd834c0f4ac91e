#include "core/job/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <unwind.h>

#include "core/component/job_libs.h"
#include "core/component/services.h"
#include "core/context/clock.h"
#include "core/context/peers.h"
#include "core/control/monitor.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/incident.h"
#include "core/diagnostics/present_stack.h"
#include "core/diagnostics/trace.h"
#include "core/job/admission.h"
#include "core/job/respawn.h"
#include "core/membership/membership.h"
#include "core/progress/progress.h"
#include "core/request/requests.h"
#include "utils/text.h"

/* After a failure a peer may be stopped, and what was sent no longer matters much. */
#define DELIVERY_AFTER_FAILURE 0.5
/* A peer confirms deliveries even while it computes, so this is long already. */
#define DELIVERY_WARNING_SECONDS 5.0
/* How long exit waits for a lock. */
#define STUCK_SECONDS 1.0

/* It is taken before any context's locks. */
static lock_t lock = {.mutex = PTHREAD_MUTEX_INITIALIZER};
static list_t contexts = {&contexts, &contexts};

/* ---- Leaving ---- */

static void warn_of_delivery(const context_t *context, double waited)
{
    int peer = job_libs_awaited_peer(context);
    char text[ERROR_BYTES];
    text_format(text, sizeof(text), "leaving the job has waited %.0f s", waited);
    if (peer >= 0)
        text_append(text, sizeof(text),
                    " for %s to confirm what this rank sent; it may be stopped or cut off",
                    peer_name(context, peer).text);
    else
        text_append(text, sizeof(text), " for what this rank sent to arrive");
    text_append(text, sizeof(text), " (TUTTI_TIMEOUT=%s)",
                setting_text(&context->settings, SETTING_TIMEOUT));
    log_line(&context->settings.logger, TUTTI_LOG_WARN, "%s", text);
    event_log_write(context, "stall", NULL, 0, hash_mix(context->id, (uint64_t)peer), text);
}

static void deliver(context_t *context)
{
    double limit = context->settings.values[SETTING_TIMEOUT].number;
    double start = context_clock(context);
    bool has_warned = false;
    while (!job_libs_delivered(context)) {
        double waited = context_clock(context) - start;
        if (waited > limit || (waited > DELIVERY_AFTER_FAILURE &&
                               monitor_saw_failure(context, job_libs_awaited_peer(context))))
            return;
        if (!has_warned && waited > min_double(DELIVERY_WARNING_SECONDS, limit / 2)) {
            warn_of_delivery(context, waited);
            has_warned = true;
        }
        if (!progress_libs(context, true))
            usleep(waited < 0.05 ? 50 : 2000);
    }
}

void job_leave(context_t *context)
{
    if (context->closed)
        return;
    context->closed = true;
    respawn_report_leave(context);
    if (context->progress)
        progress_stop(context->progress);
    if (context->monitor)
        deliver(context);
    trace_close(context);
    present_stack_set_writer(context, NULL, NULL);
    monitor_stop(context);
}

/* ---- Fork ---- */

static void before_fork(void)
{
    lock_take(&lock);
    LIST_FOR_EACH (context, &contexts, context_t, process_link)
        lock_take(&context->watch);
}

static void after_fork_in_parent(void)
{
    LIST_FOR_EACH (context, &contexts, context_t, process_link)
        lock_release(&context->watch);
    lock_release(&lock);
}

/* A child that kept the control connections open would hide its parent's death. */
static void after_fork_in_child(void)
{
    process_fork_count++;
    error_forget_records();
    LIST_FOR_EACH (context, &contexts, context_t, process_link) {
        monitor_abandon(context);
        socket_close(&context->progress->doorbell.fd);
        sponsor_abandon(context);
        lock_release(&context->watch);
    }
    list_init(&contexts);
    lock_release(&lock);
}

/* ---- Exit ---- */

static _Unwind_Reason_Code find_signal_frame(struct _Unwind_Context *frame, void *is_found)
{
    _Unwind_GetIPInfo(frame, is_found);
    return *(int *)is_found ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static bool is_in_signal_handler(void)
{
    int is_found = 0;
    _Unwind_Backtrace(find_signal_frame, &is_found);
    return is_found;
}

typedef enum { EXIT_SUCCEEDS, EXIT_FAILS, EXIT_IS_OVER } exit_stage_t;

/* CUDA unloads in exit handlers, and callbacks may need what static destructors take down. */
static bool must_leave(const context_t *context, exit_stage_t stage)
{
    const progress_t *progress = context->progress;
    if (stage == EXIT_IS_OVER || context->has_used_device)
        return true;
    return !context->stays_at_exit &&
           (stage == EXIT_FAILS || (progress->has_thread && progress->unattended > 0));
}

/* To its peers, a rank that exits normally has destroyed its teams. If a lock that leaving needs is
 * stuck, they see a lost rank instead. Returns whether the context needs no second try. */
static bool leave_at_exit(context_t *context, exit_stage_t stage)
{
    if (context_held == context)
        return true;
    if (!lock_try_for(&context->lock, STUCK_SECONDS)) {
        incident_flush(context, true);
        return true;
    }
    context_held = context;
    bool leaves = must_leave(context, stage);
    if (leaves) {
        requests_catch_up_with_streams(context, NULL);
        teams_retire(context);
        job_leave(context);
    }
    context_unlock(context);
    if (leaves)
        incident_flush(context, true);
    return leaves;
}

static void leave_jobs(exit_stage_t stage)
{
    SET_CALLER_ASIDE();
    if (!lock_try_for(&lock, STUCK_SECONDS))
        return;
    LIST_FOR_EACH (context, &contexts, context_t, process_link)
        if (leave_at_exit(context, stage))
            list_remove(&context->process_link);
    lock_release(&lock);
}

/* If a signal has interrupted malloc, the rest of exit would hang: UCX and CUDA free memory as they
 * unload. */
static void end_at_once_if_stuck(int status)
{
    if (!is_in_signal_handler() || !lock_try_for(&lock, STUCK_SECONDS))
        return;
    if (!list_empty(&contexts) &&
        monitor_is_blocked(LIST_FIRST(&contexts, context_t, process_link), 2 * STUCK_SECONDS)) {
        fflush(NULL);
        _exit(status);
    }
    lock_release(&lock);
}

/* An older exit handler may wait for the peers, as MPI_Finalize does, while they wait in a call for
 * this rank. So a process that is failing tells them now. */
static void begin_exit(int status, void *arg)
{
    SET_CALLER_ASIDE();
    (void)arg;
    end_at_once_if_stuck(status);
    leave_jobs(status == EXIT_SUCCESS ? EXIT_SUCCEEDS : EXIT_FAILS);
}

/* A library's destructors run after the program's exit handlers and static destructors, and after
 * those of the libraries that use it. A module's may call this sooner. */
__attribute__((destructor(101))) static void leave_all_jobs(void)
{
    leave_jobs(EXIT_IS_OVER);
}

/* ---- Enrolling ---- */

static void watch_process(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    on_exit(begin_exit, NULL);
    services_leave_jobs = leave_all_jobs;
}

void process_enrol(context_t *context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    ASSERT(!lock_is_held(&context->lock));
    pthread_once(&once, watch_process);
    lock_take(&lock);
    list_append(&contexts, &context->process_link);
    lock_release(&lock);
}

void process_withdraw(context_t *context)
{
    ASSERT(!lock_is_held(&context->lock));
    lock_take(&lock);
    list_remove(&context->process_link);
    lock_release(&lock);
}
