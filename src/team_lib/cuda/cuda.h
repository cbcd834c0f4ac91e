/* What the files of the CUDA team library share.
 *
 * A task follows a schedule, which is a list of stages that run on the host. A stage talks to the
 * other ranks, by nested calls on host memory or by messages, or gives the device a step: one
 * kernel, which works through a table of reductions and copies. The task's stream order hides when
 * and on which stream the steps are launched. */
#ifndef TEAM_LIB_CUDA_CUDA_H
#define TEAM_LIB_CUDA_CUDA_H

#include <string.h>

#include "coll/fragments.h"
#include "coll/placement.h"
#include "coll/subgroups.h"
#include "coll/traits.h"
#include "memory/cuda/memory.h"
#include "memory/cuda/pool.h"
#include "memory/cuda/relay.h"
#include "team_lib/cuda/staging_limit.h"
#include "utils/assertion.h"
#include "utils/basics.h"
#include "utils/cuda/table.h"

typedef enum {
    CUDA_LEADER,    /* one rank's kernel does the work of all */
    CUDA_ONE_SHOT,  /* each rank's kernel makes its own result */
    CUDA_TWO_SHOT,  /* each reduces a slice, for all */
    CUDA_STAGED,    /* each rank takes its own data through the host */
    CUDA_COMPRESSED /* the same, and the host's call compresses it */
} cuda_algorithm_t;

typedef enum {
    SCRATCH_STAGING, /* on the device: copies of buffers that peers cannot use as they are */
    SCRATCH_PINNED,  /* on the host: what a nested call on host memory works on */
    SCRATCH_NETWORK, /* the windows that the network reads */
    SCRATCH_KINDS
} scratch_t;

/* Of the areas within a block of scratch, and of fragments and slices. It is cudaMalloc's. */
#define CUDA_ALIGNMENT ((size_t)256)

/* For a kernel that copies to or from pinned memory: this many blocks fill the bus. */
enum { BUS_BLOCKS = 64 };

typedef struct {
    const tutti_group_t *group;
    subgroups_t subgroups; /* only FLAT, for the calls on host memory */
    placement_info_t placement;
    struct arena *arena; /* NULL if the library's own kernels cannot serve the team */

    /* Only the thread that posts a collective touches `scratch` and `last_enqueued`. */
    block_t *scratch[SCRATCH_KINDS]; /* the largest so far; the team's tasks use them in turn */
    struct {
        cudaEvent_t event; /* after the last collective that went on a caller's stream */
        cudaStream_t stream;
        unsigned long long capture; /* that the event was recorded in, or 0 */
        int device;
    } last_enqueued;

    cudaStream_t streams[CUDA_MAX_DEVICES][2]; /* by priority */
} cuda_team_t;

/* ---- Stream order: how a task's steps get between the caller's earlier and later work ---- */

typedef enum {
    /* The host launches on a stream of the library's, after the caller's earlier work. */
    ORDER_BY_HOST,
    /* All steps go on the caller's stream at once, each behind a gate that the host opens when it
     * has filled in the table. The progress thread launches nothing, since its kernel could end up
     * behind the waiting stream, by way of a shared hardware queue, cudaFree or lazy loading. */
    ORDER_BY_GATES,
    /* The call is nested in one that is behind gates, and posts its steps to that one's relay. */
    ORDER_BY_RELAY
} stream_order_mode_t;

/* A task's steps use this many tables in turn, so the host is never more steps ahead. */
enum { STEP_TABLES = 3 };

typedef struct gates gates_t;

typedef struct {
    stream_order_mode_t mode;
    bool captured;
    bool shares_scratch; /* it uses the team's, and so takes turns with the team's other tasks */
    bool is_send;
    bool input_is_ready;         /* the stream was idle, and the task has no steps to wait for */
    bool has_launched;           /* the host has launched a kernel that reads the gates */
    unsigned steps, steps_taken; /* in all, and so far */
    _Atomic uint32_t *mailbox;   /* of a captured task, with its ticket */
    uint32_t ticket;
    cudaStream_t stream; /* the caller's */
    cuda_launch_t launch;
    block_t *block; /* pinned: the gates, and then the tables */
    gates_t *gates;
    table_builder_t builder; /* of the next step's table */
    cudaEvent_t event;       /* after the last work that the host has to wait for */
    bool event_is_pending;
    cudaStream_t busy_stream; /* in the event's place, if that work is all there is on the stream */
} stream_order_t;

/* ---- A task ---- */

typedef struct cuda_task cuda_task_t;
typedef struct message message_t;

/* A stage is called until it returns TUTTI_OK. The next one begins once the nested call that it
 * left in `now.nested`, if any, has ended. */
typedef tutti_status_t stage_t(cuda_task_t *task);

typedef struct {
    /* In the caller's thread: takes all memory, and declares the steps. */
    const char *(*prepare)(cuda_task_t *task);
    stage_t *stages[10]; /* ends with NULL */
} schedule_t;

extern const schedule_t delegated_schedule, leader_schedule, staged_schedule, pairs_schedule,
    host_staged_schedule;

