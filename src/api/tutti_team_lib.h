/* All that a team library sees of Tutti's core. UNSTABLE: any release may change this header, and
 * then raises TUTTI_TEAM_LIB_ABI. examples/team_lib.c is a complete library.
 *
 * A module is a file tutti_NAME.so that defines `const tutti_team_lib_t tutti_team_lib`. The core
 * makes one call at a time into the library for each job, and none of them may block. */
#ifndef TUTTI_TEAM_LIB_H
#define TUTTI_TEAM_LIB_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#include "tutti.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TUTTI_TEAM_LIB_ABI 10

/* ---- A call's arguments ---- */

typedef enum tutti_collective {
    TUTTI_BARRIER,
    TUTTI_BROADCAST,
    TUTTI_ALLREDUCE,
    TUTTI_REDUCE,
    TUTTI_SCAN,
    TUTTI_EXSCAN,
    TUTTI_REDUCE_SCATTER,
    TUTTI_ALLGATHER,
    TUTTI_ALLTOALL,
    TUTTI_GATHER,
    TUTTI_SCATTER,
    TUTTI_REDUCE_SCATTERV,
    TUTTI_ALLGATHERV,
    TUTTI_ALLTOALLV,
    TUTTI_GATHERV,
    TUTTI_SCATTERV,
    TUTTI_SEND,
    TUTTI_RECV,
    TUTTI_COLLECTIVE_COUNT
} tutti_collective_t;

#define TUTTI_BIT(collective) (1U << (collective))

/* What all ranks of a call must have in common. It travels with every message and flag; a receiver
 * compares it with its own, and the core can read the peer's call back out of it. */
typedef struct tutti_signature {
    uint64_t what, which;
} tutti_signature_t;

static inline bool tutti_same_call(tutti_signature_t a, tutti_signature_t b)
{
    return a.what == b.what && a.which == b.which;
}

/* One of a call's buffers: one block, or a block for each rank. */
typedef struct tutti_buffer {
    char *base;                     /* NULL if it is empty or this rank does not use it */
    size_t count;                   /* elements in a block; in the longest, if they differ */
    const size_t *counts, *offsets; /* both set if the blocks differ, else both NULL */
    bool per_rank;
} tutti_buffer_t;

static inline size_t tutti_block_count(const tutti_buffer_t *buffer, int block)
{
    return buffer->counts ? buffer->counts[block] : buffer->count;
}

static inline size_t tutti_block_offset(const tutti_buffer_t *buffer, int block)
{
    if (buffer->offsets)
        return buffer->offsets[block];
    return buffer->per_rank ? (size_t)block * buffer->count : 0;
}

/* The ways in which a reduction may combine the ranks' values. Each of the first three is stricter
 * than the one before it. */
typedef enum tutti_order {
    TUTTI_ORDER_ANY,    /* any fixed order */
    TUTTI_ORDER_RANKS,  /* lower ranks on the left, bracketed in any way */
    TUTTI_ORDER_SERIAL, /* ((x0 op x1) op x2) ... */
    TUTTI_ORDER_TREE    /* as TUTTI_REPRODUCIBLE_TREE says */
} tutti_order_t;

/* A rank's factor in a TUTTI_SCALED_SUM, as the call's type takes it. */
typedef union tutti_scale {
    double real;
    uint64_t whole; /* products wrap, so only the type's own bits count */
} tutti_scale_t;

/* A call's arguments. They are checked once and then constant, except that `set_scale` may set the
 * scale. */
typedef struct tutti_args {
    tutti_collective_t collective;
    tutti_memory_t memory;
    tutti_type_t type;
    tutti_op_t op;       /* 0 unless the collective reduces */
    tutti_order_t order; /* what the algorithm must keep */
    int root;            /* or the peer of a send or receive */
    int tag;
    bool in_place;
    bool needs_input_copy; /* in place, and a result lands on input that another result needs */
    tutti_buffer_t src, dst;
    size_t element_size; /* 1 unless it reduces: ranks may describe the same bytes by other types */
    size_t bytes; /* of the larger buffer, alike on all ranks; 0 where only pairs know sizes */
    tutti_scale_t scale;
    /* NULL, or in place of `scale` the element on the device that holds it. A launcher's kernels
     * read that element, and the stream table fetches it for all other algorithms; see the service
     * `set_scale`. */
    const void *device_scale;
    const tutti_reducer_t *reducer;
    /* 0 or a format. An algorithm that does not compress ignores it. */
    tutti_compression_t compression;
} tutti_args_t;

/* ---- Tasks ---- */

/* How whatever a task waits for tells the core that the task can go on. Waking only puts the task
 * on a queue, so it is safe at any time under the job's lock, and any number of times. */
