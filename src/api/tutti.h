/* Tutti: collective communication for host and CUDA memory. This header is the reference manual,
 * and docs/api.md shows how the functions fit together.
 *
 * A job is the set of ranks that met in tutti_init, and a team is a group of them, like an MPI
 * communicator. To post a call is to hand it to Tutti; the call is then in flight until it ends.
 *
 * Every function may be called from any thread. A function that fails returns a negative status,
 * and tutti_last_error() then says why. */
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
    TUTTI_IN_PROGRESS = 1, /* not an error: a test or a limited wait found the call in flight */
    /* The next two mean that the call was refused: it has sent nothing, and the team is as usable
     * as before. The other ranks are not told, so they wait for a call from this rank. */
    TUTTI_ERR_ARGUMENT = -1,
    TUTTI_ERR_UNSUPPORTED = -2,
    /* The next three concern settings or resources. If one of them ends a collective, send or
     * receive that was already in flight, the team has failed, and the other ranks get
     * TUTTI_ERR_ABORTED. tutti_team_status tells whether it has. */
    TUTTI_ERR_CONFIG = -3,
    TUTTI_ERR_NO_MEMORY = -4,
    TUTTI_ERR_SYSTEM = -5,
    /* From a collective, send or receive, the last four mean that the team has failed on all its
     * ranks. A failed team returns the same error for every later such call. */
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
    TUTTI_CUSTOM,     /* the call's .reducer; only on host memory */
    TUTTI_WRAPPED_AVG /* of integers: their TUTTI_SUM, which wraps, divided toward zero */
} tutti_op_t;

/* With TUTTI_MEMORY_DETECT, the default, Tutti tells the kind of a buffer by its address. */
typedef enum tutti_memory {
    TUTTI_MEMORY_DETECT,
    TUTTI_MEMORY_HOST,
    TUTTI_MEMORY_CUDA
} tutti_memory_t;

/* ---- The last argument of a call, `how`. With NULL, the call blocks until it has ended. ---- */

enum {
    /* Check the arguments and store the call in *request, without running it. Each tutti_start then
     * runs it once, on the same buffers. */
    TUTTI_PERSISTENT = 1 << 0,
    /* For CUDA memory: put the call on .stream, and return without waiting for its result. Later
     * work on that stream sees the result, and the call advances with no further call of yours.
     * After a failure the stream goes on without the result, and tutti_team_status reports the
     * error. A receive from TUTTI_ANY_RANK refuses this flag.
     *
     * Enqueuing itself can block. A team's first CUDA collective waits for all ranks, a pair's
     * first message may wait for the peer, and any call waits while the stream's queue is full.
     * docs/gpu.md lists the rarer cases. */
    TUTTI_ENQUEUE = 1 << 1,
    /* Reduce in rank order, ((x0 op x1) op x2) ..., so that the result's bits do not depend on the
     * count, the algorithm or the hosts. The setting REPRODUCIBLE=y does the same. */
    TUTTI_REPRODUCIBLE = 1 << 2,
    /* Reduce in a balanced tree: split the ranks at the largest power of two below their number,
     * reduce each side likewise, and combine the two. As with TUTTI_REPRODUCIBLE, the result is
     * rounded to its type once. So in float32 and float64 sums, 8 ranks give the same bits as 4
     * ranks that each first add a pair of those inputs. The setting REPRODUCIBLE=tree does the
     * same, and either flag on a call wins over the setting. Both flags together are refused. Scans
     * refuse this flag, and reduce in rank order under the setting. */
    TUTTI_REPRODUCIBLE_TREE = 1 << 3,
    /* For a send or receive on host memory, with .request, whose matching call may come much later
     * or never. The timeout counts from the first tutti_wait or tutti_wait_for, and tutti_test does
     * not start it. Until then the peer may leave without failing the team. tutti_team_destroy ends
     * such a request with TUTTI_ERR_ABORTED, and does not fail the team either. */
    TUTTI_OPEN_ENDED = 1 << 4,
    /* For tutti_team_create, on all members: a promise that no other call on this parent has the
     * same list and label. Without it the parent counts the calls, which takes some 70 bytes for
     * each distinct list and label. */
    TUTTI_UNIQUE_LABEL = 1 << 5,
    /* For a TUTTI_SCALED_SUM on CUDA memory: .scale_at is an address that the GPU can read. The GPU
     * reads the scale when the call runs, after the stream's earlier work, and again at each replay
     * of a graph. */
    TUTTI_SCALE_ON_DEVICE = 1 << 6
};

