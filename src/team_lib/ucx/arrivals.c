/* The messages from a peer: handing each to the point-to-point layer once, and in its turn. */
#include <string.h>

#include "team_lib/ucx/peer.h"

/* Up to this much that is no longer needed waits for the next send, which drops it while its own
 * packet is on the way. */
#define KEPT_LAZILY (16 * KIB)

/* False if it is not that message's turn, or there is no memory. */
ALWAYS_INLINE bool handle_message(peer_t *peer, envelope_t envelope, const char *data)
{
    if (envelope.number != peer->received)
        return false;
    if (envelope.kind == MESSAGE_PACKET &&
        !p2p_deliver(peer->channel->p2p, peer->rank, data, envelope.bytes - sizeof(envelope)))
        return false;
    peer->received++;
    if (UNLIKELY(envelope.kind != MESSAGE_PACKET)) {
        peer->has_said_bye |= envelope.kind == MESSAGE_BYE;
        peer->owed_pongs += envelope.kind == MESSAGE_PING;
        peer->awaited_pongs -= envelope.kind == MESSAGE_PONG;
    }
    peer->owed_ack |= envelope.wants_ack;
    return true;
}

static void hold_message(peer_t *peer, envelope_t envelope, const char *data)
{
    list_t *successor = &peer->held;
    for (; successor->previous != &peer->held; successor = successor->previous) {
        uint32_t number = CONTAINER_OF(successor->previous, message_t, link)->envelope.number;
        if (number == envelope.number)
            return;
        if (precedes(number, envelope.number))
            break;
    }
    size_t bytes = envelope.bytes - sizeof(envelope);
    message_t *message = message_take(&peer->channel->pool, bytes);
    if (!message) {
        peer_lose(peer);
        return;
    }
    message->envelope = envelope;
    memcpy(message->data, data, bytes);
    list_append(successor, &message->link);
}

void arrivals_handle_held(peer_t *peer)
{
    message_t *message = LIST_FIRST(&peer->held, message_t, link);
    if (message->envelope.number != peer->received ||
        handle_message(peer, message->envelope, message->data))
        message_give(&peer->channel->pool, message);
}

static void accept_message(peer_t *peer, envelope_t envelope, const char *data)
{
    if (envelope.kind == MESSAGE_ACK || precedes(envelope.number, peer->received))
        peer->owed_ack |= envelope.wants_ack;
    else if (!handle_message(peer, envelope, data))
        hold_message(peer, envelope, data);
}

/* Nothing says whose message could not be kept. */
static void lose_all_peers(void *arg)
{
    ucx_channel_t *channel = arg;
    complaints_note_lack_of_memory();
    for (int rank = 0; rank < channel->rank_count; rank++)
        if (channel->stages[rank] == RANK_ADDED && peer_at(channel, rank))
            peer_lose(channel->by_rank[rank]);
}

static void keep_unexpected(ucx_channel_t *channel, envelope_t envelope, const char *data)
{
    size_t bytes = envelope.bytes - sizeof(envelope);
    message_t *message = message_take(&channel->pool, bytes);
    if (!message) {
        lose_all_peers(channel);
        return;
    }
    message->envelope = envelope;
    memcpy(message->data, data, bytes);
    list_append(&channel->unexpected, &message->link);
}

/* The sender of a message that begins with these bytes, or NULL if it is not to be looked at. */
ALWAYS_INLINE peer_t *open_envelope(ucx_channel_t *channel, const char *data, size_t bytes,
                                    envelope_t *envelope)
{
    if (bytes < sizeof(*envelope))
        return NULL;
    memcpy(envelope, data, sizeof(*envelope));
    if (envelope->source >= channel->rank_count ||
        (envelope->kind == MESSAGE_PACKET && bytes < MESSAGE_HEAD_BYTES))
        return NULL;
    peer_t *peer = channel->by_rank[envelope->source];
    if (UNLIKELY(!peer) && channel->stages[envelope->source] == RANK_ADDED &&
        !(peer = peer_add(channel, (int)envelope->source)))
        lose_all_peers(channel);
    return peer;
}

