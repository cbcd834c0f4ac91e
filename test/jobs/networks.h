/* For tests that rebuild the network of contrib/network.sh, with two hosts, before they join. */
#ifndef TEST_JOBS_NETWORKS_H
#define TEST_JOBS_NETWORKS_H

#include "model.h"

/* Runs the script once on each host, where $H is 1 or 2, and $OTHER is the other host's. */
static inline void on_each_host(const char *script)
{
    bool is_first = true;
    for (int rank = 0; me.hosts && rank < me.rank; rank++)
        is_first &= me.hosts[rank] != me.hosts[me.rank];
    meet();
    if (is_first)
        shell(text("set -e; H=%d OTHER=%d\n%s", me.host + 1, 2 - me.host, script));
    meet();
}

/* A cable between the hosts. Asking for its state has the kernel report it as running at once. */
static inline void add_cable(const char *name)
{
    if (me.rank == 0)
        shell(text("ip link add %s type veth peer name %s netns h1", name, name));
    on_each_host(text("ip link set %s up", name));
    on_each_host(text("until ip -o link show %s | grep -q 'state UP'; do sleep 0.02; done", name));
}

/* At the root, or through the harness's allgather. The log names the rails. */
static inline tutti_status_t join_either_way(bool by_callback, const char *root,
                                             const char *settings)
{
    char all[512];
    text_format(all, sizeof(all), "LOG_LEVEL=info\nTIMEOUT=20s\nROOT=%s\n%s", root, settings);
    meet();
    if (!by_callback)
        return join(all, &me.world);
    return tutti_init(TUTTI_OPTIONS(.rank = me.rank, .size = me.size,
                                    .allgather = harness_allgather, .settings = all),
                      &me.world);
}

static inline void sum_and_leave(void)
{
    for (size_t count = 1; count < MIB; count *= 200 * KIB)
        OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = count}));
    meet();
    OK(tutti_team_destroy(me.world));
    me.world = NULL;
}

/* Both ways to join work, and each time the log has that text. */
static inline void check_both_ways(const char *root, const char *settings, const char *logged)
{
    char wanted[128];
    text_format(wanted, sizeof(wanted), "%s", logged);
    for (int by_callback = 0; by_callback < 2; by_callback++) {
        size_t before = strlen(own_stderr());
        OK(join_either_way(by_callback, root, settings));
        sum_and_leave();
        SAYS(own_stderr() + before, wanted);
    }
}

static inline const char *needs_nft(void)
{
    return access("/usr/sbin/nft", X_OK) == 0 ? NULL : "nftables is not installed";
}

#endif
