/* Writes the flight recorder as JSON; docs/formats.md describes the format. */
#ifndef CORE_DIAGNOSTICS_DUMP_H
#define CORE_DIAGNOSTICS_DUMP_H

#include "core/context/context.h"

/* A copy of all that a dump shows, which needs no lock and may outlive its context. */
typedef struct dump dump_t;

/* A rank on another host that holds up this one's calls, with its present stack. */
typedef struct {
    int rank, pid;
    const char *host, *stack;
} dump_holdup_t;

/* With context->watch. It copies memory, and orders the present stack. `reason` is a constant, and
 * `holdup` may be NULL. Returns NULL for lack of memory. */
dump_t *dump_take(context_t *context, const char *reason, const char *error,
                  const dump_holdup_t *holdup);
void dump_free(dump_t *dump);

/* Its usual place in DUMP_DIR, in an array of DUMP_PATH_BYTES. */
const char *dump_path(const dump_t *dump);

/* It waits briefly for the present stack. */
void dump_format(dump_t *dump);
/* After dump_format. A NULL path is the usual place. Returns 0 or an errno value. */
int dump_write(const dump_t *dump, const char *path);

/* Whether the recorder is on, without which a failure writes no dump. */
bool dump_has_records(const context_t *context);
/* With context->watch: how many teams a dump would list at most. */
size_t dump_team_count(const context_t *context);

/* The job's id in a form that is safe in a file name, and the context's own id. */
void dump_job_file_name(const context_t *context, char *name, size_t capacity);

#endif
