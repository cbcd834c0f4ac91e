/* The algorithm `leader`. The ranks tell each other where their buffers are, and rank 0 launches
 * one kernel that reads and writes those of all.
 *
 * A GPU runs one process's kernels at a time and takes 100 us or more to switch, so for ranks that
 * share one, a single kernel beats any division of the work. */
#include <string.h>

#include "team_lib/cuda/cuda.h"

/* What a rank tells the others. */
typedef struct {
    tutti_handle_t src, dst;
    double scale;
    size_t offsets[]; /* of its result's blocks, for allgatherv */
} buffer_info_t;

static bool is_leader(const cuda_task_t *task)
{
    return task->group->rank == 0;
}

/* ---- The task's memory: each rank's buffer info, and these arrays of a word for each rank ---- */

enum { REPLIES, SRC, DST, SCALES, OFFSETS, SOURCES, OUTPUTS, ARRAYS };

static size_t info_bytes(const cuda_task_t *task)
{
    size_t offsets = task->args->dst.counts ? (size_t)task->group->size : 0;
    return sizeof(buffer_info_t) + offsets * sizeof(size_t);
}

static buffer_info_t *info_of(const cuda_task_t *task, int rank)
{
    return (buffer_info_t *)(task->memory + (size_t)rank * info_bytes(task));
}

static void *array_at(const cuda_task_t *task, int array)
{
    return (uint64_t *)info_of(task, task->group->size) + (size_t)array * (size_t)task->group->size;
}

static buffers_t buffers_of(const cuda_task_t *task)
{
    return (buffers_t){.count = task->group->size,
                       .src = array_at(task, SRC),
                       .dst = array_at(task, DST),
                       .scales = array_at(task, SCALES),
                       .dst_offsets = array_at(task, OFFSETS),
                       .sources = array_at(task, SOURCES),
                       .outputs = array_at(task, OUTPUTS)};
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
 * results would overwrite it while the kernel still reads it. */
static const char *choose_views(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    bool is_private = task->team->placement.one_process || is_leader(task);
    task->src.staged =
        task->src.bytes && (args->needs_input_copy || !view_share(&task->src, is_private));
    task->dst.staged = !view_share(&task->dst, is_private);

    size_t src_end = task->src.staged ? task->src.bytes : 0;
    size_t dst_at = traits_of(args)->in_place_is_free ? 0 : round_up(src_end, CUDA_ALIGNMENT);
    size_t dst_end = task->dst.staged ? dst_at + task->dst.bytes : 0;
    const char *problem = scratch_reserve(task, SCRATCH_STAGING, max_size(src_end, dst_end));
    if (problem)
        return problem;
    if (!move_to_staging(task, &task->src, 0, is_private) ||
        !move_to_staging(task, &task->dst, dst_at, is_private))
        return "CUDA IPC is not available here; set TUTTI_TUNE=cuda/staged";
    view_declare_staging(task);
    return NULL;
}

/* The capacity of the table that makes the results. */
static size_t results_table_bytes(const cuda_task_t *task)
{
    const collective_traits_t *traits = traits_of(task->args);
    size_t size = (size_t)task->group->size;
    /* All results are the same: one item, with a source, scale and output for each rank. */
    if (traits->is_vector && !traits->is_prefix)
        return table_bytes(1, 3 * size);
    /* An item for each rank, or a copy for each pair of ranks. */
    bool all_pairs = task->args->collective == TUTTI_ALLTOALL;
    return table_bytes(all_pairs ? size * size : size, 2 * size * (size + 1));
}

static const char *prepare(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    size_t size = (size_t)task->group->size;
    const char *problem = choose_views(task);
    if (!problem)
        problem = scratch_allocate_on_host(
            task, size * (info_bytes(task) + ARRAYS * sizeof(uint64_t)), 2 * size);
    if (problem)
        return problem;
    if (is_leader(task))
        stream_order_declare(task, 1, results_table_bytes(task));

    buffer_info_t *own = info_of(task, task->group->rank);
    *own = (buffer_info_t){.src = task->src.handle, .dst = task->dst.handle, .scale = args->scale};
    if (args->dst.counts)
        memcpy(own->offsets, args->dst.offsets, size * sizeof(size_t));
    return NULL;
}

/* ---- Stages ---- */

static tutti_status_t allgather(cuda_task_t *task, char *all, size_t bytes)
{
    char *own = all + (size_t)task->group->rank * bytes;
    return task_call_on_host(task,
                             &(tutti_args_t){.collective = TUTTI_ALLGATHER,
                                             .type = TUTTI_UINT8,
                                             .in_place = true,
                                             .src = whole(own, bytes),
                                             .dst = each(all, bytes),
                                             .element_size = 1},
                             &task->now.nested);
}

static tutti_status_t publish(cuda_task_t *task)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    task->core->awaits_stream = false;
    return allgather(task, task->memory, info_bytes(task));
}

static const char *map_rank(cuda_task_t *task, const buffers_t *all, int rank)
{
    const buffer_info_t *info = info_of(task, rank);
    all->scales[rank] = info->scale;
    all->dst_offsets[rank] = info->offsets;
    const char *problem = scratch_map_peer(task, &info->src, &all->src[rank]);
    return problem ? problem : scratch_map_peer(task, &info->dst, &all->dst[rank]);
}

static tutti_status_t launch(cuda_task_t *task)
{
    if (!is_leader(task))
        return TUTTI_OK;
    buffers_t all = buffers_of(task);
    for (int rank = 0; rank < all.count; rank++) {
        const char *problem = map_rank(task, &all, rank);
        if (problem)
            return task_check(task, "reach a peer's buffer (the GPUs need peer access)", problem);
    }
    work_add_results(stream_order_begin_step(task), task->args, &all);
    return stream_order_take_step(task);
}

/* A second allgather tells the ranks that the leader is done, and the leader that no rank has given
 * up and changed its input meanwhile. */
static tutti_status_t reply(cuda_task_t *task)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    return allgather(task, array_at(task, REPLIES), sizeof(uint64_t));
}

const schedule_t leader_schedule = {prepare,
                                    {task_make_host_team, view_stage_in, publish, launch, reply,
                                     view_stage_out, stream_order_finish}};
