"""Tutti's libucc.so.1, under Open MPI and under clients of its own."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

MANUAL = Path(__file__).resolve().parents[2] / "docs/ucc.md"
OVERSUBSCRIBED = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]

MPI4PY = """
from array import array
from mpi4py import MPI
world = MPI.COMM_WORLD
extra = [MPI.COMM_SELF.Dup() for _ in range(world.rank)]
for comm in world.Split(0, -world.rank), MPI.Intracomm.Create_from_group(world.group):
    sums = array("d", [world.rank + 0.5] * 1000)
    comm.Allreduce(MPI.IN_PLACE, sums)
    comm.Ibarrier().Wait()
    assert sums[-1] == 2 and sorted(comm.allgather(world.rank)) == [0, 1]
"""


@pytest.fixture
def openmpi(shell, peer):
    if not (shell.prefix / "lib/tutti/ucc").exists():
        pytest.skip("this build has no libucc.so.1")
    home = peer("openmpi")
    shell.environment["PATH"] = f"{shell.prefix}/bin:{home}/bin:{shell.environment['PATH']}"
    shell.environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    shell.environment |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "OMPI_CC": "cc"}
    shell.environment |= {"MPI4PY_LIBMPI": f"{home}/lib/libmpi.so.40", "UCC_TUTTI_REPORT": "1"}
    return home


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    return tmp_path_factory.mktemp("ucc")


@pytest.fixture
def mpi_program(shell, openmpi, source, binaries):
    def build(name):
        if not (binaries / name).exists():
            code = source / f"test/interop/{name}.c"
            shell.run("mpicc", "-O1", "-pthread", code, "-o", binaries / name)
        return binaries / name

    return build


@pytest.fixture
def client(shell, openmpi, binaries):
    def build(name):
        ucc = shell.prefix / "lib/tutti/ucc"
        flags = f"-idirafter{openmpi}/include", f"-L{ucc}", "-lucc", f"-Wl,-rpath,{ucc}", "-pthread"
        if not (binaries / name).exists():
            shell.compile(f"test/interop/{name}.c", binaries / name, *flags)
        return binaries / name

    return build


def documented_line(shell, ranks, every_call=False):
    """The manual's command, up to the program."""
    line = re.search(r"(?ms)^(LD_PRELOAD=.*?) \./app$", MANUAL.read_text())[1]
    words = shlex.split(line.replace("\\\n", "").replace("/usr/local", str(shell.prefix)))
    if every_call:
        at = words.index("coll_ucc_cts")
        del words[at - 1 : at + 2]
    words[words.index("-n") + 1] = str(ranks)
    return ["env", *words, *OVERSUBSCRIBED]


def report(done):
    """How many calls were served, and how many fell back."""
    return tuple(map(int, re.search(r"served (\d+) .*; (\d+) fell back", done.stderr).groups()))


# ---- Under Open MPI ----

REDUCTIONS = {"barrier", "allreduce", "reduce", "reduce_scatter"}
MOVES = {"allgather", "alltoall", "gather", "scatter"}
EVERY_CALL = {*REDUCTIONS, "reduce_scatterv", "broadcast", *MOVES, *(f"{c}v" for c in MOVES)}


@pytest.mark.parametrize(("ranks", "every_call"), [(3, False), (2, True), (4, True)])
def test_collectives_give_what_open_mpi_gives(shell, mpi_program, ranks, every_call):
    def results():
        return [(shell.folder / f"results.{rank}").read_text() for rank in range(ranks)]

    program = mpi_program("ucc_collectives")
    shell.run("env", "-u", "UCC_TUTTI_REPORT", "mpirun", "-n", ranks, *OVERSUBSCRIBED, program)
    plain = results()
    command = *documented_line(shell, ranks, every_call), program
    done = shell.run(*command, env={"UCC_TUTTI_DUMP": "1"}, DUMP_DIR="dumps")
    dump = json.loads(next(shell.folder.glob("dumps/*rank0.json")).read_text())
    assert all(plain) and results() == plain
    assert {entry["state"] for entry in dump["entries"]} == {"completed"}
    calls = [entry["collective"] for entry in dump["entries"] if "team" not in entry["collective"]]
    assert set(calls) == (EVERY_CALL if every_call else REDUCTIONS)
    assert report(done) == (len(calls), 2 + (ranks > 2))


@pytest.mark.parametrize(
    ("name", "served"),
    [("mixed_types", 1), ("mixed_in_place", 1), ("idup", 3), ("threads", 6), ("from_group", 3)],
)
def test_the_documented_line_is_right_for_any_legal_program(shell, mpi_program, name, served):
    done = shell.run(*documented_line(shell, 2), mpi_program("ucc_programs"), name, TIMEOUT="30s")
    assert report(done)[0] >= served


