/* tutti diagnose: its options, and its report. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tools/diagnose/findings.h"
#include "tools/diagnose/torch_export.h"
#include "tools/output.h"

static const char help[] =
    "Usage: tutti diagnose [OPTION]... DUMP-OR-FOLDER...\n"
    "       tutti diagnose [OPTION]... --job ID\n"
    "\n"
    "Reads the ranks' flight recorders side by side, and says which team, call and ranks went\n"
    "wrong; if nothing did, which rank usually arrives last. Exits 1 if it finds a fault.\n"
    "\n"
    "      --job ID            ask your running job on this host for dumps first\n"
    "      --export-torch DIR  also write the latest job's dumps for torchfrtrace\n"
    "      --json              print JSON\n"
    "\n"
    "Example:\n"
    "  tutti diagnose /tmp/tutti-$(id -u)\n";

static void take_dump(const char *path, void *archive)
{
    if (path)
        archive_read(archive, path);
    else
        archive_note(archive, "a rank does not answer, so it is stopped or cannot write its dump");
}

/* Names and labels are the job's own text, which must not steer the terminal. */
static void print_plain(buffer_t *out)
{
    for (size_t i = 0; i < out->bytes; i++)
        if (text_is_control(&out->data[i]) && out->data[i] != '\n')
            memset(&out->data[i], '?', text_character_bytes(&out->data[i]));
    print_buffer(out);
}

static void add_rank_list(buffer_t *out, const char *before, const bool *ranks, int size)
{
    buffer_print(out, "%s[", before);
    for (int rank = 0, count = 0; rank < size; rank++)
        if (ranks[rank])
            buffer_print(out, "%s%d", count++ ? ", " : "", rank);
    buffer_print(out, "]");
}

static void add_stacks(buffer_t *out, const finding_t *finding)
{
    buffer_print(out, ", \"present_stacks\": [");
    for (int i = 0; i < finding->stack_count; i++) {
        buffer_print(out, "%s{\"rank\": %d", i ? ", " : "", finding->stacks[i]->rank);
        buffer_json(out, ", \"stack\": ", finding->stacks[i]->text);
        buffer_print(out, "}");
    }
    buffer_print(out, "]");
}

static void add_json(buffer_t *out, const job_t *job, const bool *absent, const finding_t *findings)
{
    buffer_json(out, "\n  {\"job_id\": ", job->latest->job_id);
    buffer_print(out, ", \"size\": %d", job->size);
    add_rank_list(out, ", \"no_dump\": ", absent, job->size);
    buffer_print(out, ", \"findings\": [");
    for (const finding_t *finding = findings; finding; finding = finding->next) {
        buffer_json(out, "\n    {\"kind\": ", finding->kind);
        buffer_json(out, ", \"team\": ", finding->team ? finding->team->name : "");
        buffer_print(out, ", \"sequence\": %" PRId64, finding->sequence);
        add_rank_list(out, ", \"ranks\": ", finding->culprits, job->size);
        buffer_json(out, ", \"text\": ", finding->text);
        add_stacks(out, finding);
        buffer_print(out, finding->next ? "}," : "}");
    }
    buffer_print(out, job->next ? "]}," : "]}");
}

static bool has_fault(const finding_t *findings)
{
    return findings && strcmp(findings->kind, "straggler") != 0;
}

static void add_words(buffer_t *out, const job_t *job, const bool *absent,
                      const finding_t *findings)
{
    char ranks[512] = "";
    char when[32] = "";
    struct tm parts;
    if (memchr(absent, true, (size_t)job->size))
        text_append_ranks(ranks, sizeof(ranks), absent, job->size);
    if (localtime_r(&(time_t){job->latest->time_ns / 1000000000}, &parts))
        strftime(when, sizeof(when), "%Y-%m-%d %H:%M:%S", &parts);
    buffer_print(out, "Job %s, %d rank%s, dumped at %s%s%s\n", job->latest->job_id, job->size,
                 job->size == 1 ? "" : "s", when, *ranks ? "; no dump from " : "", ranks);
    if (!has_fault(findings))
        buffer_print(out, "\nNothing has failed, and no call has waited for a second or more.\n");
    for (const finding_t *finding = findings; finding; finding = finding->next)
        buffer_print(out, "\n%s\n", finding->text);
    buffer_print(out, "%s", job->next ? "\n\n" : "");
}

static bool report(const archive_t *archive, bool json)
{
    buffer_t out = {0};
    bool fault = false;
    buffer_print(&out, "%s", json ? "{\"jobs\": [" : "");
    for (const job_t *job = archive->jobs; job; job = job->next) {
        bool *absent = must_allocate((size_t)job->size, sizeof(bool));
        for (int rank = 0; rank < job->size; rank++)
            absent[rank] = !job->dumps[rank];
        finding_t *findings = findings_of(job);
        (json ? add_json : add_words)(&out, job, absent, findings);
        fault |= has_fault(findings);
        findings_free(findings);
        free(absent);
    }
    buffer_print(&out, "%s",
                 json                                    ? "\n], \"notes\": ["
                 : archive->notes.bytes && archive->jobs ? "\n"
                                                         : "");
    for (size_t at = 0; at < archive->notes.bytes; at += strlen(archive->notes.data + at) + 1)
        if (json)
            buffer_json(&out, at ? ",\n  " : "\n  ", archive->notes.data + at);
        else
            buffer_print(&out, "Note: %s.\n", archive->notes.data + at);
    buffer_print(&out, "%s", json ? "]}\n" : "");
    (json ? print_buffer : print_plain)(&out);
    return fault;
}

int diagnose_main(int argc, char **argv)
{
    static const struct option options[] = {{"job", required_argument, NULL, 'I'},
                                            {"export-torch", required_argument, NULL, 'T'},
                                            {"json", no_argument, NULL, 'J'},
                                            {0}};
    const char *job_id = NULL;
    const char *torch_folder = NULL;
    bool json = false;
    for (int option; (option = next_option(argc, argv, ":", options, help)) != -1;) {
        job_id = option == 'I' ? optarg : job_id;
        torch_folder = option == 'T' ? option_path("--export-torch") : torch_folder;
        json |= option == 'J';
    }
    if (!job_id && optind == argc)
        usage_error("give dumps, their folder, or --job ID");
    if (torch_folder)
        output_check_folder("--export-torch", torch_folder);
    archive_t archive = {0};
    if (job_id)
        must(tutti_inspect_job(job_id, take_dump, &archive));
    for (int i = optind; i < argc; i++)
        archive_read(&archive, argv[i]);
    archive_sort(&archive);
    bool fault = report(&archive, json);
    if (!archive.jobs)
        fatal("no dump could be read");
    if (torch_folder)
        torch_export(archive.jobs, torch_folder);
    archive_free(&archive);
    return fault ? EXIT_FAULT : EXIT_SUCCESS;
}
