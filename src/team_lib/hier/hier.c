/* The library's table. Making a team costs it no message: sub-teams wait for the first call. */
#include "team_lib/hier/hier.h"

#include <stdlib.h>

#include "utils/reason.h"

typedef struct {
    hier_pool_t *pool;
    hier_candidates_t *candidates;
} hier_job_t;

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    hier_services = services;
    return true;
}

static void job_close(void *state)
{
    hier_job_t *job = state;
    if (job->pool)
        pool_free(job->pool);
    free(job->candidates);
    free(job);
}

static bool job_open(const tutti_job_t *description, void **state, struct iovec *address,
                     tutti_reason_t *reason)
{
    (void)description, (void)address;
    hier_job_t *job = malloc(sizeof(*job));
    if (!job)
        return DECLINE(reason, "out of memory");
    *job = (hier_job_t){pool_new(), candidates_new()};
    if (!job->pool || !job->candidates) {
        job_close(job);
        return DECLINE(reason, "out of memory");
    }
    *state = job;
    return true;
}

static bool team_open(void *state, const tutti_group_t *group, void **result,
                      tutti_team_info_t *info, tutti_reason_t *reason)
{
    (void)info;
    const hier_job_t *job = state;
    layout_t layout;
    if (!layout_make(&layout, group))
        return DECLINE(reason, "out of memory");
    bool flat = layout.domains == 1 || layout.domains == group->size;
    hier_team_t *team = flat ? NULL : malloc(sizeof(*team));
    if (!team) {
        free(layout.starts);
        return DECLINE(reason, "%s", flat ? "the team has only one level" : "out of memory");
    }
    *team = (hier_team_t){
        .pool = job->pool,
        .candidates = job->candidates,
        .group = group,
        .layout = layout,
        .subgroups = {hier_services, group,
                      .barred = {[ACROSS] = "hier", [ACROSS_SECOND] = "hier", [FLAT] = "hier"}}};
    hier_services->log(group->job, TUTTI_LOG_DEBUG, "hier cuts %d ranks into %d %s", group->size,
                       layout.domains, layout.boundary);
    *result = team;
    return true;
}

static tutti_status_t team_connect(void *team, const tutti_team_info_t *infos)
{
    (void)infos;
    return candidates_add(team) ? TUTTI_OK : TUTTI_ERR_NO_MEMORY;
}

static void *team_clone(void *state, const void *team, const tutti_group_t *group)
{
    (void)team;
    void *clone = NULL;
    tutti_reason_t reason;
    return team_open(state, group, &clone, NULL, &reason) ? clone : NULL;
}

static void team_close(void *state, bool declined)
{
    (void)declined;
    hier_team_t *team = state;
    free(team->layout.starts);
    free(team);
}

const tutti_team_lib_t hier_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "hier",
    .summary = "the other libraries in levels: caches, NUMA nodes, packages, hosts",
    .algorithms = hierarchy_algorithms,
    .makes_sub_teams = true,
    .uses_executor = true,
    .small_slots = TUTTI_MAX_SLOTS - TUTTI_LARGE_SLOTS,
    .load = load,
    .job_open = job_open,
    .job_close = job_close,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_clone = team_clone,
    .team_close = team_close,
    .tasks = {.init = pipeline_init,
              .post = pipeline_progress,
              .progress = pipeline_progress,
              .cancel = pipeline_cancel,
              .finalize = pipeline_finalize},
};
