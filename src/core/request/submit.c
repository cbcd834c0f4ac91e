/* Takes a checked call as far as its caller wants to stay: to its end, or until it is posted. */
#include <math.h>
#include <stdlib.h>

#include "core/request/running.h"

#define ON_WAIT_SECONDS 0.1

/* ---- The shortcut ---- */

/* Most blocking calls find the rank with nothing else to do. If a library of this host runs such a
 * call itself, it can begin and end under the lock, without entering a queue or a list. */
static const score_entry_t *entry_for_shortcut(const tutti_request_t *request)
{
    const tutti_team_t *team = request->team;
    const context_t *context = team->context;
    if (request->engine || request->call.collective >= TUTTI_SEND || request_uses_device(request) ||
        !team->group.one_host || context->job.oversubscribed || team->current ||
        !list_empty(&context->running) || !list_empty(&context->callbacks) ||
        team_status(team) != TUTTI_OK)
        return NULL;
    const score_entry_t *entry = score_select(&team->scores, &request->call);
    return entry && !entry->is_plan ? entry : NULL;
}

/* Unless it returns TUTTI_OK, the call has been started, and is in no list. */
static tutti_status_t take_shortcut(tutti_request_t *request, const score_entry_t *entry)
{
    tutti_team_t *team = request->team;
    context_t *context = team->context;
    request->entry = entry;
    request->call.algorithm = entry->candidate.algorithm;
    request->ordered = true;
    request->engine = &lib_engine;
    request_enrol(request);
    team->current = request;
    request->started = request->call.progressed = true;
    observers_see_start(request);
    tutti_status_t status =
        context->libs[entry->lib].table->start(team->lib_states[entry->lib], &request->call);
    if (request->brief)
        observers_see_time(request, true);
    request->timed = request->brief && status != TUTTI_IN_PROGRESS;
    if (status == TUTTI_IN_PROGRESS && list_empty(&context->running))
        status = request_poll(request);
    if (status == TUTTI_OK) {
        observers_see_end(request, status);
        atomic_store_explicit(&team->finished, request_sequence(request), memory_order_release);
        team->current = NULL;
    }
    return status;
}

/* ---- The general way ---- */

static void wait_and_call_back(tutti_request_t *request, const tutti_call_t *how)
{
    context_t *context = request->team->context;
    progress_wait(request, -ON_WAIT_SECONDS);
    while (request->status == TUTTI_IN_PROGRESS) {
        pthread_mutex_unlock(&context->lock);
        how->on_wait(how->on_wait_arg);
        context_lock(context);
        progress_wait(request, -ON_WAIT_SECONDS);
    }
}

static tutti_status_t post(tutti_request_t *request, tutti_status_t *outcome)
{
    if (UNLIKELY(request_uses_device(request)))
        return device_post(&request, 1, outcome);
    request_post(request);
    return TUTTI_OK;
}

/* It is a blocking call until any patience is used up. */
static tutti_status_t post_and_wait(tutti_request_t *request, const tutti_call_t *how)
{
    context_t *context = request->team->context;
    request_kind_t kind = request->kind;
    request->kind = REQUEST_BLOCKING;
    request->on_done = NULL;
    const score_entry_t *entry = entry_for_shortcut(request);
    tutti_status_t status = entry ? take_shortcut(request, entry) : request_admit(request);
    if (entry && status == TUTTI_OK) {
        request->kind = kind;
        request_discard(request);
        return TUTTI_OK;
    }
    request->team->references++;
    if (entry && status == TUTTI_IN_PROGRESS)
        list_append(&context->running, &request->link);
    else if (entry)
        request_end(request, status);
    else if (status == TUTTI_OK)
        status = post(request, &(tutti_status_t){TUTTI_OK});
    if (entry || status == TUTTI_OK) {
        if (how->on_wait && how->patience == 0)
            wait_and_call_back(request, how);
        else
            progress_wait(request, how->patience > 0 ? -how->patience : INFINITY);
        status = request_report(request);
    }
    request->kind = kind;
    if (status == TUTTI_IN_PROGRESS) {
        request->on_done = how->on_done;
        context->unattended++;
    } else {
        request_release(request);
    }
    return status;
}

static tutti_status_t post_and_hand_over(tutti_request_t *request, tutti_request_t **holder)
{
    request->team->references++;
    tutti_status_t outcome = TUTTI_OK;
    tutti_status_t status = request_admit(request);
    if (status == TUTTI_OK && holder)
        *holder = request;
    if (status == TUTTI_OK && !request->persistent)
        status = post(request, &outcome);
    if (status == TUTTI_OK)
        return outcome;
    if (holder)
        *holder = NULL;
    request_release(request);
    return status;
}

tutti_status_t request_submit(tutti_request_t *request, const tutti_call_t *how)
{
    context_t *context = request->team->context;
    tutti_status_t status = context_enter(context);
    if (UNLIKELY(status != TUTTI_OK)) {
        request_discard(request);
        return status;
    }
    status = request->kind == REQUEST_BLOCKING || how->patience > 0
                 ? post_and_wait(request, how)
                 : post_and_hand_over(request, how->request);
    progress_notify(context);
    context_exit(context);
    return status;
}
