/* The UCX team library: a channel of tagged messages, so TCP, InfiniBand and RoCE alike.
 *
 * UCX can stop a transfer only by closing the endpoint, which all teams share. So it never gets a
 * caller's buffer: packets are sent from this library's own, and cancelling is the point-to-point
 * layer's business alone.
 *
 * UCX's shared memory is not used: a rank that is killed while it writes to a peer's queue blocks
 * that queue for good. In a job of several hosts, the ranks of each use Tutti's own rings. */
#include <stdlib.h>
#include <string.h>

#include "plan/cost.h"
#include "team_lib/ucx/direct.h"
#include "team_lib/ucx/inbox.h"
#include "transport/shm_queue.h"
#include "utils/list.h"
#include "utils/text.h"

enum { SCORE_PLANS = 10, MAX_IN_FLIGHT = 4, SPARE_PACKETS = 16, IDLE_ROUNDS = 64 };

#define SMALL_PACKET (4 * KIB)
#define LARGE_PACKET (P2P_HEADER_BYTES + UCX_PAYLOAD_BYTES)

/* A connection that is closed with data unread is reset, and what it still had to send is lost. So
 * a rank that leaves says BYE, and waits for its peers to confirm that they have everything. */
typedef enum { KIND_PACKET, KIND_BYE, KIND_CONFIRM } kind_t;

typedef struct {
    uint32_t bytes; /* with the envelope */
    int32_t source;
    uint32_t kind;
    uint32_t number; /* messages in several pieces may be completed out of order */
} envelope_t;

typedef struct {
    list_t link;
    struct peer *peer;
    size_t capacity, bytes;
    envelope_t envelope;
    char data[];
} packet_t;

typedef struct peer {
    struct ucx_job *job;
    ucp_ep_h endpoint;
    uint32_t sent, received;
    unsigned in_flight;
    bool broken, reported;
    bool needs_bye, awaits_confirm, owed_confirm;
} peer_t;

/* What a rank tells the others. */
typedef struct {
    uint64_t queue[2];
    uint64_t segment_settings;
    uint64_t has_direct;
    char worker[];
} address_t;

typedef struct ucx_job {
    const tutti_job_t *job;
    ucp_context_h context;
    ucp_worker_h worker;
    address_t *address;
    const char *addresses;
    size_t stride;
    inbox_t inbox;
    direct_t direct;
    channel_t channel;
    shm_queue_t queue; /* all zero unless they are in use */
    p2p_t *p2p;
    tutti_transport_t transport;
    peer_t *peers;
    packet_t *reserved;
    list_t spare[2]; /* small and large packets */
    unsigned spare_count[2];
    list_t in_flight, out_of_order;
    bool has_deferred_work;
    unsigned idle_rounds;
} ucx_job_t;

const tutti_services_t *ucx_services;

/* ---- Sending ---- */

static packet_t *take_packet(ucx_job_t *ucx, size_t bytes)
{
    bool large = bytes > SMALL_PACKET;
    if (!list_empty(&ucx->spare[large])) {
        packet_t *packet = LIST_FIRST(&ucx->spare[large], packet_t, link);
        list_remove(&packet->link);
        ucx->spare_count[large]--;
        return packet;
    }
    packet_t *packet = malloc(sizeof(*packet) + (large ? LARGE_PACKET : SMALL_PACKET));
    if (packet) {
        list_init(&packet->link);
        packet->capacity = large ? LARGE_PACKET : SMALL_PACKET;
    }
    return packet;
}

/* The one used last is used next, while it is still in the cache. */
static void return_packet(ucx_job_t *ucx, packet_t *packet)
{
    bool large = packet->capacity > SMALL_PACKET;
    list_remove(&packet->link);
    if (ucx->spare_count[large] == SPARE_PACKETS) {
        free(packet);
        return;
    }
    ucx->spare_count[large]++;
    list_append(ucx->spare[large].next, &packet->link);
}

