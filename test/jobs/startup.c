/* tutti_init: what goes wrong in it is named on every rank. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "model.h"

TEST(with_no_settings_the_job_is_the_caller_alone, .ranks = {1}, .joins_itself = true,
     .quick = true)
{
    OK(tutti_init(NULL, &me.world));
    CHECK(tutti_size(me.world) == 1 && tutti_rank(me.world) == 0);
    model_sum(me.world);
}

TEST(ranks_start_in_any_order, .ranks = {4}, .on = SHM | NETWORK, .joins_itself = true)
{
    nap(0.1 * (me.size - me.rank));
    OK(join(NULL, &me.world));
    model_sum(me.world);
}

TEST(a_callback_joins_processes, .ranks = {3}, .on = SHM | NETWORK, .joins_itself = true)
{
    OK(tutti_init(TUTTI_OPTIONS(.rank = me.rank, .size = me.size, .allgather = harness_allgather),
                  &me.world));
    model_sum(me.world);
}

static int refuse_to_gather(const void *mine, void *all, size_t bytes, void *arg)
{
    (void)mine, (void)all, (void)bytes, (void)arg;
    return 42;
}

TEST(bad_options_are_named, .ranks = {1}, .joins_itself = true, .quick = true)
{
    FAILS(tutti_init(NULL, NULL), TUTTI_ERR_ARGUMENT, "world is NULL");
    FAILS(tutti_init(TUTTI_OPTIONS(.rank = 2, .size = 2, .allgather = refuse_to_gather), &me.world),
          TUTTI_ERR_ARGUMENT, "rank 2 of size 2");
    FAILS(tutti_init(TUTTI_OPTIONS(.size = 2, .allgather = refuse_to_gather), &me.world),
          TUTTI_ERR_SYSTEM, "allgather", "42");
    FAILS(tutti_init(TUTTI_OPTIONS(.settings = "RANK=0\nSIZE=2"), &me.world), TUTTI_ERR_CONFIG,
          "TUTTI_ROOT is not set");
    FAILS(join("RANK=3\nSIZE=2", &me.world), TUTTI_ERR_CONFIG, "TUTTI_RANK=3");
    FAILS(join("SIZE=2\nROOT=127.0.0.1", &me.world), TUTTI_ERR_CONFIG, "TUTTI_ROOT=127.0.0.1",
          "host:port");
    FAILS(join("NET_DEVICES=eth77", &me.world), TUTTI_ERR_CONFIG, "eth77", "this host has lo");
    FAILS(join("TEAM_LIBS=shn", &me.world), TUTTI_ERR_CONFIG, "shn");
    CHECK(!me.world);
}

TEST(an_unreachable_root_is_named, .ranks = {1}, .on = SHM | NETWORK, .joins_itself = true)
{
    FAILS(join("RANK=1\nSIZE=2\nTIMEOUT=300ms", &me.world), TUTTI_ERR_TIMEOUT, "unreachable",
          me.root, "nothing listens there");
    if (me.layout != NETWORK)
        return;
    FAILS(join("RANK=1\nSIZE=2\nROOT=10.88.0.1:7700", &me.world), TUTTI_ERR_SYSTEM, "unreachable",
          "10.88.0.1:7700");
    FAILS(join("SIZE=2\nROOT=10.77.0.9:7700\nTIMEOUT=300ms", &me.world), TUTTI_ERR_TIMEOUT,
          "10.77.0.9:7700", "another host");
}

TEST(a_rank_that_never_joins_is_named_on_all, .ranks = {4}, .on = SHM | NETWORK,
     .joins_itself = true, .quick = true)
{
    if (me.rank != 2)
        FAILS(join(me.rank == 3 ? "TIMEOUT=2s" : "TIMEOUT=30s", &me.world), TUTTI_ERR_TIMEOUT,
              "rank 2 of 4 never joined");
}

TEST(a_duplicate_rank_is_named, .ranks = {3}, .joins_itself = true)
{
    meet();
    FAILS(join(me.rank == 2 ? "RANK=1" : "", &me.world), TUTTI_ERR_CONFIG, "duplicate rank 1",
          text("pid %d", me.common->pids[1]), text("pid %d", me.common->pids[2]));
}

TEST(a_differing_size_is_named, .ranks = {2}, .joins_itself = true)
{
    FAILS(join(me.rank ? "SIZE=3" : "", &me.world), TUTTI_ERR_CONFIG,
          "TUTTI_SIZE is 2 on rank 0 but 3 on rank 1");
}

TEST(settings_that_steer_selection_must_agree, .ranks = {3}, .on = SHM | TCP | THREADS,
     .joins_itself = true, .quick = true)
{
    const char *const cases[][3] = {{"TUNE", "allreduce:shm=0", "barrier:shm=1"},
                                    {"TEAM_LIBS", "shm,ucx", "^cuda"},
                                    {"REPRODUCIBLE", "n", "y"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        FAILS(join(text("%s=%s", cases[i][0], cases[i][1 + (me.rank == 2)]), &me.world),
              TUTTI_ERR_CONFIG, text("TUTTI_%s", cases[i][0]),
              text("\"%s\" on rank 0", cases[i][1]), text("\"%s\" on rank 2", cases[i][2]));
        meet();
    }
}

/* An introduction begins with the protocol's version. */
static int gather_as_a_later_version(const void *mine, void *all, size_t bytes, void *arg)
{
    harness_allgather(mine, all, bytes, arg);
    memcpy((char *)all + (size_t)!me.rank * bytes, &(int){99}, sizeof(int));
    return 0;
}

