#include "tools/diagnose/findings.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"

/* Of the first present stack in a finding, and of each further one. */
enum { FIRST_STACK_LINES = 12, LATER_STACK_LINES = 2 };

/* A running job's dumps are not of one instant, so a shorter wait means nothing. */
#define STUCK_NANOSECONDS 1000000000

typedef struct {
    const job_t *job;
    finding_t *findings, **end;
    const entry_t **calls; /* every rank's collectives, by team, sequence and call */
    size_t call_count;
    int *waits_for; /* by rank: one rank that it waits for, plus one */
} study_t;

#define SAY(finding, ...) text_append((finding)->text, sizeof((finding)->text), __VA_ARGS__)

/* As the library's own messages name it. */
static void say_team(finding_t *finding, const dumped_team_t *team)
{
    SAY(finding, "team \"%s\"", team->name);
    if (*team->description)
        SAY(finding, " (%s)", team->description);
}

static bool *new_rank_set(const study_t *study)
{
    return must_allocate((size_t)study->job->size, sizeof(bool));
}

static finding_t *add_finding(study_t *study, const char *kind, const dumped_team_t *team,
                              int64_t sequence)
{
    finding_t *finding = *study->end = must_allocate(1, sizeof(*finding));
    *finding = (finding_t){NULL, kind, team, sequence, .culprits = new_rank_set(study)};
    study->end = &finding->next;
    return finding;
}

static bool has_finding(const study_t *study, const dumped_team_t *team)
{
    const finding_t *finding = study->findings;
    while (finding && !(finding->team && strcmp(finding->team->id, team->id) == 0))
        finding = finding->next;
    return finding != NULL;
}

static void say_ranks(const study_t *study, finding_t *finding, const bool *ranks)
{
    text_append_ranks(finding->text, sizeof(finding->text), ranks, study->job->size);
}

static void say_origin(finding_t *finding, const entry_t *entry)
{
    if (*entry->stack)
        SAY(finding, " at %.*s", (int)strcspn(entry->stack, "\n"), entry->stack);
}

static void say_call(finding_t *finding, const entry_t *entry)
{
    if (entry->sequence)
        SAY(finding, "%s #%" PRId64, entry->call, entry->sequence);
    else if (entry->peer < 0)
        SAY(finding, "%s(from any rank, tag %d)", entry->collective, entry->tag);
    else
        SAY(finding, "%s(%s rank %d, tag %d)", entry->collective,
            strcmp(entry->collective, "send") == 0 ? "to" : "from", entry->peer, entry->tag);
    if (*entry->label)
        SAY(finding, " \"%s\"", entry->label);
    SAY(finding, " on ");
    say_team(finding, entry->team);
    say_origin(finding, entry);
}

/* ---- Calls side by side ---- */

