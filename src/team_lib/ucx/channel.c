#include "team_lib/ucx/channel.h"

#include <string.h>

#include "utils/text.h"

enum { MAX_IN_FLIGHT = 4 };

/* Connections that may fail one after the other, with nothing acknowledged in between. */
enum { MAX_FAILURES = 3 };

/* An ACK is asked for after this much to one peer, and for every packet once all peers' together
 * exceed the second. Traffic in both directions needs none. */
#define KEPT_PER_PEER (256 * KIB)
#define KEPT_IN_ALL (8 * MIB)
#define KEPT_LAZILY (16 * KIB)

/* A shorter packet takes the first rail, where it cannot be overtaken and held. */
#define MIN_STRIPED_BYTES (32 * KIB)

#define CLOSE_SECONDS 1.0

typedef struct ucx_peer {
    list_t link, deferred_link;
    ucx_channel_t *channel;
    int rank;
    uint64_t tag;
    enum { PEER_CONNECTED, PEER_RECONNECTING, PEER_LOST } state;
    unsigned failures;
    char *problem; /* a cause of the last failure that lies with this rank, or NULL */
    bool loss_reported;

    list_t kept;        /* the messages to it that may have to be sent again, by number */
    message_t *leaving; /* the first of those that has never left, or NULL */
    list_t acks;        /* in UCX's hands */
    uint32_t next_number, acknowledged;
    size_t unasked_bytes; /* kept since an ACK was last asked for */
    unsigned in_ucx;
    bool was_sent_bye;

    list_t held; /* its messages that arrived before their turn, by number */
    uint32_t received;
    bool is_owed_ack, has_said_bye;

    int rail_count, last_rail;
    struct {
        ucp_ep_h endpoint;
        unsigned in_ucx;
    } rails[];
} peer_t;

static bool precedes(uint32_t number, uint32_t other)
{
    return (int32_t)(number - other) < 0;
}

/* ---- Peers ---- */

static peer_t *add_peer(ucx_channel_t *channel, int rank)
{
    int rail_count = rails_shared_with(channel->rails, rank);
    peer_t *peer = calloc(1, sizeof(*peer) + (size_t)rail_count * sizeof(peer->rails[0]));
    if (!peer)
        return NULL;
    peer->channel = channel;
    peer->rank = rank;
    peer->tag = rails_tag_of(channel->rails, rank);
    peer->next_number = peer->acknowledged = peer->received = NEAR_WRAP_32;
    peer->rail_count = rail_count;
    list_append(&channel->peers, &peer->link);
    list_init(&peer->deferred_link);
    list_init(&peer->kept);
    list_init(&peer->acks);
    list_init(&peer->held);
    return channel->by_rank[rank] = peer;
}

/* NULL for lack of memory. */
ALWAYS_INLINE peer_t *peer_at(ucx_channel_t *channel, int rank)
{
    ASSERT(rank >= 0 && rank < channel->rank_count);
    return channel->by_rank[rank] ? channel->by_rank[rank] : add_peer(channel, rank);
}

static void defer(peer_t *peer)
{
    if (list_empty(&peer->deferred_link))
        list_append(&peer->channel->deferred, &peer->deferred_link);
}

/* ---- Endpoints ---- */

static void on_error(void *arg, ucp_ep_h endpoint, ucs_status_t status)
{
    peer_t *peer = arg;
    (void)endpoint;
    if (peer->state != PEER_CONNECTED)
        return;
    ucx_services->log(peer->channel->job, TUTTI_LOG_INFO, "UCX lost its connection to rank %d: %s",
                      peer->rank, ucs_status_string(status));
    free(peer->problem);
    if (!*worker_advice() || asprintf(&peer->problem, "UCX failed with \"%s\"; %s",
                                      worker_last_complaint(), worker_advice()) < 0)
        peer->problem = NULL;
    peer->state = PEER_RECONNECTING;
    defer(peer);
}

