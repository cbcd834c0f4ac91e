/* A caller's part in an agreement, from its call to its outcome. */
#include "core/control/protocol/agreement.h"

#include <math.h>
#include <stdlib.h>

#include "core/control/protocol/explanation.h"
#include "utils/text.h"

/* How long after its timeout a caller goes on: since a ballot last got further, and at most. */
#define VOTING_SECONDS 4.0
#define LONGEST_VOTING_SECONDS 30.0
/* The proof that a lost rank is gone may be a moment behind the first report of its loss. */
#define PROOF_SECONDS 0.5

static const char *const call_names[AGREEMENT_USES] = {[USE_SHRINK] = "tutti_team_shrink",
                                                       [USE_AGREE] = "tutti_team_agree",
                                                       [USE_GROW] = "tutti_team_grow"};

/* ---- Beginning and ending ---- */

/* For dumps. */
static void show_open_agreement(const team_watch_t *watch)
{
    watch->team->agreeing_in = NULL;
    for (int use = 0; use < AGREEMENT_USES; use++)
        if (!list_empty(&watch->agreements[use])) {
            watch->team->agreeing_in = call_names[use];
            watch->team->agreeing_since =
                LIST_FIRST(&watch->agreements[use], agreement_t, link)->called_at;
        }
}

static void activate(control_t *control, const team_watch_t *watch, agreement_t *agreement)
{
    agreement->outcome.attempt = watch->attempts[agreement->motion.use];
    agreement->progressed_at = control->now;
    list_append(&control->agreements, &agreement->open_link);
    wave_answer_again(control, facts_find(control, (fact_key_t){FACT_BALLOT, agreement->motion.use,
                                                                watch->team->group.id}));
}

agreement_t *control_begin_agreement(control_t *control, team_state_t *team, const motion_t *motion)
{
    agreement_t *agreement = allocation_new(sizeof(*agreement));
    int *excluded = allocation_new((size_t)motion->exclude_count * sizeof(int));
    for (int i = 0; excluded && i < motion->exclude_count; i++)
        excluded[i] = team->group.world_ranks[motion->exclude[i]];
    rank_set_t own_excluded = rank_set_of(excluded, excluded ? motion->exclude_count : 0);
    free(excluded);
    if (allocation_take_failure() || !agreement) {
        rank_set_free(&own_excluded);
        free(agreement);
        return NULL;
    }
    *agreement = (agreement_t){
        .control = control,
        .watch = team->watch,
        .motion = *motion,
        .called_at = control->now,
        .deadline = control->now + motion->timeout,
        .warns_at = motion->timeout > WARNING_SECONDS ? control->now + WARNING_SECONDS : INFINITY,
        .vacant_since = INFINITY,
        .hopeless_since = INFINITY,
        .earlier_shrinks = team->watch->attempts[USE_SHRINK],
        .own_excluded = own_excluded};
    agreement->motion.exclude = NULL;
    list_init(&agreement->open_link);
    list_t *calls = &team->watch->agreements[motion->use];
    bool is_first = list_empty(calls);
    list_append(calls, &agreement->link);
    show_open_agreement(team->watch);
    if (is_first)
        activate(control, team->watch, agreement);
    return agreement;
}

/* Takes it off its team, whose next call of that use then begins. */
static void detach(team_watch_t *watch, agreement_t *agreement, outcome_state_t state)
{
    agreement_use_t use = agreement->motion.use;
    bool was_first = !list_empty(&agreement->open_link);
    agreement->outcome.state = state;
    agreement->watch = NULL;
    list_remove(&agreement->link);
    list_remove(&agreement->open_link);
    show_open_agreement(watch);
    if (use != USE_SHRINK || state != OUTCOME_NO_MAJORITY)
        watch->attempts[use] += was_first;
    if (was_first && !list_empty(&watch->agreements[use]))
        activate(agreement->control, watch, LIST_FIRST(&watch->agreements[use], agreement_t, link));
}

static void conclude(control_t *control, agreement_t *agreement, outcome_state_t state)
{
    team_state_t *team = agreement->watch->team;
    detach(agreement->watch, agreement, state);
    control->port->team_changed(control->arg, team);
}

