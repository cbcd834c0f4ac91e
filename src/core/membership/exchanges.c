/* The allgathers by which a team is made, and the ways in which its making ends in an error. */
#include <stdlib.h>
#include <string.h>

#include "core/control/failure.h"
#include "core/membership/creation.h"

tutti_status_t creation_give_up(const creation_t *creation, tutti_status_t status)
{
    tutti_request_t *request = request_of(creation->task);
    ASSERT(!request->error);
    request->error = strdup(error_last());
    return status;
}

tutti_status_t creation_run_out_of_memory(const creation_t *creation, uint64_t id)
{
    context_t *context = creation->context;
    const tutti_team_t *failing = creation->team ? creation->team : creation->parent;
    error_write("rank %d has no memory left for a new team", context->job.rank);
    error_blame_any_limit();
    if (creation->team || creation->args.origin == FOR_LIBRARY || !id)
        team_state_fail(failing->state, TUTTI_ERR_NO_MEMORY, "%s", error_last());
    else
        monitor_spread_creation_failure(context, id, TUTTI_ERR_NO_MEMORY, error_last());
    return creation_give_up(creation, TUTTI_ERR_NO_MEMORY);
}

void *creation_make_room(creation_t *creation, const tutti_team_t *team, size_t bytes)
{
    free(creation->gathered);
    creation->gathered = calloc((size_t)team->group.size * bytes + 1, 1);
    return creation->gathered ? (char *)creation->gathered + (size_t)team->group.rank * bytes
                              : NULL;
}

tutti_status_t creation_post_exchange(creation_t *creation, tutti_team_t *team, exchange_t exchange)
{
    exchange.all = creation->gathered;
    exchange.timeout = creation->timeout;
    creation->exchange = nested_exchange(team, creation->task, &exchange);
    return creation->exchange ? TUTTI_OK : creation_run_out_of_memory(creation, 0);
}

tutti_status_t creation_await_exchange(creation_t *creation)
{
    tutti_status_t status = request_report(creation->exchange);
    creation->task->sleeps = status == TUTTI_IN_PROGRESS;
    if (status == TUTTI_IN_PROGRESS)
        return status;
    request_release(creation->exchange);
    creation->exchange = NULL;
    return status == TUTTI_OK ? status : creation_give_up(creation, status);
}