/* A lossy format in which a sum or average travels between hosts. Sums are still made in float32,
 * and all ranks get the same bits. A format applies to an allreduce, reduce or reduce_scatter(v) of
 * float32, bfloat16 or float16 without a reproducible order. Any other call refuses a format in
 * .compression, and ignores the team's setting. docs/api.md has the bound on the error. */
typedef enum tutti_compression {
    TUTTI_COMPRESS_DEFAULT, /* the team's COMPRESSION setting, which is "none" unless set */
    TUTTI_COMPRESS_NONE,
    TUTTI_COMPRESS_BFLOAT16,
    TUTTI_COMPRESS_INT8, /* blocks of 32, each with a scale */
    TUTTI_COMPRESS_MXFP8
} tutti_compression_t;

/* An associative operation of your own, for TUTTI_CUSTOM. The only Tutti function that `apply` may
 * call is tutti_team_abort. */
typedef struct tutti_reducer {
    /* Sets out[i] to left[i] op right[i]. `left` stands for the lower ranks, and `out` may be the
     * same as either operand. */
    void (*apply)(void *out, const void *left, const void *right, size_t count, void *arg);
    void *arg;
    size_t element_size; /* the unit of the call's count; pass TUTTI_UINT8 as the call's type */
    /* If 0, the ranks' values are combined only in rank order, though bracketed in any way. */
    int commutative;
} tutti_reducer_t;

/* Job ids, labels and teams' names are taken as they are, with any bytes but zero, up to these
 * lengths. tutti_init refuses a longer job id, and tutti_team_set a longer name or description. A
 * longer label is cut between two UTF-8 characters, and then ends in "...". */
#define TUTTI_MAX_JOB_ID_BYTES 1024
#define TUTTI_MAX_LABEL_BYTES 255

/* How a call runs. Build it with TUTTI_CALL; a field that is left out is zero.
 *
 * A call blocks unless it has .request, .on_done or TUTTI_ENQUEUE. With either of the first two it
 * is non-blocking: the function does the call's first step, which may copy a part of the data, and
 * returns without waiting for other ranks. TUTTI_OK then means only that the call was posted. Its
 * buffers belong to Tutti until it has ended. */
typedef struct tutti_call {
    size_t struct_size;
    /* Gets a request for tutti_test or tutti_wait, which the caller frees; NULL after an error. */
    tutti_request_t **request;
    unsigned flags;
    tutti_memory_t memory;
    void *stream;   /* the cudaStream_t whose earlier work the call waits for */
    double timeout; /* in seconds, or INFINITY; 0 means the team's TIMEOUT */
    double scale;   /* this rank's factor in a TUTTI_SCALED_SUM of floats; left out, it is 0 */
    const tutti_reducer_t *reducer;
    int *source;       /* tutti_recv stores the sender's rank here when it ends */
    const char *label; /* names the call in errors, dumps and traces */
    /* Runs once when the call has ended, or for a persistent request once after each start. It does
     * not run if posting the call returns an error. It runs in the progress thread, or in a thread
     * that tests, waits, blocks in a call or destroys a team. No lock is held, so it may free the
     * request or post more calls. docs/api.md says when callbacks can nest. */
    void (*on_done)(tutti_status_t status, void *arg);
    void *on_done_arg;
    /* A blocking call runs this about ten times a second for as long as it waits, with no lock
     * held. To end the call early, on Ctrl-C say, the function can call tutti_team_abort. */
    void (*on_wait)(void *arg);
    void *on_wait_arg;
    /* The caller's stack, innermost frame first, as lines of "FILE:LINE: FUNCTION". Dumps show the
     * first 4 KiB. A persistent call ignores it. */
    const char *stack;
    /* For a collective, send or receive with .on_done and no .request: block for up to this many
     * seconds first. A call that ends in that time returns its status, does not run on_done, and
     * costs no more than a blocking call. Otherwise it returns TUTTI_IN_PROGRESS, and on_done runs
     * when it has ended. */
    double patience;
    /* In place of .scale: points to one element of the call's type, or for a complex type to one
     * real number. Integers take their scale only in this way. */
    const void *scale_at;
    /* Before it returns, a collective, send or receive that is not refused stores here the name of
     * the team library that runs it, such as "shm". The text lasts as long as the team. */
    const char **library;
    tutti_compression_t compression; /* must be the same on all ranks */
} tutti_call_t;

