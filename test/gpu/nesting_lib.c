/* A plug-in that passes each allreduce of CUDA memory on to a sub-team of all its ranks. */
#include <stdio.h>
#include <stdlib.h>

#include "tutti_team_lib.h"

typedef struct {
    tutti_team_t *sub_team;
    tutti_request_t *request; /* that makes the sub-team, or the nested call */
    const tutti_group_t *group;
    int ranks[];
} team_t;

static const tutti_services_t *core;

static bool load(const tutti_services_t *services, tutti_reason_t *reason)
{
    (void)reason;
    core = services;
    return true;
}

static bool team_open(void *job, const tutti_group_t *group, void **state, tutti_team_info_t *info,
                      tutti_reason_t *reason)
{
    (void)job, (void)info;
    team_t *team = NULL;
    if (!group->is_sub_team)
        team = calloc(1, sizeof(*team) + (size_t)group->size * sizeof(int));
    if (!team) {
        snprintf(reason->text, sizeof(reason->text), "a sub-team, or out of memory");
        return false;
    }
    team->group = group;
    for (int rank = 0; rank < group->size; rank++)
        team->ranks[rank] = rank;
    *state = team;
    return true;
}

static tutti_status_t team_connect(void *state, const tutti_team_info_t *infos)
{
    const team_t *team = state;
    (void)infos;
    core->add_candidate(team->group, &(tutti_candidate_t){TUTTI_ALLREDUCE, TUTTI_MEMORY_CUDA,
                                                          .last_byte = SIZE_MAX, .score = 100});
    return TUTTI_OK;
}

static void team_close(void *state, bool declined)
{
    (void)declined;
    free(state);
}

static tutti_status_t await_request(team_t *team)
{
    tutti_status_t status = team->request ? core->finish(team->request) : TUTTI_OK;
    if (status != TUTTI_IN_PROGRESS)
        team->request = NULL;
    return status;
}

/* The task's `state` is set once its nested call has been posted. */
static tutti_status_t progress(tutti_task_t *task)
{
    team_t *team = task->team;
    tutti_status_t status = await_request(team);
    if (status != TUTTI_OK || task->state)
        return status;
    task->state = team;
    task->progressed = true;
    status = core->nested(team->sub_team, task, task->args, &team->request);
    return status == TUTTI_OK ? TUTTI_IN_PROGRESS : status;
}

static tutti_status_t post(tutti_task_t *task)
{
    team_t *team = task->team;
    tutti_status_t status = TUTTI_OK;
    task->state = NULL;
    if (!team->sub_team)
        status = core->sub_team(team->group, "nesting", team->ranks, team->group->size,
                                &team->sub_team, &team->request);
    return status == TUTTI_OK ? progress(task) : status;
}

static void cancel(tutti_task_t *task)
{
    await_request(task->team);
}

const tutti_team_lib_t tutti_team_lib = {
    .abi = TUTTI_TEAM_LIB_ABI,
    .name = "nesting",
    .summary = "nests calls on CUDA memory, for a test",
    .algorithms = (const tutti_algorithm_t[]){{"pass_on", TUTTI_BIT(TUTTI_ALLREDUCE)}, {0}},
    .makes_sub_teams = true,
    .load = load,
    .team_open = team_open,
    .team_connect = team_connect,
    .team_close = team_close,
    .tasks = {.post = post, .progress = progress, .cancel = cancel},
};
