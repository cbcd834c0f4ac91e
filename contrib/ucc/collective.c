/* Collectives. One that the caller will only wait for is made when it is posted, and usually ends
 * there. Any other is a persistent request of Tutti's. */
#include <stdlib.h>

#include "arguments.h"

/* After this the caller gets its turn, since it may have traffic of its own to move. */
#define PATIENCE_SECONDS 20e-6

typedef struct {
    ucc_coll_req_t handle; /* callers read the status from here */
    struct ucc_team *team;
    tutti_request_t *request;
    ucc_coll_args_t arguments;
} collective_t;

static void count_in_flight(struct ucc_team *team, int change)
{
    team->context->in_flight += change;
    team->in_flight += change;
}

static void on_done(tutti_status_t outcome, void *arg)
{
    collective_t *collective = arg;
    ucc_coll_callback_t callback = collective->arguments.cb;
    ucc_status_t status = translate_status(collective->team->context, outcome);
    count_in_flight(collective->team, -1);
    /* From here on, another thread may finalize it. */
    __atomic_store_n(&collective->handle.status, status, __ATOMIC_RELEASE);
    if (callback.cb)
        callback.cb(callback.data, status);
}

static tutti_status_t call(collective_t *collective, bool persistent)
{
    const ucc_coll_args_t *arguments = &collective->arguments;
    return make_call(collective->team->team, arguments,
                     TUTTI_CALL(.request = persistent ? &collective->request : NULL,
                                .flags = persistent ? TUTTI_PERSISTENT : 0,
                                .timeout = arguments->flags & UCC_COLL_ARGS_FLAG_TIMEOUT
                                               ? arguments->timeout
                                               : 0,
                                .on_done = on_done, .on_done_arg = collective,
                                .patience = persistent ? 0 : PATIENCE_SECONDS));
}

/* A refusal must come from here, so a call is put off only if its like has been accepted before. */
ucc_status_t ucc_collective_init(ucc_coll_args_t *coll_args, ucc_coll_req_h *request,
                                 ucc_team_h team)
{
    collective_t *collective = malloc(sizeof(*collective));
    if (!collective)
        return UCC_ERR_NO_MEMORY;
    *collective = (collective_t){{UCC_OPERATION_INITIALIZED}, team, NULL, *coll_args};
    ucc_coll_args_t *arguments = &collective->arguments;
    arguments->flags = arguments->mask & UCC_COLL_ARGS_FIELD_FLAGS ? arguments->flags : 0;
    arguments->cb.cb = arguments->mask & UCC_COLL_ARGS_FIELD_CB ? arguments->cb.cb : NULL;
    unsigned kind = kind_of(arguments, tutti_rank(team->team));
    _Atomic unsigned *accepted = &team->accepted[kind % KNOWN_KINDS];
    bool awaited = arguments->flags & UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY && !arguments->cb.cb;
    tutti_status_t status = awaited && atomic_load_explicit(accepted, memory_order_relaxed) == kind
                                ? TUTTI_OK
                                : call(collective, true);
    if (status == TUTTI_OK) {
        atomic_store_explicit(accepted, kind, memory_order_relaxed);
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
    bool persistent = collective->request != NULL;
    tutti_status_t status =
        persistent ? tutti_start(&collective->request, 1, NULL) : call(collective, false);
    if (status != (persistent ? TUTTI_OK : TUTTI_IN_PROGRESS))
        return request->status = translate_status(team->context, status);
    count_in_flight(team, 1);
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
    if (request->status == UCC_INPROGRESS)
        return UCC_ERR_INVALID_PARAM;
    tutti_request_free(((collective_t *)request)->request);
    free(request);
    return UCC_OK;
}
