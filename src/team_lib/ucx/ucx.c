/* The UCX team library. It brings only a transport, over which the core runs plans: the
 * point-to-point layer, on the packets of channel.h and the reads of reads.h.
 *
 * UCX's shared memory is not used: a rank that is killed while it writes to a peer's queue blocks
 * that queue for good. In a job of several hosts, the ranks of each use Tutti's own rings. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "team_lib/ucx/link.h"
#include "team_lib/ucx/reads.h"
#include "team_lib/ucx/setup/complaints.h"
#include "team_lib/ucx/setup/defaults.h"
#include "team_lib/ucx/setup/rdma.h"
#include "team_lib/ucx/setup/reserve.h"
#include "team_lib/ucx/setup/sockets.h"
#include "team_lib/ucx/setup/versions.h"
#include "transport/shm_queue.h"
#include "utils/reason.h"
#include "utils/text.h"

enum { SCORE_PLANS = 10 };

/* Polling the network is a system call, so a spinning rank that expects nothing from it polls only
 * in every so many rounds of progress. */
enum { ROUNDS_PER_IDLE_POLL = 64 };

/* What a rank tells the others. The address of its rails follows. */
typedef struct {
    queue_address_t queue; /* zeros if it has none */
    uint64_t segment_settings;
    uint64_t has_direct;
} address_t;

typedef struct ucx_job {
    const tutti_job_t *job;
    rails_t rails;
    ucx_channel_t channel;
    ucx_reads_t reads;
    shm_queue_t queue;
    bool has_queue, has_neighbours; /* that it reaches through the queue */
    bool is_connected;
    p2p_t *p2p;
    tutti_transport_t transport;
    tutti_wire_t wire;
    buffer_t address;
    uint64_t segment_settings;
    unsigned idle_rounds;
    unsigned seen_lacks;
    struct ucx_job *next_left_open;
} ucx_job_t;

/* ---- Progress ---- */

static void fail_for_lack(const ucx_job_t *ucx, const char *lack)
{
    char problem[sizeof(tutti_reason_t)];
    text_format(problem, sizeof(problem), "UCX cannot go on, since %s", lack);
    ucx_services->fail_job(ucx->job, TUTTI_ERR_SYSTEM, problem);
}

static bool progress(void *state, bool thorough)
{
    ucx_job_t *ucx = state;
    if (!thorough && p2p_is_idle(ucx->p2p) && ucx_channel_is_idle(&ucx->channel) &&
        ucx->idle_rounds++ % ROUNDS_PER_IDLE_POLL)
        return false;
    complaints_log_for(ucx->job);
    bool progressed = ucx_channel_progress(&ucx->channel, thorough);
    if (ucx_reads_are_busy(&ucx->reads))
        progressed |= ucx_reads_progress(&ucx->reads);
    complaints_log_for(NULL);
    const char *lack = complaints_take_fatal_lack(&ucx->seen_lacks);
    if (UNLIKELY(lack))
        fail_for_lack(ucx, lack);
    if (progressed)
        ucx->idle_rounds = 0;
    if (ucx->has_neighbours)
        progressed |= queue_progress(&ucx->queue);
    progressed |= p2p_progress(ucx->p2p);
    return progressed;
}

static bool arm(void *state, int *fd)
{
    ucx_job_t *ucx = state;
    if (ucx->has_queue ? queue_has_work(&ucx->queue) : p2p_has_work(ucx->p2p))
        return false;
    if (ucx_channel_has_work(&ucx->channel) || ucx_reads_are_busy(&ucx->reads))
        return false;
    *fd = ucx->rails.event_fd;
    complaints_log_for(ucx->job);
    bool armed = rails_arm(&ucx->rails, ucx->channel.next_try);
    complaints_log_for(NULL);
    return armed;
}

static bool delivered(void *state)
{
    ucx_job_t *ucx = state;
    if (ucx->has_queue)
        queue_detach_gone_peers(&ucx->queue);
    return ucx_channel_delivered(&ucx->channel);
}

static int awaited_peer(void *state)
{
    const ucx_job_t *ucx = state;
    return ucx_channel_awaited_peer(&ucx->channel);
}

static bool is_near(const tutti_job_t *job, int rank)
{
    return job->localities[rank].host == job->localities[job->rank].host;
}

static bool has_all_from(void *state, int rank, double since)
{
    ucx_job_t *ucx = state;
    return (ucx->has_queue && is_near(ucx->job, rank)) || rank == ucx->job->rank ||
           ucx_channel_stage(&ucx->channel, rank) != RANK_ADDED ||
           ucx_channel_has_all_from(&ucx->channel, rank, since);
}

/* ---- CUDA memory ---- */

static bool has_rdma_to_cuda(const tutti_job_t *job)
{
    return rdma_has_gpudirect() && rdma_has_allowed_ports(job);
}

/* Without RDMA to CUDA memory, UCX has to emulate the reads of windows. */
static bool emulates_reads(const tutti_job_t *job)
{
    return job->cuda_direct == TUTTI_DIRECT_ALWAYS && job->has_network && !has_rdma_to_cuda(job);
}

