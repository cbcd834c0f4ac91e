/* Hands over every message that reaches a worker under one tag, straight from UCX's own buffer
 * where it arrived in one piece. Active messages would do that more simply, but they need a
 * handshake between the endpoints. That ties the two together, so that neither could be replaced
 * alone, and UCX 1.13 aborts the process if a peer dies during it.
 *
 * Each slot has a receive. One that has begun on a message in several pieces cannot be cancelled,
 * and never ends if the connection breaks. So it is replaced as soon as it has begun. */
#ifndef TEAM_LIB_UCX_INBOX_H
#define TEAM_LIB_UCX_INBOX_H

#include "team_lib/ucx/worker.h"
#include "utils/list.h"

/* A message begins with its own length, as a uint32_t. */
typedef struct inbox {
    ucp_worker_h worker;
    uint64_t tag;
    size_t max_bytes;
    void (*deliver)(void *arg, const char *message, size_t bytes);
    void *arg;

    ucp_datatype_t datatype;
    list_t posted, ended; /* slots */
    int missing;          /* how many more receives should be waiting for a message */
    char *spare_assembly;
    bool has_lost_message; /* for lack of memory */
} inbox_t;

/* The first five fields are set, and the rest are zero. Even after an error it must be closed. */
ucs_status_t inbox_open(inbox_t *inbox);

bool inbox_post_missing(inbox_t *inbox);

/* Between rounds of the worker's progress. Returns whether any message had arrived. */
static inline bool inbox_refill(inbox_t *inbox)
{
    return inbox->missing > 0 && inbox_post_missing(inbox);
}

/* Closing takes two calls: this one before the worker is destroyed, and the other after. */
void inbox_cancel(inbox_t *inbox);
void inbox_free(inbox_t *inbox);

#endif
