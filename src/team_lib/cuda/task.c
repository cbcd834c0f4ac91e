/* The stream table, which is the life of a task: it is prepared, enqueued, tested until it ends,
 * finished and forgotten. Enqueuing runs without the job's lock, beside the last three. */
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>
#include <string.h>

#include "team_lib/cuda/cuda.h"
#include "utils/cuda/graph.h"

static void destroy(cuda_task_t *task)
{
    ASSERT(!task->now.nested && task->now.mapped_count == 0);
    stream_order_close(&task->order, task->device);
    for (scratch_t kind = 0; kind < SCRATCH_KINDS; kind++)
        pool_give(task->scratch[kind]);
    relay_drop(task->relay);
    free(task->host_copy);
    free(task->memory);
    if (task->is_busy)
        cuda_note_busy(-1);
    free(task);
}

static void drop_reference(void *state)
{
    cuda_task_t *task = state;
    ASSERT(task->references > 0);
    if (--task->references == 0)
        destroy(task);
}

/* ---- Preparing ---- */

static const schedule_t *choose_schedule(const cuda_task_t *task)
{
    const tutti_task_t *core = task->core;
    const tutti_args_t *args = task->args;
    const collective_traits_t *traits = traits_of(args);
    ASSERT(task->team || core->host_algorithm);
    if (core->on_executor)
        return &delegated_schedule;
    if (!core->host_algorithm && core->algorithm == CUDA_LEADER)
        return &leader_schedule;

    /* An exchange makes peer copies within a host, whatever it does between hosts. */
    bool only_between_hosts = traits->point_to_point && !task_shares_host_with(task, args->root);
    bool can_exchange = core->transport && core->transport->resume && task->team &&
                        task->team->placement.reachable &&
                        (task->team->placement.trusted || only_between_hosts);
    bool is_direct = can_exchange && core->transport->direct && args->root != TUTTI_ANY_RANK;
    if (!core->host_algorithm) {
        bool moves_blocks = !traits->reduces && !traits->is_vector;
        return is_direct && moves_blocks ? &pairs_schedule : &staged_schedule;
    }
    if (!traits->sizes_are_pairwise || !can_exchange)
        return &host_staged_schedule;
    bool within_host = traits->point_to_point ? !only_between_hosts : task->group->one_host;
    return within_host || is_direct ? &pairs_schedule : &host_staged_schedule;
}

static stream_order_mode_t choose_mode(const cuda_task_t *task)
{
    if (!task->core->enqueued)
        return relay_of_stream(task->core->stream) ? ORDER_BY_RELAY : ORDER_BY_HOST;
    if (task->core->captured || task->core->host_algorithm)
        return ORDER_BY_GATES;
    /* A stream at a gate holds its hardware queue. On an H100 the driver gives the next stream a
     * free one while there is any, so as many streams can wait as there are queues. */
    const placement_info_t *placement = &task->team->placement;
    bool can_wait = placement->threads <= task->group->job->gpu.queues &&
                    !is_stream_of_all_threads(placement, task->core->stream);
    return can_wait ? ORDER_BY_GATES : ORDER_BY_HOST;
}

static int choose_device(const tutti_args_t *args)
{
    const void *buffer = args->dst.base ? args->dst.base : args->src.base;
    int device = buffer ? cuda_device_of(buffer) : cuda_current_device();
    return device < 0 ? 0 : device;
}

static const char *take_resources(cuda_task_t *task)
{
    const char *problem = cuda_enter(task->device);
    if (problem)
        return problem;
    scale_prepare(task);
    problem = task->schedule->prepare(task);
    if (!problem)
        problem = stream_order_open(task);
    cuda_leave();
    return problem;
}

/* A nested call is covered by its outer one. A graph counts only while it is replayed, unless a
 * peer is a thread, whose launch of its own graph would be held up. */
static bool is_busy_for_life(const cuda_task_t *task)
{
    if (task->group->is_sub_team)
        return false;
    return !task->order.captured || (task->team && task->team->placement.has_threads);
}

static const char *prepare(tutti_task_t *core, void **state)
{
    const tutti_args_t *args = core->args;
    ASSERT(core->enqueued || !core->captured);
    *state = NULL;
    cuda_task_t *task = malloc(sizeof(*task));
    if (!task)
        return "out of memory";
    *task = (cuda_task_t){.references = 2,
                          .core = core,
                          .args = args,
                          .group = core->group,
                          .team = core->team,
                          .device = choose_device(args)};
    task->schedule = choose_schedule(task);
    task->order = (stream_order_t){.mode = choose_mode(task),
                                   .captured = core->captured,
                                   .shares_scratch = !core->host_algorithm,
                                   .is_send = args->collective == TUTTI_SEND,
                                   .stream = core->stream};
    if (core->captured) {
        task->order.mailbox = (_Atomic uint32_t *)core->mailbox;
        task->order.ticket = core->ticket;
    }
    task->src = view_of(task, &args->src);
    task->dst = view_of(task, &args->dst);
    if (args->collective == TUTTI_BROADCAST && !core->host_algorithm)
        *(task->group->rank == args->root ? &task->dst : &task->src) = (view_t){0};
    core->launches_late = core->enqueued && task->order.mode != ORDER_BY_GATES;

    const char *problem = take_resources(task);
    if (problem) {
        destroy(task);
        return problem;
    }
    task->is_busy = is_busy_for_life(task);
    if (task->is_busy)
        cuda_note_busy(1);
    *state = task;
    return NULL;
}

