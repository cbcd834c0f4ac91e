/* An introduction makes the members of a new team known to the parts below it, in a job that has
 * grown. Each member goes through these steps by itself, and none of them is a collective:
 *
 *   1. release the ranks that are gone, if the team has one that is new to this rank
 *   2. enter the members in the peer table, and wait for their full cards
 *   3. if the team spans hosts, open the libraries that the job has deferred
 *   4. attach the heaps of the members on this host, and as a newcomer the doorbell's page
 *   5. add the members to the libraries
 *
 * What is done stays done, and a step waits only for members. So when a team fails on the way, the
 * introduction of its survivors goes on from there.
 *
 * A rank only ever has teams with the members of its first, and with later newcomers. Its host's
 * members of that team therefore need one doorbell page, and take that of the oldest. If all are
 * newcomers, that one may die when only some have its page. So a newcomer asks again for each team,
 * until all members of a shrunk or grown one have got as far as their team infos. */
#ifndef CORE_JOB_INTRODUCTION_INTRODUCTION_H
#define CORE_JOB_INTRODUCTION_INTRODUCTION_H

#include "core/job/introduction/acquaintances.h"
#include "core/job/introduction/fd_requests.h"
#include "core/job/introduction/listening.h"

typedef struct introductions {
    acquaintances_t acquaintances;
    fd_requests_t fd_requests;
    listening_t listening;
    monitor_service_t alarm; /* wakes an introduction that waits, at any change and each tick */
    bool is_waiting;         /* under context->watch */
    uint64_t page_team;      /* the team for which this rank has got its doorbell's page */
} introductions_t;

/* With context->lock. The first sets context->introductions, and the second needs the monitor. */
tutti_status_t introductions_create(context_t *context);
void introductions_start(context_t *context);
/* Once the monitor has stopped. It is harmless without any. */
void introductions_destroy(context_t *context);

/* The context's hook. Poll it while it is in progress; the rank is woken when that is worth it. An
 * error is the team's. */
tutti_status_t introduce(tutti_team_t *team, lateness_t lateness);

#endif
