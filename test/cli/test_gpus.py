"""The command on the stand-in device, with the variables of test/support/cuda/stand_in.h."""

import pytest

TUNE = "tune", "-n", 2, "--memory", "cuda", "-c", "allreduce", "-e", 512, "-o", "tuned.conf"


@pytest.fixture
def gpus(shell, build, source):
    """Gives the shell a machine with those GPUs."""
    support = build.folder / "test/support"
    if not (support / "cuda/.libs/tutti").exists():
        pytest.skip("the build has no stand-in device")
    shell.run("cc", "-shared", "-fPIC", source / "test/cli/gpu_faults.c", "-o", "faults.so")

    def make(devices, nvlinks="", fault=""):
        shell.environment |= {
            "LD_LIBRARY_PATH": f"{support}/cuda/.libs:{support}/nccl/.libs",
            # Ranks share the device only if it is loaded before the command forks them.
            "LD_PRELOAD": f"{shell.folder}/faults.so libcuda.so.1",
            "STAND_IN_DEVICES": devices,
            "STAND_IN_NVLINKS": nvlinks or "-" * len(devices),
            "GPU_FAULT": fault,
        }

    return make


@pytest.fixture
def with_nccl(build):
    if not (build.folder / "test/support/nccl/.libs/libnccl.so.2").exists():
        pytest.skip("the build has no nccl team library")


def pairs(shell, **keywords):
    checks = shell.json("info", "--check", **keywords)
    return {one["check"]: one for one in checks if one["check"].startswith(("GPUs ", "GPU pairs"))}


def choice(shell, *options, **settings):
    """The algorithm of a small allreduce of CUDA memory."""
    rows = shell.json("info", "--scores", "-n", 2, *options, **settings)["rows"]
    return next(
        row["algorithm"]
        for row in rows
        if (row["collective"], row["memory"], row["bytes"][:2]) == ("allreduce", "cuda", "0-")
    )


def test_the_check_says_how_each_pair_of_gpus_is_linked(shell, gpus):
    gpus("aaab", nvlinks="aa--")
    # No setting of the user's keeps the test from its kernels.
    found = pairs(shell, TUNE="cuda/staged", HOST_ID="one")
    assert {name: (one["result"], one["detail"].split(",")[0]) for name, one in found.items()} == {
        "GPUs 0 and 1": ("ok", "NVLink"),
        "GPUs 0 and 2": ("ok", "PCIe peer access"),
        "GPUs 1 and 2": ("ok", "PCIe peer access"),
    } | {f"GPUs {gpu} and 3": ("note", "no peer access") for gpu in range(3)}


@pytest.mark.parametrize(
    "setting", ["TIMEOUT=1ms", "NET_DEVICES=none", "EVENT_LOG=/dev/null/a", "TRACE_DIR=/dev/null/a"]
)
def test_the_check_blames_no_pair_for_a_setting_that_breaks_jobs(shell, gpus, setting):
    gpus("aa")
    name, value = setting.split("=")
    assert pairs(shell, status=None, **{name: value})["GPUs 0 and 1"]["result"] == "ok"


def test_the_check_says_that_one_gpu_has_no_pair(shell, gpus):
    gpus("a")
    assert "only one GPU" in pairs(shell)["GPU pairs"]["detail"]


def test_peer_access_that_is_claimed_and_does_not_work_is_a_fault(shell, gpus):
    gpus("aaa", fault="unreachable")
    found = pairs(shell, status=1)
    assert [one["result"] for one in found.values()] == ["ok", "fault", "fault"]
    assert "cannot reach" in found["GPUs 0 and 2"]["detail"]


def test_a_pair_that_gives_wrong_data_is_a_fault(shell, gpus):
    gpus("aa", fault="lossy")
    assert "wrong data" in pairs(shell, status=1)["GPUs 0 and 1"]["detail"]


def test_the_score_table_is_that_of_ranks_with_their_gpus(shell, gpus):
    gpus("aa")
    assert choice(shell, "--memory", "cuda") == "cuda/one_shot"
    assert "--memory cuda" in shell.tutti("info", "--scores", "-n", 2).stdout
    gpus("a")
    assert choice(shell, "--memory", "cuda") == "cuda/leader"


