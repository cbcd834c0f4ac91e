/* The caller that leads an agreement: how it comes to, and its phases. */
#include <math.h>

#include "core/control/protocol/agreement.h"

/* A caller waits this long for each doubling of the number of those before it. */
#define TURN_SECONDS 0.05
/* A leader asks again after the first, which doubles while callers still have time. */
#define FIRST_PERIOD 0.5
#define LONGEST_PERIOD 4.0
/* It asks again this soon after a loss, which may have cut its tree. */
#define AFTER_LOSS_SECONDS 0.1
/* From the first timeout until callers that have not answered are left out. The others give up
 * if this comes close to their VOTING_SECONDS. */
#define MIN_LAST_CALL_SECONDS 0.1
#define MAX_LAST_CALL_SECONDS 2.0
/* A claim waits this long for ranks that may be stopped, and is made anew after the second. */
#define CLAIM_SECONDS 1.0
#define STALE_CLAIM_SECONDS 5.0
/* If most of the job is still silent this long after the timeout, nobody is admitted. Nor if some
 * of it still refuses after the second, which outlasts a stopped rival's hold. */
#define LONGEST_CLAIM_SECONDS 3.0
#define LONGEST_REFUSAL_SECONDS 15.0
#define CLAIM_BACK_OFF_SECONDS 0.01

enum { MAX_BACK_OFF = 4, MAX_CLAIM_BACK_OFF = 8 };

static double stretch(uint32_t back_off)
{
    return SAFEGUARD(BACK_OFF) ? 1 << min_size(back_off, MAX_BACK_OFF) : 1;
}

static const ballot_t *body_of(const fact_t *ballot)
{
    return ballot->value.body;
}

static uint64_t number_of(const fact_t *ballot)
{
    return ballot->value.version.words[1] / PHASES;
}

static rank_set_t votes(const fact_t *ballot, vote_t vote)
{
    return tally_ranks(&ballot->wave->answers, &(uint64_t){vote});
}

/* ---- Asking ---- */

static fact_value_t value_for(const agreement_t *agreement, fact_kind_t kind, uint64_t version,
                              const void *body, size_t bytes)
{
    return (fact_value_t){{kind, agreement->motion.use, agreement->watch->team->group.id},
                          {{agreement->outcome.attempt, version}},
                          agreement->watch->members,
                          body,
                          .body_bytes = bytes};
}

static void begin_phase(control_t *control, agreement_t *agreement, phase_t phase,
                        uint32_t back_off)
{
    leader_t *leader = &agreement->leader;
    leader->phase = phase;
    leader->phase_began_at = control->now;
    leader->majority_took = leader->time_up_at = INFINITY;
    leader->period = FIRST_PERIOD * stretch(back_off);
    leader->repeat_at = control->now + leader->period;
    leader->seen_losses = control->losses;
    buffer_t body = {0};
    allocation_append(&body, &(ballot_t){control->rank, back_off, leader->period},
                      sizeof(ballot_t));
    if (phase == PHASE_CLAIM)
        allocation_append(&body, leader->claimed.data, leader->claimed.bytes);
    fact_value_t ballot =
        value_for(agreement, FACT_BALLOT, leader->ballot * PHASES + phase, body.data, body.bytes);
    if (!body.failed)
        wave_start(control, &ballot);
    buffer_free(&body);
}

/* Of two ballots that are opened at once, that of the lower rank is the higher. */
static void open_ballot(control_t *control, agreement_t *agreement, const fact_t *last,
                        uint32_t back_off)
{
    uint64_t round = last ? number_of(last) / MAX_RANKS + 1 : 1;
    agreement->leader.ballot = round * MAX_RANKS + (uint64_t)(MAX_RANKS - 1 - control->rank);
    begin_phase(control, agreement, PHASE_PREPARE, back_off);
}

static void repeat(control_t *control, leader_t *leader, const fact_t *ballot, double period)
{
    ballot_t body = *body_of(ballot);
    body.period = leader->period = period;
    leader->repeat_at = control->now + period;
    wave_repeat(control, ballot->wave, leader->phase == PHASE_CLAIM ? NULL : &body);
}

