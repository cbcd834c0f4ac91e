/* The task of a call that a launcher runs. launch.h has its phases. */
#include "coll/subgroups.h"
#include "core/request/deadline.h"
#include "core/request/launch/internal.h"
#include "core/request/observers.h"
#include "core/request/slots.h"

/* A call that is not enqueued is launched with the lock, and so must find room on its stream. */
enum { MAX_LAUNCHED_WITH_LOCK = 8 };

/* How long a failed call waits for its kernel to give the buffers back. */
#define CANCEL_SECONDS 0.1

static const tutti_services_t *services_of(const tutti_request_t *request)
{
    return request->team->context->requests->plans.services;
}

/* ---- Its place in the queue ---- */

static bool is_first(const launch_state_t *state)
{
    return state->link.previous == &state->queue->requests;
}

static bool is_next(const launch_state_t *state)
{
    return is_first(state) ||
           CONTAINER_OF(state->link.previous, launch_state_t, link)->phase == LAUNCH_LAUNCHED;
}

/* An enqueued message that is next in its queue waits for nothing else. */
bool launch_is_connecting(const tutti_request_t *request)
{
    const launch_state_t *state = launch_state_of(request);
    return request->state == STATE_RUNNING && state->phase == LAUNCH_WAITING && is_next(state);
}

/* A captured call that has no number is in the queue only for a moment. */
static void show_oldest_collective(const launches_t *launches, tutti_status_t status)
{
    tutti_request_t *oldest = NULL;
    LIST_FOR_EACH (state, &launches->collectives.requests, launch_state_t, link)
        if (!state->request->nested) {
            oldest = state->request;
            break;
        }
    slots_show_launches(launches->team, oldest, status);
}

static void count_in_flight(launches_t *launches, int change)
{
    const tutti_memory_ops_t *memory = memory_table(TUTTI_MEMORY_CUDA);
    bool was_busy = launches->in_flight > 0;
    launches->in_flight += (size_t)change;
    if (was_busy != (launches->in_flight > 0) && memory->note_busy)
        memory->note_busy(change);
}

/* Whether that link of the queue is a call that the host, and not the call's caller, has yet to
 * launch. */
static bool is_owed(const launch_queue_t *queue, const list_t *link)
{
    if (link == &queue->requests)
        return false;
    const launch_state_t *state = CONTAINER_OF(link, launch_state_t, link);
    return state->phase == LAUNCH_WAITING && !state->request->task.enqueued;
}

bool launch_is_owed(const tutti_team_t *team)
{
    const launches_t *launches = team->calls->launches;
    return launches && is_owed(&launches->collectives, launches->collectives.requests.previous);
}

/* The caller of an enqueued call waits until those before it are launched, so they leave their own
 * waiting to the device. One whose peer may have host memory cannot. */
static void hurry(const launch_queue_t *queue)
{
    for (const list_t *link = queue->requests.previous; is_owed(queue, link);
         link = link->previous) {
        tutti_task_t *task = &CONTAINER_OF(link, launch_state_t, link)->request->task;
        task->is_followed = !traits_of(task->args)->sizes_are_pairwise && !task->launches_late;
    }
}

void launch_hurry(const tutti_team_t *team)
{
    if (team->calls->launches)
        hurry(&team->calls->launches->collectives);
}

static tutti_status_t init(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    launch_state_t *state = launch_state_of(request);
    launches_t *launches = launches_of(request);
    if (!(state->queue = launches_queue_for(request)))
        return TUTTI_ERR_NO_MEMORY;
    if (task->enqueued)
        hurry(state->queue);
    list_append(&state->queue->requests, &state->link);
    count_in_flight(launches, 1);
    if (request->kind == REQUEST_LAUNCH && !request->nested) {
        state->after_fence = task->captured ? 0 : slots_fence_before(request);
        state->after_late_fence = task->captured ? 0 : request->team->calls->late_fence;
        show_oldest_collective(launches, TUTTI_OK);
    }
    return TUTTI_OK;
}

/* ---- Waiting ---- */

static tutti_status_t await_input(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    if (!state->input_event)
        return TUTTI_OK;
    bool reached = false;
    const char *problem = launch_executor()->enter(NULL, &request->task.device);
    if (problem)
        return launch_fail(request, problem);
    problem = launch_executor()->query(state->input_event, &reached);
    launch_executor()->leave();
    if (problem || !reached)
        return problem ? launch_fail(request, problem) : TUTTI_IN_PROGRESS;
    launch_forget_input(request);
    return TUTTI_OK;
}

