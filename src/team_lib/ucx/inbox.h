/* Hands over every message that reaches a worker, straight from UCX's own buffer where it arrived
 * in one piece. Active messages would do that more simply, but they need a handshake between the
 * endpoints, and UCX 1.13 aborts the process if a peer dies or an endpoint closes during it. */
#ifndef TEAM_LIB_UCX_INBOX_H
#define TEAM_LIB_UCX_INBOX_H

#include "team_lib/ucx/worker.h"

/* Messages beyond these in one round of progress are copied aside by UCX. */
enum { INBOX_SLOTS = 8 };

typedef struct {
    struct inbox *inbox;
    void *request;
    bool ended, handed_over;
    char *assembly; /* for a message in several pieces */
} inbox_slot_t;

/* A message begins with its own length, as a uint32_t. */
typedef struct inbox {
    ucp_worker_h worker;
    size_t max_bytes;
    void (*deliver)(void *arg, const char *message, size_t bytes);
    void *arg;
    ucp_datatype_t datatype;
    ucs_status_t status; /* stays an error once a message has been lost */
    inbox_slot_t slots[INBOX_SLOTS];
} inbox_t;

/* The first four fields are set. */
ucs_status_t inbox_open(inbox_t *inbox);
/* Between rounds of the worker's progress. Returns whether any message had arrived. */
bool inbox_refill(inbox_t *inbox);
void inbox_close(inbox_t *inbox);

#endif
