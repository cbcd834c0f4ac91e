#!/bin/bash
# Installs what they need, and runs the linters and the tests in ./build-check.
#
#   check.sh [STAGE]...      out of: lint unit jobs tools address thread dist (default: all)
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/common.sh"
cd "$root"

work=$root/build-check
passed=0 failed=0 skipped=0

# check NAME COMMAND...: one check, whose output shows only if it fails.
check() {
    if "${@:2}" >"$work/log" 2>&1; then
        echo "ok - $1"
        passed=$((passed + 1))
        return
    fi
    tail -n 100 "$work/log"
    echo "not ok - $1"
    failed=$((failed + 1))
    return 1
}

# tap COMMAND...: counts the tests of a program that reports in TAP.
tap() {
    local status=0 bad skips
    "$@" >"$work/log" 2>&1 || status=$?
    grep -v '^ok [^#]*$\|^1\.\.\|^# ok' "$work/log" || true
    bad=$(grep -c '^not ok' "$work/log" || true)
    skips=$(grep -c '^ok .*# SKIP' "$work/log" || true)
    passed=$((passed + $(grep -c '^ok ' "$work/log" || true) - skips))
    skipped=$((skipped + skips))
    failed=$((failed + (bad == 0 && status != 0 ? 1 : bad)))
}

sources() {
    find src test examples contrib .ci build-aux/nvcc-wrapper.sh autogen.sh -type f -regextype egrep -regex ".*($1)"
}

# build NAME [CONFIGURE OPTION]...: the library and the test programs.
build() {
    build_in "$work/$1" --enable-werror --prefix="$work/prefix" "${@:2}" &&
        make -s -C "$work/$1" -j "$(nproc)" check TESTS=
}

# One architecture proves that the kernels compile; all of them would take minutes.
cuda_options=(--without-cuda)
! command -v nvcc >/dev/null || cuda_options=(--with-cuda-arch=80)

main_build() {
    [ -n "${built:-}" ] || check "the build, with warnings as errors" build main "${cuda_options[@]}" || return
    built=yes
}

tidy() {
    local flags
    # shellcheck disable=SC2016 # make expands them
    flags=$(make -s -C "$work/main" --eval 'flags: ; @echo $(TEST_CPPFLAGS) $(UCX_CPPFLAGS) $(CUDA_CPPFLAGS) $(PMIX_CPPFLAGS)' flags)
    # shellcheck disable=SC2086 # a list of flags
    sources '\.c' | grep -v "${unbuilt:-^$}" | xargs -P "$(nproc)" -I FILE clang-tidy --quiet FILE -- -std=gnu11 -I"$work/main" $flags
}

stage_lint() {
    local files unbuilt=
    command -v nvcc >/dev/null || unbuilt=cuda
    mapfile -t files < <(sources '\.(c|h|cu|cuh)')
    check clang-format clang-format --dry-run --Werror "${files[@]}" || true
    mapfile -t files < <(sources '\.sh|\.ci/run')
    check shellcheck shellcheck -x "${files[@]}" || true
    check "ruff check" "$python" -m ruff check contrib test || true
    check "ruff format" "$python" -m ruff format --diff contrib test || true
    check mypy "$python" -m mypy contrib || true
    main_build && check clang-tidy tidy
}

stage_unit() {
    main_build && tap env CMOCKA_MESSAGE_OUTPUT=TAP "$work/main/test/run_unit"
}

stage_jobs() {
    main_build && tap "$work/main/test/run_jobs"
}

# Turns the summary of `pytest -rA` into TAP.
pytest_as_tap() {
    "$python" -m pytest -q -rfEps --no-fold-skipped --show-capture=no -p no:cacheprovider test/tools --prefix "$work/prefix" --peers "$cache" |
        sed -E 's/^PASSED /ok - /; s/^(FAILED|ERROR) /not ok - /; s/^SKIPPED ([^ ]*)/ok - \1 # SKIP/'
}

stage_tools() {
    install_openmpi
    install_torch
    main_build && check "make install" make -s -C "$work/main" install && tap pytest_as_tap
}

# sanitized NAME SANITIZERS WORD...
sanitized() {
    check "the build with -fsanitize=$2" build "$1" --without-cuda \
        CFLAGS="-O1 -g1 -fsanitize=$2 -fno-sanitize-recover=all -Wno-tsan" &&
        tap setarch -R "$work/$1/test/run_jobs" --quick "${@:3}"
}

stage_address() {
    sanitized address address,undefined
}

stage_thread() {
    # UCX hooks madvise, which an ending thread calls after the sanitizer has forgotten that thread.
    UCX_MEM_EVENTS=no sanitized thread thread /threads/
}

# From the tarball, against the newest UCX in a prefix of its own.
stage_dist() {
    install_openmpi
    main_build && check "make distcheck" make -s -C "$work/main" -j "$(nproc)" distcheck \
        DISTCHECK_CONFIGURE_FLAGS="--with-ucx=$cache/openmpi ${cuda_options[*]} CFLAGS=-O1"
}

[ $# -gt 0 ] || set -- lint unit jobs tools address thread dist
for stage; do
    declare -F "stage_$stage" >/dev/null || die "\"$stage\" is not a stage; see the head of this script"
done
install_packages "${build_packages[@]}" libcmocka-dev clang-format clang-tidy shellcheck iproute2 nftables strace
install_python ruff==0.14.0 mypy==1.18.2 pytest==8.4.2 py-rattler
mkdir -p "$work"
for stage; do
    say "$stage (at $SECONDS s)"
    before=$failed
    "stage_$stage" || failed=$((failed + (failed == before)))
done
say "Done in $SECONDS s; $skipped skipped"
echo "$passed passed, $failed failed"
[ "$failed" = 0 ]
