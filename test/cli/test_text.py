"""Job ids, labels, names and paths are taken as they are."""

import json
import os
import pickle
import re

import pytest

ODD_IDS = [
    b"'tis the run",
    b'"big" model',
    b'"quoted"',
    b"quoted",
    b" quoted ",
    b"two\nlines\r",
    b"../a/b",
    b"../a_b",
    b"%s%n 100%",
    b"--json",
    b"a=b # $(c) `d` \\",
    "deneme ç 実験".encode(),
    b"caf\xe9",
    b"caf\xe8",
    b"x" * 1023 + b"a",
    b"x" * 1023 + b"b",
]
SCHEDULERS = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "TORCHELASTIC_RUN_ID"]
ONLY_SHM = {"TEAM_LIBS": "shm"}  # which starts fastest


def in_json(text):
    return text.decode(errors="replace")


def test_each_of_many_running_jobs_is_found_by_its_own_id(shell):
    named = [(b"TUTTI_JOB_ID", job_id) for job_id in ODD_IDS]
    named += [(name.encode(), f" '{name}[7]".encode() + b"y" * 200) for name in SCHEDULERS]
    body = f"""
        import ctypes
        for name, job_id in {named!r}:
            os.environb[name] = job_id
            assert lib.tutti_init(None, ctypes.byref(ctypes.c_void_p())) == 0, job_id
            del os.environb[name]
        Path("up").touch()
        sleep(600)
    """
    places = {"EVENT_LOG": "events", "DUMP_DIR": "dumps", "TRACE_DIR": "traces"}
    shell.start(*shell.program(body), **places, **ONLY_SHM)
    shell.await_files("up", 1)
    for _, job_id in named:
        (job,) = shell.json("diagnose", "--job", os.fsdecode(job_id))["jobs"]
        assert job["job_id"] == in_json(job_id)
    assert len(shell.json("diagnose", "dumps")["jobs"]) == len(named)
    assert len(list(shell.folder.glob("traces/*"))) == len(named) + 1
    lines = (shell.folder / "events").read_bytes().splitlines()
    assert {json.loads(line)["job_id"] for line in lines} > {in_json(one) for _, one in named}
    assert "no job" in shell.tutti("diagnose", "--job", "x" * 1023, status=1).stderr


def test_a_newcomer_gets_the_whole_id(shell):
    body = """
        import ctypes, subprocess, sys
        if "TUTTI_TICKET" not in os.environ:
            ticket, grown = ctypes.create_string_buffer(4096), ctypes.c_void_p()
            assert lib.tutti_ticket_create(world, ticket) == 0
            variables = os.environ | {"TUTTI_TICKET": ticket.value.decode(), "TUTTI_JOB_ID": ""}
            newcomer = subprocess.Popen(sys.orig_argv, env=variables)
            assert lib.tutti_team_grow(world, 1, 1, ctypes.byref(grown), None) == 0
            barrier(grown)
            assert newcomer.wait() == 0
        else:
            barrier()
            dump()
    """
    job_id = "'" + "x" * 1022 + " "
    shell.run(*shell.program(body), JOB_ID=job_id, DUMP_DIR="dumps", **ONLY_SHM)
    (path,) = shell.folder.glob("dumps/*rank1.json")
    assert json.loads(path.read_text())["job_id"] == job_id


@pytest.mark.parametrize("name", ["TUTTI_JOB_ID", *SCHEDULERS])
def test_an_id_past_the_limit_is_refused(shell, name):
    said = shell.tutti("perf", "barrier", env={name: "x" * 1025}, status=1).stderr
    assert name in said and "has 1025 bytes, and is limited to 1024" in said


def test_diagnose_names_the_limit_of_an_id(shell):
    assert "limited to 1024" in shell.tutti("diagnose", "--job", "x" * 1025, status=1).stderr


