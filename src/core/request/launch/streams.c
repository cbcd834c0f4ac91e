/* Puts a call on its stream, behind the last launch of its queue. On the same stream that takes
 * nothing, so the usual call is the launcher's one launch and no more. */
#include <stdlib.h>

#include "core/request/launch/internal.h"

const char *launch_note_input(tutti_request_t *request)
{
    tutti_task_t *task = &request->task;
    const char *problem = launch_executor()->enter(NULL, &task->device);
    if (problem)
        return problem;
    if (!queue_table()->is_idle(task->stream))
        problem = launch_executor()->record(task->stream, &launch_state_of(request)->input_event);
    launch_executor()->leave();
    return problem;
}

void launch_forget_input(tutti_request_t *request)
{
    void **event = &launch_state_of(request)->input_event;
    if (*event && !launch_executor()->enter(NULL, &request->task.device)) {
        launch_executor()->destroy_event(*event);
        launch_executor()->leave();
    }
    *event = NULL;
}

static void **own_stream_in(launch_queue_t *queue, const tutti_task_t *task)
{
    int kind = task->high_priority ? STREAM_HIGH_PRIORITY : STREAM_NORMAL;
    return &queue->streams[task->captured ? STREAM_FOR_CAPTURES : kind];
}

void *launch_own_stream(const tutti_request_t *request)
{
    return *own_stream_in(launch_state_of(request)->queue, &request->task);
}

/* Now and then CUDA makes a stream only once all others are idle, and one may wait for the lock. */
void launch_make_stream(tutti_request_t *request)
{
    tutti_task_t *task = &request->task;
    context_t *context = request->team->context;
    launch_queue_t *queue = launches_queue_for(request);
    if (!queue) {
        launch_fail(request, "out of memory");
        return;
    }
    void **own = own_stream_in(queue, task);
    if (*own)
        return;
    const char *problem = launch_executor()->enter(NULL, &task->device);
    if (problem) {
        launch_fail(request, problem);
        return;
    }
    void *stream = NULL;
    context_unlock(context);
    problem = queue_table()->create(task->high_priority, &stream);
    context_lock(context);
    if (problem)
        launch_fail(request, problem);
    else if (*own)
        queue_table()->destroy(stream);
    else
        *own = stream;
    launch_executor()->leave();
}

/* ---- The first step ---- */

static const char *list_transfers(launch_step_t *step)
{
    size_t capacity = transfers_capacity(step->request);
    if (capacity > FEW_TRANSFERS &&
        !(step->transfers = malloc(capacity * sizeof(*step->transfers))))
        return "out of memory";
    step->launch.transfers = step->transfers;
    step->launch.transfer_count = transfers_list(step->request, step->transfers);
    return NULL;
}

static bool has_work(const launch_step_t *step)
{
    return !traits_of(&step->request->args)->sizes_are_pairwise || step->launch.transfer_count > 0;
}

/* Later launches follow this one, and so need not wait for the same fence. */
static const char *note_fence(launch_step_t *step)
{
    const tutti_request_t *request = step->request;
    const launch_state_t *state = launch_state_of(request);
    if (state->after_fence <= request->team->calls->ended_fence ||
        state->after_fence <= step->queue->fence)
        return NULL;
    step->queue->fence = state->after_fence;
    const char *problem = completion_take_fence(request);
    step->fence.mark = state->fence_mark;
    return problem;
}

const char *launch_begin(launch_step_t *step, tutti_request_t *request, bool forks)
{
    tutti_task_t *task = &request->task;
    launch_state_t *state = launch_state_of(request);
    step->request = request;
    step->queue = state->queue;
    step->launcher = launcher_of(request);
    step->launch = (tutti_launch_t){.stream = task->stream, .src = request->args.src.base};
    step->forks = forks;
    step->completion = step->fence = (completion_t){0};
    step->transfers = step->few_transfers;
    state->phase = LAUNCH_LAUNCHING;
    const char *problem = launch_executor()->enter(NULL, &task->device);
    step->has_entered = !problem;
    if (!problem && (forks || !task->enqueued))
        step->launch.stream = launch_own_stream(request);
    if (!problem && traits_of(&request->args)->sizes_are_pairwise)
        problem = list_transfers(step);
    if (!problem)
        problem = note_fence(step);
    if (problem || task->captured)
        return problem;
    problem =
        completion_take(request, has_work(step) && step->launcher->stores_marks, &step->completion);
    step->launch.mark = step->completion.mark;
    uint64_t identity = queue_table()->identify(step->launch.stream);
    step->follows = identity == step->queue->last_stream ? (completion_t){0} : step->queue->last;
    step->queue->last_stream = identity;
    return problem;
}

