/* Teams. Making one only finds its members; first_use.h has the rest. */
#include <stdlib.h>

#include "members.h"

ucc_status_t ucc_team_create_post(ucc_context_h *contexts, uint32_t num_contexts,
                                  const ucc_team_params_t *team_params, ucc_team_h *new_team)
{
    *new_team = NULL;
    bool has_map = team_params->mask & UCC_TEAM_PARAM_FIELD_EP_MAP;
    if (num_contexts != 1 || !(has_map || team_params->mask & UCC_TEAM_PARAM_FIELD_OOB))
        return UCC_ERR_NOT_SUPPORTED;
    uint64_t size = has_map ? team_params->ep_map.ep_num : team_params->oob.n_oob_eps;
    if (size == 0 || size > INT32_MAX)
        return report_error(contexts[0], UCC_ERR_INVALID_PARAM,
                            "ucc_team_create_post: a team has from 1 to 2^31 - 1 members");
    struct ucc_team *team = calloc(1, sizeof(*team) + size * sizeof(int));
    if (!team)
        return UCC_ERR_NO_MEMORY;
    team->context = contexts[0];
    team->size = (int)size;
    ucc_status_t status = has_map ? members_read_map(team, team_params)
                                  : members_begin_exchange(team, &team_params->oob);
    if (status != UCC_OK) {
        free(team);
        return status;
    }
    team->context->references++;
    *new_team = team;
    return UCC_OK;
}

ucc_status_t ucc_team_create_test(ucc_team_h team)
{
    if (team->state == TEAM_EXCHANGING)
        members_test_exchange(team);
    if (team->state == TEAM_EXCHANGING)
        return UCC_INPROGRESS;
    return team->state == TEAM_INVALID ? team->failure : UCC_OK;
}

/* MPI lets a communicator be freed while its calls go on. */
ucc_status_t ucc_team_destroy(ucc_team_h team)
{
    if (ucc_team_create_test(team) == UCC_INPROGRESS || team->in_flight > 0) {
        ucc_context_progress(team->context);
        return UCC_INPROGRESS;
    }
    tutti_team_destroy(team->team);
    context_release(team->context);
    free(team);
    return UCC_OK;
}
