/* The channel over UCX: tagged messages, so TCP, InfiniBand and RoCE alike.
 *
 * UCX can stop a send only by closing its endpoint, and over TCP not even so: while the connection
 * is sound, closing writes a last word to it, in mid-message, and spins until there is room for
 * that. So UCX never keeps a caller's buffer here, and cancelling is left to the point-to-point
 * layer. reads.h has the way on which large messages go without packets.
 *
 * Messages
 *
 *   PACKET   a packet of the point-to-point layer
 *   BYE      the sender is leaving the job, and needs nothing more from the receiver
 *   PING     asks for a PONG, which shows that all that was sent before it has arrived
 *   ACK      has no content
 *
 * All but ACK are numbered. Every message says how many of those its sender has handled, and the
 * other end keeps each until it hears that. It asks for an ACK when it keeps too much, and with
 * BYE: a connection that is closed with data unread is reset, and what it still had to send is
 * lost.
 *
 * States of a peer
 *
 *   CONNECTED -a rail fails or stalls-> RECONNECTING -after a pause-> CONNECTED
 *                                       RECONNECTING -the peer has left the job, or died-> LOST
 *
 * Endpoints are made for the first message that needs them. Reconnecting closes those that have
 * failed, and sends again what was kept, on the first rail. If that goes on failing, the peer's
 * transfers fail too, but nothing is dropped, so later ones work once the network does. What is
 * sent to a lost peer is dropped, and the point-to-point layer is told.
 *
 * A rank may add this one first, and send. Its messages are kept until this one has added it too.
 *
 * Invariants
 *
 * - A peer's messages are handled once, in the order of their numbers. One that overtakes another,
 *   on another rail or because that came in several pieces, is held until its turn.
 * - At most MAX_IN_FLIGHT packets for each rail have yet to leave for a peer. Then it is full.
 * - UCX's callbacks never call UCX. They put the peer on the list of deferred work. */
#ifndef TEAM_LIB_UCX_CHANNEL_H
#define TEAM_LIB_UCX_CHANNEL_H

#include "team_lib/ucx/messages.h"
#include "team_lib/ucx/rails.h"

typedef enum { RANK_UNKNOWN, RANK_ADDED, RANK_REMOVED } rank_stage_t;

typedef struct ucx_channel {
    const tutti_job_t *job;
    rails_t *rails;
    p2p_t *p2p; /* which the caller makes for `table` */
    channel_t table;
    struct ucx_peer **by_rank;                        /* a peer is made on first use */
    uint8_t *stages;                                  /* of rank_stage_t */
    int rank_count;                                   /* of both */
    list_t unexpected;                                /* messages of ranks not added yet */
    list_t peers, deferred, connecting, reconnecting; /* peers */
    double next_try;                                  /* at which to reconnect one, or INFINITY */
    message_pool_t pool;
    ucp_datatype_t packing;
    message_t *reserved;      /* between `reserve` and `commit` */
    buffer_t failed_requests; /* UCX's, which are yet to be freed */
    size_t in_ucx;            /* messages */
    size_t kept_bytes;        /* for all peers */
} ucx_channel_t;

/* The rails are still to be opened, with the inbox that this fills in. */
void ucx_channel_open(ucx_channel_t *channel, const tutti_job_t *job, rails_t *rails,
                      inbox_t *inbox);

/* As a team library's functions of the same names; the first fails only for lack of memory. This
 * rank has to be added too. */
bool ucx_channel_add_peer(ucx_channel_t *channel, int rank);
bool ucx_channel_remove_peer(ucx_channel_t *channel, int rank);

static inline rank_stage_t ucx_channel_stage(const ucx_channel_t *channel, int rank)
{
    return rank < channel->rank_count ? channel->stages[rank] : RANK_UNKNOWN;
}

/* For a transport on which UCX copies every packet. It can then do so from the caller's buffer. Of
 * a packet that leaves at once only the header is kept, since a copy would cost an exchange a fifth
 * of its time. If a connection breaks with such a packet in it, its receive fails. */
void ucx_channel_let_ucx_pack(ucx_channel_t *channel);

/* Returns whether anything happened. */
bool ucx_channel_progress(ucx_channel_t *channel, bool thorough);

static inline bool ucx_channel_has_work(const ucx_channel_t *channel)
{
    return !list_empty(&channel->deferred);
}

/* Whether all that was sent has left, and no work is deferred. */
static inline bool ucx_channel_is_idle(const ucx_channel_t *channel)
{
    return channel->in_ucx == 0 && !ucx_channel_has_work(channel);
}

/* These three do what a team library's functions of the same names do. */
bool ucx_channel_delivered(ucx_channel_t *channel);
int ucx_channel_awaited_peer(const ucx_channel_t *channel);
bool ucx_channel_has_all_from(ucx_channel_t *channel, int rank, double since);

/* The endpoint of the packets to that rank. It connects if need be, and so must not be called from
 * UCX's callbacks. NULL if connecting fails. */
ucp_ep_h ucx_channel_endpoint(ucx_channel_t *channel, int rank, int rail);

/* Closing takes two calls: this one before the rails are closed, and the other after. False if a
 * peer takes nothing more over TCP, where closing would never end. Nothing may be closed then. */
bool ucx_channel_disconnect(ucx_channel_t *channel, bool is_tcp);
void ucx_channel_free(ucx_channel_t *channel);

#endif
