#include "calls.h"

#include <math.h>

#include "audit.h"
#include "checks.h"
#include "coll/signature.h"

#define POLL_SECONDS 0.005

/* ---- Collectives and messages ---- */

static void begin_wait(member_t *member, stall_question_t wait, patience_t patience)
{
    member->wait = wait;
    member->wait.posted_at = process_clock(member->process);
    member->posted_at = now();
    member->timeout = patience.timeout;
    member->warns_after = patience.warn_after;
    member->state.p2p_wait = wait.p2p_wait;
    member->state.blocked_sequence = patience.is_blocking ? wait.sequence : 0;
    member->state.blocked_message = patience.is_blocking ? wait.p2p_wait : 0;
}

static void end_wait(member_t *member)
{
    if (member->state.blocked_sequence || member->state.blocked_message)
        member->process->unblocked_at = now();
    member->wait = (stall_question_t){0};
    member->state.p2p_wait = member->state.blocked_sequence = member->state.blocked_message = 0;
}

void call_collective(member_t *member, size_t bytes, patience_t patience)
{
    team_t *team = member->team;
    uint64_t sequence = history_posted(&member->state.history) + 1;
    tutti_signature_t signature = {.what = (uint64_t)bytes << SIGNATURE_BYTES_AT |
                                           (uint64_t)TUTTI_ALLGATHER << SIGNATURE_CODE_AT};
    TRACE("rank %d posts #%d on %s", member->process->rank, (int)sequence, team->map->name);
    history_add(&member->state.history, signature_numbered(signature, sequence));
    begin_wait(member, (stall_question_t){.sequence = sequence}, patience);
    if (team->arrivals++ == 0)
        team->first_bytes = bytes;
    else if (bytes != team->first_bytes)
        team->is_mismatched = true;
    if (team->arrivals < team->map->size)
        return;
    if (team->is_mismatched)
        team->mismatched_at = min_double(team->mismatched_at, now());
    team->arrivals = 0;
    team->completed++;
    for (int rank = 0; rank < team->map->size; rank++)
        process_wake(team->members[rank]->process);
}

void call_receive(member_t *member, int world_rank, patience_t patience)
{
    TRACE("rank %d receives from rank %d on %s", member->process->rank, world_rank,
          member->team->map->name);
    begin_wait(member, (stall_question_t){.p2p_wait = message_id(false, world_rank, 0)}, patience);
}

void call_abort(member_t *member, tutti_status_t status, const char *text)
{
    TRACE("rank %d fails %s: %.300s", member->process->rank, member->team->map->name, text);
    member->team->is_aborted = true;
    control_fail_team(member->process->control, member->team->id, status, text);
}

static bool is_complete(const member_t *member)
{
    const team_t *team = member->team;
    if (!member->wait.sequence || member->wait.sequence > team->completed)
        return false;
    for (int rank = 0; rank < team->map->size && !network_is_whole(); rank++)
        if (!network_is_open(member->process->node.host, team->members[rank]->process->node.host))
            return false;
    return true;
}

static void explain(member_t *member, double waited)
{
    stall_question_t *wait = &member->wait;
    double clock = process_clock(member->process);
    if (wait->asked_at == 0) {
        wait->asked_at = clock;
        member->asked_at = now();
    }
    wait->is_warning = waited < member->timeout;
    char text[1000];
    stall_verdict_t verdict =
        control_explain(member->process->control, &member->state, wait, text, sizeof(text));
    if (verdict == STALL_PENDING) {
        audit_pending_query(member, clock - wait->asked_at);
        return;
    }
    wait->asked_at = 0;
    if (verdict == STALL_EXPLAINED)
        check_explanation(member, text);
    if (verdict == STALL_EXPLAINED && !wait->is_warning)
        call_abort(member, TUTTI_ERR_TIMEOUT, text);
    member->warns_after = verdict == STALL_POSTPONED ? 2 * waited : INFINITY;
}

bool call_has_ended(member_t *member, double *due)
{
    if (is_complete(member))
        member->state.finished = member->wait.sequence;
    else if (member->state.status == TUTTI_OK) {
        double clock = process_clock(member->process), waited = clock - member->wait.posted_at;
        if (waited >= min_double(member->timeout, member->warns_after))
            explain(member, waited);
        double next = member->wait.posted_at + min_double(member->timeout, member->warns_after);
        *due = min_double(*due, max_double(next, clock + POLL_SECONDS));
        return false;
    }
    end_wait(member);
    return true;
}

/* ---- Agreements ---- */

void call_agreement(member_t *member, const motion_t *motion)
{
    member->agreement = control_begin_agreement(member->process->control, &member->state, motion);
    attempt_t *attempt = member->attempt =
        team_attempt(member->team, motion->use, agreement_outcome(member->agreement)->attempt);
    TRACE("rank %d calls %s%s", member->process->rank, attempt_name(attempt).text,
          motion->use == USE_AGREE && !motion->flag ? ", saying no" : "");
    member->called_at = process_clock(member->process);
    member->timeout = motion->timeout;
    attempt->votes[member->state.group.rank] =
        (call_t){.has_called = true, .flag = motion->flag, .called_at = now(), .is_waiting = true};
    if (attempt->first_called_at == INFINITY) {
        attempt->first_called_at = now();
        attempt->motion = *motion;
        attempt->motion.exclude = NULL;
    }
    for (int i = 0; i < motion->exclude_count; i++)
        attempt->excluded[motion->exclude[i]] = true;
}

outcome_state_t call_outcome(member_t *member)
{
    const outcome_t *outcome = agreement_outcome(member->agreement);
    outcome_state_t state = outcome->state;
    if (state == OUTCOME_PENDING)
        return state;
    check_outcome(member, outcome);
    member->attempt->votes[member->state.group.rank].is_waiting = false;
    agreement_end(member->agreement);
    member->agreement = NULL;
    return state;
}
