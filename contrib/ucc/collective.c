/* A collective of UCC's is a persistent request of Tutti's. */
#include <stdlib.h>

#include "arguments.h"

/* For a caller that says it will only wait: polling inside Tutti is faster than through the caller.
 */
#define FIRST_WAIT_SECONDS 20e-6

typedef struct {
    ucc_coll_req_t handle; /* callers read the status from here */
    struct ucc_team *team;
    tutti_request_t *request;
    ucc_coll_callback_t callback;
    bool awaited;
} collective_t;

static void on_done(tutti_status_t outcome, void *arg)
{
    collective_t *collective = arg;
    struct ucc_team *team = collective->team;
    ucc_coll_callback_t callback = collective->callback;
    ucc_status_t status = translate_status(team->context, outcome);
    team->context->in_flight--;
    team->in_flight--;
    /* From here on, another thread may finalize it. */
    __atomic_store_n(&collective->handle.status, status, __ATOMIC_RELEASE);
    if (callback.cb)
        callback.cb(callback.data, status);
}

ucc_status_t ucc_collective_init(ucc_coll_args_t *coll_args, ucc_coll_req_h *request,
                                 ucc_team_h team)
{
    collective_t *collective = malloc(sizeof(*collective));
    if (!collective)
        return UCC_ERR_NO_MEMORY;
    uint64_t flags = coll_args->mask & UCC_COLL_ARGS_FIELD_FLAGS ? coll_args->flags : 0;
    *collective = (collective_t){{UCC_OPERATION_INITIALIZED}, .team = team};
    if (coll_args->mask & UCC_COLL_ARGS_FIELD_CB)
        collective->callback = coll_args->cb;
    collective->awaited = flags & UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY && !collective->callback.cb;
    tutti_status_t status =
        make_call(team->team, coll_args, flags,
                  TUTTI_CALL(.request = &collective->request, .flags = TUTTI_PERSISTENT,
                             .timeout = flags & UCC_COLL_ARGS_FLAG_TIMEOUT ? coll_args->timeout : 0,
                             .on_done = on_done, .on_done_arg = collective));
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
    bool awaited = collective->awaited;
    if (request->status == UCC_INPROGRESS)
        return UCC_ERR_INVALID_PARAM;
    request->status = UCC_INPROGRESS;
    team->in_flight++;
    team->context->in_flight++;
    count_call(&team->context->served);
    tutti_status_t status = tutti_start(&collective->request, 1, NULL);
    if (status != TUTTI_OK) {
        team->in_flight--;
        team->context->in_flight--;
        return request->status = translate_status(team->context, status);
    }
    if (awaited)
        tutti_wait_for(collective->request, FIRST_WAIT_SECONDS);
    return UCC_OK;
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
    if (tutti_request_free(((collective_t *)request)->request) != TUTTI_OK)
        return UCC_ERR_INVALID_PARAM;
    free(request);
    return UCC_OK;
}
