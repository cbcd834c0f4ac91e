/* Large jobs at a millisecond a hop: what an event costs each rank, and how long it takes. */
#ifndef SIMULATOR_SCALE_H
#define SIMULATOR_SCALE_H

#include "process.h"

/* Begins a run of such a job, lets it settle, and returns its world. */
team_t *scale_begin(int ranks, program_t program);

/* One job goes through all the events. Prints their costs as rows of a table, after `prefix`,
 * unless that is NULL. Both return what has gone wrong, or NULL. */
const char *scale_run(int ranks, const char *prefix);
/* All ranks but one wait in a collective for a minute, and must warn once. */
const char *scale_wait(int ranks);

#endif
