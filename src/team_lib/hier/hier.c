/* The library's table. Making a team costs it no message: sub-teams wait for the first call. */
#include "team_lib/hier/hier.h"

#include <stdlib.h>

#include "utils/text.h"

const tutti_services_t *hier_services;

static bool decline(tutti_reason_t *reason, const char *why)
{
    text_format(reason->text, sizeof(reason->text), "%s", why);
    return false;
}

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    hier_services = services;
    return true;
}

static bool job_open(const tutti_job_t *job, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    (void)job, (void)address;
    return (*state = calloc(1, sizeof(hier_job_t))) != NULL || decline(reason, "out of memory");
}

static void job_close(void *state)
{
    scratch_free(&((hier_job_t *)state)->spare);
    free(state);
}

static void team_close(void *state, bool declined)
{
    (void)declined;
    free(((hier_team_t *)state)->layout.starts);
    free(state);
}

static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    (void)info;
    layout_t layout;
    bool made = layout_make(&layout, group, false);
    bool flat = made && (layout.domains == 1 || layout.domains == group->size);
    hier_team_t *team = *result = made && !flat ? calloc(1, sizeof(*team)) : NULL;
    if (!team) {
        free(layout.starts);
        return decline(reason, flat ? "the team has only one level" : "out of memory");
    }
    *team = (hier_team_t){state, group, .layout = layout,
                          .subgroups = {hier_services, group, .barred = {NULL, "hier", "hier"}}};
    hier_services->log(group->job, TUTTI_LOG_DEBUG, "hier cuts %d ranks into %d %s", group->size,
                       layout.domains, layout.boundary);
    return true;
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    hier_team_t *team = state;
    candidates_t *candidates = &team->job->candidates[team->group->one_host];
    (void)infos;
    if (!candidates_make(candidates, team->group, &team->layout))
        return TUTTI_ERR_NO_MEMORY;
    for (int i = 0; i < candidates->count; i++)
        hier_services->add_candidate(team->group, &candidates->list[i]);
    return TUTTI_OK;
}

const tutti_team_lib_t hier_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "hier",
    .summary = "the other libraries in levels: caches, NUMA nodes, packages, hosts",
    .algorithms = hierarchy_algorithms,
    .makes_sub_teams = true,
    .load = load,
    .job_open = job_open,
    .job_close = job_close,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .tasks = {.post = pipeline_start, .progress = pipeline_test, .cancel = pipeline_cancel},
};
