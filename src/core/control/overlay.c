#include "core/control/overlay.h"

#include <errno.h>
#include <linux/sockios.h>
#include <math.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "utils/text.h"

#define MAX_FRAME_BYTES ((size_t)1 << 30)
/* For one address among several; long enough for a few lost packets. */
#define CONNECT_SECONDS 8.0
/* At start-up, a first round gives each of several addresses only this long, so that a dead one
 * delays little. */
#define QUICK_CONNECT_SECONDS 0.25
/* Attempts of that round count from 0, and those of the patient one from here. */
enum { PATIENT_ROUND = 1000, NO_OTHER_ATTEMPT = 2 * PATIENT_ROUND };

/* After a link's outgoing connection has broken, its peer's death may still show on the other. */
#define LAST_WORDS_SECONDS 0.5

/* After the memory for polling could not be had. */
#define RETRY_SECONDS 10e-3

#define USUAL_MTU ((size_t)1500)
/* The padding leaves room for these, and so is one packet when it is sent again. */
#define MAX_TCP_OPTIONS ((size_t)40)

static void send_padding(link_t *link)
{
    static const char zeros[16 * KIB];
    size_t bytes = min_size(socket_segment_bytes(link->out_fd), sizeof(zeros));
    link->is_jumbo = bytes > USUAL_MTU;
    link->made_at = clock_seconds();
    if (link->is_jumbo)
        overlay_send(link, FRAME_PADDING, zeros,
                     (bytes - MAX_TCP_OPTIONS) / 8 * 8 - sizeof(frame_t), NULL, 0);
}

/* ---- Making links ---- */

/* The body of the hellos of a link. */
typedef struct {
    uint64_t number;
    double seconds; /* for each address */
    uint8_t is_from_start_up;
} link_request_t;

static link_request_t request_of(const hello_t *hello)
{
    link_request_t request;
    memcpy(&request, hello->body, sizeof(request));
    return request;
}

static void watch_peer(overlay_t *overlay, int fd)
{
    if (socket_watch_peer(fd, overlay->silence_limit) || overlay->lacks_keepalive)
        return;
    overlay->lacks_keepalive = true;
    log_line(&overlay->context->settings.logger, TUTTI_LOG_WARN,
             "TCP's keepalive options are refused (%s), so a host that falls silent may be "
             "noticed only at TUTTI_TIMEOUT",
             text_errno(errno));
}

static void complete_link(overlay_t *overlay, link_t *link, int fd, int out_fd)
{
    link->fd = fd;
    link->out_fd = out_fd;
    watch_peer(overlay, fd);
    watch_peer(overlay, out_fd);
    list_remove(&link->link);
    list_append(&overlay->links, &link->link);
    if (link->origin == LINK_FROM_START_UP && !link->is_local) {
        overlay->interfaces.scope = link->scope ? link->scope : overlay->interfaces.scope;
        send_padding(link);
    }
}

/* Takes over its first connection. Returns it if it needs a second, and else NULL with errno set:
 * to 0 if it is complete. */
static link_t *begin_link(overlay_t *overlay, const hello_t *hello, int fd, link_origin_t origin)
{
    link_t *link = calloc(1, sizeof(*link));
    if (!link) {
        socket_close(&fd);
        errno = ENOMEM;
        return NULL;
    }
    struct sockaddr_in6 address = {0};
    /* If it has broken already, the link finds out by reading. */
    if (getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}) != 0)
        address = (struct sockaddr_in6){0};
    *link = (link_t){.peer = origin == LINK_ACCEPTED ? hello->from : hello->to,
                     .fd = origin == LINK_ACCEPTED ? fd : -1,
                     .out_fd = origin == LINK_ACCEPTED ? -1 : fd,
                     .is_new = true,
                     .is_local = socket_is_local(fd),
                     .origin = request_of(hello).is_from_start_up ? LINK_FROM_START_UP : origin,
                     .number = request_of(hello).number,
                     .ip = ip_of((const struct sockaddr *)&address),
                     .scope = address.sin6_family == AF_INET6 ? address.sin6_scope_id : 0};
    list_append(&overlay->half_links, &link->link);
    if (link->is_local)
        complete_link(overlay, link, fd, fd);
    else
        watch_peer(overlay, fd);
    errno = 0;
    return link->is_local ? NULL : link;
}

static link_t *find_half_link(const overlay_t *overlay, const hello_t *hello, bool was_accepted)
{
    LIST_FOR_EACH (link, &overlay->half_links, link_t, link)
        if (link->peer == (was_accepted ? hello->from : hello->to) &&
            link->number == request_of(hello).number && (link->fd >= 0) == was_accepted)
            return link;
    return NULL;
}

