/* tutti top: its options, and the surveys that it makes of a running job. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "tools/output.h"
#include "tools/top/snapshot.h"
#include "utils/socket.h"

static const char help[] =
    "Usage: tutti top [OPTION]... [--job ID]\n"
    "\n"
    "Shows a running job of yours from any of its hosts, until it ends: each team's calls, bytes\n"
    "and latency, and each rank's state, with the rank that delays the others most first.\n"
    "\n"
    "      --job ID         the job (default: all of yours that have a rank on this host)\n"
    "      --interval TIME  over how long to measure, from 100ms to 1h (default 1s)\n"
    "      --count N        stop after N snapshots\n"
    "      --json           print one snapshot as JSON\n"
    "      --prometheus     print one snapshot in Prometheus's text format\n"
    "\n"
    "Example:\n"
    "  tutti top --job \"$SLURM_JOB_ID\"\n";

#define MIN_INTERVAL_SECONDS 0.1
#define MAX_INTERVAL_SECONDS 3600.0
/* A longer interval has surveys in between, which only keep the ranks' meters running. */
#define RENEWAL_SECONDS (TUTTI_METER_LEASE_SECONDS / 3)

typedef struct {
    const char *job_id;
    double interval;
    int count;
    enum { AS_TABLE, AS_JSON, AS_PROMETHEUS } form;
} options_t;

/* ---- Surveys ---- */

typedef struct survey {
    struct survey *next;
    char *text;
    json_document_t document;
} survey_t;

/* One survey of each job. */
typedef struct {
    survey_t *surveys;
    size_t count;
    buffer_t notes; /* about the jobs that have none; each ends in a zero byte */
    bool has_job;
    double taken_at;
} round_t;

static void take_survey(char *text, const char *problem, void *arg)
{
    round_t *round = arg;
    if (!text) {
        buffer_print(&round->notes, "a job is not shown, since %s", problem);
        buffer_add(&round->notes, "", 1);
        return;
    }
    survey_t **end = &round->surveys;
    while (*end)
        end = &(*end)->next;
    *end = must_allocate(1, sizeof(**end));
    **end = (survey_t){.text = text, .document = json_parse(text, strlen(text))};
    if ((*end)->document.problem)
        fatal("cannot read the job's answer: %s", (*end)->document.problem);
    round->count++;
}

/* Only the first round has to find a job. */
static round_t survey_jobs(const char *job_id, bool is_first)
{
    round_t round = {.taken_at = clock_seconds()};
    tutti_status_t status = tutti_inspect_survey(job_id, take_survey, &round);
    if (is_first || status != TUTTI_ERR_ARGUMENT)
        must(status);
    round.has_job = status == TUTTI_OK;
    return round;
}

static void round_free(round_t *round)
{
    for (survey_t *survey = round->surveys, *next; survey; survey = next) {
        next = survey->next;
        json_free(&survey->document);
        free(survey->text);
        free(survey);
    }
    buffer_free(&round->notes);
}

static void sleep_until(double time)
{
    while (clock_seconds() < time)
        poll_until(NULL, 0, time);
}

static round_t survey_after(const options_t *options, const round_t *last)
{
    double due = max_double(last->taken_at + options->interval, clock_seconds());
    for (double at = last->taken_at + RENEWAL_SECONDS; at < due;) {
        sleep_until(at);
        round_t renewal = survey_jobs(options->job_id, false);
        if (!renewal.has_job)
            return renewal;
        at = renewal.taken_at + RENEWAL_SECONDS;
        round_free(&renewal);
    }
    sleep_until(due);
    return survey_jobs(options->job_id, false);
}

/* NULL if that round has none of the same job. */
static const json_t *earlier_survey(const round_t *round, const json_t *later)
{
    for (const survey_t *survey = round->surveys; survey; survey = survey->next)
        if (strcmp(json_text(survey->document.root, "context"), json_text(later, "context")) == 0)
            return survey->document.root;
    return NULL;
}

/* ---- Showing them ---- */

