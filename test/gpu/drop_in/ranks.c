#include "ranks.h"

void check_result(const char *file, int line, ncclResult_t got, ncclResult_t wanted,
                  const char *const *words)
{
    if (got != wanted)
        check_failed(file, line, "expected %d, got %d, %s: %s", wanted, got,
                     ncclGetErrorString(got), ncclGetLastError(NULL));
    if (words)
        check_text(file, line, ncclGetLastError(NULL), words);
}

void prepare_process(void)
{
    if (me.layout != TCP)
        return;
    setenv("TUTTI_HOST_ID", text("%d", me.rank), true);
    setenv("TUTTI_GPU_ID", text("%d", me.rank), true);
    setenv("NCCL_HOSTID", text("host%d", me.rank), true);
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    setenv("NCCL_IB_DISABLE", "1", true);
    setenv("NCCL_RAS_ENABLE", "0", true);
    setenv("NCCL_MAX_CTAS", "8", true);
    if (ON_STAND_IN)
        setenv("TUTTI_NCCL_LIBRARY", STAND_IN_NCCL, false);
}

ncclUniqueId share_id(void)
{
    ncclUniqueId *id = (ncclUniqueId *)me.common->blocks[0];
    meet();
    if (me.rank == 0)
        NCCL(ncclGetUniqueId(id));
    meet();
    ncclUniqueId copy = *id;
    meet();
    return copy;
}

local_rank_t with_comm(local_rank_t local, ncclComm_t comm)
{
    int device;
    local.comm = comm;
    NCCL(ncclCommUserRank(comm, &local.rank));
    NCCL(ncclCommCount(comm, &local.size));
    NCCL(ncclCommCuDevice(comm, &device));
    CHECK(device == local.device);
    return local;
}

local_rank_t equip(ncclComm_t comm, int device)
{
    local_rank_t local = {.device = device};
    CUDA(cudaSetDevice(device));
    CUDA(cudaStreamCreateWithFlags(&local.stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc((void **)&local.src, ROOM_BYTES));
    NCCL(ncclMemAlloc((void **)&local.dst, ROOM_BYTES));
    return comm ? with_comm(local, comm) : local;
}

local_rank_t make_world(void)
{
    prepare_process();
    local_rank_t local = equip(NULL, 0);
    ncclComm_t comm;
    NCCL(ncclCommInitRank(&comm, me.size, share_id(), me.rank));
    local = with_comm(local, comm);
    CHECK(local.rank == me.rank && local.size == me.size);
    return local;
}

static ncclResult_t poll_while(ncclComm_t comm, ncclResult_t passing)
{
    ncclResult_t state;
    for (double start = clock_seconds();; nap(200e-6)) {
        NCCL(ncclCommGetAsyncError(comm, &state));
        if (state != passing && state != ncclInProgress)
            return state;
        AT_MOST(clock_seconds() - start, 30);
    }
}

ncclResult_t settle(ncclComm_t comm)
{
    return poll_while(comm, ncclInProgress);
}

ncclResult_t await_error(ncclComm_t comm)
{
    return poll_while(comm, ncclSuccess);
}

void synchronise_rank(const local_rank_t *local)
{
    CUDA(cudaSetDevice(local->device));
    CUDA(cudaStreamSynchronize(local->stream));
}
