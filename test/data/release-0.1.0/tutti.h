/* Tutti: collective communication for host and CUDA memory. This header is the reference manual.
 *
 * Every function may be called from any thread. One that fails returns a negative status and
 * leaves a sentence in tutti_last_error(). */
#ifndef TUTTI_H
#define TUTTI_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tutti_team tutti_team_t;
typedef struct tutti_request tutti_request_t;

typedef enum tutti_status {
    TUTTI_OK = 0,
    TUTTI_IN_PROGRESS = 1, /* only from tutti_test, tutti_wait_for and calls with patience */
    /* After these two nothing has been sent, and the team is as usable as before. */
    TUTTI_ERR_ARGUMENT = -1,
    TUTTI_ERR_UNSUPPORTED = -2,
    TUTTI_ERR_CONFIG = -3,
    TUTTI_ERR_NO_MEMORY = -4,
    TUTTI_ERR_SYSTEM = -5,
    /* After these four the team has failed on all its ranks, and can only be destroyed. */
    TUTTI_ERR_TIMEOUT = -6,
    TUTTI_ERR_MISMATCH = -7,
    TUTTI_ERR_PEER_LOST = -8,
    TUTTI_ERR_ABORTED = -9
} tutti_status_t;

typedef enum tutti_type {
    TUTTI_INT8,
    TUTTI_UINT8,
    TUTTI_INT16,
    TUTTI_UINT16,
    TUTTI_INT32,
    TUTTI_UINT32,
    TUTTI_INT64,
    TUTTI_UINT64,
    TUTTI_FLOAT8_E4M3,
    TUTTI_FLOAT8_E5M2,
    TUTTI_FLOAT16,
    TUTTI_BFLOAT16,
    TUTTI_FLOAT32,
    TUTTI_FLOAT64,
    TUTTI_COMPLEX64,
    TUTTI_COMPLEX128,
    TUTTI_BOOL
} tutti_type_t;

/* No op has a type's number, so swapping the two arguments is an error and not a wrong result. */
typedef enum tutti_op {
    TUTTI_SUM = 100,
    TUTTI_PROD,
    TUTTI_MIN,
    TUTTI_MAX,
    TUTTI_AVG,
    TUTTI_SCALED_SUM, /* the sum of every rank's floats, each multiplied by that rank's .scale */
    TUTTI_LAND,
    TUTTI_LOR,
    TUTTI_LXOR,
    TUTTI_BAND,
    TUTTI_BOR,
    TUTTI_BXOR,
    TUTTI_CUSTOM /* the call's .reducer, on host memory */
} tutti_op_t;

typedef enum tutti_memory {
    TUTTI_MEMORY_DETECT,
    TUTTI_MEMORY_HOST,
    TUTTI_MEMORY_CUDA
} tutti_memory_t;

/* ---- The last argument of a call, `how`. NULL blocks until the result is in place. ---- */

enum {
    /* Check the call and store it in *request, with no communication. tutti_start runs it. */
    TUTTI_PERSISTENT = 1 << 0,
    /* For CUDA memory: return at once. Later work on .stream sees the result, and the call advances
     * with no further call of yours. A failure lets the stream go on; tutti_team_status tells. */
    TUTTI_ENQUEUE = 1 << 1,
    /* Give the bits of ((x0 op x1) op x2) ... in rank order, whatever the count or layout. */
    TUTTI_REPRODUCIBLE = 1 << 2
};

/* An associative operation of your own. It must not call Tutti. */
typedef struct tutti_reducer {
    /* Sets out[i] to left[i] op right[i]. `left` stands for the lower ranks, and `out` may be the
     * same as either operand. */
    void (*apply)(void *out, const void *left, const void *right, size_t count, void *arg);
    void *arg;
    size_t element_size; /* the unit of the call's count; pass TUTTI_UINT8 as the call's type */
    int commutative;
} tutti_reducer_t;

