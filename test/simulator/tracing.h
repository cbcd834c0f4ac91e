/* The part of a trace that looks into a machine. */
#ifndef SIMULATOR_TRACING_H
#define SIMULATOR_TRACING_H

#include "process.h"

/* Shows the ballots and queries that the process has begun since the last call. */
void trace_facts(process_t *process);

#endif
