#!/bin/bash
# Builds packages of the checkout into build-packages, installs them on a bare Debian root, and runs
# the main job there. It must run as root, on Debian.
#
#   packages.sh [deb] [conda]     (default: both)
#
# deb    builds in a root that has only the build dependencies; lintian and autopkgtest must pass.
#        DEB_BUILD_OPTIONS=nocheck leaves out the tests that the build runs.
# conda  builds the package without CUDA, and runs the recipe's tests.
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/common.sh"

work=$root/build-packages
sources=$work/sources

# new_root NAME: a copy of a minimal Debian of this machine's release, with the sources in /src/tutti.
new_root() {
    local suite pristine
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    pristine=$cache/root-$suite
    if [ ! -d "$pristine" ]; then
        install_packages debootstrap
        say "Making a minimal root of Debian $suite in $pristine"
        rm -rf "$pristine.new"
        mkdir -p "$cache"
        debootstrap --variant=minbase "$suite" "$pristine.new" >/dev/null
        mv "$pristine.new" "$pristine"
    fi
    system=$work/roots/$1
    rm -rf "$system"
    mkdir -p "$work/roots"
    cp -a "$pristine" "$system"
    cp -L /etc/resolv.conf /etc/hosts "$system/etc"
    mkdir -p "$system/src" "$system/ccache" "$cache/ccache"
    cp -a "$sources" "$system/src/tutti"
}

# in_root SCRIPT: runs it in the latest new root. The mounts and processes end with the script.
in_root() {
    # shellcheck disable=SC2016 # the inner shell expands them
    unshare --mount --pid --kill-child sh -ec '
        mount -t proc proc "$1/proc"
        mount --rbind /sys "$1/sys"
        mount --rbind /dev "$1/dev"
        mount -t tmpfs tmpfs "$1/dev/shm"
        mount --bind "$2" "$1/ccache"
        chroot "$1" env -i -C /src/tutti HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 \
            DEBIAN_FRONTEND=noninteractive DEB_BUILD_OPTIONS="${DEB_BUILD_OPTIONS:-}" bash -euc "$3"
    ' - "$system" "$cache/ccache" "$1"
}

# Through the release's tarball, so that a file which `make dist` forgets is missed here.
unpack_sources() {
    install_packages "${build_packages[@]}"
    [ -f "$root/configure" ] || "$root/autogen.sh"
    rm -rf "$work/dist" "$sources"
    mkdir -p "$work/dist" "$sources"
    (cd "$work/dist" && "$root/configure" --quiet --without-cuda --without-mpi >/dev/null && make -s dist)
    tar -xf "$work"/dist/tutti-*.tar.gz -C "$sources" --strip-components=1
}

apt='apt-get -qq -o Dpkg::Use-Pty=0'

build_deb() {
    say "Building the Debian packages (at $SECONDS s)"
    new_root deb-build
    in_root "$apt update; $apt --no-install-recommends build-dep . >/dev/null; $apt install ccache >/dev/null
        PATH=/usr/lib/ccache:\$PATH CCACHE_DIR=/ccache dpkg-buildpackage --no-sign"
    rm -rf "$work/deb"
    mkdir "$work/deb"
    find "$system/src" -maxdepth 1 -type f -exec cp -t "$work/deb" {} +
    say "Running lintian (at $SECONDS s)"
    in_root "$apt --no-install-recommends install lintian >/dev/null
        lintian --allow-root --display-info --pedantic --fail-on error,warning ../*.changes"
}

test_deb() {
    say "Installing the Debian packages on a bare root (at $SECONDS s)"
    new_root deb-test
    cp "$work"/deb/* "$system/src"
    local install="$apt --no-install-recommends install"
    in_root "$apt update; $install ../tutti_*.deb ../libtutti0_*.deb ../libtutti-plugin-ucx_*.deb >/dev/null
        packaging/smoke_test.sh command
        $install ../libtutti-dev_*.deb gcc libc6-dev pkgconf >/dev/null
        packaging/smoke_test.sh program"
    say "Running autopkgtest (at $SECONDS s)"
    in_root "$install autopkgtest >/dev/null; autopkgtest --no-built-binaries ../*.deb . -- null"
}

build_conda() {
    conda_environment rattler-build rattler-build patchelf
    say "Building the conda package (at $SECONDS s)"
    rm -rf "$work/conda"
    local pmix=yes
    if ! "$(find_conda)" create --dry-run -y -q -p "$work/conda" --override-channels -c conda-forge libpmix-devel &>/dev/null; then
        say "libpmix-devel is not available, so the package is built without PMIx"
        pmix=no
    fi
    PATH=$cache/rattler-build/bin:$PATH rattler-build build --recipe "$sources/packaging/conda" --channel conda-forge \
        --variant cuda_compiler_version=None --variant with_pmix=$pmix --output-dir "$work/conda" --log-style simple
}

# The environment is made at the path that it has within the root, since conda writes that into its files.
test_conda() {
    local environment=$work/environment conda
    say "Installing the conda package on a bare root (at $SECONDS s)"
    conda=$(find_conda)
    local options=(-y -q -p "$environment" --override-channels -c "$work/conda" -c conda-forge)
    new_root conda-test
    rm -rf "$environment"
    # conda's usual cache could hold a package of the same name from an earlier build.
    local -x CONDA_PKGS_DIRS=$work/conda/downloads
    "$conda" create "${options[@]}" tutti >/dev/null
    mkdir -p "$system$work"
    cp -a "$environment" "$system$work"
    local activate
    # shellcheck disable=SC2016 # the shell in the root expands them
    printf -v activate 'export CONDA_PREFIX=%q; PATH=$CONDA_PREFIX/bin:$PATH' "$environment"
    in_root "$activate; packaging/smoke_test.sh command"
    "$conda" install "${options[@]}" c-compiler pkg-config >/dev/null
    cp -a --remove-destination "$environment" "$system$work"
    in_root "$activate; packaging/smoke_test.sh program"
}

[ $# -gt 0 ] || set -- deb conda
for kind; do
    case $kind in
    deb | conda) ;;
    -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
    *) die "\"$kind\" is neither deb nor conda; see --help" ;;
    esac
done
grep -qx ID=debian /etc/os-release || die "this needs Debian; docs/install.md says how to build the packages by hand"
[ "$(id -u)" = 0 ] || die "this needs root, to make and enter the bare roots"
unpack_sources
for kind; do
    "build_$kind"
    "test_$kind"
done
rm -rf "$work/roots" "$work/environment"
say "Done in $SECONDS s. The packages are:"
find "$work" -maxdepth 3 \( -name '*.deb' -o -path '*/linux-*/tutti-*.conda' \) | sort
