#include "tools/diagnose/picture_html.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tools/diagnose/html.h"

enum { MAX_LISTED_MEMBERS = 16 };

/* Each mark and state has a sign and a word, so that none depends on colour. */
typedef struct {
    const char *style, *sign, *word, *meaning;
} symbol_t;

static const symbol_t marks[MARK_COUNT] = {
    [MARK_LATE] = {"late", "&#9719;", "often last", "arrives last more often than any other rank"},
    [MARK_SUSPECTED] = {"fault", "?", "suspected",
                        "no rank with a dump is missing, so look at those without one"},
    [MARK_NAMED] = {"fault", "!", "at fault", "the error names this rank"},
    [MARK_WAITED_FOR] = {"fault", "&#9668;", "waited for", "another rank waits for this one"},
    [MARK_MISSING] = {"fault", "&#8709;", "missing",
                      "others wait in a call that this rank has not made"},
    [MARK_DEADLOCKED] = {"fault", "&#8635;", "deadlocked", "these ranks wait for each other"},
    [MARK_ABORTED] = {"fault", "&#9632;", "aborted", "this rank aborted the team"},
    [MARK_LOST] = {"fault", "&#8224;", "lost", "died, left the job, or cannot be reached"},
    [MARK_DIFFERS] = {"fault", "&#8800;", "differs", "made another call than the others did"},
};

static const symbol_t states[CELL_STATES] = {
    [CELL_NOT_RECORDED] = {"absent", "?", "not recorded", "the dump does not hold this call"},
    [CELL_NOT_CALLED] = {"absent", "&#8211;", "not called", "the rank had not got that far"},
    [CELL_COMPLETED] = {"completed", "&#10003;", "completed", "the call had ended well"},
    [CELL_IN_PROGRESS] = {"pending", "&#9656;", "in progress", "the call had not ended yet"},
    [CELL_WAITING] = {"pending", "&#8230;", "waiting", "for a second or more, or until a timeout"},
    [CELL_FAILED] = {"pending", "&#215;", "failed", "the team failed before the call ended"},
};

static void write_mark(buffer_t *out, mark_t mark)
{
    if (mark != MARK_NONE)
        buffer_print(out, "<b class=\"mark %s\">%s %s</b>", marks[mark].style, marks[mark].sign,
                     marks[mark].word);
}

static void write_state(buffer_t *out, cell_state_t state)
{
    buffer_print(out, "<span class=\"state\">%s %s</span>", states[state].sign, states[state].word);
}

/* ---- Cells ---- */

/* The name, and below it the arguments. */
static void write_call(buffer_t *out, const cell_t *cell, bool relative)
{
    const entry_t *entry = cell->entry;
    call_text_t call = entry_describe(entry);
    if (relative && !entry->sequence && entry->peer >= 0)
        text_format(call.text, sizeof(call.text), "%s(%s rank r%+d, tag %d)", entry->collective,
                    entry_is_send(entry) ? "to" : "from", cell->peer_offset, entry->tag);
    char *rest = call.text;
    html_text(out, "<span class=\"name\">", strsep(&rest, "("), "</span> ");
    if (rest)
        html_text(out, "<span>", strsep(&rest, ")"), "</span> ");
    if (*entry->label)
        html_short_text(out, "<q>", entry->label, "</q> ");
}

static void write_duration(buffer_t *out, double seconds)
{
    if (seconds >= 1)
        buffer_print(out, "%.1f s", seconds);
    else
        buffer_print(out, "%.3f ms", seconds * 1e3);
}

static void write_details(buffer_t *out, const entry_t *entry)
{
    buffer_print(out, "<dl><dt>on rank<dd>%d", entry->dump->rank);
    html_short_text(out, "<dt>state<dd>", entry->state, "<dt>time<dd>");
    write_duration(out, entry_seconds(entry));
    if (entry->ended_ns < 0)
        buffer_print(out, " until the dump");
    if (entry->src_bytes || entry->dst_bytes) {
        buffer_print(out, "<dt>bytes<dd>source %" PRId64 ", destination %" PRId64, entry->src_bytes,
                     entry->dst_bytes);
        html_short_text(out, "<dt>type<dd>", entry->type, "");
    }
    html_short_text(out, "<dt>algorithm<dd>", entry->algorithm, "</dl>");
    if (*entry->stack)
        html_short_text(out, "<pre>", entry->stack, "</pre>");
}

