#!/bin/bash
# Installs what they need, and runs the linters and the tests in ./build-check. docs/testing.md
# describes the stages.
#
#   check.sh [STAGE]...      out of: lint unit jobs wires cuda tools torch address thread arm dist (default: all)
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/common.sh"
cd "$root"

work=$root/build-check
# A stage has one or both of two functions. make_STAGE does not depend on timing, so it runs in the
# background on whatever the tests leave of the cores. test_STAGE starts once make_STAGE has ended.
all_stages=(jobs wires cuda tools address thread torch dist unit arm lint)
# These stages use one core or less, so the stages that follow run beside them.
side_stages=(tools torch)

# ---- Reporting: a line of TAP for each result ----

# check NAME COMMAND...: one check, whose output shows only if it fails.
check() {
    local output
    if output=$("${@:2}" 2>&1); then
        echo "ok - $1"
        return
    fi
    grep -v 'warnings\? generated' <<<"$output" | tail -n 100 | sed 's/^/# /'
    echo "not ok - $1"
    return 1
}

# tap COMMAND...: a program that reports in TAP.
tap() {
    local output status=0
    output=$("$@" 2>&1) || status=$?
    echo "$output"
    [ $status = 0 ] || grep -q '^not ok' <<<"$output" || echo "not ok - $* ended with status $status"
}

# pytest_as_tap PYTHON ARGUMENT...: the signals are reset because a side stage, like any background
# job, starts with SIGINT and SIGQUIT ignored.
pytest_as_tap() {
    env --default-signal=INT,QUIT "$1" -m pytest -q -rfEps --no-fold-skipped --show-capture=no --tb=short -W ignore -p no:cacheprovider "${@:2}" |
        sed -E 's/^PASSED /ok - /; s/^(FAILED|ERROR) /not ok - /; s/^SKIPPED ([^ ]*)/ok - \1 # SKIP/'
}

# ---- Builds ----

# build NAME [CONFIGURE OPTION]...: the library and the test programs.
build() {
    build_in "$work/$1" --enable-werror --prefix="$work/prefix" "${@:2}" &&
        make -s -C "$work/$1" -j "$(nproc)" check TESTS=
}

# One architecture proves that the kernels compile; all of them would take minutes.
cuda_options=(--without-cuda)
! command -v nvcc >/dev/null || cuda_options=(--with-cuda-arch=80)

make_main() {
    install_openmpi
    install_mpich
    check "the build, with warnings as errors" build main "${cuda_options[@]}" --with-ucc-abi="$cache/openmpi" \
        --with-mpi="$cache/openmpi,$cache/mpich" &&
        check "make install" make -s -C "$work/main" install
}

# ---- The stages ----

sources() {
    find src test examples contrib packaging .ci build-aux/{nvcc-wrapper.sh,old_glibc.h} autogen.sh \
        -name build -prune -o -type f -regextype egrep -regex ".*($1)" -print
}

# tidy_each FLAG...: the C files that its input names.
tidy_each() {
    xargs -P "$(nproc)" -I FILE clang-tidy --quiet FILE -- \
        -std=gnu11 "$@" -Xclang -analyzer-config -Xclang max-nodes=30000
}

python_c='^contrib/\(python\|wheels\)/'
mpi_c='^contrib/mpi/'

# make_variables NAME...: their values in the main build.
make_variables() {
    make -s -C "$work/main" --eval "values: ; @echo $(printf "\$(%s) " "$@")" values
}

tidy_c() {
    local flags unbuilt='^$'
    command -v nvcc >/dev/null || unbuilt='cuda\|nccl\|drop_in'
    flags=$(make_variables TEST_CPPFLAGS NCCL_CPPFLAGS UCX_CPPFLAGS CUDA_CPPFLAGS PMIX_CPPFLAGS UCC_CPPFLAGS)
    # shellcheck disable=SC2086 # a list of flags
    sources '\.c' | grep -v "$unbuilt\|$python_c\|$mpi_c" | tidy_each -I"$work/main" -Icontrib -Itest/unit -DSTAND_IN_NCCL='""' $flags
}