typedef struct tutti_waker {
    void (*wake)(struct tutti_waker *waker);
} tutti_waker_t;

static inline void tutti_wake(tutti_waker_t *waker)
{
    if (waker)
        waker->wake(waker);
}

/* A team's collectives run in slots. Every rank gives a call the same slot, and a slot runs its
 * calls one at a time in the order of posting. Calls in different slots may start and end in any
 * order, and in a different one on each rank, so a task must never wait for one in another slot.
 * Large calls, and those whose sizes only pairs know, take the first slots in turn; small calls
 * take the others, and so overtake them. */
enum {
    TUTTI_LARGE_SLOTS = 2,
    TUTTI_SMALL_SLOTS = 16,
    TUTTI_MAX_SLOTS = TUTTI_LARGE_SLOTS + TUTTI_SMALL_SLOTS
};
#define TUTTI_SMALL_CALL_BYTES ((size_t)64 << 10)

enum { TUTTI_TASK_ROOM = 160 };

/* One run of a call in one library. It stays at one address from `init` to `finalize`. */
typedef struct tutti_task {
    const tutti_args_t *args;
    const struct tutti_group *group;
    void *team;    /* the library's state for the group, from team_open */
    int algorithm; /* index into the library's algorithms */
    int slot;
    uint64_t sequence;           /* of the call on the user's team; nested calls share it */
    tutti_signature_t signature; /* likewise */
    void *stream;
    tutti_waker_t waker;

    /* The core clears these before `post` and `progress`, and reads them afterwards. */
    bool progressed; /* the task got further, which keeps the rank awake */
    bool sleeps;     /* `progress` need not be called again until `waker` has been woken */

    /* Calls on CUDA memory. */
    bool enqueued, captured;
    bool high_priority; /* for streams of the library's own */
    bool is_followed;   /* for a launcher: it is not enqueued, but a call behind it is */
    int device;         /* for a launcher: the GPU of the call, which is current in `launch` */

    /* For the stream table alone. */
    bool launches_late; /* the caller of an enqueued call has to wait for its end */
    bool in_batch;      /* it is enqueued together with other calls */
    bool awaits_stream; /* nothing has been sent yet, since the caller's earlier work is not done */
    bool host_algorithm; /* it is one for host memory, over `transport` if it is a plan */
    /* When a replay has come to a captured call, its stream stores `ticket` in that pinned word. */
    uint32_t *mailbox, ticket;
    bool on_executor; /* it is a plan or that of a library with `uses_executor` */
    /* A plan's transport and radix. The stream table otherwise gets one that reaches the team. */
    const struct tutti_transport *transport;
    int radix;

    /* The library's own, and uninitialised. State that does not fit in `room` comes from a pool. */
    void *state;
    uint64_t room[TUTTI_TASK_ROOM / sizeof(uint64_t)];
} tutti_task_t;

/* The transport tag of one fragment of a collective. User tags have the top bit set. */
static inline uint64_t tutti_task_tag(const tutti_task_t *task, size_t fragment)
{
    return (uint32_t)task->sequence | (uint64_t)(fragment & 0x7fffffff) << 32;
}

/* `post` and `progress` return TUTTI_IN_PROGRESS until the task has ended, and each call works on
 * about one fragment at most, since the job is locked meanwhile. The others may be NULL. */
typedef struct tutti_task_ops {
    /* Takes what the task needs. After an error nothing else is called. */
    tutti_status_t (*init)(tutti_task_t *task);
    tutti_status_t (*post)(tutti_task_t *task);
    tutti_status_t (*progress)(tutti_task_t *task);
    /* The team has failed, perhaps by this task's own error. Once this returns, nothing may touch
     * the call's buffers but work that is already on its stream. It may wait 0.1 s for that. */
    void (*cancel)(tutti_task_t *task);
    void (*finalize)(tutti_task_t *task);
} tutti_task_ops_t;

/* ---- Memory and executors ----
 *
 * Each kind of memory has one table of each. Their functions that return text return NULL on
 * success, and else what went wrong. */

/* outputs[j][i] = sources[0][i] op sources[1][i] op ..., from left to right in one pass. An output
 * may be one of the sources. An accumulator has the wider type of the arithmetic rules, and an
 * average's is not yet divided.
 *
 * With `compression`, accumulators are stored in that format, and at least one side has them. There
 * is then one output, which is no source, and at most one source of the call's own type. */
typedef struct tutti_local_reduce {
    tutti_type_t type;
    tutti_op_t op;
    bool from_accumulators, to_accumulators;
    int divisor; /* for an average */
    int source_count, output_count;
    const void *const *sources;
    void *const *outputs;
    const tutti_scale_t *scales; /* one for each source, for TUTTI_SCALED_SUM of inputs */
    size_t count;
    /* In place of `scales` for a single source, as in tutti_args_t. */
    const void *device_scale;
    bool as_tree;                    /* in TUTTI_ORDER_TREE, and not from left to right */
    tutti_compression_t compression; /* 0 or a format */
} tutti_local_reduce_t;

