/* Groups, and one thread that drives several ranks. */
#include "ranks.h"

enum { MAX_LOCALS = 4 };

/* Seed 0 has all ranks on one GPU. The others need the stand-in, and give each a GPU: with NVLink,
 * and without peer access, which leaves all calls to NCCL. */
static void make_all(local_rank_t *locals, int count)
{
    static const int first_gpu[MAX_LOCALS];
    ncclComm_t comms[MAX_LOCALS];
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);
    if (me.seed > 0) {
        setenv("STAND_IN_DEVICES", me.seed == 1 ? "aaaa" : "abcd", true);
        setenv("STAND_IN_NVLINKS", me.seed == 1 ? "aaaa" : "----", true);
        setenv("TUTTI_NCCL_LIBRARY", STAND_IN_NCCL, true);
    }
    NCCL(ncclCommInitAll(comms, count, me.seed > 0 ? NULL : first_gpu));
    for (int rank = 0; rank < count; rank++) {
        locals[rank] = equip(comms[rank], me.seed > 0 ? rank : 0);
        CHECK(locals[rank].rank == rank && locals[rank].size == count);
    }
}

#define ONE_THREAD .ranks = {1}, .seeds = ON_STAND_IN ? 3 : 1

static void destroy_all(const local_rank_t *locals, int count)
{
    for (int i = 0; i < count; i++)
        NCCL(ncclCommDestroy(locals[i].comm));
}

DROP_IN_TEST(one_thread_makes_every_call_for_several_ranks, ONE_THREAD)
{
    local_rank_t locals[3];
    make_all(locals, 3);
    for (kind_t kind = 0; kind < KINDS; kind++)
        trial_run(locals, 3,
                  &(trial_t){kind, ncclFloat32, HOST_PREMUL, 1001, .root = 2, .seed = kind});
    trial_run(locals, 3, &(trial_t){ALLREDUCE, ncclInt64, ncclSum, .count = 5 * MIB / 8});
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < 3; rank++) {
        NCCL(ncclCommFinalize(locals[rank].comm));
        NCCL(ncclCommDestroy(locals[rank].comm));
    }
    NCCL(ncclGroupEnd());
}

/* On one GPU, the ranks then share it. */
DROP_IN_TEST(its_ranks_may_use_the_default_streams, ONE_THREAD)
{
    cudaStream_t defaults[] = {NULL, cudaStreamLegacy, cudaStreamPerThread};
    local_rank_t locals[2];
    make_all(locals, 2);
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        locals[0].stream = locals[1].stream = defaults[i];
        trial_run(locals, 2, SMALL_SUM);
        trial_run(locals, 2, &(trial_t){EXCHANGE, ncclInt32, .count = 100001});
    }
    destroy_all(locals, 2);
}

/* The input is written only after the host is done with the group. */
DROP_IN_TEST(a_call_on_a_detour_keeps_its_place_in_the_stream, ONE_THREAD)
{
    local_rank_t locals[2];
    make_all(locals, 2);
    trial_run(locals, 2, SMALL_SUM);
    NCCL(ncclGroupStart());
    for (local_rank_t *local = locals; local < locals + 2; local++) {
        CUDA(cudaSetDevice(local->device));
        delay_stream(cudaStreamPerThread);
        CUDA(cudaMemsetAsync(local->src, 7, 100, cudaStreamPerThread));
        NCCL(ncclAllReduce(local->src, local->dst, 100, ncclUint8, ncclSum, local->comm,
                           cudaStreamPerThread));
    }
    NCCL(ncclGroupEnd());
    for (local_rank_t *local = locals; local < locals + 2; local++) {
        CUDA(cudaSetDevice(local->device));
        CUDA(cudaStreamSynchronize(cudaStreamPerThread));
        expect_bytes(local->dst, 100, 14);
    }
    destroy_all(locals, 2);
}

