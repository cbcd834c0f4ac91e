import re

import pytest

NUMERIC = " serial_chain halving compressed"
PLANS = {
    "allreduce": "recursive_doubling ring circulant direct double_tree" + NUMERIC,
    "reduce_scatter": "ring circulant direct" + NUMERIC,
    "reduce_scatterv": "ring circulant direct" + NUMERIC,
    "allgather": "ring circulant direct",
    "allgatherv": "ring circulant direct",
    "broadcast": "knomial scatter_allgather chain",
    "reduce": "knomial reduce_scatter_gather chain" + NUMERIC,
    "alltoall": "pairwise bruck",
    "alltoallv": "pairwise",
    "gather": "direct knomial",
    "scatter": "direct knomial",
    "gatherv": "direct",
    "scatterv": "direct",
    "barrier": "dissemination",
    "scan": "recursive_doubling",
    "exscan": "recursive_doubling",
}


def test_each_library_lists_its_algorithms_or_its_reason(shell):
    libs = {lib["name"]: lib for lib in shell.json("info")["team_libs"]}
    assert all(lib["available"] != bool(lib["reason"]) for lib in libs.values())
    assert "inline" in libs["shm"]["algorithms"]["allreduce"]
    for collective, names in PLANS.items():
        for name in ("shm", "ucx"):
            assert set(names.split()) <= set(libs[name]["algorithms"][collective])
    assert libs["cuda"]["reason"] in shell.tutti("info").stdout


@pytest.mark.parametrize("collective", PLANS)
def test_every_plan_is_printed_proven_and_costed(shell, collective):
    for name in PLANS[collective].split():
        plan = shell.json("plan", collective, name, "-n", 7)
        assert plan["proven"] and plan["steps"] and plan["seconds"] > 0


@pytest.mark.parametrize(("name", "rounds"), [("ring", 22), ("circulant", 8), ("direct", 2)])
def test_a_plan_has_the_rounds_and_the_volume_of_its_algorithm(shell, name, rounds):
    plan = shell.json("plan", "allreduce", name, "-n", 12, "-b", 1200)
    assert (plan["rounds"], plan["bytes_moved"]) == (rounds, 2200)


def test_a_long_plan_says_how_many_steps_it_leaves_out(shell):
    long = "plan", "allreduce", "ring", "-n", 100
    cut, whole = shell.json(*long), shell.json(*long, "--all")
    missing = len(whole["steps"]) - 200
    assert cut["steps"] == whole["steps"][:200] and missing > 0
    assert (cut["steps_left_out"], whole["steps_left_out"]) == (missing, 0)
    assert f"and {missing} more steps" in shell.tutti(*long).stdout


def test_an_unknown_plan_lists_the_known_ones(shell):
    assert "bruck" in shell.tutti("plan", "alltoall", "ring", "-n", 4, status=2).stderr


def test_plain_info_says_how_large_messages_move_and_leaves_no_trace(shell):
    tcp = {"UCX_TLS": "tcp"}
    elsewhere = {"RANK": 3, "SIZE": 8, "ROOT": "127.0.0.1:1", "TEAM_LIBS": "shm"}
    text = shell.json("info", env=tcp, EVENT_LOG="events", **elsewhere)["large_messages"]
    assert text.startswith("copied, because ") and not list(shell.folder.iterdir())
    assert text in shell.tutti("info", env=tcp).stdout
    assert "UCX_TLS" in shell.json("info", env={"UCX_TLS": "none"})["large_messages"]


