/* A group that has anything of a communicator that does not block runs in a worker. Its
 * communicators have a backlog meanwhile, and get its errors for ncclCommGetAsyncError. */
#include "group.h"

#include <stdlib.h>

#include "errors.h"
#include "failures.h"
#include "launch.h"
#include "workers.h"

/* A background group's caller waits this long. Calls that wait for no peer are enqueued by then,
 * which spares the caller the polling. */
#define CALL_PATIENCE_SECONDS 1e-3

enum { FIRST_CAPACITY = 8 };

typedef struct {
    call_t *calls;
    size_t count, capacity;
    operation_t *operations; /* the last first */
    size_t operation_count;
    bool may_return_early;
    bool must_block; /* for cudaStreamPerThread, or for a destroy, which leaves no handle to poll */
    bool is_in_background;
    outcome_t error; /* with one, the group starts no call and makes no communicator */
} group_t;

static _Thread_local struct {
    int depth;
    group_t group;
} own;

/* ---- Operations ---- */

/* A program that has seen the parent's end may use the child at once. */
static void count_backlog(const operation_t *operation, int change)
{
    if (operation->child)
        operation->child->backlog += change;
    if (operation->comm)
        operation->comm->backlog += change;
    if (operation->comm && change > 0)
        failure_drop_refusal(operation->comm);
}

static ncclResult_t finish_operation(operation_t *operation, ncclResult_t group_error)
{
    ncclResult_t result = ncclSuccess;
    if (group_error != ncclSuccess && operation->cancel)
        operation->cancel(operation, group_error);
    else
        result = operation->run(operation);
    /* A child keeps its own failure. */
    if (operation->is_in_background && result != ncclSuccess && !operation->child)
        failure_keep(operation->comm, result);
    if (operation->is_in_background)
        count_backlog(operation, -1);
    free(operation);
    return result;
}

static ncclResult_t run_chain(void *chain)
{
    outcome_t outcome = {ncclSuccess};
    for (operation_t *operation = *(operation_t **)chain, *next; operation; operation = next) {
        next = operation->next;
        outcome_add(&outcome, finish_operation(operation, ncclSuccess));
    }
    return outcome_end(&outcome);
}

/* `cause` is this thread's error, and stays so, even if an operation that runs all the same fails.
 */
static void cancel_chain(operation_t *operation, ncclResult_t cause)
{
    error_text_t error;
    error_read_own(&error);
    for (operation_t *next; operation; operation = next) {
        next = operation->next;
        finish_operation(operation, cause);
        error_restore(error.text);
    }
}

static void give_up_chain(void *chain)
{
    cancel_chain(*(operation_t **)chain, ncclSystemError);
}

/* Makes a chain for each communicator, and one for each operation that is on none. */
static size_t make_chains(operation_t *operations, operation_t **chains)
{
    size_t count = 0;
    for (operation_t *operation = operations, *next; operation; operation = next) {
        next = operation->next;
        size_t at = operation->comm ? 0 : count;
        while (at < count && chains[at]->comm != operation->comm)
            at++;
        operation->next = at < count ? chains[at] : NULL;
        chains[at] = operation;
        count += at == count;
    }
    return count;
}

static ncclResult_t run_operations(const group_t *group)
{
    operation_t **chains = malloc(group->operation_count * sizeof(operation_t *));
    if (!chains) {
        ncclResult_t result = error_no_memory("ncclGroupEnd");
        cancel_chain(group->operations, result);
        return result;
    }
    size_t count = make_chains(group->operations, chains);
    ncclResult_t result =
        work_on_each(run_chain, give_up_chain, chains, sizeof(operation_t *), count);
    free(chains);
    return result;
}

/* ---- Running a group ---- */

static ncclResult_t run(group_t *group)
{
    ncclResult_t result = outcome_end(&group->error);
    if (result == ncclSuccess && group->count > 0)
        result = launch_calls(group->calls, group->count);
    for (size_t i = 0; group->is_in_background && i < group->count; i++) {
        if (result != ncclSuccess)
            failure_keep(group->calls[i].comm, result);
        group->calls[i].comm->backlog--;
    }
    free(group->calls);
    if (result != ncclSuccess)
        cancel_chain(group->operations, result);
    else if (group->operations)
        result = run_operations(group);
    return result;
}