DROP_IN_TEST(it_captures_a_graph_for_each, ONE_THREAD)
{
    local_rank_t locals[2];
    cudaGraphExec_t graphs[2];
    make_all(locals, 2);
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        CUDA(cudaSetDevice(locals[rank].device));
        CUDA(cudaStreamBeginCapture(locals[rank].stream, cudaStreamCaptureModeThreadLocal));
        NCCL(trial_call(&locals[rank], SMALL_SUM));
    }
    NCCL(ncclGroupEnd());
    cudaGraph_t captured[2];
    for (int rank = 0; rank < 2; rank++)
        CUDA(cudaStreamEndCapture(locals[rank].stream, &captured[rank]));
    for (int rank = 0; rank < 2; rank++) {
        CUDA(cudaSetDevice(locals[rank].device));
        CUDA(cudaGraphInstantiateWithFlags(&graphs[rank], captured[rank], 0));
        CUDA(cudaGraphDestroy(captured[rank]));
        CUDA(cudaGraphUpload(graphs[rank], locals[rank].stream));
        trial_fill(&locals[rank], SMALL_SUM);
    }
    for (int rank = 0; rank < 2; rank++)
        CUDA(cudaGraphLaunch(graphs[rank], locals[rank].stream));
    for (int rank = 0; rank < 2; rank++) {
        trial_check(&locals[rank], SMALL_SUM);
        CUDA(cudaGraphExecDestroy(graphs[rank]));
    }
    destroy_all(locals, 2);
}

DROP_IN_TEST(it_splits_each_twice_in_one_group, ONE_THREAD)
{
    local_rank_t locals[4];
    ncclComm_t children[2][4];
    make_all(locals, 4);
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < 4; rank++) {
        NCCL(ncclCommSplit(locals[rank].comm, rank / 2, 0, &children[0][rank], NULL));
        NCCL(ncclCommSplit(locals[rank].comm, 0, -rank, &children[1][rank], NULL));
    }
    NCCL(ncclGroupEnd());
    for (int i = 0; i < 2; i++) {
        local_rank_t parts[4];
        for (int rank = 0; rank < 4; rank++) {
            parts[rank] = with_comm(locals[rank], children[i][rank]);
            CHECK(parts[rank].rank == (i == 0 ? rank % 2 : 3 - rank));
        }
        trial_run(parts, 4, SMALL_SUM);
        destroy_all(parts, 4);
    }
    destroy_all(locals, 4);
}

/* The other rank's split would wait for ever for the one that has ended. */
DROP_IN_TEST(a_split_of_a_rank_that_its_group_has_ended_is_refused, .ranks = {1}, .seeds = 2)
{
    static const int first_gpu[2];
    bool destroys = me.seed == 1;
    ncclComm_t comms[2];
    ncclComm_t children[2];
    NCCL(ncclCommInitAll(comms, 2, first_gpu));
    NCCL(ncclGroupStart());
    NCCL((destroys ? ncclCommDestroy : ncclCommFinalize)(comms[1]));
    NCCL(ncclCommSplit(comms[0], 0, 0, &children[0], NULL));
    REFUSES(ncclCommSplit(comms[1], 0, 0, &children[1], NULL), ncclInvalidUsage, "ncclCommSplit",
            "already finalized or destroyed rank 1");
    REFUSES(ncclGroupEnd(), ncclInvalidUsage, "already finalized or destroyed rank 1");
    CHECK(!children[0] && !children[1]);
    NCCL(ncclCommDestroy(comms[0]));
    if (!destroys)
        NCCL(ncclCommDestroy(comms[1]));
}

/* On one GPU the pairs all find their place in the first two ranks' jobs. */
DROP_IN_TEST(its_ranks_may_call_on_rows_and_columns_in_one_group, ONE_THREAD)
{
    local_rank_t locals[4];
    ncclComm_t lines[4][2]; /* two rows and two columns */
    make_all(locals, 4);
    for (int line = 0; line < 4; line++) {
        int first = line < 2 ? 2 * line : line - 2;
        int devices[] = {locals[first].device, locals[first + (line < 2 ? 1 : 2)].device};
        NCCL(ncclCommInitAll(lines[line], 2, devices));
    }
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < 4; rank++) {
        const local_rank_t *local = &locals[rank];
        CUDA(cudaSetDevice(local->device));
        CUDA(cudaMemsetAsync(local->src, 1 << rank, 1, local->stream));
        NCCL(ncclAllReduce(local->src, local->dst, 1, ncclUint8, ncclSum, lines[rank / 2][rank % 2],
                           local->stream));
        NCCL(ncclAllReduce(local->src, local->dst + 16, 1, ncclUint8, ncclSum,
                           lines[2 + rank % 2][rank / 2], local->stream));
    }
    NCCL(ncclGroupEnd());
    for (int rank = 0; rank < 4; rank++) {
        synchronise_rank(&locals[rank]);
        expect_bytes(locals[rank].dst, 1, 3 << rank / 2 * 2);
        expect_bytes(locals[rank].dst + 16, 1, 5 << rank % 2);
    }
    for (int i = 0; i < 8; i++)
        NCCL(ncclCommDestroy(lines[i / 2][i % 2]));
    destroy_all(locals, 4);
}

