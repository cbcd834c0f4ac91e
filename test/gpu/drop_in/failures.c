/* How a failure reaches the program, and the end of one that does not ask. */
#include <pthread.h>
#include <sys/wait.h>

#include "ranks.h"

/* Its ranks give different counts. */
static ncclResult_t enqueue_mismatch(const local_rank_t *local)
{
    return trial_call(local, &(trial_t){ALLREDUCE, ncclInt32, .count = 5 + (size_t)me.rank});
}

static local_rank_t make_used_world(void)
{
    local_rank_t local = make_world();
    trial_run(&local, 1, SMALL_SUM);
    meet();
    return local;
}

/* Having asked, the process lives on. The first to hear may fail the other's call as it is made. */
DROP_IN_TEST(a_mismatch_comes_back_with_its_whole_message, .ranks = {2}, .on = ALL_PATHS)
{
    local_rank_t local = make_used_world();
    ncclResult_t enqueued = enqueue_mismatch(&local);
    CHECK(enqueued == ncclSuccess || enqueued == ncclInvalidUsage);
    REFUSES(await_error(local.comm), ncclInvalidUsage, "different calls", "rank 1",
            "allreduce(5 x int32", "allreduce(6 x int32", "tutti diagnose");
    SAYS(ncclGetLastError(local.comm), "different calls");
    synchronise_rank(&local);
    meet(); /* a process has one last error, which a thread that is still asking would replace */
    REFUSES(trial_call(&local, SMALL_SUM), ncclInvalidUsage, "ncclAllReduce", "different calls");
    nap(me.layout == SHM ? 1.5 : 0);
    meet();
    NCCL(ncclCommDestroy(local.comm));
    SAYS(own_stderr(), "[tutti] ", "different calls");
}

DROP_IN_TEST(types_count_only_in_calls_that_reduce, .ranks = {2}, .on = ALL_PATHS)
{
    local_rank_t local = make_used_world();
    ncclDataType_t type = me.rank ? ncclFloat32 : ncclInt32;
    CUDA(cudaMemsetAsync(local.dst, 7 + me.rank, 16, local.stream));
    NCCL(ncclBcast(local.dst, 4, type, 0, local.comm, local.stream));
    synchronise_rank(&local);
    meet();
    expect_bytes(local.dst, 16, 7);
    meet();
    ncclResult_t enqueued =
        ncclAllReduce(local.src, local.dst, 4, type, ncclSum, local.comm, local.stream);
    CHECK(enqueued == ncclSuccess || enqueued == ncclInvalidUsage);
    REFUSES(await_error(local.comm), ncclInvalidUsage, "allreduce(4 x int32",
            "allreduce(4 x float32");
    synchronise_rank(&local);
    meet();
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(survivors_shrink_after_a_death, .ranks = {3}, .on = SHM | TCP)
{
    local_rank_t local = make_used_world();
    if (me.rank == 1) {
        nap(0.2);
        die(SIGKILL);
    }
    trial_call(&local, SMALL_SUM);
    REFUSES(await_error(local.comm), ncclRemoteError, "rank 1");
    ncclComm_t smaller;
    NCCL(ncclCommShrink(local.comm, &(int){1}, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
    NCCL(ncclCommAbort(local.comm));
    synchronise_rank(&local);
    local = with_comm(local, smaller);
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(smaller));
}

/* ---- Giving up ---- */

static void *abort_soon(void *comm)
{
    nap(0.2);
    NCCL(ncclCommAbort(comm));
    return NULL;
}

/* The peer is away. This thread waits in a call that has to connect, in its stream, or in destroy.
 */
DROP_IN_TEST(an_abort_from_another_thread_ends_any_wait, .ranks = {2}, .on = ALL_PATHS, .seeds = 3)
{
    local_rank_t local = me.seed == 0 ? make_world() : make_used_world();
    if (me.rank == 0) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, abort_soon, local.comm) == 0);
        trial_call(&local, SMALL_SUM);
        if (me.seed == 2)
            NCCL(ncclCommDestroy(local.comm));
        synchronise_rank(&local);
        pthread_join(thread, NULL);
    }
    meet();
    if (me.rank == 1) {
        trial_call(&local, SMALL_SUM);
        REFUSES(await_error(local.comm), ncclRemoteError, "rank 0", "ncclCommAbort");
        NCCL(ncclCommAbort(local.comm));
    }
}

/* So end PyTorch's groups that are not destroyed. */
DROP_IN_TEST(an_abort_after_the_last_call_fails_no_peer, .ranks = {2}, .on = ALL_PATHS)
{
    local_rank_t local = make_used_world();
    if (me.rank == 1) {
        meet();
        nap(0.3);
        CHECK(settle(local.comm) == ncclSuccess);
    }
    NCCL(ncclGroupStart());
    NCCL(ncclCommAbort(local.comm));
    NCCL(ncclGroupEnd());
    if (me.rank == 0)
        meet();
    CHECK(!strstr(own_stderr(), "[tutti"));
}

/* Between processes on one GPU, a send is not done before its receive. */
DROP_IN_TEST(an_abort_spares_a_peer_that_is_late_for_a_finished_send, .ranks = {2},
             .on = THREADS | TCP)
{
    local_rank_t local = make_used_world();
    for (int round = 0; round < 2; round++) {
        CUDA(cudaMemsetAsync(local.src, round + 1, 4, local.stream));
        if (me.rank == 1)
            nap(0.6 * round);
        NCCL(me.rank == 0 ? ncclSend(local.src, 4, ncclUint8, 1, local.comm, local.stream)
                          : ncclRecv(local.dst, 4, ncclUint8, 0, local.comm, local.stream));
        synchronise_rank(&local);
    }
    if (me.rank == 1)
        NCCL(ncclCommFinalize(local.comm));
    NCCL(ncclCommAbort(local.comm));
    meet();
    if (me.rank == 1)
        expect_bytes(local.dst, 4, 2);
}

