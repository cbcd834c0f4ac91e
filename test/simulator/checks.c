#include "checks.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "audit.h"
#include "faults.h"
#include "utils/text.h"

/* ---- Blame ---- */

static const char *state_name(peer_state_t state)
{
    switch (state) {
    case PEER_PRESENT:
        return "present";
    case PEER_LEFT:
        return "gone in order";
    case PEER_VANISHED:
        return "vanished";
    case PEER_DEAD:
        return "dead";
    default:
        return "unreachable";
    }
}

static bool is_true(const process_t *process, const process_t *blamed, peer_state_t state)
{
    bool has_ended = blamed->state != PROCESS_ALIVE || blamed->leaves_at > 0;
    bool is_excused = faults_excuse_blame(process->node.host, blamed->node.host);
    if (job.config.has_no_faults && state != PEER_LEFT && state != PEER_VANISHED)
        return false;
    switch (state) {
    case PEER_PRESENT:
        return true;
    case PEER_LEFT:
        return blamed->leaves_at > 0;
    case PEER_DEAD:
        return has_ended;
    default:
        return has_ended || is_excused;
    }
}

void check_blame(const process_t *process, int rank, peer_state_t state)
{
    const process_t *blamed = job_process_of(rank);
    TRACE("rank %d: rank %d is %s", process->rank, rank, state_name(state));
    if (state != PEER_PRESENT && (!blamed || !is_true(process, blamed, state)))
        fail("rank %d takes rank %d to be %s, which it is not", process->rank, rank,
             state_name(state));
}

/* The number in the "rank N" that ends at `end`. */
static int rank_before(const char *text, const char *end)
{
    while (end > text && end[-1] >= '0' && end[-1] <= '9')
        end--;
    return (int)strtol(end, NULL, 10);
}

static bool has_left_team(const member_t *member, int rank)
{
    int team_rank = team_rank_of(member->team, rank);
    if (team_rank < 0)
        return false;
    const member_t *other = member->team->members[team_rank];
    const process_t *process = job_process_of(rank);
    return process->state != PROCESS_ALIVE || process->leaves_at > 0 ||
           (other && other->destroyed_at < INFINITY) ||
           faults_excuse_blame(member->process->node.host, process->node.host);
}

void check_failure(const member_t *member, tutti_status_t status, const char *text)
{
    const team_t *team = member->team;
    TRACE("rank %d: %s has failed: %.100s", member->process->rank, team->map->name, text);
    bool has_cause = team->is_aborted;
    if (status == TUTTI_ERR_MISMATCH)
        has_cause = team->is_mismatched;
    else if (status == TUTTI_ERR_PEER_LOST)
        has_cause = has_left_team(member, (int)strtol(text + strlen("rank "), NULL, 10));
    if (!has_cause || member->state.status != TUTTI_OK)
        fail("%s fails on rank %d without cause, or twice: %s", team->map->name,
             member->process->rank, text);
}

/* ---- Explanations ---- */

static bool is_blocked(const process_t *process)
{
    LIST_FOR_EACH (member, &process->members, member_t, link)
        if (member->state.blocked_sequence || member->state.blocked_message)
            return true;
    return false;
}

void check_explanation(member_t *member, const char *text)
{
    const process_t *asker = member->process;
    if (member->wait.is_warning) {
        TRACE("rank %d warns: %s", asker->rank, text);
        member->team->warnings++;
    }
    const char *stack = strstr(text, "now at program.c:");
    member->team->shown_stacks += stack != NULL;
    if (stack &&
        strtol(strchr(stack, ':') + 1, NULL, 10) != strtol(strstr(text, ". Rank ") + 7, NULL, 10))
        fail("rank %d shows the stack of the wrong rank: %s", asker->rank, text);
    for (const char *at = text; (at = strstr(at, " does not answer")) != NULL; at++)
        if (audit_could_answer(job_process_of(rank_before(text, at)), member))
            fail("rank %d names a healthy rank: %s", asker->rank, text);
    for (const char *at = text; (at = strstr(at, " waits for rank ")) != NULL; at++) {
        const process_t *waiter = job_process_of(rank_before(text, at));
        member->team->was_called_deadlocked = true;
        if (!is_blocked(waiter) && waiter->unblocked_at < member->asked_at - 1)
            fail("rank %d names a cycle in which rank %d can move: %s", asker->rank, waiter->rank,
                 text);
    }
}

/* ---- Decisions ---- */

typedef struct {
    char text[200];
} list_text_t;