/* Names memory to another rank of the host. Host memory needs only the first two fields. */
typedef struct tutti_handle {
    uint64_t owner, offset;
    uint64_t base, allocation;
    struct {
        uint64_t owner, offset;
    } notice; /* host memory in which the owner says how to map it, and whether it has been freed */
} tutti_handle_t;

/* The GPU that a thread uses. */
typedef struct {
    uint64_t identity; /* of this GPU, or this MIG slice, among all */
    uint32_t view;     /* equal for processes that see the same GPUs */
    uint32_t peers;    /* a bit for the index of each that it can map */
    uint32_t nvlinks;  /* the same for those that it reaches over NVLink, through a switch too */
    uint8_t index;
    bool known;     /* else the thread has not chosen one yet, and the fields above are zero */
    bool is_only;   /* the host has no other */
    bool is_slice;  /* of a GPU that MIG has divided */
    uint8_t queues; /* hardware queues, which all streams of the process on one GPU share */
} tutti_gpu_t;

/* A memory table: how to allocate one kind of memory, and how other ranks of the host reach it. */
typedef struct tutti_memory_ops {
    bool (*detect)(const void *address);
    const char *(*allocate)(size_t bytes, void **buffer);
    /* False if the buffer is not from `allocate`. With `users`, a counter inside the buffer, the
     * memory stays until the ranks that map it have counted down to zero. For host memory the
     * counter may also be the first word of another buffer, and the two then stay together. */
    bool (*release)(void *buffer, const uint32_t *users);
    /* False if peers cannot reach these bytes. */
    bool (*share)(const void *address, size_t bytes, tutti_handle_t *handle);
    /* The address is good until the owner frees the memory, and at most until `unmap`. */
    const char *(*map)(const tutti_handle_t *handle, void **address);
    void (*unmap)(void *address);
    /* Makes device `index`, modulo their number, the calling thread's current one. */
    const char *(*use_device)(int index);
    void (*probe)(tutti_gpu_t *gpu);
    /* Host memory only. `reserve` is `allocate` without the memory behind the addresses: a part may
     * be touched once it has been committed, which puts it on that NUMA node unless that is -1. */
    const char *(*reserve)(size_t bytes, void **buffer);
    const char *(*commit)(void *address, size_t bytes, int node);
    /* Host memory only. Between these, what was mapped of that owner outlasts the job. */
    void (*retain_peer)(uint64_t owner);
    void (*release_peer)(uint64_t owner);
    /* Device memory only: host memory that devices reach at the same address. It is not cleared.
     * Releasing it never waits for the device. */
    const char *(*allocate_pinned)(size_t bytes, void **buffer);
    void (*release_pinned)(void *buffer);
    /* The same for memory on the current device, which must have no work left on it. */
    const char *(*allocate_scratch)(size_t bytes, void **buffer);
    void (*release_scratch)(void *buffer);
    /* Device memory only: as a program allocates it without Tutti. For `tutti perf` and `tune`. */
    const char *(*allocate_plain)(size_t bytes, void **buffer);
    void (*release_plain)(void *buffer);
    /* Device memory only, and may be NULL. A positive `change` says that so many calls begin,
     * before their first launch, and a negative one that so many have ended. Idle memory is freed
     * only while no call is running. Beginning may take some milliseconds. */
    void (*note_busy)(int change);
    bool (*is_busy)(void); /* whether any such call is running */
} tutti_memory_ops_t;

/* An executor table: how to copy and reduce one kind of memory. The work of one stream is done in
 * order, and its description is copied before the function returns. */
typedef struct tutti_executor_ops {
    /* One side of a copy may be host memory; on a task's stream, only from `allocate_pinned`. */
    const char *(*copy)(void *to, const void *from, size_t bytes, void *stream);
    const char *(*reduce)(const tutti_local_reduce_t *reduce, void *stream);
    /* NULL if work is done when those two return. `record` notes the end of the stream's work in
     * *event, which it creates if that is NULL; `query` says whether the executor got there. */
    const char *(*record)(void *stream, void **event);
    const char *(*query)(void *event, bool *reached);
    void (*destroy_event)(void *event);
    /* NULL if there are no devices. Makes *device current until `leave`. If that is -1, it is
     * first set to the device of the address. */
    const char *(*enter)(const void *address, int *device);
    void (*leave)(void);
    /* May be NULL. Loads the code of all reductions on the current device, which may wait for all
     * work that is on it. A `reduce` has to do so otherwise. */
    const char *(*load)(void);
} tutti_executor_ops_t;

