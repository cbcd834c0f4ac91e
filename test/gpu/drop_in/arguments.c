/* Whatever is refused is named, and leaves the communicator as it was. */
#include "ranks.h"

static void give_bad_calls(const local_rank_t *local)
{
    ncclComm_t comm = local->comm;
    char *src = local->src;
    char *dst = local->dst;
    cudaStream_t stream = local->stream;
    float on_host[4];
    REFUSES(ncclAllReduce(src, dst, 4, ncclFloat32, ncclSum, NULL, stream), ncclInvalidArgument,
            "ncclAllReduce", "communicator is NULL");
    REFUSES(ncclAllReduce(src, dst, 4, ncclFloat32, ncclSum, (ncclComm_t)me.doing, stream),
            ncclInvalidArgument, "not a communicator");
    REFUSES(ncclAllGather(src, dst, 4, (ncclDataType_t)12, comm, stream), ncclInvalidArgument,
            "12 is not a type");
    REFUSES(ncclAllReduce(src, dst, 4, ncclFloat32, (ncclRedOp_t)5, comm, stream),
            ncclInvalidArgument, "5 is neither");
    REFUSES(ncclAllReduce(src, dst, 4, ncclFloat32, (ncclRedOp_t)-1, comm, stream),
            ncclInvalidArgument, "-1 is neither");
    REFUSES(ncclBcast(dst, 4, ncclFloat32, 2, comm, stream), ncclInvalidArgument, "root 2");
    REFUSES(ncclSend(src, 4, ncclFloat32, -1, comm, stream), ncclInvalidArgument, "peer -1");
    REFUSES(ncclBroadcast(src, dst, SIZE_MAX / 2, ncclFloat32, 0, comm, stream),
            ncclInvalidArgument, "overflows");
    REFUSES(ncclBroadcast(NULL, dst, 4, ncclFloat32, 0, comm, stream), ncclInvalidArgument, "NULL");
    REFUSES(ncclAllReduce(src, src + 4, 4, ncclFloat32, ncclSum, comm, stream), ncclInvalidArgument,
            "overlap");
    REFUSES(ncclAllReduce(on_host, on_host, 4, ncclFloat32, ncclSum, comm, stream),
            ncclInvalidArgument, "CUDA memory");
    REFUSES(ncclSend(src, 4, ncclFloat32, 0, comm, stream), ncclInvalidUsage, "its own peer",
            "ncclRecv");
}

static void give_bad_groups(const local_rank_t *local)
{
    REFUSES(ncclGroupEnd(), ncclInvalidUsage, "no group");
    /* The first call would be a mismatch if it were made. */
    NCCL(ncclGroupStart());
    NCCL(ncclBcast(local->dst, 4, ncclFloat32, 0, local->comm, local->stream));
    REFUSES(ncclRecv(local->dst, 4, ncclFloat32, 9, local->comm, local->stream),
            ncclInvalidArgument, "peer 9");
    REFUSES(ncclGroupEnd(), ncclInvalidArgument, "peer 9");

    NCCL(ncclGroupStart());
    NCCL(ncclSend(local->src, 4, ncclFloat32, 1, local->comm, local->stream));
    NCCL(ncclRecv(NULL, 4, ncclFloat32, 1, local->comm, local->stream));
    REFUSES(ncclGroupEnd(), ncclInvalidArgument, "ncclRecv", "NULL");

    NCCL(ncclGroupStart());
    NCCL(ncclSend(local->src, 4, ncclFloat32, 0, local->comm, local->stream));
    NCCL(ncclRecv(local->dst, 5, ncclFloat32, 0, local->comm, local->stream));
    REFUSES(ncclGroupEnd(), ncclInvalidUsage, "16 bytes", "expects 20");

    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    NCCL(ncclGroupStart());
    NCCL(ncclBcast(local->dst, 4, ncclFloat32, 0, local->comm, local->stream));
    REFUSES(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "not supported");
}

