/* Agreeing on who remains after a shrink: one instance of Paxos among the monitors of the old team,
 * for each attempt. Every step is a CONTROL_SHRINK broadcast, which its sender handles too.
 *
 *   JOIN      a caller announces itself, and the ranks that it excludes
 *   PREPARE   a caller opens a ballot, once all ranks are accounted for or its timeout has passed;
 *             the lowest caller goes first, and the others follow if that one stalls
 *   PROMISE   a voter will ignore lower ballots, and tells of the latest proposal that it knows
 *   PROPOSE   after a majority of promises: that proposal, or else the callers that are present
 *   ACCEPT    a voter takes the proposal
 *   DECIDE    after a majority of accepts
 *
 * Every monitor votes, whether or not its rank has called. A caller's shrink is open until it is
 * decided, or until the caller gives up for want of a majority or of time.
 *
 * Invariant: all that is ever decided in one attempt is one team. In Paxos that holds because two
 * majorities share a voter. Here the dead do not count towards a majority, so two may share only a
 * dead voter. But broadcasts are forwarded in order: whoever learns of a death has received all
 * that the dead rank had. It is therefore enough that a rank remembers proposals that it did not
 * vote for, and drops its own ballot on seeing a higher one. test/models/shrink.pml checks this. */
#include <stdlib.h>
#include <string.h>

#include "core/control/internal.h"

#define RETRY_SECONDS 0.5
/* How long after its timeout a caller goes on voting. */
#define VOTING_SECONDS 4.0

/* A caller waits RETRY_SECONDS for each lower one, up to this many. */
enum { MAX_BACKOFF = 4 };

typedef enum {
    STEP_JOIN,
    STEP_PREPARE,
    STEP_PROMISE,
    STEP_PROPOSE,
    STEP_ACCEPT,
    STEP_DECIDE
} shrink_step_t;

/* A set of ranks follows, one bool each: those to exclude in a JOIN, and else the new team. */
typedef struct {
    uint32_t step, attempt;
    uint64_t ballot, latest_ballot;
} vote_t;

typedef struct {
    list_t link;      /* in the team's */
    list_t open_link; /* in monitor->open_shrinks */
    team_state_t *team;
    unsigned attempt;
    bool decided;
    bool *joined, *excluded;
    /* As a voter. */
    uint64_t promised, latest_ballot;
    bool *latest; /* the proposal of that ballot, and in the end the decision */
    /* As a caller. */
    bool given_up;
    double deadline, next_ballot_at;
    uint64_t ballot;
    shrink_step_t awaited;
    bool *proposal, *voted;
    bool sets[];
} shrink_t;

static shrink_t *find(team_state_t *team, unsigned attempt)
{
    ASSERT(lock_is_held(&team->context->watch));
    LIST_FOR_EACH (shrink, &team->watch->shrinks, shrink_t, link)
        if (shrink->attempt == attempt)
            return shrink;
    return NULL;
}

/* NULL for lack of memory. */
static shrink_t *find_or_add(team_state_t *team, unsigned attempt)
{
    shrink_t *found = find(team, attempt);
    if (found)
        return found;
    size_t size = (size_t)team->group.size;
    shrink_t *shrink = calloc(1, sizeof(*shrink) + 5 * size);
    if (!shrink)
        return NULL;
    bool *sets = shrink->sets;
    *shrink = (shrink_t){.team = team,
                         .attempt = attempt,
                         .joined = sets,
                         .excluded = sets + size,
                         .latest = sets + 2 * size,
                         .proposal = sets + 3 * size,
                         .voted = sets + 4 * size};
    list_init(&shrink->open_link);
    list_append(&team->watch->shrinks, &shrink->link);
    return shrink;
}

void shrink_forget(team_state_t *team)
{
    LIST_FOR_EACH (shrink, &team->watch->shrinks, shrink_t, link) {
        list_remove(&shrink->open_link);
        free(shrink);
    }
    list_init(&team->watch->shrinks);
}

static void conclude(shrink_t *shrink)
{
    list_remove(&shrink->open_link);
    team_state_changed(shrink->team);
}

