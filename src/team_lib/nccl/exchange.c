/* nccl/exchange: NCCL moves the elements, and the executor reduces them in order. It is for
 * the calls whose arithmetic NCCL does not keep, and works in rounds, through scratch on the
 * stream.
 *
 * In a round, each rank gets one slice of every rank's input and reduces it. For a reduce_scatter
 * that is a part of its result. For an allreduce or a reduce it passes the reduced slice on. With n
 * ranks, each sends (n - 1) / n of the input, and for an allreduce as much again.
 *
 * A scan is a chain instead: a rank gets the accumulator of those before it, adds its input, and
 * sends that to the next. The rounds keep all ranks busy. */
#include <stdlib.h>

#include "coll/traits.h"
#include "team_lib/nccl/algorithms.h"
#include "utils/types.h"

/* A round of this size lasts far longer than its launches. Larger calls take larger rounds, since a
 * launch waits once the stream has about a thousand entries. */
#define ROUND_BYTES (32 * MIB)
enum { MAX_ROUNDS = 32 };

/* Slices are a multiple of this, which keeps them aligned for the executor's vectors. */
enum { SLICE_GRANULE = 16 };

typedef struct {
    communicator_t *communicator;
    const tutti_args_t *args;
    const collective_traits_t *traits;
    int rank, size;
    const char *src;
    cudaStream_t stream;

    /* Only its sender knows a rank's scale, so scaled sums travel as accumulators, as scans do. */
    bool sends_accumulators;
    size_t wire_size;
    size_t width;  /* the most elements in a slice */
    char *scratch; /* slots of `width` wire elements */

    tutti_device_transfer_t *transfers; /* room for two for each rank */
    int transfer_count;
    const void **sources; /* one for each rank */
} exchange_t;

typedef struct {
    size_t offset, count; /* in elements of the input */
} slice_t;

/* ---- Steps ---- */

static char *slot(const exchange_t *exchange, int index)
{
    return exchange->scratch + (size_t)index * exchange->width * exchange->wire_size;
}

static const char *input_at(const exchange_t *exchange, size_t offset)
{
    return exchange->src + offset * exchange->args->element_size;
}

static char *output_at(const exchange_t *exchange, size_t offset)
{
    return exchange->args->dst.base + offset * exchange->args->element_size;
}

static void add_transfer(exchange_t *exchange, int peer, bool sends, const char *address,
                         size_t bytes)
{
    ASSERT(exchange->transfer_count < 2 * exchange->size);
    if (bytes > 0)
        exchange->transfers[exchange->transfer_count++] =
            (tutti_device_transfer_t){peer, sends, (char *)address, bytes};
}

static const char *launch_transfers(exchange_t *exchange)
{
    int count = exchange->transfer_count;
    exchange->transfer_count = 0;
    return communicator_transfer(exchange->communicator, exchange->transfers, count,
                                 exchange->stream);
}

/* `how` has the sources, the count, and which side holds accumulators. */
static const char *reduce(const exchange_t *exchange, tutti_local_reduce_t how, void *output)
{
    const tutti_args_t *args = exchange->args;
    how.type = args->type;
    how.op = args->op;
    how.divisor = collective_contributors(args->collective, exchange->rank, exchange->size);
    how.scales = &args->scale;
    how.device_scale = args->device_scale;
    how.outputs = &output;
    how.output_count = 1;
    ASSERT(args->op != TUTTI_SCALED_SUM || how.from_accumulators || how.source_count == 1);
    return nccl_services->executor(TUTTI_MEMORY_CUDA)->reduce(&how, exchange->stream);
}

static const char *widen(const exchange_t *exchange, slice_t slice, char *accumulators)
{
    const void *source = input_at(exchange, slice.offset);
    tutti_local_reduce_t how = {
        .to_accumulators = true, .source_count = 1, .sources = &source, .count = slice.count};
    return slice.count ? reduce(exchange, how, accumulators) : NULL;
}

/* ---- Slices ----
 *
 * Slot r takes what rank r sends, and this rank's own slot its result if that has no other place.
 * Slot size + r holds the accumulators that go to rank r. */

