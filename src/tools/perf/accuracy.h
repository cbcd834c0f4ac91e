/* The error of a sum that may be compressed: realistic inputs, their exact result, and the bound
 * of docs/api.md on the difference. */
#ifndef TOOLS_PERF_ACCURACY_H
#define TOOLS_PERF_ACCURACY_H

#include "tools/perf/trial.h"

/* Inputs repeat with this period. As a prime, it meets the blocks of a format in every way. */
enum { ACCURACY_PERIOD = 4093 };

/* Writes a period of the rank's input, in the trial's type: nearly Gaussian, with deviation 1. */
void accuracy_make_input(const trial_t *trial, int rank, void *elements);

/* Collective. `results` are this rank's, in host memory, for the elements from `first` on. Returns
 * how many of those are beyond the bound. */
size_t accuracy_measure(const trial_t *trial, const void *results, size_t first, size_t count,
                        accuracy_t *accuracy);

#endif
