/* The monitor's thread. It holds context->watch except while it sleeps in poll and while it serves
 * the transports. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/context/clock.h"
#include "core/control/internal.h"
#include "core/diagnostics/incident.h"
#include "utils/text.h"
#include "utils/thread.h"

/* How long a leave message may take to reach the neighbours. */
#define LEAVE_SECONDS 8.0
#define LEAVE_SECONDS_AFTER_FAILURE 0.5
/* Requests for a dump that come within this time of each other are one. */
#define DUMP_REQUEST_SECONDS 1.0

/* By then tutti_init has mostly released the lock that serving the transports needs. */
#define FIRST_VISIT_SECONDS 10e-3

/* After this many teams, a tick releases context->watch and serves the links. */
enum { TEAMS_PER_STEP = 512 };

bool monitor_is_gone(const context_t *context, int world_rank)
{
    return !context->monitor || peer_of(context, world_rank)->state != PEER_PRESENT;
}

bool monitor_saw_failure(context_t *context)
{
    lock_take(&context->watch);
    bool saw = context->last_incident != 0;
    lock_release(&context->watch);
    return saw;
}

/* ---- Teams ---- */

bool monitor_prepare_team(team_state_t *team)
{
    team_watch_t *watch = team->watch = calloc(1, sizeof(*watch));
    if (!watch)
        return false;
    watch->team = team;
    list_init(&watch->tick_link);
    list_init(&watch->waiting_link);
    list_init(&watch->shrinks);
    return true;
}

void monitor_catch_up(team_state_t *team)
{
    monitor_t *monitor = team->context->monitor;
    ASSERT(lock_is_held(&team->context->watch) && list_empty(&team->watch->tick_link));
    if (team->group.size > 1)
        list_append(&monitor->ticking_teams, &team->watch->tick_link);
    const control_message_t *failure = control_find_failure(monitor, team->group.id);
    if (failure)
        failure_handle(team, failure);
    detector_catch_up(team);
}

static void stop_ticking(monitor_t *monitor, team_watch_t *watch)
{
    if (monitor->next_to_tick == &watch->tick_link)
        monitor->next_to_tick = watch->tick_link.next;
    list_remove(&watch->tick_link);
    list_remove(&watch->waiting_link);
}

void monitor_note_departure(team_state_t *team)
{
    monitor_t *monitor = team->context->monitor;
    ASSERT(lock_is_held(&team->context->watch));
    if (!monitor)
        return;
    stop_ticking(monitor, team->watch);
    shrink_forget(team);
    detector_queue_departure(team);
}

void monitor_free_team(team_state_t *team)
{
    team_watch_t *watch = team->watch;
    if (!watch)
        return;
    ASSERT(list_empty(&watch->tick_link) && list_empty(&watch->shrinks));
    free(watch->departed);
    free(watch->answers);
    free(watch);
    team->watch = NULL;
}

/* ---- Dumps on request ---- */

void monitor_dump_socket_prefix(const char *job_id, char *prefix, size_t capacity)
{
    text_format(prefix, capacity, "tutti/dump/%u/%016" PRIx64 "/", geteuid(),
                hash_bytes(0, job_id, strlen(job_id)));
}

static bool is_new_dump_request(monitor_t *monitor)
{
    double previous = monitor->dump_asked_at;
    monitor->dump_asked_at = clock_seconds();
    return monitor->dump_asked_at - previous > DUMP_REQUEST_SECONDS;
}

static void serve_dump_socket(monitor_t *monitor)
{
    context_t *context = monitor->context;
    int fd = accept4(monitor->dump_socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && socket_peer_is_same_user(fd)) {
        if (is_new_dump_request(monitor) && context->job.host_count > 1)
            control_broadcast(monitor, CONTROL_DUMP, 0, NULL, 0);
        incident_request_dump(context, fd);
        return;
    }
    socket_close(&fd);
}

/* `tutti diagnose` connects to each rank of its own machine, so those need no message. */
static void handle_dump_request(monitor_t *monitor, const control_message_t *message)
{
    context_t *context = monitor->context;
    if (is_new_dump_request(monitor) &&
        peer_info(context, message->origin)->machine != context->overlay->own.machine)
        incident_request_dump(context, -1);
}

/* ---- Messages ---- */

