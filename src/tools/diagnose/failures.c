/* Quotes the error of each failed team that no other finding explains. */
#include <stdlib.h>
#include <string.h>

#include "tools/diagnose/phrases.h"
#include "tools/diagnose/study.h"

static finding_kind_t kind_of_failure(const dumped_team_t *team)
{
    static const finding_kind_t kinds[] = {FINDING_MISMATCH, FINDING_PEER_LOST, FINDING_ABORT,
                                           FINDING_TIMEOUT};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strcmp(team->status, finding_kind_names[kinds[i]]) == 0)
            return kinds[i];
    return FINDING_ERROR;
}

/* An error names the ranks at fault as "rank 3 (host ...". */
static void blame_named_ranks(const job_t *job, finding_t *finding, const char *error)
{
    for (const char *at = error; (at = strstr(at, "rank ")) != NULL; at++) {
        char *after;
        long rank = strtol(at + strlen("rank "), &after, 10);
        if (strncmp(after, " (host ", strlen(" (host ")) == 0 && rank >= 0 && rank < job->size)
            finding->culprits[rank] = true;
    }
}

static void report_failure(study_t *study, const dump_t *dump, const dumped_team_t *team)
{
    int64_t sequence = team->posted > team->completed ? team->completed + 1 : 0;
    finding_t *finding = study_add_finding(study, kind_of_failure(team), team, sequence);
    blame_named_ranks(study->job, finding, team->error);
    /* The error's last sentence only recommends this command. */
    const char *advice = strstr(team->error, ". This rank's last calls");
    SAY(finding, "Rank %d reports: %.*s.", dump->rank,
        advice ? (int)(advice - team->error) : (int)strlen(team->error), team->error);
    for (const entry_t *entry = dump->entries; entry < dump->entries + dump->entry_count; entry++)
        if (sequence && entry->team == team && entry->sequence == sequence) {
            SAY(finding, "\nIt was in ");
            say_call(finding, entry);
            SAY(finding, ".");
        }
}

void find_recorded_failures(study_t *study)
{
    for (int rank = 0; rank < study->job->size; rank++) {
        const dump_t *dump = study->job->dumps[rank];
        for (size_t i = 0; dump && i < dump->team_count; i++)
            if (*dump->teams[i].error && !study_has_finding(study, &dump->teams[i]))
                report_failure(study, dump, &dump->teams[i]);
    }
}
