/* A task's memory: its scratch, its mappings of peers' buffers, and what peers see of its own. */
#include <stdlib.h>

#include "team_lib/cuda/cuda.h"

static bool is_pinned(const cuda_task_t *task, scratch_t kind)
{
    /* A transport's own CUDA copies could wait behind a gate, which waits for the transport. */
    if (kind == SCRATCH_NETWORK)
        return task->order.mode != ORDER_BY_HOST &&
               task->core->transport->direct == TUTTI_DIRECT_BY_COPIES;
    return kind == SCRATCH_PINNED;
}

const char *scratch_reserve(cuda_task_t *task, scratch_t kind, size_t bytes)
{
    ASSERT(!task->scratch[kind]);
    if (bytes == 0)
        return NULL;
    int device = is_pinned(task, kind) ? POOL_PINNED : task->device;
    if (task->core->host_algorithm)
        return pool_take(device, bytes, task_pool_source(task), &task->scratch[kind]);

    ASSERT(task->order.shares_scratch);
    block_t **kept = &task->team->scratch[kind];
    if (*kept && ((*kept)->bytes < bytes || (*kept)->device != device)) {
        pool_give(*kept);
        *kept = NULL;
    }
    const char *problem = *kept ? NULL : pool_take(device, bytes, task_pool_source(task), kept);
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
    if (!problem)
        *address = task->mapped[task->now.mapped_count++];
    return problem;
}

/* ---- Views ---- */

view_t view_of(const cuda_task_t *task, const tutti_buffer_t *buffer)
{
    if (!buffer->base)
        return (view_t){0};
    return (view_t){.base = buffer->base,
                    .bytes = buffer_reach(buffer, task->group->size) * task->args->element_size};
}

static tutti_handle_t within_process(const char *address)
{
    return (tutti_handle_t){.owner = cuda_process_id(), .base = (uintptr_t)address};
}

void view_keep(view_t *view)
{
    if (view->bytes > 0)
        view->handle = within_process(view->base);
}

static bool is_from_tutti_alloc(const view_t *view)
{
    cuda_allocation_t allocation = cuda_allocation_of(view->base);
    return cuda_is_from_tutti_alloc(&allocation);
}

/* With a GPU for each rank, peers get only the library's memory, whose lifetime it knows. */
bool view_share(const cuda_task_t *task, view_t *view)
{
    const placement_info_t *placement = &task->team->placement;
    if (view->bytes == 0)
        return true;
    if (placement->separate && task->group->size > 1 && !is_from_tutti_alloc(view))
        return false;
    if (!placement->one_process)
        return cuda_share(view->base, view->bytes, &view->handle);
    view_keep(view);
    return true;
}

const char *view_stage(const cuda_task_t *task, view_t *view, size_t at, bool for_peers)
{
    const block_t *staging = task->scratch[SCRATCH_STAGING];
    ASSERT(at < staging->bytes);
    view->staged = true;
    view->handle = within_process(staging->base + at);
    if (!for_peers || task->team->placement.one_process ||
        cuda_share(staging->base + at, staging->bytes - at, &view->handle))
        return NULL;
    return "CUDA IPC is not available here; set TUTTI_TUNE=cuda/staged";
}
