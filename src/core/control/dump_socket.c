/* Dumps on request: `tutti diagnose --job` connects to each rank of its machine, and those ask the
 * ranks of the others. The command may be unable to read those dumps, so one of this machine's also
 * has the present stack of the rank elsewhere that holds the job up. `tutti top` connects to
 * the same socket, and is handed to watchers.c. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "core/context/clock.h"
#include "core/control/internal.h"
#include "core/diagnostics/incident.h"
#include "utils/text.h"

/* Requests that come within this time of each other are one. */
#define REQUEST_SECONDS 1.0

void monitor_socket_prefix(const char *job_id, char *prefix, size_t capacity)
{
    text_format(prefix, capacity, "tutti/dump/%u/", geteuid());
    if (job_id)
        text_append(prefix, capacity, "%016" PRIx64 "/", hash_bytes(0, job_id, strlen(job_id)));
}

int dump_socket_open(const context_t *context)
{
    char prefix[80];
    monitor_socket_prefix(context->job_id, prefix, sizeof(prefix));
    endpoint_t endpoint = endpoint_from_name("%s%016" PRIx64 "/%016" PRIx64, prefix, context->id,
                                             context->overlay->own.name);
    int fd = socket_listen(&endpoint);
    if (fd < 0) {
        error_write_system(errno, "`tutti top` and `tutti diagnose --job` will not find this rank");
        log_line(&context->settings.logger, TUTTI_LOG_WARN, "%s", error_last());
    }
    return fd;
}

static bool is_new_request(monitor_t *monitor)
{
    double previous = monitor->dump_asked_at;
    monitor->dump_asked_at = clock_seconds();
    return monitor->dump_asked_at - previous > REQUEST_SECONDS;
}

void dump_socket_serve(monitor_t *monitor)
{
    int fd = socket_accept(monitor->dump_socket);
    if (fd < 0 && errno != EAGAIN)
        monitor->dump_socket_rests_until = clock_seconds() + REQUEST_SECONDS;
    if (fd < 0 || !socket_peer_is_same_user(fd)) {
        socket_close(&fd);
        return;
    }
    if (socket_peer_has_name(fd)) {
        watchers_add(monitor, fd);
        return;
    }
    if (is_new_request(monitor))
        control_request_dumps(monitor->control);
    if (!monitor->context->present_stack || monitor->dump_asker >= 0) {
        incident_request_dump(monitor->context, fd, NULL);
        return;
    }
    monitor->dump_asker = fd;
    monitor->dump_asker_since = context_clock(monitor->context);
}

bool dump_socket_advance(monitor_t *monitor)
{
    holdup_t holdup;
    if (monitor->dump_asker < 0)
        return false;
    if (!control_find_holdup(monitor->control, monitor->dump_asker_since, &holdup))
        return true;
    const process_info_t *info =
        holdup.rank >= 0 ? monitor_info_of(monitor->context, holdup.rank) : NULL;
    incident_request_dump(
        monitor->context, monitor->dump_asker,
        info ? &(dump_holdup_t){holdup.rank, info->pid, info->host_name, holdup.stack} : NULL);
    monitor->dump_asker = -1;
    return true;
}

void dump_socket_handle_request(monitor_t *monitor, int origin)
{
    context_t *context = monitor->context;
    if (is_new_request(monitor) &&
        monitor_port.machine_of(monitor, origin) != context->overlay->own.machine)
        incident_request_dump(context, -1, NULL);
}
