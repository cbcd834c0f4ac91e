/* The messages to a peer: numbering them, handing them to UCX, and keeping them until they are
 * acknowledged. */
#include <string.h>

#include "team_lib/ucx/peer.h"

enum { MAX_IN_FLIGHT = 4 };

/* An ACK is asked for after this much to one peer, and for every packet once all peers' together
 * exceed the second. Traffic in both directions needs none. */
#define KEPT_PER_PEER (256 * KIB)
#define KEPT_IN_ALL (8 * MIB)

/* A shorter packet takes the first rail, where it cannot be overtaken and held. */
#define MIN_STRIPED_BYTES (32 * KIB)

/* A message of this size fits the smallest buffer that a socket can have. */
#define SURE_TO_FIT_BYTES (2 * KIB)

/* ---- What is kept ---- */

static bool is_needed(const peer_t *peer, const message_t *message)
{
    return message->is_in_ucx ||
           (peer->state != PEER_LOST && !precedes(message->envelope.number, peer->acknowledged));
}

/* Drops the oldest kept messages that are not needed, up to `end` unless that is NULL. */
ALWAYS_INLINE void drop_unneeded(peer_t *peer, const message_t *end)
{
    LIST_FOR_EACH (message, &peer->kept, message_t, link) {
        if (message == end || message == peer->leaving || is_needed(peer, message))
            break;
        peer->channel->kept_bytes -= message_room(message);
        message_give(&peer->channel->pool, message);
    }
}

/* Returns whether any more packets have left. */
ALWAYS_INLINE bool advance_leaving(peer_t *peer)
{
    const message_t *before = peer->leaving;
    while (peer->leaving && !peer->leaving->is_in_ucx &&
           (peer->leaving->has_left || !is_needed(peer, peer->leaving))) {
        list_t *next = peer->leaving->link.next;
        peer->leaving = next == &peer->kept ? NULL : CONTAINER_OF(next, message_t, link);
    }
    return peer->leaving != before;
}

void peer_settle(peer_t *peer)
{
    if (advance_leaving(peer))
        p2p_packet_left(peer->channel->p2p, peer->rank);
    drop_unneeded(peer, NULL);
}

/* ---- Sending ---- */

ALWAYS_INLINE void note_sent(message_t *message, ucs_status_t status)
{
    message->has_left |= status == UCS_OK;
    if (UNLIKELY(!list_empty(&message->peer->connecting_link)) && status == UCS_OK &&
        message->rail == 0 && message->peer->state == PEER_CONNECTED)
        list_remove(&message->peer->connecting_link);
    if (UNLIKELY(status != UCS_OK))
        peer_fail_rail(message->peer, message->rail, status);
    if (!message->is_kept)
        message_give(&message->peer->channel->pool, message);
}

static void on_sent(void *request, ucs_status_t status, void *arg)
{
    message_t *message = arg;
    peer_t *peer = message->peer;
    /* After an error in mid-message, TCP touches the request once more in this round. */
    if (UNLIKELY(status != UCS_OK))
        buffer_add(&peer->channel->failed_requests, &request, sizeof(request));
    else
        ucp_request_free(request);
    message->is_in_ucx = false;
    peer->rails[message->rail].in_ucx--;
    peer->channel->in_ucx--;
    note_sent(message, status);
    peer_settle(peer);
}

ALWAYS_INLINE void transmit(peer_t *peer, message_t *message, int rail)
{
    ucp_request_param_t params; /* UCX reads only the fields in the mask */
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.cb.send = on_sent;
    params.user_data = message;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    message->rail = (uint8_t)rail;
    message->envelope.received = peer->received;
    peer->owed_ack = false;
    ucp_ep_h endpoint = peer_endpoint(peer, rail);
    if (UNLIKELY(!endpoint)) {
        if (!message->is_kept)
            message_give(&peer->channel->pool, message);
        return;
    }
    const void *buffer = &message->envelope;
    size_t count = message->envelope.bytes;
    if (UNLIKELY(message->payload)) {
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = peer->channel->packing;
        buffer = message;
        count = 1;
    }
    ucs_status_ptr_t request = ucp_tag_send_nbx(endpoint, buffer, count, peer->tag, &params);
    if (!UCS_PTR_IS_PTR(request)) {
        note_sent(message, UCS_PTR_STATUS(request));
        return;
    }
    message->is_in_ucx = true;
    peer->rails[rail].in_ucx++;
    peer->channel->in_ucx++;
}

/* The near rail with the least to do. Those that are equal take turns. */
static int choose_rail(peer_t *peer, size_t bytes)
{
    if (peer->rail_count == 1 || bytes < MIN_STRIPED_BYTES || clock_seconds() < peer->stripes_from)
        return 0;
    int best = -1;
    for (int i = 1; i <= peer->rail_count; i++) {
        int rail = (peer->last_rail + i) % peer->rail_count;
        if (peer->channel->job->rails[rail].is_near &&
            (best < 0 || peer->rails[rail].in_ucx < peer->rails[best].in_ucx))
            best = rail;
    }
    return peer->last_rail = max_int(best, 0);
}

static void address_to(peer_t *peer, message_t *message, message_kind_t kind, size_t bytes)
{
    message->peer = peer;
    message->is_in_ucx = message->has_left = false;
    message->is_kept = kind != MESSAGE_ACK;
    message->envelope = (envelope_t){.bytes = (uint32_t)(sizeof(envelope_t) + bytes),
                                     .source = (uint32_t)peer->channel->job->rank,
                                     .kind = kind};
}

