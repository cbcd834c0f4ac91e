/* The process's Tutti job, which lasts from MPI_Init to MPI_Finalize. */
#ifndef MPI_JOB_H
#define MPI_JOB_H

#include "layer.h"

typedef struct {
    tutti_team_t *world;  /* NULL while nothing is served */
    MPI_Comm self;        /* the layer's own, on which errors return */
    MPI_Comm silent;      /* of all ranks, for start-up; it carries no point-to-point message */
    bool is_threaded;     /* MPI_THREAD_MULTIPLE */
    bool any_is_threaded; /* on some rank */
    bool has_cuda;        /* this rank has the driver */
    bool all_have_cuda;   /* and on every rank Tutti can use it */
    atomic_bool is_exiting;
    atomic_int calls_before_poll;
} job_t;

extern job_t job;

/* ---- polling.c ---- */

/* Lets the MPI move its own traffic. */
void job_poll_mpi(void);

/* The slow part of job_pace_polls. */
void job_poll_and_pace(void);

/* Polls the MPI now and then as served calls complete. A rank that never has to wait in one would
 * otherwise leave the MPI's own traffic standing. Threads may lose each other's counts. */
ALWAYS_INLINE void job_pace_polls(void)
{
    int calls = atomic_load_explicit(&job.calls_before_poll, memory_order_relaxed);
    if (calls > 0)
        atomic_store_explicit(&job.calls_before_poll, calls - 1, memory_order_relaxed);
    else
        job_poll_and_pace();
}

/* One turn of a loop that waits for something other than a Tutti request. `turns` begins at 0. */
void job_wait_turn(unsigned *turns);

#endif
