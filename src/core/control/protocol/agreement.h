/* The agreement: one instance of Paxos among a team's members for each shrink, agree and grow.
 *
 *   FACT_BALLOT    a wave from the *leader*, a caller. Its version is the attempt, then the ballot
 *                  and its phase. The highest that a rank has seen is what it has promised.
 *     PREPARE      members promise, and say whether they have called; one that calls later says so
 *                  then. The leader waits for all that it can reach, or for the first timeout.
 *     CLAIM        in a grow: every rank of the job checks that no other grow wants the same
 *                  newcomers or world ranks
 *     PROPOSE      members accept the proposal
 *   FACT_PROPOSAL  the resolution of the highest ballot, which later leaders propose again
 *   FACT_DECISION  the resolution, once a majority has accepted it
 *
 * Every member's monitor votes, whether or not its rank has called. The lowest caller leads. The
 * others take over in turn if it is lost or falls silent, and each such change doubles the time
 * that a leader is given. A leader keeps its ballot when it asks again, so a slow round still ends.
 *
 * Invariant: all that is ever decided in one attempt is one resolution. In Paxos that holds because
 * two majorities share a voter. Here ranks that are gone do not count, so one majority may rest on
 * voters that the other leaves out. But a rank votes only for facts that it has passed on, and is
 * gone only where those have arrived (links.h). So a leader that leaves a voter out has seen the
 * ballots and proposals that it voted for. test/models has the model that checks this.
 *
 * A shrink or a grow gives a team a *successor*, whose members may then destroy the team, leave or
 * die, until those that it left behind are a majority of the rest. So a team that has a successor
 * is shrunk again only by most of that successor: by ranks that have entered it, and that no shrink
 * has left out since.
 *
 * Members that have given up on a grow may shrink while others are still in it, and only one of the
 * two may be decided. Their majorities share a voter, so at least one leader knows of the other's
 * proposal. A grow that knows of one gives way. A shrink goes on only once every member that may be
 * alive has called it, for then none is left to decide the grow. */
#ifndef CORE_CONTROL_PROTOCOL_AGREEMENT_H
#define CORE_CONTROL_PROTOCOL_AGREEMENT_H

#include "core/control/protocol/internal.h"
#include "core/control/protocol/resolution.h"

typedef enum { PHASE_PREPARE, PHASE_CLAIM, PHASE_PROPOSE, PHASES = 4 } phase_t;

/* The body of a FACT_BALLOT, whose ranks are the team's. A CLAIM has its resolution behind it. */
typedef struct {
    int32_t leader;
    uint32_t back_off; /* how often a leader has been replaced for its silence */
    double period;     /* within which this one will be heard again */
} ballot_t;

/* The answers to it. */
typedef enum {
    VOTE_CAST, /* a promise or an acceptance */
    VOTE_CALLED,
    VOTE_NO,        /* the flag of an agree */
    VOTE_EXCLUDED,  /* its ranks are those that callers exclude, and not the callers */
    VOTE_SUCCESSOR, /* a caller of a shrink, for which votes_is_successor holds */
    VOTE_TIME_UP,
    VOTE_GRANTED,
    VOTE_REFUSED
} vote_t;

/* What a caller has while it leads. */
typedef struct {
    uint64_t ballot; /* 0 while it does not */
    phase_t phase;
    double phase_began_at, majority_took, repeat_at, period;
    double time_up_at; /* when it learnt that a caller's time is up, or INFINITY */
    uint64_t seen_losses;
    int refused_claims;
    double next_claim_at;
    buffer_t claimed;
} leader_t;

struct agreement {
    list_t link, open_link; /* in its team's list, and in the machine's if it is the first there */
    control_t *control;
    team_watch_t *watch; /* NULL once it has ended */
    motion_t motion;     /* without `exclude` */
    outcome_t outcome;
    bool has_called, has_said_time_up; /* as far as its answers go */
    double called_at, deadline;
    double warns_at; /* INFINITY once it has */
    double progressed_at, vacant_since, hopeless_since;
    uint64_t seen_ballot;     /* with its phase */
    uint64_t earlier_shrinks; /* of the team, that this rank had seen through before the call */
    rank_set_t own_excluded;
    rank_set_t called, said_no, excluded; /* as far as it has learnt as a leader */
    rank_set_t successors;                /* likewise: the callers that have said VOTE_SUCCESSOR */
    leader_t leader;
};

