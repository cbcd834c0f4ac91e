/* What the files of launch.h share. */
#ifndef CORE_REQUEST_LAUNCH_INTERNAL_H
#define CORE_REQUEST_LAUNCH_INTERNAL_H

#include "core/context/memories.h"
#include "core/control/failure.h"
#include "core/request/launch/launch.h"
#include "utils/buffer.h"

/* A queue's own streams. One that has joined a capture takes no other work until that ends. */
enum { STREAM_NORMAL, STREAM_HIGH_PRIORITY, STREAM_FOR_CAPTURES, OWN_STREAMS };

typedef struct {
    list_t requests;
    size_t launched; /* of those */
    size_t launched_on_own_stream;
    size_t known_done; /* of those, from the first, on the device */
    void *streams[OWN_STREAMS];
    void *fork_event;
    buffer_t spare_events; /* of completions */
    /* The last launch, which the next has to wait for if it comes on another stream. */
    uint64_t last_stream;
    completion_t last; /* empty once its call has ended */
    uint64_t fence;    /* the last call in a slot that it follows */
    struct {
        uint64_t capture, stream;
        void *event;
    } last_captured;

    /* Of one for messages. */
    list_t link;
    hash_link_t peer_link;
    unsigned connected_libs;
} launch_queue_t;

typedef struct {
    uint64_t id;
    double since;
    bool has_warned;
} replay_wait_t;

typedef enum { TEAM_UNUSED, TEAM_CONNECTING, TEAM_CONNECTED } connection_t;

/* A team's, from its first call that may need a launcher. */
typedef struct launches {
    list_t link; /* among the job's */
    tutti_team_t *team;
    int device;
    _Atomic bool is_ready; /* the device has been got ready */
    connection_t connection;
    unsigned wanted_libs;    /* a bit for each launcher that some call would choose */
    unsigned used_libs;      /* that has been asked to connect */
    unsigned connected_libs; /* that has answered, for the whole team */
    double aborted_at;       /* or 0 */

    launch_queue_t collectives;
    list_t message_queues;
    hash_table_t queues_by_peer;
    size_t in_flight;
    score_entry_t barrier_entry; /* for comparing signatures */

    uint64_t last_ticket;
    buffer_t spare_words, chunks; /* for marks, and the pinned memory that they lie in */

    double replay_timeout; /* the longest that a captured call has named, or 0 */
    replay_wait_t replay_wait;
} launches_t;

typedef enum { LAUNCH_WAITING, LAUNCH_DUE, LAUNCH_LAUNCHING, LAUNCH_LAUNCHED } launch_phase_t;

typedef struct envelopes envelopes_t;

/* It lies in the task's room. */
typedef struct __attribute__((may_alias)) {
    launch_phase_t phase;
    bool only_connects; /* it ends when its turn has come */
    bool must_block;    /* it is enqueued, and cannot go on its caller's stream */
    bool is_passed_on;  /* its launcher has declined, so `child` runs it */
    bool has_child;     /* or has had */
    bool has_started;   /* as the observers see it */
    bool is_on_own_stream;
    tutti_request_t *request;
    list_t link;
    launch_queue_t *queue;
    /* The sequence numbers of calls in slots, or 0: one that it must follow, and one that must end
     * before it is launched. The host stores `fence_mark` when the first has ended. */
    uint64_t after_fence, after_late_fence;
    tutti_mark_t fence_mark;
    void *input_event;
    completion_t completion;
    envelopes_t *envelopes;
    tutti_request_t *child; /* else it compares the ranks' signatures */
} launch_state_t;

_Static_assert(sizeof(launch_state_t) <= TUTTI_TASK_ROOM, "it lies in the task's room");

static inline const tutti_executor_ops_t *launch_executor(void)
{
    return executor_table(TUTTI_MEMORY_CUDA);
}

static inline launch_state_t *launch_state_of(const tutti_request_t *request)
{
    return (launch_state_t *)request->task.room;
}

static inline launches_t *launches_of(const tutti_request_t *request)
{
    return request->team->calls->launches;
}

static inline const tutti_launcher_t *launcher_at(const tutti_team_t *team, int lib)
{
    return team->context->libs[lib].table->launcher;
}

static inline const tutti_launcher_t *launcher_of(const tutti_request_t *request)
{
    return launcher_at(request->team, request->entry->lib);
}