/* Build it with TUTTI_CALL. A field left at zero has its default. */
typedef struct tutti_call {
    size_t struct_size;
    tutti_request_t **request; /* return at once with a request, which the caller frees */
    unsigned flags;
    tutti_memory_t memory;
    void *stream;   /* the cudaStream_t whose earlier work the call waits for */
    double timeout; /* in seconds, in place of the team's */
    double scale;   /* for TUTTI_SCALED_SUM */
    const tutti_reducer_t *reducer;
    int *source;       /* tutti_recv stores the sender's rank here */
    const char *label; /* names the call in errors */
    /* Return at once, and call this when the call has ended: once for each start that was
     * accepted, from a later Tutti call or the progress thread. No lock is held, so it may free the
     * request or post more calls. */
    void (*on_done)(tutti_status_t status, void *arg);
    void *on_done_arg;
    /* A blocking call runs this about ten times a second for as long as it waits, with no lock
     * held. To end the call early, on Ctrl-C say, it aborts the team. */
    void (*on_wait)(void *arg);
    void *on_wait_arg;
    /* Where the call comes from, innermost first, as lines of "FILE:LINE: FUNCTION". Dumps show its
     * first 4 KiB. Not for persistent calls. */
    const char *stack;
    /* For a collective or message with on_done and no request: first block for up to this many
     * seconds. A call that ends by then returns its status and is as cheap as a blocking one. Only
     * one that does not returns TUTTI_IN_PROGRESS, and calls on_done later. */
    double patience;
} tutti_call_t;

/* Build it with TUTTI_OPTIONS. */
typedef struct tutti_options {
    size_t struct_size;
    int rank, size; /* used only together with allgather */
    /* Your own blocking allgather, used during tutti_init alone. Returns 0 on success. */
    int (*allgather)(const void *mine, void *all, size_t bytes, void *arg);
    void *arg;
    const char *settings; /* lines of NAME=value, as in a settings file */
} tutti_options_t;

/* For example TUTTI_CALL(.request = &request, .timeout = 5). In C++ the fields go in the order of
 * the struct, and the pointer is good until the end of the full expression. */
#ifdef __cplusplus
#define TUTTI_CALL(...) \
    (tutti_address_of(tutti_call_t{.struct_size = sizeof(tutti_call_t), __VA_ARGS__}))
#define TUTTI_OPTIONS(...) \
    (tutti_address_of(tutti_options_t{.struct_size = sizeof(tutti_options_t), __VA_ARGS__}))
extern "C++" {
template <typename T> inline const T *tutti_address_of(const T &value)
{
    return &value;
}
}
#else
#define TUTTI_CALL(...) (&(const tutti_call_t){.struct_size = sizeof(tutti_call_t), __VA_ARGS__})
#define TUTTI_OPTIONS(...) \
    (&(const tutti_options_t){.struct_size = sizeof(tutti_options_t), __VA_ARGS__})
#endif

/* ---- Teams ---- */

/* Joins a job and returns the team of all its ranks. The ranks meet through options->allgather if
 * there is one, else at TUTTI_ROOT; with neither, the job is this caller alone. A process may join
 * any number of jobs, and its threads may be ranks of one. A job's resources are released with its
 * last team; requests and allocations last until they are freed. All ranks must post a team's
 * collectives in one order. */
tutti_status_t tutti_init(const tutti_options_t *options, tutti_team_t **world);

/* A collective of `parent`. Ranks of one color form a team, ordered by key and then by their rank
 * in the parent; a negative color yields NULL. how->label becomes the team's name. */
tutti_status_t tutti_team_split(tutti_team_t *parent, int color, int key, tutti_team_t **team,
                                const tutti_call_t *how);

/* Makes the team whose rank i is ranks[i] of `parent`. Only its members call. Their calls pair up
 * by list and label, whatever the parent is doing, even after it has failed. */
tutti_status_t tutti_team_create(tutti_team_t *parent, const int *ranks, int size,
                                 tutti_team_t **team, const tutti_call_t *how);

/* Makes a team of the ranks of `old`, in their order, without those in `exclude` and those that are
 * dead, have left, or do not call before the timeout. `old` may have failed. Everyone who succeeds
 * gets the same team; if a member dies while it is being made, that team has already failed, and
 * can be shrunk in turn. It takes a majority of the ranks not known to be gone, so a split network
 * never yields two teams. Ranks left out get TUTTI_ERR_ABORTED. The survivors need not agree on how
 * the last calls on `old` ended. */
tutti_status_t tutti_team_shrink(tutti_team_t *old, const int *exclude, int count,
                                 tutti_team_t **team, const tutti_call_t *how);

/* Fails the team on every rank: calls in flight and all later ones return TUTTI_ERR_ABORTED. */
tutti_status_t tutti_team_abort(tutti_team_t *team, const char *reason);

/* A local call; teams may go in any order. Calls still in flight are aborted. For a job's last
 * team it can wait, at most for the timeout, until what this rank sent has arrived. */
