/* A context is one rank's share of a job: all that is costly, shared by the job's teams.
 *
 * It has two locks. `lock` guards the data path: requests, queues, references, and every call into
 * a team library. `watch` guards what the monitor needs, so that it can answer while the rank's own
 * threads are stuck: the overlay, the list of teams, and their failures. `lock` is taken first. */
#ifndef CORE_CONTEXT_CONTEXT_H
#define CORE_CONTEXT_CONTEXT_H

#include <pthread.h>
#include <stdatomic.h>

#include "core/diagnostics/recorder.h"
#include "core/progress/doorbell.h"
#include "core/select/score.h"
#include "plan/runner.h"

enum { TEAM_BUCKETS = 256, PLAN_ENTRY_CACHES = 8 };

typedef struct {
    const tutti_team_lib_t *table; /* NULL if this job does not use it here */
    void *state;
    char *addresses;
    const tutti_transport_t *transport;
} job_lib_t;

typedef struct context {
    tutti_job_t job; /* first, so that a team library's pointer to it leads back here */
    pthread_mutex_t lock;
    unsigned fork_count; /* the process's when it was made */
    bool reproducible;
    bool closed;    /* the rank has left the job */
    int references; /* teams that have not been freed, and threads */
    int live_teams;

    /* Progress. */
    list_t running;   /* requests that are being advanced */
    list_t callbacks; /* requests that have ended, and whose on_done is due */
    double deadlines_checked;
    unsigned passes;
    unsigned ends;    /* counts the requests that have ended */
    int waiters;      /* callers in a wait */
    int unattended;   /* requests in progress that did not block */
    int device_calls; /* requests in progress on CUDA memory or a stream */
    list_t captures;
    _Atomic int contenders; /* threads that want the lock */
    bool sleeping;          /* a thread polls the descriptors; other waiters sleep on `woken` */
    pthread_cond_t woken, work_for_thread;
    pthread_t progress_thread;
    bool has_progress_thread;
    doorbell_t doorbell;

    /* Team libraries. An index means the same one on every rank. */
    lib_names_t lib_names;
    job_lib_t libs[MAX_LIBS];
    char absent_libs[1024]; /* and why, for messages */
    tune_rules_t rules;
    workspace_t spare_workspace;
    struct {
        int lib, team_size;
        score_table_t table;
    } plan_entries[PLAN_ENTRY_CACHES];

    recorder_t recorder;
    struct trace *trace;

    pthread_mutex_t watch;
    overlay_t overlay;
    struct monitor *monitor;
    list_t teams[TEAM_BUCKETS];
    uint64_t last_incident;
    char dump_path[512]; /* of the last dump, or empty */

    settings_t settings;
    uint64_t id, world_id; /* the same on all ranks */
    char job_id[128];
    char interfaces[256];
    tutti_locality_t *localities;
    uint64_t *heaps;
    list_t process_link;
} context_t;

/* How many forks lie between the first process and this one. */
extern unsigned process_fork_count;

tutti_status_t context_refuse_child(void);

void context_contend(context_t *context);

static inline void context_lock(context_t *context)
{
    if (UNLIKELY(pthread_mutex_trylock(&context->lock) != 0))
        context_contend(context);
}

/* Takes the lock, unless the context belongs to the parent of this process. */
static inline tutti_status_t context_enter(context_t *context)
{
    if (UNLIKELY(context->fork_count != process_fork_count))
        return context_refuse_child();
    context_lock(context);
    return TUTTI_OK;
}

/* An empty one with one reference, or NULL. */
context_t *context_new(void);
void context_free(context_t *context);

/* Releases the lock, and the context itself if nothing refers to it any more. */
static inline void context_exit(context_t *context)
{
    bool unused = context->references == 0;
    pthread_mutex_unlock(&context->lock);
    if (UNLIKELY(unused))
        context_free(context);
}

/* With the lock, which they release in between. Leaving delivers what was sent and says goodbye to
 * the other ranks; closing does that too, and then releases the resources. */
void context_leave(context_t *context);
void context_close(context_t *context);

/* Starts a thread that takes no signals. Returns 0 or an errno value. */
int start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

/* job_libs.c. Opening is collective. */
tutti_status_t job_libs_open(context_t *context, bootstrap_t *boot);
void job_libs_close(context_t *context);

/* topology.c. Collective: fills in context->job. */
tutti_status_t topology_discover(context_t *context, bootstrap_t *boot);

/* process.c. While a context is enrolled, it survives a fork and leaves its job at exit. */
void process_enrol(context_t *context);
void process_withdraw(context_t *context);

#endif
