#!/bin/bash
# Usage: run.sh in-flight [PREFIX]
#
# Measures what a team gains from several collectives in flight: whether an 8-byte allreduce
# overtakes one of 512 MiB, and 32 small non-blocking allreduces against 32 blocking ones on a link
# with 1 ms of delay. It builds Tutti in ./build-bench, unless PREFIX names an installation.
# It needs root, and 2 GiB of memory.
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/../common.sh"
work=$root/build-bench
program=$work/in-flight
delay_ms=1

# job LABEL HOSTS RANKS_PER_HOST MEASUREMENT
job() {
    local size=$(($2 * $3)) rank pid pids=()
    printf '  %-20s ' "$1"
    for ((rank = 0; rank < size; rank++)); do
        TUTTI_RANK=$rank TUTTI_SIZE=$size TUTTI_ROOT=10.77.0.1:7700 TUTTI_HOST_ID=$((rank / $3)) \
            ip netns exec "h$((rank / $3))" "$program" "$4" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid"; done
}

# Leads host 1's link through wirefilter, which delays both directions and needs no netem in the
# kernel:  port1 - near_bridge - near_tap - hub - wirefilter - far_tap - switch
delay_link() {
    local tap hub=/run/netns/.hub log=$work/in-flight.log
    for tap in near_tap far_tap; do
        ip tuntap add dev "$tap" mode tap
        ip link set dev "$tap" up
    done
    ip link add name near_bridge type bridge
    ip link set dev near_bridge up
    ip link set dev port1 master near_bridge
    ip link set dev near_tap master near_bridge
    ip link set dev far_tap master switch
    vde_switch --daemon --hub --tap near_tap --sock "$hub" </dev/null >"$log" 2>&1
    # wirefilter ends with its input.
    setsid -f sh -c "sleep infinity | wirefilter -v $hub:tap://far_tap -d $delay_ms" </dev/null >>"$log" 2>&1
    ip netns exec h0 ping -q -c 1 -w 10 10.77.0.2 >/dev/null || die "the delayed link is down; see $log"
}

round_trip_ms() {
    ip netns exec h0 ping -q -c 50 -i 0.01 10.77.0.2 | awk -F / '/^rtt/ { print $5 }'
}

measure() {
    "$root/contrib/network.sh" 2
    export TUTTI_JOB_KEY=$RANDOM$RANDOM
    echo "An 8-byte allreduce posted behind one of 512 MiB: when each ends (medians)"
    job "1 host of 2 ranks" 1 2 overtake
    job "2 hosts of 1 rank" 2 1 overtake
    job "2 hosts of 2 ranks" 2 2 overtake
    delay_link
    echo "32 allreduces of 8 bytes, with $delay_ms ms of delay each way and a round trip of $(round_trip_ms) ms (medians)"
    job "2 hosts of 1 rank" 2 1 batch
    job "2 hosts of 2 ranks" 2 2 batch
}

# prepare [PREFIX]
prepare() {
    local prefix=$work/prefix
    install_packages "${build_packages[@]}" iproute2 iputils-ping vde-switch vde-wirefilter
    if [ $# -gt 0 ]; then
        prefix=$(realpath "$1")
        mkdir -p "$work"
    else
        say "Building in $work"
        build_in "$work" --prefix="$prefix" --without-cuda
        make -s -C "$work" install >/dev/null 2>&1
    fi
    cc -O2 "$root/contrib/bench/in_flight.c" -o "$program" \
        -I"$prefix/include" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -ltutti
}

case ${1:-} in
--in-namespaces) measure ;;
-*) sed -n '2,/^[^#]/s/^# \?//p' "$0" ;;
*)
    prepare "$@" >&2
    # All that the measurement starts, daemons too, ends with its process namespace.
    exec unshare --net --mount --pid --fork --kill-child --mount-proc "$0" --in-namespaces
    ;;
esac
