#include "core/diagnostics/event_log.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <syslog.h>
#include <unistd.h>

#include "utils/buffer.h"
#include "utils/socket.h"
#include "utils/standard_streams.h"
#include "utils/text.h"
#include "utils/writer.h"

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
    hold_standard_streams();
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

/* ---- In the writer's thread ---- */

typedef struct {
    writer_job_t job;
    logger_t logger;
    bool is_warning, is_of_failure;
    buffer_t line; /* empty if there is no event log */
    char *remark;  /* for standard error, or NULL */
    char target[];
} event_t;

/* Set when a line finds no room or memory. The next one that is written tells of it. */
static _Atomic bool has_dropped_lines;

static int write_line(const event_t *event)
{
    if (event->line.failed)
        return ENOMEM;
    /* Not through stdio, whose lock the program would wait for. */
    if (strcmp(event->target, "stderr") == 0)
        return buffer_write(&event->line, STDERR_FILENO);
    if (!is_file(event->target)) {
        syslog(LOG_USER | (event->is_warning ? LOG_WARNING : LOG_INFO), "%s", event->line.data);
        return 0;
    }
    /* One write to a file opened for appending keeps the lines of many processes whole. */
    int fd = open_log(event->target);
    int error = fd < 0 ? errno : buffer_write(&event->line, fd);
    socket_close(&fd);
    return error;
}

static void write_event(writer_job_t *job)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    const event_t *event = CONTAINER_OF(job, event_t, job);
    if (event->remark)
        log_line(&event->logger, TUTTI_LOG_INFO, "%s", event->remark);
    if (!*event->target)
        return;
    int error = write_line(event);
    if ((error || has_dropped_lines) && !atomic_flag_test_and_set(&warned))
        log_line(&event->logger, TUTTI_LOG_WARN, "events are being lost: cannot write to %s: %s",
                 event->target, error ? text_errno(error) : "it does not keep up");
}

static void release_event(writer_job_t *job)
{
    event_t *event = CONTAINER_OF(job, event_t, job);
    if (event->is_of_failure)
        error_record_ended();
    buffer_free(&event->line);
    free(event->remark);
    free(event);
}

/* ---- In any thread ---- */

static void compose(buffer_t *line, const context_t *context, const char *event,
                    const team_state_t *team, uint64_t sequence)
{
    struct timespec now;
    struct tm parts;
    char time[32];
    char host[64] = "";
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(time, sizeof(time), "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    own_host_name(host, sizeof(host));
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

/* NULL for lack of memory. */
static event_t *new_event(const context_t *context, const char *name, const team_state_t *team,
                          uint64_t sequence, uint64_t incident, const char *message)
{
    const char *target = setting_text(&context->settings, SETTING_EVENT_LOG);
    event_t *event = calloc(1, sizeof(*event) + strlen(target) + 1);
    if (!event)
        return NULL;
    event->job = (writer_job_t){.write = write_event, .release = release_event};
    event->logger = context->settings.logger;
    event->is_warning = *message != '\0';
    memcpy(event->target, target, strlen(target) + 1);
    if (!*target)
        return event;
    compose(&event->line, context, name, team, sequence);
    if (incident)
        buffer_print(&event->line, ", \"incident\": \"%016" PRIx64 "\"", incident);
    if (*message)
        buffer_json(&event->line, ", \"message\": ", message);
    buffer_print(&event->line, "}\n");
    return event;
}

static void submit(const context_t *context, event_t *event)
{
    if (!event || !writer_submit(context->log_writer, &event->job))
        has_dropped_lines = true;
}

static bool has_event_log(const context_t *context)
{
    const char *target = setting_text(&context->settings, SETTING_EVENT_LOG);
    return target && *target; /* NULL if start-up failed before there were settings */
}

void event_log_write(const context_t *context, const char *event, const team_state_t *team,
                     uint64_t sequence, uint64_t incident, const char *message)
{
    if (has_event_log(context))
        submit(context, new_event(context, event, team, sequence, incident, message));
}

void event_log_write_failure(const team_state_t *team, tutti_status_t status, uint64_t sequence,
                             uint64_t incident)
{
    const context_t *context = team->context;
    bool has_remark = context->settings.logger.level >= TUTTI_LOG_INFO;
    if (!has_event_log(context) && !has_remark)
        return;
    event_t *event = new_event(context, event_of(status), team, sequence, incident, team->error);
    if (event) {
        event->remark = has_remark ? strdup(team->error) : NULL;
        event->is_of_failure = true;
        error_record_begun();
    }
    submit(context, event);
}

void event_log_advise_diagnosis(const context_t *context, char *warning, size_t capacity)
{
    buffer_t advice = {0};
    buffer_print(&advice, ". `tutti diagnose --job ");
    buffer_shell_word(&advice, context->job_id);
    buffer_print(&advice, "` tells more");
    bool fits = !advice.failed && strlen(warning) + advice.bytes < capacity;
    text_append(warning, capacity, "%s",
                fits ? advice.data : ". `tutti diagnose --job` with the job's id tells more");
    buffer_free(&advice);
}

void event_log_warn_of_stall(const team_state_t *team, uint64_t sequence, const char *format, ...)
{
    char text[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof(text), format, arguments);
    va_end(arguments);
    log_line(&team->context->settings.logger, TUTTI_LOG_WARN, "%s", text);
    event_log_write(team->context, "stall", team, sequence, hash_mix(team->group.id, sequence),
                    text);
}
