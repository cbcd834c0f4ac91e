/* The algorithms `staged` and `compressed`, which work for any placement: each rank's fragments
 * pass through pinned memory and a nested call on the host. The kernel of step t packs fragment t
 * and unpacks fragment t - 2, while the host's call works on fragment t - 1. */
#include "team_lib/cuda/cuda.h"

/* All steps of an enqueued call must fit the stream's queue, so a large call has larger fragments
 * rather than more than about this many. */
enum { USUAL_MAX_FRAGMENTS = 64 };
#define MIN_FRAGMENT_BYTES (4 * MIB)
#define MAX_FRAGMENT_BYTES (64 * MIB)

/* The steps from packing a fragment to unpacking it. A lone fragment overlaps with nothing. */
static size_t lag_of(const cuda_task_t *task)
{
    return task->fragments.count > 1 ? PIPELINE_SLOTS - 1 : 1;
}

static size_t steps_of(const cuda_task_t *task)
{
    return task->fragments.count + lag_of(task);
}

static const char *prepare(cuda_task_t *task)
{
    size_t wanted = max_size(task->args->bytes / USUAL_MAX_FRAGMENTS, MIN_FRAGMENT_BYTES);
    fragment_cut(task, min_size(wanted, MAX_FRAGMENT_BYTES));
    stream_order_declare(task, steps_of(task), fragment_table_bytes(task));
    size_t area = fragment_area_bytes(task);
    task->order.launch.blocks = table_blocks(area, BUS_BLOCKS);
    const char *problem = scratch_reserve(
        task, SCRATCH_PINNED, min_size(task->fragments.count, PIPELINE_SLOTS) * 2 * area);
    if (problem)
        return problem;
    return scratch_allocate_on_host(
        task, PIPELINE_SLOTS * fragment_array_words(task) * sizeof(size_t), 0);
}

static fragment_t in_its_slot(const cuda_task_t *task, size_t number)
{
    size_t slot = number % PIPELINE_SLOTS;
    char *areas = task->scratch[SCRATCH_PINNED]->base + slot * 2 * fragment_area_bytes(task);
    size_t *arrays = (size_t *)task->memory + slot * fragment_array_words(task);
    return fragment_at(task, number, areas, arrays);
}

/* The first turn of a step: posts the call on the fragment that the step before has packed. */
static tutti_status_t post_on_host(cuda_task_t *task, size_t step)
{
    if (step == 0 || step > task->fragments.count)
        return TUTTI_OK;
    const collective_traits_t *traits = traits_of(task->args);
    int rank = task->group->rank;
    fragment_t fragment = in_its_slot(task, step - 1);
    tutti_args_t call = fragment_call(task, &fragment);
    if (task->core->algorithm == CUDA_COMPRESSED)
        call.compression = task->args->compression;
    if (!collective_uses(traits->src_users, rank, call.root))
        call.src.base = NULL;
    if (!collective_uses(traits->dst_users, rank, call.root))
        call.dst.base = NULL;
    return task_call_on_host(task, &call, &task->now.fragment_calls[(step - 1) % PIPELINE_SLOTS]);
}

/* The second turn: launches the step, once the call on the fragment to unpack has ended. */
static tutti_status_t launch_step(cuda_task_t *task, size_t step)
{
    size_t lag = lag_of(task);
    if (step >= lag) {
        tutti_status_t status = subgroups_settle(
            cuda_services, &task->now.fragment_calls[(step - lag) % PIPELINE_SLOTS]);
        if (status != TUTTI_OK)
            return status;
    }
    table_builder_t *table = stream_order_begin_step(task);
    if (step < task->fragments.count) {
        fragment_t fragment = in_its_slot(task, step);
        fragment_pack(table, task, &fragment);
    }
    if (step >= lag) {
        fragment_t fragment = in_its_slot(task, step - lag);
        fragment_unpack(table, task, &fragment);
    }
    return stream_order_take_step(task);
}

static tutti_status_t advance(cuda_task_t *task)
{
    for (; task->now.turn < 2 * steps_of(task); task->now.turn++) {
        size_t step = task->now.turn / 2;
        tutti_status_t status = stream_order_await(task);
        if (status != TUTTI_OK)
            return status;
        task->core->awaits_stream = false;
        if (task->now.turn % 2 == 0)
            status = post_on_host(task, step);
        else
            status = launch_step(task, step);
        if (status != TUTTI_OK)
            return status;
        task->core->progressed = true;
    }
    return TUTTI_OK;
}

const schedule_t staged_schedule = {prepare, {task_make_host_team, advance, stream_order_finish}};
