/* How news travels. Most is flooded: every rank passes on what it has not seen, so it gets round
 * dead and stopped ranks. Frequent news for one rank is routed along the links, and may be lost. */
#include <stdlib.h>
#include <string.h>

#include "core/control/internal.h"

#define KEPT_BYTES (128 * KIB)
/* Routed news stops at this much that a neighbour has not confirmed: if a stopped rank's socket
 * filled up, the kernel would end the connection as if its host were gone. */
#define UNCONFIRMED_BYTES (16 * KIB)

typedef struct {
    list_t link;
    bool held; /* not passed on yet */
    control_message_t message;
} kept_t;

static void send_to(monitor_t *monitor, link_t *link, const control_message_t *message,
                    const void *payload)
{
    overlay_send(link, FRAME_CONTROL, message, sizeof(*message), payload, message->bytes);
    if (link->out.bytes || link->error)
        monitor_poke(monitor);
}

static void pass_on(monitor_t *monitor, const control_message_t *message, const void *payload,
                    const link_t *from)
{
    LIST_FOR_EACH (link, &monitor->overlay->links, link_t, link)
        if (link != from && link->peer != message->origin)
            send_to(monitor, link, message, payload);
}

static bool keep(monitor_t *monitor, const control_message_t *message, const void *payload,
                 bool held)
{
    kept_t *kept = message->kind < CONTROL_QUESTION ? malloc(sizeof(*kept) + message->bytes) : NULL;
    if (!kept)
        return false;
    *kept = (kept_t){.held = held, .message = *message};
    if (message->bytes)
        memcpy(&kept->message + 1, payload, message->bytes);
    list_append(&monitor->kept, &kept->link);
    monitor->kept_bytes += sizeof(*kept) + message->bytes;
    LIST_FOR_EACH (old, &monitor->kept, kept_t, link) {
        if (monitor->kept_bytes <= KEPT_BYTES + 256 * (size_t)monitor->overlay->size || old->held)
            break;
        monitor->kept_bytes -= sizeof(*old) + old->message.bytes;
        list_remove(&old->link);
        free(old);
    }
    return true;
}

static bool is_new(peer_watch_t *origin, uint64_t serial)
{
    if (serial > origin->newest) {
        origin->window =
            (serial - origin->newest < 64 ? origin->window << (serial - origin->newest) : 0) | 1;
        origin->newest = serial;
        return true;
    }
    uint64_t bit = origin->newest - serial < 64 ? (uint64_t)1 << (origin->newest - serial) : 0;
    bool fresh = bit & ~origin->window;
    origin->window |= bit;
    return fresh;
}

void control_broadcast(monitor_t *monitor, control_kind_t kind, uint64_t team, const void *payload,
                       size_t bytes)
{
    control_message_t message = {
        kind, monitor->overlay->rank, -1, (uint32_t)bytes, ++monitor->serial, team};
    keep(monitor, &message, payload, false);
    pass_on(monitor, &message, payload, NULL);
}

static void route(monitor_t *monitor, const control_message_t *message, const void *payload)
{
    const overlay_t *overlay = monitor->overlay;
    link_t *best = NULL;
    int least = abs(plan_wrap(message->target - overlay->rank + overlay->size / 2, overlay->size) -
                    overlay->size / 2);
    LIST_FOR_EACH (link, &overlay->links, link_t, link) {
        int distance =
            abs(plan_wrap(message->target - link->peer + overlay->size / 2, overlay->size) -
                overlay->size / 2);
        if (distance < least && link->unconfirmed < UNCONFIRMED_BYTES) {
            best = link;
            least = distance;
        }
    }
    if (!best)
        return;
    best->unconfirmed += message->bytes;
    send_to(monitor, best, message, payload);
}

void control_send(monitor_t *monitor, control_kind_t kind, int target, uint64_t team,
                  const void *payload, size_t bytes)
{
    route(monitor,
          &(control_message_t){kind, monitor->overlay->rank, target, (uint32_t)bytes, 0, team},
          payload);
}

static void receive(monitor_t *monitor, link_t *link, const control_message_t *message)
{
    const overlay_t *overlay = monitor->overlay;
    if (message->target >= 0) {
        overlay_send(link, FRAME_RECEIPT, &message->bytes, sizeof(message->bytes), NULL, 0);
        if (message->target == overlay->rank)
            monitor_handle(monitor, message);
        else
            route(monitor, message, message + 1);
        return;
    }
    if (message->origin == overlay->rank ||
        !is_new(&monitor->peers[message->origin], message->serial))
        return;
    /* When a job ends all ranks say leave message at once, and nobody stays to need the news. */
    bool held = message->kind == CONTROL_LEAVE && message->origin == link->peer;
    if (!keep(monitor, message, message + 1, held) || !held)
        pass_on(monitor, message, message + 1, link);
    monitor_handle(monitor, message);
}

void control_read(monitor_t *monitor, link_t *link)
{
    int size = monitor->overlay->size;
    for (const frame_t *frame; (frame = overlay_peek(link, NULL)) != NULL;) {
        const control_message_t *message = (const control_message_t *)(frame + 1);
        overlay_take(link, frame);
        if (frame->type == FRAME_RECEIPT && frame->bytes == sizeof(uint32_t))
            link->unconfirmed -= min_size(link->unconfirmed, *(const uint32_t *)message);
        else if (frame->type == FRAME_CONTROL && frame->bytes >= sizeof(*message) &&
                 message->bytes == frame->bytes - sizeof(*message) && message->origin >= 0 &&
                 message->origin < size && message->target < size)
            receive(monitor, link, message);
    }
}

void control_repeat(monitor_t *monitor, link_t *link)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        send_to(monitor, link, &kept->message, &kept->message + 1);
}

void control_release_held(monitor_t *monitor)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link) {
        if (kept->held)
            pass_on(monitor, &kept->message, &kept->message + 1, NULL);
        kept->held = false;
    }
}

const control_message_t *control_find(const monitor_t *monitor, control_kind_t kind, uint64_t team)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        if (kept->message.kind == (int)kind && kept->message.team == team)
            return &kept->message;
    return NULL;
}

void control_free(monitor_t *monitor)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        free(kept);
}
