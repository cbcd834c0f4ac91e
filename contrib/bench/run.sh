#!/bin/bash
# Installs the peers from conda-forge and PyPI, builds Tutti in ./build-bench, and compares them.
# Each of these takes --help, except drop-in and model, which have no options:
#
#   run.sh [OPTION]...   Tutti's speed as a ratio to the fastest of Open MPI, UCC, MPICH,
#                        Intel MPI and Gloo
#   run.sh table         every figure for one host, as docs/performance.md shows them
#   run.sh forced        where an algorithm that is forced beats the default
#   run.sh sums          what the reproducible orders cost, and what compression gains
#   run.sh training      fine-tuning on two hosts, with exact and with compressed gradients
#   run.sh kernels       Tutti's kernels beside those of the newest NCCL, with threads on one GPU
#   run.sh drop-in       what the drop-in for NCCL adds to a call
#   run.sh plot          saved results as curves
#   run.sh model         the cost model against runs on slow links
#   run.sh in-flight     what a team gains from several collectives in flight
#   run.sh costs         what one more call, message, buffer or team costs while many are pending
#   run.sh counts        instructions and system calls of a small call over UCX, beside the peers'
#   run.sh torch         Tutti beside Gloo from Python; PYTHON names one that has torch_tutti
#   run.sh numpy         `import tutti` beside mpi4py on each MPI; PYTHON may name one that has tutti
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/../common.sh"
bench=$root/contrib/bench
work=$root/build-bench

[ "${1:-}" != in-flight ] || exec "$bench/in_flight.sh" "${@:2}"
[ "${1:-}" != training ] || exec "$bench/training.sh" "${@:2}"
if [ "${1:-}" = plot ]; then
    install_python matplotlib
    exec "$python" "$bench/plot.py" "${@:2}"
fi

exec 3>&1 >&2 # only the results go to stdout

# This one needs no peers.
if [ "${1:-}" = costs ]; then
    install_packages "${build_packages[@]}" python3 valgrind
    build_in "$work" --prefix="$work/prefix" --without-cuda --without-mpi
    make -s -C "$work" install >/dev/null 2>&1
    cc -O2 -pthread "$bench/costs.c" -o "$work/costs" \
        -I"$work/prefix/include" -L"$work/prefix/lib" -Wl,-rpath,"$work/prefix/lib" -ltutti
    exec python3 "$bench/costs.py" --program "$work/costs" "${@:2}" >&3
fi

nccl=$cache/nccl/nvidia/nccl
install_nccl() {
    local major
    command -v nvcc >/dev/null || die "this needs nvcc on the PATH"
    major=$(nvcc --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
    install_python --upgrade --target "$cache/nccl" "nvidia-nccl-cu$major"
    export LD_LIBRARY_PATH=$nccl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# nccl_timer SOURCE NAME FLAG...
nccl_timer() {
    nvcc -O2 -std=c++20 -arch=native "$bench/$1" -o "$work/$2" "${@:3}" \
        -I"$work/prefix/include" -L"$work/prefix/lib" -Xlinker -rpath,"$work/prefix/lib" -ltutti \
        -I"$nccl/include" -L"$nccl/lib" -l:libnccl.so.2
}

build_for_gpu() {
    install_packages "${build_packages[@]}" python3
    install_nccl
    build_in "$work" --prefix="$work/prefix" --with-cuda --with-nccl="$nccl" --without-mpi
    make -s -C "$work" install >/dev/null 2>&1
}

if [ "${1:-}" = drop-in ]; then
    build_for_gpu
    nccl_timer drop_in.c drop-in
    for ranks in "threads 2" "threads 4" "processes 2"; do
        # shellcheck disable=SC2086 # two arguments
        NCCL_TUTTI_REPORT=0 "$work/prefix/bin/tutti" nccl "$work/drop-in" $ranks >&3
    done
    exit
fi

if [ "${1:-}" = kernels ]; then
    build_for_gpu
    nccl_timer timer_threads.cu timer-threads
    exec python3 "$bench/kernels.py" --program "$work/timer-threads" "${@:2}" >&3
fi

install_packages "${build_packages[@]}" python3 iproute2 valgrind
install_openmpi
[[ "$*" != *--gpu* ]] || conda_environment cudart cuda-cudart=12.9 # for their UCX
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$cache/cudart/targets/x86_64-linux/lib
install_mpich
[ "$(uname -m)" != x86_64 ] || install_intelmpi
[[ "$*" != *--hosts* && "${1:-}" != sums ]] || install_torch

if [ "${1:-}" = numpy ]; then
    if [ -z "${PYTHON:-}" ]; then
        say "Building the package in $work/python"
        python3 -m venv "$work/python"
        PYTHON=$work/python/bin/python
        PYTHON_TUTTI_CONFIGURE=--without-cuda "$PYTHON" -m pip install -q "$root/contrib/python"
    fi
    "$PYTHON" -m pip install -q --disable-pip-version-check numpy mpi4py
    exec "$PYTHON" "$bench/compare_numpy.py" --peers "$cache" "${@:2}" >&3
fi

say "Building in $work"
cuda=--without-cuda
[[ "$*" != *--gpu* ]] || cuda=--with-cuda
build_in "$work" --prefix="$work/prefix" --with-mpi="$cache/openmpi,$cache/mpich" "$cuda"
make -s -C "$work" install >/dev/null 2>&1

processor=(-march=native)
# timer NAME PREFIX FLAG...
timer() {
    cc -O3 "${processor[@]}" -D_GNU_SOURCE -pthread "$bench/timer.c" -o "$work/timer-$1" \
        -I"$2/include" -L"$2/lib" -Wl,-rpath,"$2/lib" "${@:3}"
    [ "$cuda" = --without-cuda ] || nvcc -O2 -std=c++20 "$bench/timer_cuda.cu" -o "$work/timer-cuda-$1" \
        -I"$2/include" -L"$2/lib" -Xlinker -rpath,"$2/lib" "${@:3}"
}
cc -O3 -march=native -D_GNU_SOURCE -pthread -DBARE "$bench/timer.c" -o "$work/timer-bare"
[ "${1:-}" != sums ] || cc -O2 "$bench/orders.c" -o "$work/orders" \
    -I"$work/prefix/include" -L"$work/prefix/lib" -Wl,-rpath,"$work/prefix/lib" -ltutti
# Valgrind does not know AVX-512.
[ "${1:-}" != counts ] || processor=()
timer tutti "$work/prefix" -ltutti
timer openmpi "$cache/openmpi" -DWITH_MPI -lmpi
timer mpich "$cache/mpich" -DWITH_MPI -lmpi
if [ "$cuda" = --with-cuda ]; then
    install_nccl
    nccl_timer timer_cuda.cu timer-cuda-nccl -DWITH_NCCL
elif [ "$(uname -m)" = x86_64 ]; then
    timer intelmpi "$cache/intelmpi" -DWITH_MPI -lmpi
fi

exec >&3 3>&-
case ${1:-} in
model) exec python3 "$bench/model.py" "$work/prefix/bin/tutti" ;;
counts) exec python3 "$bench/counts.py" --work "$work" --peers "$cache" "${@:2}" ;;
table | forced | sums) exec python3 "$bench/$1.py" --work "$work" --peers "$cache" "${@:2}" ;;
# Unbound, since Gloo's threads are slower still on one core.
torch) exec "$work/prefix/bin/tutti" run --no-bind -n 2 "${PYTHON:-python3}" "$bench/compare_torch.py" "${@:2}" ;;
*) exec python3 "$bench/compare.py" --work "$work" --peers "$cache" "$@" ;;
esac
