/* The way between hosts, and between GPUs that cannot reach each other: fragments pass through
 * pinned memory and a nested call on the host. The kernel of step t packs fragment t and unpacks
 * fragment t - 2, while the host's call works on fragment t - 1. */
#include "team_lib/cuda/cuda.h"

/* All steps of an enqueued call must fit the stream's queue, so a large call has larger fragments
 * rather than more than about this many. */
enum { USUAL_MAX_FRAGMENTS = 64 };
#define MIN_FRAGMENT_BYTES (4 * MIB)

/* The steps from packing a fragment to unpacking it. A lone fragment overlaps with nothing. */
static size_t lag_of(const cuda_task_t *task)
{
    return task->fragments.count > 1 ? PIPELINE_SLOTS - 1 : 1;
}

static size_t steps_of(const cuda_task_t *task)
{
    return task->fragments.count + lag_of(task);
}

const char *pipeline_prepare(cuda_task_t *task)
{
    size_t wanted = max_size(task->args->bytes / USUAL_MAX_FRAGMENTS, MIN_FRAGMENT_BYTES);
    fragment_cut(task, min_size(wanted, MAX_FRAGMENT_BYTES));
    stream_order_declare(task, steps_of(task), fragment_table_bytes(task));
    size_t area = fragment_area_bytes(task);
    /* The bus is the limit, and a few blocks fill it. */
    task->order.launch.blocks = table_blocks(area, CUDA_MAX_FLAG_BLOCKS);
    return scratch_reserve(task, SCRATCH_PINNED,
                           min_size(task->fragments.count, PIPELINE_SLOTS) * 2 * area);
}

size_t pipeline_array_bytes(const cuda_task_t *task)
{
    return PIPELINE_SLOTS * fragment_array_words(task) * sizeof(size_t);
}

static fragment_t in_its_slot(const cuda_task_t *task, size_t number, size_t *arrays)
{
    size_t slot = number % PIPELINE_SLOTS;
    char *areas = task->scratch[SCRATCH_PINNED]->base + slot * 2 * fragment_area_bytes(task);
    return fragment_at(task, number, areas, arrays + slot * fragment_array_words(task));
}

/* The first turn of a step: posts the call on the fragment that the step before has packed. */
static tutti_status_t post_on_host(cuda_task_t *task, size_t step, size_t *arrays)
{
    if (step == 0 || step > task->fragments.count)
        return TUTTI_OK;
    const collective_traits_t *traits = traits_of(task->args);
    bool by_leaders = task->core->algorithm == CUDA_LEADERS;
    int rank = by_leaders ? task->team->layout.own : task->group->rank;
    fragment_t fragment = in_its_slot(task, step - 1, arrays);
    tutti_args_t call = fragment_call(task, &fragment);
    if (!collective_uses(traits->src_users, rank, call.root))
        call.src.base = NULL;
    if (!collective_uses(traits->dst_users, rank, call.root))
        call.dst.base = NULL;
    tutti_request_t **request = &task->now.fragment_calls[(step - 1) % PIPELINE_SLOTS];
    ASSERT(!*request);
    return cuda_services->nested(task->team->subgroups.teams[by_leaders ? ACROSS : FLAT],
                                 task->core, &call, request);
}

/* The second turn: launches the step, once the call on the fragment to unpack has ended. */
static tutti_status_t launch_step(cuda_task_t *task, size_t step, const buffers_t *all,
                                  size_t *arrays)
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
        fragment_t fragment = in_its_slot(task, step, arrays);
        fragment_pack(table, task, &fragment, all);
    }
    if (step >= lag) {
        fragment_t fragment = in_its_slot(task, step - lag, arrays);
        fragment_unpack(table, task, &fragment, all);
    }
    return stream_order_take_step(task);
}

tutti_status_t pipeline_advance(cuda_task_t *task, const buffers_t *all, size_t *arrays)
{
    for (; task->now.turn < 2 * steps_of(task); task->now.turn++) {
        size_t step = task->now.turn / 2;
        tutti_status_t status = stream_order_await(task);
        if (status != TUTTI_OK)
            return status;
        task->core->awaits_stream = false;
        if (task->now.turn % 2 == 0)
            status = post_on_host(task, step, arrays);
        else
            status = launch_step(task, step, all, arrays);
        if (status != TUTTI_OK)
            return status;
        task->core->progressed = true;
    }
    return TUTTI_OK;
}

/* ---- The algorithm `staged`, in which each rank runs a pipeline of its own ---- */

static const char *prepare(cuda_task_t *task)
{
    const char *problem = pipeline_prepare(task);
    if (problem)
        return problem;
    return scratch_allocate_on_host(task, pipeline_array_bytes(task), 0);
}

static tutti_status_t make_sub_team(cuda_task_t *task)
{
    return subgroups_make(&task->team->subgroups, &task->team->layout,
                          (bool[SUBGROUPS]){[FLAT] = true});
}

static tutti_status_t advance(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    bool broadcasts = args->collective == TUTTI_BROADCAST;
    bool is_root = task->group->rank == args->root;
    char *src = broadcasts && !is_root ? NULL : args->src.base;
    char *dst = broadcasts && is_root ? NULL : args->dst.base;
    void *output = NULL;
    buffers_t own = {.count = 1, .src = &src, .dst = &dst, .outputs = &output};
    return pipeline_advance(task, &own, (size_t *)task->memory);
}

const schedule_t staged_schedule = {prepare, {make_sub_team, advance, stream_order_finish}};
