/* Groups of calls, and the kernel that runs a group: it sends all that it has, and then receives.
 */
#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"
#include "internal.h"
#include "utils/cuda/graph.h"
#include "utils/reduce/reduce.h"

enum { MAX_CALLS = 2 * MAX_RANKS, QUEUED_KERNELS = 100 };

/* As much as a kernel may leave to the proxy, and the largest allreduce that takes the tree. */
#define BUFFERED_BYTES MIB
#define TREE_BYTES (16 * KIB)

typedef struct {
    label_t label;
    bool receives; /* for TUTTI_SEND, whose peer is not in the label */
    int peer;
    const char *src;
    char *dst;
} call_t;

typedef struct {
    ncclComm_t comm;
    cudaStream_t stream;
    bool captured;
    unsigned turn;
    int count;
    call_t calls[MAX_CALLS];
} group_t;

static _Thread_local group_t group;
static _Thread_local int depth;

static const tutti_type_t types[] = {
    [ncclInt8] = TUTTI_INT8,        [ncclUint8] = TUTTI_UINT8,     [ncclInt32] = TUTTI_INT32,
    [ncclUint32] = TUTTI_UINT32,    [ncclInt64] = TUTTI_INT64,     [ncclUint64] = TUTTI_UINT64,
    [ncclFloat16] = TUTTI_FLOAT16,  [ncclFloat32] = TUTTI_FLOAT32, [ncclFloat64] = TUTTI_FLOAT64,
    [ncclBfloat16] = TUTTI_BFLOAT16};
static const tutti_op_t ops[] = {[ncclSum] = TUTTI_SUM,
                                 [ncclProd] = TUTTI_PROD,
                                 [ncclMax] = TUTTI_MAX,
                                 [ncclMin] = TUTTI_MIN,
                                 [ncclAvg] = TUTTI_AVG};

/* ---- The kernel ---- */

static size_t bytes_of(const call_t *call)
{
    return call->label.count * type_infos[types[call->label.type]].size;
}

static bool flows(const call_t *call, int rank, int peer, bool outward)
{
    const collective_traits_t *traits = &collective_traits[call->label.collective];
    int root = (int)call->label.root;
    if (traits->point_to_point)
        return peer == call->peer && outward != call->receives;
    if (traits->rooted)
        return (outward == traits->from_root ? rank : peer) == root;
    return true;
}

static void send_all(ncclComm_t comm, const call_t *call)
{
    size_t bytes = bytes_of(call);
    size_t stride = call->label.collective == TUTTI_REDUCE_SCATTER ? bytes : 0;
    for (int peer = 0; peer < comm->size; peer++)
        if (flows(call, comm->rank, peer, true))
            proxy_send(comm, peer, &call->label, call->src + (size_t)peer * stride, bytes);
}

/* Against rank order, which NCCL does not keep either. */
static void receive_all(ncclComm_t comm, const call_t *call)
{
    size_t bytes = bytes_of(call);
    size_t stride = call->label.collective == TUTTI_ALLGATHER ? bytes : 0;
    bool reduces = collective_traits[call->label.collective].reduces;
    void *parts[MAX_RANKS];
    int count = 0;
    for (int peer = comm->size - 1; peer >= 0 && !comm->is_aborted; peer--) {
        void *part = flows(call, comm->rank, peer, false)
                         ? proxy_receive(comm, peer, &call->label, bytes)
                         : NULL;
        if (part && !reduces)
            memcpy(call->dst + (size_t)peer * stride, part, bytes);
        if (part)
            parts[count++] = part;
    }
    if (reduces && count == comm->size)
        reduce_on_host(&(tutti_local_reduce_t){.type = types[call->label.type],
                                               .op = ops[call->label.op],
                                               .divisor = count,
                                               .source_count = count,
                                               .output_count = 1,
                                               .sources = (const void *const *)parts,
                                               .outputs = &(void *){call->dst},
                                               .count = call->label.count});
    while (count > 0)
        free(parts[--count]);
}

static void run_kernel(void *data)
{
    const group_t *kernel = data;
    ncclComm_t comm = kernel->comm;
    check_usable(comm);
    AWAIT(kernel->captured || comm->ended == kernel->turn);
    pthread_mutex_lock(&comm->running);
    for (int i = 0; i < kernel->count && !comm->is_aborted; i++)
        send_all(comm, &kernel->calls[i]);
    for (int i = 0; i < kernel->count; i++)
        receive_all(comm, &kernel->calls[i]);
    AWAIT(comm->outbox_bytes <= BUFFERED_BYTES || comm->is_aborted);
    pthread_mutex_unlock(&comm->running);
    comm->ended += !kernel->captured;
}

/* ---- Connecting and launching ---- */

static void connect_algorithm(ncclComm_t comm, const call_t *call)
{
    algorithm_t algorithm =
        call->label.collective == TUTTI_ALLREDUCE && bytes_of(call) <= TREE_BYTES ? TREE : RING;
    if (!comm->connected[algorithm])
        comm->segment->connected[algorithm]++;
    comm->connected[algorithm] = true;
    AWAIT(comm->segment->connected[algorithm] == comm->size);
}

static channel_t *channel_of(ncclComm_t comm, const call_t *call)
{
    return call->receives ? &comm->segment->channels[call->peer][comm->rank]
                          : &comm->segment->channels[comm->rank][call->peer];
}

