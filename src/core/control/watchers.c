/* Watchers: the connections of `tutti top` to this rank's local socket.
 *
 * The monitor sends WATCHER_HELLO at once, so that the command can tell a running rank from a
 * stopped one. It then surveys the job, and sends the length of a JSON text, as a uint64_t, and the
 * text. Watchers that wait at the same time share a survey. The monitor never waits for one. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "core/context/clock.h"
#include "core/control/internal.h"

/* For the survey, and for a watcher that does not read. */
#define PATIENCE_SECONDS 10.0
/* Between writes to a socket that is full. */
#define WRITE_GAP_SECONDS 0.002

static void dismiss(watcher_t *watcher)
{
    socket_close(&watcher->fd);
    buffer_free(&watcher->reply);
}

void watchers_add(monitor_t *monitor, int fd)
{
    if (monitor->watcher_count == MAX_WATCHERS ||
        socket_send(fd, WATCHER_HELLO, sizeof(WATCHER_HELLO), -1, 0) != 0) {
        socket_close(&fd);
        return;
    }
    monitor->watchers[monitor->watcher_count++] =
        (watcher_t){.fd = fd, .deadline = clock_seconds() + PATIENCE_SECONDS};
}

static const char *describe_state(peer_state_t state)
{
    if (state == PEER_PRESENT)
        return "unresponsive";
    return state == PEER_LEFT ? "left" : "lost";
}

static void write_reply(const monitor_t *monitor, const job_survey_t *survey, buffer_t *out)
{
    const context_t *context = monitor->context;
    uint64_t bytes = 0;
    buffer_add(out, &bytes, sizeof(bytes));
    buffer_json(out, "{\"job_id\":", context->job_id);
    buffer_print(out, ",\"context\":\"%016" PRIx64 "\",\"missing\":[", context->id);
    for (int rank = 0, count = 0; rank < control_job_size(monitor->control); rank++) {
        if (rank_set_has(survey->answered, rank))
            continue;
        buffer_print(out, "%s", count++ ? "," : "");
        report_begin(rank, monitor_info_of(context, rank), out);
        buffer_print(out, ",\"state\":\"%s\"}",
                     describe_state(control_peer_state(monitor->control, rank)));
    }
    buffer_print(out, "],\"reports\":[");
    buffer_add(out, survey->reports.data, survey->reports.bytes);
    buffer_print(out, "]}");
    out->failed |= survey->reports.failed;
    bytes = out->bytes - sizeof(bytes);
    if (!out->failed)
        memcpy(out->data, &bytes, sizeof(bytes));
}

static bool is_awaited(const monitor_t *monitor)
{
    for (int i = 0; i < monitor->watcher_count; i++)
        if (!monitor->watchers[i].has_reply)
            return true;
    return false;
}

static void advance_survey(monitor_t *monitor)
{
    job_survey_t survey;
    if (!is_awaited(monitor) || !control_survey(monitor->control, &survey))
        return;
    for (watcher_t *watcher = monitor->watchers;
         watcher < monitor->watchers + monitor->watcher_count; watcher++) {
        if (!watcher->has_reply)
            write_reply(monitor, &survey, &watcher->reply);
        watcher->has_reply = true;
    }
    job_survey_free(&survey);
}

/* Returns whether there is more to send. */
static bool send_reply(watcher_t *watcher)
{
    const buffer_t *reply = &watcher->reply;
    while (!reply->failed && watcher->sent < reply->bytes) {
        ssize_t sent = send(watcher->fd, reply->data + watcher->sent, reply->bytes - watcher->sent,
                            MSG_NOSIGNAL);
        if (sent < 0)
            return errno == EAGAIN;
        watcher->sent += (size_t)sent;
    }
    return false;
}

double watchers_serve(monitor_t *monitor)
{
    advance_survey(monitor);
    bool is_sending = false;
    for (int i = monitor->watcher_count; i-- > 0;) {
        watcher_t *watcher = &monitor->watchers[i];
        if (clock_seconds() < watcher->deadline && (!watcher->has_reply || send_reply(watcher))) {
            is_sending |= watcher->has_reply;
            continue;
        }
        dismiss(watcher);
        *watcher = monitor->watchers[--monitor->watcher_count];
    }
    if (!is_awaited(monitor))
        control_drop_survey(monitor->control);
    double due = control_advance(monitor->control);
    return is_sending ? min_double(due, context_clock(monitor->context) + WRITE_GAP_SECONDS) : due;
}

void watchers_dismiss(monitor_t *monitor)
{
    while (monitor->watcher_count > 0)
        dismiss(&monitor->watchers[--monitor->watcher_count]);
}
