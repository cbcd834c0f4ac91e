/* When and where a task's steps are launched. stream_order_mode_t has the three ways.
 *
 * The gate protocol runs between the caller's stream and the host, through words in pinned memory.
 * A task of n steps has n + 1 gates, and the caller's thread enqueues all of this at once:
 *
 *   for k in 1..n:   arrived = k;      wait until opened >= k;      the kernel of step k
 *   and then:        arrived = n + 1;  wait until opened >= n + 1;  idle = 1
 *
 * So the stream is in one of these states:
 *
 *   arrived == 0       before the task, in the caller's earlier work
 *   arrived > opened   waiting at gate `arrived`; all that stands before that gate is done
 *   arrived <= opened  running, up to gate `opened` + 1
 *   idle               past the task, whose gates and tables may be used again
 *
 * The host fills in the table of step k and then opens gate k. It opens the last gate when the
 * call's result is complete and no peer reads its input any more. A graph ends by clearing
 * `arrived` and `opened` in place of setting `idle`, so the host knows a new replay by the stream's
 * waiting at gate 1. So that the host need not look at every captured task, a graph's arrival at
 * gate 1 is followed by a store to the task's mailbox.
 *
 * Invariants:
 * - Only the stream writes `arrived`, and during a task only the host writes `opened`. Both grow.
 * - A task takes exactly the steps that it declared, since all are on the stream beforehand.
 * - The steps use STEP_TABLES tables in turn, and the host is never more steps than that ahead.
 * - After a failure the host sets `released`, and never clears it. That opens every gate, and the
 *   kernels behind them do nothing, so no stream waits for a task that has ended.
 *
 * Memory ordering: the host stores `opened` with release, after the table, and loads `arrived` with
 * acquire. CUDA puts a system-wide fence before the stream's stores, so `arrived` follows the
 * writes of the kernels before it. */
#include <pthread.h>
#include <string.h>

#include "team_lib/cuda/arena/arena.h"
#include "team_lib/cuda/cuda.h"

/* Four waves on 132 multiprocessors. With more, fetching the table costs each block too much. */
enum { MAX_BLOCKS = 1056 };

/* A batch is enqueued in three passes. A send's last gate waits for the receiver, so a send begins
 * before the batch's other calls and ends after them. */
enum { PASS_BEGIN_SENDS, PASS_OTHERS, PASS_END_SENDS };
_Static_assert((int)PASS_OTHERS == TUTTI_MAIN_PASS && PASS_END_SENDS == TUTTI_PASSES - 1,
               "the core makes as many passes");

struct gates {
    /* A gate reads these two as one 64-bit number, of which `released` is the upper half. */
    _Atomic uint32_t opened, released;
    _Alignas(CACHE_LINE) _Atomic uint32_t arrived;
    _Atomic uint32_t idle;
    uint64_t element;
};

static cuda_table_t *table_of(const stream_order_t *order, unsigned step)
{
    return (cuda_table_t *)((char *)(order->gates + 1) +
                            (size_t)(step % STEP_TABLES) * order->launch.table_bytes);
}

static const char *record_event(stream_order_t *order, cudaStream_t stream)
{
    order->event_is_pending = true;
    order->busy_stream = NULL;
    return cuda_executor.record(stream, (void **)&order->event);
}

/* ---- Opening and closing ---- */

void stream_order_declare(cuda_task_t *task, size_t steps, size_t table_capacity)
{
    stream_order_t *order = &task->order;
    ASSERT(!order->block);
    order->steps += (unsigned)steps;
    order->launch.table_bytes = (uint32_t)max_size(order->launch.table_bytes, table_capacity);
}

static void describe_launch(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    stream_order_t *order = &task->order;
    cuda_launch_t *launch = &order->launch;
    launch->device_table = order->block->device_copy->base;
    launch->type = args->type;
    launch->op = task->core->host_algorithm ? 0 : args->op;
    launch->final = order->mode != ORDER_BY_GATES;
    launch->released = (const uint32_t *)&order->gates->released;
    if (launch->blocks)
        return;
    size_t bytes =
        args->bytes ? max_size(args->bytes, task->src.bytes) : task->src.bytes + task->dst.bytes;
    launch->blocks = table_blocks(bytes / max_size(task->fragments.count, 1), MAX_BLOCKS);
}

/* Loading a kernel and making a stream can both wait for a peer's kernel or gate, so they are done
 * before any can be waiting for this rank. */
