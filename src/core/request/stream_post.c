/* Posts calls together with their work on streams.
 *
 * A CUDA call may wait for a stream that in turn waits for the progress thread, so the stream table
 * prepares and enqueues without the lock. Meanwhile the thread counts among the teams' `preparers`,
 * and a team that is being destroyed keeps its libraries until those have left. */
#include <stdlib.h>

#include "core/context/memories.h"
#include "core/control/failure.h"
#include "core/request/lifecycle.h"
#include "core/request/wait.h"

typedef struct {
    tutti_request_t *given;
    tutti_request_t *posted; /* the same, or its copy for a graph */
    bool is_captured;
    void *state; /* the stream table's */
} member_t;

typedef struct {
    context_t *context;
    member_t *members, *end;
} batch_t;

static void count_preparer(const batch_t *batch, int change)
{
    for (const member_t *member = batch->members; member < batch->end; member++)
        member->given->team->calls->preparers += change;
    if (change < 0)
        pthread_cond_broadcast(&batch->context->requests->preparer_left);
}

static tutti_status_t check_teams(const batch_t *batch)
{
    for (const member_t *member = batch->members; member < batch->end; member++)
        if (member->given->team->destroyed || batch->context->closed)
            return team_report(member->given->team);
    return TUTTI_OK;
}

/* ---- Preparing, without the lock ---- */

static tutti_status_t check_stream(member_t *member)
{
    const tutti_request_t *request = member->given;
    const tutti_args_t *args = &request->args;
    bool enqueued = request->task.enqueued;
    member->is_captured = stream_table()->is_capturing(request->task.stream);
    if (member->is_captured && !enqueued)
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "%s: its stream is being captured, which needs TUTTI_ENQUEUE",
                         request_describe(request).text);
    if (enqueued && args->collective == TUTTI_RECV && args->root == TUTTI_ANY_RANK)
        return error_set(TUTTI_ERR_UNSUPPORTED,
                         "a receive from TUTTI_ANY_RANK cannot have TUTTI_ENQUEUE");
    if (enqueued && args->memory != TUTTI_MEMORY_CUDA && (args->src.base || args->dst.base))
        return error_set(TUTTI_ERR_ARGUMENT, "%s: TUTTI_ENQUEUE needs CUDA memory",
                         request_describe(request).text);
    return TUTTI_OK;
}

static tutti_status_t copy_for_graph(const batch_t *batch, member_t *member)
{
    context_lock(batch->context);
    tutti_status_t status = check_teams(batch);
    if (status == TUTTI_OK)
        status = capture_copy(member->given, &member->posted);
    context_unlock(batch->context);
    return status;
}

static tutti_status_t prepare_all(const batch_t *batch)
{
    for (member_t *member = batch->members; member < batch->end; member++) {
        tutti_status_t status = member->given->on_stream ? check_stream(member) : TUTTI_OK;
        if (status == TUTTI_OK && member->is_captured)
            status = copy_for_graph(batch, member);
        if (status != TUTTI_OK)
            return status;
    }
    for (member_t *member = batch->members; member < batch->end; member++) {
        member->posted->task.in_batch = batch->end - batch->members > 1;
        tutti_status_t status =
            member->given->on_stream ? stream_prepare(member->posted, &member->state) : TUTTI_OK;
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* ---- Posting ---- */

static void undo(const batch_t *batch)
{
    for (const member_t *member = batch->members; member < batch->end; member++) {
        if (member->state) {
            stream_table()->enqueue(member->state, TUTTI_NO_PASS);
            stream_table()->forget(member->state);
        }
        if (member->posted != member->given)
            request_release(member->posted);
        lifecycle_enter(member->given, STATE_IDLE);
    }
}

static void enqueue_all(const batch_t *batch)
{
    for (int pass = 0; pass < TUTTI_PASSES; pass++)
        for (const member_t *member = batch->members; member < batch->end; member++) {
            const char *problem =
                member->state ? stream_table()->enqueue(member->state, pass) : NULL;
            if (problem)
                team_state_fail(member->given->team->state, TUTTI_ERR_SYSTEM,
                                "rank %d could not put %s on its stream: %s",
                                batch->context->job.rank, request_describe(member->given).text,
                                problem);
        }
}

/* Posting comes first, since a long call can fill the stream's queue. */
static void post_and_enqueue(const batch_t *batch)
{
    bool enqueues = false;
    for (const member_t *member = batch->members; member < batch->end; member++) {
        member->given->references++;
        enqueues |= member->given->task.enqueued;
        if (member->is_captured) {
            member->posted->references++;
            capture_keep(member->posted);
            request_skip(member->given);
        } else {
            request_post(member->given);
        }
    }
    if (enqueues) {
        progress_notify(batch->context->progress);
        context_unlock(batch->context);
    }
    enqueue_all(batch);
    if (enqueues)
        context_lock(batch->context);
}

static tutti_status_t await_launches(const batch_t *batch)
{
    tutti_status_t outcome = TUTTI_OK;
    for (const member_t *member = batch->members; member < batch->end; member++) {
        tutti_request_t *request = member->given;
        if (member->is_captured)
            request_release(member->posted);
        else if (request->task.enqueued && request->task.launches_late)
            request_wait_for_launch(request);
        if (request->on_done == request_ignore_end && outcome == TUTTI_OK)
            outcome = team_report(request->team);
        request_release(request);
    }
    return outcome;
}

static tutti_status_t post_batch(const batch_t *batch, tutti_status_t *outcome)
{
    for (const member_t *member = batch->members; member < batch->end; member++)
        lifecycle_enter(member->given, STATE_PREPARING);
    count_preparer(batch, 1);
    context_unlock(batch->context);
    tutti_status_t status = prepare_all(batch);
    context_lock(batch->context);
    if (status == TUTTI_OK)
        status = check_teams(batch);
    if (status == TUTTI_OK)
        post_and_enqueue(batch);
    else
        undo(batch);
    count_preparer(batch, -1);
    if (status == TUTTI_OK)
        *outcome = await_launches(batch);
    return status;
}

tutti_status_t stream_post(tutti_request_t *const *requests, size_t count, tutti_status_t *outcome)
{
    context_t *context = requests[0]->team->context;
    for (size_t i = 0; i < count && !context->progress->has_thread; i++) {
        tutti_status_t status =
            requests[i]->task.enqueued ? progress_start_thread(context->progress) : TUTTI_OK;
        if (status != TUTTI_OK)
            return status;
    }
    member_t single;
    member_t *members = count <= 1 ? &single : malloc(count * sizeof(*members));
    if (!members)
        return error_no_memory();
    for (size_t i = 0; i < count; i++)
        members[i] = (member_t){.given = requests[i], .posted = requests[i]};
    tutti_status_t status = post_batch(&(batch_t){context, members, members + count}, outcome);
    if (members != &single)
        free(members);
    return status;
}