const outcome_t *agreement_outcome(const agreement_t *agreement)
{
    return &agreement->outcome;
}

void agreement_end(agreement_t *agreement)
{
    if (!agreement)
        return;
    if (agreement->watch)
        detach(agreement->watch, agreement, OUTCOME_NO_MAJORITY);
    rank_set_free(&agreement->own_excluded);
    rank_set_free(&agreement->called);
    rank_set_free(&agreement->said_no);
    rank_set_free(&agreement->excluded);
    rank_set_free(&agreement->successors);
    buffer_free(&agreement->leader.claimed);
    free(agreement->outcome.ranks);
    free(agreement);
}

/* A member that makes the team after the others have begun to vote on it votes then. */
void agreements_add_team(control_t *control, team_watch_t *watch)
{
    for (uint32_t use = 0; use < AGREEMENT_USES; use++)
        wave_answer_again(
            control, facts_find(control, (fact_key_t){FACT_BALLOT, use, watch->team->group.id}));
}

void agreements_remove_team(team_watch_t *watch)
{
    for (int use = 0; use < AGREEMENT_USES; use++)
        while (!list_empty(&watch->agreements[use]))
            detach(watch, LIST_FIRST(&watch->agreements[use], agreement_t, link),
                   OUTCOME_NO_MAJORITY);
}

/* ---- Outcomes ---- */

static void adopt(control_t *control, agreement_t *agreement, const resolution_t *resolution)
{
    outcome_t *outcome = &agreement->outcome;
    outcome->ranks = resolution_ranks(resolution);
    outcome->size = outcome->ranks ? resolution->size : 0;
    agreement_use_t use = agreement->motion.use;
    for (int i = 0; makes_team(use, resolution) && i < outcome->size; i++)
        if (outcome->ranks[i] == control->rank)
            agreement->watch->entered[use] = outcome->attempt + 1;
    conclude(control, agreement, outcome->ranks ? OUTCOME_DECIDED : OUTCOME_NO_MAJORITY);
}

/* Whether it is a shrink, and too few of those that may have entered a successor are left to call.
 */
static bool is_left_behind(const control_t *control, const agreement_t *agreement,
                           rank_set_t reachable)
{
    const team_watch_t *watch = agreement->watch;
    if (agreement->motion.use != USE_SHRINK)
        return false;
    rank_set_t hoped_for = rank_set_copy(reachable);
    if (!votes_is_successor(control, watch))
        rank_set_remove(&hoped_for, ONE_RANK(control->rank));
    bool is_behind =
        !votes_speak_for_successors(control, watch, hoped_for, agreement->own_excluded);
    rank_set_free(&hoped_for);
    return is_behind;
}

/* Whether it is a grow, and a shrink of its team may be decided instead. */
static bool must_give_way(const control_t *control, const agreement_t *agreement)
{
    const team_watch_t *watch = agreement->watch;
    if (agreement->motion.use != USE_GROW || !SAFEGUARD(GIVING_WAY))
        return false;
    const fact_t *shrink =
        facts_find(control, (fact_key_t){FACT_PROPOSAL, USE_SHRINK, watch->team->group.id});
    if (!shrink)
        shrink = votes_last_successor(control, watch, USE_SHRINK);
    return (shrink && attempt_of(shrink) >= agreement->earlier_shrinks) ||
           !list_empty(&watch->agreements[USE_SHRINK]);
}

static bool can_succeed(const control_t *control, const agreement_t *agreement)
{
    rank_set_t reachable = votes_reachable(control, agreement->watch);
    bool can = votes_are_majority(control, agreement->watch, reachable, (rank_set_t){0}) &&
               !is_left_behind(control, agreement, reachable) && !must_give_way(control, agreement);
    rank_set_free(&reachable);
    return can;
}

static bool is_out_of_time(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    if (ballot && ballot->value.version.words[1] != agreement->seen_ballot) {
        agreement->seen_ballot = ballot->value.version.words[1];
        agreement->progressed_at = control->now;
    }
    /* It must outlast a silent leader, so as to take over. */
    double seconds = max_double(VOTING_SECONDS, ballot ? 2 * leader_allowed_silence(ballot) : 0);
    return control_is_due(
        control, min_double(max_double(agreement->deadline, agreement->progressed_at) + seconds,
                            agreement->deadline + LONGEST_VOTING_SECONDS));
}

