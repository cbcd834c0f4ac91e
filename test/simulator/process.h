/* The job: processes that each run a real state machine, as the monitor does, and a program. */
#ifndef SIMULATOR_PROCESS_H
#define SIMULATOR_PROCESS_H

#include "core/control/protocol/control.h"
#include "memory.h"
#include "network.h"

typedef struct process process_t;
typedef struct team team_t;

/* Does what it can, and returns when to be called again at the latest, by the process's clock. */
typedef double (*program_t)(process_t *process);

typedef enum { PROCESS_ALIVE, PROCESS_LEFT, PROCESS_KILLED } process_state_t;

struct process {
    node_t node;
    int rank;           /* -1 until a newcomer is admitted */
    control_t *control; /* NULL until it is welcomed, and once it has ended */
    program_t program;
    void *program_state;
    bool is_idle; /* its program has come to the end */
    team_t *team; /* the one in which it works */
    double unblocked_at;
    int last_admitted; /* the highest rank of whose admission it has been told */
    list_t members;    /* of the teams that it has, in ledger.h */

    process_state_t state;
    double ended_at;
    double leaves_at;    /* by its own clock; 0 until it has begun to leave */
    double steady_since; /* when it started or was last resumed */
    double stopped_at, paused;
    uint64_t witnesses; /* bit r: rank r saw an idle link close when this process was killed */

    alarm_t alarm;
    uint64_t traced_serial;
    bool is_loading;
    double exits_at;     /* by its own clock; 0 until it has closed its links */
    bool program_is_due; /* the machine has told it of a change */
    account_t memory;
    long messages, bytes; /* that it has sent */
};

typedef struct {
    network_config_t network;
    int founders, ranks_per_host;
    int max_newcomers;
    double lag; /* a process takes up to this long to wake, so messages come in batches */
    bool has_no_faults;
    bool has_stacks; /* the ranks have stack writers, of which every fourth hangs */
} job_config_t;

typedef struct {
    job_config_t config;
    process_t **processes, **by_rank;
    int process_count, host_count, rank_limit;
    int stopped_count;
    bool has_leavers;
    double many_stopped_at; /* when two or more processes were last stopped together */
} job_t;

extern job_t job;

#define FOR_EACH_PROCESS(process)                              \
    for (process_t **process##_at = job.processes, *(process); \
         ((process) = *process##_at) != NULL; process##_at++)

/* The founders, linked as start-up leaves them. */
void job_begin(const job_config_t *config);
void job_end(void);
/* NULL if no process has been given that rank. */
process_t *job_process_of(int rank);

/* Without a rank or a machine. */
process_t *process_new(int host);
/* `facts` are a sponsor's, or NULL for a founder. */
void process_start(process_t *process, const buffer_t *facts);
void process_wake(process_t *process);
double process_clock(const process_t *process);
/* It ends once the others have been told. Only from its program. */
void process_leave(process_t *process);

/* These may be called in the middle of the process's sends. */
void process_kill(process_t *process);
void process_stop(process_t *process);
void process_resume(process_t *process);

/* Whether its machine has given that rank up. */
static inline bool process_has_lost(const process_t *process, int rank)
{
    return control_peer_state(process->control, rank) != PEER_PRESENT;
}

static inline bool process_is_running(const process_t *process)
{
    return process->state == PROCESS_ALIVE && process->control && !process->node.is_stopped;
}

#endif
