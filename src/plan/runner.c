#include "plan/runner.h"

#include "plan/messages.h"
#include "utils/assertion.h"

enum { MAX_PIPELINE_SLOTS = WORKSPACE_EVENTS };

/* Beyond two pipeline slots, the slices in flight stay within this unless the plan is deep: more
 * would only push each other out of the cache. */
#define IN_FLIGHT_BYTES MIB
/* What one call of runner_progress copies of an unfragmented call, and the least of any block. */
#define PIECE_BYTES MIB
#define MIN_PIECE_BYTES KIB

typedef enum {
    SLOT_IDLE,
    SLOT_COPYING_INPUT,
    SLOT_AWAITING_EXECUTOR,
    SLOT_TRANSFERRING,
    SLOT_REDUCING
} slot_state_t;

typedef struct {
    slot_state_t state;
    bool has_next_piece; /* of an unfragmented copy */
    size_t piece;
    int first_step, end_step; /* of the current round */
    fragment_t fragment;
    messages_t messages;
} pipeline_slot_t;

/* One block of a fragment. */
typedef struct {
    char *address;
    size_t count;
} span_t;

/* What a pipeline slot needs next. */
typedef enum {
    NEXT_STATE,  /* nothing: it can go on at once */
    NEXT_CALL,   /* another call of runner_progress, to work or to query an event */
    NEXT_WAKE,   /* the end of a transfer; or it is idle, and no fragment is left */
    NEXT_FAILURE /* the runner has a `problem`, or else a `failed_slot` */
} next_t;

static pipeline_slot_t *pipeline_of(const plan_runner_t *runner)
{
    return (pipeline_slot_t *)runner->workspace->on_host;
}

static void **event_of(const plan_runner_t *runner, const pipeline_slot_t *slot)
{
    return &runner->workspace->events[slot - pipeline_of(runner)];
}

/* ---- Copies and reductions. These return false after setting `problem`. ---- */

static bool note_submitted(plan_runner_t *runner, const char *problem)
{
    runner->unrecorded = runner->executor->record != NULL;
    runner->problem = problem;
    return !problem;
}

static bool copy(plan_runner_t *runner, void *to, const void *from, size_t bytes)
{
    transport_count_copy(runner->task->transport, bytes);
    return note_submitted(runner, runner->executor->copy(to, from, bytes, runner->task->stream));
}

static inline bool copy_bounce_buffers(plan_runner_t *runner, const pipeline_slot_t *slot,
                                       step_kind_t direction)
{
    if (!messages_need_bounce_buffers(runner->layout.args) ||
        !messages_carry_data(&slot->messages, direction))
        return true;
    return note_submitted(runner,
                          messages_copy_bounce_buffers(&slot->messages, direction, runner->executor,
                                                       runner->task->stream));
}

/* A block of an unfragmented call is copied in pieces, one for each call of runner_progress.
 * `sharers` is the number of blocks that are being copied side by side. */
static bool copy_block(plan_runner_t *runner, pipeline_slot_t *slot, span_t to, const char *from,
                       int sharers)
{
    size_t bytes = to.count * runner->layout.args->element_size;
    if (to.address == from)
        return true;
    if (!runner->layout.unfragmented)
        return copy(runner, to.address, from, bytes);
    size_t width = max_size(PIECE_BYTES / (size_t)sharers, MIN_PIECE_BYTES);
    size_t start = slot->piece * width;
    if (start >= bytes)
        return true;
    slot->has_next_piece |= bytes - start > width;
    return copy(runner, to.address + start, from + start, min_size(bytes - start, width));
}

/* Goes through a spare slot, because the target may be a source that is not due yet. */
static void apply_reducer(const plan_runner_t *runner, const pipeline_slot_t *slot, span_t to,
                          int source_count)
{
    const tutti_reducer_t *reducer = runner->layout.args->reducer;
    char *spare = layout_spare_slot(&runner->layout, &slot->fragment);
    const void *left = runner->sources[0];
    for (int i = 1; i < source_count; i++) {
        void *out = i == source_count - 1 ? to.address : spare;
        reducer->apply(out, left, runner->sources[i], to.count, reducer->arg);
        left = out;
    }
}

