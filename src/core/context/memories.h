/* The tables for each kind of memory. Those for CUDA memory come from a team library, and serve the
 * whole process from the moment it is loaded. */
#ifndef CORE_CONTEXT_MEMORIES_H
#define CORE_CONTEXT_MEMORIES_H

#include <stdatomic.h>

#include "tutti_team_lib.h"

/* The library that brought CUDA memory last, or NULL. */
extern const tutti_team_lib_t *_Atomic memories_cuda_lib;
/* Why there is none. */
extern const char *_Atomic memories_why_no_cuda;

static inline bool memories_have_cuda(void)
{
    return atomic_load_explicit(&memories_cuda_lib, memory_order_acquire) != NULL;
}

/* Each returns NULL if there is no such table. */
const tutti_memory_ops_t *memory_table(tutti_memory_t kind);
const tutti_executor_ops_t *executor_table(tutti_memory_t kind);
const tutti_stream_ops_t *stream_table(void);
const tutti_queue_ops_t *queue_table(void);

#endif
