/* The algorithms in which kernels read and write the buffers of a host's other ranks. The ranks
 * tell each other where their buffers are. Then either their leader launches for all, or each rank
 * launches a kernel that synchronises with the others' through flags.
 *
 * A GPU runs one process's kernels at a time and takes 100 us or more to switch, so for ranks that
 * share one, a single kernel beats any division of the work. */
#include <string.h>

#include "team_lib/cuda/cuda.h"

/* What a rank tells the others of its host. */
typedef struct {
    tutti_handle_t src, dst, flags;
    double scale;
    cudaEvent_t ready; /* with ORDER_BY_EVENTS: the input is there after this */
    size_t offsets[];  /* of its result's blocks, for allgatherv */
} buffer_info_t;

static int width_of(const cuda_task_t *task)
{
    return layout_width(&task->team->layout, task->team->layout.own);
}

static bool uses_flags(const cuda_task_t *task)
{
    return task->core->algorithm == CUDA_ONE_SHOT || task->core->algorithm == CUDA_TWO_SHOT;
}

static bool launches(const cuda_task_t *task)
{
    return uses_flags(task) || task->team->layout.local == 0;
}

static bool runs_pipeline(const cuda_task_t *task)
{
    return task->core->algorithm == CUDA_LEADERS && launches(task);
}

static bool runs_direct_pipeline(const cuda_task_t *task)
{
    return runs_pipeline(task) && task->group->job->has_direct;
}

/* ---- The task's memory: each rank's buffer info, these arrays of a word for each rank, and the
 * pipeline's arrays ---- */

enum { REPLIES, SRC, DST, FLAGS, SCALES, OFFSETS, SOURCES, OUTPUTS, ARRAYS };

static size_t info_bytes(const cuda_task_t *task)
{
    size_t offsets = task->args->dst.counts ? (size_t)width_of(task) : 0;
    return sizeof(buffer_info_t) + offsets * sizeof(size_t);
}

static buffer_info_t *info_of(const cuda_task_t *task, int local)
{
    return (buffer_info_t *)(task->memory + (size_t)local * info_bytes(task));
}

static void *array_at(const cuda_task_t *task, int array)
{
    return (uint64_t *)info_of(task, width_of(task)) + (size_t)array * (size_t)width_of(task);
}

static buffers_t buffers_of(const cuda_task_t *task)
{
    return (buffers_t){.count = width_of(task),
                       .src = array_at(task, SRC),
                       .dst = array_at(task, DST),
                       .scales = array_at(task, SCALES),
                       .dst_offsets = array_at(task, OFFSETS),
                       .sources = array_at(task, SOURCES),
                       .outputs = array_at(task, OUTPUTS)};
}

static const char *allocate_memory(cuda_task_t *task)
{
    size_t width = (size_t)width_of(task);
    size_t bytes = width * (info_bytes(task) + ARRAYS * sizeof(uint64_t));
    if (runs_direct_pipeline(task))
        bytes += direct_array_bytes(task);
    else if (runs_pipeline(task))
        bytes += pipeline_array_bytes(task);
    return scratch_allocate_on_host(task, bytes, 3 * width);
}

/* ---- Preparing ---- */

static bool move_to_staging(const cuda_task_t *task, view_t *view, size_t at, bool within_process)
{
    if (!view->staged)
        return true;
    view->base = task->scratch[SCRATCH_STAGING]->base + at;
    return view_share(view, within_process);
}

/* A buffer is staged if another process needs it and cannot map it. The input is also staged if
 * results would overwrite it while kernels still read it. */
static const char *choose_views(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    bool is_one_shot = task->core->algorithm == CUDA_ONE_SHOT;
    bool src_is_private =
        task->team->placement.one_process || (!uses_flags(task) && launches(task));
    bool dst_is_private = src_is_private || is_one_shot;
    if (args->collective == TUTTI_BROADCAST && task->group->rank == args->root)
        task->dst = (view_t){0};
    else if (args->collective == TUTTI_BROADCAST)
        task->src = (view_t){0};
    bool overwritten = args->needs_input_copy ||
                       (args->in_place && args->collective == TUTTI_ALLREDUCE && is_one_shot);
    task->src.staged = task->src.bytes && (overwritten || !view_share(&task->src, src_is_private));
    task->dst.staged = !view_share(&task->dst, dst_is_private);

    size_t src_end = task->src.staged ? task->src.bytes : 0;
    size_t dst_at = traits_of(args)->in_place_is_free ? 0 : round_up(src_end, CUDA_ALIGNMENT);
    size_t dst_end = task->dst.staged ? dst_at + task->dst.bytes : 0;
    const char *problem = scratch_reserve(task, SCRATCH_STAGING, max_size(src_end, dst_end));
    if (problem)
        return problem;
    if (!move_to_staging(task, &task->src, 0, src_is_private) ||
        !move_to_staging(task, &task->dst, dst_at, dst_is_private))
        return "CUDA IPC is not available here; set TUTTI_TUNE=cuda/staged";
    view_declare_staging(task);
    return NULL;
}

