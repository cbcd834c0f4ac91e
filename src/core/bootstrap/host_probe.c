/* Ranks whose process infos suggest one host connect to the local socket of the lowest of them, the
 * leader, and hang up. Those that get through form a host. A rank that does not is a host of its
 * own.
 *
 * A host's ranks then connect in a ring, and each heap's descriptor goes round it once, in the
 * order of the ranks. A rank passes it on, attaches the heap and closes the descriptor, so it holds
 * three at most: that one and two sockets. */
#include "core/bootstrap/host_probe.h"

#include <errno.h>
#include <stdlib.h>

#include "memory/host/heap.h"

/* The kernel lets a user have only `ulimit -n` descriptors on their way through sockets. So after
 * this many heaps, the next waits until they have arrived. */
enum { HEAPS_IN_FLIGHT = 32 };

/* A connection to a rank of this host. Both fields are unset, -1 and 0, until its handshake ends.
 */
typedef struct {
    int fd, error;
} local_link_t;

typedef struct host_probe {
    int *hosts;                /* by rank: the leader of each */
    int left_rank, right_rank; /* the neighbours in the ring; heaps come from the left */
    local_link_t left, right;  /* a rank connects to the left, and before that to its leader */
    int heap;
    uint64_t heap_id;
} host_probe_t;

static bool is_settled(const local_link_t *link)
{
    return link->fd >= 0 || link->error;
}

static void settle(local_link_t *link, int fd, int error)
{
    if (link && !is_settled(link)) {
        if (fd >= 0 && socket_is_local(fd) && socket_peer_is_same_user(fd)) {
            link->fd = fd;
            return;
        }
        link->error = error ? error : EACCES;
    }
    socket_close(&fd);
}

void host_probe_on_accept(bootstrap_t *boot, int fd)
{
    settle(boot->probe ? &boot->probe->right : NULL, fd, 0);
}

void host_probe_on_connect(bootstrap_t *boot, int fd, int error)
{
    settle(boot->probe ? &boot->probe->left : NULL, fd, error);
}

static tutti_status_t await_link(bootstrap_t *boot, const local_link_t *link, int rank)
{
    tutti_status_t status = TUTTI_OK;
    while (status == TUTTI_OK && !is_settled(link))
        status = bootstrap_wait(boot, boot->deadline);
    return bootstrap_blame(boot, status, rank);
}

static tutti_status_t connect_left(bootstrap_t *boot, purpose_t purpose, int rank)
{
    const context_t *context = boot->context;
    overlay_t *overlay = context->overlay;
    endpoint_t endpoint = process_info_local_endpoint(peer_info(context, rank));
    hello_t hello = {purpose, context->job.rank, rank, .size = context->job.size};
    boot->probe->left = (local_link_t){.fd = -1};
    if (!handshake_connect(&overlay->handshaker, &endpoint, &overlay->key, &hello, 0,
                           boot->deadline))
        return error_no_memory();
    return await_link(boot, &boot->probe->left, rank);
}

/* ---- Finding the hosts ---- */

static int find_leader(const context_t *context, const bool *has_heap)
{
    const process_info_t *own = &context->overlay->own;
    for (int rank = 0; has_heap[context->job.rank] && rank < context->job.rank; rank++) {
        const process_info_t *info = peer_info(context, rank);
        if (has_heap[rank] && info->machine == own->machine && info->host_id == own->host_id)
            return rank;
    }
    return context->job.rank;
}

static void warn_of_network(const context_t *context, int error)
{
    error_write_system(error, "this rank cannot share memory and will use the network");
    log_line(&context->settings.logger, TUTTI_LOG_WARN, "%s", error_last());
}

/* `has_heap` has room for every rank. */
static tutti_status_t find_hosts(bootstrap_t *boot, bool *has_heap)
{
    context_t *context = boot->context;
    host_probe_t *probe = boot->probe;
    int error = heap_identity(&probe->heap, &probe->heap_id);
    if (error)
        warn_of_network(context, error);
    tutti_status_t status = bootstrap_allgather(boot, &(bool){!error}, has_heap, sizeof(bool));
    if (status != TUTTI_OK)
        return status;
    int leader = find_leader(context, has_heap);
    if (leader != context->job.rank)
        status = connect_left(boot, PURPOSE_PROBE_HOST, leader);
    if (status != TUTTI_OK)
        return status;
    /* Nothing listens if the two only seemed to be of one machine. */
    if (probe->left.error && probe->left.error != ECONNREFUSED)
        warn_of_network(context, probe->left.error);
    int host = probe->left.fd >= 0 ? leader : context->job.rank;
    socket_close(&probe->left.fd);
    return bootstrap_allgather(boot, &host, probe->hosts, sizeof(host));
}

/* ---- Passing the heaps round ---- */

