/* The monitor's thread. It holds context->watch except while it sleeps in poll and while it serves
 * the transports. */
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/context/clock.h"
#include "core/control/internal.h"
#include "core/diagnostics/incident.h"
#include "core/diagnostics/meter.h"
#include "utils/thread.h"

/* How long this rank's leave message may take to reach the neighbours. */
#define LEAVE_SECONDS 8.0
#define LEAVE_SECONDS_AFTER_FAILURE 0.5
#define LEAVE_POLL_SECONDS 1e-3

/* By then tutti_init has mostly released the lock that serving the transports needs. */
#define FIRST_VISIT_SECONDS 10e-3

enum { MAX_SERVICES = 8 };

/* The descriptors that the thread waits for beside the overlay's: these, the services' and the
 * transports'. */
enum { POLL_WAKE, POLL_DUMP, POLL_SERVICES };
enum { POLL_TRANSPORTS = POLL_SERVICES + MAX_SERVICES };

double monitor_serve(monitor_t *monitor)
{
    control_t *control = monitor_control(monitor->context);
    port_serve_links(monitor);
    double due = control_run(control);
    bool must_advance = port_serve_stack(monitor);
    must_advance |= dump_socket_advance(monitor);
    if (monitor->watcher_count > 0)
        return watchers_serve(monitor);
    return must_advance ? control_advance(control) : due;
}

/* If this fails, the thread wakes at its next tick. */
void monitor_wake(const monitor_t *monitor)
{
    (void)eventfd_write(monitor->wake_fd, 1);
}

/* ---- The thread ---- */

static void warn_of_failing_accepts(monitor_t *monitor)
{
    const context_t *context = monitor->context;
    int error = handshake_accept_failure(&context->overlay->handshaker);
    if (!error || monitor->has_warned_of_accepts)
        return;
    monitor->has_warned_of_accepts = true;
    error_write_system(error, "other ranks are waiting for this one to accept their connections");
    log_line(&context->settings.logger, TUTTI_LOG_WARN, "%s", error_last());
}

/* malloc_trim takes the lock of each of malloc's arenas. */
static void answer_about_malloc(monitor_t *monitor)
{
    if (!monitor->is_asked_about_malloc)
        return;
    malloc_trim(SIZE_MAX);
    monitor->is_asked_about_malloc = false;
}

static void serve_services(monitor_t *monitor)
{
    monitor->services_are_due = false;
    LIST_FOR_EACH (service, &monitor->services, monitor_service_t, link)
        if (service->serve)
            service->serve(service->arg);
}

/* While the rank computes, its transports still accept connections and confirm deliveries. */
static void serve_transports(context_t *context, transport_wait_t *wait, bool is_tick)
{
    lock_release(&context->watch);
    context->hooks->serve_transports(context, wait, is_tick);
    lock_take(&context->watch);
}

/* Sleeps until something happens, or `until` by clock_seconds. */
static void sleep_until(monitor_t *monitor, transport_wait_t *wait, double until)
{
    context_t *context = monitor->context;
    struct pollfd polls[POLL_TRANSPORTS + MAX_LIBS];
    int count = POLL_TRANSPORTS + wait->count;
    for (int i = 0; i < count; i++)
        polls[i] =
            (struct pollfd){i < POLL_TRANSPORTS ? -1 : wait->fds[i - POLL_TRANSPORTS], POLLIN, 0};
    polls[POLL_WAKE].fd = monitor->wake_fd;
    if (clock_seconds() >= monitor->dump_socket_rests_until)
        polls[POLL_DUMP].fd = monitor->dump_socket;
    int next = POLL_SERVICES;
    LIST_FOR_EACH (service, &monitor->services, monitor_service_t, link) {
        ASSERT(next < POLL_TRANSPORTS);
        polls[next++].fd = service->fd;
    }

    if (!overlay_poll(context->overlay, polls, count, until, &context->watch))
        control_give_up(monitor_control(context));

    wait->was_woken = false;
    for (int i = POLL_TRANSPORTS; i < count; i++)
        wait->was_woken |= polls[i].revents != 0;
    for (int i = POLL_SERVICES; i < POLL_TRANSPORTS; i++)
        monitor->services_are_due |= polls[i].revents != 0;
    if (polls[POLL_WAKE].revents && eventfd_read(monitor->wake_fd, &(eventfd_t){0}) != 0)
        rest_after_failed_poll();
    if (polls[POLL_DUMP].revents)
        dump_socket_serve(monitor);
}

static void announce_leave(monitor_t *monitor)
{
    context_t *context = monitor->context;
    double deadline =
        clock_seconds() + (context->incidents.count ? LEAVE_SECONDS_AFTER_FAILURE : LEAVE_SECONDS);
    control_leave(monitor_control(context));
    monitor_serve(monitor);
    while ((!control_has_left(monitor->control) || overlay_has_unsent(context->overlay)) &&
           clock_seconds() < deadline) {
        overlay_poll(context->overlay, NULL, 0, clock_seconds() + LEAVE_POLL_SECONDS, NULL);
        monitor_serve(monitor);
    }
    control_close_links(monitor->control);
}

