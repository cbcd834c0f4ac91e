/* Runs the protocol that protocol.h describes, with its states, packets, credit and invariants.
 *
 * No step looks at an operation that cannot go on. A peer with queued or draining operations is
 *   ready    if it may have something to do now;
 *   polled   if its channel was full, and does not say when it has room again;
 *   parked   on neither list, until the channel calls p2p_packet_left.
 * Peers take turns, and so do the operations of a peer and the receives that read in place. */
#include "transport/p2p.h"

#include <stdlib.h>
#include <string.h>

#include "transport/in_place.h"
#include "transport/loopback.h"
#include "transport/peers.h"
#include "transport/remote.h"

enum { FORGOTTEN_SLOTS = 1024 };

/* Holding this much with an RTS takes no more memory than a descriptor would. */
enum { INLINE_BYTES = 64 };

/* A shorter payload is copied sooner than a channel can be told where it lies. */
#define MIN_COMMITTED_FROM (4 * KIB)

/* A step counts each packet or read as at least this much, and so handles at most 64. */
#define MIN_CHARGE (P2P_STEP_BYTES / 64)

/* An EAGER or RTS packet that waits for its receive. */
typedef struct {
    match_entry_t entry;
    packet_header_t header;
    size_t payload_bytes;
    char payload[];
} unexpected_t;

struct p2p {
    peer_table_t peers;
    loopback_t loopback;
    list_t ready, polled;
    list_t reading; /* operations */
    size_t copied;  /* in this step */
    operation_pool_t operations;
    matcher_t matcher;
    /* Teams whose messages are dropped. This is a cache: what it misses is held until the end. */
    uint64_t forgotten[FORGOTTEN_SLOTS];
};

/* ---- Peers and credit ---- */

/* For an operation that has a peer, which every one has but a posted wildcard receive. */
static peer_t *peer_of(const p2p_t *p2p, const operation_t *op)
{
    return p2p->peers.by_rank[op->transfer->peer];
}

static void make_ready(p2p_t *p2p, peer_t *peer)
{
    list_remove(&peer->link);
    list_append(&p2p->ready, &peer->link);
}

static unsigned packets_in_flight(const peer_t *peer)
{
    const channel_t *channel = peer->channel;
    return channel->in_flight ? channel->in_flight(channel->self, peer->rank) : 0;
}

static uint32_t credit_for(size_t eager_bytes)
{
    return (uint32_t)(sizeof(unexpected_t) + eager_bytes);
}

/* For an EAGER of that many bytes. */
static bool has_credit(const peer_t *peer, size_t bytes)
{
    return bytes <= peer->channel->payload_bytes &&
           (int32_t)(peer->spent - peer->regained + credit_for(bytes)) <= (int32_t)peer->credit;
}

static void refund(peer_t *peer, const packet_header_t *header)
{
    if (header->kind == PACKET_EAGER)
        peer->refunded += credit_for(header->message_bytes);
}

static bool lacked_credit(const peer_t *peer, const packet_header_t *header)
{
    return header->kind == PACKET_RTS && header->message_bytes <= peer->channel->payload_bytes &&
           (header->descriptor == DESCRIPTOR_NONE || header->descriptor == DESCRIPTOR_INLINE);
}

/* ---- Starting and ending operations ---- */

/* NULL if the transfer has failed for lack of memory. */
ALWAYS_INLINE operation_t *start(p2p_t *p2p, tutti_transfer_t *transfer, bool is_send)
{
    bool has_peer = transfer->peer == TUTTI_ANY_RANK || peer_table_get(&p2p->peers, transfer->peer);
    operation_t *op = has_peer ? operation_new(&p2p->operations, transfer, is_send) : NULL;
    transfer->state = op;
    transfer->paused = false;
    transfer->status = op ? TUTTI_IN_PROGRESS : TUTTI_ERR_NO_MEMORY;
    if (!op)
        tutti_wake(transfer->waker);
    return op;
}

