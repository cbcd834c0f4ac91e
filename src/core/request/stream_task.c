/* The task of a call that the stream table runs. */
#include "core/context/memories.h"
#include "core/request/launch/launch.h"
#include "core/request/observers.h"
#include "core/request/stream.h"
#include "utils/thread.h"

static tutti_status_t progress(tutti_task_t *task)
{
    tutti_request_t *request = request_of(task);
    bool awaited = task->awaits_stream;
    tutti_status_t status = stream_table()->test(task->state);
    if (awaited && !task->awaits_stream)
        observers_see_start(request, true);
    if (status == TUTTI_OK && request->kind == REQUEST_MESSAGE && request->source &&
        task->args->root != TUTTI_ANY_RANK)
        *request->source = task->args->root;
    return status;
}

const tutti_task_ops_t stream_task_ops = {.post = progress, .progress = progress};

/* NULL if the library with the stream table does not serve the team. */
static void *stream_lib_state(const tutti_team_t *team)
{
    for (int lib = 0; lib < team->context->lib_names.count; lib++)
        if (team->open_libs >> lib & 1 && team->context->libs[lib].table->streams)
            return team->lib_states[lib];
    return NULL;
}

tutti_status_t stream_bind(tutti_request_t *request)
{
    HOLD_CANCELLATION();
    tutti_status_t status = launch_bind(request, false);
    request->on_stream = is_launch(request);
    request->team->context->has_used_device |=
        request->on_stream || request->args.memory == TUTTI_MEMORY_CUDA || request->task.enqueued;
    if (status != TUTTI_OK || is_launch(request) ||
        (request->args.memory != TUTTI_MEMORY_CUDA && !request->task.enqueued))
        return status;
    const tutti_team_t *team = request->team;
    const score_entry_t *entry = request->entry;
    const job_lib_t *libs = team->context->libs;
    tutti_task_t *task = &request->task;
    request->on_stream = stream_table() != NULL;
    if (!request->on_stream && request->kind == REQUEST_MESSAGE)
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "%s: the team library that brings CUDA memory has no streams, which a "
                         "message on that memory needs",
                         request_describe(request).text);
    if (!request->on_stream)
        return TUTTI_OK;
    task->high_priority = team->high_priority;
    task->host_algorithm = entry->candidate.memory != TUTTI_MEMORY_CUDA;
    if (!entry->is_plan)
        task->transport = task->host_algorithm ? NULL : libs[team->exchange_entry.lib].transport;
    /* A call on a sub-team has the stream of its outer call, which is ordered already. */
    task->on_executor = entry->on_executor && !team->group.is_sub_team;
    if (task->host_algorithm || task->on_executor || libs[entry->lib].table->streams) {
        request->ops = &stream_task_ops;
        task->team = stream_lib_state(team);
    }
    return TUTTI_OK;
}

tutti_status_t stream_prepare(tutti_request_t *request, void **state)
{
    tutti_task_t *task = &request->task;
    *state = task->state = NULL;
    if (is_launch(request))
        return launch_prepare(request);
    task->launches_late = task->enqueued;
    request->caller = thread_serial();
    if (request->ops != &stream_task_ops)
        return TUTTI_OK;
    const char *problem = stream_table()->prepare(task, state);
    task->state = *state;
    if (problem)
        return error_set(TUTTI_ERR_SYSTEM, "CUDA cannot prepare %s: %s",
                         request_describe(request).text, problem);
    return TUTTI_OK;
}

void stream_end(tutti_request_t *request, tutti_status_t status)
{
    stream_table()->finish(request->task.state, status);
    if (!request->task.captured)
        stream_table()->forget(request->task.state);
}

static bool may_match_alike(const tutti_request_t *a, const tutti_request_t *b)
{
    return a->args.collective == b->args.collective && a->args.tag == b->args.tag &&
           a->task.captured == b->task.captured &&
           (a->args.root == b->args.root || a->args.root == TUTTI_ANY_RANK ||
            b->args.root == TUTTI_ANY_RANK);
}

bool stream_has_unsent_before(const tutti_request_t *request)
{
    LIST_FOR_EACH (earlier, &request->team->calls->unsent, tutti_request_t, queue_link)
        if (earlier == request || may_match_alike(earlier, request))
            return earlier != request;
    return false;
}
