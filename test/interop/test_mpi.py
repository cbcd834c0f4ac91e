"""Unchanged MPI programs on the preloaded layer. The programs, in the folder mpi, check their own
results and say how many of their calls Tutti should serve."""

import json
import re
import shutil
import sys

import mpis
import pytest
from mpis import ALL, PROGRAMS, report, under

mpi = mpis.mpi

# One MPI for each ABI that the layer is built for.
ABIS = "debian", "mpich", "abi"
# One for each family, where an ABI's details play no part.
FAMILIES = "debian", "mpich"


def expected(done):
    return tuple(map(int, re.search(r"(\d+) to serve, (\d+) to leave", done.stdout).groups()))


def serves(mpi, *command, **keywords):
    """Runs a program that must pass, with exactly the calls served that it has counted."""
    done = mpi.run(*command, **keywords)
    assert report(done) == expected(done), done.stderr
    assert "[tutti rank" not in done.stderr, done.stderr
    return done


@under(*ALL)
def test_every_collective_in_every_form_with_any_types(mpi):
    serves(mpi, mpi.compile("collectives.c"), ranks=4 if mpi.name == "openmpi" else None)


@under(*ALL)
def test_predefined_operations_and_the_users_own(mpi):
    serves(mpi, mpi.compile("operations.c"))


@under(*FAMILIES)
def test_a_progress_thread_runs_no_operation_of_a_program_that_is_not_ready_for_it(mpi):
    serves(mpi, mpi.compile("operations.c"), PROGRESS="thread")


@under("debian")
def test_a_program_under_address_sanitizer_whose_operation_assigns_whole_structs(mpi):
    program = mpi.compile("padding.c", "-fsanitize=address")
    serves(mpi, "setarch", "-R", program, ranks=2, env={"ASAN_OPTIONS": "detect_leaks=0"})


@under(*FAMILIES)
def test_what_the_standard_forbids_and_the_mpis_let_pass(mpi):
    serves(mpi, mpi.compile("lenience.c"))


@under("mpich")
def test_calls_of_more_than_two_gibibytes(mpi):
    serves(mpi, mpi.compile("huge.c"))


@under(*ALL)
def test_its_requests_mix_with_the_mpis(mpi):
    serves(mpi, mpi.compile("requests.c"))


@under(*ALL)
def test_each_side_advances_while_a_rank_waits_in_the_other(mpi):
    serves(mpi, mpi.compile("progress.c"))


@under(*ALL)
def test_communicators_that_derive_from_the_world(mpi):
    serves(mpi, mpi.compile("communicators.c"), ranks=4 if mpi.name == "debian" else None)


@under("openmpi", *FAMILIES)
def test_threads_make_and_use_communicators_at_once(mpi):
    serves(mpi, mpi.compile("threads.c"))


@under("openmpi", *FAMILIES)
def test_collectives_in_exit_handlers_and_in_the_callbacks_of_attributes(mpi):
    serves(mpi, mpi.compile("ending.c"))


@under("debian")
def test_a_rank_that_fails_still_makes_the_collectives_of_its_exit_handlers(mpi):
    done = mpi.run(mpi.compile("ending.c"), "fail", status=3)
    assert "error in" not in done.stderr and ": not " not in done.stderr, done.stderr


@under("debian")
def test_the_flight_recorder_has_the_served_calls(mpi):
    program = mpi.compile("few_calls.c")
    serves(mpi, program, env={"MPI_TUTTI_DUMP": "1"}, DUMP_DIR="dumps")
    dumps = sorted(mpi.shell.folder.glob("dumps/*rank*.json"))
    assert len(dumps) == mpi.ranks
    for dump in dumps:
        entries = json.loads(dump.read_text())["entries"]
        calls = [entry["collective"] for entry in entries if "team" not in entry["collective"]]
        assert calls == ["allreduce", "broadcast", "allreduce"]
        assert {entry["state"] for entry in entries} == {"completed"}


