/* The two tables for host memory: the shared heap, and an executor that works at once. */
#ifndef MEMORY_HOST_MEMORY_H
#define MEMORY_HOST_MEMORY_H

#include "tutti_team_lib.h"

extern const tutti_memory_ops_t host_memory;
extern const tutti_executor_ops_t host_executor;

#endif