static void write_notes(buffer_t *out, const char *before, const buffer_t *notes)
{
    for (size_t at = 0; at < notes->bytes; at += strlen(notes->data + at) + 1)
        buffer_print(out, "%s: %s.\n", before, notes->data + at);
}

static void write_tables(buffer_t *out, const snapshot_t *jobs, const round_t *round)
{
    struct winsize window;
    bool is_screen = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_row > 0;
    size_t lines = is_screen ? window.ws_row / max_size(round->count, 1) : SIZE_MAX;
    write_notes(out, "Note", &round->notes);
    for (size_t i = 0; i < round->count; i++) {
        table_write(out, &jobs[i], lines - min_size(lines, 2));
        if (!is_screen || i + 1 < round->count)
            buffer_print(out, "\n");
    }
    if (is_screen)
        frame_fit(out, window.ws_row, window.ws_col ? window.ws_col : SIZE_MAX);
}

static void show(const options_t *options, const round_t *earlier, const round_t *later)
{
    snapshot_t *jobs = must_allocate(later->count, sizeof(*jobs));
    size_t count = 0;
    for (const survey_t *survey = later->surveys; survey; survey = survey->next)
        jobs[count++] =
            snapshot_between(earlier_survey(earlier, survey->document.root), survey->document.root);
    buffer_t out = {0};
    if (options->form == AS_TABLE) {
        write_tables(&out, jobs, later);
    } else if (options->form == AS_JSON) {
        json_write_snapshots(&out, jobs, count, &later->notes);
    } else {
        write_notes(&out, "# Note", &later->notes);
        prometheus_write(&out, jobs, count);
    }
    print_buffer(&out);
    for (size_t i = 0; i < count; i++)
        snapshot_free(&jobs[i]);
    free(jobs);
}

/* ---- The command ---- */

static options_t read_options(int argc, char **argv)
{
    static const struct option names[] = {
        {"job", required_argument, NULL, 'I'},   {"interval", required_argument, NULL, 'T'},
        {"count", required_argument, NULL, 'N'}, {"json", no_argument, NULL, 'J'},
        {"prometheus", no_argument, NULL, 'P'},  {0}};
    options_t options = {.interval = 1};
    bool json = false;
    bool prometheus = false;
    for (int option; (option = next_option(argc, argv, ":", names, help)) != -1;) {
        if (option == 'I')
            options.job_id = optarg;
        if (option == 'T')
            options.interval = option_seconds("--interval");
        if (option == 'N')
            options.count = option_int("--count", 1, INT_MAX);
        json |= option == 'J';
        prometheus |= option == 'P';
    }
    if (optind < argc)
        usage_error("unexpected \"%s\"; a job is named with --job", argv[optind]);
    if (options.job_id && !*options.job_id)
        usage_error("--job takes a job's id, not an empty text");
    if (!(options.interval >= MIN_INTERVAL_SECONDS && options.interval <= MAX_INTERVAL_SECONDS))
        usage_error("--interval takes a time from 100ms to 1h");
    if (json && prometheus)
        usage_error("give --json or --prometheus, not both");
    if ((json || prometheus) && options.count > 1)
        usage_error("%s prints one snapshot, so it takes no --count",
                    json ? "--json" : "--prometheus");
    if (json || prometheus) {
        options.form = json ? AS_JSON : AS_PROMETHEUS;
        options.count = 1;
    }
    return options;
}

int top_main(int argc, char **argv)
{
    options_t options = read_options(argc, argv);
    round_t last = survey_jobs(options.job_id, true);
    if (!last.count)
        fatal("%s", last.notes.data);
    int64_t shown = 0;
    while (last.has_job && (!options.count || shown < options.count) && fflush(stdout) == 0) {
        round_t next = survey_after(&options, &last);
        if (options.form != AS_TABLE && !next.count)
            fatal("%s", next.has_job ? next.notes.data : "the job has ended while it was measured");
        if (next.has_job)
            show(&options, &last, &next);
        else
            printf("The job has ended, or has no rank left on this host.\n");
        round_free(&last);
        last = next;
        shown++;
    }
    round_free(&last);
    return EXIT_SUCCESS;
}
