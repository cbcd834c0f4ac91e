/* Send, receive, and the collectives that only move blocks from rank to rank, as one exchange. */
#include <stdlib.h>

#include "team_lib/cuda/cuda.h"

static bool is_message(const cuda_task_t *task)
{
    return traits_of(task->args)->point_to_point;
}

static bool leaves_host(const cuda_task_t *task)
{
    if (is_message(task))
        return !task_shares_host_with(task, task->args->root);
    return !task->group->one_host;
}

/* An RMA request cannot be cancelled, so it never gets the caller's buffers. The bounce buffer of
 * the result follows that of the input. */
static size_t bounce_offset(const cuda_task_t *task, bool sends)
{
    return sends ? 0 : round_up(task->src.bytes, CUDA_ALIGNMENT);
}

static char *bounce_of(const cuda_task_t *task, bool sends)
{
    return task->scratch[SCRATCH_NETWORK]->base + bounce_offset(task, sends);
}

/* Makes the input reachable for the receivers on this host. */
static const char *share_input(cuda_task_t *task)
{
    bool within_process = task->team->placement.one_process;
    if (task->src.bytes == 0 || (is_message(task) && leaves_host(task)))
        return NULL;
    if (!task->args->needs_input_copy && view_share(&task->src, within_process))
        return NULL;
    const char *problem = scratch_reserve(task, SCRATCH_STAGING, task->src.bytes);
    if (problem)
        return problem;
    task->src.staged = true;
    task->src.base = task->scratch[SCRATCH_STAGING]->base;
    return view_share(&task->src, within_process) ? NULL : "CUDA IPC is not available here";
}

static const char *prepare(cuda_task_t *task)
{
    size_t peers = is_message(task) ? 1 : (size_t)task->group->size;
    size_t messages = is_message(task) ? 1 : 2 * peers;
    const char *problem = share_input(task);
    if (!problem && leaves_host(task))
        problem =
            scratch_reserve(task, SCRATCH_NETWORK, bounce_offset(task, false) + task->dst.bytes);
    if (!problem)
        problem = scratch_allocate_on_host(task, exchange_bytes(messages), peers);
    if (problem)
        return problem;
    task->messages = (message_t *)task->memory;
    /* These pages are never touched, and so cost nothing, unless a peer has host memory. */
    task->host_copy = malloc(task->src.bytes + task->dst.bytes + 1);
    if (!task->host_copy)
        return "out of memory";

    view_declare_staging(task);
    if (leaves_host(task) && task->src.bytes > 0)
        view_declare_copy(task, &task->args->src);
    if (task->dst.bytes > 0)
        stream_order_declare(task, 1, table_bytes(peers, 2 * peers));
    return NULL;
}

static tutti_status_t fill_bounce_buffer(cuda_task_t *task)
{
    const tutti_buffer_t *src = &task->args->src;
    if (!leaves_host(task) || task->src.bytes == 0)
        return TUTTI_OK;
    return view_copy_blocks(task, src, bounce_of(task, true), src->base);
}

static tutti_status_t post(cuda_task_t *task, bool sends, int peer)
{
    const tutti_buffer_t *buffer = sends ? &task->args->src : &task->args->dst;
    cuda_transfer_t transfer = {.sends = sends,
                                .peer = peer,
                                .bytes = tutti_block_count(buffer, peer),
                                .handle = task->src.handle};
    if (transfer.bytes > 0) {
        size_t at = tutti_block_offset(buffer, peer);
        transfer.handle.offset += at;
        transfer.address = (sends ? task->src.base : task->dst.base) + at;
        transfer.host_copy = task->host_copy + (sends ? 0 : task->src.bytes) + at;
        transfer.bounce = leaves_host(task) ? bounce_of(task, sends) + at : NULL;
    }
    return exchange_post(task, transfer);
}

static bool flows(const tutti_args_t *args, int from, int to)
{
    const collective_traits_t *traits = traits_of(args);
    return collective_uses(traits->src_users, from, args->root) &&
           collective_uses(traits->dst_users, to, args->root);
}

static tutti_status_t post_all(cuda_task_t *task)
{
    const tutti_args_t *args = task->args;
    int rank = task->group->rank;
    ASSERT(args->element_size == 1);
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    task->core->awaits_stream = false;
    if (is_message(task))
        return post(task, args->collective == TUTTI_SEND, args->root);
    for (int peer = 0; peer < task->group->size; peer++) {
        if (flows(args, peer, rank))
            status = post(task, false, peer);
        if (status != TUTTI_OK)
            return status;
        if (flows(args, rank, peer))
            status = post(task, true, peer);
        if (status != TUTTI_OK)
            return status;
    }
    return TUTTI_OK;
}

static tutti_status_t pull(cuda_task_t *task)
{
    tutti_status_t status = exchange_await(task);
    if (status != TUTTI_OK || task->dst.bytes == 0)
        return status;
    status = exchange_add_copies(task, stream_order_begin_step(task));
    if (status != TUTTI_OK)
        return status;
    return stream_order_take_step(task);
}

static tutti_status_t confirm(cuda_task_t *task)
{
    tutti_status_t status = stream_order_await(task);
    if (status != TUTTI_OK)
        return status;
    return exchange_confirm(task);
}

const schedule_t pairs_schedule = {
    prepare, {view_stage_in, fill_bounce_buffer, post_all, pull, confirm, stream_order_finish}};