static void *run(void *arg)
{
    monitor_t *monitor = arg;
    context_t *context = monitor->context;
    double next_tick = clock_seconds() + TICK_SECONDS;
    transport_wait_t wait = {.until = clock_seconds() + FIRST_VISIT_SECONDS};
    lock_take(&context->watch);
    while (!monitor->stopping) {
        answer_about_malloc(monitor);
        warn_of_failing_accepts(monitor);
        monitor->wakes_at = monitor_serve(monitor);
        double now = clock_seconds();
        bool is_tick = now >= next_tick;
        if (is_tick) {
            incident_tick(context);
            meter_tick(context->recorder);
            next_tick = now + TICK_SECONDS;
        }
        if (is_tick || monitor->services_are_due) {
            serve_services(monitor);
            monitor->wakes_at = control_advance(monitor->control);
        }
        if (is_tick || wait.was_woken || now >= wait.until)
            serve_transports(context, &wait, is_tick);
        double until = context_clock_to_monotonic(context, monitor->wakes_at);
        sleep_until(
            monitor, &wait,
            monitor->services_are_due ? 0 : min_double(min_double(until, next_tick), wait.until));
    }
    announce_leave(monitor);
    lock_release(&context->watch);
    return NULL;
}

/* ---- Starting and stopping ---- */

tutti_status_t monitor_create(context_t *context, int founders)
{
    ASSERT(!context->monitor);
    monitor_t *monitor = calloc(1, sizeof(*monitor));
    control_config_t config = {&monitor_port,     monitor,  context->id,
                               context->job.rank, founders, context->overlay->silence_limit};
    control_t *control = monitor ? control_create(&config, context_clock(context)) : NULL;
    int wake_fd = control ? eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC) : -1;
    if (wake_fd < 0) {
        int error = errno;
        control_destroy(control);
        free(monitor);
        return error_system(error, "cannot set up the monitor");
    }
    *monitor = (monitor_t){.context = context,
                           .control = control,
                           .wake_fd = wake_fd,
                           .dump_socket = dump_socket_open(context),
                           .dump_asker = -1};
    list_init(&monitor->services);
    context->monitor = monitor;
    int error = thread_park(&monitor->parked, "tutti-monitor");
    return error ? error_no_thread(error, "the monitor's thread") : TUTTI_OK;
}

void monitor_start(context_t *context)
{
    monitor_t *monitor = context->monitor;
    port_take_overlay(monitor);
    monitor->thread = thread_employ(&monitor->parked, run, monitor);
    monitor->running = true;
}

static double cpu_seconds_of(pthread_t thread)
{
    clockid_t clock;
    struct timespec time;
    bool is_known = pthread_getcpuclockid(thread, &clock) == 0 && clock_gettime(clock, &time) == 0;
    return is_known ? seconds_of(time) : 0;
}

/* A large heap keeps the thread busy for long, so only naps in which it has not run count. */
bool monitor_is_blocked(const context_t *context, double seconds)
{
    monitor_t *monitor = context->monitor;
    if (!monitor || !monitor->running)
        return false;
    monitor->is_asked_about_malloc = true;
    monitor_wake(monitor);
    for (double idle = 0; monitor->is_asked_about_malloc && idle < seconds;) {
        double before = cpu_seconds_of(monitor->thread);
        usleep((useconds_t)(LEAVE_POLL_SECONDS * 1e6));
        idle = cpu_seconds_of(monitor->thread) > before ? 0 : idle + LEAVE_POLL_SECONDS;
    }
    return monitor->is_asked_about_malloc;
}

void monitor_abandon(context_t *context)
{
    if (context->overlay)
        overlay_abandon(context->overlay);
    if (!context->monitor)
        return;
    socket_close(&context->monitor->dump_socket);
    socket_close(&context->monitor->dump_asker);
    for (int i = 0; i < context->monitor->watcher_count; i++)
        socket_close(&context->monitor->watchers[i].fd);
}

void monitor_stop(context_t *context)
{
    monitor_t *monitor = context->monitor;
    if (!monitor)
        return;
    lock_take(&context->watch);
    monitor->stopping = true;
    monitor_wake(monitor);
    lock_release(&context->watch);
    thread_dismiss(&monitor->parked);
    if (monitor->running)
        pthread_join(monitor->thread, NULL);

    lock_take(&context->watch);
    FOR_EACH_TEAM (team, context)
        if (team->watch)
            control_remove_team(monitor->control, team);
    overlay_close(context->overlay);
    context->monitor = NULL;
    lock_release(&context->watch);

    control_destroy(monitor->control);
    socket_close(&monitor->wake_fd);
    socket_close(&monitor->dump_socket);
    socket_close(&monitor->dump_asker);
    watchers_dismiss(monitor);
    stack_order_drop(&monitor->stack_order);
    free(monitor);
}