def test_a_progress_thread_suits_a_program_with_one_thread(shell, mpi_program):
    command = *documented_line(shell, 2), mpi_program("ucc_programs"), "callbacks"
    assert report(shell.run(*command, PROGRESS="thread")) == (161, 0)


def test_merged_jobs_go_back_to_open_mpi(shell, mpi_program):
    between_jobs = {"OMPI_MCA_btl": "self,sm,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    command = *documented_line(shell, 2), mpi_program("ucc_programs"), "spawn"
    assert report(shell.run(*command, env=between_jobs, TIMEOUT="30s"))[1] > 0


def test_there_is_no_timeout_unless_the_user_sets_one(shell, mpi_program):
    spy = shell.compile(
        "test/interop/ucc_defaults.c", "spy.so", "-D_GNU_SOURCE", "-shared", "-fPIC"
    )
    preload = f"LD_PRELOAD={spy}:{shell.prefix}/lib/tutti/ucc/libucc.so.1"
    command = *documented_line(shell, 2), "env", preload, mpi_program("ucc_programs"), "absent"
    done = shell.run(*command, TIMEOUT="500ms", status=1)
    assert "defaults: TIMEOUT=never" in done.stderr and "timed out" in done.stderr


def test_ranks_that_disagree_on_a_count_end_with_the_explanation(shell, mpi_program):
    done = shell.run(*documented_line(shell, 3), mpi_program("ucc_programs"), "disagree", status=1)
    assert re.search("different calls.*2560 x int32", done.stderr) and "5120" in done.stderr


def test_mpi4py_which_hides_open_mpis_symbols(shell, openmpi):
    pytest.importorskip("mpi4py")
    done = shell.run(*documented_line(shell, 2), sys.executable, "-c", MPI4PY, TIMEOUT="30s")
    assert report(done)[0] >= 4


def test_hpc_challenge_passes_its_own_checks(shell, openmpi):
    if not shutil.which("hpcc"):
        pytest.skip("hpcc is not installed")
    # Its input is a value on each line: a matrix of order 200 on a grid of 1 x 2, and the usual rest.
    values = "- - HPL.out 8 1 200 1 50 0 1 1 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0"
    (shell.folder / "hpccinf.txt").write_text(values.replace(" ", "\n") + "\n")
    done = shell.run(*documented_line(shell, 2), "-x", f"LD_LIBRARY_PATH={openmpi}/lib", "hpcc")
    output = (shell.folder / "hpccoutf.txt").read_text()
    assert "Success=1" in output and "PASSED" in output and "FAILED" not in output
    assert "MPIRandomAccess_Errors=0" in output
    assert report(done)[0] > 100


# ---- Under other clients ----


def test_calls_that_open_mpi_does_not_make(shell, client):
    assert "different calls" in shell.tutti("run", "-n", 2, client("ucc_client")).stderr


@pytest.fixture
def case(shell, client):
    def run(name, **settings):
        return shell.tutti("run", "-n", 3, client("ucc_teams"), name, TIMEOUT="30s", **settings)

    return run


@pytest.mark.parametrize("progress", ["caller", "thread"])
def test_a_team_is_made_and_takes_calls_without_its_other_members(case, progress):
    assert report(case("alone", PROGRESS=progress)) == (50, 0)


def test_teams_of_one_map_pair_up_in_the_order_of_creation(case):
    case("namesakes")


def test_calls_fail_with_a_team_that_cannot_connect(case):
    assert "timed out" in case("absent").stderr


def test_a_wrong_map_is_refused_at_creation(case):
    assert "distinct ranks of its context" in case("bad_maps").stderr


def test_teams_come_from_an_out_of_band_allgather_without_blocking(case):
    case("out_of_band")


def test_members_from_different_contexts_all_get_an_error(case):
    assert case("other_contexts").stderr.count("not made together") == 3


@pytest.mark.parametrize("mode", ["single", "funneled", "multiple"])
def test_callbacks_run_on_the_progress_thread_only_if_the_mode_allows(case, mode):
    case(mode, PROGRESS="thread")


def test_it_has_every_function_of_ucc_and_shadows_nothing(shell, openmpi):
    header = shell.run("cpp", f"-I{openmpi}/include", openmpi / "include/ucc/api/ucc.h").stdout
    declared = set(re.findall(r"^(?!static|typedef| )[\w *]*?\b(ucc_\w+) ?\(", header, re.M))
    symbols = shell.run("nm", "-D", "--defined-only", shell.prefix / "lib/tutti/ucc/libucc.so.1")
    assert {line.split()[-1] for line in symbols.stdout.splitlines()} == declared
    assert not list(shell.prefix.glob("lib/libucc*"))