/* The capacity of the table that makes the results. */
static size_t results_table_bytes(const cuda_task_t *task)
{
    const collective_traits_t *traits = traits_of(task->args);
    size_t width = (size_t)width_of(task);
    /* All results are the same: one item, with a flag, source, scale and output for each rank. */
    if (traits->is_vector && !traits->is_prefix)
        return table_bytes(1, 4 * width);
    /* An item for each rank, or a copy for each pair of ranks. */
    bool all_pairs = task->args->collective == TUTTI_ALLTOALL && !uses_flags(task);
    return table_bytes(all_pairs ? width * width : width, 2 * width * (width + 1));
}

static const char *prepare_launches(cuda_task_t *task)
{
    if (runs_direct_pipeline(task))
        return direct_prepare(task);
    if (runs_pipeline(task))
        return pipeline_prepare(task);
    if (launches(task))
        stream_order_declare(task, 1, results_table_bytes(task));
    return NULL;
}

static const char *prepare_flags(cuda_task_t *task, view_t *flags)
{
    const placement_info_t *placement = &task->team->placement;
    const char *problem = scratch_reserve(task, SCRATCH_FLAGS, sizeof(cuda_flags_t));
    if (problem)
        return problem;
    /* Ranks that share a GPU wait for each other on it, so all their blocks must fit at once. */
    size_t sharers = placement->separate ? 1 : (size_t)width_of(task);
    task->order.launch.blocks =
        table_blocks(task->args->bytes, (unsigned)max_size(CUDA_MAX_FLAG_BLOCKS / sharers, 1));
    *flags = (view_t){.base = task->scratch[SCRATCH_FLAGS]->base, .bytes = sizeof(cuda_flags_t)};
    return view_share(flags, placement->one_process) ? NULL : "CUDA IPC is not available here";
}

static const char *prepare(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    view_t flags = {0};
    const char *problem = choose_views(task);
    if (!problem)
        problem = prepare_launches(task);
    if (!problem && uses_flags(task))
        problem = prepare_flags(task, &flags);
    if (!problem)
        problem = allocate_memory(task);
    if (problem)
        return problem;

    buffer_info_t *own = info_of(task, task->team->layout.local);
    *own = (buffer_info_t){.src = task->src.handle,
                           .dst = task->dst.handle,
                           .flags = flags.handle,
                           .scale = args->scale};
    if (args->dst.counts)
        memcpy(own->offsets, args->dst.offsets, (size_t)width_of(task) * sizeof(size_t));
    return NULL;
}

/* ---- Stages ---- */

static tutti_status_t make_sub_teams(cuda_task_t *task)
{
    cuda_team_t *team = task->team;
    bool needed[SUBGROUPS] = {
        [WITHIN] = true, [ACROSS] = runs_pipeline(task) && !runs_direct_pipeline(task)};
    return subgroups_make(&team->subgroups, &team->layout, needed);
}

static tutti_status_t call_within_host(cuda_task_t *task, const tutti_args_t *args)
{
    return cuda_services->nested(task->team->subgroups.teams[WITHIN], task->core, args,
                                 &task->now.nested);
}

static tutti_status_t allgather_within_host(cuda_task_t *task, char *all, size_t bytes)
{
    char *own = all + (size_t)task->team->layout.local * bytes;
    return call_within_host(task, &(tutti_args_t){.collective = TUTTI_ALLGATHER,
                                                  .type = TUTTI_UINT8,
                                                  .in_place = true,
                                                  .src = whole(own, bytes),
                                                  .dst = each(all, bytes),
                                                  .element_size = 1});
}

/* Waits for all that this rank has launched. With ORDER_BY_EVENTS the peers' streams do the waiting
 * instead, for the event that this gives. */
static tutti_status_t await_own_work(cuda_task_t *task, cudaEvent_t *event)
{
    *event = NULL;
    if (task->order.mode != ORDER_BY_EVENTS)
        return stream_order_await(task);
    tutti_status_t status = stream_order_record(task);
    *event = task->order.event;
    return status;
}

static const char *follow_event(cuda_task_t *task, cudaEvent_t event)
{
    cudaStream_t stream;
    const char *problem = stream_order_stream(task, &stream);
    if (problem)
        return problem;
    return cuda_problem(cudaStreamWaitEvent(stream, event, 0));
}

static tutti_status_t publish(cuda_task_t *task)
{
    /* On the callers' streams, kernels with flags wait for each other's input themselves. */
    if (!uses_flags(task) || task->order.mode == ORDER_BY_HOST) {
        tutti_status_t status =
            await_own_work(task, &info_of(task, task->team->layout.local)->ready);
        if (status != TUTTI_OK)
            return status;
    }
    task->core->awaits_stream = false;
    return allgather_within_host(task, task->memory, info_bytes(task));
}

