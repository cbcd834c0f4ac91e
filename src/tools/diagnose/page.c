#include "tools/diagnose/page.h"

#include <string.h>

#include "tools/diagnose/html.h"
#include "tools/diagnose/picture_html.h"

/* One cause often fails many teams, or stalls many ranks. So only the first findings of each kind
 * stand before the pictures, and further ones are folded away. */
enum { MAX_LEADING_OF_A_KIND = 2, MAX_FOLDED_FINDINGS = 100, MAX_PICTURES = 8, MAX_NOTES = 100 };

static const char *const titles[FINDING_KINDS] = {
    [FINDING_MISMATCH] = "The ranks made different calls",
    [FINDING_WAITING] = "A call is stuck",
    [FINDING_OUTSIDE] = "A rank is outside Tutti",
    [FINDING_CYCLE] = "The ranks are deadlocked",
    [FINDING_PEER_LOST] = "A rank was lost",
    [FINDING_ABORT] = "A team was aborted",
    [FINDING_TIMEOUT] = "A call timed out",
    [FINDING_ERROR] = "A team failed",
    [FINDING_STRAGGLER] = "One rank is often the last",
};

/* ---- Findings ---- */

/* A deadlock or a failure explains the waits that were found before it. */
static const finding_t *main_finding(const finding_t *findings)
{
    for (const finding_t *finding = findings; finding; finding = finding->next)
        if (finding->kind != FINDING_WAITING && finding->kind != FINDING_OUTSIDE &&
            finding->kind != FINDING_TIMEOUT)
            return finding;
    return findings;
}

static const char *verdict_of(const finding_t *findings)
{
    return findings_show_fault(findings) ? titles[main_finding(findings)->kind] : "No fault found";
}

/* An indented line stays indented where a narrow window wraps it. */
static void write_lines(buffer_t *out, const finding_t *finding)
{
    char text[sizeof(finding->text)];
    memcpy(text, finding->text, sizeof(text));
    for (char *rest = text; rest;) {
        const char *line = strsep(&rest, "\n");
        html_text(out, *line == ' ' ? "<p class=\"indented\">" : "<p>", line,
                  rest ? "</p>\n" : "</p>");
    }
}

static void write_finding(buffer_t *out, const finding_t *finding)
{
    buffer_print(out, "<div class=\"finding %s\">",
                 finding->kind == FINDING_STRAGGLER ? "late" : "fault");
    write_lines(out, finding);
    for (int i = 0; i < finding->stack_count; i++) {
        buffer_print(out, "<details><summary>The whole stack of rank %d</summary>",
                     finding->stacks[i]->rank);
        html_text(out, "<pre>", finding->stacks[i]->text, "</pre></details>");
    }
    buffer_print(out, "</div>\n");
}

static void write_findings(buffer_t *out, const job_t *job)
{
    const finding_t *findings = job->findings;
    const finding_t *first = main_finding(findings);
    if (!findings_show_fault(findings))
        html_text(out, "<div class=\"finding\"><p>", findings_no_fault_text(job), "</p></div>\n");
    buffer_t folded = {0};
    int folded_count = 0;
    int seen[FINDING_KINDS] = {0};
    if (first) {
        write_finding(out, first);
        seen[first->kind]++;
    }
    for (const finding_t *finding = findings; finding; finding = finding->next) {
        if (finding == first)
            continue;
        if (seen[finding->kind]++ < MAX_LEADING_OF_A_KIND)
            write_finding(out, finding);
        else if (folded_count++ < MAX_FOLDED_FINDINGS)
            write_finding(&folded, finding);
    }
    if (folded_count > 0) {
        buffer_print(out, "<details class=\"more\"><summary>%d more finding%s</summary>\n",
                     folded_count, folded_count == 1 ? "" : "s");
        buffer_add(out, folded.data, folded.bytes);
        if (folded_count > MAX_FOLDED_FINDINGS)
            buffer_print(out, "<p>The command's own output has the other %d.</p>",
                         folded_count - MAX_FOLDED_FINDINGS);
        buffer_print(out, "</details>\n");
    }
    out->failed |= folded.failed;
    buffer_free(&folded);
}

