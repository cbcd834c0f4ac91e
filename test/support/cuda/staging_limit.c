/* On the stand-in, calls of a megabyte take several rounds. */
#include "team_lib/cuda/staging_limit.h"

const size_t cuda_staging_limit = 512 * KIB;
