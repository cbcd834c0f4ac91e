/* Runs an operation. */
#include "operation.h"

#include <stdlib.h>
#include <string.h>

#include "errors.h"
#include "report.h"

/* ---- What all forms share ---- */

/* The collective that brings each rank the vectors of a deferred reduction. */
static collective_t carrier_of(collective_t reduction)
{
    switch (reduction) {
    case REDUCE:
        return GATHER;
    case REDUCE_SCATTER_BLOCK:
        return ALLTOALL;
    case REDUCE_SCATTER:
        return ALLTOALLV;
    default:
        return ALLGATHER;
    }
}

static transfer_t transfer_of(const operation_t *operation)
{
    const reduction_t *reduction = &operation->reduction;
    transfer_t transfer = {operation->collective, operation->send.view, operation->recv.view,
                           TUTTI_UINT8, .root = operation->root};
    if (operation->is_deferred) {
        transfer.collective = carrier_of(operation->collective);
        transfer.dst = operation->vectors;
    } else if (collective_traits[operation->collective].reduces) {
        transfer.type = reduction->tutti_type;
        transfer.op = reduction->tutti_op;
    }
    return transfer;
}

static int pack_input(const operation_t *operation)
{
    return operation->send.is_packed ? operand_load(&operation->send) : MPI_SUCCESS;
}

/* When its turn has come, in any thread. A buffer that has been staged once stays so. */
static int stage(operation_t *operation, bool stages_all)
{
    operand_t *send = &operation->send;
    operand_t *recv = &operation->recv;
    int error = MPI_SUCCESS;
    if (recv->bytes && (stages_all || recv->place.is_device))
        error = operand_stage(recv);
    if (!error && send->bytes && (stages_all || send->place.is_device))
        error = operand_stage(send);
    return error || send->is_packed ? error : operand_load(send);
}

/* Buffers that overlap, which Tutti refuses, are against the standard too. But the MPIs let them
 * pass and programs count on that, so such a call goes through copies. */
static int post(operation_t *operation, tutti_team_t *team, tutti_call_t how,
                tutti_status_t *status)
{
    how.struct_size = sizeof(how);
    how.reducer = &operation->reduction.reducer;
    if (operation->turn.is_on_device) {
        how.memory = TUTTI_MEMORY_CUDA;
        device_enter(operation->turn.place);
        *status = transfer_post(team, transfer_of(operation), &how);
        device_leave(operation->turn.place);
        return MPI_SUCCESS;
    }
    how.memory = TUTTI_MEMORY_HOST;
    for (bool stages_all = false;; stages_all = true) {
        int error = stage(operation, stages_all);
        if (error)
            return error;
        *status = transfer_post(team, transfer_of(operation), &how);
        if (*status != TUTTI_ERR_ARGUMENT || stages_all)
            return MPI_SUCCESS;
    }
}

static void reduce_vectors(operation_t *operation)
{
    int rank = operation->channel->rank;
    int vectors = operation->channel->size;
    if (operation->collective == SCAN || operation->collective == EXSCAN)
        vectors = rank + (operation->collective == SCAN);
    reduction_apply_in_order(&operation->reduction, operation->recv.view.base,
                             operation->vectors.base, vectors, operation->recv.whole.count);
}

static int store_result(operation_t *operation)
{
    if (operation->is_deferred && operation->recv.bytes)
        reduce_vectors(operation);
    int error = reduction_outcome(&operation->reduction);
    return error || operation->keeps_recv ? error : operand_store(&operation->recv);
}

/* ---- Blocking ---- */

/* A call without an algorithm can go to the MPI, since all ranks have the same score table. So can
 * one from a destructor that runs after Tutti has left the job at exit. */
int operation_judge(tutti_status_t status)
{
    if (status == TUTTI_ERR_UNSUPPORTED)
        return leave_to_mpi(LEFT_FOR_ALGORITHM);
    if (status == TUTTI_ERR_ABORTED && job.is_exiting)
        return leave_to_mpi(LEFT_FOR_EXIT);
    report_count(SERVED);
    if (status != TUTTI_OK)
        return error_of_tutti(status, tutti_last_error());
    job_pace_polls();
    return MPI_SUCCESS;
}

