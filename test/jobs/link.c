/* The link's figures for the cost model: where they come from, and what they decide. */
#include <math.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"
#include "model.h"
#include "tutti_inspect.h"

TEST(the_link_decides_whether_the_rails_share_a_call, .hosts = {"0011"}, .on = TCP,
     .joins_itself = true, .seeds = 2)
{
    static const tutti_collective_t collectives[] = {TUTTI_ALLREDUCE, TUTTI_ALLGATHER,
                                                     TUTTI_REDUCE_SCATTER};
    OK(join(text("NET_LINK=bandwidth=1M per-message=1ms capacity=%d", me.seed + 1), &me.world));
    for (size_t i = 0; i < COUNT_OF(collectives); i++) {
        OK(model_try(me.world, &(spec_t){collectives[i], TUTTI_INT32, TUTTI_SUM, .count = 20000}));
        SAYS(last_algorithm(me.world), me.seed ? "hier/split" : "hier/leaders");
    }
}

TEST(ranks_must_be_given_the_same_link, .hosts = {"01"}, .on = TCP, .joins_itself = true)
{
    FAILS(join(me.rank ? "NET_LINK=latency=2us" : NULL, &me.world), TUTTI_ERR_CONFIG,
          "TUTTI_NET_LINK must be the same", "latency=2us");
}

/* Shows this rank a loopback interface that has a device, and that speed in Mbit/s. */
static void pretend_speed(const char *speed)
{
    CHECK(unshare(CLONE_NEWNS) == 0);
    shell(text("mount --make-rprivate / && cd /sys/class/net/lo && mount -t tmpfs tmpfs . && "
               "cd /sys/class/net/lo && mkdir device && echo %s >speed",
               speed));
}

static const char *needs_mounts(void)
{
    int status = 1;
    pid_t child = fork();
    if (child == 0)
        _exit(unshare(CLONE_NEWNS) != 0);
    waitpid(child, &status, 0);
    return status == 0 ? NULL : "mount namespaces need root";
}

TEST(the_ranks_agree_on_the_slowest_link_that_their_devices_report, .hosts = {"01"}, .on = TCP,
     .joins_itself = true, .seeds = 4, .skip = needs_mounts)
{
    static const struct {
        const char *speeds[2];
        double bandwidth;
        int capacity;
    } cases[] = {{{"10000", "1000"}, 125e6, 1},
                 {{"100000", "100000"}, 3.3e9, 4}, /* more than a core can fill */
                 {{"-1", "4294967295"}, 3.3e9, 1},
                 {{"2500", "fast"}, 312.5e6, 1}};
    tutti_network_report_t network;
    pretend_speed(cases[me.seed].speeds[me.rank]);
    OK(join(NULL, &me.world));
    CHECK(tutti_inspect_network(me.world, &network));
    AT_MOST(fabs(network.link.per_byte * cases[me.seed].bandwidth - 1), 1e-9);
    CHECK(network.link.capacity ==
          min_int(cases[me.seed].capacity, (int)sysconf(_SC_NPROCESSORS_ONLN)));
    CHECK(network.link.latency > 1e-6 && network.link.latency < 20e-6);
    all_agree(hash_bytes(0, &network.link.latency, sizeof(double)));
    model_sum(me.world);
}
