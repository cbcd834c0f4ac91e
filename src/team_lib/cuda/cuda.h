/* The CUDA team library, and what puts calls on streams.
 *
 * A call is a run: a schedule of stages on the host, between which the device works through tables
 * of reduces and copies, one kernel for each. Ranks talk through nested calls on host memory. The
 * lane hides when and where those kernels are launched. */
#ifndef TEAM_LIB_CUDA_CUDA_H
#define TEAM_LIB_CUDA_CUDA_H

#include "coll/placement.h"
#include "coll/subgroups.h"
#include "memory/cuda/memory.h"
#include "memory/cuda/pool.h"
#include "utils/basics.h"
#include "utils/cuda/table.h"

typedef enum {
    CUDA_LEADER,   /* one rank's kernel does the work of all */
    CUDA_ONE_SHOT, /* each rank's kernel makes its own result */
    CUDA_TWO_SHOT, /* each reduces a slice, for all */
    CUDA_LEADERS,  /* one rank of each host reduces its host's data, and takes that across */
    CUDA_STAGED    /* each rank takes its own data through the host */
} cuda_algorithm_t;

typedef enum { SPACE_STAGING, SPACE_PINNED, SPACE_NETWORK, SPACE_FLAGS, SPACES } space_t;

typedef struct {
    const tutti_group_t *group;
    layout_t layout;
    subgroups_t subgroups;
    placement_info_t placement;
    uint64_t meetings;
    int draining; /* runs that are launched and have not ended */

    /* Only the thread that posts a collective touches these. */
    block_t *spaces[SPACES]; /* the largest so far; the team's runs use them in turn */
    cudaEvent_t chain;       /* after the last enqueued collective */
    cudaStream_t chained;
    unsigned long long capture; /* that it was recorded in, or 0 */

    cudaStream_t streams[2]; /* by priority */
    int device;              /* of those */
} cuda_team_t;

/* ---- The lane ---- */

typedef enum {
    /* The host waits for the caller's stream, and launches on one of its own. */
    LANE_HOST,
    /* All kernels go on the caller's stream at once, each behind a gate that the host opens when it
     * has filled in the table. The host's thread launches nothing: whatever it launched could end
     * up behind the waiting stream, by way of a shared hardware queue, cudaFree or lazy loading. */
    LANE_GATED,
    /* Between threads, whose gates could block each other in those ways: the caller waits until all
     * have called, and events order the streams. */
    LANE_EVENTS
} lane_mode_t;

/* In pinned memory. The stream sets `arrived` to k, and then waits until `opened` and `released`,
 * read as one 64-bit number, reach k. So `released` opens every gate for good. */
typedef struct {
    _Atomic uint32_t opened, released;
    _Alignas(CACHE_LINE) _Atomic uint32_t arrived;
    _Atomic uint32_t idle; /* the device is done with the ticket */
} ticket_t;

enum { LANE_TABLES = 3 };

typedef struct {
    lane_mode_t mode;
    bool captured;
    bool chains; /* it uses the team's memory, and so runs in turn with the team's other calls */
    bool sends;
    bool launched;         /* the host has launched a kernel that reads the ticket */
    unsigned steps, taken; /* kernels: in all, and so far */
    cudaStream_t stream;   /* the caller's */
    cuda_launch_t launch;
    block_t *block; /* the ticket, and then the tables */
    ticket_t *ticket;
    cudaEvent_t mark;
    bool marked;
} lane_t;

/* ---- A run ---- */

typedef struct run run_t;
typedef struct message message_t;

/* TUTTI_OK moves on to the next stage. Each begins once the run's nested call has ended. */
typedef tutti_status_t stage_t(run_t *run);

typedef struct {
    /* In the caller's thread: gets all memory, and sets the lane's steps and table size. */
    const char *(*prepare)(run_t *run);
    stage_t *stages[10];
} schedule_t;

extern const schedule_t local_schedule, staged_schedule, pairs_schedule, host_staged_schedule;

/* A buffer as the other ranks or the host get to see it: the caller's, or a copy in its layout. */
typedef struct {
    char *base;
    size_t bytes;
    bool staged;
    tutti_handle_t handle;
} view_t;

enum { PIPELINE_SLOTS = 3 };

struct run {
    atomic_int references;
    const tutti_group_t *group;
    cuda_team_t *team; /* NULL if the library does not serve this one */
    tutti_args_t *call;
    const schedule_t *schedule;
    int device;
    lane_t lane;
    uint64_t range;       /* NVTX's */
    atomic_bool orphaned; /* its graph is gone */

    view_t src, dst;
    block_t *spaces[SPACES];
    char *memory; /* the schedule's own, on the host */

    /* The rest starts from zero at each replay. */
    struct {
        int stage;
        bool drains;
        tutti_request_t *requests[PIPELINE_SLOTS]; /* nested calls; stages wait for the first */
        size_t turn;
        int mapped_count, message_count;
    } now;
    void **mapped;
    message_t *messages;
    char *fallback; /* pairs: for a peer whose buffer is host memory */
    size_t slice, fragments;
};

