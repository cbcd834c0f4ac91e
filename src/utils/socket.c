#include "utils/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/rtnetlink.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "utils/standard_streams.h"

endpoint_t endpoint_from_ip(const ip_t *ip, unsigned scope, int port)
{
    endpoint_t endpoint = {0};
    if (IN6_IS_ADDR_V4MAPPED(ip)) {
        struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
        memcpy(&address.sin_addr, &ip->s6_addr[12], 4);
        memcpy(&endpoint.storage, &address, endpoint.length = sizeof(address));
    } else {
        struct sockaddr_in6 address = {.sin6_family = AF_INET6,
                                       .sin6_port = htons((uint16_t)port),
                                       .sin6_addr = *ip,
                                       .sin6_scope_id = IN6_IS_ADDR_LINKLOCAL(ip) ? scope : 0};
        memcpy(&endpoint.storage, &address, endpoint.length = sizeof(address));
    }
    return endpoint;
}

endpoint_t endpoint_from_name(const char *format, ...)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, format, arguments);
    va_end(arguments);
    endpoint_t endpoint = {.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 +
                                                 strlen(address.sun_path + 1))};
    memcpy(&endpoint.storage, &address, sizeof(address));
    return endpoint;
}

ip_t ip_of(const struct sockaddr *address)
{
    ip_t ip = {0};
    if (address->sa_family == AF_INET6) {
        memcpy(&ip, (const char *)address + offsetof(struct sockaddr_in6, sin6_addr), sizeof(ip));
    } else if (address->sa_family == AF_INET) {
        ip.s6_addr[10] = ip.s6_addr[11] = 0xff;
        memcpy(&ip.s6_addr[12], (const char *)address + offsetof(struct sockaddr_in, sin_addr), 4);
    }
    return ip;
}

bool ip_is_loopback(const ip_t *ip)
{
    return IN6_IS_ADDR_LOOPBACK(ip) || (IN6_IS_ADDR_V4MAPPED(ip) && ip->s6_addr[12] == 127);
}

bool ip_equal(const ip_t *a, const ip_t *b)
{
    return IN6_ARE_ADDR_EQUAL(a, b);
}

ip_name_t ip_name(const ip_t *ip)
{
    ip_name_t name = {""};
    bool is_v4 = IN6_IS_ADDR_V4MAPPED(ip);
    inet_ntop(is_v4 ? AF_INET : AF_INET6, &ip->s6_addr[is_v4 ? 12 : 0], name.text,
              sizeof(name.text));
    return name;
}

/* A name that is too long fails too, but has been cut to fit. */
void own_host_name(char *name, size_t capacity)
{
    if (gethostname(name, capacity - 1) != 0 && !*name)
        snprintf(name, capacity, "unnamed");
}

static bool set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof(value)) == 0;
}

static int get_option(int fd, int name)
{
    int value = 0;
    socklen_t length = sizeof(value);
    return getsockopt(fd, SOL_SOCKET, name, &value, &length) == 0 ? value : errno;
}

static int open_socket(int family, int type, int protocol)
{
    hold_standard_streams();
    return socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, protocol);
}

/* Without the options, small frames are slower, and a port that was just used counts as taken. */
static int open_stream(const endpoint_t *endpoint)
{
    int family = endpoint->storage.ss_family;
    int fd = open_socket(family, SOCK_STREAM, 0);
    if (fd >= 0 && family != AF_UNIX) {
        (void)set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        (void)set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    }
    return fd;
}

void socket_close(int *fd)
{
    int error = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = error;
}

int socket_resolve(const char *host, int flags, ip_t *addresses, int capacity, unsigned *scope)
{
    *scope = 0;
    struct addrinfo *found;
    int error = getaddrinfo(
        host, NULL, &(struct addrinfo){.ai_flags = flags, .ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return -abs(error);
    int count = 0;
    for (const struct addrinfo *one = found; one && count < capacity; one = one->ai_next)
        addresses[count++] = ip_of(one->ai_addr);
    if (count > 0 && found->ai_family == AF_INET6)
        memcpy(scope, (char *)found->ai_addr + offsetof(struct sockaddr_in6, sin6_scope_id),
               sizeof(*scope));
    freeaddrinfo(found);
    return count;
}

int socket_listen(const endpoint_t *endpoint)
{
    int fd = open_stream(endpoint);
    ip_t ip = ip_of((const struct sockaddr *)&endpoint->storage);
    if (fd >= 0 && endpoint->storage.ss_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&ip) &&
        !set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0))
        socket_close(&fd);
    if (fd >= 0 && (bind(fd, (const struct sockaddr *)&endpoint->storage, endpoint->length) != 0 ||
                    listen(fd, SOMAXCONN) != 0))
        socket_close(&fd);
    return fd;
}