static bool is_present(const shrink_t *shrink, int rank)
{
    const team_state_t *team = shrink->team;
    return !detector_is_gone(team, rank) &&
           peer_of(team->context, team->group.world_ranks[rank])->state == PEER_PRESENT;
}

/* Whether `set` holds most of the ranks that are neither known to be gone nor in `ignored`. With no
 * set, whether those that can be reached would. */
static bool is_majority(const shrink_t *shrink, const bool *set, const bool *ignored)
{
    int all = 0;
    int some = 0;
    for (int rank = 0; rank < shrink->team->group.size; rank++)
        if (!detector_is_gone(shrink->team, rank) && !(ignored && ignored[rank])) {
            all++;
            some += set ? set[rank] : is_present(shrink, rank);
        }
    return 2 * some > all || all == 0;
}

static void handle(shrink_t *shrink, int from, const vote_t *vote, const bool *set);

/* NOLINTBEGIN(misc-no-recursion): a rank handles its own steps, each of which leads to later ones
 */

static void send_step(shrink_t *shrink, shrink_step_t step, uint64_t ballot, const bool *set)
{
    const tutti_group_t *group = &shrink->team->group;
    size_t bytes = sizeof(vote_t) + (size_t)group->size;
    vote_t *vote = malloc(bytes);
    if (!vote)
        return;
    *vote = (vote_t){step, shrink->attempt, ballot, shrink->latest_ballot};
    memcpy(vote + 1, set, (size_t)group->size);
    control_broadcast(shrink->team->context->monitor, CONTROL_SHRINK, group->id, vote, bytes);
    handle(shrink, group->rank, vote, (const bool *)(vote + 1));
    free(vote);
}

static void remember(shrink_t *shrink, uint64_t ballot, const bool *proposal)
{
    if (ballot <= shrink->latest_ballot)
        return;
    shrink->latest_ballot = ballot;
    memcpy(shrink->latest, proposal, (size_t)shrink->team->group.size);
}

static void count_vote(shrink_t *shrink, int from, const vote_t *vote, const bool *set)
{
    if (vote->ballot != shrink->ballot || vote->step != shrink->awaited ||
        shrink->promised > shrink->ballot)
        return;
    if (vote->step == STEP_PROMISE)
        remember(shrink, vote->latest_ballot, set);
    shrink->voted[from] = true;
    if (!is_majority(shrink, shrink->voted, NULL))
        return;
    memset(shrink->voted, 0, (size_t)shrink->team->group.size);
    shrink->awaited = vote->step == STEP_PROMISE ? STEP_ACCEPT : STEP_DECIDE;
    send_step(shrink, vote->step == STEP_PROMISE ? STEP_PROPOSE : STEP_DECIDE, shrink->ballot,
              shrink->latest_ballot ? shrink->latest : shrink->proposal);
}

static void handle(shrink_t *shrink, int from, const vote_t *vote, const bool *set)
{
    size_t size = (size_t)shrink->team->group.size;
    if (shrink->decided)
        return;
    if (vote->step == STEP_JOIN) {
        shrink->joined[from] = true;
        for (size_t rank = 0; rank < size; rank++)
            shrink->excluded[rank] |= set[rank];
    } else if (vote->step == STEP_PREPARE && vote->ballot > shrink->promised) {
        shrink->promised = vote->ballot;
        send_step(shrink, STEP_PROMISE, vote->ballot, shrink->latest);
    } else if (vote->step == STEP_PROPOSE) {
        remember(shrink, vote->ballot, set);
        if (vote->ballot >= shrink->promised) {
            shrink->promised = vote->ballot;
            send_step(shrink, STEP_ACCEPT, vote->ballot, set);
        }
    } else if (vote->step == STEP_DECIDE) {
        shrink->decided = true;
        memcpy(shrink->latest, set, size);
        conclude(shrink);
    } else if (vote->step == STEP_PROMISE || vote->step == STEP_ACCEPT) {
        count_vote(shrink, from, vote, set);
    }
}

/* NOLINTEND(misc-no-recursion) */

void shrink_handle(team_state_t *team, const control_message_t *message)
{
    const vote_t *vote = (const vote_t *)(message + 1);
    int from = group_rank_of(&team->group, message->origin);
    if (from < 0 || message->bytes != sizeof(*vote) + (size_t)team->group.size)
        return;
    for (int rank = 0; rank < team->group.size; rank++)
        if (((const unsigned char *)(vote + 1))[rank] > true)
            return;
    shrink_t *shrink = find_or_add(team, vote->attempt);
    if (shrink)
        handle(shrink, from, vote, (const bool *)(vote + 1));
}

