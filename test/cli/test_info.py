import pytest

PLANS = {
    "allreduce": "recursive_doubling ring circulant direct double_tree",
    "reduce_scatter": "ring circulant direct",
    "reduce_scatterv": "ring circulant direct",
    "allgather": "ring circulant direct",
    "allgatherv": "ring circulant direct",
    "broadcast": "knomial scatter_allgather chain",
    "reduce": "knomial reduce_scatter_gather chain",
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


def test_the_check_covers_the_machine_and_says_what_to_change(shell):
    checks = {one["check"] for one in shell.json("info", "--check")}
    assert checks >= {
        "shared memory",
        "single copy",
        "locked memory",
        "descriptors",
        "interfaces",
        "GPU",
    }
    cramped = shell.run("sh", "-c", "ulimit -n 100; tutti info --check", status=1).stdout
    assert "ulimit -n" in next(line for line in cramped.splitlines() if line.startswith("FAULT"))
    risky = shell.tutti("info", "--check", env={"UCX_NET_DEVICES": "mlx5_9:1"}, status=None)
    assert "mlx5_9:1" in risky.stdout + risky.stderr


@pytest.mark.parametrize("collective", PLANS)
def test_every_plan_is_printed_proven_and_costed(shell, collective):
    for name in PLANS[collective].split():
        plan = shell.json("plan", collective, name, "-n", 7)
        assert plan["proven"] and plan["steps"] and plan["seconds"] > 0


@pytest.mark.parametrize(("name", "rounds"), [("ring", 22), ("circulant", 8), ("direct", 2)])
def test_a_plan_has_the_rounds_and_the_volume_of_its_algorithm(shell, name, rounds):
    plan = shell.json("plan", "allreduce", name, "-n", 12, "-b", 1200)
    assert (plan["rounds"], plan["bytes_moved"]) == (rounds, 2200)


def test_an_unknown_plan_lists_the_known_ones(shell):
    assert "bruck" in shell.tutti("plan", "alltoall", "ring", "-n", 4, status=2).stderr