/* Returns whether it has waited in vain for long enough. */
static bool wait_without_hope(control_t *control, agreement_t *agreement, double seconds)
{
    agreement->hopeless_since = min_double(agreement->hopeless_since, control->now);
    return control_is_due(control, agreement->hopeless_since + seconds);
}

/* An agree in which this rank never said that it had called can only have come out as no. */
static void be_overtaken(control_t *control, agreement_t *agreement, bool is_forgotten)
{
    if (agreement->motion.use == USE_AGREE && !agreement->has_called)
        conclude(control, agreement, OUTCOME_DECIDED);
    else if (is_forgotten || wait_without_hope(control, agreement, VOTING_SECONDS))
        conclude(control, agreement, OUTCOME_OVERTAKEN);
}

/* Only a leader knows who has called, and only once its question has had time to get round. */
static void warn_if_due(control_t *control, agreement_t *agreement)
{
    const leader_t *leader = &agreement->leader;
    if (!leader->ballot ||
        !control_is_due(control, max_double(agreement->warns_at,
                                            leader->phase_began_at + UNRESPONSIVE_SECONDS)))
        return;
    team_state_t *team = agreement->watch->team;
    char text[FAILURE_TEXT_BYTES];
    text_format(text, sizeof(text), "%s on team \"%s\" has waited %.0f s for ",
                call_names[agreement->motion.use], team->rank_map->name,
                control->now - agreement->called_at);
    rank_set_t awaited = leader_awaited(control, agreement);
    if (awaited.count) {
        explain_ranks(awaited, text, sizeof(text));
        text_append(text, sizeof(text), " to call it; the first is %s",
                    control->port->name_of(control->arg, rank_set_first(awaited)).text);
    } else if (agreement->motion.use == USE_GROW && leader->phase == PHASE_PREPARE) {
        text_append(text, sizeof(text), "newcomers; it needs %d in the queue",
                    agreement->motion.least);
    } else {
        text_append(text, sizeof(text), "ranks that do not answer, so they are stopped or cut off");
    }
    rank_set_free(&awaited);
    agreement->warns_at = INFINITY;
    control->port->warn(control->arg, team, text);
}

static void advance(control_t *control, agreement_t *agreement)
{
    uint64_t attempt = agreement->outcome.attempt;
    const fact_t *decision = agreement_fact(control, agreement, FACT_DECISION);
    const fact_t *ballot = agreement_fact(control, agreement, FACT_BALLOT);
    bool is_forgotten = decision && attempt_of(decision) > attempt;
    if (control_is_broken(control)) {
        conclude(control, agreement, OUTCOME_NO_MAJORITY);
        return;
    }
    if (decision && attempt_of(decision) == attempt) {
        adopt(control, agreement, decision->value.body);
    } else if (is_forgotten || (ballot && attempt_of(ballot) > attempt)) {
        be_overtaken(control, agreement, is_forgotten);
    } else if (!can_succeed(control, agreement)) {
        if (wait_without_hope(control, agreement, PROOF_SECONDS))
            conclude(control, agreement, OUTCOME_NO_MAJORITY);
    } else if (is_out_of_time(control, agreement, ballot)) {
        conclude(control, agreement, OUTCOME_NO_MAJORITY);
    } else {
        agreement->hopeless_since = INFINITY;
        if (!agreement->has_said_time_up && control_is_due(control, agreement->deadline)) {
            agreement->has_said_time_up = true;
            wave_answer_again(control, ballot);
        }
        leader_advance(control, agreement);
        warn_if_due(control, agreement);
    }
}

/* Ending one may append the next of its team to the list. */
bool agreements_advance(control_t *control)
{
    bool has_ended = false;
    LIST_FOR_EACH (agreement, &control->agreements, agreement_t, open_link) {
        advance(control, agreement);
        has_ended |= !agreement->watch;
    }
    return has_ended;
}