/* For an errno value on the link to `peer`, or 0. */
static tutti_status_t check_link(bootstrap_t *boot, int peer, int error)
{
    const context_t *context = boot->context;
    if (!error)
        return TUTTI_OK;
    if (error == ETIMEDOUT)
        return error_set(TUTTI_ERR_TIMEOUT, "start-up timed out while waiting for %s",
                         peer_name(context, peer).text);
    if (error != ECONNRESET && error != ECONNREFUSED && error != EPIPE)
        return error_system(error, "cannot share memory with %s", peer_name(context, peer).text);
    /* The peer may only have given up over a third rank, and the links will say so. */
    for (double until = clock_seconds() + REASON_SECONDS; clock_seconds() < until;) {
        tutti_status_t status = bootstrap_wait(boot, until);
        if (status != TUTTI_OK)
            return status;
    }
    return error_set(TUTTI_ERR_PEER_LOST, "%s was lost during start-up",
                     peer_name(context, peer).text);
}

/* `fd` is -1 for none. */
static tutti_status_t send_right(bootstrap_t *boot, uint64_t id, int fd)
{
    const host_probe_t *probe = boot->probe;
    return check_link(boot, probe->right_rank,
                      socket_send(probe->right.fd, &id, sizeof(id), fd, boot->deadline));
}

/* `fd` is NULL if none is to come. */
static tutti_status_t receive_left(bootstrap_t *boot, uint64_t *id, int *fd)
{
    const host_probe_t *probe = boot->probe;
    int error = socket_receive(probe->left.fd, id, sizeof(*id), fd, boot->deadline);
    return check_link(boot, probe->left_rank, !error && fd && *fd < 0 ? EPROTO : error);
}

static tutti_status_t pass_heap(bootstrap_t *boot, int owner)
{
    const host_probe_t *probe = boot->probe;
    if (owner == boot->context->job.rank)
        return send_right(boot, probe->heap_id, probe->heap);
    uint64_t id;
    int fd;
    tutti_status_t status = receive_left(boot, &id, &fd);
    if (status == TUTTI_OK && owner != probe->right_rank)
        status = send_right(boot, id, fd);
    if (status == TUTTI_OK)
        status = check_link(boot, owner, heap_attach(id, fd));
    if (status == TUTTI_OK)
        peer_of(boot->context, owner)->heap = id;
    socket_close(&fd);
    return status;
}

/* A message goes from `origin` all the way round. It follows the earlier heaps through every
 * socket, so they have arrived when it is back. */
static tutti_status_t flush_ring(bootstrap_t *boot, int origin)
{
    bool is_origin = origin == boot->context->job.rank;
    tutti_status_t status = is_origin ? send_right(boot, 0, -1) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = receive_left(boot, &(uint64_t){0}, NULL);
    return status == TUTTI_OK && !is_origin ? send_right(boot, 0, -1) : status;
}

/* The next rank of this host in that direction, round and round. */
static int neighbour(const bootstrap_t *boot, int direction)
{
    const tutti_job_t *job = &boot->context->job;
    int rank = job->rank;
    do
        rank = (rank + direction + job->size) % job->size;
    while (boot->probe->hosts[rank] != boot->probe->hosts[job->rank]);
    return rank;
}

static tutti_status_t connect_ring(bootstrap_t *boot)
{
    host_probe_t *probe = boot->probe;
    probe->left_rank = neighbour(boot, -1);
    probe->right_rank = neighbour(boot, 1);
    tutti_status_t status = connect_left(boot, PURPOSE_SHARE_MEMORY, probe->left_rank);
    if (status == TUTTI_OK)
        status = check_link(boot, probe->left_rank, probe->left.error);
    if (status == TUTTI_OK)
        status = await_link(boot, &probe->right, probe->right_rank);
    return status == TUTTI_OK ? check_link(boot, probe->right_rank, probe->right.error) : status;
}

static tutti_status_t exchange_heaps(bootstrap_t *boot)
{
    const tutti_job_t *job = &boot->context->job;
    tutti_status_t status = connect_ring(boot);
    for (int owner = 0; owner < job->size && status == TUTTI_OK; owner++) {
        const tutti_locality_t *locality = &job->localities[owner];
        if (locality->host != job->localities[job->rank].host)
            continue;
        if (locality->host_rank > 0 && locality->host_rank % HEAPS_IN_FLIGHT == 0)
            status = flush_ring(boot, owner);
        if (status == TUTTI_OK)
            status = pass_heap(boot, owner);
    }
    return status;
}

static tutti_status_t probe_hosts(bootstrap_t *boot, bool *has_heap)
{
    context_t *context = boot->context;
    tutti_status_t status = find_hosts(boot, has_heap);
    if (status != TUTTI_OK)
        return status;
    for (int rank = 0; rank < context->job.size; rank++)
        peers_set_host(context, rank, boot->probe->hosts[rank]);
    return context->job.host_size > 1 ? exchange_heaps(boot) : TUTTI_OK;
}

tutti_status_t host_probe_run(bootstrap_t *boot)
{
    size_t size = (size_t)boot->context->job.size;
    host_probe_t probe = {.hosts = calloc(size, sizeof(int)), .left.fd = -1, .right.fd = -1};
    bool *has_heap = calloc(size, sizeof(bool));
    boot->probe = &probe;
    tutti_status_t status =
        probe.hosts && has_heap ? probe_hosts(boot, has_heap) : error_no_memory();
    boot->probe = NULL;
    socket_close(&probe.left.fd);
    socket_close(&probe.right.fd);
    free(probe.hosts);
    free(has_heap);
    return status;
}
