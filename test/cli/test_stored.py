"""Files that users stored with earlier releases still open, whole. Never change one in test/data."""

import json

import pytest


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