# tidy_mpi_c ABI: handles are pointers in one ABI and integers in another, so the findings differ.
tidy_mpi_c() {
    local flags
    flags=$(make_variables "MPI_$1_CPPFLAGS")
    # shellcheck disable=SC2086 # a list of flags
    sources '\.c' | grep "$mpi_c" | tidy_each -D_GNU_SOURCE -Isrc/api -Icontrib -Icontrib/mpi $flags
}

tidy_python_c() {
    sources '\.c' | grep "$python_c" | tidy_each -Isrc/api -DPy_LIMITED_API=0x030B0000 -isystem \
        "$("$cache/torch/bin/python" -c 'import sysconfig; print(sysconfig.get_paths()["include"])')"
}

# The backend is checked as one unit, as it is built. Its own .clang-tidy leaves out the analyser,
# which would spend minutes within PyTorch's headers.
tidy_cxx() {
    local flags
    flags=$("$cache/torch/bin/python" -c 'import sysconfig, torch.utils.cpp_extension as e
print(*(f"-isystem{folder}" for folder in [*e.include_paths(), sysconfig.get_paths()["include"]]))')
    sources '\.cpp' | sed "s|.*|#include \"$root/&\" // NOLINT|" >"$work/all.cpp"
    # shellcheck disable=SC2086 # a list of flags
    clang-tidy --quiet --config-file=contrib/torch_tutti/.clang-tidy "$work/all.cpp" -- -std=c++20 -D_Py_USE_GCC_BUILTIN_ATOMICS=1 \
        -Isrc/api -Icontrib/python/csrc $flags
}

make_lint() {
    local files
    mapfile -t files < <(sources '\.(c|h|cu|cuh|cpp|hpp)')
    check clang-format clang-format --dry-run --Werror "${files[@]}"
    mapfile -t files < <(sources '\.sh|\.ci/run|bash-completion/tutti')
    check shellcheck shellcheck -x "${files[@]}"
    check "ruff check" "$python" -m ruff check contrib examples packaging test
    check "ruff format" "$python" -m ruff format --diff contrib examples packaging test
    check mypy "$python" -m mypy contrib examples packaging
    check "mypy on the second setup.py" "$python" -m mypy contrib/python/setup.py
    check "clang-tidy on C" tidy_c
    check "clang-tidy on the layer for Open MPI" tidy_mpi_c OPENMPI
    check "clang-tidy on the layer for MPICH" tidy_mpi_c MPICH
    install_torch
    check "clang-tidy on the Python packages' C" tidy_python_c
    check "clang-tidy on C++" tidy_cxx
}

make_unit() {
    tap env CMOCKA_MESSAGE_OUTPUT=TAP "$work/main/test/run_unit"
    tap env CMOCKA_MESSAGE_OUTPUT=TAP "$work/main/test/run_core"
    tap "$work/main/test/run_simulator"
}

# The tests that mostly wait run beside the others, except for those that need the machine to themselves.
test_jobs() {
    local waiting=agree,control,failures,host_program,mismatches,shortages,shrink,startup,suspension,teams,warnings
    local alone=large_hosts,wake_ups lane
    tap "$work/main/test/run_jobs" --only=$waiting >"$work/waiting.tap" &
    lane=$!
    tap "$work/main/test/run_jobs" --except=$waiting,$alone
    wait "$lane"
    cat "$work/waiting.tap"
    tap "$work/main/test/run_jobs" --only=$alone
}

make_wires() {
    conda_environment ucx-1.18 ucx=1.18
    conda_environment ucx-1.20 ucx=1.20.0
}

# with_ucx PREFIX WIRE WORDS...: the runs that each WORDS chooses. An empty prefix stands for the system's UCX.
with_ucx() {
    local words
    for words in "${@:3}"; do
        tap env LD_LIBRARY_PATH="${1:+$1/lib}" JOBS="--wire=$2 $words" "$work/main/test/run_jobs" |
            sed -E "s|^((not )?ok [0-9]+ - [^ ]*)|\1/ucx=$(basename "${1:-system}")|"
    done
}

test_older_ucx() {
    with_ucx "" segments "failures/ /tcp/" "shrink/ /tcp/ hosts" wires/
    with_ucx "$cache/ucx-1.18" tcp "wires/ /tcp/"
    with_ucx "$cache/ucx-1.18" fast wires/
    with_ucx "$cache/ucx-1.20" tcp addresses/ wires/connections
}

# These tests mostly wait, so two run at a time.
test_wires() {
    local prefix older
    for prefix in "" "$cache/ucx-1.18" "$cache/openmpi"; do
        tap env LD_LIBRARY_PATH="${prefix:+$prefix/lib}" CMOCKA_MESSAGE_OUTPUT=TAP "$work/main/test/run_ucx"
    done
    test_older_ucx >"$work/older-ucx.tap" &
    older=$!
    with_ucx "$cache/openmpi" tcp addresses/ rails/ wires/
    with_ucx "$cache/openmpi" fast failures/ shrink/survivors shrink/a_stopped wires/
    wait "$older"
    cat "$work/older-ucx.tap"
}

test_cuda() {
    if [ -x "$work/main/test/run_stand_in" ]; then
        tap "$work/main/test/run_stand_in"
    else
        echo "ok - test/gpu on the stand-in device # SKIP it needs the CUDA Toolkit"
    fi
    if [ -x "$work/main/test/run_drop_in_stand_in" ]; then
        tap "$work/main/test/run_drop_in_stand_in"
    else
        echo "ok - the drop-in for NCCL on the stand-in device # SKIP it needs the CUDA Toolkit and NCCL 2.28.9"
    fi
}

# Debian's package is only unpacked, since installing it would start a server.
install_promtool() (
    [ ! -x "$1/usr/bin/promtool" ] && command -v apt-get >/dev/null || exit 0
    mkdir -p "$1" && cd "$1" && apt-get -qq -o APT::Sandbox::User=root download prometheus && dpkg -x prometheus_*.deb .
)

make_tools() {
    install_torch
    install_promtool "$cache/prometheus"
    [ "$(uname -m)" != x86_64 ] || install_intelmpi
}

test_tools() {
    tap pytest_as_tap "$python" test --ignore test/interop/torch --ignore test/interop/python \
        --prefix "$work/prefix" --build "$work/main" --peers "$cache"
}

torch_python=$work/torch/bin/python

build_wheels() {
    rm -rf "$work/wheels/dist" &&
        CFLAGS="-Werror -O0" CXXFLAGS="-Werror -O0" \
            contrib/wheels.sh --folder "$work/wheels" --torch "$cache/torch/bin/python" --without-cuda
}

# The wheel of torch_tutti requires the PyTorch that is there, so no other package can replace it.
install_wheels() {
    "$cache/torch/bin/python" -m venv --clear --system-site-packages --without-pip "$work/torch" &&
        "$torch_python" -m pip install --no-compile "$work"/wheels/dist/*.whl pytest==8.4.2 expecttest==0.3.0 \
            transformers==5.27.1 accelerate==1.16.0 lightning==2.6.6 jax==0.12.2 mpi4py==4.1.2 mypy==1.18.2 \
            torchft==0.2.0 opentelemetry-sdk==1.39.1 # torchft cannot import the newest
}

make_torch() {
    install_torch
    check "the wheels build" build_wheels && check "the wheels install" install_wheels
}

test_python_packages() {
    tap pytest_as_tap "$torch_python" "$@" --prefix "$work/prefix" --peers "$cache"
}

# The tests of whole programs run beside the rest. Each folder gets a pytest of its own, since the
# tests of PyTorch fork their ranks, and those of Python may have started JAX's threads.
test_torch() {
    local programs=(test/interop/torch/test_{package,wheels}.py) lane
    test_python_packages "${programs[@]}" >"$work/programs.tap" &
    lane=$!
    test_python_packages test/interop/torch "${programs[@]/#/--ignore=}"
    test_python_packages test/interop/python
    wait "$lane"
    cat "$work/programs.tap"
}

make_address() {
    check "the build with clang and its sanitizers" build address --without-cuda --without-mpi --enable-assertions CC=clang \
        CFLAGS="-O0 -g1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-coverage=trace-cmp -fno-sanitize-recover=all" &&
        check "the fuzzers' build" make -s -C "$work/address" -j "$(nproc)" test/run_fuzz
}

# fuzz TARGET [FILE]...: the files, with form feeds between them, are its first input.
fuzz() (
    mkdir -p "$work/fuzz/$1" && cd "$work/fuzz" || exit
    [ $# = 1 ] || awk 'FNR == 1 && NR > 1 { printf "\f" } 1' "${@:2}" >"$1/first"
    FUZZ_TARGET=$1 setarch -R ../address/test/run_fuzz -dict="$root/test/fuzz/words.dict" -close_fd_mask=3 \
        -max_len=16384 -timeout=20 -max_total_time="${FUZZ_SECONDS:-3}" -seed="${FUZZ_SEED:-1}" "$1"
)

test_address() {
    local stored=$root/test/data
    tap env CMOCKA_MESSAGE_OUTPUT=TAP setarch -R "$work/address/test/run_core"
    tap env CMOCKA_MESSAGE_OUTPUT=TAP setarch -R "$work/address/test/run_unit" \
        --except 'reduce_every_*' 'plans_are_right_*' 'the_verifier_rejects_any_*'
    tap setarch -R "$work/address/test/run_simulator" --seeds 0 200
    tap setarch -R "$work/address/test/run_jobs" --quick
    check "fuzzing settings" fuzz settings "$stored"/*.conf
    check "fuzzing rules" fuzz rules <(sed -n 's/^TUNE += //p' "$stored"/*.conf)
    check "fuzzing dumps" fuzz dumps "$stored"/dumps-*/*
    check "fuzzing results" fuzz results "$stored/result-1.0.json"
    check "fuzzing the rendezvous" fuzz rendezvous
    check "fuzzing the monitor" fuzz monitor
}

make_thread() {
    check "the build of shm alone, with ThreadSanitizer" build thread --with-team-libs=shm --without-mpi --enable-assertions \
        CFLAGS="-O1 -g1 -fsanitize=thread -Wno-tsan"
}

test_thread() {
    tap env TSAN_OPTIONS=halt_on_error=1 setarch -R "$work/thread/test/run_jobs" --quick /threads/
}

# Unpacks Debian's libraries for aarch64 without telling the system of that architecture.
install_arm_libraries() (
    [ ! -d "$1/usr" ] || exit 0
    mkdir -p "$1/lists/partial" && cd "$1" || exit
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::Lists="$1/lists"
        -o Dir::State::status=/dev/null -o Dir::Cache="$1/lists" -o APT::Sandbox::User=root)
    "${apt[@]}" update && "${apt[@]}" download libhwloc-dev libhwloc15 libucx-dev libucx0 libcmocka-dev libcmocka0 &&
        for package in *.deb; do dpkg -x "$package" .; done
)

