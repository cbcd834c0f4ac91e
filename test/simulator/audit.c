#include "audit.h"

#include <math.h>

#include "core/control/protocol/internal.h"
#include "faults.h"
#include "newcomers.h"

#define AUDIT_SECONDS 0.5
/* After its timeout, by the caller's clock. */
#define LONGEST_AGREEMENT 31.0
/* A caller goes on for at least this long after its timeout. */
#define VOTING_SECONDS 4.0
#define LONGEST_QUERY 8.0

static long memory_limit;

/* For a question to reach all ranks, and for their answers to come back. */
static double round_seconds(void)
{
    const network_config_t *network = &job.config.network;
    return 2 * (1 + log2(job.process_count)) *
           (network->hop * network->spread * network->spread + network->burst + job.config.lag);
}

double audit_spread_seconds(void)
{
    return 3 + 3 * round_seconds();
}

/* Since when the process has run on a settled network, with at most one other stopped. INFINITY if
 * it does not now. */
static double calm_since(const process_t *process)
{
    if (!process || !process_is_running(process) || process->leaves_at || job.stopped_count > 1)
        return INFINITY;
    return max_double(max_double(process->steady_since, faults_settled_at()), job.many_stopped_at);
}

static bool has_had(const process_t *process, double seconds, double since)
{
    return now() > max_double(calm_since(process), since) + seconds;
}

static bool are_in_touch(const process_t *process, const process_t *other)
{
    return network_is_open(process->node.host, other->node.host) &&
           !process_has_lost(process, other->rank) && !process_has_lost(other, process->rank);
}

/* ---- Everyone is told ---- */

/* When that member did something that fails the team on `observer` too, or INFINITY. */
static double failure_caused_at(const member_t *observer, int rank)
{
    const team_t *team = observer->team;
    const member_t *member = team->members[rank];
    const process_t *process = job_process_of(team->map->ranks[rank]);
    uint64_t posted = history_posted(&observer->state.history);
    bool is_needed =
        posted > observer->state.finished && posted > (member ? member->state.finished : 0);
    if (!process || (member && member->destroyed_at < INFINITY) || process->leaves_at)
        return INFINITY;
    /* Once others have left, one that has vanished may have too, until a call needs it. */
    if (process->state == PROCESS_KILLED)
        return job.has_leavers && !is_needed ? INFINITY
                                             : max_double(process->ended_at, observer->posted_at);
    if (faults_separate(observer->process->node.host, process->node.host))
        return job.has_leavers && !is_needed ? INFINITY : observer->posted_at;
    if (member && member->has_spread_failure && are_in_touch(observer->process, process))
        return max_double(member->failed_at, calm_since(process));
    return INFINITY;
}

static double mismatch_findable_at(const team_t *team)
{
    double since = team->mismatched_at;
    for (int rank = 0; rank < team->map->size && since < INFINITY; rank++) {
        const member_t *member = team->members[rank];
        since = member->destroyed_at < INFINITY || member->state.status != TUTTI_OK
                    ? INFINITY
                    : max_double(since, calm_since(member->process));
    }
    /* A snapshot that an outage loses is sent again only with the team's next call. */
    return faults_settled_at() > team->mismatched_at ? INFINITY : since;
}

static void audit_member(const member_t *member)
{
    const process_t *process = member->process;
    const team_t *team = member->team;
    if (member->agreement &&
        process_clock(process) > member->called_at + member->timeout + LONGEST_AGREEMENT)
        fail("%s does not end on rank %d", attempt_name(member->attempt).text, process->rank);
    if (member->state.status != TUTTI_OK ||
        !has_had(process, audit_spread_seconds(), member->added_at))
        return;
    for (int rank = 0; rank < team->map->size; rank++)
        if (has_had(process, audit_spread_seconds(), failure_caused_at(member, rank)))
            fail("rank %d has not been told that %s has failed because of rank %d", process->rank,
                 team->map->name, team->map->ranks[rank]);
    if (has_had(process, audit_spread_seconds(), mismatch_findable_at(team)))
        fail("rank %d has not been told of the mismatch on %s", process->rank, team->map->name);
}

static void on_alarm(alarm_t *alarm)
{
    FOR_EACH_PROCESS (process) {
        if (process->memory.peak > memory_limit)
            fail("the machine of rank %d holds %ld bytes", process->rank, process->memory.peak);
        if (process_is_running(process))
            LIST_FOR_EACH (member, &process->members, member_t, link)
                audit_member(member);
    }
    alarm_set(alarm, now() + AUDIT_SECONDS);
}

void audit_begin(long max_bytes)
{
    static alarm_t alarm = {.ring = on_alarm};
    memory_limit = max_bytes;
    alarm_set(&alarm, now() + AUDIT_SECONDS);
}

/* ---- Agreements succeed, and leave nobody healthy out ---- */

static process_t *process_at(const attempt_t *attempt, int rank)
{
    return job_process_of(attempt->team->map->ranks[rank]);
}

/* Its machine has been undisturbed throughout the attempt, or for long enough. */
static bool could_vote(const attempt_t *attempt, int rank, double seconds)
{
    const member_t *member = attempt->team->members[rank];
    return member && member->destroyed_at == INFINITY &&
           (has_had(member->process, seconds, member->added_at) ||
            max_double(calm_since(member->process), member->added_at) <= attempt->first_called_at);
}

