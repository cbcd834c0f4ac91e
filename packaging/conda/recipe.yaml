# Build it with: rattler-build build --recipe packaging/conda --channel conda-forge
context:
  version: "0.2.0"
  with_cuda: ${{ cuda_compiler_version != "None" }}

package:
  name: tutti
  version: ${{ version }}

source:
  path: ../..

build:
  number: 0
  string: ${{ "cuda" ~ (cuda_compiler_version | version_to_buildstring) if with_cuda else "cpu" }}_h${{ hash }}_0
  skip: not linux
  variant:
    # A machine with NVIDIA's driver gets the build with CUDA.
    down_prioritize_variant: ${{ 0 if with_cuda else 1 }}
  script:
    file: build.sh
    env:
      WITH_CUDA: ${{ "yes" if with_cuda else "no" }}
      WITH_PMIX: ${{ with_pmix }}

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ stdlib("c") }}
    - autoconf
    - automake
    - libtool
    - make
    - pkg-config
    # Only its mpi.h is used. It is here because Open MPI cannot share an environment with it.
    - mpich >=5
    - if: with_cuda
      then:
        - ${{ compiler("cxx") }}
        - ${{ compiler("cuda") }}
  host:
    - libhwloc
    - ucx
    # Only the headers of these three are used.
    - openmpi 5.*
    - ucc
    - if: with_pmix == "yes"
      then: libpmix-devel
    - if: with_cuda
      then:
        - cuda-version ${{ cuda_compiler_version }}.*
        - cuda-cudart-static
        - cuda-nvtx-dev
        - nccl
  run:
    - if: with_cuda
      then: __cuda
  ignore_run_exports:
    from_package: [cuda-nvtx-dev, libpmix-devel, mpich, openmpi, ucc]
  run_exports:
    # A release only adds to the interface.
    - ${{ pin_subpackage("tutti", upper_bound=None) }}

tests:
  - package_contents:
      bin: [tutti]
      include: [tutti.h]
      lib: [tutti]
      files:
        - lib/cmake/Tutti/TuttiConfig.cmake
        - lib/tutti/mpi/standard.so
        - lib/tutti/ucc/libucc.so.1
        - share/bash-completion/completions/tutti
        - if: with_cuda
          then: [lib/tutti/tutti_cuda.so, lib/tutti/tutti_nccl.so, lib/tutti/nccl/libnccl.so.2]
  - script:
      - packaging/smoke_test.sh command
      - packaging/smoke_test.sh program
      - packaging/smoke_test.sh mpi mpicc mpirun
      - if: with_pmix == "yes"
        then: packaging/smoke_test.sh launcher mpirun
    requirements:
      run: ['${{ compiler("c") }}', openmpi, pkg-config]
    files:
      source: [README.md, examples/allreduce.c, packaging/smoke_test.sh]
  - script:
      - packaging/smoke_test.sh mpi mpicc mpirun
      - packaging/smoke_test.sh launcher mpirun
    requirements:
      run: ['${{ compiler("c") }}', mpich]
    files:
      source: [packaging/smoke_test.sh]

about:
  summary: Collective communication for host and CUDA memory
  description: |
    Tutti provides allreduce, broadcast, alltoall and the other collectives to the processes
    of a parallel job. This package has the C library, the tutti command, and the layers
    that serve unchanged programs of Open MPI, MPICH and UCC.
  license: BSD-3-Clause
  license_file: LICENSE
