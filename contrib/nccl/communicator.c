#include "communicator.h"

#include <stdlib.h>

#include "errors.h"

#define MAGIC 0x7475747469636f6dULL

/* So many of the last communicators to end are not used again, so that a stale handle is refused.
 */
enum { RESTING_COMMS = 64 };

struct comm_list comms = TAILQ_HEAD_INITIALIZER(comms);
pthread_mutex_t comms_lock = PTHREAD_MUTEX_INITIALIZER;

static struct comm_list unused = TAILQ_HEAD_INITIALIZER(unused);
static int unused_count;

ncclComm_t comm_new(device_t device, bool blocks)
{
    pthread_mutex_lock(&comms_lock);
    ncclComm_t comm = unused_count > RESTING_COMMS ? TAILQ_FIRST(&unused) : NULL;
    if (comm) {
        TAILQ_REMOVE(&unused, comm, link);
        unused_count--;
    } else {
        comm = malloc(sizeof(*comm));
    }
    if (comm) {
        *comm = (struct ncclComm){MAGIC, COMM_MAKING, .blocks = blocks, .device = device};
        TAILQ_INSERT_TAIL(&comms, comm, link);
    }
    pthread_mutex_unlock(&comms_lock);
    return comm;
}

void comm_forget_failure(ncclComm_t comm)
{
    free(comm->failure.message);
    comm->failure = (failure_t){ncclSuccess};
}

void comm_recycle(ncclComm_t comm)
{
    comm->state = COMM_UNUSED;
    comm_forget_failure(comm);
    TAILQ_REMOVE(&comms, comm, link);
    TAILQ_INSERT_TAIL(&unused, comm, link);
    unused_count++;
}

bool comm_move(ncclComm_t comm, unsigned from, comm_state_t to)
{
    pthread_mutex_lock(&comms_lock);
    bool moves = comm_is(comm, from);
    if (moves)
        comm->state = to;
    pthread_mutex_unlock(&comms_lock);
    return moves;
}

/* ---- Checks ---- */

ncclResult_t comm_check(const char *function, ncclComm_t comm, unsigned states)
{
    static const char *const explanations[] = {
        [COMM_MAKING] = "is still being made; end its group, or poll ncclCommGetAsyncError",
        [COMM_CREATION_FAILED] = "could not be made; ncclCommGetAsyncError tells why",
        [COMM_FINALIZED] = "has been finalized",
        [COMM_REVOKED] = "has been revoked"};
    if (!comm)
        return error_refuse("%s: the communicator is NULL", function);
    if (comm->magic != MAGIC)
        return error_refuse("%s: %p is not a communicator of Tutti's", function, (void *)comm);
    comm_state_t state = comm->state;
    if (STATE_BIT(state) & states)
        return ncclSuccess;
    if (!(STATE_BIT(state) & WITH_HANDLE))
        return error_refuse("%s: the communicator has been destroyed or aborted", function);
    return error_set(ncclInvalidUsage, "%s: the communicator %s", function, explanations[state]);
}

ncclResult_t comm_check_idle(const char *function, ncclComm_t comm, unsigned states)
{
    ncclResult_t result = comm_check(function, comm, states);
    if (result != ncclSuccess || comm->backlog == 0)
        return result;
    return error_set(ncclInvalidUsage,
                     "%s: the communicator's last operation is still in progress; wait until "
                     "ncclCommGetAsyncError gives something else than ncclInProgress",
                     function);
}

ncclResult_t comm_enter(const char *function, ncclComm_t comm, unsigned states)
{
    comm->users++;
    ncclResult_t result = comm_check(function, comm, states);
    if (result != ncclSuccess)
        comm_leave(comm);
    return result;
}

/* ---- Questions ---- */

static ncclResult_t check_question(const char *function, ncclComm_t comm, const int *answer)
{
    if (!answer)
        return error_refuse("%s: the place for the answer is NULL", function);
    return comm_check(function, comm, WITH_TEAM);
}

NCCL_FUNCTION(ncclResult_t, CommCount, ncclComm_t comm, int *count)
{
    ncclResult_t result = check_question("ncclCommCount", comm, count);
    if (result == ncclSuccess)
        *count = comm->size;
    return result;
}

NCCL_FUNCTION(ncclResult_t, CommUserRank, ncclComm_t comm, int *rank)
{
    ncclResult_t result = check_question("ncclCommUserRank", comm, rank);
    if (result == ncclSuccess)
        *rank = comm->rank;
    return result;
}

NCCL_FUNCTION(ncclResult_t, CommCuDevice, ncclComm_t comm, int *device)
{
    ncclResult_t result = check_question("ncclCommCuDevice", comm, device);
    if (result == ncclSuccess)
        *device = comm->device.index;
    return result;
}
