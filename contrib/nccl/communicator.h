/* A communicator, and who may use it when.
 *
 *   MAKING           the program has its handle, and its team is not there yet
 *   CREATION_FAILED  the program can only ask why, and destroy or abort it
 *   READY
 *   FINALIZED        it takes no more calls, and can only be destroyed or aborted
 *   REVOKED          it takes no more calls, but can be split, shrunk and grown
 *   ENDING           its destroy or abort has begun
 *   UNUSED           its memory waits to become another communicator
 *
 * ncclCommAbort may come from any thread at any time. So the memory is never freed, and whoever
 * uses the team first counts in `users` and then looks at the state, while the end sets the state
 * first and then waits for the users. A call counts for as long as it is in flight. */
#ifndef NCCL_COMMUNICATOR_H
#define NCCL_COMMUNICATOR_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "driver.h"
#include "jobs.h"

typedef enum {
    COMM_UNUSED,
    COMM_MAKING,
    COMM_CREATION_FAILED,
    COMM_READY,
    COMM_FINALIZED,
    COMM_REVOKED,
    COMM_ENDING
} comm_state_t;

#define STATE_BIT(state) (1U << (state))
#define WITH_TEAM (STATE_BIT(COMM_READY) | STATE_BIT(COMM_FINALIZED) | STATE_BIT(COMM_REVOKED))
#define AS_PARENT (STATE_BIT(COMM_READY) | STATE_BIT(COMM_REVOKED))
#define WITH_HANDLE (WITH_TEAM | STATE_BIT(COMM_MAKING) | STATE_BIT(COMM_CREATION_FAILED))

/* With comms_lock. */
typedef struct {
    ncclResult_t result;
    char *message; /* NULL for lack of memory */
    double noticed_at;
    bool is_printed, is_heard;
    bool is_awaited; /* as the end of something in the background, for which the program polls */
    bool is_refusal; /* of something in the background, which has left the team usable */
} failure_t;

struct ncclComm {
    uint64_t magic;
    _Atomic comm_state_t state; /* changes with comms_lock */
    atomic_int users;
    atomic_int backlog; /* what it has in a group that runs in the background */
    bool blocks;
    device_t device;

    /* Set before it is READY. */
    job_t *job;
    tutti_team_t *team;
    int rank, size;

    atomic_bool has_graphs;   /* a call on it has been captured */
    atomic_bool has_bad_data; /* a call has failed, and its stream has gone on */
    failure_t failure;

    struct scalars *scalars; /* of its PreMulSum ops */
    CUstream side_stream;    /* both NULL until a group needs them */
    CUevent side_event;
    TAILQ_ENTRY(ncclComm) link;
};

/* All but the UNUSED ones. */
extern TAILQ_HEAD(comm_list, ncclComm) comms;
extern pthread_mutex_t comms_lock;

/* One that is MAKING, or NULL for lack of memory. */
ncclComm_t comm_new(device_t device, bool blocks);
/* With comms_lock. */
void comm_forget_failure(ncclComm_t comm);
/* With comms_lock. For one that is ENDING and has nothing left, or was never made. */
void comm_recycle(ncclComm_t comm);

static inline bool comm_is(ncclComm_t comm, unsigned states)
{
    return STATE_BIT(comm->state) & states;
}

/* Whether the program's handle is that of a communicator in one of those states. */
ncclResult_t comm_check(const char *function, ncclComm_t comm, unsigned states);
/* The same for an entry point that must not overtake what is going on in the background. */
ncclResult_t comm_check_idle(const char *function, ncclComm_t comm, unsigned states);

/* After ncclSuccess, the caller is a user until comm_leave. */
ncclResult_t comm_enter(const char *function, ncclComm_t comm, unsigned states);

static inline void comm_leave(ncclComm_t comm)
{
    comm->users--;
}

/* Changes the state, unless it is no longer one of those. */
bool comm_move(ncclComm_t comm, unsigned from, comm_state_t to);

#endif
