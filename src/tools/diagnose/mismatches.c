/* Finds each team's first collective in which the ranks made different calls. */
#include <inttypes.h>
#include <stdlib.h>

#include "tools/diagnose/phrases.h"
#include "tools/diagnose/study.h"

static void add_callers(const study_t *study, size_t start, size_t end, bool *ranks)
{
    for (size_t i = start; i < end; i++)
        ranks[study->calls[i]->dump->rank] = true;
}

static void say_each_call(const study_t *study, finding_t *finding, size_t start, size_t end)
{
    for (size_t at = start, next, shown = 0; at < end && shown < MAX_NAMED; at = next, shown++) {
        bool *ranks = job_new_rank_set(study->job);
        next = study_end_of_equal_calls(study, at);
        add_callers(study, at, next, ranks);
        SAY(finding, "\n  ");
        say_ranks(finding, study->job, ranks);
        SAY(finding, ": ");
        say_arguments(finding, study->calls[at]);
        free(ranks);
    }
}

/* The failure spreads at once, so it can reach a rank before that rank gets to the call. */
static void say_ranks_behind(const job_t *job, finding_t *finding)
{
    const dumped_team_t *team = finding->team;
    bool *behind = job_new_rank_set(job);
    bool any = false;
    for (const int *rank = team->ranks; rank < team->ranks + team->size; rank++) {
        const dumped_team_t *theirs = dump_team(job->dumps[*rank], team->id);
        behind[*rank] = theirs && theirs->last_sequence < finding->sequence;
        any |= behind[*rank];
    }
    if (any) {
        SAY(finding, "\n  ");
        say_ranks(finding, job, behind);
        SAY(finding, ": had not got that far");
    }
    free(behind);
}

/* Where the calls begin that more ranks made than any other, or `end` if there is a tie. */
static size_t find_majority(const study_t *study, size_t start, size_t end)
{
    size_t majority = end;
    for (size_t at = start, next, most = 0; at < end; at = next) {
        next = study_end_of_equal_calls(study, at);
        if (next - at >= most)
            majority = next - at > most ? at : end;
        most = max_size(most, next - at);
    }
    return majority;
}

static void report_mismatch(study_t *study, size_t start, size_t end)
{
    const entry_t *first = study->calls[start];
    finding_t *finding = study_add_finding(study, FINDING_MISMATCH, first->team, first->sequence);
    size_t majority = find_majority(study, start, end);
    add_callers(study, start, majority, finding->culprits);
    if (majority < end)
        add_callers(study, study_end_of_equal_calls(study, majority), end, finding->culprits);

    SAY(finding, "The ranks of ");
    say_team(finding, finding->team);
    SAY(finding, " made different calls as #%" PRId64 ":", finding->sequence);
    say_each_call(study, finding, start, end);
    say_ranks_behind(study->job, finding);
    SAY(finding, majority < end ? "\nIn the minority: " : "\nNo call has a majority, so look at ");
    say_ranks(finding, study->job, finding->culprits);
    SAY(finding, ".");
}

void find_mismatches(study_t *study)
{
    for (size_t start = 0, end; start < study->call_count; start = end) {
        end = study_end_of_collective(study, start);
        if (study_end_of_equal_calls(study, start) < end &&
            !study_has_finding(study, study->calls[start]->team))
            report_mismatch(study, start, end);
    }
}
