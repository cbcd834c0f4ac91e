"""`tutti top`. The jobs' delays are far larger than any noise, so no test depends on the machine's
speed. Where a loaded machine can spoil one snapshot, a test takes the first that is whole."""

import fcntl
import json
import os
import pty
import re
import select
import shlex
import signal
import socket
import struct
import subprocess
import termios
import time
from pathlib import Path

import pytest

ODD_TEXT = b'a "quoted" \\ \x1b[2J \xff\n} 1\n'
AS_UTF8 = ODD_TEXT.decode(errors="replace")

UP = 'barrier(); Path(f"pid{rank}").write_text(str(os.getpid())); Path(f"up{rank}").touch()\n'
SLOW_RANK_2 = """
while True:
    sleep(0.1 if rank == 2 else 0)
    allreduce(256, label=b"loss")
"""


def start(shell, ranks, body, before="", **settings):
    """Returns the ranks' pids once all have come to the body."""
    settings.setdefault("JOB_ID", shell.folder)
    shell.start("tutti", "run", "-n", ranks, *shell.program(before + UP + body), **settings)
    shell.await_files("up*", ranks)
    return [int((shell.folder / f"pid{rank}").read_text()) for rank in range(ranks)]


def snapshot(shell, until=lambda job: True, interval="500ms"):
    for _ in range(20):
        (job,) = shell.json("top", "--job", shell.folder, "--interval", interval)["jobs"]
        if until(job):
            break
    return job


def states(job):
    return [rank["state"] for rank in sorted(job["ranks"], key=lambda rank: rank["rank"])]


def settled(shell, *expected, **keywords):
    job = snapshot(shell, lambda job: states(job) == list(expected), **keywords)
    assert states(job) == list(expected)
    return job


def at_rest(shell, *expected):
    """For a job that gets stuck. The first snapshot in those states may have begun before that."""
    settled(shell, *expected, interval="100ms")
    return settled(shell, *expected)


def by_rank(job, field):
    return {rank["rank"]: rank[field] for rank in job["ranks"]}


def test_the_straggler_comes_first_and_the_teams_figures_fit_its_pace(shell):
    pids = start(shell, 3, SLOW_RANK_2)
    job = settled(shell, *["running"] * 3, interval="2s")
    first, *others = job["ranks"]
    assert job["straggler"] == first["rank"] == 2 and first["delays"] > 0.5
    assert all(rank["delays"] < 0.2 and rank["waits"] > 0.5 for rank in others)
    assert by_rank(job, "pid") == dict(enumerate(pids))
    assert {(rank["host"], rank["transport"]) for rank in job["ranks"]} == {
        (socket.gethostname(), "shm")
    }
    (team,) = job["teams"]
    assert (team["name"], team["size"], team["status"]) == ("world", 3, "ok")
    assert 2 < team["calls_per_second"] <= 11
    assert team["bytes_per_second"] == pytest.approx(1024 * team["calls_per_second"], rel=1e-4)
    # Two of the three ranks spend a whole step in each call.
    assert team["latency_seconds"] * team["calls_per_second"] == pytest.approx(2 / 3, abs=0.25)


@pytest.mark.parametrize("recorder_size", [2000, 0])
def test_a_chain_of_waits_is_blamed_on_its_cause_alone(shell, recorder_size):
    teams = 'low = split(rank // 2, b"low"); high = split(min(rank, 1), b"high")\n'
    body = 'sleep(600) if rank == 2 else allreduce(8, high if rank else low, label=b"loss")'
    start(shell, 3, body, teams, RECORDER_SIZE=recorder_size)
    job = at_rest(shell, "waiting", "waiting", "outside")
    assert job["straggler"] == 2
    assert by_rank(job, "delays") == pytest.approx({2: 1, 0: 0, 1: 0}, abs=0.01)
    assert by_rank(job, "waits") == pytest.approx({2: 0, 0: 1, 1: 1}, abs=0.01)
    calls = by_rank(job, "call")
    assert [(calls[rank]["text"], calls[rank]["team"]) for rank in (0, 1)] == [
        ("allreduce(8 x float32, sum)", name) for name in ("low", "high")
    ]
    assert all(team["calls_per_second"] == 0 for team in job["teams"])
    if recorder_size:
        assert calls[0]["label"] == "loss" and calls[0]["seconds"] >= 0.5
        assert (calls[2]["text"], calls[2]["has_ended"]) == ("barrier", True)


