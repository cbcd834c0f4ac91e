/* The shared-memory team library: algorithms of its own on a control segment for each team, and a
 * transport over queues between pairs of ranks for everything else. */
#ifndef TEAM_LIB_SHM_SHM_H
#define TEAM_LIB_SHM_SHM_H

#include "team_lib/shm/staging.h"
#include "team_lib/shm/ways.h"
#include "transport/shm_queue.h"

typedef enum {
    SHM_INLINE, /* one step, with the data in the cell if it fits */
    SHM_SHARE,  /* each rank reads what it needs from all the others */
    SHM_SLICES  /* each rank reduces one slice, and the others read the result */
} shm_algorithm_t;

/* clang-format off */
#define INLINE_COLLECTIVES(EACH)                                                    \
    EACH(BARRIER) EACH(BROADCAST) EACH(ALLREDUCE) EACH(REDUCE) EACH(REDUCE_SCATTER) \
    EACH(ALLGATHER) EACH(ALLTOALL) EACH(GATHER) EACH(SCATTER)
/* clang-format on */

/* No call of `inline` is this large. */
#define INLINE_BYTES (16 * KIB)

/* No rank stages more at one step. */
#define MAX_AREA_BYTES MIB

/* What a team has agreed on, for the size of its steps. */
typedef struct {
    size_t area_bytes; /* that a rank should stage at one step */
    bool oversubscribed;
} step_sizes_t;

/* A rank's work, for the debug log. */
typedef struct {
    uint64_t cells;             /* read */
    uint64_t bytes;             /* copied or reduced */
    uint64_t streamed, fetched; /* of those: into staging past the caches, and by the kernel */
    uint64_t fallbacks;         /* small calls that took a pooled ring */
} shm_traffic_t;

typedef struct {
    const tutti_job_t *job;
    shm_queue_t queue;
    tutti_transport_t transport;
    segment_owner_t segments;
    unsigned polls; /* since a retired region was last looked at */
    staging_pool_t pool;
    size_t area_bytes;      /* that suits this rank's caches */
    size_t uncached_bytes;  /* from here on, the buffers of a call cannot stay in the cache */
    char *bounce;           /* for a result that is copied to its place; MAX_AREA_BYTES */
    bool has_lacked_memory; /* for a team, and has warned of it */
    shm_traffic_t traffic;  /* of the teams that are closed */
} shm_job_t;

/* Where each rank's data for the current step lies, and its scale: the input of a local reduce. */
typedef struct {
    const void **sources;
    tutti_scale_t *scales;
} shm_operands_t;

typedef struct {
    segment_t segment;
    bool has_segment; /* else the team's calls run as plans, over the transport */
    shm_job_t *job;
    shm_traffic_t traffic;
    step_sizes_t sizes;
    ways_t ways;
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
