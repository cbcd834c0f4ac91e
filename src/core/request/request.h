/* A request holds a call's arguments and the task that runs them. A blocking call has one on its
 * stack. lifecycle.h has its states. Unless it says otherwise, every function here expects
 * context->lock. */
#ifndef CORE_REQUEST_REQUEST_H
#define CORE_REQUEST_REQUEST_H

#include "coll/signature.h"
#include "core/diagnostics/recorder.h"
#include "core/progress/progress.h"
#include "core/request/alloc.h"
#include "core/request/capture.h"
#include "core/request/extents.h"
#include "core/team/team.h"
#include "plan/task.h"

/* What team libraries see as a call's sequence number is this far ahead, so that the short forms in
 * tags and signatures wrap within the first calls of every team. */
#define SEQUENCE_OFFSET ((uint64_t)NEAR_WRAP_32)

typedef enum {
    REQUEST_COLLECTIVE,  /* it takes a slot of its team */
    REQUEST_LAUNCH,      /* a collective that a launcher runs, or the copy of a captured message */
    REQUEST_MESSAGE,     /* a send or receive, which starts at once */
    REQUEST_CREATE_TEAM, /* or an agree: it has no score entry, and outlives its team's failure */
    REQUEST_DELEGATED    /* the algorithm of a call on a stream, in that call's slot */
} request_kind_t;

/* Who learns that a request has ended. */
typedef enum {
    MODE_BLOCKING,
    MODE_HELD,     /* the caller has the request, and frees it */
    MODE_DETACHED, /* nobody holds it; only its on_done runs */
    MODE_INTERNAL  /* the core or a team library holds it */
} request_mode_t;

typedef enum {
    STATE_IDLE,
    STATE_PREPARING,
    STATE_QUEUED,
    STATE_BLOCKED,
    STATE_RUNNING,
    STATE_LAUNCHED,
    STATE_ENDED
} request_state_t;

/* Its times are those of context_clock. */
typedef struct {
    wheel_timer_t timer;
    double limit;          /* the timeout in force, or 0 if an outer call's counts */
    double posted_at;      /* 0 until a blocking call first waits */
    double warn_after;     /* in seconds from then */
    double asked_at;       /* when the other ranks were asked how far they are, or 0 */
    double blamed_at;      /* when `culprit` was seen to be gone or out of step, or 0 */
    double attended;       /* the progress engine's, at posted_at */
    double extension_ends; /* 0 until its time is up; see gets_extension */
    unsigned productive_turns, quiet_looks; /* during its extension */
    int culprit;
    tutti_status_t pending_failure;
} deadline_t;

enum { REQUEST_MAGIC = 0x7ea30002, SHORT_ARRAYS = 32 };

struct tutti_request {
    tutti_task_t task; /* first, so that a team library's pointer to it leads back here */
    tutti_args_t args;
    tutti_signature_t signature; /* of the arguments; the task's is numbered and masked */
    size_t src_bytes, dst_bytes;

    /* Set by request_init. */
    tutti_team_t *team;
    request_mode_t mode;
    request_state_t state;
    bool pooled; /* it is not on a stack */
    bool persistent;
    bool open_ended;
    bool nested;    /* it has the number, signature and slot of another request */
    bool on_stream; /* it is prepared and enqueued as stream.h says */
    bool in_callback;
    bool is_cancellation_point; /* while its caller is blocked in it */
    tutti_status_t status;      /* of its last run */
    int references;
    double timeout; /* 0 for the team's */
    void (*on_done)(tutti_status_t status, void *arg);
    const char *stack; /* the caller's, until it is posted */
    char *error;       /* if it failed and its team did not */
    void *owned;       /* freed with it: long arrays of counts, or a team's creation */
    runnable_t runnable;
    char label[TUTTI_MAX_LABEL_BYTES + 1];

    /* Set by request_admit. */
    request_kind_t kind;
    const score_entry_t *entry;
    const tutti_task_ops_t *ops;

    /* Set when it is posted. */
    int halted_by; /* a world rank because of which its task cannot go on, or -1 */
    tutti_status_t halt_status;
    record_t *record;
    uint64_t record_id;
    bool brief; /* its start takes so little time that the recorder may look at the clock later */
    bool timed; /* its record already has the time of its end, near enough */

    /* Set by request_track. */
    list_t queue_link; /* in its team's queue or unsent messages */
    list_t team_link;  /* in its team's messages, dormant, others or ended */
    deadline_t deadline;
    callback_t callback;
    bool was_queued;
    bool is_dormant; /* it is open-ended and nobody has waited for it, so its deadline sleeps */
    bool is_watched; /* an enqueued launch, which the progress thread only looks at now and then */
    int steps_after_failure;
    uint32_t blockers; /* a bit for the slot of each earlier call that it waits for */
    bool has_extents;
    extent_t reads, writes;
    held_buffers_t buffers;

    /* Each of these is initialised only by the kinds of call that use it. */
    unsigned magic;        /* while the caller may pass it in */
    tutti_waker_t *parent; /* of an internal request: what to wake when it ends, or NULL */
    void *on_done_arg;
    pthread_t callback_thread;
    uint64_t caller; /* its thread_serial */
    tutti_reducer_t reducer;
    int *source;
    struct {
        double timeout;
        void *stream;
        bool enqueued;
    } prepared;           /* unless tutti_start says otherwise */
    tutti_team_t *origin; /* of a captured call: the team that the caller named */
    size_t short_arrays[SHORT_ARRAYS];
};

/* A slot beyond the real ones. It stands for all collectives that launchers run, and holds the
 * oldest of them. */
