#include "plan/workspace.h"

#include <stdlib.h>

#include "utils/assertion.h"

/* A small call's input and its scratch, both widened to twice their size, fit in a small one. */
#define SMALL_BYTES (4 * TUTTI_SMALL_CALL_BYTES)
#define IDLE_SMALL_BYTES (TUTTI_MAX_SLOTS * SMALL_BYTES)
#define IDLE_LARGE_BYTES (TUTTI_LARGE_SLOTS * (WORKSPACE_BYTES + SMALL_BYTES))

/* A call has at most a few fragments' work on its stream, which takes milliseconds. A stream that
 * takes longer is held up by the caller's own work, and that may never end. */
#define DRAIN_SECONDS 0.1

static size_t total_of(workspace_bytes_t bytes)
{
    return sizeof(workspace_t) + bytes.host + bytes.pinned + bytes.device;
}

static size_t bytes_of(const workspace_t *workspace)
{
    return total_of(workspace->bytes);
}

/* It comes under the job's lock, so nothing here waits for the device. */
static void destroy(workspace_t *workspace)
{
    const device_t *device = &workspace->device;
    ASSERT(workspace->state == WORKSPACE_QUIET);
    if (!device_enter(device)) {
        for (int i = 0; i < WORKSPACE_EVENTS; i++)
            if (workspace->events[i])
                device->executor->destroy_event(workspace->events[i]);
        device_leave(device);
    }
    if (workspace->pinned)
        device->memory->release_pinned(workspace->pinned);
    if (workspace->on_device)
        device->memory->release_scratch(workspace->on_device);
    free(workspace);
}

static const char *allocate_for_device(workspace_t *workspace)
{
    const device_t *device = &workspace->device;
    const char *problem = device_enter(device);
    if (problem)
        return problem;
    void *pinned = NULL;
    void *on_device = NULL;
    if (workspace->bytes.pinned > 0)
        problem = device->memory->allocate_pinned(workspace->bytes.pinned, &pinned);
    if (!problem && workspace->bytes.device > 0)
        problem = device->memory->allocate_scratch(workspace->bytes.device, &on_device);
    device_leave(device);
    workspace->pinned = pinned;
    workspace->on_device = on_device;
    return problem;
}

static const char *create(const device_t *device, workspace_bytes_t bytes, workspace_t **created)
{
    workspace_t *workspace = aligned_alloc(CACHE_LINE, sizeof(workspace_t) + bytes.host);
    if (!workspace)
        return "there is no memory for scratch space";
    *workspace = (workspace_t){.device = *device, .bytes = bytes};
    const char *problem = allocate_for_device(workspace);
    if (problem)
        destroy(workspace);
    else
        *created = workspace;
    return problem;
}

/* ---- After a cancelled call ---- */

static void poll_drain(workspace_t *workspace)
{
    const device_t *device = &workspace->device;
    if (workspace->state != WORKSPACE_DRAINING || device_enter(device))
        return;
    bool reached = false;
    if (device->executor->query(workspace->events[0], &reached))
        workspace->state = WORKSPACE_LOST;
    else if (reached)
        workspace->state = WORKSPACE_QUIET;
    device_leave(device);
}

void workspace_drain(workspace_t *workspace, void *stream)
{
    const device_t *device = &workspace->device;
    workspace->state = WORKSPACE_LOST;
    if (device_enter(device))
        return;
    if (!device->executor->record(stream, &workspace->events[0]))
        workspace->state = WORKSPACE_DRAINING;
    device_leave(device);
    double deadline = clock_seconds() + DRAIN_SECONDS;
    do
        poll_drain(workspace);
    while (workspace->state == WORKSPACE_DRAINING && clock_seconds() < deadline);
}

static void reclaim_cancelled(workspace_pool_t *pool)
{
    for (workspace_t **link = &pool->cancelled; *link;) {
        workspace_t *workspace = *link;
        poll_drain(workspace);
        if (workspace->state == WORKSPACE_QUIET) {
            *link = workspace->next;
            workspace_give(pool, workspace);
        } else {
            link = &workspace->next;
        }
    }
}

/* ---- The pool ---- */

static workspace_t *unlink_at(workspace_stack_t *stack, workspace_t **link)
{
    workspace_t *workspace = *link;
    *link = workspace->next;
    ASSERT(stack->bytes >= bytes_of(workspace));
    stack->bytes -= bytes_of(workspace);
    return workspace;
}

static bool same_device(const device_t *a, const device_t *b)
{
    return a->executor == b->executor && a->memory == b->memory && a->index == b->index;
}

/* Only the device's topmost workspace is looked at, and it is replaced if it is too small. So the
 * pool never has more workspaces than there were calls in flight, and they grow until all fit. */
const char *workspace_take(workspace_pool_t *pool, const device_t *device, workspace_bytes_t bytes,
                           workspace_t **workspace)
{
    ASSERT(bytes.host % CACHE_LINE == 0);
    if (device->executor->record)
        reclaim_cancelled(pool);
    bool is_small = total_of(bytes) <= SMALL_BYTES;
    workspace_stack_t *stack = is_small ? &pool->small : &pool->large;
    workspace_t **link = &stack->top;
    while (*link && !same_device(&(*link)->device, device))
        link = &(*link)->next;
    if (!*link)
        return create(device, bytes, workspace);

    workspace_t *idle = unlink_at(stack, link);
    workspace_bytes_t grown = {max_size(bytes.host, idle->bytes.host),
                               max_size(bytes.pinned, idle->bytes.pinned),
                               max_size(bytes.device, idle->bytes.device)};
    if (total_of(grown) == bytes_of(idle)) {
        *workspace = idle;
        return NULL;
    }
    destroy(idle);
    return create(device, grown, workspace);
}

void workspace_give(workspace_pool_t *pool, workspace_t *workspace)
{
    if (UNLIKELY(workspace->state != WORKSPACE_QUIET)) {
        workspace->next = pool->cancelled;
        pool->cancelled = workspace;
        return;
    }
    size_t bytes = bytes_of(workspace);
    workspace_stack_t *stack = bytes <= SMALL_BYTES ? &pool->small : &pool->large;
    size_t limit = bytes <= SMALL_BYTES ? IDLE_SMALL_BYTES : IDLE_LARGE_BYTES;
    if (bytes > limit) {
        destroy(workspace);
        return;
    }
    while (stack->bytes + bytes > limit)
        destroy(unlink_at(stack, &stack->top));
    workspace->next = stack->top;
    stack->top = workspace;
    stack->bytes += bytes;
}

static void empty_stack(workspace_stack_t *stack)
{
    while (stack->top)
        destroy(unlink_at(stack, &stack->top));
}

void workspace_pool_free(workspace_pool_t *pool)
{
    reclaim_cancelled(pool);
    empty_stack(&pool->small);
    empty_stack(&pool->large);
}