static void write_cell(buffer_t *out, const cell_t *cell, bool relative)
{
    if (cell->state == CELL_EMPTY) {
        buffer_print(out, "<td></td>");
        return;
    }
    buffer_print(out, "<td class=\"%s%s\">", states[cell->state].style,
                 cell->mark != MARK_NONE ? " odd" : "");
    if (cell->entry) {
        buffer_print(out, "<details><summary>");
        write_call(out, cell, relative);
    }
    write_state(out, cell->state);
    write_mark(out, cell->mark);
    if (cell->entry) {
        buffer_print(out, "</summary>");
        write_details(out, cell->entry);
        buffer_print(out, "</details>");
    }
    buffer_print(out, "</td>");
}

/* ---- Rows ---- */

static void write_process(buffer_t *out, const dump_t *dump)
{
    html_short_text(out, "", dump->host, "");
    buffer_print(out, ", pid %d%s", dump->pid, dump->whole ? "" : "; its dump is cut off");
}

static void write_members(buffer_t *out, const row_t *row)
{
    if (row->count == 1 && row->members->dump) {
        buffer_print(out, "<span>");
        write_process(out, row->members->dump);
        buffer_print(out, "</span>");
    } else if (row->members->dump) {
        buffer_print(out, "<details><summary>%d ranks</summary><ul>", row->count);
        for (int i = 0; i < min_int(row->count, MAX_LISTED_MEMBERS); i++) {
            buffer_print(out, "<li>%d: ", row->members[i].rank);
            write_process(out, row->members[i].dump);
        }
        if (row->count > MAX_LISTED_MEMBERS)
            buffer_print(out, "<li>and %d more", row->count - MAX_LISTED_MEMBERS);
        buffer_print(out, "</ul></details>");
    } else if (row->count > 1) {
        buffer_print(out, "<span>%d ranks</span>", row->count);
    }
}

/* "ranks 0-136, 138-255", in which no line ends at a hyphen. */
static void write_ranks(buffer_t *out, const job_t *job, const row_t *row)
{
    char text[256] = "";
    bool *ranks = job_new_rank_set(job);
    for (int i = 0; i < row->count; i++)
        ranks[row->members[i].rank] = true;
    text_append_ranks(text, sizeof(text), ranks, job->size);
    free(ranks);
    buffer_print(out, "<span class=\"name\">");
    for (char *rest = text; rest;) {
        const char *word = strsep(&rest, " ");
        buffer_print(out, strchr(word, '-') ? "<span class=\"range\">%s</span>" : "%s", word);
        buffer_print(out, rest ? " " : "</span>");
    }
}

static void write_row_header(buffer_t *out, const job_t *job, const row_t *row)
{
    const member_t *first = row->members;
    buffer_print(out, "<th scope=\"row\">");
    write_ranks(out, job, row);
    write_mark(out, first->mark);
    write_members(out, row);
    if (first->other_team) {
        html_short_text(out, "<span>waiting in ", first->other_call, "");
        html_short_text(out, " on team &#34;", first->other_team->name, "&#34;</span>");
    }
    buffer_print(out, "</th>");
}

/* A team without calls still has a column, to say which ranks left no dump. */
static int count_columns(const picture_t *picture)
{
    return max_int(picture->collective_count + picture->message_count, 1);
}

static void write_row(buffer_t *out, const picture_t *picture, const row_t *row)
{
    const member_t *first = row->members;
    bool is_marked = first->mark != MARK_NONE;
    if (is_marked)
        buffer_print(out, "<tr class=\"%s\">", marks[first->mark].style);
    else
        buffer_print(out, "<tr>");
    write_row_header(out, picture->job, row);
    if (first->dump)
        for (int column = 0; column < count_columns(picture); column++)
            write_cell(out, &first->cells[column], picture->has_relative_peers && row->count > 1);
    else
        buffer_print(out,
                     "<td class=\"absent no-dump%s\" colspan=\"%d\"><span class=\"state\">no "
                     "dump</span></td>",
                     is_marked ? " odd" : "", count_columns(picture));
    buffer_print(out, "</tr>\n");
}