static void repeat_if_due(control_t *control, leader_t *leader, const fact_t *ballot)
{
    if (leader->seen_losses != control->losses)
        leader->repeat_at = min_double(leader->repeat_at, control->now + AFTER_LOSS_SECONDS);
    leader->seen_losses = control->losses;
    bool is_patient = leader->phase == PHASE_PREPARE && leader->time_up_at == INFINITY;
    if (control_is_due(control, leader->repeat_at) && SAFEGUARD(REPEATED_BALLOT))
        repeat(control, leader, ballot,
               is_patient && leader->period < LONGEST_PERIOD ? 2 * leader->period : leader->period);
    control_wake_at(control, max_double(leader->repeat_at, control->now + AFTER_LOSS_SECONDS));
}

static void propose(control_t *control, agreement_t *agreement, const fact_t *ballot,
                    const void *resolution, size_t bytes)
{
    fact_value_t proposal =
        value_for(agreement, FACT_PROPOSAL, agreement->leader.ballot, resolution, bytes);
    if (control_is_broken(control))
        return;
    facts_publish(control, &proposal);
    begin_phase(control, agreement, PHASE_PROPOSE, body_of(ballot)->back_off);
}

static void propose_members(control_t *control, agreement_t *agreement, const fact_t *ballot,
                            rank_set_t chosen)
{
    const tutti_group_t *group = &agreement->watch->team->group;
    buffer_t resolution = {0};
    resolution_write(&resolution, group->world_ranks, group->size, chosen, 0, 0);
    propose(control, agreement, ballot, resolution.data, resolution.bytes);
    buffer_free(&resolution);
}

/* ---- What to propose, once no more callers are waited for ---- */

/* Whether the team has no other successor, and can get none, that this shrink's callers would miss.
 */
static bool may_shrink(const control_t *control, const agreement_t *shrink)
{
    const team_watch_t *watch = shrink->watch;
    if (!votes_speak_for_successors(control, watch, shrink->successors, shrink->excluded))
        return false;
    const fact_t *grow =
        facts_find(control, (fact_key_t){FACT_PROPOSAL, USE_GROW, watch->team->group.id});
    if (!grow || is_decided(control, grow) || !makes_team(USE_GROW, grow->value.body) ||
        !SAFEGUARD(UNDECIDED_GROW))
        return true;
    rank_set_t electorate = votes_electorate(control, watch);
    bool is_unopposed = rank_set_covers(shrink->called, electorate);
    rank_set_free(&electorate);
    return is_unopposed;
}

static void propose_survivors(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    rank_set_t survivors = votes_reachable(control, agreement->watch);
    rank_set_keep(&survivors, agreement->called);
    rank_set_remove(&survivors, agreement->excluded);
    if (votes_are_majority(control, agreement->watch, survivors, agreement->excluded) &&
        may_shrink(control, agreement))
        propose_members(control, agreement, ballot, survivors);
    rank_set_free(&survivors);
}

static void propose_ayes(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    rank_set_t ayes = rank_set_copy(agreement->called);
    rank_set_remove(&ayes, agreement->said_no);
    propose_members(control, agreement, ballot, ayes);
    rank_set_free(&ayes);
}

static void claim_newcomers(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    const team_watch_t *watch = agreement->watch;
    leader_t *leader = &agreement->leader;
    bool may_grow = watch->team->status == TUTTI_OK && agreement->motion.most > 0 &&
                    rank_set_covers(agreement->called, watch->members);
    if (may_grow && !control_is_due(control, leader->next_claim_at))
        return;
    buffer_free(&leader->claimed);
    if (may_grow && admission_choose(control, agreement, &leader->claimed))
        begin_phase(control, agreement, PHASE_CLAIM, body_of(ballot)->back_off);
    else if (!may_grow || agreement->motion.least == 0 || leader->time_up_at < INFINITY)
        propose_members(control, agreement, ballot, watch->members);
}

/* ---- The phases ---- */

static void note_callers(agreement_t *agreement, const fact_t *ballot)
{
    rank_set_add(&agreement->called, votes(ballot, VOTE_CALLED));
    rank_set_add(&agreement->said_no, votes(ballot, VOTE_NO));
    rank_set_add(&agreement->excluded, votes(ballot, VOTE_EXCLUDED));
    rank_set_add(&agreement->successors, votes(ballot, VOTE_SUCCESSOR));
}