static void connect_on(peer_t *peer, int rail)
{
    const tutti_job_t *job = peer->channel->job;
    ucs_status_t status =
        rails_connect(peer->channel->rails, rail, peer->rank, (ucp_err_handler_t){on_error, peer},
                      &peer->rails[rail].endpoint);
    if (status == UCS_OK)
        return;
    if (status == UCS_ERR_UNREACHABLE && peer->failures == MAX_FAILURES - 1 &&
        !ucx_services->gone(job, peer->rank) && !strstr(worker_last_complaint(), "refused"))
        ucx_services->log(
            job, TUTTI_LOG_WARN,
            "UCX cannot reach rank %d over %s: %s; check UCX_TLS and TUTTI_NET_DEVICES", peer->rank,
            job->interfaces, worker_last_complaint());
    on_error(peer, NULL, status);
}

ALWAYS_INLINE ucp_ep_h endpoint_on(peer_t *peer, int rail)
{
    if (UNLIKELY(peer->state != PEER_CONNECTED))
        return NULL;
    if (UNLIKELY(!peer->rails[rail].endpoint))
        connect_on(peer, rail);
    return peer->rails[rail].endpoint;
}

ucp_ep_h ucx_channel_endpoint(ucx_channel_t *channel, int rank, int rail)
{
    peer_t *peer = peer_at(channel, rank);
    return peer && rail < peer->rail_count ? endpoint_on(peer, rail) : NULL;
}

static void disconnect(peer_t *peer)
{
    for (int rail = 0; rail < peer->rail_count; rail++)
        rails_disconnect(&peer->rails[rail].endpoint);
}

/* ---- Sending ---- */

static bool is_needed(const peer_t *peer, const message_t *message)
{
    return message->is_in_ucx ||
           (peer->state != PEER_LOST && !precedes(message->envelope.number, peer->acknowledged));
}

/* Those before `end`, or all if that is NULL. */
static void drop_unneeded(peer_t *peer, const message_t *end)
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

static void settle(peer_t *peer)
{
    if (advance_leaving(peer))
        p2p_packet_left(peer->channel->p2p, peer->rank);
    drop_unneeded(peer, NULL);
}

ALWAYS_INLINE void note_sent(message_t *message, ucs_status_t status)
{
    message->has_left |= status == UCS_OK;
    if (UNLIKELY(status != UCS_OK))
        on_error(message->peer, NULL, status);
    if (message->envelope.kind == MESSAGE_ACK)
        message_give(&message->peer->channel->pool, message);
}

static void on_sent(void *request, ucs_status_t status, void *arg)
{
    message_t *message = arg;
    peer_t *peer = message->peer;
    ucp_request_free(request);
    message->is_in_ucx = false;
    peer->rails[message->rail].in_ucx--;
    peer->in_ucx--;
    peer->channel->in_ucx--;
    note_sent(message, status);
    settle(peer);
}

ALWAYS_INLINE void transmit(peer_t *peer, message_t *message, int rail)
{
    ucp_request_param_t params; /* UCX reads only the fields in the mask */
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.cb.send = on_sent;
    params.user_data = message;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    message->envelope.received = peer->received;
    peer->is_owed_ack = false;
    ucp_ep_h endpoint = endpoint_on(peer, rail);
    ucs_status_ptr_t request = UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED);
    if (endpoint && message->payload) {
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = peer->channel->packing;
        request = ucp_tag_send_nbx(endpoint, message, 1, peer->tag, &params);
    } else if (endpoint) {
        request = ucp_tag_send_nbx(endpoint, &message->envelope, message->envelope.bytes, peer->tag,
                                   &params);
    }
    if (!UCS_PTR_IS_PTR(request)) {
        note_sent(message, UCS_PTR_STATUS(request));
        return;
    }
    message->is_in_ucx = true;
    message->rail = (uint8_t)rail;
    peer->rails[rail].in_ucx++;
    peer->in_ucx++;
    peer->channel->in_ucx++;
}

