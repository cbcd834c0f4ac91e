/* The life cycle as it is compiled for any call, and the steps that a call which is alone skips. */
#include "core/request/lifecycle.h"

#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/diagnostics/meter.h"
#include "core/request/deadline.h"
#include "core/select/selector.h"

/* A call whose data has all arrived may still end well after its team has failed. */
enum { MAX_STEPS_AFTER_FAILURE = 16 };

tutti_status_t request_refuse(const tutti_request_t *request)
{
    const tutti_team_t *team = request->team;
    return error_set(
        TUTTI_ERR_UNSUPPORTED, "no team library offers %s on %s memory for team \"%s\"%s%s%s",
        signature_describe(request->signature).text,
        request->args.memory == TUTTI_MEMORY_CUDA ? "CUDA" : "host", team->rank_map->name,
        team->group.one_host ? "" : ", which spans hosts",
        selector_rules(team->context)->count ? "; see TUTTI_TUNE" : "", team->context->absent_libs);
}

tutti_status_t request_admit(tutti_request_t *request, bool needs_slots)
{
    return lifecycle_select(request, needs_slots);
}

void request_post(tutti_request_t *request)
{
    lifecycle_post(request, false);
}

void request_queue_callback(tutti_request_t *request)
{
    progress_queue_callback(request->team->context->progress, &request->callback);
    list_append(&request->team->calls->ended, &request->team_link);
}

void request_skip(tutti_request_t *request)
{
    request->status = TUTTI_OK;
    lifecycle_enter(request, request->on_done ? STATE_ENDED : STATE_IDLE);
    if (!request->on_done)
        return;
    progress_expect_callback(request->team->context->progress, &request->callback);
    request_queue_callback(request);
}

void request_wake(tutti_waker_t *waker)
{
    tutti_request_t *request = CONTAINER_OF(waker, tutti_request_t, task.waker);
    ASSERT(request->state >= STATE_QUEUED && request->state <= STATE_LAUNCHED);
    progress_wake(request->team->context->progress, &request->runnable);
}

/* ---- Tracking: what lets the rest of the core find a call in progress ---- */

static bool is_unattended(const tutti_request_t *request)
{
    return (request->mode == MODE_HELD || request->mode == MODE_DETACHED) && !request->is_watched;
}

static bool is_on_device(const tutti_request_t *request)
{
    return request->on_stream || request->args.memory == TUTTI_MEMORY_CUDA;
}

static bool is_users_message(const tutti_request_t *request)
{
    return request->kind == REQUEST_MESSAGE && !request->nested;
}

static void show_oldest_message(const tutti_team_t *team)
{
    const list_t *messages = &team->calls->messages;
    uint64_t id = list_empty(messages)
                      ? 0
                      : request_message_id(LIST_FIRST(messages, tutti_request_t, team_link));
    if (UNLIKELY(meter_is_running(team->context->recorder)))
        meter_change_message(team->state);
    atomic_store_explicit(&team->state->p2p_wait, id, memory_order_relaxed);
}

static list_t *list_for(const tutti_request_t *request)
{
    team_calls_t *calls = request->team->calls;
    if (request->is_dormant)
        return &calls->dormant;
    return is_users_message(request) ? &calls->messages : &calls->others;
}

void request_track(tutti_request_t *request)
{
    tutti_team_t *team = request->team;
    progress_t *progress = team->context->progress;
    request->is_watched = request->task.enqueued && is_launch(request);
    if (UNLIKELY(request->is_watched)) {
        progress->enqueued++;
        progress_rouse_watch(progress);
    }
    progress->pending++;
    progress->unattended += is_unattended(request);
    progress->on_device += is_on_device(request);
    request->was_queued = request->has_extents = false;
    request->steps_after_failure = 0;
    request->blockers = 0;
    progress_expect_callback(progress, &request->callback);
    list_init(&request->queue_link);
    request->is_dormant = request->open_ended;
    list_append(list_for(request), &request->team_link);
    if (is_users_message(request)) {
        show_oldest_message(team);
        stream_note_message(request);
    }
    request->buffers.count = 0;
    /* cudaFree waits for a stream's work anyway. */
    if (request->mode != MODE_INTERNAL && !request->task.enqueued)
        buffers_hold(&request->buffers, &request->args, team->group.size);
    deadline_arm(request);
}