/* Its launcher has failed the test of the GPUs, as all ranks have found. */
static tutti_status_t choose_again(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    tutti_team_t *team = request->team;
    const score_entry_t *entry = score_select(&team->scores, &request->args, false);
    if (!entry)
        return team_state_fail(team->state, TUTTI_ERR_UNSUPPORTED,
                               "the GPUs have failed their test, and no other algorithm is left "
                               "for %s; see TUTTI_TUNE",
                               request_describe(request).text);
    if (team->last_entry == request->entry)
        team->last_entry = entry;
    request->entry = entry;
    request->task.algorithm = entry->candidate.algorithm;
    request->task.team = team->lib_states[entry->lib];
    state->is_passed_on = !entry->is_launched;
    return TUTTI_OK;
}

/* A peer with host memory never connects, so a message that can wait for its answer does. */
static bool needs_launcher(const tutti_request_t *request)
{
    return request->task.enqueued || !traits_of(&request->args)->point_to_point ||
           envelopes_have_found_launcher(request);
}

/* For a call that waits for all ranks: one that has left, or -1. The monitor looks after the calls
 * that have a number. */
static int find_departed(const tutti_request_t *request, tutti_status_t status)
{
    bool is_unwatched = request->nested && !traits_of(&request->args)->point_to_point;
    return status == TUTTI_IN_PROGRESS && is_unwatched ? launches_departed_member(request->team)
                                                       : -1;
}

static tutti_status_t await_connection(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    if (traits_of(&request->args)->point_to_point)
        return launches_connect_pair(request, state->queue);
    tutti_status_t status = launches_connect(launches_of(request));
    int departed = find_departed(request, status);
    if (departed >= 0 && state->only_connects)
        return TUTTI_OK;
    if (departed >= 0)
        deadline_blame(request, TUTTI_ERR_PEER_LOST, departed);
    if (status != TUTTI_OK || state->only_connects || !score_is_withdrawn(request->entry))
        return status;
    return choose_again(request);
}

/* A copy to or from pageable memory waits for its stream, which therefore has to be idle. */
static tutti_status_t await_envelopes(tutti_request_t *request)
{
    bool wants_stream;
    tutti_status_t status = envelopes_advance(request, NULL, &wants_stream);
    if (status < 0 || !wants_stream)
        return status;
    if (!is_first(launch_state_of(request)))
        return TUTTI_IN_PROGRESS;
    const char *problem = launch_executor()->enter(NULL, &request->task.device);
    if (problem)
        return launch_fail(request, problem);
    status = envelopes_advance(request, launch_own_stream(request), &wants_stream);
    launch_executor()->leave();
    return status;
}

static tutti_status_t await_turn(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    const tutti_task_t *task = &request->task;
    bool uses_launcher = needs_launcher(request);
    tutti_status_t status = uses_launcher ? await_connection(request) : TUTTI_OK;
    if (status != TUTTI_OK || state->only_connects)
        return status;
    bool waits_on_stream = task->enqueued || (task->is_followed && !state->is_passed_on);
    /* A kernel that the host has yet to launch could end up behind a stream that waits for it. */
    uint64_t fence = waits_on_stream ? state->after_late_fence : state->after_fence;
    if (request->team->calls->ended_fence < fence)
        return TUTTI_IN_PROGRESS;
    if (!waits_on_stream && (status = await_input(request)) != TUTTI_OK)
        return status;
    if (state->is_passed_on) {
        state->must_block = task->enqueued;
        return task->enqueued || is_first(state) ? TUTTI_OK : TUTTI_IN_PROGRESS;
    }
    if (traits_of(task->args)->sizes_are_pairwise && !task->captured && !state->envelopes &&
        (status = envelopes_post(request)) != TUTTI_OK)
        return status;
    if (!task->enqueued && (status = await_envelopes(request)) != TUTTI_OK)
        return status;
    if (!task->enqueued && state->queue->launched_on_own_stream >= MAX_LAUNCHED_WITH_LOCK)
        return TUTTI_IN_PROGRESS;
    if (!uses_launcher) /* unless the answer has only just come */
        return needs_launcher(request) ? TUTTI_IN_PROGRESS : TUTTI_OK;
    status = launcher_of(request)->ready ? launcher_of(request)->ready(task) : TUTTI_OK;
    int departed = find_departed(request, status);
    if (departed >= 0)
        deadline_blame(request, TUTTI_ERR_PEER_LOST, departed);
    state->must_block = status == TUTTI_ERR_UNSUPPORTED && task->enqueued && !task->captured;
    return state->must_block ? TUTTI_OK : status;
}

/* ---- Running ---- */

static tutti_status_t post_child(tutti_request_t *request, const tutti_args_t *args,
                                 const score_entry_t *entry)
{
    launch_state_t *state = launch_state_of(request);
    state->has_child = true;
    return request->team->context->requests->run_for(&request->task, args, entry, &state->child);
}

static tutti_status_t run_passed_on(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    request->task.stream = NULL; /* its input is ready */
    tutti_status_t status =
        state->has_child ? TUTTI_OK : post_child(request, &request->args, request->entry);
    request->task.sleeps = true;
    return status == TUTTI_OK ? subgroups_settle(services_of(request), &state->child) : status;
}

