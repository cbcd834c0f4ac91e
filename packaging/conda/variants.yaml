# With "no", Open MPI's mpirun cannot start Tutti's own programs. `tutti mpirun` works either way.
with_pmix: ["yes"]

# On conda-forge, its global pinning takes the place of these.
c_compiler_version: ["14"]
cxx_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["None", "12.9"]
