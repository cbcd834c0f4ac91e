/* A collective call, from its checked arguments to its result in the program's buffer.
 *
 * A reduction that only MPI can compute has two ways. A blocking one gives Tutti a reducer, which
 * runs with Tutti's lock held, in whichever of the program's threads advances the call. The others,
 * and a user's op in a program of threads, are *deferred*: Tutti only brings each rank the vectors
 * that it needs, and the thread that completes the call reduces them. So a user's op never runs on
 * another thread nor holds one up, and no peer of a non-blocking call waits for this rank to run
 * it. */
#ifndef MPI_OPERATION_H
#define MPI_OPERATION_H

#include "communicator.h"
#include "holds.h"
#include "operand.h"
#include "reduction.h"

typedef enum {
    OPERATION_IDLE,   /* not started, or its result has been delivered */
    OPERATION_QUEUED, /* it waits for its turn */
    OPERATION_POSTED, /* it has a request of Tutti's */
    OPERATION_REFUSED
} operation_state_t;

/* It must not be moved. */
typedef struct {
    turn_t turn;
    const char *function;
    collective_t collective;
    form_t form;
    int root;
    communicator_t *communicator;
    channel_t *channel; /* the communicator's, unless the call is persistent */
    operand_t send, recv;
    bool keeps_recv; /* it is the root's own block of a scatter in place, which may be read-only */
    reduction_t reduction;

    bool is_deferred;
    view_t vectors; /* what a deferred reduction receives */

    hold_t **holds;
    size_t hold_count;

    _Atomic operation_state_t state;
    atomic_bool has_ended; /* Tutti has called back */
    tutti_status_t status; /* that the callback gave */
    tutti_team_t *team;    /* of a blocking call's turn */
    tutti_request_t *request;
    int refusal; /* the error class of OPERATION_REFUSED */
    char *why;   /* and its message */
} operation_t;

/* ---- arguments.c ---- */

/* It may return NOT_SERVED. Close the operation whatever it returns. */
int operation_open(operation_t *operation, const call_t *call, communicator_t *communicator);
void operation_close(operation_t *operation);

/* ---- operation.c ---- */

/* For what Tutti has returned from a blocking call. It may return NOT_SERVED. */
int operation_judge(tutti_status_t status);

/* A blocking call. It may return NOT_SERVED. */
int operation_run(operation_t *operation);

int operation_start(operation_t *operation);
bool operation_has_ended(const operation_t *operation);
void operation_wait(operation_t *operation);
/* Once it has ended: brings the result to the program's buffer. */
int operation_deliver(operation_t *operation);

#endif