/* Any member's machine can vote, but a shrink also needs most members as survivors. */
static bool supports(const attempt_t *attempt, int rank, double seconds)
{
    const call_t *vote = &attempt->votes[rank];
    return could_vote(attempt, rank, seconds) &&
           (attempt->motion.use != USE_SHRINK ||
            (vote->is_waiting && !attempt->excluded[rank] &&
             vote->called_at <= now() - min_double(seconds, VOTING_SECONDS)));
}

/* One of those ranks saw it die in order, on a network that was whole. */
static bool is_proven_gone(const attempt_t *attempt, int rank, uint64_t witnesses)
{
    const process_t *process = process_at(attempt, rank);
    const member_t *member = attempt->team->members[rank];
    return process && process->state == PROCESS_KILLED && (process->witnesses & witnesses) &&
           faults_settled_at() == 0 && process->ended_at < now() - round_seconds() &&
           !(member && member->destroyed_at < INFINITY);
}

/* A team that has a successor is not meant to get another. */
static bool has_successor(const team_t *team)
{
    for (int use = 0; use < AGREEMENT_USES; use++)
        for (const attempt_t *attempt = team->attempts[use]; attempt; attempt = attempt->next)
            if (attempt->successor)
                return true;
    return false;
}

/* Of a shrink and a grow that are under way at once, each may hold up the other. */
static bool has_rival(const attempt_t *attempt)
{
    const team_t *team = attempt->team;
    if (attempt->motion.use != USE_SHRINK)
        return attempt->motion.use == USE_GROW && team->attempts[USE_SHRINK];
    for (const attempt_t *grow = team->attempts[USE_GROW]; grow; grow = grow->next)
        if (!grow->is_decided)
            return true;
    return false;
}

void audit_giving_up(const member_t *member)
{
    const attempt_t *attempt = member->attempt;
    int size = attempt->team->map->size, callers = 0, voters = size;
    double needed = now() > attempt->votes[member->state.group.rank].called_at + member->timeout
                        ? audit_spread_seconds()
                        : 0;
    if (!could_vote(attempt, member->state.group.rank, needed) || has_rival(attempt) ||
        (attempt->motion.use == USE_SHRINK && !attempt->is_decided && has_successor(attempt->team)))
        return;
    uint64_t witnesses = 0;
    for (int rank = 0; rank < size; rank++) {
        const process_t *process = process_at(attempt, rank);
        if (!could_vote(attempt, rank, needed) || !are_in_touch(member->process, process))
            continue;
        callers += supports(attempt, rank, needed);
        if (process->rank < 64 && process->steady_since == 0)
            witnesses |= (uint64_t)1 << process->rank;
    }
    for (int rank = 0; rank < size; rank++)
        voters -= is_proven_gone(attempt, rank, witnesses);
    if (2 * callers > voters)
        fail("rank %d gives up %s, in which %d of %d could take part", member->process->rank,
             attempt_name(attempt).text, callers, voters);
}

/* It has run since the first call, and has either called in good time or still could. */
static bool is_punctual(const attempt_t *attempt, int rank)
{
    const process_t *process = process_at(attempt, rank);
    const member_t *member = attempt->team->members[rank];
    const call_t *vote = &attempt->votes[rank];
    double deadline = attempt->first_called_at + attempt->motion.timeout;
    if (!member || member->destroyed_at < INFINITY || !faults_spare_links() ||
        calm_since(process) >
            attempt->first_called_at - audit_spread_seconds() * (job.many_stopped_at > 0))
        return false;
    return vote->has_called ? vote->is_waiting && vote->called_at < deadline - round_seconds()
                            : now() < deadline;
}

void audit_omission(const attempt_t *attempt, int rank)
{
    const call_t *vote = &attempt->votes[rank];
    bool says_no = attempt->motion.use == USE_AGREE && vote->has_called && !vote->flag;
    if (!attempt->excluded[rank] && !says_no && is_punctual(attempt, rank))
        fail("%s leaves out rank %d, which is healthy", attempt_name(attempt).text,
             attempt->team->map->ranks[rank]);
}

void audit_empty_grow(const attempt_t *attempt)
{
    const team_t *team = attempt->team;
    for (int rank = 0; rank < team->map->size; rank++)
        if (!is_punctual(attempt, rank) || team->members[rank]->state.status != TUTTI_OK)
            return;
    /* Most of the job must grant the newcomers' ranks, not counting those that a shrink has left
     * out. */
    const process_t *first = process_at(attempt, 0);
    int margin = 0;
    FOR_EACH_PROCESS (process)
        if (process->rank >= 0 &&
            (process->state == PROCESS_ALIVE || !process_has_lost(first, process->rank)))
            margin += calm_since(process) <= attempt->first_called_at
                          ? !rank_set_has(first->control->left_out, process->rank)
                          : -1;
    int queued = newcomers_queued_since(team, attempt->first_called_at - round_seconds());
    if (margin > 0 && queued >= max_int(attempt->motion.least, 1))
        fail("%s admits nobody, though %d are queued", attempt_name(attempt).text, queued);
}

/* ---- Stall queries ---- */

/* A query waits a fixed time for its answers, so a slow network excuses a rank too. */
bool audit_could_answer(const process_t *process, const member_t *asker)
{
    double since = max_double(calm_since(process), calm_since(asker->process));
    return since < asker->asked_at - 1 - audit_spread_seconds() * (job.many_stopped_at > 0) &&
           round_seconds() < 1 && are_in_touch(asker->process, process);
}

void audit_pending_query(const member_t *member, double seconds)
{
    if (seconds > LONGEST_QUERY && !member->wait.is_warning)
        fail("a call of rank %d does not time out", member->process->rank);
}