static void on_error(void *arg, ucp_ep_h endpoint, ucs_status_t status)
{
    peer_t *peer = arg;
    (void)endpoint;
    if (!peer->broken)
        ucx_services->log(peer->job->job, TUTTI_LOG_INFO, "UCX lost rank %d: %s",
                          (int)(peer - peer->job->peers), ucs_status_string(status));
    peer->broken = peer->job->has_deferred_work = true;
}

static bool connect_to(ucx_job_t *ucx, peer_t *peer)
{
    const tutti_job_t *job = ucx->job;
    int rank = (int)(peer - ucx->peers);
    const address_t *address = (const address_t *)(ucx->addresses + (size_t)rank * ucx->stride);

    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = (const ucp_address_t *)address->worker,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_error, peer}};
    ucs_status_t status = ucp_ep_create(ucx->worker, &params, &peer->endpoint);
    if (status == UCS_OK)
        return true;
    if (status == UCS_ERR_UNREACHABLE && !ucx_services->gone(job, rank) &&
        !strstr(worker_last_complaint(), "refused"))
        ucx_services->log(
            job, TUTTI_LOG_WARN,
            "UCX cannot reach rank %d over %s: %s; check UCX_TLS and TUTTI_NET_DEVICES", rank,
            job->interfaces, worker_last_complaint());
    peer->endpoint = NULL;
    on_error(peer, NULL, status);
    return false;
}

static ucp_ep_h endpoint_of(void *self, int rank)
{
    ucx_job_t *ucx = self;
    peer_t *peer = &ucx->peers[rank];
    return !peer->broken && (peer->endpoint || connect_to(ucx, peer)) ? peer->endpoint : NULL;
}

static void on_sent(void *request, ucs_status_t status, void *arg)
{
    packet_t *packet = arg;
    peer_t *peer = packet->peer;
    if (status != UCS_OK)
        on_error(peer, NULL, status);
    peer->in_flight--;
    return_packet(peer->job, packet);
    if (request)
        ucp_request_free(request);
}

static void send_packet(ucx_job_t *ucx, peer_t *peer, packet_t *packet, kind_t kind, size_t bytes)
{
    packet->peer = peer;
    packet->envelope =
        (envelope_t){(uint32_t)(sizeof(envelope_t) + bytes), ucx->job->rank, kind, peer->sent++};
    peer->in_flight++;
    peer->needs_bye |= kind == KIND_PACKET;
    list_append(&ucx->in_flight, &packet->link);
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                  .cb.send = on_sent,
                                  .user_data = packet,

                                  .memory_type = UCS_MEMORY_TYPE_HOST};
    worker_log_for(ucx->job);
    ucs_status_ptr_t request = UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED);
    if (endpoint_of(ucx, (int)(peer - ucx->peers)))
        request =
            ucp_tag_send_nbx(peer->endpoint, &packet->envelope, packet->envelope.bytes, 0, &params);
    worker_log_for(NULL);
    if (!UCS_PTR_IS_PTR(request))
        on_sent(NULL, UCS_PTR_STATUS(request), packet);
}

static void *reserve(void *self, int rank, size_t bytes)
{
    ucx_job_t *ucx = self;
    ucx->reserved = ucx->peers[rank].in_flight < MAX_IN_FLIGHT ? take_packet(ucx, bytes) : NULL;
    return ucx->reserved ? ucx->reserved->data : NULL;
}

static void commit(void *self, int rank, size_t bytes)
{
    ucx_job_t *ucx = self;
    send_packet(ucx, &ucx->peers[rank], ucx->reserved, KIND_PACKET, bytes);
}

static unsigned in_flight(void *self, int rank)
{
    return ((ucx_job_t *)self)->peers[rank].in_flight;
}

static bool send_word(ucx_job_t *ucx, peer_t *peer, kind_t kind)
{
    packet_t *packet = take_packet(ucx, 0);
    if (packet)
        send_packet(ucx, peer, packet, kind, 0);
    return packet != NULL;
}

