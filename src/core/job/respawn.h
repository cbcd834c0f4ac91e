/* A rank's side of `tutti run --respawn`: it gives the launcher a ticket for as long as it is in
 * the job, so that the program need not. Under any other launcher these do nothing. */
#ifndef CORE_JOB_RESPAWN_H
#define CORE_JOB_RESPAWN_H

#include "core/context/context.h"

/* How tutti_init ends: with a `world` and neither lock, or else with NULL. */
void respawn_report_init(const context_t *context, tutti_status_t status, tutti_team_t *world);
/* Before the rank's tickets lapse. */
void respawn_report_leave(const context_t *context);

#endif
