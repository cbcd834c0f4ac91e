/* What must happen in time. Each of these holds only while the faults leave it possible, and says
 * when that is. */
#ifndef SIMULATOR_AUDIT_H
#define SIMULATOR_AUDIT_H

#include "ledger.h"

/* From now on and at intervals: every rank is told of what fails its teams, every agreement ends,
 * and no machine's memory exceeds that. */
void audit_begin(long max_bytes);
/* For a fact to reach all ranks, even where a rank has to try a connect again, or to go round one
 * that is stopped. */
double audit_spread_seconds(void);

/* A caller has given up, which it may not while most members call and can talk. */
void audit_giving_up(const member_t *member);
/* A shrink or an agree has been decided without that rank of the team. */
void audit_omission(const attempt_t *attempt, int rank);
void audit_empty_grow(const attempt_t *attempt);

/* Whether nothing has kept that process from answering the member's stall query. */
bool audit_could_answer(const process_t *process, const member_t *asker);
void audit_pending_query(const member_t *member, double seconds);

#endif