static bool has_built_in_op(const tutti_args_t *args)
{
    return args->op && args->op != TUTTI_CUSTOM;
}

/* `from_wire` and `to_wire` tell wire elements from those of the caller's buffers. */
static bool apply_op(plan_runner_t *runner, span_t to, int source_count, bool from_wire,
                     bool to_wire)
{
    const layout_t *layout = &runner->layout;
    const tutti_args_t *args = layout->args;
    tutti_local_reduce_t reduce = {.type = args->type,
                                   .op = args->op,
                                   .from_accumulators = layout->wire_is_accumulator && from_wire,
                                   .to_accumulators = layout->wire_is_accumulator && to_wire,
                                   .divisor = collective_contributors(
                                       args->collective, layout->plan->rank, layout->plan->size),
                                   .source_count = source_count,
                                   .output_count = 1,
                                   .sources = runner->sources,
                                   .outputs = &(void *){to.address},
                                   .scales = &args->scale,
                                   .count = to.count,
                                   .compression = layout->compresses ? args->compression : 0};
    return note_submitted(runner, runner->executor->reduce(&reduce, runner->task->stream));
}

static bool reduce_block(plan_runner_t *runner, pipeline_slot_t *slot, const step_t *step, int i)
{
    const layout_t *layout = &runner->layout;
    span_t to = {.count = layout_count(layout, &slot->fragment, &step->place, i)};
    if (to.count == 0)
        return true;
    to.address = layout_address(layout, &slot->fragment, &step->place, i);
    const place_t *sources = &layout->plan->sources[step->first_source];
    for (int source = 0; source < step->source_count; source++)
        runner->sources[source] = layout_address(layout, &slot->fragment, &sources[source], i);
    if (has_built_in_op(layout->args))
        return apply_op(runner, to, step->source_count, true,
                        layout_is_wire(layout, step->place.buffer));
    if (step->source_count == 1)
        return copy_block(runner, slot, to, runner->sources[0], 1);
    apply_reducer(runner, slot, to, step->source_count);
    return true;
}

static bool copy_input_block(plan_runner_t *runner, pipeline_slot_t *slot, int block)
{
    const layout_t *layout = &runner->layout;
    place_t place = input(block);
    span_t to = {.count = layout_count(layout, &slot->fragment, &place, 0)};
    if (to.count == 0)
        return true;
    to.address = layout_address(layout, &slot->fragment, &place, 0);
    const char *from = block_view_address(&slot->fragment.original_input, block);
    if (!has_built_in_op(layout->args))
        return copy_block(runner, slot, to, from, layout->plan->blocks);
    runner->sources[0] = from;
    return apply_op(runner, to, 1, false, true);
}

/* The rank that reduced a block reads it from its compressed form too, or the ranks would differ.
 */
static bool decompress_output(plan_runner_t *runner, const pipeline_slot_t *slot)
{
    const layout_t *layout = &runner->layout;
    if (!layout_is_wire(layout, PLAN_OUTPUT) || !layout->args->dst.base)
        return true;
    for (int block = 0; block < layout->plan->blocks; block++) {
        place_t place = output(block);
        span_t to = {.count = layout_count(layout, &slot->fragment, &place, 0)};
        if (to.count == 0)
            break;
        to.address = block_view_address(&slot->fragment.original_output, block);
        runner->sources[0] = layout_address(layout, &slot->fragment, &place, 0);
        if (!apply_op(runner, to, 1, true, false))
            return false;
    }
    return true;
}

