#include "core/control/overlay.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "utils/text.h"

#define MOST_FRAME_BYTES ((size_t)1 << 30)
/* For one address among several; long enough for a few lost packets. */
#define CONNECT_SECONDS 8.0

static void add_link(mesh_t *mesh, int peer, int fd, bool unproven)
{
    link_t *link = calloc(1, sizeof(*link));
    if (!link) {
        socket_close(&fd);
        return;
    }
    *link = (link_t){.peer = peer, .fd = fd, .fresh = true, .unproven = unproven};
    struct sockaddr_in6 address = {0};
    getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)});
    link->ip = ip_of((const struct sockaddr *)&address);
    link->local = socket_is_local(fd);
    socket_watch_peer(fd, mesh->silence_limit);
    list_append(&mesh->links, &link->link);
}

static void judge(void *arg, const greeting_t *greeting, verdict_t *verdict)
{
    mesh_t *mesh = arg;
    if (greeting->purpose != PURPOSE_JOIN &&
        (greeting->to != mesh->rank || greeting->from < 0 || greeting->from >= mesh->size))
        *verdict = (verdict_t){TUTTI_ERR_CONFIG, "another rank answers at that address"};
    else if (mesh->owner.judge)
        mesh->owner.judge(mesh->owner.arg, greeting, verdict);
}

static void entered(void *arg, const greeting_t *greeting, int fd)
{
    mesh_t *mesh = arg;
    if (greeting->purpose == PURPOSE_LINK)
        add_link(mesh, greeting->from, fd, true);
    else if (mesh->owner.entered)
        mesh->owner.entered(mesh->owner.arg, greeting, fd);
    else
        socket_close(&fd);
}

static bool knock(mesh_t *mesh, const card_t *card, const greeting_t *greeting, int attempt)
{
    endpoint_t endpoint;
    return card_endpoint(card, &mesh->own, &mesh->interfaces, attempt, &endpoint) &&
           door_knock(&mesh->door, &endpoint, &mesh->key, greeting, attempt,
                      clock_seconds() + CONNECT_SECONDS);
}

static void answered(void *arg, const greeting_t *greeting, int attempt, int error,
                     const verdict_t *verdict, int fd)
{
    mesh_t *mesh = arg;
    if (greeting->purpose != PURPOSE_LINK) {
        if (mesh->owner.answered)
            mesh->owner.answered(mesh->owner.arg, greeting, attempt, error, verdict, fd);
        else
            socket_close(&fd);
    } else if (fd >= 0) {
        add_link(mesh, greeting->to, fd, false);
    } else if (!knock(mesh, &mesh->cards[greeting->to], greeting, attempt + 1)) {
        mesh->unreachable(mesh->owner.arg, greeting->to, error ? error : EACCES);
    }
}

void mesh_init(mesh_t *mesh)
{
    memset(mesh, 0, sizeof(*mesh));
    list_init(&mesh->links);
    door_init(&mesh->door, (door_handler_t){mesh, judge, entered, answered});
}

void mesh_remove(link_t *link)
{
    list_remove(&link->link);
    socket_close(&link->fd);
    buffer_free(&link->in);
    buffer_free(&link->out);
    free(link);
}

void mesh_abandon(mesh_t *mesh)
{
    door_abandon(&mesh->door);
    LIST_FOR_EACH (link, &mesh->links, link_t, link)
        socket_close(&link->fd);
}

void mesh_close(mesh_t *mesh)
{
    door_close(&mesh->door);
    LIST_FOR_EACH (link, &mesh->links, link_t, link)
        mesh_remove(link);
    free(mesh->polls);
    mesh->polls = NULL;
    mesh->poll_capacity = 0;
}

bool mesh_knock(mesh_t *mesh, const card_t *card, greeting_t *greeting)
{
    greeting->from = mesh->rank;
    greeting->size = mesh->size;
    return knock(mesh, card, greeting, 0);
}

bool mesh_connect(mesh_t *mesh, int rank)
{
    return mesh_link(mesh, rank) || door_is_knocking(&mesh->door, PURPOSE_LINK, rank) ||
           mesh_knock(mesh, &mesh->cards[rank], &(greeting_t){.purpose = PURPOSE_LINK, .to = rank});
}

bool mesh_reconnect(mesh_t *mesh, const link_t *ended)
{
    endpoint_t endpoint = endpoint_from_ip(&ended->ip, mesh->cards[ended->peer].port);
    greeting_t greeting = {PURPOSE_LINK, mesh->rank, ended->peer, .size = mesh->size};
    return door_knock(&mesh->door, &endpoint, &mesh->key, &greeting, CARD_ADDRESSES + 1,
                      clock_seconds() + CONNECT_SECONDS);
}

