#include "core/diagnostics/incident.h"

#include <stdlib.h>

#include "core/diagnostics/event_log.h"
#include "utils/socket.h"
#include "utils/text.h"
#include "utils/writer.h"

/* A dump lists every team, so if each of many teams failed for a cause of its own, the cost would
 * be quadratic. With more teams than this, the incidents within BURST_SECONDS of a dump share the
 * next one. */
enum { FEW_TEAMS = 64 };
#define BURST_SECONDS 1.0

/* ---- In the writer's thread ---- */

typedef struct {
    writer_job_t job;
    dump_t *dump;
    logger_t logger;
    int fd; /* of whoever has asked for it, or -1 */
    bool is_of_failure;
} dump_job_t;

static void format_dump(writer_job_t *job)
{
    dump_format(CONTAINER_OF(job, dump_job_t, job)->dump);
}

static void write_dump(writer_job_t *job)
{
    const dump_job_t *own = CONTAINER_OF(job, dump_job_t, job);
    int problem = dump_write(own->dump, NULL);
    if (problem)
        log_line(&own->logger, TUTTI_LOG_WARN, "cannot write the dump %s: %s; see TUTTI_DUMP_DIR",
                 dump_path(own->dump), text_errno(problem));
    else if (own->fd >= 0)
        socket_send(own->fd, dump_path(own->dump), DUMP_PATH_BYTES, -1, 0);
}

static void release_dump(writer_job_t *job)
{
    dump_job_t *own = CONTAINER_OF(job, dump_job_t, job);
    if (own->is_of_failure)
        error_record_ended();
    dump_free(own->dump);
    socket_close(&own->fd);
    free(own);
}

/* ---- Dumps ---- */

/* Without an error it is a request. False for lack of memory. */
static bool begin_dump(context_t *context, const char *reason, const char *error, int fd,
                       const dump_holdup_t *holdup)
{
    dump_job_t *own = malloc(sizeof(*own));
    dump_t *dump = own ? dump_take(context, reason, error, holdup) : NULL;
    if (!dump) {
        free(own);
        socket_close(&fd);
        return false;
    }
    *own = (dump_job_t){{.prepare = format_dump, .write = write_dump, .release = release_dump},
                        dump,
                        context->settings.logger,
                        fd,
                        .is_of_failure = *error != '\0'};
    if (own->is_of_failure) {
        text_format(context->incidents.dump_path, DUMP_PATH_BYTES, "%s", dump_path(dump));
        error_record_begun();
    }
    return writer_submit(context->dump_writer, &own->job);
}

void incident_request_dump(context_t *context, int fd, const dump_holdup_t *holdup)
{
    ASSERT(lock_is_held(&context->watch));
    if (writer_has_room(context->dump_writer))
        begin_dump(context, "request", "", fd, holdup);
    else
        socket_close(&fd);
}

void incident_tick(context_t *context)
{
    incidents_t *incidents = &context->incidents;
    ASSERT(lock_is_held(&context->watch));
    if (incidents->undumped_status == TUTTI_OK || !writer_has_room(context->dump_writer) ||
        !begin_dump(context, event_of(incidents->undumped_status), incidents->undumped_error, -1,
                    NULL))
        return;
    incidents->undumped_status = TUTTI_OK;
    incidents->dumped_at = clock_seconds();
}

static void dump_incident(context_t *context, tutti_status_t status, const char *error)
{
    incidents_t *incidents = &context->incidents;
    if (!dump_has_records(context))
        return;
    incidents->undumped_status = status;
    text_format(incidents->undumped_error, sizeof(incidents->undumped_error), "%s", error);
    if (clock_seconds() >= incidents->dumped_at + BURST_SECONDS ||
        dump_team_count(context) <= FEW_TEAMS)
        incident_tick(context);
}

/* Returns whether a dump is still put off. */
static bool catch_up(context_t *context)
{
    lock_take(&context->watch);
    incident_tick(context);
    bool is_behind = context->incidents.undumped_status != TUTTI_OK;
    lock_release(&context->watch);
    return is_behind;
}

void incident_flush(context_t *context, bool is_leaving)
{
    ASSERT(!lock_is_held(&context->lock) && !lock_is_held(&context->watch));
    if (is_leaving && catch_up(context)) {
        writer_flush(context->dump_writer);
        catch_up(context);
    }
    writer_flush(context->dump_writer);
    writer_flush(context->log_writer);
}

/* ---- Failures ---- */

/* Returns whether it is new. */
static bool remember(context_t *context, uint64_t incident)
{
    incidents_t *incidents = &context->incidents;
    for (size_t i = 0; i < min_size(incidents->count, COUNT_OF(incidents->recent)); i++)
        if (incidents->recent[i] == incident)
            return false;
    incidents->recent[incidents->count++ % COUNT_OF(incidents->recent)] = incident;
    return true;
}

/* The oldest collective in progress, or else the last one. */
static uint64_t current_sequence(const team_state_t *team)
{
    uint64_t finished = team->finished;
    return finished + (history_posted(&team->history) > finished);
}

void incident_fail_team(team_state_t *team, tutti_status_t status, uint64_t incident,
                        const char *text)
{
    context_t *context = team->context;
    ASSERT(lock_is_held(&context->watch) && status < 0);
    if (team->status != TUTTI_OK)
        return;
    text_format(team->error, sizeof(team->error), "%s failed: %s",
                rank_map_title(team->rank_map).text, text);
    team->rank_map->status = status;
    if (remember(context, incident)) {
        dump_incident(context, status, team->error);
        event_log_write_failure(team, status, current_sequence(team), incident);
    }
    if (*context->incidents.dump_path)
        text_append(team->error, sizeof(team->error),
                    ". This rank's last calls are in %s; run `tutti diagnose` on that folder",
                    context->incidents.dump_path);
    team->status = status;
    team_state_changed(team);
}