/* Nothing arrives on the first connection before the second is there, except its end. */
static void drop_abandoned_half_links(overlay_t *overlay)
{
    LIST_FOR_EACH (link, &overlay->half_links, link_t, link)
        if (link->fd >= 0 && (recv(link->fd, &(char){0}, 1, MSG_PEEK) >= 0 || errno != EAGAIN))
            overlay_remove(link);
}

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    overlay_t *overlay = arg;
    const context_t *context = overlay->context;
    if (hello->purpose != PURPOSE_JOIN && hello->purpose != PURPOSE_TICKET &&
        (hello->to != context->job.rank || hello->from < 0 ||
         hello->from >= (context->monitor ? MAX_RANKS : context->job.size)))
        *reply = (reply_t){TUTTI_ERR_CONFIG, "another rank answers at that address"};
    else if (overlay->owner.on_hello)
        overlay->owner.on_hello(overlay->owner.arg, hello, reply);
}

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    overlay_t *overlay = arg;
    link_t *half =
        hello->purpose == PURPOSE_LINK_BACK ? find_half_link(overlay, hello, true) : NULL;
    if (hello->purpose == PURPOSE_LINK)
        begin_link(overlay, hello, fd, LINK_ACCEPTED);
    else if (half)
        complete_link(overlay, half, half->fd, fd);
    else if (hello->purpose != PURPOSE_LINK_BACK && overlay->owner.on_accept)
        overlay->owner.on_accept(overlay->owner.arg, hello, fd);
    else
        socket_close(&fd);
}

static bool find_address(const overlay_t *overlay, const process_info_t *info, int attempt,
                         endpoint_t *endpoint)
{
    return info &&
           process_info_endpoint(info, &overlay->own, &overlay->interfaces, attempt, endpoint);
}

static bool try_endpoint(overlay_t *overlay, const endpoint_t *endpoint, const hello_t *hello,
                         int attempt)
{
    double seconds = purpose_is_link(hello->purpose) ? request_of(hello).seconds : CONNECT_SECONDS;
    overlay->handshaker.silence_limit = overlay->silence_limit;
    return handshake_connect(&overlay->handshaker, endpoint, &overlay->key, hello, attempt,
                             clock_seconds() +
                                 (attempt >= PATIENT_ROUND ? seconds : QUICK_CONNECT_SECONDS));
}

static bool try_address(overlay_t *overlay, const process_info_t *info, const hello_t *hello,
                        int attempt)
{
    endpoint_t endpoint;
    if (attempt < PATIENT_ROUND && !find_address(overlay, info, attempt, &endpoint))
        attempt = PATIENT_ROUND;
    if (attempt >= PATIENT_ROUND &&
        !find_address(overlay, info, attempt - PATIENT_ROUND, &endpoint))
        return false;
    return try_endpoint(overlay, &endpoint, hello, attempt);
}

/* Returns 0 or an errno value. */
static int connect_back(overlay_t *overlay, const hello_t *first, int fd)
{
    endpoint_t endpoint = {.length = sizeof(endpoint.storage)};
    if (!socket_is_local(fd) &&
        getpeername(fd, (struct sockaddr *)&endpoint.storage, &endpoint.length) != 0) {
        socket_close(&fd);
        return errno == ENOTCONN ? ECONNRESET : errno;
    }
    link_t *half = begin_link(overlay, first, fd, LINK_CONNECTED);
    if (!half)
        return errno;
    hello_t hello = *first;
    hello.purpose = PURPOSE_LINK_BACK;
    if (try_endpoint(overlay, &endpoint, &hello, NO_OTHER_ATTEMPT))
        return 0;
    overlay_remove(half);
    return ENOMEM;
}

static void on_link_connect(overlay_t *overlay, const hello_t *hello, int attempt, int error,
                            int fd)
{
    link_t *half =
        hello->purpose == PURPOSE_LINK_BACK ? find_half_link(overlay, hello, false) : NULL;
    if (half && error)
        overlay_remove(half);
    else if (half)
        complete_link(overlay, half, fd, half->out_fd);
    else if (!error)
        error = connect_back(overlay, hello, fd);
    else if (error != ECONNABORTED &&
             try_address(overlay, overlay->info_of(overlay->context, hello->to), hello,
                         attempt + 1))
        return;
    if (error)
        overlay->on_unreachable(overlay->owner.arg, hello->to, error);
}

