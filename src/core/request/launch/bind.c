/* Which calls a launcher runs, beyond what their score entries say. */
#include "core/request/launch/internal.h"
#include "core/request/lifecycle.h"
#include "utils/thread.h"

/* What the call would choose with that memory. */
static const score_entry_t *select_on(const tutti_request_t *request, tutti_memory_t memory)
{
    tutti_args_t args = request->args;
    args.memory = memory;
    return score_select(&request->team->scores, &args, false);
}

/* A call without data has no memory to tell by, and its peers may run it on the host. But where
 * only pairs know the sizes either way pairs up with both, and all ranks capture alike. */
static const score_entry_t *choose_entry(const tutti_request_t *request, bool is_captured)
{
    const tutti_args_t *args = &request->args;
    const collective_traits_t *traits = traits_of(args);
    if (traits->point_to_point)
        return args->root == request->team->group.rank ? select_on(request, TUTTI_MEMORY_HOST)
                                                       : request->entry;
    if (args->memory == TUTTI_MEMORY_CUDA || !request->task.enqueued ||
        !(is_captured || traits->sizes_are_pairwise))
        return request->entry;
    const score_entry_t *entry = select_on(request, TUTTI_MEMORY_CUDA);
    return entry && entry->is_launched ? entry : request->entry;
}

/* The device of the call's buffers, or else the team's, or else the rank's. */
static tutti_status_t find_device(tutti_request_t *request)
{
    const tutti_executor_ops_t *executor = launch_executor();
    const tutti_args_t *args = &request->args;
    const launches_t *launches = launches_of(request);
    const char *buffer = args->dst.base ? args->dst.base : args->src.base;
    int *device = &request->task.device;
    *device = launches ? launches->device : request->team->context->job.gpu.index;
    if (!buffer || args->memory != TUTTI_MEMORY_CUDA)
        return TUTTI_OK;
    *device = -1;
    const char *problem = executor->enter(buffer, device);
    if (problem)
        return error_set(TUTTI_ERR_SYSTEM, "CUDA cannot prepare %s: %s",
                         request_describe(request).text, problem);
    executor->leave();
    if (launches && *device != launches->device && request->entry->is_launched)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "%s: its buffers are on GPU %d, but this rank's calls on the team are on "
                         "GPU %d; make a team for each",
                         request_describe(request).text, *device, launches->device);
    return TUTTI_OK;
}

tutti_status_t launch_bind(tutti_request_t *request, bool is_captured)
{
    tutti_team_t *team = request->team;
    bool is_message = traits_of(&request->args)->point_to_point;
    if (!team->has_launchers || request->nested)
        return TUTTI_OK;
    const score_entry_t *entry = choose_entry(request, is_captured);
    if (entry != request->entry)
        lifecycle_bind(request, entry);
    /* All ranks must connect together, whatever the memory of each. */
    bool connects =
        !is_message && (entry->candidate.memory == TUTTI_MEMORY_CUDA || entry->pairs_with_launches);
    if (!entry->is_launched && !connects)
        return TUTTI_OK;
    tutti_status_t status = find_device(request);
    if (status != TUTTI_OK || (status = launches_open(team, request->task.device)) != TUTTI_OK)
        return status;
    if (connects)
        launches_begin_connecting(launches_of(request));
    if (entry->is_launched) {
        request->kind = is_message ? REQUEST_MESSAGE : REQUEST_LAUNCH;
        request->ops = &launch_task_ops;
        request->task.transport = team->context->libs[team->exchange_entry.lib].transport;
        request->task.high_priority = team->high_priority;
    }
    return TUTTI_OK;
}

static const char *get_ready(launches_t *launches, bool high_priority)
{
    const tutti_executor_ops_t *executor = launch_executor();
    const char *problem = executor->enter(NULL, &(int){launches->device});
    if (problem)
        return problem;
    problem = queue_table()->get_ready(launches->device, high_priority);
    executor->leave();
    launches->is_ready = !problem;
    return problem;
}

void launch_reset(tutti_request_t *request)
{
    *launch_state_of(request) = (launch_state_t){.request = request};
    request->task.launches_late = request->task.is_followed = false;
    request->caller = thread_serial();
}

tutti_status_t launch_prepare(tutti_request_t *request)
{
    launch_reset(request);
    launches_t *launches = launches_of(request);
    const char *problem =
        launches->is_ready ? NULL : get_ready(launches, request->task.high_priority);
    if (!problem && !request->task.enqueued)
        problem = launch_note_input(request);
    if (problem)
        return error_set(TUTTI_ERR_SYSTEM, "CUDA cannot prepare %s: %s",
                         request_describe(request).text, problem);
    return TUTTI_OK;
}
