/* A request carries a call from posting to its end. A blocking call has one on its stack.
 * Unless it says otherwise, every function here expects context->lock. */
#ifndef CORE_REQUEST_REQUEST_H
#define CORE_REQUEST_REQUEST_H

#include "coll/signature.h"
#include "core/team/team.h"

/* What runs a request. One that returns an error has failed the team or set `error`. */
typedef struct {
    tutti_status_t (*start)(tutti_request_t *request);
    tutti_status_t (*test)(tutti_request_t *request);
    void (*cancel)(tutti_request_t *request);
} engine_t;

extern const engine_t lib_engine, plan_engine, p2p_engine;

typedef enum { REQUEST_BLOCKING, REQUEST_HELD, REQUEST_DETACHED, REQUEST_INTERNAL } request_kind_t;

enum { SHORT_ARRAYS = 32 }; /* a request stays within what malloc keeps for each thread */

struct tutti_request {
    tutti_args_t call; /* first, so that a team library's pointer to it leads back here */
    list_t link;       /* in the context's running list or callbacks, or the team's queue */
    tutti_team_t *team;
    const score_entry_t *entry;
    const engine_t *engine;
    tutti_status_t status, outcome; /* `status` stays TUTTI_IN_PROGRESS until on_done is due */
    request_kind_t kind;
    int references;
    bool ordered; /* a collective, which runs after the team's earlier ones */
    bool started, persistent, inherits_signature, warned, in_callback;
    bool was_queued;
    bool delegated; /* it does the host's part of another request, which is the one that counts */
    bool awaits_launch;
    bool brief; /* small, and it starts at once */
    bool timed; /* its record already has the time of its end, near enough */
    record_t *record;
    uint64_t number;     /* in the recorder */
    double timeout;      /* 0 for the team's */
    double limit;        /* the one in force */
    double posted_at;    /* 0 until a blocking call first waits */
    double asked_at;     /* when the other ranks were asked where they are, or 0 */
    double peer_lost_at; /* when its peer was seen to be gone, or 0 */
    int lost_peer;
    unsigned pass; /* of progress, in which it last had its turn */
    void (*on_done)(tutti_status_t status, void *arg);
    void *on_done_arg;
    const char *stack; /* the caller's, until it is posted */
    char *error;       /* if it failed and its team did not */
    size_t *arrays;    /* counts and offsets, if they are too long for short_arrays */
    size_t src_bytes, dst_bytes;
    char label[RECORD_LABEL_BYTES];

    /* Only what a call uses of these is initialised. */
    pthread_t callback_thread, caller;
    tutti_reducer_t reducer;
    int *source;
    tutti_transfer_t transfer;
    struct iovec piece;
    creation_t *creation;
    struct {
        double timeout;
        void *stream;
        unsigned flags;
    } prepared; /* unless tutti_start says otherwise */
    list_t capture_link;
    tutti_team_t *origin; /* of a captured call: the team that the caller named */
    size_t short_arrays[SHORT_ARRAYS];
};

/* Copies a struct that begins with its size, whether the caller's is shorter or longer. No lock. */
tutti_status_t struct_read(void *to, size_t size, const void *from, const char *type,
                           const char *macro);

static inline void request_init(tutti_request_t *request, tutti_team_t *team, request_kind_t kind)
{
    list_init(&request->link);
    request->team = team;
    request->entry = NULL;
    request->engine = NULL;
    request->status = TUTTI_OK;
    request->kind = kind;
    request->references = 1;
    request->ordered = request->persistent = request->inherits_signature = request->in_callback =
        false;
    request->delegated = request->awaits_launch = request->call.enqueued = request->call.captured =
        false;
    request->call.memory = TUTTI_MEMORY_HOST;
    request->call.sequence = SEQUENCE_OFFSET;
    request->timeout = 0;
    request->on_done = NULL;
    request->stack = NULL;
    request->error = NULL;
    request->arrays = NULL;
    request->src_bytes = request->dst_bytes = 0;
    *request->label = '\0';
}

/* ---- request.c ---- */

/* No lock: checks `given`, and makes `*request` the caller's `local` one if the call blocks. */
tutti_status_t request_prepare(tutti_team_t *team, const tutti_call_t *given, tutti_call_t *how,
                               tutti_request_t *local, tutti_request_t **request);
/* No lock: frees one that was never submitted. */
void request_discard(tutti_request_t *request);
/* Whether it may be posted now; chooses its entry. */
tutti_status_t request_admit(tutti_request_t *request);

/* For the core's and the libraries' own calls. NULL for lack of memory. */
tutti_request_t *request_new_internal(tutti_team_t *team);
tutti_status_t request_choose_entry(tutti_request_t *request);
const engine_t *request_host_engine(const tutti_request_t *request);
void request_post(tutti_request_t *request);
/* Ends it at once, in place of posting it. */
void request_skip(tutti_request_t *request);
/* The on_done of an enqueued call that nobody holds. */
void request_ignore_end(tutti_status_t status, void *arg);
void request_release(tutti_request_t *request);
/* Sets the calling thread's error if it failed, and returns its status. */
tutti_status_t request_report(const tutti_request_t *request);

/* Starts or tests it once. It is in no list, and returns to the running one unless it ends. */
void request_advance(tutti_request_t *request);
void request_end(tutti_request_t *request, tutti_status_t status);
bool requests_pending(const tutti_team_t *team);
void requests_end_failed(tutti_team_t *team);

static inline bool request_is_message(const tutti_request_t *request)
{
    return request->entry && request->call.collective >= TUTTI_SEND;
}

/* ---- submit.c ---- */

/* No lock: posts it, and waits or hands it over, as `how` says. It takes over the request. */
tutti_status_t request_submit(tutti_request_t *request, const tutti_call_t *how);

/* ---- engines.c ---- */

/* All but the data of the message that a pairwise call exchanges with that rank. */
tutti_transfer_t transfer_for(const tutti_request_t *request, int rank);
/* What a request is to return after that error of a transfer, or of its own. */
tutti_status_t transfer_explain(tutti_request_t *request, tutti_status_t status,
                                const tutti_transfer_t *transfer, const char *problem);
void p2p_finish(tutti_request_t *request, int source);

/* ---- progress.c ---- */

/* Both return whether anything happened. */
bool progress_libs(context_t *context);
bool progress_once(context_t *context);
/* These release the lock in between. An `until` below zero is a duration, which saves a call that
 * ends at once a look at the clock. */
void progress_wait(tutti_request_t *request, double until);
void progress_wait_for_launch(tutti_request_t *request);
void progress_run_callbacks(context_t *context);
/* Tells the other threads that there is news. */
void progress_notify(context_t *context);
tutti_status_t progress_start_thread(context_t *context);
/* Returns once no other thread is using the libraries or the doorbell. */
void progress_stop(context_t *context);

/* ---- deadline.c ---- */

/* Warns of, and fails, the calls that have waited too long. Returns when to look again. */
double deadlines_check(context_t *context, double now);

/* "allreduce(8 x float32, sum) #12 "loss"". */
call_text_t request_describe(const tutti_request_t *request);

static inline uint64_t request_sequence(const tutti_request_t *request)
{
    return request->ordered ? request->call.sequence - SEQUENCE_OFFSET : 0;
}

/* A send or receive in one word, which is never 0. `peer` is a world rank, or -1 for any. */
static inline uint64_t p2p_pack(tutti_collective_t collective, int peer, int tag)
{
    return (uint64_t)collective << 56 | (uint64_t)tag << 32 | (uint32_t)peer;
}

uint64_t request_p2p_wait(const tutti_request_t *request);

#endif
