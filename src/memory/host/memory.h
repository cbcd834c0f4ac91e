/* Host memory as a table: the shared heap and the vector reductions. */
#ifndef MEMORY_HOST_MEMORY_H
#define MEMORY_HOST_MEMORY_H

#include "tutti_team_lib.h"

extern const tutti_memory_ops_t host_memory;

#endif
