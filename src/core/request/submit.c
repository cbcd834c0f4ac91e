/* Posts a checked call, and waits for its end if it is a blocking one. Also tutti_start. */
#include <math.h>

#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/request/lifecycle.h"
#include "core/request/wait.h"

#define ON_WAIT_SECONDS 0.1

/* For admitted requests: all or none. */
static tutti_status_t post_all(tutti_request_t *const *requests, size_t count,
                               tutti_status_t *outcome)
{
    for (size_t i = 0; i < count; i++)
        if (UNLIKELY(requests[i]->on_stream))
            return stream_post(requests, count, outcome);
    for (size_t i = 0; i < count; i++)
        request_post(requests[i]);
    return TUTTI_OK;
}

/* ---- One call. Those of these that return a status take over the request. ---- */

static tutti_status_t leave(context_t *context, tutti_status_t status)
{
    progress_notify(context->progress);
    context_exit(context);
    return status;
}

/* The request lies on the stack of the thread that is ending, and its buffers may too. */
static void end_cancelled_call(void *arg)
{
    tutti_request_t *request = arg;
    context_t *context = request->team->context;
    if (!request_is_over(request))
        team_state_fail(request->team->state, TUTTI_ERR_ABORTED,
                        "a thread of %s was cancelled in %s",
                        peer_name(context, context->job.rank).text, request_describe(request).text);
    request_wait(request, INFINITY, NULL);
    request_release(request);
    leave(context, TUTTI_OK);
}

static void wait_blocked(tutti_request_t *request, double until)
{
    request_wait(request, until, request->is_cancellation_point ? end_cancelled_call : NULL);
}

static void wait_and_call_back(tutti_request_t *request, const tutti_call_t *how)
{
    context_t *context = request->team->context;
    request_note_blocked(request, true);
    wait_blocked(request, -ON_WAIT_SECONDS);
    while (request->state != STATE_IDLE) {
        context_unlock(context);
        how->on_wait(how->on_wait_arg);
        context_lock(context);
        wait_blocked(request, -ON_WAIT_SECONDS);
    }
    request_note_blocked(request, false);
}

static tutti_status_t block(tutti_request_t *request, const tutti_call_t *how)
{
    if (how->patience > 0)
        wait_blocked(request, -how->patience);
    else if (how->on_wait)
        wait_and_call_back(request, how);
    else
        wait_blocked(request, INFINITY);
    tutti_status_t status = request_report(request);
    if (status != TUTTI_IN_PROGRESS) {
        request_release(request);
        return status;
    }
    request->mode = MODE_DETACHED; /* its patience is used up */
    request->on_done = how->on_done;
    request->team->context->progress->unattended++;
    return status;
}

static tutti_status_t check_open_end(const tutti_request_t *request)
{
    if (!request->open_ended || (request->kind == REQUEST_MESSAGE && !request->on_stream &&
                                 request->args.memory == TUTTI_MEMORY_HOST))
        return TUTTI_OK;
    return error_set(TUTTI_ERR_ARGUMENT,
                     "TUTTI_OPEN_ENDED is only for a send or receive on host memory");
}

static tutti_status_t post(tutti_request_t *request, const tutti_call_t *how)
{
    bool blocks = request->mode == MODE_BLOCKING;
    tutti_status_t outcome = TUTTI_OK;
    request->team->references++;
    /* Before it is posted, since on_done may look there from another thread. */
    if (how->request)
        *how->request = request;
    tutti_status_t status = check_open_end(request);
    if (status == TUTTI_OK && !request->persistent)
        status = post_all(&request, 1, &outcome);
    if (status == TUTTI_OK)
        return blocks ? block(request, how) : outcome;
    if (how->request)
        *how->request = NULL;
    request_release(request);
    return status;
}

ALWAYS_INLINE tutti_status_t enter(tutti_request_t *request)
{
    tutti_status_t status = context_enter(request->team->context);
    if (UNLIKELY(status != TUTTI_OK))
        request_discard(request);
    return status;
}

static tutti_status_t refuse(tutti_request_t *request, tutti_status_t status)
{
    context_t *context = request->team->context;
    request_discard(request);
    context_unlock(context);
    return status;
}

static bool is_alone(const tutti_request_t *request)
{
    return request->mode == MODE_BLOCKING && request->kind == REQUEST_COLLECTIVE &&
           !request->on_stream && request->args.bytes <= TUTTI_SMALL_CALL_BYTES &&
           slots_are_free(request->team);
}

