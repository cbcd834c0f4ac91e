/* A team's last calls as a table of bounded size, whatever the number of ranks: a column for each
 * call, and a row for each group of ranks that did the same. The ranks and calls that the findings
 * blame are marked, and come first. */
#ifndef TOOLS_DIAGNOSE_PICTURE_H
#define TOOLS_DIAGNOSE_PICTURE_H

#include "tools/diagnose/findings.h"

enum {
    MAX_COLUMNS = 6,
    MAX_MESSAGE_COLUMNS = 3,
    MAX_UNFOLDED_RANKS = 8, /* in a team up to this size, each rank has a row of its own */
    MAX_ROWS_OF_A_KIND = 12 /* marked, and not marked */
};

/* Why a rank is odd. Of two reasons, the later in this list counts. */
typedef enum {
    MARK_NONE,
    MARK_LATE,
    MARK_SUSPECTED, /* it left no dump, and no rank that left one is missing */
    MARK_NAMED,     /* by an error of no other kind */
    MARK_WAITED_FOR,
    MARK_MISSING,
    MARK_DEADLOCKED,
    MARK_ABORTED,
    MARK_LOST,
    MARK_DIFFERS,
    MARK_COUNT
} mark_t;

typedef enum {
    CELL_EMPTY,        /* the rank has fewer messages than there are columns, or no dump */
    CELL_NOT_RECORDED, /* the recorder has forgotten the call, or the dump is cut off */
    CELL_NOT_CALLED,
    CELL_COMPLETED,
    CELL_IN_PROGRESS,
    CELL_WAITING,
    CELL_FAILED,
    CELL_STATES
} cell_state_t;

typedef struct {
    cell_state_t state;
    mark_t mark;
    const entry_t *entry; /* from CELL_COMPLETED on */
    int peer_offset; /* of a message with a peer: that rank minus this one, the short way round */
} cell_t;

typedef struct {
    int rank;
    const dump_t *dump; /* or NULL */
    mark_t mark;
    /* What the rank is stuck in, if that is not in the table: "barrier", and its team. */
    const char *other_call;
    const dumped_team_t *other_team;
    cell_t cells[MAX_COLUMNS];
} member_t;

typedef struct {
    const member_t *members; /* by rank; the first stands for all */
    int count;
} row_t;

typedef struct {
    const job_t *job;
    const dumped_team_t *team;
    /* The columns of the collectives come first, and then those of each rank's last messages. */
    int collective_count, message_count;
    int64_t first_sequence;
    int64_t faulty_sequence; /* or 0 */
    /* Ranks share a row if their peers are at the same offsets, and not if they are the same. */
    bool has_relative_peers;
    int row_count;
    row_t rows[2 * MAX_ROWS_OF_A_KIND];
    int hidden_marked, hidden_unmarked; /* ranks for which there was no row */
    member_t *members;
} picture_t;

/* The teams that the findings are about, or else those with the latest calls. Fills in at most
 * `capacity`, returns how many, and sets `has_more` if it left out one with a finding. */
int picture_choose_teams(const job_t *job, const dumped_team_t **teams, int capacity,
                         bool *has_more);

picture_t picture_of(const job_t *job, const dumped_team_t *team);
void picture_free(picture_t *picture);

#endif
