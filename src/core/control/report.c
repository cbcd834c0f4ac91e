/* A rank's report for `tutti top`: a JSON object with its meter's readings, and the call that it is
 * in. src/tools/top/figures.c reads it. The command may be of another release than the job, so
 * fields are only ever added. */
#include <inttypes.h>
#include <stdlib.h>

#include "coll/signature.h"
#include "core/context/clock.h"
#include "core/control/internal.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/meter.h"
#include "utils/text.h"

/* They bound a report's size, and the time for which the monitor makes it. */
enum { MAX_TEAMS = 256, MAX_RECORDS = 2048 };

typedef struct {
    const context_t *context;
    buffer_t *out;
    rank_set_t missing;
    uint64_t now;
    double ns_per_tick;
    record_t *records;
    size_t record_count;
    uint64_t first_id;
} report_t;

static int64_t nanoseconds(const report_t *report, uint64_t ticks)
{
    return (int64_t)((double)(int64_t)ticks * report->ns_per_tick);
}

/* ---- The call ---- */

static bool is_message(const record_t *record)
{
    int code = signature_code(record->signature);
    return code < TUTTI_COLLECTIVE_COUNT && collective_traits[code].point_to_point;
}

/* Of its messages, a team waits only for the oldest that is not open-ended. */
static bool is_awaited(const report_t *report, const record_t *record)
{
    if (record->state == RECORD_ENDED)
        return false;
    const team_state_t *team = team_state_find(report->context, record->team);
    return team && (!is_message(record) || team->p2p_wait == record->sequence);
}

static void begin_call(buffer_t *out, const char *text, const team_state_t *team, bool has_ended)
{
    buffer_json(out, ",\"call\":{\"text\":", text);
    buffer_json(out, ",\"team\":", team ? team->rank_map->name : "");
    buffer_print(out, ",\"has_ended\":%s", has_ended ? "true" : "false");
}

static void write_recorded_call(const report_t *report, size_t index)
{
    const record_t *record = &report->records[index];
    bool has_ended = record->state == RECORD_ENDED;
    call_text_t call = is_message(record) ? message_describe(record->sequence)
                                          : signature_describe(record->signature);
    begin_call(report->out, call.text, team_state_find(report->context, record->team), has_ended);
    if (!is_message(record))
        buffer_print(report->out, ",\"sequence\":%" PRIu64, record->sequence);
    char label[RECORD_LABEL_BYTES];
    text_abridge(label, sizeof(label), record->label);
    const char *whole =
        recorder_text_of(report->context->recorder, RECORD_LONG_LABEL, report->first_id + index);
    buffer_json(report->out, ",\"label\":", whole ? whole : label);
    buffer_print(report->out, ",\"age_ns\":%" PRId64 "}",
                 nanoseconds(report, report->now - (has_ended ? record->ended : record->posted)));
}

/* An agreement, or a call that the recorder no longer has. False if the team has neither. */
static bool write_unrecorded_call(buffer_t *out, const team_state_t *team)
{
    uint64_t oldest = team->finished + 1;
    uint64_t posted = history_posted(&team->history);
    uint64_t message = team->p2p_wait;
    if (team->agreeing_in) {
        begin_call(out, team->agreeing_in, team, false);
        buffer_print(out, ",\"age_ns\":%" PRId64 "}",
                     (int64_t)((context_clock(team->context) - team->agreeing_since) * 1e9));
    } else if (meter_has_collective(team)) {
        call_text_t call = {"a collective"};
        if (posted - oldest < HISTORY_RECENT - 1)
            call = signature_describe(history_signature(&team->history, oldest));
        begin_call(out, call.text, team, false);
        buffer_print(out, ",\"sequence\":%" PRIu64 "}", oldest);
    } else if (message) {
        begin_call(out, message_describe(message).text, team, false);
        buffer_print(out, "}");
    } else {
        return false;
    }
    return true;
}

/* The oldest call in progress, or else the last that has ended. */
static void write_call(const report_t *report)
{
    for (size_t i = 0; i < report->record_count; i++)
        if (is_awaited(report, &report->records[i])) {
            write_recorded_call(report, i);
            return;
        }
    FOR_EACH_TEAM (team, report->context)
        if (write_unrecorded_call(report->out, team))
            return;
    for (size_t i = report->record_count; i-- > 0;)
        if (report->records[i].state == RECORD_ENDED) {
            write_recorded_call(report, i);
            return;
        }
}

/* ---- Transports ---- */

static bool has_recorded_call(const report_t *report, int lib)
{
    for (size_t i = 0; i < report->record_count; i++)
        if (report->records[i].lib == lib)
            return true;
    return false;
}

/* Calls that `hier` nests are not recorded, so a transport counts as soon as it reaches a peer. */
static void write_transports(const report_t *report)
{
    const context_t *context = report->context;
    char text[4 * sizeof(context->routes[0].name)] = "";
    for (int lib = 0; lib < context->lib_names.count; lib++) {
        const route_t *route = &context->routes[lib];
        bool is_used = route->reach == REACH_HOSTS ||
                       (route->reach == REACH_HOST && context->job.host_size > 1) ||
                       (route->reach != REACH_NONE && has_recorded_call(report, lib));
        if (is_used)
            text_append(text, sizeof(text), "%s%s", *text ? ", " : "", route->name);
    }
    buffer_json(report->out, ",\"transport\":", text);
}

