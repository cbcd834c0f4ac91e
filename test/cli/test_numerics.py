"""The commands under a reproducible order or a compression."""

import json
import pickle

import pytest

TWO_HOSTS = "-n", 4, "--hosts", 2
LARGE = "-b", "128K", "-e", "128K", "-i", 1, "--rounds", 1

# The relative rms error of quantising Gaussian values once, and of rounding them to a type.
QUANTISATION = {"bfloat16": 1.66e-3, "int8": 5.4e-3, "mxfp8": 2.65e-2}
ROUNDING = {"float32": 0, "bfloat16": 1.66e-3, "float16": 2.1e-4}


@pytest.mark.parametrize("compression", QUANTISATION)
@pytest.mark.parametrize("collective", ["allreduce", "reduce", "reduce_scatter", "reduce_scatterv"])
def test_the_error_is_that_of_the_format(shell, collective, compression):
    variants = [
        ("float32", "sum", TWO_HOSTS),
        ("bfloat16", "avg", ("-n", 3, "--hosts", 3, "--in-place")),
        ("float16", "scaled_sum", ("-n", 5, "--hosts", 3, "-r", 3, "--memory", "shared")),
    ]
    for element, op, layout in variants:
        options = "-d", element, "-o", op, "--compression", compression
        result = shell.json("perf", collective, *layout, *LARGE, *options)
        (row,) = result["results"]
        assert result["compression"] == row["compression"] == compression and not result["wrong"]
        once = QUANTISATION[compression]
        assert 0.8 * once < row["rms_error"] < 1.1 * (2 * once**2 + ROUNDING[element] ** 2) ** 0.5
        assert once / 2 < row["max_error"] < 4 * once


def test_a_size_that_went_uncompressed_says_so(shell):
    sweep = "perf", "allreduce", "-b", "4K", "-e", "64K", "-f", 16, "-i", 1
    lines = shell.tutti(*sweep, *TWO_HOSTS, COMPRESSION="INT8").stdout.splitlines()
    head = next(line for line in lines if "algbw" in line).split()[1:]
    small, large = [dict(zip(head, one.split(), strict=True)) for one in lines if one[0] != "#"]
    assert lines[0].endswith("compression int8")
    assert (small["format"], large["format"]) == ("none", "int8")
    assert float(small["rms-err"]) < 1e-7 and 1e-3 < float(large["max-err"]) < 1e-2
    within = shell.json(*sweep, "-n", 2, "--compression", "int8")["results"]
    assert all(row["compression"] == "none" and row["max_error"] < 1e-7 for row in within)
    (empty,) = shell.json(
        "perf", "reduce_scatter", *TWO_HOSTS, "-e", 8, "-i", 1, COMPRESSION="int8"
    )["results"]
    assert (empty["count"], empty["rms_error"]) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "settings", "order"),
    [
        ("allreduce --compression none", {}, "any"),
        ("allreduce -d float64", {}, "any"),
        ("allgather", {"REPRODUCIBLE": "tree"}, "any"),
        ("allreduce", {"REPRODUCIBLE": "tree"}, "tree"),
        ("scan", {"REPRODUCIBLE": "tree"}, "serial"),
        ("allreduce --reproducible", {"REPRODUCIBLE": "tree"}, "serial"),
        ("reduce_scatter --reproducible=tree", {"REPRODUCIBLE": "y"}, "tree"),
    ],
)
def test_options_win_over_settings_and_other_calls_stay_exact(shell, arguments, settings, order):
    options = *arguments.split(), *TWO_HOSTS, *LARGE
    result = shell.json("perf", *options, COMPRESSION="mxfp8", **settings)
    (row,) = result["results"]
    assert (result["order"], result["compression"], result["wrong"]) == (order, "none", 0)
    assert result["reproducible"] is (order != "any")
    assert "rms_error" not in row and "compressed" not in row["algorithm"]


def test_the_order_reaches_the_call(shell):
    def algorithm(option):
        result = shell.json("perf", "allreduce", *TWO_HOSTS, *LARGE, option, TUNE="ucx/halving")
        return result["results"][0]["algorithm"]

    assert algorithm("--reproducible=tree") == "ucx/halving" != algorithm("--reproducible")


@pytest.mark.parametrize(
    ("compression", "size", "amount"),
    [
        ("bfloat16", "128K", "0.1"),
        ("int8", "128K", "0.15"),
        ("mxfp8", "128K", "1"),
        ("int8", "128K", "nan"),
        ("mxfp8", "1K", "1e-5"),
    ],
)
def test_one_wrong_element_is_caught_under_compression(shell, compression, size, amount):
    spoiler = shell.compile(
        "test/cli/spoil_sums.c", "spoil.so", "-shared", "-fPIC", "-D_GNU_SOURCE"
    )
    options = *TWO_HOSTS, "-b", size, "-e", size, "-i", 1, "--compression", compression
    spoilt = {"LD_PRELOAD": str(spoiler), "SPOIL_BY": amount}
    result = shell.json("perf", "allreduce", *options, env=spoilt, status=1)
    assert result["wrong"] == 4
    assert (result["results"][0]["max_error"] is None) == (amount == "nan")