static const char *get_ready(cuda_task_t *task)
{
    cudaStream_t stream;
    if (task->order.mode == ORDER_BY_GATES)
        return arena_get_ready(task->device, &stream);
    const char *problem = task->order.steps > 0 ? cuda_problem(cuda_load_kernel()) : NULL;
    return problem ? problem : stream_order_stream(task, &stream);
}

/* With one hardware queue, a receive that waits on another stream keeps this stream from its gate,
 * and the peer may be waiting for this send in the same way. On an idle stream the input is ready,
 * unless the default stream, which a blocking one follows, is still writing it. */
static bool may_send_at_once(const cuda_task_t *task)
{
    const stream_order_t *order = &task->order;
    if (!order->is_send || order->steps > 0 || order->captured || task->group->job->gpu.queues != 1)
        return false;
    unsigned flags = 0;
    bool follows_no_other =
        !order->stream ||
        (cudaStreamGetFlags(order->stream, &flags) == cudaSuccess && flags & cudaStreamNonBlocking);
    return follows_no_other && cuda_queues.is_idle(order->stream);
}

const char *stream_order_open(cuda_task_t *task)
{
    stream_order_t *order = &task->order;
    size_t bytes = sizeof(gates_t) + (size_t)STEP_TABLES * order->launch.table_bytes;
    const char *problem = pool_take(POOL_PINNED, bytes, task_pool_source(task), &order->block);
    if (problem)
        return problem;
    order->gates = memset(order->block->base, 0, sizeof(gates_t));
    problem = pool_add_device_copy(order->block, task->device, task_pool_source(task));
    if (problem)
        return problem;
    describe_launch(task);
    if (order->mode == ORDER_BY_RELAY)
        return record_event(order, order->stream);
    problem = get_ready(task);
    if (problem)
        return problem;
    order->input_is_ready = order->mode == ORDER_BY_GATES && may_send_at_once(task);
    if (order->mode == ORDER_BY_HOST && !cuda_queues.is_idle(order->stream))
        return record_event(order, order->stream);
    return NULL;
}

void stream_order_close(stream_order_t *order, int device)
{
    /* A failed task's kernel may have yet to read `released`. Nothing sets `idle` without gates, so
     * the block is never used again. */
    if (order->block && order->gates->released && order->has_launched)
        order->block->idle = &order->gates->idle;
    if (order->event && !cuda_enter(device)) {
        cuda_executor.destroy_event(order->event);
        cuda_leave();
    }
    pool_give(order->block);
}

/* ---- The caller's stream ---- */

/* A team's collectives share its scratch, so one on another stream waits for the one before. */
static const char *follow_last_enqueued(cuda_task_t *task)
{
    const stream_order_t *order = &task->order;
    cuda_team_t *team = task->team;
    unsigned long long capture = 0;
    if (order->captured)
        cuda_capture_of(order->stream, &capture, NULL);
    bool must_wait = team->last_enqueued.event && team->last_enqueued.stream != order->stream &&
                     team->last_enqueued.capture == capture;
    team->last_enqueued.stream = order->stream;
    team->last_enqueued.capture = capture;
    if (!must_wait)
        return NULL;
    return cuda_problem(cudaStreamWaitEvent(order->stream, team->last_enqueued.event, 0));
}

static const char *become_last_enqueued(cuda_task_t *task)
{
    cuda_team_t *team = task->team;
    if (team->last_enqueued.device != task->device) { /* an event is good for one device */
        cuda_executor.destroy_event(team->last_enqueued.event);
        team->last_enqueued.event = NULL;
        team->last_enqueued.device = task->device;
    }
    return cuda_executor.record(task->order.stream, (void **)&team->last_enqueued.event);
}

static CUstreamBatchMemOpParams store(_Atomic uint32_t *word, uint32_t value)
{
    return (CUstreamBatchMemOpParams){
        .writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, (uintptr_t)word, .value = value}};
}

static CUstreamBatchMemOpParams wait_at_gate(const gates_t *gates, uint32_t gate)
{
    return (CUstreamBatchMemOpParams){.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_64,
                                                    (uintptr_t)&gates->opened, .value64 = gate,
                                                    .flags = CU_STREAM_WAIT_VALUE_GEQ}};
}

/* Returns how many operations it added: at most two. */
static unsigned add_arrival(const stream_order_t *order, uint32_t gate,
                            CUstreamBatchMemOpParams *operations)
{
    operations[0] = store(&order->gates->arrived, gate);
    if (!order->captured || gate > 1)
        return 1;
    operations[1] = store(order->mailbox, order->ticket);
    return 2;
}