/* Printable text with an address and a secret. Whoever holds a ticket can join the job. */
typedef struct tutti_ticket {
    char text[128];
} tutti_ticket_t;

#define TUTTI_MAX_PARENTS 64

/* The options of tutti_init. Build them with TUTTI_OPTIONS; a field that is left out is zero. */
typedef struct tutti_options {
    size_t struct_size;
    int rank, size; /* used only together with allgather, or the ticket of a meeting point */
    /* Your own blocking allgather, through which the ranks meet. It returns 0 on success.
     * tutti_init may call it several times, and nothing calls it afterwards. */
    int (*allgather)(const void *mine, void *all, size_t bytes, void *arg);
    void *arg;            /* for allgather, on_idle and on_log */
    const char *settings; /* lines of NAME=value, as in a settings file */
    /* A ticket from tutti_ticket_create; it cannot go with `allgather`. The setting TICKET does the
     * same, and either wins over ROOT and launchers. With a team's ticket, tutti_init waits until
     * tutti_team_grow admits the caller, and returns the grown team. */
    const tutti_ticket_t *ticket;
    const char *defaults; /* like `settings`, but a settings file wins over these lines */
    /* For a program whose exit handlers make collective calls. If not 0, the rank stays in the job
     * throughout those handlers, whatever the exit status, unless it has made calls on the GPU. */
    int stays_at_exit;
    /* For a program that has communication of its own to advance. A thread that waits in a call of
     * this job then never sleeps: while nothing happens it runs on_idle again and again, with no
     * lock held. */
    void (*on_idle)(void *arg);
    /* Gets each log line, without its newline, in place of standard error. It may run in any
     * thread, and must not call Tutti. The function and `arg` must stay valid for as long as the
     * process runs. */
    void (*on_log)(const char *line, void *arg);
    /* With the ticket of a meeting point: up to TUTTI_MAX_PARENTS teams that this process has
     * already. If all callers list one and the same team, each as a different rank of it, and that
     * team has not failed, no new job is started. tutti_init then makes its team from that parent,
     * as tutti_team_create does, and the settings of the parent's job apply. If several teams
     * qualify, the first in rank 0's list is taken. */
    tutti_team_t *const *parents;
    int parent_count;
    int *parent; /* gets the index of the parent that was taken, or -1 */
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

/* ---- Teams ----
 *
 * The functions that make a team from another can be non-blocking, with .request or .on_done. They
 * store the new team when the call ends, so the variable for it must stay valid until then. */

/* Joins a job, and stores the team of all its ranks in *world. It blocks until all ranks have
 * joined. They meet in the first of these ways that applies: options->allgather; a ticket; the
 * settings RANK, SIZE and ROOT; a launcher such as mpirun, srun or torchrun. With none of them, the
 * job is this caller alone.
 *
 * A process may join any number of jobs, and several of its threads may be ranks of one job. A
 * job's resources are released with its last team; requests and allocations last until they are
 * freed. */
tutti_status_t tutti_init(const tutti_options_t *options, tutti_team_t **world);

/* A collective of `parent`. The ranks that give the same color form a team, ordered by key and then
 * by their rank in the parent. A rank with a negative color gets NULL. how->label becomes the
 * team's name. */
tutti_status_t tutti_team_split(tutti_team_t *parent, int color, int key, tutti_team_t **team,
                                const tutti_call_t *how);

/* Makes the team whose rank i is ranks[i] of `parent`. Only the listed ranks call. Their calls are
 * matched by the list and how->label, independently of the parent's collectives, and work even
 * after the parent has failed. */
tutti_status_t tutti_team_create(tutti_team_t *parent, const int *ranks, int size,
                                 tutti_team_t **team, const tutti_call_t *how);

/* Makes a team of the ranks of `old`, in their order, without the `count` ranks in `exclude` and
 * without those that are dead, have left, or do not call before the timeout. `old` may have failed,
 * and the survivors need not agree on how its last calls ended.
 *
 * Every rank that gets TUTTI_OK has the same team. If a member dies while that team is being made,
 * it is returned already failed, and can be shrunk in turn. A shrink needs a majority of the ranks
 * that are not known to be gone, so a split network never yields two teams. A rank that is left
 * out, or finds no majority, gets TUTTI_ERR_ABORTED. */
tutti_status_t tutti_team_shrink(tutti_team_t *old, const int *exclude, int count,
                                 tutti_team_t **team, const tutti_call_t *how);

/* Any one rank may call this. It fails the team on every rank, so that calls in flight and later
 * ones return TUTTI_ERR_ABORTED with the reason. A call whose data has all arrived may still
 * succeed, and a team that has failed already keeps its first error. No process is ended. */
tutti_status_t tutti_team_abort(tutti_team_t *team, const char *reason);

/* A local call: the other ranks need not call, and teams may be destroyed in any order. If this
 * rank still has calls in flight, the team fails on all ranks with TUTTI_ERR_ABORTED. A call that
 * another thread posts at the same time returns that error too.
 *
 * It can wait in two cases. If the team's enqueued calls are all done on the GPU, it waits until
 * they have been compared with the peers' calls or time out; so does a normal exit. For a job's
 * last team it waits, at most for the setting TIMEOUT, until what this rank sent has arrived. */
tutti_status_t tutti_team_destroy(tutti_team_t *team);

/* Waits as tutti_team_destroy does for enqueued calls that are done on the GPU, but for `seconds`
 * at most. Call it before an abort, so that peers who are only late still finish those calls.
 * Returns TUTTI_IN_PROGRESS if the time is up, and else the team's status. */
tutti_status_t tutti_team_flush(tutti_team_t *team, double seconds);

/* Sets "NAME", "DESCRIPTION", "TIMEOUT", "CUDA_STREAM_PRIORITY", "REPRODUCIBLE" or "COMPRESSION"
 * for the team, on this rank alone. The last four take the values of the settings with those names,
 * and teams that are made from this one afterwards inherit them. The last two must be equal on all
 * ranks at each reduction; a persistent call keeps the values that it was prepared under. */
tutti_status_t tutti_team_set(tutti_team_t *team, const char *key, const char *value);

/* The caller's rank in the team, the team's size, and the rank in the whole job of the team's
 * `rank`. Each returns -1 for a NULL team or a rank outside it. */
int tutti_rank(const tutti_team_t *team);
int tutti_size(const tutti_team_t *team);
int tutti_world_rank(const tutti_team_t *team, int rank);

/* TUTTI_OK, or the error with which this rank knows the team to have failed. Neither function waits
 * for the peers. */
tutti_status_t tutti_team_status(const tutti_team_t *team);
const char *tutti_team_error(const tutti_team_t *team); /* "" until the team fails */

/* ---- Membership ---- */

/* A local call. With a team, it makes a ticket with which new processes queue for that team, and
 * for the teams that shrink and grow make of it. The ticket is good for as long as this rank is in
 * the job. All members' tickets feed one queue, and the first grow to decide takes a newcomer.
 *
 * With NULL, it opens a meeting point in this process for one new job, whose ranks each give the
 * ticket to tutti_init with options->rank and size. The meeting point closes once all have joined,
 * or after the setting TIMEOUT. */
tutti_status_t tutti_ticket_create(tutti_team_t *team, tutti_ticket_t *ticket);

/* A collective of a team that has not failed, with the same `least` and `most` on all ranks. It
 * waits until `least` newcomers are queued, and admits up to `most`. In *grown the members keep
 * their ranks and the newcomers follow, with world ranks that the job has never used. If there is
 * nobody to admit, or fewer than `least` by the timeout, every member gets TUTTI_OK and NULL, and
 * any newcomers stay queued. A missing member fails `team`, as in any collective; a newcomer that
 * dies once it is admitted fails only *grown. */
tutti_status_t tutti_team_grow(tutti_team_t *team, int least, int most, tutti_team_t **grown,
                               const tutti_call_t *how);

/* A vote, by which survivors decide whether to commit a step. Each member passes its vote in *flag.
 * Every rank that gets TUTTI_OK then has the same *flag: 1 if every member called in time with a
 * value other than 0, and else 0. The call works on a failed team, never fails a team, and needs
 * the majority that a shrink needs; after an error the outcome is unknown. A rank's nth agree on a
 * team is matched with the others' nth, independently of the team's collectives. */
tutti_status_t tutti_team_agree(tutti_team_t *team, int *flag, const tutti_call_t *how);

/* A local call. Writes, in rising order, the ranks of `team` that this rank knows to have died,
 * been cut off, or destroyed the team. Returns how many there are, even beyond `capacity`, or a
 * negative status. Another rank may know of others. */
int tutti_team_lost(const tutti_team_t *team, int *ranks, int capacity);

/* ---- Collectives ----
 *
 * All ranks of a team must post its collectives in the same order. Ranks whose calls differ in the
 * collective, the size in bytes or the root get TUTTI_ERR_MISMATCH. So do the ranks of a reduction
 * that differ in the type or the op. All other calls, including send and receive, use their type
 * only to count bytes: if the bytes agree, differing types are no error, and nothing is converted.
 * A rank that only sends may get TUTTI_OK from a mismatched call, and the error from a later one.
 *
 * Counts and offsets are in elements. Where a buffer holds a block for each rank, `count` is the
 * length of one block, and NULL offsets mean that the blocks follow each other. A buffer holds at
 * most 2^48 - 1 bytes. It may be NULL if it is empty or this rank has no use for it.
 *
 * A call's two buffers may overlap only to work in place, in one of these ways:
 *   - src == dst, where the two are of one size (for alltoallv, of one layout);
 *   - the smaller buffer is this rank's block of the larger;
 *   - src == dst for reduce_scatter(v), whose result then starts at the front.
 *
 * Several of a team's collectives may be in flight, and end in any order. A collective waits for an
 * earlier one of its team that writes what it uses or reads what it writes, so they may be chained.
 * A barrier waits for all earlier collectives, and later ones wait for it. Sends, receives and
 * other teams' calls are outside this order.
 *
 * Tutti copies `how`, the inputs that it points to, and the arrays of counts and offsets before the
 * function returns. */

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
/* Rank r gets the reduction over ranks 0 to r - 1. Rank 0's dst is not written. */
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

/* The v-variants take a count for each rank. gatherv and scatterv read the arrays only on the
 * root. */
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

/* Tags run from 0 to 2^31 - 1, and there is no wildcard tag. One sender's messages with one tag
 * keep their order. A receive must be for exactly the bytes that were sent, or the team fails with
 * TUTTI_ERR_MISMATCH. A send may end before its receive is posted, or wait for that.
 *
 * A receive from TUTTI_ANY_RANK takes a message of any sender, on host or CUDA memory, but cannot
 * have TUTTI_ENQUEUE. That constant is far from -1, so that `rank - 1` on rank 0 is an error. On
 * CUDA memory, tag 0 with a named peer takes the fastest path. */
enum { TUTTI_ANY_RANK = -0x7fffffff };
tutti_status_t tutti_send(tutti_team_t *team, const void *src, size_t count, tutti_type_t type,
                          int peer, int tag, const tutti_call_t *how);
tutti_status_t tutti_recv(tutti_team_t *team, void *dst, size_t count, tutti_type_t type, int peer,
                          int tag, const tutti_call_t *how);

/* ---- Requests ----
 *
 * Testing or waiting for one request advances every call of its job. When a request has ended, even
 * with an error, its host buffers belong to the caller again. */

/* Posts persistent requests in the order given, all or none. It does not wait for them to end,
 * though with TUTTI_ENQUEUE it can block as that flag describes. Of `how` it uses only .timeout,
 * .stream and TUTTI_ENQUEUE; where those are zero, each request keeps what it was prepared with.
 * The sends and receives of one batch advance together, so their order in it cannot cause a
 * deadlock, not even on a stream. */
tutti_status_t tutti_start(tutti_request_t *const *requests, size_t count, const tutti_call_t *how);
/* Both return the call's status once it has ended, and do not free the request. Until then
 * tutti_test returns TUTTI_IN_PROGRESS, and tutti_wait blocks. A persistent request that was never
 * started counts as ended. */
tutti_status_t tutti_test(tutti_request_t *request);
tutti_status_t tutti_wait(tutti_request_t *request);
/* Like tutti_wait, but returns TUTTI_IN_PROGRESS after `seconds`, while the call goes on. */
tutti_status_t tutti_wait_for(tutti_request_t *request, double seconds);
/* Returns TUTTI_ERR_ARGUMENT, and frees nothing, if the request has not ended. */
tutti_status_t tutti_request_free(tutti_request_t *request);
/* Advances the calls of all teams of this team's job, without blocking. */
void tutti_progress(tutti_team_t *team);

/* ---- Shared buffers ----
 *
 * Other ranks of the host can read a buffer from tutti_alloc directly, which saves a copy. Tutti
 * still copies where that is faster: in small calls, and on host memory in some calls between cores
 * that share no cache. Allocating is local, and ranks may mix such buffers, or parts of them, with
 * ordinary ones. The buffers are aligned to 256 bytes. TUTTI_MEMORY_DETECT means host memory here,
 * and CUDA memory is on the current device. A buffer serves all teams of the process, so `team` may
 * be NULL, even before the first tutti_init. */

tutti_status_t tutti_alloc(tutti_team_t *team, size_t bytes, tutti_memory_t memory, void **buffer);
/* Host memory that calls in flight still use is released once they have ended. For CUDA memory in
 * such use, tutti_free returns TUTTI_ERR_ARGUMENT, unless all those calls have TUTTI_ENQUEUE. */
tutti_status_t tutti_free(void *buffer);

/* ---- Information ---- */

const char *tutti_status_string(tutti_status_t status);
/* Why the calling thread's last failed call failed. */
const char *tutti_last_error(void);
/* Writes "library/algorithm" of the call that this rank last posted on the team, or "" if there was
 * none. */
tutti_status_t tutti_last_algorithm(const tutti_team_t *team, char *name, size_t capacity);
/* Writes this rank's flight recorder, the list of its last calls, to a file. With a NULL path the
 * file goes in the folder DUMP_DIR, where `tutti diagnose` can read it. */
tutti_status_t tutti_dump(tutti_team_t *team, const char *path);
const char *tutti_version(void);

/* Writes the program's present stacks as zero-terminated text, in lines like those of
 * tutti_call_t.stack. The main thread's stack comes first, and an empty line ends it. The writer
 * runs in a thread of Tutti's own, with no lock held, and must not call Tutti. Tutti waits for it
 * for half a second at most. */
typedef void tutti_stack_writer_t(char *text, size_t capacity, void *arg);

/* A local call. This rank's dumps then include the writer's text. A warning or timeout on a rank
 * that waits for this one includes the main thread's stack. A job has one writer, until NULL or
 * another writer replaces it, or the job's last team is destroyed. After that, the old writer can
 * still be running only if it has hung. */
tutti_status_t tutti_set_stack_writer(tutti_team_t *team, tutti_stack_writer_t *writer, void *arg);

/* ---- For profilers ---- */

typedef enum tutti_stage { TUTTI_POSTED, TUTTI_STARTED, TUTTI_ENDED } tutti_stage_t;

/* An event is valid until the observer returns. Later releases may add fields at the end. */
typedef struct tutti_event {
    tutti_stage_t stage;
    tutti_status_t status; /* TUTTI_IN_PROGRESS before the end */
    unsigned long long id; /* the same at all stages of a call, and for no other of this job */
    /* A collective's number on its team, from 1; 0 for send and recv. On a team that was made from
     * another, the making is number 1. */
    unsigned long long sequence;
    const tutti_team_t *team;
    const char *team_name, *collective, *label, *library, *algorithm;
    size_t src_bytes, dst_bytes;
    int blocking;
} tutti_event_t;

/* An observer runs in whichever thread advances the call, with the job locked. It must be brief,
 * and may call no Tutti function but tutti_rank, tutti_size and tutti_world_rank. */
typedef void tutti_observer_t(const tutti_event_t *event, void *arg);

/* An observer sees the calls of all teams of this team's job. A job has room for eight. */
tutti_status_t tutti_observe(tutti_team_t *team, tutti_observer_t *observer, void *arg);
tutti_status_t tutti_unobserve(tutti_team_t *team, tutti_observer_t *observer, void *arg);

#ifdef __cplusplus
}
#endif
#endif