/* ---- Teams and peers ---- */

static void write_missing_members(const report_t *report, const tutti_group_t *group)
{
    buffer_print(report->out, ",\"missing\":[");
    for (int i = 0, count = 0; report->missing.count && i < group->size; i++)
        if (rank_set_has(report->missing, group->world_ranks[i]))
            buffer_print(report->out, "%s%d", count++ ? "," : "", group->world_ranks[i]);
    buffer_print(report->out, "]");
}

static void write_team(const report_t *report, const team_state_t *team, bool is_first)
{
    const team_meter_t *meter = &team->meter;
    buffer_t *out = report->out;
    tutti_status_t status = team->status;
    buffer_print(out, "%s{\"id\":\"%016" PRIx64 "\",\"size\":%d,\"first_rank\":%d",
                 is_first ? "" : ",", team->group.id, team->group.size, team->group.world_ranks[0]);
    buffer_json(out, ",\"name\":", team->rank_map->name);
    buffer_json(out, ",\"description\":", team->rank_map->description);
    buffer_json(out, ",\"status\":", status == TUTTI_OK ? "ok" : event_of(status));
    buffer_print(out,
                 ",\"collectives\":%" PRIu64 ",\"collective_bytes\":%" PRIu64 ",\"sends\":%" PRIu64
                 ",\"sent_bytes\":%" PRIu64 ",\"receives\":%" PRIu64 ",\"timed\":%" PRIu64
                 ",\"timed_ns\":%" PRId64 ",\"in_collectives_ns\":%" PRId64,
                 meter->collectives, meter->collective_bytes, meter->sends, meter->sent_bytes,
                 meter->receives, meter->timed_calls, nanoseconds(report, meter->timed_ticks),
                 nanoseconds(report, meter_collective_ticks(team, report->now)));
    write_missing_members(report, &team->group);
    buffer_print(out, "}");
}

static bool has_readings(const report_t *report, const team_state_t *team)
{
    return team->meter.message_mark || team->p2p_wait || meter_collective_ticks(team, report->now);
}

/* Unless "has_all_readings" is false, a team that is left out has only zeros. */
static void write_teams(const report_t *report)
{
    int busy = 0;
    FOR_EACH_TEAM (team, report->context)
        busy += has_readings(report, team);
    int written = 0;
    int left_out = 0;
    int room_for_idle = MAX_TEAMS - busy;
    buffer_print(report->out, ",\"teams\":[");
    FOR_EACH_TEAM (team, report->context) {
        if (written < MAX_TEAMS && (has_readings(report, team) || room_for_idle-- > 0))
            write_team(report, team, written++ == 0);
        else
            left_out++;
    }
    buffer_print(report->out, "],\"teams_left_out\":%d,\"has_all_readings\":%s", left_out,
                 busy <= MAX_TEAMS ? "true" : "false");
}

static void write_awaited_peers(const report_t *report)
{
    int size = peers_count(report->context);
    uint64_t *ticks = calloc((size_t)size + 1, sizeof(*ticks));
    report->out->failed |= !ticks;
    if (!ticks)
        return;
    meter_message_ticks(report->context, report->now, ticks, size);
    buffer_print(report->out, ",\"awaited\":[");
    for (int rank = 0, count = 0; rank < size; rank++)
        if (ticks[rank])
            buffer_print(report->out, "%s{\"rank\":%d,\"ns\":%" PRId64 "}", count++ ? "," : "",
                         rank, nanoseconds(report, ticks[rank]));
    buffer_print(report->out, "]");
    free(ticks);
}

void report_begin(int rank, const process_info_t *info, buffer_t *out)
{
    char host[sizeof(info->host_name)];
    text_format(host, sizeof(host), "%.*s", (int)sizeof(host) - 1, info ? info->host_name : "");
    buffer_print(out, "{\"rank\":%d,\"pid\":%d", rank, info ? info->pid : 0);
    buffer_json(out, ",\"host\":", host);
}

void report_write(void *monitor, rank_set_t missing, buffer_t *out)
{
    const context_t *context = ((const monitor_t *)monitor)->context;
    recorder_t *recorder = context->recorder;
    meter_renew(recorder);
    report_t report = {context, out, missing, .records = malloc(MAX_RECORDS * sizeof(record_t))};
    if (report.records)
        report.record_count =
            recorder_snapshot(recorder, MAX_RECORDS, report.records, &report.first_id);
    report.now = recorder_ticks();
    report.ns_per_tick = recorder_ns_per_tick(recorder);

    report_begin(context->job.rank, peer_info(context, context->job.rank), out);
    buffer_print(out, ",\"metered_since\":\"%" PRIx64 "\",\"metered_ns\":%" PRId64,
                 recorder->metered_since,
                 nanoseconds(&report, report.now - recorder->metered_since));
    buffer_print(out, ",\"ended_calls\":%" PRIu64, recorder->metered_calls);
    write_teams(&report);
    write_awaited_peers(&report);
    write_transports(&report);
    write_call(&report);
    buffer_print(out, "}");
    free(report.records);
}
