"""tutti run --respawn."""

import signal

# What each rank's program begins with.
PRELUDE = """
import ctypes
is_replacement = "TUTTI_TICKET" in os.environ

def shrink(team):
    smaller = ctypes.c_void_p()
    assert lib.tutti_team_shrink(team, None, 0, ctypes.byref(smaller), None) == 0
    return smaller

def grow(team, count=1):
    grown = ctypes.c_void_p()
    assert lib.tutti_team_grow(team, count, count, ctypes.byref(grown), None) == 0
    return grown

def await_file(name):
    while not Path(name).exists():
        sleep(0.01)
"""


def run(shell, options, body, before="", status=0, **settings):
    """`before` is a shell script that each process runs first."""
    command = "sh", "-c", f'{before}\nexec "$@"', "sh", *shell.program(PRELUDE + body)
    return shell.tutti("run", *options.split(), *command, status=status, **settings)


def test_a_replacement_takes_the_failed_ranks_place_and_its_ticket_stays_secret(shell):
    body = """
place = os.environ["TUTTI_HOST_ID"], os.sched_getaffinity(0)
if is_replacement:
    assert not {"TUTTI_RANK", "TUTTI_SIZE", "TUTTI_ROOT"} & set(os.environ)
    assert Path("place").read_text() == str(place)
    Path("ticket").write_text(os.environ["TUTTI_TICKET"])
elif rank == 0:
    Path("place").write_text(str(place))
    raise SystemExit(3)
allreduce(team=world if is_replacement else grow(shrink(world)))
dump()
"""
    done = run(shell, "-n 2 --hosts 2 --respawn 1", body, EVENT_LOG="events", LOG_LEVEL="debug")
    assert "rank 0 (pid" in done.stderr
    assert done.stderr.count("started a replacement for rank 0") == 1
    records = [*shell.folder.rglob("*.json"), shell.folder / "events"]
    shown = done.stdout + done.stderr + "".join(path.read_text() for path in records)
    assert (shell.folder / "ticket").read_text()[-16:] not in shown


def test_a_failure_beyond_the_last_replacement_ends_the_job_with_its_status(shell):
    body = """
if is_replacement or rank == 1:
    os._exit(4 + is_replacement)
grow(shrink(world))
sleep(600)
"""
    done = run(shell, "-n 2 --respawn 1 --grace 100ms", body, status=5)
    assert "the replacement for rank 1" in done.stderr


def test_a_replacement_whose_sponsor_dies_gets_another_ticket(shell):
    body = """
if is_replacement:
    allreduce()
    raise SystemExit
if rank == 0:
    Path("sponsoring").touch()
    await_file("started")
    sleep(0.3)
await_file("sponsoring")  # before that, the launcher may have only rank 1's ticket
if rank != 1:
    os.kill(os.getpid(), 9)
allreduce(team=grow(shrink(world), 2))
"""
    done = run(shell, "-n 3 --respawn 2", body, before='[ -z "$TUTTI_TICKET" ] || touch started')
    assert done.stderr.count("started a replacement for rank 2") == 2


def test_a_failure_for_which_no_replacement_has_joined_is_the_jobs_status(shell):
    body = """
assert not is_replacement
if rank > 0:
    os._exit(1)
await_file("late")
await_file("queued")
sleep(0.3)
"""
    before = 'if [ "$TUTTI_TICKET" ]; then mkdir late 2>&- && exec sleep 600; touch queued; fi'
    done = run(shell, "-n 3 --respawn 5 --grace 300ms", body, before, status=1)
    assert "has ended before a replacement had joined" in done.stderr
    assert done.stderr.count("started a replacement") == 2


def test_a_failure_before_there_is_a_job_ends_it_as_usual(shell):
    before = '[ "$TUTTI_RANK" = 0 ] || exit 6'
    done = run(shell, "-n 2 --respawn 3 --grace 100ms", "", before, status=6)
    assert "started" not in done.stderr


def test_ranks_that_a_signal_to_the_launcher_ends_are_not_replaced(shell):
    body = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN if rank == 0 else signal.SIG_DFL)
Path(f"up{rank}").touch()
sleep(0.5 if rank == 0 else 600)
"""
    job = shell.start("tutti", "run", "-n", 2, "--respawn", 3, *shell.program(body))
    shell.await_files("up*", 2)
    job.send_signal(signal.SIGTERM)
    assert "started" not in shell.finish(job, status=128 + signal.SIGTERM).stderr


def test_a_job_that_a_replacement_starts_is_one_of_its_own(shell):
    body = "assert not is_replacement\nallreduce()"
    run(shell, "-n 2", body, TICKET="that of an outer job")


def test_a_wrong_count_is_refused(shell):
    assert "--respawn" in shell.tutti("run", "-n", 2, "--respawn", "-1", "true", status=2).stderr