def test_teams_that_wait_at_the_same_time_count_once(shell):
    body = "while True: sleep(0.2 if rank == 2 else 0.1); barrier(pair); barrier()"
    start(shell, 4, body, 'pair = split(rank // 2, b"pair")\n')
    job = settled(shell, *["running"] * 4, interval="2s")
    assert job["straggler"] == 2
    assert job["ranks"][0]["delays"] <= max(by_rank(job, "waits").values()) < 0.9
    assert {team["first_rank"] for team in job["teams"] if team["name"] == "pair"} == {0, 2}


def test_a_deadlock_has_no_straggler(shell):
    start(shell, 2, "recv(1 - rank, 5)")
    job = at_rest(shell, "waiting", "waiting")
    assert job["straggler"] is None
    assert by_rank(job, "call")[0]["text"] == "recv(from rank 1, tag 5)"


def test_the_slow_stage_of_a_pipeline_is_found_by_its_messages(shell):
    body = """
while True:
    if rank > 0: recv(rank - 1)
    if rank == 1: sleep(0.1)
    send((rank + 1) % size)
    if rank == 0: recv(size - 1)
"""
    start(shell, 4, body)
    job = settled(shell, *["running"] * 4, interval="2s")
    assert job["straggler"] == 1 and job["ranks"][1]["delays"] < 0.3
    assert 8 < job["teams"][0]["calls_per_second"] <= 44, "four messages a step, each counted once"


@pytest.mark.parametrize("request_first", [False, True])
def test_a_rank_that_waits_for_several_peers_only_passes_their_delay_on(shell, request_first):
    """Ranks 0 and 1 work in turn for rank 2, which rank 3 waits for. They get their turn from
    rank 2, or from each other."""
    body = f"""
for step in range(10000):
    if rank < 2:
        recv(2) if {request_first} else recv(1 - rank) if step or rank else None
        sleep(0.1)
        send(2)
        {request_first} or send(1 - rank)
    if rank == 2:
        for worker in (0, 1):
            {request_first} and send(worker)
            recv(worker)
        send(3)
    if rank == 3: recv(2)
"""
    start(shell, 4, body)
    job = settled(shell, *["running"] * 4, interval="2s")
    assert by_rank(job, "delays")[2] < 0.25 < by_rank(job, "waits")[3]


@pytest.mark.parametrize("stopped", [[0], [1, 2, 3, 4, 6]], ids=len)
def test_stopped_ranks_are_named_and_hide_no_other(shell, stopped):
    pids = start(shell, 8, "while True: sleep(0.01); barrier()")
    for rank in stopped:
        os.kill(pids[rank], signal.SIGSTOP)
    job = at_rest(shell, *("unresponsive" if rank in stopped else "waiting" for rank in range(8)))
    first = job["ranks"][: len(stopped)]
    assert [(rank["rank"], rank["pid"]) for rank in first] == [(r, pids[r]) for r in stopped]
    assert all(rank["delays"] > 0.99 for rank in first)
    for rank in stopped:
        os.kill(pids[rank], signal.SIGCONT)
    settled(shell, *["running"] * 8)
    assert not list(shell.folder.glob("tutti-*")), "the connections that waited asked for no dump"


def test_a_job_that_is_stopped_whole_is_said_to_be(shell):
    for pid in start(shell, 2, "sleep(600)"):
        os.kill(pid, signal.SIGSTOP)
    assert "they may be stopped" in shell.tutti("top", "--job", shell.folder, status=1).stderr


def test_a_lost_rank_and_its_failed_team_are_shown(shell):
    body = "os._exit(0) if rank == 1 and not sleep(0.2) else sleep(600)"
    start(shell, 3, body)
    job = settled(shell, "failed", "lost", "failed")
    assert job["teams"][0]["status"] == "peer_lost"


@pytest.mark.parametrize("is_watched", [False, True], ids=["before", "while watched"])
def test_a_call_that_has_failed_is_not_in_progress(shell, is_watched):
    body = """
while rank == 1: sleep(600)
assert lib.tutti_barrier(world, None) != 0
Path(f"failed{rank}").touch()
while not Path("go").exists(): sleep(0.01)
while True: sleep(0.1 if rank == 2 else 0); barrier(even)
"""
    pids = start(shell, 3, body, 'even = split(rank % 2, b"even")\n')
    if is_watched:
        settled(shell, "waiting", "outside", "waiting")
    os.kill(pids[1], signal.SIGKILL)
    shell.await_files("failed*", 2)
    job = at_rest(shell, "failed", "lost", "failed")
    assert job["straggler"] is None and by_rank(job, "call")[0]["has_ended"]
    (shell.folder / "go").touch()
    assert snapshot(shell, lambda job: job["straggler"] is not None)["straggler"] == 2


