import json
import shlex
import time

import pytest

ODD_TEXT = b'a "quoted" \\ \x1b[2J \xff\n'

# Making a team is its first call.
# Rank 0 is the odd one out, so that comparing with the first file would blame the others.
OUT_OF_STEP = """
    team = split(0, b"model")
    for step in range(3):
        allreduce(8, team)
    sleep(0.3 if rank == 0 else 0)
    allreduce(2560 if rank == 0 else 5120, team, label=b"loss")
"""


def findings(shell, *arguments, status=1):
    (job,) = shell.json("diagnose", *arguments, status=status)["jobs"]
    return [(one["kind"], one["team"], one["sequence"], one["ranks"]) for one in job["findings"]]


@pytest.fixture
def dumps(shell):
    """Rank 0 is late on purpose, but a loaded machine may still start it before another."""
    for _ in range(20):
        for old in shell.folder.glob("dumps/*"):
            old.unlink()
        shell.job(3, OUT_OF_STEP, DUMP_DIR="dumps", status=1)
        found = shell.await_files("dumps/*.json", 3)
        if all('"loss"' in path.read_text() for path in found):
            break
    return found


def test_the_minority_is_named_with_team_and_call(shell, dumps):
    assert findings(shell, "dumps") == findings(shell, *dumps) == [("mismatch", "model", 5, [0])]
    words = shell.tutti("diagnose", "dumps", status=1).stdout
    assert 'ranks 1-2: allreduce(5120 x float32, sum) "loss"' in words
    assert "In the minority: rank 0" in words and "that far" not in words


def test_a_rank_that_was_behind_is_listed_but_not_blamed(shell):
    body = """
        barrier()
        while rank == 1 and not list(Path("dumps").glob("*rank1.json")): sleep(0.05)
        allreduce(8 + rank)
    """
    shell.job(3, body, DUMP_DIR="dumps", status=1)
    assert findings(shell, "dumps") == [("mismatch", "world", 2, [0, 2])]
    assert "rank 1: had not got that far" in shell.tutti("diagnose", "dumps", status=1).stdout


def test_missing_cut_off_and_newer_dumps_are_coped_with(shell, dumps):
    whole = dumps[1].read_text()
    dumps[1].write_text(whole.replace('"1.2"', '"1.7", "added": {"a": [1.5e3, null]}', 1))
    assert findings(shell, "dumps") == [("mismatch", "model", 5, [0])]
    dumps[1].write_text(whole.replace('"1.2"', '"2.0"', 1))
    report = shell.json("diagnose", "dumps", status=1)
    assert report["jobs"][0]["no_dump"] == [1] and "newer" in report["notes"][0]
    for length in range(0, len(whole) - 2, 37):
        dumps[1].write_text(whole[:length])
        report = shell.json("diagnose", "dumps", status=1)
        assert report["jobs"][0]["findings"][0]["kind"] == "mismatch"
        assert dumps[1].name in report["notes"][0]
    dumps[1].unlink()
    assert "no dump from rank 1" in shell.tutti("diagnose", "dumps", status=1).stdout


@pytest.mark.parametrize("text", ["", "{}", "[" * 100000, "\0\1\2"], ids=len)
def test_a_file_that_is_no_dump_is_named(shell, text):
    (shell.folder / "other.json").write_text(text)
    assert "other.json was skipped" in shell.tutti("diagnose", "other.json", status=1).stdout


def start_stuck_job(shell, ranks, body):
    """Its id is the name of the test's folder."""
    prologue = 'other = split(0, b"other"); barrier(); Path(f"up{rank}").touch()\n'
    shell.start(
        "tutti", "run", "-n", ranks, *shell.program(prologue + body), JOB_ID=shell.folder.name
    )
    shell.await_files("up*", ranks)
    time.sleep(1.5)


def stuck_job(shell, ranks, body):
    start_stuck_job(shell, ranks, body)
    return findings(shell, "--job", shell.folder.name)


def test_a_running_job_tells_whom_it_waits_for(shell):
    assert stuck_job(shell, 3, "sleep(600) if rank == 2 else barrier(other)") == [
        ("waiting", "other", 2, [2])
    ]


@pytest.mark.parametrize("body", ["barrier(other if rank else world)", "recv(1 - rank)"])
def test_a_running_job_shows_its_cycle(shell, body):
    assert stuck_job(shell, 2, body)[-1] == ("cycle", "", 0, [0, 1])


def test_a_running_job_tells_whom_an_agreement_waits_for(shell):
    agree = "lib.tutti_team_agree(world, ctypes.byref(ctypes.c_int(1)), None)"
    body = f"import ctypes\nsleep(600) if rank == 1 else {agree}"
    assert stuck_job(shell, 3, body) == [("waiting", "world", 0, [1])]


SHOWS_STACK = r"""
show_stack(b"train.py:%d: load\nmain.py:9: \x1b[2J\xff\n\nthread 5:\nother.py:1: run\n" % rank)
barrier()
Path(f"up{rank}").touch()
sleep(600) if rank == 2 else barrier()
"""
MAIN_THREAD = "train.py:2: load\nmain.py:9: ?[2J?"
IN_WORDS = "\n    now at train.py:2: load\n      from main.py:9: ?[2J?\n"


