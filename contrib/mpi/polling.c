/* Keeps the MPI and Tutti advancing while the program is in the other. */
#include <sched.h>

#include "job.h"

/* About 50 us of polling, after which another thread may need the core more. */
enum { TURNS_BEFORE_YIELD = 256 };

/* The time between polls while served calls follow each other. A poll takes about 50 ns, and so
 * under 1% of this. */
#define POLL_SECONDS 10e-6
enum { MAX_SKIPPED = 31 };

/* MPICH's probe moves nothing on a communicator of one rank. The MPI may call back into the layer
 * from there, as its file I/O does. */
void job_poll_mpi(void)
{
    static _Thread_local bool is_polling;
    int flag;
    if (is_polling)
        return;
    is_polling = true;
    PMPI_Iprobe(MPI_ANY_SOURCE, 0, job.silent, &flag, MPI_STATUS_IGNORE);
    is_polling = false;
}

/* Skips as many calls as have lately fitted into POLL_SECONDS. */
void job_poll_and_pace(void)
{
    static _Atomic double polled_at;
    static atomic_int skipped;
    job_poll_mpi();
    double now = PMPI_Wtime();
    double calls = (skipped + 1) * POLL_SECONDS / (now - polled_at);
    polled_at = now;
    job.calls_before_poll = skipped = calls >= 0 && calls < MAX_SKIPPED ? (int)calls : MAX_SKIPPED;
}

void job_wait_turn(unsigned *turns)
{
    if (*turns < TURNS_BEFORE_YIELD)
        ++*turns;
    else
        sched_yield();
    tutti_progress(job.world);
}
