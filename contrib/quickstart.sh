#!/bin/bash
# Installs what the build needs, builds Tutti in ./build, and runs a checked allreduce with timings.
# Arguments go to configure.
set -euo pipefail
# shellcheck source=contrib/common.sh
. "$(dirname "$0")/common.sh"

install_packages "${build_packages[@]}"
say "Building in $root/build"
build_in "$root/build" "$@"
say "Running: build/tutti perf allreduce -n 2 -f 8"
"$root/build/tutti" perf allreduce -n 2 -f 8
say "Done. Install it with: sudo make -C $root/build install && sudo ldconfig"
