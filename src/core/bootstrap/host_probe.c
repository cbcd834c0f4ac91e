/* Finds the ranks that share memory, by sharing it. Ranks whose process infos suggest one host call
 * the lowest of them on its local socket; those that get through form a host, and pass their heaps'
 * descriptors round through that leader. A rank that does not is a host of its own. */
#include <errno.h>
#include <stdlib.h>

#include "core/bootstrap/bootstrap.h"
#include "memory/host/heap.h"
#include "utils/text.h"

typedef struct host_probe {
    int *sockets; /* by rank, plus one; 0 for none */
    int heap;
    uint64_t heap_id;
} host_probe_t;

void host_probe_connected(bootstrap_t *boot, int rank, int fd)
{
    if (boot->probe && fd >= 0 && !boot->probe->sockets[rank] && socket_is_local(fd) &&
        socket_peer_is_same_user(fd))
        boot->probe->sockets[rank] = fd + 1;
    else
        socket_close(&fd);
}

static tutti_status_t call_leader(bootstrap_t *boot, const bool *able, int *host)
{
    overlay_t *overlay = boot->overlay;
    int leader = 0;
    while (leader < overlay->rank &&
           !(able[leader] && overlay->infos[leader].machine == overlay->own.machine &&
             overlay->infos[leader].host_id == overlay->own.host_id))
        leader++;
    *host = overlay->rank;
    if (leader == overlay->rank || !able[overlay->rank])
        return TUTTI_OK;
    endpoint_t endpoint = process_info_local_endpoint(&overlay->infos[leader]);
    hello_t hello = {PURPOSE_SHARE_MEMORY, overlay->rank, leader, .size = overlay->size};
    tutti_status_t status =
        handshake_connect(&overlay->handshaker, &endpoint, &overlay->key, &hello, 0, boot->deadline)
            ? TUTTI_OK
            : error_no_memory();
    while (status == TUTTI_OK &&
           handshake_is_connecting(&overlay->handshaker, PURPOSE_SHARE_MEMORY, leader))
        status = bootstrap_wait(boot, boot->deadline);
    if (boot->probe->sockets[leader])
        *host = leader;
    return status;
}

static int receive_heap(const bootstrap_t *boot, int from, uint64_t *id, int *fd)
{
    int error = socket_receive(boot->probe->sockets[from] - 1, id, sizeof(*id), fd, boot->deadline);
    return error || *fd >= 0 ? error : EPROTO;
}

/* Takes over the descriptor. */
static int attach(uint64_t id, int fd, uint64_t *entry)
{
    int error = heap_attach(id, fd);
    *entry = error ? 0 : id;
    return error;
}

static int trade_as_member(const bootstrap_t *boot, const int *hosts, uint64_t *heaps)
{
    const host_probe_t *probe = boot->probe;
    int leader = hosts[boot->overlay->rank];
    int error = socket_send(probe->sockets[leader] - 1, &probe->heap_id, sizeof(uint64_t),
                            probe->heap, boot->deadline);
    for (int rank = leader; rank < boot->overlay->size && !error; rank++) {
        uint64_t id;
        int fd;
        if (hosts[rank] == leader && (error = receive_heap(boot, leader, &id, &fd)) == 0)
            error = attach(id, fd, &heaps[rank]);
    }
    return error ? error : socket_send(probe->sockets[leader] - 1, "", 1, -1, boot->deadline);
}

/* One member at a time, because the kernel limits the descriptors that a user has in flight. */
static int trade_as_leader(const bootstrap_t *boot, const int *hosts, uint64_t *heaps, int *peer)
{
    const host_probe_t *probe = boot->probe;
    int self = boot->overlay->rank;
    int size = boot->overlay->size;
    int error = 0;
    for (int rank = self + 1; rank < size && !error; rank++) {
        uint64_t id;
        int fd;
        if (hosts[rank] == self && (error = receive_heap(boot, *peer = rank, &id, &fd)) == 0)
            error = attach(id, fd, &heaps[rank]);
    }
    for (int member = self + 1; member < size && !error; member++) {
        if (hosts[member] != self)
            continue;
        int fd = probe->sockets[ *peer = member] - 1;
        for (int rank = self; rank < size && !error; rank++) {
            uint64_t id = rank == self ? probe->heap_id : heaps[rank];
            if (hosts[rank] == self)
                error = socket_send(fd, &id, sizeof(id), heap_descriptor(id), boot->deadline);
        }
        char receipt;
        if (!error)
            error = socket_receive(fd, &receipt, 1, NULL, boot->deadline);
    }
    return error;
}

static tutti_status_t trade_heaps(bootstrap_t *boot, const int *hosts, uint64_t *heaps)
{
    overlay_t *overlay = boot->overlay;
    int peer = hosts[overlay->rank];
    int error = peer == overlay->rank ? trade_as_leader(boot, hosts, heaps, &peer)
                                      : trade_as_member(boot, hosts, heaps);
    if (!error)
        return TUTTI_OK;
    if (error == ETIMEDOUT)
        return error_set(TUTTI_ERR_TIMEOUT, "start-up timed out while waiting for %s",
                         overlay_name(overlay, peer).text);
    if (error != ECONNRESET && error != EPIPE)
        return error_system(error, "cannot share memory with %s", overlay_name(overlay, peer).text);
    /* The peer may only have given up over a third rank, and the links will say so. */
    tutti_status_t status = TUTTI_OK;
    for (double until = clock_seconds() + 0.2; status == TUTTI_OK && clock_seconds() < until;)
        status = bootstrap_wait(boot, until);
    return status != TUTTI_OK ? status
                              : error_set(TUTTI_ERR_PEER_LOST, "%s was lost during start-up",
                                          overlay_name(overlay, peer).text);
}

tutti_status_t host_probe_run(bootstrap_t *boot, int *hosts, uint64_t *heaps)
{
    size_t size = (size_t)boot->overlay->size;
    host_probe_t probe = {.sockets = calloc(size, sizeof(int))};
    bool *able = calloc(size, sizeof(bool));
    int error = heap_identity(&probe.heap, &probe.heap_id);
    if (error)
        log_line(&boot->settings->logger, TUTTI_LOG_WARN,
                 "this rank cannot share memory and will use the network: %s", text_errno(error));
    int host;
    boot->probe = &probe;
    tutti_status_t status = probe.sockets && able
                                ? bootstrap_allgather(boot, &(bool){!error}, able, sizeof(bool))
                                : error_no_memory();
    if (status == TUTTI_OK)
        status = call_leader(boot, able, &host);
    if (status == TUTTI_OK)
        status = bootstrap_allgather(boot, &host, hosts, sizeof(host));
    if (status == TUTTI_OK)
        status = trade_heaps(boot, hosts, heaps);
    for (size_t rank = 0; probe.sockets && rank < size; rank++)
        socket_close(&(int){probe.sockets[rank] - 1});
    boot->probe = NULL;
    free(probe.sockets);
    free(able);
    return status;
}