DROP_IN_TEST(a_refusal_in_the_background_passes_and_hides_no_failure, .ranks = {2}, .seeds = 2)
{
    local_rank_t local = make_world();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    NCCL(ncclCommSplit(local.comm, 0, 0, &local.comm, &config));
    if (me.rank == 0) {
        ncclAllReduce(NULL, local.dst, 1, ncclInt32, ncclSum, local.comm, local.stream);
        REFUSES(settle(local.comm), ncclInvalidArgument, "src is NULL");
    }
    if (me.seed == 0) {
        trial_fill(&local, SMALL_SUM);
        trial_call(&local, SMALL_SUM);
        NCCL(settle(local.comm));
        trial_check(&local, SMALL_SUM);
    }
    meet();
    if (me.rank == 1)
        die(SIGKILL);
    for (double start = clock_seconds(); settle(local.comm) != ncclRemoteError; nap(0.01))
        AT_MOST(clock_seconds() - start, 30);
    SAYS(ncclGetLastError(local.comm), "rank 1");
}

DROP_IN_TEST(a_revoked_communicator_can_be_split, .ranks = {2}, .on = SHM | THREADS)
{
    local_rank_t local = make_used_world();
    if (me.rank == 0)
        NCCL(trial_call(&local, SMALL_SUM));
    NCCL(ncclCommRevoke(local.comm, NCCL_REVOKE_DEFAULT));
    synchronise_rank(&local);
    NCCL(settle(local.comm));
    REFUSES(trial_call(&local, SMALL_SUM), ncclInvalidUsage, "revoked");
    ncclComm_t child;
    NCCL(ncclCommSplit(local.comm, 0, 0, &child, NULL));
    NCCL(ncclCommDestroy(local.comm));
    local = with_comm(local, child);
    trial_run(&local, 1, SMALL_SUM);
    NCCL(ncclCommDestroy(child));
}

/* ---- A program that never asks ---- */

/* Runs this rank in a process of its own, and returns that one's exit status. */
static int exit_status_of(void (*body)(void))
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        body();
        exit(0);
    }
    int how;
    CHECK(waitpid(child, &how, 0) == child && WIFEXITED(how));
    return WEXITSTATUS(how);
}

/* It goes on working, exits, destroys the communicator, or aborts it. With the last seed it goes on
 * too, and has just handled another communicator's mismatch. */
static void ignore_mismatch(void)
{
    local_rank_t local = make_used_world();
    if (me.seed == 4) {
        ncclComm_t other;
        NCCL(ncclCommSplit(local.comm, 0, 0, &other, NULL));
        local_rank_t failing = with_comm(local, other);
        trial_call(&failing, &(trial_t){ALLREDUCE, ncclInt32, .count = 1 + (size_t)me.rank});
        REFUSES(await_error(other), ncclInvalidUsage, "different calls");
        synchronise_rank(&local);
        meet();
    }
    /* Or a call could be refused, which tells the program. */
    delay_stream(local.stream);
    NCCL(enqueue_mismatch(&local));
    synchronise_rank(&local);
    if (me.seed == 0 || me.seed == 4)
        nap(2.5);
    if (me.seed == 2 || me.seed == 3)
        (me.seed == 2 ? ncclCommDestroy : ncclCommAbort)(local.comm);
    if (me.seed != 1)
        _exit(0);
}

DROP_IN_TEST(bad_data_that_nobody_asks_about_ends_the_process, .ranks = {2}, .seeds = 5)
{
    CHECK(exit_status_of(ignore_mismatch) == 1);
    SAYS(own_stderr(), "allreduce(5 x int32", "allreduce(6 x int32", "the process ends",
         "NCCL_TUTTI_ON_FAILURE=return");
}

DROP_IN_TEST(a_setting_leaves_that_to_the_program, .ranks = {2})
{
    setenv("NCCL_TUTTI_ON_FAILURE", " \"Return\"\r", true);
    CHECK(exit_status_of(ignore_mismatch) == 0);
    SAYS(own_stderr(), "different calls");
    CHECK(!strstr(own_stderr(), "the process ends"));
}

/* With seed 1 it has a graph, whose replays no call stands for. */
static void outlive_peer(void)
{
    local_rank_t local = make_used_world();
    if (me.seed == 1) {
        CUDA(cudaStreamBeginCapture(local.stream, cudaStreamCaptureModeGlobal));
        NCCL(trial_call(&local, SMALL_SUM));
        finish_capture(local.stream);
    }
    nap(0.1);
    meet();
    if (me.rank == 1)
        _exit(0);
    nap(2.5);
    NCCL(ncclCommFinalize(local.comm));
    NCCL(ncclCommDestroy(local.comm));
}

DROP_IN_TEST(a_lost_peer_ends_an_idle_process_only_if_it_has_graphs, .ranks = {2}, .seeds = 2)
{
    bool is_ended = me.rank == 0 && me.seed == 1;
    CHECK(exit_status_of(outlive_peer) == is_ended);
    CHECK((strstr(own_stderr(), "the process ends") != NULL) == is_ended);
}
