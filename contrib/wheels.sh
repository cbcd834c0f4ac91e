#!/bin/bash
# Builds manylinux wheels of tutti and torch_tutti into FOLDER/dist, with conda-forge's compilers
# and libraries. docs/install.md says what they carry.
#
#   wheels.sh [--torch PYTHON]... [--without-torch] [--folder FOLDER] [CONFIGURE OPTION]...
#
# There is a wheel of torch_tutti for the PyTorch of each PYTHON (default: python3). FOLDER is
# build-wheels unless given. CFLAGS and CXXFLAGS add to -O2.
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/common.sh"

glibc_minor=28
arch=$(uname -m)
platform=manylinux_2_${glibc_minor}_$arch
tools=$cache/wheels
folder=$root/build-wheels
torch_pythons=() wants_torch=yes options=()

read_arguments() {
    while [ $# -gt 0 ]; do
        case $1 in
        -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
        --torch=* | --folder=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
        --torch) torch_pythons+=("${2:?--torch needs a Python}") && shift ;;
        --folder) folder=$(realpath -m "${2:?--folder needs a folder}") && shift ;;
        --without-torch) wants_torch= ;;
        --enable-* | --disable-* | --with-* | --without-* | [A-Z]*=*) options+=("$1") ;;
        *) die "\"$1\" is neither an option of this script nor one for configure; see --help" ;;
        esac
        shift
    done
    [ -n "$wants_torch" ] || [ ${#torch_pythons[@]} = 0 ] || die "--without-torch rules out --torch"
    [ -z "$wants_torch" ] || [ ${#torch_pythons[@]} -gt 0 ] || torch_pythons=(python3)
    local given
    for given in "${torch_pythons[@]}"; do
        "$given" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null ||
            die "$given is not a Python with PyTorch; name one with --torch PYTHON, or give --without-torch"
    done
}

install_tools() {
    local subdir=linux-${arch/x86_64/64} gcc=$tools/bin/$arch-conda-linux-gnu
    install_packages make binutils autoconf automake libtool pkg-config libpmix-dev
    # The pin chooses the build of hwloc's libxml2 that does without 40 MB of ICU.
    CONDA_PINNED_PACKAGES='icu<0' conda_environment wheels "gxx_impl_$subdir=12.4" \
        "sysroot_$subdir=2.$glibc_minor" ucx=1.22 libhwloc=2 python=3.11 pip patchelf auditwheel=6.6
    conda_environment wheels-platform libstdcxx-ng=8.5 libgcc-ng=8.5 # as old as the platform's
    # Conda's own specs would write its folder into every binary. The system's headers come last,
    # for PMIx, CUDA, NCCL and Python, whose libraries are not linked.
    local flags="-specs=builtin.specs -idirafter /usr/include"
    export CC="$gcc-gcc $flags -Werror=implicit-function-declaration"
    export CXX="$gcc-g++ $flags -include $root/build-aux/old_glibc.h"
    nvcc_flags="-ccbin $gcc-g++ -Xcompiler -idirafter,/usr/include ${NVCCFLAGS:-}"
}

build_library() {
    local nvcc=()
    say "Building the library"
    rm -rf "$prefix"
    build_in "$folder/library" --prefix="$prefix" --libdir="$prefix/lib" --with-ucx="$tools" --with-hwloc="$tools" \
        --without-mpi CC="$CC" CFLAGS="-O2 ${CFLAGS:-}" NVCCFLAGS="$nvcc_flags" "${options[@]}"
    make -s -C "$folder/library" install LIBTOOLFLAGS=--silent >/dev/null
    # shellcheck disable=SC2016 # make expands it
    [ ! -f "$prefix/lib/tutti/tutti_cuda.so" ] ||
        nvcc=("$(make -s -C "$folder/library" --eval 'nvcc: ; @realpath "$$(command -v $(NVCC))"' nvcc)")
    PATH=$tools/bin:$PATH python "$root/contrib/wheels/carry.py" "$prefix" "$tools" "${nvcc[@]%/bin/*}"
}

# C++20 needs more of libstdc++ than the platform has. As in manylinux's own compilers, only what
# the platform's lacks is linked in: exceptions must pass through the one runtime of the process.
write_libstdcxx() {
    mkdir -p "$folder/libstdc++"
    echo "INPUT(\"$cache/wheels-platform/lib/libstdc++.so.6\" -l:libstdc++.a)" >"$folder/libstdc++/libstdc++.so"
    export LDFLAGS="-L$folder/libstdc++ -Wl,--exclude-libs,libstdc++.a ${LDFLAGS:-}"
}

# build_wheel PACKAGE PYTHON
build_wheel() {
    local made=$folder/unchecked report
    say "Building the wheel of $(basename "$1") with $2"
    rm -rf "$made"
    PYTHON_TUTTI_PREFIX=$prefix TORCH_TUTTI_PREFIX=$prefix "$tools/bin/python" -m pip --python "$2" wheel -q \
        --no-deps --no-cache-dir -w "$made" --config-settings=--build-option=--plat-name="$platform" "$root/$1"
    report=$("$tools/bin/python" -m auditwheel show "$made"/*.whl)
    [[ $report =~ tag:[[:space:]]\"manylinux_2_([0-9]+)_ && ${BASH_REMATCH[1]} -le $glibc_minor ]] ||
        die "the wheel is not fit for $platform:$report"
    mkdir -p "$folder/dist"
    mv "$made"/*.whl "$folder/dist"
}

read_arguments "$@"
prefix=$folder/prefix
install_tools
build_library
write_libstdcxx
build_wheel contrib/python "$tools/bin/python"
for given in "${torch_pythons[@]}"; do
    build_wheel contrib/torch_tutti "$(command -v "$given")"
done
say "The wheels are in $folder/dist"
ls -1 "$folder/dist"
