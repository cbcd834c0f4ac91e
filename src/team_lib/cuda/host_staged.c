/* Runs a call as the ranks with host memory do, on pinned copies of its buffers. This serves the
 * pairwise calls between hosts, and puts calls without data, such as a barrier, in a stream's
 * order. */
#include "team_lib/cuda/cuda.h"

static const char *prepare(run_t *run)
{
    size_t dst_at = round_up(run->src.bytes, 256);
    const char *problem = run_reserve(run, SPACE_PINNED, dst_at + run->dst.bytes);
    if (problem)
        return problem;
    run->src.staged = run->src.bytes > 0;
    run->dst.staged = run->dst.bytes > 0;
    run->src.base = run->src.staged ? run->spaces[SPACE_PINNED]->base : NULL;
    run->dst.base = run->dst.staged ? run->spaces[SPACE_PINNED]->base + dst_at : NULL;
    size_t blocks = run->call->src.counts || run->call->dst.counts ? (size_t)run->group->size : 1;
    run->lane.steps = (unsigned)run->src.staged + run->dst.staged;
    run->lane.launch.table_bytes = (uint32_t)table_bytes(blocks, 2 * blocks);
    run->lane.launch.blocks =
        table_blocks(max_size(run->src.bytes, run->dst.bytes), CUDA_MAX_FLAG_BLOCKS);
    return NULL;
}

static tutti_status_t run_on_host(run_t *run)
{
    tutti_status_t status = lane_idle(run);
    run->call->awaits_stream &= status != TUTTI_OK;
    return status == TUTTI_OK ? cuda_services->delegate(run->call, run->src.base, run->dst.base,
                                                        &run->now.requests[0])
                              : status;
}

static tutti_status_t finish(run_t *run)
{
    return lane_finish(run, false);
}

const schedule_t host_staged_schedule = {prepare,
                                         {run_stage_in, run_on_host, run_stage_out, finish}};
