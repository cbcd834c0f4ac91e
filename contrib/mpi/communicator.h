/* The communicators that are served: MPI_COMM_WORLD, and those that come from it by MPI's functions
 * for intracommunicators. Each carries an attribute with an id that all its ranks work out alike,
 * from the parent's id and the number of children that it has had. So making one sends nothing, and
 * only its first collective makes a team. */
#ifndef MPI_COMMUNICATOR_H
#define MPI_COMMUNICATOR_H

#include "channel.h"
#include "job.h"

typedef struct {
    channel_t *channel; /* from the first collective on */
    /* Whose handler gets errors: another's, once the program has freed this one. */
    _Atomic MPI_Comm comm;
    uint64_t id, children;
    const char *origin;
    atomic_int references;
} communicator_t;

extern communicator_t *world_communicator;

int communicators_open(void);
void communicators_close(void);

communicator_t *communicator_look_up(MPI_Comm comm);

/* NULL if it is not served. */
ALWAYS_INLINE communicator_t *communicator_of(MPI_Comm comm)
{
    return comm == MPI_COMM_WORLD ? world_communicator : communicator_look_up(comm);
}

/* Finds it and gives it its channel. It may return NOT_SERVED. */
int communicator_for_collective(MPI_Comm comm, communicator_t **communicator);

/* A further channel of the same ranks. This is collective on it, like making a communicator. */
channel_t *communicator_new_channel(communicator_t *communicator, const char *origin);

void communicator_release(communicator_t *communicator);

#endif