ALWAYS_INLINE void after_message(peer_t *peer, envelope_t envelope)
{
    peer->failures = 0;
    peer->was_heard = true;
    if (precedes(peer->acknowledged, envelope.received)) {
        peer->acknowledged = envelope.received;
        if (peer->leaving || peer->channel->kept_bytes > KEPT_LAZILY)
            peer_settle(peer);
    }
    if (UNLIKELY(peer_has_deferred_work(peer)))
        peer_defer(peer);
}

static void on_message(void *channel, const char *data, size_t bytes)
{
    envelope_t envelope;
    peer_t *peer = open_envelope(channel, data, bytes, &envelope);
    if (bytes < sizeof(envelope) || envelope.bytes != bytes)
        return;
    if (UNLIKELY(!peer)) {
        if (ucx_channel_stage(channel, (int)envelope.source) == RANK_UNKNOWN)
            keep_unexpected(channel, envelope, data + sizeof(envelope));
        return;
    }
    accept_message(peer, envelope, data + sizeof(envelope));
    after_message(peer, envelope);
}

void arrivals_handle_unexpected(ucx_channel_t *channel, int rank)
{
    ASSERT(ucx_channel_stage(channel, rank) != RANK_UNKNOWN);
    LIST_FOR_EACH (message, &channel->unexpected, message_t, link)
        if (message->envelope.source == rank) {
            on_message(channel, (const char *)message + offsetof(message_t, envelope),
                       message->envelope.bytes);
            message_give(&channel->pool, message);
        }
}

/* ---- A packet in several pieces, whose receive is waiting ---- */

typedef struct __attribute__((may_alias)) {
    envelope_t envelope;
    char header[P2P_HEADER_BYTES];
    p2p_claim_t receive;
} claim_t;

_Static_assert(sizeof(claim_t) <= sizeof(inbox_claim_t), "the inbox keeps it");

static bool claim_receive(void *arg, const char *piece, size_t bytes, inbox_claim_t *room)
{
    ucx_channel_t *channel = arg;
    claim_t *claim = (claim_t *)room;
    const peer_t *peer = open_envelope(channel, piece, bytes, &claim->envelope);
    if (!peer || claim->envelope.kind != MESSAGE_PACKET || claim->envelope.number != peer->received)
        return false;
    memcpy(claim->header, piece + sizeof(envelope_t), P2P_HEADER_BYTES);
    return p2p_claim(channel->p2p, peer->rank, claim->header, &claim->receive);
}

static void place_piece(void *channel, inbox_claim_t *room, size_t offset, const char *piece,
                        size_t bytes)
{
    size_t skipped = offset == 0 ? MESSAGE_HEAD_BYTES : 0;
    p2p_fill(((ucx_channel_t *)channel)->p2p, &((claim_t *)room)->receive,
             offset + skipped - MESSAGE_HEAD_BYTES, piece + skipped, bytes - skipped);
}

/* A second copy of the packet, on a new connection, may have been handled meanwhile. */
static void on_placed(void *arg, inbox_claim_t *room)
{
    ucx_channel_t *channel = arg;
    const claim_t *claim = (claim_t *)room;
    peer_t *peer = channel->by_rank[claim->envelope.source];
    if (!peer) /* it was removed in mid-message */
        return;
    if (claim->envelope.number == peer->received) {
        p2p_deliver_claimed(channel->p2p, peer->rank, claim->header, &claim->receive);
        peer->received++;
    }
    peer->owed_ack |= claim->envelope.wants_ack;
    after_message(peer, claim->envelope);
}

const inbox_hooks_t arrival_hooks = {.deliver = on_message,
                                     .claim = claim_receive,
                                     .place = place_piece,
                                     .deliver_placed = on_placed,
                                     .lose = lose_all_peers};