ALWAYS_INLINE void end_quietly(p2p_t *p2p, operation_t *op, tutti_status_t status)
{
    if (UNLIKELY(op->exposure))
        remote_conceal(peer_of(p2p, op)->channel, op);
    if (UNLIKELY(status == TUTTI_ERR_PEER_LOST))
        op->transfer->problem = peer_of(p2p, op)->problem;
    operation_end(&p2p->operations, op, status);
}

static void end(p2p_t *p2p, operation_t *op, tutti_status_t status)
{
    tutti_waker_t *waker = op->transfer->waker;
    end_quietly(p2p, op, status);
    tutti_wake(waker);
}

/* Undoes what an operation holds in its state, before it is cut short. */
static void abandon(p2p_t *p2p, operation_t *op)
{
    if (op->state == OP_POSTED)
        match_remove_receive(&p2p->matcher, &op->posted);
    else if (op->state == OP_READING)
        free(op->remote);
    else if (op->state == OP_FETCHING)
        remote_cancel(peer_of(p2p, op)->channel, op);
    else if (op->state == OP_QUEUED && op->next_packet == PACKET_EAGER)
        peer_of(p2p, op)->unannounced--;
    else if (op->is_send && op->descriptor == DESCRIPTOR_SHARED)
        in_place_withdraw(p2p->peers.near, p2p->peers.job->rank);
}

static void pause_for_owner(operation_t *op)
{
    operation_enter(op, OP_PAUSED);
    op->transfer->paused = true;
    tutti_wake(op->transfer->waker);
}

/* ---- Sending packets ---- */

/* PACKET_EAGER stands for a send's first packet, which may yet turn out to be an RTS. */
static void enqueue(p2p_t *p2p, peer_t *peer, operation_t *op, packet_kind_t kind)
{
    if (peer->lost) {
        end(p2p, op, TUTTI_ERR_PEER_LOST);
        return;
    }
    operation_enter(op, OP_QUEUED);
    op->next_packet = kind;
    peer->unannounced += kind == PACKET_EAGER;
    list_append(&peer->queue, &op->link);
}

typedef struct {
    packet_kind_t kind;
    descriptor_kind_t descriptor;
    size_t payload_bytes;
} packet_shape_t;

/* Whether the sender has to confirm that it still held the bytes when they had been read. */
static bool is_confirmed(descriptor_kind_t descriptor)
{
    return descriptor == DESCRIPTOR_EXPOSED || descriptor == DESCRIPTOR_DEVICE;
}

static packet_shape_t choose_packet(const peer_t *peer, const operation_t *op)
{
    const tutti_transfer_t *transfer = op->transfer;
    const channel_t *channel = peer->channel;
    if (op->next_packet == PACKET_DATA)
        return (packet_shape_t){PACKET_DATA, DESCRIPTOR_NONE,
                                min_size(operation_bytes_left(op), channel->payload_bytes)};
    if (op->next_packet != PACKET_EAGER)
        return (packet_shape_t){op->next_packet, DESCRIPTOR_NONE, 0};
    size_t exposed = op->exposure ? op->exposed_as.iov_len : 0;
    if (transfer->device)
        return (packet_shape_t){PACKET_RTS, DESCRIPTOR_DEVICE, sizeof(tutti_handle_t) + exposed};
    if (exposed)
        return (packet_shape_t){PACKET_RTS, DESCRIPTOR_EXPOSED, exposed};
    if (in_place_suits(channel, transfer))
        return (packet_shape_t){PACKET_RTS, DESCRIPTOR_SHARED,
                                in_place_descriptor_bytes((size_t)transfer->piece_count)};
    if (has_credit(peer, transfer->bytes))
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
    const tutti_transfer_t *transfer = op->transfer;
    write_eager_header(header, peer, transfer);
    header->kind = shape.kind;
    header->descriptor = shape.descriptor;
    header->origin_id = op->id;
    if (op->next_packet != PACKET_EAGER)
        header->target_id = op->peer_id;
    void *payload = header + 1;
    if (is_confirmed(shape.descriptor))
        remote_describe(op, payload);
    else if (shape.descriptor == DESCRIPTOR_SHARED)
        in_place_describe(peer->channel, p2p->peers.job->rank, transfer, payload);
    else if (shape.payload_bytes)
        operation_pack(op, payload, shape.payload_bytes);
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
        enqueue(p2p, peer, op, PACKET_DATA); /* at the back, so that it delays no other message */
    } else if (packets_in_flight(peer) > 0) {
        await_leaving(peer, op);
    } else {
        end(p2p, op, TUTTI_OK);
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
        end(p2p, op, TUTTI_OK);
        ended = true;
    }
    return ended;
}

