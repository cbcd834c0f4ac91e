/* The channel's peers and their connections. channel.h describes the protocol. */
#include <math.h>
#include <string.h>

#include "team_lib/ucx/peer.h"
#include "utils/text.h"

/* A peer's transfers fail when no connection to it has worked for as long as a host may be silent.
 * If none ever has, or the cause lies with this rank, a few tries will do. The tries go on. */
#define OUTAGE_SECONDS 15.0
enum { FEW_TRIES = 3 };

/* The control links watch only the first rail, and TCP takes a quarter of an hour to give up. So a
 * later rail that delivers nothing for this long is taken for broken. After any failure, the later
 * rails rest. */
#define RAIL_STALL_SECONDS 3.0
#define FIRST_RAIL_SECONDS 60.0

/* A new endpoint takes over a connection that the peer has made, and UCX may abort if that is
 * broken too. In the first of these it notices. Each further try waits twice as long. */
#define FIRST_PAUSE_SECONDS 3e-3
#define LONGEST_PAUSE_SECONDS 0.5

/* If a connection breaks while both ends are making one, UCX may wait for ever. A peer that is only
 * stopped looks the same, so starting again is no failure, and each time waits twice as long. */
#define CONNECT_SECONDS 2.0

enum { PROBLEM_BYTES = 400 };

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

static bool cover_rank(ucx_channel_t *channel, int rank)
{
    if (rank < channel->rank_count)
        return true;
    size_t count = (size_t)max_int(channel->job->size, 2 * channel->rank_count);
    peer_t **by_rank = realloc(channel->by_rank, count * sizeof(peer_t *));
    channel->by_rank = by_rank ? by_rank : channel->by_rank;
    uint8_t *stages = by_rank ? realloc(channel->stages, count) : NULL;
    if (!stages)
        return false;
    channel->stages = stages;
    for (; channel->rank_count < (int)count; channel->rank_count++) {
        by_rank[channel->rank_count] = NULL;
        stages[channel->rank_count] = RANK_UNKNOWN;
    }
    return true;
}

bool ucx_channel_add_peer(ucx_channel_t *channel, int rank)
{
    if (!cover_rank(channel, rank))
        return false;
    channel->stages[rank] = RANK_ADDED;
    arrivals_handle_unexpected(channel, rank);
    return true;
}

static void free_peer(peer_t *peer)
{
    messages_free(&peer->kept);
    messages_free(&peer->unkept);
    messages_free(&peer->held);
    free(peer->problem);
    free(peer);
}

/* ---- Endpoints ---- */

static void reconnect_after(peer_t *peer, double seconds)
{
    ucx_channel_t *channel = peer->channel;
    peer->state = PEER_RECONNECTING;
    peer->reconnects_at = clock_seconds() + seconds;
    list_remove(&peer->connecting_link);
    list_append(&channel->reconnecting, &peer->connecting_link);
    channel->next_try = min_double(channel->next_try, peer->reconnects_at);
}

