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

/* The hooks' own, for a message in several pieces. */
typedef struct {
    uint64_t words[12];
} inbox_claim_t;

/* A message begins with its own length, as a uint32_t. One in several pieces is assembled and then
 * delivered, unless `claim` says of its first piece that it can place them all itself. */
typedef struct {
    void (*deliver)(void *arg, const char *message, size_t bytes);
    bool (*claim)(void *arg, const char *piece, size_t bytes, inbox_claim_t *claim);
    void (*place)(void *arg, inbox_claim_t *claim, size_t offset, const char *piece, size_t bytes);
    void (*deliver_placed)(void *arg, inbox_claim_t *claim);
    void (*lose)(void *arg); /* a message, for lack of memory */
} inbox_hooks_t;

typedef struct inbox {
    ucp_worker_h worker;
    uint64_t tag;
    size_t max_bytes;
    const inbox_hooks_t *hooks;
    void *arg;

    ucp_datatype_t datatype;
    list_t posted, ended; /* slots */
    int missing;          /* how many more receives should be waiting for a message */
    char *spare_assembly;
} inbox_t;

/* The first five fields are set, and the rest are zero. Even after an error it must be closed. */
ucs_status_t inbox_open(inbox_t *inbox);

/* The slow part of inbox_refill. */
void inbox_post_missing(inbox_t *inbox);

/* Between rounds of the worker's progress. Returns whether any message had arrived. */
static inline bool inbox_refill(inbox_t *inbox)
{
    if (inbox->missing <= 0)
        return false;
    inbox_post_missing(inbox);
    return true;
}

/* Closing takes two calls: this one before the worker is destroyed, and the other after. */
void inbox_cancel(inbox_t *inbox);
void inbox_free(inbox_t *inbox);

#endif
