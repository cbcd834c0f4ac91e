#include "tools/diagnose/report.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* ---- Words ---- */

/* Names and labels are the job's own text, which must not steer the terminal. */
static void print_plain(buffer_t *out, FILE *stream)
{
    for (size_t i = 0; i < out->bytes; i++)
        if (text_is_control(&out->data[i]) && out->data[i] != '\n')
            memset(&out->data[i], '?', text_character_bytes(&out->data[i]));
    if (out->failed)
        fatal("out of memory");
    if (out->bytes)
        fputs(out->data, stream);
    buffer_free(out);
}

void report_in_words(const archive_t *archive, FILE *stream)
{
    buffer_t out = {0};
    for (const job_t *job = archive->jobs; job; job = job->next) {
        buffer_print(&out, "%sJob %s, %s\n", out.bytes ? "\n\n" : "", job->latest->job_id,
                     job_describe(job).text);
        if (!findings_show_fault(job->findings))
            buffer_print(&out, "\n%s\n", findings_no_fault_text(job));
        for (const finding_t *finding = job->findings; finding; finding = finding->next)
            buffer_print(&out, "\n%s\n", finding->text);
    }
    if (archive->jobs && archive->notes.bytes)
        buffer_print(&out, "\n");
    for (const char *note = NULL; (note = archive_next_note(archive, note)) != NULL;)
        buffer_print(&out, "Note: %s.\n", note);
    print_plain(&out, stream);
}

/* ---- JSON ---- */

static void add_rank_list(buffer_t *out, const char *before, const bool *ranks, int size)
{
    buffer_print(out, "%s[", before);
    for (int rank = 0, count = 0; rank < size; rank++)
        if (ranks[rank])
            buffer_print(out, "%s%d", count++ ? ", " : "", rank);
    buffer_print(out, "]");
}

static void add_finding(buffer_t *out, const job_t *job, const finding_t *finding)
{
    buffer_json(out, "\n    {\"kind\": ", finding_kind_names[finding->kind]);
    buffer_json(out, ", \"team\": ", finding->team ? finding->team->name : "");
    buffer_print(out, ", \"sequence\": %" PRId64, finding->sequence);
    add_rank_list(out, ", \"ranks\": ", finding->culprits, job->size);
    buffer_json(out, ", \"text\": ", finding->text);
    buffer_print(out, ", \"present_stacks\": [");
    for (int i = 0; i < finding->stack_count; i++) {
        buffer_print(out, "%s{\"rank\": %d", i ? ", " : "", finding->stacks[i]->rank);
        buffer_json(out, ", \"stack\": ", finding->stacks[i]->text);
        buffer_print(out, "}");
    }
    buffer_print(out, finding->next ? "]}," : "]}");
}

static void add_job(buffer_t *out, const job_t *job)
{
    bool *without_dump = job_ranks_without_dump(job);
    buffer_json(out, "\n  {\"job_id\": ", job->latest->job_id);
    buffer_print(out, ", \"size\": %d", job->size);
    add_rank_list(out, ", \"no_dump\": ", without_dump, job->size);
    buffer_print(out, ", \"findings\": [");
    for (const finding_t *finding = job->findings; finding; finding = finding->next)
        add_finding(out, job, finding);
    buffer_print(out, job->next ? "]}," : "]}");
    free(without_dump);
}

void report_in_json(const archive_t *archive)
{
    buffer_t out = {0};
    buffer_print(&out, "{\"jobs\": [");
    for (const job_t *job = archive->jobs; job; job = job->next)
        add_job(&out, job);
    buffer_print(&out, "\n], \"notes\": [");
    for (const char *note = NULL; (note = archive_next_note(archive, note)) != NULL;)
        buffer_json(&out, note == archive->notes.data ? "\n  " : ",\n  ", note);
    buffer_print(&out, "]}\n");
    print_buffer(&out);
}
