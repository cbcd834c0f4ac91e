/* The shared-memory team library: algorithms of its own on a control segment for each team, and a
 * transport over queues between pairs of ranks for everything else. */
#ifndef TEAM_LIB_SHM_SHM_H
#define TEAM_LIB_SHM_SHM_H

#include "team_lib/shm/copy.h"
#include "team_lib/shm/staging.h"
#include "transport/shm_queue.h"

typedef enum {
    SHM_INLINE, /* one step, with the data in the cell if it fits */
    SHM_SHARE,  /* each rank reads what it needs from all the others */
    SHM_SLICES  /* each rank reduces one slice, and the others read the result */
} shm_algorithm_t;

/* Below this, copying is cheaper than waiting for the readers to let go of the caller's buffer. */
#define SHM_EXPOSE_BYTES (2 * KIB)

/* A rank's work, for the debug log. */
typedef struct {
    uint64_t cells; /* read */
    uint64_t bytes; /* copied or reduced */
} shm_traffic_t;

typedef struct {
    const tutti_job_t *job;
    shm_queue_t queue;
    tutti_transport_t transport;
    segment_owner_t segments;
    unsigned polls; /* since a retired region was last looked at */
    staging_pool_t pool;
    copy_tuner_t tuner;
    size_t uncached_bytes; /* from here on, the buffers of a call cannot stay in the cache */
    char *bounce;          /* for a reduction on its way past the caches; MAX_AREA_BYTES */
    shm_traffic_t traffic; /* of the teams that are closed */
} shm_job_t;

/* Where each rank's data for the current step lies, and its scale: the input of a local reduce. */
typedef struct {
    const void **sources;
    double *scales;
} shm_operands_t;

typedef struct {
    segment_t segment;
    bool has_segment; /* else the team's calls run as plans, over the transport */
    shm_job_t *job;
    shm_traffic_t traffic;
    staging_t staging;
    shm_operands_t operands[TUTTI_MAX_SLOTS]; /* by task slot */
} shm_team_t;

/* Each keeps the state of its call in the task's room. `cancel` follows segment_fail. */
tutti_status_t inline_post(tutti_task_t *task);
tutti_status_t inline_progress(tutti_task_t *task);
void inline_cancel(tutti_task_t *task);

tutti_status_t exchange_post(tutti_task_t *task);
tutti_status_t exchange_progress(tutti_task_t *task);
void exchange_cancel(tutti_task_t *task);

#endif
