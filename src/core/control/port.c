/* The control plane's port: its links are the overlay's, and what it reports goes to the peer
 * table, the teams and the monitor's services. */
#include <errno.h>

#include "core/context/clock.h"
#include "core/control/internal.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/incident.h"
#include "utils/text.h"

/* ---- Ranks ---- */

const process_info_t *monitor_info_of(const context_t *context, int world_rank)
{
    size_t bytes = 0;
    const process_info_t *card =
        context->monitor ? control_card_of(context->monitor->control, world_rank, &bytes) : NULL;
    if (bytes >= sizeof(*card))
        return card;
    bool is_known = peer_is_known(context, world_rank) && peer_info(context, world_rank)->name;
    return is_known ? peer_info(context, world_rank) : NULL;
}

static uint64_t machine_of(void *arg, int rank)
{
    const context_t *context = ((const monitor_t *)arg)->context;
    if (peer_is_known(context, rank))
        return peer_of(context, rank)->machine;
    const process_info_t *info = monitor_info_of(context, rank);
    return info ? info->machine : hash_mix(context->id, (uint64_t)rank);
}

static rank_name_t name_of(void *arg, int rank)
{
    const context_t *context = ((const monitor_t *)arg)->context;
    rank_name_t name = peer_name(context, rank);
    const process_info_t *info = monitor_info_of(context, rank);
    if (info && !peer_is_known(context, rank))
        text_append(name.text, sizeof(name.text), " (host %.63s, pid %d)", info->host_name,
                    info->pid);
    return name;
}

/* ---- What the control plane reports ---- */

static void peer_changed(void *arg, int rank, peer_state_t state)
{
    monitor_t *monitor = arg;
    if (peer_is_known(monitor->context, rank))
        peer_of(monitor->context, rank)->state = state;
    monitor->services_are_due = true;
}

static void fail_team(void *arg, team_state_t *team, tutti_status_t status, uint64_t incident,
                      const char *text)
{
    (void)arg;
    incident_fail_team(team, status, incident, text);
}

static void team_changed(void *arg, team_state_t *team)
{
    (void)arg;
    team_state_changed(team);
}

static void warn(void *arg, team_state_t *team, const char *text)
{
    (void)arg;
    event_log_warn_of_stall(team, 0, "%s", text);
}

static void admitted(void *arg, const admission_t *admission)
{
    monitor_t *monitor = arg;
    LIST_FOR_EACH (service, &monitor->services, monitor_service_t, link)
        if (service->on_admission)
            service->on_admission(service->arg, admission);
    monitor->services_are_due = true;
}

static void card_changed(void *arg, int rank)
{
    (void)rank;
    ((monitor_t *)arg)->services_are_due = true;
}

static void dump_requested(void *arg, int origin)
{
    dump_socket_handle_request(arg, origin);
}

static bool has_stack(void *arg)
{
    return ((const monitor_t *)arg)->context->present_stack != NULL;
}

/* ---- Links ---- */

static void send_segment(void *arg, void *connection, const void *head, size_t head_bytes,
                         const void *body, size_t body_bytes)
{
    monitor_t *monitor = arg;
    link_t *link = connection;
    overlay_send(link, FRAME_CONTROL, head, head_bytes, body, body_bytes);
    monitor->services_are_due |= link->out.bytes || link->error; /* it wakes the thread */
}

static bool connect_to(void *arg, int rank, double seconds)
{
    return overlay_connect_within(((const monitor_t *)arg)->context->overlay, rank, seconds);
}

static void close_link(void *arg, void *connection)
{
    (void)arg;
    overlay_remove(connection);
}

static double quiet_seconds(void *arg, void *connection)
{
    (void)arg;
    return overlay_quiet_seconds(connection);
}

const control_port_t monitor_port = {.send = send_segment,
                                     .connect = connect_to,
                                     .close = close_link,
                                     .quiet_seconds = quiet_seconds,
                                     .machine_of = machine_of,
                                     .name_of = name_of,
                                     .peer_changed = peer_changed,
                                     .fail_team = fail_team,
                                     .team_changed = team_changed,
                                     .warn = warn,
                                     .admitted = admitted,
                                     .card_changed = card_changed,
                                     .dump_requested = dump_requested,
                                     .has_stack = has_stack,
                                     .report = report_write};

static bool is_silence(int error)
{
    return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH ||
           error == EHOSTDOWN || error == ENETDOWN;
}

/* Within a host, nothing but the peer's end can end a link. */
static link_end_t end_of_link(const link_t *link)
{
    if (link->is_closed || (link->is_local && link->error == ECONNRESET))
        return END_CLOSED;
    if (is_silence(link->error))
        return END_SILENT;
    return overlay_means_no_process(link->error) ? END_RESET : END_OWN_FAULT;
}