static void write_column_headers(buffer_t *out, const picture_t *picture)
{
    buffer_print(out, "<thead><tr><th scope=\"col\"></th>");
    for (int column = 0; column < picture->collective_count; column++) {
        int64_t sequence = picture->first_sequence + column;
        buffer_print(out, "<th scope=\"col\"%s>#%" PRId64 "</th>",
                     sequence == picture->faulty_sequence ? " class=\"faulty\"" : "", sequence);
    }
    static const char *const ages[MAX_MESSAGE_COLUMNS] = {"last", "2nd last", "3rd last"};
    for (int age = picture->message_count - 1; age >= 0; age--)
        buffer_print(out, "<th scope=\"col\">%s message</th>",
                     picture->faulty_sequence ? "unfinished" : ages[age]);
    buffer_print(out, "</tr></thead>\n");
}

/* ---- Below the table ---- */

static void write_remarks(buffer_t *out, const picture_t *picture)
{
    int hidden = picture->hidden_marked + picture->hidden_unmarked;
    if (hidden > 0)
        buffer_print(out,
                     "<p class=\"remark\">The table has no room for %d more rank%s, of which %d "
                     "would be marked.</p>\n",
                     hidden, hidden == 1 ? "" : "s", picture->hidden_marked);
    if (picture->has_relative_peers)
        buffer_print(out,
                     "<p class=\"remark\">In a row of several ranks, r is each one's own number; "
                     "after rank %d comes rank 0.</p>\n",
                     picture->job->size - 1);
}

/* It explains only what the table has. */
static void write_legend(buffer_t *out, const picture_t *picture)
{
    bool has_mark[MARK_COUNT] = {0};
    bool has_state[CELL_STATES] = {0};
    bool lacks_dump = false;
    for (const row_t *row = picture->rows; row < picture->rows + picture->row_count; row++) {
        has_mark[row->members->mark] = true;
        lacks_dump |= !row->members->dump;
        for (const cell_t *cell = row->members->cells; cell < row->members->cells + MAX_COLUMNS;
             cell++)
            has_mark[cell->mark] = has_state[cell->state] = true;
    }
    buffer_print(out, "<ul class=\"legend\" aria-label=\"legend\">");
    for (mark_t mark = MARK_COUNT - 1; mark > MARK_NONE; mark--)
        if (has_mark[mark]) {
            buffer_print(out, "<li>");
            write_mark(out, mark);
            buffer_print(out, " %s", marks[mark].meaning);
        }
    for (cell_state_t state = CELL_STATES - 1; state > CELL_EMPTY; state--)
        if (has_state[state]) {
            buffer_print(out, "<li><span class=\"%s\">", states[state].style);
            write_state(out, state);
            buffer_print(out, "</span> %s", states[state].meaning);
        }
    if (lacks_dump)
        buffer_print(out, "<li><span class=\"absent\"><span class=\"state\">no dump</span></span> "
                          "the rank is stopped or dead, or its dump is on another host");
    buffer_print(out, "</ul>\n");
}

void picture_write_html(buffer_t *out, const picture_t *picture)
{
    const dumped_team_t *team = picture->team;
    html_short_text(out, "<figure>\n<figcaption>Team &#34;", team->name, "&#34;");
    if (*team->description)
        html_short_text(out, " (", team->description, ")");
    buffer_print(out, ", %d rank%s</figcaption>\n", team->size, team->size == 1 ? "" : "s");
    buffer_print(out, "<div class=\"scroller\"><table>\n");
    write_column_headers(out, picture);
    for (int i = 0; i < picture->row_count; i++)
        write_row(out, picture, &picture->rows[i]);
    buffer_print(out, "</table></div>\n");
    write_remarks(out, picture);
    write_legend(out, picture);
    buffer_print(out, "</figure>\n");
}