/* ---- Transport ---- */

/* Where the network reads a part of a CUDA message, or writes it. The network may go on using the
 * window of a transfer that has not ended well. */
typedef struct tutti_window {
    struct iovec bytes;
    bool on_device; /* else in pinned memory */
} tutti_window_t;

/* One message. A receive takes the oldest one from `peer` with its team and tag. The transport sets
 * `status`, and wakes `waker` when the transfer has ended or paused. */
typedef struct tutti_transfer {
    int peer; /* in the world; a receive replaces TUTTI_ANY_RANK with the sender */
    int piece_count;
    const struct iovec *pieces;
    size_t bytes;
    uint64_t team_id, tag;
    tutti_signature_t signature;
    tutti_waker_t *waker; /* may be NULL */
    /* What was sent instead, after TUTTI_ERR_MISMATCH. */
    tutti_signature_t peer_signature;
    size_t peer_bytes;
    /* A send with this names CUDA memory, and pauses if the receiver wants the bytes in its
     * pieces. A receive with it pauses with the sender's handle there, if the sender has one. */
    tutti_handle_t *device;
    /* With `device`, between hosts: a receive pauses once it has the sender's window in its own. */
    const tutti_window_t *window;
    const char *problem; /* after TUTTI_ERR_PEER_LOST, a cause that lies with this rank, or NULL */
    bool is_bulk;        /* of a call so large that a further round trip costs it little */
    bool paused;
    tutti_status_t status; /* this field and the next belong to the transport */
    void *state;
} tutti_transfer_t;

/* The costs from which algorithms are chosen, in seconds. */
typedef struct tutti_link {
    double latency, per_message, per_byte;
    size_t message_bytes; /* the size of message that keeps a pipeline busiest */
    int capacity;         /* how many ranks of a host can use it at once at full speed; 0 means 1 */
} tutti_link_t;

/* What carries a transport's data, for people to read. */
typedef struct tutti_wire {
    char carriers[256];       /* transports and devices: "tcp/eth0, tcp/eth1" */
    char large_messages[128]; /* how they move: "read in place", or "copied, because ..." */
} tutti_wire_t;

/* Bytes of calls' data, since the job began. */
typedef struct tutti_traffic {
    uint64_t copied; /* by Tutti: into packets, out of them, and between a plan's blocks */
    uint64_t read;   /* by the network, from a peer's buffer straight into this rank's */
} tutti_traffic_t;

/* How a network reads CUDA memory, if it does: by RDMA, or by CUDA copies of its own. */
typedef enum { TUTTI_NOT_DIRECT, TUTTI_DIRECT_BY_RDMA, TUTTI_DIRECT_BY_COPIES } tutti_direct_t;

/* A library with a transport needs nothing more: the core runs every plan and send/recv over it,
 * and scores them in the library's name. */
typedef struct tutti_transport {
    void (*send)(void *self, tutti_transfer_t *transfer);
    void (*receive)(void *self, tutti_transfer_t *transfer);
    /* When it returns, the transfer's pieces are never touched again. It wakes nothing. */
    void (*cancel)(void *self, tutti_transfer_t *transfer);
    /* Drops what has arrived for a team, and what still will. */
    void (*forget)(void *self, uint64_t team_id);
    /* Lets a paused transfer go on, once its pieces are filled or its data is copied. NULL if the
     * transport does not know of `device`. */
    void (*resume)(void *self, tutti_transfer_t *transfer);
    /* May be NULL. Many messages are about to use parts of this host memory, and a network that has
     * to register memory should do that for all of them at once. */
    void (*register_buffer)(void *self, struct iovec buffer, bool is_written);
    void *self;
    tutti_link_t link;        /* as this rank sees it; the ranks then agree on one */
    const tutti_wire_t *wire; /* may be NULL */
    tutti_traffic_t *traffic; /* likewise */
    int score;                /* its plans score from here to 9 more */
    bool may_round;           /* 16-bit sums may travel as 16 bits */
    tutti_direct_t direct;    /* on all ranks, or on none */
} tutti_transport_t;

/* ---- The job, the team, and the core's services ---- */

/* A host has room for this many ranks beyond those that it began with. */
enum { TUTTI_HOST_ROOM = 256 };

/* Founders are the ranks that began the job, and newcomers those that joined it later. Each rank
 * numbers a newcomer's host and index by itself, and may reuse those of a peer that is removed. */
typedef struct tutti_locality {
    int host;          /* equal for ranks that share memory: the world rank of the first */
    int host_rank;     /* its index among the ranks of that host */
    int package, node; /* that its cores are in; -1 if in several, or if the host has one node */
    int cache;         /* the same for the last-level cache; -1 too on a host with few ranks */
    int pid;
    char host_name[64];
} tutti_locality_t;

