#include "network.h"

#include <math.h>
#include <string.h>

#include "memory.h"

#define LOCAL_HOP 3e-5

typedef enum { PATH_OPEN, PATH_DROPS, PATH_RESETS } path_t;

typedef struct {
    list_t link;
    socket_t ends[2];
} connection_t;

static network_config_t config;
static list_t outages, remote_connections;

static double keepalive_seconds(void)
{
    return config.silence_limit / 4;
}

static path_t path_between(int from, int to)
{
    path_t path = PATH_OPEN;
    LIST_FOR_EACH (outage, &outages, outage_t, link) {
        bool is_forward = (outage->from & host_bit(from)) && (outage->to & host_bit(to));
        bool is_back = (outage->from & host_bit(to)) && (outage->to & host_bit(from));
        if (from != to && path != PATH_DROPS && (is_forward || (is_back && !outage->is_one_way)))
            path = outage->is_firewall ? PATH_RESETS : PATH_DROPS;
    }
    return path;
}

static path_t path_from(const socket_t *socket)
{
    return path_between(socket->owner->host, socket->peer->owner->host);
}

bool network_is_whole(void)
{
    return list_empty(&outages);
}

bool network_is_open(int host, int other_host)
{
    return path_between(host, other_host) == PATH_OPEN &&
           path_between(other_host, host) == PATH_OPEN;
}

/* ---- Packets ---- */

static packet_t *packet_new(socket_t *to, packet_kind_t kind, size_t bytes)
{
    packet_t *packet = own_resize(NULL, sizeof(*packet) + bytes);
    *packet = (packet_t){.to = to, .kind = kind, .bytes = bytes};
    to->waiting_bytes += bytes;
    return packet;
}

static void discard(list_t *packets)
{
    LIST_FOR_EACH (packet, packets, packet_t, link) {
        packet->to->waiting_bytes -= packet->bytes;
        own_free(packet);
    }
    list_init(packets);
}

static void await_arrival(socket_t *socket, double earliest)
{
    if (!socket->is_deaf && !list_empty(&socket->flight) && !socket->arrival.place)
        alarm_set(&socket->arrival,
                  max_double(earliest, LIST_FIRST(&socket->flight, packet_t, link)->arrives_at));
}

static void launch(packet_t *packet)
{
    socket_t *to = packet->to;
    packet->arrives_at = now() + to->delay * random_between(1 / config.spread, config.spread);
    if (config.burst > 0 && !network_is_local(to))
        packet->arrives_at = ceil(packet->arrives_at / config.burst) * config.burst;
    list_append(&to->flight, &packet->link);
    await_arrival(to, 0);
    if (to->peer->is_mute && !to->peer->has_ended && path_from(to->peer) == PATH_RESETS)
        alarm_advance(&to->peer->expiry, now() + to->delay);
}

static void deliver(packet_t *packet)
{
    socket_t *to = packet->to;
    if (to->is_closed || to->has_ended) {
        to->waiting_bytes -= packet->bytes;
        own_free(packet);
        return;
    }
    to->heard_at = now();
    to->has_ended = packet->kind >= PACKET_FIN;
    if (to->has_ended)
        alarm_cancel(&to->expiry);
    to->unread++;
    list_append(&to->owner->inbox, &packet->link);
    to->owner->wake(to->owner);
}

static void on_arrival(alarm_t *alarm)
{
    socket_t *socket = CONTAINER_OF(alarm, socket_t, arrival);
    LIST_FOR_EACH (packet, &socket->flight, packet_t, link) {
        if (packet->arrives_at > now())
            break;
        list_remove(&packet->link);
        if (packet->kind == PACKET_HELLO && socket->is_closed)
            launch(packet_new(socket->peer, PACKET_RESET, 0));
        deliver(packet);
    }
    await_arrival(socket, 0);
}

/* What this end has sent and has not arrived is lost, and a reset follows the rest. */
static void send_reset(socket_t *socket)
{
    alarm_cancel(&socket->peer->arrival);
    if (socket->is_mute || chance(0.5))
        discard(&socket->peer->flight);
    launch(packet_new(socket->peer, PACKET_RESET, 0));
}

void network_send(socket_t *from, packet_kind_t kind, const void *head, size_t head_bytes,
                  const void *body, size_t body_bytes)
{
    if (from->owner->is_gone || from->has_ended)
        return;
    packet_t *packet = packet_new(from->peer, kind, head_bytes + body_bytes);
    if (head_bytes)
        memcpy(packet->data, head, head_bytes);
    if (body_bytes)
        memcpy((char *)packet->data + head_bytes, body, body_bytes);
    if (from->owner->is_stopped)
        list_append(&from->owner->unsent, &packet->link);
    else
        launch(packet);
}

packet_t *network_read(node_t *node)
{
    while (!list_empty(&node->inbox)) {
        packet_t *packet = LIST_FIRST(&node->inbox, packet_t, link);
        list_remove(&packet->link);
        packet->to->waiting_bytes -= packet->bytes;
        packet->to->unread--;
        if (!packet->to->is_closed)
            return packet;
        own_free(packet);
    }
    return NULL;
}

/* ---- Silence ---- */

static double last_heard(const socket_t *socket)
{
    if (socket->is_deaf || socket->has_ended)
        return socket->heard_at;
    return now() - fmod(now() - socket->heard_at, keepalive_seconds());
}

double network_quiet_seconds(const socket_t *socket)
{
    return network_is_local(socket) ? 0 : now() - last_heard(socket);
}

static void on_expiry(alarm_t *alarm)
{
    socket_t *socket = CONTAINER_OF(alarm, socket_t, expiry);
    deliver(
        packet_new(socket, path_from(socket) == PATH_RESETS ? PACKET_RESET : PACKET_TIMEOUT, 0));
    socket->has_ended = true;
    send_reset(socket);
}

