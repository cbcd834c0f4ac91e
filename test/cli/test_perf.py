import json
import os
import platform
import re
import shutil

import pytest

COLLECTIVES = """barrier broadcast allreduce reduce scan exscan reduce_scatter allgather alltoall
    gather scatter reduce_scatterv allgatherv alltoallv gatherv scatterv sendrecv""".split()  # noqa: SIM905
BRIEF = ("-b", 96, "-e", "384K", "-f", 64, "-i", 2)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_collective_is_timed_and_checked(shell, collective):
    variants = [(), ("--memory", "shared", "-d", "bfloat16", "-o", "avg", "-r", 2)]
    for options in variants + ([] if collective == "sendrecv" else [("--in-place",)]):
        result = shell.json("perf", collective, "-n", 3, *BRIEF, *options)
        rows = result["results"]
        assert (result["collective"], result["wrong"]) == (collective, 0)
        assert [row["bytes"] for row in rows] in ([0], [96, 6144, 393216])
        assert all(0 < row["time_us"] <= row["p99_us"] for row in rows)
        assert all(row["algorithm"].startswith("shm/") for row in rows)


def test_the_table_has_the_columns_of_nccl_tests(shell):
    lines = shell.tutti("perf", "allreduce", "-n", 4, "-b", "1M", "-e", "1M").stdout.splitlines()
    head = next(line for line in lines if "algbw" in line).split()[1:]
    row = dict(zip(head, next(line for line in lines if line[0] != "#").split(), strict=True))
    assert (row["size"], row["count"], row["#wrong"]) == ("1048576", "262144", "0")
    assert float(row["algbw"]) == pytest.approx(1048.576 / float(row["time"]), abs=0.011)
    assert float(row["busbw"]) == pytest.approx(1.5 * float(row["algbw"]), abs=0.02)


def test_the_transport_is_named_and_one_calls_copies_are_counted(shell):
    options = "perf", "broadcast", "-n", 2, "-b", "1M", "-e", "1M", "-i", 3, "--rounds", 2
    across = shell.json(*options, "--hosts", 2)
    (row,) = across["results"]
    assert across["transport"]["carriers"] == "tcp/lo" and across["link"]["capacity"] == 1
    # Bytes that arrive before their receive is posted are copied twice.
    assert row["read_bytes"] == 0 and row["copied_bytes"] in range(1 << 20, 1 + (2 << 20))
    lines = shell.tutti(*options, "--hosts", 2).stdout.splitlines()
    head = next(line for line in lines if "algbw" in line).split()[1:]
    cells = dict(zip(head, next(line for line in lines if line[0] != "#").split(), strict=True))
    assert "# Transport: ucx over tcp/lo" in lines
    assert cells["read"] == "0" and int(cells["copied"]) >= 1 << 20

    within = shell.json(*options)
    assert within["transport"]["library"] == "shm"
    assert (within["results"][0]["copied_bytes"], within["results"][0]["read_bytes"]) == (0, 0)


def test_wrong_elements_are_counted(shell):
    shell.compile("test/support/plugins/faulty.c", "tutti_faulty.so", "-shared", "-fPIC")
    result = shell.json(
        "perf", "broadcast", "-n", 2, "-b", 400, "-e", 400, PLUGIN_PATH=".", status=1
    )
    # Of the 100, some happen to hold the right value already.
    assert 50 <= result["wrong"] <= 100 and result["results"][0]["algorithm"] == "faulty/nothing"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("allredoce", "allredoce"),
        ("allreduce -b 1M -e 1K", "above"),
        ("allreduce -f 1", "-f"),
        ("allreduce -d float33", "bfloat16"),
        ("allreduce -o band", "no meaning"),
        ("broadcast -r 1", "--root"),
        ("allreduce -n 0", "-n"),
        ("allreduce --reproducible=ring", "serial, tree"),
        ("scan --reproducible=tree", "no tree order"),
        ("allreduce --compression zip", "mxfp8"),
        ("scan --compression int8", "reduce_scatter(v)"),
        ("fold --compression int8 -d float64", "float16"),
        ("reduce --compression int8 -o max", "scaled_sum"),
        ("fold --compression int8 --reproducible", "reproducible order"),
    ],
)
def test_wrong_usage_is_named(shell, arguments, named):
    assert named in shell.tutti("perf", *arguments.split(), status=2).stderr


def test_the_fold_is_set_beside_a_copy(shell):
    rows = shell.json("perf", "fold", "-e", "64K")["results"]
    assert [row["sources"] for row in rows if row["ratio"] > 0] == [2, 4, 8]


