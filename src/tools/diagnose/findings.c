#include "tools/diagnose/findings.h"

#include <stdlib.h>

#include "tools/diagnose/study.h"

/* A team gets one finding about its collectives, so the searches that say most come first. */
finding_t *findings_of(const job_t *job)
{
    study_t study;
    study_begin(&study, job);
    find_mismatches(&study);
    find_waits(&study);
    find_recorded_failures(&study);
    find_stuck_agreements(&study);
    if (!study.findings)
        find_straggler(&study);
    return study_end(&study);
}

bool findings_show_fault(const finding_t *findings)
{
    return findings && findings->kind != FINDING_STRAGGLER;
}

const char *findings_no_fault_text(const job_t *job)
{
    for (int rank = 0; rank < job->size; rank++)
        if (job->dumps[rank] && job->dumps[rank]->entry_count > 0)
            return "Nothing has failed, and no call has waited for a second or more.";
    return "Nothing has failed, and the dumps hold no call. If the job has TUTTI_RECORDER_SIZE=0, "
           "only `tutti top` can show whether a call is stuck.";
}

void findings_free(finding_t *findings)
{
    for (finding_t *next; findings; findings = next) {
        next = findings->next;
        free(findings->culprits);
        free(findings);
    }
}
