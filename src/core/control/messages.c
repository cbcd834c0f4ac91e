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
    news_t news;
} kept_t;

static void send_to(monitor_t *monitor, link_t *link, const news_t *news, const void *payload)
{
    mesh_send(link, FRAME_NEWS, news, sizeof(*news), payload, news->bytes);
    if (link->out.bytes || link->error)
        monitor_poke(monitor);
}

static void pass_on(monitor_t *monitor, const news_t *news, const void *payload, const link_t *from)
{
    LIST_FOR_EACH (link, &monitor->mesh->links, link_t, link)
        if (link != from && link->peer != news->origin)
            send_to(monitor, link, news, payload);
}

static bool keep(monitor_t *monitor, const news_t *news, const void *payload, bool held)
{
    kept_t *kept = news->kind < NEWS_QUESTION ? malloc(sizeof(*kept) + news->bytes) : NULL;
    if (!kept)
        return false;
    *kept = (kept_t){.held = held, .news = *news};
    if (news->bytes)
        memcpy(&kept->news + 1, payload, news->bytes);
    list_append(&monitor->kept, &kept->link);
    monitor->kept_bytes += sizeof(*kept) + news->bytes;
    LIST_FOR_EACH (old, &monitor->kept, kept_t, link) {
        if (monitor->kept_bytes <= KEPT_BYTES + 256 * (size_t)monitor->mesh->size || old->held)
            break;
        monitor->kept_bytes -= sizeof(*old) + old->news.bytes;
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

void news_flood(monitor_t *monitor, news_kind_t kind, uint64_t team, const void *payload,
                size_t bytes)
{
    news_t news = {kind, monitor->mesh->rank, -1, (uint32_t)bytes, ++monitor->serial, team};
    keep(monitor, &news, payload, false);
    pass_on(monitor, &news, payload, NULL);
}

static void route(monitor_t *monitor, const news_t *news, const void *payload)
{
    const mesh_t *mesh = monitor->mesh;
    link_t *best = NULL;
    int least =
        abs(plan_wrap(news->target - mesh->rank + mesh->size / 2, mesh->size) - mesh->size / 2);
    LIST_FOR_EACH (link, &mesh->links, link_t, link) {
        int distance =
            abs(plan_wrap(news->target - link->peer + mesh->size / 2, mesh->size) - mesh->size / 2);
        if (distance < least && link->unconfirmed < UNCONFIRMED_BYTES) {
            best = link;
            least = distance;
        }
    }
    if (!best)
        return;
    best->unconfirmed += news->bytes;
    send_to(monitor, best, news, payload);
}

void news_send(monitor_t *monitor, news_kind_t kind, int target, uint64_t team, const void *payload,
               size_t bytes)
{
    route(monitor, &(news_t){kind, monitor->mesh->rank, target, (uint32_t)bytes, 0, team}, payload);
}

static void receive(monitor_t *monitor, link_t *link, const news_t *news)
{
    const mesh_t *mesh = monitor->mesh;
    if (news->target >= 0) {
        mesh_send(link, FRAME_RECEIPT, &news->bytes, sizeof(news->bytes), NULL, 0);
        if (news->target == mesh->rank)
            monitor_hear(monitor, news);
        else
            route(monitor, news, news + 1);
        return;
    }
    if (news->origin == mesh->rank || !is_new(&monitor->peers[news->origin], news->serial))
        return;
    /* When a job ends all ranks say farewell at once, and nobody stays to need the news. */
    bool held = news->kind == NEWS_FAREWELL && news->origin == link->peer;
    if (!keep(monitor, news, news + 1, held) || !held)
        pass_on(monitor, news, news + 1, link);
    monitor_hear(monitor, news);
}

void news_read(monitor_t *monitor, link_t *link)
{
    int size = monitor->mesh->size;
    for (const frame_t *frame; (frame = mesh_peek(link, NULL)) != NULL;) {
        const news_t *news = (const news_t *)(frame + 1);
        mesh_take(link, frame);
        if (frame->type == FRAME_RECEIPT && frame->bytes == sizeof(uint32_t))
            link->unconfirmed -= min_size(link->unconfirmed, *(const uint32_t *)news);
        else if (frame->type == FRAME_NEWS && frame->bytes >= sizeof(*news) &&
                 news->bytes == frame->bytes - sizeof(*news) && news->origin >= 0 &&
                 news->origin < size && news->target < size)
            receive(monitor, link, news);
    }
}

void news_repeat(monitor_t *monitor, link_t *link)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        send_to(monitor, link, &kept->news, &kept->news + 1);
}

void news_release_held(monitor_t *monitor)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link) {
        if (kept->held)
            pass_on(monitor, &kept->news, &kept->news + 1, NULL);
        kept->held = false;
    }
}

const news_t *news_find(const monitor_t *monitor, news_kind_t kind, uint64_t team)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        if (kept->news.kind == (int)kind && kept->news.team == team)
            return &kept->news;
    return NULL;
}

void news_free(monitor_t *monitor)
{
    LIST_FOR_EACH (kept, &monitor->kept, kept_t, link)
        free(kept);
}