/* Gives a peer its turn, and puts it on the list where it then belongs. */
static bool serve_peer(p2p_t *p2p, peer_t *peer)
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

/* For an operation that its owner has just started or resumed. Its packet goes ahead of the long
 * messages in the queue, unless that would overtake an earlier send. */
static void send_promptly(p2p_t *p2p, operation_t *op)
{
    if (op->state != OP_QUEUED)
        return;
    peer_t *peer = peer_of(p2p, op);
    p2p->copied = 0;
    bool overtakes = op->next_packet == PACKET_EAGER && peer->unannounced > 1;
    bool sent = !overtakes && send_packet(p2p, peer, op);
    if (!sent || op->state == OP_QUEUED)
        serve_peer(p2p, peer);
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
        peer->lost || !has_credit(peer, transfer->bytes) ||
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
        await_leaving(peer, start(p2p, transfer, true));
        return true;
    }
    transfer->state = NULL;
    transfer->paused = false;
    transfer->status = TUTTI_OK;
    tutti_wake(transfer->waker);
    return true;
}

/* ---- Receiving messages ---- */

static void answer(p2p_t *p2p, peer_t *peer, operation_t *op, packet_kind_t kind)
{
    enqueue(p2p, peer, op, kind);
    make_ready(p2p, peer);
}

static void ask_for_data(p2p_t *p2p, peer_t *peer, operation_t *op)
{
    op->descriptor = DESCRIPTOR_NONE;
    op->done = 0;
    op->cursor = (cursor_t){0};
    answer(p2p, peer, op, PACKET_CTS);
}

/* A message that is no longer than a packet is read at once, and any other from progress. */
static void start_reading(p2p_t *p2p, peer_t *peer, operation_t *op,
                          const remote_descriptor_t *remote)
{
    if (op->transfer->bytes <= peer->channel->payload_bytes) {
        if (in_place_read(peer->channel, remote, &(cursor_t){0}, op, op->transfer->bytes))
            answer(p2p, peer, op, PACKET_FIN);
        else
            ask_for_data(p2p, peer, op);
        return;
    }
    size_t bytes = in_place_descriptor_bytes(remote->piece_count);
    op->remote = malloc(bytes);
    if (!op->remote) {
        ask_for_data(p2p, peer, op);
        return;
    }
    memcpy(op->remote, remote, bytes);
    op->remote_cursor = (cursor_t){0};
    operation_enter(op, OP_READING);
    list_append(&p2p->reading, &op->link);
}

static void read_fragment(p2p_t *p2p, operation_t *op)
{
    ASSERT(op->state == OP_READING);
    peer_t *peer = peer_of(p2p, op);
    size_t bytes = min_size(operation_bytes_left(op), P2P_STEP_BYTES);
    p2p->copied += max_size(bytes, MIN_CHARGE);
    bool valid = in_place_read(peer->channel, op->remote, &op->remote_cursor, op, bytes);
    if (valid && operation_bytes_left(op) > 0) {
        list_remove(&op->link);
        list_append(&p2p->reading, &op->link);
        return;
    }
    free(op->remote);
    if (valid)
        answer(p2p, peer, op, PACKET_FIN);
    else
        ask_for_data(p2p, peer, op);
}

static void on_fetched(p2p_t *p2p, peer_t *peer, operation_t *op, bool succeeded)
{
    if (!succeeded && op->descriptor == DESCRIPTOR_DEVICE) {
        end(p2p, op, TUTTI_ERR_PEER_LOST);
    } else if (!succeeded) {
        ask_for_data(p2p, peer, op);
    } else if (op->descriptor == DESCRIPTOR_DEVICE) {
        op->traffic->read += op->transfer->window->bytes.iov_len;
        pause_for_owner(op);
    } else {
        op->traffic->read += op->transfer->bytes;
        op->done = op->transfer->bytes;
        answer(p2p, peer, op, PACKET_FIN);
    }
}