/* One way between the hosts over IP. Rail i of each rank reaches rail i of every other. */
enum { TUTTI_MAX_RAILS = 8 };
typedef struct tutti_rail {
    char interface[16];
    uint8_t address[16]; /* this host's; IPv4 in its IPv6-mapped form */
    bool is_near;        /* this rank sends large messages on it; it receives on all rails */
} tutti_rail_t;

/* The sizes may grow between calls into a library, and `localities` may then move. The old array
 * can still be read. A locality counts once its rank is added or in a team. */
typedef struct tutti_job {
    int rank, size;
    int founder_count;
    int host_count, host_size; /* of the ranks that this one has met, even if they are gone */
    bool has_network;          /* the job spanned hosts when its transports were opened */
    const tutti_locality_t *localities; /* by world rank */
    const char *interfaces;             /* that lead to the peers, separated by commas */
    bool interfaces_chosen;             /* the user named them */
    int rail_count;                     /* at least 1; a newcomer may have fewer */
    const tutti_rail_t *rails;          /* the control links take the first */
    int first_port, last_port;          /* for whatever listens; both 0 if any port will do */
    const tutti_link_t *network;        /* agreed on once all libraries have connected, or NULL */
    bool oversubscribed;                /* ranks outnumber their cores or their CPU quota */
    size_t core_cache_bytes;            /* of the last cache that a core has to itself */
    size_t shared_cache_bytes;          /* this rank's part of the last-level cache */
    /* The settings HOST_COPY and CUDA_DIRECT. */
    enum { TUTTI_COPY_AUTO, TUTTI_COPY_CACHED, TUTTI_COPY_STREAMING, TUTTI_COPY_SINGLE } host_copy;
    enum { TUTTI_DIRECT_AUTO, TUTTI_DIRECT_ALWAYS, TUTTI_DIRECT_NEVER } cuda_direct;
    bool connects_lazily;     /* CUDA_CONNECT is lazy, which it is on all ranks or on none */
    const char *nccl_library; /* the setting NCCL_LIBRARY, or "" */
    bool has_direct; /* a transport reads CUDA memory; known once libraries have connected */
    tutti_gpu_t gpu; /* the last that this rank is known to have used, as of each team_open */
    uint64_t gpu_id; /* a hash of the setting GPU_ID, or 0 */
    /* Ranks of this host that are asleep, or do not poll all their tasks. After a store that a peer
     * may be waiting for, issue a sequentially consistent fence, read this, and unless it is zero
     * call `wake_team`, or from a transport `wake`. */
    const uint32_t *sleepers;
} tutti_job_t;

typedef struct tutti_group {
    const tutti_job_t *job;
    uint64_t id; /* the same on all members, and never used again */
    int rank, size;
    const int *world_ranks;
    bool one_host;
    bool is_sub_team; /* a library made it, for nested calls */
} tutti_group_t;

/* An algorithm that the library proposes for calls of first_byte to last_byte bytes. Among the
 * candidates that fit a call, the highest score wins. */
typedef struct tutti_candidate {
    tutti_collective_t collective;
    tutti_memory_t memory;
    size_t first_byte, last_byte;
    int algorithm;
    int score;
    tutti_order_t order; /* the strictest that it keeps, up to TUTTI_ORDER_SERIAL */
    bool custom;         /* it can apply a tutti_reducer_t */
    /* NULL for all calls. It may look only at the type, the op, the order and the element size. */
    bool (*accepts)(const tutti_args_t *call);
    bool keeps_tree; /* it can keep TUTTI_ORDER_TREE too */
    /* It runs only calls with a compression, and for those wins over all other candidates. */
    bool compresses;
} tutti_candidate_t;

typedef struct tutti_reason {
    char text[256];
} tutti_reason_t;

typedef enum tutti_log_level {
    TUTTI_LOG_ERROR,
    TUTTI_LOG_WARN,
    TUTTI_LOG_INFO,
    TUTTI_LOG_DEBUG
} tutti_log_level_t;

struct tutti_device_transfer;

