/* The ranks of a task talk by nested calls on host memory, on a sub-team of them all. */
#include <stdlib.h>

#include "team_lib/cuda/cuda.h"

void *cuda_team_clone(void *job, const void *team, const tutti_group_t *group)
{
    (void)job;
    const cuda_team_t *original = team;
    cuda_team_t *clone = malloc(sizeof(*clone));
    if (clone)
        *clone = (cuda_team_t){.group = group,
                               .subgroups = {cuda_services, group, .barred = {[FLAT] = "cuda"}},
                               .placement = original->placement};
    return clone;
}

tutti_status_t task_make_host_team(cuda_task_t *task)
{
    return subgroups_make(&task->team->subgroups, NULL, (bool[SUBGROUPS]){[FLAT] = true});
}

tutti_status_t task_call_on_host(cuda_task_t *task, const tutti_args_t *args,
                                 tutti_request_t **request)
{
    ASSERT(!*request);
    return cuda_services->nested(task->team->subgroups.teams[FLAT], task->core, args, request);
}