make_arm() {
    local system=$cache/arm64 libraries=$cache/arm64/usr/lib/aarch64-linux-gnu
    if [ "$(uname -m)" != x86_64 ] || ! grep -q '^ID=debian' /etc/os-release; then
        echo "ok - the cross-build for aarch64 # SKIP it needs Debian on x86-64"
        return
    fi
    check "the libraries for aarch64" install_arm_libraries "$system" &&
        check "the cross-build for aarch64" build arm --host=aarch64-linux-gnu --without-cuda --without-mpi --without-pmix \
            PKG_CONFIG_LIBDIR=/nonexistent CMOCKA_CFLAGS=-I. CMOCKA_LIBS=-lcmocka CFLAGS=-O1 \
            CPPFLAGS="-isystem $system/usr/include -isystem $system/usr/include/aarch64-linux-gnu" \
            LDFLAGS="-L$libraries -Wl,--allow-shlib-undefined" &&
        tap env CMOCKA_MESSAGE_OUTPUT=TAP qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$libraries" \
            "$work/arm/test/run_unit" 'reduce*'
}

test_dist() {
    local libs=ucx,hier cuda=--without-cuda
    # The newest architecture, since the kernels have code that the main build's leaves out.
    if command -v nvcc >/dev/null; then
        libs+=,cuda
        cuda=--with-cuda-arch=$(nvcc --list-gpu-code | sort -V | tail -n 1)
    fi
    check "make distcheck" env JOBS="--quick /tcp/" NVCCFLAGS="-ccbin g++" CXXFLAGS=-O0 \
        make -s -C "$work/main" -j "$(nproc)" distcheck TESTS=test/run_jobs \
        DISTCHECK_CONFIGURE_FLAGS="--with-ucx=$cache/openmpi --with-team-libs=$libs $cuda --without-mpi CFLAGS=-O0"
}