static void connect_pairs(ncclComm_t comm)
{
    for (const call_t *call = group.calls; call < group.calls + group.count; call++) {
        if (call->label.collective != TUTTI_SEND)
            continue;
        channel_t *channel = channel_of(comm, call);
        *(call->receives ? &channel->receiver_connected : &channel->sender_connected) = true;
    }
    for (const call_t *call = group.calls; call < group.calls + group.count; call++) {
        const channel_t *channel = channel_of(comm, call);
        AWAIT(call->label.collective != TUTTI_SEND ||
              (channel->sender_connected && channel->receiver_connected));
    }
}

static void on_graph_destroyed(void *comm)
{
    ((ncclComm_t)comm)->graphs--;
}

static cudaError_t launch(ncclComm_t comm)
{
    enum cudaStreamCaptureStatus status;
    cudaGraph_t graph;
#if CUDART_VERSION >= 13000
    cudaError_t error =
        cudaStreamGetCaptureInfo(group.stream, &status, NULL, &graph, NULL, NULL, NULL);
#else
    cudaError_t error =
        cudaStreamGetCaptureInfo_v2(group.stream, &status, NULL, &graph, NULL, NULL);
#endif
    if (error != cudaSuccess)
        misuse("a call names a bad stream");
    group.captured = status == cudaStreamCaptureStatusActive;
    if (group.captured) {
        comm->graphs++;
        if (graph_tie(graph, on_graph_destroyed, comm) != cudaSuccess)
            misuse("a graph cannot hold its communicator");
    } else {
        group.turn = comm->launched++;
        AWAIT(group.turn - comm->ended < QUEUED_KERNELS);
    }
    comm->is_in_call = false;
    return stand_in_enqueue(group.stream, run_kernel, &group, sizeof(group));
}

static ncclResult_t end_group(bool launches)
{
    ncclComm_t comm = group.comm;
    if (depth == 0)
        misuse("no group has been started");
    if (--depth > 0 || !comm)
        return ncclSuccess;
    for (const call_t *call = group.calls; call < group.calls + group.count; call++)
        if (call->label.collective != TUTTI_SEND)
            connect_algorithm(comm, call);
    if (launches)
        connect_pairs(comm);
    else
        comm->is_in_call = false;
    cudaError_t error = launches ? launch(comm) : cudaSuccess;
    group.comm = NULL;
    group.count = 0;
    return error == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

static ncclResult_t add(ncclComm_t comm, cudaStream_t stream, call_t call)
{
    check_usable(comm);
    if (!group.comm && (atomic_exchange(&comm->is_in_call, true) || comm->is_finalized))
        misuse("a communicator is used by two threads at once, or after it was finalized");
    if (group.comm && (group.comm != comm || group.stream != stream || group.count == MAX_CALLS))
        misuse("only small groups on one communicator and stream are known here");
    if (call.peer < 0 || call.peer >= comm->size || call.label.root >= (uint64_t)comm->size)
        misuse("a peer or root is not a rank");
    if (((uintptr_t)call.src | (uintptr_t)call.dst) % type_infos[types[call.label.type]].size != 0)
        misuse("a kernel would fault on elements that are not aligned");
    group.comm = comm;
    group.stream = stream;
    group.calls[group.count++] = call;
    depth++;
    return end_group(true);
}

/* ---- NCCL's interface ---- */

/* NOLINTBEGIN(readability-redundant-declaration): nccl.h has no prototypes for these */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
/* NOLINTEND(readability-redundant-declaration) */

ncclResult_t ncclGroupStart(void)
{
    depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    return end_group(true);
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0)
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo)
#else
ncclResult_t ncclGroupSimulateEnd(void *simInfo);
ncclResult_t ncclGroupSimulateEnd(void *simInfo)
#endif
{
    return simInfo ? end_group(false) : ncclInvalidArgument;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return add(comm, stream,
               (call_t){{TUTTI_SEND, count, .type = datatype}, false, peer, .src = sendbuff});
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return add(comm, stream,
               (call_t){{TUTTI_SEND, count, .type = datatype}, true, peer, .dst = recvbuff});
}

static ncclResult_t add_collective(label_t label, const void *src, void *dst, ncclComm_t comm,
                                   cudaStream_t stream)
{
    return add(comm, stream, (call_t){label, .src = src, .dst = dst});
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    return add_collective((label_t){TUTTI_BROADCAST, count, datatype, .root = (uint64_t)root},
                          sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream)
{
    /* By its public name, as in NCCL. The drop-in's function of that name would refuse the handle.
     */
    if (ncclCommGetAsyncError(comm, &(ncclResult_t){ncclSuccess}) != ncclSuccess)
        misuse("its own ncclCommGetAsyncError is not the one that it reaches");
    return add_collective((label_t){TUTTI_ALLREDUCE, count, datatype, .op = op}, sendbuff, recvbuff,
                          comm, stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return add_collective((label_t){TUTTI_REDUCE, count, datatype, op, (uint64_t)root}, sendbuff,
                          recvbuff, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream)
{
    return add_collective((label_t){TUTTI_REDUCE_SCATTER, recvcount, datatype, .op = op}, sendbuff,
                          recvbuff, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    return add_collective((label_t){TUTTI_ALLGATHER, sendcount, .type = datatype}, sendbuff,
                          recvbuff, comm, stream);
}
