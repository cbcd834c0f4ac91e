#include "plan/runner.h"

#include <stdlib.h>
#include <string.h>

#include "utils/basics.h"
#include "utils/types.h"

/* A fragment, times the radix, stays below this; a pipeline slot needs a small multiple of it. */
#define FRAGMENT_BYTES (4 * MIB)
/* Pipeline slots beyond the first are opened only within this. */
#define WORKSPACE_BYTES (16 * MIB)
/* Beyond two pipeline slots, slices in flight stay within this: more only pushes them out of the
 * cache. */
#define IN_FLIGHT_BYTES MIB
/* An runner keeps a workspace up to this size, so that small calls allocate nothing. */
#define KEPT_BYTES (16 * KIB)

typedef struct {
    char *address;
    size_t count;
} span_t;

size_t runner_slice_bytes(const tutti_link_t *link, int blocks, int radix)
{
    size_t share = FRAGMENT_BYTES / (size_t)blocks / (size_t)(radix > 2 ? radix / 2 : 1);
    return max_size(min_size(link->message_bytes, share / CACHE_LINE * CACHE_LINE), 16);
}

/* ---- Where blocks are ---- */

/* The part of a block of the caller's buffer that belongs to a fragment. */
static span_t user_span(const plan_runner_t *x, const tutti_buffer_t *buffer, size_t fragment,
                        int block)
{
    size_t start = fragment * x->slice;
    size_t count;
    if (collective_traits[x->call->collective].is_vector) {
        size_t blocks = (size_t)x->plan->blocks;
        size_t length = window_length(x->call->src.count, start * blocks, x->slice * blocks);
        size_t each = blocks == 1 ? length : divide_up(length, blocks);
        count = window_length(length, (size_t)block * each, each);
        start = start * blocks + (size_t)block * each;
    } else {
        count = window_length(tutti_block_count(buffer, block), start, x->slice);
        start += tutti_block_offset(buffer, block);
    }
    return (span_t){count && buffer->base ? buffer->base + start * x->call->element_size : NULL,
                    count};
}

static size_t element_size_in(const plan_runner_t *x, plan_buffer_t buffer)
{
    return buffer == PLAN_OUTPUT ? x->call->element_size : x->accumulator_size;
}

static span_t locate(const plan_runner_t *x, const pipeline_slot_t *slot, place_t place, int i)
{
    const tutti_args_t *call = x->call;
    int block = place.block + i - (place.block + i >= x->plan->blocks ? x->plan->blocks : 0);
    bool from_dst =
        place.buffer == PLAN_OUTPUT || (place.buffer == PLAN_SCRATCH && call->dst.per_rank);
    span_t span = user_span(x, from_dst ? &call->dst : &call->src, slot->fragment, block);
    size_t stride = x->slice * element_size_in(x, place.buffer);
    if (place.buffer == PLAN_SCRATCH)
        span.address = slot->scratch + (size_t)(place.slot + i) * stride;
    else if (place.buffer == PLAN_OUTPUT && x->lends_output)
        span.address = slot->own_output + (size_t)block * stride;
    else if (place.buffer == PLAN_INPUT && x->copies_input)
        span.address = slot->own_input + (call->src.counts && !call->op
                                              ? call->src.offsets[block] * call->element_size
                                              : (size_t)block * stride);
    return span;
}

/* ---- Reductions ---- */

/* Goes through a spare slot, because the target may be a source that is not due yet. */
static void reduce_with_reducer(const plan_runner_t *x, const pipeline_slot_t *slot, span_t to,
                                int source_count)
{
    const tutti_reducer_t *reducer = x->call->reducer;
    char *spare = slot->scratch + (size_t)x->plan->slots * x->slice * x->accumulator_size;
    const void *left = x->sources[0];
    for (int i = 1; i < source_count; i++) {
        void *out = i == source_count - 1 ? to.address : spare;
        reducer->apply(out, left, x->sources[i], to.count, reducer->arg);
        left = out;
    }
}