static void fetch(p2p_t *p2p, peer_t *peer, operation_t *op, descriptor_kind_t kind,
                  struct iovec descriptor)
{
    op->descriptor = kind;
    if (peer->lost || !remote_fetch(peer->channel, op, descriptor))
        on_fetched(p2p, peer, op, false);
}

static void on_handle(p2p_t *p2p, peer_t *peer, operation_t *op, struct iovec payload)
{
    memcpy(op->transfer->device, payload.iov_base, sizeof(tutti_handle_t));
    if (op->transfer->window) {
        fetch(p2p, peer, op, DESCRIPTOR_DEVICE,
              (struct iovec){(char *)payload.iov_base + sizeof(tutti_handle_t),
                             payload.iov_len - sizeof(tutti_handle_t)});
        return;
    }
    op->descriptor = DESCRIPTOR_DEVICE;
    pause_for_owner(op);
}

static bool is_expected(const packet_header_t *header, const tutti_transfer_t *receive)
{
    return header->message_bytes == receive->bytes &&
           tutti_same_call(header->signature, receive->signature);
}

/* A receive has met its EAGER or RTS packet. */
ALWAYS_INLINE void on_match(p2p_t *p2p, peer_t *peer, operation_t *op,
                            const packet_header_t *header, const void *payload,
                            size_t payload_bytes)
{
    tutti_transfer_t *transfer = op->transfer;
    transfer->peer = peer->rank;
    op->peer_id = header->origin_id;
    refund(peer, header);
    if (!is_expected(header, transfer)) {
        transfer->peer_signature = header->signature;
        transfer->peer_bytes = header->message_bytes;
        end(p2p, op, TUTTI_ERR_MISMATCH);
    } else if (UNLIKELY(header->descriptor == DESCRIPTOR_LOST)) {
        end(p2p, op, TUTTI_ERR_PEER_LOST);
    } else if (header->kind == PACKET_EAGER) {
        operation_unpack_whole(op, payload);
        end(p2p, op, TUTTI_OK);
    } else if (header->descriptor == DESCRIPTOR_INLINE) {
        operation_unpack(op, payload, transfer->bytes);
        answer(p2p, peer, op, PACKET_FIN);
    } else if (header->descriptor == DESCRIPTOR_DEVICE && transfer->device) {
        on_handle(p2p, peer, op, (struct iovec){(void *)payload, payload_bytes});
    } else if (header->descriptor == DESCRIPTOR_EXPOSED) {
        fetch(p2p, peer, op, DESCRIPTOR_EXPOSED, (struct iovec){(void *)payload, payload_bytes});
    } else if (header->descriptor == DESCRIPTOR_SHARED) {
        start_reading(p2p, peer, op, payload);
    } else {
        ask_for_data(p2p, peer, op);
    }
}

/* ---- Handling packets ---- */

/* An EAGER or RTS packet. False if there is no memory to hold it. */
static bool on_message(p2p_t *p2p, peer_t *peer, const packet_header_t *header, const void *payload,
                       size_t payload_bytes)
{
    if (UNLIKELY(lacked_credit(peer, header)))
        peer_grant_credit(&p2p->peers, peer, credit_for(header->message_bytes));
    match_key_t key = {header->team_id, header->tag, peer->rank};
    match_entry_t *posted = match_find_receive(&p2p->matcher, &key);
    if (posted) {
        match_remove_receive(&p2p->matcher, posted);
        on_match(p2p, peer, CONTAINER_OF(posted, operation_t, posted), header, payload,
                 payload_bytes);
        return true;
    }
    if (p2p->forgotten[key.team_id % FORGOTTEN_SLOTS] == key.team_id) {
        refund(peer, header);
        return true;
    }
    unexpected_t *unexpected = malloc(sizeof(*unexpected) + payload_bytes);
    if (!unexpected)
        return false;
    unexpected->header = *header;
    unexpected->payload_bytes = payload_bytes;
    memcpy(unexpected->payload, payload, payload_bytes);
    if (match_add_message(&p2p->matcher, &unexpected->entry, &key))
        return true;
    free(unexpected);
    return false;
}

