/* What containers and sandboxes do to a job: refused system calls, CPU quotas and short backlogs.
 */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "model.h"

/* ---- System calls ---- */

#define CALL(name)        \
    {                     \
        SYS_##name, #name \
    }
static const struct {
    int number;
    const char *name;
} optional_calls[] = {
    CALL(fallocate),         CALL(mremap),        CALL(madvise),    CALL(mbind),
    CALL(get_mempolicy),     CALL(set_mempolicy), CALL(move_pages), CALL(process_vm_readv),
    CALL(sched_setaffinity), CALL(sched_yield),   CALL(getcpu),     CALL(prctl),
    CALL(sysinfo),           CALL(flock),         CALL(membarrier), CALL(sigaltstack),
    CALL(sched_getaffinity), CALL(prlimit64),     CALL(uname),      CALL(ioctl),
    CALL(setsockopt)};

/* The last of those are ones that UCX needs, or about which it prints as it loads. */
enum { CALLS_THAT_UCX_NEEDS = 6 };

/* Freed memory is used again, for buffers and for a team's counters, which rely on zeros. */
static void work_with_used_memory(void)
{
    for (int round = 0; round < 2; round++) {
        char *buffer;
        OK(tutti_alloc(me.world, MIB, TUTTI_MEMORY_HOST, (void **)&buffer));
        CHECK(buffer[0] == 0 && memcmp(buffer, buffer + 1, MIB - 1) == 0);
        memset(buffer, 1, MIB);
        OK(tutti_free(buffer));
        tutti_team_t *team;
        OK(tutti_team_split(me.world, 0, -me.rank, &team, NULL));
        for (size_t count = 1; count < MIB; count *= 67)
            OK(model_try(team, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, count,
                                         .supply = round ? FROM_TUTTI : FROM_MALLOC}));
        OK(tutti_team_destroy(team));
    }
}

static void run_job(void *refused)
{
    if (refused)
        refuse_system_call(*(const int *)refused);
    /* The runner keeps the root's port bound, and rank 0 could not share it without setsockopt. */
    const tutti_options_t *options =
        TUTTI_OPTIONS(.rank = me.rank, .size = me.size, .settings = "TIMEOUT=20s",
                      .allgather = harness_allgather);
    OK(me.layout == SHM ? tutti_init(options, &me.world) : join(options->settings, &me.world));
    work_with_used_memory();
    model_sum(me.world);
    if (me.layout == SHM)
        SAYS(last_algorithm(me.world), "shm/inline");
    leave_job();
}

TEST(a_job_does_without_each_optional_system_call, .ranks = {3}, .on = SHM, .joins_itself = true)
{
    for (size_t i = 0; i < COUNT_OF(optional_calls); i++) {
        text_format(me.doing, sizeof(me.doing), "without %s", optional_calls[i].name);
        run_in_child(run_job, &(int){optional_calls[i].number});
        meet();
    }
}

TEST(a_job_of_two_hosts_does_without_each_optional_system_call, .hosts = {"001"}, .on = TCP,
     .joins_itself = true)
{
    for (size_t i = 0; i < COUNT_OF(optional_calls) - CALLS_THAT_UCX_NEEDS; i++) {
        text_format(me.doing, sizeof(me.doing), "without %s", optional_calls[i].name);
        run_in_child(run_job, &(int){optional_calls[i].number});
        meet();
    }
}

TEST(a_job_does_without_all_optional_system_calls_at_once, .ranks = {3}, .joins_itself = true)
{
    for (size_t i = 0; i < COUNT_OF(optional_calls); i++)
        if (optional_calls[i].number != SYS_prctl)
            refuse_system_call(optional_calls[i].number);
    run_job(&(int){SYS_prctl});
}

/* gVisor has fallocate, but none of its modes. */
TEST(freed_memory_is_zeroed_where_holes_cannot_be_punched, .ranks = {2}, .joins_itself = true)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fallocate, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                &(struct sock_fprog){COUNT_OF(filter), filter}) == 0);
    run_job(NULL);
}

static void fail_to_join(void *refused)
{
    refuse_system_call(*(const int *)refused);
    FAILS(join("TIMEOUT=20s", &me.world), TUTTI_ERR_SYSTEM, "a sandbox may be refusing");
    CHECK(!strstr(tutti_last_error(), "ulimit"));
}

