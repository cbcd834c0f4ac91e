/* The beginning and the end of every run. events_begin comes first. */
#ifndef SIMULATOR_RUN_H
#define SIMULATOR_RUN_H

#include "ledger.h"

/* Returns the world, which all founders have. */
team_t *run_begin(const job_config_t *config, program_t program);
/* A further team of the founders `first`, `first + stride` and so on. */
team_t *run_split(int first, int stride);
/* Returns what has gone wrong, or NULL. */
const char *run_end(void);

#endif