/* A CTS or FIN packet. */
static void on_answer(p2p_t *p2p, peer_t *peer, operation_t *op, const packet_header_t *header)
{
    ASSERT(op->is_send && (header->kind == PACKET_CTS || op->descriptor != DESCRIPTOR_NONE));
    bool on_device = op->descriptor == DESCRIPTOR_DEVICE;
    bool confirms = is_confirmed(op->descriptor);
    op->descriptor = DESCRIPTOR_NONE;
    op->peer_id = header->origin_id;
    if (header->kind == PACKET_CTS && on_device) {
        pause_for_owner(op);
    } else if (header->kind == PACKET_CTS) {
        answer(p2p, peer, op, PACKET_DATA);
    } else if (confirms) {
        op->done = op->transfer->bytes;
        answer(p2p, peer, op, PACKET_DATA);
    } else {
        end(p2p, op, TUTTI_OK);
    }
}

static void on_data(p2p_t *p2p, operation_t *op, const void *payload, size_t bytes)
{
    operation_unpack(op, payload, min_size(bytes, operation_bytes_left(op)));
    if (operation_bytes_left(op) == 0)
        end(p2p, op, TUTTI_OK);
}

bool p2p_deliver(p2p_t *p2p, int rank, const void *packet, size_t bytes)
{
    ASSERT(bytes >= sizeof(packet_header_t));
    peer_t *peer = peer_table_get(&p2p->peers, rank);
    if (!peer)
        return false;
    const packet_header_t *header = packet;
    const char *payload = (const char *)packet + sizeof(*header);
    peer->regained = header->refunded;
    if (header->kind == PACKET_EAGER || header->kind == PACKET_RTS)
        return on_message(p2p, peer, header, payload, bytes - sizeof(*header));

    operation_t *op = operation_find(&p2p->operations, header->target_id);
    if (!op)
        return true;
    ASSERT(op->state == OP_AWAITING && op->transfer->peer == rank);
    if (header->kind == PACKET_DATA)
        on_data(p2p, op, payload, bytes - sizeof(*header));
    else
        on_answer(p2p, peer, op, header);
    return true;
}

bool p2p_claim(p2p_t *p2p, int rank, const void *packet, p2p_claim_t *claim)
{
    const packet_header_t *header = packet;
    match_key_t key = {header->team_id, header->tag, rank};
    match_entry_t *posted =
        header->kind == PACKET_EAGER ? match_find_receive(&p2p->matcher, &key) : NULL;
    if (!posted || posted->key.source == TUTTI_ANY_RANK)
        return false;
    const operation_t *op = CONTAINER_OF(posted, operation_t, posted);
    if (op->transfer->piece_count != 1 || !is_expected(header, op->transfer))
        return false;
    *claim = (p2p_claim_t){op->id, op->transfer->pieces->iov_base};
    return true;
}

void p2p_fill(p2p_t *p2p, const p2p_claim_t *claim, size_t offset, const void *part, size_t bytes)
{
    const operation_t *op = operation_find(&p2p->operations, claim->id);
    if (!op)
        return;
    ASSERT(op->state == OP_POSTED && offset + bytes <= op->transfer->bytes);
    memcpy(claim->payload + offset, part, bytes);
    op->traffic->copied += bytes;
}

void p2p_deliver_claimed(p2p_t *p2p, int rank, const void *packet, const p2p_claim_t *claim)
{
    const packet_header_t *header = packet;
    peer_t *peer = peer_table_find(&p2p->peers, rank);
    peer->regained = header->refunded;
    refund(peer, header);
    operation_t *op = operation_find(&p2p->operations, claim->id);
    if (!op)
        return;
    match_remove_receive(&p2p->matcher, &op->posted);
    end(p2p, op, TUTTI_OK);
}