rank_set_t leader_awaited(const control_t *control, const agreement_t *agreement)
{
    rank_set_t awaited = votes_reachable(control, agreement->watch);
    rank_set_remove(&awaited, agreement->excluded);
    rank_set_remove(&awaited, agreement->called);
    return awaited;
}

static bool have_all_called(const control_t *control, const agreement_t *agreement)
{
    rank_set_t awaited = leader_awaited(control, agreement);
    bool have_all = awaited.count == 0;
    rank_set_free(&awaited);
    return have_all;
}

/* A caller's word may lie with a rank that has stopped since. So the leader asks once more, over a
 * new tree, and gives the answers twice as long as a majority's took. A ballot that has only just
 * gone out, as after its leader was stopped, may not have reached distant callers at all. */
static bool is_last_call_over(control_t *control, const agreement_t *agreement,
                              const fact_t *ballot)
{
    const leader_t *leader = &agreement->leader;
    double patience = min_double(agreement->motion.timeout, UNRESPONSIVE_SECONDS);
    double least = min_double(max_double(2 * leader->majority_took, MIN_LAST_CALL_SECONDS),
                              MAX_LAST_CALL_SECONDS);
    if (!SAFEGUARD(LAST_CALL))
        return leader->time_up_at < INFINITY;
    return control_is_due(control, leader->time_up_at + least) &&
           control_is_due(control, leader->phase_began_at + patience) &&
           (wave_is_whole(control, ballot->wave) ||
            control_is_due(control, leader->time_up_at + MAX_LAST_CALL_SECONDS));
}

static void prepare(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    static void (*const choices[AGREEMENT_USES])(control_t *, agreement_t *, const fact_t *) = {
        [USE_SHRINK] = propose_survivors, [USE_AGREE] = propose_ayes, [USE_GROW] = claim_newcomers};
    leader_t *leader = &agreement->leader;
    if (leader->time_up_at == INFINITY && votes(ballot, VOTE_TIME_UP).count) {
        leader->time_up_at = control->now;
        if (SAFEGUARD(LAST_CALL))
            repeat(control, leader, ballot, FIRST_PERIOD * stretch(body_of(ballot)->back_off));
    }
    if (!votes_are_majority(control, agreement->watch, votes(ballot, VOTE_CAST), (rank_set_t){0}))
        return;
    leader->majority_took =
        min_double(leader->majority_took, control->now - leader->phase_began_at);
    const fact_t *earlier = agreement_fact(control, agreement, FACT_PROPOSAL);
    if (earlier && attempt_of(earlier) == agreement->outcome.attempt && SAFEGUARD(EARLIER_PROPOSAL))
        propose(control, agreement, ballot, earlier->value.body, earlier->value.body_bytes);
    else if (have_all_called(control, agreement) || is_last_call_over(control, agreement, ballot))
        choices[agreement->motion.use](control, agreement, ballot);
}

/* A rank that a shrink has left out may never resume, and is not waited for. */
static bool is_granted(control_t *control, const leader_t *leader, const fact_t *ballot)
{
    rank_set_t granted = votes(ballot, VOTE_GRANTED);
    if (rank_set_covers(granted, control->present))
        return true;
    rank_set_t asked = rank_set_copy(control->present);
    rank_set_remove(&asked, control->left_out);
    int size = rank_set_size(asked), count = rank_set_overlap(asked, granted);
    rank_set_free(&asked);
    if (count == size && wave_is_whole(control, ballot->wave))
        return true;
    return control_is_due(control, leader->phase_began_at + CLAIM_SECONDS) &&
           (2 * count > size || !SAFEGUARD(CLAIM_MAJORITY));
}

