#include "ending.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "elements.h"
#include "errors.h"
#include "failures.h"
#include "group.h"
#include "launch.h"
#include "workers.h"

/* Many programs end with ncclCommAbort. Tutti notices the end of their last call well within this,
 * and the peers, which may still be finishing that call, then see no failure. */
#define GRACE_SECONDS 0.1
/* A send or a root's broadcast can be done on the GPU before the peer has even made its call. */
#define LATE_PEER_SECONDS 10.0
/* How long an abort waits to leave the job, which a stopped peer can hold up. */
#define LEAVING_SECONDS 2.0

enum { NAP_MICROSECONDS = 100 };

/* Waits until at most `count` users are left. False if the time is up. */
static bool await_users(ncclComm_t comm, int count, double seconds)
{
    for (double start = seconds_now(); comm->users > count; usleep(NAP_MICROSECONDS))
        if (seconds_now() - start > seconds)
            return false;
    return true;
}

/* Waits for the calls in flight. Only the device knows of a graph's replays. */
static ncclResult_t flush(const char *function, ncclComm_t comm)
{
    ncclResult_t result = comm_enter(function, comm, WITH_TEAM);
    if (result != ncclSuccess)
        return result;
    await_users(comm, 1, INFINITY);
    if (comm->has_graphs) {
        bool has_switched = device_enter(comm->device);
        driver.cuCtxSynchronize(); /* its errors are the program's to find */
        device_leave(has_switched);
    }
    comm_leave(comm);
    return ncclSuccess;
}

/* For one that is ENDING. Destroying the team ends whatever its users still wait for. Returns its
 * job, which is yet to be released. */
static job_t *dismantle(ncclComm_t comm)
{
    job_t *job = comm->job;
    tutti_team_destroy(comm->team);
    await_users(comm, 0, INFINITY);
    elements_free_ops(comm);
    bool has_switched = device_enter(comm->device);
    launch_free_stream(comm);
    device_leave(has_switched);
    pthread_mutex_lock(&comms_lock);
    comm_recycle(comm);
    pthread_mutex_unlock(&comms_lock);
    return job;
}

/* False if it has a team. The operation that is making one recycles it. */
static bool give_up_unmade(ncclComm_t comm)
{
    pthread_mutex_lock(&comms_lock);
    bool is_unmade = !comm_is(comm, WITH_TEAM);
    if (comm->state == COMM_CREATION_FAILED)
        comm_recycle(comm);
    else if (comm->state == COMM_MAKING)
        comm->state = COMM_ENDING;
    pthread_mutex_unlock(&comms_lock);
    return is_unmade;
}

/* ---- In order ---- */

static ncclResult_t finalize(operation_t *operation)
{
    ncclResult_t result = flush("ncclCommFinalize", operation->comm);
    /* A revoked one stays so: its calls were given up. */
    if (result == ncclSuccess && comm_move(operation->comm, STATE_BIT(COMM_READY), COMM_FINALIZED))
        result = failure_of_calls(operation->comm);
    return result;
}

/* Another thread may abort it meanwhile, to end the wait. */
static ncclResult_t destroy(operation_t *operation)
{
    ncclComm_t comm = operation->comm;
    if (give_up_unmade(comm) || flush("ncclCommDestroy", comm) != ncclSuccess)
        return ncclSuccess;
    failure_settle(comm);
    if (comm_move(comm, WITH_TEAM, COMM_ENDING))
        job_release(dismantle(comm));
    return ncclSuccess;
}

static ncclResult_t submit(const char *function, operation_t wanted, unsigned states)
{
    ncclResult_t result = comm_check_idle(function, wanted.comm, states);
    if (result != ncclSuccess)
        return group_refuse(result);
    operation_t *operation = malloc(sizeof(*operation));
    if (!operation)
        return group_refuse(error_no_memory(function));
    *operation = wanted;
    operation->blocks = operation->comm->blocks;
    operation->closes = operation->ends_handle || operation->comm->state != COMM_REVOKED;
    return group_add_operation(operation);
}

NCCL_FUNCTION(ncclResult_t, CommFinalize, ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    return submit("ncclCommFinalize", (operation_t){finalize, .comm = comm}, AS_PARENT);
}

NCCL_FUNCTION(ncclResult_t, CommDestroy, ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    return submit("ncclCommDestroy", (operation_t){destroy, .comm = comm, .ends_handle = true},
                  WITH_TEAM | STATE_BIT(COMM_CREATION_FAILED));
}

/* ---- At once, in a group too, since neither waits for another rank ---- */

/* `stays` says that the team is not destroyed next, and so would go on serving its graphs. */
static ncclResult_t stop_calls(const char *function, ncclComm_t comm, bool stays)
{
    ncclResult_t result = comm_enter(function, comm, WITH_TEAM);
    if (result != ncclSuccess)
        return result;
    bool is_idle = await_users(comm, 1, GRACE_SECONDS);
    failure_expect(comm);
    if (!is_idle && !stays && tutti_team_flush(comm->team, LATE_PEER_SECONDS) == TUTTI_OK)
        is_idle = await_users(comm, 1, GRACE_SECONDS);
    if (!is_idle || (stays && comm->has_graphs))
        tutti_team_abort(comm->team, function);
    comm_leave(comm);
    return ncclSuccess;
}

ncclResult_t ending_stop_calls(const char *function, ncclComm_t comm)
{
    ncclResult_t result = stop_calls(function, comm, true);
    comm_move(comm, STATE_BIT(COMM_READY), COMM_REVOKED);
    return result;
}

NCCL_FUNCTION(ncclResult_t, CommRevoke, ncclComm_t comm, int flags)
{
    const char *function = "ncclCommRevoke";
    if (!comm)
        return ncclSuccess;
    if (flags != 0)
        return error_refuse("%s: %#x are not its flags", function, (unsigned)flags);
    ncclResult_t result = comm_check(function, comm, STATE_BIT(COMM_READY));
    return result == ncclSuccess ? ending_stop_calls(function, comm) : result;
}

static ncclResult_t leave_job(void *job)
{
    job_release(job);
    return ncclSuccess;
}

NCCL_FUNCTION(ncclResult_t, CommAbort, ncclComm_t comm)
{
    const char *function = "ncclCommAbort";
    ncclResult_t result = comm ? comm_check(function, comm, WITH_HANDLE) : ncclSuccess;
    if (!comm || result != ncclSuccess || give_up_unmade(comm))
        return result;
    if (stop_calls(function, comm, false) != ncclSuccess ||
        !comm_move(comm, WITH_TEAM, COMM_ENDING))
        return ncclSuccess; /* another thread is ending it */
    job_t *job = dismantle(comm);
    work_t *work = work_start(leave_job, job);
    if (work)
        work_await(work, LEAVING_SECONDS);
    else
        job_release(job);
    return ncclSuccess;
}
