/* What a job's dumps say, read side by side. */
#ifndef TOOLS_DIAGNOSE_FINDINGS_H
#define TOOLS_DIAGNOSE_FINDINGS_H

#include "tools/diagnose/dumps.h"

typedef struct finding {
    struct finding *next;
    /* mismatch, waiting, cycle, peer_lost, abort, timeout or error; or straggler, which is no fault
     */
    const char *kind;
    const dumped_team_t *team; /* or NULL */
    int64_t sequence;          /* or 0 */
    bool *culprits;            /* by rank */
    char text[8192];
} finding_t;

finding_t *findings_of(const job_t *job);
void findings_free(finding_t *findings);

#endif
