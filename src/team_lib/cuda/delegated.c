/* Runs a plan or the hierarchy in the order of the caller's stream. Those give their work to the
 * executor table piece by piece, as messages arrive, so they need a stream that takes work at any
 * time: one of the library's, or behind gates a relay, which is then the task's one step. */
#include "team_lib/cuda/cuda.h"

/* A relay holds its blocks for the whole call. This many are still faster than any network. */
enum { RELAY_BLOCKS = 16 };

/* The longest work item, of a nested `leader`, has a source, a scale and an output for each rank.
 */
enum { WORDS_PER_RANK = 3 };

/* A plan's scratch and the hierarchy's are a few copies of the data, in accumulators up to four
 * times as wide. Both go in fragments once that would exceed 16 MiB. */
enum { SCRATCH_PER_BYTE = 32 };
#define MIN_SCRATCH_BYTES MIB
#define MAX_SCRATCH_BYTES (32 * MIB)

/* Plans and the hierarchy take their scratch as they run, when the caller may be in cudaFree,
 * waiting for them. */
static const char *reserve_scratch(const cuda_task_t *task)
{
    size_t data = max_size(task->args->bytes, max_size(task->src.bytes, task->dst.bytes));
    size_t bytes = min_size(MIN_SCRATCH_BYTES + SCRATCH_PER_BYTE * data, MAX_SCRATCH_BYTES);
    const char *problem = pool_reserve(POOL_PINNED, bytes);
    return problem ? problem : pool_reserve(task->device, bytes);
}

static const char *prepare(cuda_task_t *task)
{
    /* Without gates the task declares no steps, and yet the executor launches the kernel for it. */
    if (task->order.mode != ORDER_BY_GATES)
        return cuda_problem(cuda_load_kernel());
    const char *problem = reserve_scratch(task);
    if (!problem)
        problem = relay_create(WORDS_PER_RANK * (size_t)task->group->size, &task->relay);
    if (problem)
        return problem;
    stream_order_declare(task, 1, relay_table_bytes(task->relay));
    task->order.launch.blocks = table_blocks(task->args->bytes, RELAY_BLOCKS);
    return NULL;
}

static tutti_status_t begin(cuda_task_t *task)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK || !task->relay)
        return status;
    relay_begin(task->relay, stream_order_begin_step(task));
    return stream_order_take_step(task);
}

static tutti_status_t await_relay(cuda_task_t *task)
{
    return !task->relay || relay_is_idle(task->relay) ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

static tutti_status_t delegate(cuda_task_t *task)
{
    cudaStream_t stream = task->relay ? relay_as_stream(task->relay) : NULL;
    const char *problem = stream ? NULL : stream_order_stream(task, &stream);
    if (problem)
        return task_check(task, "make a stream", problem);
    task->core->awaits_stream = false;
    return cuda_services->delegate_on_stream(task->core, stream, &task->now.nested);
}

static tutti_status_t end(cuda_task_t *task)
{
    if (task->relay)
        relay_end(task->relay);
    return TUTTI_OK;
}

const schedule_t delegated_schedule = {
    prepare, {begin, await_relay, delegate, await_relay, end, stream_order_finish}};
