#!/bin/bash
# Installs Open MPI with UCC, and MPICH, from conda-forge; builds Tutti; and prints its speed as a
# ratio to the fastest of them. Arguments go to compare.py: try --help.
# `run.sh model` checks the cost model instead.
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/../common.sh"

work=$root/build-bench
install_packages "${build_packages[@]}" python3 iproute2
install_openmpi
conda_environment mpich mpich=5.0.2
[[ "$*" != *--hosts* ]] || install_torch

say "Building in $work"
build_in "$work" --prefix="$work/prefix" --without-cuda
make -s -C "$work" install >/dev/null 2>&1
[ "${1:-}" != model ] || exec python3 "$root/contrib/bench/model.py" "$work/prefix/bin/tutti"

# timer NAME PREFIX FLAG...
timer() {
    cc -O3 -march=native "$root/contrib/bench/timer.c" -o "$work/timer-$1" \
        -I"$2/include" -L"$2/lib" -Wl,-rpath,"$2/lib" "${@:3}"
}
timer tutti "$work/prefix" -ltutti
timer openmpi "$cache/openmpi" -DWITH_MPI -lmpi
timer mpich "$cache/mpich" -DWITH_MPI -lmpi

exec python3 "$root/contrib/bench/compare.py" --work "$work" --peers "$cache" "$@"