/* ---- admission.c ---- */

/* Writes the team with the newcomers that a grow would admit now. False if there are too few. */
bool admission_choose(const control_t *control, const agreement_t *grow, buffer_t *resolution);
/* It reserves the claim's ranks, whatever it returns. */
bool admission_grants(control_t *control, const fact_t *claim);
/* Keeps the newcomers' ranks in that claim or proposal from all other attempts. */
void admission_reserve(control_t *control, const fact_t *fact, const resolution_t *resolution);
/* After a refusal, which may be for a claim that this rank has missed. */
void admission_skip_ranks(control_t *control);
void admission_learn(control_t *control, const fact_t *decision);

/* ---- The facts of a team's agreements of one use ---- */

static inline uint64_t attempt_of(const fact_t *fact)
{
    return fact->value.version.words[0];
}

static inline phase_t phase_of(const fact_t *ballot)
{
    return (phase_t)(ballot->value.version.words[1] % PHASES);
}

static inline fact_key_t decision_key(uint64_t team, uint32_t use, uint64_t attempt)
{
    return (fact_key_t){FACT_DECISION, use * KEPT_DECISIONS + attempt % KEPT_DECISIONS, team};
}

static inline bool makes_team(agreement_use_t use, const resolution_t *resolution)
{
    return use == USE_SHRINK ? resolution->size > 0 : resolution->newcomer_count > 0;
}

/* Whether the attempt of that ballot or proposal has been decided. */
static inline bool is_decided(const control_t *control, const fact_t *fact)
{
    const fact_t *decision = facts_find(
        control, decision_key(fact->value.key.subject, fact->value.key.index, attempt_of(fact)));
    return decision && attempt_of(decision) >= attempt_of(fact);
}

/* That of the agreement's team and use, whatever its attempt, or NULL. */
static inline const fact_t *agreement_fact(const control_t *control, const agreement_t *agreement,
                                           fact_kind_t kind)
{
    uint64_t team = agreement->watch->team->group.id;
    uint32_t use = agreement->motion.use;
    return facts_find(control, kind == FACT_DECISION
                                   ? decision_key(team, use, agreement->outcome.attempt)
                                   : (fact_key_t){kind, use, team});
}

/* ---- votes.c ---- */

/* The members that have not departed and are not gone. The caller frees it. */
rank_set_t votes_electorate(const control_t *control, const team_watch_t *watch);
/* Whether those ranks are most of that, without the `ignored`. */
bool votes_are_majority(const control_t *control, const team_watch_t *watch, rank_set_t ranks,
                        rank_set_t ignored);
/* The members that are present and still have the team. The caller frees it. */
rank_set_t votes_reachable(const control_t *control, const team_watch_t *watch);

/* The last decision of that use that has made a team, or NULL. */
const fact_t *votes_last_successor(const control_t *control, const team_watch_t *watch,
                                   agreement_use_t use);
/* Whether the team has successors, this rank has entered the last, and no shrink has left it out.
 */
bool votes_is_successor(const control_t *control, const team_watch_t *watch);
/* Whether those ranks are most of the team's members in each of its last successors that are
 * neither gone nor `ignored`. So it holds for a team that has none. */
bool votes_speak_for_successors(const control_t *control, const team_watch_t *watch,
                                rank_set_t ranks, rank_set_t ignored);

/* ---- leader.c ---- */

/* The members that it still waits for to call. The caller frees it. */
rank_set_t leader_awaited(const control_t *control, const agreement_t *agreement);
/* For how long callers whose time is up wait to hear that ballot's leader again. */
double leader_allowed_silence(const fact_t *ballot);
/* Takes the lead if it is this caller's turn, and does what a leader can do now. */
void leader_advance(control_t *control, agreement_t *agreement);

#endif
