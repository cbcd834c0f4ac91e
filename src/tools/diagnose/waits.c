/* Finds the calls that are stuck, the ranks that they wait for, and ranks that wait for each other.
 */
#include <stdlib.h>
#include <string.h>

#include "tools/diagnose/phrases.h"
#include "tools/diagnose/study.h"

enum { MAX_MESSAGE_FINDINGS = 36, MAX_NAMED_IN_CYCLE = 16, NO_RANK = -1 };

/* ---- The ranks that are waited for ---- */

static void say_what_rank_does(finding_t *finding, int rank, const dump_t *dump)
{
    if (!dump) {
        SAY(finding,
            "\n  rank %d left no dump: it is stopped or dead, or its dump is on another host",
            rank);
        return;
    }
    SAY(finding, "\n  rank %d (host %s, pid %d) ", rank, dump->host, dump->pid);
    if (dump->stuck_call) {
        SAY(finding, "is waiting in ");
        say_call(finding, dump->stuck_call);
    } else if (dump->stuck_agreement) {
        SAY(finding, "is waiting in %s on ", dump->stuck_agreement->agreeing_in);
        say_team(finding, dump->stuck_agreement);
    } else if (!dump->whole) {
        SAY(finding, "has a dump that ends too early to tell");
    } else if (dump->entry_count == 0) {
        SAY(finding, "has recorded no call");
    } else {
        SAY(finding, "is outside Tutti; its last call was ");
        say_call(finding, &dump->entries[dump->entry_count - 1]);
    }
    say_present_stack(finding, &dump->stack);
}

static int first_culprit(const job_t *job, const finding_t *finding)
{
    const bool *first = memchr(finding->culprits, true, (size_t)job->size);
    return first ? (int)(first - finding->culprits) : NO_RANK;
}

static void say_culprits(const job_t *job, finding_t *finding)
{
    SAY(finding, " waited for ");
    say_ranks(finding, job, finding->culprits);
    SAY(finding, ":");
    for (int rank = 0, named = 0; rank < job->size && named < MAX_NAMED; rank++)
        if (finding->culprits[rank]) {
            say_what_rank_does(finding, rank, job->dumps[rank]);
            named++;
        }
}

static void say_stuck_call(finding_t *finding, const entry_t *entry)
{
    SAY(finding, "After %.1f s in ", (double)(entry->dump->time_ns - entry->posted_ns) * 1e-9);
    say_call(finding, entry);
    SAY(finding, ", ");
}

/* ---- Calls of a whole team: collectives and agreements ---- */

typedef enum { MEMBER_UNKNOWN, MEMBER_MISSING, MEMBER_WAITING, MEMBER_NOT_NEEDED } member_state_t;

/* What a member's dump, which may be NULL, says of its part in the finding's call. */
typedef member_state_t member_reader_t(const finding_t *finding, const dump_t *dump);

static member_state_t state_in_collective(const finding_t *finding, const dump_t *dump)
{
    const dumped_team_t *theirs = dump_team(dump, finding->team->id);
    if (!theirs)
        return dump && dump->whole ? MEMBER_MISSING : MEMBER_UNKNOWN;
    if (theirs->last_sequence < finding->sequence)
        return MEMBER_MISSING;
    bool has_finished =
        theirs->completed >= finding->sequence || strcmp(theirs->status, "destroyed") == 0;
    return has_finished ? MEMBER_NOT_NEEDED : MEMBER_WAITING;
}

/* An agreement does not wait for a member that has destroyed the team. */
static member_state_t state_in_agreement(const finding_t *finding, const dump_t *dump)
{
    if (!dump)
        return MEMBER_UNKNOWN;
    const dumped_team_t *theirs = dump_team(dump, finding->team->id);
    if (!theirs || theirs->posted < 0)
        return MEMBER_NOT_NEEDED;
    return strcmp(theirs->agreeing_in, finding->team->agreeing_in) == 0 ? MEMBER_WAITING
                                                                        : MEMBER_MISSING;
}

