/* The monitor's thread. */
#include <errno.h>
#include <inttypes.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "core/control/internal.h"
#include "core/diagnostics/dump.h"
#include "core/request/request.h"
#include "utils/text.h"

/* How long a leave message may take to reach the neighbours. */
#define LEAVE_SECONDS 8.0
#define LEAVE_AFTER_FAILURE 0.5

bool monitor_is_gone(const context_t *context, int world_rank)
{
    return !context->monitor || context->monitor->peers[world_rank].state != PEER_PRESENT;
}

bool monitor_saw_failure(context_t *context)
{
    pthread_mutex_lock(&context->watch);
    bool saw = context->last_incident != 0;
    pthread_mutex_unlock(&context->watch);
    return saw;
}

void monitor_wake_rank(context_t *context)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (context->doorbell.page)
        doorbell_ring(&context->doorbell, context->job.rank);
}

void monitor_poke(monitor_t *monitor)
{
    eventfd_write(monitor->poke, 1);
}

bool monitor_prepare_team(tutti_team_t *team)
{
    return (team->watch = calloc(1, sizeof(*team->watch))) != NULL;
}

void monitor_free_team(tutti_team_t *team)
{
    free(team->watch->departed);
    free(team->watch);
}

/* ---- Dumps on request ---- */

void monitor_dump_socket_prefix(const char *job_id, char *prefix, size_t capacity)
{
    text_format(prefix, capacity, "tutti/dump/%u/%016" PRIx64 "/", geteuid(),
                hash_bytes(0, job_id, strlen(job_id)));
}

static void serve_dump_request(monitor_t *monitor)
{
    context_t *context = monitor->context;
    int fd = accept4(monitor->dump_socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && socket_peer_is_same_user(fd)) {
        if (clock_seconds() - monitor->dump_asked_at > 1 && context->job.host_count > 1)
            control_broadcast(monitor, CONTROL_DUMP, 0, NULL, 0);
        monitor->dump_asked_at = clock_seconds();
        if (dump_write(context, NULL, "request", "") == 0)
            socket_send(fd, context->dump_path, sizeof(context->dump_path), -1, 0);
    }
    socket_close(&fd);
}

/* The command asks the ranks of its own machine itself. */
static void handle_dump_request(monitor_t *monitor, int origin)
{
    if (monitor->overlay->infos[origin].machine != monitor->overlay->own.machine &&
        clock_seconds() - monitor->dump_asked_at > 1)
        dump_write(monitor->context, NULL, "request", "");
    monitor->dump_asked_at = clock_seconds();
}

/* ---- The loop ---- */

void monitor_handle(monitor_t *monitor, const control_message_t *message)
{
    tutti_team_t *team = team_find(monitor->context, message->team);
    if (message->kind < CONTROL_SHRINK)
        detector_handle(monitor, message);
    else if (message->kind == CONTROL_QUESTION || message->kind == CONTROL_REPORT)
        stall_handle(monitor, message);
    else if (message->kind == CONTROL_DUMP)
        handle_dump_request(monitor, message->origin);
    else if (message->kind == CONTROL_SHRINK && team)
        shrink_handle(team, message);
    else if (message->kind == CONTROL_HISTORY && team)
        compare_handle(team, message);
}

/* All that has arrived is read before any link's end is judged: it may hold the reason. */
static void serve_links(monitor_t *monitor)
{
    LIST_FOR_EACH (link, &monitor->overlay->links, link_t, link) {
        if (link->fresh) {
            monitor->peers[link->peer].suspect_since = 0;
            monitor->peers[link->peer].broke_off = false;
            control_repeat(monitor, link);
        }
        link->fresh = false;
        control_read(monitor, link);
    }
    LIST_FOR_EACH (link, &monitor->overlay->links, link_t, link) {
        if (link->error && !monitor->stopping)
            detector_link_ended(monitor, link);
        if (link->error || monitor->peers[link->peer].state != PEER_PRESENT)
            overlay_remove(link);
    }
}

/* While the rank computes, its transports still accept connections and confirm deliveries. */
static void progress_for_rank(context_t *context)
{
    pthread_mutex_unlock(&context->watch);
    if (pthread_mutex_trylock(&context->lock) == 0) {
        for (int passes = 0;
             passes < 64 && !context->closed && !context->sleeping && progress_libs(context);)
            passes++;
        pthread_mutex_unlock(&context->lock);
    }
    pthread_mutex_lock(&context->watch);
}

static void tick(monitor_t *monitor)
{
    control_release_held(monitor);
    detector_send_departures(monitor, CONTROL_DEPARTURES);
    detector_tick(monitor);
    FOR_EACH_TEAM (team, monitor->context)
        if (team->status == TUTTI_OK && team->group.size > 1) {
            detector_tick_team(team);
            compare_tick_team(team);
        }
    progress_for_rank(monitor->context);
}

