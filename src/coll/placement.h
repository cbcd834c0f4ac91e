/* What the GPUs of a team's ranks allow, judged from the team info that the ranks exchange. */
#ifndef COLL_PLACEMENT_H
#define COLL_PLACEMENT_H

#include "tutti_team_lib.h"

typedef struct {
    tutti_gpu_t gpu;
    uint64_t process;
} placement_team_info_t;

_Static_assert(sizeof(placement_team_info_t) <= sizeof(tutti_team_info_t),
               "it travels as a library's team info");

typedef struct {
    bool reachable;   /* each rank can map the memory of all others of its host */
    bool separate;    /* each has a GPU of its own */
    bool has_nvlink;  /* every GPU has */
    bool one_process; /* the ranks are threads of one process */
} placement_info_t;

/* False for lack of memory. */
bool placement_judge(const tutti_group_t *group, const tutti_team_info_t *infos,
                     placement_info_t *info);

/* The scores of the algorithms for CUDA memory, together because only their order matters. */
typedef struct {
    int staged, leader, flags, nccl;
} placement_scores_t;

placement_scores_t placement_scores(const placement_info_t *info, bool one_host);

#endif
