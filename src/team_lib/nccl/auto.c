/* nccl/auto: each call is one call or one group of NCCL's, which chooses the algorithm. */
#include "coll/traits.h"
#include "team_lib/nccl/algorithms.h"
#include "utils/types.h"

/* NCCL's integer average can overflow. Its minimum and maximum of floats drop NaNs. It rounds
 * 16-bit accumulators, which only a sum allows. */
#define INTEGER_OPS (OP_BIT(TUTTI_SUM) | OP_BIT(TUTTI_PROD) | OP_BIT(TUTTI_MIN) | OP_BIT(TUTTI_MAX))
#define FLOAT_OPS (OP_BIT(TUTTI_SUM) | OP_BIT(TUTTI_PROD) | OP_BIT(TUTTI_AVG))

static const struct {
    ncclDataType_t type;
    unsigned ops;
} types[TYPE_COUNT] = {
    [TUTTI_INT8] = {ncclInt8, INTEGER_OPS},
    [TUTTI_UINT8] = {ncclUint8, INTEGER_OPS},
    [TUTTI_INT32] = {ncclInt32, INTEGER_OPS},
    [TUTTI_UINT32] = {ncclUint32, INTEGER_OPS},
    [TUTTI_INT64] = {ncclInt64, INTEGER_OPS},
    [TUTTI_UINT64] = {ncclUint64, INTEGER_OPS},
    [TUTTI_FLOAT16] = {ncclFloat16, OP_BIT(TUTTI_SUM)},
    [TUTTI_BFLOAT16] = {ncclBfloat16, OP_BIT(TUTTI_SUM)},
    [TUTTI_FLOAT32] = {ncclFloat32, FLOAT_OPS},
    [TUTTI_FLOAT64] = {ncclFloat64, FLOAT_OPS},
};

/* From TUTTI_SUM on. */
static const ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};

typedef struct {
    const tutti_group_t *group;
    const tutti_args_t *args;
    const char *src;
    char *dst;
    ncclDataType_t type;
    ncclRedOp_t op;
    cudaStream_t stream;
} call_t;

bool auto_keeps_arithmetic(const tutti_args_t *args)
{
    return !args->op || types[args->type].ops & OP_BIT(args->op);
}

bool auto_needs_all_pairs(const tutti_args_t *args)
{
    return args->collective == TUTTI_ALLTOALL || args->collective == TUTTI_GATHER ||
           args->collective == TUTTI_SCATTER;
}

/* Alltoall, gather and scatter. NCCL copies the block that a rank sends to itself. */
static ncclResult_t swap_blocks(ncclComm_t handle, const call_t *call, int peer)
{
    const tutti_args_t *args = call->args;
    bool sends = call->src && (args->src.per_rank || peer == args->root);
    bool receives = args->dst.base && (args->dst.per_rank || peer == args->root);
    const char *from = sends ? call->src + tutti_block_offset(&args->src, peer) : NULL;
    char *to = receives ? args->dst.base + tutti_block_offset(&args->dst, peer) : NULL;
    ncclResult_t result = ncclSuccess;
    if (peer == call->group->rank && from == to)
        return result;
    if (sends)
        result = nccl.Send(from, args->src.count, ncclUint8, peer, handle, call->stream);
    if (receives && result == ncclSuccess)
        result = nccl.Recv(to, args->dst.count, ncclUint8, peer, handle, call->stream);
    return result;
}

/* Allgatherv. */
static ncclResult_t broadcast_block(ncclComm_t handle, const call_t *call, int root)
{
    const tutti_buffer_t *dst = &call->args->dst;
    if (dst->counts[root] == 0)
        return ncclSuccess;
    char *block = dst->base + dst->offsets[root];
    return nccl.Broadcast(root == call->group->rank ? call->src : block, block, dst->counts[root],
                          ncclUint8, root, handle, call->stream);
}

/* Reduce_scatterv. */
static ncclResult_t reduce_block(ncclComm_t handle, const call_t *call, int root)
{
    const tutti_args_t *args = call->args;
    if (args->src.counts[root] == 0)
        return ncclSuccess;
    return nccl.Reduce(call->src + args->src.offsets[root] * args->element_size,
                       root == call->group->rank ? call->dst : NULL, args->src.counts[root],
                       call->type, call->op, root, handle, call->stream);
}