/* The near rail with the least to do. Those that are equal take turns. */
static int choose_rail(peer_t *peer, size_t bytes)
{
    if (peer->rail_count == 1 || bytes < MIN_STRIPED_BYTES || peer->failures > 0)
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
    message->envelope = (envelope_t){.bytes = (uint32_t)(sizeof(envelope_t) + bytes),
                                     .source = (uint32_t)peer->channel->job->rank,
                                     .kind = kind};
}

ALWAYS_INLINE void send_numbered(peer_t *peer, message_t *message, message_kind_t kind,
                                 size_t bytes)
{
    ucx_channel_t *channel = peer->channel;
    address_to(peer, message, kind, bytes);
    message->envelope.number = peer->next_number++;
    if (peer->acknowledged == message->envelope.number)
        peer->unasked_bytes = 0;
    peer->unasked_bytes += message_room(message);
    channel->kept_bytes += message_room(message);
    if (UNLIKELY(kind == MESSAGE_BYE || peer->unasked_bytes > KEPT_PER_PEER ||
                 channel->kept_bytes > KEPT_IN_ALL || peer->failures > 0)) {
        message->envelope.wants_ack = true;
        peer->unasked_bytes = 0;
    }
    list_append(&peer->kept, &message->link);
    if (!peer->leaving)
        peer->leaving = message;
    worker_log_for(channel->job);
    transmit(peer, message, choose_rail(peer, bytes));
    worker_log_for(NULL);
    advance_leaving(peer);
    drop_unneeded(peer, message);
}

static void send_ack(peer_t *peer)
{
    message_t *message = message_take(&peer->channel->pool, 0);
    if (!message)
        return;
    address_to(peer, message, MESSAGE_ACK, 0);
    list_append(&peer->acks, &message->link);
    transmit(peer, message, 0);
}

static unsigned packets_leaving(const peer_t *peer)
{
    return peer && peer->leaving ? peer->next_number - peer->leaving->envelope.number : 0;
}

static void *reserve(void *self, int rank, size_t bytes)
{
    ucx_channel_t *channel = self;
    ASSERT(!channel->reserved);
    const peer_t *peer = peer_at(channel, rank);
    if (!peer || packets_leaving(peer) >= MAX_IN_FLIGHT * (unsigned)peer->rail_count)
        return NULL;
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
    if (message->has_left) {
        p2p_spoil(message->data);
        message->envelope.bytes = sizeof(envelope_t) + P2P_HEADER_BYTES;
        message->payload = NULL;
    } else {
        message->payload =
            memcpy(message->data + P2P_HEADER_BYTES, payload, bytes - P2P_HEADER_BYTES);
    }
}

static unsigned in_flight(void *self, int rank)
{
    return packets_leaving(((ucx_channel_t *)self)->by_rank[rank]);
}

/* ---- Receiving ---- */

/* False if it is not that message's turn, or there is no memory. */
ALWAYS_INLINE bool handle_message(peer_t *peer, envelope_t envelope, const char *data)
{
    if (envelope.number != peer->received)
        return false;
    if (envelope.kind == MESSAGE_PACKET &&
        !p2p_deliver(peer->channel->p2p, peer->rank, data, envelope.bytes - sizeof(envelope)))
        return false;
    peer->received++;
    peer->has_said_bye |= envelope.kind == MESSAGE_BYE;
    peer->is_owed_ack |= envelope.wants_ack;
    return true;
}

static void lose(peer_t *peer)
{
    peer->state = PEER_LOST;
    defer(peer);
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
        lose(peer);
        return;
    }
    message->envelope = envelope;
    memcpy(message->data, data, bytes);
    list_append(successor, &message->link);
}

/* It may be a copy of one that has been handled. */
static bool holds_due_message(const peer_t *peer)
{
    return !list_empty(&peer->held) &&
           !precedes(peer->received, LIST_FIRST(&peer->held, message_t, link)->envelope.number);
}

