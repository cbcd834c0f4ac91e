/* Send, receive, and the collectives that only move blocks from rank to rank, as one exchange. */
#include <stdlib.h>

#include "coll/traits.h"
#include "team_lib/cuda/cuda.h"

static bool is_message(const run_t *run)
{
    return collective_traits[run->call->collective].point_to_point;
}

static bool leaves_host(const run_t *run)
{
    return is_message(run) ? !run_is_near(run, run->call->root) : !run->group->one_host;
}

/* The network cannot be stopped, so it gets copies of both buffers, one after the other. */
static char *bounce_of(const run_t *run, bool sends)
{
    return run->spaces[SPACE_NETWORK]->base + (sends ? 0 : round_up(run->src.bytes, 256));
}

static const char *prepare(run_t *run)
{
    size_t count = is_message(run) ? 1 : 2 * (size_t)run->group->size;
    bool near = run->team->placement.one_process;
    bool far = leaves_host(run);
    run->lane.chains = !run->call->host_algorithm;
    run->src.staged = run->src.bytes && !(far && is_message(run)) &&
                      (run->call->needs_input_copy || !view_share(&run->src, near));
    const char *problem = run_reserve(run, SPACE_STAGING, run->src.staged * run->src.bytes);
    problem = problem ? problem
                      : run_reserve(run, SPACE_NETWORK,
                                    far * (round_up(run->src.bytes, 256) + run->dst.bytes));
    if (!problem && run->src.staged) {
        run->src.base = run->spaces[SPACE_STAGING]->base;
        problem = view_share(&run->src, near) ? NULL : "CUDA IPC is not available here";
    }
    /* Its pages cost nothing unless a peer turns out to have host memory. */
    if (!problem && !(run->fallback = malloc(run->src.bytes + run->dst.bytes + 1)))
        problem = "out of memory";
    problem = problem ? problem : run_allocate(run, exchange_bytes(count), count);
    run->messages = (message_t *)run->memory;
    run->lane.steps = (unsigned)run->src.staged + (far && run->src.bytes) + (run->dst.bytes > 0);
    run->lane.launch.table_bytes = (uint32_t)table_bytes(count, 2 * count);
    return problem;
}

static tutti_status_t copy_for_network(run_t *run)
{
    return leaves_host(run) && run->src.bytes
               ? run_copy_blocks(run, &run->call->src, bounce_of(run, true), run->call->src.base)
               : TUTTI_OK;
}

static tutti_status_t post(run_t *run, bool sends, int peer)
{
    const tutti_buffer_t *buffer = sends ? &run->call->src : &run->call->dst;

    size_t bytes = tutti_block_count(buffer, peer);
    size_t at = bytes ? tutti_block_offset(buffer, peer) : 0;
    parcel_t parcel = {sends, peer, bytes, .handle = run->src.handle};
    parcel.handle.offset += at;
    if (bytes) {
        parcel.address = (sends ? run->src.base : run->dst.base) + at;
        parcel.fallback = run->fallback + (sends ? 0 : run->src.bytes) + at;
        parcel.bounce = leaves_host(run) ? bounce_of(run, sends) + at : NULL;
    }
    return exchange_post(run, parcel);
}

static bool flows(const tutti_args_t *call, int from, int to)
{
    const collective_traits_t *info = &collective_traits[call->collective];
    return collective_uses(info->src_users, from, call->root) &&
           collective_uses(info->dst_users, to, call->root);
}

static tutti_status_t post_all(run_t *run)
{
    const tutti_args_t *call = run->call;
    int rank = run->group->rank;
    tutti_status_t status = lane_idle(run);
    if (status != TUTTI_OK)
        return status;
    run->call->awaits_stream = false;
    if (is_message(run))
        return post(run, call->collective == TUTTI_SEND, call->root);
    for (int peer = 0; peer < run->group->size && status == TUTTI_OK; peer++) {
        if (flows(call, peer, rank))
            status = post(run, false, peer);
        if (flows(call, rank, peer) && status == TUTTI_OK)
            status = post(run, true, peer);
    }
    return status;
}

static tutti_status_t pull(run_t *run)
{
    tutti_status_t status = exchange_await(run);
    if (status != TUTTI_OK || run->dst.bytes == 0)
        return status;
    status = exchange_add_copies(run, lane_table(run));
    return status == TUTTI_OK ? lane_step(run) : status;
}

static tutti_status_t confirm(run_t *run)
{
    tutti_status_t status = lane_idle(run);
    return status == TUTTI_OK ? exchange_confirm(run) : status;
}

static tutti_status_t finish(run_t *run)
{
    return lane_finish(run, false);
}

const schedule_t pairs_schedule = {
    prepare, {run_stage_in, copy_for_network, post_all, pull, confirm, finish}};
