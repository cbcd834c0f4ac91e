#include "plan/runner.h"

#include <stdlib.h>
#include <string.h>

#include "utils/basics.h"
#include "utils/types.h"

/* A fragment, times the radix, stays below this; a lane needs a small multiple of it. */
#define FRAGMENT_BYTES (4 * MIB)
/* Lanes beyond the first are opened only within this. */
#define WORKSPACE_BYTES (16 * MIB)
/* Beyond two lanes, slices in flight stay within this: more only pushes them out of the cache. */
#define IN_FLIGHT_BYTES MIB
/* An executor keeps a workspace up to this size, so that small calls allocate nothing. */
#define KEPT_BYTES (16 * KIB)

typedef struct {
    char *address;
    size_t count;
} span_t;

size_t executor_slice_bytes(const tutti_link_t *link, int blocks, int radix)
{
    size_t share = FRAGMENT_BYTES / (size_t)blocks / (size_t)(radix > 2 ? radix / 2 : 1);
    return max_size(min_size(link->message_bytes, share / CACHE_LINE * CACHE_LINE), 16);
}

/* ---- Where blocks are ---- */

/* The part of a block of the caller's buffer that belongs to a fragment. */
static span_t user_span(const executor_t *x, const tutti_buffer_t *buffer, size_t fragment,
                        int block)
{
    size_t start = fragment * x->slice;
    size_t count;
    if (collective_is_vector(x->call->collective)) {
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

static size_t element_size_in(const executor_t *x, plan_buffer_t buffer)
{
    return buffer == PLAN_OUTPUT ? x->call->element_size : x->partial_size;
}

static span_t locate(const executor_t *x, const lane_t *lane, place_t place, int i)
{
    const tutti_descriptor_t *call = x->call;
    int block = place.block + i - (place.block + i >= x->plan->blocks ? x->plan->blocks : 0);
    bool from_dst =
        place.buffer == PLAN_OUTPUT || (place.buffer == PLAN_SCRATCH && call->dst.per_rank);
    span_t span = user_span(x, from_dst ? &call->dst : &call->src, lane->fragment, block);
    size_t stride = x->slice * element_size_in(x, place.buffer);
    if (place.buffer == PLAN_SCRATCH)
        span.address = lane->scratch + (size_t)(place.slot + i) * stride;
    else if (place.buffer == PLAN_OUTPUT && x->lends_output)
        span.address = lane->own_output + (size_t)block * stride;
    else if (place.buffer == PLAN_INPUT && x->copies_input)
        span.address = lane->own_input + (call->src.counts && !call->op
                                              ? call->src.offsets[block] * call->element_size
                                              : (size_t)block * stride);
    return span;
}

/* ---- Folds ---- */

/* Goes through a spare slot, because the target may be a source that is not due yet. */
static void fold_with_reducer(const executor_t *x, const lane_t *lane, span_t to, int source_count)
{
    const tutti_reducer_t *reducer = x->call->reducer;
    char *spare = lane->scratch + (size_t)x->plan->slots * x->slice * x->partial_size;
    const void *left = x->sources[0];
    for (int i = 1; i < source_count; i++) {
        void *out = i == source_count - 1 ? to.address : spare;
        reducer->apply(out, left, x->sources[i], to.count, reducer->arg);
        left = out;
    }
}

static bool fold_sources(executor_t *x, const lane_t *lane, span_t to, int source_count,
                         bool from_partials, bool to_partials)
{
    const tutti_descriptor_t *call = x->call;
    void *target = to.address;
    if (call->op && call->op != TUTTI_CUSTOM) {
        tutti_fold_t fold = {
            .type = call->type,
            .op = call->op,
            .from_partials = x->partials && from_partials,
            .to_partials = x->partials && to_partials,
            .divisor = collective_contributors(call->collective, x->plan->rank, x->plan->size),
            .source_count = source_count,
            .output_count = 1,
            .sources = x->sources,
            .outputs = &target,
            .scales = &call->scale,
            .count = to.count};
        x->problem = x->memory->fold(&fold, call->stream);
    } else if (source_count > 1) {
        fold_with_reducer(x, lane, to, source_count);
    } else if (target != x->sources[0]) {
        x->problem =
            x->memory->copy(target, x->sources[0], to.count * call->element_size, call->stream);
    }
    return !x->problem;
}

static bool run_fold(executor_t *x, const lane_t *lane, const step_t *step)
{
    const place_t *sources = &x->plan->sources[step->first_source];
    for (int i = 0; i < step->count; i++) {
        span_t to = locate(x, lane, step->place, i);
        if (to.count == 0)
            continue;
        for (int s = 0; s < step->source_count; s++)
            x->sources[s] = locate(x, lane, sources[s], i).address;
        if (!fold_sources(x, lane, to, step->source_count, true, step->place.buffer != PLAN_OUTPUT))
            return false;
    }
    return true;
}

/* Widens or scales the fragment's input, or just saves it from being overwritten. */
static bool copy_input(executor_t *x, const lane_t *lane)
{
    for (int block = 0; block < x->plan->blocks; block++) {
        span_t from = user_span(x, &x->call->src, lane->fragment, block);
        x->sources[0] = from.address;
        if (from.count && !fold_sources(x, lane, locate(x, lane, input(block), 0), 1, false, true))
            return false;
    }
    return true;
}

/* ---- Transfers ---- */

static struct iovec *post_transfer(executor_t *x, lane_t *lane, const step_t *step,
                                   struct iovec *pieces)
{
    size_t element_size = element_size_in(x, step->place.buffer);
    size_t total = 0;
    int count = 0;
    for (int i = 0; i < step->count; i++) {
        span_t span = locate(x, lane, step->place, i);
        size_t bytes = span.count * element_size;
        if (count > 0 &&
            (char *)pieces[count - 1].iov_base + pieces[count - 1].iov_len == span.address)
            pieces[count - 1].iov_len += bytes;
        else if (bytes > 0)
            pieces[count++] = (struct iovec){span.address, bytes};
        total += bytes;
    }
    tutti_transfer_t *transfer = &lane->transfers[lane->transfer_count++];
    *transfer = (tutti_transfer_t){.peer = x->group->world_ranks[step->peer],
                                   .piece_count = count,
                                   .pieces = pieces,
                                   .bytes = total,
                                   .channel = x->group->id,
                                   .tag = executor_tag(x->call, lane->fragment),
                                   .signature = x->call->signature};
    (step->kind == STEP_SEND ? x->transport->send : x->transport->receive)(x->transport->self,
                                                                           transfer);
    return pieces + count;
}

static void post_round(executor_t *x, lane_t *lane)
{
    const plan_t *plan = x->plan;
    struct iovec *pieces = lane->pieces;
    lane->first_step = lane->end_step;
    lane->transfer_count = lane->transfers_done = 0;
    for (; lane->end_step < plan->step_count &&
           plan->steps[lane->end_step].round == plan->steps[lane->first_step].round;
         lane->end_step++)
        if (plan->steps[lane->end_step].kind != STEP_FOLD)
            pieces = post_transfer(x, lane, &plan->steps[lane->end_step], pieces);
}

/* All are tested, so that a failed one is seen even while an earlier one is stuck. */
static tutti_status_t test_round(executor_t *x, lane_t *lane)
{
    for (int i = lane->transfers_done; i < lane->transfer_count; i++) {
        tutti_status_t status = x->transport->test(x->transport->self, &lane->transfers[i]);
        if (status < 0) {
            x->failed = lane->transfers[i];
            return status;
        }
        lane->transfers_done += status == TUTTI_OK && i == lane->transfers_done;
    }
    return lane->transfers_done == lane->transfer_count ? TUTTI_OK : TUTTI_IN_PROGRESS;
}

/* Takes a lane as far as it can go within one fragment. TUTTI_OK means that it is idle. */
static tutti_status_t advance(executor_t *x, lane_t *lane)
{
    if (!lane->busy) {
        if (x->next_fragment == x->fragment_count)
            return TUTTI_OK;
        lane->busy = x->call->moved = true;
        lane->fragment = x->next_fragment++;
        lane->end_step = 0;
        if (x->copies_input && !copy_input(x, lane))
            return TUTTI_ERR_SYSTEM;
        post_round(x, lane);
    }
    for (;;) {
        tutti_status_t status = test_round(x, lane);
        if (status != TUTTI_OK)
            return status;
        x->call->moved = true;
        for (int i = lane->first_step; i < lane->end_step; i++)
            if (x->plan->steps[i].kind == STEP_FOLD && !run_fold(x, lane, &x->plan->steps[i]))
                return TUTTI_ERR_SYSTEM;
        if (lane->end_step == x->plan->step_count) {
            lane->busy = false;
            return TUTTI_OK;
        }
        post_round(x, lane);
    }
}

/* ---- The workspace ---- */

static void swap(workspace_t *a, workspace_t *b)
{
    workspace_t held = *a;
    *a = *b;
    *b = held;
}

static bool take_workspace(executor_t *x, size_t bytes)
{
    if (bytes <= x->workspace.bytes)
        return true;
    executor_free(x);
    if (bytes > KEPT_BYTES && bytes <= x->spare->bytes)
        swap(&x->workspace, x->spare);
    else if ((x->workspace.base = aligned_alloc(CACHE_LINE, bytes)) != NULL)
        x->workspace.bytes = bytes;
    return x->workspace.base != NULL;
}

static void return_workspace(executor_t *x)
{
    if (x->workspace.bytes <= KEPT_BYTES)
        return;
    if (x->workspace.bytes > x->spare->bytes && x->workspace.bytes <= 2 * WORKSPACE_BYTES)
        swap(&x->workspace, x->spare);
    executor_free(x);
}

void executor_free(executor_t *x)
{
    free(x->workspace.base);
    x->workspace = (workspace_t){0};
}

static size_t own_input_bytes(const executor_t *x)
{
    const tutti_buffer_t *src = &x->call->src;
    if (!src->counts || x->call->op)
        return (size_t)x->plan->blocks * x->slice * x->partial_size;
    size_t extent = 0;
    for (int block = 0; block < x->plan->blocks; block++)
        extent =
            max_size(extent, src->counts[block] ? src->offsets[block] + src->counts[block] : 0);
    return extent * x->call->element_size;
}

static bool open_lanes(executor_t *x)
{
    const plan_t *plan = x->plan;
    size_t transfers = 0;
    size_t pieces = 0;
    size_t most_transfers = 0;
    size_t most_pieces = 0;
    for (int i = 0; i < plan->step_count; i++) {
        if (i > 0 && plan->steps[i].round != plan->steps[i - 1].round)
            transfers = pieces = 0;
        if (plan->steps[i].kind == STEP_FOLD)
            continue;
        most_transfers = max_size(most_transfers, ++transfers);
        most_pieces = max_size(most_pieces, pieces += (size_t)plan->steps[i].count);
    }
    size_t slots = (size_t)plan->slots + (x->call->op == TUTTI_CUSTOM);
    size_t parts[] = {most_transfers * sizeof(tutti_transfer_t), most_pieces * sizeof(struct iovec),
                      slots * x->slice * x->partial_size, x->copies_input ? own_input_bytes(x) : 0,
                      x->lends_output ? (size_t)plan->blocks * x->slice * x->call->element_size
                                      : 0};
    size_t starts[COUNT_OF(parts)];
    size_t lane_bytes = CACHE_LINE;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        starts[i] = lane_bytes - CACHE_LINE;
        lane_bytes += round_up(parts[i], CACHE_LINE);
    }
    size_t lanes = 1;
    if (x->fragment_count > 1) {
        lanes = min_size(min_size(x->fragment_count, EXECUTOR_LANES),
                         max_size(WORKSPACE_BYTES / lane_bytes, 1));
        lanes = min_size(lanes, max_size(IN_FLIGHT_BYTES / (x->slice * x->partial_size), 2));
    }
    size_t shared_bytes = round_up(((size_t)plan->source_count + 1) * sizeof(void *), CACHE_LINE);
    if (!take_workspace(x, shared_bytes + lanes * lane_bytes))
        return false;
    x->sources = (const void **)x->workspace.base;
    x->lane_count = (int)lanes;
    for (size_t i = 0; i < lanes; i++) {
        char *base = x->workspace.base + shared_bytes + i * lane_bytes;
        x->lanes[i] = (lane_t){.transfers = (tutti_transfer_t *)(base + starts[0]),
                               .pieces = (struct iovec *)(base + starts[1]),
                               .scratch = base + starts[2],
                               .own_input = base + starts[3],
                               .own_output = base + starts[4]};
    }
    return true;
}

/* ---- A call ---- */

static void choose_types(executor_t *x)
{
    const tutti_descriptor_t *call = x->call;
    bool rounds_on_the_way = x->transport->may_round && call->op == TUTTI_SUM &&
                             call->element_size == 2 && call->order != TUTTI_ORDER_SERIAL;
    x->partials = call->op && call->op != TUTTI_CUSTOM && !rounds_on_the_way;
    x->partial_size = x->partials ? type_partial_size(call->type, call->op) : call->element_size;
    x->copies_input =
        x->partial_size != call->element_size || call->op == TUTTI_SCALED_SUM || call->clobbers;
    x->lends_output =
        call->collective == TUTTI_REDUCE && x->plan->rank != call->root && x->plan->blocks > 1;
}

static void choose_fragments(executor_t *x)
{
    const tutti_descriptor_t *call = x->call;
    size_t longest = max_size(call->src.count, call->dst.count);
    if (collective_is_vector(call->collective))
        longest = divide_up(longest, (size_t)x->plan->blocks);
    x->slice = longest;
    x->fragment_count = 1;
    size_t most_bytes = executor_slice_bytes(&x->transport->link, x->plan->blocks, x->plan->radix);
    if (longest * x->partial_size > most_bytes && !collective_infos[call->collective].pairwise) {
        /* Equal slices: a short last one would cost as many rounds as a full one. */
        x->fragment_count = divide_up(longest, max_size(most_bytes / x->partial_size, 1));
        x->slice = divide_up(longest, x->fragment_count);
    }
}

tutti_status_t executor_start(executor_t *x, tutti_descriptor_t *call)
{
    x->call = call;
    x->problem = NULL;
    x->next_fragment = 0;
    x->lane_count = 0;
    choose_types(x);
    choose_fragments(x);
    if (open_lanes(x))
        return executor_test(x);
    x->problem = "there is no memory for scratch space";
    return TUTTI_ERR_NO_MEMORY;
}

tutti_status_t executor_test(executor_t *x)
{
    bool busy = false;
    for (int i = 0; i < x->lane_count; i++) {
        tutti_status_t status = advance(x, &x->lanes[i]);
        if (status < 0) {
            executor_cancel(x);
            return status;
        }
        busy |= status == TUTTI_IN_PROGRESS;
    }
    if (busy || x->next_fragment < x->fragment_count)
        return TUTTI_IN_PROGRESS;
    return_workspace(x);
    return TUTTI_OK;
}

void executor_cancel(executor_t *x)
{
    for (lane_t *lane = x->lanes; lane < x->lanes + x->lane_count; lane++)
        for (int i = lane->transfers_done; i < lane->transfer_count; i++)
            x->transport->cancel(x->transport->self, &lane->transfers[i]);
    x->lane_count = 0;
    return_workspace(x);
}
