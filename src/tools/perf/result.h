/* Saved results of tutti perf; docs/formats.md describes them. */
#ifndef TOOLS_PERF_RESULT_H
#define TOOLS_PERF_RESULT_H

#include "tools/network.h"
#include "tools/perf/trial.h"

/* The outcome's median is that of the rounds, and these are their extremes. */
typedef struct {
    outcome_t outcome;
    double fastest, slowest;
} point_t;

void result_print(const trial_t *trial, const char *collective, const char *memory,
                  const network_view_t *network, const point_t *points, size_t count);

/* tutti perf --compare. Returns the exit status. */
int results_compare(const char *old_path, const char *new_path, bool json);

#endif
