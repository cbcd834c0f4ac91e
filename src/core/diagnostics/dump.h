/* Writes the flight recorder as JSON; docs/formats.md describes the format. */
#ifndef CORE_DIAGNOSTICS_DUMP_H
#define CORE_DIAGNOSTICS_DUMP_H

#include "core/context/context.h"

/* With context->watch. Without a path it goes to DUMP_DIR, and context->dump_path says where.
 * Returns 0 or an errno value. */
int dump_write(context_t *context, const char *path, const char *reason, const char *error);

/* Whether the recorder is on, without which a failure writes no dump. */
bool dump_has_records(const context_t *context);
/* With context->watch: how many teams a dump would list at most. */
size_t dump_team_count(const context_t *context);

/* The job's id in a form that is safe in a file name, and the context's own id. */
void dump_job_file_name(const context_t *context, char *name, size_t capacity);

#endif
