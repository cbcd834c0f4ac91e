# shellcheck shell=bash
# What the scripts in contrib share. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Peers and tools that come from conda-forge or PyPI are kept here between runs.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tutti
# shellcheck disable=SC2034 # for the scripts that source this
build_packages=(build-essential autoconf automake libtool pkg-config libucx-dev libhwloc-dev libpmix-dev)

say() { printf '\n== %s\n' "$*"; }

die() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

# Installs those of the named Debian packages that are missing.
install_packages() {
    if ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu, so nothing is installed. Their names for what is needed: $*"
        return
    fi
    local missing=() package as_root=()
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "Installing with apt: ${missing[*]}"
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# install_python PACKAGE...: from PyPI, for $python.
python=$cache/python/bin/python
install_python() {
    install_packages python3-venv ca-certificates
    [ -x "$python" ] || python3 -m venv "$cache/python"
    say "Installing from PyPI into $cache/python: $*"
    "$python" -m pip install -q --disable-pip-version-check "$@"
}

find_conda() {
    command -v micromamba || command -v mamba || command -v conda || command -v "$cache/conda/bin/micromamba"
}

# conda_environment NAME PACKAGE...: makes $cache/NAME, unless it is there with those packages.
conda_environment() {
    local folder=$cache/$1 conda
    shift
    [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ] || return 0
    if ! find_conda >/dev/null; then
        install_python py-rattler
        "$python" "$root/contrib/install_micromamba.py" "$cache/conda"
    fi
    conda=$(find_conda) || die "this needs micromamba, mamba or conda on the PATH, to install: $*"
    say "Installing from conda-forge into $folder: $*"
    rm -rf "$folder"
    "$conda" create -y -q -p "$folder" --override-channels -c conda-forge "$@" >/dev/null
    echo "$*" >"$folder/.packages"
}

install_openmpi() {
    conda_environment openmpi openmpi=5.0.11 ucc ucx libhwloc
}

install_mpich() {
    conda_environment mpich mpich=5.0.2
}

# Intel MPI exists only for x86-64.
install_intelmpi() {
    local folder=$cache/intelmpi packages=(impi-rt==2021.18.1 impi-devel==2021.18.1)
    [ "$(cat "$folder/.packages" 2>/dev/null)" != "${packages[*]}" ] || return 0
    install_packages python3-venv ca-certificates
    say "Installing from PyPI into $folder: ${packages[*]}"
    python3 -m venv --clear "$folder"
    "$folder/bin/python" -m pip install -q --disable-pip-version-check "${packages[@]}"
    echo "${packages[*]}" >"$folder/.packages"
}

install_torch() {
    conda_environment torch pytorch-cpu tabulate pip
}

# build_in FOLDER [CONFIGURE OPTION]...: configures if the options are new, and builds.
build_in() {
    local folder=$1
    shift
    [ -f "$root/configure" ] || "$root/autogen.sh"
    mkdir -p "$folder"
    if [ ! -f "$folder/Makefile" ] || [ "$(cat "$folder/.options" 2>/dev/null)" != "$*" ]; then
        [ ! -f "$folder/Makefile" ] || make -s -C "$folder" clean >/dev/null
        (cd "$folder" && "$root/configure" --quiet "$@") || return
        echo "$*" >"$folder/.options"
    fi
    make -s -C "$folder" -j "$(nproc)" V=1 LIBTOOLFLAGS=--silent
}
