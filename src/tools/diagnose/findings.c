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

void findings_free(finding_t *findings)
{
    for (finding_t *next; findings; findings = next) {
        next = findings->next;
        free(findings->culprits);
        free(findings);
    }
}