/* One of the caller's buffers, and how other ranks reach it. */
typedef struct {
    char *base;
    size_t bytes;
    bool staged;           /* they get a copy in SCRATCH_STAGING */
    tutti_handle_t handle; /* of the buffer, or of that copy */
} view_t;

enum { PIPELINE_SLOTS = 3 };

/* The library's state for one of the core's tasks. A stream or a graph may hold on to it for longer
 * than the core does, so only the stages and `finish` may follow `core` and `args`. */
struct cuda_task {
    atomic_int references; /* the core's, the enqueuing thread's, and a graph's */
    tutti_task_t *core;
    const tutti_args_t *args;
    const tutti_group_t *group;
    cuda_team_t *team; /* NULL if the library does not serve the group */
    const schedule_t *schedule;
    int device;
    stream_order_t order;
    atomic_bool graph_is_gone;
    bool is_busy; /* it counts in cuda_note_busy until it is destroyed */

    view_t src, dst;
    block_t *scratch[SCRATCH_KINDS];
    char *memory;        /* the schedule's own, on the host */
    void **mapped;       /* peers' buffers; within `memory` */
    message_t *messages; /* of an exchange; likewise */
    int message_count;
    char *host_copy; /* of both buffers, for a peer of an exchange that has host memory */
    size_t packings; /* the rounds of an exchange that begin by filling slots */
    fragments_t fragments;
    relay_t *relay; /* that its step runs, if it delegates behind gates */

    /* This starts from zero at each replay of a graph. */
    struct {
        bool is_busy;   /* the same for one replay */
        int scale_turn; /* in fetching a scale from the device, which comes before all stages */
        int stage;
        size_t turn; /* within a stage that loops */
        tutti_request_t *nested;
        tutti_request_t *fragment_calls[PIPELINE_SLOTS];
        int mapped_count;
        uint64_t nvtx_range;
    } now;
};

extern const tutti_services_t *cuda_services;
extern const tutti_stream_ops_t cuda_streams;
extern const tutti_queue_ops_t cuda_queues;

/* Fails the team if there is a problem. */
static inline tutti_status_t task_check(const cuda_task_t *task, const char *doing,
                                        const char *problem)
{
    if (!problem)
        return TUTTI_OK;
    return cuda_services->fail(task->group, TUTTI_ERR_SYSTEM, "CUDA failed to %s: %s", doing,
                               problem);
}

/* A nested call is prepared while its outer call runs, and any other before it is enqueued. */
static inline pool_source_t task_pool_source(const cuda_task_t *task)
{
    return task->group->is_sub_team ? POOL_RESERVE_FIRST : POOL_ALLOCATE;
}

/* Threads on one GPU all have this stream, so none of them can wait on it for another. */
static inline bool is_stream_of_all_threads(const placement_info_t *placement, const void *stream)
{
    return placement->threads > 1 && (!stream || stream == cudaStreamLegacy);
}

/* For NVTX. */
typedef struct {
    char text[48];
} range_name_t;

static inline range_name_t cuda_range_name(const tutti_args_t *args)
{
    range_name_t name;
    stpcpy(stpcpy(name.text, "tutti:"), traits_of(args)->name);
    return name;
}

static inline bool task_shares_host_with(const cuda_task_t *task, int rank)
{
    const tutti_job_t *job = task->group->job;
    return rank != TUTTI_ANY_RANK &&
           job->localities[task->group->world_ranks[rank]].host == job->localities[job->rank].host;
}

/* ---- rounds.c ---- */

/* For a stage that takes a round of these stages for each of the task's fragments. */
typedef tutti_status_t round_stage_t(cuda_task_t *task, size_t round);
tutti_status_t rounds_advance(cuda_task_t *task, round_stage_t *const *stages, size_t count);

/* ---- host_team.c: the sub-team of all ranks, on which they talk ---- */

/* For the library's table. The clone has a sub-team of its own. */
void *cuda_team_clone(void *job, const void *team, const tutti_group_t *group);
stage_t task_make_host_team;
tutti_status_t task_call_on_host(cuda_task_t *task, const tutti_args_t *args,
                                 tutti_request_t **request);

/* ---- scale.c: a scale that lies on the device, which all schedules need on the host ---- */

void scale_prepare(cuda_task_t *task);
stage_t scale_fetch;

/* ---- scratch.c: a task's memory, and the copies of its buffers ---- */

/* The team's block for one of the library's own algorithms, else one for this task alone. */
const char *scratch_reserve(cuda_task_t *task, scratch_t kind, size_t bytes);
/* Sets `memory`, and `mapped` with room for that many addresses. */
const char *scratch_allocate_on_host(cuda_task_t *task, size_t bytes, size_t mappings);
/* Until the task ends. An empty handle gives NULL. */
const char *scratch_map_peer(cuda_task_t *task, const tutti_handle_t *handle, char **address);