/* Each of two ranks makes that many calls, and the culprit's have no input. */
static ncclResult_t sum_in_one_group(const local_rank_t *locals, int culprit, int calls)
{
    NCCL(ncclGroupStart());
    for (int call = 0; call < calls; call++)
        for (int rank = 0; rank < 2; rank++)
            NCCL(ncclAllReduce(rank == culprit ? NULL : locals[rank].src, locals[rank].dst, 5,
                               ncclInt32, ncclSum, locals[rank].comm, locals[rank].stream));
    return ncclGroupEnd();
}

/* A group takes its ranks in the order of their handles. */
static void refuse_one_of_two(bool culprit_is_first)
{
    local_rank_t locals[2];
    make_all(locals, 2);
    int first = (uintptr_t)locals[1].comm < (uintptr_t)locals[0].comm;
    int culprit = culprit_is_first ? first : 1 - first;
    REFUSES(sum_in_one_group(locals, culprit, 2), ncclInvalidArgument, "src is NULL");
    for (int rank = 0; rank < 2; rank++) {
        synchronise_rank(&locals[rank]);
        NCCL(ncclCommAbort(locals[rank].comm));
    }
}

/* The other rank's first call waits for it, within this same group, and its second meets the abort.
 * The group returns the refusal, and not that consequence. */
DROP_IN_TEST(a_call_that_is_refused_for_one_of_its_ranks_holds_up_no_other, ONE_THREAD)
{
    refuse_one_of_two(true);
    refuse_one_of_two(false);
}

/* The other rank's call may be enqueued, and leave bad data. REFUSES would ask about that. */
DROP_IN_TEST(a_process_that_has_been_told_of_the_refusal_lives_on, .ranks = {1})
{
    for (int culprit = 0; culprit < 2; culprit++) {
        local_rank_t locals[2];
        make_all(locals, 2);
        trial_run(locals, 2, SMALL_SUM);
        CHECK(sum_in_one_group(locals, culprit, 1) == ncclInvalidArgument);
        for (int rank = 0; rank < 2; rank++)
            synchronise_rank(&locals[rank]);
        destroy_all(locals, 2);
    }
}

/* The watchdog makes several rounds before the program asks. */
DROP_IN_TEST(a_refusal_in_the_background_leaves_a_second_to_ask, .ranks = {1})
{
    setenv("NCCL_COMM_BLOCKING", "0", true);
    static const int first_gpu[2];
    ncclComm_t comms[2];
    local_rank_t locals[2];
    ncclCommInitAll(comms, 2, first_gpu);
    for (int rank = 0; rank < 2; rank++) {
        NCCL(settle(comms[rank]));
        locals[rank] = equip(comms[rank], 0);
    }
    CHECK(sum_in_one_group(locals, 1, 1) == ncclInProgress);
    nap(0.15);
    for (int rank = 0; rank < 2; rank++) {
        CHECK(settle(comms[rank]) != ncclSuccess);
        SAYS(ncclGetLastError(comms[rank]), "src is NULL");
    }
}

/* Neither a later refusal replaces the message, nor the error of what runs all the same. */
DROP_IN_TEST(a_group_returns_its_first_refusal_with_its_message, .ranks = {1})
{
    local_rank_t local = make_world();
    NCCL(ncclGroupStart());
    REFUSES(ncclBcast(local.dst, 1, ncclInt32, 9, local.comm, local.stream), ncclInvalidArgument,
            "9");
    REFUSES(ncclBcast(local.dst, 1, ncclInt32, 0, NULL, local.stream), ncclInvalidArgument, "NULL");
    NCCL(ncclCommFinalize(local.comm));
    NCCL(ncclCommFinalize(local.comm));
    REFUSES(ncclGroupEnd(), ncclInvalidArgument, "ncclBcast", "9");
    NCCL(ncclCommDestroy(local.comm));
}

/* One init is refused at once, and the other then waits in vain for its second rank. */
DROP_IN_TEST(a_groups_error_comes_with_its_own_message, .ranks = {1}, .seeds = 2)
{
    setenv("TUTTI_TIMEOUT", "0.3", true);
    ncclUniqueId ids[2];
    ncclComm_t comms[2];
    ids[me.seed] = share_id();
    ids[1 - me.seed] = (ncclUniqueId){"not an id"};
    NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        NCCL(ncclCommInitRank(&comms[i], 2, ids[i], 0));
    REFUSES(ncclGroupEnd(), ncclInvalidUsage, "is not a valid ticket");
}

