#include "plan/brief.h"

#include <stdlib.h>
#include <string.h>

#include "coll/reduction.h"
#include "plan/layout.h"

/* A round of radix 8 fits. */
enum { MAX_TRANSFERS = 16, MAX_SOURCES = 16 };
#define SCRATCH_BYTES (256 * KIB)

typedef struct {
    tutti_transfer_t transfer;
    struct iovec pieces[2]; /* a run of blocks may wrap around */
} message_t;

struct brief_runner {
    tutti_task_t *task; /* NULL while it is free */
    const tutti_executor_ops_t *executor;
    const plan_t *plan;
    size_t block_bytes;
    block_view_t views[PLAN_SCRATCH + 1];
    tutti_local_reduce_t reduce; /* what all of the call's reductions have in common */
    bool is_plain; /* its type and op are reduced alike whatever the order and the transport */
    const step_t *round, *next_round, *end;
    message_t *end_of_posted;
    bool reduces, copies; /* neither if the call has no data */
    bool cancelled;
    const void *sources[MAX_SOURCES];
    void *output;
    message_t messages[MAX_TRANSFERS];
    _Alignas(CACHE_LINE) char scratch[];
};

brief_runner_t *brief_new(const tutti_services_t *services)
{
    brief_runner_t *runner = aligned_alloc(CACHE_LINE, sizeof(*runner) + SCRATCH_BYTES);
    if (!runner)
        return NULL;
    *runner = (brief_runner_t){.executor = services->executor(TUTTI_MEMORY_HOST)};
    runner->reduce = (tutti_local_reduce_t){
        .output_count = 1, .sources = runner->sources, .outputs = &runner->output};
    for (message_t *message = runner->messages; message < runner->messages + MAX_TRANSFERS;
         message++)
        message->transfer.pieces = message->pieces;
    return runner;
}

/* ---- Setting up ---- */

static bool has_equal_blocks(const tutti_args_t *args, const plan_t *plan)
{
    const collective_traits_t *traits = traits_of(args);
    return !traits->has_counts && (!traits->is_vector || plan->blocks == 1);
}

static bool fits(const tutti_task_t *task, const plan_t *plan, size_t block_bytes)
{
    return plan->depth == 0 && !plan->compresses && task->args->bytes < BULK_CALL_BYTES &&
           plan->max_round_transfers <= MAX_TRANSFERS &&
           (size_t)plan->slots * block_bytes <= SCRATCH_BYTES &&
           block_bytes <= layout_slice_bytes(&task->transport->link, plan->collective, plan->blocks,
                                             plan->radix);
}

/* False if the input would have to be converted first. */
static bool describe_reduction(brief_runner_t *runner, const tutti_task_t *task, const plan_t *plan,
                               size_t count)
{
    const tutti_args_t *args = task->args;
    if (args->op == TUTTI_CUSTOM || plan->source_count > MAX_SOURCES)
        return false;
    if (args->type != runner->reduce.type || args->op != runner->reduce.op || !runner->is_plain) {
        reduction_spec_t spec = reduction_resolve(args, task->transport->may_round);
        if (spec.converts_input)
            return false;
        runner->reduce.type = args->type;
        runner->reduce.op = args->op;
        runner->reduce.from_accumulators = spec.wire_is_accumulator;
        runner->is_plain = spec.accumulator.size == args->element_size;
    }
    runner->reduce.divisor = collective_contributors(args->collective, plan->rank, plan->size);
    runner->reduce.scales = &args->scale;
    runner->reduce.count = count;
    return true;
}

bool brief_begin(brief_runner_t *runner, tutti_task_t *task, const plan_t *plan)
{
    const tutti_args_t *args = task->args;
    size_t count = max_size(args->src.count, args->dst.count);
    size_t bytes = count * args->element_size;
    if (runner->task || args->memory != TUTTI_MEMORY_HOST || args->needs_input_copy ||
        !has_equal_blocks(args, plan) || !fits(task, plan, bytes) ||
        (args->op && !describe_reduction(runner, task, plan, count)))
        return false;
    runner->task = task;
    runner->plan = plan;
    runner->block_bytes = bytes;
    runner->views[PLAN_INPUT] =
        (block_view_t){args->src.base, .stride = args->src.per_rank ? bytes : 0};
    runner->views[PLAN_OUTPUT] =
        (block_view_t){args->dst.base, .stride = args->dst.per_rank ? bytes : 0};
    runner->views[PLAN_SCRATCH] = (block_view_t){runner->scratch, .stride = bytes};
    runner->next_round = plan->steps;
    runner->end_of_posted = runner->messages;
    runner->end = plan->step_count ? plan->steps + plan->step_count : plan->steps;
    runner->reduces = bytes > 0 && args->op;
    runner->copies = bytes > 0 && !args->op;
    runner->cancelled = false;
    return true;
}

/* ---- A round ---- */

/* Of block `i` of the run that starts at `place`. */
ALWAYS_INLINE char *address_of(const brief_runner_t *runner, const place_t *place, int i)
{
    const block_view_t *view = &runner->views[place->buffer];
    int index = (place->buffer == PLAN_SCRATCH ? place->slot : place->block) + i;
    if (i > 0 && place->buffer != PLAN_SCRATCH && index >= runner->plan->blocks)
        index -= runner->plan->blocks;
    return view->base + (size_t)index * view->stride;
}

static void split_at_wrap(const brief_runner_t *runner, const step_t *step, message_t *message)
{
    int unwrapped = runner->plan->blocks - step->place.block;
    ASSERT(runner->views[step->place.buffer].stride == runner->block_bytes);
    if (step->place.buffer == PLAN_SCRATCH || unwrapped >= step->count)
        return;
    message->transfer.piece_count = 2;
    message->pieces[0].iov_len = (size_t)unwrapped * runner->block_bytes;
    message->pieces[1] = (struct iovec){address_of(runner, &step->place, unwrapped),
                                        message->transfer.bytes - message->pieces[0].iov_len};
}