tutti_status_t tutti_team_destroy(tutti_team_t *team);

/* Sets "NAME", "DESCRIPTION", "TIMEOUT" or "CUDA_STREAM_PRIORITY" on this rank. Teams made from
 * this one afterwards inherit the last two. */
tutti_status_t tutti_team_set(tutti_team_t *team, const char *key, const char *value);

/* These three return -1 for a NULL team or a rank outside it. */
int tutti_rank(const tutti_team_t *team);
int tutti_size(const tutti_team_t *team);
int tutti_world_rank(const tutti_team_t *team, int rank);

tutti_status_t tutti_team_status(const tutti_team_t *team);
const char *tutti_team_error(const tutti_team_t *team); /* "" until the team fails */

/* ---- Collectives ----
 *
 * Counts and offsets are in elements. Where a buffer holds a block for each rank, `count` is the
 * length of one block, and NULL offsets mean that the blocks follow each other. A buffer holds at
 * most 2^48 - 1 bytes. It may be NULL if it is empty or this rank has no use for it.
 *
 * Buffers may overlap only to work in place:
 *   - src == dst, where the two are of one size (for alltoallv, of one layout);
 *   - the smaller buffer is this rank's block of the larger;
 *   - src == dst for reduce_scatter(v), whose result then starts at the front.
 *
 * `how`, what it points to for input, and the arrays are copied before the call returns. */

tutti_status_t tutti_barrier(tutti_team_t *team, const tutti_call_t *how);
tutti_status_t tutti_broadcast(tutti_team_t *team, void *buffer, size_t count, tutti_type_t type,
                               int root, const tutti_call_t *how);
tutti_status_t tutti_allreduce(tutti_team_t *team, const void *src, void *dst, size_t count,
                               tutti_type_t type, tutti_op_t op, const tutti_call_t *how);
tutti_status_t tutti_reduce(tutti_team_t *team, const void *src, void *dst, size_t count,
                            tutti_type_t type, tutti_op_t op, int root, const tutti_call_t *how);
/* Rank r gets the reduction over ranks 0 to r. TUTTI_AVG divides by the number of those ranks. */
tutti_status_t tutti_scan(tutti_team_t *team, const void *src, void *dst, size_t count,
                          tutti_type_t type, tutti_op_t op, const tutti_call_t *how);
/* The same over ranks 0 to r - 1. Rank 0's dst is not written. */
tutti_status_t tutti_exscan(tutti_team_t *team, const void *src, void *dst, size_t count,
                            tutti_type_t type, tutti_op_t op, const tutti_call_t *how);
tutti_status_t tutti_reduce_scatter(tutti_team_t *team, const void *src, void *dst, size_t count,
                                    tutti_type_t type, tutti_op_t op, const tutti_call_t *how);
tutti_status_t tutti_allgather(tutti_team_t *team, const void *src, void *dst, size_t count,
                               tutti_type_t type, const tutti_call_t *how);
tutti_status_t tutti_alltoall(tutti_team_t *team, const void *src, void *dst, size_t count,
                              tutti_type_t type, const tutti_call_t *how);
tutti_status_t tutti_gather(tutti_team_t *team, const void *src, void *dst, size_t count,
                            tutti_type_t type, int root, const tutti_call_t *how);
tutti_status_t tutti_scatter(tutti_team_t *team, const void *src, void *dst, size_t count,
                             tutti_type_t type, int root, const tutti_call_t *how);

/* The v-variants take a count for each rank. gatherv and scatterv read the arrays on the root. */
tutti_status_t tutti_reduce_scatterv(tutti_team_t *team, const void *src, void *dst,
                                     const size_t *counts, tutti_type_t type, tutti_op_t op,
                                     const tutti_call_t *how);
tutti_status_t tutti_allgatherv(tutti_team_t *team, const void *src, void *dst,
                                const size_t *counts, const size_t *offsets, tutti_type_t type,
                                const tutti_call_t *how);
tutti_status_t tutti_alltoallv(tutti_team_t *team, const void *src, const size_t *src_counts,
                               const size_t *src_offsets, void *dst, const size_t *dst_counts,
                               const size_t *dst_offsets, tutti_type_t type,
                               const tutti_call_t *how);
tutti_status_t tutti_gatherv(tutti_team_t *team, const void *src, size_t count, void *dst,
                             const size_t *counts, const size_t *offsets, tutti_type_t type,
                             int root, const tutti_call_t *how);
