/* What a job's dumps say, read side by side. */
#ifndef TOOLS_DIAGNOSE_FINDINGS_H
#define TOOLS_DIAGNOSE_FINDINGS_H

#include "tools/diagnose/dumps.h"

enum { MAX_NAMED = 6 };

typedef struct finding {
    struct finding *next;
    /* mismatch, waiting, outside, cycle, peer_lost, abort, timeout or error; or straggler, which is
     * no fault */
    const char *kind;
    const dumped_team_t *team; /* or NULL */
    int64_t sequence;          /* or 0 */
    bool *culprits;            /* by rank */
    char text[8192];
    int stack_count;
    const present_stack_t *stacks[MAX_NAMED]; /* of the ranks that are waited for */
} finding_t;

finding_t *findings_of(const job_t *job);
void findings_free(finding_t *findings);

#endif
