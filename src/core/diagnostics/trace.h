/* TRACE_DIR: a timeline of the job's calls in the Trace Event format, which Perfetto opens. */
#ifndef CORE_DIAGNOSTICS_TRACE_H
#define CORE_DIAGNOSTICS_TRACE_H

#include "core/context/context.h"

tutti_status_t trace_open(context_t *context);
void trace_close(context_t *context);

#endif
