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
    /* After these four the team has failed on all its ranks, and takes no more collectives. */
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
    TUTTI_SCALED_SUM, /* the sum of every rank's elements, each multiplied by that rank's scale */
    TUTTI_LAND,
    TUTTI_LOR,
    TUTTI_LXOR,
    TUTTI_BAND,
    TUTTI_BOR,
    TUTTI_BXOR,
    TUTTI_CUSTOM,     /* the call's .reducer, on host memory */
    TUTTI_WRAPPED_AVG /* of integers: their TUTTI_SUM, which wraps, divided toward zero */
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
     * with no further call of yours. A failure lets the stream go on; tutti_team_status tells.
     * A team's first collective and a pair's first message may wait to connect. */
    TUTTI_ENQUEUE = 1 << 1,
    /* Give the bits of ((x0 op x1) op x2) ... in rank order, whatever the count or layout. */
    TUTTI_REPRODUCIBLE = 1 << 2,
    /* Give the bits of a balanced tree over the ranks: split them at the largest power of two below
     * their number, reduce each side likewise, and combine the two; accumulate as
     * TUTTI_REPRODUCIBLE does, and round once. So in float32 and float64 sums, 8 ranks give what 4
     * give if each of those first adds its own pair. The setting is REPRODUCIBLE=tree, and either
     * flag on a call wins over the setting. Both flags together are refused. Scans refuse this
     * flag, and are serial under the setting. */
    TUTTI_REPRODUCIBLE_TREE = 1 << 3,
    /* For a send or receive on host memory, with .request: its match may come much later, or never.
     * Its timeout counts from the first wait for it, and a test is no wait. Until then its peer may
     * leave. tutti_team_destroy ends it with TUTTI_ERR_ABORTED, without failing the team. */
    TUTTI_OPEN_ENDED = 1 << 4,
    /* For tutti_team_create, on all members: no other call on this parent has the same list and
     * label. The parent then keeps no count of them, which takes some 70 bytes for each pair. */
    TUTTI_UNIQUE_LABEL = 1 << 5,
    /* For a call on CUDA memory: .scale_at is an address that the GPU can read. It does so when the
     * call runs, after the stream's earlier work, and again at each replay of a graph. */
    TUTTI_SCALE_ON_DEVICE = 1 << 6
};

/* What the floats of a sum or average may travel as between hosts. Sums are still made in float32,
 * and all ranks get the same bits. It is for an allreduce, reduce or reduce_scatter(v) of float32,
 * bfloat16 or float16 without a reproducible order. Other calls refuse it, and are left alone by
 * the team's setting. docs/api.md has the bound on the error. */
typedef enum tutti_compression {
    TUTTI_COMPRESS_DEFAULT, /* the team's COMPRESSION setting, which is "none" unless set */
    TUTTI_COMPRESS_NONE,
    TUTTI_COMPRESS_BFLOAT16,
    TUTTI_COMPRESS_INT8, /* blocks of 32, each with a scale */
    TUTTI_COMPRESS_MXFP8
} tutti_compression_t;

/* An associative operation of your own. Of Tutti, it may call only tutti_team_abort. */
typedef struct tutti_reducer {
    /* Sets out[i] to left[i] op right[i]. `left` stands for the lower ranks, and `out` may be the
     * same as either operand. */
    void (*apply)(void *out, const void *left, const void *right, size_t count, void *arg);
    void *arg;
    size_t element_size; /* the unit of the call's count; pass TUTTI_UINT8 as the call's type */
    int commutative;
} tutti_reducer_t;

/* Job ids, labels and teams' names are taken as they are, with any bytes but zero, up to these
 * lengths. tutti_init refuses a longer job id, and tutti_team_set a longer name or description. A
 * longer label is cut between two UTF-8 characters, and then ends in "...". */
#define TUTTI_MAX_JOB_ID_BYTES 1024
#define TUTTI_MAX_LABEL_BYTES 255