/* The caller's own buffer, from its base to the end of its last block. */
view_t view_of(const cuda_task_t *task, const tutti_buffer_t *buffer);
/* Sets the handle, for this process alone. */
void view_keep(view_t *view);
/* Sets the handle for the peers. False if the buffer has to be staged for them. */
bool view_share(const cuda_task_t *task, view_t *view);
/* Makes it a staged one, with its copy at that place in SCRATCH_STAGING. */
const char *view_stage(const cuda_task_t *task, view_t *view, size_t at, bool for_peers);

/* ---- stream_order.c ---- */

/* Before stream_order_open: the task will take that many more steps, with tables of that size. */
void stream_order_declare(cuda_task_t *task, size_t steps, size_t table_capacity);
const char *stream_order_open(cuda_task_t *task);
const char *stream_order_enqueue(cuda_task_t *task, int pass);
/* TUTTI_OK once the caller's earlier work and all steps so far are done. */
tutti_status_t stream_order_await(cuda_task_t *task);
/* In place of stream_order_await before a schedule's first step. It may leave the waiting to the
 * device. */
tutti_status_t stream_order_follow(cuda_task_t *task);
/* A step is begun, which gives its empty table, and then taken. */
table_builder_t *stream_order_begin_step(cuda_task_t *task);
tutti_status_t stream_order_take_step(cuda_task_t *task);
/* Pinned memory for one element, which lasts as long as the steps may run. */
void *stream_order_pinned_element(const stream_order_t *order);
/* Without gates: the stream for the host's own copies and waits, and an event after those. */
const char *stream_order_stream(cuda_task_t *task, cudaStream_t *stream);
tutti_status_t stream_order_record(cuda_task_t *task);
/* The last stage of every schedule. */
stage_t stream_order_finish;
/* Whether the stream has come to a new replay of the captured task. */
bool stream_order_is_replayed(const stream_order_t *order);
/* After a failure: opens all gates for good, and makes the kernels give up. */
void stream_order_release(stream_order_t *order);
/* The graph that held the gates is gone. Calls no CUDA function. */
void stream_order_forget_graph(stream_order_t *order);
void stream_order_close(stream_order_t *order, int device);

/* ---- work_items.c: a collective as work items, given every rank's buffers ---- */

typedef struct {
    int count;
    tutti_buffer_t *src, *dst; /* only their addresses count */
    tutti_scale_t *scales;
    const void **sources; /* room for `count` of each */
    void **outputs;
} buffers_t;

/* Adds those that make the results of all ranks. The blocks have the lengths in `args`. */
void work_add_results(table_builder_t *table, const tutti_args_t *args, const buffers_t *all);

/* ---- fragment.c ---- */

typedef struct {
    size_t start; /* in the vector, or in each block */
    char *in, *out;
    size_t *counts, *offsets; /* for the buffers of its call */
} fragment_t;

/* Sets the task's `fragments`, alike on all ranks. */
void fragment_cut(cuda_task_t *task, size_t max_bytes);
/* The most that a fragment has of that buffer. */
size_t fragment_bytes_of(const cuda_task_t *task, const tutti_buffer_t *buffer);
/* What a fragment needs: two areas of this size, arrays of this many words, and this much table. */
size_t fragment_area_bytes(const cuda_task_t *task);
size_t fragment_array_words(const cuda_task_t *task);
size_t fragment_table_bytes(const cuda_task_t *task);
fragment_t fragment_at(const cuda_task_t *task, size_t number, char *areas, size_t *arrays);
void fragment_pack(table_builder_t *table, const cuda_task_t *task, const fragment_t *fragment);
void fragment_unpack(table_builder_t *table, const cuda_task_t *task, const fragment_t *fragment);
/* The call from the fragment's `in` to its `out`. */
tutti_args_t fragment_call(const cuda_task_t *task, const fragment_t *fragment);

/* ---- exchange.c: messages between CUDA buffers ---- */

typedef struct {
    bool sends;
    int peer;
    size_t at, bytes; /* in the caller's buffer */
    size_t slot;      /* where its pieces pass through scratch, if they do */
    bool fills_slot;  /* it is the first send with that slot */
} cuda_transfer_t;

/* Whether the slots of sends hold them whole. A batch's sends must not have steps that wait for a
 * receiver, since the batch's receives stand behind those on the stream. */
static inline bool exchange_packs_at_once(const cuda_task_t *task)
{
    return task->order.is_send && task->order.mode == ORDER_BY_GATES && task->core->in_batch;
}

/* The room for the task's `messages`, and a new one there. */
size_t exchange_bytes(size_t messages);
void exchange_add(cuda_task_t *task, cuda_transfer_t transfer);

/* The following five come once in each round, in this order. */
void exchange_add_packing(cuda_task_t *task, size_t round, table_builder_t *table);
void exchange_post(cuda_task_t *task, size_t round);
/* TUTTI_OK once all that is to be received has arrived, or can be copied from its sender. */
tutti_status_t exchange_await(cuda_task_t *task);
tutti_status_t exchange_add_copies(cuda_task_t *task, table_builder_t *table);
/* After those copies: releases the senders, and waits to be released by the receivers. */
tutti_status_t exchange_confirm(cuda_task_t *task);

/* Cancels what is left of the messages. */
void exchange_end(cuda_task_t *task);

#endif