TEST(differing_versions_are_named, .ranks = {2}, .joins_itself = true)
{
    FAILS(tutti_init(
              TUTTI_OPTIONS(.rank = me.rank, .size = 2, .allgather = gather_as_a_later_version),
              &me.world),
          TUTTI_ERR_CONFIG, "versions differ", "protocol 99");
}

TEST(a_bad_setting_on_one_rank_stops_all_that_use_a_callback, .ranks = {3}, .on = THREADS,
     .joins_itself = true, .quick = true)
{
    FAILS(join(me.rank == 1 ? "TIMEOUT=soon" : "", &me.world), TUTTI_ERR_CONFIG,
          me.rank == 1 ? "soon" : "rank 1 could not start", "soon");
}

/* One rank comes late, to see that the failure is kept for it. */
static void fail_before_joining(int failing, const char *settings, tutti_status_t status,
                                const char *cause)
{
    meet();
    if (me.rank == 3)
        nap(0.2);
    FAILS(join(text("TIMEOUT=30s\n%s", me.rank == failing ? settings : ""), &me.world), status,
          cause, me.rank == failing ? "" : text("rank %d failed", failing));
}

TEST(a_rank_with_two_descriptors_tells_all_of_its_failure, .ranks = {4}, .hosts = {"0011"},
     .on = SHM | NETWORK, .joins_itself = true, .seeds = 2)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (me.rank == me.seed)
        CHECK(setrlimit(RLIMIT_NOFILE,
                        &(struct rlimit){limit_for_descriptors(2), limit.rlim_max}) == 0);
    fail_before_joining(me.seed, "", TUTTI_ERR_SYSTEM, "ulimit -n");
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

TEST(a_rank_that_cannot_listen_tells_all, .hosts = {"0011"}, .on = NETWORK, .joins_itself = true)
{
    if (me.rank == 2)
        refuse_system_call(SYS_listen);
    fail_before_joining(2, "", TUTTI_ERR_SYSTEM, "not permitted");
}

TEST(a_rank_with_a_wrong_device_tells_all, .ranks = {4}, .joins_itself = true, .seeds = 2)
{
    fail_before_joining(me.seed, "NET_DEVICES=eth77", TUTTI_ERR_CONFIG, "eth77");
}

static int connect_to_root(void)
{
    struct sockaddr_in address = {AF_INET,
                                  htons((uint16_t)strtol(strchr(me.root, ':') + 1, NULL, 10)),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    for (;; nap(0.01)) {
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0)
            return fd;
        close(fd);
    }
}

