#include "tools/diagnose/study.h"

#include <stdlib.h>
#include <string.h>

const char *const finding_kind_names[FINDING_KINDS] = {
    [FINDING_MISMATCH] = "mismatch",   [FINDING_WAITING] = "waiting",
    [FINDING_OUTSIDE] = "outside",     [FINDING_CYCLE] = "cycle",
    [FINDING_PEER_LOST] = "peer_lost", [FINDING_ABORT] = "abort",
    [FINDING_TIMEOUT] = "timeout",     [FINDING_ERROR] = "error",
    [FINDING_STRAGGLER] = "straggler",
};

static int compare_collectives(const entry_t *a, const entry_t *b)
{
    int order = strcmp(a->team->id, b->team->id);
    return order ? order : (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

static int compare_calls(const void *left, const void *right)
{
    const entry_t *a = *(const entry_t *const *)left;
    const entry_t *b = *(const entry_t *const *)right;
    int order = compare_collectives(a, b);
    return order ? order : strcmp(a->call, b->call);
}

void study_begin(study_t *study, const job_t *job)
{
    size_t total = 0;
    for (int rank = 0; rank < job->size; rank++)
        total += job->dumps[rank] ? job->dumps[rank]->entry_count : 0;
    *study = (study_t){
        .job = job, .calls = must_allocate(total, sizeof(entry_t *)), .end = &study->findings};
    for (int rank = 0; rank < job->size; rank++)
        for (size_t i = 0; job->dumps[rank] && i < job->dumps[rank]->entry_count; i++)
            if (job->dumps[rank]->entries[i].sequence)
                study->calls[study->call_count++] = &job->dumps[rank]->entries[i];
    qsort(study->calls, study->call_count, sizeof(entry_t *), compare_calls);
}

finding_t *study_end(study_t *study)
{
    free(study->calls);
    return study->findings;
}

size_t study_end_of_collective(const study_t *study, size_t start)
{
    size_t end = start + 1;
    while (end < study->call_count &&
           compare_collectives(study->calls[start], study->calls[end]) == 0)
        end++;
    return end;
}

size_t study_end_of_equal_calls(const study_t *study, size_t start)
{
    size_t end = start + 1;
    while (end < study->call_count && compare_calls(&study->calls[start], &study->calls[end]) == 0)
        end++;
    return end;
}

finding_t *study_add_finding(study_t *study, finding_kind_t kind, const dumped_team_t *team,
                             int64_t sequence)
{
    finding_t *finding = must_allocate(1, sizeof(*finding));
    *finding = (finding_t){
        .kind = kind, .team = team, .sequence = sequence, .culprits = job_new_rank_set(study->job)};
    *study->end = finding;
    study->end = &finding->next;
    return finding;
}

bool study_has_finding(const study_t *study, const dumped_team_t *team)
{
    for (const finding_t *finding = study->findings; finding; finding = finding->next)
        if (teams_are_same(finding->team, team))
            return true;
    return false;
}