static bool knows_cuda(ucp_context_h context)
{
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    return ucp_context_query(context, &attributes) == UCS_OK &&
           attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1;
}

static tutti_direct_t find_direct(const ucx_job_t *ucx)
{
    const tutti_job_t *job = ucx->job;
    if (!job->has_network || job->cuda_direct == TUTTI_DIRECT_NEVER || !version_reads() ||
        !knows_cuda(ucx->rails.list[0].worker.context))
        return TUTTI_NOT_DIRECT;
    if (ucx->reads.emulates)
        return TUTTI_DIRECT_BY_COPIES;
    return has_rdma_to_cuda(job) && rails_are_one_sided(&ucx->rails) ? TUTTI_DIRECT_BY_RDMA
                                                                     : TUTTI_NOT_DIRECT;
}

static void warn_unless_direct(const ucx_job_t *ucx)
{
    const tutti_job_t *job = ucx->job;
    if (!ucx->transport.direct && job->cuda_direct == TUTTI_DIRECT_ALWAYS && job->has_network &&
        job->rank == 0)
        ucx_services->log(
            job, TUTTI_LOG_WARN,
            "TUTTI_CUDA_DIRECT=always, but some rank does not have it set or has no "
            "UCX 1.19 or later with CUDA support; CUDA buffers pass through the host");
}

/* ---- The job ---- */

/* Jobs whose UCX could not be closed. They are never advanced again. */
static ucx_job_t *_Atomic left_open;
static _Atomic bool is_unloading; /* UCX's libraries, at the end of the process */

static bool is_tcp(const ucx_job_t *ucx)
{
    return strstr(ucx->wire.carriers, "tcp/") != NULL;
}

static void job_close(void *state)
{
    ucx_job_t *ucx = state;
    complaints_log_for(ucx->job);
    bool can_close =
        !is_unloading && (!ucx->p2p || ucx_channel_disconnect(&ucx->channel, is_tcp(ucx)));
    if (can_close) {
        ucx_reads_close(&ucx->reads);
        rails_close(&ucx->rails);
    }
    complaints_log_for(NULL);
    p2p_destroy(ucx->p2p);
    if (ucx->has_queue)
        queue_close(&ucx->queue);
    if (!can_close) {
        ucx_services->log(ucx->job, TUTTI_LOG_INFO, "UCX stays open, since %s",
                          is_unloading ? "the process is at its end"
                                       : "a peer takes nothing more from it");
        ucx->next_left_open = atomic_exchange(&left_open, ucx);
        return;
    }
    ucx_channel_free(&ucx->channel);
    buffer_free(&ucx->address);
    free(ucx);
}

static bool open_rails(ucx_job_t *ucx, inbox_t inbox, tutti_reason_t *reason)
{
    worker_wishes_t wishes = {0};
    ucx_reads_wish(&wishes, ucx->reads.emulates);
    complaints_log_for(ucx->job);
    bool opened = rails_open(&ucx->rails, ucx->job, wishes, inbox, reason);
    if (opened)
        ucx->transport.direct = find_direct(ucx);
    complaints_log_for(NULL);
    return opened;
}

static ucs_status_t set_up(ucx_job_t *ucx)
{
    const tutti_job_t *job = ucx->job;
    /* A rank that is alone on its host may get company, unless it is alone for lack of a heap. */
    ucx->has_queue = job->has_network && !queue_open(&ucx->queue, ucx_services, job);
    if ((job->has_network && job->host_size > 1 && !ucx->has_queue) ||
        !ucx_channel_add_peer(&ucx->channel, job->rank))
        return UCS_ERR_NO_MEMORY;
    ucx->channel.table.reads = &ucx->reads.table;
    const channel_t *far = &ucx->channel.table;
    ucx->p2p = p2p_create(ucx->has_queue ? &ucx->queue.channel : far, far, job, &ucx->transport);
    if (!ucx->p2p)
        return UCS_ERR_NO_MEMORY;
    ucx->channel.p2p = ucx->queue.p2p = ucx->p2p;
    ucx->segment_settings = defaults_segment_settings();
    address_t own = {ucx->queue.address, ucx->segment_settings,
                     ucx->transport.direct != TUTTI_NOT_DIRECT};
    buffer_add(&ucx->address, &own, sizeof(own));
    ucx->rails.address_offset = sizeof(own);
    return rails_add_address(&ucx->rails, &ucx->address);
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    if (is_unloading)
        return DECLINE(reason, "UCX has been unloaded, at the end of the process");
    ucx_job_t *ucx = *state = calloc(1, sizeof(*ucx));
    if (!ucx)
        return DECLINE(reason, "out of memory");
    ucx->job = job;
    complaints_take_fatal_lack(&ucx->seen_lacks); /* those of earlier jobs */
    ucx->rails.event_fd = ucx->rails.timer_fd = -1;
    ucx->transport =
        (tutti_transport_t){.wire = &ucx->wire, .score = SCORE_PLANS, .may_round = true};
    inbox_t inbox;
    ucx_channel_open(&ucx->channel, job, &ucx->rails, &inbox);
    ucx_reads_open(&ucx->reads, &ucx->channel, emulates_reads(job));
    bool opened = open_rails(ucx, inbox, reason);
    ucs_status_t status = opened ? set_up(ucx) : UCS_OK;
    if (status != UCS_OK)
        text_format(reason->text, sizeof(reason->text), "UCX could not be set up: %s",
                    ucs_status_string(status));
    if (!opened || status != UCS_OK) {
        job_close(ucx);
        return false;
    }
    *address = (struct iovec){ucx->address.data, ucx->address.bytes};
    return true;
}

