/* Agreeing on who remains after a shrink: one round of Paxos among the monitors of the old team.
 *
 * Callers announce themselves. When all are accounted for, or at the timeout, the lowest caller
 * proposes them as the new team, and the others do if it stalls. Every monitor votes, whether or
 * not its rank has called.  Two majorities share a voter, so all that is ever decided is one team.
 *
 * Unlike in Paxos, the dead do not count towards a majority, so two may share only a dead voter.
 * But news is passed on in order: whoever hears of a death has heard all that the dead rank had. It
 * is therefore enough that a rank remembers proposals that it did not vote for, and drops its own
 * ballot on hearing of a higher one. test/models/shrink.pml checks this. */
#include <stdlib.h>
#include <string.h>

#include "core/control/internal.h"
#include "utils/text.h"

#define RETRY_SECONDS 0.5
#define VOTING_SECONDS 4.0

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
    list_t link;
    tutti_team_t *team;
    unsigned attempt;
    bool decided;
    bool *joined, *excluded;
    /* As a voter. */
    uint64_t promised, latest_ballot;
    bool *latest; /* the proposal of that ballot, and in the end the decision */
    /* As a caller. */
    bool calling, given_up;
    double deadline, next_ballot_at;
    uint64_t ballot;
    shrink_step_t awaited;
    bool *proposal, *voted;
    bool sets[];
} shrink_t;

static shrink_t *find(tutti_team_t *team, unsigned attempt)
{
    monitor_t *monitor = team->context->monitor;
    LIST_FOR_EACH (shrink, &monitor->shrinks, shrink_t, link)
        if (shrink->team == team && shrink->attempt == attempt)
            return shrink;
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
    list_append(&monitor->shrinks, &shrink->link);
    return shrink;
}

void shrink_forget(tutti_team_t *team)
{
    LIST_FOR_EACH (shrink, &team->context->monitor->shrinks, shrink_t, link)
        if (shrink->team == team) {
            list_remove(&shrink->link);
            free(shrink);
        }
}

static bool is_present(const shrink_t *shrink, int rank)
{
    return !detector_is_gone(shrink->team, rank) &&
           !monitor_is_gone(shrink->team->context, shrink->team->group.world_ranks[rank]);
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

/* NOLINTBEGIN(misc-no-recursion): a rank hears itself, and each step leads only to a later one */

static void send_message(shrink_t *shrink, shrink_step_t step, uint64_t ballot, const bool *set)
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
    send_message(shrink, vote->step == STEP_PROMISE ? STEP_PROPOSE : STEP_DECIDE, shrink->ballot,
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
        send_message(shrink, STEP_PROMISE, vote->ballot, shrink->latest);
    } else if (vote->step == STEP_PROPOSE) {
        remember(shrink, vote->ballot, set);
        if (vote->ballot >= shrink->promised)
            send_message(shrink, STEP_ACCEPT, shrink->promised = vote->ballot, set);
    } else if (vote->step == STEP_DECIDE) {
        shrink->decided = true;
        memcpy(shrink->latest, set, size);
        monitor_wake_rank(shrink->team->context);
    } else if (vote->step == STEP_PROMISE || vote->step == STEP_ACCEPT) {
        count_vote(shrink, from, vote, set);
    }
}

/* NOLINTEND(misc-no-recursion) */

void shrink_handle(tutti_team_t *team, const control_message_t *message)
{
    const vote_t *vote = (const vote_t *)(message + 1);
    int from = team_rank_of(team, message->origin);
    bool sound = from >= 0 && message->bytes == sizeof(*vote) + (size_t)team->group.size;
    for (int rank = 0; sound && rank < team->group.size; rank++)
        sound = ((const unsigned char *)(vote + 1))[rank] <= true;
    shrink_t *shrink = sound ? find(team, vote->attempt) : NULL;
    if (shrink)
        handle(shrink, from, vote, (const bool *)(vote + 1));
}

static void give_up(shrink_t *shrink)
{
    shrink->given_up = true;
    shrink->calling = false;
    monitor_wake_rank(shrink->team->context);
}

static void advance(shrink_t *shrink, double now)
{
    const tutti_group_t *group = &shrink->team->group;
    int lower_callers = 0;
    bool complete = true;
    for (int rank = 0; rank < group->size; rank++) {
        complete &= shrink->joined[rank] || shrink->excluded[rank] || !is_present(shrink, rank);
        lower_callers += rank < group->rank && shrink->joined[rank] && is_present(shrink, rank);
    }
    if (!is_majority(shrink, NULL, NULL) || now > shrink->deadline + VOTING_SECONDS) {
        give_up(shrink);
        return;
    }
    if (!complete && now < shrink->deadline)
        return;
    if (shrink->next_ballot_at == 0)
        shrink->next_ballot_at = now + RETRY_SECONDS * min_int(lower_callers, 4);
    if (now < shrink->next_ballot_at)
        return;
    shrink->next_ballot_at = now + RETRY_SECONDS * (1 + min_int(lower_callers, 4));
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
    send_message(shrink, STEP_PREPARE, shrink->ballot, shrink->proposal);
}

void shrink_advance(monitor_t *monitor)
{
    LIST_FOR_EACH (shrink, &monitor->shrinks, shrink_t, link)
        if (shrink->calling && !shrink->decided)
            advance(shrink, clock_seconds());
}

bool monitor_shrink_join(tutti_team_t *team, unsigned attempt, const int *exclude, int count,
                         double timeout)
{
    pthread_mutex_lock(&team->context->watch);
    shrink_t *shrink = find(team, attempt);
    if (shrink) {
        shrink->calling = true;
        shrink->given_up = false;
        shrink->deadline = clock_seconds() + timeout;
        shrink->next_ballot_at = 0;
        for (int i = 0; i < count; i++)
            shrink->excluded[exclude[i]] = true;
        send_message(shrink, STEP_JOIN, 0, shrink->excluded);
        monitor_poke(team->context->monitor);
    }
    pthread_mutex_unlock(&team->context->watch);
    return shrink != NULL;
}

tutti_status_t monitor_shrink_result(tutti_team_t *team, unsigned attempt, int *ranks, int *count,
                                     bool *decided)
{
    tutti_status_t status = TUTTI_IN_PROGRESS;
    pthread_mutex_lock(&team->context->watch);
    const shrink_t *shrink = find(team, attempt); /* made by monitor_shrink_join */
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
    pthread_mutex_unlock(&team->context->watch);
    return status;
}
