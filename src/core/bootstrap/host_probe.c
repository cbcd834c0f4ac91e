/* Ranks whose process infos suggest one host connect to the local socket of the lowest of them, the
 * leader. Those that get through form a host, and pass their heaps' descriptors round through the
 * leader. A rank that does not is a host of its own. */
#include "core/bootstrap/host_probe.h"

#include <errno.h>
#include <stdlib.h>

#include "memory/host/heap.h"
#include "utils/text.h"

/* How long a link may take to bring the reason why a peer has hung up. */
#define REASON_SECONDS 0.2

typedef struct host_probe {
    int *sockets; /* by rank; -1 for none */
    int *hosts;   /* by rank: the leader of each */
    int heap;
    uint64_t heap_id;
} host_probe_t;

void host_probe_connected(bootstrap_t *boot, int rank, int fd)
{
    if (boot->probe && fd >= 0 && boot->probe->sockets[rank] < 0 && socket_is_local(fd) &&
        socket_peer_is_same_user(fd))
        boot->probe->sockets[rank] = fd;
    else
        socket_close(&fd);
}

/* ---- Finding the hosts ---- */

static int find_leader(const context_t *context, const bool *has_heap)
{
    const process_info_t *own = &context->overlay->own;
    for (int rank = 0; has_heap[context->job.rank] && rank < context->job.rank; rank++) {
        const process_info_t *info = &peer_of(context, rank)->info;
        if (has_heap[rank] && info->machine == own->machine && info->host_id == own->host_id)
            return rank;
    }
    return context->job.rank;
}

static tutti_status_t connect_to_leader(bootstrap_t *boot, int leader)
{
    const context_t *context = boot->context;
    overlay_t *overlay = context->overlay;
    endpoint_t endpoint = process_info_local_endpoint(&peer_of(context, leader)->info);
    hello_t hello = {PURPOSE_SHARE_MEMORY, context->job.rank, leader, .size = context->job.size};
    if (!handshake_connect(&overlay->handshaker, &endpoint, &overlay->key, &hello, 0,
                           boot->deadline))
        return error_no_memory();
    while (handshake_is_connecting(&overlay->handshaker, PURPOSE_SHARE_MEMORY, leader)) {
        tutti_status_t status = bootstrap_wait(boot, boot->deadline);
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

/* `has_heap` has room for every rank. */
static tutti_status_t find_hosts(bootstrap_t *boot, bool *has_heap)
{
    context_t *context = boot->context;
    host_probe_t *probe = boot->probe;
    int error = heap_identity(&probe->heap, &probe->heap_id);
    if (error)
        log_line(&context->settings.logger, TUTTI_LOG_WARN,
                 "this rank cannot share memory and will use the network: %s", text_errno(error));
    tutti_status_t status = bootstrap_allgather(boot, &(bool){!error}, has_heap, sizeof(bool));
    if (status != TUTTI_OK)
        return status;
    int leader = find_leader(context, has_heap);
    if (leader != context->job.rank)
        status = connect_to_leader(boot, leader);
    if (status != TUTTI_OK)
        return status;
    int host = probe->sockets[leader] >= 0 ? leader : context->job.rank;
    return bootstrap_allgather(boot, &host, probe->hosts, sizeof(host));
}

/* ---- Passing the heaps round. These return 0 or an errno value. ---- */

static int receive_heap(const bootstrap_t *boot, int from, int owner)
{
    uint64_t id;
    int fd;
    int error = socket_receive(boot->probe->sockets[from], &id, sizeof(id), &fd, boot->deadline);
    if (error)
        return error;
    if (fd < 0)
        return EPROTO;
    error = heap_attach(id, fd);
    if (!error)
        peer_of(boot->context, owner)->heap = id;
    return error;
}

static int exchange_as_member(const bootstrap_t *boot, int leader)
{
    const host_probe_t *probe = boot->probe;
    int error = socket_send(probe->sockets[leader], &probe->heap_id, sizeof(uint64_t), probe->heap,
                            boot->deadline);
    for (int rank = leader; rank < boot->context->job.size && !error; rank++)
        if (probe->hosts[rank] == leader)
            error = receive_heap(boot, leader, rank);
    return error ? error : socket_send(probe->sockets[leader], "", 1, -1, boot->deadline);
}

/* Waits for the member's receipt, because the kernel limits the descriptors that a user has in
 * flight. */
static int send_heaps(const bootstrap_t *boot, int member)
{
    const host_probe_t *probe = boot->probe;
    const tutti_job_t *job = &boot->context->job;
    int fd = probe->sockets[member];
    int error = 0;
    for (int rank = job->rank; rank < job->size && !error; rank++) {
        uint64_t id = rank == job->rank ? probe->heap_id : peer_of(boot->context, rank)->heap;
        if (probe->hosts[rank] == job->rank)
            error = socket_send(fd, &id, sizeof(id), heap_descriptor(id), boot->deadline);
    }
    return error ? error : socket_receive(fd, &(char){0}, 1, NULL, boot->deadline);
}

/* After an error, *peer is the member that it was with. */
static int exchange_as_leader(const bootstrap_t *boot, int *peer)
{
    const tutti_job_t *job = &boot->context->job;
    int error = 0;
    for (int member = job->rank + 1; member < job->size && !error; member++)
        if (boot->probe->hosts[member] == job->rank) {
            *peer = member;
            error = receive_heap(boot, member, member);
        }
    for (int member = job->rank + 1; member < job->size && !error; member++)
        if (boot->probe->hosts[member] == job->rank) {
            *peer = member;
            error = send_heaps(boot, member);
        }
    return error;
}

static tutti_status_t exchange_heaps(bootstrap_t *boot)
{
    const context_t *context = boot->context;
    int peer = boot->probe->hosts[context->job.rank];
    int error = peer == context->job.rank ? exchange_as_leader(boot, &peer)
                                          : exchange_as_member(boot, peer);
    if (!error)
        return TUTTI_OK;
    if (error == ETIMEDOUT)
        return error_set(TUTTI_ERR_TIMEOUT, "start-up timed out while waiting for %s",
                         peer_name(context, peer).text);
    if (error != ECONNRESET && error != EPIPE)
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

static tutti_status_t probe_hosts(bootstrap_t *boot, host_probe_t *probe, bool *has_heap)
{
    int size = boot->context->job.size;
    for (int rank = 0; rank < size; rank++)
        probe->sockets[rank] = -1;
    boot->probe = probe;
    tutti_status_t status = find_hosts(boot, has_heap);
    if (status == TUTTI_OK) {
        for (int rank = 0; rank < size; rank++)
            peers_set_host(boot->context, rank, probe->hosts[rank]);
        status = exchange_heaps(boot);
    }
    boot->probe = NULL;
    for (int rank = 0; rank < size; rank++)
        socket_close(&probe->sockets[rank]);
    return status;
}

tutti_status_t host_probe_run(bootstrap_t *boot)
{
    size_t size = (size_t)boot->context->job.size;
    host_probe_t probe = {.sockets = calloc(size, sizeof(int)), .hosts = calloc(size, sizeof(int))};
    bool *has_heap = calloc(size, sizeof(bool));
    tutti_status_t status = probe.sockets && probe.hosts && has_heap
                                ? probe_hosts(boot, &probe, has_heap)
                                : error_no_memory();
    free(probe.sockets);
    free(probe.hosts);
    free(has_heap);
    return status;
}
