/* Which links between two hosts become rails. */
#include <sched.h>
#include <sys/mount.h>

#include "networks.h"

#define ON_TWO_HOSTS .on = NETWORK, .joins_itself = true

/* Gives this rank a sysfs in which it can say what the interfaces report. */
static void pretend(const char *script)
{
    shell(text("set -e; mkdir %s/net%d; cd %s/net%d\n"
               "for name in $(ls /sys/class/net); do mkdir $name\n"
               "cat /sys/class/net/$name/type >$name/type; echo 10000 >$name/speed; done\n"
               "mount -t tmpfs none /sys/class/net; ln -s $PWD/* /sys/class/net\n%s",
               me.folder, me.rank, me.folder, me.rank, script));
}

/* One cable has two subnets, and the other is routed. */
TEST(each_further_link_is_one_rail, .hosts = {"001"}, ON_TWO_HOSTS)
{
    add_cable("eth1");
    add_cable("eth2");
    on_each_host("ip address add 10.8.0.$H/24 dev eth1; ip address add fd08::$H/64 dev eth1 nodad\n"
                 "ip address add 10.8$H.0.1/24 dev eth2; ip route add 10.8$OTHER.0.0/24 dev eth2");
    check_both_ways(me.root, "", "rail 2 of 3 is eth2");
    SAYS(own_stderr(), text("rail 1 of 3 is eth1 at 10.8.0.%d", me.host + 1));
    check_both_ways(me.root, "NET_DEVICES=eth1,eth0", "rail 1 of 2 is");
    check_both_ways(me.root, "NET_DEVICES=eth1", "rail 0 of 1 is eth1");
}

/* Its subnet comes before eth0's, so that a rank that joins by callback tries it first. */
TEST(a_link_that_drops_packets_is_no_rail, .hosts = {"01"}, ON_TWO_HOSTS, .skip = needs_nft)
{
    add_cable("eth1");
    on_each_host("ip address add 10.8.0.$H/24 dev eth1\n"
                 "nft 'table inet f { chain in { type filter hook input priority 0;\n"
                 "iifname eth1 meta length > 1000 drop; }; }'");
    OK(join_either_way(false, me.root, "NET_DEVICES=eth0,eth1"));
    sum_and_leave();
    SAYS(own_stderr(), "rail 0 of 1 is eth0", "names eth1, but a test did not reach");
    on_each_host("nft add rule inet f in iifname eth1 drop");
    mark_moment();
    check_both_ways(me.root, "", "rail 0 of 1 is eth0");
    AT_MOST(since_moment(), 7); /* a patient connect alone takes 8 s */
}

TEST(a_slower_link_or_one_over_the_same_interface_is_no_rail, .hosts = {"01"}, ON_TWO_HOSTS)
{
    add_cable("eth1");
    add_cable("eth2");
    on_each_host("ip address add 10.88.0.$H/24 dev eth1; ip address add 10.89.0.$H/24 dev eth2\n"
                 "ip address add 10.90.0.$H/24 dev eth0");
    pretend(me.rank ? "echo 1000 >eth1/speed" : "ln -s ../eth0 eth2/lower_eth0");
    OK(join_either_way(false, me.root, ""));
    sum_and_leave();
    SAYS(own_stderr(), "rail 0 of 1 is eth0");
}

/* The first host has a rank for each rail, and the second too few. */
TEST(ranks_send_on_their_nearest_rails, .hosts = {"001"}, ON_TWO_HOSTS)
{
    add_cable("eth1");
    on_each_host("ip address add 10.88.0.$H/24 dev eth1");
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET((size_t)sched_getcpu(), &cores);
    CHECK(sched_setaffinity(0, sizeof(cores), &cores) == 0);
    int near = me.rank % 2;
    int core = sched_getcpu();
    pretend(text("mkdir eth0/device eth1/device; echo %d-%d,%d >eth%d/device/local_cpulist\n"
                 "echo %d-%d >eth%d/device/local_cpulist",
                 core + 8, core + 9, core, near, core + 1, core + 7, !near));
    OK(join_either_way(false, me.root, ""));
    sum_and_leave();
    for (int rail = 0; rail < 2; rail++)
        SAYS(own_stderr(), text("rail %d of 2 is eth%d at 10.%d.0.%d%s", rail, rail, rail ? 88 : 77,
                                me.host + 1, me.host == 0 && rail != near ? ", far" : "\n"));
}