@pytest.mark.usefixtures("with_nccl")
def test_tuning_moves_calls_from_a_slow_nccl_to_own_kernels(shell, gpus):
    gpus("aa", fault="slow_nccl")
    result = shell.json(*TUNE, "-t", "20s", TUNE="nccl/auto")
    raced = {"cuda/one_shot", "cuda/two_shot", "nccl/auto", "nccl/exchange"}
    assert set(result["algorithms"]) == raced
    (rule,) = result["rules"]
    conditions, winner = rule["rule"].rsplit(":", 1)
    assert conditions == "allreduce:0-1023:cuda:ranks=2:hosts=1" and winner.endswith("_shot")
    assert choice(shell, "--memory", "cuda", CONFIG_FILE="tuned.conf") == winner


@pytest.mark.parametrize(("hosts", "raced"), [(1, ["cuda/leader"]), (2, ["cuda/staged"])])
def test_tuning_runs_nothing_that_spins_on_a_shared_gpu(shell, gpus, hosts, raced):
    gpus("a")
    assert shell.json(*TUNE, "--hosts", hosts, "-t", "20s")["algorithms"] == raced


def test_tuning_on_gpus_ends_early_when_the_budget_is_short(shell, gpus):
    gpus("aa")
    assert shell.json(*TUNE, "-e", "1G", "-t", "1s")["covered_bytes"] < 1 << 27


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((*TUNE, "-c", "barrier"), "no CUDA memory"),
        ((*TUNE, "--memory", "gpu"), "host or cuda"),
        (("info", "--memory", "cuda"), "goes with --scores"),
    ],
)
def test_a_wrong_use_of_memory_is_refused(shell, arguments, named):
    assert named in shell.tutti(*arguments, status=2).stderr


@pytest.mark.parametrize(
    ("collective", "hosts", "rule", "warning"),
    [
        ("allreduce", 1, "cuda/two_shot", None),
        ("allreduce", 1, "nccl/exchange", None),
        ("alltoallv", 1, "nccl/auto", None),
        ("allreduce", 1, "cuda/staged", ""),
        ("allreduce", 2, "ucx/ring", ""),
        ("alltoall", 2, "cuda/staged", ", unless TUTTI_CUDA_DIRECT applies"),
    ],
)
@pytest.mark.usefixtures("with_nccl")
def test_perf_warns_if_data_passes_through_the_host(shell, gpus, collective, hosts, rule, warning):
    gpus("aa")
    options = "-n", 2, "--hosts", hosts, "--memory", "cuda", "-b", "1k", "-e", "2k", "-i", 1
    done = shell.tutti("perf", collective, *options, TUNE=f"cuda:{rule}")
    assert rule in done.stdout
    expected = f"tutti perf: warning: {rule} takes CUDA memory through the host{warning}\n"
    assert done.stderr == ("" if warning is None else expected)


@pytest.mark.parametrize(
    ("devices", "nvlinks", "warns"),
    [("a", "", False), ("aa", "aa", False), ("aa", "", True), ("ab", "", True)],
)
def test_perf_warns_if_pairs_make_no_peer_copies(shell, gpus, devices, nvlinks, warns):
    gpus(devices, nvlinks)
    options = "-n", 4, "--memory", "cuda", "-b", "1k", "-e", "1k", "-i", 1
    assert ("through the host" in shell.tutti("perf", "alltoallv", *options).stderr) == warns


@pytest.mark.parametrize("collective", ["allgather", "alltoallv"])
def test_a_direct_network_brings_no_peer_copies_over_pcie(shell, gpus, peer, collective):
    """UCX only claims CUDA support here, so a call that goes directly crashes."""
    gpus("aa", fault="cuda_in_ucx")
    options = "-n", 3, "--hosts", 2, "--memory", "cuda", "-b", "1k", "-e", "1k", "-i", 1
    shell.environment["LD_LIBRARY_PATH"] += f":{peer('openmpi')}/lib"  # a UCX that reads
    done = shell.tutti("perf", collective, *options, CUDA_DIRECT="always")
    assert "Wrong elements: 0" in done.stdout and "pass through the host" not in done.stderr
