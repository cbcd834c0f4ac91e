/* `tutti top --prometheus`: the figures as gauges, in Prometheus's text format. The samples of a
 * metric must stand together, so it goes through all jobs for each metric. */
#include <math.h>
#include <stddef.h>

#include "tools/top/snapshot.h"

/* `offset` is that of its figure. An "info" metric has none: it is 1, and has further labels. */
typedef struct {
    const char *name, *help;
    size_t offset;
} metric_t;

static const metric_t team_metrics[] = {
    {"tutti_team_info", "A team's description, members and status.", 0},
    {"tutti_team_calls_per_second", "The team's collectives and messages.",
     offsetof(team_figures_t, calls_per_second)},
    {"tutti_team_bytes_per_second", "The sizes of the team's collectives and messages.",
     offsetof(team_figures_t, bytes_per_second)},
    {"tutti_team_latency_seconds", "The mean time from the posting of a call to its end.",
     offsetof(team_figures_t, latency)},
};

static const metric_t rank_metrics[] = {
    {"tutti_rank_info", "A rank's process, state and transport.", 0},
    {"tutti_rank_delays_ratio", "The share of the time in which the rank kept others waiting.",
     offsetof(rank_figures_t, delays)},
    {"tutti_rank_waits_ratio", "The share of the time in which the rank waited for others.",
     offsetof(rank_figures_t, waits)},
};

static const metric_t call_metric = {
    "tutti_rank_call_seconds", "For how long the rank's oldest call has been in progress.", 0};

static void write_label(buffer_t *out, const char *before, const char *value)
{
    buffer_print(out, "%s=\"", before);
    for (; *value; value++) {
        if (*value == '\\' || *value == '"' || *value == '\n')
            buffer_add(out, "\\", 1);
        buffer_add(out, *value == '\n' ? "n" : value, 1);
    }
    buffer_add(out, "\"", 1);
}

static void write_head(buffer_t *out, const metric_t *metric)
{
    buffer_print(out, "# HELP %s %s\n# TYPE %s gauge\n", metric->name, metric->help, metric->name);
}

/* Prometheus keeps the labels `job` and `instance` for itself. */
static void begin_sample(buffer_t *out, const metric_t *metric, const snapshot_t *job)
{
    buffer_print(out, "%s", metric->name);
    write_label(out, "{job_id", job->job_id);
    write_label(out, ",context", job->context);
}

static double value_of(const metric_t *metric, const void *figures)
{
    return metric->offset ? *(const double *)((const char *)figures + metric->offset) : 1;
}

static void write_team(buffer_t *out, const metric_t *metric, const snapshot_t *job,
                       const team_figures_t *team)
{
    if (isnan(value_of(metric, team)))
        return;
    begin_sample(out, metric, job);
    write_label(out, ",team_id", team->id);
    write_label(out, ",team", team->name);
    if (!metric->offset) {
        write_label(out, ",description", team->description);
        write_label(out, ",status", team->status);
        buffer_print(out, ",size=\"%d\",first_rank=\"%d\"", team->size, team->first_rank);
    }
    buffer_print(out, "} %.6g\n", value_of(metric, team));
}

static void begin_rank(buffer_t *out, const metric_t *metric, const snapshot_t *job,
                       const rank_figures_t *rank)
{
    begin_sample(out, metric, job);
    buffer_print(out, ",rank=\"%d\"", rank->rank);
    write_label(out, ",host", rank->host);
}

static void write_rank(buffer_t *out, const metric_t *metric, const snapshot_t *job,
                       const rank_figures_t *rank)
{
    if (isnan(value_of(metric, rank)))
        return;
    begin_rank(out, metric, job, rank);
    if (!metric->offset) {
        buffer_print(out, ",pid=\"%d\"", rank->pid);
        write_label(out, ",state", rank->state);
        write_label(out, ",transport", rank->transport);
    }
    buffer_print(out, "} %.6g\n", value_of(metric, rank));
}

static void write_call(buffer_t *out, const snapshot_t *job, const rank_figures_t *rank)
{
    const call_figures_t *call = &rank->call;
    if (!call->text || call->has_ended || isnan(call->seconds))
        return;
    begin_rank(out, &call_metric, job, rank);
    write_label(out, ",team", call->team);
    write_label(out, ",call", call->text);
    write_label(out, ",label", call->label);
    buffer_print(out, "} %.6g\n", call->seconds);
}

void prometheus_write(buffer_t *out, const snapshot_t *jobs, size_t count)
{
    const snapshot_t *end = jobs + count;
    for (size_t m = 0; m < COUNT_OF(team_metrics); m++) {
        write_head(out, &team_metrics[m]);
        for (const snapshot_t *job = jobs; job < end; job++)
            for (size_t i = 0; i < job->team_count; i++)
                write_team(out, &team_metrics[m], job, &job->teams[i]);
    }
    for (size_t m = 0; m < COUNT_OF(rank_metrics); m++) {
        write_head(out, &rank_metrics[m]);
        for (const snapshot_t *job = jobs; job < end; job++)
            for (size_t i = 0; i < job->rank_count; i++)
                write_rank(out, &rank_metrics[m], job, &job->ranks[i]);
    }
    write_head(out, &call_metric);
    for (const snapshot_t *job = jobs; job < end; job++)
        for (size_t i = 0; i < job->rank_count; i++)
            write_call(out, job, &job->ranks[i]);
}
