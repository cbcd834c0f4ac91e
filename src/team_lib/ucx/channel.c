#include "team_lib/ucx/channel.h"

#include <stdlib.h>
#include <string.h>

#include "utils/assertion.h"

enum { MAX_IN_FLIGHT = 4, MAX_SPARES = 16 };

#define SMALL_PACKET (4 * KIB)
#define LARGE_PACKET (P2P_HEADER_BYTES + UCX_PAYLOAD_BYTES)
#define CLOSE_SECONDS 1.0

typedef enum { MESSAGE_PACKET, MESSAGE_BYE, MESSAGE_CONFIRM } message_kind_t;

typedef struct {
    uint32_t bytes; /* with the envelope; the inbox needs this first */
    int32_t source;
    uint32_t kind;
    uint32_t number;
} envelope_t;

typedef struct message {
    list_t link;
    struct ucx_peer *peer;
    bool is_large;
    size_t data_bytes;
    envelope_t envelope; /* UCX sends from here on */
    char data[];
} message_t;

_Static_assert(offsetof(message_t, data) % sizeof(uint64_t) == 0, "a packet must be aligned");

typedef struct ucx_peer {
    list_t link; /* in the list of deferred work */
    list_t held; /* messages that arrived before their turn, by number */
    ucx_channel_t *channel;
    ucp_ep_h endpoint;
    uint32_t sent, received; /* the numbers of the next messages */
    unsigned in_flight;
    enum { PEER_SETTLED, PEER_UNCONFIRMED, PEER_LEAVING } state;
    bool is_owed_confirm;
    bool broken, loss_reported;
} peer_t;

static int rank_of(const peer_t *peer)
{
    return (int)(peer - peer->channel->peers);
}

static peer_t *peer_at(const ucx_channel_t *channel, int rank)
{
    ASSERT(rank >= 0 && rank < channel->peer_count);
    return &channel->peers[rank];
}

static void defer(peer_t *peer)
{
    if (list_empty(&peer->link))
        list_append(&peer->channel->deferred, &peer->link);
}

/* ---- Message buffers ---- */

static struct spares *spares_for(ucx_channel_t *channel, bool is_large)
{
    return is_large ? &channel->large_spares : &channel->small_spares;
}

static message_t *take_message(ucx_channel_t *channel, size_t bytes)
{
    ASSERT(bytes <= LARGE_PACKET);
    bool is_large = bytes > SMALL_PACKET;
    struct spares *spares = spares_for(channel, is_large);
    if (spares->count > 0) {
        message_t *message = LIST_FIRST(&spares->messages, message_t, link);
        list_remove(&message->link);
        spares->count--;
        return message;
    }
    message_t *message = malloc(sizeof(*message) + (is_large ? LARGE_PACKET : SMALL_PACKET));
    if (message) {
        list_init(&message->link);
        message->is_large = is_large;
    }
    return message;
}

/* The buffer that was used last is used next, while it is still in the cache. */
static void return_message(ucx_channel_t *channel, message_t *message)
{
    struct spares *spares = spares_for(channel, message->is_large);
    list_remove(&message->link);
    if (spares->count == MAX_SPARES) {
        free(message);
        return;
    }
    spares->count++;
    list_append(spares->messages.next, &message->link);
}

/* ---- Endpoints ---- */

static void on_error(void *arg, ucp_ep_h endpoint, ucs_status_t status)
{
    peer_t *peer = arg;
    (void)endpoint;
    if (peer->broken)
        return;
    ucx_services->log(peer->channel->job, TUTTI_LOG_INFO, "UCX lost rank %d: %s", rank_of(peer),
                      ucs_status_string(status));
    peer->broken = true;
    defer(peer);
}

static void connect_to(const ucx_channel_t *channel, peer_t *peer)
{
    const tutti_job_t *job = channel->job;
    int rank = rank_of(peer);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (const ucp_address_t *)(channel->addresses + (size_t)rank * channel->stride),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_error, peer}};
    ucs_status_t status = ucp_ep_create(channel->worker, &params, &peer->endpoint);
    if (status == UCS_OK)
        return;
    if (status == UCS_ERR_UNREACHABLE && !ucx_services->gone(job, rank) &&
        !strstr(worker_last_complaint(), "refused"))
        ucx_services->log(
            job, TUTTI_LOG_WARN,
            "UCX cannot reach rank %d over %s: %s; check UCX_TLS and TUTTI_NET_DEVICES", rank,
            job->interfaces, worker_last_complaint());
    peer->endpoint = NULL;
    on_error(peer, NULL, status);
}

static ucp_ep_h endpoint_of(peer_t *peer)
{
    if (peer->broken)
        return NULL;
    if (!peer->endpoint)
        connect_to(peer->channel, peer);
    return peer->endpoint;
}

ucp_ep_h ucx_channel_endpoint(void *channel, int rank)
{
    return endpoint_of(peer_at(channel, rank));
}

/* ---- Sending ---- */

static void finish_send(message_t *message, ucs_status_t status)
{
    peer_t *peer = message->peer;
    if (status != UCS_OK)
        on_error(peer, NULL, status);
    ASSERT(peer->in_flight > 0);
    peer->in_flight--;
    return_message(peer->channel, message);
}

