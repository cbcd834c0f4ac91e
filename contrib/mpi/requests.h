/* The requests of served calls. The program gets a placeholder: a persistent request of the MPI's
 * that is never started. So its handle works in Fortran too, and the MPI passes over it in an
 * array. */
#ifndef MPI_REQUESTS_H
#define MPI_REQUESTS_H

#include "operation.h"

typedef struct request request_t;

/* Started, and not yet completed by the program. */
extern atomic_size_t active_requests;

ALWAYS_INLINE bool layer_is_idle(void)
{
    return atomic_load_explicit(&active_requests, memory_order_relaxed) == 0;
}

/* For a non-blocking or persistent call. It may return NOT_SERVED. */
int request_make(const call_t *call, communicator_t *communicator);

bool request_is_placeholder(MPI_Request handle);
/* NULL unless the handle is that of an active request of the layer's. */
request_t *request_if_active(MPI_Request handle);
bool request_has_ended(const request_t *request);
void request_wait(request_t *request);

/* Once it has ended. The first call delivers the result or raises the error, and all return its
 * code. */
int request_outcome(request_t *request);
/* After that. It sets the handle to MPI_REQUEST_NULL, unless it is persistent. */
void request_complete(request_t *request, MPI_Request *handle);

void requests_close(void);

/* ---- completion.c ---- */

/* MPI_Wait for a request of the MPI's own. */
int wait_for_mpi(MPI_Request *handle, MPI_Status *status);

static inline MPI_Status *status_at(MPI_Status *statuses, int index)
{
    return statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : &statuses[index];
}

#endif
