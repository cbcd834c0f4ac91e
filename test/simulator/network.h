/* The hosts' kernels and the wires between them: TCP with keepalives between hosts, and local
 * sockets within one.
 *
 * A connection delivers packets in order. While its path drops them they are held, and sent again
 * once it heals. An end that gets no answer for the silence limit gives up by itself, and resets
 * the other as soon as the path allows. A stopped process reads nothing, but its host answers. */
#ifndef SIMULATOR_NETWORK_H
#define SIMULATOR_NETWORK_H

#include "events.h"
#include "utils/list.h"

typedef enum {
    PACKET_DATA,
    PACKET_HELLO, /* these three are the handshake */
    PACKET_WELCOME,
    PACKET_REJECTION,
    PACKET_FIN, /* after any of these three, nothing more arrives */
    PACKET_RESET,
    PACKET_TIMEOUT
} packet_kind_t;

typedef struct packet {
    list_t link;
    struct socket *to;
    packet_kind_t kind;
    double arrives_at;
    size_t bytes;
    uint64_t data[];
} packet_t;

/* A process, as the network sees it. */
typedef struct node {
    int host;
    bool is_stopped, is_gone;
    void (*wake)(struct node *node); /* it has something to read */
    list_t sockets, inbox;
    list_t unsent; /* what it would have sent next, had it not been stopped */
} node_t;

typedef struct socket {
    node_t *owner;
    struct socket *peer;

    /* The owner's. */
    void *user;
    int number;
    bool has_spoken;

    /* The network's. */
    list_t link, flight; /* packets on their way to this end */
    size_t waiting_bytes;
    int unread;
    double delay, patience, heard_at;
    bool is_connector, is_closed, has_ended, is_deaf, is_mute;
    alarm_t arrival, expiry;
} socket_t;

/* Bit h stands for host h, and the last bit for all further hosts too. */
typedef uint64_t hosts_t;

static inline hosts_t host_bit(int host)
{
    return (hosts_t)1 << min_int(host, 63);
}

typedef struct {
    list_t link;
    hosts_t from, to;
    bool is_one_way;
    bool is_firewall; /* it answers with resets; otherwise packets vanish */
} outage_t;

typedef struct {
    double hop;    /* between hosts, in seconds */
    double spread; /* a connection's delay is within this factor of the hop, and so is a packet's */
    double burst;  /* unless it is 0, packets between hosts arrive only at multiples of this */
    bool is_flat;  /* a hop takes as long within a host */
    double silence_limit;
} network_config_t;

void network_begin(const network_config_t *config);
void network_add_node(node_t *node, int host, void (*wake)(node_t *node));
void network_resume_node(node_t *node);
/* As the kernel does for a process that has ended: a connection between hosts that has unread data
 * is reset, and the others are closed. */
void network_remove_node(node_t *node);
/* At the end of a run. */
void network_free_node(node_t *node);

/* Both return the end that is `from`'s. A connect sends PACKET_HELLO, and is reset if `to` is gone.
 */
socket_t *network_join(node_t *from, node_t *to);
socket_t *network_connect(node_t *from, node_t *to, double seconds);

void network_send(socket_t *from, packet_kind_t kind, const void *head, size_t head_bytes,
                  const void *body, size_t body_bytes);
/* The next packet that has arrived, for own_free; or NULL. */
packet_t *network_read(node_t *node);
void network_close(socket_t *socket);
double network_quiet_seconds(const socket_t *socket);

void network_begin_outage(outage_t *outage);
void network_end_outage(outage_t *outage);
/* Both ends get a reset, and what is on its way is lost. */
void network_reset(socket_t *socket);
bool network_is_whole(void);
/* In both directions. */
bool network_is_open(int host, int other_host);

static inline bool network_is_local(const socket_t *socket)
{
    return socket->owner->host == socket->peer->owner->host;
}

#endif
