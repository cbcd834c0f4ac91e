/* Collectives. One that the caller will only wait for is made when it is posted, and usually ends
 * there. Any other is a persistent request of Tutti's. */
#include <stdlib.h>

#include "arguments.h"
#include "first_use.h"

static bool is_awaited(const ucc_coll_args_t *arguments)
{
    return arguments->flags & UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY && !arguments->cb.cb;
}

/* A refusal must come from init, so a call is put off only if its like is known to be accepted. */
static tutti_status_t admit(collective_t *collective, team_state_t state)
{
    struct ucc_team *team = collective->team;
    const ucc_coll_args_t *arguments = &collective->arguments;
    if (state == TEAM_FOREIGN)
        return TUTTI_ERR_UNSUPPORTED;
    if (state != TEAM_CONNECTED)
        return check_kind(team->context->world, arguments, team->rank);
    unsigned kind = kind_of(arguments, team->rank);
    _Atomic unsigned *accepted = &team->accepted[kind % KNOWN_KINDS];
    if (is_awaited(arguments) && atomic_load_explicit(accepted, memory_order_relaxed) == kind)
        return TUTTI_OK;
    tutti_status_t status = call_prepare(collective);
    if (status == TUTTI_OK)
        atomic_store_explicit(accepted, kind, memory_order_relaxed);
    return status;
}

ucc_status_t ucc_collective_init(ucc_coll_args_t *coll_args, ucc_coll_req_h *request,
                                 ucc_team_h team)
{
    team_state_t state = team->state;
    if (state == TEAM_EXCHANGING || state == TEAM_INVALID)
        return report_error(team->context, UCC_ERR_INVALID_PARAM,
                            "ucc_collective_init: ucc_team_create_test has not returned UCC_OK "
                            "for this team");
    collective_t *collective = malloc(sizeof(*collective));
    if (!collective)
        return UCC_ERR_NO_MEMORY;
    *collective = (collective_t){
        .handle = {UCC_OPERATION_INITIALIZED}, .team = team, .arguments = *coll_args};
    ucc_coll_args_t *arguments = &collective->arguments;
    arguments->flags = arguments->mask & UCC_COLL_ARGS_FIELD_FLAGS ? arguments->flags : 0;
    arguments->cb.cb = arguments->mask & UCC_COLL_ARGS_FIELD_CB ? arguments->cb.cb : NULL;
    tutti_status_t status = admit(collective, state);
    if (status == TUTTI_OK) {
        *request = &collective->handle;
        return UCC_OK;
    }
    free(collective);
    if (status != TUTTI_ERR_UNSUPPORTED)
        return translate_status(team->context, status);
    count_call(&team->context->refused);
    return UCC_ERR_NOT_SUPPORTED;
}

ucc_status_t ucc_collective_post(ucc_coll_req_h request)
{
    collective_t *collective = (collective_t *)request;
    struct ucc_team *team = collective->team;
    if (request->status == UCC_INPROGRESS)
        return UCC_ERR_INVALID_PARAM;
    request->status = UCC_INPROGRESS;
    count_call(&team->context->served);
    if (team->state != TEAM_CONNECTED && first_use_hold(collective))
        return UCC_OK;
    tutti_status_t status;
    if (!collective->request && is_awaited(&collective->arguments)) {
        if ((status = call_at_once(collective)) != TUTTI_IN_PROGRESS)
            return request->status = translate_status(team->context, status);
        count_in_flight(team, 1);
        return UCC_OK;
    }
    count_in_flight(team, 1); /* first, since its callback may destroy the team */
    if ((status = call_start(collective)) == TUTTI_OK)
        return UCC_OK;
    count_in_flight(team, -1);
    return request->status = translate_status(team->context, status);
}

ucc_status_t ucc_collective_init_and_post(ucc_coll_args_t *coll_args, ucc_coll_req_h *request,
                                          ucc_team_h team)
{
    ucc_status_t status = ucc_collective_init(coll_args, request, team);
    if (status == UCC_OK && (status = ucc_collective_post(*request)) != UCC_OK)
        ucc_collective_finalize(*request);
    return status;
}

ucc_status_t ucc_collective_finalize(ucc_coll_req_h request)
{
    if (request->status == UCC_INPROGRESS)
        return UCC_ERR_INVALID_PARAM;
    tutti_request_free(((collective_t *)request)->request);
    free(request);
    return UCC_OK;
}