def test_the_scores_name_the_transport_and_the_link(shell):
    across = "info", "--scores", "-n", 2, "--hosts", 2
    reported = shell.json(*across)
    assert (reported["transport"]["library"], reported["transport"]["carriers"]) == (
        "ucx",
        "tcp/lo",
    )
    assert reported["link"]["origin"] == "as ucx estimates it from the devices"
    assert shell.json(*across) == reported

    (shell.folder / 'a "job".conf').write_text("net_link = Bandwidth = 100 Gbit/s, capacity=4\n")
    given = shell.json(*across, CONFIG_FILE='a "job".conf')["link"]
    origin = 'bandwidth, capacity from TUTTI_NET_LINK (a "job".conf, line 1), and the rest as ucx'
    assert given["origin"].startswith(origin)
    figures = {"bytes_per_second": 12.5e9, "capacity": 4, "origin": given["origin"]}
    assert given == reported["link"] | figures
    text = shell.tutti(*across, CONFIG_FILE='a "job".conf').stdout
    assert "ucx over tcp/lo" in text and "bandwidth=12.5GB/s" in text and origin in text

    within = shell.json("info", "--scores", "-n", 2)
    assert (within["transport"]["carriers"], within["link"]) == ("shared memory", None)


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_bad_link_stops_the_job_and_is_named(shell, hosts):
    done = shell.tutti(
        "info", "--scores", "-n", 2, "--hosts", hosts, NET_LINK="latency=2", status=1
    )
    assert "TUTTI_NET_LINK=latency=2 (from the environment): latency takes a time" in done.stderr


@pytest.mark.parametrize(
    ("hosts", "link"),
    [
        (2, "latency=2us bandwidth=50G per-message=0.5us capacity=4"),
        (3, "latency=50us bandwidth=1Gbit/s per-message=5us capacity=1"),
        (6, "latency=5us bandwidth=3G per-message=5us capacity=1"),
    ],
)
def test_plan_chooses_as_a_job_does_on_both_sides_of_each_threshold(shell, hosts, link):
    layout = "-n", 6, "--hosts", hosts
    rows = shell.json("info", "--scores", *layout, NET_LINK=link)["rows"]
    for collective in ("allreduce", "allgather", "reduce_scatter", "alltoall", "gather", "scan"):
        table = [
            (*map(float, row["bytes"].split("-")), row["algorithm"])
            for row in rows
            if (row["collective"], row["memory"]) == (collective, "host") and not row["compresses"]
        ]
        for size in {int(max(first - step, 0)) for first, _, _ in table for step in (0, 1)}:
            chosen = next(name for first, last, name in table if first <= size <= last)
            plan = shell.json("plan", collective, *layout, "-b", size, "--link", link)
            name = plan["algorithm"] if "phases" in plan else f"ucx/{plan['algorithm']}"
            radix = f"@{plan['radix']}" if plan.get("radix", 2) > 2 else ""
            assert name + radix == chosen, (collective, size)


def test_the_scaling_page_shows_what_the_defaults_choose(shell, source):
    page = (source / "docs/scaling.md").read_text()
    link = re.search(r'--link "(.*)"', page)[1]
    calls = [("allreduce", 8), ("allreduce", "1M"), ("allreduce", "1G")]
    calls += [("allgather", "1G"), ("reduce_scatter", "1G")]

    def cell(ranks, collective, size):
        layout = "-n", ranks, "--hosts", ranks // 8
        plan = shell.json("plan", collective, *layout, "-b", size, "--link", link)
        scale, unit = (1e6, "µs") if plan["seconds"] < 1e-3 else (1e3, "ms")
        return f"{plan['seconds'] * scale:.0f} {unit}, `{plan['algorithm'].removeprefix('hier/')}`"

    table = "".join(
        f"| {ranks:,} | {' | '.join(cell(ranks, *call) for call in calls)} |\n"
        for ranks in (16, 128, 1024, 16384, 100000)
    )
    assert f"---|\n{table}\n" in page, f"its table should be\n{table}"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--link fast", "latency="),
        ("--capacity 0", "--capacity"),
        ("--bandwidth 0", "--bandwidth"),
        ("--link shm", "--scores"),
    ],
)
def test_a_link_that_plan_cannot_use_is_named(shell, options, named):
    assert named in shell.tutti("plan", "allreduce", "-n", 4, *options.split(), status=2).stderr
