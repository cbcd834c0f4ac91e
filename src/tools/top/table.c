/* What `tutti top` prints for people: a line about the job, a table of teams and one of ranks. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "tools/top/snapshot.h"

/* The two lines about the job, and for each table an empty line, its head and what it leaves out.
 */
enum { FIXED_LINES = 8 };
enum { MAX_COLUMN_WIDTH = 48 };

typedef struct {
    char text[32];
} figure_text_t;

/* ---- Figures ---- */

static figure_text_t scaled(double figure, const char *const units[4])
{
    figure_text_t result = {"-"};
    int unit = 0;
    for (; figure >= 999.5 && unit < 3; unit++)
        figure /= 1000;
    if (!isnan(figure))
        text_format(result.text, sizeof(result.text), figure < 999.5 ? "%.3g%s" : "%.0f%s", figure,
                    units[unit]);
    return result;
}

static figure_text_t count_text(double count)
{
    return scaled(count, (const char *const[]){"", " k", " M", " G"});
}

static figure_text_t bytes_text(double bytes)
{
    return scaled(bytes, (const char *const[]){" B", " kB", " MB", " GB"});
}

static figure_text_t time_text(double seconds)
{
    return scaled(seconds * 1e9, (const char *const[]){" ns", " us", " ms", " s"});
}

static figure_text_t share_text(double share)
{
    figure_text_t result = {"-"};
    if (!isnan(share))
        text_format(result.text, sizeof(result.text), "%.0f%%", share * 100);
    return result;
}

/* ---- The job's own text, which must not steer the terminal or begin a row ---- */

static size_t character_bytes(const char *text)
{
    return max_size(text_character_bytes(text), 1);
}

static int width_of(const char *text)
{
    int width = 0;
    for (; *text; text += character_bytes(text))
        width++;
    return width;
}

static void write_text(buffer_t *out, const char *before, const char *text, int width)
{
    buffer_print(out, "%s", before);
    for (; *text; text += character_bytes(text), width--)
        if (text_is_control(text))
            buffer_add(out, "?", 1);
        else
            buffer_add(out, text, character_bytes(text));
    buffer_print(out, "%*s", max_int(width, 0), "");
}

static void widen(int *width, const char *text)
{
    *width = min_int(max_int(*width, width_of(text)), MAX_COLUMN_WIDTH);
}

/* ---- The tables ---- */

static void write_rest(buffer_t *out, size_t shown, size_t count, const char *what)
{
    if (shown < count)
        buffer_print(out, "(and %zu more %s; a taller window, a pipe or --json shows all)\n",
                     count - shown, what);
}

static void write_teams(buffer_t *out, const snapshot_t *job, size_t count)
{
    int name_width = width_of("TEAM");
    for (size_t i = 0; i < count; i++)
        widen(&name_width, job->teams[i].name);
    buffer_print(out, "\n%-*s  RANKS  FIRST  CALLS/S  BYTES/S  LATENCY  STATUS\n", name_width,
                 "TEAM");
    for (const team_figures_t *team = job->teams; team < job->teams + count; team++) {
        write_text(out, "", team->name, name_width);
        buffer_print(out, "  %5d  %5d  %7s  %7s  %7s", team->size, team->first_rank,
                     count_text(team->calls_per_second).text,
                     bytes_text(team->bytes_per_second).text, time_text(team->latency).text);
        write_text(out, "  ", team->status, 0);
        write_text(out, *team->description ? "  " : "", team->description, 0);
        buffer_print(out, "\n");
    }
    write_rest(out, count, job->team_count, "teams");
}

static void write_call(buffer_t *out, const call_figures_t *call)
{
    if (!call->text)
        return;
    if (!isnan(call->seconds))
        buffer_print(out, "  %s", time_text(call->seconds).text);
    write_text(out, call->has_ended ? " after " : " in ", call->text, 0);
    if (call->sequence)
        buffer_print(out, " #%" PRId64, call->sequence);
    if (*call->label) {
        write_text(out, " \"", call->label, 0);
        buffer_print(out, "\"");
    }
    write_text(out, *call->team ? " on " : "", call->team, 0);
}

static void write_ranks(buffer_t *out, const snapshot_t *job, size_t count)
{
    int host_width = width_of("HOST");
    int state_width = width_of("STATE");
    int transport_width = width_of("TRANSPORT");
    for (size_t i = 0; i < count; i++) {
        widen(&host_width, job->ranks[i].host);
        widen(&state_width, job->ranks[i].state);
        widen(&transport_width, job->ranks[i].transport);
    }
    buffer_print(out, "\n RANK  DELAYS  WAITS  %-*s  %-*s      PID  %-*s  CALL\n", state_width,
                 "STATE", host_width, "HOST", transport_width, "TRANSPORT");
    for (const rank_figures_t *rank = job->ranks; rank < job->ranks + count; rank++) {
        buffer_print(out, "%5d  %6s  %5s", rank->rank, share_text(rank->delays).text,
                     share_text(rank->waits).text);
        write_text(out, "  ", rank->state, state_width);
        write_text(out, "  ", rank->host, host_width);
        buffer_print(out, "  %7d", rank->pid);
        write_text(out, "  ", *rank->transport ? rank->transport : "-",
                   rank->call.text ? transport_width : 0);
        write_call(out, &rank->call);
        buffer_print(out, "\n");
    }
    write_rest(out, count, job->rank_count, "ranks");
}

static void write_summary(buffer_t *out, const snapshot_t *job)
{
    write_text(out, "Job ", job->job_id, 0);
    buffer_print(out, ": %zu rank%s and %s%zu team%s", job->rank_count,
                 job->rank_count == 1 ? "" : "s", job->lacks_teams ? "more than " : "",
                 job->team_count, job->team_count == 1 ? "" : "s");
    if (job->seconds == 0) {
        buffer_print(out, "\nThe figures follow after the next interval.\n");
        return;
    }
    buffer_print(out, job->seconds < 10 ? ", over the last %.2g s\n" : ", over the last %.0f s\n",
                 job->seconds);
    if (job->has_straggler)
        buffer_print(out, "Rank %d keeps the others waiting for %s of the time.\n",
                     job->ranks->rank, share_text(job->ranks->delays).text);
    else
        buffer_print(out, "No single rank keeps the others waiting.\n");
}

/* Where not all rows fit, the teams get a third of them. */
void table_write(buffer_t *out, const snapshot_t *job, size_t lines)
{
    size_t rows = max_size(lines, FIXED_LINES + 3) - FIXED_LINES;
    size_t teams =
        min_size(job->team_count, max_size(rows / 3, rows - min_size(rows, job->rank_count)));
    write_summary(out, job);
    write_teams(out, job, teams);
    write_ranks(out, job, min_size(job->rank_count, rows - teams));
}
