/* What the rank's own threads ask of the control plane. They run it themselves, under
 * context->watch, so that their control messages leave at once. */

#include "core/context/clock.h"
#include "core/control/internal.h"

control_t *monitor_control(context_t *context)
{
    ASSERT(lock_is_held(&context->watch));
    if (!context->monitor)
        return NULL;
    control_set_time(context->monitor->control, context_clock(context));
    return context->monitor->control;
}

void monitor_notify(context_t *context)
{
    monitor_t *monitor = context->monitor;
    ASSERT(lock_is_held(&context->watch));
    if (!monitor)
        return;
    double due = control_advance(monitor->control);
    if (due >= monitor->wakes_at && !monitor->services_are_due)
        return;
    monitor->wakes_at = 0;
    monitor_wake(monitor);
}

void monitor_wake_services(context_t *context)
{
    if (monitor_control(context))
        context->monitor->services_are_due = true;
    monitor_notify(context);
}

void monitor_add_service(context_t *context, monitor_service_t *service)
{
    ASSERT(lock_is_held(&context->watch) && context->monitor);
    list_append(&context->monitor->services, &service->link);
    monitor_wake_services(context);
}

static control_t *enter(context_t *context)
{
    lock_take(&context->watch);
    return monitor_control(context);
}

static void leave(context_t *context)
{
    monitor_notify(context);
    lock_release(&context->watch);
}

/* ---- Ranks and teams ---- */

bool monitor_is_gone(const context_t *context, int world_rank)
{
    return !context->monitor || peer_of(context, world_rank)->state != PEER_PRESENT;
}

bool monitor_saw_failure(context_t *context, int world_rank)
{
    lock_take(&context->watch);
    bool saw = context->incidents.count >
               (world_rank < 0 ? 0 : peer_of(context, world_rank)->incidents_outlived);
    lock_release(&context->watch);
    return saw;
}

bool monitor_add_team(team_state_t *team)
{
    control_t *control = monitor_control(team->context);
    bool is_added = control && control_add_team(control, team);
    monitor_notify(team->context);
    return is_added;
}

void monitor_remove_team(team_state_t *team)
{
    if (!team->watch)
        return;
    control_remove_team(monitor_control(team->context), team);
    monitor_notify(team->context);
}

int monitor_departed_peer(team_state_t *team, int rank)
{
    const tutti_group_t *group = &team->group;
    const context_t *context = team->context;
    int world_rank =
        group->world_ranks[rank == TUTTI_ANY_RANK ? (group->rank + 1) % group->size : rank];
    lock_take(&team->context->watch);
    bool has_departed =
        rank == TUTTI_ANY_RANK
            ? control_is_deserted(team)
            : context->monitor && control_has_departed(context->monitor->control, team, world_rank);
    lock_release(&team->context->watch);
    return has_departed ? world_rank : -1;
}

void monitor_spread_creation_failure(context_t *context, uint64_t team_id, tutti_status_t status,
                                     const char *text)
{
    control_t *control = enter(context);
    if (control)
        control_fail_team(control, team_id, status, text);
    leave(context);
}

stall_verdict_t monitor_explain(team_state_t *team, const stall_question_t *question, char *text,
                                size_t capacity)
{
    control_t *control = enter(team->context);
    stall_verdict_t verdict =
        team->watch ? control_explain(control, team, question, text, capacity) : STALL_PENDING;
    leave(team->context);
    return verdict;
}

/* ---- Agreements ---- */

agreement_t *monitor_begin_agreement(team_state_t *team, const motion_t *motion)
{
    control_t *control = enter(team->context);
    agreement_t *agreement = team->watch ? control_begin_agreement(control, team, motion) : NULL;
    leave(team->context);
    return agreement;
}

const outcome_t *monitor_outcome(context_t *context, const agreement_t *agreement)
{
    lock_take(&context->watch);
    const outcome_t *outcome = agreement_outcome(agreement);
    bool is_pending = outcome->state == OUTCOME_PENDING;
    lock_release(&context->watch);
    return is_pending ? NULL : outcome;
}

void monitor_end_agreement(context_t *context, agreement_t *agreement)
{
    if (!agreement)
        return;
    enter(context);
    agreement_end(agreement);
    leave(context);
}
