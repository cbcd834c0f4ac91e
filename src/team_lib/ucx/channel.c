/* The channel's peers and their connections. channel.h describes the protocol. */
#include <stdio.h>
#include <string.h>

#include "team_lib/ucx/peer.h"

/* Connections that may fail one after the other, with nothing heard from the peer in between. */
enum { MAX_FAILURES = 3 };

/* The control links watch only the first rail, and TCP takes a quarter of an hour to give up. So a
 * later rail that delivers nothing for this long is taken for broken. After any failure, the later
 * rails rest. */
#define RAIL_STALL_SECONDS 3.0
#define FIRST_RAIL_SECONDS 60.0

/* A new endpoint takes over a connection that the peer has made, and UCX may abort if that is
 * broken too. In this time it notices. */
#define RECONNECT_SECONDS 3e-3

/* If a connection breaks while both ends are making one, UCX may wait for ever. A peer that is only
 * stopped looks the same, so starting again is no failure, and each time waits twice as long. */
#define CONNECT_SECONDS 2.0

#define STUCK_SECONDS 0.1
#define CLOSE_SECONDS 1.0

/* ---- Peers ---- */

peer_t *peer_add(ucx_channel_t *channel, int rank)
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
    peer->patience = CONNECT_SECONDS;
    list_append(&channel->peers, &peer->link);
    list_init(&peer->deferred_link);
    list_init(&peer->connecting_link);
    list_init(&peer->kept);
    list_init(&peer->unkept);
    list_init(&peer->held);
    return channel->by_rank[rank] = peer;
}

/* ---- Endpoints ---- */

void peer_fail_rail(peer_t *peer, int rail, ucs_status_t status)
{
    peer->rails[rail].has_failed = true;
    if (peer->state != PEER_CONNECTED)
        return;
    ucx_services->log(peer->channel->job, TUTTI_LOG_INFO, "UCX lost its connection to rank %d: %s",
                      peer->rank, ucs_status_string(status));
    free(peer->problem);
    if (!*worker_advice() || asprintf(&peer->problem, "UCX failed with \"%s\"; %s",
                                      worker_last_complaint(), worker_advice()) < 0)
        peer->problem = NULL;
    peer->state = PEER_RECONNECTING;
    peer->reconnects_at = clock_seconds() + RECONNECT_SECONDS;
    peer_defer(peer);
}

static void on_error(void *arg, ucp_ep_h endpoint, ucs_status_t status)
{
    peer_t *peer = arg;
    for (int rail = 0; rail < peer->rail_count; rail++)
        if (peer->rails[rail].endpoint == endpoint)
            peer_fail_rail(peer, rail, status);
}

void peer_connect(peer_t *peer, int rail)
{
    const tutti_job_t *job = peer->channel->job;
    ucs_status_t status =
        rails_connect(peer->channel->rails, rail, peer->rank, (ucp_err_handler_t){on_error, peer},
                      &peer->rails[rail].endpoint);
    if (status == UCS_OK && rail == 0 && list_empty(&peer->connecting_link))
        list_append(&peer->channel->connecting, &peer->connecting_link);
    peer->connect_by = 0;
    if (status == UCS_OK)
        return;
    if (status == UCS_ERR_UNREACHABLE && peer->failures == MAX_FAILURES - 1 &&
        !ucx_services->gone(job, peer->rank) && !strstr(worker_last_complaint(), "refused"))
        ucx_services->log(
            job, TUTTI_LOG_WARN,
            "UCX cannot reach rank %d over %s: %s; check UCX_TLS and TUTTI_NET_DEVICES", peer->rank,
            job->interfaces, worker_last_complaint());
    peer_fail_rail(peer, rail, status);
}

ucp_ep_h ucx_channel_endpoint(ucx_channel_t *channel, int rank, int rail)
{
    peer_t *peer = peer_at(channel, rank);
    return peer && rail < peer->rail_count ? peer_endpoint(peer, rail) : NULL;
}

/* Returns whether UCX has let go of all their messages. */
static bool close_failed_rails(peer_t *peer)
{
    bool are_done = true;
    for (int rail = 0; rail < peer->rail_count; rail++) {
        if (!peer->rails[rail].has_failed)
            continue;
        rails_disconnect(&peer->rails[rail].endpoint);
        peer->rails[rail].has_failed = peer->rails[rail].in_ucx > 0;
        are_done &= !peer->rails[rail].has_failed;
    }
    return are_done;
}

static void free_failed_requests(ucx_channel_t *channel)
{
    buffer_t *list = &channel->failed_requests;
    for (size_t i = 0; i < list->bytes / sizeof(void *); i++)
        ucp_request_free(((void **)list->data)[i]);
    buffer_free(list);
}

/* ---- Progress ---- */

static void reconnect(peer_t *peer)
{
    if (!close_failed_rails(peer) || clock_seconds() < peer->reconnects_at)
        return;
    peer_settle(peer);
    peer->failures++;
    if (ucx_services->gone(peer->channel->job, peer->rank) || peer->has_said_bye ||
        peer->failures == MAX_FAILURES) {
        peer_lose(peer);
        return;
    }
    peer->state = PEER_CONNECTED;
    peer->stripes_from = clock_seconds() + FIRST_RAIL_SECONDS;
    outbox_send_again(peer);
}

