/* A team's status leaves TUTTI_OK once, under context->watch. The rank that finds the failure
 * broadcasts CONTROL_FAILURE, and each rank then logs it, dumps, and only then stores the status:
 * whoever reads that may read team->error without a lock. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "coll/signature.h"
#include "core/control/internal.h"
#include "core/diagnostics/incident.h"
#include "utils/text.h"

/* Leaves room in team->error for the team's name and the dump's path. */
enum { CAUSE_BYTES = ERROR_BYTES - 640 };

typedef struct {
    int32_t status;
    char text[ERROR_BYTES];
} failure_t;

static bool is_team_failure(int status)
{
    return status <= TUTTI_ERR_TIMEOUT && status >= TUTTI_ERR_ABORTED;
}

/* ---- On this rank ---- */

static void publish(team_state_t *team, tutti_status_t status)
{
    ASSERT(team->status == TUTTI_OK && status < 0);
    team->status = status;
    team_state_changed(team);
}

void team_state_close(team_state_t *team, const char *why)
{
    ASSERT(lock_is_held(&team->context->watch));
    if (team->status != TUTTI_OK)
        return;
    text_format(team->error, sizeof(team->error), "%s", why);
    publish(team, TUTTI_ERR_ABORTED);
}

void failure_apply(team_state_t *team, tutti_status_t status, uint64_t incident, const char *text)
{
    incident_fail_team(team, status, incident, text);
}

/* ---- On all ranks ---- */

static void broadcast(context_t *context, uint64_t team_id, tutti_status_t status, const char *text)
{
    if (!context->monitor)
        return;
    /* To the others, a rank that cannot go on for a reason of its own has aborted. */
    failure_t failure = {.status = is_team_failure(status) ? status : TUTTI_ERR_ABORTED};
    text_format(failure.text, sizeof(failure.text), "%s", text);
    control_broadcast(context->monitor, CONTROL_FAILURE, team_id, &failure,
                      offsetof(failure_t, text) + strlen(failure.text) + 1);
}

void failure_handle(team_state_t *team, const control_message_t *message)
{
    const failure_t *failure = (const failure_t *)(message + 1);
    if (message->bytes > offsetof(failure_t, text) &&
        ((const char *)failure)[message->bytes - 1] == '\0' && is_team_failure(failure->status))
        failure_apply(team, failure->status, team->group.id, failure->text);
}

void monitor_spread_creation_failure(context_t *context, uint64_t team_id, tutti_status_t status,
                                     const char *text)
{
    lock_take(&context->watch);
    broadcast(context, team_id, status, text);
    lock_release(&context->watch);
}

PRINTF_LIKE(3, 0)
static void fail(team_state_t *team, tutti_status_t status, const char *format, va_list arguments)
{
    ASSERT(lock_is_held(&team->context->watch));
    if (team->status != TUTTI_OK)
        return;
    char text[CAUSE_BYTES];
    vsnprintf(text, sizeof(text), format, arguments);
    broadcast(team->context, team->group.id, status, text);
    failure_apply(team, status, team->group.id, text);
}

void failure_raise(team_state_t *team, tutti_status_t status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fail(team, status, format, arguments);
    va_end(arguments);
}

tutti_status_t team_state_fail(team_state_t *team, tutti_status_t status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    lock_take(&team->context->watch);
    fail(team, status, format, arguments);
    lock_release(&team->context->watch);
    va_end(arguments);
    return team->status;
}

void failure_raise_mismatch(team_state_t *team, uint64_t sequence, tutti_signature_t mine,
                            int world_rank, tutti_signature_t theirs)
{
    const context_t *context = team->context;
    failure_raise(team, TUTTI_ERR_MISMATCH,
                  "the ranks made different calls: %s called %s as #%" PRIu64
                  ", but %s called %s as #%" PRIu64,
                  peer_name(context, context->job.rank).text, signature_describe(mine).text,
                  sequence, peer_name(context, world_rank).text, signature_describe(theirs).text,
                  sequence);
}

tutti_status_t team_state_fail_mismatch(team_state_t *team, uint64_t sequence,
                                        tutti_signature_t mine, int world_rank,
                                        tutti_signature_t theirs)
{
    lock_take(&team->context->watch);
    failure_raise_mismatch(team, sequence, mine, world_rank, theirs);
    lock_release(&team->context->watch);
    return team->status;
}
