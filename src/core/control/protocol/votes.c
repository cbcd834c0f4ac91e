/* What every rank does in an agreement, caller or not: it keeps the facts, and votes. */
#include <math.h>

#include "core/control/protocol/agreement.h"

/* ---- Majorities ---- */

rank_set_t votes_electorate(const control_t *control, const team_watch_t *watch)
{
    rank_set_t voters = rank_set_copy(watch->members);
    rank_set_remove(&voters, watch->departed);
    rank_set_remove(&voters, control->gone);
    return voters;
}

bool votes_are_majority(const control_t *control, const team_watch_t *watch, rank_set_t ranks,
                        rank_set_t ignored)
{
    rank_set_t voters = votes_electorate(control, watch);
    rank_set_remove(&voters, ignored);
    int count = rank_set_overlap(voters, ranks);
    bool is_majority = 2 * count > rank_set_size(voters) || voters.count == 0 ||
                       (!SAFEGUARD(MAJORITY) && count > 0);
    rank_set_free(&voters);
    return is_majority;
}

rank_set_t votes_reachable(const control_t *control, const team_watch_t *watch)
{
    rank_set_t reachable = rank_set_copy(watch->members);
    rank_set_keep(&reachable, control->present);
    rank_set_remove(&reachable, watch->departed);
    return reachable;
}

/* ---- Successors ---- */

const fact_t *votes_last_successor(const control_t *control, const team_watch_t *watch,
                                   agreement_use_t use)
{
    const fact_t *last = NULL;
    for (uint64_t slot = 0; slot < KEPT_DECISIONS && use != USE_AGREE; slot++) {
        const fact_t *decision =
            facts_find(control, decision_key(watch->team->group.id, use, slot));
        if (decision && makes_team(use, decision->value.body) &&
            (!last || attempt_of(decision) > attempt_of(last)))
            last = decision;
    }
    return SAFEGUARD(SUCCESSION) ? last : NULL;
}

bool votes_is_successor(const control_t *control, const team_watch_t *watch)
{
    bool has_any = false;
    for (uint32_t use = 0; use < AGREEMENT_USES; use++) {
        const fact_t *decision = votes_last_successor(control, watch, use);
        if (decision && watch->entered[use] != attempt_of(decision) + 1)
            return false;
        has_any |= decision != NULL;
    }
    return has_any && !rank_set_has(control->left_out, control->rank);
}

bool votes_speak_for_successors(const control_t *control, const team_watch_t *watch,
                                rank_set_t ranks, rank_set_t ignored)
{
    bool speak = true;
    for (uint32_t use = 0; use < AGREEMENT_USES; use++) {
        const fact_t *decision = votes_last_successor(control, watch, use);
        if (!decision)
            continue;
        rank_set_t voters = resolution_set(decision->value.body);
        rank_set_keep(&voters, watch->members);
        rank_set_remove(&voters, control->gone);
        rank_set_remove(&voters, ignored);
        speak &= 2 * rank_set_overlap(voters, ranks) > rank_set_size(voters);
        rank_set_free(&voters);
    }
    return speak;
}

/* ---- Ballots ---- */

static void vote(tally_t *tally, vote_t answer, rank_set_t ranks)
{
    tally_add(tally, &(uint64_t){answer}, ranks);
}

static void answer_as_caller(control_t *control, agreement_t *agreement, tally_t *tally)
{
    rank_set_t self = ONE_RANK(control->rank);
    agreement->has_called = true;
    vote(tally, VOTE_CALLED, self);
    vote(tally, VOTE_EXCLUDED, agreement->own_excluded);
    if (agreement->motion.use == USE_AGREE && !agreement->motion.flag)
        vote(tally, VOTE_NO, self);
    if (agreement->motion.use == USE_SHRINK && votes_is_successor(control, agreement->watch))
        vote(tally, VOTE_SUCCESSOR, self);
    if (control->now >= agreement->deadline)
        vote(tally, VOTE_TIME_UP, self);
}

static void answer(control_t *control, const fact_t *ballot, tally_t *tally)
{
    const team_watch_t *watch = teams_find(control, ballot->value.key.subject);
    if (is_decided(control, ballot))
        return;
    if (phase_of(ballot) == PHASE_CLAIM)
        vote(tally, admission_grants(control, ballot) ? VOTE_GRANTED : VOTE_REFUSED,
             ONE_RANK(control->rank));
    if (!watch)
        return;
    vote(tally, VOTE_CAST, ONE_RANK(control->rank));
    const list_t *calls = &watch->agreements[ballot->value.key.index];
    agreement_t *first = list_empty(calls) ? NULL : LIST_FIRST(calls, agreement_t, link);
    bool asks_callers = phase_of(ballot) == PHASE_PREPARE || ballot->value.key.index == USE_SHRINK;
    if (first && first->outcome.attempt == attempt_of(ballot) && asks_callers)
        answer_as_caller(control, first, tally);
}

static bool is_valid_ballot(const fact_value_t *value)
{
    const ballot_t *ballot = value->body;
    return value->key.index < AGREEMENT_USES && isfinite(ballot->period) &&
           (value->version.words[1] % PHASES != PHASE_CLAIM ||
            resolution_is_valid(ballot + 1, value->body_bytes - sizeof(*ballot), MAX_RANKS));
}

/* A member that comes late may hear of a team's agreements from any rank of the job. */
static bool has_listeners(const control_t *control, const fact_t *fact)
{
    return teams_has_listeners(control, fact->value.key.subject, fact->value.ranks);
}

static bool is_open(const control_t *control, const fact_t *fact)
{
    return !is_decided(control, fact) && has_listeners(control, fact);
}

const fact_ops_t ballot_facts = {.min_body_bytes = sizeof(ballot_t),
                                 .is_vote = true,
                                 .answer_bytes = sizeof(uint64_t),
                                 .is_valid = is_valid_ballot,
                                 .answer = answer,
                                 .is_needed = is_open};

/* ---- Proposals and decisions ---- */

static bool is_valid_proposal(const fact_value_t *value)
{
    return value->key.index < AGREEMENT_USES &&
           resolution_is_valid(value->body, value->body_bytes, MAX_RANKS);
}

static void learn_proposal(control_t *control, const fact_t *proposal)
{
    admission_reserve(control, proposal, proposal->value.body);
}

const fact_ops_t proposal_facts = {
    .is_vote = true, .is_valid = is_valid_proposal, .learn = learn_proposal, .is_needed = is_open};

static bool is_valid_decision(const fact_value_t *value)
{
    return value->key.index < AGREEMENT_USES * KEPT_DECISIONS &&
           resolution_is_valid(value->body, value->body_bytes, MAX_RANKS);
}

static void learn_decision(control_t *control, const fact_t *decision)
{
    uint32_t use = decision->value.key.index / KEPT_DECISIONS;
    if (use == USE_GROW)
        admission_learn(control, decision);
    if (use != USE_SHRINK)
        return;
    rank_set_t survivors = resolution_set(decision->value.body);
    rank_set_add(&control->left_out, decision->value.ranks);
    rank_set_remove(&control->left_out, survivors);
    rank_set_keep(&control->left_out, control->present);
    rank_set_free(&survivors);
}

const fact_ops_t decision_facts = {.is_vote = true,
                                   .is_valid = is_valid_decision,
                                   .learn = learn_decision,
                                   .is_needed = has_listeners};
