/* The receiving half of the protocol: matching messages with receives, and answering packets. */
#include <stdlib.h>
#include <string.h>

#include "transport/internal.h"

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

static void pause_for_owner(operation_t *op)
{
    operation_enter(op, OP_PAUSED);
    op->transfer->paused = true;
    tutti_wake(op->transfer->waker);
}

/* ---- Receiving messages ---- */

static void answer(p2p_t *p2p, peer_t *peer, operation_t *op, packet_kind_t kind)
{
    p2p_enqueue(p2p, peer, op, kind);
    p2p_make_ready(p2p, peer);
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

void p2p_read_fragment(p2p_t *p2p, operation_t *op)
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
        p2p_end(p2p, op, TUTTI_ERR_PEER_LOST);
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
        p2p_end(p2p, op, TUTTI_ERR_MISMATCH);
    } else if (UNLIKELY(header->descriptor == DESCRIPTOR_LOST)) {
        p2p_end(p2p, op, TUTTI_ERR_PEER_LOST);
    } else if (header->kind == PACKET_EAGER) {
        operation_unpack_whole(op, payload);
        p2p_end(p2p, op, TUTTI_OK);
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
        p2p_end(p2p, op, TUTTI_OK);
    }
}

static void on_data(p2p_t *p2p, operation_t *op, const void *payload, size_t bytes)
{
    operation_unpack(op, payload, min_size(bytes, operation_bytes_left(op)));
    if (operation_bytes_left(op) == 0)
        p2p_end(p2p, op, TUTTI_OK);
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
    p2p_end(p2p, op, TUTTI_OK);
}

void p2p_read_ended(p2p_t *p2p, uint64_t id, bool succeeded)
{
    operation_t *op = operation_find(&p2p->operations, id);
    ASSERT(op && op->state == OP_FETCHING);
    on_fetched(p2p, peer_of(p2p, op), op, succeeded);
}

/* ---- For the transport ---- */

void p2p_receive(void *self, tutti_transfer_t *transfer)
{
    p2p_t *p2p = self;
    operation_t *op = p2p_start(p2p, transfer, false);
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
        p2p_send_promptly(p2p, op);
    } else if (key.source != TUTTI_ANY_RANK && peer_of(p2p, op)->lost) {
        p2p_end(p2p, op, TUTTI_ERR_PEER_LOST);
    } else if (match_add_receive(&p2p->matcher, &op->posted, &key)) {
        operation_enter(op, OP_POSTED);
    } else {
        p2p_end(p2p, op, TUTTI_ERR_NO_MEMORY);
    }
}

void p2p_free_unexpected(match_entry_t *entry)
{
    free(CONTAINER_OF(entry, unexpected_t, entry));
}

void p2p_forget(void *self, uint64_t team_id)
{
    p2p_t *p2p = self;
    p2p->forgotten[team_id % FORGOTTEN_SLOTS] = team_id;
    for (match_entry_t *entry; (entry = match_find_of_team(&p2p->matcher, team_id)) != NULL;) {
        refund(peer_table_find(&p2p->peers, entry->key.source),
               &CONTAINER_OF(entry, unexpected_t, entry)->header);
        match_remove_message(&p2p->matcher, entry);
        p2p_free_unexpected(entry);
    }
}