static void on_connect(void *arg, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd)
{
    overlay_t *overlay = arg;
    if (purpose_is_link(hello->purpose)) {
        if (fd < 0 && !error)
            error = overlay->context->monitor && reply->status == TUTTI_ERR_PEER_LOST ? ECONNABORTED
                                                                                      : EACCES;
        on_link_connect(overlay, hello, attempt, error, fd);
    } else if (overlay->owner.on_connect) {
        overlay->owner.on_connect(overlay->owner.arg, hello, attempt, error, reply, fd);
    } else {
        socket_close(&fd);
    }
}

static void address_hello(overlay_t *overlay, hello_t *hello, double seconds)
{
    hello->from = overlay->context->job.rank;
    hello->size = overlay->context->job.size;
    if (hello->purpose != PURPOSE_LINK)
        return;
    link_request_t request;
    memset(&request, 0, sizeof(request)); /* its padding travels too */
    request.number = ++overlay->link_count;
    request.seconds = seconds;
    request.is_from_start_up = !overlay->context->monitor;
    memcpy(hello->body, &request, sizeof(request));
}

bool overlay_open(overlay_t *overlay, const process_info_t *info, hello_t *hello)
{
    address_hello(overlay, hello, CONNECT_SECONDS);
    endpoint_t second;
    bool is_quick = hello->purpose == PURPOSE_LINK && info->machine != overlay->own.machine &&
                    find_address(overlay, info, 1, &second);
    return try_address(overlay, info, hello, is_quick ? 0 : PATIENT_ROUND);
}

bool overlay_connect(overlay_t *overlay, int rank)
{
    return overlay_link(overlay, rank) ||
           handshake_is_connecting(&overlay->handshaker, PURPOSE_LINK, rank) ||
           handshake_is_connecting(&overlay->handshaker, PURPOSE_LINK_BACK, rank) ||
           overlay_open(overlay, peer_info(overlay->context, rank),
                        &(hello_t){.purpose = PURPOSE_LINK, .to = rank});
}

bool overlay_connect_within(overlay_t *overlay, int rank, double seconds)
{
    const process_info_t *info = overlay->info_of(overlay->context, rank);
    const struct ended_link *ended = &overlay->ended_links[rank % ENDED_LINKS];
    hello_t hello = {.purpose = PURPOSE_LINK, .to = rank};
    address_hello(overlay, &hello, seconds);
    if (!info || !info->port || ended->peer != rank || IN6_IS_ADDR_UNSPECIFIED(&ended->ip))
        return try_address(overlay, info, &hello, PATIENT_ROUND);
    endpoint_t endpoint = endpoint_from_ip(&ended->ip, ended->scope, info->port);
    return try_endpoint(overlay, &endpoint, &hello, NO_OTHER_ATTEMPT);
}

/* ---- The overlay ---- */

tutti_status_t overlay_create(context_t *context)
{
    ASSERT(!context->overlay);
    overlay_t *overlay = context->overlay = calloc(1, sizeof(*overlay));
    if (!overlay)
        return error_no_memory();
    overlay->context = context;
    overlay->info_of = peer_info;
    list_init(&overlay->links);
    list_init(&overlay->half_links);
    handshake_init(&overlay->handshaker,
                   (handshake_handler_t){overlay, on_hello, on_accept, on_connect});
    return TUTTI_OK;
}

void overlay_destroy(context_t *context)
{
    if (!context->overlay)
        return;
    overlay_close(context->overlay);
    interfaces_free(&context->overlay->interfaces);
    free(context->overlay);
    context->overlay = NULL;
}

static void close_connections(link_t *link)
{
    if (link->out_fd == link->fd)
        link->out_fd = -1;
    socket_close(&link->out_fd);
    socket_close(&link->fd);
}

/* An orderly close that leaves out the last frames would be taken for a death. If the kernel
 * refuses to reset the connection instead, it is. */
void overlay_remove(link_t *link)
{
    if (link->out.bytes || link->out.failed)
        (void)setsockopt(link->out_fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                         sizeof(struct linger));
    list_remove(&link->link);
    close_connections(link);
    buffer_free(&link->in);
    buffer_free(&link->out);
    free(link);
}

void overlay_abandon(overlay_t *overlay)
{
    handshake_abandon(&overlay->handshaker);
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        close_connections(link);
    LIST_FOR_EACH (link, &overlay->half_links, link_t, link)
        close_connections(link);
}

void overlay_close(overlay_t *overlay)
{
    handshake_close(&overlay->handshaker);
    list_move_to_front(&overlay->links, &overlay->half_links);
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        overlay_remove(link);
    free(overlay->polls);
    overlay->polls = NULL;
    overlay->poll_capacity = 0;
}