static void advance(shrink_t *shrink, double now)
{
    const tutti_group_t *group = &shrink->team->group;
    ASSERT(!shrink->decided && !shrink->given_up);
    int lower_callers = 0;
    bool complete = true;
    for (int rank = 0; rank < group->size; rank++) {
        complete &= shrink->joined[rank] || shrink->excluded[rank] || !is_present(shrink, rank);
        lower_callers += rank < group->rank && shrink->joined[rank] && is_present(shrink, rank);
    }
    if (!is_majority(shrink, NULL, NULL) || now > shrink->deadline + VOTING_SECONDS) {
        shrink->given_up = true;
        conclude(shrink);
        return;
    }
    if (!complete && now < shrink->deadline)
        return;
    if (shrink->next_ballot_at == 0)
        shrink->next_ballot_at = now + RETRY_SECONDS * min_int(lower_callers, MAX_BACKOFF);
    if (now < shrink->next_ballot_at)
        return;
    shrink->next_ballot_at = now + RETRY_SECONDS * (1 + min_int(lower_callers, MAX_BACKOFF));
    shrink->awaited = STEP_JOIN; /* no late vote counts while the proposal changes */
    for (int rank = 0; rank < group->size; rank++)
        shrink->proposal[rank] =
            shrink->joined[rank] && !shrink->excluded[rank] && is_present(shrink, rank);
    if (!is_majority(shrink, shrink->proposal, shrink->excluded))
        return;
    shrink->ballot = (shrink->promised / (uint64_t)group->size + 1) * (uint64_t)group->size +
                     (uint64_t)group->rank;
    shrink->awaited = STEP_PROMISE;
    memset(shrink->voted, 0, (size_t)group->size);
    send_step(shrink, STEP_PREPARE, shrink->ballot, shrink->proposal);
}

void shrink_advance(monitor_t *monitor)
{
    LIST_FOR_EACH (shrink, &monitor->open_shrinks, shrink_t, open_link)
        advance(shrink, clock_seconds());
}

bool monitor_shrink_join(team_state_t *team, unsigned attempt, const int *exclude, int count,
                         double timeout)
{
    lock_take(&team->context->watch);
    monitor_t *monitor = team->context->monitor;
    shrink_t *shrink = monitor ? find_or_add(team, attempt) : NULL;
    if (shrink) {
        if (!shrink->decided && list_empty(&shrink->open_link))
            list_append(&monitor->open_shrinks, &shrink->open_link);
        shrink->given_up = false;
        shrink->deadline = clock_seconds() + timeout;
        shrink->next_ballot_at = 0;
        for (int i = 0; i < count; i++)
            shrink->excluded[exclude[i]] = true;
        send_step(shrink, STEP_JOIN, 0, shrink->excluded);
        control_wake(monitor);
    }
    lock_release(&team->context->watch);
    return shrink != NULL;
}

tutti_status_t monitor_shrink_result(team_state_t *team, unsigned attempt, int *ranks, int *count,
                                     bool *decided)
{
    tutti_status_t status = TUTTI_IN_PROGRESS;
    lock_take(&team->context->watch);
    const shrink_t *shrink = find(team, attempt); /* NULL once this rank has departed */
    *decided = shrink && shrink->decided;
    if (*decided && shrink->latest[team->group.rank]) {
        *count = 0;
        for (int rank = 0; rank < team->group.size; rank++)
            if (shrink->latest[rank])
                ranks[(*count)++] = rank;
        status = TUTTI_OK;
    } else if (*decided || !shrink || shrink->given_up) {
        status =
            error_set(TUTTI_ERR_ABORTED,
                      "tutti_team_shrink: rank %d is not in the team that follows \"%s\": %s",
                      team->context->job.rank, team->rank_map->name,
                      *decided ? "it was excluded, or came too late"
                               : "it is not with a majority of the ranks that may still be alive");
    }
    lock_release(&team->context->watch);
    return status;
}