static bool has_unsent(const overlay_t *overlay)
{
    LIST_FOR_EACH (link, &overlay->links, link_t, link) {
        int unacknowledged = 0;
        if (link->out.bytes ||
            (!link->local && ioctl(link->fd, SIOCOUTQ, &unacknowledged) == 0 && unacknowledged))
            return true;
    }
    return false;
}

static void announce_leave(monitor_t *monitor)
{
    context_t *context = monitor->context;
    detector_send_departures(monitor, CONTROL_LEAVE);
    double deadline =
        clock_seconds() + (context->last_incident ? LEAVE_AFTER_FAILURE : LEAVE_SECONDS);
    do {
        overlay_poll(monitor->overlay, NULL, 0,
                     has_unsent(monitor->overlay) ? clock_seconds() + 1e-3 : 0, NULL);
        serve_links(monitor);
        control_release_held(monitor);
    } while (has_unsent(monitor->overlay) && clock_seconds() < deadline);
}

static void *run(void *arg)
{
    monitor_t *monitor = arg;
    context_t *context = monitor->context;
    double next_tick = clock_seconds() + TICK_SECONDS;
    pthread_mutex_lock(&context->watch);
    for (serve_links(monitor); !monitor->stopping;) {
        struct pollfd polls[] = {{monitor->poke, POLLIN, 0}, {monitor->dump_socket, POLLIN, 0}};
        overlay_poll(monitor->overlay, polls, COUNT_OF(polls), next_tick, &context->watch);
        eventfd_t pokes;
        if (polls[0].revents)
            eventfd_read(monitor->poke, &pokes);
        if (polls[1].revents)
            serve_dump_request(monitor);
        serve_links(monitor);
        shrink_advance(monitor);
        if (clock_seconds() >= next_tick && !monitor->stopping) {
            tick(monitor);
            next_tick = clock_seconds() + TICK_SECONDS;
        }
    }
    announce_leave(monitor);
    pthread_mutex_unlock(&context->watch);
    return NULL;
}

/* ---- Starting and stopping ---- */

static void judge(void *arg, const hello_t *hello, reply_t *reply)
{
    const monitor_t *monitor = arg;
    if (hello->purpose != PURPOSE_LINK || monitor->peers[hello->from].state != PEER_PRESENT)
        *reply = (reply_t){TUTTI_ERR_PEER_LOST, "the job has gone on without this rank"};
}

tutti_status_t monitor_create(context_t *context)
{
    monitor_t *monitor = calloc(1, sizeof(*monitor));
    peer_watch_t *peers = calloc((size_t)context->job.size, sizeof(*peers));
    int poke = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (!monitor || !peers || poke < 0) {
        int error = poke < 0 ? errno : ENOMEM;
        free(monitor);
        free(peers);
        socket_close(&poke);
        return error_system(error, "cannot set up the monitor");
    }
    char prefix[80];
    monitor_dump_socket_prefix(context->job_id, prefix, sizeof(prefix));
    endpoint_t endpoint = endpoint_from_name("%s%016" PRIx64, prefix, context->overlay.own.name);
    *monitor = (monitor_t){context, &context->overlay, .poke = poke,
                           .dump_socket = socket_listen(&endpoint), .peers = peers};
    list_init(&monitor->kept);
    list_init(&monitor->shrinks);
    context->monitor = monitor;
    return TUTTI_OK;
}

tutti_status_t monitor_start(context_t *context)
{
    monitor_t *monitor = context->monitor;
    context->overlay.owner = (handshake_handler_t){monitor, judge, NULL, NULL};
    context->overlay.unreachable = detector_unreachable;
    int error = start_thread(&monitor->thread, "tutti-monitor", run, monitor);
    monitor->running = !error;
    return error ? error_system(error, "cannot start the monitor's thread") : TUTTI_OK;
}

void monitor_abandon(context_t *context)
{
    overlay_abandon(&context->overlay);
    if (context->monitor)
        socket_close(&context->monitor->dump_socket);
}

void monitor_stop(context_t *context)
{
    monitor_t *monitor = context->monitor;
    if (!monitor)
        return;
    pthread_mutex_lock(&context->watch);
    monitor->stopping = true;
    monitor_poke(monitor);
    pthread_mutex_unlock(&context->watch);
    if (monitor->running)
        pthread_join(monitor->thread, NULL);
    pthread_mutex_lock(&context->watch);
    context->monitor = NULL;
    overlay_close(&context->overlay);
    pthread_mutex_unlock(&context->watch);
    for (int rank = 0; rank < context->job.size; rank++)
        free(monitor->peers[rank].report);
    control_free(monitor);
    buffer_free(&monitor->departures);
    socket_close(&monitor->poke);
    socket_close(&monitor->dump_socket);
    free(monitor->peers);
    free(monitor);
}
