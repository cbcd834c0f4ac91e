"""Tutti's package for Spack 1.0 and later. docs/install.md says how to use it."""

from pathlib import Path

from spack.package import depends_on, license, requires, variant, version, which
from spack_repo.builtin.build_systems.autotools import AutotoolsPackage
from spack_repo.builtin.build_systems.cuda import CudaPackage


class Tutti(AutotoolsPackage, CudaPackage):
    """Collective communication for host and CUDA memory: allreduce, broadcast, alltoall and the
    rest, for C programs and for unchanged programs of MPI and NCCL."""

    # The checkout that this file is in.
    git = Path(__file__).resolve().parents[6].as_uri()

    license("BSD-3-Clause")

    version("0.2.0", branch="main")

    variant("ucx", default=True, description="Run jobs on several hosts, over UCX")
    variant("pmix", default=True, description="Start under mpirun and srun through PMIx")
    variant("mpi", default=False, description="Serve the collectives of unchanged MPI programs")
    variant("ucc", default=False, description="Build a libucc.so.1 for UCC's clients")
    variant("nccl", default=True, when="+cuda", description="Use NCCL, and serve NCCL's clients")

    requires("platform=linux", msg="Tutti runs on Linux only")

    depends_on("c", type="build")
    depends_on("cxx", type="build", when="+cuda")
    depends_on("autoconf@2.69:", type="build")
    depends_on("automake@1.14:", type="build")
    depends_on("libtool", type="build")
    depends_on("pkgconfig", type="build")

    depends_on("hwloc@2.1:")
    depends_on("ucx@1.13: +thread_multiple", when="+ucx")
    depends_on("pmix@3:", when="+pmix")
    depends_on("mpi@3:", when="+mpi", type=("build", "link", "run"))
    depends_on("ucc", when="+ucc", type="build")
    depends_on("cuda@11.7:", when="+cuda")
    depends_on("nccl@2.14:", when="+nccl")
    # NCCL cannot be built without naming the GPUs.
    for arch in CudaPackage.cuda_arch_values:
        depends_on(f"nccl cuda_arch={arch}", when=f"+nccl cuda_arch={arch}")

    def configure_args(self) -> "list[str]":  # in quotes, since Spack runs on Python 3.6 too
        spec = self.spec
        arguments = [f"--with-hwloc={spec['hwloc'].prefix}"]
        for name in ("ucx", "pmix", "cuda", "nccl"):
            is_wanted = spec.satisfies(f"+{name}")
            arguments += [
                f"--with-{name}={spec[name].prefix}" if is_wanted else f"--without-{name}"
            ]
        if spec.satisfies("+cuda") and not spec.satisfies("cuda_arch=none"):
            arguments += [f"--with-cuda-arch={','.join(spec.variants['cuda_arch'].value)}"]
        if spec.satisfies("+ucc"):
            arguments += [f"--with-ucc-abi={spec['ucc'].prefix}"]
        if spec.satisfies("+mpi"):
            mpi = spec["mpi"]
            # Intel MPI lies below the prefix that oneAPI's components share.
            arguments += [f"--with-mpi={getattr(mpi.package, 'component_prefix', mpi.prefix)}"]
        else:
            arguments += ["--without-mpi"]
        return arguments

    def check(self) -> None:
        """Runs the quick jobs. The whole of `make check` takes many minutes."""
        make = which("make", required=True)
        make("-C", self.build_directory, "check", "TESTS=test/run_jobs", "JOBS=--quick")

    def test_allreduce(self) -> None:
        """Runs a checked allreduce on two ranks."""
        which(self.prefix.bin.tutti, required=True)("perf", "allreduce", "-n", "2", "-e", "1M")