static void give_bad_ops(const local_rank_t *local)
{
    ncclComm_t other;
    ncclRedOp_t ops[100];
    float half = 0.5F;
    NCCL(ncclCommInitAll(&other, 1, NULL));
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        NCCL(ncclRedOpCreatePreMulSum(&ops[i], &half, ncclFloat32, ncclScalarHostImmediate,
                                      local->comm));
    NCCL(ncclRedOpCreatePreMulSum(&(ncclRedOp_t){0}, &half, ncclFloat32, ncclScalarHostImmediate,
                                  other));
    REFUSES(ncclAllReduce(local->src, local->dst, 4, ncclFloat32, ops[0], other, local->stream),
            ncclInvalidArgument, "that this communicator has");
    REFUSES(ncclAllReduce(local->src, local->dst, 4, ncclInt32, ops[0], local->comm, local->stream),
            ncclInvalidArgument, "another type");
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        NCCL(ncclRedOpDestroy(ops[i], local->comm));
    REFUSES(ncclRedOpDestroy(ops[7], local->comm), ncclInvalidArgument,
            "that this communicator has");
    REFUSES(ncclRedOpDestroy(ncclSum, local->comm), ncclInvalidArgument, "NCCL's own");
    REFUSES(ncclRedOpCreatePreMulSum(ops, NULL, ncclFloat32, ncclScalarDevice, other),
            ncclInvalidArgument, "scalar is NULL");
    NCCL(ncclCommFinalize(other));
    REFUSES(ncclBcast(local->dst, 4, ncclFloat32, 0, other, local->stream), ncclInvalidUsage,
            "finalized");
    NCCL(ncclCommDestroy(other));
    REFUSES(ncclCommDestroy(other), ncclInvalidArgument, "has been destroyed");
    REFUSES(ncclCommAbort(other), ncclInvalidArgument, "has been destroyed");
}

static void give_bad_creations(const local_rank_t *local)
{
    ncclComm_t made[2] = {local->comm, local->comm};
    ncclUniqueId id = {{0}};
    REFUSES(ncclCommInitRank(made, 2, id, 2), ncclInvalidArgument, "no rank 2 among 2");
    CHECK(!made[0]);
    REFUSES(ncclCommInitRank(NULL, 2, id, 0), ncclInvalidArgument,
            "place for the new communicator");
    REFUSES(ncclCommInitRank(made, 2, id, 0), ncclInvalidUsage, "ticket");
    REFUSES(ncclCommInitRankConfig(made, 2, id, 0, &(ncclConfig_t){0}), ncclInvalidArgument,
            "NCCL_CONFIG_INITIALIZER");
    REFUSES(ncclCommInitAll(made, 2, (int[]){0, 99}), ncclInvalidArgument, "no GPU 99");
    CHECK(!made[0] && !made[1]);
    REFUSES(ncclCommSplit(local->comm, -2, 0, made, NULL), ncclInvalidArgument, "color -2");
    REFUSES(ncclCommShrink(local->comm, &(int){0}, 1, made, NULL, 0), ncclInvalidArgument,
            "rank 0 is excluded");
    REFUSES(ncclCommShrink(local->comm, &(int){2}, 1, made, NULL, NCCL_SHRINK_ABORT),
            ncclInvalidArgument, "no rank 2");
    setenv("NCCL_TUTTI_ON_FAILURE", "raise", true);
    REFUSES(ncclCommInitAll(made, 1, NULL), ncclInvalidUsage, "NCCL_TUTTI_ON_FAILURE is \"raise\"",
            "exit or return");
}

DROP_IN_TEST(each_is_refused_by_name_and_sends_nothing, .ranks = {2})
{
    void (*const kinds[])(const local_rank_t *) = {give_bad_calls, give_bad_groups, give_bad_ops,
                                                   give_bad_creations};
    local_rank_t local = make_world();
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (me.rank == 0)
            kinds[i](&local);
        trial_run(&local, 1, SMALL_SUM);
    }
    CHECK(!strstr(own_stderr(), "[tutti"));
    setenv("NCCL_DEBUG", "WARN", true);
    CHECK(ncclGroupEnd() == ncclInvalidUsage);
    SAYS(own_stderr(), "[tutti] ncclGroupEnd: this thread has no group");
    NCCL(ncclCommDestroy(local.comm));
}
