/* The event log: a line of JSON for each notable event; docs/formats.md describes the format. */
#ifndef CORE_DIAGNOSTICS_EVENT_LOG_H
#define CORE_DIAGNOSTICS_EVENT_LOG_H

#include "core/context/team_state.h"

/* Refuses a file that could never be written to. */
tutti_status_t event_log_check(const context_t *context);

/* With either of the context's locks if there is a team. An `incident` of 0 is left out. Trouble
 * with the log is a warning, never an error. */
void event_log_write(const context_t *context, const char *event, const team_state_t *team,
                     uint64_t sequence, uint64_t incident, const char *message);

/* The name of the event for a failure. */
const char *event_of(tutti_status_t status);

#endif
