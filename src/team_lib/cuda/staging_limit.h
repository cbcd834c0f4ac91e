/* The most of one buffer that is staged at a time. A larger call takes rounds. */
#ifndef TEAM_LIB_CUDA_STAGING_LIMIT_H
#define TEAM_LIB_CUDA_STAGING_LIMIT_H

#include "utils/basics.h"

/* It has a file of its own, so that the tests' slow stand-in device can link a smaller one. */
extern const size_t cuda_staging_limit;

#endif
