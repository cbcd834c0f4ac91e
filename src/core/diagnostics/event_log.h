/* The event log: a line of JSON for each notable event; docs/formats.md describes the format. */
#ifndef CORE_DIAGNOSTICS_EVENT_LOG_H
#define CORE_DIAGNOSTICS_EVENT_LOG_H

#include "core/context/team_state.h"

/* Refuses a file that could never be written to. */
tutti_status_t event_log_check(const context_t *context);

/* With either of the context's locks if there is a team. An `incident` of 0 is left out. The
 * context's writer does the I/O, and trouble with the log is a warning, never an error. */
void event_log_write(const context_t *context, const char *event, const team_state_t *team,
                     uint64_t sequence, uint64_t incident, const char *message);

/* The same for the team's error, which also goes to the log on standard error. */
void event_log_write_failure(const team_state_t *team, tutti_status_t status, uint64_t sequence,
                             uint64_t incident);

/* A warning on standard error, and the same as a "stall". */
void event_log_warn_of_stall(const team_state_t *team, uint64_t sequence, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* The name of the event for a failure. */
const char *event_of(tutti_status_t status);

/* Appends to `warning` the command that examines this job. It has the job's id, quoted for a shell,
 * if that fits. */
void event_log_advise_diagnosis(const context_t *context, char *warning, size_t capacity);

#endif