ALWAYS_INLINE tutti_transfer_t *address_message(brief_runner_t *runner, const step_t *step)
{
    const tutti_task_t *task = runner->task;
    message_t *message = runner->end_of_posted++;
    tutti_transfer_t *transfer = &message->transfer;
    size_t bytes = (size_t)step->count * runner->block_bytes;
    transfer->peer = task->group->world_ranks[step->peer];
    transfer->piece_count = bytes > 0;
    transfer->bytes = bytes;
    transfer->team_id = task->group->id;
    transfer->tag = tutti_task_tag(task, 0);
    transfer->signature = task->signature;
    if (bytes == 0)
        return transfer;
    message->pieces[0] = (struct iovec){address_of(runner, &step->place, 0), bytes};
    if (step->count > 1)
        split_at_wrap(runner, step, message);
    return transfer;
}

static void copy_blocks(const brief_runner_t *runner, const step_t *step)
{
    for (int i = 0; i < step->count; i++) {
        char *to = address_of(runner, &step->place, i);
        const char *from = address_of(runner, &runner->plan->sources[step->first_source], i);
        if (to == from)
            continue;
        memcpy(to, from, runner->block_bytes);
        transport_count_copy(runner->task->transport, runner->block_bytes);
    }
}

ALWAYS_INLINE void reduce_block(brief_runner_t *runner, const step_t *step, int i)
{
    const place_t *places = &runner->plan->sources[step->first_source];
    for (int source = 0; source < step->source_count; source++)
        runner->sources[source] = address_of(runner, &places[source], i);
    runner->output = address_of(runner, &step->place, i);
    tutti_local_reduce_t *reduce = &runner->reduce;
    reduce->to_accumulators = reduce->from_accumulators && step->place.buffer != PLAN_OUTPUT;
    reduce->source_count = step->source_count;
    runner->executor->reduce(reduce, NULL);
}

ALWAYS_INLINE void reduce_blocks(brief_runner_t *runner, const step_t *step)
{
    reduce_block(runner, step, 0);
    for (int i = 1; UNLIKELY(i < step->count); i++)
        reduce_block(runner, step, i);
}

/* A rank's own block needs no message, and so is copied while those are on their way. */
static bool keeps_own_block(const brief_runner_t *runner, const step_t *step)
{
    return step->place.buffer == PLAN_OUTPUT &&
           runner->plan->sources[step->first_source].buffer == PLAN_INPUT;
}

/* The sends come first, since the peers wait for those. */
ALWAYS_INLINE void post_round(brief_runner_t *runner)
{
    const tutti_transport_t *transport = runner->task->transport;
    const step_t *first = runner->round = runner->next_round;
    const step_t *end = first;
    runner->end_of_posted = runner->messages;
    for (; end < runner->end && end->round == first->round; end++)
        if (end->kind == STEP_SEND)
            transport->send(transport->self, address_message(runner, end));
    runner->next_round = end;
    for (const step_t *step = first; step < end; step++)
        if (step->kind == STEP_RECEIVE)
            transport->receive(transport->self, address_message(runner, step));
        else if (step->kind == STEP_REDUCE && runner->copies && keeps_own_block(runner, step))
            copy_blocks(runner, step);
}

ALWAYS_INLINE void finish_round(brief_runner_t *runner)
{
    for (const step_t *step = runner->round; step < runner->next_round; step++)
        if (step->kind == STEP_REDUCE && runner->reduces)
            reduce_blocks(runner, step);
        else if (step->kind == STEP_REDUCE && runner->copies && !keeps_own_block(runner, step))
            copy_blocks(runner, step);
}

/* ---- A run ---- */

/* A failure is seen even while an earlier message is stuck. */
ALWAYS_INLINE tutti_status_t test_round(brief_runner_t *runner, const tutti_transfer_t **failed)
{
    tutti_status_t status = TUTTI_OK;
    for (const message_t *message = runner->messages; message < runner->end_of_posted; message++) {
        if (message->transfer.status == TUTTI_OK)
            continue;
        status = message->transfer.status;
        if (UNLIKELY(status < 0)) {
            *failed = &message->transfer;
            brief_cancel(runner);
            break;
        }
    }
    return status;
}

ALWAYS_INLINE tutti_status_t take_rounds(brief_runner_t *runner, const tutti_transfer_t **failed)
{
    tutti_status_t status;
    while ((status = test_round(runner, failed)) == TUTTI_OK) {
        runner->task->progressed = true;
        finish_round(runner);
        if (runner->next_round == runner->end)
            break;
        post_round(runner);
    }
    return status;
}

tutti_status_t brief_post(brief_runner_t *runner, const tutti_transfer_t **failed)
{
    runner->task->progressed = true;
    post_round(runner);
    return take_rounds(runner, failed);
}

tutti_status_t brief_progress(brief_runner_t *runner, const tutti_transfer_t **failed)
{
    if (UNLIKELY(runner->cancelled)) {
        runner->task->sleeps = true;
        return TUTTI_IN_PROGRESS;
    }
    return take_rounds(runner, failed);
}

void brief_cancel(brief_runner_t *runner)
{
    const tutti_transport_t *transport = runner->task->transport;
    runner->cancelled = true;
    for (message_t *message = runner->messages; message < runner->end_of_posted; message++)
        if (message->transfer.status == TUTTI_IN_PROGRESS)
            transport->cancel(transport->self, &message->transfer);
}

void brief_end(brief_runner_t *runner)
{
    runner->task = NULL;
}
