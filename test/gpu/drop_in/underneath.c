/* The NCCL that Tutti itself uses, and the report of who served the calls. */
#include <sys/wait.h>

#include "ranks.h"

/* A sum, and four messages on a communicator whose ranks are the other way round. */
static void run_and_report(void)
{
    setenv("NCCL_TUTTI_REPORT", "1", true);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        local_rank_t local = make_world();
        ncclComm_t reversed;
        trial_run(&local, 1, SMALL_SUM);
        NCCL(ncclCommSplit(local.comm, 0, -me.rank, &reversed, NULL));
        local = with_comm(local, reversed);
        trial_run(&local, 1, &(trial_t){EXCHANGE, ncclInt32, .count = 10});
        exit(0);
    }
    int how;
    CHECK(waitpid(child, &how, 0) == child && how == 0);
}

static void expect_report(int by_tutti, int by_nccl)
{
    if (me.rank == 0)
        SAYS(own_stderr(),
             text("rank 0: %d served by Tutti's kernels, %d by NCCL\n", by_tutti, by_nccl));
    else
        CHECK(!strstr(own_stderr(), "served by"));
}

/* The stand-in NCCL lies in this program's run path, behind the drop-in. */
DROP_IN_TEST(tutti_finds_the_real_nccl_by_itself, .ranks = {2}, .on = SHM | TCP)
{
    setenv("TUTTI_NCCL_LIBRARY", "", true);
    run_and_report();
    expect_report(me.layout == TCP ? 2 : 5, me.layout == TCP ? 3 : 0);
}

DROP_IN_TEST(it_never_takes_the_drop_in_for_that, .ranks = {2}, .on = TCP, .seeds = 2)
{
    Dl_info drop_in;
    CHECK(dladdr(ncclGetErrorString(ncclSuccess), &drop_in));
    setenv("TUTTI_NCCL_LIBRARY", me.seed ? "/nonexistent/libnccl.so.2" : drop_in.dli_fname, true);
    run_and_report();
    SAYS(own_stderr(), "going on without NCCL", me.seed ? "No such file" : "Tutti's drop-in");
    expect_report(5, 0);
}