static bool has_deferred_work(const peer_t *peer)
{
    if (holds_due_message(peer))
        return true;
    if (peer->state == PEER_CONNECTED)
        return peer->is_owed_ack;
    return peer->state == PEER_RECONNECTING || !peer->loss_reported;
}

static void accept_message(peer_t *peer, envelope_t envelope, const char *data)
{
    if (precedes(envelope.number, peer->received))
        peer->is_owed_ack |= envelope.wants_ack;
    else if (!handle_message(peer, envelope, data))
        hold_message(peer, envelope, data);
}

/* Nothing says whose message could not be kept. */
static void lose_all_peers(void *arg)
{
    ucx_channel_t *channel = arg;
    for (int rank = 0; rank < channel->rank_count; rank++)
        if (peer_at(channel, rank))
            lose(channel->by_rank[rank]);
}

/* The sender of a message that begins with these bytes, or NULL if it is not to be looked at. */
ALWAYS_INLINE peer_t *open_envelope(ucx_channel_t *channel, const char *data, size_t bytes,
                                    envelope_t *envelope)
{
    if (bytes < sizeof(*envelope))
        return NULL;
    memcpy(envelope, data, sizeof(*envelope));
    if (envelope->source >= channel->rank_count ||
        (envelope->kind == MESSAGE_PACKET && bytes < sizeof(*envelope) + P2P_HEADER_BYTES))
        return NULL;
    peer_t *peer = peer_at(channel, (int)envelope->source);
    if (UNLIKELY(!peer))
        lose_all_peers(channel);
    return peer;
}

/* A few small messages that are no longer needed wait for the next send, which drops them while its
 * own packet is on the way. */
ALWAYS_INLINE void after_message(peer_t *peer, envelope_t envelope)
{
    if (precedes(peer->acknowledged, envelope.received)) {
        peer->acknowledged = envelope.received;
        peer->failures = 0;
        if (peer->leaving || peer->channel->kept_bytes > KEPT_LAZILY)
            settle(peer);
    }
    if (UNLIKELY(has_deferred_work(peer)))
        defer(peer);
}

static void on_message(void *channel, const char *data, size_t bytes)
{
    envelope_t envelope;
    peer_t *peer = open_envelope(channel, data, bytes, &envelope);
    if (!peer || envelope.bytes != bytes)
        return;
    if (envelope.kind != MESSAGE_ACK)
        accept_message(peer, envelope, data + sizeof(envelope));
    after_message(peer, envelope);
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
    size_t headers = sizeof(envelope_t) + P2P_HEADER_BYTES;
    size_t skipped = offset == 0 ? headers : 0;
    p2p_fill(((ucx_channel_t *)channel)->p2p, &((claim_t *)room)->receive,
             offset + skipped - headers, piece + skipped, bytes - skipped);
}

/* A second copy of the packet, on a new connection, may have been handled meanwhile. */
static void on_placed(void *arg, inbox_claim_t *room)
{
    ucx_channel_t *channel = arg;
    const claim_t *claim = (claim_t *)room;
    peer_t *peer = channel->by_rank[claim->envelope.source];
    if (claim->envelope.number == peer->received) {
        p2p_deliver_claimed(channel->p2p, peer->rank, claim->header, &claim->receive);
        peer->received++;
    }
    peer->is_owed_ack |= claim->envelope.wants_ack;
    after_message(peer, claim->envelope);
}

/* ---- Progress ---- */

static void reconnect(peer_t *peer)
{
    disconnect(peer);
    if (peer->in_ucx > 0)
        return;
    settle(peer);
    if (ucx_services->gone(peer->channel->job, peer->rank) || peer->has_said_bye ||
        (!list_empty(&peer->kept) && ++peer->failures == MAX_FAILURES)) {
        lose(peer);
        return;
    }
    peer->state = PEER_CONNECTED;
    LIST_FOR_EACH (message, &peer->kept, message_t, link) {
        message->envelope.wants_ack = message->link.next == &peer->kept;
        transmit(peer, message, 0);
    }
    settle(peer);
}

