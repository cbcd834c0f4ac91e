/* What a failure does on this rank. An incident is one cause, which may fail many teams; it gets
 * one line in the event log and one dump. The rank's calls are noted as they are at that moment,
 * the team's status is published, and only the context's writers touch the disk. */
#ifndef CORE_DIAGNOSTICS_INCIDENT_H
#define CORE_DIAGNOSTICS_INCIDENT_H

#include "core/context/team_state.h"
#include "core/diagnostics/dump.h"

/* ---- With context->watch. None of these blocks. ---- */

/* Does nothing to a team that has failed before. Whoever reads the status may read team->error
 * without a lock. */
void incident_fail_team(team_state_t *team, tutti_status_t status, uint64_t incident,
                        const char *text);

/* `fd` is -1 or a socket, which it takes over. DUMP_PATH_BYTES with the dump's path are sent on
 * that once the dump is written. `holdup` may be NULL. */
void incident_request_dump(context_t *context, int fd, const dump_holdup_t *holdup);

/* For the monitor's every tick: begins the dump that a burst of incidents has put off. */
void incident_tick(context_t *context);

/* ---- With neither lock ---- */

/* Waits until the lines and dumps that have been begun are written, but only briefly if the disk
 * hangs. A rank that leaves its job also begins a dump that was put off. */
void incident_flush(context_t *context, bool is_leaving);

#endif