static bool reduce_sources(plan_runner_t *x, const pipeline_slot_t *slot, span_t to,
                           int source_count, bool from_accumulators, bool to_accumulators)
{
    const tutti_args_t *call = x->call;
    void *target = to.address;
    if (call->op && call->op != TUTTI_CUSTOM) {
        tutti_local_reduce_t reduce = {
            .type = call->type,
            .op = call->op,
            .from_accumulators = x->accumulators && from_accumulators,
            .to_accumulators = x->accumulators && to_accumulators,
            .divisor = collective_contributors(call->collective, x->plan->rank, x->plan->size),
            .source_count = source_count,
            .output_count = 1,
            .sources = x->sources,
            .outputs = &target,
            .scales = &call->scale,
            .count = to.count};
        x->problem = x->executor->reduce(&reduce, x->task->stream);
    } else if (source_count > 1) {
        reduce_with_reducer(x, slot, to, source_count);
    } else if (target != x->sources[0]) {
        x->problem = x->executor->copy(target, x->sources[0], to.count * call->element_size,
                                       x->task->stream);
    }
    return !x->problem;
}

static bool run_reduce(plan_runner_t *x, const pipeline_slot_t *slot, const step_t *step)
{
    const place_t *sources = &x->plan->sources[step->first_source];
    for (int i = 0; i < step->count; i++) {
        span_t to = locate(x, slot, step->place, i);
        if (to.count == 0)
            continue;
        for (int s = 0; s < step->source_count; s++)
            x->sources[s] = locate(x, slot, sources[s], i).address;
        if (!reduce_sources(x, slot, to, step->source_count, true,
                            step->place.buffer != PLAN_OUTPUT))
            return false;
    }
    return true;
}

/* Widens or scales the fragment's input, or just saves it from being overwritten. */
static bool copy_input(plan_runner_t *x, const pipeline_slot_t *slot)
{
    for (int block = 0; block < x->plan->blocks; block++) {
        span_t from = user_span(x, &x->call->src, slot->fragment, block);
        x->sources[0] = from.address;
        if (from.count &&
            !reduce_sources(x, slot, locate(x, slot, input(block), 0), 1, false, true))
            return false;
    }
    return true;
}

/* ---- Transfers ---- */

static struct iovec *post_transfer(plan_runner_t *x, pipeline_slot_t *slot, const step_t *step,
                                   struct iovec *pieces)
{
    size_t element_size = element_size_in(x, step->place.buffer);
    size_t total = 0;
    int count = 0;
    for (int i = 0; i < step->count; i++) {
        span_t span = locate(x, slot, step->place, i);
        size_t bytes = span.count * element_size;
        if (count > 0 &&
            (char *)pieces[count - 1].iov_base + pieces[count - 1].iov_len == span.address)
            pieces[count - 1].iov_len += bytes;
        else if (bytes > 0)
            pieces[count++] = (struct iovec){span.address, bytes};
        total += bytes;
    }
    tutti_transfer_t *transfer = &slot->transfers[slot->transfer_count++];
    *transfer = (tutti_transfer_t){.peer = x->group->world_ranks[step->peer],
                                   .piece_count = count,
                                   .pieces = pieces,
                                   .bytes = total,
                                   .team_id = x->group->id,
                                   .tag = tutti_task_tag(x->task, slot->fragment),
                                   .signature = x->task->signature,
                                   .waker = &x->task->waker};
    (step->kind == STEP_SEND ? x->transport->send : x->transport->receive)(x->transport->self,
                                                                           transfer);
    return pieces + count;
}

static void post_round(plan_runner_t *x, pipeline_slot_t *slot)
{
    const plan_t *plan = x->plan;
    struct iovec *pieces = slot->pieces;
    slot->first_step = slot->end_step;
    slot->transfer_count = slot->transfers_done = 0;
    for (; slot->end_step < plan->step_count &&
           plan->steps[slot->end_step].round == plan->steps[slot->first_step].round;
         slot->end_step++)
        if (plan->steps[slot->end_step].kind != STEP_REDUCE)
            pieces = post_transfer(x, slot, &plan->steps[slot->end_step], pieces);
}