/* Fails the team for what CUDA has said of the call. Needs no lock. */
static inline tutti_status_t launch_fail(const tutti_request_t *request, const char *problem)
{
    return team_state_fail(
        request->team->state, TUTTI_ERR_SYSTEM, "rank %d could not run %s on its stream: %s",
        request->team->context->job.rank, request_describe(request).text, problem);
}

/* ---- bind.c ---- */

/* The part of launch_prepare that leaves the device alone. */
void launch_reset(tutti_request_t *request);

/* ---- team.c ---- */

/* The world rank of one that has left, so that the team may never connect. Else -1. */
int launches_departed_member(const tutti_team_t *team);
/* Sets team->calls->launches, unless it is set. An error is the thread's. */
tutti_status_t launches_open(tutti_team_t *team, int device);
void launches_begin_connecting(launches_t *launches);
/* Both return TUTTI_OK once the launchers are connected, or have declined and lost their score
 * entries. An error has failed the team. */
tutti_status_t launches_connect(launches_t *launches);
tutti_status_t launches_connect_pair(const tutti_request_t *request, launch_queue_t *queue);
/* NULL for lack of memory. */
launch_queue_t *launches_queue_for(const tutti_request_t *request);

/* ---- completions.c ---- */

/* The first two return NULL or what went wrong, and expect the device to be current. An event is
 * made when it is first recorded. */
const char *completion_take(const tutti_request_t *request, bool is_mark, completion_t *completion);
/* No lock. */
const char *completion_await(completion_t completion, void *stream);
/* TUTTI_IN_PROGRESS until the call's work on the device has ended. An error has failed the team. */
tutti_status_t completion_test(const tutti_request_t *request);
void completion_give(const tutti_request_t *request);
/* Like completion_take, for a launch's `fence_mark`, and the host's store to that. */
const char *completion_take_fence(const tutti_request_t *request);
void completion_pass_fence(const tutti_request_t *request);
/* With the device current, for a queue. */
void completions_free_events(launch_queue_t *queue);
void completions_free_marks(launches_t *launches);

/* ---- envelopes.c: how the two ends of a transfer find that both have CUDA memory ---- */

/* Room for a transfer in each direction with each peer of the call. */
size_t transfers_capacity(const tutti_request_t *request);
/* Those that are left to the device. Returns their number. */
int transfers_list(const tutti_request_t *request, tutti_device_transfer_t *transfers);
/* The copy of the rank's own block, if it has one. */
const char *transfers_copy_own(const tutti_request_t *request, const char *src, void *stream);

tutti_status_t envelopes_post(tutti_request_t *request);
/* TUTTI_OK once all have ended. With a stream that is idle, the input is ready, and is copied for
 * the peers that have host memory. Without one, *wants_stream says whether there are any such. */
tutti_status_t envelopes_advance(tutti_request_t *request, void *idle_stream, bool *wants_stream);
/* Whether any peer is known by now to launch its end. */
bool envelopes_have_found_launcher(const tutti_request_t *request);
/* Copies what has come from peers with host memory. */
const char *envelopes_unpack(const tutti_request_t *request, void *stream);
void envelopes_end(tutti_request_t *request);

/* ---- streams.c: one launch, in three steps, of which the second needs no lock ---- */

enum { FEW_TRANSFERS = 32 };

typedef struct {
    tutti_request_t *request;
    launch_queue_t *queue;
    const tutti_launcher_t *launcher;
    tutti_launch_t launch;
    bool has_entered;
    completion_t completion;
    completion_t follows; /* the last launch, if that was on another stream */
    completion_t fence;   /* a call in a slot that has yet to end */
    bool forks;           /* from the caller's stream to one of the queue's */
    tutti_device_transfer_t *transfers, few_transfers[FEW_TRANSFERS];
} launch_step_t;

/* The one from launch_make_stream. */
void *launch_own_stream(const tutti_request_t *request);

/* The first two return NULL or what went wrong, which the third is given in any case. The device is
 * current from the first to the third. */
const char *launch_begin(launch_step_t *step, tutti_request_t *request, bool forks);
const char *launch_perform(launch_step_t *step);
tutti_status_t launch_conclude(launch_step_t *step, const char *problem);

/* For a call that is not enqueued: notes the end of its caller's earlier work. Needs no lock. */
const char *launch_note_input(tutti_request_t *request);

#endif
