/* The buffers of tutti_alloc that calls in progress use. A peer may be reading such a buffer where
 * it lies, so tutti_free must not take it away before those calls have ended. */
#ifndef CORE_REQUEST_ALLOC_H
#define CORE_REQUEST_ALLOC_H

#include "tutti_team_lib.h"

/* A call's blocks nearly always lie in one buffer for src and one for dst. */
typedef struct {
    int count;
    struct allocation **list; /* `usual`, or more */
    struct allocation *usual[2];
} held_buffers_t;

/* Returns NULL, or what went wrong. */
const char *buffers_allocate(const tutti_memory_ops_t *memory, size_t bytes, void **buffer);

void buffers_hold(held_buffers_t *held, const tutti_args_t *args, int team_size);
/* For a count above 0. */
void buffers_drop(held_buffers_t *held);

#endif