/* Adds the team's members that are in that state to `ranks`, and returns whether there is one. */
static bool select_members(const job_t *job, const finding_t *finding, member_reader_t *state_of,
                           member_state_t state, bool *ranks)
{
    const dumped_team_t *team = finding->team;
    bool any = false;
    for (const int *rank = team->ranks; rank < team->ranks + team->size; rank++)
        if (state_of(finding, job->dumps[*rank]) == state)
            any = ranks[*rank] = true;
    return any;
}

/* Fills in `waiting` and the culprits. Members without a dump are suspected only if no other is
 * seen to be missing. If none is either, `other_causes` says what else holds up such a call. */
static void say_who_waits(const job_t *job, finding_t *finding, member_reader_t *state_of,
                          bool *waiting, const char *other_causes)
{
    select_members(job, finding, state_of, MEMBER_WAITING, waiting);
    say_ranks(finding, job, waiting);
    if (select_members(job, finding, state_of, MEMBER_MISSING, finding->culprits) ||
        select_members(job, finding, state_of, MEMBER_UNKNOWN, finding->culprits))
        say_culprits(job, finding);
    else
        SAY(finding, " had not finished, although all ranks have made the call: %s.", other_causes);
}

static void report_collective(study_t *study, const entry_t *entry, int *waits_for)
{
    const job_t *job = study->job;
    finding_t *finding = study_add_finding(study, FINDING_WAITING, entry->team, entry->sequence);
    bool *waiting = job_new_rank_set(job);
    waiting[entry->dump->rank] = true;
    say_stuck_call(finding, entry);
    say_who_waits(job, finding, state_in_collective, waiting,
                  "one is not advancing it, or data is not getting through");
    int culprit = first_culprit(job, finding);
    for (int rank = 0; rank < job->size && culprit != NO_RANK; rank++)
        if (waiting[rank])
            waits_for[rank] = culprit;
    free(waiting);
}

static void report_agreement(study_t *study, const dumped_team_t *team)
{
    finding_t *finding = study_add_finding(study, FINDING_WAITING, team, 0);
    bool *waiting = job_new_rank_set(study->job);
    SAY(finding, "After %.1f s in %s on ", (double)team->agreeing_for_ns * 1e-9, team->agreeing_in);
    say_team(finding, team);
    SAY(finding, ", ");
    say_who_waits(study->job, finding, state_in_agreement, waiting,
                  "it lacks newcomers, or its messages are not getting through");
    free(waiting);
}

static bool has_agreement_finding(const study_t *study, const dumped_team_t *team)
{
    for (const finding_t *finding = study->findings; finding; finding = finding->next)
        if (finding->kind == FINDING_WAITING && finding->sequence == 0 &&
            teams_are_same(finding->team, team) &&
            strcmp(finding->team->agreeing_in, team->agreeing_in) == 0)
            return true;
    return false;
}

void find_stuck_agreements(study_t *study)
{
    for (int rank = 0; rank < study->job->size; rank++) {
        const dump_t *dump = study->job->dumps[rank];
        for (size_t i = 0; dump && i < dump->team_count; i++)
            if (team_is_stuck_agreeing(&dump->teams[i]) &&
                !has_agreement_finding(study, &dump->teams[i]))
                report_agreement(study, &dump->teams[i]);
    }
}

/* ---- Sends and receives ---- */

static const entry_t *stuck_message(const job_t *job, int rank)
{
    const entry_t *entry = job->dumps[rank] ? job->dumps[rank]->stuck_call : NULL;
    return entry && !entry->sequence ? entry : NULL;
}

/* The peer that a message waits for, if that peer is stuck too. Any member can end a receive from
 * any rank, so there all must be stuck. */
static int stuck_peer(const job_t *job, const entry_t *message)
{
    if (message->peer >= 0)
        return dump_is_stuck(job->dumps[message->peer]) ? message->peer : NO_RANK;
    const dumped_team_t *team = message->team;
    int peer = NO_RANK;
    for (const int *rank = team->ranks; rank < team->ranks + team->size; rank++) {
        if (!dump_is_stuck(job->dumps[*rank]))
            return NO_RANK;
        if (peer == NO_RANK && *rank != message->dump->rank)
            peer = *rank;
    }
    return peer;
}