static const char *enqueue_steps(const stream_order_t *order)
{
    for (unsigned step = 0; step < order->steps; step++) {
        CUstreamBatchMemOpParams gate[3];
        unsigned count = add_arrival(order, step + 1, gate);
        gate[count++] = wait_at_gate(order->gates, step + 1);
        cuda_launch_t launch = order->launch;
        launch.table = table_of(order, step);
        const char *problem = cuda_memory_operations(order->stream, gate, count);
        if (!problem)
            problem = cuda_problem(cuda_launch_kernel(&launch, order->stream));
        if (problem)
            return problem;
    }
    return NULL;
}

static const char *enqueue_last_gate(const stream_order_t *order, bool arrives, bool waits)
{
    gates_t *gates = order->gates;
    CUstreamBatchMemOpParams operations[5];
    unsigned count = arrives ? add_arrival(order, order->steps + 1, operations) : 0;
    if (waits)
        operations[count++] = wait_at_gate(gates, order->steps + 1);
    if (waits && order->captured) {
        /* In this order, so that the host never takes the old `arrived` for a new replay. */
        operations[count++] = store(&gates->arrived, 0);
        operations[count++] = store(&gates->opened, 0);
    } else if (waits) {
        operations[count++] = store(&gates->idle, true);
    }
    return cuda_memory_operations(order->stream, operations, count);
}

const char *stream_order_enqueue(cuda_task_t *task, int pass)
{
    stream_order_t *order = &task->order;
    ASSERT(order->mode == ORDER_BY_GATES);
    bool begins = pass == (order->is_send ? PASS_BEGIN_SENDS : PASS_OTHERS);
    bool ends = pass == (order->is_send ? PASS_END_SENDS : PASS_OTHERS);
    if (!begins && !ends)
        return NULL;
    order->block->idle = &order->gates->idle;
    const char *problem = order->shares_scratch ? follow_last_enqueued(task) : NULL;
    if (!problem && begins)
        problem = enqueue_steps(order);
    if (!problem)
        problem = enqueue_last_gate(order, begins, ends);
    if (!problem && order->shares_scratch)
        problem = become_last_enqueued(task);
    return problem;
}

/* ---- The library's streams ---- */

/* A team's collectives have a stream of their own, and all other calls share one. */
const char *stream_order_stream(cuda_task_t *task, cudaStream_t *stream)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static cudaStream_t for_copies[CUDA_MAX_DEVICES][2];
    const stream_order_t *order = &task->order;
    ASSERT(order->mode != ORDER_BY_GATES);
    if (order->mode == ORDER_BY_RELAY) {
        *stream = order->stream;
        return NULL;
    }
    bool high_priority = task->core->high_priority;
    pthread_mutex_lock(&lock);
    cudaStream_t *streams =
        order->shares_scratch ? task->team->streams[task->device] : for_copies[task->device];
    const char *problem = streams[high_priority]
                              ? NULL
                              : cuda_queues.create(high_priority, (void **)&streams[high_priority]);
    *stream = streams[high_priority];
    pthread_mutex_unlock(&lock);
    return problem;
}

/* ---- The host's side ---- */

static void open_gate(const stream_order_t *order, unsigned gate)
{
    atomic_store_explicit(&order->gates->opened, gate, memory_order_release);
}