/* Whether a call that is alone passes no cancellation point if it ends at once. */
static bool is_cancel_safe(const tutti_request_t *request)
{
    const context_t *context = request->team->context;
    return !request->entry->is_plan && context->libs[request->entry->lib].table->is_cancel_safe &&
           context->recorder->observer_count == 0 && request->args.op != TUTTI_CUSTOM;
}

static void hold_cancellation(tutti_request_t *request, cancellation_t *cancellation)
{
    cancellation_hold(cancellation);
    request->is_cancellation_point = cancellation_was_enabled(cancellation);
}

tutti_status_t request_submit(tutti_request_t *request, const tutti_call_t *how)
{
    DECLARE_CANCELLATION();
    context_t *context = request->team->context;
    tutti_status_t status = enter(request);
    if (UNLIKELY(status != TUTTI_OK))
        return status;
    status = lifecycle_select(request, false);
    if (UNLIKELY(status != TUTTI_OK))
        return refuse(request, status);
    if (UNLIKELY(how->library))
        *how->library = context->lib_names.names[request->entry->lib];
    bool alone = is_alone(request);
    if (!alone || !is_cancel_safe(request))
        hold_cancellation(request, &cancellation);
    if (!alone)
        return leave(context, post(request, how));
    lifecycle_post(request, true);
    if (request->state == STATE_IDLE && request->status == TUTTI_OK &&
        progress_is_idle(context->progress)) {
        request_discard(request);
        context_unlock(context);
        return TUTTI_OK;
    }
    hold_cancellation(request, &cancellation);
    request->team->references++;
    return leave(context, block(request, how));
}

tutti_status_t request_submit_creation(tutti_request_t *request, const tutti_call_t *how)
{
    context_t *context = request->team->context;
    tutti_status_t status = enter(request);
    if (status != TUTTI_OK)
        return status;
    if (request->team->destroyed || context->closed)
        return refuse(request, team_report(request->team));
    team_note_gpu(context); /* another thread may be the one to open the team's libraries */
    return leave(context, post(request, how));
}

/* ---- A batch of persistent calls ---- */

static tutti_status_t check_batch(tutti_request_t *const *requests, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!requests || !requests[i])
            return error_set(TUTTI_ERR_ARGUMENT, "request %zu is NULL", i);
        tutti_status_t status = request_check_handle(requests[i]);
        if (status != TUTTI_OK)
            return error_set(status, "request %zu: %s", i, error_last());
        if (requests[i]->team->context != requests[0]->team->context)
            return error_set(TUTTI_ERR_ARGUMENT, "requests 0 and %zu belong to different jobs", i);
    }
    return TUTTI_OK;
}

/* What `how` leaves at zero stays as it was prepared. A stream comes with its own flags. */
static tutti_status_t admit_member(tutti_request_t *request, size_t index, const tutti_call_t *how)
{
    if (!request->persistent || request->state != STATE_IDLE)
        return error_set(TUTTI_ERR_ARGUMENT, "tutti_start: request %zu is %s", index,
                         request->persistent ? "still in progress, or listed twice"
                                             : "not persistent");
    request->timeout = how->timeout > 0 ? how->timeout : request->prepared.timeout;
    request->task.stream = how->stream ? how->stream : request->prepared.stream;
    request->task.enqueued =
        how->flags & TUTTI_ENQUEUE || (!how->stream && request->prepared.enqueued);
    return request_admit(request, false);
}

/* Marks each as it goes, which also finds one that is listed twice. */
static tutti_status_t admit_batch(tutti_request_t *const *requests, size_t count,
                                  const tutti_call_t *how)
{
    tutti_status_t status = TUTTI_OK;
    size_t marked = 0;
    while (marked < count && (status = admit_member(requests[marked], marked, how)) == TUTTI_OK)
        lifecycle_enter(requests[marked++], STATE_PREPARING);
    while (marked > 0)
        lifecycle_enter(requests[--marked], STATE_IDLE);
    return status;
}

tutti_status_t tutti_start(tutti_request_t *const *requests, size_t count,
                           const tutti_call_t *given)
{
    SET_CALLER_ASIDE();
    tutti_call_t how;
    tutti_status_t status = request_read_how(given, &how);
    if (status != TUTTI_OK || (status = check_batch(requests, count)) != TUTTI_OK)
        return error_within("tutti_start", status);
    if (count == 0)
        return TUTTI_OK;
    context_t *context = requests[0]->team->context;
    if ((status = context_enter(context)) != TUTTI_OK)
        return error_within("tutti_start", status);
    status = admit_batch(requests, count, &how);
    if (status == TUTTI_OK)
        status = post_all(requests, count, &(tutti_status_t){TUTTI_OK});
    return leave(context, status);
}