/* What `owner` reduces in that round. */
static slice_t slice_of(const exchange_t *exchange, size_t round, int owner)
{
    const tutti_buffer_t *src = &exchange->args->src;
    size_t width = exchange->width;
    size_t index = src->per_rank ? round : round * (size_t)exchange->size + (size_t)owner;
    size_t count = window_length(tutti_block_count(src, owner), index * width, width);
    return (slice_t){count ? tutti_block_offset(src, owner) + index * width : 0, count};
}

/* Slices that follow each other both in the input and in the slots take one kernel. */
static const char *widen_slices(const exchange_t *exchange, size_t round)
{
    const char *problem = NULL;
    for (int first = 0, end = 0; !problem && first < exchange->size; first = end) {
        slice_t run = slice_of(exchange, round, first);
        for (end = first + 1; end < exchange->size; end++) {
            slice_t next = slice_of(exchange, round, end);
            if (run.count != (size_t)(end - first) * exchange->width ||
                next.offset != run.offset + run.count)
                break;
            run.count += next.count;
        }
        problem = widen(exchange, run, slot(exchange, exchange->size + first));
    }
    return problem;
}

static const char *swap_slices(exchange_t *exchange, size_t round)
{
    size_t own_bytes = slice_of(exchange, round, exchange->rank).count * exchange->wire_size;
    for (int peer = 0; peer < exchange->size; peer++) {
        slice_t slice = slice_of(exchange, round, peer);
        const char *outgoing = exchange->sends_accumulators ? slot(exchange, exchange->size + peer)
                                                            : input_at(exchange, slice.offset);
        exchange->sources[peer] = peer == exchange->rank ? outgoing : slot(exchange, peer);
        if (peer == exchange->rank)
            continue;
        add_transfer(exchange, peer, true, outgoing, slice.count * exchange->wire_size);
        add_transfer(exchange, peer, false, slot(exchange, peer), own_bytes);
    }
    return launch_transfers(exchange);
}

static char *result_of(const exchange_t *exchange, size_t round)
{
    if (exchange->args->src.per_rank)
        return output_at(exchange, round * exchange->width);
    if (!exchange->args->dst.base)
        return slot(exchange, exchange->rank);
    return output_at(exchange, slice_of(exchange, round, exchange->rank).offset);
}

typedef struct {
    const char *own;
    char *all;
    size_t bytes;
    cudaStream_t stream;
} allgather_t;

static ncclResult_t call_allgather(ncclComm_t handle, const void *work)
{
    const allgather_t *call = work;
    return nccl.AllGather(call->own, call->all, call->bytes, ncclUint8, handle, call->stream);
}

static const char *spread_results(exchange_t *exchange, size_t round)
{
    const tutti_args_t *args = exchange->args;
    const char *own = result_of(exchange, round);
    size_t own_bytes = slice_of(exchange, round, exchange->rank).count * args->element_size;
    bool to_all = !exchange->traits->to_root;
    if (to_all && slice_of(exchange, round, exchange->size - 1).count == exchange->width) {
        char *all = output_at(exchange, slice_of(exchange, round, 0).offset);
        return communicator_call(exchange->communicator, call_allgather,
                                 &(allgather_t){own, all, own_bytes, exchange->stream});
    }
    for (int peer = 0; peer < exchange->size; peer++) {
        slice_t slice = slice_of(exchange, round, peer);
        if (peer != exchange->rank && (to_all || peer == args->root))
            add_transfer(exchange, peer, true, own, own_bytes);
        if (peer != exchange->rank && args->dst.base)
            add_transfer(exchange, peer, false, output_at(exchange, slice.offset),
                         slice.count * args->element_size);
    }
    return launch_transfers(exchange);
}

static const char *run_slices(exchange_t *exchange, size_t round)
{
    tutti_local_reduce_t how = {.from_accumulators = exchange->sends_accumulators,
                                .source_count = exchange->size,
                                .sources = exchange->sources,
                                .count = slice_of(exchange, round, exchange->rank).count,
                                .as_tree = exchange->args->order == TUTTI_ORDER_TREE};
    const char *problem = exchange->sends_accumulators ? widen_slices(exchange, round) : NULL;
    if (!problem)
        problem = swap_slices(exchange, round);
    if (!problem && how.count > 0)
        problem = reduce(exchange, how, result_of(exchange, round));
    if (!problem && exchange->traits->is_vector)
        problem = spread_results(exchange, round);
    return problem;
}

/* ---- The chain ---- */

