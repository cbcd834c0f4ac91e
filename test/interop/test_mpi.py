"""Open MPI programs on Tutti's libucc.so.1."""

import json
import re
import shutil
import sys

import pytest

MPI4PY = """
from array import array
from mpi4py import MPI
world = MPI.COMM_WORLD
half = world.Split(world.rank % 2)
sums = array("d", [world.rank + 0.5] * 1000)
world.Allreduce(MPI.IN_PLACE, sums)
half.Iallreduce(MPI.IN_PLACE, sums, MPI.MAX).Wait()
results = [sums[-1], world.allgather({"rank": "x" * world.rank}), half.bcast(world.rank)]
results += [world.alltoall([(world.rank, to) for to in range(world.size)]), world.gather(world.rank)]
print(results, file=open(f"results.{world.rank}", "w"))
"""


@pytest.fixture
def mpi(shell, peer):
    if not (shell.prefix / "lib/tutti/ucc").exists():
        pytest.skip("this build has no libucc.so.1")
    home = peer("openmpi")
    shell.environment["PATH"] = f"{shell.prefix}/bin:{home}/bin:{shell.environment['PATH']}"
    shell.environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    shell.environment |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "OMPI_CC": "cc"}
    shell.environment |= {"MPI4PY_LIBMPI": f"{home}/lib/libmpi.so.40"}
    return home


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1", "-n", ranks]


def compare(shell, ranks, *program):
    """Returns Tutti's report, and the calls in rank 0's recorder."""
    shell.run(*mpirun(ranks), *program)
    plain = [(shell.folder / f"results.{rank}").read_text() for rank in range(ranks)]
    done = shell.tutti(*mpirun(ranks), *program, env={"UCC_TUTTI_DUMP": "1"}, DUMP_DIR="dumps")
    assert all(plain)
    assert [(shell.folder / f"results.{rank}").read_text() for rank in range(ranks)] == plain
    if ranks == 1:  # Open MPI keeps these to itself
        return None, None
    report = re.search(r"served (\d+) .*; (\d+) fell back", done.stderr)
    dump = json.loads(next(shell.folder.glob("dumps/*rank0.json")).read_text())
    assert {entry["state"] for entry in dump["entries"]} == {"completed"}
    calls = [entry["collective"] for entry in dump["entries"]]
    assert sum("team" not in call for call in calls) == int(report[1])
    return int(report[2]), set(calls)


@pytest.fixture
def program(shell, mpi, source):
    shell.run("mpicc", "-O2", source / "test/interop/mpi_collectives.c", "-o", "collectives")
    return "./collectives"


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_every_collective_gives_what_open_mpi_gives(shell, program, ranks):
    fell_back, calls = compare(shell, ranks, program)
    plain = {"allgather", "alltoall", "gather", "scatter", "reduce_scatter"}
    expected = {"barrier", "broadcast", "allreduce", "reduce", *plain, *(f"{c}v" for c in plain)}
    assert ranks == 1 or (calls >= expected and fell_back == 2 + (ranks > 2))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_mpi4py_gives_what_it_gives_on_open_mpi(shell, mpi, ranks):
    pytest.importorskip("mpi4py")
    _, calls = compare(shell, ranks, sys.executable, "-c", MPI4PY)
    assert ranks == 1 or calls >= {"allreduce", "allgatherv", "alltoallv", "gatherv"}


def test_ranks_that_disagree_on_a_count_end_with_the_explanation(shell, program):
    done = shell.tutti(*mpirun(3), program, "disagree", status=1)
    assert re.search("different calls.*2560 x int32", done.stderr) and "5120" in done.stderr


def test_hpc_challenge_passes_its_own_checks(shell, mpi):
    if not shutil.which("hpcc"):
        pytest.skip("hpcc is not installed")
    # Its input is a value on each line: a matrix of order 500 on a grid of 2 x 2, and the usual rest.
    values = "- - HPL.out 8 1 500 1 50 0 1 2 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0"
    (shell.folder / "hpccinf.txt").write_text(values.replace(" ", "\n") + "\n")
    done = shell.tutti(*mpirun(4), "-x", f"LD_LIBRARY_PATH={mpi}/lib", "hpcc")
    report = (shell.folder / "hpccoutf.txt").read_text()
    assert "Success=1" in report and "PASSED" in report and "FAILED" not in report
    assert "MPIRandomAccess_Errors=0" in report
    assert int(re.search(r"served (\d+)", done.stderr)[1]) > 100


def test_what_open_mpi_does_not_use(shell, mpi):
    ucc = shell.prefix / "lib/tutti/ucc"
    flags = f"-idirafter{mpi}/include", f"-L{ucc}", "-lucc", f"-Wl,-rpath,{ucc}"
    done = shell.tutti("run", "-n", 2, shell.compile("test/interop/ucc_client.c", "client", *flags))
    assert "different calls" in done.stderr


def test_it_has_every_function_of_ucc_and_shadows_nothing(shell, mpi):
    header = shell.run("cpp", f"-I{mpi}/include", mpi / "include/ucc/api/ucc.h").stdout
    declared = set(re.findall(r"^(?!static|typedef| )[\w *]*?\b(ucc_\w+) ?\(", header, re.M))
    symbols = shell.run("nm", "-D", "--defined-only", shell.prefix / "lib/tutti/ucc/libucc.so.1")
    assert {line.split()[-1] for line in symbols.stdout.splitlines()} == declared
    assert not list(shell.prefix.glob("lib/libucc*"))