/* ---- Enqueuing ---- */

/* CUDA forbids calls of its functions here, and destroying a task with gates makes none. */
static void on_graph_destroyed(void *state)
{
    cuda_task_t *task = state;
    task->graph_is_gone = true;
    stream_order_forget_graph(&task->order);
    drop_reference(task);
}

static const char *tie_to_graph(cuda_task_t *task)
{
    cudaGraph_t graph = NULL;
    const char *problem = cuda_problem(cuda_capture_of(task->order.stream, NULL, &graph));
    if (problem)
        return problem;
    task->references++;
    return cuda_problem(graph_tie(graph, on_graph_destroyed, task));
}

static const char *enqueue_pass(cuda_task_t *task, int pass)
{
    const char *problem = cuda_enter(task->device);
    if (problem)
        return problem;
    if (pass == 0 && task->order.captured)
        problem = tie_to_graph(task);
    if (!problem)
        problem = stream_order_enqueue(task, pass);
    cuda_leave();
    return problem;
}

static const char *enqueue(void *state, int pass)
{
    cuda_task_t *task = state;
    const char *problem = NULL;
    if (task->order.mode == ORDER_BY_GATES && pass != TUTTI_NO_PASS)
        problem = enqueue_pass(task, pass);
    if (pass == TUTTI_PASSES - 1 || pass == TUTTI_NO_PASS)
        drop_reference(task);
    return problem;
}

/* ---- Running ---- */

static tutti_status_t run_stages(cuda_task_t *task)
{
    for (; task->schedule->stages[task->now.stage]; task->now.stage++) {
        tutti_status_t status = subgroups_settle(cuda_services, &task->now.nested);
        if (status == TUTTI_OK)
            status = task->schedule->stages[task->now.stage](task);
        if (status != TUTTI_OK)
            return status;
        task->core->progressed = true;
    }
    return TUTTI_OK;
}

static tutti_status_t test(void *state)
{
    cuda_task_t *task = state;
    tutti_status_t status = task_check(task, "use the buffer's device", cuda_enter(task->device));
    if (status != TUTTI_OK)
        return status;
    if (!task->now.nvtx_range)
        task->now.nvtx_range = nvtxRangeStartA(cuda_range_name(task->args).text);
    if (task->order.captured && !task->now.is_busy) {
        cuda_note_busy(1);
        task->now.is_busy = true;
    }
    status = scale_fetch(task);
    if (status == TUTTI_OK)
        status = run_stages(task);
    cuda_leave();
    return status;
}

/* The team has failed, so its nested requests end as soon as they are asked. */
static void cancel(cuda_task_t *task)
{
    stream_order_release(&task->order);
    if (!task->core->host_algorithm)
        subgroups_cancel(&task->team->subgroups);
    subgroups_settle(cuda_services, &task->now.nested);
    for (int slot = 0; slot < PIPELINE_SLOTS; slot++)
        subgroups_settle(cuda_services, &task->now.fragment_calls[slot]);
    exchange_end(task);
}

static void finish(void *state, tutti_status_t status)
{
    cuda_task_t *task = state;
    if (status != TUTTI_OK)
        cancel(task);
    ASSERT(!task->now.nested);
    for (int slot = 0; slot < PIPELINE_SLOTS; slot++)
        ASSERT(!task->now.fragment_calls[slot]);
    while (task->now.mapped_count > 0)
        cuda_unmap(task->mapped[--task->now.mapped_count]);
    if (task->now.is_busy)
        cuda_note_busy(-1);
    nvtxRangeEnd(task->now.nvtx_range);
    task->order.steps_taken = 0;
    memset(&task->now, 0, sizeof(task->now));
}

/* ---- Graphs ---- */

static tutti_replay_t replayed(void *state)
{
    const cuda_task_t *task = state;
    if (task->graph_is_gone)
        return TUTTI_GRAPH_GONE;
    return stream_order_is_replayed(&task->order) ? TUTTI_GRAPH_WAITS : TUTTI_GRAPH_IDLE;
}

static bool is_capturing(void *stream)
{
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return cuda_current_device() >= 0 && stream &&
           cudaStreamIsCapturing(stream, &status) == cudaSuccess &&
           status != cudaStreamCaptureStatusNone;
}

const tutti_stream_ops_t cuda_streams = {
    .is_capturing = is_capturing,
    .prepare = prepare,
    .enqueue = enqueue,
    .test = test,
    .finish = finish,
    .forget = drop_reference,
    .replayed = replayed,
};
