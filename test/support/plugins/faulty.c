/* A team library whose broadcast moves nothing. With -DABI=N it claims that ABI number, and with
 * -DSCORE=N that score. */
#include <tutti_team_lib.h>

#ifndef ABI
#define ABI TUTTI_TEAM_LIB_ABI
#endif
#ifndef SCORE
#define SCORE 1000
#endif

static const tutti_services_t *core;

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    core = services;
    return true;
}

static bool team_open(void *state, const tutti_group_t *group, void **team, tutti_team_info_t *info,
                      tutti_reason_t *reason)
{
    (void)state, (void)info, (void)reason;
    *team = (void *)group;
    return true;
}

static tutti_status_t team_connect(void *group, const tutti_team_info_t *infos)
{
    (void)infos;
    core->add_candidate(group, &(tutti_candidate_t){TUTTI_BROADCAST, TUTTI_MEMORY_HOST,
                                                    .last_byte = SIZE_MAX, .score = SCORE});
    return TUTTI_OK;
}

static tutti_status_t post(tutti_task_t *task)
{
    (void)task;
    return TUTTI_OK;
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = ABI,
    .name = "faulty",
    .algorithms = (const tutti_algorithm_t[]){{"nothing", TUTTI_BIT(TUTTI_BROADCAST)}, {0}},
    .load = load,
    .team_open = team_open,
    .team_connect = team_connect,
    .tasks = {.post = post, .progress = post},
};
