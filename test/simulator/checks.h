/* What must never happen, checked whenever a machine tells its rank something. */
#ifndef SIMULATOR_CHECKS_H
#define SIMULATOR_CHECKS_H

#include "ledger.h"

/* Nobody healthy is blamed. */
void check_blame(const process_t *process, int rank, peer_state_t state);
void check_failure(const member_t *member, tutti_status_t status, const char *text);
void check_explanation(member_t *member, const char *text);

/* All who learn of an attempt learn the same, and it is what the callers asked for. The first to
 * learn of it makes the attempt's successor. */
void check_decision(attempt_t *attempt, const process_t *learner, const int *ranks, int size);
void check_outcome(const member_t *member, const outcome_t *outcome);
/* A process goes on in that team, and no other may be at work in a rival of it. */
void check_succession(process_t *process, team_t *team);

#endif
