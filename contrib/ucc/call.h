/* A collective on its way through Tutti, from its start to its callback. */
#ifndef UCC_CALL_H
#define UCC_CALL_H

#include "abi.h"

#pragma GCC visibility push(hidden)

typedef struct collective {
    ucc_coll_req_t handle; /* callers read the status from here */
    struct ucc_team *team;
    tutti_request_t *request; /* a persistent one, or NULL until one is needed */
    ucc_coll_args_t arguments;
    struct collective *next; /* in a queue */
    ucc_status_t outcome;    /* while its callback is deferred */
} collective_t;

/* While a count is above zero, the team is not destroyed and the context makes progress. */
static inline void count_in_flight(struct ucc_team *team, int change)
{
    team->context->in_flight += change;
    team->in_flight += change;
}

/* Both need the context's lock. */
void queue_append(queue_t *queue, collective_t *collective);
collective_t *queue_take(queue_t *queue);

/* In seconds, or 0 for the team's. */
double call_timeout(const collective_t *collective);

/* These three need Tutti's team. The first makes the request, and the second starts it. The third
 * does without one, and waits a moment: only after TUTTI_IN_PROGRESS does the call end later. */
tutti_status_t call_prepare(collective_t *collective);
tutti_status_t call_start(collective_t *collective);
tutti_status_t call_at_once(collective_t *collective);

/* Ends a call that is counted as in flight. Any thread may do so, Tutti's too. */
void call_end(collective_t *collective, ucc_status_t outcome);

/* Only for the caller's own threads, which must hold a reference to the context. */
void call_run_deferred(struct ucc_context *context);

#pragma GCC visibility pop

#endif
