/* What the GPUs of a team's ranks allow, judged from the team info that the ranks exchange. */
#ifndef COLL_PLACEMENT_H
#define COLL_PLACEMENT_H

#include "tutti_team_lib.h"

typedef struct {
    tutti_gpu_t gpu;
    uint64_t process, gpu_id;
} placement_team_info_t;

_Static_assert(sizeof(placement_team_info_t) <= sizeof(tutti_team_info_t),
               "a library's team info begins with it");

static inline placement_team_info_t placement_own(const tutti_job_t *job, uint64_t process)
{
    return (placement_team_info_t){job->gpu, process, job->gpu_id};
}

/* Ranks with different values of GPU_ID count as processes on different GPUs, with NVLink. */
typedef struct {
    bool reachable; /* each rank can map the memory of all others of its host */
    /* And that needs no test, since it does not cross PCIe, where ACS or an IOMMU can break it. */
    bool trusted;
    bool separate;    /* each has a GPU of its own */
    bool full_nvlink; /* any two of a host are linked, directly or through a switch */
    bool has_slices;  /* a host has ranks on several MIG slices, which NCCL takes for one GPU */
    bool one_process; /* the ranks are threads of one process */

    /* What is really so, whatever GPU_ID says. */
    int sharers;       /* the most ranks on one GPU */
    int threads;       /* the most ranks of one process on one GPU */
    bool has_threads;  /* some ranks are threads of one process */
    bool time_sliced;  /* a GPU runs ranks of several processes, and so one of them at a time */
    bool lacks_queues; /* those threads have too few hardware queues for own kernels */
} placement_info_t;

/* For two ranks of one host; see `trusted`. */
bool placement_trusts(const tutti_gpu_t *a, const tutti_gpu_t *b);

/* False for lack of memory. */
bool placement_judge(const tutti_group_t *group, const tutti_team_info_t *infos,
                     placement_info_t *info);

/* The scores of the algorithms for CUDA memory, together because only their order matters. Plans
 * and the hierarchy lie between PLACEMENT_LAST_RESORT and PLACEMENT_GOOD. */
enum {
    PLACEMENT_IF_FORCED = 1,
    PLACEMENT_LAST_RESORT,
    PLACEMENT_GOOD = 40,
    PLACEMENT_BETTER = 45,
    PLACEMENT_NCCL = 50,
    PLACEMENT_BEST = 60
};

typedef struct {
    int staged, leader, nccl;
    int small_kernels, kernels; /* Tutti's own: for small and middle sizes, and for all calls */
} placement_scores_t;

placement_scores_t placement_scores(const placement_info_t *info, const tutti_group_t *group);

#endif
