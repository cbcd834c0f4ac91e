/* Containers, signals, forks and real networks. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "model.h"

static void try_all_sizes(tutti_team_t *team)
{
    for (size_t count = 1; count < 4 * MIB; count *= 37)
        for (supply_t supply = FROM_MALLOC; supply <= FROM_TUTTI; supply++)
            OK(model_try(
                team, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, count, .supply = supply}));
}

TEST(dev_shm_may_be_small_full_or_missing, .ranks = {2}, .on = SHM | UCX, .joins_itself = true,
     .seeds = 3, .skip = needs_namespaces)
{
    keep_mounts_private();
    CHECK(mount("tmpfs", me.seed == 2 ? "/dev" : "/dev/shm", "tmpfs", 0,
                me.seed ? "size=4k" : "size=64m") == 0);
    if (me.seed == 1)
        shell("head -c 4096 /dev/zero >/dev/shm/full");
    OK(join(NULL, &me.world));
    try_all_sizes(me.world);
    OK(model_try(me.world,
                 &(spec_t){TUTTI_BROADCAST, TUTTI_INT8, .count = 80 * MIB, .supply = FROM_TUTTI}));
}

TEST(containers_with_one_host_name_use_the_network, .ranks = {2}, .on = NETWORK,
     .joins_itself = true)
{
    CHECK(unshare(CLONE_NEWPID) == 0);
    pid_t child = fork();
    int how = 0;
    if (child > 0)
        _exit(waitpid(child, &how, 0) != child || how != 0);
    OK(join(NULL, &me.world));
    try_all_sizes(me.world);
    for (size_t count = 1; count <= 4 * MIB; count *= 2 * KIB) {
        size_t before = bytes_sent();
        OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = count}));
        meet();
        SAYS(last_algorithm(me.world), "ucx/");
        CHECK(bytes_sent() - before >= 4 * count);
    }
}

TEST(one_rank_may_not_read_other_processes, .ranks = {3}, .on = SHM | UCX, .joins_itself = true)
{
    if (me.rank == 1)
        refuse_system_call(SYS_process_vm_readv);
    OK(join(NULL, &me.world));
    try_all_sizes(me.world);
    CHECK(!*own_stderr());
}

TEST(one_rank_may_not_share_memory, .ranks = {3}, .on = UCX, .joins_itself = true)
{
    if (me.rank == 1)
        refuse_system_call(SYS_memfd_create);
    OK(join("TEAM_LIBS=", &me.world));
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = MIB}));
    if (me.rank == 1)
        SAYS(own_stderr(), "cannot share memory");
}

TEST(a_loopback_host_name_and_a_docker_bridge_need_no_setting, .hosts = {"011"}, .on = NETWORK,
     .joins_itself = true, .seeds = 2)
{
    if (me.rank < 2)
        shell("ip link add name docker0 type veth peer name inside && ip link set dev inside up && "
              "ip address add 172.17.0.1/16 dev docker0 && ip link set dev docker0 up");
    const char *hosts = text("%s/hosts%d", me.folder, me.rank);
    shell(text("echo '%s first' >%s", me.host ? "10.77.0.1" : "127.0.1.1", hosts));
    CHECK(mount(hosts, "/etc/hosts", NULL, MS_BIND, NULL) == 0);
    meet();
    OK(me.seed ? tutti_init(TUTTI_OPTIONS(.rank = me.rank, .size = me.size,
                                          .allgather = harness_allgather),
                            &me.world)
               : join("ROOT=first:7700", &me.world));
    try_all_sizes(me.world);
}

TEST(a_forked_child_gets_an_error_and_does_no_harm, .ranks = {2}, .on = SHM | UCX,
     .settings = "PROGRESS=thread")
{
    for (int tries = 0; tries < 2; tries++) {
        pid_t child = fork();
        if (child == 0 && tries) {
            FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_ARGUMENT, "forked");
            FAILS(tutti_team_destroy(me.world), TUTTI_ERR_ARGUMENT, "forked");
        }
        if (child == 0)
            exit_with_teams();
        int how;
        CHECK(waitpid(child, &how, 0) == child && how == 0);
        nap(0.3);
        try_all_sizes(me.world);
    }
}

static volatile sig_atomic_t caught;

static void catch_signal(int signal)
{
    caught = signal;
}

TEST(the_process_keeps_its_signals_environment_and_cores, .ranks = {2}, .on = SHM | UCX,
     .joins_itself = true)
{
    cpu_set_t cores[2];
    uint64_t environment[2] = {0};
    struct sigaction actions[2][32];
    signal(SIGSEGV, catch_signal);
    for (int after = 0; after < 2; after++) {
        if (after) {
            OK(join(NULL, &me.world));
            model_sum(me.world);
        }
        for (int number = 1; number < 32; number++)
            CHECK(sigaction(number, NULL, &actions[after][number]) == 0);
        sched_getaffinity(0, sizeof(cores[0]), &cores[after]);
        for (char **variable = environ; *variable; variable++)
            environment[after] = hash_bytes(environment[after], *variable, strlen(*variable));
    }
    CHECK(CPU_EQUAL(&cores[0], &cores[1]) && environment[0] == environment[1]);
    raise(SIGSEGV);
    CHECK(caught == SIGSEGV);
    for (int number = 1; number < 32; number++)
        CHECK(actions[0][number].sa_handler == actions[1][number].sa_handler);
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    struct sigaction action;
    CHECK(sigaction(SIGSEGV, NULL, &action) == 0 && action.sa_handler == catch_signal);
}

TEST(a_fast_timer_interrupts_everything_in_vain, .ranks = {3}, .hosts = {"001"},
     .on = SHM | UCX | TCP, .joins_itself = true)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = catch_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    for (int round = 0; round < 8; round++) {
        OK(join(NULL, &me.world));
        nap(me.rank == round % 3 ? 0.02 : 0);
        try_all_sizes(me.world);
        OK(tutti_team_destroy(me.world));
        me.world = NULL;
    }
    CHECK(caught == SIGALRM);
}

/* A rank that spun would keep the core for a time slice, and be switched out at the end of each. */
TEST(ranks_on_one_core_take_turns, .ranks = {3}, .on = SHM | UCX, .joins_itself = true)
{
    cpu_set_t cores;
    sched_getaffinity(0, sizeof(cores), &cores);
    for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > 1; core--)
        CPU_CLR(core, &cores);
    CHECK(sched_setaffinity(0, sizeof(cores), &cores) == 0);
    OK(join(NULL, &me.world));
    clock_t before = clock();
    for (int i = 0; i < 2000; i++)
        OK(tutti_barrier(me.world, NULL));
    AT_MOST((double)(clock() - before) / CLOCKS_PER_SEC / 2000, 50e-6);
}

