/* A context is one rank's share of a job: all that is costly, shared by the job's teams. Each part
 * of the core keeps its own state behind a pointer here.
 *
 * There are two locks. `lock` guards the data path: requests, queues, references, and every call
 * into a team library. `watch` guards what the monitor needs, so that it can answer while the
 * rank's own threads are stuck: the overlay, the table of teams, and their failures. Whoever takes
 * both takes `lock` first. The caller's callbacks run with neither, and observers with `lock`. */
#ifndef CORE_CONTEXT_CONTEXT_H
#define CORE_CONTEXT_CONTEXT_H

#include "core/context/settings.h"
#include "utils/caller.h"
#include "utils/hash_table.h"
#include "utils/list.h"
#include "utils/lock.h"
#include "utils/shared_table.h"

enum { MAX_LIBS = 12, LIB_NAME_BYTES = 32, DUMP_PATH_BYTES = 512 };

typedef struct {
    int count;
    char names[MAX_LIBS][LIB_NAME_BYTES];
} lib_names_t;

typedef struct {
    const tutti_team_lib_t *table; /* NULL if this job does not use it here */
    void *state;
    shared_table_t addresses;
    size_t stride;                      /* of `addresses`, which has the founders' from start-up */
    struct later_addresses *later;      /* the addresses that have come since */
    const tutti_transport_t *transport; /* once it is connected */
    bool is_connected;
    bool is_deferred; /* the job began without it, and opens it for the teams that span hosts */
} job_lib_t;

/* How a team library moves data, as `tutti top` shows it. */
typedef struct {
    enum { REACH_NONE, REACH_HOST, REACH_HOSTS, REACH_DEVICES } reach;
    char name[96]; /* "ucx (tcp/eth0)" */
} route_t;

typedef struct context context_t;

/* When the monitor is to serve the transports again, besides at its ticks. It begins as zeros. */
typedef struct {
    int fds[MAX_LIBS];
    int count; /* of those to wait for */
    double until;
    bool was_woken; /* by one of them; the monitor sets it */
    /* What job/background.c remembers. */
    int armed_count;
    uint32_t seen_polls;
    bool has_visited, was_fruitless;
} transport_wait_t;

/* What diagnostics/incident.c remembers. It begins as zeros. */
typedef struct {
    uint64_t recent[64]; /* a ring */
    size_t count;
    double dumped_at;
    char dump_path[DUMP_PATH_BYTES]; /* of the last failure's dump, or empty */
    tutti_status_t undumped_status;  /* of the last incident, if its dump is put off */
    char undumped_error[ERROR_BYTES];
} incidents_t;

/* Every wait that lasts this long says what it waits for. */
#define WARNING_SECONDS 30.0

/* What a step that still has to wait does about it. */
typedef enum { ON_TIME, WARN_IF_WAITING, FAIL_IF_WAITING } lateness_t;

/* How the lower parts of the core reach the higher ones. */
typedef struct {
    /* Ends the sleep of this rank's waiting threads. It needs no lock. */
    void (*wake)(context_t *context);
    /* Lets the transports accept connections and confirm deliveries. With neither lock. */
    void (*serve_transports)(context_t *context, transport_wait_t *wait, bool is_tick);
    /* Frees the context, once nothing refers to it. With neither lock. */
    void (*destroy)(context_t *context);
    /* Polled with `lock` before a team's libraries are opened: see job/introduction. */
    tutti_status_t (*introduce)(tutti_team_t *team, lateness_t lateness);
} context_hooks_t;

struct context {
    tutti_job_t job; /* first, so that a team library's pointer to it leads back here */
    lock_t lock;
    _Atomic int contenders; /* threads that want the lock */
    unsigned fork_count;    /* the process's when it was made */
    bool exceeds_cpu_quota; /* the ranks that share a CPU quota outnumber its cores */
    bool stays_at_exit;     /* the program has asked for that */
    bool has_used_device;   /* for a call on CUDA memory, or an enqueued one */
    bool closed;            /* the rank has left the job */
    bool has_met_team;      /* a shrink or grow has brought it the team infos of all members */
    bool has_made_team;     /* and has gone on to give it a working team */
    int references;         /* teams that have not been freed, and threads */
    int live_teams;

    const context_hooks_t *hooks;
    struct progress *progress;
    struct requests *requests;
    struct recorder *recorder;
    struct selector *selector;
    struct trace *trace;
    struct peers *peers;
    struct introductions *introductions;

    /* Team libraries. An index means the same one on every rank. */
    job_lib_t libs[MAX_LIBS];
    lib_names_t lib_names;
    char absent_libs[1024]; /* and why, for messages */

    lock_t watch;
    struct overlay *overlay;
    struct monitor *monitor;
    struct sponsor *sponsor; /* once this rank has made a ticket */
    list_t teams;            /* of team_state_t, oldest first */
    hash_table_t teams_by_id;
    list_t changed_teams;           /* see team_state_changed */
    _Atomic bool has_changed_teams; /* read without the lock */
    incidents_t incidents;
    route_t routes[MAX_LIBS];            /* of the libraries that are connected */
    struct present_stack *present_stack; /* while the program has a stack writer */

    /* These need no lock. */
    _Atomic uint64_t clock;                  /* see clock.c */
    struct writer *dump_writer, *log_writer; /* two, since either's disk may hang alone */

    settings_t settings;
    uint64_t id, world_id; /* the same on all ranks */
    char job_id[TUTTI_MAX_JOB_ID_BYTES + 1];
    char interfaces[1024];
    tutti_rail_t rails[TUTTI_MAX_RAILS];
    list_t process_link;
};

/* How many forks lie between the first process and this one. */
extern unsigned process_fork_count;
/* The context whose lock this thread holds or is about to take. A signal handler can tell by it
 * that it has interrupted a call at a bad moment. */
extern _Thread_local const context_t *context_held __attribute__((visibility("hidden")));

/* One with one reference and none of its parts, or NULL. */
context_t *context_new(const context_hooks_t *hooks);
/* After its parts. It waits briefly for the writers. */
void context_free(context_t *context);

/* The slow paths of context_enter and context_lock. */
tutti_status_t context_refuse_child(void);
tutti_status_t context_refuse_reentry(void);
void context_contend(context_t *context);

static inline void context_lock(context_t *context)
{
    ASSERT(!lock_is_held(&context->watch) && !lock_is_held(&context->lock));
    context_held = context;
    if (UNLIKELY(!lock_try(&context->lock)))
        context_contend(context);
}

static inline void context_unlock(context_t *context)
{
    lock_release(&context->lock);
    context_held = NULL;
}

/* Whether another thread wants the lock. */
static inline bool context_is_contended(const context_t *context)
{
    return atomic_load_explicit(&context->contenders, memory_order_relaxed) > 0;
}

static inline bool context_is_inherited(const context_t *context)
{
    return context->fork_count != process_fork_count;
}

/* Takes the lock, unless the context belongs to the parent of this process, or this thread is in
 * the middle of another call. */
static inline tutti_status_t context_enter(context_t *context)
{
    if (UNLIKELY(context_is_inherited(context)))
        return context_refuse_child();
    if (UNLIKELY(context_held == context))
        return context_refuse_reentry();
    context_lock(context);
    return TUTTI_OK;
}

/* The slow path of context_exit. */
void context_exit_unused(context_t *context);

/* Releases the lock, and the context itself if nothing refers to it any more. */
static inline void context_exit(context_t *context)
{
    if (UNLIKELY(context->references == 0))
        context_exit_unused(context);
    else
        context_unlock(context);
}

#endif
