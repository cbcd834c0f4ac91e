/* The shared-memory team library: fast paths on a control segment for each team, and a transport
 * over rings between pairs of ranks for everything else. */
#ifndef TEAM_LIB_SHM_SHM_H
#define TEAM_LIB_SHM_SHM_H

#include "team_lib/shm/segment.h"
#include "transport/shm_queue.h"

typedef enum {
    SHM_INLINE, /* one step, with the payload in the slot if it fits */
    SHM_SHARE,  /* each rank reads what it needs from all the others */
    SHM_SLICES  /* each rank reduces one slice, and the others read the result */
} shm_algorithm_t;

/* At most SHM_AREAS steps are staged at once. A team's own small reserve completes any call; a
 * larger call borrows a long ring from the job if one is free. */
enum { SHM_AREAS = 4, SHM_POOL = 4 };
#define SHM_TEAM_AREA (48 * KIB)
#define SHM_LARGEST_AREA MIB
/* Below this, copying is cheaper than waiting for the readers to let go of the caller's buffer. */
#define SHM_EXPOSE_BYTES (2 * KIB)

typedef struct {
    unsigned copies;
    int votes; /* for streaming stores, less those against */
} staging_t;

void staging_copy(staging_t *staging, char *to, const char *from, size_t bytes);

/* With streaming stores where there are any, which save reading the lines that they overwrite. */
void copy_past_caches(char *to, const char *from, size_t bytes);

static inline bool staging_streams(const staging_t *staging)
{
    return staging->votes > 0;
}

typedef struct {
    const tutti_job_t *job;
    struct {
        uint64_t slots, bytes;
    } traffic; /* read, and copied or reduced; logged at the end */
    staging_t staging;
    shm_queue_t queue;
    tutti_transport_t transport;
    size_t pooled_area, pooled_bytes;
    size_t uncached_bytes; /* from here on, the buffers of a call cannot stay in the cache */
    char *bounce;          /* for a reduction on its way past the caches; SHM_LARGEST_AREA */
    struct {
        char *base;
        size_t next;
        bool lent;
    } pool[SHM_POOL];
} shm_job_t;

/* A call in progress on the general path. */
typedef struct {
    uint64_t first_step;
    bool negotiates; /* a step before the fragments settles their size */
    bool sent_hello;
    bool exposes_src, exposes_dst; /* peers read the caller's buffers in place */
    bool stages;
    bool streams;    /* results go past the caches */
    bool reads_lent; /* it has read memory that its owner takes back on failure */
    int pooled;      /* or -1 */

    size_t ring_bytes;
    size_t piece; /* elements of a block in one fragment */
    size_t fragments;
    size_t published; /* fragments */
    size_t consumed;  /* steps after first_step */
    int next_writer;  /* how many ranks' slots of the current step have been dealt with */
    tutti_args_t args;
    int algorithm;
} exchange_t;

typedef struct {
    shm_job_t *job;
    segment_t segment;
    tutti_task_t *task;
    bool published; /* inline path */
    int arrived;
    exchange_t exchange;
    const void **sources;
    double *scales;
} shm_team_t;

extern const tutti_services_t *shm_services;

static inline char *shm_team_staging_of(const segment_t *segment, int rank, uint64_t step)
{
    return segment->pages[rank]->reserve + step % SHM_AREAS * SHM_TEAM_AREA;
}

tutti_status_t inline_start(shm_team_t *team, const tutti_args_t *call);
tutti_status_t inline_test(shm_team_t *team, const tutti_args_t *call);

tutti_status_t exchange_start(shm_team_t *team, const tutti_args_t *call);
tutti_status_t exchange_test(shm_team_t *team, const tutti_args_t *call);
void exchange_return_pooled(shm_team_t *team);

#endif
