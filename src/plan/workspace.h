/* Workspaces: the memory and events that a running plan needs, and the pool in which they wait
 * between calls. A call that finds a large enough one there allocates nothing, and the pool frees
 * what it gets beyond a fixed number of bytes.
 *
 * An asynchronous executor may still have work on the workspace of a cancelled call. Such a
 * workspace is neither used again nor freed until an event says that the work is done. */
#ifndef PLAN_WORKSPACE_H
#define PLAN_WORKSPACE_H

#include "tutti_team_lib.h"
#include "utils/basics.h"

enum { WORKSPACE_EVENTS = 64 };

/* What a pipeline should stay within. The pool keeps one of this size for each large slot. */
#define WORKSPACE_BYTES (16 * MIB)

/* Where a call's buffers are. The host counts as a device that need not be entered. */
typedef struct {
    const tutti_memory_ops_t *memory;
    const tutti_executor_ops_t *executor;
    int index; /* -1 if the executor has no devices, or the call has no buffer to tell by */
} device_t;

/* Makes the device current until device_leave. Returns NULL, or what went wrong. */
static inline const char *device_enter(const device_t *device)
{
    return device->index < 0 ? NULL : device->executor->enter(NULL, &(int){device->index});
}

static inline void device_leave(const device_t *device)
{
    if (device->index >= 0)
        device->executor->leave();
}

typedef enum {
    WORKSPACE_QUIET,    /* the executor has no work on it but what its holder knows of */
    WORKSPACE_DRAINING, /* it has until events[0] is reached */
    WORKSPACE_LOST      /* the executor has failed, and cannot say */
} workspace_state_t;

/* Only a call on device memory has the last two. */
typedef struct {
    size_t host, pinned, device;
} workspace_bytes_t;

typedef struct workspace {
    struct workspace *next;
    device_t device;
    workspace_state_t state;
    workspace_bytes_t bytes;
    char *pinned, *on_device;       /* from the memory table */
    void *events[WORKSPACE_EVENTS]; /* NULL until first recorded */
    _Alignas(CACHE_LINE) char on_host[];
} workspace_t;

typedef struct {
    workspace_t *top;
    size_t bytes;
} workspace_stack_t;

/* All zeros is empty. Small and large workspaces wait apart, so that a small call never holds what
 * the next large one needs. */
typedef struct {
    workspace_stack_t small, large;
    workspace_t *cancelled; /* those that are not quiet */
} workspace_pool_t;

/* Returns NULL, or why there is no memory. The contents are undefined. */
const char *workspace_take(workspace_pool_t *pool, const device_t *device, workspace_bytes_t bytes,
                           workspace_t **workspace);
/* For a cancelled call that has put work on the stream. Waits a moment for that work. */
void workspace_drain(workspace_t *workspace, void *stream);
void workspace_give(workspace_pool_t *pool, workspace_t *workspace);

/* Leaks the workspaces that an executor may still write to. */
void workspace_pool_free(workspace_pool_t *pool);

#endif