/* All are tested, so that a failed one is seen even while an earlier one is stuck. */
static tutti_status_t test_round(plan_runner_t *x, pipeline_slot_t *slot)
{
    for (int i = slot->transfers_done; i < slot->transfer_count; i++) {
        tutti_status_t status = slot->transfers[i].status;
        if (status < 0) {
            x->failed = slot->transfers[i];
            return status;
        }
        slot->transfers_done += status == TUTTI_OK && i == slot->transfers_done;
    }
    return slot->transfers_done == slot->transfer_count ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

/* Takes a pipeline slot as far as it can go within one fragment. TUTTI_OK means that it is idle. */
static tutti_status_t advance(plan_runner_t *x, pipeline_slot_t *slot)
{
    if (!slot->busy) {
        if (x->next_fragment == x->fragment_count)
            return TUTTI_OK;
        slot->busy = x->task->progressed = true;
        slot->fragment = x->next_fragment++;
        slot->end_step = 0;
        if (x->copies_input && !copy_input(x, slot))
            return TUTTI_ERR_SYSTEM;
        post_round(x, slot);
    }
    for (;;) {
        tutti_status_t status = test_round(x, slot);
        if (status != TUTTI_OK)
            return status;
        x->task->progressed = true;
        for (int i = slot->first_step; i < slot->end_step; i++)
            if (x->plan->steps[i].kind == STEP_REDUCE && !run_reduce(x, slot, &x->plan->steps[i]))
                return TUTTI_ERR_SYSTEM;
        if (slot->end_step == x->plan->step_count) {
            slot->busy = false;
            return TUTTI_OK;
        }
        post_round(x, slot);
    }
}

/* ---- The workspace ---- */

static void swap(workspace_t *a, workspace_t *b)
{
    workspace_t held = *a;
    *a = *b;
    *b = held;
}

static bool take_workspace(plan_runner_t *x, size_t bytes)
{
    if (bytes <= x->workspace.bytes)
        return true;
    runner_free(x);
    if (bytes > KEPT_BYTES && bytes <= x->spare->bytes)
        swap(&x->workspace, x->spare);
    else if ((x->workspace.base = aligned_alloc(CACHE_LINE, bytes)) != NULL)
        x->workspace.bytes = bytes;
    return x->workspace.base != NULL;
}

static void return_workspace(plan_runner_t *x)
{
    if (x->workspace.bytes <= KEPT_BYTES)
        return;
    if (x->workspace.bytes > x->spare->bytes && x->workspace.bytes <= 2 * WORKSPACE_BYTES)
        swap(&x->workspace, x->spare);
    runner_free(x);
}

void runner_free(plan_runner_t *x)
{
    free(x->workspace.base);
    x->workspace = (workspace_t){0};
}

static size_t own_input_bytes(const plan_runner_t *x)
{
    const tutti_buffer_t *src = &x->call->src;
    if (!src->counts || x->call->op)
        return (size_t)x->plan->blocks * x->slice * x->accumulator_size;
    size_t extent = 0;
    for (int block = 0; block < x->plan->blocks; block++)
        extent =
            max_size(extent, src->counts[block] ? src->offsets[block] + src->counts[block] : 0);
    return extent * x->call->element_size;
}

static bool open_pipeline(plan_runner_t *x)
{
    const plan_t *plan = x->plan;
    size_t transfers = 0;
    size_t pieces = 0;
    size_t max_transfers = 0;
    size_t max_pieces = 0;
    for (int i = 0; i < plan->step_count; i++) {
        if (i > 0 && plan->steps[i].round != plan->steps[i - 1].round)
            transfers = pieces = 0;
        if (plan->steps[i].kind == STEP_REDUCE)
            continue;
        max_transfers = max_size(max_transfers, ++transfers);
        max_pieces = max_size(max_pieces, pieces += (size_t)plan->steps[i].count);
    }
    size_t slots = (size_t)plan->slots + (x->call->op == TUTTI_CUSTOM);
    size_t parts[] = {
        max_transfers * sizeof(tutti_transfer_t), max_pieces * sizeof(struct iovec),
        slots * x->slice * x->accumulator_size, x->copies_input ? own_input_bytes(x) : 0,
        x->lends_output ? (size_t)plan->blocks * x->slice * x->call->element_size : 0};
    size_t starts[COUNT_OF(parts)];
    size_t slot_bytes = CACHE_LINE;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        starts[i] = slot_bytes - CACHE_LINE;
        slot_bytes += round_up(parts[i], CACHE_LINE);
    }
    size_t pipeline = 1;
    if (x->fragment_count > 1) {
        pipeline = min_size(min_size(x->fragment_count, PIPELINE_SLOTS),
                            max_size(WORKSPACE_BYTES / slot_bytes, 1));
        pipeline =
            min_size(pipeline, max_size(IN_FLIGHT_BYTES / (x->slice * x->accumulator_size), 2));
    }
    size_t shared_bytes = round_up(((size_t)plan->source_count + 1) * sizeof(void *), CACHE_LINE);
    if (!take_workspace(x, shared_bytes + pipeline * slot_bytes))
        return false;
    x->sources = (const void **)x->workspace.base;
    x->slot_count = (int)pipeline;
    for (size_t i = 0; i < pipeline; i++) {
        char *base = x->workspace.base + shared_bytes + i * slot_bytes;
        x->pipeline[i] = (pipeline_slot_t){.transfers = (tutti_transfer_t *)(base + starts[0]),
                                           .pieces = (struct iovec *)(base + starts[1]),
                                           .scratch = base + starts[2],
                                           .own_input = base + starts[3],
                                           .own_output = base + starts[4]};
    }
    return true;
}

