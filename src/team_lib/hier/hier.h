/* The hierarchy. It cuts a team into domains, and runs a call as nested calls within and across
 * them. A domain's sub-team may use this library again, which gives the further levels.
 *
 * A call is cut into fragments, and each fragment passes through the stages of the collective's
 * schedule (vectors.c, alltoall.c and the files for blocks). pipeline.c says in which order. */
#ifndef TEAM_LIB_HIER_HIER_H
#define TEAM_LIB_HIER_HIER_H

#include "coll/fragments.h"
#include "coll/subgroups.h"
#include "coll/traits.h"
#include "plan/hierarchy.h"
#include "utils/assertion.h"

enum { STAGES = 4 };

extern const tutti_services_t *hier_services;

typedef struct hier_pool hier_pool_t;
typedef struct hier_candidates hier_candidates_t;
typedef struct hier_task hier_task_t;

typedef struct {
    hier_pool_t *pool;             /* the job's */
    hier_candidates_t *candidates; /* likewise */
    const tutti_group_t *group;
    layout_t layout;
    subgroups_t subgroups; /* each is made by the first task that needs it */
} hier_team_t;

/* A pipeline slot, which holds a fragment from its first stage to its last. */
typedef struct {
    size_t start;             /* the fragment's first element in the vector, or in each block */
    char *areas[2];           /* scratch, in the call's kind of memory */
    size_t *counts, *offsets; /* for the nested call, on the host */
    tutti_request_t *request; /* the nested call in flight */
} fragment_t;

/* Submits some local work, and asks for at most one nested call. */
typedef tutti_status_t stage_t(hier_task_t *task, fragment_t *fragment);

typedef struct {
    /* Sets the task's `fragments` and `area_bytes`, and `extra_bytes` if it needs any. */
    void (*cut)(hier_task_t *task);
    stage_t *stages[STAGES]; /* any may be NULL */
    /* Polled before the first stage, for as long as it returns TUTTI_IN_PROGRESS. May be NULL. */
    tutti_status_t (*prepare)(hier_task_t *task);
    bool sends_messages; /* on the sub-team of all ranks */
} schedule_t;

extern const schedule_t barrier_schedule, broadcast_schedule, allreduce_schedule, reduce_schedule,
    allgather_schedule, reduce_scatter_schedule, split_allgather_schedule,
    split_reduce_scatter_schedule, gather_schedule, scatter_schedule, alltoall_schedule,
    alltoallv_schedule;

/* A task's dealings with the executor of its memory. */
typedef struct {
    const tutti_executor_ops_t *executor;
    void *stream;
    int device;        /* -1 if the executor has none */
    void *event;       /* stays with the task in the pool */
    bool submitted;    /* the current stage has given the executor work */
    bool in_flight;    /* `event` has been recorded, and not seen to be reached */
    const char *error; /* the first of the current stage */
} local_work_t;

typedef enum { MAKING_SUB_TEAMS, PREPARING, TAKING_TURNS, DRAINING } hier_state_t;

/* All that a running call has. */
struct hier_task {
    tutti_task_t *base;
    const tutti_args_t *args;
    const tutti_group_t *group;
    const layout_t *layout;
    const schedule_t *schedule;
    reduction_spec_t spec; /* nested reductions work on its wire elements, the accumulators */
    int rails;             /* that the algorithm uses */
    fragments_t fragments;
    size_t area_bytes;  /* of each area of each pipeline slot */
    size_t extra_bytes; /* of host memory for the schedule's own use, which it finds at `extra` */
    void *extra;

    hier_state_t state;
    bool cancelled;
    size_t turn; /* the next: stage turn % STAGES of fragment turn / STAGES - stage */
    fragment_t slots[STAGES];
    level_t across;            /* the sub-team on which the fragment of this turn crosses */
    tutti_team_t *nested_team; /* set while `nested` waits to be posted */
    tutti_args_t nested;
    local_work_t local;

    tutti_request_t **messages; /* nested sends and receives in flight */
    int message_count;
    size_t saved_bytes; /* how much of its input an alltoallv in place has copied */
};

/* ---- pipeline.c ---- */

tutti_status_t pipeline_init(tutti_task_t *base);
tutti_status_t pipeline_progress(tutti_task_t *base);
void pipeline_cancel(tutti_task_t *base);
void pipeline_finalize(tutti_task_t *base);

/* ---- schedule.c ---- */

/* Cuts `length` elements into slices, so that `copies` of one fill an area. */
void schedule_cut(hier_task_t *task, size_t length, size_t copies);

/* The most that one rail carries of that many elements. */
static inline size_t schedule_rail_length(const hier_task_t *task, size_t length)
{
    return round_up(divide_up(length, (size_t)task->rails), task->spec.granule);
}

/* Asks for the stage's nested call. A reduction counts accumulators, and any other call bytes. The
 * buffers that this rank has no use for are ignored. Returns TUTTI_OK, for the stage to return. */
tutti_status_t schedule_nest(hier_task_t *task, level_t level, tutti_collective_t collective,
                             tutti_buffer_t src, tutti_buffer_t dst, int root);

typedef struct {
    int domain, local;
    bool is_indirect; /* this rank's domain has the root, and the root is not its leader */
} root_t;

root_t schedule_root(const hier_task_t *task);

/* ---- local.c ---- */

/* Makes the call's device current, if it has one. Returns NULL or what went wrong. */
const char *local_enter(const local_work_t *local);
void local_leave(const local_work_t *local);

/* A stage runs between these two, and the second reports the errors of its local work. */
tutti_status_t local_begin(hier_task_t *task);
tutti_status_t local_end(hier_task_t *task);
/* TUTTI_IN_PROGRESS until the executor has done all that was submitted. */
tutti_status_t local_test(hier_task_t *task);
/* After a failure: waits a moment for all work on the stream, which cannot be taken back. */
void local_drain(hier_task_t *task);

void local_copy(hier_task_t *task, char *to, const char *from, size_t bytes);
void local_clear(hier_task_t *task, char *bytes, size_t count);
/* Input into accumulators, and complete accumulators into the result. Either may be a mere copy. */
void local_widen(hier_task_t *task, char *to, const char *from, size_t count);
void local_finish(hier_task_t *task, char *to, const char *from, size_t count);

/* What combines the accumulators where the spec's wire_op is TUTTI_CUSTOM. */
const tutti_reducer_t *local_reducer(const hier_task_t *task);

/* ---- pool.c ---- */

/* Both return NULL for lack of memory. A task comes with its executor and no requests. */
hier_pool_t *pool_new(void);
hier_task_t *pool_take(hier_pool_t *pool, const tutti_task_t *base);
/* These return NULL or what went wrong. The first readies the task for the stream and device of its
 * call. The others provide memory, which is the task's until it is put back. */
const char *pool_bind(hier_task_t *task);
const char *pool_host_scratch(hier_task_t *task, size_t bytes, char **scratch);
const char *pool_areas(hier_task_t *task, size_t bytes, char **areas);
void pool_put(hier_task_t *task);
/* For a task that has failed. The device, or the kernel of a peer that has not heard of the
 * failure, may still write to its areas, so no other call gets them while the job lasts. */
void pool_quarantine(hier_task_t *task);
void pool_free(hier_pool_t *pool);

/* ---- candidates.c ---- */

/* A cache, for free() to end. NULL for lack of memory. */
hier_candidates_t *candidates_new(void);
/* Adds the team's candidates. False for lack of memory. */
bool candidates_add(const hier_team_t *team);

#endif