/* The next rank that is reached through UCX, or else this one. */
static int sample_peer(const ucx_job_t *ucx)
{
    const tutti_job_t *job = ucx->job;
    int first = job->rank + (job->has_network ? job->host_size : 1);
    for (int step = 0; step < job->size; step++) {
        int peer = (first + step) % job->size;
        if (ucx_channel_stage(&ucx->channel, peer) == RANK_ADDED && peer != job->rank &&
            !(job->has_network && is_near(job, peer)))
            return peer;
    }
    return job->rank;
}

/* UCX tells which transports it takes only of an endpoint, so the way to one peer stands for all.
 */
static void survey(ucx_job_t *ucx)
{
    const tutti_job_t *job = ucx->job;
    tutti_wire_t *wire = &ucx->wire;
    int peer = sample_peer(ucx);
    int rails = 0;
    complaints_log_for(job);
    ucp_ep_h endpoint = ucx_channel_endpoint(&ucx->channel, peer, 0);
    for (int rail = 0; rail < ucx->rails.count; rail++) {
        if (rail == 0 || job->rails[rail].is_near)
            link_list_carriers(ucx_channel_endpoint(&ucx->channel, peer, rail), wire->carriers,
                               sizeof(wire->carriers));
        rails += job->rails[rail].is_near;
    }
    const char *obstacle = ucx_reads_obstacle(&ucx->reads, endpoint);
    text_format(wire->large_messages, sizeof(wire->large_messages), "%s%s",
                obstacle ? "copied, because " : "read in place", obstacle ? obstacle : "");
    if (!obstacle)
        ucx_reads_allow_host_memory(&ucx->reads, wire->carriers);
    rdma_check_carriers(job, wire->carriers);
    if (endpoint && !is_tcp(ucx))
        ucx_channel_let_ucx_pack(&ucx->channel);
    ucx->transport.link = link_estimate(job, endpoint, max_int(rails, 1), !obstacle);
    complaints_log_for(NULL);
}

static bool add_peer(void *state, int rank, tutti_reason_t *reason)
{
    ucx_job_t *ucx = state;
    const address_t *address = ucx_services->address(ucx->job, "ucx", rank);
    if (address->segment_settings != ucx->segment_settings)
        return DECLINE(
            reason,
            "UCX_TCP_TX_SEG_SIZE or UCX_TCP_RX_SEG_SIZE differs from rank %d's, which would "
            "crash UCX",
            rank);
    if (!ucx->is_connected && !address->has_direct)
        ucx->transport.direct = TUTTI_NOT_DIRECT;
    if (!ucx_channel_add_peer(&ucx->channel, rank))
        return DECLINE(reason, "out of memory");
    if (!ucx->job->has_network || !is_near(ucx->job, rank))
        return true;
    if (!ucx->has_queue || !address->queue.stamp)
        return DECLINE(reason, "a rank of this host could not reserve shared memory");
    ucx->has_neighbours = true;
    return queue_add_peer(&ucx->queue, rank, &address->queue, reason);
}

static bool job_connect(void *state, tutti_reason_t *reason)
{
    ucx_job_t *ucx = state;
    (void)reason;
    ucx->is_connected = true;
    warn_unless_direct(ucx);
    survey(ucx);
    return true;
}

static bool remove_peer(void *state, int rank)
{
    ucx_job_t *ucx = state;
    complaints_log_for(ucx->job);
    bool is_closed =
        ucx_reads_remove_peer(&ucx->reads, rank) && ucx_channel_remove_peer(&ucx->channel, rank);
    complaints_log_for(NULL);
    if (!is_closed)
        return false;
    if (ucx->has_queue)
        queue_remove_peer(&ucx->queue, rank);
    p2p_remove_peer(ucx->p2p, rank);
    return true;
}

static const tutti_transport_t *transport(void *state)
{
    return &((ucx_job_t *)state)->transport;
}

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    ucx_services = services;
    complaints_capture_log();
    sockets_intercept();
    reserve_intercept();
    return true;
}

/* UCX's own destructors run after this one, and may run before the core's. */
__attribute__((destructor)) static void unload(void)
{
    if (ucx_services)
        ucx_services->leave_jobs();
    is_unloading = true;
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "ucx",
    .summary = "host memory, for any ranks, over UCX",
    .load = load,
    .job_open = job_open,
    .add_peer = add_peer,
    .job_connect = job_connect,
    .remove_peer = remove_peer,
    .transport = transport,
    .progress = progress,
    .arm = arm,
    .delivered = delivered,
    .awaited_peer = awaited_peer,
    .has_all_from = has_all_from,
    .job_close = job_close,
};
