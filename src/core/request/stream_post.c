/* Posts calls together with their work on streams.
 *
 * A CUDA call may wait for a stream that in turn waits for the progress thread, so the stream table
 * prepares and enqueues without the lock. Meanwhile the thread counts among the teams' `preparers`,
 * and a team that is being destroyed keeps its libraries until those have left. */
#include <stdlib.h>

#include "core/context/memories.h"
#include "core/control/failure.h"
#include "core/request/gates.h"
#include "core/request/lifecycle.h"
#include "core/request/wait.h"

typedef struct {
    tutti_request_t *given;
    tutti_request_t *posted; /* the same, or its copy for a graph */
    bool is_captured;
    bool is_prepared;
    bool is_early;
    bool must_end_first; /* it is enqueued, and yet its caller has to wait for it */
    void *state;         /* the stream table's */
    completion_t join;
} member_t;

typedef struct {
    context_t *context;
    member_t *members, *end;
    member_t **forks; /* room for all, if there are several */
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

/* For a call that is early or captured. Callbacks may run while it waits, and destroy teams. */
static tutti_status_t prepare_with_lock(const batch_t *batch, member_t *member)
{
    tutti_request_t *request = member->given;
    context_lock(batch->context);
    count_preparer(batch, -1);
    tutti_status_t status = check_teams(batch);
    if (status == TUTTI_OK && member->is_early) {
        status = gates_await_posting(request, batch->forks != NULL, member->is_captured);
        status = status == TUTTI_OK ? check_teams(batch) : status;
    }
    if (status == TUTTI_OK && member->is_captured) {
        status = launch_copy_for_graph(request, &member->posted);
        status = status == TUTTI_OK ? check_teams(batch) : status;
    }
    count_preparer(batch, 1);
    if (status == TUTTI_OK && member->is_captured && !is_launch(request))
        status = capture_copy(request, &member->posted);
    context_unlock(batch->context);
    return status;
}

static tutti_status_t prepare_all(const batch_t *batch)
{
    for (member_t *member = batch->members; member < batch->end; member++) {
        tutti_status_t status = member->given->on_stream ? check_stream(member) : TUTTI_OK;
        if (status == TUTTI_OK && (member->is_early || member->is_captured))
            status = prepare_with_lock(batch, member);
        if (status != TUTTI_OK)
            return status;
    }
    for (member_t *member = batch->members; member < batch->end; member++) {
        member->posted->task.in_batch = batch->end - batch->members > 1;
        tutti_status_t status =
            member->given->on_stream ? stream_prepare(member->posted, &member->state) : TUTTI_OK;
        if (status != TUTTI_OK)
            return status;
        member->is_prepared = true;
        member->must_end_first = member->given->on_stream && !member->is_captured &&
                                 member->given->task.enqueued && member->given->task.launches_late;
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
        if (member->is_prepared && is_launch(member->posted))
            launch_forget_input(member->posted);
        if (member->posted != member->given)
            request_release(member->posted);
        lifecycle_enter(member->given, STATE_IDLE);
    }
}

static bool caller_launches(const member_t *member)
{
    return is_launch(member->posted) && member->posted->task.enqueued;
}

/* Callbacks may run meanwhile, and destroy teams. */
static void await_posted(const batch_t *batch, const member_t *waiting,
                         void (*await)(tutti_request_t *request))
{
    count_preparer(batch, -1);
    await(waiting->posted);
    count_preparer(batch, 1);
    for (member_t *member = batch->members; member < batch->end; member++) {
        if (!member->given->team->destroyed)
            continue;
        if (member->state)
            stream_table()->enqueue(member->state, TUTTI_NO_PASS);
        member->state = NULL;
        member->join = (completion_t){0}; /* its event or mark has gone with the team */
    }
}

static void launch(const batch_t *batch, member_t *member, bool forks)
{
    if (!launch_has_turn(member->posted))
        await_posted(batch, member, launch_await_turn);
    member->must_end_first = !launch_enqueue(member->posted, forks ? &member->join : NULL);
}

/* The messages of a batch must advance together, so each is launched beside the caller's stream. */
static bool forks(const batch_t *batch, const member_t *member)
{
    return batch->forks && traits_of(&member->given->args)->point_to_point;
}

/* Before any of the batch is launched, since making a stream may wait for that. */
static void make_streams(const batch_t *batch)
{
    for (const member_t *member = batch->members; member < batch->end; member++)
        if (is_launch(member->posted) && (!caller_launches(member) || forks(batch, member)))
            launch_make_stream(member->posted);
}

static uint64_t pair_of(const member_t *member)
{
    const tutti_request_t *request = member->given;
    uint64_t own = (uint64_t)request->team->context->job.rank;
    uint64_t peer = (uint64_t)request->team->group.world_ranks[request->args.root];
    return request->args.collective == TUTTI_SEND ? own << 32 | peer : peer << 32 | own;
}

static int compare_forks(const void *left, const void *right)
{
    const member_t *a = *(member_t *const *)left;
    const member_t *b = *(member_t *const *)right;
    if (pair_of(a) != pair_of(b))
        return pair_of(a) < pair_of(b) ? -1 : 1;
    return (a > b) - (a < b);
}

/* Streams may share a hardware queue, and then run in the order of launching. So all ranks launch
 * in the order of sender and receiver, in which the first that is left can always run. Connecting a
 * pair may take kernels too, and therefore comes before any launch. */
static size_t launch_forks(const batch_t *batch)
{
    size_t count = 0;
    for (member_t *member = batch->members; member < batch->end; member++)
        if (caller_launches(member) && forks(batch, member))
            batch->forks[count++] = member;
    if (count > 1)
        qsort(batch->forks, count, sizeof(member_t *), compare_forks);
    for (size_t i = 0; i < count; i++)
        if (launch_is_connecting(batch->forks[i]->posted))
            await_posted(batch, batch->forks[i], launch_await_turn);
    for (size_t i = 0; i < count; i++)
        launch(batch, batch->forks[i], true);
    return count;
}

/* Without the lock, if any member is enqueued. */
static void enqueue_pass(const batch_t *batch, int pass)
{
    for (member_t *member = batch->members; member < batch->end; member++) {
        const char *problem = member->state ? stream_table()->enqueue(member->state, pass) : NULL;
        if (problem)
            team_state_fail(member->given->team->state, TUTTI_ERR_SYSTEM,
                            "rank %d could not put %s on its stream: %s", batch->context->job.rank,
                            request_describe(member->given).text, problem);
        if (pass == TUTTI_MAIN_PASS && caller_launches(member) && !forks(batch, member)) {
            context_lock(batch->context);
            launch(batch, member, false);
            context_unlock(batch->context);
        }
    }
}

static void enqueue_all(const batch_t *batch, bool enqueues)
{
    if (!batch->forks && caller_launches(batch->members)) {
        launch(batch, batch->members, false);
        return;
    }
    if (!batch->forks && batch->members->is_early && !batch->members->is_captured)
        await_posted(batch, batch->members, gates_await_connection);
    size_t fork_count = launch_forks(batch);
    if (enqueues) {
        progress_notify(batch->context->progress);
        context_unlock(batch->context);
    }
    for (int pass = 0; pass < TUTTI_PASSES; pass++)
        enqueue_pass(batch, pass);
    for (size_t i = 0; i < fork_count; i++)
        launch_join(batch->forks[i]->posted, &batch->forks[i]->join);
    if (enqueues)
        context_lock(batch->context);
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
            request_skip(member->given);
        }
        if (member->is_captured && !is_launch(member->posted))
            capture_keep(member->posted);
        else
            request_post(member->posted);
    }
    enqueue_all(batch, enqueues);
}