static void give_team(turn_t *turn, tutti_team_t *team)
{
    operation_t *operation = (operation_t *)turn;
    operation->team = team;
    atomic_store_explicit(&operation->state, OPERATION_IDLE, memory_order_release);
}

static void await_turn(const operation_t *operation)
{
    for (unsigned turns = 0; operation->state == OPERATION_QUEUED; job_poll_mpi())
        job_wait_turn(&turns);
}

static void ask_for_turn(operation_t *operation, void (*begin)(turn_t *, tutti_team_t *))
{
    operation->turn.begin = begin;
    atomic_store_explicit(&operation->state, OPERATION_QUEUED, memory_order_relaxed);
    channel_ask(operation->channel, &operation->turn);
}

/* The program makes no other call on the channel meanwhile, so this one may come after its turn. */
int operation_run(operation_t *operation)
{
    int error = pack_input(operation);
    if (error)
        return error;
    ask_for_turn(operation, give_team);
    await_turn(operation);
    if (!operation->team && operation->channel->failure == TUTTI_ERR_ABORTED && job.is_exiting)
        return leave_to_mpi(LEFT_FOR_EXIT);
    if (!operation->team)
        return channel_error(operation->channel);
    tutti_status_t status;
    if ((error = post(operation, operation->team, (tutti_call_t){0}, &status)) ||
        (error = operation_judge(status)))
        return error;
    return store_result(operation);
}

/* ---- Not blocking ---- */

static void note_end(tutti_status_t status, void *arg)
{
    operation_t *operation = arg;
    operation->status = status;
    atomic_store_explicit(&operation->has_ended, true, memory_order_release);
}

static void begin(turn_t *turn, tutti_team_t *team)
{
    operation_t *operation = (operation_t *)turn;
    tutti_call_t how = {.request = &operation->request,
                        .label = operation->function,
                        .on_done = note_end,
                        .on_done_arg = operation};
    tutti_status_t status = TUTTI_OK;
    int error = team ? post(operation, team, how, &status) : channel_error(operation->channel);
    if (status != TUTTI_OK)
        error = error_of_tutti(status, tutti_last_error());
    operation->refusal = error;
    operation->why = error ? strdup(error_text()) : NULL;
    atomic_store_explicit(&operation->state, error ? OPERATION_REFUSED : OPERATION_POSTED,
                          memory_order_release);
}

/* It must not poll the MPI. Open MPI's ranks would then make the inner collectives of several
 * MPI_Comm_idup in different orders. */
int operation_start(operation_t *operation)
{
    int error = pack_input(operation);
    if (error)
        return error;
    atomic_store_explicit(&operation->has_ended, false, memory_order_relaxed);
    ask_for_turn(operation, begin);
    report_count(SERVED);
    return MPI_SUCCESS;
}

bool operation_has_ended(const operation_t *operation)
{
    operation_state_t state = operation->state;
    return state == OPERATION_POSTED ? operation->has_ended : state != OPERATION_QUEUED;
}

void operation_wait(operation_t *operation)
{
    await_turn(operation);
    if (!operation_has_ended(operation))
        tutti_wait(operation->request);
}

int operation_deliver(operation_t *operation)
{
    operation_state_t state = operation->state;
    atomic_store_explicit(&operation->state, OPERATION_IDLE, memory_order_relaxed);
    if (state == OPERATION_REFUSED) {
        error_write("%s", operation->why ? operation->why : "out of memory");
        free(operation->why);
        return operation->refusal;
    }
    int error = MPI_SUCCESS;
    if (operation->status != TUTTI_OK) {
        tutti_wait(operation->request); /* for its message */
        error = error_of_tutti(operation->status, tutti_last_error());
    }
    tutti_request_free(operation->request);
    error = error ? error : store_result(operation);
    if (!error)
        job_pace_polls();
    return error;
}
