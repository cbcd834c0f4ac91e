/* Send, receive and the pairwise collectives within a host. They exchange the same messages as on
 * host memory, but a sender offers its buffer's handle, and a receiver with CUDA memory copies
 * straight from there. Only for a peer with host memory do the bytes pass through the host. */
#include <stdlib.h>

#include "plan/collective.h"
#include "team_lib/cuda/cuda.h"

/* What goes with each of the run's transfers. */
typedef struct {
    bool sends;
    int peer;
    size_t at; /* in the buffer */
    struct iovec piece;
    tutti_handle_t handle;
} pair_t;

static size_t most_transfers(const run_t *run)
{
    return collective_infos[run->call->collective].point_to_point ? 1
                                                                  : 2 * (size_t)run->group->size;
}

static pair_t *pair_at(const run_t *run, int index)
{
    return (pair_t *)(run->transfers + most_transfers(run)) + index;
}

static const char *prepare(run_t *run)
{
    size_t count = most_transfers(run);
    bool near = run->team->placement.one_process;
    run->src.staged = run->src.bytes && (run->call->clobbers || !view_share(&run->src, near));
    const char *problem = run_reserve(run, SPACE_STAGING, run->src.staged * run->src.bytes);
    if (!problem && run->src.staged) {
        run->src.base = run->spaces[SPACE_STAGING]->base;
        problem = view_share(&run->src, near) ? NULL : "CUDA IPC is not available here";
    }
    /* Its pages cost nothing unless a peer turns out to have host memory. */
    if (!problem && !(run->fallback = malloc(run->src.bytes + run->dst.bytes + 1)))
        problem = "out of memory";
    problem = problem
                  ? problem
                  : run_allocate(run, count * (sizeof(tutti_transfer_t) + sizeof(pair_t)), count);
    run->transfers = (tutti_transfer_t *)run->memory;
    run->lane.steps = (unsigned)run->src.staged + (run->dst.bytes > 0);
    run->lane.launch.table_bytes = (uint32_t)table_bytes(count, 2 * count);
    return problem;
}

static void post(run_t *run, bool sends, int peer)
{
    const tutti_descriptor_t *call = run->call;
    const tutti_buffer_t *buffer = sends ? &call->src : &call->dst;
    size_t bytes = tutti_block_count(buffer, peer);
    size_t at = bytes ? tutti_block_offset(buffer, peer) : 0;
    pair_t *pair = pair_at(run, run->now.transfer_count);
    tutti_transfer_t *transfer = &run->transfers[run->now.transfer_count++];
    *pair = (pair_t){sends,
                     peer,
                     at,
                     {run->fallback + (sends ? 0 : run->src.bytes) + at, bytes},
                     sends ? run->src.handle : (tutti_handle_t){0}};
    pair->handle.offset += at;
    *transfer = cuda_services->transfer_for(call, peer);
    transfer->piece_count = bytes > 0;
    transfer->pieces = &pair->piece;
    transfer->bytes = bytes;
    transfer->device = bytes ? &pair->handle : NULL;
    (sends ? call->transport->send : call->transport->receive)(call->transport->self, transfer);
}

static bool flows(const tutti_descriptor_t *call, int from, int to)
{
    return call->collective == TUTTI_GATHERV
               ? to == call->root
               : call->collective != TUTTI_SCATTERV || from == call->root;
}

static tutti_status_t post_all(run_t *run)
{
    const tutti_descriptor_t *call = run->call;
    int rank = run->group->rank;
    tutti_status_t status = lane_idle(run);
    if (status != TUTTI_OK)
        return status;
    run->call->awaits_stream = false;
    if (collective_infos[call->collective].point_to_point) {
        post(run, call->collective == TUTTI_SEND, call->root);
        return TUTTI_OK;
    }
    for (int peer = 0; peer < run->group->size; peer++) {
        if (flows(call, peer, rank))
            post(run, false, peer);
        if (flows(call, rank, peer))
            post(run, true, peer);
    }
    return TUTTI_OK;
}

/* An enqueued call has put all its work on the stream long ago, and can add no copy now. */
static tutti_status_t copy_with_host(run_t *run, const pair_t *pair)
{
    if (run->lane.mode != LANE_HOST)
        return cuda_services->fail(run->group, TUTTI_ERR_MISMATCH,
                                   "an enqueued %s needs CUDA memory at both ends, and rank %d has "
                                   "host memory or receives from any rank",
                                   collective_infos[run->call->collective].name,
                                   run->group->world_ranks[pair->peer]);
    cudaStream_t stream;
    char *device = (pair->sends ? run->src.base : run->dst.base) + pair->at;
    const char *problem = lane_stream(run, &stream);
    /* With pageable memory the host's side of it is over when this returns. */
    problem = problem ? problem
                      : cuda_memory.copy(pair->sends ? pair->piece.iov_base : device,
                                         pair->sends ? device : pair->piece.iov_base,
                                         pair->piece.iov_len, stream);
    return problem ? run_fail(run, "copy through the host", problem) : lane_mark(run);
}

/* Waits for the receives to have their handles or their data, or else for all transfers to end. */
static tutti_status_t await(run_t *run, bool all)
{
    const tutti_transport_t *transport = run->call->transport;
    tutti_status_t result = TUTTI_OK;
    for (int i = 0; i < run->now.transfer_count; i++) {
        tutti_transfer_t *transfer = &run->transfers[i];
        const pair_t *pair = pair_at(run, i);
        tutti_status_t status = transport->test(transport->self, transfer);
        if (status < 0)
            return cuda_services->transfer_failed(run->call, transfer);
        if (transfer->paused && (pair->sends || all)) {
            tutti_status_t copied = pair->sends ? copy_with_host(run, pair) : TUTTI_OK;
            if (copied != TUTTI_OK)
                return copied;
            transport->resume(transport->self, transfer);
            run->call->moved = true;
        }
        if (status != TUTTI_OK && (all || (!pair->sends && !transfer->paused)))
            result = TUTTI_IN_PROGRESS;
    }
    return result;
}

static tutti_status_t pull(run_t *run)
{
    tutti_status_t status = await(run, false);
    if (status != TUTTI_OK || run->dst.bytes == 0)
        return status;
    cuda_table_t *table = lane_table(run);
    for (int i = 0; i < run->now.transfer_count && status == TUTTI_OK; i++) {
        const pair_t *pair = pair_at(run, i);
        char *from;
        if (pair->sends || pair->piece.iov_len == 0)
            continue;
        if (!run->transfers[i].paused)
            status = copy_with_host(run, pair);
        else if ((status = run_fail(run, "reach a peer's buffer",
                                    run_map(run, &pair->handle, &from))) == TUTTI_OK)
            table_copy(table, run->dst.base + pair->at, from, pair->piece.iov_len);
    }
    return status == TUTTI_OK ? lane_step(run) : status;
}

static tutti_status_t confirm(run_t *run)
{
    tutti_status_t status = lane_idle(run);
    return status == TUTTI_OK ? await(run, true) : status;
}

static tutti_status_t finish(run_t *run)
{
    return lane_finish(run, false);
}

const recipe_t pairs_recipe = {prepare, {run_stage_in, post_all, pull, confirm, finish}};
