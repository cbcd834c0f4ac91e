pkgconfig_DATA = tutti.pc
cmakedir = $(libdir)/cmake/Tutti
cmake_DATA = TuttiConfig.cmake TuttiConfigVersion.cmake
bashcompletiondir = $(datadir)/bash-completion/completions
dist_bashcompletion_DATA = packaging/bash-completion/tutti

EXTRA_DIST += \
    debian/changelog \
    debian/control \
    debian/copyright \
    debian/libtutti-dev.install \
    debian/libtutti-plugin-ucx.install \
    debian/libtutti0.install \
    debian/libtutti0.symbols \
    debian/not-installed \
    debian/rules \
    debian/source/format \
    debian/tests/control \
    debian/tutti-doc.doc-base \
    debian/tutti-doc.docs \
    debian/tutti-doc.examples \
    debian/tutti-mpi.install \
    debian/tutti.install \
    packaging/conda/build.sh \
    packaging/conda/recipe.yaml \
    packaging/conda/variants.yaml \
    packaging/smoke_test.sh \
    packaging/spack/spack_repo/tutti/packages/tutti/package.py \
    packaging/spack/spack_repo/tutti/repo.yaml