def test_the_tree_fold_is_set_beside_a_copy(shell):
    result = shell.json("perf", "fold", "-e", "64K", "--reproducible=tree")
    assert result["order"] == "tree" and all(row["ratio"] > 0 for row in result["results"])


@pytest.mark.parametrize("compression", ["bfloat16", "int8", "mxfp8"])
def test_encoding_and_decoding_are_each_set_beside_a_copy(shell, compression):
    for options in (("-e", "64K"), ("-e", 18, "-d", "float16", "-o", "scaled_sum")):
        result = shell.json("perf", "fold", "--compression", compression, *options)
        assert result["compression"] == compression
        assert [row["step"] for row in result["results"] if row["ratio"] > 0] == [
            "encode",
            "decode",
        ]


def test_cuda_memory_works_or_says_why_not(shell):
    cuda = next(lib for lib in shell.json("info")["team_libs"] if lib["name"] == "cuda")
    options = ("perf", "allreduce", "-n", 2, "-e", 8, "--memory", "cuda")
    done = shell.tutti(*options, status=0 if cuda["available"] else 1)
    assert "cuda/" in done.stdout if cuda["available"] else cuda["reason"] in done.stderr


def test_compare_tells_a_slowed_run_from_noise(shell):
    def save(name, result):
        (shell.folder / name).write_text(json.dumps(result))
        return name

    def findings(old, new, status):
        report = shell.json("perf", "--compare", save("old", old), save("new", new), status=status)
        return [(one["kind"], one["bytes"], one["text"]) for one in report["findings"]]

    def timed(result, *times):
        rows = zip(result["results"], times, strict=True)
        spread = [r | {"fastest_us": t * 0.9, "time_us": t, "slowest_us": t * 1.2} for r, t in rows]
        return result | {"results": spread}

    sweep = "perf", "allreduce", "-n", 2, "-e", 512, "-f", 8, "-i", 50
    first = shell.json(*sweep, JOB_KEY="a secret")
    second = shell.json(*sweep, "--in-place", TUNE="allreduce:shm/ring", env={"UCX_TLS": "tcp"})
    assert "a secret" not in str(first) and first["machine"]["cores"] == os.cpu_count()
    assert all(r["fastest_us"] <= r["time_us"] <= r["slowest_us"] for r in first["results"])
    assert findings(timed(first, 10, 20, 30), timed(first, 13, 15, 40), status=0) == []
    found = findings(timed(first, 10, 20, 30), timed(second, 10, 90, 30), status=1)
    assert [one[:2] for one in found] == [("differs", 0)] * 3 + [("slower", 64), ("dip", 64)]
    assert [one[2].split()[0] for one in found[:3]] == ["in_place", "TUTTI_TUNE", "UCX_TLS"]
    one_size = first | {"results": first["results"][:1] * 3}
    assert findings(timed(one_size, 10, 40, 20), timed(one_size, 10, 40, 20), status=0) == []
    found = findings(timed(one_size, 10, 40, 20), timed(one_size, 10, 90, 20), status=1)
    assert [one[:2] for one in found] == [("slower", 8)]
    for bad, words in (
        (first | {"version": "2.0"}, "version 1"),
        (first | {"results": []}, "no size in common"),
        (first | {"results": [{"bytes": 8}]}, "lacks its size or its times"),
        (first | {"results": first["results"] * 2000}, "more than 5000"),
        ([], "not a result"),
    ):
        assert words in shell.tutti("perf", "--compare", "old", save("bad", bad), status=2).stderr


# What they take with gcc 12 on x86-64, and a twentieth more.
@pytest.mark.parametrize(
    ("collective", "size", "budget"),
    [("barrier", 0, 730), ("allreduce", 8, 1120), ("broadcast", 8, 760), ("allgather", 8, 900)],
)
def test_a_small_call_stays_within_its_instructions(shell, collective, size, budget):
    if not shutil.which("valgrind") or platform.machine() != "x86_64":
        pytest.skip("the budgets are for valgrind on x86-64")
    program = shell.compile("test/cli/small_calls.c", "small_calls", "-O2")
    options = f"--toggle-collect=tutti_{collective}", "--callgrind-out-file=count.%p"
    process = shell.start("valgrind", "--tool=callgrind", *options, program, collective, size, 2000)
    shell.finish(process)
    total = re.search(r"summary: (\d+)", (shell.folder / f"count.{process.pid}").read_text())
    assert budget / 2 < int(total[1]) / 2000 <= budget