static void report_message(study_t *study, const entry_t *message)
{
    const dumped_team_t *team = message->team;
    int own = message->dump->rank;
    finding_t *finding = study_add_finding(study, FINDING_WAITING, team, 0);
    for (const int *rank = team->ranks; rank < team->ranks + team->size; rank++)
        finding->culprits[*rank] = message->peer < 0 ? *rank != own : *rank == message->peer;
    say_stuck_call(finding, message);
    SAY(finding, "rank %d", own);
    say_culprits(study->job, finding);
}

/* A chain of waits is caused by the rank at its end, so the waits for such ranks come first. */
static void find_stuck_messages(study_t *study, int *waits_for)
{
    const job_t *job = study->job;
    int room = MAX_MESSAGE_FINDINGS;
    for (int rank = 0; rank < job->size; rank++) {
        const entry_t *message = stuck_message(job, rank);
        if (!message)
            continue;
        waits_for[rank] = stuck_peer(job, message);
        if (waits_for[rank] == NO_RANK && room-- > 0)
            report_message(study, message);
    }
    for (int rank = 0; rank < job->size; rank++) {
        const entry_t *message = stuck_message(job, rank);
        if (message && waits_for[rank] != NO_RANK && room-- > 0)
            report_message(study, message);
    }
}

/* ---- Causes ---- */

/* A rank whose dump is on another host may have sent its present stack to one that waits. */
static void find_rank_outside(study_t *study)
{
    const job_t *job = study->job;
    for (int rank = 0; rank < job->size; rank++) {
        const present_stack_t *stack = job->dumps[rank] ? &job->dumps[rank]->held_up_by : NULL;
        if (!stack || !*stack->text || job->dumps[stack->rank])
            continue;
        finding_t *finding = study_add_finding(study, FINDING_OUTSIDE, NULL, 0);
        finding->culprits[stack->rank] = true;
        SAY(finding, "Rank %d (host %s, pid %d) is outside Tutti:", stack->rank, stack->host,
            stack->pid);
        say_present_stack(finding, stack);
        return;
    }
}

/* Walks from each rank in turn, until a walk comes to a rank that it has itself passed. */
static int rank_on_cycle(int size, const int *waits_for)
{
    int *walk_of = must_allocate((size_t)size, sizeof(int)); /* from 1 */
    int found = NO_RANK;
    for (int walk = 1; walk <= size && found == NO_RANK; walk++) {
        int rank = walk - 1;
        for (; rank != NO_RANK && !walk_of[rank]; rank = waits_for[rank])
            walk_of[rank] = walk;
        if (rank != NO_RANK && walk_of[rank] == walk)
            found = rank;
    }
    free(walk_of);
    return found;
}

static void find_cycle(study_t *study, const int *waits_for)
{
    int start = rank_on_cycle(study->job->size, waits_for);
    if (start == NO_RANK)
        return;
    finding_t *finding = study_add_finding(study, FINDING_CYCLE, NULL, 0);
    SAY(finding, "These ranks wait for each other, so they made their calls in different orders: ");
    int length = 0;
    for (int rank = start; !finding->culprits[rank]; rank = waits_for[rank]) {
        finding->culprits[rank] = true;
        if (length++ < MAX_NAMED_IN_CYCLE)
            SAY(finding, "%d -> ", rank);
    }
    if (length > MAX_NAMED_IN_CYCLE)
        SAY(finding, "(%d more) -> ", length - MAX_NAMED_IN_CYCLE);
    SAY(finding, "%d.", start);
}

void find_waits(study_t *study)
{
    /* By rank: one rank that it waits for. */
    int *waits_for = must_allocate((size_t)study->job->size, sizeof(int));
    for (int rank = 0; rank < study->job->size; rank++)
        waits_for[rank] = NO_RANK;
    for (size_t i = 0; i < study->call_count; i++)
        if (entry_is_stuck(study->calls[i]) && !study_has_finding(study, study->calls[i]->team))
            report_collective(study, study->calls[i], waits_for);
    find_stuck_messages(study, waits_for);
    if (study->findings)
        find_rank_outside(study);
    find_cycle(study, waits_for);
    free(waits_for);
}