/* Whether the copies that were just made have to be repeated for their next piece. */
static bool take_next_piece(pipeline_slot_t *slot)
{
    bool repeats = slot->has_next_piece;
    slot->piece = repeats ? slot->piece + 1 : 0;
    slot->has_next_piece = false;
    return repeats;
}

/* ---- The states of a pipeline slot ---- */

static bool fragments_remain(const plan_runner_t *runner)
{
    return runner->fragments_started < runner->layout.fragments.count;
}

static next_t test_messages(plan_runner_t *runner, pipeline_slot_t *slot)
{
    if (messages_test(&slot->messages)) {
        runner->failed_slot = (int)(slot - pipeline_of(runner));
        return NEXT_FAILURE;
    }
    return slot->messages.done == slot->messages.count ? NEXT_STATE : NEXT_WAKE;
}

/* Once the executor is done with the slot's memory. A round without steps ends the fragment. */
static next_t post_round(plan_runner_t *runner, pipeline_slot_t *slot)
{
    if (slot->first_step == slot->end_step) {
        slot->state = SLOT_IDLE;
        runner->fragments_finished++;
        return fragments_remain(runner) ? NEXT_CALL : NEXT_WAKE;
    }
    slot->state = SLOT_TRANSFERRING;
    messages_post(&slot->messages, runner->task->transport);
    return NEXT_STATE;
}

static next_t begin_round(plan_runner_t *runner, pipeline_slot_t *slot)
{
    slot->first_step = slot->end_step;
    if (slot->first_step < runner->layout.plan->step_count) {
        slot->end_step = messages_prepare(&slot->messages, runner->task, &runner->layout,
                                          &slot->fragment, slot->first_step);
        if (!copy_bounce_buffers(runner, slot, STEP_SEND))
            return NEXT_FAILURE;
    } else if (!decompress_output(runner, slot)) {
        return NEXT_FAILURE;
    }
    if (!runner->unrecorded)
        return post_round(runner, slot);
    runner->problem = runner->executor->record(runner->task->stream, event_of(runner, slot));
    if (runner->problem)
        return NEXT_FAILURE;
    runner->unrecorded = false;
    slot->state = SLOT_AWAITING_EXECUTOR;
    return NEXT_STATE;
}

static next_t start_fragment(plan_runner_t *runner, pipeline_slot_t *slot)
{
    if (!fragments_remain(runner))
        return NEXT_WAKE;
    runner->task->progressed = true;
    layout_select_fragment(&runner->layout, &slot->fragment, runner->fragments_started++);
    slot->end_step = 0;
    if (!runner->layout.copies_input)
        return begin_round(runner, slot);
    slot->state = SLOT_COPYING_INPUT;
    return NEXT_STATE;
}

static next_t copy_input(plan_runner_t *runner, pipeline_slot_t *slot)
{
    runner->task->progressed = true;
    for (int block = 0; block < runner->layout.plan->blocks; block++)
        if (!copy_input_block(runner, slot, block))
            return NEXT_FAILURE;
    return take_next_piece(slot) ? NEXT_CALL : begin_round(runner, slot);
}

static next_t await_executor(plan_runner_t *runner, pipeline_slot_t *slot)
{
    bool reached = false;
    runner->problem = runner->executor->query(*event_of(runner, slot), &reached);
    if (runner->problem)
        return NEXT_FAILURE;
    if (!reached)
        return NEXT_CALL;
    runner->task->progressed = true;
    return post_round(runner, slot);
}

static next_t reduce_round(plan_runner_t *runner, pipeline_slot_t *slot)
{
    const step_t *steps = runner->layout.plan->steps;
    runner->task->progressed = true;
    for (const step_t *step = &steps[slot->first_step]; step < &steps[slot->end_step]; step++)
        for (int i = 0; step->kind == STEP_REDUCE && i < step->count; i++)
            if (!reduce_block(runner, slot, step, i))
                return NEXT_FAILURE;
    return take_next_piece(slot) ? NEXT_CALL : begin_round(runner, slot);
}

