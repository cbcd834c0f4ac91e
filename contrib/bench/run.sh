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
[[ "$*" != *--gpu* ]] || conda_environment cudart cuda-cudart=12.9 # for their UCX
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$cache/cudart/targets/x86_64-linux/lib
conda_environment mpich mpich=5.0.2
[[ "$*" != *--hosts* ]] || install_torch

say "Building in $work"
cuda=--without-cuda
[[ "$*" != *--gpu* ]] || cuda=--with-cuda
build_in "$work" --prefix="$work/prefix" "$cuda"
make -s -C "$work" install >/dev/null 2>&1
[ "${1:-}" != model ] || exec python3 "$root/contrib/bench/model.py" "$work/prefix/bin/tutti"

# timer NAME PREFIX FLAG...
timer() {
    cc -O3 -march=native "$root/contrib/bench/timer.c" -o "$work/timer-$1" \
        -I"$2/include" -L"$2/lib" -Wl,-rpath,"$2/lib" "${@:3}"
    [ "$cuda" = --without-cuda ] || nvcc -O2 -std=c++20 "$root/contrib/bench/timer_cuda.cu" -o "$work/timer-cuda-$1" \
        -I"$2/include" -L"$2/lib" -Xlinker -rpath,"$2/lib" "${@:3}"
}
timer tutti "$work/prefix" -ltutti
timer openmpi "$cache/openmpi" -DWITH_MPI -lmpi
timer mpich "$cache/mpich" -DWITH_MPI -lmpi

exec python3 "$root/contrib/bench/compare.py" --work "$work" --peers "$cache" "$@"