/* Waking only at its ticks, the monitor would need seconds for each of the two bursts. */
TEST(a_rank_that_computes_takes_in_a_burst_and_then_rests, .hosts = {"01"}, .on = TCP)
{
    enum { BURSTS = 2, SENDS = 1500 };
    _Atomic uint64_t *sent = &me.common->words[0];
    for (int burst = 1; burst <= BURSTS; burst++) {
        meet();
        double start = clock_seconds();
        for (int i = 0; me.rank == 1 && i < SENDS; i++)
            OK(tutti_send(me.world, &i, 1, TUTTI_INT32, 0, 0, NULL));
        if (me.rank == 1)
            *sent = (uint64_t)burst;
        while (*sent < (uint64_t)burst) {
            AT_MOST(clock_seconds() - start, 2);
            nap(0.005);
        }
        for (int i = 0, got; me.rank == 0 && i < SENDS; i++) {
            OK(tutti_recv(me.world, &got, 1, TUTTI_INT32, 1, 0, NULL));
            CHECK(got == i);
        }
    }
    meet();
    nap(0.1);
    struct rusage before;
    struct rusage after;
    clock_t used = clock();
    getrusage(RUSAGE_SELF, &before);
    nap(0.5);
    getrusage(RUSAGE_SELF, &after);
    AT_MOST(after.ru_nvcsw - before.ru_nvcsw, 30);
    AT_MOST((double)(clock() - used) / CLOCKS_PER_SEC, 0.05);
}
