/* Non-blocking stream sockets over IP and in the abstract Unix namespace. Functions that return a
 * descriptor return -1 with errno set; none raises SIGPIPE or is upset by signals. */
#ifndef UTILS_SOCKET_H
#define UTILS_SOCKET_H

#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <sys/socket.h>

#include "utils/basics.h"

typedef struct {
    struct sockaddr_storage storage;
    socklen_t length;
} endpoint_t;

/* IPv4 addresses are kept in their IPv6-mapped form. */
typedef struct in6_addr ip_t;

/* Ports to listen on. With all zeros the kernel picks one. */
typedef struct {
    int first, last;
    int reserved; /* is for another listener */
} port_range_t;

/* `scope` is the index of the interface on which a link-local IPv6 address counts. */
endpoint_t endpoint_from_ip(const ip_t *ip, unsigned scope, int port);
endpoint_t endpoint_from_name(const char *format, ...) PRINTF_LIKE(1, 2);
ip_t ip_of(const struct sockaddr *address);
bool ip_is_loopback(const ip_t *ip);
bool ip_equal(const ip_t *a, const ip_t *b);

typedef struct {
    char text[INET6_ADDRSTRLEN];
} ip_name_t;

ip_name_t ip_name(const ip_t *ip);

/* This host's, or "unnamed" where a sandbox will not tell. The buffer must be zeros. */
void own_host_name(char *name, size_t capacity);

/* The number of addresses found, or getaddrinfo's error, which is negative. *scope is that of a
 * host such as "fe80::1%eth0", else 0. */
int socket_resolve(const char *host, int flags, ip_t *addresses, int capacity, unsigned *scope);

int socket_listen(const endpoint_t *endpoint);
/* On a free port of the range, or it fails with EADDRINUSE. A NULL `ip` means all addresses. */
int socket_listen_within(const ip_t *ip, unsigned scope, port_range_t ports);
int socket_accept(int listener);
/* The connection may still be under way: wait for POLLOUT, then ask socket_error. A local one fails
 * with EAGAIN while the listener's backlog is full. */
int socket_connect(const endpoint_t *endpoint);
/* The same from a local socket that has the name `own`. */
int socket_connect_as(const endpoint_t *own, const endpoint_t *endpoint);
int socket_error(int fd);
bool socket_is_local(int fd);
bool socket_peer_is_same_user(int fd);
/* Of a local socket: whether the other end has connected with socket_connect_as. */
bool socket_peer_has_name(int fd);
/* This end's address, and its port; or zeros. */
int socket_address(int fd, ip_t *ip);
/* The address that traffic to `peer` would leave from. Nothing is sent. */
bool socket_route(const ip_t *peer, unsigned scope, ip_t *own);
/* The index of the interface that it would leave through; 0 if none, or if `peer` is this host. */
unsigned socket_route_interface(const ip_t *peer);
/* The data that a TCP connection sends in one packet, or 0. */
size_t socket_segment_bytes(int fd);
/* Has the kernel end a connection whose other host is silent for that long. False if
 * the kernel refuses. */
bool socket_watch_peer(int fd, double seconds);
void socket_close(int *fd);

/* For poll: the time until the deadline, rounded up. */
int milliseconds_until(double deadline);
/* poll, for a caller that loops: a failure passes for a short wait in which nothing happened. */
void poll_until(struct pollfd *polls, size_t count, double deadline);
/* For a caller that has polled otherwise, and failed with errno. */
void rest_after_failed_poll(void);

/* These wait until the deadline at most, and return 0 or an errno value. `passed` is a descriptor
 * to send along, or -1; the receiver gets one or -1 if it asks. */
int socket_send(int fd, const void *data, size_t bytes, int passed, double deadline);
int socket_receive(int fd, void *data, size_t bytes, int *passed, double deadline);

#endif