/* ---- Receiving ---- */

static bool accept_in_turn(ucx_job_t *ucx, envelope_t envelope, const void *data, size_t bytes)
{
    peer_t *peer = &ucx->peers[envelope.source];
    if (envelope.number != peer->received ||
        (envelope.kind == KIND_PACKET && !p2p_deliver(ucx->p2p, envelope.source, data, bytes)))
        return false;
    peer->received++;
    /* A peer that is leaving itself needs nothing more. */
    if (envelope.kind != KIND_PACKET)
        peer->needs_bye = peer->awaits_confirm = false;
    if (envelope.kind == KIND_BYE)
        peer->owed_confirm = ucx->has_deferred_work = true;
    return true;
}

static void on_message(void *arg, const char *data, size_t bytes)
{
    ucx_job_t *ucx = arg;
    envelope_t envelope;
    if (bytes < sizeof(envelope))
        return;
    memcpy(&envelope, data, sizeof(envelope));
    data += sizeof(envelope);
    bytes -= sizeof(envelope);
    if (envelope.source < 0 || envelope.source >= ucx->job->size ||
        (envelope.kind == KIND_PACKET && bytes < P2P_HEADER_BYTES) ||
        accept_in_turn(ucx, envelope, data, bytes))
        return;
    packet_t *packet = take_packet(ucx, bytes);
    if (!packet) {
        on_error(&ucx->peers[envelope.source], NULL, UCS_ERR_NO_MEMORY);
        return;
    }
    packet->envelope = envelope;
    memcpy(packet->data, data, packet->bytes = bytes);
    list_append(&ucx->out_of_order, &packet->link);
}

/* What must not be done from within UCX's callbacks. */
static void do_deferred_work(ucx_job_t *ucx)
{
    ucx->has_deferred_work = false;
    for (peer_t *peer = ucx->peers; peer < ucx->peers + ucx->job->size; peer++) {
        if (peer->owed_confirm)
            peer->owed_confirm = !send_word(ucx, peer, KIND_CONFIRM);
        if (peer->broken && !peer->reported)
            p2p_lose(ucx->p2p, (int)(peer - ucx->peers));
        peer->reported = peer->broken;
    }
}

static bool progress(void *state)
{
    ucx_job_t *ucx = state;
    /* A look at the network is a system call, so a rank that expects nothing from it looks seldom.
     */
    if (p2p_is_idle(ucx->p2p) && list_empty(&ucx->in_flight) && ucx->idle_rounds++ % IDLE_ROUNDS)
        return false;
    worker_log_for(ucx->job);
    /* First, so that a message reaches its call before its receive is replaced. */
    bool progressed = inbox_refill(&ucx->inbox);
    progressed |= ucp_worker_progress(ucx->worker) > 0;
    worker_log_for(NULL);
    ucx->idle_rounds = progressed ? 0 : ucx->idle_rounds;
    LIST_FOR_EACH (packet, &ucx->out_of_order, packet_t, link)
        if (accept_in_turn(ucx, packet->envelope, packet->data, packet->bytes)) {
            return_packet(ucx, packet);
            progressed = true;
        }
    if (ucx->queue.peers)
        progressed |= queue_progress(&ucx->queue);
    /* Nobody can say whose message was lost. */
    for (int rank = 0; UNLIKELY(ucx->inbox.status != UCS_OK) && rank < ucx->job->size; rank++)
        if (!ucx->peers[rank].broken)
            on_error(&ucx->peers[rank], NULL, ucx->inbox.status);
    if (UNLIKELY(ucx->has_deferred_work)) {
        do_deferred_work(ucx);
        progressed = true;
    }
    return p2p_progress(ucx->p2p) || progressed;
}

static bool arm(void *state, int *fd)
{
    ucx_job_t *ucx = state;
    worker_log_for(ucx->job);
    bool armed = !inbox_refill(&ucx->inbox) && ucp_worker_get_efd(ucx->worker, fd) == UCS_OK &&
                 ucp_worker_arm(ucx->worker) == UCS_OK;
    worker_log_for(NULL);
    ucx->idle_rounds = 0;
    return armed;
}

