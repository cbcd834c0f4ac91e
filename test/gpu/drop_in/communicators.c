/* Making communicators, and what they cost. */
#include "ranks.h"

/* NCCL has had these since 2.29. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);                   /* NOLINT */
ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, /* NOLINT */
                          ncclComm_t *grown, ncclConfig_t *config);

static void use_and_destroy(local_rank_t local, ncclComm_t comm, int rank, int size)
{
    local = with_comm(local, comm);
    CHECK(local.rank == rank && local.size == size);
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(comm));
}

DROP_IN_TEST(a_split_orders_by_key_and_leaves_out_those_without_a_color, .ranks = {3},
             .on = SHM | THREADS)
{
    local_rank_t local = make_world();
    ncclComm_t child = local.comm;
    NCCL(ncclCommSplit(local.comm, me.rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -me.rank, &child, NULL));
    NCCL(ncclCommDestroy(local.comm));
    if (me.rank == 1)
        CHECK(!child);
    else
        use_and_destroy(local, child, me.rank == 0, 2);
}

/* Those that stay are no majority. */
DROP_IN_TEST(a_shrink_needs_only_those_that_stay, .ranks = {4})
{
    local_rank_t local = make_world();
    ncclComm_t child;
    if (me.rank % 2) {
        NCCL(ncclCommShrink(local.comm, (int[]){2, 0}, 2, &child, NULL, NCCL_SHRINK_DEFAULT));
        use_and_destroy(local, child, me.rank / 2, 2);
    }
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(local.comm));
}

/* The new ranks come in the wrong order. With seed 1 both ask for the same. */
DROP_IN_TEST(new_ranks_get_the_numbers_that_they_ask_for, .ranks = {4}, .seeds = 2)
{
    ncclUniqueId id = share_id();
    ncclUniqueId *invitation = (ncclUniqueId *)me.common->blocks[1];
    local_rank_t local = equip(NULL, 0);
    ncclComm_t old = NULL;
    if (me.rank < 2)
        NCCL(ncclCommInitRank(&old, 2, id, me.rank));
    if (me.rank == 0)
        NCCL(ncclCommGetUniqueId(old, invitation));
    meet();
    nap(me.rank == 2 ? 0.2 : 0);
    ncclComm_t grown;
    ncclResult_t result = ncclCommGrow(old, 4, me.rank == 1 ? NULL : invitation,
                                       old       ? -1
                                       : me.seed ? 3
                                                 : me.rank,
                                       &grown, NULL);
    if (me.seed) {
        REFUSES(result, ncclInvalidArgument, "each of the new ranks once");
        CHECK(!grown);
    } else {
        NCCL(result);
        use_and_destroy(local, grown, me.rank, 4);
    }
    if (old)
        use_and_destroy(local, old, me.rank, 2);
}

DROP_IN_TEST(a_scalable_init_takes_a_name, .ranks = {2})
{
    ncclUniqueId ids[] = {share_id(), share_id()};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "tensor \"parallel\"";
    ncclComm_t comm;
    NCCL(ncclCommInitRankScalable(&comm, 2, me.rank, 2, ids, &config));
    local_rank_t local = equip(comm, 0);
    NCCL(trial_call(&local, &(trial_t){ALLREDUCE, ncclInt32, .count = 1 + (size_t)me.rank}));
    REFUSES(await_error(comm), ncclInvalidUsage, "team \"tensor \"parallel\"\" failed");
    NCCL(ncclCommAbort(comm));
}

/* ---- Without blocking ---- */

static ncclResult_t begin_init(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return ncclCommInitRankConfig(comm, size, id, rank, &config);
}

static void expect_progress(ncclResult_t result, ncclComm_t comm)
{
    ncclResult_t state;
    CHECK(result == ncclInProgress);
    NCCL(ncclCommGetAsyncError(comm, &state));
    CHECK(state == ncclInProgress);
}

static void expect_begun(ncclResult_t result)
{
    if (result != ncclInProgress)
        NCCL(result);
}

/* It needs no group then, since nothing waits. */
DROP_IN_TEST(one_thread_takes_turns_with_ranks_that_do_not_block, .ranks = {1})
{
    ncclUniqueId id = share_id();
    local_rank_t locals[2];
    ncclComm_t comms[2];
    ncclComm_t children[2];
    ncclResult_t result = begin_init(&comms[0], 2, id, 0);
    expect_progress(result, comms[0]);
    REFUSES(ncclCommCount(comms[0], &(int){0}), ncclInvalidUsage, "still being made");
    expect_begun(begin_init(&comms[1], 2, id, 1));
    for (int rank = 0; rank < 2; rank++) {
        NCCL(settle(comms[rank]));
        locals[rank] = equip(comms[rank], 0);
        trial_fill(&locals[rank], SMALL_SUM);
    }
    expect_progress(trial_call(&locals[0], SMALL_SUM), comms[0]);
    REFUSES(trial_call(&locals[0], SMALL_SUM), ncclInvalidUsage, "still in progress");
    expect_begun(trial_call(&locals[1], SMALL_SUM));
    for (int rank = 0; rank < 2; rank++)
        NCCL(settle(comms[rank]));
    for (int rank = 0; rank < 2; rank++)
        trial_check(&locals[rank], SMALL_SUM);
    expect_progress(ncclCommSplit(comms[0], 0, 1, &children[0], NULL), comms[0]);
    expect_begun(ncclCommSplit(comms[1], 0, 0, &children[1], NULL));
    for (int rank = 0; rank < 2; rank++) {
        NCCL(settle(comms[rank]));
        CHECK(with_comm(locals[rank], children[rank]).rank == 1 - rank);
        expect_begun(ncclCommFinalize(comms[rank]));
        NCCL(settle(comms[rank]));
        NCCL(ncclCommDestroy(comms[rank]));
        NCCL(ncclCommDestroy(children[rank]));
    }
}