enum { LAUNCH_SLOT = TUTTI_MAX_SLOTS };

/* A team's calls in progress. */
typedef struct team_calls {
    uint32_t taken_slots;            /* a bit for each */
    unsigned small_turn, large_turn; /* the slots go round by these */
    tutti_request_t *slots[LAUNCH_SLOT + 1];
    list_t queue;    /* collectives that have no slot yet, in the order of posting */
    list_t messages; /* the user's sends and receives, likewise */
    list_t dormant;  /* such messages, until somebody waits for them; see TUTTI_OPEN_ENDED */
    list_t others;   /* all other requests */
    list_t unsent;   /* messages that have not reached the transport, because of a stream */
    list_t ended;    /* requests whose on_done is due */
    /* Of the calls in slots that launches have to follow, the last one: */
    const tutti_request_t *last_fence; /* until it ends */
    uint64_t late_fence;               /* whose kernels the host launches as it goes, by sequence */
    uint64_t ended_fence;              /* that has ended, by sequence */
    struct launches *launches;
    bool has_failed_call;
    bool has_changed; /* the monitor has reported a change of a member */
    int preparers;    /* threads that use its libraries without the lock; see stream_post.c */
    plan_team_t plans;
} team_calls_t;

/* What core/request keeps for each context. */
typedef struct requests {
    plan_job_t plans;
    captures_t captures;
    list_t launches;   /* of the teams that have any */
    int connecting;    /* of those */
    double watched_at; /* when they were last looked at */
    /* Runs that algorithm as a part of `outer`, outside the slots. */
    tutti_status_t (*run_for)(tutti_task_t *outer, const tutti_args_t *args,
                              const score_entry_t *entry, tutti_request_t **request);
    pthread_cond_t preparer_left;
    /* Sets team->graph_team. */
    tutti_status_t (*make_graph_team)(tutti_team_t *team);
    lock_t pool_lock; /* taken last, with or without context->lock */
    list_t pool;
    int pool_count, pool_capacity;
} requests_t;

static inline void request_init(tutti_request_t *request, tutti_team_t *team, request_mode_t mode)
{
    request->team = team;
    request->mode = mode;
    request->state = STATE_IDLE;
    request->pooled = mode != MODE_BLOCKING;
    request->persistent = request->nested = request->on_stream = request->in_callback = false;
    request->is_cancellation_point = request->open_ended = false;
    request->status = TUTTI_OK;
    request->references = 1;
    request->timeout = 0;
    request->on_done = NULL;
    request->stack = NULL;
    request->error = NULL;
    request->owned = NULL;
    request->runnable.queue = RUN_ASLEEP;
    *request->label = '\0';
    request->task.args = &request->args;
    request->task.group = &team->group;
    request->task.sequence = SEQUENCE_OFFSET;
    request->task.stream = NULL;
    request->task.enqueued = request->task.captured = false;
}

static inline tutti_request_t *request_of(const tutti_task_t *task)
{
    return (tutti_request_t *)task;
}

/* A collective's number on its team, or that of the call that it is nested in; else 0. */
static inline uint64_t request_sequence(const tutti_request_t *request)
{
    return request->task.sequence - SEQUENCE_OFFSET;
}

/* ---- request.c ---- */

/* No lock: copies a struct that begins with its size, whether the caller's is shorter or longer. */
tutti_status_t struct_read(void *to, size_t size, const void *from, const char *type,
                           const char *macro);
/* No lock: copies and checks the last argument of a call, which may be NULL. */
tutti_status_t request_read_how(const tutti_call_t *given, tutti_call_t *how);
/* No lock: reads `how` as request_read_how does, and sets up *request, which is the caller's
 * `local` one if the call blocks and else comes from the pool. */
tutti_status_t request_prepare(tutti_team_t *team, const tutti_call_t *given, tutti_call_t *how,
                               tutti_request_t *local, tutti_request_t **request);
/* For the core's and the libraries' own calls. It has a reference to the team. NULL for lack of
 * memory. */
tutti_request_t *request_new_internal(tutti_team_t *team, tutti_waker_t *parent);
/* Sets the sizes of args that the core or a library has filled in. */
void request_measure(tutti_request_t *request);

/* No lock: frees a request that holds no reference to its team. */
void request_free(tutti_request_t *request);

static inline void request_discard(tutti_request_t *request)
{
    if (UNLIKELY(request->pooled || request->owned || request->error))
        request_free(request);
}

void request_release(tutti_request_t *request);
void requests_empty_pool(requests_t *requests);

/* The on_done of an enqueued call that nobody holds. */
void request_ignore_end(tutti_status_t status, void *arg);

/* Sets the calling thread's error if it failed, and returns its status. */
tutti_status_t request_report(const tutti_request_t *request);
/* Whether its caller may treat it as ended: its on_done has run, or cannot run yet. */
bool request_is_over(const tutti_request_t *request);

typedef struct {
    char text[sizeof(call_text_t) + TUTTI_MAX_LABEL_BYTES];
} request_text_t;

/* "allreduce(8 x float32, sum) #12 "loss"". */
request_text_t request_describe(const tutti_request_t *request);
uint64_t request_message_id(const tutti_request_t *request);

/* ---- submit.c ---- */

/* No lock: posts it, and waits or hands it over, as `how` says. It takes over the request. */
tutti_status_t request_submit(tutti_request_t *request, const tutti_call_t *how);
/* The same for a REQUEST_CREATE_TEAM, whose ops are set. */
tutti_status_t request_submit_creation(tutti_request_t *request, const tutti_call_t *how);

#endif