typedef struct tutti_services {
    /* Both return NULL if that kind of memory is not available. */
    const tutti_memory_ops_t *(*memory)(tutti_memory_t kind);
    const tutti_executor_ops_t *(*executor)(tutti_memory_t kind);
    const struct tutti_queue_ops *(*queues)(void); /* NULL without CUDA memory */
    void (*log)(const tutti_job_t *job, tutti_log_level_t level, const char *format, ...)
        __attribute__((format(printf, 3, 4)));
    void (*wake)(const tutti_job_t *job, int world_rank);
    /* Wakes the other ranks of a team within a host, and tells them to poll its tasks. */
    void (*wake_team)(const tutti_group_t *group);
    /* Whether that rank has died or left the job. */
    bool (*gone)(const tutti_job_t *job, int world_rank);
    /* In seconds, without the time in which this process was suspended. */
    double (*clock)(const tutti_job_t *job);
    /* What that rank's job_open gave as its address, from add_peer until remove_peer. It is aligned
     * to 8 bytes. */
    const void *(*address)(const tutti_job_t *job, const char *library, int world_rank);
    /* During team_connect. */
    void (*add_candidate)(const tutti_group_t *group, const tutti_candidate_t *candidate);
    /* Both fail the team on every rank, and return what the task is to return. For `mismatch` that
     * may be TUTTI_IN_PROGRESS, while the core looks for an earlier cause. */
    tutti_status_t (*fail)(const tutti_group_t *group, tutti_status_t status, const char *format,
                           ...) __attribute__((format(printf, 3, 4)));
    tutti_status_t (*mismatch)(const tutti_task_t *task, int rank, tutti_signature_t theirs);
    /* The same for a launcher's kernel, which knows of no task but its signature. */
    tutti_status_t (*kernel_mismatch)(const tutti_group_t *group, tutti_signature_t own, int rank,
                                      tutti_signature_t theirs);
    /* Fails every team that this rank shares with another, for a cause that lies with this rank. */
    void (*fail_job)(const tutti_job_t *job, tutti_status_t status, const char *problem);
    /* From the destructor of a module, if leaving a job needs a library that unloads after it. */
    void (*leave_jobs)(void);
    /* In a launcher's `ready`: the transfers that the launch will have, at most two for each rank.
     * Returns their number. */
    int (*list_transfers)(const tutti_task_t *task, struct tutti_device_transfer *transfers);

    /* For libraries that build on others. `sub_team` begins a team of some of the group's ranks,
     * on which `library`, if given, is not a candidate; it is destroyed with the group, and fails
     * with it. `nested` posts a call on such a team, and works out args->bytes. The call has the
     * slot, signature, stream and deadline of `outer`, whose waker it wakes when it ends; within
     * one slot, all ranks must post in the same order. `outer` is NULL during team_connect, where
     * an allgather is how a library exchanges more than its team info. `finish` returns
     * TUTTI_IN_PROGRESS until the request has ended, and then frees it. */
    tutti_status_t (*sub_team)(const tutti_group_t *group, const char *library, const int *ranks,
                               int size, tutti_team_t **team, tutti_request_t **request);
    tutti_status_t (*nested)(tutti_team_t *team, tutti_task_t *outer, const tutti_args_t *args,
                             tutti_request_t **request);
    tutti_status_t (*finish)(tutti_request_t *request);

    /* `delegate` runs the `host_algorithm` of a task on these host buffers, as a request to
     * `finish`, and `delegate_on_stream` the algorithm of one that is `on_executor`, on its own
     * buffers. `transfer_for` addresses a message of the task to or from a rank, and
     * `transfer_failed` says what the task is to return when that has failed. */
    tutti_status_t (*delegate)(tutti_task_t *task, char *src, char *dst, tutti_request_t **request);
    tutti_status_t (*delegate_on_stream)(tutti_task_t *task, void *stream,
                                         tutti_request_t **request);
    tutti_transfer_t (*transfer_for)(tutti_task_t *task, int rank);
    tutti_status_t (*transfer_failed)(tutti_task_t *task, const tutti_transfer_t *transfer);
    /* For the stream table: sets the task's `scale` from a copy of its `device_scale`. */
    void (*set_scale)(tutti_task_t *task, const void *element);
} tutti_services_t;

/* ---- Streams ---- */

/* A batch's collectives go on their streams in the main pass. */
enum { TUTTI_PASSES = 3, TUTTI_MAIN_PASS = 1, TUTTI_NO_PASS = -1 };
typedef enum { TUTTI_GRAPH_IDLE, TUTTI_GRAPH_WAITS, TUTTI_GRAPH_GONE } tutti_replay_t;

/* The stream table, from the library that brings CUDA memory. It runs that library's own
 * algorithms, and the calls on CUDA memory that are selected as if on the host. The first three
 * functions are called without the job's lock; `prepare` and `enqueue` return NULL or what went
 * wrong. `enqueue` is called for each pass over a batch, or else once with TUTTI_NO_PASS. A
 * captured call is tested and finished once for each replay. */
typedef struct {
    bool (*is_capturing)(void *stream);
    const char *(*prepare)(tutti_task_t *task, void **state);
    const char *(*enqueue)(void *state, int pass);
    tutti_status_t (*test)(void *state);
    /* After an error, nothing holds the call's stream back any more. */
    void (*finish)(void *state, tutti_status_t status);
    void (*forget)(void *state);
    tutti_replay_t (*replayed)(void *state);
} tutti_stream_ops_t;