static ncclResult_t run_and_free(void *group)
{
    ncclResult_t result = run(group);
    free(group);
    return result;
}

static ncclResult_t run_in_background(group_t *group)
{
    group_t *copy = malloc(sizeof(*copy));
    if (!copy) {
        outcome_add(&group->error, error_no_memory("ncclGroupEnd"));
        return run(group);
    }
    *copy = *group;
    copy->is_in_background = true;
    for (size_t i = 0; i < group->count; i++)
        if (group->calls[i].comm->backlog++ == 0)
            failure_drop_refusal(group->calls[i].comm);
    for (operation_t *operation = group->operations; operation; operation = operation->next) {
        operation->is_in_background = true;
        count_backlog(operation, 1);
    }
    work_t *work = work_start(run_and_free, copy);
    if (!work) {
        outcome_add(&copy->error, ncclSystemError);
        return run_and_free(copy);
    }
    /* An error comes only by ncclCommGetAsyncError, however soon it is known. */
    return work_await(work, group->operations ? 0 : CALL_PATIENCE_SECONDS) == ncclSuccess
               ? ncclSuccess
               : ncclInProgress;
}

/* ---- The thread's group ---- */

void group_begin(void)
{
    own.depth++;
}

ncclResult_t group_end(void)
{
    if (--own.depth > 0)
        return ncclSuccess;
    group_t group = own.group;
    own.group = (group_t){0};
    bool returns_early =
        group.may_return_early && !group.must_block && group.error.result == ncclSuccess;
    return returns_early ? run_in_background(&group) : run(&group);
}

ncclResult_t group_refuse(ncclResult_t result)
{
    if (own.depth > 0)
        outcome_add(&own.group.error, result);
    return result;
}

bool group_closes(ncclComm_t comm)
{
    for (const operation_t *operation = own.group.operations; operation;
         operation = operation->next)
        if (operation->comm == comm && operation->closes)
            return true;
    return false;
}

ncclResult_t group_add_call(call_t *call)
{
    if (own.depth == 0 && call->comm->blocks)
        return launch_calls(call, 1);
    group_t *group = &own.group;
    if (group->count == group->capacity) {
        size_t capacity = group->capacity ? 2 * group->capacity : FIRST_CAPACITY;
        call_t *calls = realloc(group->calls, capacity * sizeof(*calls));
        if (!calls)
            return group_refuse(error_no_memory(call->function));
        group->calls = calls;
        group->capacity = capacity;
    }
    group_begin();
    call->number = group->count;
    group->calls[group->count++] = *call;
    group->may_return_early |= !call->comm->blocks;
    group->must_block |= call->stream == CU_STREAM_PER_THREAD;
    return group_end();
}

ncclResult_t group_add_operation(operation_t *operation)
{
    group_t *group = &own.group;
    group_begin();
    operation->next = group->operations;
    group->operations = operation;
    group->operation_count++;
    group->may_return_early |= !operation->blocks;
    group->must_block |= operation->ends_handle;
    return group_end();
}

NCCL_FUNCTION(ncclResult_t, GroupStart, void)
{
    group_begin();
    return ncclSuccess;
}

static ncclResult_t refuse_end(const char *function)
{
    return error_set(ncclInvalidUsage, "%s: this thread has no group to end", function);
}

NCCL_FUNCTION(ncclResult_t, GroupEnd, void)
{
    return own.depth > 0 ? group_end() : refuse_end("ncclGroupEnd");
}

#ifdef NCCL_SIM_INFO_INITIALIZER
NCCL_FUNCTION(ncclResult_t, GroupSimulateEnd, ncclSimInfo_t *estimate)
{
    (void)estimate;
    if (own.depth == 0)
        return refuse_end("ncclGroupSimulateEnd");
    ncclResult_t result = group_refuse(error_set(
        ncclInvalidUsage, "ncclGroupSimulateEnd is not supported: Tutti does not estimate times. "
                          "The group has ended, and its calls are dropped"));
    ncclResult_t ended = group_end();
    return ended == ncclSuccess ? result : ended;
}
#endif
