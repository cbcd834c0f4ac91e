#!/bin/bash
# Usage: run.sh training [OPTION]...
#
# Runs training.py. It builds torch_tutti in ./build-bench, unless PYTHON names one that has
# torch_tutti, transformers and matplotlib.
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/../common.sh"

build_environment() {
    install_packages "${build_packages[@]}"
    install_torch
    say "Building torch_tutti in $1"
    "$cache/torch/bin/python" -m venv --system-site-packages --without-pip "$1"
    "$1/bin/python" -m pip install -q transformers==5.27.1 matplotlib
    "$1/bin/python" -m pip install -q --no-deps --force-reinstall "$root/contrib/torch_tutti"
}

install_packages iproute2 >&2
if [ -z "${PYTHON:-}" ]; then
    build_environment "$root/build-bench/torch" >&2
    PYTHON=$root/build-bench/torch/bin/python
fi
# Without -P, transformers would take kernels.py beside it for the package of that name.
exec "$PYTHON" -P "$root/contrib/bench/training.py" "$@"