/* Rivals refuse each other, so each lets go of its claim and waits for a time of its own. */
static void claim(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    leader_t *leader = &agreement->leader;
    bool is_refused = votes(ballot, VOTE_REFUSED).count > 0;
    bool is_refused_for_good =
        is_refused && control->now > agreement->deadline + LONGEST_REFUSAL_SECONDS;
    double given_up_at =
        max_double(leader->phase_began_at, agreement->deadline) + LONGEST_CLAIM_SECONDS;
    if (!is_refused_for_good &&
        (is_refused || control->now > leader->phase_began_at + STALE_CLAIM_SECONDS)) {
        uint64_t draw = hash_mix(ballot->value.key.subject, leader->ballot) % 256;
        leader->next_claim_at =
            control->now + CLAIM_BACK_OFF_SECONDS * (double)draw / 256 *
                               (1 << min_int(++leader->refused_claims, MAX_CLAIM_BACK_OFF));
        if (is_refused)
            admission_skip_ranks(control);
        open_ballot(control, agreement, ballot, body_of(ballot)->back_off);
    } else if (!is_refused && is_granted(control, leader, ballot)) {
        propose(control, agreement, ballot, leader->claimed.data, leader->claimed.bytes);
    } else if (is_refused || control_is_due(control, given_up_at)) {
        propose_members(control, agreement, ballot, agreement->watch->members);
    }
}

static void decide(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    const fact_t *proposal = agreement_fact(control, agreement, FACT_PROPOSAL);
    if (!proposal || attempt_of(proposal) != agreement->outcome.attempt ||
        !votes_are_majority(control, agreement->watch, votes(ballot, VOTE_CAST), (rank_set_t){0}) ||
        (agreement->motion.use == USE_SHRINK && !may_shrink(control, agreement)) ||
        control_is_broken(control))
        return;
    fact_value_t decision = proposal->value;
    decision.key = decision_key(decision.key.subject, decision.key.index, attempt_of(proposal));
    decision.version.words[1] = 0;
    facts_publish(control, &decision);
}

/* ---- Following ---- */

double leader_allowed_silence(const fact_t *ballot)
{
    return 2 * FIRST_PERIOD * stretch(body_of(ballot)->back_off);
}

/* When its leader will have been silent for too long; at once, if it is absent. */
static double expiry_of(const control_t *control, const agreement_t *agreement,
                        const fact_t *ballot)
{
    const ballot_t *body = body_of(ballot);
    if (body->leader == control->rank || !rank_set_has(control->present, body->leader) ||
        rank_set_has(agreement->watch->departed, body->leader))
        return -INFINITY;
    double after_timeout =
        max_double(ballot->changed_at, agreement->deadline) + leader_allowed_silence(ballot);
    return min_double(ballot->changed_at + 2 * body->period, after_timeout);
}

static void follow(control_t *control, agreement_t *agreement, const fact_t *ballot)
{
    double expiry = ballot ? expiry_of(control, agreement, ballot) : -INFINITY;
    if (!control_is_due(control, expiry)) {
        agreement->vacant_since = INFINITY;
        return;
    }
    agreement->vacant_since = min_double(agreement->vacant_since, control->now);
    uint32_t back_off = ballot ? body_of(ballot)->back_off + (expiry > -INFINITY) : 0;
    rank_set_t rivals = votes_reachable(control, agreement->watch);
    rank_set_remove(&rivals, agreement->own_excluded);
    if (ballot && (uint32_t)body_of(ballot)->leader < MAX_RANKS)
        rank_set_remove(&rivals, ONE_RANK(body_of(ballot)->leader));
    double turn = SAFEGUARD(TURNS) ? turn_of(rank_set_position(rivals, control->rank)) : 0;
    rank_set_free(&rivals);
    if (control_is_due(control, agreement->vacant_since + TURN_SECONDS * turn))
        open_ballot(control, agreement, ballot, back_off);
}

void leader_advance(control_t *control, agreement_t *agreement)
{
    static void (*const phases[])(control_t *, agreement_t *, const fact_t *) = {
        [PHASE_PREPARE] = prepare, [PHASE_CLAIM] = claim, [PHASE_PROPOSE] = decide};
    leader_t *leader = &agreement->leader;
    const fact_t *ballot = agreement_fact(control, agreement, FACT_BALLOT);
    if (ballot && attempt_of(ballot) != agreement->outcome.attempt)
        ballot = NULL;
    if (!ballot || !ballot->wave || !ballot->wave->is_root || number_of(ballot) != leader->ballot) {
        leader->ballot = 0;
        follow(control, agreement, ballot);
        return;
    }
    agreement->vacant_since = INFINITY;
    uint64_t serial = control->facts.serial;
    note_callers(agreement, ballot);
    phases[leader->phase](control, agreement, ballot);
    if (serial == control->facts.serial)
        repeat_if_due(control, leader, ballot);
}
