/* The truth about the job's teams, which no single rank has: who is in them, who has called what,
 * and what has been decided. Programs write it, and the checks read it. */
#ifndef SIMULATOR_LEDGER_H
#define SIMULATOR_LEDGER_H

#include "process.h"

/* A member's part in one agreement. */
typedef struct {
    bool has_called, is_waiting, flag;
    double called_at; /* the latest time, since a shrink without a majority is called again */
} call_t;

typedef struct attempt {
    struct attempt *next;
    team_t *team;
    uint64_t number;
    motion_t motion; /* the first caller's */
    double first_called_at;
    call_t *votes; /* by rank in the team */
    bool *excluded;
    bool is_decided;
    bool was_refused; /* a caller has been told that not all said yes */
    int size;
    int *ranks;
    team_t *successor; /* NULL for an agree, and for a grow that admits nobody */
} attempt_t;

/* One process's handle of a team. */
typedef struct member {
    team_state_t state;
    list_t link;
    team_t *team;
    process_t *process;
    double added_at, failed_at, destroyed_at; /* the last two are INFINITY until then */
    bool has_spread_failure;

    /* The call that it waits in; see calls.h. */
    stall_question_t wait;
    double timeout, warns_after;
    double called_at;           /* by its own clock */
    double posted_at, asked_at; /* by the job's */
    agreement_t *agreement;
    attempt_t *attempt;
} member_t;

struct team {
    uint64_t id;
    rank_map_t *map;    /* its size and ranks */
    member_t **members; /* by rank in the team; NULL for one that has not added it */
    team_t *parent;     /* of which it is a successor, or NULL */
    team_t *root;       /* its first ancestor, whose id names the queue for newcomers */
    attempt_t *attempts[AGREEMENT_USES];

    /* A collective ends once all have posted it. */
    uint64_t completed;
    int arrivals;
    size_t first_bytes;   /* of the first to post it */
    double mismatched_at; /* when all had posted one on which they differ, or INFINITY */

    bool is_mismatched, is_aborted, was_called_deadlocked;
    int warnings, shown_stacks;
    int first_step, next_step; /* the trainer's */
};

team_t *team_new(uint64_t id, const int *ranks, int size, team_t *parent);
/* NULL if there is none. */
team_t *team_find(uint64_t id);
/* The rank in the team, or -1. */
int team_rank_of(const team_t *team, int world_rank);
bool team_descends_from(const team_t *team, const team_t *ancestor);
attempt_t *team_attempt(team_t *team, agreement_use_t use, uint64_t number);
void ledger_begin(void);

typedef struct {
    char text[TEAM_NAME_BYTES + 32];
} attempt_name_t;

/* "shrink 0 of t3". */
attempt_name_t attempt_name(const attempt_t *attempt);

/* Only from the process's program. */
member_t *member_add(process_t *process, team_t *team);
void member_destroy(member_t *member);

#endif