def test_a_rank_whose_teams_do_not_last_is_running(shell):
    body = """
while True:
    team = split(0, b"brief"); barrier(team); lib.tutti_team_destroy(team); sleep(0.05)
"""
    start(shell, 2, body)
    settled(shell, "running", "running")


def test_a_rank_that_is_stuck_within_the_library_still_answers(shell):
    body = """
import ctypes
stuck = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: sleep(600))
if rank == 1: lib.tutti_observe(world, stuck, None)
barrier()
"""
    start(shell, 2, body)
    assert by_rank(settled(shell, "waiting", "waiting"), "call")[1]["text"] == "barrier"


def test_any_host_shows_the_whole_job_and_no_port_is_opened(shell, network, source):
    program = shlex.join(shell.program(UP + SLOW_RANK_2))
    enter = source / "contrib/enter_host.sh"
    listeners = "for host in h0 h1 h2; do ip netns exec $host ss -Htuln | sort; done"
    network(
        f"""
        for rank in 0 1 2 3; do
            TUTTI_RANK=$rank {enter} h$((rank % 3)) exec {shlex.quote(program)} >/dev/null 2>&1 &
        done
        until [ "$(ls up* 2>/dev/null | wc -l)" = 4 ]; do sleep 0.1; done
        sleep 0.5; ({listeners}) >before
        for host in h0 h1 h2; do
            {enter} $host tutti top --job wide --interval 2s --json >$host.json & tops="$tops $!"
        done
        sleep 1; ({listeners}) >during
        wait $tops
        kill -KILL $(cat pid0) $(cat pid1) $(cat pid2) $(cat pid3)
        """,
        JOB_ID="wide",
        JOB_KEY="key",
        SIZE=4,
        ROOT="10.77.0.1:29500",
    )
    assert (shell.folder / "before").read_text() == (shell.folder / "during").read_text() != ""
    for host in ("h0", "h1", "h2"):
        (job,) = json.loads((shell.folder / f"{host}.json").read_text())["jobs"]
        assert job["straggler"] == 2
        assert by_rank(job, "host") == {0: "h0", 1: "h1", 2: "h2", 3: "h0"}
        alone, together = "ucx (tcp/eth0)", "shm, ucx (tcp/eth0)"
        assert by_rank(job, "transport") == {0: together, 1: alone, 2: alone, 3: together}


def test_jobs_with_one_id_stay_apart(shell):
    start(shell, 2, "sleep(600)")
    for path in shell.folder.glob("up*"):
        path.unlink()
    start(shell, 3, "sleep(600)")
    jobs = shell.json("top", "--job", shell.folder, "--interval", "100ms")["jobs"]
    assert sorted(len(job["ranks"]) for job in jobs) == [2, 3]


def test_no_id_means_all_jobs(shell, network):
    """In a network namespace of its own, so that it does not watch the jobs of other tests."""
    body = 'Path(f"up{os.getpid()}").touch()\nwhile not Path("end").exists(): sleep(0.05)'
    program = shlex.join(shell.program(body))
    done = network(
        f"""
        for id in first second; do TUTTI_JOB_ID=$id tutti run -n 2 {program} & done
        until [ "$(ls up* 2>/dev/null | wc -l)" = 4 ]; do sleep 0.1; done
        tutti top --interval 100ms --json
        touch end; wait
        """
    )
    assert sorted(job["job_id"] for job in json.loads(done.stdout)["jobs"]) == ["first", "second"]


def test_of_many_teams_the_busy_one_is_shown(shell):
    teams = 'teams = [split(0, b"team %d" % i) for i in range(300)]\n'
    start(shell, 2, "while True: sleep(0.01); barrier(teams[-1])", teams)
    job = settled(shell, "running", "running")
    assert job["lacks_teams"] and len(job["teams"]) == 256
    assert job["teams"][0]["name"] == "team 299" and job["teams"][0]["calls_per_second"] > 0


# ---- Users' text ----


@pytest.fixture
def odd_job(shell):
    job_id = os.fsdecode(ODD_TEXT) + str(shell.folder)
    body = f"sleep(600) if rank else allreduce(1, team, label={ODD_TEXT!r})"
    start(shell, 2, body, f"team = split(0, {ODD_TEXT!r})\n", JOB_ID=job_id)
    command = "top", "--job", job_id, "--interval", "200ms"
    assert any(states(*shell.json(*command)["jobs"]) == ["waiting", "outside"] for _ in range(20))
    return command