void p2p_packet_left(p2p_t *p2p, int rank)
{
    peer_t *peer = peer_table_find(&p2p->peers, rank);
    if (peer && !(list_empty(&peer->queue) && list_empty(&peer->draining)))
        make_ready(p2p, peer);
}

void p2p_spoil(void *packet)
{
    packet_header_t *header = packet;
    ASSERT(header->kind == PACKET_EAGER);
    header->descriptor = DESCRIPTOR_LOST;
}

void p2p_read_ended(p2p_t *p2p, uint64_t id, bool succeeded)
{
    operation_t *op = operation_find(&p2p->operations, id);
    ASSERT(op && op->state == OP_FETCHING);
    on_fetched(p2p, peer_of(p2p, op), op, succeeded);
}

/* A draining operation needs no more from the peer, and ends when the channel lets go of it. */
bool p2p_lose(p2p_t *p2p, int rank, const char *problem)
{
    peer_t *peer = peer_table_get(&p2p->peers, rank);
    if (!peer)
        return false;
    peer->lost = true;
    peer->problem = problem;
    for (size_t index = 0; index < p2p->operations.capacity; index++) {
        operation_t *op = operation_at(&p2p->operations, index);
        if (op->state != OP_FREE && op->state != OP_DRAINING && op->transfer->peer == rank) {
            abandon(p2p, op);
            end(p2p, op, TUTTI_ERR_PEER_LOST);
        }
    }
    ASSERT(list_empty(&peer->queue) && peer->unannounced == 0);
    return true;
}

/* ---- Progress ---- */

bool p2p_has_work(const p2p_t *p2p)
{
    return !list_empty(&p2p->ready) || !list_empty(&p2p->reading) || p2p->loopback.held_bytes;
}

bool p2p_is_idle(const p2p_t *p2p)
{
    return p2p->operations.used == 0 && !p2p->loopback.held_bytes;
}

/* Reads and packets each get a step's worth, so that neither can starve the other. */
bool p2p_progress(p2p_t *p2p)
{
    if (!p2p_has_work(p2p) && list_empty(&p2p->polled))
        return false;
    bool progressed = UNLIKELY(p2p->loopback.held_bytes) && loopback_retry(&p2p->loopback);
    progressed |= !list_empty(&p2p->reading);
    p2p->copied = 0;
    while (!list_empty(&p2p->reading) && p2p->copied < P2P_STEP_BYTES)
        read_fragment(p2p, LIST_FIRST(&p2p->reading, operation_t, link));

    p2p->copied = 0;
    while (!list_empty(&p2p->polled))
        make_ready(p2p, LIST_FIRST(&p2p->polled, peer_t, link));
    while (!list_empty(&p2p->ready) && p2p->copied < P2P_STEP_BYTES)
        progressed |= serve_peer(p2p, LIST_FIRST(&p2p->ready, peer_t, link));
    return progressed;
}

/* ---- The transport ---- */

static void transport_send(void *self, tutti_transfer_t *transfer)
{
    p2p_t *p2p = self;
    ASSERT(transfer->peer != TUTTI_ANY_RANK);
    peer_t *peer = peer_table_find(&p2p->peers, transfer->peer);
    if (peer && send_at_once(p2p, peer, transfer))
        return;
    operation_t *op = start(p2p, transfer, true);
    if (!op)
        return;
    peer = peer_of(p2p, op);
    if (UNLIKELY(remote_suits(peer->channel, transfer)) && !remote_expose(peer->channel, op) &&
        transfer->device) {
        end(p2p, op, TUTTI_ERR_SYSTEM);
        return;
    }
    enqueue(p2p, peer, op, PACKET_EAGER);
    send_promptly(p2p, op);
}