/* EACCES is the answer of a stranger that has got the rank's port. A handshake that breaks off
 * within a host shows nothing, since a busy rank may drop one. */
static link_end_t end_of_connect(const monitor_t *monitor, int rank, int error)
{
    const process_info_t *info = monitor_info_of(monitor->context, rank);
    if (error == ECONNABORTED)
        return END_REJECTED;
    if (info && info->machine == monitor->context->overlay->own.machine)
        return error == ECONNREFUSED || error == EACCES ? END_NO_SUCH : END_OWN_FAULT;
    if (!info || !info->port)
        return END_OWN_FAULT; /* it is yet to listen on the network */
    if (is_silence(error))
        return END_SILENT;
    return overlay_means_no_process(error) || error == EACCES ? END_RESET : END_OWN_FAULT;
}

static void receive(monitor_t *monitor, link_t *link)
{
    for (const frame_t *frame; (frame = overlay_peek(link, NULL)) != NULL;) {
        overlay_take(link, frame);
        if (frame->type == FRAME_CONTROL)
            control_receive(monitor->control, link->control, frame + 1, frame->bytes);
    }
}

/* Everything that has arrived is read before a link's end is judged: it may hold the reason. */
void port_serve_links(monitor_t *monitor)
{
    context_t *context = monitor->context;
    list_t *links = &context->overlay->links;
    LIST_FOR_EACH (link, links, link_t, link) {
        if (!link->is_new)
            continue;
        link->is_new = false;
        control_link_t *added = control_add_link(monitor->control, link->peer, link, link->origin);
        if (added)
            link->control = added;
    }
    LIST_FOR_EACH (link, links, link_t, link)
        receive(monitor, link);
    LIST_FOR_EACH (link, links, link_t, link) {
        if (!link->error)
            continue;
        if (link->error == ENOMEM)
            control_give_up(monitor->control);
        if (!link->is_closed)
            log_line(&context->settings.logger, TUTTI_LOG_DEBUG,
                     "the control connection to rank %d ended: %s", link->peer,
                     text_errno(link->error));
        control_link_ended(monitor->control, link->control, end_of_link(link));
    }
}

/* ---- The present stack ---- */

bool port_serve_stack(monitor_t *monitor)
{
    stack_order_t *order = &monitor->stack_order;
    if (order->source != monitor->context->present_stack)
        stack_order_drop(order);
    if (!monitor->context->present_stack || !control_wants_stack(monitor->control))
        return false;
    if (!order->source)
        *order = present_stack_order(monitor->context, monitor->wake_fd);
    buffer_t stack = {0};
    if (!stack_order_collect(order, 0, &stack))
        return false;
    control_tell_stack(monitor->control, stack.bytes ? stack.data : "");
    buffer_free(&stack);
    stack_order_drop(order);
    return true;
}

/* ---- Handshakes ---- */

static const monitor_service_t *service_for(const monitor_t *monitor, const hello_t *hello)
{
    LIST_FOR_EACH (service, &monitor->services, monitor_service_t, link)
        if ((int)service->purpose == hello->purpose &&
            (service->handshakes.on_accept || service->handshakes.on_connect))
            return service;
    return NULL;
}

static void on_hello(void *arg, const hello_t *hello, reply_t *reply)
{
    const monitor_t *monitor = arg;
    const monitor_service_t *service = service_for(monitor, hello);
    if (service && service->handshakes.on_hello)
        service->handshakes.on_hello(service->arg, hello, reply);
    else if (!service &&
             (!purpose_is_link(hello->purpose) || !control_accepts(monitor->control, hello->from)))
        *reply = (reply_t){TUTTI_ERR_PEER_LOST, "the job has gone on without this rank"};
}

static void on_accept(void *arg, const hello_t *hello, int fd)
{
    const monitor_service_t *service = service_for(arg, hello);
    if (service && service->handshakes.on_accept)
        service->handshakes.on_accept(service->arg, hello, fd);
    else
        socket_close(&fd);
}

static void on_connect(void *arg, const hello_t *hello, int attempt, int error,
                       const reply_t *reply, int fd)
{
    const monitor_service_t *service = service_for(arg, hello);
    if (service && service->handshakes.on_connect)
        service->handshakes.on_connect(service->arg, hello, attempt, error, reply, fd);
    else
        socket_close(&fd);
}

static void on_unreachable(void *arg, int rank, int error)
{
    monitor_t *monitor = arg;
    control_set_time(monitor->control, context_clock(monitor->context));
    control_connect_failed(monitor->control, rank, end_of_connect(monitor, rank, error));
}

void port_take_overlay(monitor_t *monitor)
{
    overlay_t *overlay = monitor->context->overlay;
    overlay->owner = (handshake_handler_t){monitor, on_hello, on_accept, on_connect};
    overlay->on_unreachable = on_unreachable;
    overlay->info_of = monitor_info_of;
}