def test_odd_text_stays_text_in_json_and_in_the_table(shell, odd_job):
    (job,) = shell.json(*odd_job)["jobs"]
    call = by_rank(job, "call")[0]
    assert job["job_id"].startswith(AS_UTF8) and call["label"] == call["team"] == AS_UTF8
    table = shell.tutti(*odd_job, "--count", 1).stdout
    assert table.count('a "quoted" \\ ?[2J \ufffd?} 1?') == 4 and "\x1b" not in table


def test_promtool_accepts_the_metrics_and_reads_odd_text_back(shell, odd_job, peer):
    metrics = shell.tutti(*odd_job, "--prometheus").stdout
    check = subprocess.run(
        [peer("prometheus/usr/bin/promtool"), "check", "metrics"],
        input=metrics.encode(),
        capture_output=True,
        check=False,
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, b"")
    escaped = AS_UTF8.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    samples = [line for line in metrics.split("\n") if line.startswith("tutti_")]
    (call,) = (line for line in samples if line.startswith("tutti_rank_call_seconds"))
    assert f'team="{escaped}",call="allreduce(1 x float32, sum)",label="{escaped}"' in call
    delays = re.findall(r'^tutti_rank_delays_ratio.*rank="(\d)".* (\S+)$', metrics, re.MULTILINE)
    assert {rank: float(value) for rank, value in delays} == pytest.approx(
        {"0": 0, "1": 1}, abs=0.01
    )
    assert len({line.rsplit(" ", 1)[0] for line in samples}) == len(samples)


# ---- The terminal ----


@pytest.mark.parametrize(("height", "rest"), [(16, rb"and \d+ more ranks"), (6, rb"the rest")])
def test_a_terminal_is_refreshed_within_its_height_until_the_job_ends(shell, height, rest):
    start(shell, 12, 'while not Path("end").exists(): sleep(0.05)')
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", height, 48, 0, 0))
    command = "tutti", "top", "--job", shell.folder, "--interval", "100ms"
    top = subprocess.Popen(command, env=shell.environment, stdout=terminal, start_new_session=True)
    shell.started.append(top)
    shown = b""
    while b"has ended" not in shown:
        assert select.select([screen], [], [], 60)[0], shown
        shown += os.read(screen, 65536)
        if shown.count(b"\x1b[H") >= 3:
            (shell.folder / "end").touch()
    assert top.wait() == 0
    frame = shown.split(b"\x1b[H")[1]
    assert frame.count(b"\n") < height and re.search(rest, frame)
    assert max(map(len, re.sub(rb"\x1b\[\??\d*\w", b"", frame).splitlines())) == 48
    os.close(screen)
    os.close(terminal)


def test_a_job_that_starts_while_watched_has_no_verdict_until_it_is_measured(shell):
    start(shell, 1, "sleep(600)")
    top = shell.start("tutti", "top", "--job", shell.folder, "--interval", "200ms")
    assert "1 rank and 1 team, over the last" in top.stdout.readline()
    (shell.folder / "up0").unlink()
    start(shell, 2, "sleep(600)")
    assert "over the last" not in next(line for line in top.stdout if ": 2 ranks" in line)
    assert top.stdout.readline() == "The figures follow after the next interval.\n"


def test_a_pipe_gets_every_row_of_each_snapshot(shell):
    start(shell, 3, SLOW_RANK_2)
    table = shell.tutti("top", "--job", shell.folder, "--count", 2).stdout
    assert table.count("Rank 2 keeps the others waiting") == 2 and "\x1b" not in table
    assert len(re.findall(r'^ +\d .* shm .*allreduce\(256 .*"loss" on world$', table, re.M)) == 6


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--job", "no such job"], 1, 'no job "no such job" of yours'),
        (["--job", ""], 2, "not an empty text"),
        (["7"], 2, "a job is named with --job"),
        (["--interval", "1ms"], 2, "from 100ms to 1h"),
        (["--interval", "soon"], 2, "--interval takes a time"),
        (["--json", "--prometheus"], 2, "not both"),
        (["--json", "--count", "2"], 2, "one snapshot"),
    ],
)
def test_bad_input_is_named(shell, arguments, status, words):
    assert words in shell.tutti("top", *arguments, status=status).stderr


