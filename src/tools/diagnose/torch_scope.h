/* Which calls an export for torchfrtrace has. That tool takes any difference between the ranks'
 * records for a fault, and blames whoever differs from the first rank that it reads. So it gets
 * only what can be compared, and the ranks at fault are kept from coming first. */
#ifndef TOOLS_DIAGNOSE_TORCH_SCOPE_H
#define TOOLS_DIAGNOSE_TORCH_SCOPE_H

#include "tools/diagnose/dumps.h"

/* Of one team, over all its ranks' dumps. */
typedef struct {
    const char *id;
    int64_t first;     /* the earliest collective that no recorder has forgotten */
    int64_t completed; /* all ranks have completed those up to this one */
    int64_t mismatch;  /* the first on which they differ, or 0 */
    int caller_count;
    int *callers; /* the ranks that have got to the mismatch, in rising order */
} team_scope_t;

typedef struct {
    size_t team_count;
    team_scope_t *teams; /* by id */
    bool *is_odd;        /* by rank: it is in the minority of a mismatch */
} torch_scope_t;

torch_scope_t torch_scope_of(const job_t *job);
void torch_scope_free(torch_scope_t *scope);

const team_scope_t *torch_scope_team(const torch_scope_t *scope, const dumped_team_t *team);
bool torch_scope_has(const torch_scope_t *scope, const entry_t *entry);

#endif
