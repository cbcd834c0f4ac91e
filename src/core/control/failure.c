/* A team's status leaves TUTTI_OK once, under context->watch. */
#include "core/control/failure.h"

#include <string.h>

#include "coll/signature.h"
#include "core/control/monitor.h"
#include "core/diagnostics/incident.h"
#include "utils/shortage.h"
#include "utils/text.h"

void team_state_close(team_state_t *team, const char *why)
{
    ASSERT(lock_is_held(&team->context->watch));
    if (team->status != TUTTI_OK)
        return;
    text_format(team->error, sizeof(team->error), "%s", why);
    team->status = TUTTI_ERR_ABORTED;
    team_state_changed(team);
}

/* The other ranks are told first, since a caller that sees the status may end the process. This
 * rank keeps the true status, even where the others see an abort. */
tutti_status_t team_state_fail(team_state_t *team, tutti_status_t status, const char *format, ...)
{
    HOLD_CANCELLATION();
    char text[FAILURE_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof(text), format, arguments);
    va_end(arguments);
    if (status == TUTTI_ERR_NO_MEMORY || strstr(text, SHORTAGE_OPENING))
        error_blame_limit(text, sizeof(text), shortage_of_some_memory());
    context_t *context = team->context;
    lock_take(&context->watch);
    control_t *control = team->status == TUTTI_OK ? monitor_control(context) : NULL;
    if (control) {
        control_fail_team(control, team->group.id, status, text);
        control_flush(control);
    }
    incident_fail_team(team, status, team->group.id, text);
    monitor_notify(context);
    lock_release(&context->watch);
    return team->status;
}

tutti_status_t team_state_fail_mismatch(team_state_t *team, uint64_t sequence,
                                        tutti_signature_t mine, int world_rank,
                                        tutti_signature_t theirs)
{
    const context_t *context = team->context;
    return team_state_fail(
        team, TUTTI_ERR_MISMATCH, MISMATCH_FORMAT, peer_name(context, context->job.rank).text,
        signature_describe(mine).text, sequence, peer_name(context, world_rank).text,
        signature_describe(theirs).text, sequence);
}