static const char *map_rank(cuda_task_t *task, const buffers_t *all, int local)
{
    const buffer_info_t *info = info_of(task, local);
    char **flags = array_at(task, FLAGS);
    bool is_own = local == task->team->layout.local;
    all->scales[local] = info->scale;
    all->dst_offsets[local] = info->offsets;
    const char *problem = scratch_map_peer(task, &info->src, &all->src[local]);
    if (!problem && (is_own || task->core->algorithm != CUDA_ONE_SHOT))
        problem = scratch_map_peer(task, &info->dst, &all->dst[local]);
    if (!problem)
        problem = scratch_map_peer(task, &info->flags, &flags[local]);
    if (!problem && !is_own && info->ready)
        problem = follow_event(task, info->ready);
    return problem;
}

static tutti_status_t map_buffers(cuda_task_t *task)
{
    if (!launches(task))
        return TUTTI_OK;
    buffers_t all = buffers_of(task);
    const char *problem = NULL;
    for (int local = 0; local < all.count && !problem; local++)
        problem = map_rank(task, &all, local);
    return task_check(task, "reach a peer's buffer (the GPUs need peer access)", problem);
}

static void add_own_slice(table_builder_t *table, const cuda_task_t *task, const buffers_t *all)
{
    const tutti_args_t *args = task->args;
    size_t slice = round_up(divide_up(args->bytes, (size_t)all->count), CUDA_ALIGNMENT);
    size_t at = (size_t)task->group->rank * slice;
    if (at >= args->bytes)
        return;
    for (int rank = 0; rank < all->count; rank++)
        all->outputs[rank] = all->dst[rank] + at;
    work_add_reduction(table, args, all, all->count, at, window_length(args->bytes, at, slice),
                       all->count, all->count);
}

static tutti_status_t launch(cuda_task_t *task)
{
    if (!launches(task))
        return TUTTI_OK;
    buffers_t all = buffers_of(task);
    if (runs_direct_pipeline(task))
        return direct_advance(task, &all, array_at(task, ARRAYS));
    if (runs_pipeline(task))
        return pipeline_advance(task, &all, array_at(task, ARRAYS));

    ASSERT(all.count == task->group->size);
    int rank = task->group->rank;
    table_builder_t *table = stream_order_begin_step(task);
    /* Flags are never cleared, so a token must differ from whatever their memory held before. */
    if (uses_flags(task))
        table_add_barriers(table, rank, all.count, array_at(task, FLAGS),
                           hash_mix(task->group->id, task->team->flag_calls++));
    if (task->core->algorithm == CUDA_TWO_SHOT)
        add_own_slice(table, task, &all);
    else if (task->core->algorithm == CUDA_ONE_SHOT)
        work_add_results(table, task->args, &all, rank, rank + 1);
    else
        work_add_results(table, task->args, &all, 0, all.count);
    return stream_order_take_step(task);
}

/* A second allgather tells the ranks that the leader is done, and the leader that no rank has given
 * up and changed its input meanwhile. Threads with flags use it to learn that all have launched,
 * since after the call one of them might block the launches of the whole process. */
static tutti_status_t reply(cuda_task_t *task)
{
    cudaEvent_t *events = array_at(task, REPLIES);
    if (uses_flags(task) && !task->team->placement.one_process)
        return TUTTI_OK;
    if (!uses_flags(task) && launches(task)) {
        tutti_status_t status = await_own_work(task, &events[0]);
        if (status != TUTTI_OK)
            return status;
    }
    return allgather_within_host(task, (char *)events, sizeof(cudaEvent_t));
}

/* If the leader replied with an event, the other ranks' streams wait for that. */
static tutti_status_t follow_leader(cuda_task_t *task)
{
    cudaEvent_t done = *(cudaEvent_t *)array_at(task, REPLIES);
    if (!done)
        return TUTTI_OK;
    if (!launches(task)) {
        tutti_status_t status = task_check(task, "wait for an event", follow_event(task, done));
        if (status == TUTTI_OK)
            status = stream_order_record(task);
        if (status != TUTTI_OK)
            return status;
    }
    /* The leader must not record its event again until all have used it. */
    return call_within_host(
        task, &(tutti_args_t){.collective = TUTTI_BARRIER, .type = TUTTI_UINT8, .element_size = 1});
}

static tutti_status_t finish(cuda_task_t *task)
{
    return uses_flags(task) ? stream_order_finish_early(task) : stream_order_finish(task);
}

const schedule_t local_schedule = {prepare,
                                   {make_sub_teams, view_stage_in, publish, map_buffers, launch,
                                    reply, follow_leader, view_stage_out, finish}};