static int listen_on_port(const ip_t *ip, unsigned scope, int port)
{
    endpoint_t endpoint = endpoint_from_ip(ip ? ip : &in6addr_any, scope, port);
    int fd = socket_listen(&endpoint);
    if (fd >= 0 || ip || errno == EADDRINUSE)
        return fd;
    ip_t any = ip_of((const struct sockaddr *)&(struct sockaddr_in){.sin_family = AF_INET});
    endpoint = endpoint_from_ip(&any, 0, port);
    return socket_listen(&endpoint);
}

/* Two processes that try one port at the same moment can both be refused, hence the second round.
 * Each starts at a place of its own. */
int socket_listen_within(const ip_t *ip, unsigned scope, port_range_t ports)
{
    int count = ports.last - ports.first + 1;
    int start = (int)(hash_mix(0, (uint64_t)gettid()) % (uint64_t)count);
    for (int tried = 0; tried < 2 * count; tried++) {
        int port = ports.first + (start + tried) % count;
        if (port && port == ports.reserved)
            continue;
        int fd = listen_on_port(ip, scope, port);
        if (fd >= 0 || errno != EADDRINUSE)
            return fd;
    }
    errno = EADDRINUSE;
    return -1;
}

int socket_accept(int listener)
{
    hold_standard_streams();
    return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

int socket_connect(const endpoint_t *endpoint)
{
    return socket_connect_as(NULL, endpoint);
}

int socket_connect_as(const endpoint_t *own, const endpoint_t *endpoint)
{
    int fd = open_stream(endpoint);
    if (fd >= 0 && own && bind(fd, (const struct sockaddr *)&own->storage, own->length) != 0)
        socket_close(&fd);
    if (fd >= 0 &&
        connect(fd, (const struct sockaddr *)&endpoint->storage, endpoint->length) != 0 &&
        errno != EINPROGRESS)
        socket_close(&fd);
    return fd;
}

int socket_error(int fd)
{
    /* With nobody listening on a local port, TCP can connect a socket to itself. */
    endpoint_t own = {.length = sizeof(own.storage)};
    endpoint_t peer = own;
    int error = get_option(fd, SO_ERROR);
    if (!error && getsockname(fd, (struct sockaddr *)&own.storage, &own.length) == 0 &&
        getpeername(fd, (struct sockaddr *)&peer.storage, &peer.length) == 0 &&
        own.length == peer.length &&
        memcmp((char *)&own.storage, (char *)&peer.storage, own.length) == 0)
        return ECONNREFUSED;
    return error;
}

bool socket_is_local(int fd)
{
    return get_option(fd, SO_DOMAIN) == AF_UNIX;
}

bool socket_peer_is_same_user(int fd)
{
    struct ucred peer;
    socklen_t length = sizeof(peer);
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

bool socket_peer_has_name(int fd)
{
    endpoint_t peer = {.length = sizeof(peer.storage)};
    return getpeername(fd, (struct sockaddr *)&peer.storage, &peer.length) == 0 &&
           peer.length > offsetof(struct sockaddr_un, sun_path) + 1;
}

int socket_address(int fd, ip_t *ip)
{
    struct sockaddr_in6 address = {0}; /* both families keep the port in the same place */
    socklen_t length = sizeof(address);
    if (getsockname(fd, (struct sockaddr *)&address, &length) != 0)
        address = (struct sockaddr_in6){0};
    *ip = ip_of((struct sockaddr *)&address);
    return address.sin6_family == AF_UNIX ? 0 : ntohs(address.sin6_port);
}

bool socket_route(const ip_t *peer, unsigned scope, ip_t *own)
{
    endpoint_t endpoint = endpoint_from_ip(peer, scope, 9);
    int fd = open_socket(endpoint.storage.ss_family, SOCK_DGRAM, 0);
    bool routed = fd >= 0 &&
                  connect(fd, (struct sockaddr *)&endpoint.storage, endpoint.length) == 0 &&
                  socket_address(fd, own);
    socket_close(&fd);
    return routed;
}

typedef struct {
    struct nlmsghdr header;
    struct rtmsg route;
    struct rtattr attributes[256];
} route_message_t;

static unsigned interface_of_route(const route_message_t *reply, ssize_t bytes)
{
    bytes -= (ssize_t)offsetof(route_message_t, attributes);
    if (bytes < 0 || reply->header.nlmsg_type != RTM_NEWROUTE ||
        reply->route.rtm_type != RTN_UNICAST)
        return 0;
    unsigned index = 0;
    size_t count = (size_t)bytes / sizeof(struct rtattr);
    for (size_t at = 0; at + 1 < count && reply->attributes[at].rta_len > 0;
         at += divide_up(reply->attributes[at].rta_len, sizeof(struct rtattr)))
        if (reply->attributes[at].rta_type == RTA_OIF)
            memcpy(&index, &reply->attributes[at + 1], sizeof(index));
    return index;
}

unsigned socket_route_interface(const ip_t *peer)
{
    size_t length = IN6_IS_ADDR_V4MAPPED(peer) ? 4 : 16;
    route_message_t message = {
        .header = {.nlmsg_len = (uint32_t)NLMSG_LENGTH(sizeof(struct rtmsg) + RTA_LENGTH(length)),
                   .nlmsg_type = RTM_GETROUTE,
                   .nlmsg_flags = NLM_F_REQUEST},
        .route = {.rtm_family = length == 4 ? AF_INET : AF_INET6,
                  .rtm_dst_len = (unsigned char)(8 * length)},
        .attributes = {{(unsigned short)RTA_LENGTH(length), RTA_DST}}};
    memcpy(&message.attributes[1], &peer->s6_addr[16 - length], length);
    int fd = open_socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    ssize_t got = fd >= 0 && send(fd, &message, message.header.nlmsg_len, 0) > 0
                      ? recv(fd, &message, sizeof(message), 0)
                      : -1;
    socket_close(&fd);
    return interface_of_route(&message, got);
}

size_t socket_segment_bytes(int fd)
{
    int bytes = 0;
    if (getsockopt(fd, IPPROTO_TCP, TCP_MAXSEG, &bytes, &(socklen_t){sizeof(bytes)}) != 0)
        return 0;
    return (size_t)bytes;
}

bool socket_watch_peer(int fd, double seconds)
{
    return socket_is_local(fd) ||
           (set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1) &&
            set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, (int)max_double(seconds / 4, 1)) &&
            set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1) &&
            set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)(seconds * 1000)));
}

