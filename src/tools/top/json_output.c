/* `tutti top --json`, as docs/watching.md describes it. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "tools/top/snapshot.h"

#define TOP_VERSION "1.0"

static void write_figure(buffer_t *out, const char *key, double figure)
{
    if (isnan(figure))
        buffer_print(out, ", \"%s\": null", key);
    else
        buffer_print(out, ", \"%s\": %.6g", key, figure);
}

static void write_team(buffer_t *out, const team_figures_t *team)
{
    buffer_json(out, "\n    {\"id\": ", team->id);
    buffer_json(out, ", \"name\": ", team->name);
    buffer_json(out, ", \"description\": ", team->description);
    buffer_print(out, ", \"size\": %d, \"first_rank\": %d", team->size, team->first_rank);
    buffer_json(out, ", \"status\": ", team->status);
    write_figure(out, "calls_per_second", team->calls_per_second);
    write_figure(out, "bytes_per_second", team->bytes_per_second);
    write_figure(out, "latency_seconds", team->latency);
    buffer_print(out, "}");
}

static void write_call(buffer_t *out, const call_figures_t *call)
{
    if (!call->text) {
        buffer_print(out, ", \"call\": null");
        return;
    }
    buffer_json(out, ", \"call\": {\"text\": ", call->text);
    buffer_json(out, ", \"label\": ", call->label);
    buffer_json(out, ", \"team\": ", call->team);
    buffer_print(out, ", \"sequence\": %" PRId64 ", \"has_ended\": %s", call->sequence,
                 call->has_ended ? "true" : "false");
    write_figure(out, "seconds", call->seconds);
    buffer_print(out, "}");
}

static void write_rank(buffer_t *out, const rank_figures_t *rank)
{
    buffer_print(out, "\n    {\"rank\": %d", rank->rank);
    buffer_json(out, ", \"host\": ", rank->host);
    buffer_print(out, ", \"pid\": %d", rank->pid);
    buffer_json(out, ", \"state\": ", rank->state);
    buffer_json(out, ", \"transport\": ", rank->transport);
    write_figure(out, "delays", rank->delays);
    write_figure(out, "waits", rank->waits);
    write_call(out, &rank->call);
    buffer_print(out, "}");
}

static void write_job(buffer_t *out, const snapshot_t *job)
{
    buffer_json(out, "\n  {\"job_id\": ", job->job_id);
    buffer_json(out, ", \"context\": ", job->context);
    write_figure(out, "seconds", job->seconds);
    if (job->has_straggler)
        buffer_print(out, ", \"straggler\": %d", job->ranks->rank);
    else
        buffer_print(out, ", \"straggler\": null");
    buffer_print(out, ", \"lacks_teams\": %s,\n   \"teams\": [",
                 job->lacks_teams ? "true" : "false");
    for (size_t i = 0; i < job->team_count; i++) {
        buffer_print(out, "%s", i ? "," : "");
        write_team(out, &job->teams[i]);
    }
    buffer_print(out, "],\n   \"ranks\": [");
    for (size_t i = 0; i < job->rank_count; i++) {
        buffer_print(out, "%s", i ? "," : "");
        write_rank(out, &job->ranks[i]);
    }
    buffer_print(out, "]}");
}

void json_write_snapshots(buffer_t *out, const snapshot_t *jobs, size_t count,
                          const buffer_t *notes)
{
    buffer_print(out, "{\"format\": \"tutti-top\", \"version\": \"" TOP_VERSION "\", \"jobs\": [");
    for (size_t i = 0; i < count; i++) {
        buffer_print(out, "%s", i ? "," : "");
        write_job(out, &jobs[i]);
    }
    buffer_print(out, "],\n \"notes\": [");
    for (size_t at = 0; at < notes->bytes; at += strlen(notes->data + at) + 1)
        buffer_json(out, at ? ", " : "", notes->data + at);
    buffer_print(out, "]}\n");
}