/* Each rank has a communicator with the one before it and another with the one after it. With seed
 * 0 there is no larger one, so those are jobs of their own. */
DROP_IN_TEST(messages_of_two_communicators_advance_together, .ranks = {3}, .on = SHM | TCP,
             .seeds = 2)
{
    enum { BYTES = 1 << 20 };
    prepare_process();
    local_rank_t local = me.seed ? make_world() : equip(NULL, 0);
    ncclComm_t to_next = NULL;
    ncclComm_t from_previous = NULL;
    NCCL(ncclGroupStart());
    for (int sender = 0; sender < me.size; sender++) {
        ncclUniqueId id = share_id();
        if (me.rank == sender)
            NCCL(ncclCommInitRank(&to_next, 2, id, 0));
        if (me.rank == (sender + 1) % me.size)
            NCCL(ncclCommInitRank(&from_previous, 2, id, 1));
    }
    NCCL(ncclGroupEnd());
    for (int round = 0; round < 2; round++) {
        CUDA(cudaMemsetAsync(local.src, 10 * round + me.rank, BYTES, local.stream));
        NCCL(ncclGroupStart());
        NCCL(ncclRecv(local.dst, BYTES, ncclUint8, 0, from_previous, local.stream));
        NCCL(ncclSend(local.src, BYTES, ncclUint8, 1, to_next, local.stream));
        NCCL(ncclGroupEnd());
        synchronise_rank(&local);
        expect_bytes(local.dst, BYTES, 10 * round + (me.rank + me.size - 1) % me.size);
    }
    NCCL(ncclCommDestroy(to_next));
    NCCL(ncclCommDestroy(from_previous));
    NCCL(ncclCommDestroy(local.comm));
}

/* The ranks give the message and the collective in different orders, and the inner group starts
 * nothing. */
DROP_IN_TEST(a_nested_group_mixes_collectives_and_messages, .ranks = {2}, .on = ALL_PATHS)
{
    local_rank_t local = make_world();
    char *message = local.dst + MIB;
    trial_fill(&local, SMALL_SUM);
    CUDA(cudaMemsetAsync(message, 3 + me.rank, 100, local.stream));
    NCCL(ncclGroupStart());
    NCCL(ncclGroupStart());
    NCCL(me.rank == 0 ? ncclSend(message, 100, ncclUint8, 1, local.comm, local.stream)
                      : trial_call(&local, SMALL_SUM));
    NCCL(ncclGroupEnd());
    synchronise_rank(&local);
    NCCL(me.rank == 0 ? trial_call(&local, SMALL_SUM)
                      : ncclRecv(message, 100, ncclUint8, 0, local.comm, local.stream));
    NCCL(ncclGroupEnd());
    trial_check(&local, SMALL_SUM);
    meet();
    expect_bytes(message, 100, 3);
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(each_stream_of_a_group_waits_for_all_its_calls, .ranks = {2}, .on = SHM | THREADS)
{
    local_rank_t local = make_world();
    cudaStream_t other;
    CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    trial_run(&local, 1, SMALL_SUM);
    meet();
    delay_stream(other);
    CUDA(cudaMemsetAsync(local.src, 4, 100, other));
    NCCL(ncclGroupStart());
    NCCL(ncclBcast(local.dst + MIB, 1, ncclUint8, 0, local.comm, local.stream));
    NCCL(ncclAllReduce(local.src, local.dst, 100, ncclUint8, ncclSum, local.comm, other));
    NCCL(ncclGroupEnd());
    char sum = 0;
    CUDA(cudaMemcpyAsync(&sum, local.dst, 1, cudaMemcpyDefault, local.stream));
    synchronise_rank(&local);
    CHECK(sum == 8);
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(a_message_to_the_rank_itself_may_cross_streams, .ranks = {1})
{
    local_rank_t local = make_world();
    cudaStream_t other;
    CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    delay_stream(other);
    CUDA(cudaMemsetAsync(local.src, 9, 100, other));
    NCCL(ncclGroupStart());
    NCCL(ncclSend(local.src, 100, ncclUint8, 0, local.comm, other));
    NCCL(ncclRecv(local.dst, 25, ncclInt32, 0, local.comm, local.stream));
    NCCL(ncclGroupEnd());
    synchronise_rank(&local);
    expect_bytes(local.dst, 100, 9);
    NCCL(ncclCommDestroy(local.comm));
}