link_t *mesh_link(const mesh_t *mesh, int rank)
{
    LIST_FOR_EACH (link, &mesh->links, link_t, link)
        if (link->peer == rank)
            return link;
    return NULL;
}

static void flush(link_t *link)
{
    if (link->out.bytes == 0)
        return;
    ssize_t sent = send(link->fd, link->out.data, link->out.bytes, MSG_NOSIGNAL);
    if (sent >= 0) {
        buffer_drop_front(&link->out, (size_t)sent);
    } else if (errno != EAGAIN && errno != EINTR) {
        /* The link ends when reading does, after what the peer said last. But the kernel reports a
         * silent host only once, and a read would then take it for a peer that hung up. */
        link->error = errno == EPIPE || errno == ECONNRESET ? link->error : errno;
        buffer_free(&link->out);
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
    link->unproven &= got <= 0;
    if (got > 0)
        link->in.bytes += (size_t)got;
    else if (got == 0 || (errno != EAGAIN && errno != EINTR))
        link->error = got == 0 ? ECONNRESET : errno;
    if (link->in.bytes >= sizeof(frame_t) &&
        ((const frame_t *)link->in.data)->bytes > MOST_FRAME_BYTES)
        link->error = EPROTO;
}

void mesh_send(link_t *link, frame_type_t type, const void *head, size_t head_bytes,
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

const frame_t *mesh_peek(const link_t *link, const frame_t *previous)
{
    size_t at = previous ? end_of(link, previous) : link->taken;
    if (at + sizeof(frame_t) > link->in.bytes)
        return NULL;
    const frame_t *frame = (const frame_t *)(link->in.data + at);
    return end_of(link, frame) <= link->in.bytes ? frame : NULL;
}

void mesh_take(link_t *link, const frame_t *frame)
{
    link->taken = end_of(link, frame);
}

/* poll counts unused entries against the limit on open files, so they are left out. */
static void poll_used(mesh_t *mesh, size_t count, double deadline, pthread_mutex_t *lock)
{
    struct pollfd *packed = mesh->polls + count;
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (mesh->polls[i].fd >= 0)
            packed[used++] = mesh->polls[i];
    if (lock)
        pthread_mutex_unlock(lock);
    poll(packed, used, milliseconds_until(deadline));
    if (lock)
        pthread_mutex_lock(lock);
    for (size_t i = 0; i < count; i++)
        if (mesh->polls[i].fd >= 0)
            mesh->polls[i].revents = packed++->revents;
}

void mesh_poll(mesh_t *mesh, struct pollfd *others, int other_count, double deadline,
               pthread_mutex_t *lock)
{
    size_t count = DOOR_POLL_COUNT + (size_t)other_count;
    LIST_FOR_EACH (link, &mesh->links, link_t, link)
        count++;
    if (count > mesh->poll_capacity) {
        free(mesh->polls);
        mesh->polls = calloc(2 * count, sizeof(*mesh->polls));
        mesh->poll_capacity = mesh->polls ? count : 0;
        if (!mesh->polls)
            return;
    }
    deadline = min_double(deadline, door_prepare(&mesh->door, mesh->polls));
    struct pollfd *entry = mesh->polls + DOOR_POLL_COUNT;
    for (int i = 0; i < other_count; i++)
        *entry++ = (struct pollfd){others[i].fd, others[i].events, 0};
    LIST_FOR_EACH (link, &mesh->links, link_t, link)
        *entry++ = (struct pollfd){link->error ? -1 : link->fd,
                                   link->out.bytes ? POLLIN | POLLOUT : POLLIN, 0};

    poll_used(mesh, count, deadline, lock);

    entry = mesh->polls + DOOR_POLL_COUNT;
    for (int i = 0; i < other_count; i++)
        others[i].revents = entry++->revents;
    LIST_FOR_EACH (link, &mesh->links, link_t, link) {
        short events = entry++->revents;
        if (events & ~POLLOUT && !link->error)
            fill(link);
        if (events & POLLOUT && !link->error)
            flush(link);
    }
    door_serve(&mesh->door, mesh->polls);
}

rank_name_t mesh_name(const mesh_t *mesh, int rank)
{
    rank_name_t name;
    text_format(name.text, sizeof(name.text), "rank %d", rank);
    if (mesh->cards)
        text_append(name.text, sizeof(name.text), " (host %.63s, pid %d)",
                    mesh->cards[rank].host_name, mesh->cards[rank].pid);
    return name;
}
