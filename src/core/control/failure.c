/* How a team fails: once, for good, on every rank, and on the record before any caller hears. */
#include <inttypes.h>
#include <stdio.h>

#include "coll/signature.h"
#include "core/control/monitor.h"
#include "core/diagnostics/dump.h"
#include "core/diagnostics/event_log.h"
#include "utils/text.h"

static void publish(tutti_team_t *team, tutti_status_t status)
{
    team->status = status;
    monitor_wake_rank(team->context);
}

void team_mark_closed(tutti_team_t *team, const char *text)
{
    if (team->status != TUTTI_OK)
        return;
    text_format(team->error, sizeof(team->error), "%s", text);
    publish(team, TUTTI_ERR_ABORTED);
}

void team_mark_failed(tutti_team_t *team, tutti_status_t status, uint64_t incident,
                      const char *text)
{
    context_t *context = team->context;
    if (team->status != TUTTI_OK)
        return;
    text_format(team->error, sizeof(team->error), "team \"%s\" failed: %s", team->rank_map->name,
                text);
    team->rank_map->status = status;
    /* One lost rank fails many teams in a entry, and is one incident. */
    if (context->last_incident != incident) {
        context->last_incident = incident;
        event_log_write(context, event_of(status), team,
                        team->finished + (history_posted(&team->history) > team->finished),
                        incident, team->error);
        if (!context->recorder.capacity ||
            dump_write(context, NULL, event_of(status), team->error) != 0)
            *context->dump_path = '\0';
        log_line(&context->settings.logger, TUTTI_LOG_INFO, "%s", team->error);
    }
    if (*context->dump_path)
        text_append(team->error, sizeof(team->error),
                    ". This rank's last calls are in %s; run `tutti diagnose` on that folder",
                    context->dump_path);
    publish(team, status);
}

PRINTF_LIKE(3, 0)
static tutti_status_t fail(tutti_team_t *team, tutti_status_t status, const char *format,
                           va_list arguments)
{
    team = team->owner;
    if (team->status == TUTTI_OK) {
        char text[ERROR_BYTES - 640];
        vsnprintf(text, sizeof(text), format, arguments);
        monitor_spread_failure(team, status, text);
        team_mark_failed(team, status, team->group.id, text);
    }
    return team->status;
}

tutti_status_t team_fail_watched(tutti_team_t *team, tutti_status_t status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    status = fail(team, status, format, arguments);
    va_end(arguments);
    return status;
}

tutti_status_t team_fail(tutti_team_t *team, tutti_status_t status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&team->context->watch);
    status = fail(team, status, format, arguments);
    pthread_mutex_unlock(&team->context->watch);
    va_end(arguments);
    return status;
}

tutti_status_t team_fail_mismatch(tutti_team_t *team, uint64_t sequence, tutti_signature_t mine,
                                  int world_rank, tutti_signature_t theirs)
{
    const overlay_t *overlay = &team->context->overlay;
    /* The signature holds 24 bits of the peer's sequence number. */
    int64_t ahead =
        (int64_t)((theirs.which >> 40 << 40) - (mine.which >> 40 << 40)) / ((int64_t)1 << 40);
    return team_fail_watched(team, TUTTI_ERR_MISMATCH,
                             "the ranks made different calls: %s called %s as #%" PRIu64
                             ", but %s called %s as #%" PRIu64,
                             overlay_name(overlay, overlay->rank).text,
                             signature_describe(mine).text, sequence,
                             overlay_name(overlay, world_rank).text,
                             signature_describe(theirs).text, sequence + (uint64_t)ahead);
}
