/* A loop within a schedule: the same few stages for each fragment of a call. */
#include "team_lib/cuda/cuda.h"

tutti_status_t rounds_advance(cuda_task_t *task, round_stage_t *const *stages, size_t count)
{
    for (; task->now.turn < task->fragments.count * count; task->now.turn++) {
        tutti_status_t status = subgroups_settle(cuda_services, &task->now.nested);
        if (status == TUTTI_OK)
            status = stages[task->now.turn % count](task, task->now.turn / count);
        if (status != TUTTI_OK)
            return status;
        task->core->progressed = true;
    }
    return TUTTI_OK;
}
