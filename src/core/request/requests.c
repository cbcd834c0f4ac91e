#include "core/request/requests.h"

#include <stdlib.h>

#include "core/context/quarantine.h"
#include "core/request/deadline.h"
#include "core/request/lifecycle.h"
#include "core/request/nested.h"

enum { POOLED_REQUESTS = 128 };

/* ---- For the progress engine ---- */

/* A failure ends each call when its turn comes, and a shrink's result lets a creation go on. */
static void handle_change(tutti_team_t *team)
{
    team_calls_t *calls = team->calls;
    bool has_failed = team_status(team) != TUTTI_OK;
    calls->has_changed = true;
    LIST_FOR_EACH (request, &calls->others, tutti_request_t, team_link)
        if (has_failed || request->kind == REQUEST_CREATE_TEAM)
            tutti_wake(&request->task.waker);
    LIST_FOR_EACH (request, &calls->messages, tutti_request_t, team_link)
        if (has_failed)
            tutti_wake(&request->task.waker);
        else
            deadline_recheck(request);
    if (has_failed)
        LIST_FOR_EACH (request, &calls->dormant, tutti_request_t, team_link)
            tutti_wake(&request->task.waker);
}

static team_state_t *take_changed_team(context_t *context)
{
    lock_take(&context->watch);
    team_state_t *state = team_state_take_changed(context);
    lock_release(&context->watch);
    return state;
}

static bool poll_teams_and_graphs(context_t *context)
{
    bool any = false;
    if (UNLIKELY(context->has_changed_teams))
        for (team_state_t *state; (state = take_changed_team(context)) != NULL; any = true)
            handle_change(team_of_state(state));
    if (UNLIKELY(!list_empty(&context->requests->captures.list)))
        any |= captures_poll(context, any);
    if (UNLIKELY(!list_empty(&context->requests->launches)))
        any |= launches_poll(context);
    return any;
}

static void call_back(callback_t *callback)
{
    tutti_request_t *request = CONTAINER_OF(callback, tutti_request_t, callback);
    context_t *context = request->team->context;
    ASSERT(request->state == STATE_ENDED);
    list_remove(&request->team_link);
    lifecycle_enter(request, STATE_IDLE);
    request->references += request->mode != MODE_DETACHED;
    request->in_callback = true;
    request->callback_thread = pthread_self();
    tutti_status_t status = request_report(request);
    context_unlock(context);
    request->on_done(status, request->on_done_arg);
    context_lock(context);
    request->in_callback = false;
    request_release(request);
}

static const progress_hooks_t hooks = {.advance = request_advance,
                                       .expire = deadline_expire,
                                       .poll = poll_teams_and_graphs,
                                       .call_back = call_back};

/* ---- The job ---- */

tutti_status_t requests_create(context_t *context, const tutti_services_t *services,
                               tutti_status_t (*make_graph_team)(tutti_team_t *team))
{
    requests_t *requests = context->requests = calloc(1, sizeof(*requests));
    if (!requests)
        return error_no_memory();
    requests->plans.services = services;
    requests->make_graph_team = make_graph_team;
    requests->run_for = nested_run_for;
    requests->pool_capacity = POOLED_REQUESTS;
    list_init(&requests->captures.list);
    list_init(&requests->launches);
    list_init(&requests->pool);
    pthread_mutex_init(&requests->pool_lock.mutex, NULL);
    pthread_cond_init(&requests->preparer_left, NULL);
    return progress_create(context, &hooks);
}

void requests_destroy(context_t *context)
{
    requests_t *requests = context->requests;
    progress_destroy(context);
    if (!requests)
        return;
    requests_empty_pool(requests);
    pthread_cond_destroy(&requests->preparer_left);
    quarantine_free(requests);
}

void requests_close_job(context_t *context)
{
    if (!context->requests)
        return;
    plan_job_free(&context->requests->plans);
    captures_close(&context->requests->captures);
}

void requests_catch_up_with_streams(context_t *context, tutti_team_t *team)
{
    if (context->progress->on_device == 0)
        return;
    launches_finish(context, team);
    progress_pass(context->progress, true);
}

/* ---- A team ---- */

bool requests_open_team(tutti_team_t *team)
{
    team_calls_t *calls = team->calls = calloc(1, sizeof(*calls));
    if (!calls)
        return false;
    calls->small_turn = calls->large_turn = NEAR_WRAP_32;
    calls->plans.job = &team->context->requests->plans;
    list_init(&calls->queue);
    list_init(&calls->messages);
    list_init(&calls->dormant);
    list_init(&calls->others);
    list_init(&calls->unsent);
    list_init(&calls->ended);
    return true;
}

bool requests_are_pending(const tutti_team_t *team)
{
    if (!team->calls)
        return false;
    LIST_FOR_EACH (request, &team->calls->messages, tutti_request_t, team_link)
        if (!request->open_ended)
            return true;
    return !list_empty(&team->calls->others);
}

/* Messages go first, since one on a stream may have delegated to one of the others. */
static tutti_request_t *next_to_end(team_calls_t *calls)
{
    list_t *lists[] = {&calls->dormant, &calls->messages, &calls->others};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (!list_empty(lists[i]))
            return LIST_FIRST(lists[i], tutti_request_t, team_link);
    return NULL;
}

/* Ending one request can end others, so each search starts afresh. */
void requests_end_all(tutti_team_t *team)
{
    for (tutti_request_t *request; team->calls && (request = next_to_end(team->calls)) != NULL;) {
        ASSERT(team_status(team) != TUTTI_OK);
        request_end(request, team_status(team));
    }
    captures_drop(team);
    /* A thread that is launching may be waiting for room on a stream that a graph holds up. */
    if (team->calls && team->calls->preparers > 0)
        launches_abort(team);
    progress_notify(team->context->progress);
}

void requests_await_callbacks(tutti_team_t *team)
{
    progress_t *progress = team->context->progress;
    const list_t *ended = &team->calls->ended;
    progress_run_callbacks(progress);
    while (!list_empty(ended))
        if (!progress_await_callback(progress,
                                     &LIST_FIRST(ended, tutti_request_t, team_link)->callback))
            return;
}

void requests_close_team(tutti_team_t *team)
{
    context_t *context = team->context;
    if (!team->calls)
        return;
    while (team->calls->preparers > 0)
        lock_wait(&context->lock, &context->requests->preparer_left, NULL);
    ASSERT(!next_to_end(team->calls) && slots_are_free(team));
    launches_close(team);
    plan_team_free(&team->calls->plans);
}
