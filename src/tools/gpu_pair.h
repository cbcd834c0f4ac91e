/* Tests a pair of GPUs with real data, since some machines report peer access that is broken. */
#ifndef TOOLS_GPU_PAIR_H
#define TOOLS_GPU_PAIR_H

#include "tools/tool.h"

/* Runs a job of two threads, one on each GPU, whose kernels write and read each other's memory.
 * Removes the settings that would defeat that from the environment. False with a reason if the test
 * fails. */
bool gpu_pair_test(int first, int second, tutti_reason_t *reason);

#endif
