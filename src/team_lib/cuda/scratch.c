/* A task's memory: its scratch, its mappings of peers' buffers, and the copies of its own. */
#include <stdlib.h>

#include "team_lib/cuda/cuda.h"

static bool is_pinned(const cuda_task_t *task, scratch_t kind)
{
    /* A transport's own CUDA copies could wait behind a gate, which waits for the transport. */
    if (kind == SCRATCH_NETWORK)
        return task->order.mode == ORDER_BY_GATES && task->core->transport->direct->calls_cuda;
    return kind == SCRATCH_PINNED;
}

const char *scratch_reserve(cuda_task_t *task, scratch_t kind, size_t bytes)
{
    ASSERT(!task->scratch[kind]);
    if (bytes == 0)
        return NULL;
    int device = is_pinned(task, kind) ? POOL_PINNED : task->device;
    if (task->core->host_algorithm)
        return pool_take(device, bytes, &task->scratch[kind]);

    ASSERT(task->order.shares_scratch);
    block_t **kept = &task->team->scratch[kind];
    if (*kept && ((*kept)->bytes < bytes || (*kept)->device != device)) {
        pool_give(*kept);
        *kept = NULL;
    }
    const char *problem = *kept ? NULL : pool_take(device, bytes, kept);
    if (!problem)
        task->scratch[kind] = pool_retain(*kept);
    return problem;
}

const char *scratch_allocate_on_host(cuda_task_t *task, size_t bytes, size_t mappings)
{
    size_t own = round_up(bytes, sizeof(void *));
    task->memory = calloc(own + (mappings + 1) * sizeof(void *), 1);
    if (!task->memory)
        return "out of memory";
    task->mapped = (void **)(task->memory + own);
    return NULL;
}

const char *scratch_map_peer(cuda_task_t *task, const tutti_handle_t *handle, char **address)
{
    *address = NULL;
    if (!handle->owner)
        return NULL;
    const char *problem = cuda_map(handle, &task->mapped[task->now.mapped_count]);
    if (problem)
        return problem;
    *address = task->mapped[task->now.mapped_count++];

    /* Mapping another process's memory turns peer access on. Another thread's is not mapped. */
    int device = handle->owner == cuda_process_id() ? cuda_device_of(*address) : task->device;
    if (device == task->device)
        return NULL;
    cudaError_t error = cudaDeviceEnablePeerAccess(device, 0);
    return error == cudaErrorPeerAccessAlreadyEnabled ? NULL : cuda_problem(error);
}

/* ---- Views ---- */

/* In elements. */
static size_t extent_of(const tutti_buffer_t *buffer, int size)
{
    if (!buffer->counts)
        return buffer->count * (buffer->per_rank ? (size_t)size : 1);
    size_t end = 0;
    for (int block = 0; block < size; block++)
        if (buffer->counts[block])
            end = max_size(end, buffer->offsets[block] + buffer->counts[block]);
    return end;
}

view_t view_of(const cuda_task_t *task, const tutti_buffer_t *buffer)
{
    if (!buffer->base)
        return (view_t){0};
    return (view_t){.base = buffer->base,
                    .bytes = extent_of(buffer, task->group->size) * task->args->element_size};
}

bool view_share(view_t *view, bool within_process)
{
    view->handle = (tutti_handle_t){0};
    if (view->bytes == 0)
        return true;
    if (!within_process)
        return cuda_share(view->base, view->bytes, &view->handle);
    view->handle = (tutti_handle_t){.owner = cuda_process_id(), .base = (uintptr_t)view->base};
    return true;
}

void view_declare_copy(cuda_task_t *task, const tutti_buffer_t *buffer)
{
    size_t copies = buffer->counts ? (size_t)task->group->size : 1;
    stream_order_declare(task, 1, table_bytes(copies, 2 * copies));
}

tutti_status_t view_copy_blocks(cuda_task_t *task, const tutti_buffer_t *buffer, char *to,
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

void view_declare_staging(cuda_task_t *task)
{
    if (task->src.staged)
        view_declare_copy(task, &task->args->src);
    if (task->dst.staged)
        view_declare_copy(task, &task->args->dst);
}

tutti_status_t view_stage_in(cuda_task_t *task)
{
    const tutti_buffer_t *src = &task->args->src;
    return task->src.staged ? view_copy_blocks(task, src, task->src.base, src->base) : TUTTI_OK;
}

tutti_status_t view_stage_out(cuda_task_t *task)
{
    const tutti_buffer_t *dst = &task->args->dst;
    return task->dst.staged ? view_copy_blocks(task, dst, dst->base, task->dst.base) : TUTTI_OK;
}