static list_text_t list_text(const int *ranks, int size)
{
    list_text_t list = {"{"};
    for (int i = 0; i < min_int(size, 40); i++)
        text_append(list.text, sizeof(list.text), "%s%d", i ? " " : "", ranks[i]);
    text_append(list.text, sizeof(list.text), "}");
    return list;
}

static bool belongs(const attempt_t *attempt, int rank)
{
    const call_t *vote = &attempt->votes[rank];
    if (attempt->motion.use == USE_GROW)
        return vote->has_called || attempt->size == attempt->team->map->size;
    return vote->has_called &&
           (attempt->motion.use == USE_AGREE ? vote->flag : !attempt->excluded[rank]);
}

/* The decided ranks are members in their order, and then a grow's newcomers. */
static void check_members(const attempt_t *attempt)
{
    const rank_map_t *map = attempt->team->map;
    agreement_use_t use = attempt->motion.use;
    int next = 0;
    for (int rank = 0; rank < map->size; rank++) {
        bool is_listed = next < attempt->size && attempt->ranks[next] == map->ranks[rank];
        next += is_listed;
        if (!is_listed && use != USE_GROW)
            audit_omission(attempt, rank);
        else if (!is_listed || !belongs(attempt, rank))
            fail("%s is wrong about rank %d", attempt_name(attempt).text, map->ranks[rank]);
    }
    int newcomers = attempt->size - next;
    if (newcomers > attempt->motion.most || (newcomers > 0 && newcomers < attempt->motion.least))
        fail("%s has %d ranks beyond the team's", attempt_name(attempt).text, newcomers);
    if (use == USE_GROW && newcomers == 0)
        audit_empty_grow(attempt);
}

void check_decision(attempt_t *attempt, const process_t *learner, const int *ranks, int size)
{
    size_t bytes = (size_t)size * sizeof(int);
    if (attempt->is_decided) {
        if (size != attempt->size || (size && memcmp(ranks, attempt->ranks, bytes) != 0))
            fail("%s was decided as %s, but rank %d learns %s", attempt_name(attempt).text,
                 list_text(attempt->ranks, attempt->size).text, learner->rank,
                 list_text(ranks, size).text);
        return;
    }
    TRACE("%s is decided as %s", attempt_name(attempt).text, list_text(ranks, size).text);
    attempt->is_decided = true;
    attempt->size = size;
    attempt->ranks = run_new(bytes);
    if (size)
        memcpy(attempt->ranks, ranks, bytes);
    check_members(attempt);
    team_t *team = attempt->team;
    agreement_use_t use = attempt->motion.use;
    if (use == USE_SHRINK ? size > 0 : size > team->map->size)
        attempt->successor =
            team_new(hash_mix(hash_mix(team->id, use), attempt->number), ranks, size, team);
}

void check_outcome(const member_t *member, const outcome_t *outcome)
{
    attempt_t *attempt = member->attempt;
    TRACE("rank %d: %s ends %s", member->process->rank, attempt_name(attempt).text,
          outcome->state == OUTCOME_DECIDED       ? list_text(outcome->ranks, outcome->size).text
          : outcome->state == OUTCOME_NO_MAJORITY ? "without a majority"
                                                  : "overtaken");
    /* All that an agree tells its caller is whether everyone has said yes. */
    bool is_plain_no = attempt->motion.use == USE_AGREE && outcome->size == 0;
    if (outcome->state != OUTCOME_DECIDED)
        audit_giving_up(member);
    else if (!is_plain_no)
        check_decision(attempt, member->process, outcome->ranks, outcome->size);
    attempt->was_refused |= outcome->state == OUTCOME_DECIDED && is_plain_no;
    if (attempt->was_refused && attempt->size == attempt->team->map->size)
        fail("%s gives both 0 and 1", attempt_name(attempt).text);
}

void check_succession(process_t *process, team_t *team)
{
    process->team = team;
    FOR_EACH_PROCESS (other) {
        const team_t *rival = other->team;
        if (other->state == PROCESS_ALIVE && !other->leaves_at && rival &&
            rival->root == team->root && !team_descends_from(team, rival) &&
            !team_descends_from(rival, team))
            fail("there are two teams: rank %d is in %s %s, and rank %d in %s %s", process->rank,
                 team->map->name, list_text(team->map->ranks, team->map->size).text, other->rank,
                 rival->map->name, list_text(rival->map->ranks, rival->map->size).text);
    }
}