/* ---- Launchers ----
 *
 * A launcher runs a call on CUDA memory as work on a stream, which meets the other ranks' work on
 * the device. The core chooses the stream, orders the launches, notices their end, keeps their
 * deadlines and compares the ranks' calls, so a launcher has no task functions.
 *
 * All ranks launch a team's collectives in one order, and the core keeps them in that order on the
 * device. It also keeps the messages from one rank to another in order, independently of all other
 * calls. Captured calls pair up only with captured calls, and run whenever their graphs are
 * replayed. */

/* A word of pinned memory, to which a stream or kernel stores `ticket` when its work is done. */
typedef struct {
    uint64_t *word;
    uint64_t ticket;
} tutti_mark_t;

typedef struct tutti_device_transfer {
    int peer;
    bool sends;
    char *address;
    size_t bytes; /* never 0 */
} tutti_device_transfer_t;

typedef struct {
    void *stream;
    const char *src; /* the call's input, or a copy of it if the call needs one */
    /* Where only pairs know the sizes, these are all that the call has to do. They must advance
     * together. Each peer has launched or will launch the other end, and none is this rank. */
    const tutti_device_transfer_t *transfers;
    int transfer_count;
    tutti_mark_t mark; /* for a launcher that stores marks, unless the call is captured */
} tutti_launch_t;

/* Work that has begun on the device, and is held up. */
typedef struct {
    uint64_t id; /* differs from that of every earlier wait */
    tutti_collective_t collective;
    tutti_signature_t signature; /* as in its task */
    int peer;                    /* a rank that it waits for, or -1 if that is not known */
} tutti_device_wait_t;

/* `team` is the library's state, from team_open. */
typedef struct {
    unsigned algorithms;   /* a bit for each of the library's that it runs; never on a sub-team */
    bool stores_marks;     /* its kernels do; else the core records an event */
    bool finds_mismatches; /* its kernels do; else the core compares on the host meanwhile */
    bool works_in_place;   /* it needs a copy of the input only for a call that has counts */

    /* Polled before the first launch, until it is no longer in progress: with TUTTI_ANY_RANK on all
     * ranks for collectives, and else on one or both ends for messages with that peer. The
     * transport reaches the whole team, and tags with TUTTI_LAUNCHER_TAG are free on it.
     * TUTTI_ERR_UNSUPPORTED, if all those ranks get it, passes the calls on to other algorithms. */
    tutti_status_t (*connect)(void *team, const tutti_transport_t *transport, int device, int peer);
    /* May be NULL. Polled once it is a call's turn. One that is enqueued or followed should not
     * be kept waiting for peers, unless the job connects lazily. TUTTI_ERR_UNSUPPORTED makes an
     * enqueued one a blocking one. */
    tutti_status_t (*ready)(const tutti_task_t *task);
    /* For an enqueued call it comes in the caller's thread, without the job's lock, and so beside
     * the library's other functions. It may wait for room on the stream, and never for a peer. The
     * buffers of a captured collective may be empty. Returns NULL, or what went wrong. */
    const char *(*launch)(const tutti_task_t *task, const tutti_launch_t *launch);
    /* Polled while work may be on the device, and every few milliseconds from the first `connect`
     * on. An error fails the team. In progress means that work which has ended does not count. */
    tutti_status_t (*check)(void *team);
    /* Whether a captured call, or else another, is held up. */
    bool (*is_waiting)(void *team, bool captured, tutti_device_wait_t *wait);
    /* The team has failed or is being destroyed, and this comes once. Work on the device must now
     * end soon, and so must each later replay of a graph, after team_close too. */
    void (*abort)(void *team, bool is_orderly);
} tutti_launcher_t;

#define TUTTI_LAUNCHER_TAG ((uint64_t)5 << 61)

/* What the core needs to order launches, from the library that brings CUDA memory. Those that
 * return text return NULL on success. They expect the stream's device to be current. */
typedef struct tutti_queue_ops {
    /* Without the lock, before a team's first launch: does what may have to wait for the device. */
    const char *(*get_ready)(int device, bool high_priority);
    uint64_t (*capture_of)(void *stream); /* names the capture that it is in, or 0 */
    uint64_t (*identify)(void *stream);   /* one handle may mean another stream in each thread */
    bool (*is_idle)(void *stream);
    const char *(*create)(bool high_priority, void **stream);
    void (*destroy)(void *stream);
    const char *(*wait_for_event)(void *stream, void *event);
    const char *(*wait_for_mark)(void *stream, tutti_mark_t mark);
    /* Device memory for the work that the stream gets between the two. */
    const char *(*allocate)(void *stream, size_t bytes, void **buffer);
    const char *(*release)(void *stream, void *buffer);
} tutti_queue_ops_t;