static tutti_status_t await_launches(const batch_t *batch)
{
    tutti_status_t outcome = TUTTI_OK;
    for (const member_t *member = batch->members; member < batch->end; member++) {
        tutti_request_t *request = member->given;
        if (member->is_captured)
            request_release(member->posted);
        else if (member->must_end_first)
            request_wait_for_task(request);
        if (request->on_done == request_ignore_end && outcome == TUTTI_OK)
            outcome = team_report(request->team);
        request_release(request);
    }
    return outcome;
}

static tutti_status_t post_batch(const batch_t *batch, tutti_status_t *outcome)
{
    for (member_t *member = batch->members; member < batch->end; member++) {
        lifecycle_enter(member->given, STATE_PREPARING);
        member->is_early = gates_are_early(member->given, batch->forks != NULL);
    }
    count_preparer(batch, 1);
    context_unlock(batch->context);
    tutti_status_t status = prepare_all(batch);
    context_lock(batch->context);
    if (status == TUTTI_OK) {
        make_streams(batch);
        status = check_teams(batch);
    }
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
    member_t single = {.given = requests[0], .posted = requests[0]};
    member_t *members =
        count <= 1 ? &single : malloc(count * (sizeof(member_t) + sizeof(member_t *)));
    if (!members)
        return error_no_memory();
    for (size_t i = 0; count > 1 && i < count; i++)
        members[i] = (member_t){.given = requests[i], .posted = requests[i]};
    batch_t batch = {context, members, members + count,
                     count > 1 ? (member_t **)(members + count) : NULL};
    tutti_status_t status = post_batch(&batch, outcome);
    if (members != &single)
        free(members);
    return status;
}