/* An end may last up to twice the limit: data that it sends meanwhile gets a limit of its own, and
 * one that is only mute still hears the other's probes. */
static double expiry_time(const socket_t *socket)
{
    if (path_from(socket) == PATH_RESETS)
        return now() + random_between(0, keepalive_seconds());
    double jitter = random_between(0, config.silence_limit / 20);
    double extra = chance(0.5) ? random_between(0, config.silence_limit) : 0;
    return socket->heard_at + socket->patience + jitter + extra;
}

static void follow_path(socket_t *socket)
{
    bool is_deaf = path_from(socket->peer) != PATH_OPEN, is_mute = path_from(socket) != PATH_OPEN;
    if (is_deaf == socket->is_deaf && is_mute == socket->is_mute)
        return;
    double unheard = socket->is_deaf ? now() - socket->heard_at : 0;
    socket->heard_at = socket->is_deaf && !is_deaf ? now() : last_heard(socket);
    socket->is_deaf = is_deaf;
    socket->is_mute = is_mute;
    /* Retransmissions back off. */
    if (is_deaf)
        alarm_cancel(&socket->arrival);
    else
        await_arrival(socket, now() + random_between(0, min_double(unheard, keepalive_seconds())));
    if ((is_deaf || is_mute) && !socket->has_ended)
        alarm_advance(&socket->expiry, expiry_time(socket));
    else
        alarm_cancel(&socket->expiry);
}

static void follow_paths(void)
{
    LIST_FOR_EACH (connection, &remote_connections, connection_t, link) {
        for (int side = 0; side < 2; side++)
            follow_path(&connection->ends[side]);
    }
}

void network_begin_outage(outage_t *outage)
{
    list_append(&outages, &outage->link);
    follow_paths();
}

void network_end_outage(outage_t *outage)
{
    list_remove(&outage->link);
    follow_paths();
}

void network_reset(socket_t *socket)
{
    discard(&socket->flight);
    discard(&socket->peer->flight);
    send_reset(socket);
    send_reset(socket->peer);
}

/* ---- Connections ---- */

socket_t *network_join(node_t *from, node_t *to)
{
    connection_t *connection = run_new(sizeof(*connection));
    double hop = from->host == to->host && !config.is_flat ? LOCAL_HOP : config.hop;
    double delay = hop * random_scale(1 / config.spread, config.spread);
    for (int side = 0; side < 2; side++) {
        socket_t *socket = &connection->ends[side];
        *socket = (socket_t){.owner = side ? to : from,
                             .peer = &connection->ends[!side],
                             .delay = delay,
                             .patience = config.silence_limit,
                             .heard_at = now(),
                             .is_closed = side && to->is_gone,
                             .arrival.ring = on_arrival,
                             .expiry.ring = on_expiry};
        list_init(&socket->flight);
        list_append(&socket->owner->sockets, &socket->link);
    }
    if (from->host != to->host)
        list_append(&remote_connections, &connection->link);
    return connection->ends;
}

socket_t *network_connect(node_t *from, node_t *to, double seconds)
{
    socket_t *socket = network_join(from, to);
    /* A connect needs both directions, so the other end hears of it only once they are open. */
    socket->is_connector = true;
    socket->patience = seconds;
    socket->is_deaf = socket->is_mute = !network_is_open(from->host, to->host);
    socket->peer->is_deaf = socket->peer->is_mute = socket->is_deaf;
    if (socket->is_deaf)
        alarm_set(&socket->expiry, now() + seconds);
    network_send(socket, PACKET_HELLO, NULL, 0, NULL, 0);
    return socket;
}

void network_close(socket_t *socket)
{
    network_send(socket, PACKET_FIN, NULL, 0, NULL, 0);
    socket->is_closed = true;
}

/* ---- Nodes ---- */

void network_begin(const network_config_t *new_config)
{
    config = *new_config;
    list_init(&outages);
    list_init(&remote_connections);
}

void network_add_node(node_t *node, int host, void (*wake)(node_t *node))
{
    *node = (node_t){.host = host, .wake = wake};
    list_init(&node->sockets);
    list_init(&node->inbox);
    list_init(&node->unsent);
}

void network_resume_node(node_t *node)
{
    node->is_stopped = false;
    LIST_FOR_EACH (packet, &node->unsent, packet_t, link) {
        list_remove(&packet->link);
        launch(packet);
    }
    /* The monitor reads one link after the other, whichever has brought its data first. */
    LIST_FOR_EACH (socket, &node->sockets, socket_t, link) {
        int count = socket->unread;
        LIST_FOR_EACH (packet, &node->inbox, packet_t, link)
            if (packet->to == socket && count-- > 0) {
                list_remove(&packet->link);
                list_append(&node->inbox, &packet->link);
            }
    }
}

void network_remove_node(node_t *node)
{
    LIST_FOR_EACH (packet, &node->unsent, packet_t, link)
        packet->to->peer->is_closed &= packet->kind != PACKET_FIN;
    discard(&node->unsent);
    node->is_stopped = false;
    LIST_FOR_EACH (socket, &node->sockets, socket_t, link) {
        if (socket->is_closed || socket->has_ended)
            continue;
        if (socket->unread && !network_is_local(socket)) {
            send_reset(socket);
            socket->is_closed = true;
        } else {
            network_close(socket);
        }
    }
    discard(&node->inbox);
    node->is_gone = true;
}

void network_free_node(node_t *node)
{
    discard(&node->inbox);
    discard(&node->unsent);
    LIST_FOR_EACH (socket, &node->sockets, socket_t, link)
        discard(&socket->flight);
}