# ---- Running them ----

has() { declare -F "$1" >/dev/null; }

# run_stages starts this script a second time, for the make_STAGE functions.
if [ "${1:-}" = --background ]; then
    echo 19 2>/dev/null >/proc/self/autogroup || true
    for stage in "${@:2}"; do
        status=0
        ! has "make_$stage" || "make_$stage" >"$work/$stage.log" 2>&1 || status=$?
        echo $status >"$work/$stage.made"
    done
    exit
fi

run_stage() {
    say "$1 (at $SECONDS s)"
    until ! has "make_$1" || [ -s "$work/$1.made" ]; do
        kill -0 "$background" || [ -s "$work/$1.made" ] || break
        sleep 0.5
    done
    ! has "make_$1" || cat "$work/$1.log"
    if has "make_$1" && [ "$(cat "$work/$1.made")" != 0 ]; then
        grep -q '^not ok' "$work/$1.log" || echo "not ok - preparing $1"
    elif has "test_$1"; then
        "test_$1" || true
    fi
}

start_side_stage() {
    finish_side_stage
    echo "not ok - the stage $1 ran to its end" >"$work/side.end"
    { run_stage "$1" && : >"$work/side.end"; } >"$work/side.tap" &
    side=$!
}

# The shell forgets a child that has ended once its process id is used again.
finish_side_stage() {
    [ -n "${side:-}" ] || return 0
    wait "$side" 2>/dev/null || true
    cat "$work/side.tap" "$work/side.end"
    side=
}

