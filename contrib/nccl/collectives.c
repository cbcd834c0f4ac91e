/* The entry points of the collectives, send and receive. Tutti checks the buffers. */
#include <stddef.h>

#include "elements.h"
#include "errors.h"
#include "group.h"

static ncclResult_t check(call_t *call, ncclDataType_t type, ncclRedOp_t op)
{
    ncclResult_t result = comm_check_idle(call->function, call->comm, STATE_BIT(COMM_READY));
    if (result != ncclSuccess || (result = elements_read_type(call, type)) != ncclSuccess)
        return result;
    if (call->root < 0 || call->root >= call->comm->size)
        return error_refuse("%s: the %s %d is not a rank of this communicator of %d",
                            call->function, call_is_message(call) ? "peer" : "root", call->root,
                            call->comm->size);
    return elements_read_op(call, op);
}

static ncclResult_t submit(call_t *call, ncclDataType_t type, ncclRedOp_t op)
{
    ncclResult_t result = check(call, type, op);
    return result == ncclSuccess ? group_add_call(call) : group_refuse(result);
}

/* In a function whose parameters have NCCL's usual names. */
#define CALL(name, its_kind, ...) \
    (&(call_t){"nccl" #name, its_kind, comm, stream, .count = count, __VA_ARGS__})

#ifdef NCCL_COLLCONFIG_INITIALIZER
/* All else in a call's config is a hint for NCCL's own kernels. */
static ncclResult_t submit_with_config(call_t *call, ncclDataType_t type, ncclRedOp_t op,
                                       const ncclCollConfig_t *config)
{
    const ncclCollConfig_t fresh = NCCL_COLLCONFIG_INITIALIZER;
    if (config && config->magic != fresh.magic)
        return group_refuse(error_refuse(
            "%s: the config does not come from NCCL_COLLCONFIG_INITIALIZER", call->function));
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0)
    if (config && config->size > offsetof(ncclCollConfig_t, launchCompletionEvent))
        call->launch_event = config->launchCompletionEvent;
#endif
    return submit(call, type, op);
}

#define WITH_CONFIG(name, kind, its_op, its_root, ...)                                        \
    NCCL_FUNCTION(ncclResult_t, name##Config, const void *src, void *dst, size_t count,       \
                  __VA_ARGS__, ncclComm_t comm, cudaStream_t stream,                          \
                  const ncclCollConfig_t *config)                                             \
    {                                                                                         \
        return submit_with_config(                                                            \
            CALL(name##Config, kind, .src = src, .dst = dst, .root = its_root), type, its_op, \
            config);                                                                          \
    }
#else
#define WITH_CONFIG(...)
#endif

/* The last arguments are its parameters between the count and the communicator. */
#define COLLECTIVE(name, kind, its_op, its_root, ...)                                            \
    NCCL_FUNCTION(ncclResult_t, name, const void *src, void *dst, size_t count, __VA_ARGS__,     \
                  ncclComm_t comm, cudaStream_t stream)                                          \
    {                                                                                            \
        return submit(CALL(name, kind, .src = src, .dst = dst, .root = its_root), type, its_op); \
    }                                                                                            \
    WITH_CONFIG(name, kind, its_op, its_root, __VA_ARGS__)

COLLECTIVE(AllReduce, CALL_ALLREDUCE, op, 0, ncclDataType_t type, ncclRedOp_t op)
COLLECTIVE(Reduce, CALL_REDUCE, op, root, ncclDataType_t type, ncclRedOp_t op, int root)
COLLECTIVE(ReduceScatter, CALL_REDUCE_SCATTER, op, 0, ncclDataType_t type, ncclRedOp_t op)
COLLECTIVE(Broadcast, CALL_BROADCAST, ncclSum, root, ncclDataType_t type, int root)
COLLECTIVE(AllGather, CALL_ALLGATHER, ncclSum, 0, ncclDataType_t type)
COLLECTIVE(AlltoAll, CALL_ALLTOALL, ncclSum, 0, ncclDataType_t type)
COLLECTIVE(Gather, CALL_GATHER, ncclSum, root, ncclDataType_t type, int root)
COLLECTIVE(Scatter, CALL_SCATTER, ncclSum, root, ncclDataType_t type, int root)

NCCL_FUNCTION(ncclResult_t, Bcast, void *buffer, size_t count, ncclDataType_t type, int root,
              ncclComm_t comm, cudaStream_t stream)
{
    return submit(CALL(Bcast, CALL_BROADCAST, .src = buffer, .dst = buffer, .root = root), type,
                  ncclSum);
}

NCCL_FUNCTION(ncclResult_t, Send, const void *src, size_t count, ncclDataType_t type, int peer,
              ncclComm_t comm, cudaStream_t stream)
{
    return submit(CALL(Send, CALL_SEND, .src = src, .root = peer), type, ncclSum);
}

NCCL_FUNCTION(ncclResult_t, Recv, void *dst, size_t count, ncclDataType_t type, int peer,
              ncclComm_t comm, cudaStream_t stream)
{
    return submit(CALL(Recv, CALL_RECV, .dst = dst, .root = peer), type, ncclSum);
}
