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

/* An error is left to a real call, since NCCL_ALGO may rule out collectives that are never used. */
static void simulate(tutti_collective_t collective, size_t count, ncclRedOp_t op, ncclComm_t handle,
                     void *token, cudaStream_t stream)
{
    /* ncclSimInfo_t, which the build's header may be too old for. */
    struct {
        size_t size;
        unsigned magic, version;
        float microseconds;
    } estimate = {sizeof(estimate), 0x74685283, NCCL_VERSION(2, 22, 0), -1};
    nccl.GroupStart();
    if (collective == TUTTI_ALLREDUCE)
        nccl.AllReduce(token, token, count, ncclFloat32, op, handle, stream);
    else if (collective == TUTTI_REDUCE)
        nccl.Reduce(token, token, count, ncclFloat32, op, 0, handle, stream);
    else if (collective == TUTTI_REDUCE_SCATTER)
        nccl.ReduceScatter(token, token, count, ncclFloat32, op, handle, stream);
    else
        nccl.AllGather(token, token, count, ncclFloat32, handle, stream);
    nccl.GroupSimulateEnd(&estimate);
}

/* From 2.22 NCCL connects an algorithm when it first chooses it. So it does for a call that is only
 * simulated, whose buffers need not exist. Switches can add but not multiply, so the op matters. */
void warm_up_algorithms(ncclComm_t handle, int size, void *token, cudaStream_t stream)
{
    static const struct {
        tutti_collective_t collective;
        ncclRedOp_t op;
    } calls[] = {{TUTTI_ALLREDUCE, ncclSum},      {TUTTI_ALLREDUCE, ncclProd},
                 {TUTTI_REDUCE_SCATTER, ncclSum}, {TUTTI_REDUCE_SCATTER, ncclProd},
                 {TUTTI_ALLGATHER, ncclSum},      {TUTTI_REDUCE, ncclSum}};
    if (!nccl.GroupSimulateEnd)
        return;
    for (size_t count = 1; count * sizeof(float) * (size_t)size <= LARGEST_CALL_BYTES; count *= 2)
        for (size_t i = 0; i < COUNT_OF(calls); i++)
            simulate(calls[i].collective, count, calls[i].op, handle, token, stream);
}
