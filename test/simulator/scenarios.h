/* Small jobs. A seed chooses the scenario, and in it the job, its programs and its faults. */
#ifndef SIMULATOR_SCENARIOS_H
#define SIMULATOR_SCENARIOS_H

#include <stdint.h>

/* Returns what has gone wrong, or NULL. */
const char *scenario_run(uint64_t seed);
const char *scenario_name(uint64_t seed);
/* Seeds that differ by this have the same scenario. */
uint64_t scenario_count(void);

enum { CHURN_ROUNDS = 200 };

/* Ranks are killed and replaced so many times, and memory must stay flat. */
const char *scenario_churn(void);

#endif
