/* What the channel keeps for each rank that it talks to, and what its parts share: channel.c has
 * the connections, outbox.c the messages to a peer, and arrivals.c those from one. */
#ifndef TEAM_LIB_UCX_PEER_H
#define TEAM_LIB_UCX_PEER_H

#include "team_lib/ucx/channel.h"

typedef struct ucx_peer {
    list_t link, deferred_link;
    ucx_channel_t *channel;
    int rank;
    uint64_t tag;
    enum { PEER_CONNECTED, PEER_RECONNECTING, PEER_LOST } state;
    unsigned failures; /* of connections, since the peer was last heard */
    double failing_since, pause, reconnects_at;
    bool was_heard;
    bool is_own_fault; /* the last failure, as `problem` says */
    char *problem;
    bool loss_reported;

    list_t kept;        /* the messages to it that may have to be sent again, by number */
    message_t *leaving; /* the first of those that has never left, or NULL */
    list_t unkept; /* in UCX's hands, and freed when it is done: ACKs, and what a copy replaces */
    uint32_t next_number, acknowledged;
    size_t unasked_bytes; /* kept since an ACK was last asked for */
    bool was_sent_bye;
    double pinged_at;
    unsigned awaited_pongs, owed_pongs;

    list_t held; /* its messages that arrived before their turn, by number */
    uint32_t received;
    bool owed_ack, has_said_bye;

    list_t connecting_link; /* in the list of those that reconnect, or else of those on whose first
                               rail nothing has left yet */
    double connect_by, patience;

    int rail_count, last_rail;
    double stripes_from;  /* until then, all goes on the first rail */
    double stalled_since; /* when a later rail was first seen to owe `stalled_number`, or 0 */
    uint32_t stalled_number;
    struct {
        ucp_ep_h endpoint;
        unsigned in_ucx;
        bool has_failed;
    } rails[];
} peer_t;

static inline bool precedes(uint32_t number, uint32_t other)
{
    return (int32_t)(number - other) < 0;
}

static inline void peer_defer(peer_t *peer)
{
    if (list_empty(&peer->deferred_link))
        list_append(&peer->channel->deferred, &peer->deferred_link);
}

static inline void peer_lose(peer_t *peer)
{
    peer->state = PEER_LOST;
    peer_defer(peer);
}

/* It may be a copy of one that has been handled. */
static inline bool peer_holds_due_message(const peer_t *peer)
{
    return !list_empty(&peer->held) &&
           !precedes(peer->received, LIST_FIRST(&peer->held, message_t, link)->envelope.number);
}

static inline bool peer_has_deferred_work(const peer_t *peer)
{
    if (peer_holds_due_message(peer))
        return true;
    if (peer->state == PEER_LOST)
        return !peer->loss_reported;
    return peer->owed_pongs > 0 || (peer->owed_ack && peer->state == PEER_CONNECTED);
}

/* ---- channel.c ---- */

peer_t *peer_add(ucx_channel_t *channel, int rank);

/* NULL for lack of memory. */
ALWAYS_INLINE peer_t *peer_at(ucx_channel_t *channel, int rank)
{
    ASSERT(rank >= 0 && ucx_channel_stage(channel, rank) == RANK_ADDED);
    return channel->by_rank[rank] ? channel->by_rank[rank] : peer_add(channel, rank);
}

void peer_fail_rail(peer_t *peer, int rail, ucs_status_t status);
void peer_connect(peer_t *peer, int rail);

/* NULL unless the peer is connected, or can be at once. */
ALWAYS_INLINE ucp_ep_h peer_endpoint(peer_t *peer, int rail)
{
    if (UNLIKELY(peer->state != PEER_CONNECTED))
        return NULL;
    if (UNLIKELY(!peer->rails[rail].endpoint))
        peer_connect(peer, rail);
    return peer->rails[rail].endpoint;
}

/* ---- outbox.c ---- */

/* Sets the functions of the channel's table that any transport has. */
void outbox_open(channel_t *table);
/* After a message has been acknowledged or has left, or the peer's state has changed. */
void peer_settle(peer_t *peer);
/* Without memory these two do nothing. The second, for a numbered message, then returns false. */
void outbox_send_ack(peer_t *peer);
bool outbox_send_empty(peer_t *peer, message_kind_t kind);
/* On a new connection: all that is kept, and an ACK, since the last may have been lost too. */
void outbox_send_again(peer_t *peer);

/* ---- arrivals.c ---- */

/* Their argument is the channel. */
extern const inbox_hooks_t arrival_hooks;
/* For a peer that holds a due message. */
void arrivals_handle_held(peer_t *peer);
/* Handles the unexpected messages of a rank that has been added, and drops those of one that is
 * removed.
 */
void arrivals_handle_unexpected(ucx_channel_t *channel, int rank);

#endif