/* Build it with TUTTI_CALL. A field left at zero has its default. */
typedef struct tutti_call {
    size_t struct_size;
    tutti_request_t **request; /* return at once with a request, which the caller frees */
    unsigned flags;
    tutti_memory_t memory;
    void *stream;   /* the cudaStream_t whose earlier work the call waits for */
    double timeout; /* in seconds, in place of the team's; it may be INFINITY */
    double scale;   /* for TUTTI_SCALED_SUM of floats */
    const tutti_reducer_t *reducer;
    int *source;       /* tutti_recv stores the sender's rank here */
    const char *label; /* names the call in errors, dumps and traces */
    /* Return at once, and call this when the call has ended: once for each start that was
     * accepted, from a later Tutti call or the progress thread. No lock is held, so it may free the
     * request or post more calls, and its thread runs no other callback meanwhile, unless it
     * waits for one. */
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
    /* In place of .scale: one element of the call's type, or of its real part. Integers take their
     * scale only in this way. */
    const void *scale_at;
    /* A collective or message that is accepted stores the name of the team library that is chosen
     * for it here, before it returns. The text lasts as long as the team. */
    const char **library;
    tutti_compression_t compression; /* the same on all ranks */
} tutti_call_t;

/* Printable text with an address and a secret: whoever holds it can join. */
typedef struct tutti_ticket {
    char text[128];
} tutti_ticket_t;

#define TUTTI_MAX_PARENTS 64