void request_rouse(tutti_request_t *request)
{
    if (!request->is_dormant)
        return;
    request->is_dormant = false;
    list_remove(&request->team_link);
    list_append(list_for(request), &request->team_link);
    show_oldest_message(request->team);
    deadline_restart(request);
}

void request_untrack(tutti_request_t *request, tutti_status_t status)
{
    tutti_team_t *team = request->team;
    progress_t *progress = team->context->progress;
    if (UNLIKELY(request->ops == &stream_task_ops))
        stream_end(request, status);
    if (UNLIKELY(is_launch(request)))
        launch_forget_input(request);
    progress->enqueued -= request->is_watched;
    progress->pending--;
    progress->unattended -= is_unattended(request);
    progress->on_device -= is_on_device(request);
    timer_clear(&request->deadline.timer);
    list_remove(&request->team_link);
    list_remove(&request->queue_link);
    if (is_users_message(request))
        show_oldest_message(team);
    if (request->kind == REQUEST_COLLECTIVE)
        slots_leave(request, status);
    if (request->buffers.count > 0)
        buffers_drop(&request->buffers);
    /* When a sub-team fails, the outer call is woken for that, and may have ended already. */
    if (request->mode == MODE_INTERNAL &&
        (!team->group.is_sub_team || team_status(team) == TUTTI_OK))
        tutti_wake(request->parent);
}

/* ---- Advancing ---- */

/* A team can be made from one that has failed, as in a shrink, so that failure does not end it. */
static tutti_status_t failure_of(const tutti_request_t *request)
{
    return request->kind == REQUEST_CREATE_TEAM ? TUTTI_OK : team_status(request->team);
}

void request_end(tutti_request_t *request, tutti_status_t status)
{
    tutti_team_t *team = request->team;
    /* In case a library has returned an error without saying why. */
    if (UNLIKELY(status != TUTTI_OK) && request->kind != REQUEST_CREATE_TEAM &&
        team_status(team) == TUTTI_OK)
        team_state_fail(
            team->state, status, "%s could not run %s with %s: %s",
            peer_name(team->context, team->context->job.rank).text, request_describe(request).text,
            team->context->lib_names.names[request->entry->lib], tutti_status_string(status));
    lifecycle_end(request, status, false);
}

/* After a step of its task, which returned `status`. */
void request_settle(tutti_request_t *request, tutti_status_t status)
{
    progress_t *progress = request->team->context->progress;
    tutti_task_t *task = &request->task;
    bool team_failed = failure_of(request) != TUTTI_OK;
    if (status == TUTTI_IN_PROGRESS && UNLIKELY(team_failed) &&
        (!task->progressed || request->steps_after_failure++ == MAX_STEPS_AFTER_FAILURE))
        status = failure_of(request);
    if (status != TUTTI_IN_PROGRESS) {
        request_end(request, status);
        return;
    }
    if (UNLIKELY(request->halted_by >= 0)) {
        deadline_blame(request, request->halt_status, request->halted_by);
        task->sleeps = true;
    }
    if (request->state >= STATE_RUNNING && !task->awaits_stream)
        list_remove(&request->queue_link); /* it is no longer an unsent message */
    if (team_failed || (task->progressed && !task->sleeps))
        progress_wake(progress, &request->runnable);
    else if (!task->sleeps)
        progress_poll(progress, &request->runnable, request->team->group.id);
}

static bool has_blockers(const tutti_request_t *request)
{
    return request->kind == REQUEST_COLLECTIVE &&
           (request->state == STATE_QUEUED || request->blockers);
}

bool request_advance(runnable_t *runnable)
{
    tutti_request_t *request = CONTAINER_OF(runnable, tutti_request_t, runnable);
    tutti_task_t *task = &request->task;
    bool has_started = request->state >= STATE_RUNNING;
    ASSERT(request->state >= STATE_QUEUED && request->state <= STATE_LAUNCHED);
    task->progressed = false;
    task->sleeps = request->halted_by >= 0 || (!has_started && has_blockers(request));
    if (task->sleeps || UNLIKELY(stream_holds_back(request))) {
        request_settle(request, TUTTI_IN_PROGRESS);
    } else if (has_started) {
        request_settle(request, request->ops->progress(task));
    } else if (UNLIKELY(failure_of(request) != TUTTI_OK)) {
        request_end(request, failure_of(request));
    } else {
        lifecycle_start(request, false);
        return true;
    }
    return task->progressed || request->state == STATE_IDLE || request->state == STATE_ENDED;
}