static next_t await_messages(plan_runner_t *runner, pipeline_slot_t *slot)
{
    next_t next = test_messages(runner, slot);
    if (next != NEXT_STATE)
        return next;
    slot->state = SLOT_REDUCING;
    return copy_bounce_buffers(runner, slot, STEP_RECEIVE) ? NEXT_STATE : NEXT_FAILURE;
}

/* Takes the slot as far as it can go within one fragment. */
static next_t advance_slot(plan_runner_t *runner, pipeline_slot_t *slot)
{
    next_t next = NEXT_STATE;
    while (next == NEXT_STATE)
        switch (slot->state) {
        case SLOT_IDLE:
            next = start_fragment(runner, slot);
            break;
        case SLOT_COPYING_INPUT:
            next = copy_input(runner, slot);
            break;
        case SLOT_AWAITING_EXECUTOR:
            next = await_executor(runner, slot);
            break;
        case SLOT_TRANSFERRING:
            next = await_messages(runner, slot);
            break;
        case SLOT_REDUCING:
            next = reduce_round(runner, slot);
            break;
        }
    return next;
}

/* What advance_slot would come to first, without doing any work. */
static next_t inspect_slot(plan_runner_t *runner, pipeline_slot_t *slot)
{
    if (slot->state == SLOT_IDLE && !fragments_remain(runner))
        return NEXT_WAKE;
    return slot->state == SLOT_TRANSFERRING ? test_messages(runner, slot) : NEXT_CALL;
}

/* Works on the first slot that can go on. The slots take turns at being looked at first. */
static next_t advance_pipeline(plan_runner_t *runner)
{
    if (runner->slot_count == 1)
        return advance_slot(runner, pipeline_of(runner));
    next_t pipeline = NEXT_WAKE;
    for (int i = 0, at = runner->next_slot; i < runner->slot_count; i++) {
        pipeline_slot_t *slot = &pipeline_of(runner)[at];
        at = at + 1 < runner->slot_count ? at + 1 : 0;
        next_t next;
        if (i > 0 && runner->task->progressed) {
            next = inspect_slot(runner, slot);
        } else {
            next = advance_slot(runner, slot);
            runner->next_slot = at;
        }
        if (next == NEXT_FAILURE)
            return next;
        if (next != NEXT_WAKE)
            pipeline = NEXT_CALL;
    }
    return pipeline;
}

/* ---- Setting up ---- */

static const char *find_device(const tutti_args_t *args, const tutti_services_t *services,
                               device_t *device)
{
    *device = (device_t){services->memory(args->memory), services->executor(args->memory), -1};
    const tutti_executor_ops_t *executor = device->executor;
    ASSERT(device->memory && executor);
    if (args->op == TUTTI_CUSTOM && (messages_need_bounce_buffers(args) || executor->record))
        return "a custom reduction needs host memory";
    const char *address = args->dst.base ? args->dst.base : args->src.base;
    if (!executor->enter || !address)
        return NULL;
    const char *problem = executor->enter(address, &device->index);
    if (!problem)
        executor->leave();
    return problem;
}

static size_t choose_slot_count(const layout_t *layout, size_t slot_bytes)
{
    if (layout->fragments.count == 1)
        return 1;
    size_t in_memory = max_size(WORKSPACE_BYTES / max_size(slot_bytes, 1), 1);
    size_t in_cache = max_size(IN_FLIGHT_BYTES / layout_room(layout, PLAN_SCRATCH), 2);
    size_t wanted = max_size(min_size(in_cache, USUAL_PIPELINE_SLOTS), (size_t)layout->plan->depth);
    return min_size(min_size(layout->fragments.count, MAX_PIPELINE_SLOTS),
                    min_size(in_memory, wanted));
}

static size_t whole_lines(size_t bytes)
{
    return (bytes + CACHE_LINE - 1) & ~(size_t)(CACHE_LINE - 1);
}

