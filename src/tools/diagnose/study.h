/* What the searches for findings share: the ranks' collectives side by side, and the findings so
 * far. */
#ifndef TOOLS_DIAGNOSE_STUDY_H
#define TOOLS_DIAGNOSE_STUDY_H

#include "tools/diagnose/findings.h"

typedef struct {
    const job_t *job;
    const entry_t **calls; /* every rank's collectives, by team, sequence number and arguments */
    size_t call_count;
    finding_t *findings, **end;
} study_t;

void study_begin(study_t *study, const job_t *job);
/* Returns the findings, in the order in which they were added. */
finding_t *study_end(study_t *study);

/* The index after the calls that have the team and sequence number of calls[start]. The second
 * also stops where the arguments differ. */
size_t study_end_of_collective(const study_t *study, size_t start);
size_t study_end_of_equal_calls(const study_t *study, size_t start);

/* The new finding has no text and no culprits yet. */
finding_t *study_add_finding(study_t *study, finding_kind_t kind, const dumped_team_t *team,
                             int64_t sequence);
bool study_has_finding(const study_t *study, const dumped_team_t *team);

/* ---- The searches ---- */

void find_mismatches(study_t *study);        /* mismatches.c */
void find_waits(study_t *study);             /* waits.c */
void find_stuck_agreements(study_t *study);  /* waits.c */
void find_recorded_failures(study_t *study); /* failures.c */
void find_straggler(study_t *study);         /* straggler.c */

#endif
