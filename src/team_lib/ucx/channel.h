/* The channel over UCX: tagged messages, so TCP, InfiniBand and RoCE alike.
 *
 * UCX can stop a transfer only by closing the endpoint, which all teams share. So UCX never gets a
 * caller's buffer here. Packets are sent from the channel's own buffers, and cancelling is left to
 * the point-to-point layer.
 *
 * Messages
 *
 *   PACKET   a packet of the point-to-point layer
 *   BYE      the sender is leaving the job, and asks for a CONFIRM
 *   CONFIRM  everything up to that BYE has arrived
 *
 * A connection that is closed with data unread is reset, and what it still had to send is lost.
 * That is why a rank waits for CONFIRM before it leaves.
 *
 * States of a peer
 *
 *   SETTLED -sends PACKET-> UNCONFIRMED -sends BYE-> LEAVING -gets CONFIRM-> SETTLED
 *
 * A BYE from the peer also settles it, since a rank that leaves needs nothing more. An endpoint is
 * made for the first message. Any error breaks the peer for good: what is sent to it is dropped,
 * and the point-to-point layer is told that it is lost.
 *
 * Invariants
 *
 * - A peer's messages are handled in the order of their numbers. UCX may complete one that came in
 *   several pieces after a later one, which is held until then.
 * - At most MAX_IN_FLIGHT packets to a peer are in UCX's hands. Then the channel is full.
 * - UCX's callbacks never call UCX. They put the peer on the list of deferred work. */
#ifndef TEAM_LIB_UCX_CHANNEL_H
#define TEAM_LIB_UCX_CHANNEL_H

#include "team_lib/ucx/inbox.h"
#include "transport/p2p.h"
#include "utils/list.h"

typedef struct ucx_channel {
    const tutti_job_t *job;
    ucp_worker_h worker;
    p2p_t *p2p; /* which the caller makes for `table` */
    channel_t table;
    /* Rank r's worker address lies at addresses + r * stride. The caller sets both. */
    const char *addresses;
    size_t stride;
    inbox_t inbox;
    struct ucx_peer *peers;
    int peer_count;
    list_t deferred;          /* peers */
    list_t in_flight;         /* messages */
    struct message *reserved; /* between `reserve` and `commit` */
    struct spares {
        list_t messages;
        unsigned count;
    } small_spares, large_spares;
    bool all_broken;
} ucx_channel_t;

/* Even after an error, the channel must be closed. */
ucs_status_t ucx_channel_open(ucx_channel_t *channel, const tutti_job_t *job, ucp_worker_h worker);

/* Returns whether anything happened. */
bool ucx_channel_progress(ucx_channel_t *channel);
/* Whether all that was sent has left, and no work is deferred. */
bool ucx_channel_is_idle(const ucx_channel_t *channel);
/* These two do what a team library's functions of the same names do. */
bool ucx_channel_arm(ucx_channel_t *channel);
bool ucx_channel_delivered(ucx_channel_t *channel);

/* Connects if need be, so not from UCX's callbacks. NULL if that rank cannot be reached. */
ucp_ep_h ucx_channel_endpoint(void *channel, int rank);

/* Closing takes two calls: this one before the worker is destroyed, and the other after. */
void ucx_channel_disconnect(ucx_channel_t *channel);
void ucx_channel_free(ucx_channel_t *channel);

#endif