def test_a_running_job_shows_the_present_stack_of_the_rank_outside_tutti(shell):
    shell.start("tutti", "run", "-n", 3, *shell.program(SHOWS_STACK), JOB_ID=shell.folder.name)
    shell.await_files("up*", 3)
    time.sleep(1.5)
    (job,) = shell.json("diagnose", "--job", shell.folder.name, status=1)["jobs"]
    assert [one["present_stacks"] for one in job["findings"]] == [
        [{"rank": 2, "stack": MAIN_THREAD + "\n\nthread 5:\nother.py:1: run\n"}]
    ]
    words = shell.tutti("diagnose", "--job", shell.folder.name, status=1).stdout
    assert "is outside Tutti; its last call was barrier #1" in words and words.endswith(IN_WORDS)


def test_the_present_stack_comes_from_another_host_without_its_dump(shell, network):
    done = network(f"""
        export TUTTI_SIZE=3 TUTTI_ROOT=h0:7700 TUTTI_JOB_KEY=key TUTTI_JOB_ID=far
        for rank in 0 1 2; do
            TUTTI_RANK=$rank ip netns exec h$rank {shlex.join(shell.program(SHOWS_STACK))} &
        done
        trap 'kill $(jobs -p)' EXIT
        until [ -e up0 -a -e up1 -a -e up2 ]; do sleep 0.02; done
        sleep 1.5
        ip netns exec h0 tutti diagnose --job far --json >report || true
        ip netns exec h0 tutti diagnose --job far || true
    """)
    (job,) = json.loads((shell.folder / "report").read_text())["jobs"]
    assert job["no_dump"] == [1, 2]
    assert [(one["kind"], one["ranks"], one["present_stacks"]) for one in job["findings"]] == [
        ("waiting", [1, 2], []),
        ("outside", [2], [{"rank": 2, "stack": MAIN_THREAD}]),
    ]
    assert done.stdout.endswith("is outside Tutti:" + IN_WORDS)


def test_an_unknown_job_is_named(shell):
    assert '"absent"' in shell.tutti("diagnose", "--job", "absent", status=1).stderr


def test_a_dead_rank_is_named_from_the_others_dumps(shell):
    shell.job(
        3, "barrier()\nif rank == 1: sleep(0.3); os._exit(5)\nbarrier()", DUMP_DIR="dumps", status=5
    )
    assert [(one[0], one[3]) for one in findings(shell, "dumps")] == [("peer_lost", [1])]


def test_without_a_failure_the_late_rank_is_named(shell):
    shell.job(
        3, "for _ in range(20): sleep(0.02 * (rank == 1)); allreduce()\ndump()", DUMP_DIR="dumps"
    )
    assert findings(shell, "dumps", status=0) == [("straggler", "", 0, [1])]


def test_a_dump_holds_the_last_calls_and_their_teams(shell):
    body = f"""
        half = split(rank % 2, b"half")
        for _ in range(9): barrier()
        allreduce(100, half, label={ODD_TEXT!r})
        dump()
    """
    shell.job(4, body, DUMP_DIR="dumps", RECORDER_SIZE=4, JOB_ID="../a job")
    dump = json.loads(shell.await_files("dumps/*rank3.json", 1)[0].read_text())
    assert (dump["format"], dump["version"], dump["job_id"]) == ("tutti-dump", "1.2", "../a job")
    assert [entry["collective"] for entry in dump["entries"]] == ["barrier"] * 3 + ["allreduce"]
    last = dump["entries"][-1]
    team = dump["pg_config"][last["team"]]
    assert (team["name"], team["ranks"]) == ("half", [1, 3])
    assert (last["sequence"], last["src_bytes"], last["state"]) == (2, 400, "completed")
    assert last["label"] == ODD_TEXT.decode(errors="replace") and last["algorithm"].startswith(
        "shm/"
    )
    assert dump["time_ns"] - 60e9 < last["posted_ns"] <= last["ended_ns"] <= dump["time_ns"]


def test_a_recorder_of_size_zero_writes_no_dump(shell):
    shell.job(2, "allreduce(1 + rank)", DUMP_DIR="dumps", RECORDER_SIZE=0, status=1)
    assert not list(shell.folder.glob("dumps/*"))


def test_jobs_share_an_event_log_and_an_incident_has_one_id(shell):
    for job_id in ("first", 'sec"ond'):
        shell.job(3, OUT_OF_STEP, EVENT_LOG="events", JOB_ID=job_id, status=1)
    lines = [json.loads(line) for line in (shell.folder / "events").read_text().splitlines()]
    assert all(line.keys() >= {"time", "host", "pid", "team", "sequence"} for line in lines)
    assert sorted((line["job_id"], line["event"], line["rank"]) for line in lines) == [
        (job_id, event, rank)
        for job_id in ("first", 'sec"ond')
        for event in ("init", "mismatch", "team_created")
        for rank in range(3)
    ]
    incidents = {(line["job_id"], line["incident"]) for line in lines if "incident" in line}
    assert len(incidents) == len({incident for _, incident in incidents}) == 2


def test_a_trace_has_a_track_for_each_rank(shell):
    body = f"allreduce(label={ODD_TEXT!r}); allreduce(blocking=False); barrier()"
    shell.job(3, body, TRACE_DIR="traces")
    (path,) = shell.folder.glob("traces/*")
    events = json.loads(path.read_text())
    tracks = {one["pid"]: one["args"]["name"] for one in events if one["name"] == "process_name"}
    assert sorted(tracks.values()) == ["rank 0", "rank 1", "rank 2"]
    for pid in tracks:
        slices = [one for one in events if one["pid"] == pid and one["ph"] != "M"]
        assert "".join(one["ph"] for one in slices) == "BEbeBE"
        assert [one["ts"] for one in slices] == sorted(one["ts"] for one in slices)
        assert slices[0]["args"]["label"] == ODD_TEXT.decode(errors="replace")