/* ---- Jobs ---- */

static void write_pictures(buffer_t *out, const job_t *job)
{
    const dumped_team_t *teams[MAX_PICTURES];
    bool has_more;
    int count = picture_choose_teams(job, teams, MAX_PICTURES, &has_more);
    buffer_print(out, "<h2>The last calls</h2>\n<p class=\"remark\">%s</p>\n",
                 count > 0 ? "Marked ranks come first. Ranks have their numbers in the whole job, "
                             "except for a call's root. Click on a call for its details."
                           : "No call was recorded.");
    for (int i = 0; i < count; i++) {
        picture_t picture = picture_of(job, teams[i]);
        picture_write_html(out, &picture);
        picture_free(&picture);
    }
    if (has_more)
        buffer_print(out,
                     "<p class=\"remark\">Only the first %d teams with a finding are shown.</p>\n",
                     count);
}

static void write_job_line(buffer_t *out, const job_t *job)
{
    html_short_text(out, "Job <bdi>", job->latest->job_id, "</bdi>, ");
    html_text(out, "", job_describe(job).text, "");
}

static void write_latest_job(buffer_t *out, const job_t *job)
{
    buffer_print(out, "<h1>%s</h1>\n<p class=\"job\">", verdict_of(job->findings));
    write_job_line(out, job);
    buffer_print(out, "</p>\n");
    if (job->next)
        buffer_print(out, "<p class=\"remark\">This is the latest job in the dumps. The "
                          "<a href=\"#earlier\">earlier ones</a> follow it.</p>\n");
    write_findings(out, job);
    write_pictures(out, job);
}

static void write_earlier_job(buffer_t *out, const job_t *job)
{
    buffer_print(out, "<details class=\"earlier\"><summary><b>%s.</b> ", verdict_of(job->findings));
    write_job_line(out, job);
    buffer_print(out, "</summary>\n");
    write_findings(out, job);
    write_pictures(out, job);
    buffer_print(out, "</details>\n");
}

/* ---- The page ---- */

static void write_head(buffer_t *out, const job_t *job)
{
    buffer_print(out, "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
                      "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; "
                      "style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'\">\n"
                      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n");
    buffer_print(out, "<title>%s", verdict_of(job->findings));
    html_short_text(out, ": job ", job->latest->job_id, "</title>\n");
    buffer_print(out, "<style>\n%s</style>\n</head>\n", page_style);
}

static void write_notes(buffer_t *out, const archive_t *archive)
{
    if (archive->notes.bytes == 0)
        return;
    int count = 0;
    buffer_print(out, "<h2>Notes</h2>\n<ul class=\"notes\">\n");
    for (const char *note = NULL; (note = archive_next_note(archive, note)) != NULL;)
        if (count++ < MAX_NOTES)
            html_text(out, "<li>", note, ".\n");
    if (count > MAX_NOTES)
        buffer_print(out, "<li>The command's own output has %d more.\n", count - MAX_NOTES);
    buffer_print(out, "</ul>\n");
}

buffer_t page_of(const archive_t *archive)
{
    buffer_t out = {0};
    const job_t *latest = archive->jobs;
    write_head(&out, latest);
    buffer_print(&out, "<body>\n");
    write_latest_job(&out, latest);
    write_notes(&out, archive);
    if (latest->next)
        buffer_print(&out, "<h2 id=\"earlier\">Earlier jobs</h2>\n");
    for (const job_t *job = latest->next; job; job = job->next)
        write_earlier_job(&out, job);
    buffer_print(&out, "<footer>Written by <code>tutti diagnose</code> of Tutti %s.</footer>\n",
                 tutti_version());
    buffer_print(&out, "</body>\n</html>\n");
    return out;
}
