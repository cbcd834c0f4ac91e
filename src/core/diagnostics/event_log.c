#include "core/diagnostics/event_log.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>
#include <unistd.h>

#include "utils/buffer.h"
#include "utils/socket.h"
#include "utils/text.h"

const char *event_of(tutti_status_t status)
{
    static const char *const names[] = {"timeout", "mismatch", "peer_lost", "abort"};
    return status <= TUTTI_ERR_TIMEOUT && status >= TUTTI_ERR_ABORTED
               ? names[TUTTI_ERR_TIMEOUT - status]
               : "error";
}

static bool is_file(const char *target)
{
    return *target && strcmp(target, "stderr") != 0 && strcmp(target, "syslog") != 0;
}

/* It is opened for each line, so that the file can be rotated under a running job. */
static int open_log(const char *path)
{
    return open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
}

tutti_status_t event_log_check(const context_t *context)
{
    const value_t *target = &context->settings.values[SETTING_EVENT_LOG];
    int fd = is_file(target->text) ? open_log(target->text) : -1;
    if (is_file(target->text) && fd < 0 && errno != ENOSPC && errno != EDQUOT)
        return error_set(TUTTI_ERR_CONFIG, "TUTTI_EVENT_LOG=%.400s (from %s): %s", target->text,
                         target->origin, text_errno(errno));
    socket_close(&fd);
    return TUTTI_OK;
}

static void compose(buffer_t *line, const context_t *context, const char *event,
                    const team_state_t *team, uint64_t sequence)
{
    struct timespec now;
    struct tm parts;
    char time[32];
    char host[64] = "";
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(time, sizeof(time), "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    gethostname(host, sizeof(host) - 1);
    buffer_print(line, "{\"version\": 1, \"time\": \"%s.%06ldZ\", \"event\": \"%s\"", time,
                 now.tv_nsec / 1000, event);
    buffer_json(line, ", \"job_id\": ",
                *context->job_id ? context->job_id
                                 : setting_text(&context->settings, SETTING_JOB_ID));
    buffer_json(line, ", \"host\": ", host);
    buffer_print(line, ", \"pid\": %d, \"rank\": %d, \"size\": %d", getpid(), context->job.rank,
                 context->job.size);
    buffer_json(line, ", \"team\": ", team ? team->rank_map->name : "");
    if (team)
        buffer_print(line, ", \"team_id\": \"%016" PRIx64 "\", \"team_size\": %d", team->group.id,
                     team->group.size);
    buffer_print(line, ", \"sequence\": %" PRIu64, sequence);
}

void event_log_write(const context_t *context, const char *event, const team_state_t *team,
                     uint64_t sequence, uint64_t incident, const char *message)
{
    const char *target = setting_text(&context->settings, SETTING_EVENT_LOG);
    if (!target || !*target) /* NULL if start-up failed before there were settings */
        return;
    buffer_t line = {0};
    compose(&line, context, event, team, sequence);
    if (incident)
        buffer_print(&line, ", \"incident\": \"%016" PRIx64 "\"", incident);
    if (*message)
        buffer_json(&line, ", \"message\": ", message);
    buffer_print(&line, "}\n");
    /* One write to a file opened for appending keeps the lines of many processes whole. */
    int fd = is_file(target) ? open_log(target) : -1;
    int error = line.failed ? ENOMEM : 0;
    if (is_file(target))
        error = fd < 0 ? errno : buffer_write(&line, fd);
    else if (!error && strcmp(target, "stderr") == 0)
        fputs(line.data, stderr);
    else if (!error)
        syslog(LOG_USER | (*message ? LOG_WARNING : LOG_INFO), "%s", line.data);
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (error && !atomic_flag_test_and_set(&warned))
        log_line(&context->settings.logger, TUTTI_LOG_WARN,
                 "events are being lost: cannot write to %s: %s", target, text_errno(error));
    socket_close(&fd);
    buffer_free(&line);
}
