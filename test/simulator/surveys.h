/* Surveys, as `tutti top` makes them: what they gather, and what that costs each rank. */
#ifndef SIMULATOR_SURVEYS_H
#define SIMULATOR_SURVEYS_H

#include "process.h"

/* Surveys a job of that size while all its ranks run, while some are stopped, and after a death.
 * Prints the costs after `prefix`. Returns what has gone wrong, or NULL. */
const char *surveys_run(int ranks, const char *prefix);

/* The port's `report`. */
void surveys_report(void *arg, rank_set_t missing, buffer_t *out);

#endif