static tutti_status_t await_next_gate(const stream_order_t *order)
{
    uint32_t arrived = atomic_load_explicit(&order->gates->arrived, memory_order_acquire);
    return arrived > order->steps_taken ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

static tutti_status_t await_work(cuda_task_t *task)
{
    stream_order_t *order = &task->order;
    ASSERT(!order->event_is_pending || !order->busy_stream);
    bool is_done = true;
    const char *problem = NULL;
    if (order->busy_stream)
        problem = cuda_query_stream(order->busy_stream, &is_done);
    else if (order->event_is_pending)
        problem = cuda_executor.query(order->event, &is_done);
    if (problem)
        return task_check(task, "run the stream's work", problem);
    if (!is_done)
        return TUTTI_IN_PROGRESS;
    order->event_is_pending = false;
    order->busy_stream = NULL;
    return TUTTI_OK;
}

/* A team's collectives take turns on its stream. */
static bool has_stream_to_itself(const stream_order_t *order)
{
    return order->mode == ORDER_BY_HOST && order->shares_scratch;
}

static void note_busy_stream(stream_order_t *order, cudaStream_t stream)
{
    order->event_is_pending = false;
    order->busy_stream = stream;
}

tutti_status_t stream_order_await(cuda_task_t *task)
{
    if (task->order.input_is_ready)
        return TUTTI_OK;
    return task->order.mode == ORDER_BY_GATES ? await_next_gate(&task->order) : await_work(task);
}

/* A process that waits on the host leaves a shared GPU idle, and loses it to another. But a stream
 * that waits on the device could hold up a peer that is a thread. */
tutti_status_t stream_order_follow(cuda_task_t *task)
{
    stream_order_t *order = &task->order;
    ASSERT(order->steps_taken == 0 || !order->event_is_pending);
    if (!order->event_is_pending || !has_stream_to_itself(order) ||
        task->team->placement.has_threads)
        return stream_order_await(task);
    cudaStream_t stream;
    const char *problem = stream_order_stream(task, &stream);
    if (!problem)
        problem = cuda_problem(cudaStreamWaitEvent(stream, order->event, 0));
    note_busy_stream(order, stream);
    order->launch.final = false; /* the call may yet fail, and then its kernel must do nothing */
    return task_check(task, "follow the caller's stream", problem);
}

tutti_status_t stream_order_record(cuda_task_t *task)
{
    cudaStream_t stream;
    const char *problem = stream_order_stream(task, &stream);
    if (!problem)
        problem = record_event(&task->order, stream);
    return task_check(task, "record an event", problem);
}

table_builder_t *stream_order_begin_step(cuda_task_t *task)
{
    stream_order_t *order = &task->order;
    ASSERT(order->steps_taken < order->steps);
    /* The step that had this table before is done. */
    ASSERT(order->mode != ORDER_BY_GATES || order->steps_taken < STEP_TABLES ||
           order->gates->arrived > order->steps_taken - STEP_TABLES + 1);
    order->builder = table_begin(table_of(order, order->steps_taken), order->launch.table_bytes);
    return &order->builder;
}

void *stream_order_pinned_element(const stream_order_t *order)
{
    return &order->gates->element;
}

static const char *launch_step(stream_order_t *order, cudaStream_t stream)
{
    cuda_launch_t *launch = &order->launch;
    launch->table = order->builder.table;
    if (order->mode == ORDER_BY_RELAY)
        return relay_post(relay_of_stream(stream), launch->type, launch->op, launch->table);
    order->has_launched = true;
    cudaError_t error = cuda_launch_kernel(launch, stream);
    launch->final = true;
    return cuda_problem(error);
}

tutti_status_t stream_order_take_step(cuda_task_t *task)
{
    stream_order_t *order = &task->order;
    const cuda_table_t *table = order->builder.table;
    ASSERT(table == table_of(order, order->steps_taken));
    if (order->mode == ORDER_BY_GATES) {
        open_gate(order, ++order->steps_taken);
        return TUTTI_OK;
    }
    cudaStream_t stream;
    const char *problem = stream_order_stream(task, &stream);
    if (problem)
        return task_check(task, "launch its kernel", problem);
    order->steps_taken++;
    if (table->item_count == 0)
        return TUTTI_OK;
    problem = launch_step(order, stream);
    if (problem)
        return task_check(task, "launch its kernel", problem);
    if (!has_stream_to_itself(order))
        return stream_order_record(task);
    note_busy_stream(order, stream);
    return TUTTI_OK;
}

tutti_status_t stream_order_finish(cuda_task_t *task)
{
    const stream_order_t *order = &task->order;
    ASSERT(order->steps_taken == order->steps);
    if (order->mode != ORDER_BY_GATES)
        return await_work(task);
    tutti_status_t status = await_next_gate(order);
    if (status == TUTTI_OK)
        open_gate(order, order->steps + 1);
    return status;
}

bool stream_order_is_replayed(const stream_order_t *order)
{
    ASSERT(order->captured);
    return atomic_load_explicit(&order->gates->opened, memory_order_acquire) == 0 &&
           atomic_load_explicit(&order->gates->arrived, memory_order_acquire) == 1;
}

void stream_order_release(stream_order_t *order)
{
    order->gates->released = true;
}

void stream_order_forget_graph(stream_order_t *order)
{
    ASSERT(order->captured && !order->event);
    order->gates->idle = true;
}
