#include "core/control/overlay.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define MAX_FRAME_BYTES ((size_t)1 << 30)
/* For one address among several; long enough for a few lost packets. */
#define CONNECT_SECONDS 8.0
/* At start-up, a first round gives each of several addresses only this long, so that a dead one
 * delays little. */
#define QUICK_CONNECT_SECONDS 0.25
/* Attempts of that round count from 0, and those of the patient one from here. */
enum { PATIENT_ROUND = 1000, NO_OTHER_ATTEMPT = 2 * PATIENT_ROUND };

#define USUAL_MTU ((size_t)1500)
/* The padding leaves room for these, and so is one packet when it is sent again. */
#define MAX_TCP_OPTIONS ((size_t)40)

static void send_padding(link_t *link)
{
    static const char zeros[16 * KIB];
    size_t bytes = min_size(socket_segment_bytes(link->fd), sizeof(zeros));
    link->is_jumbo = bytes > USUAL_MTU;
    link->made_at = clock_seconds();
    if (link->is_jumbo)
        overlay_send(link, FRAME_PADDING, zeros,
                     (bytes - MAX_TCP_OPTIONS) / 8 * 8 - sizeof(frame_t), NULL, 0);
}

static void add_link(overlay_t *overlay, int peer, int fd, bool is_half_open)
{
    link_t *link = calloc(1, sizeof(*link));
    if (!link) {
        socket_close(&fd);
        return;
    }
    *link = (link_t){.peer = peer, .fd = fd, .is_new = true, .is_half_open = is_half_open};
    struct sockaddr_in6 address = {0};
    getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)});
    link->ip = ip_of((const struct sockaddr *)&address);
    link->scope = address.sin6_family == AF_INET6 ? address.sin6_scope_id : 0;
    link->is_local = socket_is_local(fd);
    if (!overlay->context->monitor && !link->is_local) {
        overlay->interfaces.scope = link->scope ? link->scope : overlay->interfaces.scope;
        send_padding(link);
    }
    socket_watch_peer(fd, overlay->silence_limit);
    list_append(&overlay->links, &link->link);
}

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    overlay_t *overlay = arg;
    if (hello->purpose != PURPOSE_JOIN &&
        (hello->to != overlay->context->job.rank || hello->from < 0 ||
         hello->from >= overlay->context->job.size))
        *reply = (reply_t){TUTTI_ERR_CONFIG, "another rank answers at that address"};
    else if (overlay->owner.on_hello)
        overlay->owner.on_hello(overlay->owner.arg, hello, reply);
}

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    overlay_t *overlay = arg;
    if (hello->purpose == PURPOSE_LINK)
        add_link(overlay, hello->from, fd, true);
    else if (overlay->owner.on_accept)
        overlay->owner.on_accept(overlay->owner.arg, hello, fd);
    else
        socket_close(&fd);
}

static bool find_address(const overlay_t *overlay, const process_info_t *info, int attempt,
                         endpoint_t *endpoint)
{
    return process_info_endpoint(info, &overlay->own, &overlay->interfaces, attempt, endpoint);
}

static bool try_address(overlay_t *overlay, const process_info_t *info, const hello_t *hello,
                        int attempt)
{
    endpoint_t endpoint;
    if (attempt < PATIENT_ROUND && !find_address(overlay, info, attempt, &endpoint))
        attempt = PATIENT_ROUND;
    bool is_patient = attempt >= PATIENT_ROUND;
    if (is_patient && !find_address(overlay, info, attempt - PATIENT_ROUND, &endpoint))
        return false;
    return handshake_connect(&overlay->handshaker, &endpoint, &overlay->key, hello, attempt,
                             clock_seconds() +
                                 (is_patient ? CONNECT_SECONDS : QUICK_CONNECT_SECONDS));
}

static void on_connect(void *arg, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd)
{
    overlay_t *overlay = arg;
    if (hello->purpose != PURPOSE_LINK) {
        if (overlay->owner.on_connect)
            overlay->owner.on_connect(overlay->owner.arg, hello, attempt, error, reply, fd);
        else
            socket_close(&fd);
    } else if (fd >= 0) {
        add_link(overlay, hello->to, fd, false);
    } else if (!try_address(overlay, peer_info(overlay->context, hello->to), hello, attempt + 1)) {
        overlay->on_unreachable(overlay->owner.arg, hello->to, error ? error : EACCES);
    }
}

