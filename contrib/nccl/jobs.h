/* The jobs of this process. A job has the threads, connections and shared memory, so a communicator
 * starts a new job only if its ranks have none in common. */
#ifndef NCCL_JOBS_H
#define NCCL_JOBS_H

#include <sys/queue.h>

#include "drop_in.h"

/* One rank of a job. Its root is a team without calls, from which communicators' teams are made. */
typedef struct job {
    TAILQ_ENTRY(job) link;
    tutti_team_t *root;
    int device;
    int references;
} job_t;

/* These expect the rank's device to be current. A job that they give comes with a reference. */

/* Makes the team of the ranks that have that id. *job may be set after an error too. */
ncclResult_t job_meet(const char *function, const ncclUniqueId *id, int rank, int size, int device,
                      job_t **job, tutti_team_t **team);
/* Waits to be admitted by the team whose ticket the id is. */
tutti_status_t job_enter(const ncclUniqueId *id, tutti_team_t **grown);
/* Takes over the root, which it destroys if it returns NULL for lack of memory. */
job_t *job_adopt(tutti_team_t *root, int device);

job_t *job_retain(job_t *job);
/* The last one leaves the job, which may wait for what this rank has sent to arrive. */
void job_release(job_t *job);

#endif
