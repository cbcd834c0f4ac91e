/* Runs a call as the ranks with host memory do, on pinned copies of its buffers. This serves the
 * pairwise calls between hosts, and puts calls without data, such as a barrier, in a stream's
 * order. */
#include "team_lib/cuda/cuda.h"

/* The result's copy follows the input's. Both have the layout of the caller's buffers. */
static size_t dst_offset(const cuda_task_t *task)
{
    return round_up(task->src.bytes, CUDA_ALIGNMENT);
}

static char *pinned_src(const cuda_task_t *task)
{
    return task->src.bytes ? task->scratch[SCRATCH_PINNED]->base : NULL;
}

static char *pinned_dst(const cuda_task_t *task)
{
    return task->dst.bytes ? task->scratch[SCRATCH_PINNED]->base + dst_offset(task) : NULL;
}

static const char *prepare(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    size_t copies = args->src.counts || args->dst.counts ? (size_t)task->group->size : 1;
    size_t steps = (size_t)(task->src.bytes > 0) + (task->dst.bytes > 0);
    stream_order_declare(task, steps, table_bytes(copies, 2 * copies));
    task->order.launch.blocks =
        table_blocks(max_size(task->src.bytes, task->dst.bytes), BUS_BLOCKS);
    return scratch_reserve(task, SCRATCH_PINNED, dst_offset(task) + task->dst.bytes);
}

/* A step that copies all blocks between two places with that buffer's layout. */
static tutti_status_t copy_blocks(cuda_task_t *task, const tutti_buffer_t *buffer, char *to,
                                  const char *from)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    table_builder_t *table = stream_order_begin_step(task);
    size_t unit = task->args->element_size;
    if (!buffer->counts) {
        table_copy(table, to, from, view_of(task, buffer).bytes);
        return stream_order_take_step(task);
    }
    for (int block = 0; block < task->group->size; block++) {
        size_t at = buffer->offsets[block] * unit;
        table_copy(table, to + at, from + at, buffer->counts[block] * unit);
    }
    return stream_order_take_step(task);
}

static tutti_status_t copy_in(cuda_task_t *task)
{
    const tutti_buffer_t *src = &task->args->src;
    return task->src.bytes ? copy_blocks(task, src, pinned_src(task), src->base) : TUTTI_OK;
}

static tutti_status_t run_on_host(cuda_task_t *task)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    task->core->awaits_stream = false;
    return cuda_services->delegate(task->core, pinned_src(task), pinned_dst(task),
                                   &task->now.nested);
}

static tutti_status_t copy_out(cuda_task_t *task)
{
    const tutti_buffer_t *dst = &task->args->dst;
    return task->dst.bytes ? copy_blocks(task, dst, dst->base, pinned_dst(task)) : TUTTI_OK;
}

const schedule_t host_staged_schedule = {prepare,
                                         {copy_in, run_on_host, copy_out, stream_order_finish}};