/* The accumulators of the ranks before this one, and those that include it. */
enum { SLOT_BEFORE, SLOT_WITH_OWN, CHAIN_SLOTS };

static const char *extend_chain(exchange_t *exchange, slice_t slice)
{
    size_t bytes = slice.count * exchange->wire_size;
    char *before = slot(exchange, SLOT_BEFORE);
    char *with_own = slot(exchange, SLOT_WITH_OWN);
    const char *problem = widen(exchange, slice, with_own);
    if (problem || exchange->rank == 0)
        return problem;
    add_transfer(exchange, exchange->rank - 1, false, before, bytes);
    problem = launch_transfers(exchange);
    tutti_local_reduce_t how = {.from_accumulators = true,
                                .to_accumulators = true,
                                .source_count = 2,
                                .sources = (const void *[]){before, with_own},
                                .count = slice.count};
    return problem ? problem : reduce(exchange, how, with_own);
}

static const char *run_chain(exchange_t *exchange, size_t round)
{
    const tutti_args_t *args = exchange->args;
    size_t offset = round * exchange->width;
    slice_t slice = {offset, window_length(args->src.count, offset, exchange->width)};
    const char *problem = extend_chain(exchange, slice);
    if (problem)
        return problem;
    if (exchange->rank + 1 < exchange->size)
        add_transfer(exchange, exchange->rank + 1, true, slot(exchange, SLOT_WITH_OWN),
                     slice.count * exchange->wire_size);
    problem = launch_transfers(exchange);
    if (problem || !args->dst.base)
        return problem;
    const void *result =
        slot(exchange, args->collective == TUTTI_SCAN ? SLOT_WITH_OWN : SLOT_BEFORE);
    tutti_local_reduce_t how = {
        .from_accumulators = true, .source_count = 1, .sources = &result, .count = slice.count};
    return reduce(exchange, how, output_at(exchange, offset));
}

/* ---- Rounds ---- */

static const char *run_rounds(exchange_t *exchange)
{
    const tutti_queue_ops_t *queues = nccl_services->queues();
    const tutti_buffer_t *src = &exchange->args->src;
    bool is_chain = exchange->traits->is_prefix;
    int slots = is_chain ? CHAIN_SLOTS : exchange->size * (1 + exchange->sends_accumulators);
    size_t slot_bytes = (size_t)slots * exchange->wire_size;
    /* The most elements that a rank reduces. */
    size_t share =
        is_chain || src->per_rank ? src->count : divide_up(src->count, (size_t)exchange->size);
    size_t rounds = min_size(divide_up(share * slot_bytes, ROUND_BYTES), MAX_ROUNDS);
    exchange->width = round_up(divide_up(share, rounds), SLICE_GRANULE);

    void *scratch;
    const char *problem =
        queues->allocate(exchange->stream, exchange->width * slot_bytes, &scratch);
    if (problem)
        return problem;
    exchange->scratch = scratch;
    for (size_t round = 0; !problem && round * exchange->width < share; round++)
        problem = is_chain ? run_chain(exchange, round) : run_slices(exchange, round);
    const char *not_released = queues->release(exchange->stream, scratch);
    return problem ? problem : not_released;
}

const char *exchange_launch(communicator_t *communicator, const tutti_task_t *task,
                            const tutti_launch_t *launch)
{
    const tutti_args_t *args = task->args;
    size_t size = (size_t)task->group->size;
    bool sends_accumulators = traits_of(args)->is_prefix || args->op == TUTTI_SCALED_SUM;
    exchange_t exchange = {.communicator = communicator,
                           .args = args,
                           .traits = traits_of(args),
                           .rank = task->group->rank,
                           .size = task->group->size,
                           .src = launch->src,
                           .stream = launch->stream,
                           .sends_accumulators = sends_accumulators,
                           .wire_size = sends_accumulators
                                            ? type_accumulator_size(args->type, args->op)
                                            : args->element_size,
                           .transfers = malloc(2 * size * sizeof(tutti_device_transfer_t)),
                           .sources = malloc(size * sizeof(void *))};
    ASSERT(args->op && args->bytes > 0);
    const char *problem =
        exchange.transfers && exchange.sources ? run_rounds(&exchange) : "out of memory";
    free(exchange.transfers);
    free(exchange.sources);
    return problem;
}
