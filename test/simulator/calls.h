/* A program's calls, as far as the control plane sees them. No data moves: a collective ends once
 * all members have posted it, and a receive never does. A member makes one call at a time. */
#ifndef SIMULATOR_CALLS_H
#define SIMULATOR_CALLS_H

#include "ledger.h"

typedef struct {
    double timeout, warn_after; /* either may be INFINITY */
    bool is_blocking;           /* else the program polls, and might go on to other calls */
} patience_t;

/* Ranks that give different `bytes` have made different calls. */
void call_collective(member_t *member, size_t bytes, patience_t patience);
void call_receive(member_t *member, int world_rank, patience_t patience);
/* Whether that call has ended or its team has failed. If not, it warns and times out as a request
 * does, and lowers *due to when it is to be asked again. */
bool call_has_ended(member_t *member, double *due);

void call_abort(member_t *member, tutti_status_t status, const char *text);

void call_agreement(member_t *member, const motion_t *motion);
/* OUTCOME_PENDING, or else the call has ended, and member->attempt has what was decided. */
outcome_state_t call_outcome(member_t *member);

#endif
