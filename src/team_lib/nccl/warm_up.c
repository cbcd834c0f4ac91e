#include "team_lib/nccl/warm_up.h"

#include <pthread.h>

#include "utils/basics.h"

enum { MAX_DEVICES = 64 };

/* NCCL's choice no longer changes above this. */
#define LARGEST_CALL_BYTES ((uint64_t)1 << 36)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tokens[MAX_DEVICES];

const char *warm_up_token(int device, cudaStream_t stream, void **token)
{
    if (device >= MAX_DEVICES)
        return "the host has too many GPUs";
    const char *problem = NULL;
    pthread_mutex_lock(&lock);
    if (!tokens[device] && !(problem = nccl_memory()->allocate_plain(1, &tokens[device])))
        problem = nccl_cuda_problem(cudaMemsetAsync(tokens[device], 0, 1, stream));
    *token = tokens[device];
    pthread_mutex_unlock(&lock);
    return problem;
}

static ncclResult_t simulate_end(ncclResult_t result)
{
    /* ncclSimInfo_t, which the build's header may be too old for. */
    struct {
        size_t size;
        unsigned magic, version;
        float microseconds;
    } estimate = {sizeof(estimate), 0x74685283, NCCL_VERSION(2, 22, 0), -1};
    ncclResult_t ended = nccl.GroupSimulateEnd(&estimate);
    return result == ncclSuccess ? ended : result;
}

static ncclResult_t simulate(tutti_collective_t collective, size_t count, ncclRedOp_t op,
                             ncclComm_t handle, void *token, cudaStream_t stream)
{
    ncclResult_t result = nccl.GroupStart();
    if (result != ncclSuccess)
        return result;
    switch (collective) {
    case TUTTI_ALLREDUCE:
        return simulate_end(nccl.AllReduce(token, token, count, ncclFloat32, op, handle, stream));
    case TUTTI_REDUCE:
        return simulate_end(nccl.Reduce(token, token, count, ncclFloat32, op, 0, handle, stream));
    case TUTTI_REDUCE_SCATTER:
        return simulate_end(
            nccl.ReduceScatter(token, token, count, ncclFloat32, op, handle, stream));
    default:
        return simulate_end(nccl.AllGather(token, token, count, ncclFloat32, handle, stream));
    }
}

/* From 2.22 NCCL connects an algorithm when it first chooses it. So it does for a call that is only
 * simulated, whose buffers need not exist. Switches can add but not multiply, so the op matters. */
ncclResult_t warm_up_algorithms(ncclComm_t handle, int size, void *token, cudaStream_t stream)
{
    static const struct {
        tutti_collective_t collective;
        ncclRedOp_t op;
    } calls[] = {{TUTTI_ALLREDUCE, ncclSum},      {TUTTI_ALLREDUCE, ncclProd},
                 {TUTTI_REDUCE_SCATTER, ncclSum}, {TUTTI_REDUCE_SCATTER, ncclProd},
                 {TUTTI_ALLGATHER, ncclSum},      {TUTTI_REDUCE, ncclSum}};
    ncclResult_t result = ncclSuccess;
    if (!nccl.GroupSimulateEnd)
        return result;
    for (size_t count = 1; count * sizeof(float) * (size_t)size <= LARGEST_CALL_BYTES; count *= 2)
        for (size_t i = 0; result == ncclSuccess && i < COUNT_OF(calls); i++)
            result = simulate(calls[i].collective, count, calls[i].op, handle, token, stream);
    return result;
}