link_t *overlay_link(const overlay_t *overlay, int rank)
{
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        if (link->peer == rank)
            return link;
    return NULL;
}

/* ---- Moving bytes ---- */

/* The link ends when reading does, after the peer's last frames. But the kernel reports a silent
 * host only once, and a read would then take it for a peer that hung up. */
static void stop_writing(link_t *link, int error)
{
    if (error && error != EPIPE && error != ECONNRESET && !link->error)
        link->error = error;
    link->out_broke_at = clock_seconds();
    buffer_free(&link->out);
    link->sent = 0;
}

/* Returns how many bytes the socket has taken. */
static size_t transmit(link_t *link, struct iovec *parts, size_t count)
{
    /* The padding must not be merged with what follows, since virtual switches pass merged packets
     * of any size. */
    int flags = MSG_NOSIGNAL | (link->is_jumbo && !link->has_heard ? MSG_EOR : 0);
    ssize_t sent =
        sendmsg(link->out_fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, flags);
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        stop_writing(link, errno);
    return sent < 0 ? 0 : (size_t)sent;
}

static void flush(link_t *link)
{
    if (link->out.bytes == 0)
        return;
    size_t sent = transmit(
        link, &(struct iovec){link->out.data + link->sent, link->out.bytes - link->sent}, 1);
    /* Moving the rest only when it is the smaller part keeps a long backlog linear. */
    link->sent += sent;
    if (2 * link->sent >= link->out.bytes) {
        buffer_drop_front(&link->out, link->sent);
        link->sent = 0;
    }
}

static void fill(link_t *link)
{
    buffer_drop_front(&link->in, link->taken);
    link->taken = 0;
    if (!buffer_reserve(&link->in, 4 * KIB)) {
        link->error = ENOMEM;
        return;
    }
    ssize_t got =
        recv(link->fd, link->in.data + link->in.bytes, link->in.capacity - link->in.bytes - 1, 0);
    link->is_closed = got == 0;
    link->has_heard |= got > 0;
    if (got > 0)
        link->in.bytes += (size_t)got;
    else if (got == 0 || (errno != EAGAIN && errno != EINTR))
        link->error = got == 0 ? ECONNRESET : errno;
    if (link->in.bytes >= sizeof(frame_t) &&
        ((const frame_t *)link->in.data)->bytes > MAX_FRAME_BYTES)
        link->error = EPROTO;
}

void overlay_send(link_t *link, frame_type_t type, const void *head, size_t head_bytes,
                  const void *body, size_t body_bytes)
{
    if (link->out_broke_at > 0 || link->out.failed)
        return;
    frame_t frame = {type, (uint32_t)(head_bytes + body_bytes)};
    struct iovec parts[] = {{&frame, sizeof(frame)},
                            {(void *)head, head_bytes},
                            {(void *)body, body_bytes},
                            {&(uint64_t){0}, -(size_t)frame.bytes % 8}};
    bool has_backlog = link->out.bytes > 0;
    size_t sent = has_backlog ? 0 : transmit(link, parts, COUNT_OF(parts));
    for (size_t i = 0; i < COUNT_OF(parts) && link->out_broke_at == 0; i++) {
        if (sent < parts[i].iov_len)
            buffer_add(&link->out, (const char *)parts[i].iov_base + sent, parts[i].iov_len - sent);
        sent -= min_size(sent, parts[i].iov_len);
    }
    if (link->out.failed)
        link->error = ENOMEM;
    else if (has_backlog)
        flush(link);
}

static size_t end_of(const link_t *link, const frame_t *frame)
{
    return (size_t)((const char *)(frame + 1) - link->in.data) + round_up(frame->bytes, 8);
}

const frame_t *overlay_peek(const link_t *link, const frame_t *previous)
{
    size_t at = previous ? end_of(link, previous) : link->taken;
    if (at + sizeof(frame_t) > link->in.bytes)
        return NULL;
    const frame_t *frame = (const frame_t *)(link->in.data + at);
    return end_of(link, frame) <= link->in.bytes ? frame : NULL;
}

void overlay_take(link_t *link, const frame_t *frame)
{
    ASSERT(frame == overlay_peek(link, NULL));
    link->taken = end_of(link, frame);
}

/* poll counts unused entries against the limit on open files, so they are left out. */
static void poll_used(overlay_t *overlay, size_t count, double deadline, lock_t *lock)
{
    struct pollfd *packed = count ? overlay->polls + count : NULL;
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (overlay->polls[i].fd >= 0)
            packed[used++] = overlay->polls[i];
    if (lock)
        lock_release(lock);
    poll_until(packed, used, deadline);
    if (lock)
        lock_take(lock);
    for (size_t i = 0; i < count; i++)
        if (overlay->polls[i].fd >= 0)
            overlay->polls[i].revents = packed++->revents;
}