/* A peer's loss is reported after the messages that it sent have been delivered. */
static void do_deferred_work(peer_t *peer)
{
    ucx_channel_t *channel = peer->channel;
    if (holds_due_message(peer)) {
        message_t *message = LIST_FIRST(&peer->held, message_t, link);
        if (message->envelope.number != peer->received ||
            handle_message(peer, message->envelope, message->data))
            message_give(&channel->pool, message);
    } else if (peer->state == PEER_RECONNECTING) {
        reconnect(peer);
    } else if (peer->state == PEER_LOST) {
        disconnect(peer);
        settle(peer);
        peer->loss_reported =
            peer->loss_reported || p2p_lose(channel->p2p, peer->rank, peer->problem);
    } else if (peer->is_owed_ack) {
        send_ack(peer);
    }
    if (!has_deferred_work(peer))
        list_remove(&peer->deferred_link);
}

/* Deferred work comes first, and so a round later than its cause. By then the caller has often sent
 * a packet, which makes an ACK needless. */
bool ucx_channel_progress(ucx_channel_t *channel, bool thorough)
{
    bool progressed = ucx_channel_has_work(channel);
    LIST_FOR_EACH (peer, &channel->deferred, peer_t, deferred_link)
        do_deferred_work(peer);
    progressed |= rails_progress(channel->rails, thorough);
    return progressed;
}

bool ucx_channel_delivered(ucx_channel_t *channel)
{
    bool all = true;
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link) {
        if (peer->state == PEER_LOST || ucx_services->gone(channel->job, peer->rank))
            continue;
        all &= !peer->is_owed_ack;
        if (peer->acknowledged == peer->next_number || peer->has_said_bye)
            continue;
        all = false;
        message_t *message = peer->was_sent_bye ? NULL : message_take(&channel->pool, 0);
        if (message)
            send_numbered(peer, message, MESSAGE_BYE, 0);
        peer->was_sent_bye |= message != NULL;
    }
    return all;
}

/* ---- Opening and closing ---- */

bool ucx_channel_open(ucx_channel_t *channel, const tutti_job_t *job, rails_t *rails,
                      inbox_t *inbox)
{
    static const inbox_hooks_t hooks = {on_message, claim_receive, place_piece, on_placed,
                                        lose_all_peers};
    *channel = (ucx_channel_t){.job = job,
                               .rails = rails,
                               .table = {.self = channel,
                                         .payload_bytes = UCX_PAYLOAD_BYTES,
                                         .reserve = reserve,
                                         .commit = commit,
                                         .in_flight = in_flight},
                               .by_rank = calloc((size_t)job->size, sizeof(peer_t *)),
                               .rank_count = job->size};
    list_init(&channel->peers);
    list_init(&channel->deferred);
    message_pool_init(&channel->pool);
    *inbox = (inbox_t){.max_bytes = sizeof(envelope_t) + P2P_HEADER_BYTES + UCX_PAYLOAD_BYTES,
                       .hooks = &hooks,
                       .arg = channel};
    return channel->by_rank != NULL;
}

void ucx_channel_let_ucx_pack(ucx_channel_t *channel)
{
    if (messages_make_datatype(&channel->packing) == UCS_OK)
        channel->table.commit_from = commit_from;
}

void ucx_channel_disconnect(ucx_channel_t *channel)
{
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link) {
        peer->state = PEER_LOST;
        disconnect(peer);
    }
    double deadline = clock_seconds() + CLOSE_SECONDS;
    while ((rails_progress(channel->rails, true) || channel->in_ucx > 0) &&
           clock_seconds() < deadline)
        continue;
}

void ucx_channel_free(ucx_channel_t *channel)
{
    message_pool_free(&channel->pool);
    if (channel->packing)
        ucp_dt_destroy(channel->packing);
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link) {
        messages_free(&peer->kept);
        messages_free(&peer->acks);
        messages_free(&peer->held);
        free(peer->problem);
        free(peer);
    }
    free(channel->by_rank);
}