/* Takes the next `bytes` of a workspace. A part that is empty may have no memory behind it. */
static void *carve(char **cursor, size_t bytes)
{
    char *start = *cursor;
    if (bytes > 0)
        *cursor += bytes;
    return start;
}

/* The workspace begins with the pipeline slots and `sources`. Each slot's messages and pieces
 * follow; so does its fragment's memory, unless that has to be on the device. */
static const char *open_pipeline(plan_runner_t *runner, const device_t *device,
                                 workspace_pool_t *pool)
{
    const layout_t *layout = &runner->layout;
    const plan_t *plan = layout->plan;
    bool on_device = messages_need_bounce_buffers(layout->args);
    size_t blocks = (size_t)plan->max_round_blocks;
    size_t messages = whole_lines((size_t)plan->max_round_transfers * sizeof(message_t));
    size_t pieces = whole_lines(blocks * sizeof(struct iovec));
    size_t bounce = on_device ? whole_lines(blocks * layout_room(layout, PLAN_SCRATCH)) : 0;
    fragment_bytes_t bytes = layout_fragment_bytes(layout);
    size_t scratch = whole_lines(bytes.scratch);
    size_t input_copy = whole_lines(bytes.input_copy);
    size_t private_output = whole_lines(bytes.private_output);
    size_t fragment = scratch + input_copy + private_output;
    size_t slot_bytes = messages + pieces + bounce + fragment;

    size_t count = choose_slot_count(layout, slot_bytes);
    size_t slots = whole_lines(count * sizeof(pipeline_slot_t));
    size_t sources = whole_lines(((size_t)plan->source_count + 1) * sizeof(void *));
    workspace_bytes_t needed = {.pinned = count * bounce,
                                .device = on_device ? count * fragment : 0};
    needed.host = slots + sources + count * slot_bytes - needed.pinned - needed.device;
    const char *problem = workspace_take(pool, device, needed, &runner->workspace);
    if (problem)
        return problem;

    char *host_cursor = runner->workspace->on_host + slots;
    char *pinned_cursor = runner->workspace->pinned;
    char *device_cursor = runner->workspace->on_device;
    char **fragment_cursor = on_device ? &device_cursor : &host_cursor;
    runner->sources = carve(&host_cursor, sources);
    runner->slot_count = (int)count;
    for (size_t i = 0; i < count; i++) {
        pipeline_slot_t *slot = &pipeline_of(runner)[i];
        slot->state = SLOT_IDLE;
        slot->has_next_piece = false;
        slot->piece = 0;
        slot->messages.list = carve(&host_cursor, messages);
        slot->messages.pieces = carve(&host_cursor, pieces);
        slot->messages.bounce_buffers = carve(&pinned_cursor, bounce);
        slot->fragment.scratch = carve(fragment_cursor, scratch);
        slot->fragment.input_copy = carve(fragment_cursor, input_copy);
        slot->fragment.private_output = carve(fragment_cursor, private_output);
    }
    ASSERT(host_cursor == runner->workspace->on_host + needed.host);
    return NULL;
}

/* A network that registered each fragment as it came would join it to the last, and so register all
 * that lies before it again. Blocks with offsets may have gaps between them that are not mapped. */
static void register_blocks(const tutti_task_t *task, const tutti_buffer_t *buffer, bool is_written)
{
    const tutti_transport_t *transport = task->transport;
    size_t element_size = task->args->element_size;
    int runs = buffer->offsets ? task->group->size : 1;
    size_t blocks_in_run = buffer->per_rank && !buffer->offsets ? (size_t)task->group->size : 1;
    for (int run = 0; buffer->base && run < runs; run++)
        transport->register_buffer(
            transport->self,
            (struct iovec){buffer->base + tutti_block_offset(buffer, run) * element_size,
                           blocks_in_run * tutti_block_count(buffer, run) * element_size},
            is_written);
}