@under("debian")
@pytest.mark.parametrize("value", ["0", "no", "Off"])
def test_the_report_and_the_dump_can_be_switched_off_like_any_setting(mpi, value):
    switches = {"MPI_TUTTI_REPORT": value, "MPI_TUTTI_DUMP": value}
    done = mpi.run(mpi.compile("few_calls.c"), env=switches, DUMP_DIR="dumps")
    assert "[tutti]" not in done.stderr and not list(mpi.shell.folder.glob("dumps/*"))


# ---- What is left to the MPI ----


@under(*ABIS)
def test_lone_ranks_intercommunicators_and_unknown_types_fall_back(mpi):
    said = serves(mpi, mpi.compile("fallbacks.c")).stderr
    assert re.search("fell back: 4 .*one rank; 3 .*intercommunicators.*; 1 .*op and datatype", said)


@under("debian")
def test_a_job_of_one_rank_says_why_nothing_was_served(mpi):
    assert "one rank" in report(mpi.run(mpi.compile("few_calls.c"), ranks=1))


@under("openmpi", *FAMILIES)
def test_a_spawned_job_is_the_mpis_and_prints_no_report(mpi):
    serves(mpi, mpi.compile("spawn.c"), ranks=2)


@under("openmpi", "mpich")
def test_sessions_are_the_mpis_with_or_without_a_world(mpi):
    program = mpi.compile("session.c")
    serves(mpi, program, "beside the world")
    assert not re.search(r"served \d", mpi.run(program).stderr)


@under("openmpi")
def test_a_job_with_fault_tolerance_is_the_mpis_and_survives_a_death(mpi):
    options = "--with-ft", "ulfm"
    assert "fault tolerance" in report(mpi.run(mpi.compile("few_calls.c"), options=options))
    done = mpi.run(mpi.compile("fault_tolerance.c"), options=options, status=None)
    assert done.stdout.count("one of 2 survivors") == 2, done.stderr


# ---- Errors ----


@under(*ALL)
def test_a_bad_argument_has_its_class_and_leaves_the_communicator_usable(mpi):
    done = mpi.run(mpi.compile("bad_arguments.c"))
    assert report(done)[0] == expected(done)[0]


@under(*ABIS)
def test_a_mismatch_reaches_the_handler_from_each_way_to_complete_a_call(mpi):
    assert "different calls" in mpi.run(mpi.compile("mismatches.c")).stderr


def fails(mpi, way, **keywords):
    done = mpi.run(mpi.compile("failures.c"), way, status=None, **keywords)
    assert done.returncode != 0 and "went on" not in done.stdout, done.stderr
    return done


@pytest.mark.parametrize(
    ("mpi", "way", "words"),
    [
        ("debian", "counts", ["MPI_Allreduce", "communicator", "solver", "2560", "5120"]),
        ("mpich", "counts", ["MPI_Allreduce", "communicator", "solver", "2560", "5120"]),
        ("debian", "commutes", ["MPI_Allreduce(16 bytes, an op that MPI applies, its checksum "]),
        ("openmpi", "calls", ["MPI_Allreduce", "MPI_Bcast", "MPI_COMM_WORLD"]),
        ("intelmpi", "operations", ["MPI_SUM", "MPI_MAX", "solver"]),
    ],
    indirect=["mpi"],
)
def test_a_mismatch_ends_the_job_and_explains_itself_in_mpis_words(mpi, way, words):
    said = fails(mpi, way).stderr
    assert [word for word in ["different calls", *words] if word not in said] == [], said


@under("debian")
def test_a_bad_argument_ends_the_job_under_the_default_handler(mpi):
    done = fails(mpi, "root")
    assert done.returncode == 8, done.stderr  # Open MPI's MPI_ERR_ROOT


@under("debian")
def test_the_user_can_set_a_timeout(mpi):
    said = fails(mpi, "absent", TIMEOUT="2s").stderr
    assert re.search("timed out|timeout", said, re.I) and "MPI_Barrier" in said, said


@under("debian")
def test_a_rank_that_misses_a_communicators_first_collective_is_named_in_mpis_words(mpi):
    said = fails(mpi, "first", ranks=2, TIMEOUT="2s").stderr
    assert "the first collective timed out" in said, said
    assert re.search("rank 1 .* has not begun a collective on this communicator", said), said


