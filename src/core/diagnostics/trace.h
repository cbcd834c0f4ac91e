/* TRACE_DIR: a timeline of the job's calls in the Trace Event format, which Perfetto opens. */
#ifndef CORE_DIAGNOSTICS_TRACE_H
#define CORE_DIAGNOSTICS_TRACE_H

#include "core/context/context.h"

/* Refuses a folder that trace_open could not write to. It needs no rank. */
tutti_status_t trace_check(const context_t *context);
tutti_status_t trace_open(context_t *context);
void trace_close(context_t *context);

#endif