ALWAYS_INLINE void send_numbered(peer_t *peer, message_t *message, message_kind_t kind,
                                 size_t bytes)
{
    ucx_channel_t *channel = peer->channel;
    int rail = choose_rail(peer, bytes);
    address_to(peer, message, kind, bytes);
    message->envelope.number = peer->next_number++;
    if (peer->acknowledged == message->envelope.number)
        peer->unasked_bytes = 0;
    peer->unasked_bytes += message_room(message);
    channel->kept_bytes += message_room(message);
    if (UNLIKELY(kind == MESSAGE_BYE || peer->unasked_bytes > KEPT_PER_PEER ||
                 channel->kept_bytes > KEPT_IN_ALL || rail > 0)) {
        message->envelope.wants_ack = true;
        peer->unasked_bytes = 0;
    }
    list_append(&peer->kept, &message->link);
    complaints_log_for(channel->job);
    transmit(peer, message, rail);
    complaints_log_for(NULL);
    if (!peer->leaving && !message->has_left && is_needed(peer, message))
        peer->leaving = message;
    drop_unneeded(peer, message);
}

static void send_ack(peer_t *peer, bool wants_ack)
{
    message_t *message = message_take(&peer->channel->pool, 0);
    if (!message)
        return;
    address_to(peer, message, MESSAGE_ACK, 0);
    message->envelope.wants_ack = wants_ack;
    list_append(&peer->unkept, &message->link);
    transmit(peer, message, 0);
}

void outbox_send_ack(peer_t *peer)
{
    send_ack(peer, false);
}

bool outbox_send_empty(peer_t *peer, message_kind_t kind)
{
    message_t *message = message_take(&peer->channel->pool, 0);
    if (message)
        send_numbered(peer, message, kind, 0);
    return message != NULL;
}

/* For a message that is stuck on a later rail. NULL for lack of memory. */
static message_t *replace_by_copy(peer_t *peer, message_t *message)
{
    size_t bytes = message->envelope.bytes - sizeof(envelope_t);
    message_t *copy = message_take(&peer->channel->pool, bytes);
    if (!copy)
        return NULL;
    address_to(peer, copy, message->envelope.kind, bytes);
    copy->envelope = message->envelope;
    memcpy(copy->data, message->data, bytes);
    list_append(&message->link, &copy->link);
    if (peer->leaving == message)
        peer->leaving = copy;
    message->is_kept = false;
    list_remove(&message->link);
    list_append(&peer->unkept, &message->link);
    return copy;
}

void outbox_send_again(peer_t *peer)
{
    send_ack(peer, true);
    LIST_FOR_EACH (kept, &peer->kept, message_t, link) {
        message_t *message = kept->is_in_ucx && kept->rail > 0 ? replace_by_copy(peer, kept) : kept;
        if (message && !message->is_in_ucx)
            transmit(peer, message, 0);
    }
    peer_settle(peer);
}

/* ---- The channel's table ---- */

static unsigned packets_leaving(const peer_t *peer)
{
    return peer && peer->leaving ? peer->next_number - peer->leaving->envelope.number : 0;
}

/* An endpoint counts as connected once a message has left, which a long one may be slow to do. */
static void prove_connection(peer_t *peer)
{
    bool is_proven = peer->rails[0].endpoint && list_empty(&peer->connecting_link);
    if (is_proven || peer->rails[0].in_ucx > 0)
        return;
    complaints_log_for(peer->channel->job);
    send_ack(peer, false);
    complaints_log_for(NULL);
}

static void *reserve(void *self, int rank, size_t bytes)
{
    ucx_channel_t *channel = self;
    ASSERT(!channel->reserved);
    peer_t *peer = peer_at(channel, rank);
    if (!peer || packets_leaving(peer) >= MAX_IN_FLIGHT * (unsigned)peer->rail_count)
        return NULL;
    if (UNLIKELY(bytes > SURE_TO_FIT_BYTES))
        prove_connection(peer);
    channel->reserved = message_take(&channel->pool, bytes);
    return channel->reserved ? channel->reserved->data : NULL;
}

static void commit(void *self, int rank, size_t bytes)
{
    ucx_channel_t *channel = self;
    peer_t *peer = channel->by_rank[rank];
    peer->was_sent_bye = false;
    send_numbered(peer, channel->reserved, MESSAGE_PACKET, bytes);
    channel->reserved = NULL;
}

static void commit_from(void *self, int rank, size_t bytes, const void *payload)
{
    message_t *message = ((ucx_channel_t *)self)->reserved;
    message->payload = payload;
    commit(self, rank, bytes);
    if (!message->has_left) {
        message->payload =
            memcpy(message->data + P2P_HEADER_BYTES, payload, bytes - P2P_HEADER_BYTES);
        return;
    }
    p2p_spoil(message->data);
    message->envelope.bytes = MESSAGE_HEAD_BYTES;
    message->payload = NULL;
}

static unsigned in_flight(void *self, int rank)
{
    return packets_leaving(((ucx_channel_t *)self)->by_rank[rank]);
}

void outbox_open(channel_t *table)
{
    table->reserve = reserve;
    table->commit = commit;
    table->in_flight = in_flight;
}

void ucx_channel_let_ucx_pack(ucx_channel_t *channel)
{
    if (messages_make_datatype(&channel->packing) == UCS_OK)
        channel->table.commit_from = commit_from;
}