tutti_status_t tutti_scatterv(tutti_team_t *team, const void *src, const size_t *counts,
                              const size_t *offsets, void *dst, size_t count, tutti_type_t type,
                              int root, const tutti_call_t *how);

/* Tags run from 0 to 2^24 - 1. One sender's messages with one tag keep their order, and a receive
 * must be for exactly the bytes sent. A send can block until its receive is posted. The wildcard
 * is far from -1, so that `rank - 1` on rank 0 is an error. */
enum { TUTTI_ANY_RANK = -0x7fffffff };
tutti_status_t tutti_send(tutti_team_t *team, const void *src, size_t count, tutti_type_t type,
                          int peer, int tag, const tutti_call_t *how);
tutti_status_t tutti_recv(tutti_team_t *team, void *dst, size_t count, tutti_type_t type, int peer,
                          int tag, const tutti_call_t *how);

/* ---- Requests ----
 *
 * Testing or waiting for one request advances every call of its job. When a request has ended,
 * with an error too, its host buffers belong to the caller again. */

/* Posts persistent requests in the order given, all or none, and returns at once. Of `how` it uses
 * the timeout, the stream and TUTTI_ENQUEUE. A batch of sends and receives cannot deadlock, on a
 * stream either. */
tutti_status_t tutti_start(tutti_request_t *const *requests, size_t count, const tutti_call_t *how);
tutti_status_t tutti_test(tutti_request_t *request);
tutti_status_t tutti_wait(tutti_request_t *request);
/* Returns TUTTI_IN_PROGRESS after `seconds`, and the call goes on. */
tutti_status_t tutti_wait_for(tutti_request_t *request, double seconds);
/* TUTTI_ERR_ARGUMENT if the request has not ended. */
tutti_status_t tutti_request_free(tutti_request_t *request);
/* Advances the calls of all teams of this team's job, without blocking. */
void tutti_progress(tutti_team_t *team);

/* ---- Shared buffers ----
 *
 * Other ranks of the host read these buffers where they lie, which saves a copy; only a call so
 * small that copying is faster, 16 KiB at most, still copies. Allocating is local, and ranks may
 * mix such buffers, or parts of them, with ordinary ones. They are aligned to 256 bytes.
 * TUTTI_MEMORY_DETECT means host memory; CUDA memory is on the current device. */

tutti_status_t tutti_alloc(tutti_team_t *team, size_t bytes, tutti_memory_t memory, void **buffer);
tutti_status_t tutti_free(void *buffer);

/* ---- Information ---- */

const char *tutti_status_string(tutti_status_t status);
/* Why the calling thread's last failed call failed. */
const char *tutti_last_error(void);
/* Writes "library/algorithm" of the call posted last on the team, or "" if there was none. */
tutti_status_t tutti_last_algorithm(const tutti_team_t *team, char *name, size_t capacity);
/* Writes this rank's flight recorder to a file, or with NULL to its usual place in DUMP_DIR. */
tutti_status_t tutti_dump(tutti_team_t *team, const char *path);
const char *tutti_version(void);

/* ---- For profilers ---- */

typedef enum tutti_stage { TUTTI_POSTED, TUTTI_STARTED, TUTTI_ENDED } tutti_stage_t;

/* Good until the observer returns. Later releases may add fields at the end. */
typedef struct tutti_event {
    tutti_stage_t stage;
    tutti_status_t status; /* TUTTI_IN_PROGRESS before the end */
    unsigned long long id; /* the same at all stages of a call, and for no other of this job */
    /* A collective's number on its team, from 1; 0 for send and recv. Making a team is its first.
     */
    unsigned long long sequence;
    const tutti_team_t *team;
    const char *team_name, *collective, *label, *library, *algorithm;
    size_t src_bytes, dst_bytes;
    int blocking;
} tutti_event_t;

/* Runs in whichever thread advances the call, with the job locked: it must be brief, and may call
 * nothing of Tutti but tutti_rank, tutti_size and tutti_world_rank. */
typedef void tutti_observer_t(const tutti_event_t *event, void *arg);

/* An observer sees the calls of all teams of this team's job. A job has room for eight. */
tutti_status_t tutti_observe(tutti_team_t *team, tutti_observer_t *observer, void *arg);
tutti_status_t tutti_unobserve(tutti_team_t *team, tutti_observer_t *observer, void *arg);

#ifdef __cplusplus
}
#endif
#endif