static tutti_status_t launch_with_lock(tutti_request_t *request)
{
    launch_step_t step;
    const char *problem = launch_begin(&step, request, false);
    return launch_conclude(&step, problem ? problem : launch_perform(&step));
}

/* A barrier's messages carry the signature, and so do envelopes. */
static tutti_status_t await_signatures(tutti_request_t *request)
{
    static const tutti_args_t barrier = {.collective = TUTTI_BARRIER,
                                         .memory = TUTTI_MEMORY_HOST,
                                         .type = TUTTI_UINT8,
                                         .element_size = 1};
    launch_state_t *state = launch_state_of(request);
    if (state->envelopes)
        return envelopes_advance(request, NULL, &(bool){false});
    if (launcher_of(request)->finds_mismatches || request->nested)
        return TUTTI_OK;
    tutti_status_t status =
        state->has_child ? TUTTI_OK
                         : post_child(request, &barrier, &launches_of(request)->barrier_entry);
    return status == TUTTI_OK ? subgroups_settle(services_of(request), &state->child) : status;
}

static tutti_status_t await_end(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    tutti_task_t *task = &request->task;
    tutti_status_t agreement = await_signatures(request);
    task->sleeps = !is_first(state);
    if (agreement < 0 || task->sleeps)
        return agreement < 0 ? agreement : TUTTI_IN_PROGRESS;
    if (request->team->calls->ended_fence >= state->after_fence)
        completion_pass_fence(request);
    if (!state->has_started)
        observers_see_start(request, true);
    state->has_started = true;
    /* Work also ends when it is aborted, so the launcher is asked afterwards. */
    tutti_status_t ending = agreement == TUTTI_OK ? completion_test(request) : agreement;
    tutti_status_t health = launches_of(request)->aborted_at > 0
                                ? team_status(request->team)
                                : launcher_of(request)->check(task->team);
    return health == TUTTI_OK ? ending : health;
}

static tutti_status_t leave_waiting(tutti_request_t *request)
{
    launch_state_t *state = launch_state_of(request);
    tutti_status_t status = await_turn(request);
    if (status != TUTTI_OK || state->only_connects)
        return status;
    if (state->is_passed_on && !request->task.enqueued)
        return run_passed_on(request);
    request->task.progressed = true;
    if (!request->task.enqueued)
        return launch_with_lock(request) == TUTTI_OK ? await_end(request)
                                                     : team_status(request->team);
    state->phase = LAUNCH_DUE;
    request->task.sleeps = true;
    return TUTTI_IN_PROGRESS;
}

static tutti_status_t progress(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    const launch_state_t *state = launch_state_of(request);
    if (state->phase == LAUNCH_LAUNCHED)
        return await_end(request);
    if (team_status(request->team) != TUTTI_OK)
        return team_status(request->team);
    /* The peer may be waiting for an answer. */
    tutti_status_t status = envelopes_advance(request, NULL, &(bool){false});
    if (status < 0)
        return status;
    task->sleeps = state->phase != LAUNCH_WAITING || !is_next(state);
    return task->sleeps ? TUTTI_IN_PROGRESS : leave_waiting(request);
}

/* Messages are matched in the order of posting, so their envelopes do not wait for their turn. */
static tutti_status_t post(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    tutti_status_t status = request->kind == REQUEST_MESSAGE ? envelopes_post(request) : TUTTI_OK;
    if (request->kind == REQUEST_MESSAGE && request->source)
        *request->source = task->args->root;
    return status == TUTTI_OK ? progress(task) : status;
}

/* ---- Ending ---- */

static void cancel(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    launch_state_t *state = launch_state_of(request);
    launches_abort(request->team);
    completion_pass_fence(request);
    subgroups_settle(services_of(request), &state->child);
    double until = launches_of(request)->aborted_at + CANCEL_SECONDS;
    while (state->phase == LAUNCH_LAUNCHED && !task->enqueued &&
           completion_test(request) == TUTTI_IN_PROGRESS && clock_seconds() < until)
        cpu_relax();
}

static void finalize(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    launch_state_t *state = launch_state_of(request);
    launches_t *launches = launches_of(request);
    launch_queue_t *queue = state->queue;
    ASSERT(!state->child);
    envelopes_end(request);
    completion_give(request);
    queue->launched -= state->phase == LAUNCH_LAUNCHED;
    queue->launched_on_own_stream -= state->is_on_own_stream;
    if (state->link.next != &queue->requests)
        tutti_wake(&CONTAINER_OF(state->link.next, launch_state_t, link)->request->task.waker);
    list_remove(&state->link);
    count_in_flight(launches, -1);
    if (request->kind == REQUEST_LAUNCH && !request->nested)
        show_oldest_collective(launches, team_status(request->team));
}

const tutti_task_ops_t launch_task_ops = {
    .init = init, .post = post, .progress = progress, .cancel = cancel, .finalize = finalize};
