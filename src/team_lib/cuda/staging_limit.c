/* Each round costs processes that share a GPU a few context switches of 100 us, and one more launch
 * even if nothing is staged. A round of this size runs for at least 170 us on an H100. */
#include "team_lib/cuda/staging_limit.h"

const size_t cuda_staging_limit = 256 * MIB;