TEST(a_refused_call_that_is_needed_points_to_the_sandbox, .ranks = {1}, .joins_itself = true)
{
    int needed[] = {SYS_getrandom, SYS_socket, SYS_bind, SYS_listen, SYS_eventfd2, SYS_clone3};
    for (size_t i = 0; i < COUNT_OF(needed); i++)
        run_in_child(fail_to_join, &needed[i]);
}

static void fail_to_start_ucx(void *refused)
{
    refuse_system_call(*(const int *)refused);
    FAILS(join(NULL, &me.world), TUTTI_ERR_CONFIG, "UCX cannot start, since a sandbox refuses");
}

TEST(a_refused_call_that_ucx_would_abort_on_is_named, .ranks = {1}, .on = UCX, .joins_itself = true)
{
    run_in_child(fail_to_start_ucx, &(int){SYS_pipe2});
}

/* ---- CPU quotas ---- */

static const struct {
    const char *membership; /* with the rank for %d */
    const char *set_up;
    bool is_outnumbered;
} groups[] = {
    {"0::/", "echo 150000 100000 >cpu.max", true},
    {"0::/", "echo 200000 100000 >cpu.max", false},
    {"0::/", "echo max 100000 >cpu.max", false},
    {"0::/a/path/of/the/host", "echo 50000 100000 >cpu.max", true},
    {"0::/pod/c%d", "echo 100000 100000 | tee pod/c0/cpu.max >pod/c1/cpu.max", false},
    {"0::/pod/c%d", "echo 100000 100000 | tee pod/cpu.max pod/c0/cpu.max >pod/c1/cpu.max", true},
    {"0::/pod/c%d", "echo 9 1 >pod/cpu.max; echo 1 2 | tee pod/c0/cpu.max >pod/c1/cpu.max", true},
    {"5:cpuset:/\n4:cpu,cpuacct:/",
     "echo 50000 >cpu/cpu.cfs_quota_us; echo 50000 >cpu/cpu.cfs_period_us", true},
    {"4:cpu,cpuacct:/", "echo -1 >cpu/cpu.cfs_quota_us; echo 50000 >cpu/cpu.cfs_period_us", false},
};

static void pretend_group(void)
{
    const char *rank = strstr(groups[me.seed].membership, "%d");
    const char *membership = text("%s/cgroup%d", me.folder, me.rank);
    if (me.rank == 0)
        shell(text("cd %s && mkdir -p cpu pod/c0 pod/c1 && %s", me.folder, groups[me.seed].set_up));
    shell(text("echo '%.*s%s' >%s", (int)strcspn(groups[me.seed].membership, "%"),
               groups[me.seed].membership, rank ? text("%d", me.rank) : "", membership));
    meet();
    keep_mounts_private();
    CHECK(mount(me.folder, "/sys/fs/cgroup", NULL, MS_BIND, NULL) == 0 &&
          mount(membership, "/proc/self/cgroup", NULL, MS_BIND, NULL) == 0);
}

static long count_sleeps(void)
{
    struct rusage usage;
    CHECK(getrusage(RUSAGE_THREAD, &usage) == 0);
    return usage.ru_nvcsw;
}

/* Ranks that only share cores would yield through waits that are this short. */
TEST(ranks_that_outnumber_their_cpu_quota_sleep_while_they_wait, .ranks = {2}, .joins_itself = true,
     .seeds = COUNT_OF(groups), .skip = needs_namespaces)
{
    enum { STEPS = 40 };
    pretend_group();
    OK(join("LOG_LEVEL=info", &me.world));
    bool is_outnumbered = strstr(own_stderr(), "outnumber their CPU quota") != NULL;
    CHECK(is_outnumbered == groups[me.seed].is_outnumbered);
    for (int step = 0; is_outnumbered && step < STEPS; step++) {
        long sleeps = count_sleeps();
        if (me.rank == 1)
            nap(1e-3);
        OK(tutti_barrier(me.world, NULL));
        me.common->words[me.rank] += count_sleeps() > sleeps;
    }
    CHECK(!is_outnumbered || me.common->words[me.rank] > 0);
}

/* ---- Backlogs ---- */

TEST(more_ranks_than_a_backlog_holds_are_one_host, .hosts = {"000000000000"}, .on = NETWORK,
     .joins_itself = true)
{
    if (me.rank == 0)
        shell("echo 1 >/proc/sys/net/core/somaxconn");
    meet();
    OK(join(NULL, &me.world));
    model_sum(me.world);
    SAYS(last_algorithm(me.world), "shm/");
}
