#include "core/bootstrap/rail_probe.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The delay that a dead link costs. It is far above a round trip, and the ranks' skew. */
#define PROBE_SECONDS 0.6
#define MAX_PACKET_BYTES (16 * KIB)

typedef struct {
    ip_t ip;
    int32_t port; /* 0 if it could not listen */
} listening_t;

typedef struct {
    int listener, incoming, outgoing;
    uint64_t token, received;
    size_t received_bytes;
    bool has_passed;
} probe_t;

/* The ranks below the first one of another machine lie in every ring, so each ring that reaches a
 * machine also enters and leaves it. */
static int ring_step(const context_t *context)
{
    for (int rank = 1; rank < context->job.size; rank++)
        if (peer_of(context, rank)->machine != peer_of(context, 0)->machine)
            return rank;
    return 1;
}

static void send_token(probe_t *probe)
{
    char packet[MAX_PACKET_BYTES] = {0};
    memcpy(packet, &probe->token, sizeof(probe->token));
    size_t bytes = min_size(socket_segment_bytes(probe->outgoing), sizeof(packet));
    /* A token that cannot be sent fails the probe at the other end. */
    if (socket_error(probe->outgoing) == 0)
        socket_send(probe->outgoing, packet, max_size(bytes, sizeof(probe->token)), -1, 0);
    socket_close(&probe->outgoing);
}

/* A newer connection replaces one that has not brought the token, which may be a stranger's. */
static void accept_sender(probe_t *probe)
{
    int fd = socket_accept(probe->listener);
    if (fd < 0 || probe->received == probe->token) {
        socket_close(&fd);
        return;
    }
    socket_close(&probe->incoming);
    probe->incoming = fd;
    probe->received = probe->received_bytes = 0;
}

static void receive_token(probe_t *probe)
{
    char packet[MAX_PACKET_BYTES];
    ssize_t got;
    while ((got = recv(probe->incoming, packet, sizeof(packet), 0)) > 0 &&
           probe->received_bytes <= sizeof(packet)) {
        size_t at = min_size(probe->received_bytes, sizeof(probe->received));
        memcpy((char *)&probe->received + at, packet,
               min_size(sizeof(probe->received) - at, (size_t)got));
        probe->received_bytes += (size_t)got;
    }
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    probe->has_passed = got == 0 && probe->received == probe->token;
    socket_close(&probe->incoming);
    if (probe->has_passed)
        socket_close(&probe->listener);
}

/* Returns whether there is more to wait for. */
static bool serve_probes(overlay_t *overlay, probe_t *probes, int count, double deadline)
{
    struct pollfd polls[3 * MAX_PROBES];
    for (int i = 0; i < count; i++) {
        polls[3 * i] = (struct pollfd){probes[i].outgoing, POLLOUT, 0};
        polls[3 * i + 1] = (struct pollfd){probes[i].listener, POLLIN, 0};
        polls[3 * i + 2] = (struct pollfd){probes[i].incoming, POLLIN, 0};
    }
    overlay_poll(overlay, polls, 3 * count, deadline, NULL);
    bool is_waiting = false;
    for (int i = 0; i < count; i++) {
        if (polls[3 * i].revents)
            send_token(&probes[i]);
        if (polls[3 * i + 1].revents)
            accept_sender(&probes[i]);
        if (probes[i].incoming >= 0)
            receive_token(&probes[i]);
        is_waiting |= probes[i].outgoing >= 0 || probes[i].listener >= 0;
    }
    return is_waiting && clock_seconds() < deadline;
}

static int connect_probe(const own_address_t *own, const listening_t *next, bool checks_route)
{
    if (!next->port || (checks_route && socket_route_interface(&next->ip) != own->index))
        return -1;
    endpoint_t endpoint = endpoint_from_ip(&next->ip, 0, next->port);
    return socket_connect(&endpoint);
}

tutti_status_t rail_probe_run(bootstrap_t *boot, const own_address_t *const *own, int count,
                              bool checks_routes, uint32_t *passed)
{
    const context_t *context = boot->context;
    ASSERT(count > 0 && count <= MAX_PROBES);
    listening_t *all = calloc((size_t)context->job.size * (size_t)count, sizeof(*all));
    if (!all)
        return error_no_memory();
    probe_t probes[MAX_PROBES];
    listening_t mine[MAX_PROBES] = {0};
    for (int i = 0; i < count; i++) {
        probes[i] = (probe_t){
            .listener = socket_listen_within(&own[i]->ip, 0, setting_ports(&context->settings)),
            .incoming = -1,
            .outgoing = -1,
            .token = hash_mix(context->id, (uint64_t)i) | 1};
        if (probes[i].listener >= 0)
            mine[i].port = socket_address(probes[i].listener, &mine[i].ip);
    }
    tutti_status_t status = bootstrap_allgather(boot, mine, all, (size_t)count * sizeof(*mine));
    int next = (context->job.rank + ring_step(context)) % context->job.size;
    checks_routes &= peer_of(context, next)->machine != context->overlay->own.machine;
    for (int i = 0; status == TUTTI_OK && i < count; i++)
        probes[i].outgoing = connect_probe(own[i], &all[next * count + i], checks_routes);
    free(all);
    double deadline = clock_seconds() + PROBE_SECONDS;
    for (bool waits = status == TUTTI_OK; waits;)
        waits = serve_probes(context->overlay, probes, count, deadline);
    *passed = 0;
    for (int i = 0; i < count; i++) {
        *passed |= (uint32_t)probes[i].has_passed << i;
        socket_close(&probes[i].listener);
        socket_close(&probes[i].incoming);
        socket_close(&probes[i].outgoing);
    }
    return status;
}