static bool delivered(void *state)
{
    ucx_job_t *ucx = state;
    bool all = true;
    ucx->idle_rounds = 0;
    for (peer_t *peer = ucx->peers; peer < ucx->peers + ucx->job->size; peer++) {
        if (!peer->endpoint || peer->broken ||
            ucx_services->gone(ucx->job, (int)(peer - ucx->peers)))
            continue;
        if (peer->needs_bye && send_word(ucx, peer, KIND_BYE)) {
            peer->needs_bye = false;
            peer->awaits_confirm = true;
        }
        all &= !peer->needs_bye && !peer->awaits_confirm;
    }
    return all;
}

/* ---- The job ---- */

static void free_packets(list_t *list)
{
    LIST_FOR_EACH (packet, list, packet_t, link)
        free(packet);
}

static void close_endpoints(ucx_job_t *ucx)
{
    double deadline = clock_seconds() + 1;
    for (peer_t *peer = ucx->peers; peer && peer < ucx->peers + ucx->job->size; peer++) {
        if (!peer->endpoint)
            continue;
        peer->broken = true;
        ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
        ucs_status_ptr_t request = ucp_ep_close_nbx(peer->endpoint, &params);
        while ((peer->in_flight ||
                (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)) &&
               clock_seconds() < deadline)
            ucp_worker_progress(ucx->worker);
        if (UCS_PTR_IS_PTR(request))
            ucp_request_free(request);
    }
}

static void job_close(void *state)
{
    ucx_job_t *ucx = state;
    worker_log_for(ucx->job);
    close_endpoints(ucx);
    inbox_close(&ucx->inbox);
    ucp_worker_destroy(ucx->worker);
    ucp_cleanup(ucx->context);
    worker_log_for(NULL);
    direct_close(&ucx->direct);
    p2p_destroy(ucx->p2p);
    if (ucx->queue.peers)
        queue_close(&ucx->queue);
    free_packets(&ucx->spare[0]);
    free_packets(&ucx->spare[1]);
    free_packets(&ucx->in_flight);
    free_packets(&ucx->out_of_order);
    free(ucx->address);
    free(ucx->peers);
    free(ucx);
}

/* UCX does not negotiate these, and crashes on a segment that is larger than it expects. */
static uint64_t hash_segment_settings(void)
{
    static const char *const names[] = {"UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"};
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *value = getenv(names[i]);
        hash = hash_bytes(hash, value, value ? strlen(value) : 0);
    }
    return hash;
}

/* If UCX_TLS brings UCX's shared memory back, it must still not connect different hosts. */
static ucs_status_t make_address(ucx_job_t *ucx, struct iovec *result)
{
    ucp_worker_attr_t own = {
        .field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
        .address_flags = ucx->job->host_count > 1 ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0};
    ucs_status_t status = ucp_worker_query(ucx->worker, &own);
    if (status != UCS_OK)
        return status;
    size_t bytes = sizeof(address_t) + own.address_length;
    if ((ucx->address = malloc(bytes)) != NULL) {
        *ucx->address = (address_t){{ucx->queue.address[0], ucx->queue.address[1]},
                                    hash_segment_settings(),
                                    ucx->transport.direct != NULL};
        memcpy(ucx->address->worker, own.address, own.address_length);
        *result = (struct iovec){ucx->address, bytes};
    }
    ucp_worker_release_address(ucx->worker, own.address);
    return ucx->address ? UCS_OK : UCS_ERR_NO_MEMORY;
}

