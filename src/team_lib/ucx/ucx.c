/* The UCX team library. It brings only a transport, over which the core runs plans: the
 * point-to-point layer on the channel that channel.h describes, and direct.h for CUDA memory.
 *
 * UCX's shared memory is not used: a rank that is killed while it writes to a peer's queue blocks
 * that queue for good. In a job of several hosts, the ranks of each use Tutti's own rings. */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "plan/cost.h"
#include "team_lib/ucx/channel.h"
#include "team_lib/ucx/direct.h"
#include "team_lib/ucx/link.h"
#include "transport/shm_queue.h"
#include "utils/text.h"

enum { SCORE_PLANS = 10 };

/* Polling the network is a system call, so a spinning rank that expects nothing from it polls only
 * in every so many rounds of progress. */
enum { ROUNDS_PER_IDLE_POLL = 64 };

/* What a rank tells the others. */
typedef struct {
    uint64_t queue[2];
    uint64_t segment_settings;
    uint64_t has_direct;
    char worker[];
} address_t;

typedef struct {
    const tutti_job_t *job;
    worker_t worker;
    int event_fd;
    address_t *address;
    ucx_channel_t channel;
    shm_queue_t queue;
    bool has_queue;
    direct_t direct;
    p2p_t *p2p;
    tutti_transport_t transport;
    tutti_wire_t wire;
    tutti_traffic_t traffic;
    unsigned idle_rounds;
} ucx_job_t;

/* ---- Progress ---- */

static bool progress(void *state, bool thorough)
{
    ucx_job_t *ucx = state;
    if (!thorough && p2p_is_idle(ucx->p2p) && ucx_channel_is_idle(&ucx->channel) &&
        ucx->idle_rounds++ % ROUNDS_PER_IDLE_POLL)
        return false;
    bool progressed = ucx_channel_progress(&ucx->channel);
    if (progressed)
        ucx->idle_rounds = 0;
    if (ucx->has_queue)
        progressed |= queue_progress(&ucx->queue);
    progressed |= p2p_progress(ucx->p2p);
    return progressed;
}

static bool arm(void *state, int *fd)
{
    ucx_job_t *ucx = state;
    if (ucx->has_queue ? queue_has_work(&ucx->queue) : p2p_has_work(ucx->p2p))
        return false;
    *fd = ucx->event_fd;
    return ucx_channel_arm(&ucx->channel);
}

static bool delivered(void *state)
{
    ucx_job_t *ucx = state;
    if (ucx->has_queue)
        queue_detach_gone_peers(&ucx->queue);
    return ucx_channel_delivered(&ucx->channel);
}

/* ---- The job ---- */

static void job_close(void *state)
{
    ucx_job_t *ucx = state;
    worker_log_for(ucx->job);
    ucx_channel_disconnect(&ucx->channel);
    worker_close(&ucx->worker);
    close(ucx->event_fd);
    worker_log_for(NULL);
    direct_close(&ucx->direct);
    p2p_destroy(ucx->p2p);
    if (ucx->has_queue)
        queue_close(&ucx->queue);
    ucx_channel_free(&ucx->channel);
    free(ucx->address);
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
    ucs_status_t status = ucp_worker_query(ucx->worker.ucp, &own);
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
    ucp_worker_release_address(ucx->worker.ucp, own.address);
    return ucx->address ? UCS_OK : UCS_ERR_NO_MEMORY;
}

static ucs_status_t set_up(ucx_job_t *ucx, struct iovec *address)
{
    const tutti_job_t *job = ucx->job;
    ucs_status_t status = ucx_channel_open(&ucx->channel, job, ucx->worker.ucp);
    if (status != UCS_OK)
        return status;
    if (job->host_count > 1 && job->host_size > 1) {
        if (queue_open(&ucx->queue, ucx_services, job))
            return UCS_ERR_NO_MEMORY;
        ucx->has_queue = true;
    }
    ucx->transport =
        (tutti_transport_t){.link = cost_network, .score = SCORE_PLANS, .may_round = true};
    const channel_t *far = &ucx->channel.table;
    ucx->p2p = p2p_create(ucx->has_queue ? &ucx->queue.channel : far, far, job, &ucx->transport);
    if (!ucx->p2p)
        return UCS_ERR_NO_MEMORY;
    ucx->channel.p2p = ucx->queue.p2p = ucx->p2p;
    if (direct_is_wanted(job)) {
        ucx->direct = (direct_t){
            .worker = ucx->worker.ucp, .endpoint = ucx_channel_endpoint, .arg = &ucx->channel};
        if (direct_open(&ucx->direct, ucx->worker.context))
            ucx->transport.direct = &ucx->direct.table;
    }
    return make_address(ucx, address);
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    ucx_job_t *ucx = *state = calloc(1, sizeof(*ucx));
    text_format(reason->text, sizeof(reason->text), "out of memory");
    worker_log_for(job);
    worker_wishes_t wishes = {.features = direct_is_wanted(job) ? UCP_FEATURE_AM : 0,
                              .event_fd = epoll_create1(EPOLL_CLOEXEC)};
    bool opened = ucx && worker_open(&ucx->worker, job, &wishes, reason);
    worker_log_for(NULL);
    if (!opened) {
        close(wishes.event_fd);
        free(ucx);
        return false;
    }
    ucx->event_fd = wishes.event_fd;
    ucx->job = job;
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
    ucx->channel.addresses = addresses + offsetof(address_t, worker);
    ucx->channel.stride = stride;
    for (int rank = 0; ucx->transport.direct && rank < ucx->job->size; rank++)
        if (!((const address_t *)(addresses + (size_t)rank * stride))->has_direct)
            ucx->transport.direct = NULL;
    if (!ucx->transport.direct && ucx->job->cuda_direct == TUTTI_DIRECT_ALWAYS &&
        ucx->job->host_count > 1 && ucx->job->rank == 0)
        ucx_services->log(ucx->job, TUTTI_LOG_WARN,
                          "TUTTI_CUDA_DIRECT=always, but some rank does not have it set or has a "
                          "UCX without CUDA support; CUDA buffers pass through the host");
    int peer = (ucx->job->rank + ucx->job->host_size) % ucx->job->size;
    ucp_ep_h endpoint = ucx_channel_endpoint(&ucx->channel, peer);
    ucx->transport.link = link_estimate(ucx->job, endpoint, 1, false);
    ucx->transport.wire = &ucx->wire;
    ucx->transport.traffic = &ucx->traffic;
    link_list_carriers(endpoint, ucx->wire.carriers, sizeof(ucx->wire.carriers));
    text_format(ucx->wire.large_messages, sizeof(ucx->wire.large_messages), "copied");
    text_format(reason->text, sizeof(reason->text), "it cannot map its neighbours' memory");
    if (ucx->has_queue && !queue_connect(&ucx->queue, addresses, stride))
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
