/* How control messages travel over the overlay. internal.h lists their kinds.
 *
 * A broadcast is flooded: a rank forwards each one that it has not seen on all its other links, so
 * it gets round dead and stopped ranks. The origin's serial number tells the copies apart. Those of
 * lasting interest are also kept, within a budget, and replayed on each new link.
 *
 * A message to one rank is routed: each hop takes the link that ends closest to the target, and the
 * receiver confirms it with a FRAME_RECEIPT. It is dropped where no link leads closer or has room.
 *
 * Invariants:
 * - A rank handles a broadcast at most once, and never its own.
 * - A rank forwards a broadcast before it handles it, so the message travels ahead of all that it
 *   causes. The agreement relies on this. The exception is a neighbour's own leave message, which
 *   is held until the next tick: when a job ends all ranks leave at once, and none needs it.
 * - A link carries no broadcast before its replay, and so none while start-up still uses it. */
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "core/control/internal.h"

#define KEPT_BYTES (128 * KIB)
#define KEPT_BYTES_PER_RANK ((size_t)256)
/* Routing stops at this much that a neighbour has not confirmed: if a stopped rank's socket filled
 * up, the kernel would end the connection as if its host were gone. */
#define MAX_UNCONFIRMED_BYTES (16 * KIB)

enum { SERIAL_WINDOW = 64 };

static const bool is_kept[CONTROL_KINDS] = {[CONTROL_FAILURE] = true,
                                            [CONTROL_LOSS] = true,
                                            [CONTROL_DEPARTURES] = true,
                                            [CONTROL_LEAVE] = true,
                                            [CONTROL_SHRINK] = true};

typedef struct {
    list_t link;
    hash_link_t failure_link;
    bool is_indexed; /* in monitor->kept_failures */
    bool is_held;    /* not forwarded yet */
    control_message_t message;
} kept_t;

void control_wake(monitor_t *monitor)
{
    eventfd_write(monitor->wake_fd, 1);
}

static void send_on(monitor_t *monitor, link_t *link, const control_message_t *message,
                    const void *payload)
{
    overlay_send(link, FRAME_CONTROL, message, sizeof(*message), payload, message->bytes);
    if (link->out.bytes || link->error)
        control_wake(monitor);
}

/* ---- Broadcasts ---- */

static void forward(monitor_t *monitor, const control_message_t *message, const void *payload,
                    const link_t *from)
{
    LIST_FOR_EACH (link, &monitor->context->overlay->links, link_t, link)
        if (link != from && link->peer != message->origin && !link->is_new)
            send_on(monitor, link, message, payload);
}

const control_message_t *control_find_failure(const monitor_t *monitor, uint64_t team)
{
    hash_link_t *link = hash_table_find(&monitor->kept_failures, hash_mix(0, team));
    return link ? &CONTAINER_OF(link, kept_t, failure_link)->message : NULL;
}

static void drop_oldest(monitor_t *monitor)
{
    size_t budget = KEPT_BYTES + KEPT_BYTES_PER_RANK * (size_t)monitor->context->job.size;
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link) {
        if (monitor->kept_bytes <= budget || kept->is_held)
            return;
        monitor->kept_bytes -= sizeof(*kept) + kept->message.bytes;
        if (kept->is_indexed)
            hash_table_remove(&monitor->kept_failures, &kept->failure_link);
        list_remove(&kept->link);
        free(kept);
    }
}

/* Returns whether the message was kept. */
static bool keep(monitor_t *monitor, const control_message_t *message, const void *payload,
                 bool is_held)
{
    kept_t *kept = is_kept[message->kind] ? malloc(sizeof(*kept) + message->bytes) : NULL;
    if (!kept)
        return false;
    *kept = (kept_t){.is_held = is_held, .message = *message};
    if (message->bytes)
        memcpy(&kept->message + 1, payload, message->bytes);
    list_append(&monitor->kept, &kept->link);
    monitor->kept_bytes += sizeof(*kept) + message->bytes;
    monitor->holds_messages |= is_held;
    kept->is_indexed =
        message->kind == CONTROL_FAILURE && !control_find_failure(monitor, message->team);
    if (kept->is_indexed)
        hash_table_add(&monitor->kept_failures, &kept->failure_link, hash_mix(0, message->team));
    drop_oldest(monitor);
    return true;
}

void control_broadcast(monitor_t *monitor, control_kind_t kind, uint64_t team, const void *payload,
                       size_t bytes)
{
    ASSERT(lock_is_held(&monitor->context->watch));
    control_message_t message = {.kind = kind,
                                 .origin = monitor->context->job.rank,
                                 .target = -1,
                                 .bytes = (uint32_t)bytes,
                                 .serial = ++monitor->serial,
                                 .team = team};
    keep(monitor, &message, payload, false);
    forward(monitor, &message, payload, NULL);
}

