#!/bin/bash
# The build script of recipe.yaml.
set -euxo pipefail

cuda=(--without-cuda)
[ "$WITH_CUDA" = no ] || cuda=(--with-cuda --with-nccl="$PREFIX")
pmix=--without-pmix
[ "$WITH_PMIX" = no ] || pmix=--with-pmix=$PREFIX

./autogen.sh
mkdir build-conda
cd build-conda
../configure --prefix="$PREFIX" --with-hwloc="$PREFIX" --with-ucx="$PREFIX" "$pmix" \
    --with-mpi="$PREFIX,$BUILD_PREFIX" --with-ucc-abi="$PREFIX" "${cuda[@]}"
make -j "$CPU_COUNT"
make install
find "$PREFIX/lib/libtutti.la" "$PREFIX/lib/tutti" -name '*.la' -delete
