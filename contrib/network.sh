#!/bin/sh
# Makes HOSTS network namespaces h0, h1, ... on one bridge, for tests and benchmarks. Host K has
# 10.77.0.(K+1) and fd77::(K+1) on eth0; its port on the bridge is portK. With a RATE such as
# 400mbit, each also has 10.78.0.(K+1) on eth1, on a second bridge, and both links send at that rate.
# With one-link after the RATE there is only eth0, which sends and receives at that rate.
#
# Run it as root in new network and mount namespaces (unshare -nm), so that nothing reaches the real
# network and all of it vanishes with the last process.
set -eu
hosts=${1:?usage: network.sh HOSTS [RATE [one-link]]}
rate=${2:-}
second_link=${rate:+eth1}
[ "${3:-}" != one-link ] || second_link=
if [ "$(ip -o link | wc -l)" -gt "$(ip -o link | grep -c 'state DOWN')" ]; then
    echo "network.sh: this namespace has interfaces that are up; run it under unshare -nm" >&2
    exit 1
fi
mkdir -p /run/netns
mount -t tmpfs tmpfs /run/netns
# The hosts know each other by name.
for host in $(seq 0 $((hosts - 1))); do echo "10.77.0.$((host + 1)) h$host"; done | cat /etc/hosts - >/run/netns/.hosts
mount --bind /run/netns/.hosts /etc/hosts
mount -t tmpfs tmpfs /run/netns # hides it; nothing could be mounted over a deleted file

ip link set dev lo up
ip link add name switch type bridge
# A real switch costs the hosts nothing.
for filter in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -w "$filter" ] || echo 0 >"$filter"; done
ip address add 10.77.0.254/24 dev switch
ip link set dev switch up
for host in $(seq 0 $((hosts - 1))); do
    ip netns add "h$host"
    ip link add name "port$host" type veth peer name eth0 netns "h$host"
    ip link set dev "port$host" master switch up
    ip -n "h$host" address add "10.77.0.$((host + 1))/24" dev eth0
    ip -n "h$host" address add "fd77::$((host + 1))/64" dev eth0 nodad 2>/dev/null || true
    ip -n "h$host" link set dev lo up
    ip -n "h$host" link set dev eth0 up
    # Linux's usual congestion control. BBR, where it is the default, paces bursts erratically.
    ip -n "h$host" route change 10.77.0.0/24 dev eth0 congctl cubic 2>/dev/null || true
done
if [ -n "$second_link" ]; then
    ip link add name switch2 up type bridge
    for host in $(seq 0 $((hosts - 1))); do
        ip link add name "second$host" up master switch2 type veth peer name eth1 netns "h$host"
        ip -n "h$host" address add "10.78.0.$((host + 1))/24" dev eth1
        ip -n "h$host" link set dev eth1 up
        ip -n "h$host" route change 10.78.0.0/24 dev eth1 congctl cubic 2>/dev/null || true
    done
fi
limit() {
    tc "$@" root tbf rate "$rate" burst 128kb latency 20ms
}
for host in ${rate:+$(seq 0 $((hosts - 1)))}; do
    for link in eth0 $second_link; do limit -n "h$host" qdisc add dev "$link"; done
    [ -n "$second_link" ] || limit qdisc add dev "port$host"
done
# UCX passes over an interface until the kernel reports it as running.
for host in $(seq 0 $((hosts - 1))); do
    for link in eth0 $second_link; do
        until ip -n "h$host" -o link show dev "$link" | grep -q 'state UP'; do sleep 0.02; done
    done
done