static ucs_status_t set_up(ucx_job_t *ucx, struct iovec *address)
{
    const tutti_job_t *job = ucx->job;
    ucx->channel = (channel_t){ucx, UCX_PAYLOAD_BYTES, reserve, commit, .in_flight = in_flight};
    if (job->host_count > 1 && job->host_size > 1 && queue_open(&ucx->queue, ucx_services, job))
        return UCS_ERR_NO_MEMORY;
    ucx->transport =
        (tutti_transport_t){.link = cost_network, .score = SCORE_PLANS, .may_round = true};
    ucx->p2p = ucx->queue.p2p = p2p_create(ucx->queue.peers ? &ucx->queue.channel : &ucx->channel,
                                           &ucx->channel, job, &ucx->transport);
    if (!ucx->p2p || !(ucx->peers = calloc((size_t)job->size, sizeof(peer_t))))
        return UCS_ERR_NO_MEMORY;
    for (int rank = 0; rank < job->size; rank++)
        ucx->peers[rank] = (peer_t){ucx, .sent = NEAR_WRAP_32, .received = NEAR_WRAP_32};
    ucx->inbox = (inbox_t){ucx->worker, sizeof(envelope_t) + LARGE_PACKET, on_message, .arg = ucx};
    if (direct_is_wanted(job)) {
        ucx->direct = (direct_t){ucx->worker, endpoint_of, .arg = ucx};
        ucx->transport.direct = direct_open(&ucx->direct, ucx->context) ? &ucx->direct.table : NULL;
    }
    ucs_status_t status = inbox_open(&ucx->inbox);
    return status == UCS_OK ? make_address(ucx, address) : status;
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    ucx_job_t *ucx = *state = calloc(1, sizeof(*ucx));
    text_format(reason->text, sizeof(reason->text), "out of memory");
    worker_log_for(job);
    bool opened = ucx && worker_open(job, &ucx->context, &ucx->worker, reason);
    worker_log_for(NULL);
    if (!opened) {
        free(ucx);
        return false;
    }
    ucx->job = job;
    list_init(&ucx->spare[0]);
    list_init(&ucx->spare[1]);
    list_init(&ucx->in_flight);
    list_init(&ucx->out_of_order);
    ucs_status_t status = set_up(ucx, address);
    if (status != UCS_OK) {
        text_format(reason->text, sizeof(reason->text), "UCX could not be set up: %s",
                    ucs_status_string(status));
        job_close(ucx);
    }
    return status == UCS_OK;
}

static bool job_connect(void *state, const char *addresses, size_t stride, tutti_reason_t *reason)
{
    ucx_job_t *ucx = state;
    ucx->addresses = addresses;
    ucx->stride = stride;
    for (int rank = 0; ucx->transport.direct && rank < ucx->job->size; rank++)
        if (!((const address_t *)(addresses + (size_t)rank * stride))->has_direct)
            ucx->transport.direct = NULL;
    if (!ucx->transport.direct && ucx->job->cuda_direct == TUTTI_DIRECT_ALWAYS &&
        ucx->job->host_count > 1 && ucx->job->rank == 0)
        ucx_services->log(ucx->job, TUTTI_LOG_WARN,
                          "TUTTI_CUDA_DIRECT=always, but some rank does not have it set or has a "
                          "UCX without CUDA support; CUDA buffers pass through the host");
    text_format(reason->text, sizeof(reason->text), "it cannot map its neighbours' memory");
    if (ucx->queue.peers && !queue_connect(&ucx->queue, addresses, stride))
        return false;
    text_format(
        reason->text, sizeof(reason->text),
        "UCX_TCP_TX_SEG_SIZE or UCX_TCP_RX_SEG_SIZE differs from rank 0's, which would crash UCX");
    return ((const address_t *)addresses)->segment_settings == ucx->address->segment_settings;
}

static const tutti_transport_t *transport(void *state)
{
    return &((ucx_job_t *)state)->transport;
}

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    ucx_services = services;
    worker_capture_log();
    return true;
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "ucx",
    .summary = "host memory, for any ranks, over UCX",
    .load = load,
    .job_open = job_open,
    .job_connect = job_connect,
    .transport = transport,
    .progress = progress,
    .arm = arm,
    .delivered = delivered,
    .job_close = job_close,
};