/* ---- A team library ---- */

typedef struct tutti_algorithm {
    const char *name;
    unsigned collectives; /* TUTTI_BIT of each */
} tutti_algorithm_t;

/* What a rank tells the others when a team is made. */
typedef struct tutti_team_info {
    uint64_t words[8];
} tutti_team_info_t;

/* Any function may be NULL. One that takes a reason declines by filling it in and returning false.
 * A team uses a library only if none of its ranks declines, and so does a job (or with `one_host`,
 * each of its hosts). */
typedef struct tutti_team_lib {
    unsigned abi; /* TUTTI_TEAM_LIB_ABI; always the first field */
    const char *name;
    const char *summary;
    const tutti_algorithm_t *algorithms; /* ends with a NULL name */
    bool one_host;                       /* it serves only teams within a host */
    bool makes_sub_teams; /* so it serves only teams that another library has a transport for */
    /* Its algorithms reach CUDA memory only through the executor table and nested calls, on the
     * task's stream. The stream table then orders them with the caller's work, as it does plans. */
    bool uses_executor;
    /* How many of a team's small calls it can run at once, beside TUTTI_LARGE_SLOTS large ones: a
     * power of two. On a sub-team it must then serve every slot up to TUTTI_MAX_SLOTS. With 0 each
     * call runs alone on its team, in slot 0, and the library gets no nested calls from those that
     * run several. The plans over a library's transport use all slots whatever this is. */
    int small_slots;
    /* Its tasks reach no cancellation point but through the services. That saves a small call the
     * time of putting cancellation off. */
    bool is_cancel_safe;
    const tutti_memory_ops_t *cuda_memory;
    const tutti_executor_ops_t *cuda_executor;
    const tutti_stream_ops_t *streams;
    const tutti_queue_ops_t *queues;
    const tutti_launcher_t *launcher; /* as with sub-teams, another library must have a transport */

    /* Once in a process, before all else. */
    bool (*load)(const tutti_services_t *services, tutti_reason_t *reason);

    /* `address` gets what the other ranks need to reach this one; see the service `address`. */
    bool (*job_open)(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason);
    /* Another rank, before the first team that has both: at start-up each founder, and later each
     * that is new to this rank. The peer may have sent to this rank already. Declining a later one
     * fails that team. A library with `one_host` gets only the ranks of this host. */
    bool (*add_peer)(void *state, int world_rank, tutti_reason_t *reason);
    /* Once, when the ranks of this one's first team have been added. */
    bool (*job_connect)(void *state, tutti_reason_t *reason);
    /* The rank is gone and in no team, and if it is of this host, it touches no shared memory any
     * more. It may never have been added. After false this is called again at a later grow. */
    bool (*remove_peer)(void *state, int world_rank);
    const tutti_transport_t *(*transport)(void *state);
    /* Returns whether anything happened. It may save a costly poll for a later round, unless this
     * one is `thorough`: the next may then be long in coming. */
    bool (*progress)(void *state, bool thorough);
    /* Before the rank sleeps: false if there is work, else *fd is what announces new work. */
    bool (*arm)(void *state, int *fd);
    /* Before the rank leaves, polled between rounds of progress: has all that it sent arrived? */
    bool (*delivered)(void *state);
    /* For a warning while it has not: a world rank that has yet to confirm something, or -1. */
    int (*awaited_peer)(void *state);
    /* Polled before a receive fails because its sender has left the team: has everything arrived
     * that the world rank had sent before `since`, a time of CLOCK_MONOTONIC? */
    bool (*has_all_from)(void *state, int rank, double since);
    void (*job_close)(void *state);

    /* team_connect gets every rank's team info and adds the candidates. It is called again for as
     * long as it returns TUTTI_IN_PROGRESS. */
    bool (*team_open)(void *state, const tutti_group_t *group, void **team, tutti_team_info_t *info,
                      tutti_reason_t *reason);
    tutti_status_t (*team_connect)(void *team, const tutti_team_info_t *infos);
    /* For a library whose calls can be captured through the stream table. Without any message to
     * the peers, it makes its state for the graph team: a second team of the same ranks, on which
     * graphs replay those calls. That team has the candidates of the first, and no launcher.
     * Returns NULL for lack of memory. */
    void *(*team_clone)(void *state, const void *team, const tutti_group_t *group);
    /* `declined`: some rank declined, so none has looked at this one's team info. */
    void (*team_close)(void *team, bool declined);

    tutti_task_ops_t tasks; /* for its own algorithms */
} tutti_team_lib_t;

#ifdef __cplusplus
}
#endif
#endif