/* Fills in two entries, and returns when to look at the link anyway. */
static double prepare_polls(const link_t *link, struct pollfd *polls)
{
    bool watches_out =
        !link->error && link->out_broke_at == 0 && (link->out.bytes || !link->is_local);
    polls[0] = (struct pollfd){link->error ? -1 : link->fd, POLLIN, 0};
    polls[1] = (struct pollfd){watches_out ? link->out_fd : -1, link->out.bytes ? POLLOUT : 0, 0};
    return !link->error && link->out_broke_at > 0 ? link->out_broke_at + LAST_WORDS_SECONDS
                                                  : INFINITY;
}

static void serve_link(overlay_t *overlay, link_t *link, const struct pollfd *polls)
{
    if (polls[0].revents && !link->error)
        fill(link);
    else if (!link->error && link->out_broke_at > 0 &&
             clock_seconds() >= link->out_broke_at + LAST_WORDS_SECONDS)
        link->error = EPIPE;
    if (polls[1].revents & POLLOUT)
        flush(link);
    if (polls[1].revents & ~POLLOUT && link->out_broke_at == 0)
        stop_writing(link, link->is_local ? EPIPE : socket_error(link->out_fd));
    if (link->error && !link->is_local)
        overlay->ended_links[link->peer % ENDED_LINKS] =
            (struct ended_link){link->peer, link->ip, link->scope};
}

static bool make_room_for_polls(overlay_t *overlay, size_t count)
{
    if (count <= overlay->poll_capacity)
        return true;
    struct pollfd *polls = calloc(2 * count, sizeof(*polls));
    if (polls) {
        free(overlay->polls);
        overlay->polls = polls;
        overlay->poll_capacity = count;
    }
    return polls != NULL;
}

bool overlay_poll(overlay_t *overlay, struct pollfd *others, int other_count, double deadline,
                  lock_t *lock)
{
    size_t count = HANDSHAKE_POLL_COUNT + (size_t)other_count;
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        count += 2;
    if (!make_room_for_polls(overlay, count)) {
        poll_used(overlay, 0, min_double(deadline, clock_seconds() + RETRY_SECONDS), lock);
        return false;
    }
    deadline = min_double(deadline, handshake_prepare(&overlay->handshaker, overlay->polls));
    struct pollfd *entry = overlay->polls + HANDSHAKE_POLL_COUNT;
    for (int i = 0; i < other_count; i++)
        *entry++ = (struct pollfd){others[i].fd, others[i].events, 0};
    LIST_FOR_EACH (link, &overlay->links, link_t, link) {
        deadline = min_double(deadline, prepare_polls(link, entry));
        entry += 2;
    }

    poll_used(overlay, count, deadline, lock);

    entry = overlay->polls + HANDSHAKE_POLL_COUNT;
    for (int i = 0; i < other_count; i++)
        others[i].revents = entry++->revents;
    LIST_FOR_EACH (link, &overlay->links, link_t, link) {
        serve_link(overlay, link, entry);
        entry += 2;
    }
    drop_abandoned_half_links(overlay);
    handshake_serve(&overlay->handshaker, overlay->polls);
    return true;
}

double overlay_quiet_seconds(const link_t *link)
{
    struct tcp_info info;
    if (getsockopt(link->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}) != 0)
        return 0;
    return (double)min_size(info.tcpi_last_ack_recv, info.tcpi_last_data_recv) / 1000;
}

bool overlay_has_unsent(const overlay_t *overlay)
{
    LIST_FOR_EACH (link, &overlay->links, link_t, link) {
        int unacknowledged = 0;
        if (link->out.bytes ||
            (!link->is_local && link->out_broke_at == 0 &&
             ioctl(link->out_fd, SIOCOUTQ, &unacknowledged) == 0 && unacknowledged))
            return true;
    }
    return false;
}

/* The end that gives up first may reset the link. */
bool overlay_drops_large_packets(const overlay_t *overlay, const link_t *link)
{
    if (!link->is_jumbo || link->has_heard)
        return false;
    if (link->error)
        return link->error == ETIMEDOUT || overlay_means_no_process(link->error);
    int unacknowledged = 0;
    return clock_seconds() >= link->made_at + overlay->silence_limit &&
           ioctl(link->out_fd, SIOCOUTQ, &unacknowledged) == 0 &&
           (size_t)unacknowledged > USUAL_MTU;
}

bool overlay_means_no_process(int error)
{
    return error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
}
