#include "core/request/gates.h"

#include <math.h>

#include "core/request/launch/launch.h"
#include "core/request/slots.h"
#include "core/request/stream.h"

/* The host has yet to launch kernels for a call that is not enqueued, and needs a hardware queue
 * for that beside those which the ranks' streams hold at gates. */
static bool needs_last_queue(const tutti_team_t *team)
{
    return !team->destroyed &&
           (team->calls->ended_fence < team->calls->late_fence || launch_is_owed(team)) &&
           2 * team_ranks_in_process(team) > team->context->job.gpu.queues;
}

static bool has_spare_queue(void *team)
{
    if (!needs_last_queue(team))
        return true;
    launch_hurry(team);
    slots_attend(team);
    return false;
}

/* Connecting makes streams and loads kernels, for which CUDA may wait for a gate and keep all other
 * threads out meanwhile. But a peer may need a batch's messages before it comes to connect. */
static bool needs_connection(const tutti_request_t *request, bool in_batch)
{
    return !in_batch && request->entry->candidate.memory == TUTTI_MEMORY_CUDA &&
           launch_team_is_connecting(request->team);
}

bool gates_are_early(const tutti_request_t *request, bool in_batch)
{
    return request->task.enqueued && request->ops == &stream_task_ops &&
           !traits_of(&request->args)->point_to_point &&
           (needs_connection(request, in_batch) || needs_last_queue(request->team));
}

tutti_status_t gates_await_posting(const tutti_request_t *request, bool in_batch, bool is_captured)
{
    if (is_captured)
        return needs_connection(request, in_batch) ? launch_await_connection(request) : TUTTI_OK;
    progress_wait(request->team->context->progress, has_spare_queue, NULL, request->team, INFINITY);
    return TUTTI_OK;
}

static bool has_connected_or_ended(void *arg)
{
    const tutti_request_t *request = arg;
    return request->state == STATE_IDLE || request->state == STATE_ENDED ||
           !needs_connection(request, false);
}

void gates_await_connection(tutti_request_t *request)
{
    progress_wait(request->team->context->progress, has_connected_or_ended, NULL, request,
                  INFINITY);
}