DROP_IN_TEST(an_init_that_fails_in_the_background_says_why, .ranks = {1})
{
    ncclComm_t comm;
    expect_begun(begin_init(&comm, 2, (ncclUniqueId){"not an id"}, 0));
    REFUSES(settle(comm), ncclInvalidUsage, "ncclCommInitRankConfig", "ticket");
    REFUSES(ncclCommCount(comm, &(int){0}), ncclInvalidUsage, "could not be made");
    NCCL(ncclCommAbort(comm));
}

DROP_IN_TEST(an_init_that_waits_can_be_aborted, .ranks = {1})
{
    ncclUniqueId id = share_id();
    ncclComm_t comm;
    CHECK(begin_init(&comm, 2, id, 0) == ncclInProgress);
    NCCL(ncclCommAbort(comm));
    /* The other rank comes after all, and finds that this one has gone. */
    NCCL(ncclCommInitRank(&comm, 2, id, 1));
    local_rank_t local = equip(comm, 0);
    trial_call(&local, SMALL_SUM);
    REFUSES(await_error(comm), ncclRemoteError, "rank 0");
    NCCL(ncclCommAbort(comm));
}

/* ---- Costs ---- */

typedef struct {
    long threads, descriptors, kibibytes;
    size_t free_on_device;
} costs_t;

/* Once the meeting points and idle workers have gone. */
static costs_t measure(void)
{
    nap(0.2);
    meet();
    costs_t costs = {process_figure("Threads"), open_descriptors(), memory_in_use(), free_bytes()};
    meet();
    return costs;
}

/* Each has an id of its own, and every other one lacks a rank. */
DROP_IN_TEST(fifty_communicators_cost_little_more_than_one, .ranks = {3}, .on = SHM | THREADS)
{
    enum { MORE = 49 };
    local_rank_t local = make_world();
    trial_run(&local, 1, SMALL_SUM);
    costs_t one = measure();
    ncclComm_t comms[MORE] = {NULL};
    for (int i = 0; i < MORE; i++) {
        ncclUniqueId id = share_id();
        int size = me.size - i % 2;
        if (me.rank >= size)
            continue;
        NCCL(ncclCommInitRank(&comms[i], size, id, me.rank));
        local_rank_t other = with_comm(local, comms[i]);
        trial_run(&other, 1, SMALL_SUM);
    }
    costs_t fifty = measure();
    long ranks_here = me.layout == THREADS ? me.size : 1;
    double on_device =
        ((double)one.free_on_device - (double)fifty.free_on_device) / (double)(MIB * me.size);
    if (me.rank == 0)
        text_format(me.common->remark, sizeof(me.common->remark),
                    "49 more: %ld threads, %ld descriptors, %ld KiB, and %.0f MiB on the GPU, for "
                    "each rank",
                    (fifty.threads - one.threads) / ranks_here,
                    (fifty.descriptors - one.descriptors) / ranks_here,
                    (fifty.kibibytes - one.kibibytes) / ranks_here, on_device);
    AT_MOST(fifty.threads - one.threads, ON_STAND_IN ? 4 : 1);
    /* The stand-in's device memory is shared memory of the host, with a descriptor for each block.
     */
    bool has_pretend_arenas = ON_STAND_IN && me.layout == THREADS;
    if (!has_pretend_arenas) {
        AT_MOST(fifty.descriptors - one.descriptors, ON_STAND_IN ? 20 : 4);
        AT_MOST(fifty.kibibytes - one.kibibytes, ranks_here * MORE * 512);
    }
    AT_MOST(on_device, me.layout == THREADS ? MORE * 2 : 8);
    for (int i = 0; i < MORE; i++)
        NCCL(ncclCommDestroy(comms[i]));
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(the_last_communicator_takes_its_job_with_it, .ranks = {2})
{
    local_rank_t local = make_world();
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(local.comm));
    costs_t before = measure();
    for (int round = 0; round < 10; round++) {
        ncclComm_t comm;
        NCCL(ncclCommInitRank(&comm, me.size, share_id(), me.rank));
        use_and_destroy(local, comm, me.rank, me.size);
    }
    costs_t after = measure();
    AT_MOST(after.threads - before.threads, 2);
    AT_MOST(after.descriptors - before.descriptors, 6);
}
