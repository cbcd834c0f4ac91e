/* The caller's part in an enqueued or captured call: only its thread may use its stream. */
#include <math.h>
#include <string.h>

#include "core/request/launch/internal.h"
#include "core/request/lifecycle.h"
#include "core/request/wait.h"

/* ---- Captured calls ---- */

/* The copy shares the arrays of counts, which it does not read once it is launched. */
static tutti_request_t *copy_of(const tutti_request_t *request)
{
    tutti_team_t *team = request->team;
    tutti_request_t *copy = request_new_internal(team, NULL);
    if (!copy)
        return NULL;
    copy->args = request->args;
    copy->signature = copy->task.signature = request->signature;
    copy->src_bytes = request->src_bytes;
    copy->dst_bytes = request->dst_bytes;
    copy->timeout = request->timeout > 0 ? request->timeout : team->timeout;
    memcpy(copy->label, request->label, sizeof(copy->label));
    lifecycle_bind(copy, request->entry);
    copy->kind = REQUEST_LAUNCH;
    copy->ops = &launch_task_ops;
    copy->nested = copy->on_stream = true;
    copy->task.slot = 0;
    copy->task.stream = request->task.stream;
    copy->task.device = request->task.device;
    copy->task.high_priority = request->task.high_priority;
    copy->task.transport = request->task.transport;
    copy->task.enqueued = copy->task.captured = true;
    launch_reset(copy);
    return copy;
}

/* The progress thread may have finished connecting since the call chose its entry. */
static bool has_final_entry(const tutti_request_t *request)
{
    return launches_of(request)->connection == TEAM_CONNECTED &&
           !score_is_withdrawn(request->entry);
}

/* The copy gives the wait a deadline. */
tutti_status_t launch_await_connection(const tutti_request_t *request)
{
    tutti_request_t *copy = copy_of(request);
    if (!copy)
        return error_no_memory();
    launch_state_of(copy)->only_connects = true;
    request_post(copy);
    request_wait(copy, INFINITY, NULL);
    request_release(copy);
    return TUTTI_OK;
}

/* A launcher that declines leaves the call to another algorithm, which may be captured otherwise.
 */
static tutti_status_t connect_first(tutti_request_t *request)
{
    tutti_status_t status = launch_await_connection(request);
    if (status == TUTTI_OK)
        status = request_admit(request, false);
    return status == TUTTI_OK ? launch_bind(request, true) : status;
}

tutti_status_t launch_copy_for_graph(tutti_request_t *request, tutti_request_t **result)
{
    bool is_message = traits_of(&request->args)->point_to_point;
    tutti_status_t status = launch_bind(request, true);
    if (status == TUTTI_OK && is_launch(request) && !is_message && !has_final_entry(request))
        status = connect_first(request);
    if (status != TUTTI_OK || !is_launch(request))
        return status;
    tutti_request_t *copy = copy_of(request);
    if (!copy)
        return error_no_memory();
    /* Where the kernels cannot compare signatures, capturing counts as a collective, which does. */
    copy->nested = is_message || launcher_of(copy)->finds_mismatches;
    copy->mode = MODE_DETACHED;
    copy->on_done = request_ignore_end;
    if (is_message && request->source)
        *request->source = request->args.root;
    launches_t *launches = launches_of(request);
    launches->replay_timeout = max_double(launches->replay_timeout, request->timeout);
    request->team->last_entry = request->entry;
    *result = copy;
    return TUTTI_OK;
}

/* ---- Launching ---- */

static bool has_turn(void *arg)
{
    tutti_request_t *request = arg;
    progress_attend(request->team->context->progress, &request->runnable);
    if (request->state == STATE_QUEUED)
        return false;
    return request->state != STATE_RUNNING || launch_state_of(request)->phase == LAUNCH_DUE;
}

bool launch_has_turn(tutti_request_t *request)
{
    return has_turn(request);
}

void launch_await_turn(tutti_request_t *request)
{
    progress_wait(request->team->context->progress, has_turn, NULL, request, INFINITY);
}

static void make_blocking(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    launch_make_stream(request);
    if (request->state != STATE_RUNNING)
        return;
    request->task.enqueued = false;
    request->task.launches_late = true;
    state->phase = LAUNCH_WAITING;
    const char *problem = launch_note_input(request);
    if (problem)
        launch_fail(request, problem);
    tutti_wake(&request->task.waker);
}

bool launch_enqueue(tutti_request_t *request, completion_t *join)
{
    context_t *context = request->team->context;
    if (request->state != STATE_RUNNING || team_status(request->team) != TUTTI_OK)
        return true;
    if (launch_state_of(request)->must_block) {
        make_blocking(request);
        return false;
    }
    launch_step_t step;
    const char *problem = launch_begin(&step, request, join != NULL);
    context_unlock(context);
    if (!problem)
        problem = launch_perform(&step);
    context_lock(context);
    if (launch_conclude(&step, problem) == TUTTI_OK && join)
        *join = step.completion;
    if (request->state == STATE_RUNNING || request->state == STATE_LAUNCHED)
        tutti_wake(&request->task.waker);
    return true;
}

void launch_join(const tutti_request_t *request, const completion_t *join)
{
    const tutti_executor_ops_t *executor = launch_executor();
    const char *problem = executor->enter(NULL, &(int){request->task.device});
    if (!problem) {
        problem = completion_await(*join, request->task.stream);
        executor->leave();
    }
    if (problem)
        launch_fail(request, problem);
}
