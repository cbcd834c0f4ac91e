#include "core/request/nested.h"

#include "core/context/memories.h"
#include "core/context/peers.h"
#include "core/control/failure.h"
#include "core/request/lifecycle.h"
#include "utils/reduce/reduce.h"

static tutti_status_t fail(const tutti_team_t *team, tutti_status_t status, const char *problem)
{
    return team_state_fail(team->state, status, "on %s, %s",
                           peer_name(team->context, team->context->job.rank).text, problem);
}

static void inherit(tutti_request_t *request, const tutti_task_t *outer)
{
    request->nested = true;
    request->signature = request_of(outer)->signature;
    request->task.sequence = outer->sequence;
    request->task.signature = outer->signature;
    request->task.slot = outer->slot;
    request->task.stream = outer->stream;
}

/* Makes it part of the team's first call. */
static void count_as_creation(tutti_request_t *request)
{
    request->nested = true;
    request->signature = signature_of(&request->args, SIGNATURE_CREATE, request->team->group.size);
    request->task.sequence = SEQUENCE_OFFSET + 1;
    request->task.signature = signature_numbered(request->signature, request->task.sequence);
    request->task.slot = 0;
}

/* It is never enqueued, so the stream table has nothing to put on a stream. */
static tutti_status_t prepare_for_stream(tutti_request_t *request)
{
    void *state;
    tutti_status_t status = stream_prepare(request, &state);
    if (state)
        stream_table()->enqueue(state, TUTTI_NO_PASS);
    return status;
}

/* `status` tells whether it was admitted. */
static tutti_status_t post_or_drop(tutti_request_t **result, tutti_status_t status)
{
    tutti_request_t *request = *result;
    const tutti_team_t *team = request->team;
    if (status == TUTTI_OK && request->on_stream)
        status = prepare_for_stream(request);
    if (status == TUTTI_OK) {
        request_post(request);
        return TUTTI_OK;
    }
    request_release(request);
    *result = NULL;
    return fail(team, status, error_last());
}

tutti_status_t nested_post(tutti_team_t *team, tutti_task_t *outer, const tutti_args_t *args,
                           tutti_request_t **result)
{
    ASSERT(team->group.is_sub_team);
    tutti_request_t *request = *result = request_new_internal(team, outer ? &outer->waker : NULL);
    if (!request)
        return fail(team, TUTTI_ERR_NO_MEMORY, "there is no memory for a nested call");
    request->args = *args;
    request_measure(request);
    if (outer)
        inherit(request, outer);
    else
        count_as_creation(request);
    tutti_status_t status = request_admit(request, outer && request_of(outer)->entry->small_slots);
    return post_or_drop(result, status);
}

static tutti_status_t delegate(tutti_task_t *task, const tutti_args_t *args, void *stream,
                               tutti_request_t **result)
{
    const tutti_request_t *outer = request_of(task);
    tutti_request_t *request = *result = request_new_internal(outer->team, &task->waker);
    if (!request)
        return fail(outer->team, TUTTI_ERR_NO_MEMORY, "there is no memory for a nested call");
    request->args = *args;
    request->source = outer->kind == REQUEST_MESSAGE ? outer->source : NULL;
    request->task.captured = task->captured;
    inherit(request, task);
    request->task.stream = stream;
    lifecycle_bind(request, outer->entry);
    request->kind = REQUEST_DELEGATED;
    request_post(request);
    return TUTTI_OK;
}

tutti_status_t nested_run_for(tutti_task_t *outer, const tutti_args_t *args,
                              const score_entry_t *entry, tutti_request_t **result)
{
    tutti_team_t *team = request_of(outer)->team;
    tutti_request_t *request = *result = request_new_internal(team, &outer->waker);
    if (!request)
        return fail(team, TUTTI_ERR_NO_MEMORY, "there is no memory for a nested call");
    request->args = *args;
    inherit(request, outer);
    lifecycle_bind(request, entry);
    tutti_status_t status = args->memory == TUTTI_MEMORY_CUDA ? stream_bind(request) : TUTTI_OK;
    request->kind = REQUEST_DELEGATED;
    return post_or_drop(result, status);
}

tutti_status_t nested_delegate(tutti_task_t *task, char *src, char *dst, tutti_request_t **result)
{
    tutti_args_t args = *task->args;
    args.memory = TUTTI_MEMORY_HOST;
    args.src.base = src;
    args.dst.base = dst;
    args.in_place = args.needs_input_copy = false;
    return delegate(task, &args, task->stream, result);
}

tutti_status_t nested_delegate_on_stream(tutti_task_t *task, void *stream, tutti_request_t **result)
{
    ASSERT(task->on_executor);
    tutti_args_t args = *task->args;
    args.device_scale = NULL; /* it has been fetched */
    return delegate(task, &args, stream, result);
}

void nested_set_scale(tutti_task_t *task, const void *element)
{
    tutti_args_t *args = &request_of(task)->args;
    args->scale = reduce_read_scale(args->type, element);
}

tutti_status_t nested_finish(tutti_request_t *request)
{
    if (request->state != STATE_IDLE && team_status(request->team) != TUTTI_OK)
        request_end(request, team_status(request->team));
    if (request->state != STATE_IDLE)
        return TUTTI_IN_PROGRESS;
    tutti_status_t status = request->status;
    if (status != TUTTI_OK && request->error)
        fail(request->team, status, request->error);
    request_release(request);
    return status;
}

tutti_request_t *nested_exchange(tutti_team_t *team, tutti_task_t *outer,
                                 const exchange_t *exchange)
{
    tutti_request_t *request = request_new_internal(team, &outer->waker);
    if (!request)
        return NULL;
    char *all = exchange->all;
    size_t bytes = exchange->bytes;
    request->args =
        (tutti_args_t){.collective = TUTTI_ALLGATHER,
                       .memory = TUTTI_MEMORY_HOST,
                       .type = TUTTI_UINT8,
                       .in_place = true,
                       .src = {.base = all + bytes * (size_t)team->group.rank, .count = bytes},
                       .dst = {.base = all, .count = bytes, .per_rank = true},
                       .element_size = 1,
                       .bytes = bytes * (size_t)team->group.size};
    request->timeout = team->group.is_sub_team ? 0 : exchange->timeout;
    request->signature = exchange->signature
                             ? *exchange->signature
                             : signature_of(&request->args, exchange->code, team->group.size);
    if (!exchange->is_numbered)
        count_as_creation(request);
    lifecycle_bind(request, &team->exchange_entry);
    request_post(request);
    return request;
}