static void transport_receive(void *self, tutti_transfer_t *transfer)
{
    p2p_t *p2p = self;
    operation_t *op = start(p2p, transfer, false);
    if (!op)
        return;
    match_key_t key = {transfer->team_id, transfer->tag, transfer->peer};
    match_entry_t *entry = match_find_message(&p2p->matcher, &key);
    if (entry) {
        unexpected_t *unexpected = CONTAINER_OF(entry, unexpected_t, entry);
        match_remove_message(&p2p->matcher, entry);
        on_match(p2p, peer_table_find(&p2p->peers, entry->key.source), op, &unexpected->header,
                 unexpected->payload, unexpected->payload_bytes);
        free(unexpected);
        send_promptly(p2p, op);
    } else if (key.source != TUTTI_ANY_RANK && peer_of(p2p, op)->lost) {
        end(p2p, op, TUTTI_ERR_PEER_LOST);
    } else if (match_add_receive(&p2p->matcher, &op->posted, &key)) {
        operation_enter(op, OP_POSTED);
    } else {
        end(p2p, op, TUTTI_ERR_NO_MEMORY);
    }
}

static void transport_resume(void *p2p, tutti_transfer_t *transfer)
{
    operation_t *op = transfer->state;
    ASSERT(op && op->state == OP_PAUSED);
    transfer->paused = false;
    op->done = op->is_send ? 0 : transfer->bytes;
    enqueue(p2p, peer_of(p2p, op), op, op->is_send ? PACKET_DATA : PACKET_FIN);
    send_promptly(p2p, op);
}

/* The owner is the caller, and so needs no waking. */
static void transport_cancel(void *self, tutti_transfer_t *transfer)
{
    p2p_t *p2p = self;
    operation_t *op = transfer->state;
    if (!op)
        return;
    abandon(p2p, op);
    end_quietly(p2p, op, TUTTI_ERR_ABORTED);
}

static void transport_register_buffer(void *self, struct iovec buffer, bool is_written)
{
    const remote_reads_t *reads = ((p2p_t *)self)->peers.far->reads;
    if (buffer.iov_len >= reads->min_fragment_bytes)
        reads->register_buffer(reads->self, buffer, is_written);
}

static void free_unexpected(match_entry_t *entry)
{
    free(CONTAINER_OF(entry, unexpected_t, entry));
}

static void transport_forget(void *self, uint64_t team_id)
{
    p2p_t *p2p = self;
    p2p->forgotten[team_id % FORGOTTEN_SLOTS] = team_id;
    for (match_entry_t *entry; (entry = match_find_of_team(&p2p->matcher, team_id)) != NULL;) {
        refund(peer_table_find(&p2p->peers, entry->key.source),
               &CONTAINER_OF(entry, unexpected_t, entry)->header);
        match_remove_message(&p2p->matcher, entry);
        free_unexpected(entry);
    }
}

p2p_t *p2p_create(const channel_t *near, const channel_t *far, const tutti_job_t *job,
                  tutti_transport_t *transport)
{
    p2p_t *p2p = calloc(1, sizeof(*p2p));
    if (!p2p)
        return NULL;
    p2p->loopback =
        (loopback_t){.near = near, .deliver = p2p_deliver, .p2p = p2p, .rank = job->rank};
    if (!loopback_open(&p2p->loopback)) {
        free(p2p);
        return NULL;
    }
    p2p->peers =
        (peer_table_t){.job = job, .self = &p2p->loopback.channel, .near = near, .far = far};
    p2p->forgotten[0] = 1; /* an empty slot holds an id that belongs in another */
    list_init(&p2p->ready);
    list_init(&p2p->polled);
    list_init(&p2p->reading);
    match_init(&p2p->matcher);
    operation_pool_init(&p2p->operations);
    transport->send = transport_send;
    transport->receive = transport_receive;
    transport->cancel = transport_cancel;
    transport->forget = transport_forget;
    transport->resume = transport_resume;
    transport->register_buffer = far && far->reads ? transport_register_buffer : NULL;
    transport->self = p2p;
    transport->traffic = &p2p->operations.traffic;
    return p2p;
}

void p2p_destroy(p2p_t *p2p)
{
    if (!p2p)
        return;
    match_destroy(&p2p->matcher, free_unexpected);
    operation_pool_destroy(&p2p->operations);
    peer_table_destroy(&p2p->peers);
    loopback_close(&p2p->loopback);
    free(p2p);
}
