/* The sending half of the protocol: which packet an operation sends next, and when. */
#include <string.h>

#include "transport/internal.h"

/* Holding this much with an RTS takes no more memory than a descriptor would. */
enum { INLINE_BYTES = 64 };

/* A shorter payload is copied sooner than a channel can be told where it lies. */
#define MIN_COMMITTED_FROM (4 * KIB)

static unsigned packets_in_flight(const peer_t *peer)
{
    const channel_t *channel = peer->channel;
    return channel->in_flight ? channel->in_flight(channel->self, peer->rank) : 0;
}

/* How many of these bytes the next packet can carry. */
static size_t payload_for(const peer_t *peer, size_t bytes)
{
    const channel_t *channel = peer->channel;
    bytes = min_size(bytes, channel->payload_bytes);
    return bytes > channel->sure_bytes && channel->fit
               ? channel->fit(channel->self, peer->rank, bytes)
               : bytes;
}

static bool may_go_eagerly(const peer_t *peer, size_t bytes)
{
    return bytes <= peer->channel->payload_bytes &&
           (int32_t)(peer->spent - peer->regained + credit_for(bytes)) <= (int32_t)peer->credit &&
           payload_for(peer, bytes) == bytes;
}

/* ---- Writing packets ---- */

typedef struct {
    packet_kind_t kind;
    descriptor_kind_t descriptor;
    size_t payload_bytes;
} packet_shape_t;

static packet_shape_t choose_packet(const peer_t *peer, const operation_t *op)
{
    const tutti_transfer_t *transfer = op->transfer;
    const channel_t *channel = peer->channel;
    if (op->next_packet == PACKET_DATA)
        return (packet_shape_t){PACKET_DATA, DESCRIPTOR_NONE,
                                payload_for(peer, operation_bytes_left(op))};
    if (op->next_packet != PACKET_EAGER)
        return (packet_shape_t){op->next_packet, DESCRIPTOR_NONE, 0};
    size_t exposed = op->exposure ? op->exposed_as.iov_len : 0;
    if (transfer->device)
        return (packet_shape_t){PACKET_RTS, DESCRIPTOR_DEVICE, sizeof(tutti_handle_t) + exposed};
    if (exposed)
        return (packet_shape_t){PACKET_RTS, DESCRIPTOR_EXPOSED, exposed};
    size_t described = in_place_descriptor_bytes((size_t)transfer->piece_count);
    if (in_place_suits(channel, transfer) && payload_for(peer, described) == described)
        return (packet_shape_t){PACKET_RTS, DESCRIPTOR_SHARED, described};
    if (may_go_eagerly(peer, transfer->bytes))
        return (packet_shape_t){PACKET_EAGER, DESCRIPTOR_NONE, transfer->bytes};
    if (transfer->bytes <= INLINE_BYTES)
        return (packet_shape_t){PACKET_RTS, DESCRIPTOR_INLINE, transfer->bytes};
    return (packet_shape_t){PACKET_RTS, DESCRIPTOR_NONE, 0};
}

/* Field by field: the load of a whole struct would wait for its stores, for a tenth of a short
 * send's time. */
static void write_eager_header(packet_header_t *header, const peer_t *peer,
                               const tutti_transfer_t *transfer)
{
    header->kind = PACKET_EAGER;
    header->descriptor = DESCRIPTOR_NONE;
    header->refunded = peer->refunded;
    header->team_id = transfer->team_id;
    header->tag = transfer->tag;
    header->signature.what = transfer->signature.what;
    header->signature.which = transfer->signature.which;
    header->message_bytes = transfer->bytes;
    header->origin_id = 0;
}

static void write_packet(const p2p_t *p2p, const peer_t *peer, operation_t *op,
                         packet_shape_t shape, packet_header_t *header)
{
    write_eager_header(header, peer, op->transfer);
    header->kind = shape.kind;
    header->descriptor = shape.descriptor;
    header->origin_id = op->id;
    if (op->next_packet != PACKET_EAGER)
        header->target_id = op->peer_id;
    void *payload = header + 1;
    if (is_confirmed(shape.descriptor))
        remote_describe(op, payload);
    else if (shape.descriptor == DESCRIPTOR_SHARED)
        in_place_describe(peer->channel, p2p->peers.job->rank, op->transfer, payload);
    else if (shape.payload_bytes)
        operation_pack(op, payload, shape.payload_bytes);
}

/* ---- Sending them ---- */

void p2p_enqueue(p2p_t *p2p, peer_t *peer, operation_t *op, packet_kind_t kind)
{
    if (peer->lost) {
        p2p_end(p2p, op, TUTTI_ERR_PEER_LOST);
        return;
    }
    operation_enter(op, OP_QUEUED);
    op->next_packet = kind;
    peer->unannounced += kind == PACKET_EAGER;
    list_append(&peer->queue, &op->link);
}

static void await_leaving(peer_t *peer, operation_t *op)
{
    operation_enter(op, OP_DRAINING);
    op->last_packet = peer->packets;
    list_append(&peer->draining, &op->link);
}

static void after_sending(p2p_t *p2p, peer_t *peer, operation_t *op, packet_shape_t shape)
{
    peer->packets++;
    peer->unannounced -= op->next_packet == PACKET_EAGER;
    if (shape.kind == PACKET_EAGER)
        peer->spent += credit_for(shape.payload_bytes);
    if (shape.kind == PACKET_RTS)
        op->descriptor = shape.descriptor;

    if (shape.kind == PACKET_RTS || shape.kind == PACKET_CTS || is_confirmed(op->descriptor)) {
        operation_enter(op, OP_AWAITING);
    } else if (operation_bytes_left(op) > 0) {
        p2p_enqueue(p2p, peer, op,
                    PACKET_DATA); /* at the back, so that it delays no other message */
    } else if (packets_in_flight(peer) > 0) {
        await_leaving(peer, op);
    } else {
        p2p_end(p2p, op, TUTTI_OK);
    }
}