/* ---- The second, in which no other thread touches the queue's streams and events ---- */

static const char *fork_from_caller(const launch_step_t *step)
{
    void **event = &step->queue->fork_event;
    const char *problem = launch_executor()->record(step->request->task.stream, event);
    return problem ? problem : queue_table()->wait_for_event(step->launch.stream, *event);
}

static const char *follow_last_launch(const launch_step_t *step)
{
    const tutti_queue_ops_t *queues = queue_table();
    launch_queue_t *queue = step->queue;
    void *stream = step->launch.stream;
    if (!step->request->task.captured)
        return completion_await(step->follows, stream);
    uint64_t identity = queues->identify(stream);
    uint64_t capture = queues->capture_of(stream);
    bool must_wait =
        identity != queue->last_captured.stream && capture == queue->last_captured.capture;
    queue->last_captured.stream = identity;
    queue->last_captured.capture = capture;
    return must_wait ? queues->wait_for_event(stream, queue->last_captured.event) : NULL;
}

static const char *follow_input(const launch_step_t *step)
{
    void *event = launch_state_of(step->request)->input_event;
    return completion_await((completion_t){.event = event}, step->launch.stream);
}

/* The copy is laid out like the input. */
static const char *copy_input(launch_step_t *step, void **copy)
{
    const tutti_args_t *args = &step->request->args;
    size_t bytes = buffer_reach(&args->src, step->request->team->group.size) * args->element_size;
    const char *problem = queue_table()->allocate(step->launch.stream, bytes, copy);
    if (problem)
        return problem;
    step->launch.src = *copy;
    for (int i = 0; i < step->launch.transfer_count; i++)
        if (step->transfers[i].sends)
            step->transfers[i].address =
                (char *)*copy + (step->transfers[i].address - args->src.base);
    return launch_executor()->copy(*copy, args->src.base, bytes, step->launch.stream);
}

static const char *hand_to_launcher(const launch_step_t *step)
{
    const tutti_request_t *request = step->request;
    const tutti_launch_t *launch = &step->launch;
    const char *problem = NULL;
    bool is_pairwise = traits_of(&request->args)->sizes_are_pairwise;
    if (is_pairwise)
        problem = transfers_copy_own(request, launch->src, launch->stream);
    if (!problem && is_pairwise && !request->task.enqueued)
        problem = envelopes_unpack(request, launch->stream);
    if (!problem && has_work(step))
        problem = step->launcher->launch(&request->task, launch);
    return problem;
}

const char *launch_perform(launch_step_t *step)
{
    const tutti_args_t *args = &step->request->args;
    void *stream = step->launch.stream;
    void *copy = NULL;
    const char *problem = step->forks ? fork_from_caller(step) : NULL;
    if (!problem)
        problem = follow_last_launch(step);
    if (!problem)
        problem = completion_await(step->fence, stream);
    if (!problem && step->request->task.is_followed)
        problem = follow_input(step);
    if (!problem && args->needs_input_copy && (args->src.counts || !step->launcher->works_in_place))
        problem = copy_input(step, &copy);
    if (!problem)
        problem = hand_to_launcher(step);
    if (copy)
        queue_table()->release(stream, copy);
    if (problem || step->completion.mark.word)
        return problem;
    if (!step->request->task.captured)
        return launch_executor()->record(stream, &step->completion.event);
    problem = launch_executor()->record(stream, &step->queue->last_captured.event);
    step->completion.event = step->queue->last_captured.event;
    return problem;
}

/* ---- The third ---- */

tutti_status_t launch_conclude(launch_step_t *step, const char *problem)
{
    tutti_request_t *request = step->request;
    launch_state_t *state = launch_state_of(request);
    const tutti_team_t *team = request->team;
    /* A failure of the team may have ended the call meanwhile. */
    bool is_running = request->state == STATE_RUNNING;
    if (!request->task.captured && is_running)
        step->queue->last = state->completion = step->completion;
    else if (!request->task.captured)
        launch_executor()->destroy_event(step->completion.event);
    if (step->has_entered)
        launch_executor()->leave();
    if (step->transfers != step->few_transfers)
        free(step->transfers);
    if (problem)
        launch_fail(request, problem);
    if (!is_running || problem)
        return team_status(team);
    request->state = STATE_LAUNCHED;
    state->phase = LAUNCH_LAUNCHED;
    step->queue->launched++;
    state->is_on_own_stream = step->forks || !request->task.enqueued;
    step->queue->launched_on_own_stream += state->is_on_own_stream;
    if (state->link.next != &step->queue->requests)
        tutti_wake(&CONTAINER_OF(state->link.next, launch_state_t, link)->request->task.waker);
    return TUTTI_OK;
}
