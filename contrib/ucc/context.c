/* Contexts and teams. */
#include <inttypes.h>
#include <stdlib.h>

#include "abi.h"

static int allgather(const void *mine, void *all, size_t bytes, void *arg)
{
    const ucc_oob_coll_t *oob = arg;
    void *request;
    ucc_status_t status = oob->allgather((void *)mine, all, bytes, oob->coll_info, &request);
    if (status != UCC_OK)
        return status;
    while ((status = oob->req_test(request)) == UCC_INPROGRESS)
        continue;
    oob->req_free(request);
    return status;
}

ucc_status_t ucc_context_create(ucc_lib_h lib_handle, const ucc_context_params_t *params,
                                struct ucc_context_config *const config, ucc_context_h *context)
{
    (void)config;
    if (!(params->mask & UCC_CONTEXT_PARAM_FIELD_OOB))
        return UCC_ERR_NOT_SUPPORTED;
    struct ucc_context *made = calloc(1, sizeof(*made));
    if (!made)
        return UCC_ERR_NO_MEMORY;
    made->exits_on_error = lib_handle->config.for_open_mpi;
    made->references = 1;
    ucc_status_t status = translate_status(
        made, tutti_init(TUTTI_OPTIONS(.rank = (int)params->oob.oob_ep,
                                       .size = (int)params->oob.n_oob_eps, .allgather = allgather,
                                       .arg = (void *)&params->oob),
                         &made->world));
    if (status != UCC_OK)
        free(made);
    *context = status == UCC_OK ? made : NULL;
    return status;
}

/* Open MPI calls this whenever it waits for anything. */
ucc_status_t ucc_context_progress(ucc_context_h context)
{
    if (atomic_load_explicit(&context->in_flight, memory_order_relaxed) != 0)
        tutti_progress(context->world);
    return UCC_OK;
}

static void release(struct ucc_context *context)
{
    if (--context->references > 0)
        return;
    tutti_team_destroy(context->world);
    free(context);
}

ucc_status_t ucc_context_destroy(ucc_context_h context)
{
    if (getenv("UCC_TUTTI_REPORT") && tutti_rank(context->world) == 0)
        fprintf(stderr, "[tutti] served %llu collectives of rank 0; %llu fell back to the caller\n",
                context->served, context->refused);
    if (getenv("UCC_TUTTI_DUMP") && tutti_dump(context->world, NULL) != TUTTI_OK)
        fprintf(stderr, "[tutti] warning: %s\n", tutti_last_error());
    release(context);
    return UCC_OK;
}

static uint64_t endpoint_at(const ucc_ep_map_t *map, uint64_t index)
{
    switch (map->type) {
    case UCC_EP_MAP_FULL:
        return index;
    case UCC_EP_MAP_STRIDED:
        return map->strided.start + index * (uint64_t)map->strided.stride;
    case UCC_EP_MAP_ARRAY:
        return map->array.elem_size == sizeof(uint64_t) ? ((const uint64_t *)map->array.map)[index]
                                                        : ((const uint32_t *)map->array.map)[index];
    case UCC_EP_MAP_CB:
        return map->cb.cb(index, map->cb.cb_ctx);
    }
    return UINT64_MAX;
}

ucc_status_t ucc_team_create_post(ucc_context_h *contexts, uint32_t num_contexts,
                                  const ucc_team_params_t *team_params, ucc_team_h *new_team)
{
    *new_team = NULL;
    const ucc_ep_map_t *map = &team_params->ep_map;
    if (num_contexts != 1 || !(team_params->mask & UCC_TEAM_PARAM_FIELD_EP_MAP) ||
        map->ep_num > (uint64_t)tutti_size(contexts[0]->world))
        return UCC_ERR_NOT_SUPPORTED;
    struct ucc_team *team = calloc(1, sizeof(*team));
    int *ranks = calloc(map->ep_num + 1, sizeof(int));
    ucc_status_t status = team && ranks ? UCC_OK : UCC_ERR_NO_MEMORY;
    for (uint64_t i = 0; status == UCC_OK && i < map->ep_num; i++) {
        uint64_t endpoint = endpoint_at(map, i);
        ranks[i] = endpoint > INT32_MAX ? -1 : (int)endpoint;
    }
    char name[32];
    snprintf(name, sizeof(name), "communicator %" PRIu64,
             team_params->mask & UCC_TEAM_PARAM_FIELD_ID ? team_params->id : 0);
    if (status == UCC_OK)
        status = translate_status(
            contexts[0], tutti_team_create(contexts[0]->world, ranks, (int)map->ep_num, &team->team,
                                           TUTTI_CALL(.request = &team->creation, .label = name)));
    free(ranks);
    if (status != UCC_OK) {
        free(team);
        return status;
    }
    team->context = contexts[0];
    team->context->references++;
    *new_team = team;
    return UCC_OK;
}

ucc_status_t ucc_team_create_test(ucc_team_h team)
{
    return translate_status(team->context, tutti_test(team->creation));
}

/* MPI lets a communicator be freed while its calls go on. */
ucc_status_t ucc_team_destroy(ucc_team_h team)
{
    if (tutti_test(team->creation) == TUTTI_IN_PROGRESS || team->in_flight > 0) {
        tutti_progress(team->context->world);
        return UCC_INPROGRESS;
    }
    tutti_request_free(team->creation);
    tutti_team_destroy(team->team);
    release(team->context);
    free(team);
    return UCC_OK;
}
