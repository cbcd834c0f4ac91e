/* What a job's dumps say, read side by side. */
#ifndef TOOLS_DIAGNOSE_FINDINGS_H
#define TOOLS_DIAGNOSE_FINDINGS_H

#include "tools/diagnose/dumps.h"

/* A finding's text describes this many ranks, or different calls, one by one. */
enum { MAX_NAMED = 6 };

/* Each comment says who the culprits are. */
typedef enum {
    FINDING_MISMATCH,  /* the ranks whose call is in the minority */
    FINDING_WAITING,   /* those that a call waits for */
    FINDING_OUTSIDE,   /* a rank on another host that is waited for, and is in no call */
    FINDING_CYCLE,     /* those that wait for each other */
    FINDING_PEER_LOST, /* this and the next three: those that a team's error names */
    FINDING_ABORT,
    FINDING_TIMEOUT,
    FINDING_ERROR,
    FINDING_STRAGGLER, /* the rank that most often arrives last, which is no fault */
    FINDING_KINDS
} finding_kind_t;

typedef struct finding {
    struct finding *next;
    finding_kind_t kind;
    const dumped_team_t *team; /* or NULL */
    int64_t sequence;          /* or 0 */
    bool *culprits;            /* by rank */
    char text[8192];
    int stack_count;
    const present_stack_t *stacks[MAX_NAMED]; /* of the ranks that are waited for */
} finding_t;

/* As --json prints them, and as a dump gives a failed team's status. */
extern const char *const finding_kind_names[FINDING_KINDS];

finding_t *findings_of(const job_t *job);
bool findings_show_fault(const finding_t *findings);
/* What is said of a job without a fault. */
const char *findings_no_fault_text(const job_t *job);
void findings_free(finding_t *findings);

#endif