def test_compare_tells_orders_and_compressions_apart(shell):
    def differences(*pair):
        for name, result in zip(("old", "new"), pair, strict=True):
            (shell.folder / name).write_text(json.dumps(result))
        report = shell.json("perf", "--compare", "old", "new", status=None)
        return [one["text"] for one in report["findings"] if one["kind"] == "differs"]

    options = "--reproducible", "--reproducible=tree", "--compression=int8", "--compression=mxfp8"
    serial, tree, int8, mxfp8 = (
        shell.json("perf", "allreduce", *TWO_HOSTS, *LARGE, option) for option in options
    )
    assert differences(serial, tree) == ['order was "serial" and is "tree"']
    assert differences(int8, mxfp8) == ['compression was "int8" and is "mxfp8"']
    older = {key: value for key, value in serial.items() if key not in ("order", "compression")}
    assert differences(older, serial) == []
    assert differences(older, tree) == differences(serial, tree)
    by_setting = shell.json("perf", "allreduce", *TWO_HOSTS, *LARGE, REPRODUCIBLE="y")
    older |= {"reproducible": False, "settings": by_setting["settings"]}
    assert differences(older, by_setting) == []


def test_tuning_times_exact_calls_whatever_the_setting(shell):
    """The ranks differ in the setting, so any timed call that took it would be a mismatch."""
    script = """[ $TUTTI_RANK = 0 ] || export TUTTI_COMPRESSION=int8
        exec tutti tune -c allreduce -e 8 -t 5s -o tuned.conf --json"""
    result = json.loads(shell.tutti("run", "-n", 2, "--hosts", 2, "sh", "-c", script).stdout)
    assert "ucx/ring" in result["algorithms"] and "compressed" not in str(result)


def test_tuning_in_an_order_times_only_what_keeps_it(shell):
    options = "-c", "allreduce", "-e", 8, "-t", "5s", "-o", "tuned.conf"
    timed = shell.json("tune", *TWO_HOSTS, *options, REPRODUCIBLE="tree")["algorithms"]
    assert "ucx/halving" in timed and not {"ucx/ring", "ucx/serial_chain"} & set(timed)
    assert "in the tree order" in (shell.folder / "tuned.conf").read_text()
    shell.tutti("info", "--settings", CONFIG_FILE="tuned.conf")


@pytest.mark.parametrize(("ranks", "algorithm"), [(2, "ucx/compressed"), (4, "hier/compressed")])
def test_the_scores_mark_what_compresses(shell, ranks, algorithm):
    rows = shell.json("info", "--scores", "-n", ranks, "--hosts", 2)["rows"]
    marked = {(row["algorithm"], row["bytes"]) for row in rows if row["compresses"] and row["wins"]}
    assert marked == {(algorithm, "32768-inf")}


def test_the_compressed_plan_says_what_it_leaves_out(shell):
    assert shell.json("plan", "reduce", "compressed", "-n", 3)["compresses"]
    assert "before compression" in shell.tutti("plan", "reduce", "compressed", "-n", 3).stdout
    for name in ("compressed", "hier/compressed"):
        done = shell.tutti("plan", "allreduce", name, "-n", 8, "--hosts", 2, status=2)
        assert "tutti plan allreduce compressed -n 2" in done.stderr


def test_a_plan_between_neighbours_loads_a_hosts_link_once(shell):
    def slowdown(name):
        layouts = ("-n", 8, "--hosts", 2), ("-n", 8)
        shared, alone = (shell.json("plan", "allreduce", name, *one)["seconds"] for one in layouts)
        return shared / alone

    assert slowdown("serial_chain") == slowdown("halving") == 1 < slowdown("direct")


@pytest.mark.parametrize(
    ("key", "usual", "odd", "words"),
    [
        ("REPRODUCIBLE", "y", "tree", "reproducible tree"),
        ("COMPRESSION", "int8", "mxfp8", "compressed to mxfp8"),
    ],
)
def test_a_mismatch_in_order_or_compression_is_diagnosed(shell, key, usual, odd, words):
    body = f"""
        lib.tutti_team_set(world, b"{key}", b"{odd}" if rank else b"{usual}")
        allreduce(8)
    """
    shell.job(2, body, DUMP_DIR="dumps", status=1)
    shell.await_files("dumps/*.json", 2)
    said = shell.tutti("diagnose", "dumps", "--export-torch", "torch", status=1).stdout
    call = f"allreduce(8 x float32, sum, {words})"
    assert f"rank 1: {call}" in said
    traces = sorted(shell.folder.glob("torch/**/trace_*"), key=lambda path: path.name)
    first, second = (pickle.loads(path.read_bytes())["entries"][-1] for path in traces)
    assert first["input_dtypes"] != second["input_dtypes"] == [f"Float in {call}"]
