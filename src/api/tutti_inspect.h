/* What the `tutti` command asks the library about itself. Not installed, and not stable. */
#ifndef TUTTI_INSPECT_H
#define TUTTI_INSPECT_H

#include "tutti_team_lib.h"

typedef struct tutti_lib_report {
    const char *name, *summary;
    const char *origin;                  /* a module's path, or "built in" */
    const char *unavailable;             /* why, or NULL */
    const tutti_algorithm_t *algorithms; /* its own, or NULL */
    bool runs_plans;
} tutti_lib_report_t;

/* Tries to load each team library that the settings could reach, and reports on it. */
tutti_status_t tutti_inspect_libs(void (*visit)(const tutti_lib_report_t *report, void *arg),
                                  void *arg);

typedef struct tutti_setting_report {
    const char *name, *help, *fallback;
    const char *value, *origin;
} tutti_setting_report_t;

tutti_status_t
tutti_inspect_settings(void (*visit)(const tutti_setting_report_t *report, void *arg), void *arg);

typedef struct {
    const tutti_candidate_t *candidate;
    int score;
    const char *algorithm; /* as tutti_last_algorithm gives it */
    const char *origin;
    bool has_radix;
    bool wins; /* for some call */
} tutti_score_report_t;

/* The team's score table, best first within each collective and memory. */
void tutti_inspect_scores(const tutti_team_t *team,
                          void (*visit)(const tutti_score_report_t *report, void *arg), void *arg);

/* A collective: the same ranks again, under one more rule of TUTTI_TUNE. */
tutti_status_t tutti_inspect_tuned_team(tutti_team_t *parent, const char *rule,
                                        tutti_team_t **team);

typedef struct {
    const char *library;
    tutti_wire_t wire;       /* this rank's */
    tutti_traffic_t traffic; /* likewise, so far */
    tutti_link_t link;       /* as the ranks have agreed on it */
    unsigned given; /* a bit for each figure that NET_LINK has, in the order of plan/link.h */
    const char *given_origin; /* of that setting */
} tutti_network_report_t;

/* The job's transport between hosts. False if it has none, which is so on all ranks. */
bool tutti_inspect_network(const tutti_team_t *team, tutti_network_report_t *report);

/* Teams that are made from now on choose by these figures, in the form of NET_LINK. All ranks must
 * give the same. */
tutti_status_t tutti_inspect_set_link(tutti_team_t *team, const char *figures);

const tutti_locality_t *tutti_inspect_locality(const tutti_team_t *team, int rank);

/* Asks this user's running ranks of a job on this host for dumps. `visit` gets the path of each, or
 * NULL for a rank that does not answer. */
tutti_status_t tutti_inspect_job(const char *job_id, void (*visit)(const char *path, void *arg),
                                 void *arg);

/* A rank counts and times its calls for this long after each survey. */
#define TUTTI_METER_LEASE_SECONDS 10.0

/* Surveys this user's jobs of that id that have a rank on this host, or with NULL all of them.
 * `visit` gets for each the JSON text, which it frees, or NULL and the reason why there is none. */
tutti_status_t tutti_inspect_survey(const char *job_id,
                                    void (*visit)(char *text, const char *problem, void *arg),
                                    void *arg);

/* `tutti run --respawn` gives each process these variables: the name of a local socket, and a
 * number. The process connects anew for each note. */
#define TUTTI_RESPAWN_ADDRESS "TUTTIRUN_ADDRESS"
#define TUTTI_RESPAWN_PROCESS "TUTTIRUN_PROCESS"

typedef struct tutti_respawn_note {
    enum {
        TUTTI_RESPAWN_JOINED, /* with a ticket, unless none could be made */
        TUTTI_RESPAWN_LEFT,
        TUTTI_RESPAWN_TURNED_AWAY /* tutti_init has failed because a rank was gone */
    } kind;
    int process;
    uint64_t job; /* tells the jobs of one process apart */
    tutti_ticket_t ticket;
} tutti_respawn_note_t;

/* The tables for a kind of memory, once a job has loaded them; else NULL. */
const tutti_memory_ops_t *tutti_inspect_memory(tutti_memory_t kind);
const tutti_executor_ops_t *tutti_inspect_executor(tutti_memory_t kind);

/* The instruction set of the host reductions on this processor. */
const char *tutti_inspect_reductions(void);

#endif