TEST(a_wrong_key_garbage_and_silence_do_the_job_no_harm, .ranks = {2}, .joins_itself = true,
     .quick = true)
{
    if (me.rank == 1) {
        for (int silent = 0; silent < 70; silent++)
            connect_to_root();
        char garbage[2000];
        memset(garbage, 0x7f, sizeof(garbage));
        CHECK(send(connect_to_root(), garbage, sizeof(garbage), MSG_NOSIGNAL) > 0);
        FAILS(join("JOB_KEY=other", &me.world), TUTTI_ERR_CONFIG, "TUTTI_JOB_KEY differs");
    }
    OK(join(NULL, &me.world));
    model_sum(me.world);
}

TEST(a_rule_forces_only_its_range_and_a_zero_falls_back, .ranks = {2}, .on = UCX,
     .joins_itself = true)
{
    OK(join("TEAM_LIBS=\nTUNE=allreduce:4k-1m:host:ucx/ring=100; broadcast:shm=0", &me.world));
    const struct {
        tutti_collective_t collective;
        size_t bytes;
        const char *expected;
    } cases[] = {{TUTTI_ALLREDUCE, 4095, "shm/"},    {TUTTI_ALLREDUCE, 4096, "ucx/ring"},
                 {TUTTI_ALLREDUCE, MIB, "ucx/ring"}, {TUTTI_ALLREDUCE, MIB + 1, "shm/"},
                 {TUTTI_BROADCAST, 8, "ucx/"},       {TUTTI_REDUCE, 8192, "shm/"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        OK(model_try(me.world, &(spec_t){cases[i].collective, TUTTI_INT8, TUTTI_SUM,
                                         .count = cases[i].bytes}));
        SAYS(last_algorithm(me.world), cases[i].expected);
    }
}

TEST(a_call_that_no_library_offers_is_refused, .hosts = {"001"}, .on = TCP, .joins_itself = true)
{
    FAILS(join("TEAM_LIBS=shm,hier", &me.world), TUTTI_ERR_CONFIG, "spans hosts",
          "ucx is not in use");
    meet();
    OK(join("TUNE=barrier:ucx=0;barrier:hier=0", &me.world));
    FAILS(tutti_barrier(me.world, NULL), TUTTI_ERR_UNSUPPORTED, "no team library offers barrier",
          "TUTTI_TUNE");
    model_sum(me.world);
}

TEST(a_risky_ucx_setting_is_named, .ranks = {2}, .on = TCP, .joins_itself = true)
{
    setenv("UCX_NET_DEVICES", "mlx5_9:1", true);
    setenv("UCX_TLS", "tcp", true);
    FAILS(join(NULL, &me.world), TUTTI_ERR_CONFIG, "UCX_NET_DEVICES");
    SAYS(own_stderr(), "mlx5_9:1");
    meet();
    unsetenv("UCX_NET_DEVICES");
    setenv("UCX_TCP_TX_SEG_SIZE", me.rank ? "8k" : "16k", true);
    FAILS(join(NULL, &me.world), TUTTI_ERR_CONFIG, "UCX_TCP_TX_SEG_SIZE");
}

TEST(a_ucx_conf_is_obeyed, .ranks = {2}, .on = TCP, .joins_itself = true)
{
    shell(text("mkdir %s/%d; echo UCX_NET_DEVICES=mlx5_9:1 >%s/%d/ucx.conf", me.folder, me.rank,
               me.folder, me.rank));
    setenv("UCX_CONFIG_DIR", text("%s/%d", me.folder, me.rank), true);
    setenv("UCX_TLS", "tcp", true);
    FAILS(join(NULL, &me.world), TUTTI_ERR_CONFIG, "could not start on mlx5_9:1");
    meet();
    OK(join("NET_DEVICES=lo", &me.world));
    model_sum(me.world);
}

/* From where only UCX lacks them, up to where start-up has enough. */
TEST(a_lack_of_descriptors_in_ucx_is_named, .ranks = {1}, .on = UCX, .joins_itself = true)
{
    OK(join(NULL, &me.world));
    int needed = open_descriptors();
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    int from_ucx = 0;
    for (int most = open_descriptors(); !me.world; most++) {
        AT_MOST(most, needed + 64);
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)most, limit.rlim_max}) == 0);
        tutti_status_t status = join(NULL, &me.world);
        CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
        if (status != TUTTI_OK && strstr(tutti_last_error(), "UCX")) {
            SAYS(tutti_last_error(), "ulimit -n");
            from_ucx++;
        }
    }
    CHECK(from_ucx > 0);
}