tutti_status_t overlay_create(context_t *context)
{
    ASSERT(!context->overlay);
    overlay_t *overlay = context->overlay = calloc(1, sizeof(*overlay));
    if (!overlay)
        return error_no_memory();
    overlay->context = context;
    list_init(&overlay->links);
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

void overlay_remove(link_t *link)
{
    list_remove(&link->link);
    socket_close(&link->fd);
    buffer_free(&link->in);
    buffer_free(&link->out);
    free(link);
}

void overlay_abandon(overlay_t *overlay)
{
    handshake_abandon(&overlay->handshaker);
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        socket_close(&link->fd);
}

void overlay_close(overlay_t *overlay)
{
    handshake_close(&overlay->handshaker);
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        overlay_remove(link);
    free(overlay->polls);
    overlay->polls = NULL;
    overlay->poll_capacity = 0;
}

bool overlay_open(overlay_t *overlay, const process_info_t *info, hello_t *hello)
{
    hello->from = overlay->context->job.rank;
    hello->size = overlay->context->job.size;
    endpoint_t second;
    bool is_quick = hello->purpose == PURPOSE_LINK && !overlay->context->monitor &&
                    info->machine != overlay->own.machine &&
                    find_address(overlay, info, 1, &second);
    return try_address(overlay, info, hello, is_quick ? 0 : PATIENT_ROUND);
}

bool overlay_connect(overlay_t *overlay, int rank)
{
    return overlay_link(overlay, rank) ||
           handshake_is_connecting(&overlay->handshaker, PURPOSE_LINK, rank) ||
           overlay_open(overlay, peer_info(overlay->context, rank),
                        &(hello_t){.purpose = PURPOSE_LINK, .to = rank});
}

bool overlay_reconnect(overlay_t *overlay, const link_t *ended)
{
    endpoint_t endpoint =
        endpoint_from_ip(&ended->ip, ended->scope, peer_info(overlay->context, ended->peer)->port);
    hello_t hello = {PURPOSE_LINK, overlay->context->job.rank, ended->peer,
                     .size = overlay->context->job.size};
    return handshake_connect(&overlay->handshaker, &endpoint, &overlay->key, &hello,
                             NO_OTHER_ATTEMPT, clock_seconds() + CONNECT_SECONDS);
}

link_t *overlay_link(const overlay_t *overlay, int rank)
{
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        if (link->peer == rank)
            return link;
    return NULL;
}

static void flush(link_t *link)
{
    if (link->out.bytes == 0)
        return;
    /* The padding must not be merged with what follows, since virtual switches pass merged packets
     * of any size. */
    int flags = MSG_NOSIGNAL | (link->is_jumbo && !link->has_heard ? MSG_EOR : 0);
    ssize_t sent = send(link->fd, link->out.data + link->sent, link->out.bytes - link->sent, flags);
    if (sent >= 0) {
        /* Moving the rest only when it is the smaller part keeps a long backlog linear. */
        link->sent += (size_t)sent;
        if (2 * link->sent >= link->out.bytes) {
            buffer_drop_front(&link->out, link->sent);
            link->sent = 0;
        }
    } else if (errno != EAGAIN && errno != EINTR) {
        /* The link ends when reading does, after the peer's last frames. But the kernel reports a
         * silent host only once, and a read would then take it for a peer that hung up. */
        link->error = errno == EPIPE || errno == ECONNRESET ? link->error : errno;
        buffer_free(&link->out);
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
    link->is_half_open &= got <= 0;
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
    if (link->error)
        return;
    frame_t frame = {type, (uint32_t)(head_bytes + body_bytes)};
    buffer_add(&link->out, &frame, sizeof(frame));
    buffer_add(&link->out, head, head_bytes);
    buffer_add(&link->out, body, body_bytes);
    buffer_add(&link->out, "\0\0\0\0\0\0\0", -(size_t)frame.bytes % 8);
    if (link->out.failed)
        link->error = ENOMEM;
    else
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
    struct pollfd *packed = overlay->polls + count;
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (overlay->polls[i].fd >= 0)
            packed[used++] = overlay->polls[i];
    if (lock)
        lock_release(lock);
    poll(packed, used, milliseconds_until(deadline));
    if (lock)
        lock_take(lock);
    for (size_t i = 0; i < count; i++)
        if (overlay->polls[i].fd >= 0)
            overlay->polls[i].revents = packed++->revents;
}

void overlay_poll(overlay_t *overlay, struct pollfd *others, int other_count, double deadline,
                  lock_t *lock)
{
    size_t count = HANDSHAKE_POLL_COUNT + (size_t)other_count;
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        count++;
    if (count > overlay->poll_capacity) {
        free(overlay->polls);
        overlay->polls = calloc(2 * count, sizeof(*overlay->polls));
        overlay->poll_capacity = overlay->polls ? count : 0;
        if (!overlay->polls)
            return;
    }
    deadline = min_double(deadline, handshake_prepare(&overlay->handshaker, overlay->polls));
    struct pollfd *entry = overlay->polls + HANDSHAKE_POLL_COUNT;
    for (int i = 0; i < other_count; i++)
        *entry++ = (struct pollfd){others[i].fd, others[i].events, 0};
    LIST_FOR_EACH (link, &overlay->links, link_t, link)
        *entry++ = (struct pollfd){link->error ? -1 : link->fd,
                                   link->out.bytes ? POLLIN | POLLOUT : POLLIN, 0};

    poll_used(overlay, count, deadline, lock);

    entry = overlay->polls + HANDSHAKE_POLL_COUNT;
    for (int i = 0; i < other_count; i++)
        others[i].revents = entry++->revents;
    LIST_FOR_EACH (link, &overlay->links, link_t, link) {
        short events = entry++->revents;
        if (events & ~POLLOUT && !link->error)
            fill(link);
        if (events & POLLOUT && !link->error)
            flush(link);
    }
    handshake_serve(&overlay->handshaker, overlay->polls);
}

bool overlay_has_unsent(const overlay_t *overlay)
{
    LIST_FOR_EACH (link, &overlay->links, link_t, link) {
        int unacknowledged = 0;
        if (!link->is_local)
            ioctl(link->fd, SIOCOUTQ, &unacknowledged);
        if (link->out.bytes || unacknowledged)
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
        return link->error == ETIMEDOUT || link->error == ECONNRESET;
    int unacknowledged = 0;
    return clock_seconds() >= link->made_at + overlay->silence_limit &&
           ioctl(link->fd, SIOCOUTQ, &unacknowledged) == 0 && (size_t)unacknowledged > USUAL_MTU;
}

bool overlay_means_no_process(int error)
{
    return error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
}