int milliseconds_until(double deadline)
{
    double left = deadline - clock_seconds();
    return left <= 0 ? 0 : (int)(min_double(left, 3600) * 1000) + 1;
}

void rest_after_failed_poll(void)
{
    enum { REST_MICROSECONDS = 1000 };
    if (errno != EINTR)
        usleep(REST_MICROSECONDS);
}

void poll_until(struct pollfd *polls, size_t count, double deadline)
{
    if (poll(polls, count, milliseconds_until(deadline)) >= 0)
        return;
    rest_after_failed_poll();
    for (size_t i = 0; i < count; i++)
        polls[i].revents = 0;
}

static int wait_after_failure(int fd, short events, double deadline)
{
    if (errno != EAGAIN && errno != EINTR)
        return errno;
    if (clock_seconds() >= deadline)
        return ETIMEDOUT;
    poll_until(&(struct pollfd){fd, events, 0}, 1, deadline);
    return 0;
}

typedef union {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
} control_t;

int socket_send(int fd, const void *data, size_t bytes, int passed, double deadline)
{
    control_t control = {.room = {0}};
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &passed, sizeof(passed));
    int error = 0;
    for (size_t done = 0; done < bytes && !error;) {
        struct iovec rest = {(char *)data + done, bytes - done};
        bool passes = passed >= 0 && done == 0;
        struct msghdr message = {.msg_iov = &rest,
                                 .msg_iovlen = 1,
                                 .msg_control = passes ? &control : NULL,
                                 .msg_controllen = passes ? sizeof(control) : 0};
        ssize_t sent = sendmsg(fd, &message, MSG_NOSIGNAL);
        if (sent >= 0)
            done += (size_t)sent;
        else
            error = wait_after_failure(fd, POLLOUT, deadline);
    }
    return error;
}

int socket_receive(int fd, void *data, size_t bytes, int *passed, double deadline)
{
    int error = 0;
    int received = -1;
    for (size_t done = 0; done < bytes && !error;) {
        control_t control;
        struct iovec rest = {(char *)data + done, bytes - done};
        struct msghdr message = {.msg_iov = &rest,
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = passed && received < 0 ? sizeof(control) : 0};
        if (message.msg_controllen)
            hold_standard_streams();
        ssize_t got = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
        if (got <= 0) {
            error = got == 0 ? ECONNRESET : wait_after_failure(fd, POLLIN, deadline);
            continue;
        }
        done += (size_t)got;
        if (message.msg_controllen && control.header.cmsg_type == SCM_RIGHTS)
            memcpy(&received, CMSG_DATA(&control.header), sizeof(received));
        else if (message.msg_flags & MSG_CTRUNC)
            error = EMFILE;
    }
    if (error)
        socket_close(&received);
    if (passed)
        *passed = received;
    return error;
}