static ncclResult_t for_each_rank(ncclComm_t handle, const call_t *call,
                                  ncclResult_t (*add)(ncclComm_t, const call_t *, int rank))
{
    ncclResult_t result = nccl.GroupStart();
    for (int rank = 0; result == ncclSuccess && rank < call->group->size; rank++)
        result = add(handle, call, rank);
    return nccl_end_group(result);
}

static ncclResult_t call_collective(ncclComm_t handle, const void *work)
{
    const call_t *call = work;
    const tutti_args_t *args = call->args;
    const char *src = call->src;
    char *dst = call->dst;
    size_t count = args->src.count;
    switch (args->collective) {
    case TUTTI_BROADCAST:
        return nccl.Broadcast(src, dst, count, call->type, args->root, handle, call->stream);
    case TUTTI_ALLREDUCE:
        return nccl.AllReduce(src, dst, count, call->type, call->op, handle, call->stream);
    case TUTTI_REDUCE:
        return nccl.Reduce(src, dst, count, call->type, call->op, args->root, handle, call->stream);
    case TUTTI_REDUCE_SCATTER:
        return nccl.ReduceScatter(src, dst, count, call->type, call->op, handle, call->stream);
    case TUTTI_ALLGATHER:
        return nccl.AllGather(src, dst, count, call->type, handle, call->stream);
    case TUTTI_REDUCE_SCATTERV:
        return for_each_rank(handle, call, reduce_block);
    case TUTTI_ALLGATHERV:
        return for_each_rank(handle, call, broadcast_block);
    default:
        ASSERT(auto_needs_all_pairs(args));
        return for_each_rank(handle, call, swap_blocks);
    }
}

/* NCCL's kernels fault on an element that is not aligned to its size. Only this rank knows that its
 * buffers are such, so it makes the same call as the others, on scratch. */
static const char *reduce_aligned_copies(communicator_t *communicator, call_t call)
{
    const tutti_queue_ops_t *queues = nccl_services->queues();
    const tutti_executor_ops_t *executor = nccl_services->executor(TUTTI_MEMORY_CUDA);
    const tutti_args_t *args = call.args;
    size_t src_bytes = buffer_reach(&args->src, call.group->size) * args->element_size;
    size_t dst_at = round_up(src_bytes, CACHE_LINE);
    size_t dst_bytes = args->dst.base ? args->dst.count * args->element_size : 0;
    void *scratch;
    const char *problem = queues->allocate(call.stream, dst_at + dst_bytes, &scratch);
    if (problem)
        return problem;
    problem = executor->copy(scratch, call.src, src_bytes, call.stream);
    call.src = scratch;
    call.dst = dst_bytes ? (char *)scratch + dst_at : NULL;
    if (!problem)
        problem = communicator_call(communicator, call_collective, &call);
    if (!problem && dst_bytes)
        problem = executor->copy(args->dst.base, call.dst, dst_bytes, call.stream);
    const char *not_released = queues->release(call.stream, scratch);
    return problem ? problem : not_released;
}

/* On a one-way communicator the sender is rank 0. */
static const char *launch_message(communicator_t *communicator, const tutti_launch_t *launch)
{
    ASSERT(launch->transfer_count == 1);
    tutti_device_transfer_t transfer = launch->transfers[0];
    transfer.peer = transfer.sends ? 1 : 0;
    return communicator_transfer(communicator, &transfer, 1, launch->stream);
}

const char *auto_launch(communicator_t *communicator, const tutti_task_t *task,
                        const tutti_launch_t *launch)
{
    const tutti_args_t *args = task->args;
    if (traits_of(args)->point_to_point)
        return launch_message(communicator, launch);
    if (traits_of(args)->sizes_are_pairwise)
        return communicator_transfer(communicator, launch->transfers, launch->transfer_count,
                                     launch->stream);
    call_t call = {.group = task->group,
                   .args = args,
                   .src = launch->src,
                   .dst = args->dst.base,
                   .type = args->op ? types[args->type].type : ncclUint8,
                   .op = ops[args->op ? args->op - TUTTI_SUM : 0],
                   .stream = launch->stream};
    if (((uintptr_t)call.src | (uintptr_t)call.dst) % args->element_size != 0)
        return reduce_aligned_copies(communicator, call);
    return communicator_call(communicator, call_collective, &call);
}
