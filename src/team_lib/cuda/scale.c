/* Fetches a scale that lies on the device. One step copies it to pinned memory, in the order of the
 * caller's stream, and the core then gives it to the task as if it had come from the host. */
#include "team_lib/cuda/cuda.h"
#include "utils/types.h"

enum { TURN_COPY, TURN_READ, TURNS };

void scale_prepare(cuda_task_t *task)
{
    if (task->args->device_scale)
        stream_order_declare(task, 1, table_bytes(1, 2));
}

static tutti_status_t copy_to_host(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    table_copy(stream_order_begin_step(task), stream_order_pinned_element(&task->order),
               args->device_scale, type_infos[type_of_real_part(args->type)].size);
    return stream_order_take_step(task);
}

tutti_status_t scale_fetch(cuda_task_t *task)
{
    for (; task->args->device_scale && task->now.scale_turn < TURNS; task->now.scale_turn++) {
        tutti_status_t status = stream_order_await(task);
        if (status == TUTTI_OK && task->now.scale_turn == TURN_COPY)
            status = copy_to_host(task);
        else if (status == TUTTI_OK)
            cuda_services->set_scale(task->core, stream_order_pinned_element(&task->order));
        if (status != TUTTI_OK)
            return status;
        task->core->progressed = true;
    }
    return TUTTI_OK;
}
