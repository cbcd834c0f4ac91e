/* Waiting, and the public calls that wait for a request or free it. */
#include "core/request/wait.h"

#include <math.h>

#include "core/request/launch/launch.h"
#include "core/request/lifecycle.h"
#include "core/request/message.h"
#include "core/request/slots.h"

static void attend(tutti_request_t *request)
{
    progress_t *progress = request->team->context->progress;
    if (progress->queues[RUN_COLD].count == 0)
        return;
    progress_attend(progress, &request->runnable);
    if (request->state == STATE_QUEUED || request->state == STATE_BLOCKED)
        slots_attend(request->team);
}

/* A waiter does not return before the request's on_done has, unless it is inside that itself. */
static bool has_ended(void *arg)
{
    tutti_request_t *request = arg;
    if (!request_is_over(request)) {
        attend(request);
        return false;
    }
    return !request->in_callback || pthread_equal(request->callback_thread, pthread_self());
}

/* For a caller who insists, though it may be inside another callback. */
static bool has_ended_and_called_back(void *arg)
{
    tutti_request_t *request = arg;
    if (request->state == STATE_ENDED)
        progress_await_callback(request->team->context->progress, &request->callback);
    return has_ended(request);
}

static bool has_task_ended(void *arg)
{
    tutti_request_t *request = arg;
    attend(request);
    return request->state == STATE_IDLE || request->state == STATE_ENDED;
}

static void wait_until(tutti_request_t *request, bool (*is_done)(void *), double until,
                       void (*on_cancel)(void *))
{
    progress_t *progress = request->team->context->progress;
    if (!progress_is_idle(progress) || !is_done(request))
        progress_wait(progress, is_done, on_cancel, request, until);
}

void request_note_blocked(const tutti_request_t *request, bool is_blocked)
{
    team_state_t *state = request->team->state;
    if (request->kind == REQUEST_MESSAGE)
        atomic_store_explicit(&state->blocked_message, is_blocked ? request_message_id(request) : 0,
                              memory_order_relaxed);
    else
        atomic_store_explicit(&state->blocked_sequence, is_blocked ? request_sequence(request) : 0,
                              memory_order_relaxed);
}

void request_wait(tutti_request_t *request, double until, void (*on_cancel)(void *request))
{
    bool blocks = until == INFINITY && request->state != STATE_IDLE;
    if (blocks)
        request_note_blocked(request, true);
    wait_until(request, has_ended_and_called_back, until, on_cancel);
    if (blocks)
        request_note_blocked(request, false);
}

void request_wait_for_task(tutti_request_t *request)
{
    wait_until(request, has_task_ended, INFINITY, NULL);
}

tutti_status_t request_check_handle(const tutti_request_t *request)
{
    if (!request)
        return error_set(TUTTI_ERR_ARGUMENT, "the request is NULL");
    if (request->magic != REQUEST_MAGIC)
        return error_set(TUTTI_ERR_ARGUMENT, "the request has been freed");
    return context_is_inherited(request->team->context) ? context_refuse_child() : TUTTI_OK;
}

/* A request that has been pending among many has left the cache, and so has all that its end will
 * touch. Fetching those lines together, and not one after the other, saved a sixth of a message's
 * time among 100,000 on an AMD EPYC. */
static void prefetch_request(const tutti_request_t *request)
{
    for (size_t at = 0; at < offsetof(tutti_request_t, short_arrays); at += CACHE_LINE)
        __builtin_prefetch((const char *)request + at, 1);
}

static void prefetch_for_end(const tutti_request_t *request)
{
    list_prefetch_neighbours(&request->team_link);
    list_prefetch_neighbours(&request->deadline.timer.link);
    if (request->ops == &message_task_ops)
        message_prefetch(&request->task);
}

static void stop_waiting(tutti_request_t *request)
{
    context_t *context = request->team->context;
    request_release(request);
    progress_notify(context->progress);
    context_exit(context);
}

/* The request goes on, for another thread to wait for. */
static void end_cancelled_wait(void *request)
{
    request_note_blocked(request, false);
    stop_waiting(request);
}

tutti_status_t tutti_wait_for(tutti_request_t *request, double seconds)
{
    SET_CALLER_ASIDE();
    if (request)
        prefetch_request(request);
    tutti_status_t status = request_check_handle(request);
    if (status != TUTTI_OK)
        return status;
    if (isnan(seconds))
        return error_set(TUTTI_ERR_ARGUMENT, "the time to wait is not a number");
    context_t *context = request->team->context;
    if (UNLIKELY((status = context_enter(context)) != TUTTI_OK))
        return status;
    request->references++; /* on_done may free it */
    if (request->state == STATE_RUNNING)
        prefetch_for_end(request);
    if (UNLIKELY(request->open_ended) && seconds > 0 && request->state >= STATE_QUEUED &&
        request->state < STATE_ENDED)
        request_rouse(request);
    if (seconds > 0)
        request_wait(request, isinf(seconds) ? INFINITY : -seconds,
                     cancellation_was_enabled(&cancellation) ? end_cancelled_wait : NULL);
    else if (progress_count_poll(context->progress))
        request_wait(request, 0, NULL);
    else
        wait_until(request, has_ended, 0, NULL);
    status = request_report(request);
    stop_waiting(request);
    return status;
}

tutti_status_t tutti_wait(tutti_request_t *request)
{
    return tutti_wait_for(request, INFINITY);
}

tutti_status_t tutti_test(tutti_request_t *request)
{
    return tutti_wait_for(request, 0);
}

tutti_status_t tutti_request_free(tutti_request_t *request)
{
    SET_CALLER_ASIDE();
    if (!request)
        return TUTTI_OK;
    tutti_status_t status = request_check_handle(request);
    if (status != TUTTI_OK)
        return error_within("tutti_request_free", status);
    context_t *context = request->team->context;
    if ((status = context_enter(context)) != TUTTI_OK)
        return error_within("tutti_request_free", status);
    if (request_is_over(request)) {
        request->magic = 0;
        if (request->state == STATE_ENDED)
            request->mode = MODE_DETACHED; /* it is released after its on_done */
        else
            request_release(request);
    } else {
        status =
            error_set(TUTTI_ERR_ARGUMENT,
                      "tutti_request_free: %s is still in progress; wait for it, or abort its team",
                      request_describe(request).text);
    }
    context_exit(context);
    return status;
}

tutti_status_t tutti_team_flush(tutti_team_t *team, double seconds)
{
    SET_CALLER_ASIDE();
    if (isnan(seconds) || seconds < 0)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_team_flush: cannot wait for %g s", seconds);
    tutti_status_t status = team_enter(team);
    if (status != TUTTI_OK)
        return error_within("tutti_team_flush", status);
    context_t *context = team->context;
    context->references++; /* on_done may destroy the team */
    team->references++;
    status = launches_flush(team, seconds) ? team_report(team) : TUTTI_IN_PROGRESS;
    team_release(team);
    context->references--;
    context_exit(context);
    return status;
}

void tutti_progress(tutti_team_t *team)
{
    SET_CALLER_ASIDE();
    if (!team || team_enter(team) != TUTTI_OK)
        return;
    context_t *context = team->context;
    context->references++; /* on_done may destroy the team */
    progress_turn(context->progress);
    if (progress_count_poll(context->progress))
        progress_run_own_callback(context->progress);
    context->references--;
    context_exit(context);
}