static void on_sent(void *request, ucs_status_t status, void *arg)
{
    peer_t *peer = ((message_t *)arg)->peer;
    finish_send(arg, status);
    ucp_request_free(request);
    p2p_packet_left(peer->channel->p2p, rank_of(peer));
}

static void send_message(peer_t *peer, message_t *message, message_kind_t kind, size_t bytes)
{
    ucx_channel_t *channel = peer->channel;
    message->peer = peer;
    message->envelope = (envelope_t){.bytes = (uint32_t)(sizeof(envelope_t) + bytes),
                                     .source = channel->job->rank,
                                     .kind = kind,
                                     .number = peer->sent++};
    peer->in_flight++;
    list_append(&channel->in_flight, &message->link);
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                  .cb.send = on_sent,
                                  .user_data = message,
                                  .memory_type = UCS_MEMORY_TYPE_HOST};
    worker_log_for(channel->job);
    ucp_ep_h endpoint = endpoint_of(peer);
    ucs_status_ptr_t request = UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED);
    if (endpoint)
        request =
            ucp_tag_send_nbx(endpoint, &message->envelope, message->envelope.bytes, 0, &params);
    worker_log_for(NULL);
    if (!UCS_PTR_IS_PTR(request))
        finish_send(message, UCS_PTR_STATUS(request));
}

/* False if there is no memory. */
static bool send_control(peer_t *peer, message_kind_t kind)
{
    message_t *message = take_message(peer->channel, 0);
    if (message)
        send_message(peer, message, kind, 0);
    return message != NULL;
}

static void *reserve(void *self, int rank, size_t bytes)
{
    ucx_channel_t *channel = self;
    ASSERT(!channel->reserved);
    if (peer_at(channel, rank)->in_flight >= MAX_IN_FLIGHT)
        return NULL;
    channel->reserved = take_message(channel, bytes);
    return channel->reserved ? channel->reserved->data : NULL;
}

static void commit(void *self, int rank, size_t bytes)
{
    ucx_channel_t *channel = self;
    peer_t *peer = peer_at(channel, rank);
    peer->state = PEER_UNCONFIRMED;
    send_message(peer, channel->reserved, MESSAGE_PACKET, bytes);
    channel->reserved = NULL;
}

static unsigned in_flight(void *self, int rank)
{
    return peer_at(self, rank)->in_flight;
}

/* ---- Receiving ---- */

/* False if it is not that message's turn, or there is no memory. */
static bool handle_message(peer_t *peer, envelope_t envelope, const void *data, size_t bytes)
{
    if (envelope.number != peer->received)
        return false;
    if (envelope.kind == MESSAGE_PACKET &&
        !p2p_deliver(peer->channel->p2p, envelope.source, data, bytes))
        return false;
    peer->received++;
    if (envelope.kind == MESSAGE_BYE ||
        (envelope.kind == MESSAGE_CONFIRM && peer->state == PEER_LEAVING))
        peer->state = PEER_SETTLED;
    peer->is_owed_confirm |= envelope.kind == MESSAGE_BYE;
    return true;
}

static void hold_message(peer_t *peer, envelope_t envelope, const void *data, size_t bytes)
{
    message_t *message = take_message(peer->channel, bytes);
    if (!message) {
        on_error(peer, NULL, UCS_ERR_NO_MEMORY);
        return;
    }
    message->envelope = envelope;
    message->data_bytes = bytes;
    memcpy(message->data, data, bytes);
    list_t *successor = &peer->held;
    while (successor->previous != &peer->held &&
           (int32_t)(CONTAINER_OF(successor->previous, message_t, link)->envelope.number -
                     envelope.number) > 0)
        successor = successor->previous;
    list_append(successor, &message->link);
}

static bool holds_next_message(const peer_t *peer)
{
    return !list_empty(&peer->held) &&
           LIST_FIRST(&peer->held, message_t, link)->envelope.number == peer->received;
}

static bool has_deferred_work(const peer_t *peer)
{
    return holds_next_message(peer) || peer->is_owed_confirm || peer->broken != peer->loss_reported;
}

static void on_message(void *arg, const char *data, size_t bytes)
{
    ucx_channel_t *channel = arg;
    envelope_t envelope;
    if (bytes < sizeof(envelope))
        return;
    memcpy(&envelope, data, sizeof(envelope));
    data += sizeof(envelope);
    bytes -= sizeof(envelope);
    if (envelope.source < 0 || envelope.source >= channel->peer_count ||
        (envelope.kind == MESSAGE_PACKET && bytes < P2P_HEADER_BYTES))
        return;
    peer_t *peer = peer_at(channel, envelope.source);
    if (!handle_message(peer, envelope, data, bytes))
        hold_message(peer, envelope, data, bytes);
    if (UNLIKELY(has_deferred_work(peer)))
        defer(peer);
}

/* ---- Progress ---- */

