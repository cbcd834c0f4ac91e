/* A job's dumps, and simple questions about them; docs/formats.md describes the fields. */
#ifndef TOOLS_DIAGNOSE_DUMPS_H
#define TOOLS_DIAGNOSE_DUMPS_H

#include "coll/signature.h"
#include "tools/tool.h"

/* Ranks here are always ranks of the world. */

typedef struct {
    const char *id, *name, *description, *status, *error;
    int64_t posted, completed; /* -1 if the team was gone */
    int64_t last_sequence;     /* of the rank's last collective, even then */
    const char *agreeing_in;   /* empty unless an agree, shrink or grow waits */
    int64_t agreeing_for_ns;
    int size;
    int *ranks;
} dumped_team_t;

typedef struct {
    const struct dump *dump;
    const dumped_team_t *team;
    const char *collective, *call, *type, *label, *stack, *state, *algorithm;
    int64_t sequence; /* 0 for a send or receive */
    int64_t src_bytes, dst_bytes, posted_ns, ended_ns;
    int peer, tag;
} entry_t;

/* Where a rank's program was when a dump was written. The main thread's lines come first. */
typedef struct {
    int rank, pid;
    const char *host, *text;
} present_stack_t;

typedef struct dump {
    struct dump *next;
    buffer_t text; /* which the strings point into */
    const char *job_id, *context, *host;
    int rank, size, pid;
    int64_t time_ns;
    bool whole; /* or else the file was cut off */
    /* Its own, and that of a rank on another host. Either text may be empty. */
    present_stack_t stack, held_up_by;
    size_t team_count, entry_count;
    dumped_team_t *teams; /* by id */
    entry_t *entries;     /* oldest first */
    /* The oldest call that is stuck, and a team whose agreement is. Either may be NULL. */
    const entry_t *stuck_call;
    const dumped_team_t *stuck_agreement;
} dump_t;

typedef struct job {
    struct job *next;
    const dump_t *latest;
    int size;
    const dump_t **dumps;     /* by rank; NULL where there is none */
    struct finding *findings; /* see findings.h */
} job_t;

typedef struct {
    char text[512];
} job_text_t;

/* "3 ranks, dumped at 2030-01-31 12:00:00; no dump from rank 1", in local time. */
job_text_t job_describe(const job_t *job);
/* A flag for each rank, which the caller frees. Those of the first are all false. */
bool *job_new_rank_set(const job_t *job);
bool *job_ranks_without_dump(const job_t *job);

/* Orders dumped_team_t by id, for qsort and bsearch. */
int teams_compare(const void *a, const void *b);
/* These three take NULL for a dump or team that is not there. */
const dumped_team_t *dump_team(const dump_t *dump, const char *id);
bool dump_is_stuck(const dump_t *dump);
bool teams_are_same(const dumped_team_t *a, const dumped_team_t *b);

/* A call or an agreement is stuck once it has waited for a second, or has timed out. */
bool team_is_stuck_agreeing(const dumped_team_t *team);
bool entry_is_stuck(const entry_t *entry);
bool entry_is_completed(const entry_t *entry);
bool entry_is_send(const entry_t *entry);
/* From posting to the end, or to the dump if the call had not ended. */
double entry_seconds(const entry_t *entry);
/* "allreduce(8 x float32, sum)" or "send(to rank 3, tag 7)". */
call_text_t entry_describe(const entry_t *entry);

#endif