static void handle(monitor_t *monitor, const control_message_t *message)
{
    static const struct {
        void (*for_job)(monitor_t *monitor, const control_message_t *message);
        void (*for_team)(team_state_t *team, const control_message_t *message);
    } handlers[CONTROL_KINDS] = {
        [CONTROL_FAILURE] = {.for_team = failure_handle},
        [CONTROL_LOSS] = {.for_job = detector_handle_loss},
        [CONTROL_DEPARTURES] = {.for_job = detector_handle_departures},
        [CONTROL_LEAVE] = {.for_job = detector_handle_departures},
        [CONTROL_SHRINK] = {.for_team = shrink_handle},
        [CONTROL_QUERY] = {.for_job = stall_handle_query},
        [CONTROL_REPORT] = {.for_job = stall_handle_report},
        [CONTROL_DUMP] = {.for_job = handle_dump_request},
        [CONTROL_HISTORY] = {.for_team = compare_handle},
    };
    ASSERT(message->kind >= 0 && message->kind < CONTROL_KINDS);
    if (handlers[message->kind].for_job) {
        handlers[message->kind].for_job(monitor, message);
        return;
    }
    team_state_t *team = team_state_find(monitor->context, message->team);
    if (team)
        handlers[message->kind].for_team(team, message);
}

/* Everything that has arrived is read before a link's end is judged: it may hold the reason. */
static void serve_links(monitor_t *monitor)
{
    context_t *context = monitor->context;
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link)
        if (link->is_new) {
            peer_of(context, link->peer)->suspect_since = 0;
            peer_of(context, link->peer)->link_broke = false;
            control_replay(monitor, link);
        }
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link)
        control_receive(monitor, link);
    LIST_FOR_EACH (link, &context->overlay->links, link_t, link) {
        if (link->error && !monitor->stopping)
            detector_link_ended(monitor, link);
        if (link->error || peer_of(context, link->peer)->state != PEER_PRESENT)
            overlay_remove(link);
    }
}

void monitor_serve(monitor_t *monitor)
{
    ASSERT(lock_is_held(&monitor->context->watch));
    serve_links(monitor);
    shrink_advance(monitor);
}

/* ---- Ticks ---- */

/* The rank's own threads tell the monitor nothing when they make a call, so it samples the counters
 * of every team. That is all that an idle team costs. */
static void tick_team(monitor_t *monitor, team_watch_t *watch)
{
    team_state_t *team = watch->team;
    if (team->status != TUTTI_OK) {
        stop_ticking(monitor, watch);
        return;
    }
    uint64_t finished = team->finished;
    uint64_t posted = history_posted(&team->history);
    bool is_waiting = posted > finished || team->p2p_wait;
    if (!is_waiting && posted == watch->compared && list_empty(&watch->waiting_link) &&
        !watch->departed_count)
        return;
    if (!is_waiting)
        list_remove(&watch->waiting_link);
    else if (list_empty(&watch->waiting_link))
        list_append(&monitor->waiting_teams, &watch->waiting_link);
    bool is_stalled = posted > finished && finished == watch->seen_finished;
    watch->stalled_ticks = is_stalled ? watch->stalled_ticks + 1 : 0;
    watch->seen_finished = finished;
    detector_tick_team(team);
    compare_tick_team(team, posted);
}

bool monitor_tick(monitor_t *monitor)
{
    ASSERT(lock_is_held(&monitor->context->watch));
    list_t *end = &monitor->ticking_teams;
    if (monitor->next_to_tick == end) {
        control_release_held(monitor);
        detector_send_departures(monitor, CONTROL_DEPARTURES);
        detector_repair_overlay(monitor);
        incident_tick(monitor->context);
        context_clock(monitor->context);
        monitor->next_to_tick = end->next;
    }
    for (int count = 0; count < TEAMS_PER_STEP && monitor->next_to_tick != end; count++) {
        team_watch_t *watch = CONTAINER_OF(monitor->next_to_tick, team_watch_t, tick_link);
        monitor->next_to_tick = watch->tick_link.next;
        tick_team(monitor, watch);
    }
    return monitor->next_to_tick == end;
}

/* ---- The thread ---- */

/* While the rank computes, its transports still accept connections and confirm deliveries. */
static void serve_transports(context_t *context, transport_wait_t *wait, bool is_tick)
{
    lock_release(&context->watch);
    context->hooks->serve_transports(context, wait, is_tick);
    lock_take(&context->watch);
}

static void announce_leave(monitor_t *monitor)
{
    overlay_t *overlay = monitor->context->overlay;
    detector_send_departures(monitor, CONTROL_LEAVE);
    double deadline =
        clock_seconds() +
        (monitor->context->last_incident ? LEAVE_SECONDS_AFTER_FAILURE : LEAVE_SECONDS);
    do {
        overlay_poll(overlay, NULL, 0, overlay_has_unsent(overlay) ? clock_seconds() + 1e-3 : 0,
                     NULL);
        serve_links(monitor);
        control_release_held(monitor);
    } while (overlay_has_unsent(overlay) && clock_seconds() < deadline);
}