@under("debian")
def test_a_wrong_setting_ends_the_job(mpi):
    program = mpi.compile("few_calls.c")
    done = mpi.run(program, TIMEOUT="soon", status=None)
    assert done.returncode and "error in MPI_Init: tutti_init: TUTTI_TIMEOUT=soon" in done.stderr


@under("debian")
def test_a_late_rank_gets_a_warning_in_mpis_words_and_the_job_goes_on(mpi, shell):
    # The late rank goes on once the warning is out, after 30 s.
    watch = '"$0" late 2>&1 | while read -r line; do echo "$line"; touch go; done'
    said = mpi.run("sh", "-c", watch, mpi.compile("failures.c"), ranks=2).stdout
    warning = r'warning: MPI_Barrier #\d+ on communicator "solver" has waited 30 s: .* for rank 1'
    assert re.search(warning, said) and said.count("went on") == 2, said


@pytest.mark.parametrize(
    ("mpi", "way"),
    [("debian", "exit"), ("openmpi", "exit"), ("mpich", "abort")],
    indirect=["mpi"],
)
def test_the_status_of_a_rank_that_ends_is_the_jobs_while_its_peers_wait(mpi, way):
    done = fails(mpi, way)
    assert done.returncode == 42, done.stderr


# ---- Other languages, tools and whole programs ----


# The Fortran modules of the other MPIs need another gfortran than the system's.
@pytest.mark.parametrize(
    ("mpi", "binding"),
    [
        *((name, "HEADER") for name in ("debian", "mpich", "intelmpi")),
        ("debian", "MODULE"),
        *((name, "F08") for name in ("debian", "openmpi")),
    ],
    indirect=["mpi"],
)
def test_fortran(mpi, binding):
    flags = [f"-D{binding}", "-fallow-argument-mismatch"]
    flags += [] if mpi.name == "debian" else ["-DPERSISTENT"]
    serves(mpi, mpi.compile("fortran.F90", *flags, output=f"fortran-{binding}"))


@under("openmpi", "mpich")
def test_mpi4py(mpi):
    pytest.importorskip("mpi4py")
    library = mpi.home / "lib" / ("libmpi.so.40" if mpi.is_open_mpi else "libmpi.so.12")
    serves(mpi, sys.executable, PROGRAMS / "with_mpi4py.py", env={"MPI4PY_LIBMPI": str(library)})


PROFILE = "profiled 2 allreduces, 1 broadcasts, 1 waits"


@under(*FAMILIES)
def test_a_preloaded_profiler_sees_the_programs_calls_and_no_others(mpi):
    profiler = mpi.compile("profiler.c", "-shared", "-fPIC", output="profiler.so")
    done = serves(mpi, mpi.compile("few_calls.c"), preload=[profiler])
    assert done.stdout.count(PROFILE) == mpi.ranks


@under(*FAMILIES)
@pytest.mark.parametrize("linked", ["statically", "dynamically"])
def test_a_linked_profiler_sees_the_programs_calls_and_no_others(mpi, linked):
    profiler = PROGRAMS / "profiler.c"
    if linked == "dynamically":
        profiler = mpi.compile(profiler, "-shared", "-fPIC", output="profiler.so")
    done = serves(mpi, mpi.compile("few_calls.c", profiler, output=f"profiled-{linked}"))
    assert done.stdout.count(PROFILE) == mpi.ranks


@under("debian")
def test_hpc_challenge_passes_its_own_checks(mpi):
    if not shutil.which("hpcc"):
        pytest.skip("hpcc is not installed")
    # Its input is a value on each line: a matrix of order 500 on a grid of 2 x 2, and the usual rest.
    values = "- - HPL.out 8 1 500 1 50 0 1 2 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0"
    (mpi.shell.folder / "hpccinf.txt").write_text(values.replace(" ", "\n") + "\n")
    done = mpi.run("hpcc", ranks=4)
    results = (mpi.shell.folder / "hpccoutf.txt").read_text()
    assert "Success=1" in results and "PASSED" in results and "FAILED" not in results
    assert "MPIRandomAccess_Errors=0" in results
    assert report(done)[0] > 100
