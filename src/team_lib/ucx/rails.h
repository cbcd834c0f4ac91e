/* A rank's UCX workers: one for each of the job's rails, with its inbox. UCX cannot be told which
 * device an endpoint is to take, so a worker that has only one is the way to choose. A host with
 * RDMA ports has only the first worker, on which UCX spreads a read over the ports by itself. */
#ifndef TEAM_LIB_UCX_RAILS_H
#define TEAM_LIB_UCX_RAILS_H

#include "team_lib/ucx/inbox.h"
#include "utils/buffer.h"

typedef struct {
    worker_t worker;
    inbox_t inbox;
} rail_t;

typedef struct {
    const tutti_job_t *job;
    rail_t list[TUTTI_MAX_RAILS];
    int count;
    unsigned polls;
    int event_fd; /* announces the events of all workers */
    int timer_fd; /* among those events */
    double timer_at;
    size_t address_offset; /* of what rails_add_address writes, in a rank's address; the caller's */
} rails_t;

/* `first` has the features and settings of the first worker, and `inbox` the last three of an
 * inbox's five fields. Even after an error, the rails must be closed. */
bool rails_open(rails_t *rails, const tutti_job_t *job, worker_wishes_t first, inbox_t inbox,
                tutti_reason_t *reason);
void rails_close(rails_t *rails);

/* The buffer's length must be a multiple of 8. */
ucs_status_t rails_add_address(const rails_t *rails, buffer_t *address);
/* How many rails lead to that rank. */
int rails_shared_with(const rails_t *rails, int rank);
/* The tag of that rank's inboxes. It is random, so that no other job's rank takes a message for its
 * own if it has got the port of a rank that is gone. */
uint64_t rails_tag_of(const rails_t *rails, int rank);

ucs_status_t rails_connect(const rails_t *rails, int rail, int rank, ucp_err_handler_t on_error,
                           ucp_ep_h *endpoint);
/* Whether the first rail would read a peer's memory by itself, to judge by the way to this rank. */
bool rails_are_one_sided(const rails_t *rails);
/* Has UCX end the endpoint's operations as cancelled, which may take a few rounds of progress.
 * Sets it to NULL, and is harmless if it was. Not from UCX's callbacks. */
void rails_disconnect(ucp_ep_h *endpoint);

/* Polls the first rail and one of the others, or all if it is to be thorough. Returns whether
 * anything happened. */
bool rails_progress(rails_t *rails, bool thorough);
/* False if there is work, and else `event_fd` will announce it, or that time. */
bool rails_arm(rails_t *rails, double until);

#endif