extern const tutti_services_t *cuda_services;
extern const tutti_stream_ops_t cuda_streams;
extern atomic_int cuda_live_runs;

/* ---- run.c ---- */

tutti_status_t run_fail(const run_t *run, const char *doing, const char *problem);
/* The team's block if this is a collective of the library's own, else one for this run alone. */
const char *run_reserve(run_t *run, space_t space, size_t bytes);
/* `mapped` gets room for that many addresses. */
const char *run_allocate(run_t *run, size_t bytes, size_t mappings);
bool run_is_near(const run_t *run, int rank);
/* Until the run ends. */
const char *run_map(run_t *run, const tutti_handle_t *handle, char **address);

/* From its base to the end of its last block; 0 if this rank has no use for it. */
size_t run_extent(const run_t *run, const tutti_buffer_t *buffer);
/* Sets the handle. False if other processes are to use it, and cannot. */
bool view_share(view_t *view, bool within_process);
/* A step that copies all blocks between two places with that buffer's layout. */
tutti_status_t run_copy_blocks(run_t *run, const tutti_buffer_t *buffer, char *to,
                               const char *from);
/* Stages: copy the input to its view, and the result from its, if those are staged. */
stage_t run_stage_in, run_stage_out;

/* ---- lane.c ---- */

const char *lane_open(run_t *run);
const char *lane_enqueue(run_t *run, int pass);
/* TUTTI_OK once the caller's earlier work and all steps so far are done; with events, at once. */
tutti_status_t lane_idle(run_t *run);
/* The next step's, empty. */
cuda_table_t *lane_table(run_t *run);
tutti_status_t lane_step(run_t *run);
/* Where the host's own copies and waits go. Not for gated lanes. Follow it with lane_mark. */
const char *lane_stream(run_t *run, cudaStream_t *stream);
tutti_status_t lane_mark(run_t *run);
/* The last stage of every schedule. With `early`, the team's next call may start before this ends.
 */
tutti_status_t lane_finish(run_t *run, bool early);
bool lane_replayed(const lane_t *lane);
void lane_release(lane_t *lane);
void lane_close(lane_t *lane);

/* ---- tasks.c: a collective as tasks, given every rank's buffers ---- */

typedef struct {
    int count;
    char **src, **dst;
    double *scales;
    const size_t **dst_offsets; /* for allgatherv */
    const void **sources;       /* room for `count` of each */
    void **outputs;
} buffers_t;

/* Those that make the results of ranks `first` to below `end`. */
void tasks_for_results(cuda_table_t *table, const tutti_args_t *call, const buffers_t *all,
                       int first, int end);
/* Reduces `bytes` at that place in the inputs of the first `count` ranks into all->outputs. */
void tasks_reduce(cuda_table_t *table, const tutti_args_t *call, const buffers_t *all, int count,
                  size_t at, size_t bytes, int divisor, int output_count);

/* ---- pipeline.c: fragments through pinned memory and a call on the host ---- */

typedef struct {
    size_t start; /* in the vector, or in each block */
    char *in, *out;
    size_t *counts, *offsets;
} fragment_t;

const char *pipeline_prepare(run_t *run, size_t *table_size, size_t *array_bytes);
/* `all` has the buffers of this rank, or of its whole host. */
tutti_status_t pipeline_advance(run_t *run, const buffers_t *all, size_t *arrays);

size_t pipeline_area_bytes(const run_t *run);
size_t pipeline_array_bytes(const run_t *run);
fragment_t pipeline_fragment(const run_t *run, size_t number, size_t *arrays);
/* The call from the fragment's `in` to its `out`. */
tutti_args_t pipeline_describe(const run_t *run, const fragment_t *fragment);
void pipeline_add_way_down(cuda_table_t *table, const run_t *run, const fragment_t *fragment,
                           const buffers_t *all);
void pipeline_add_way_up(cuda_table_t *table, const run_t *run, const fragment_t *fragment,
                         const buffers_t *all);

/* ---- direct.c: the leaders' pipeline, without the host ---- */

const char *direct_prepare(run_t *run, size_t *table_size, size_t *array_bytes);
tutti_status_t direct_advance(run_t *run, const buffers_t *all, size_t *arrays);

/* ---- exchange.c ---- */

typedef struct {
    bool sends;
    int peer;
    size_t bytes;
    char *address;
    char *bounce;          /* the same bytes in SPACE_NETWORK, for a peer on another host */
    char *fallback;        /* host memory, for a peer that has such */
    tutti_handle_t handle; /* of `address`, for a receiver on this host */
} parcel_t;

/* For the run's `messages`. */
size_t exchange_bytes(size_t messages);
tutti_status_t exchange_post(run_t *run, parcel_t parcel);
/* TUTTI_OK once all that is to be received has landed, or can be copied from its sender. */
tutti_status_t exchange_await(run_t *run);
tutti_status_t exchange_add_copies(run_t *run, cuda_table_t *table);
/* After those copies: releases the senders, and waits to be released. */
tutti_status_t exchange_confirm(run_t *run);
void exchange_end(run_t *run);

#endif