static void *run(void *arg)
{
    monitor_t *monitor = arg;
    context_t *context = monitor->context;
    double next_tick = clock_seconds() + TICK_SECONDS;
    transport_wait_t wait = {.until = clock_seconds() + FIRST_VISIT_SECONDS};
    lock_take(&context->watch);
    monitor_serve(monitor);
    while (!monitor->stopping) {
        struct pollfd polls[2 + MAX_LIBS] = {{monitor->wake_fd, POLLIN, 0},
                                             {monitor->dump_socket, POLLIN, 0}};
        for (int i = 0; i < wait.count; i++)
            polls[2 + i] = (struct pollfd){wait.fds[i], POLLIN, 0};
        overlay_poll(context->overlay, polls, 2 + wait.count, min_double(next_tick, wait.until),
                     &context->watch);
        wait.was_woken = false;
        for (int i = 0; i < wait.count; i++)
            wait.was_woken |= polls[2 + i].revents != 0;
        if (polls[0].revents)
            eventfd_read(monitor->wake_fd, &(eventfd_t){0});
        monitor_serve(monitor);
        if (polls[1].revents)
            serve_dump_socket(monitor);
        double now = clock_seconds();
        bool is_tick = now >= next_tick && !monitor->stopping && monitor_tick(monitor);
        if (!monitor->stopping && (is_tick || wait.was_woken || now >= wait.until))
            serve_transports(context, &wait, is_tick);
        if (is_tick)
            next_tick = clock_seconds() + TICK_SECONDS;
    }
    announce_leave(monitor);
    lock_release(&context->watch);
    return NULL;
}

/* ---- Starting and stopping ---- */

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    const monitor_t *monitor = arg;
    if (hello->purpose != PURPOSE_LINK || monitor_is_gone(monitor->context, hello->from))
        *reply = (reply_t){TUTTI_ERR_PEER_LOST, "the job has gone on without this rank"};
}

tutti_status_t monitor_create(context_t *context)
{
    ASSERT(!context->monitor && peers_count(context) == context->job.size);
    monitor_t *monitor = calloc(1, sizeof(*monitor));
    int wake_fd = monitor ? eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC) : -1;
    if (wake_fd < 0) {
        int error = errno;
        free(monitor);
        return error_system(error, "cannot set up the monitor");
    }
    char prefix[80];
    monitor_dump_socket_prefix(context->job_id, prefix, sizeof(prefix));
    endpoint_t endpoint = endpoint_from_name("%s%016" PRIx64, prefix, context->overlay->own.name);
    *monitor = (monitor_t){.context = context,
                           .wake_fd = wake_fd,
                           .dump_socket = socket_listen(&endpoint),
                           .next_to_tick = &monitor->ticking_teams,
                           .handle = handle};
    list_init(&monitor->ticking_teams);
    list_init(&monitor->kept);
    list_init(&monitor->waiting_teams);
    list_init(&monitor->open_shrinks);
    context->monitor = monitor;
    return TUTTI_OK;
}

tutti_status_t monitor_start(context_t *context)
{
    monitor_t *monitor = context->monitor;
    context->overlay->owner = (handshake_handler_t){.arg = monitor, .on_hello = on_hello};
    context->overlay->on_unreachable = detector_unreachable;
    int error = start_thread(&monitor->thread, "tutti-monitor", run, monitor);
    monitor->running = !error;
    return error ? error_system(error, "cannot start the monitor's thread") : TUTTI_OK;
}

void monitor_abandon(context_t *context)
{
    if (context->overlay)
        overlay_abandon(context->overlay);
    if (context->monitor)
        socket_close(&context->monitor->dump_socket);
}

void monitor_stop(context_t *context)
{
    monitor_t *monitor = context->monitor;
    if (!monitor)
        return;
    lock_take(&context->watch);
    monitor->stopping = true;
    control_wake(monitor);
    lock_release(&context->watch);
    if (monitor->running)
        pthread_join(monitor->thread, NULL);

    lock_take(&context->watch);
    FOR_EACH_TEAM (team, context) {
        stop_ticking(monitor, team->watch);
        shrink_forget(team);
    }
    for (int rank = 0; rank < context->job.size; rank++) {
        free(peer_of(context, rank)->report);
        peer_of(context, rank)->report = NULL;
    }
    overlay_close(context->overlay);
    context->monitor = NULL;
    lock_release(&context->watch);

    control_free(monitor);
    buffer_free(&monitor->departures);
    socket_close(&monitor->wake_fd);
    socket_close(&monitor->dump_socket);
    free(monitor);
}
