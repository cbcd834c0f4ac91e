/* Send, receive, and the collectives that only move blocks from rank to rank, as one exchange. Each
 * round moves a piece of every message, so the slots that they pass through are bounded. */
#include <stdlib.h>

#include "team_lib/cuda/cuda.h"

/* The staging is shared among at most this many peers, so that a piece is worth its round. */
enum { MAX_SHARES = 64 };

static bool is_message(const cuda_task_t *task)
{
    return traits_of(task->args)->point_to_point;
}

static size_t peer_count(const cuda_task_t *task)
{
    return is_message(task) ? 1 : (size_t)task->group->size;
}

/* ---- Preparing ---- */

/* The pieces have the same size on all ranks, and their number is each rank's own. */
static void cut(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    size_t share = cuda_staging_limit / min_size(peer_count(task), MAX_SHARES);
    size_t piece = share - share % CUDA_ALIGNMENT;
    size_t longest =
        max_size(task->src.bytes ? args->src.count : 0, task->dst.bytes ? args->dst.count : 0);
    task->fragments = (fragments_t){max_size(divide_up(longest, piece), 1), piece};
}

/* The slots given out so far in one kind of scratch. */
typedef struct {
    size_t bytes;
    bool has_send;
    size_t last_send;
} slots_t;

/* A block that goes to many peers has one slot. */
static void give_slot(const cuda_task_t *task, slots_t *slots, cuda_transfer_t *transfer)
{
    if (transfer->sends && slots->has_send && !task->args->src.per_rank) {
        transfer->slot = slots->last_send;
        return;
    }
    size_t most = exchange_packs_at_once(task) ? SIZE_MAX : task->fragments.slice;
    transfer->slot = slots->bytes;
    transfer->fills_slot = transfer->sends;
    slots->bytes += round_up(min_size(transfer->bytes, most), CUDA_ALIGNMENT);
    if (transfer->sends) {
        slots->has_send = true;
        slots->last_send = transfer->slot;
    }
}

/* The network may keep a window after a failure, so that is never in the caller's buffers. */
static void add_message(cuda_task_t *task, slots_t slots[SCRATCH_KINDS], bool sends, int peer)
{
    const tutti_buffer_t *buffer = sends ? &task->args->src : &task->args->dst;
    cuda_transfer_t transfer = {.sends = sends,
                                .peer = peer,
                                .at = tutti_block_offset(buffer, peer),
                                .bytes = tutti_block_count(buffer, peer)};
    if (transfer.bytes > 0 && !task_shares_host_with(task, peer))
        give_slot(task, &slots[SCRATCH_NETWORK], &transfer);
    else if (transfer.bytes > 0 && sends && task->src.staged)
        give_slot(task, &slots[SCRATCH_STAGING], &transfer);
    exchange_add(task, transfer);
}

static void add_messages(cuda_task_t *task, slots_t slots[SCRATCH_KINDS])
{
    const tutti_args_t *args = task->args;
    int rank = task->group->rank;
    task->messages = (message_t *)task->memory;
    if (is_message(task)) {
        add_message(task, slots, args->collective == TUTTI_SEND, args->root);
        return;
    }
    for (int peer = 0; peer < task->group->size; peer++) {
        if (collective_flows(args, peer, rank))
            add_message(task, slots, false, peer);
        if (collective_flows(args, rank, peer))
            add_message(task, slots, true, peer);
    }
}

static const char *reserve_slots(cuda_task_t *task, const slots_t slots[SCRATCH_KINDS])
{
    const char *problem = scratch_reserve(task, SCRATCH_STAGING, slots[SCRATCH_STAGING].bytes);
    if (!problem && slots[SCRATCH_STAGING].bytes > 0)
        problem = view_stage(task, &task->src, 0, true);
    if (!problem)
        problem = scratch_reserve(task, SCRATCH_NETWORK, slots[SCRATCH_NETWORK].bytes);
    return problem;
}

static const char *prepare(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    size_t peers = peer_count(task);
    ASSERT(args->element_size == 1);
    cut(task);
    const char *problem =
        scratch_allocate_on_host(task, exchange_bytes(2 * peers), peers * task->fragments.count);
    if (problem)
        return problem;
    /* These pages are never touched, and so cost nothing, unless a peer has host memory. */
    task->host_copy = malloc(task->src.bytes + task->dst.bytes + 1);
    if (!task->host_copy)
        return "out of memory";

    if (!is_message(task) || task_shares_host_with(task, args->root))
        task->src.staged = args->needs_input_copy || !view_share(task, &task->src);
    slots_t slots[SCRATCH_KINDS] = {0};
    add_messages(task, slots);
    if (slots[SCRATCH_STAGING].has_send || slots[SCRATCH_NETWORK].has_send)
        task->packings = exchange_packs_at_once(task) ? 1 : task->fragments.count;
    size_t pulls = task->dst.bytes > 0 ? task->fragments.count : 0;
    stream_order_declare(task, task->packings + pulls, table_bytes(peers, 2 * peers));
    return reserve_slots(task, slots);
}

/* ---- A round ---- */

static tutti_status_t pack(cuda_task_t *task, size_t round)
{
    if (round >= task->packings)
        return TUTTI_OK;
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    exchange_add_packing(task, round, stream_order_begin_step(task));
    return stream_order_take_step(task);
}

static tutti_status_t post(cuda_task_t *task, size_t round)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    task->core->awaits_stream = false;
    exchange_post(task, round);
    return TUTTI_OK;
}

static tutti_status_t pull(cuda_task_t *task, size_t round)
{
    (void)round;
    tutti_status_t status = exchange_await(task);
    if (status != TUTTI_OK || task->dst.bytes == 0)
        return status;
    status = exchange_add_copies(task, stream_order_begin_step(task));
    if (status != TUTTI_OK)
        return status;
    return stream_order_take_step(task);
}

static tutti_status_t confirm(cuda_task_t *task, size_t round)
{
    (void)round;
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    return exchange_confirm(task);
}

static tutti_status_t take_rounds(cuda_task_t *task)
{
    static round_stage_t *const stages[] = {pack, post, pull, confirm};
    return rounds_advance(task, stages, COUNT_OF(stages));
}

const schedule_t pairs_schedule = {prepare, {take_rounds, stream_order_finish}};
