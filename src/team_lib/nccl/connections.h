/* A team's communicators, and the control messages by which its ranks agree to make them.
 *
 * The collectives share one communicator. ARRIVED goes up a binomial tree, from each rank whose
 * subtree has all asked for it. Rank 0 then makes the id, and TEAM_ID takes it down the tree.
 *
 * Messages have a communicator for each direction of a pair, since NCCL runs a communicator's calls
 * one after another, and a receive must not hold up a send. Captured messages have two more, since
 * NCCL pairs messages in the order in which they run. Each end makes the id of the direction in
 * which it sends, and sends PAIR_ID: when it needs the pair, or else when it gets the peer's. It
 * joins both communicators once it has sent the one and received the other. If either end has only
 * one hardware queue, both must need the pair. Such pairs take turns, and the lower rank sends
 * PAIR_TURN when it begins.
 *
 * All with the job's lock, but for connections_find. */
#ifndef TEAM_LIB_NCCL_CONNECTIONS_H
#define TEAM_LIB_NCCL_CONNECTIONS_H

#include "team_lib/nccl/communicator.h"

typedef struct connections connections_t;

/* NULL for lack of memory. */
connections_t *connections_new(const tutti_group_t *group);
const tutti_group_t *connections_group(const connections_t *connections);
/* Before the following. Only the first time counts. */
void connections_listen(connections_t *connections, const tutti_transport_t *transport, int device);

/* These four fail the team on an error, and answer the other ranks. A need is in progress until it
 * is met, and the check while an error is held back. */
tutti_status_t connections_need_team(connections_t *connections, bool needs_pairs);
/* For a collective whose sizes only pairs know, which ranks with host memory take no part in. */
tutti_status_t connections_need_transfers(connections_t *connections, const tutti_task_t *task);
tutti_status_t connections_need_pair(connections_t *connections, int peer, bool captured);
tutti_status_t connections_check(connections_t *connections);

/* The communicator for a call, which has been needed. From any thread. */
communicator_t *connections_find(const connections_t *connections, const tutti_task_t *task);

bool connections_find_waiting_replay(connections_t *connections, tutti_device_wait_t *wait);

/* Only the first time counts. */
void connections_end(connections_t *connections, bool is_orderly);
void connections_free(connections_t *connections);

#endif
