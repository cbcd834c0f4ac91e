"""Compiles and launches programs with each MPI that the tests know, over loopback only.

A test module imports the fixture `mpi`, and names the MPIs that a test wants with `under`."""

import re
import shutil
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).resolve().parent / "mpi"

# "debian" is the system's Open MPI 4.1, and "abi" is MPICH through MPI 5's standard ABI.
OPEN_MPIS = ("debian", "openmpi")
MPICHS = ("mpich", "abi", "intelmpi")
ALL = (*OPEN_MPIS, *MPICHS)

OPEN_MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_CC": "cc",
    "OMPI_FC": "gfortran",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
}
ENVIRONMENTS = {
    "debian": OPEN_MPI_ENVIRONMENT
    | {
        "OMPI_MCA_btl": "self,vader,tcp",
        "OMPI_MCA_odls_base_sigkill_timeout": "0",  # or a job that fails takes two more seconds
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_osc": "^ucx",
    },
    "openmpi": OPEN_MPI_ENVIRONMENT | {"OMPI_MCA_btl": "self,sm,tcp", "OMPI_MCA_osc": "^ucx"},
    "mpich": {"MPICH_CC": "cc", "MPICH_FC": "gfortran", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"},
    "intelmpi": {
        "I_MPI_FABRICS": "shm",
        "I_MPI_PIN": "0",
        "I_MPI_SPIN_COUNT": "0",
        "I_MPI_THREAD_YIELD": "2",
    },
}
OPTIONS = {
    "debian": ["--oversubscribe", "--bind-to", "none"],
    "openmpi": ["--oversubscribe", "--bind-to", "none"],
    "mpich": ["-launcher", "fork", "-iface", "lo"],
    "intelmpi": ["-bootstrap", "fork", "-iface", "lo"],
}


class Mpi:
    """One MPI, put on the PATH of a test's shell. Its programs are compiled once, into `built`."""

    def __init__(self, name, home, shell, built):
        self.name, self.home, self.shell, self.built = name, home, shell, built
        self.is_open_mpi = name in OPEN_MPIS
        self.suffix = ".openmpi" if name == "debian" else ""
        self.mpirun = home / f"bin/mpirun{self.suffix}"
        self.layer = shell.prefix / "lib/tutti/mpi/libtutti-mpi.so"
        family = "mpich" if name == "abi" else name
        self.options = OPTIONS[family]
        # MPICH's ranks spin while they wait, so more than two would fight for the cores.
        self.ranks = 3 if self.is_open_mpi else 2
        shell.environment |= ENVIRONMENTS[family] | {"UCX_NET_DEVICES": "lo"}
        shell.environment["PATH"] = f"{shell.prefix}/bin:{home}/bin:{shell.environment['PATH']}"
        if name == "intelmpi":
            shell.environment["I_MPI_ROOT"] = str(home)

    def compile(self, source, *flags, output=None):
        """`source` is C or Fortran, in test/interop/mpi unless its path is absolute. Each set of
        flags needs an `output` of its own."""
        source = PROGRAMS / source
        program = self.built / f"{self.name}-{output or source.stem}"
        if program.exists():
            return program
        if source.suffix == ".c":
            wrapper = "mpicc_abi" if self.name == "abi" else "mpicc"
            flags = "-D_GNU_SOURCE", "-Wall", "-Werror", "-pthread", *flags
        elif shutil.which("gfortran"):
            wrapper = "mpif90"
        else:
            pytest.skip("gfortran is not installed")
        rpath = [] if self.name == "debian" else [f"-Wl,--no-as-needed,-rpath,{self.home}/lib"]
        wrapper = self.home / f"bin/{wrapper}{self.suffix}"
        self.shell.run(wrapper, source, "-o", program, *flags, *rpath)
        return program

    def plain(self, *command, ranks=None, options=(), **keywords):
        """Runs without Tutti. The keywords are those of Shell.run."""
        launch = self.mpirun, *self.options, *options, "-n", ranks or self.ranks
        return self.shell.run(*launch, *command, **keywords)

    def run(self, *command, preload=(), options=(), env=None, **keywords):
        """Runs on the layer, which comes after the libraries in `preload`."""
        if not self.layer.exists():
            pytest.skip("this build has no layer for MPI")
        libraries = ":".join(map(str, [*preload, self.layer]))
        if self.is_open_mpi:
            options = *options, "-x", f"LD_PRELOAD={libraries}"
        else:
            options = *options, "-genv", "LD_PRELOAD", libraries
        env = {"MPI_TUTTI_REPORT": "1"} | (env or {})
        return self.plain(*command, options=options, env=env, **keywords)


def report(done):
    """How many of rank 0's collectives were served and how many fell back; or, as a string, why
    nothing was served."""
    lines = re.findall(r"^\[tutti\] served (.*)", done.stderr, re.M)
    assert len(lines) == 1, done.stderr
    counts = re.match(r"(\d+) collectives? of rank 0; (\d+) fell back to the caller", lines[0])
    assert counts or lines[0].startswith("nothing: "), done.stderr
    return (int(counts[1]), int(counts[2])) if counts else lines[0].removeprefix("nothing: ")


def under(*names):
    """Runs a test once with each of these MPIs as its fixture `mpi`."""
    return pytest.mark.parametrize("mpi", names, indirect=True)


@pytest.fixture
def mpi(request, shell, peer, tmp_path_factory):
    name = request.param
    if name != "debian":
        home = peer("mpich" if name == "abi" else name)
    elif any(Path("/usr/lib").glob("*/openmpi/include/mpi.h")):
        home = Path("/usr")
    else:
        pytest.skip("Debian's libopenmpi-dev is not installed")
    built = tmp_path_factory.getbasetemp() / "mpi-programs"
    built.mkdir(exist_ok=True)
    return Mpi(name, home, shell, built)
