"""`tutti mpirun`: what the ranks get, how the command ends, and what it says."""

import os
import shutil
import signal
import sys
import time

import mpis
import pytest
from mpis import report, under

mpi = mpis.mpi

LAUNCHERS = ("debian", "openmpi", "mpich", "intelmpi")
# These stand for the user's profilers.
FIRST, SECOND = "libresolv.so.2", "libutil.so.1"
SILENT = "served nothing on this host"

# A rank that writes its environment, and then its arguments, to the file that the first one names.
SHOW = """#!/bin/sh
{ env; echo "ARGUMENTS=$*"; } >"$1"
"""
# Like ssh to a host that is this one: the command inherits next to nothing.
REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
shift
exec env -i PATH="$PATH" I_MPI_ROOT="$I_MPI_ROOT" IS_REMOTE=1 sh -c "$*"
"""
# A launcher that notes each signal, and ends by SIGTERM.
NOTING_LAUNCHER = """
import os, signal, sys
signals = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
open("started", "w").close()
for number in range(100):
    received = signal.sigwait(signals)
    open(f"signal.{number}.{received.name}", "w").close()
    if received == signal.SIGTERM:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        os.kill(os.getpid(), received)
"""


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def layer(shell):
    path = shell.prefix / "lib/tutti/mpi/libtutti-mpi.so"
    if not path.exists():
        pytest.skip("this build has no layer for MPI")
    return str(path)


@pytest.fixture
def launch(shell, mpi, layer):
    write_script(shell.folder / "show", SHOW)

    def run(line, *more, **keywords):
        return shell.tutti("mpirun", *mpi.options, *line.split(), *more, **keywords)

    return run


@pytest.fixture
def stand_in(shell, layer):
    """Puts a launcher on the PATH that gives this answer to --version, and else runs this shell."""

    def make(version, body, name="mpirun"):
        text = f'#!/bin/sh\n[ "$1" != --version ] || {{ echo "{version}"; exit; }}\n{body}\n'
        folder = write_script(shell.folder / "bin" / name, text).parent
        shell.environment["PATH"] = f"{shell.prefix}/bin:{folder}"

    return make


def seen(shell, rank):
    lines = (shell.folder / rank).read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line)


def preloads(shell, layer, *ranks):
    """What each rank has before the layer, which must come last."""
    lists = [seen(shell, rank)["LD_PRELOAD"].split(":") for rank in ranks]
    assert all(libraries[-1] == layer for libraries in lists), lists
    return [" ".join(libraries[:-1]) for libraries in lists]


@under(*LAUNCHERS)
def test_a_program_is_served_and_reported_once(launch, shell, mpi):
    dump = {"UCC_TUTTI_DUMP": "1"}
    done = launch("-n 2", mpi.compile("few_calls.c"), env=dump, DUMP_DIR="dumps")
    assert report(done)[0] > 0 and SILENT not in done.stderr
    assert len(list(shell.folder.glob("dumps/*.json"))) == 2
    assert not list(shell.folder.glob("tutti-mpirun-*"))


@under(*LAUNCHERS)
def test_each_context_keeps_its_preload_and_its_arguments(launch, shell, mpi, layer):
    own = f"-x LD_PRELOAD={SECOND}" if mpi.is_open_mpi else f"-env LD_PRELOAD {SECOND}"
    flag = "--tag-output" if mpi.is_open_mpi else "-prepend-rank"
    line = f"-n 1 {flag} ./show a {own} --version : {own} -n 1 ./show b : -n 1 ./show c"
    done = launch(line, env={"LD_PRELOAD": FIRST})
    assert preloads(shell, layer, "a", "b", "c") == [FIRST, SECOND, FIRST]
    assert seen(shell, "a")["ARGUMENTS"] == f"a {own} --version"
    assert SILENT in done.stderr and "not dynamically linked" in done.stderr


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ("--mca mca_base_env_list OWN=1;LD_PRELOAD=" + FIRST, {}),
        ("", {"OMPI_MCA_mca_base_env_list": "LD_PRELOAD;OWN=1", "LD_PRELOAD": FIRST}),
        ("", {"HOME": "."}),
        ("--tune tune", {}),
    ],
    ids=["option", "variable", "file", "tune"],
)
@under("debian", "openmpi")
def test_open_mpis_lists_of_variables_are_kept(launch, shell, layer, options, variables):
    parameters = f"# a comment\nmca_base_env_list = OWN=1;LD_PRELOAD={FIRST}\n"
    write_script(shell.folder / ".openmpi/mca-params.conf", parameters)
    (shell.folder / "tune").write_text(f"-x OWN=1\n-x LD_PRELOAD={FIRST}\n")
    launch(f"{options} -n 1 ./show a : -n 1 ./show b", env=variables)
    assert preloads(shell, layer, "a", "b") == [FIRST, FIRST] and seen(shell, "a")["OWN"] == "1"


@under("debian", "openmpi")
def test_an_option_outweighs_the_environment(launch, shell, layer):
    line = "-x TUTTI_JOB_ID=option -x LD_PRELOAD -x UCC_TUTTI_DUMP=1 -n 1 ./show a"
    launch(line, env={"LD_PRELOAD": f"{layer} {FIRST}"}, JOB_ID="environment")
    assert preloads(shell, layer, "a") == [FIRST]
    assert seen(shell, "a").items() >= {"TUTTI_JOB_ID": "option", "MPI_TUTTI_DUMP": "1"}.items()


@under(*LAUNCHERS)
def test_contexts_may_come_from_a_file(launch, shell, mpi, layer):
    option, own = ("--app", "-x") if mpi.is_open_mpi else ("-configfile", "-env")
    contexts = f"# two of them\n-n 1 ./show a\n\n-n 1 {own} LD_PRELOAD={FIRST} ./show b\n"
    (shell.folder / "contexts").write_text(contexts)
    launch(f"{option} contexts")
    assert preloads(shell, layer, "a", "b") == ["", FIRST]


@under("openmpi", "mpich")
def test_an_argument_in_such_a_file_may_hold_a_number_sign(launch, shell, mpi):
    (shell.folder / "contexts").write_text("-n 1 ./show a b#c\n")
    launch("--app contexts" if mpi.is_open_mpi else "-configfile contexts")
    assert seen(shell, "a")["ARGUMENTS"] == "a b#c"


@pytest.mark.parametrize(
    ("mpi", "first", "second"),
    [
        ("debian", f"-x LD_PRELOAD={FIRST}", f"-x LD_PRELOAD={FIRST}"),
        ("mpich", f"-genvnone -genv LD_PRELOAD {FIRST}", "-envlist HOME"),
        ("intelmpi", f"-genvlist HOME -genv=LD_PRELOAD={FIRST}", "-envnone"),
    ],
    indirect=["mpi"],
)
def test_ranks_on_another_host_get_the_variables(shell, mpi, layer, first, second):
    if shell.run("unshare", "-n", "true", status=None).returncode != 0:
        pytest.skip("network namespaces need root")
    show = write_script(shell.folder / "show", SHOW)
    agent = write_script(shell.folder / "ssh", REMOTE_SHELL)
    if mpi.is_open_mpi:
        far = f"--oversubscribe --mca plm_rsh_agent {agent} --host far:2"
        second += " --host far:2"
    else:
        far = f"-launcher ssh -launcher-exec {agent} -iface lo -hosts far"
    line = f"tutti mpirun {far} {first} -n 1 {show} a : {second} -n 1 {show} b"
    shell.run("unshare", "-n", "sh", "-c", f"ip link set lo up && {line}", JOB_KEY="a secret")
    assert preloads(shell, layer, "a", "b") == [FIRST, FIRST]
    expected = {"IS_REMOTE": "1", "TUTTI_JOB_KEY": "a secret", "MPI_TUTTI_REPORT": "1"}
    assert all(seen(shell, rank).items() >= expected.items() for rank in "ab")


@pytest.mark.parametrize(
    "version", ["mpiexec (OpenRTE) 4.1.4", "mpiexec (Open MPI) 5.0.11", "HYDRA build details:"]
)
def test_variables_go_by_name_so_that_no_key_shows(shell, stand_in, version):
    stand_in(version, 'echo "$@"', name="mpiexec")
    filtered = ["-genvnone"] if "HYDRA" in version else []
    line = shell.tutti("mpirun", *filtered, "-n", 1, "./app", JOB_KEY="a-secret").stdout
    assert "TUTTI_JOB_KEY" in line and "a-secret" not in line


@under(*LAUNCHERS)
def test_the_input_and_the_exit_status_are_the_jobs(shell, mpi, layer):
    command = "tutti", "mpirun", *mpi.options, "-n", 1, "sh", "-c", "read status; exit $status"
    done = shell.run("sh", "-c", 'echo 7 | "$@"', "-", *command, status=7)
    assert SILENT not in done.stderr


def test_nothing_is_said_of_a_question_or_if_no_report_is_wanted(shell, stand_in):
    stand_in("mpirun (Open MPI) 5.0.11", 'echo "$@"')
    assert SILENT in shell.tutti("mpirun", "./app").stderr
    assert shell.tutti("mpirun", "./app", env={"MPI_TUTTI_REPORT": "0"}).stderr == ""
    for question in (["--version"], ["-n", "2", "--help", "mapping"]):
        done = shell.tutti("mpirun", *question)
        assert done.stderr == "" and "LD_PRELOAD" not in done.stdout


@pytest.mark.parametrize("is_script", [False, True], ids=["open-mpi", "intel"])
def test_each_signal_reaches_the_launcher_once(shell, stand_in, is_script):
    (shell.folder / "noting.py").write_text(NOTING_LAUNCHER)
    (shell.folder / "mpiexec.hydra").symlink_to(os.path.realpath(sys.executable))
    if is_script:
        stand_in("Intel(R) MPI Library", "./mpiexec.hydra noting.py; exit $?")
    else:
        stand_in("mpirun (Open MPI) 5.0.11", f"exec {sys.executable} noting.py")
    process = shell.start("tutti", "mpirun", "./app")
    shell.await_files("started", 1)
    sent = [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT), (os.kill, signal.SIGINT)]
    sent = [*sent[: 1 if is_script else None], (os.kill, signal.SIGTERM)]
    for count, (send, number) in enumerate(sent, 1):
        send(process.pid, number)
        shell.await_files("signal.*", count)
        time.sleep(0.3 if send is os.killpg else 0)  # for a second one to arrive
    shell.finish(process, 128 + signal.SIGTERM if is_script else -signal.SIGTERM)
    noted = [path.suffix[1:] for path in sorted(shell.folder.glob("signal.*"))]
    assert noted == [number.name for _, number in sent]
    assert not list(shell.folder.glob("tutti-mpirun-*"))


def test_the_job_ends_if_the_command_is_killed(shell, stand_in):
    (shell.folder / "noting.py").write_text(NOTING_LAUNCHER)
    stand_in("HYDRA build details:", f"exec {sys.executable} noting.py")
    process = shell.start("tutti", "mpirun", "./app")
    shell.await_files("started", 1)
    process.kill()
    shell.finish(process, -signal.SIGKILL)
    assert (shell.folder / "signal.0.SIGTERM").exists()


def test_a_launcher_that_is_unknown_or_missing_is_explained(shell, stand_in, layer):
    stand_in("mpirun of another make", "exit 0")
    said = shell.tutti("mpirun", "./app", status=1).stderr
    assert "names none of" in said and f"LD_PRELOAD={layer}" in said
    (shell.folder / "bin/mpirun").unlink()
    assert "no mpirun or mpiexec on the PATH" in shell.tutti("mpirun", "./app", status=1).stderr


def test_a_tutti_without_a_layer_says_how_to_get_one(shell):
    for path in ("bin/tutti", "lib/libtutti.so.0"):
        (shell.folder / path).parent.mkdir()
        shutil.copy(shell.prefix / path, shell.folder / path)
    done = shell.run("bin/tutti", "mpirun", "./app", env={"LD_LIBRARY_PATH": "lib"}, status=1)
    assert "no layer for MPI" in done.stderr and "--with-mpi=DIR" in done.stderr