static void register_buffers(const plan_runner_t *runner)
{
    const tutti_task_t *task = runner->task;
    if (!task->transport->register_buffer || messages_need_bounce_buffers(task->args) ||
        runner->layout.fragments.count == 1)
        return;
    register_blocks(task, &task->args->src, false);
    register_blocks(task, &task->args->dst, true);
    task->transport->register_buffer(
        task->transport->self,
        (struct iovec){runner->workspace->on_host, runner->workspace->bytes.host}, true);
}

/* ---- A run ---- */

tutti_status_t runner_init(plan_runner_t *runner, tutti_task_t *task, const plan_t *plan,
                           const tutti_services_t *services, workspace_pool_t *pool,
                           const char **problem)
{
    device_t device;
    if ((*problem = find_device(task->args, services, &device)))
        return TUTTI_ERR_UNSUPPORTED;
    runner->task = task;
    runner->executor = device.executor;
    runner->fragments_started = runner->fragments_finished = 0;
    runner->next_slot = 0;
    runner->unrecorded = runner->cancelled = false;
    layout_init(&runner->layout, task->args, plan, task->transport);
    if ((*problem = open_pipeline(runner, &device, pool)))
        return TUTTI_ERR_NO_MEMORY;
    register_buffers(runner);
    return TUTTI_OK;
}

static tutti_status_t describe_failure(const plan_runner_t *runner, runner_failure_t *failure)
{
    const layout_t *layout = &runner->layout;
    failure->problem = runner->problem;
    if (runner->problem)
        return TUTTI_ERR_SYSTEM;
    pipeline_slot_t *slot = &pipeline_of(runner)[runner->failed_slot];
    const message_t *message = messages_test(&slot->messages);
    tutti_transfer_t *transfer = &failure->transfer;
    *transfer = message->transfer;
    if (traits_of(layout->args)->sizes_are_pairwise) {
        /* The caller knows the sizes of blocks, and nothing of their fragments. */
        transfer->peer_bytes += slot->fragment.index * layout->fragments.slice;
        transfer->bytes = layout_pairwise_length(layout, message->step);
    }
    return transfer->status;
}

static bool has_finished(const plan_runner_t *runner)
{
    return runner->fragments_finished == runner->layout.fragments.count;
}

tutti_status_t runner_progress(plan_runner_t *runner, runner_failure_t *failure)
{
    if (UNLIKELY(runner->cancelled)) {
        runner->task->sleeps = true;
        return TUTTI_IN_PROGRESS;
    }
    const device_t *device = &runner->workspace->device;
    next_t next = NEXT_FAILURE;
    runner->problem = device_enter(device);
    if (!runner->problem) {
        next = advance_pipeline(runner);
        device_leave(device);
    }
    if (UNLIKELY(next == NEXT_FAILURE)) {
        tutti_status_t status = describe_failure(runner, failure);
        runner_cancel(runner);
        return status;
    }
    if (has_finished(runner))
        return TUTTI_OK;
    runner->task->sleeps = next == NEXT_WAKE;
    return TUTTI_IN_PROGRESS;
}

void runner_cancel(plan_runner_t *runner)
{
    if (runner->cancelled)
        return;
    runner->cancelled = true;
    bool executor_has_work = runner->unrecorded;
    for (int at = 0; at < runner->slot_count; at++) {
        pipeline_slot_t *slot = &pipeline_of(runner)[at];
        executor_has_work |= slot->state == SLOT_AWAITING_EXECUTOR;
        if (slot->state == SLOT_TRANSFERRING)
            messages_cancel(&slot->messages, runner->task->transport);
    }
    if (executor_has_work)
        workspace_drain(runner->workspace, runner->task->stream);
}

void runner_finalize(plan_runner_t *runner, workspace_pool_t *pool)
{
    ASSERT(runner->cancelled || runner->fragments_started == runner->fragments_finished);
    workspace_give(pool, runner->workspace);
}