def test_labels_and_names_are_whole_up_to_the_limit_and_then_visibly_cut(shell):
    whole = [*ODD_IDS[:-2], *(b"x" * length for length in (46, 47, 48, 49, 254, 255, 1))]
    expected = {label: in_json(label) for label in whole}
    expected[b"y" * 256] = expected[b"y" * 5000] = "y" * 252 + "..."
    for shift in range(4):
        kept = "z" * shift + "🎻" * ((252 - shift) // 4)
        expected[(kept + "🎻" * 9).encode()] = kept + "..."
    body = f"""
        for label in {list(expected)!r}:
            allreduce(team=split(0, label), label=label, blocking=len(label) % 2)
        dump()
    """
    shell.run(*shell.program(body), DUMP_DIR="dumps", **ONLY_SHM)
    pairs = [(text, text) for text in expected.values()]
    dump = json.loads(next(shell.folder.glob("dumps/*")).read_text())
    calls = [entry for entry in dump["entries"] if entry["collective"] == "allreduce"]
    assert [(one["label"], dump["pg_config"][one["team"]]["name"]) for one in calls] == pairs
    shell.tutti("diagnose", "dumps", "--export-torch", "torch")
    groups = pickle.loads((shell.folder / "torch/trace_0").read_bytes())["pg_config"]
    assert {name[:-7] for name in groups} == {"world", *expected.values()}


def test_a_reused_record_shows_its_own_label_and_so_does_the_trace(shell):
    labels = ["a" * 200, "b" * 100, "short", "", "c" * 48, "d" * 47]
    body = f"for label in {labels!r}: allreduce(label=label.encode())\ndump()"
    places = {"DUMP_DIR": "dumps", "TRACE_DIR": "traces"}
    shell.run(*shell.program(body), RECORDER_SIZE=4, **places, **ONLY_SHM)
    dump = json.loads(next(shell.folder.glob("dumps/*")).read_text())
    assert [entry["label"] for entry in dump["entries"]] == labels[-4:]
    events = json.loads(next(shell.folder.glob("traces/*")).read_text())
    assert [one["args"]["label"] for one in events if one["ph"] == "B"] == labels


def test_an_error_and_the_diagnosis_have_the_whole_label(shell):
    body = "allreduce(1 + rank, split(0, b't' * 255), label=b'\\x1b\\xc2\\x9b' + b'l' * 252)"
    said = shell.job(2, body, DUMP_DIR="dumps", status=1, **ONLY_SHM).stderr
    assert re.search(r'l{252}" on rank .: team "t{255}" failed.*on that folder', said)
    assert f'"???{"l" * 252}"' in shell.tutti("diagnose", "dumps", status=1).stdout


def test_teams_pair_up_by_labels_that_differ_past_the_limit(shell):
    body = """
        import ctypes
        from rank import how, must
        teams, requests = [{end: ctypes.c_void_p() for end in (b"a", b"b")} for _ in range(2)]
        for end in sorted(teams, reverse=rank):
            call = how(b"x" * 300 + end, ctypes.addressof(requests[end]))
            members = (ctypes.c_int * 2)(0, 1)
            must(lib.tutti_team_create(world, members, 2, ctypes.byref(teams[end]), call))
        for request in requests.values():
            must(lib.tutti_wait(request))
        for team in teams.values():
            barrier(team)
    """
    shell.job(2, body, TIMEOUT="20s", **ONLY_SHM)


@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("HOST_ID", ' "a" ', ' "a" '),
        ("GPU_ID", "'a", "'a"),
        ("DUMP_DIR", "'tis here", "'tis here"),
        ("TRACE_DIR", '"big" model', '"big" model'),
        ("EVENT_LOG", '"events"\r', "events"),
        ("DUMP_DIR", "'exists' ", "'exists' "),
        ("TIMEOUT", ' "5s" ', "5s"),
    ],
)
def test_the_environment_is_unwrapped_only_where_that_loses_nothing(shell, name, given, taken):
    (shell.folder / "'exists' ").mkdir()
    settings = shell.json("info", "--settings", **{name: given})
    assert [one["value"] for one in settings if one["name"] == name] == [taken]