# ---- The job's side ----


def socket_of(pid):
    inodes = {link.resolve().name for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = map(str.split, Path("/proc/net/unix").read_text(errors="replace").splitlines())
    return next(r[-1] for r in rows if f"socket:[{r[6]}]" in inodes and "tutti/dump" in r[-1])


def connect_as_watcher(name):
    watcher = socket.socket(socket.AF_UNIX)
    watcher.bind(b"\0" + os.urandom(8).hex().encode())
    watcher.connect("\0" + name[1:])
    return watcher


def survey_of(pid, meanwhile=lambda: None):
    with connect_as_watcher(socket_of(pid)) as watcher, watcher.makefile("rb") as reply:
        assert reply.read(12) == b"tutti-top 1\0"
        meanwhile()
        return json.loads(reply.read()[8:])


def test_a_rank_that_is_lost_during_a_survey_is_still_known_as_a_member(shell):
    pids = start(shell, 2, "sleep(600)")
    os.kill(pids[1], signal.SIGSTOP)
    survey = survey_of(pids[0], lambda: time.sleep(0.1) or os.kill(pids[1], signal.SIGKILL))
    assert [team["missing"] for team in survey["reports"][0]["teams"]] == [[1]]


def totals(pid):
    """For each rank and team, the meter's readings as the command gets them."""
    survey = survey_of(pid)
    fields = "collectives", "collective_bytes", "sends", "receives", "timed"
    return {
        (report["rank"], team["name"]): [team[field] for field in fields]
        for report in survey["reports"]
        for team in report["teams"]
    }


CALLS_WHEN_TOLD = """
for round in range(2):
    while not Path(f"go{round}").exists(): sleep(0.01)
    for _ in range(3000): allreduce(4, pair)
    for _ in range(7): allreduce(1000, blocking=False)
    for _ in range(5): send(1) if rank == 0 else recv(0)
    Path(f"done{round}-{rank}").touch()
sleep(600)
"""


def make_calls(shell, round_):
    (shell.folder / f"go{round_}").touch()
    shell.await_files(f"done{round_}-*", 2)


@pytest.mark.parametrize("recorder_size", [2000, 0])
def test_calls_are_counted_exactly_and_only_once_somebody_watches(shell, recorder_size):
    pair = 'pair = split(0, b"pair")\n'
    pid, _ = start(shell, 2, CALLS_WHEN_TOLD, pair, RECORDER_SIZE=recorder_size)
    make_calls(shell, 0)
    assert list(totals(pid).values()) == [[0] * 5] * 4
    make_calls(shell, 1)
    timed = 1 if recorder_size else 0
    assert totals(pid) == {
        (0, "pair"): [3000, 48000, 0, 0, 3000 * timed],
        (1, "pair"): [3000, 48000, 0, 0, 3000 * timed],
        (0, "world"): [7, 28000, 5, 0, 12 * timed],
        (1, "world"): [7, 28000, 0, 5, 12 * timed],
    }


def test_the_meter_stops_after_the_last_watcher_and_not_during_a_long_interval(shell):
    pid, _ = start(shell, 2, CALLS_WHEN_TOLD, 'pair = split(0, b"pair")\n', JOB_ID="unwatched")
    totals(pid)
    for path in shell.folder.glob("up*"):
        path.unlink()
    start(shell, 2, "while True: sleep(0.01); barrier()")
    (job,) = shell.json("top", "--job", shell.folder, "--interval", "12s")["jobs"]
    assert job["seconds"] > 11 and job["teams"][0]["calls_per_second"] > 0
    make_calls(shell, 0)
    assert list(totals(pid).values()) == [[0] * 5] * 4


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_is_told_nothing(shell):
    name = socket_of(start(shell, 2, "sleep(600)")[0])
    with connect_as_watcher(name) as own:
        assert own.recv(100).startswith(b"tutti-top")
    os.seteuid(65534)
    try:
        other = connect_as_watcher(name)
    finally:
        os.seteuid(0)
    with other:
        assert other.recv(100) == b""


def test_watchers_that_never_read_hold_up_neither_the_job_nor_another(shell):
    teams = 'teams = [split(0, b"x" * 255) for i in range(250)]\n'
    pids = start(shell, 4, "while True: sleep(0.01); barrier()", teams)
    idle = [connect_as_watcher(socket_of(pids[0])) for _ in range(12)]
    assert len(settled(shell, *["running"] * 4)["teams"]) == 251
    for watcher in idle:
        watcher.close()
