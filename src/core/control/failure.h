/* How a team fails: once, for good, and on every rank. */
#ifndef CORE_CONTROL_FAILURE_H
#define CORE_CONTROL_FAILURE_H

#include "core/context/team_state.h"

/* These two take context->watch, fail the team on every rank unless it has failed before, and
 * return the status that it has now. `sequence` is the number of the two calls. */
tutti_status_t team_state_fail(team_state_t *team, tutti_status_t status, const char *format, ...)
    PRINTF_LIKE(3, 4);
tutti_status_t team_state_fail_mismatch(team_state_t *team, uint64_t sequence,
                                        tutti_signature_t mine, int world_rank,
                                        tutti_signature_t theirs);

/* With context->watch. Ends the team on this rank with TUTTI_ERR_ABORTED, unless it has failed.
 * Nothing is sent, logged or dumped. */
void team_state_close(team_state_t *team, const char *why);

#endif