run_stages() {
    make_main || return 0
    setsid chrt --idle 0 "$root/contrib/check.sh" --background "$@" &
    background=$!
    trap 'kill -- "-$background" $(jobs -rp) 2>/dev/null' EXIT
    trap exit INT TERM
    for stage; do
        if [[ " ${side_stages[*]} " = *" $stage "* ]]; then
            start_side_stage "$stage"
        else
            run_stage "$stage"
        fi
    done
    finish_side_stage
    echo finished >"$work/finished"
}

[ $# -gt 0 ] || set -- "${all_stages[@]}"
for stage; do
    [[ " ${all_stages[*]} " = *" $stage "* ]] || die "\"$stage\" is not a stage; see the head of this script"
done
packages=(libcmocka-dev clang libclang-rt-dev clang-format clang-tidy shellcheck iproute2 nftables strace procps
    valgrind hpcc spin abigail-tools cmake man-db locales libopenmpi-dev openmpi-bin gfortran bash-completion)
[ "$(uname -m)" != x86_64 ] || packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user)
install_packages "${build_packages[@]}" "${packages[@]}"
install_python ruff==0.14.0 mypy==1.18.2 pytest==8.4.2 pyyaml py-rattler mpi4py
mkdir -p "$work"
rm -f "$work"/*.made "$work/finished"
run_stages "$@" | tee "$work/results" | grep --line-buffered -v '^ok [^#]*$\|^1\.\.\|^# ok' || true
[ -f "$work/finished" ] || echo "not ok - all stages ran" >>"$work/results"

skipped=$(grep -c '^ok .*# SKIP' "$work/results" || true)
passed=$(($(grep -c '^ok ' "$work/results" || true) - skipped))
failed=$(grep -c '^not ok' "$work/results" || true)
say "Done in $SECONDS s; $skipped skipped"
grep '^not ok' "$work/results" || true
echo "$passed passed, $failed failed"
[ "$failed" = 0 ]