/* Notes the serial number, and returns whether it is new. One that is older than the window counts
 * as seen. */
static bool mark_seen(peer_t *origin, uint64_t serial)
{
    if (serial > origin->newest_serial) {
        uint64_t ahead = serial - origin->newest_serial;
        origin->seen_serials = (ahead < SERIAL_WINDOW ? origin->seen_serials << ahead : 0) | 1;
        origin->newest_serial = serial;
        return true;
    }
    uint64_t behind = origin->newest_serial - serial;
    if (behind >= SERIAL_WINDOW || origin->seen_serials >> behind & 1)
        return false;
    origin->seen_serials |= (uint64_t)1 << behind;
    return true;
}

static void receive_broadcast(monitor_t *monitor, link_t *link, const control_message_t *message)
{
    if (message->origin == monitor->context->job.rank ||
        !mark_seen(peer_of(monitor->context, message->origin), message->serial))
        return;
    bool hold = message->kind == CONTROL_LEAVE && message->origin == link->peer;
    bool kept = keep(monitor, message, message + 1, hold);
    if (!hold || !kept)
        forward(monitor, message, message + 1, link);
    monitor->handle(monitor, message);
}

void control_replay(monitor_t *monitor, link_t *link)
{
    ASSERT(link->is_new);
    link->is_new = false;
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        send_on(monitor, link, &kept->message, &kept->message + 1);
}

void control_release_held(monitor_t *monitor)
{
    if (!monitor->holds_messages)
        return;
    monitor->holds_messages = false;
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link) {
        if (kept->is_held)
            forward(monitor, &kept->message, &kept->message + 1, NULL);
        kept->is_held = false;
    }
}

void control_free(monitor_t *monitor)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        free(kept);
    hash_table_free(&monitor->kept_failures);
}

/* ---- Messages to one rank ---- */

static int ring_distance(int from, int to, int size)
{
    int apart = abs(to - from);
    return min_int(apart, size - apart);
}

static void route(monitor_t *monitor, const control_message_t *message, const void *payload)
{
    const tutti_job_t *job = &monitor->context->job;
    link_t *best = NULL;
    int least = ring_distance(job->rank, message->target, job->size);
    LIST_FOR_EACH (link, &monitor->context->overlay->links, link_t, link) {
        int distance = ring_distance(link->peer, message->target, job->size);
        if (distance < least && link->unconfirmed < MAX_UNCONFIRMED_BYTES) {
            best = link;
            least = distance;
        }
    }
    if (!best)
        return;
    best->unconfirmed += message->bytes;
    send_on(monitor, best, message, payload);
}

void control_send(monitor_t *monitor, control_kind_t kind, int target, uint64_t team,
                  const void *payload, size_t bytes)
{
    ASSERT(lock_is_held(&monitor->context->watch));
    control_message_t message = {.kind = kind,
                                 .origin = monitor->context->job.rank,
                                 .target = target,
                                 .bytes = (uint32_t)bytes,
                                 .team = team};
    route(monitor, &message, payload);
}

static void receive_routed(monitor_t *monitor, link_t *link, const control_message_t *message)
{
    overlay_send(link, FRAME_RECEIPT, &message->bytes, sizeof(message->bytes), NULL, 0);
    if (message->target == monitor->context->job.rank)
        monitor->handle(monitor, message);
    else
        route(monitor, message, message + 1);
}

/* ---- Receiving ---- */

static bool is_valid_message(const frame_t *frame, int job_size)
{
    const control_message_t *message = (const control_message_t *)(frame + 1);
    return frame->type == FRAME_CONTROL && frame->bytes >= sizeof(*message) &&
           message->bytes == frame->bytes - sizeof(*message) && message->kind >= 0 &&
           message->kind < CONTROL_KINDS && message->origin >= 0 && message->origin < job_size &&
           message->target < job_size;
}

void control_receive(monitor_t *monitor, link_t *link)
{
    ASSERT(lock_is_held(&monitor->context->watch));
    for (const frame_t *frame; (frame = overlay_peek(link, NULL)) != NULL;) {
        overlay_take(link, frame);
        if (frame->type == FRAME_RECEIPT && frame->bytes == sizeof(uint32_t))
            link->unconfirmed -= min_size(link->unconfirmed, *(const uint32_t *)(frame + 1));
        if (!is_valid_message(frame, monitor->context->job.size))
            continue;
        const control_message_t *message = (const control_message_t *)(frame + 1);
        if (message->target < 0)
            receive_broadcast(monitor, link, message);
        else
            receive_routed(monitor, link, message);
    }
}