/* Sends a queued operation's next packet. False if the channel is full. */
static bool send_packet(p2p_t *p2p, peer_t *peer, operation_t *op)
{
    ASSERT(op->state == OP_QUEUED && !peer->lost);
    const channel_t *channel = peer->channel;
    packet_shape_t shape = choose_packet(peer, op);
    size_t bytes = sizeof(packet_header_t) + shape.payload_bytes;
    packet_header_t *header = channel->reserve(channel->self, peer->rank, bytes);
    if (!header)
        return false;
    write_packet(p2p, peer, op, shape, header);
    p2p->copied += max_size(bytes, MIN_CHARGE);
    channel->commit(channel->self, peer->rank, bytes);
    after_sending(p2p, peer, op, shape);
    return true;
}

static bool end_drained(p2p_t *p2p, peer_t *peer)
{
    if (list_empty(&peer->draining))
        return false;
    uint32_t last_to_leave = peer->packets - packets_in_flight(peer);
    bool ended = false;
    LIST_FOR_EACH (op, &peer->draining, operation_t, link) {
        if ((int32_t)(last_to_leave - op->last_packet) < 0)
            break;
        p2p_end(p2p, op, TUTTI_OK);
        ended = true;
    }
    return ended;
}

bool p2p_serve_peer(p2p_t *p2p, peer_t *peer)
{
    bool progressed = false;
    bool has_room = true;
    while (has_room && !list_empty(&peer->queue) && p2p->copied < P2P_STEP_BYTES) {
        has_room = send_packet(p2p, peer, LIST_FIRST(&peer->queue, operation_t, link));
        progressed |= has_room;
    }
    progressed |= end_drained(p2p, peer);
    list_remove(&peer->link);
    if (has_room && !list_empty(&peer->queue))
        list_append(&p2p->ready, &peer->link);
    else if (!has_room && packets_in_flight(peer) == 0)
        list_append(&p2p->polled, &peer->link);
    return progressed;
}

void p2p_send_promptly(p2p_t *p2p, operation_t *op)
{
    if (op->state != OP_QUEUED)
        return;
    peer_t *peer = peer_of(p2p, op);
    p2p->copied = 0;
    bool overtakes = op->next_packet == PACKET_EAGER && peer->unannounced > 1;
    bool sent = !overtakes && send_packet(p2p, peer, op);
    if (!sent || op->state == OP_QUEUED)
        p2p_serve_peer(p2p, peer);
}

/* The usual eager send, which needs an operation only if its packet is slow to leave. False if it
 * has to take the long way. */
static bool send_at_once(p2p_t *p2p, peer_t *peer, tutti_transfer_t *transfer)
{
    const channel_t *channel = peer->channel;
    size_t bytes = sizeof(packet_header_t) + transfer->bytes;
    bool may_be_read = (channel->memory && transfer->bytes >= MIN_IN_PLACE_BYTES) ||
                       remote_suits(channel, transfer);
    if (may_be_read || transfer->piece_count > 1 || transfer->device || peer->unannounced ||
        peer->lost || !may_go_eagerly(peer, transfer->bytes) ||
        !operation_pool_has_spare(&p2p->operations))
        return false;
    packet_header_t *header = channel->reserve(channel->self, peer->rank, bytes);
    if (!header)
        return false;
    write_eager_header(header, peer, transfer);
    const void *payload = transfer->piece_count > 0 ? transfer->pieces->iov_base : "";
    if (channel->commit_from && transfer->bytes >= MIN_COMMITTED_FROM) {
        channel->commit_from(channel->self, peer->rank, bytes, payload);
    } else {
        memcpy(header + 1, payload, transfer->bytes);
        channel->commit(channel->self, peer->rank, bytes);
    }
    p2p->operations.traffic.copied += transfer->bytes;
    peer->packets++;
    peer->spent += credit_for(transfer->bytes);
    if (packets_in_flight(peer) > 0) {
        await_leaving(peer, p2p_start(p2p, transfer, true));
        return true;
    }
    transfer->state = NULL;
    transfer->paused = false;
    transfer->status = TUTTI_OK;
    tutti_wake(transfer->waker);
    return true;
}

void p2p_send(void *self, tutti_transfer_t *transfer)
{
    p2p_t *p2p = self;
    ASSERT(transfer->peer != TUTTI_ANY_RANK);
    peer_t *peer = peer_table_find(&p2p->peers, transfer->peer);
    if (peer && send_at_once(p2p, peer, transfer))
        return;
    operation_t *op = p2p_start(p2p, transfer, true);
    if (!op)
        return;
    peer = peer_of(p2p, op);
    if (UNLIKELY(remote_suits(peer->channel, transfer)) && !remote_expose(peer->channel, op) &&
        transfer->device) {
        p2p_end(p2p, op, TUTTI_ERR_SYSTEM);
        return;
    }
    p2p_enqueue(p2p, peer, op, PACKET_EAGER);
    p2p_send_promptly(p2p, op);
}

void p2p_packet_left(p2p_t *p2p, int rank)
{
    peer_t *peer = peer_table_find(&p2p->peers, rank);
    if (peer && !(list_empty(&peer->queue) && list_empty(&peer->draining)))
        p2p_make_ready(p2p, peer);
}

void p2p_spoil(void *packet)
{
    packet_header_t *header = packet;
    ASSERT(header->kind == PACKET_EAGER);
    header->descriptor = DESCRIPTOR_LOST;
}