/* ---- A call ---- */

static void choose_types(plan_runner_t *x)
{
    const tutti_args_t *call = x->call;
    bool rounds_on_the_way = x->transport->may_round && call->op == TUTTI_SUM &&
                             call->element_size == 2 && call->order != TUTTI_ORDER_SERIAL;
    x->accumulators = call->op && call->op != TUTTI_CUSTOM && !rounds_on_the_way;
    x->accumulator_size =
        x->accumulators ? type_accumulator_size(call->type, call->op) : call->element_size;
    x->copies_input = x->accumulator_size != call->element_size || call->op == TUTTI_SCALED_SUM ||
                      call->needs_input_copy;
    x->lends_output =
        call->collective == TUTTI_REDUCE && x->plan->rank != call->root && x->plan->blocks > 1;
}

static void choose_fragments(plan_runner_t *x)
{
    const tutti_args_t *call = x->call;
    size_t longest = max_size(call->src.count, call->dst.count);
    if (collective_traits[call->collective].is_vector)
        longest = divide_up(longest, (size_t)x->plan->blocks);
    x->slice = longest;
    x->fragment_count = 1;
    size_t max_bytes = runner_slice_bytes(&x->transport->link, x->plan->blocks, x->plan->radix);
    if (longest * x->accumulator_size > max_bytes &&
        !collective_traits[call->collective].sizes_are_pairwise) {
        /* Equal slices: a short last one would cost as many rounds as a full one. */
        x->fragment_count = divide_up(longest, max_size(max_bytes / x->accumulator_size, 1));
        x->slice = divide_up(longest, x->fragment_count);
    }
}

tutti_status_t runner_start(plan_runner_t *x, tutti_task_t *task)
{
    x->task = task;
    x->call = task->args;
    x->problem = NULL;
    x->next_fragment = 0;
    x->slot_count = 0;
    choose_types(x);
    choose_fragments(x);
    if (open_pipeline(x))
        return runner_test(x);
    x->problem = "there is no memory for scratch space";
    return TUTTI_ERR_NO_MEMORY;
}

tutti_status_t runner_test(plan_runner_t *x)
{
    bool busy = false;
    for (int i = 0; i < x->slot_count; i++) {
        tutti_status_t status = advance(x, &x->pipeline[i]);
        if (status < 0) {
            runner_cancel(x);
            return status;
        }
        busy |= status == TUTTI_IN_PROGRESS;
    }
    if (busy || x->next_fragment < x->fragment_count)
        return TUTTI_IN_PROGRESS;
    return_workspace(x);
    return TUTTI_OK;
}

void runner_cancel(plan_runner_t *x)
{
    for (pipeline_slot_t *slot = x->pipeline; slot < x->pipeline + x->slot_count; slot++)
        for (int i = slot->transfers_done; i < slot->transfer_count; i++)
            x->transport->cancel(x->transport->self, &slot->transfers[i]);
    x->slot_count = 0;
    return_workspace(x);
}
