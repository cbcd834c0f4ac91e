#!/bin/bash
# Stands in for ssh among the hosts of network.sh: enter_host.sh HOST COMMAND...
# The command gets that host's name, and shares no memory with the other hosts.
set -eu
host=$1
shift
# shellcheck disable=SC2016 # the inner shell expands them
exec ip netns exec "$host" unshare --uts --ipc sh -c \
    'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && eval "$1"' "$host" "$*"
