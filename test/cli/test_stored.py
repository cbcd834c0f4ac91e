"""Files that users stored with earlier releases still open, whole. Never change one in test/data."""

import json

import pytest

RELEASE = "release-0.1.0"


@pytest.fixture
def stored(source):
    return source / "test/data"


def test_dumps_of_version_1_0(shell, stored):
    report = shell.json("diagnose", stored / "dumps-1.0", status=1)
    (finding,) = report["jobs"][0]["findings"]
    assert (finding["kind"], finding["sequence"], report["notes"]) == ("mismatch", 4, [])
    assert 'rank 2: allreduce(2 x float32, sum) "metrics"' in finding["text"]


def test_dumps_of_version_1_1(shell, stored):
    (finding,) = shell.json("diagnose", stored / "dumps-1.1", status=1)["jobs"][0]["findings"]
    assert 'in tutti_team_agree on team "world", rank 0 waited for rank 1' in finding["text"]


def test_dumps_of_version_1_2(shell, stored):
    def stacks(path):
        (job,) = shell.json("diagnose", path, status=1)["jobs"]
        return [(one["kind"], shown) for one in job["findings"] for shown in one["present_stacks"]]

    ((kind, whole),) = stacks(stored / "dumps-1.2")
    assert (kind, whole["rank"]) == ("waiting", 1) and "\n\nthread " in whole["stack"]
    ((kind, sent),) = stacks(stored / "dumps-1.2/rank0.json")
    assert (kind, sent["rank"]) == ("outside", 1) and whole["stack"].startswith(sent["stack"])
    assert ": next_batch (in threading.py:" in sent["stack"]


def test_a_result_of_version_1_0(shell, stored):
    result = stored / "result-1.0.json"
    assert shell.json("perf", "--compare", result, result)["sizes"] == 3


def test_a_result_of_version_1_1_compares_with_one_of_1_0(shell, stored):
    results = stored / "result-1.0.json", stored / "result-1.1.json"
    assert shell.json("perf", "--compare", results[1], results[1])["sizes"] == 3
    for old, new in (results, results[::-1]):
        report = shell.json("perf", "--compare", old, new, status=None)
        assert report["sizes"] == 3 and "carriers" not in str(report)


def test_a_result_of_version_1_2_compares_with_earlier_ones(shell, stored):
    for old in ("result-1.0.json", "result-1.1.json"):
        report = shell.json(
            "perf", "--compare", stored / old, stored / "result-1.2.json", status=None
        )
        texts = [one["text"] for one in report["findings"]]
        assert 'compression was "none" and is "int8"' in texts and "order was" not in str(texts)


def test_new_results_have_every_field_of_the_stored_ones(shell, stored):
    def fields(result):
        parts = [result, *result["results"]]
        return {(key, type(value)) for part in parts for key, value in part.items()}

    options = "-n", 2, "--hosts", 2, "-e", 8, "-i", 1, "--compression", "int8"
    new = fields(shell.json("perf", "allreduce", *options))
    for path in stored.glob("result-*.json"):
        assert fields(json.loads(path.read_text())) <= new


def test_a_tuning_file_with_a_link(shell, stored):
    tuned = stored / "settings-1.0-link.conf"
    link = shell.json("info", "--scores", "-n", 2, "--hosts", 2, CONFIG_FILE=tuned)["link"]
    assert (link["latency_us"], link["bytes_per_second"], link["capacity"]) == (5.17, 1.14e9, 2)


def test_settings_of_version_1_0(shell, stored):
    done = shell.tutti("info", "--scores", "-n", 2, CONFIG_FILE=stored / "settings-1.0.conf")
    assert "rule 1 of TUTTI_TUNE" in done.stdout and done.stderr == ""


def test_new_events_have_every_field_of_version_1(shell, stored):
    def fields(path):
        lines = map(json.loads, path.read_text().splitlines())
        return {(line["event"], key, type(value)) for line in lines for key, value in line.items()}

    shell.job(2, "allreduce(1 + rank)", EVENT_LOG="events", status=None)
    assert fields(stored / "events-1.jsonl") <= fields(shell.folder / "events")
    # The program that wrote the stored log, which has each kind of failure and a shrink.
    program = shell.compile("test/project/release_program.c", "program", "-D_GNU_SOURCE")
    shell.tutti("run", "-n", 3, program, EVENT_LOG="more")
    assert fields(stored / RELEASE / "events.jsonl") <= fields(shell.folder / "more")


def test_new_dumps_have_every_field_of_version_1_0(shell, stored):
    def fields(paths):
        found = set()
        for dump in (json.loads(path.read_text()) for path in paths):
            parts = {"dump": [dump], "team": dump["pg_config"].values(), "entry": dump["entries"]}
            for kind, items in parts.items():
                found |= {(kind, key, type(value)) for one in items for key, value in one.items()}
        return found

    body = """
        (send, recv)[rank](1 - rank)
        allreduce(1 + rank, label=b"loss")
    """
    shell.job(2, body, DUMP_DIR="dumps", status=1)
    old = [*stored.glob("dumps-1.0/*"), *stored.glob(f"{RELEASE}/dumps-*/*")]
    assert len(old) == 11 and fields(old) - fields(shell.folder.glob("dumps/*")) == set()


@pytest.mark.parametrize(
    ("folder", "status", "kind", "ranks", "words"),
    [
        ("dumps-timeout", 1, "waiting", [2], '#3 "gradients" on team "workers", ranks 0-1'),
        ("dumps-lost", 1, "peer_lost", [1], "rank 1 (host vm, pid 2909) was lost"),
        ("dumps-straggler", 0, "straggler", [1], "12 of 12 calls, on average 100 ms"),
    ],
)
def test_dumps_of_release_0_1_0_give_its_findings(
    shell, stored, folder, status, kind, ranks, words
):
    path = stored / RELEASE / folder
    report = shell.json("diagnose", path, "--export-torch", "exported", status=status)
    (finding,) = report["jobs"][0]["findings"]
    assert (finding["kind"], finding["ranks"], report["notes"]) == (kind, ranks, [])
    assert words in finding["text"] and (shell.folder / "exported/trace_0").exists()


def test_a_new_trace_has_every_kind_of_event_of_release_0_1_0(shell, stored):
    def fields(path):
        return {
            (event["name"], event["ph"], key, type(value))
            for event in json.loads(path.read_text())
            for key, value in (event | event["args"]).items()
        }

    shell.job(2, 'allreduce(label=b"loss"); allreduce(blocking=False)', TRACE_DIR="traces")
    (new,) = shell.folder.glob("traces/*.trace.json")
    old = fields(stored / RELEASE / "trace.json")
    assert {phase for _, phase, _, _ in old} == set("MBEbe") and old <= fields(new)
