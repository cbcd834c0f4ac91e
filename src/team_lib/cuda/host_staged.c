/* Runs a call as the ranks with host memory do, on pinned copies of its buffers. This serves the
 * pairwise calls between hosts, and puts calls without data, such as a barrier, in a stream's
 * order. */
#include "team_lib/cuda/cuda.h"

static void stage_view(const cuda_task_t *task, view_t *view, size_t at)
{
    view->staged = view->bytes > 0;
    view->base = view->staged ? task->scratch[SCRATCH_PINNED]->base + at : NULL;
}

static const char *prepare(cuda_task_t *task)
{
    size_t dst_at = round_up(task->src.bytes, CUDA_ALIGNMENT);
    const char *problem = scratch_reserve(task, SCRATCH_PINNED, dst_at + task->dst.bytes);
    if (problem)
        return problem;
    stage_view(task, &task->src, 0);
    stage_view(task, &task->dst, dst_at);
    view_declare_staging(task);
    task->order.launch.blocks =
        table_blocks(max_size(task->src.bytes, task->dst.bytes), BUS_BLOCKS);
    return NULL;
}

static tutti_status_t run_on_host(cuda_task_t *task)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    task->core->awaits_stream = false;
    return cuda_services->delegate(task->core, task->src.base, task->dst.base, &task->now.nested);
}

const schedule_t host_staged_schedule = {
    prepare, {view_stage_in, run_on_host, view_stage_out, stream_order_finish}};