/* A peer's loss is reported after the messages that it sent have been delivered. */
static void do_deferred_work(peer_t *peer)
{
    ucx_channel_t *channel = peer->channel;
    if (holds_next_message(peer)) {
        message_t *message = LIST_FIRST(&peer->held, message_t, link);
        if (handle_message(peer, message->envelope, message->data, message->data_bytes))
            return_message(channel, message);
    } else if (peer->is_owed_confirm) {
        peer->is_owed_confirm = !send_control(peer, MESSAGE_CONFIRM);
    } else if (peer->broken && !peer->loss_reported) {
        peer->loss_reported = p2p_lose(channel->p2p, rank_of(peer));
    }
    if (!has_deferred_work(peer))
        list_remove(&peer->link);
}

/* The inbox cannot say whose message it has lost. */
static void break_all_peers(ucx_channel_t *channel)
{
    channel->all_broken = true;
    for (int rank = 0; rank < channel->peer_count; rank++)
        on_error(peer_at(channel, rank), NULL, channel->inbox.status);
}

bool ucx_channel_progress(ucx_channel_t *channel)
{
    worker_log_for(channel->job);
    /* First, so that a message reaches its call before its receive is replaced. */
    bool progressed = inbox_refill(&channel->inbox);
    progressed |= ucp_worker_progress(channel->worker) > 0;
    worker_log_for(NULL);
    if (UNLIKELY(channel->inbox.status != UCS_OK) && !channel->all_broken)
        break_all_peers(channel);
    progressed |= !list_empty(&channel->deferred);
    LIST_FOR_EACH (peer, &channel->deferred, peer_t, link)
        do_deferred_work(peer);
    return progressed;
}

bool ucx_channel_is_idle(const ucx_channel_t *channel)
{
    return list_empty(&channel->in_flight) && list_empty(&channel->deferred);
}

bool ucx_channel_arm(ucx_channel_t *channel)
{
    worker_log_for(channel->job);
    bool armed = list_empty(&channel->deferred) && !inbox_refill(&channel->inbox) &&
                 ucp_worker_arm(channel->worker) == UCS_OK;
    worker_log_for(NULL);
    return armed;
}

bool ucx_channel_delivered(ucx_channel_t *channel)
{
    bool all = true;
    for (int rank = 0; rank < channel->peer_count; rank++) {
        peer_t *peer = peer_at(channel, rank);
        if (peer->state == PEER_SETTLED || peer->broken || ucx_services->gone(channel->job, rank))
            continue;
        if (peer->state == PEER_UNCONFIRMED && send_control(peer, MESSAGE_BYE))
            peer->state = PEER_LEAVING;
        all = false;
    }
    return all;
}

/* ---- Opening and closing ---- */

ucs_status_t ucx_channel_open(ucx_channel_t *channel, const tutti_job_t *job, ucp_worker_h worker)
{
    *channel = (ucx_channel_t){.job = job,
                               .worker = worker,
                               .table = {.self = channel,
                                         .payload_bytes = UCX_PAYLOAD_BYTES,
                                         .reserve = reserve,
                                         .commit = commit,
                                         .in_flight = in_flight},
                               .inbox = {.worker = worker,
                                         .max_bytes = sizeof(envelope_t) + LARGE_PACKET,
                                         .deliver = on_message,
                                         .arg = channel},
                               .peers = calloc((size_t)job->size, sizeof(peer_t))};
    list_init(&channel->deferred);
    list_init(&channel->in_flight);
    list_init(&channel->small_spares.messages);
    list_init(&channel->large_spares.messages);
    if (!channel->peers)
        return UCS_ERR_NO_MEMORY;
    channel->peer_count = job->size;
    for (int rank = 0; rank < channel->peer_count; rank++) {
        peer_t *peer = peer_at(channel, rank);
        *peer = (peer_t){.channel = channel, .sent = NEAR_WRAP_32, .received = NEAR_WRAP_32};
        list_init(&peer->link);
        list_init(&peer->held);
    }
    return inbox_open(&channel->inbox);
}

static bool is_pending(ucs_status_ptr_t request)
{
    return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
}

void ucx_channel_disconnect(ucx_channel_t *channel)
{
    double deadline = clock_seconds() + CLOSE_SECONDS;
    for (int rank = 0; rank < channel->peer_count; rank++) {
        peer_t *peer = peer_at(channel, rank);
        if (!peer->endpoint)
            continue;
        peer->broken = true;
        ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
        ucs_status_ptr_t request = ucp_ep_close_nbx(peer->endpoint, &params);
        while ((peer->in_flight || is_pending(request)) && clock_seconds() < deadline)
            ucp_worker_progress(channel->worker);
        if (UCS_PTR_IS_PTR(request))
            ucp_request_free(request);
    }
    inbox_close(&channel->inbox);
}

static void free_messages(list_t *list)
{
    LIST_FOR_EACH (message, list, message_t, link)
        free(message);
}

void ucx_channel_free(ucx_channel_t *channel)
{
    free_messages(&channel->small_spares.messages);
    free_messages(&channel->large_spares.messages);
    free_messages(&channel->in_flight);
    for (int rank = 0; rank < channel->peer_count; rank++)
        free_messages(&peer_at(channel, rank)->held);
    free(channel->peers);
}