/* A peer's loss is reported after the messages that it sent have been delivered. */
static void do_deferred_work(peer_t *peer)
{
    ucx_channel_t *channel = peer->channel;
    if (peer_holds_due_message(peer)) {
        arrivals_handle_held(peer);
    } else if (peer->state == PEER_RECONNECTING) {
        reconnect(peer);
    } else if (peer->state == PEER_LOST) {
        close_failed_rails(peer);
        peer_settle(peer);
        peer->loss_reported =
            peer->loss_reported || p2p_lose(channel->p2p, peer->rank, peer->problem);
    } else if (peer->owed_ack) {
        outbox_send_ack(peer);
    }
    if (!peer_has_deferred_work(peer))
        list_remove(&peer->deferred_link);
}

static bool waits_for_later_rail(const peer_t *peer)
{
    LIST_FOR_EACH (message, &peer->kept, message_t, link)
        if (message->rail > 0 && !precedes(message->envelope.number, peer->acknowledged))
            return true;
    return false;
}

static void watch_later_rails(peer_t *peer, double now)
{
    if (peer->state != PEER_CONNECTED || !waits_for_later_rail(peer)) {
        peer->stalled_since = 0;
    } else if (peer->stalled_since == 0 || peer->stalled_number != peer->acknowledged) {
        peer->stalled_since = now;
        peer->stalled_number = peer->acknowledged;
    } else if (now > peer->stalled_since + RAIL_STALL_SECONDS) {
        ucx_services->log(peer->channel->job, TUTTI_LOG_INFO,
                          "a later rail to rank %d delivers nothing", peer->rank);
        peer->state = PEER_RECONNECTING;
        peer_defer(peer);
    }
}

static void watch_connecting(peer_t *peer, double now)
{
    if (peer->state != PEER_CONNECTED || peer->rails[0].in_ucx == 0) {
        peer->connect_by = 0;
    } else if (peer->connect_by == 0) {
        peer->connect_by = now + peer->patience;
    } else if (now > peer->connect_by) {
        peer->patience *= 2;
        peer->failures = 0;
        peer_fail_rail(peer, 0, UCS_ERR_TIMED_OUT);
    }
}

static void watch_for_stalls(ucx_channel_t *channel)
{
    double now = clock_seconds();
    LIST_FOR_EACH (peer, &channel->connecting, peer_t, connecting_link)
        watch_connecting(peer, now);
    if (channel->rails->count > 1)
        LIST_FOR_EACH (peer, &channel->peers, peer_t, link)
            watch_later_rails(peer, now);
}

/* Deferred work comes first, and so a round later than its cause. By then the caller has often sent
 * a packet, which makes an ACK needless. */
bool ucx_channel_progress(ucx_channel_t *channel, bool thorough)
{
    bool progressed = ucx_channel_has_work(channel);
    LIST_FOR_EACH (peer, &channel->deferred, peer_t, deferred_link)
        do_deferred_work(peer);
    progressed |= rails_progress(channel->rails, thorough);
    if (UNLIKELY(channel->failed_requests.bytes))
        free_failed_requests(channel);
    if (thorough)
        watch_for_stalls(channel);
    return progressed;
}

bool ucx_channel_delivered(ucx_channel_t *channel)
{
    bool all = true;
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link) {
        if (peer->state == PEER_LOST || ucx_services->gone(channel->job, peer->rank))
            continue;
        all &= !peer->owed_ack;
        if (peer->acknowledged == peer->next_number || peer->has_said_bye)
            continue;
        all = false;
        if (!peer->was_sent_bye)
            outbox_send_bye(peer);
    }
    return all;
}

/* ---- Opening and closing ---- */

bool ucx_channel_open(ucx_channel_t *channel, const tutti_job_t *job, rails_t *rails,
                      inbox_t *inbox)
{
    *channel = (ucx_channel_t){.job = job,
                               .rails = rails,
                               .table = {.self = channel, .payload_bytes = UCX_PAYLOAD_BYTES},
                               .by_rank = calloc((size_t)job->size, sizeof(peer_t *)),
                               .rank_count = job->size};
    list_init(&channel->peers);
    list_init(&channel->deferred);
    list_init(&channel->connecting);
    outbox_open(&channel->table);
    message_pool_init(&channel->pool);
    *inbox = (inbox_t){.max_bytes = MESSAGE_HEAD_BYTES + UCX_PAYLOAD_BYTES,
                       .hooks = &arrival_hooks,
                       .arg = channel};
    return channel->by_rank != NULL;
}

/* Returns whether UCX has let go of all messages in that time. */
static bool drain(ucx_channel_t *channel, double seconds)
{
    double deadline = clock_seconds() + seconds;
    while ((rails_progress(channel->rails, true) || channel->in_ucx > 0) &&
           clock_seconds() < deadline)
        continue;
    free_failed_requests(channel);
    return channel->in_ucx == 0;
}

bool ucx_channel_disconnect(ucx_channel_t *channel, bool is_tcp)
{
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link)
        peer->state = PEER_LOST;
    if (is_tcp && !drain(channel, STUCK_SECONDS))
        return false;
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link)
        for (int rail = 0; rail < peer->rail_count; rail++)
            rails_disconnect(&peer->rails[rail].endpoint);
    drain(channel, CLOSE_SECONDS);
    return true;
}

void ucx_channel_free(ucx_channel_t *channel)
{
    message_pool_free(&channel->pool);
    if (channel->packing)
        ucp_dt_destroy(channel->packing);
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link) {
        messages_free(&peer->kept);
        messages_free(&peer->unkept);
        messages_free(&peer->held);
        free(peer->problem);
        free(peer);
    }
    free(channel->by_rank);
}
