/* The hierarchy. It cuts a team into domains, and runs a call as nested calls within and across
 * them. A domain's sub-team may use this library again, which gives the further levels. */
#ifndef TEAM_LIB_HIER_HIER_H
#define TEAM_LIB_HIER_HIER_H

#include "coll/subgroups.h"
#include "plan/hierarchy.h"

enum { STAGES = 4, MAX_CANDIDATES = 96 };

typedef struct {
    char *base;
    size_t bytes;
    bool shared;
} scratch_t;

/* The offers for one shape of team, which take longer to work out than all else in making it. */
typedef struct {
    int size, domains;
    bool one_host;
    int count;
    tutti_candidate_t list[MAX_CANDIDATES];
} candidates_t;

typedef struct {
    scratch_t spare;
    candidates_t candidates[2];
} hier_job_t;

/* False for lack of memory. */
bool candidates_make(candidates_t *candidates, const tutti_group_t *group, const layout_t *layout);

/* A fragment on its way through the stages. */
typedef struct {
    size_t start; /* its first element in the vector, or in each block */
    char *areas[2];
    size_t *counts, *offsets; /* for the nested call in flight */
    tutti_request_t *request;
} fragment_t;

typedef struct hier_team hier_team_t;

/* Does some local work, and posts at most one nested call. */
typedef tutti_status_t stage_t(hier_team_t *team, fragment_t *fragment);

typedef struct {
    /* Sets `slice`, `fragments` and `area_bytes`. */
    void (*cut)(hier_team_t *team);
    stage_t *stages[STAGES];
} schedule_t;

extern const schedule_t barrier_schedule, broadcast_schedule, allreduce_schedule, reduce_schedule,
    allgather_schedule, reduce_scatter_schedule, alltoall_schedule;

struct hier_team {
    hier_job_t *job;
    const tutti_group_t *group;
    layout_t layout;
    subgroups_t subgroups; /* made by the first call that needs them */

    /* The call in progress. */
    tutti_task_t *task;
    const tutti_args_t *call;
    const schedule_t *schedule;
    tutti_args_t accumulator; /* the type, op and element size of nested reductions */
    bool widens;              /* input must be turned into accumulators first */
    size_t slice, fragments, area_bytes;
    size_t turn; /* the next: stage turn % STAGES of fragment turn / STAGES - stage */
    bool running;
    scratch_t scratch;
    fragment_t slots[STAGES];
    tutti_request_t **messages; /* alltoallv: the large blocks */
    int message_count;
    char *saved_input;
};

extern const tutti_services_t *hier_services;

/* ---- pipeline.c ---- */

tutti_status_t pipeline_start(tutti_task_t *task);
tutti_status_t pipeline_test(tutti_task_t *task);
void pipeline_cancel(tutti_task_t *task);
void scratch_free(scratch_t *scratch);

/* Cuts `length` elements into equal slices, so that `copies` of one fit a fragment. */
void pipeline_cut(hier_team_t *team, size_t length, size_t copies);

/* A reduction counts accumulators, and any other call bytes. */
tutti_status_t pipeline_post(hier_team_t *team, fragment_t *fragment, level_t level,
                             tutti_collective_t collective, tutti_buffer_t src, tutti_buffer_t dst,
                             int root);

/* ---- partials.c ---- */

void accumulators_choose(hier_team_t *team);
/* Input into accumulators, and the finished accumulators into the result. Either may be a plain
 * copy. */
void accumulators_widen(const hier_team_t *team, char *to, const char *from, size_t count);
void accumulators_finish(const hier_team_t *team, char *to, const char *from, size_t count);

/* ---- alltoall.c ---- */

/* The bytes in which alltoallv sends a block's size, and the block too if it fits. */
enum { ALLTOALLV_CELL = 128 };

/* Posts the blocks that do not. */
tutti_status_t alltoallv_post_large(hier_team_t *team);

#endif
