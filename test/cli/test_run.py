import os
import signal
from pathlib import Path

import pytest

COMMANDS = ["run", "perf", "info", "diagnose", "plan", "tune"]


def script(body):
    return ["sh", "-c", body]


def is_running(pid_file):
    stat = Path(f"/proc/{int(pid_file.read_text())}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example_and_refuses_unknown_options(shell, command):
    assert f"tutti {command}" in shell.tutti(command, "--help").stdout.split("Example")[1]
    assert "--nonsense" in shell.tutti(command, "--nonsense", status=2).stderr


def test_ranks_get_their_place_and_one_fresh_key(shell):
    show = script("echo $TUTTI_RANK $TUTTI_SIZE $TUTTI_JOB_KEY")
    jobs = [sorted(shell.tutti("run", "-n", 3, *show).stdout.splitlines()) for _ in range(2)]
    assert [line[:3] for line in jobs[0]] == ["0 3", "1 3", "2 3"]
    assert [len({line[4:] for line in job}) for job in (*jobs, jobs[0] + jobs[1])] == [1, 1, 2]


def test_ranks_get_cores_of_their_own_when_they_fit(shell):
    cores = len(os.sched_getaffinity(0))
    physical = len(set(shell.run("lscpu", "-p=CORE").stdout.split("# Core\n")[1].split()))
    if physical < 2 or cores < os.cpu_count():
        pytest.skip("it needs two cores, and all of the machine's")
    show = script("grep Cpus_allowed: /proc/self/status")

    def masks(*options):
        lines = shell.tutti("run", *options, *show).stdout.replace(",", "").splitlines()
        return [int(line.split()[1], 16) for line in lines]

    first, second = masks("-n", 2)
    assert first & second == 0
    assert masks("-n", 2, "--no-bind") == [first | second] * 2
    assert set(masks("-n", cores + 1)) == {first | second}


def test_the_first_failure_gives_the_status_and_the_others_may_report(shell):
    body = """[ $TUTTI_RANK = 1 ] && echo $$ >new && mv new first && exit 7
              until [ -f first ] && [ ! -d /proc/$(cat first) ]; do sleep 0.01; done
              echo reported; exit 3"""
    done = shell.tutti("run", "-n", 3, *script(body), status=7)
    assert done.stdout == "reported\n" * 2
    assert "rank 1" in done.stderr


def test_after_the_grace_period_nothing_is_left_even_if_it_resists(shell):
    body = """if [ $TUTTI_RANK = 0 ]; then until [ -s pid1 ]; do sleep 0.01; done; kill -9 $$; fi
              trap '' TERM; setsid sleep 600 & echo $! >pid0; echo $$ >pid1; wait"""
    shell.tutti("run", "-n", 2, "--grace", "100ms", *script(body), status=128 + 9)
    assert not any(map(is_running, shell.await_files("pid*", 2)))


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_signals_reach_every_rank(shell, name):
    body = f"trap 'echo caught; exit 0' {name}; touch up$TUTTI_RANK; while :; do sleep 0.01; done"
    job = shell.start("env", "--default-signal", "tutti", "run", "-n", 2, *script(body))
    shell.await_files("up*", 2)
    job.send_signal(getattr(signal, f"SIG{name}"))
    assert shell.finish(job).stdout == "caught\n" * 2


def test_ranks_die_with_a_killed_launcher(shell):
    body = "echo $$ >new$$; mv new$$ pid$TUTTI_RANK; exec sleep 600"
    job = shell.start("tutti", "run", "-n", 2, *script(body))
    pids = shell.await_files("pid*", 2)
    job.kill()
    shell.finish(job, status=-9)  # the ranks hold its pipes for as long as they live
    assert len(pids) == 2


def test_a_missing_program_is_named(shell):
    assert "./absent" in shell.tutti("run", "-n", 2, "./absent", status=127).stderr


def test_two_jobs_at_once_never_meet(shell):
    body = "for _ in range(200): allreduce(1000)\nprint(size)"
    jobs = {n: shell.start("tutti", "run", "-n", n, *shell.program(body)) for n in (2, 3)}
    for ranks, job in jobs.items():
        assert shell.finish(job).stdout.replace("\n", "") == str(ranks) * ranks


def test_the_launcher_says_that_it_waits_for_a_stopped_rank(shell):
    body = """
import signal
if rank == 1:
    Path("pid").write_text(str(os.getpid()))
    os.kill(os.getpid(), signal.SIGSTOP)
    os._exit(0)
while not (Path("pid").exists() and (pid := Path("pid").read_text())):
    sleep(0.01)
while ") T " not in Path(f"/proc/{pid}/stat").read_text():
    sleep(0.01)
os._exit(0)
"""
    job = shell.start("tutti", "run", "-n", 2, *shell.program(body))
    assert "rank 1 (pid" in job.stderr.readline()
    os.kill(int((shell.folder / "pid").read_text()), signal.SIGCONT)
    shell.finish(job)


@pytest.mark.parametrize("env", [{}, {"TUTTI_JOB_ID": ""}, {"SLURM_JOB_ID": ""}])
def test_a_job_without_a_name_has_the_pid_of_the_command(shell, env):
    shell.environment.pop("SLURM_JOB_ID", None)
    launcher = shell.start("tutti", "run", "-n", 1, "printenv", "TUTTI_JOB_ID", env=env)
    assert shell.finish(launcher).stdout == f"{launcher.pid}\n"


def test_a_failed_rank_is_reported_under_the_command_that_started_it(shell):
    said = shell.tutti("perf", "barrier", "-n", 2, TUNE="nonsense", status=1).stderr
    assert "tutti perf: rank " in said and "tutti run" not in said
