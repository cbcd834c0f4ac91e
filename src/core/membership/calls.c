/* The calls that make a team: the public ones, and the one for libraries. */
#include <stdlib.h>

#include "core/membership/creation.h"
#include "core/membership/membership.h"
#include "core/request/lifecycle.h"

static tutti_status_t check_each_rank(const creation_args_t *args, const char *list, int size,
                                      bool *listed)
{
    for (int i = 0; i < args->count; i++) {
        int rank = args->ranks[i];
        if (rank < 0 || rank >= size)
            return error_set(TUTTI_ERR_ARGUMENT,
                             "the %s has %d, which is not a rank of this team of %d", list, rank,
                             size);
        if (listed[rank])
            return error_set(TUTTI_ERR_ARGUMENT, "the %s has rank %d twice", list, rank);
        listed[rank] = true;
    }
    return TUTTI_OK;
}

static tutti_status_t check_list(const tutti_group_t *parent, const creation_args_t *args,
                                 bool lists_members)
{
    const char *list = lists_members ? "rank list" : "list to exclude";
    if (args->count < lists_members || args->count > parent->size)
        return error_set(TUTTI_ERR_ARGUMENT, "the %s has %d ranks, and the team has %d", list,
                         args->count, parent->size);
    if (args->count && !args->ranks)
        return error_set(TUTTI_ERR_ARGUMENT, "the %s is NULL", list);
    bool *listed = calloc((size_t)parent->size, sizeof(bool));
    if (!listed)
        return error_no_memory();
    tutti_status_t status = check_each_rank(args, list, parent->size, listed);
    if (status == TUTTI_OK && lists_members && !listed[parent->rank])
        status =
            error_set(TUTTI_ERR_ARGUMENT, "the %s lacks the caller, rank %d; only members call",
                      list, parent->rank);
    free(listed);
    return status;
}

static tutti_status_t attach(tutti_request_t *request, const creation_args_t *args)
{
    if (args->least < 0 || args->most < args->least)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "least is %d and most is %d, but 0 <= least <= most must hold",
                         args->least, args->most);
    tutti_status_t status = check_list(&request->team->group, args,
                                       args->origin == FROM_LIST || args->origin == FOR_LIBRARY);
    return status == TUTTI_OK ? creation_attach(request, args) : status;
}

static tutti_status_t check_how(const tutti_call_t *how, tutti_team_t *const *result)
{
    if (!result)
        return error_set(TUTTI_ERR_ARGUMENT, "the place for the new team is NULL");
    if (how->flags & (TUTTI_PERSISTENT | TUTTI_ENQUEUE) || how->patience > 0)
        return error_set(TUTTI_ERR_ARGUMENT,
                         "making a team cannot be persistent or enqueued, or have patience");
    return TUTTI_OK;
}

static tutti_status_t submit(const char *function, tutti_team_t *parent, creation_args_t args,
                             const tutti_call_t *given)
{
    SET_CALLER_ASIDE();
    tutti_call_t how;
    tutti_request_t local;
    tutti_request_t *request;
    if (args.result)
        *args.result = NULL;
    tutti_status_t status = request_prepare(parent, given, &how, &local, &request);
    if (status != TUTTI_OK)
        return error_within(function, status);
    args.name = how.label;
    args.is_unique = how.flags & TUTTI_UNIQUE_LABEL;
    if ((status = check_how(&how, args.result)) == TUTTI_OK &&
        (status = attach(request, &args)) == TUTTI_OK)
        return request_submit_creation(request, &how);
    request_discard(request);
    return error_within(function, status);
}

tutti_status_t tutti_team_split(tutti_team_t *parent, int color, int key, tutti_team_t **team,
                                const tutti_call_t *how)
{
    return submit(__func__, parent,
                  (creation_args_t){FROM_SPLIT, .color = color, .key = key, .result = team}, how);
}

tutti_status_t tutti_team_create(tutti_team_t *parent, const int *ranks, int size,
                                 tutti_team_t **team, const tutti_call_t *how)
{
    return submit(__func__, parent, (creation_args_t){FROM_LIST, ranks, size, .result = team}, how);
}

tutti_status_t tutti_team_shrink(tutti_team_t *old, const int *exclude, int count,
                                 tutti_team_t **team, const tutti_call_t *how)
{
    return submit(__func__, old, (creation_args_t){FROM_SHRINK, exclude, count, .result = team},
                  how);
}

tutti_status_t tutti_team_grow(tutti_team_t *team, int least, int most, tutti_team_t **grown,
                               const tutti_call_t *how)
{
    return submit(__func__, team,
                  (creation_args_t){FROM_GROW, .least = least, .most = most, .result = grown}, how);
}

tutti_status_t sub_team_create(tutti_team_t *parent, int barred_lib, const int *ranks, int size,
                               tutti_team_t **team, tutti_request_t **result)
{
    tutti_request_t *request = request_new_internal(parent, NULL);
    if (!request)
        return error_no_memory();
    tutti_status_t status =
        attach(request, &(creation_args_t){FOR_LIBRARY, ranks, size, .barred_lib = barred_lib,
                                           .result = team});
    if (status != TUTTI_OK) {
        request_release(request);
        return status;
    }
    request_post(*result = request);
    return TUTTI_OK;
}
