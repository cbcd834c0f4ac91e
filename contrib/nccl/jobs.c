#include "jobs.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "errors.h"

/* NCCL has no timeouts, and it too connects at the first call that needs a connection. */
#define DEFAULTS "TIMEOUT=never\nCUDA_CONNECT=lazy"

_Static_assert(sizeof(ncclUniqueId) == sizeof(tutti_ticket_t), "a unique id is a ticket");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, job) jobs = TAILQ_HEAD_INITIALIZER(jobs); /* the oldest first */

job_t *job_adopt(tutti_team_t *root, int device)
{
    job_t *job = malloc(sizeof(*job));
    if (!job) {
        tutti_team_destroy(root);
        return NULL;
    }
    *job = (job_t){.root = root, .device = device, .references = 1};
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&jobs, job, link);
    pthread_mutex_unlock(&lock);
    return job;
}

job_t *job_retain(job_t *job)
{
    pthread_mutex_lock(&lock);
    job->references++;
    pthread_mutex_unlock(&lock);
    return job;
}

void job_release(job_t *job)
{
    pthread_mutex_lock(&lock);
    bool is_last = --job->references == 0;
    if (is_last)
        TAILQ_REMOVE(&jobs, job, link);
    pthread_mutex_unlock(&lock);
    if (!is_last)
        return;
    tutti_team_destroy(job->root);
    free(job);
}

/* The jobs that could hold a communicator of that size on that device. Returns their number. */
static int retain_candidates(int size, int device, job_t **candidates, tutti_team_t **roots)
{
    int count = 0;
    job_t *job;
    pthread_mutex_lock(&lock);
    TAILQ_FOREACH (job, &jobs, link)
        if (count < TUTTI_MAX_PARENTS && job->device == device && tutti_size(job->root) >= size &&
            tutti_team_status(job->root) == TUTTI_OK) {
            job->references++;
            candidates[count] = job;
            roots[count++] = job->root;
        }
    pthread_mutex_unlock(&lock);
    return count;
}

static tutti_ticket_t ticket_of(const ncclUniqueId *id)
{
    tutti_ticket_t ticket;
    memcpy(&ticket, id, sizeof(ticket));
    return ticket;
}

ncclResult_t job_meet(const char *function, const ncclUniqueId *id, int rank, int size, int device,
                      job_t **job, tutti_team_t **team)
{
    job_t *candidates[TUTTI_MAX_PARENTS];
    tutti_team_t *roots[TUTTI_MAX_PARENTS];
    int count = retain_candidates(size, device, candidates, roots);
    int chosen = -1;
    tutti_ticket_t ticket = ticket_of(id);
    tutti_status_t status = tutti_init(TUTTI_OPTIONS(.rank = rank, .size = size, .ticket = &ticket,
                                                     .defaults = DEFAULTS, .parents = roots,
                                                     .parent_count = count, .parent = &chosen),
                                       team);
    ncclResult_t result = error_from_tutti(function, status);
    for (int i = 0; i < count; i++)
        if (i == chosen)
            *job = candidates[i];
        else
            job_release(candidates[i]);
    if (result != ncclSuccess || chosen >= 0)
        return result;
    /* The world of a new job becomes its root, so the communicator gets a copy. */
    *job = job_adopt(*team, device);
    *team = NULL;
    if (!*job)
        return error_no_memory(function);
    return error_from_tutti(function, tutti_team_split((*job)->root, 0, 0, team, NULL));
}

tutti_status_t job_enter(const ncclUniqueId *id, tutti_team_t **grown)
{
    tutti_ticket_t ticket = ticket_of(id);
    return tutti_init(TUTTI_OPTIONS(.ticket = &ticket, .defaults = DEFAULTS), grown);
}