void peer_fail_rail(peer_t *peer, int rail, ucs_status_t status)
{
    peer->rails[rail].has_failed = true;
    if (peer->state == PEER_LOST)
        peer_defer(peer);
    if (peer->state != PEER_CONNECTED)
        return;
    ucx_services->log(peer->channel->job, peer->failures ? TUTTI_LOG_DEBUG : TUTTI_LOG_INFO,
                      "UCX lost its connection to rank %d: %s", peer->rank,
                      ucs_status_string(status));
    peer->is_own_fault =
        *complaints_advice() && (peer->problem || (peer->problem = malloc(PROBLEM_BYTES)));
    if (peer->is_own_fault)
        text_format(peer->problem, PROBLEM_BYTES, "UCX failed with \"%s\"; %s", complaints_last(),
                    complaints_advice());
    if (peer->failures++ == 0) {
        peer->failing_since = ucx_services->clock(peer->channel->job);
        peer->pause = FIRST_PAUSE_SECONDS;
    }
    reconnect_after(peer, peer->pause);
    peer->pause = min_double(2 * peer->pause, LONGEST_PAUSE_SECONDS);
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
    if (status == UCS_ERR_UNREACHABLE && peer->failures == FEW_TRIES - 1 &&
        !ucx_services->gone(job, peer->rank) && !strstr(complaints_last(), "refused"))
        ucx_services->log(
            job, TUTTI_LOG_WARN,
            "UCX cannot reach rank %d over %s: %s; check UCX_TLS and TUTTI_NET_DEVICES", peer->rank,
            job->interfaces, complaints_last());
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

/* An endpoint that is sound cannot be closed in mid-message. */
static bool close_endpoints(peer_t *peer)
{
    bool are_closed = true;
    for (int rail = 0; rail < peer->rail_count; rail++) {
        if (peer->rails[rail].in_ucx == 0 || peer->rails[rail].has_failed)
            rails_disconnect(&peer->rails[rail].endpoint);
        are_closed &= peer->rails[rail].in_ucx == 0;
    }
    return are_closed;
}

bool ucx_channel_remove_peer(ucx_channel_t *channel, int rank)
{
    if (!cover_rank(channel, rank))
        return false;
    peer_t *peer = channel->by_rank[rank];
    if (peer) {
        peer->state = PEER_LOST;
        if (!close_endpoints(peer))
            return false;
        peer_settle(peer);
        ASSERT(list_empty(&peer->kept));
        list_remove(&peer->link);
        list_remove(&peer->deferred_link);
        list_remove(&peer->connecting_link);
        free_peer(peer);
    }
    channel->by_rank[rank] = NULL;
    channel->stages[rank] = RANK_REMOVED;
    arrivals_handle_unexpected(channel, rank);
    return true;
}

/* ---- Progress ---- */

static bool is_out_of_reach(const peer_t *peer)
{
    if (peer->failures < FEW_TRIES)
        return false;
    return !peer->was_heard || peer->is_own_fault ||
           ucx_services->clock(peer->channel->job) > peer->failing_since + OUTAGE_SECONDS;
}

static void reconnect(peer_t *peer, double now)
{
    ucx_channel_t *channel = peer->channel;
    if (!close_failed_rails(peer)) {
        reconnect_after(peer, FIRST_PAUSE_SECONDS);
        return;
    }
    peer_settle(peer);
    if (ucx_services->gone(channel->job, peer->rank) || peer->has_said_bye) {
        peer_lose(peer);
        return;
    }
    peer->state = PEER_CONNECTED;
    peer->stripes_from = now + FIRST_RAIL_SECONDS;
    if (is_out_of_reach(peer)) {
        p2p_fail_transfers(channel->p2p, peer->rank, peer->is_own_fault ? peer->problem : NULL);
        if (list_empty(&peer->kept))
            return;
    }
    outbox_send_again(peer);
}

/* A try that fails at once puts its peer on the list again, for a later time. */
static void reconnect_those_due(ucx_channel_t *channel)
{
    double now = clock_seconds();
    if (now < channel->next_try)
        return;
    channel->next_try = INFINITY;
    list_t waiting;
    list_init(&waiting);
    list_move_to_front(&waiting, &channel->reconnecting);
    while (!list_empty(&waiting)) {
        peer_t *peer = LIST_FIRST(&waiting, peer_t, connecting_link);
        list_remove(&peer->connecting_link);
        if (peer->state == PEER_RECONNECTING && now >= peer->reconnects_at)
            reconnect(peer, now);
        else if (peer->state == PEER_RECONNECTING)
            reconnect_after(peer, peer->reconnects_at - now);
    }
}

/* A peer's loss is reported after the messages that it sent have been delivered. */
static void do_deferred_work(peer_t *peer)
{
    ucx_channel_t *channel = peer->channel;
    if (peer_holds_due_message(peer)) {
        arrivals_handle_held(peer);
    } else if (peer->state == PEER_LOST) {
        close_failed_rails(peer);
        peer_settle(peer);
        peer->loss_reported = peer->loss_reported || p2p_lose(channel->p2p, peer->rank);
    } else if (peer->owed_pongs > 0) {
        peer->owed_pongs -= outbox_send_empty(peer, MESSAGE_PONG);
    } else if (peer->owed_ack && peer->state == PEER_CONNECTED) {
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
        reconnect_after(peer, 0);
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
        peer->rails[0].has_failed = true;
        reconnect_after(peer, 0);
    }
}

static void watch_for_stalls(ucx_channel_t *channel)
{
    double now = ucx_services->clock(channel->job);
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
    if (UNLIKELY(!list_empty(&channel->reconnecting)))
        reconnect_those_due(channel);
    if (UNLIKELY(channel->failed_requests.bytes))
        free_failed_requests(channel);
    if (thorough)
        watch_for_stalls(channel);
    return progressed;
}

static bool is_beyond_waiting_for(const peer_t *peer)
{
    return peer->state == PEER_LOST || ucx_services->gone(peer->channel->job, peer->rank) ||
           is_out_of_reach(peer);
}

bool ucx_channel_delivered(ucx_channel_t *channel)
{
    bool all = true;
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link) {
        if (is_beyond_waiting_for(peer))
            continue;
        all &= !peer->owed_ack;
        if (peer->acknowledged == peer->next_number || peer->has_said_bye)
            continue;
        all = false;
        peer->was_sent_bye = peer->was_sent_bye || outbox_send_empty(peer, MESSAGE_BYE);
    }
    return all;
}

int ucx_channel_awaited_peer(const ucx_channel_t *channel)
{
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link)
        if (!is_beyond_waiting_for(peer) &&
            (peer->owed_ack || (peer->acknowledged != peer->next_number && !peer->has_said_bye)))
            return peer->rank;
    return -1;
}

bool ucx_channel_has_all_from(ucx_channel_t *channel, int rank, double since)
{
    peer_t *peer = peer_at(channel, rank);
    if (!peer || peer->has_said_bye || is_beyond_waiting_for(peer))
        return true;
    if (peer->pinged_at < since && outbox_send_empty(peer, MESSAGE_PING)) {
        peer->pinged_at = clock_seconds();
        peer->awaited_pongs++;
    }
    return peer->awaited_pongs == 0;
}

/* ---- Opening and closing ---- */

void ucx_channel_open(ucx_channel_t *channel, const tutti_job_t *job, rails_t *rails,
                      inbox_t *inbox)
{
    *channel = (ucx_channel_t){
        .job = job, .rails = rails, .table = {.self = channel, .payload_bytes = UCX_PAYLOAD_BYTES}};
    list_init(&channel->unexpected);
    list_init(&channel->peers);
    list_init(&channel->deferred);
    list_init(&channel->connecting);
    list_init(&channel->reconnecting);
    channel->next_try = INFINITY;
    outbox_open(&channel->table);
    message_pool_init(&channel->pool);
    *inbox = (inbox_t){.max_bytes = MESSAGE_HEAD_BYTES + UCX_PAYLOAD_BYTES,
                       .hooks = &arrival_hooks,
                       .arg = channel};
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
    LIST_FOR_EACH (peer, &channel->peers, peer_t, link)
        free_peer(peer);
    messages_free(&channel->unexpected);
    free(channel->stages);
    free(channel->by_rank);
}
