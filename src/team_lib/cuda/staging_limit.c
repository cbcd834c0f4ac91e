/* A round costs processes that share a GPU some switches of 100 us, and one more launch even if
 * nothing is staged. One of this size runs for 170 us at least on an H100. */
#include "team_lib/cuda/staging_limit.h"

const size_t cuda_staging_limit = 256 * MIB;
