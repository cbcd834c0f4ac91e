/* Hosts with unusual addresses, names, firewalls and switches. */
#include <sys/mount.h>

#include "networks.h"

#define ON_TWO_HOSTS .on = NETWORK, .joins_itself = true

TEST(the_hosts_may_meet_at_their_second_addresses, .hosts = {"011"}, ON_TWO_HOSTS)
{
    on_each_host("ip address flush dev eth0; ip address add 10.5$H.0.1/24 dev eth0\n"
                 "ip address add 10.9.0.$H/24 dev eth0 label eth0:1");
    for (int named = 0; named < 2; named++)
        check_both_ways("10.9.0.1:7700", named ? "NET_DEVICES=eth0" : "",
                        text("rail 0 of 1 is eth0 at 10.9.0.%d", me.host + 1));
}

TEST(ipv6_works_beside_an_ipv4_address_that_leads_nowhere, .hosts = {"01"}, ON_TWO_HOSTS)
{
    on_each_host("ip -4 address flush dev eth0; ip address add 169.254.10.2/24 dev eth0");
    check_both_ways("[fd77::1]:7700", "", text("is eth0 at fd77::%d", me.host + 1));
}

TEST(link_local_addresses_are_enough, .hosts = {"011"}, ON_TWO_HOSTS)
{
    on_each_host("ip address flush dev eth0; ip address add fe80::$H/64 dev eth0 nodad");
    check_both_ways("[fe80::1%eth0]:7700", "", text("is eth0 at fe80::%d", me.host + 1));
    OK(join_either_way(false, "[fe80::1]:7700", ""));
    sum_and_leave();
    FAILS(join("ROOT=[fe80::1%eth9]:7700", &me.world), TUTTI_ERR_CONFIG, "eth9", "cannot resolve");
    on_each_host("ip address flush dev eth0; ip address add 169.254.0.$H/16 dev eth0");
    check_both_ways("169.254.0.1:7700", "", text("is eth0 at 169.254.0.%d", me.host + 1));
}

TEST(a_host_may_have_its_address_on_a_bridge, .hosts = {"01"}, ON_TWO_HOSTS)
{
    on_each_host(
        "ip address flush dev eth0; ip link add br0 type bridge\n"
        "ip link set eth0 master br0; ip address add 10.9.0.$H/24 dev br0; ip link set br0 up\n"
        "until ip -o link show br0 | grep -q 'state UP'; do sleep 0.02; done");
    check_both_ways("10.9.0.1:7700", "", text("rail 0 of 1 is br0 at 10.9.0.%d", me.host + 1));
}

TEST(a_host_may_have_its_address_on_lo, .hosts = {"001"}, ON_TWO_HOSTS)
{
    on_each_host("ip address flush dev eth0; ip address add 10.255.0.$H/32 dev lo\n"
                 "ip route add 10.255.0.$OTHER/32 dev eth0");
    check_both_ways("10.255.0.1:7700", "", text("is eth0 at 10.255.0.%d", me.host + 1));
}

/* The real address is the last by number, and the root's name is loopback on its own host. */
TEST(container_interfaces_do_not_hide_the_real_one, .hosts = {"010"}, ON_TWO_HOSTS)
{
    on_each_host("for i in $(seq 60); do echo link add a$i type veth peer name b$i\n"
                 "echo address add 10.1.$i.1/24 dev a$i; echo address add 10.2.$i.1/24 dev b$i\n"
                 "echo link set a$i up; echo link set b$i up; done | ip -batch -");
    const char *hosts = text("%s/hosts%d", me.folder, me.rank);
    shell(text("echo '%s first' >%s", me.host ? "10.77.0.1" : "127.0.1.1", hosts));
    CHECK(mount(hosts, "/etc/hosts", NULL, MS_BIND, NULL) == 0);
    check_both_ways("first:7700", "", text("rail 0 of 1 is eth0 at 10.77.0.%d", me.host + 1));
}

TEST(the_name_of_the_root_may_resolve_late, .hosts = {"01"}, ON_TWO_HOSTS)
{
    shell(text("cd %s; : >hosts%d; echo 'hosts: files' >nss%d", me.folder, me.rank, me.rank));
    CHECK(mount(text("%s/hosts%d", me.folder, me.rank), "/etc/hosts", NULL, MS_BIND, NULL) == 0);
    CHECK(mount(text("%s/nss%d", me.folder, me.rank), "/etc/nsswitch.conf", NULL, MS_BIND, NULL) ==
          0);
    FAILS(join("ROOT=head:7700\nTIMEOUT=100ms", &me.world), TUTTI_ERR_CONFIG, "TUTTI_ROOT=head",
          "cannot resolve");
    shell("(sleep 0.3; echo '10.77.0.1 head' >>/etc/hosts) &");
    OK(join_either_way(false, "head:7700", ""));
    sum_and_leave();
}

/* The jobs follow each other at once, and the range has no port to spare. */
TEST(a_firewall_need_open_only_the_port_range, .hosts = {"000111"}, ON_TWO_HOSTS, .skip = needs_nft)
{
    add_cable("eth1");
    on_each_host("ip address add 10.8.0.$H/24 dev eth1\n"
                 "nft 'table inet f { chain in { type filter hook input priority 0;\n"
                 "tcp dport != 7700-7705 tcp flags & (syn|ack) == syn drop; }; }'");
    check_both_ways("10.77.0.1:7700", "PORT_RANGE=7700-7705", "of 2 is eth1");
}

TEST(a_port_range_that_is_too_small_or_wrong_is_named, .hosts = {"011"}, ON_TWO_HOSTS)
{
    static const char *const wrong[] = {"7800-7700", "0-10",  "7700-70000",
                                        "7700-",     "-7700", "many"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        FAILS(join(text("PORT_RANGE=%s", wrong[i]), &me.world), TUTTI_ERR_CONFIG,
              "TUTTI_PORT_RANGE", "such as 7701-7800");
    for (int by_callback = 0; by_callback < 2; by_callback++)
        FAILS(join_either_way(by_callback, me.root, "PORT_RANGE=7701-7703"), TUTTI_ERR_CONFIG,
              "TUTTI_PORT_RANGE=7701-7703", "two for each rank");
    FAILS(join_either_way(true, me.root, "PORT_RANGE=7701"), TUTTI_ERR_CONFIG, "TUTTI_PORT_RANGE");
}

TEST(a_rank_without_a_port_tells_the_root, .hosts = {"01"}, ON_TWO_HOSTS)
{
    FAILS(join_either_way(false, me.root, me.rank ? "PORT_RANGE=7700" : ""), TUTTI_ERR_CONFIG,
          "TUTTI_PORT_RANGE=7700", "no port left");
}

TEST(a_switch_that_drops_jumbo_packets_is_suspected, .hosts = {"01"}, ON_TWO_HOSTS)
{
    on_each_host("ip link set eth0 mtu 9000");
    FAILS(join_either_way(false, me.root, "TIMEOUT=2s"), TUTTI_ERR_SYSTEM, "MTU", "switch");
    add_cable("eth1");
    on_each_host("ip link set eth0 down; ip link set eth1 mtu 9000\n"
                 "ip address add 10.8.0.$H/24 dev eth1");
    check_both_ways("10.8.0.1:7700", "", "rail 0 of 1 is eth1");
}