static int compare_places(const entry_t *a, const entry_t *b)
{
    int order = strcmp(a->team->id, b->team->id);
    return order ? order : (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

static int compare_calls(const void *left, const void *right)
{
    const entry_t *a = *(const entry_t *const *)left;
    const entry_t *b = *(const entry_t *const *)right;
    return compare_places(a, b) ? compare_places(a, b) : strcmp(a->call, b->call);
}

static void gather_calls(study_t *study)
{
    const job_t *job = study->job;
    size_t total = 0;
    for (int rank = 0; rank < job->size; rank++)
        total += job->dumps[rank] ? job->dumps[rank]->entry_count : 0;
    study->calls = must_allocate(total, sizeof(entry_t *));
    for (int rank = 0; rank < job->size; rank++)
        for (size_t i = 0; job->dumps[rank] && i < job->dumps[rank]->entry_count; i++)
            if (job->dumps[rank]->entries[i].sequence)
                study->calls[study->call_count++] = &job->dumps[rank]->entries[i];
    qsort(study->calls, study->call_count, sizeof(entry_t *), compare_calls);
}

/* The end of the ranks' entries for one collective, or with `alike` of those that agree on it. */
static size_t end_of_run(const study_t *study, size_t start, bool alike)
{
    const entry_t **calls = study->calls;
    size_t end = start + 1;
    while (end < study->call_count && (alike ? compare_calls(&calls[start], &calls[end])
                                             : compare_places(calls[start], calls[end])) == 0)
        end++;
    return end;
}

/* The failure spreads at once, so it can reach a rank before that rank gets to the call. */
static void say_ranks_behind(const study_t *study, finding_t *finding)
{
    const dumped_team_t *team = finding->team;
    bool *behind = new_rank_set(study);
    bool any = false;
    for (const int *rank = team->ranks; rank < team->ranks + team->size; rank++) {
        const dumped_team_t *theirs = dump_team(study->job->dumps[*rank], team->id);
        any |= behind[*rank] = theirs && theirs->posted < finding->sequence;
    }
    if (any) {
        SAY(finding, "\n  ");
        say_ranks(study, finding, behind);
        SAY(finding, ": had not got that far");
    }
    free(behind);
}

static void report_mismatch(study_t *study, size_t start, size_t end)
{
    const entry_t **calls = study->calls;
    finding_t *finding = add_finding(study, "mismatch", calls[start]->team, calls[start]->sequence);
    SAY(finding, "The ranks of ");
    say_team(finding, finding->team);
    SAY(finding, " made different calls as #%" PRId64 ":", finding->sequence);
    size_t most = 0;
    bool tied = false;
    for (size_t at = start, next, shown = 0; at < end; at = next, shown++) {
        bool *ranks = new_rank_set(study);
        next = end_of_run(study, at, true);
        for (size_t i = at; i < next; i++)
            ranks[calls[i]->dump->rank] = true;
        tied = next - at == most || (tied && next - at < most);
        most = max_size(most, next - at);
        if (shown < MAX_NAMED) {
            SAY(finding, "\n  ");
            say_ranks(study, finding, ranks);
            SAY(finding, ": %s", calls[at]->call);
            SAY(finding, *calls[at]->label ? " \"%s\"" : "%s", calls[at]->label);
            say_origin(finding, calls[at]);
        }
        free(ranks);
    }
    say_ranks_behind(study, finding);
    for (size_t at = start, next; at < end; at = next) {
        next = end_of_run(study, at, true);
        for (size_t i = at; i < next; i++)
            finding->culprits[calls[i]->dump->rank] = tied || next - at < most;
    }
    SAY(finding, tied ? "\nNo call has a majority, so look at " : "\nIn the minority: ");
    say_ranks(study, finding, finding->culprits);
    SAY(finding, ".");
}

static void find_mismatches(study_t *study)
{
    for (size_t start = 0, end; start < study->call_count; start = end) {
        end = end_of_run(study, start, false);
        if (end_of_run(study, start, true) < end && !has_finding(study, study->calls[start]->team))
            report_mismatch(study, start, end);
    }
}

/* ---- Failures that the ranks have recorded ---- */

static bool is_one_of(const char *word, const char *first, const char *second)
{
    return strcmp(word, first) == 0 || strcmp(word, second) == 0;
}

/* Ranks that an error names with their host are the ones at fault. */
static void report_recorded(study_t *study, const dump_t *dump, const dumped_team_t *team)
{
    bool in_call = team->posted > team->completed;
    finding_t *finding = add_finding(study, team->status, team, in_call ? team->completed + 1 : 0);
    const char *end = strstr(team->error, ". This rank's last calls");
    SAY(finding, "Rank %d reports: %.*s.", dump->rank,
        end ? (int)(end - team->error) : (int)strlen(team->error), team->error);
    for (const char *at = team->error; (at = strstr(at, "rank ")) != NULL; at++) {
        char *after;
        long rank = strtol(at + strlen("rank "), &after, 10);
        if (strncmp(after, " (host ", 7) == 0 && rank >= 0 && rank < study->job->size)
            finding->culprits[rank] = true;
    }
    for (const entry_t *entry = dump->entries; entry < dump->entries + dump->entry_count; entry++)
        if (in_call && entry->team == team && entry->sequence == finding->sequence) {
            SAY(finding, "\nIt was in ");
            say_call(finding, entry);
            SAY(finding, ".");
        }
}

static void find_recorded(study_t *study)
{
    for (int rank = 0; rank < study->job->size; rank++) {
        const dump_t *dump = study->job->dumps[rank];
        for (size_t i = 0; dump && i < dump->team_count; i++)
            if (*dump->teams[i].error && !has_finding(study, &dump->teams[i]))
                report_recorded(study, dump, &dump->teams[i]);
    }
}

/* ---- Who waits for whom ---- */

static bool is_stuck(const entry_t *entry)
{
    if (strcmp(entry->state, "completed") == 0 || !is_one_of(entry->team->status, "ok", "timeout"))
        return false;
    return strcmp(entry->team->status, "timeout") == 0 ||
           entry->dump->time_ns - STUCK_NANOSECONDS >= entry->posted_ns;
}

static const entry_t *first_stuck(const dump_t *dump)
{
    for (size_t i = 0; i < dump->entry_count; i++)
        if (is_stuck(&dump->entries[i]))
            return &dump->entries[i];
    return NULL;
}

static bool is_stuck_agreeing(const dumped_team_t *team)
{
    return *team->agreeing_in && team->agreeing_for_ns >= STUCK_NANOSECONDS;
}

/* Only the main thread's lines. */
static void say_present_stack(finding_t *finding, const present_stack_t *stack)
{
    if (!*stack->text || finding->stack_count == MAX_NAMED)
        return;
    int most = finding->stack_count == 0 ? FIRST_STACK_LINES : LATER_STACK_LINES;
    finding->stacks[finding->stack_count++] = stack;
    const char *line = stack->text;
    for (int shown = 0; *line && *line != '\n' && shown < most; shown++) {
        size_t length = strcspn(line, "\n");
        SAY(finding, "\n    %s %.*s", shown ? "  from" : "now at", (int)length, line);
        line += length + (line[length] != '\0');
    }
}

static void say_whereabouts(const study_t *study, finding_t *finding, int rank)
{
    const dump_t *dump = study->job->dumps[rank];
    if (!dump) {
        SAY(finding,
            "\n  rank %d left no dump: it is stopped or dead, or its dump is on another host",
            rank);
        return;
    }
    const entry_t *stuck = first_stuck(dump);
    SAY(finding, "\n  rank %d (host %s, pid %d) ", rank, dump->host, dump->pid);
    for (const dumped_team_t *team = dump->teams; !stuck && team < dump->teams + dump->team_count;
         team++)
        if (is_stuck_agreeing(team)) {
            SAY(finding, "is waiting in %s on ", team->agreeing_in);
            say_team(finding, team);
            return;
        }
    if (stuck || (dump->whole && dump->entry_count > 0)) {
        SAY(finding, stuck ? "is waiting in " : "is outside Tutti; its last call was ");
        say_call(finding, stuck ? stuck : &dump->entries[dump->entry_count - 1]);
    } else {
        SAY(finding, "%s",
            dump->whole ? "has recorded no call" : "has a dump that ends too early to tell");
    }
    say_present_stack(finding, &dump->stack);
}

static void say_culprits(study_t *study, finding_t *finding, const bool *waiting)
{
    int first = -1;
    say_ranks(study, finding, finding->culprits);
    SAY(finding, ":");
    for (int rank = 0, named = 0; rank < study->job->size && named < MAX_NAMED; rank++)
        if (finding->culprits[rank]) {
            say_whereabouts(study, finding, rank);
            first = named++ ? first : rank;
        }
    for (int rank = 0; rank < study->job->size; rank++)
        study->waits_for[rank] = waiting[rank] ? first + 1 : study->waits_for[rank];
}

/* Ranks without a dump are suspected only if no other is seen to be missing. */
static void report_collective(study_t *study, const entry_t *entry)
{
    const dumped_team_t *team = entry->team;
    finding_t *finding = add_finding(study, "waiting", team, entry->sequence);
    bool *waiting = new_rank_set(study);
    int missing = 0;
    for (int pass = 0; pass < 2 && !missing; pass++)
        for (const int *rank = team->ranks; rank < team->ranks + team->size; rank++) {
            const dump_t *dump = study->job->dumps[*rank];
            const dumped_team_t *theirs = dump_team(dump, team->id);
            bool known = theirs || (dump && dump->whole);
            waiting[*rank] =
                theirs && theirs->posted >= entry->sequence && theirs->completed < entry->sequence;
            missing += finding->culprits[*rank] =
                known ? !theirs || theirs->posted < entry->sequence : pass;
        }
    waiting[entry->dump->rank] = true;
    SAY(finding, "After %.1f s in ", (double)(entry->dump->time_ns - entry->posted_ns) * 1e-9);
    say_call(finding, entry);
    SAY(finding, ", ");
    say_ranks(study, finding, waiting);
    SAY(finding, missing ? " waited for "
                         : " had not finished, although all ranks have made the call: one is "
                           "not advancing it, or data is not getting through.");
    if (missing)
        say_culprits(study, finding, waiting);
    free(waiting);
}

static void report_message(study_t *study, const entry_t *entry)
{
    finding_t *finding = add_finding(study, "waiting", entry->team, 0);
    bool *waiting = new_rank_set(study);
    waiting[entry->dump->rank] = true;
    for (const int *rank = entry->team->ranks; rank < entry->team->ranks + entry->team->size;
         rank++)
        finding->culprits[*rank] = entry->peer < 0 ? !waiting[*rank] : *rank == entry->peer;
    SAY(finding, "After %.1f s in ", (double)(entry->dump->time_ns - entry->posted_ns) * 1e-9);
    say_call(finding, entry);
    SAY(finding, ", rank %d waited for ", entry->dump->rank);
    say_culprits(study, finding, waiting);
    free(waiting);
}

/* It does not wait for a member that has destroyed the team. Nor does it for one that is dead, so
 * ranks without a dump are suspected only if no other is seen to be missing. */
static void report_agreement(study_t *study, const dumped_team_t *team)
{
    finding_t *finding = add_finding(study, "waiting", team, 0);
    bool *waiting = new_rank_set(study);
    int missing = 0;
    for (int pass = 0; pass < 2 && !missing; pass++)
        for (const int *rank = team->ranks; rank < team->ranks + team->size; rank++) {
            const dump_t *dump = study->job->dumps[*rank];
            const dumped_team_t *theirs = dump_team(dump, team->id);
            waiting[*rank] = theirs && strcmp(theirs->agreeing_in, team->agreeing_in) == 0;
            missing += finding->culprits[*rank] =
                dump ? theirs && theirs->posted >= 0 && !waiting[*rank] : pass;
        }
    SAY(finding, "After %.1f s in %s on ", (double)team->agreeing_for_ns * 1e-9, team->agreeing_in);
    say_team(finding, team);
    SAY(finding, ", ");
    say_ranks(study, finding, waiting);
    SAY(finding, missing ? " waited for "
                         : " had not finished, although all have made the call: it lacks "
                           "newcomers, or its messages are not getting through.");
    if (missing)
        say_culprits(study, finding, waiting);
    free(waiting);
}

static bool has_agreement_finding(const study_t *study, const dumped_team_t *team)
{
    for (const finding_t *finding = study->findings; finding; finding = finding->next)
        if (finding->team && finding->sequence == 0 && strcmp(finding->team->id, team->id) == 0 &&
            strcmp(finding->team->agreeing_in, team->agreeing_in) == 0)
            return true;
    return false;
}

static void find_agreements(study_t *study)
{
    for (int rank = 0; rank < study->job->size; rank++) {
        const dump_t *dump = study->job->dumps[rank];
        for (size_t i = 0; dump && i < dump->team_count; i++)
            if (is_stuck_agreeing(&dump->teams[i]) &&
                !has_agreement_finding(study, &dump->teams[i]))
                report_agreement(study, &dump->teams[i]);
    }
}

static void find_waits(study_t *study)
{
    for (size_t i = 0; i < study->call_count; i++)
        if (is_stuck(study->calls[i]) && !has_finding(study, study->calls[i]->team))
            report_collective(study, study->calls[i]);
    for (int rank = 0, named = 0; rank < study->job->size && named < MAX_NAMED * MAX_NAMED;
         rank++) {
        const entry_t *entry =
            study->job->dumps[rank] ? first_stuck(study->job->dumps[rank]) : NULL;
        if (entry && !entry->sequence) {
            report_message(study, entry);
            named++;
        }
    }
}

/* A rank whose dump is on another host may have sent its present stack to one that waits. */
static void find_holdup(study_t *study)
{
    const job_t *job = study->job;
    for (int rank = 0; rank < job->size; rank++) {
        const present_stack_t *stack = job->dumps[rank] ? &job->dumps[rank]->held_up_by : NULL;
        if (!stack || !*stack->text || job->dumps[stack->rank])
            continue;
        finding_t *finding = add_finding(study, "outside", NULL, 0);
        finding->culprits[stack->rank] = true;
        SAY(finding, "Rank %d (host %s, pid %d) is outside Tutti:", stack->rank, stack->host,
            stack->pid);
        say_present_stack(finding, stack);
        return;
    }
}

static void find_cycle(study_t *study)
{
    int size = study->job->size;
    int *reached_from = must_allocate((size_t)size, sizeof(int));
    int start = -1;
    for (int first = 0; first < size && start < 0; first++) {
        int rank = first;
        for (; rank >= 0 && !reached_from[rank]; rank = study->waits_for[rank] - 1)
            reached_from[rank] = first + 1;
        start = rank >= 0 && reached_from[rank] == first + 1 ? rank : -1;
    }
    free(reached_from);
    if (start < 0)
        return;
    finding_t *finding = add_finding(study, "cycle", NULL, 0);
    SAY(finding,
        "These ranks wait for each other, so they made their calls in different orders: %d", start);
    for (int rank = start; !finding->culprits[rank]; rank = study->waits_for[rank] - 1) {
        finding->culprits[rank] = true;
        SAY(finding, " -> %d", study->waits_for[rank] - 1);
    }
    SAY(finding, ".");
}

/* ---- The rank that is usually late ---- */

static bool all_wait_for_all(const entry_t *entry)
{
    int collective = collective_by_name(entry->collective);
    return collective >= 0 && !collective_traits[collective].rooted &&
           !collective_traits[collective].sizes_are_pairwise && collective != TUTTI_SCAN &&
           collective != TUTTI_EXSCAN;
}

static double seconds_in(const entry_t *entry)
{
    return ((double)entry->ended_ns - (double)entry->posted_ns) * 1e-9;
}

/* The last to arrive spends the least time in the call. That holds whatever the hosts' clocks say.
 */
static void find_straggler(study_t *study)
{
    struct {
        int times;
        double lateness;
    } *ranks = must_allocate((size_t)study->job->size, sizeof(*ranks));
    int compared = 0;
    int worst = 0;
    for (size_t start = 0, end; start < study->call_count; start = end) {
        const entry_t *shortest = study->calls[start];
        double longest = 0;
        bool usable = all_wait_for_all(shortest);
        end = end_of_run(study, start, false);
        for (size_t i = start; i < end; i++) {
            usable &= strcmp(study->calls[i]->state, "completed") == 0;
            shortest =
                seconds_in(study->calls[i]) < seconds_in(shortest) ? study->calls[i] : shortest;
            longest = max_double(longest, seconds_in(study->calls[i]));
        }
        if (!usable || end - start < 2 || end - start != (size_t)shortest->team->size)
            continue;
        int rank = shortest->dump->rank;
        compared++;
        ranks[rank].times++;
        ranks[rank].lateness += longest - seconds_in(shortest);
        worst = ranks[rank].times > ranks[worst].times ? rank : worst;
    }
    const dump_t *dump = study->job->dumps[worst];
    if (compared && dump) {
        finding_t *finding = add_finding(study, "straggler", NULL, 0);
        finding->culprits[worst] = true;
        SAY(finding,
            "Rank %d (host %s, pid %d) arrives last most often: in %d of %d calls, on average %.3g "
            "ms after the first.",
            worst, dump->host, dump->pid, ranks[worst].times, compared,
            ranks[worst].lateness / ranks[worst].times * 1e3);
    }
    free(ranks);
}

finding_t *findings_of(const job_t *job)
{
    study_t study = {job, .end = &study.findings,
                     .waits_for = must_allocate((size_t)job->size, sizeof(int))};
    gather_calls(&study);
    find_mismatches(&study);
    find_waits(&study);
    if (study.findings)
        find_holdup(&study);
    find_cycle(&study);
    find_recorded(&study);
    find_agreements(&study);
    if (!study.findings)
        find_straggler(&study);
    free(study.calls);
    free(study.waits_for);
    return study.findings;
}

void findings_free(finding_t *findings)
{
    for (finding_t *next; findings; findings = next) {
        next = findings->next;
        free(findings->culprits);
        free(findings);
    }
}
