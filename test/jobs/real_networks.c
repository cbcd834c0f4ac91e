/* Jobs between network namespaces: their traffic, lost packets, outages and IPv6. */
#include <unistd.h>

#include "harness.h"
#include "model.h"

TEST(each_byte_of_an_allreduce_leaves_a_host_once, .hosts = {"00001111", "01010101"}, .on = NETWORK)
{
    meet();
    size_t before = bytes_sent();
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_FLOAT32, TUTTI_SUM, .count = 4 * MIB}));
    meet();
    SAYS(last_algorithm(me.world), "hier/");
    CHECK(bytes_sent() - before >= 16 * MIB);
    AT_MOST(bytes_sent() - before, 1.1 * 16 * MIB);
}

static void drop_packets(const char *which)
{
    shell(text("nft 'add table inet test; add chain inet test in { type filter hook input priority "
               "0; }; add rule inet test in iifname eth0 %s counter drop'",
               which));
}

static const char *needs_nft(void)
{
    return access("/usr/sbin/nft", X_OK) == 0 ? NULL : "it needs nftables";
}

TEST(results_stay_right_when_two_packets_in_a_hundred_are_lost, .hosts = {"0011"}, .on = NETWORK,
     .joins_itself = true, .skip = needs_nft, .seconds = 180)
{
    if (me.rank % 2 == 0)
        drop_packets("numgen random mod 100 lt 2");
    meet();
    OK(join(NULL, &me.world));
    for (uint64_t seed = 0; seed < 300; seed++) {
        spec_t spec = model_random(seed, me.size, MIB);
        OK(model_try(me.world, &spec));
    }
    shell("nft list ruleset | grep -q 'packets [1-9]'");
}

TEST(an_outage_of_five_seconds_only_delays, .hosts = {"0011"}, .on = NETWORK, .skip = needs_nft)
{
    model_sum(me.world);
    model_t *model =
        model_new(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = MIB});
    meet();
    if (me.rank == 2) {
        drop_packets("");
        mark_moment();
        shell("(sleep 5; nft flush ruleset) &");
    }
    meet();
    OK(model_call(model, NULL, NULL, NULL));
    CHECK(since_moment() >= 5);
    model_check(model);
    model_free(model);
    model_sum(me.world);
}

TEST(ranks_meet_over_ipv6_alone, .hosts = {"0011"}, .on = NETWORK, .joins_itself = true)
{
    if (me.rank % 2 == 0)
        shell("ip -4 address flush dev eth0");
    meet();
    nap(me.rank == 0 ? 0.2 : 0);
    OK(join("ROOT=[fd77::1]:7700", &me.world));
    OK(model_try(me.world, &(spec_t){TUTTI_ALLREDUCE, TUTTI_INT32, TUTTI_SUM, .count = MIB}));
}