/* Build it with TUTTI_OPTIONS. */
typedef struct tutti_options {
    size_t struct_size;
    int rank, size; /* used only together with allgather, or the ticket of a meeting point */
    /* Your own blocking allgather, used during tutti_init alone. Returns 0 on success. */
    int (*allgather)(const void *mine, void *all, size_t bytes, void *arg);
    void *arg;
    const char *settings; /* lines of NAME=value, as in a settings file */
    /* The setting TICKET does the same, and either wins over RANK, SIZE, ROOT and launchers. With a
     * team's ticket, tutti_init waits until it is admitted, and returns the grown team. */
    const tutti_ticket_t *ticket;
    const char *defaults; /* like `settings`, but a settings file wins over these too */
    /* If not 0, the rank stays in the job throughout the program's exit handlers, whatever the exit
     * status, unless it has made calls on the GPU. For a handler that still makes collective calls.
     */
    int stays_at_exit;
    /* For a program that has traffic of its own to move. A thread that is blocked in a call of this
     * job runs this again and again while nothing happens, with no lock held, and never sleeps. */
    void (*on_idle)(void *arg);
    /* Gets each log line in place of standard error, without its newline. It runs in any thread,
     * and must not call Tutti. It and `arg` must stay valid for as long as the process runs. */
    void (*on_log)(const char *line, void *arg);
    /* With the ticket of a meeting point: up to TUTTI_MAX_PARENTS teams that this process has
     * already. If all ranks give the same one, each as another of its ranks, and it has not failed,
     * no job is started. tutti_init then returns a team that is made from that one, as by
     * tutti_team_create, and has its job's settings. Rank 0's order decides among several. */
    tutti_team_t *const *parents;
    int parent_count;
    int *parent; /* gets the index of the one that was taken, or -1 */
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
 * there is one, else by a ticket, else at TUTTI_ROOT; with none, the job is this caller alone. A
 * process may join any number of jobs, and its threads may be ranks of one. A job's resources are
 * released with its last team; requests and allocations last until they are freed. All ranks must
 * post a team's collectives in one order. */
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

/* A local call; teams may go in any order. Calls still in flight are aborted. But if the team's
 * enqueued calls are all done on the device, it waits until they have been matched with the peers'
 * or time out, and so does a normal exit. For a job's last team it can also wait, at most for the
 * timeout, until what this rank sent has arrived. A collective or message that another thread posts
 * at the same time returns TUTTI_ERR_ABORTED. */
tutti_status_t tutti_team_destroy(tutti_team_t *team);

/* That wait for calls that are done on the device, but for `seconds` at most. It lets a rank that
 * is about to abort spare the peers who are only late. Returns TUTTI_IN_PROGRESS if the time is up,
 * and else the team's status. */
tutti_status_t tutti_team_flush(tutti_team_t *team, double seconds);

/* Sets "NAME", "DESCRIPTION", "TIMEOUT", "CUDA_STREAM_PRIORITY", "REPRODUCIBLE" or "COMPRESSION" on
 * this rank. Teams made from this one afterwards inherit the last four. The last two must be equal
 * on all ranks at each reduction; a persistent call keeps those that it was prepared under. */
tutti_status_t tutti_team_set(tutti_team_t *team, const char *key, const char *value);

/* These three return -1 for a NULL team or a rank outside it. */
int tutti_rank(const tutti_team_t *team);
int tutti_size(const tutti_team_t *team);
int tutti_world_rank(const tutti_team_t *team, int rank);

tutti_status_t tutti_team_status(const tutti_team_t *team);
const char *tutti_team_error(const tutti_team_t *team); /* "" until the team fails */

/* ---- Membership ---- */

/* A local call. With a team, the ticket lets newcomers queue for that team and for the teams that
 * shrink and grow make of it, for as long as this rank is in the job. All members' tickets feed one
 * queue, and the first grow to decide takes a newcomer. With NULL, it opens a meeting point for one
 * new job, whose ranks give it to tutti_init with options->rank and size; that closes once all have
 * joined, or at the timeout. */
tutti_status_t tutti_ticket_create(tutti_team_t *team, tutti_ticket_t *ticket);

/* A collective of a team that has not failed, with the same `least` and `most` on all ranks. Waits
 * until `least` newcomers are queued, and admits up to `most`. Members keep their ranks and
 * newcomers follow, with world ranks that the job has never used. If none are there, or fewer than
 * `least` by the timeout, every member gets TUTTI_OK and NULL, and they stay queued. A missing
 * member fails `team` as in any collective; a newcomer that dies once admitted fails only *grown.
 */
tutti_status_t tutti_team_grow(tutti_team_t *team, int least, int most, tutti_team_t **grown,
                               const tutti_call_t *how);

/* Tells survivors whether a step may be committed. Everyone who gets TUTTI_OK has the same *flag: 1
 * if every member called in time with a value other than 0, and else 0. It works on a failed team,
 * never fails one, and needs the majority that a shrink needs; after an error the outcome is
 * unknown. A team's agreements pair up by their own count, apart from its collectives. */
tutti_status_t tutti_team_agree(tutti_team_t *team, int *flag, const tutti_call_t *how);

/* Writes the ranks of `team` that this rank knows to be gone, in order, and returns how many there
 * are, even beyond `capacity`. Another rank may know of others. */
int tutti_team_lost(const tutti_team_t *team, int *ranks, int capacity);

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
 * Several of a team's collectives may be in flight, and end in any order. A call waits for an
 * earlier one of its team that writes what it uses or reads what it writes, so calls may be
 * chained. A barrier waits for all earlier ones, and later ones wait for it.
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

/* Tags run from 0 to 2^31 - 1. One sender's messages with one tag keep their order, and a receive
 * must be for exactly the bytes sent. A send can block until its receive is posted. The wildcard
 * is far from -1, so that `rank - 1` on rank 0 is an error. On CUDA memory, tag 0 with a named peer
 * takes the fastest path. */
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
 * the timeout, the stream and TUTTI_ENQUEUE; what it leaves at zero stays as each was prepared. A
 * batch of sends and receives cannot deadlock, on a stream either. */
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
 * Other ranks of the host read these buffers where they lie, which saves a copy. A call still
 * copies where that is faster: a small one, and on host memory some between cores that share no
 * cache. Allocating is local, and ranks may mix such buffers, or parts of them, with ordinary ones.
 * They are aligned to 256 bytes. TUTTI_MEMORY_DETECT means host memory; CUDA memory is on the
 * current device. A buffer serves all teams of the process, so `team` may be NULL, also before the
 * first tutti_init. */

tutti_status_t tutti_alloc(tutti_team_t *team, size_t bytes, tutti_memory_t memory, void **buffer);
/* Host memory that calls in flight use is released when they have ended. CUDA memory that they use
 * is refused, unless they are all on streams. */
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

/* Writes where the program is now, as zero-terminated lines like those of tutti_call_t.stack. The
 * main thread comes first, and an empty line ends it. It runs in a thread of Tutti's own, with no
 * lock held, and must not call Tutti. Nothing waits for it for more than half a second. */
typedef void tutti_stack_writer_t(char *text, size_t capacity, void *arg);

/* A local call. This rank's dumps then have the writer's text, and a warning or timeout on a rank
 * that waits for this one has the main thread's. A job has one writer, until NULL or another
 * replaces it or its last team is destroyed; after that it is running only if it has hung. */
tutti_status_t tutti_set_stack_writer(tutti_team_t *team, tutti_stack_writer_t *writer, void *arg);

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
