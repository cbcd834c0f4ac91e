"""The settings of release 0.1.0, with the values and the tuning rules that its manual gave."""

import json
import re
import socket
from pathlib import Path

import pytest

RELEASE = Path(__file__).resolve().parents[1] / "data/release-0.1.0"
# A line for each of its algorithms, in the form of a rule.
ALGORITHMS = (RELEASE / "algorithms.txt").read_text().split()
GPU_ALGORITHMS = [rule for rule in ALGORITHMS if re.search(":(cuda|nccl)/", rule)]

# A job of two hosts runs with each of these.
VALUES = {
    "JOB_ID": ["a job"],
    "TEAM_LIBS": ["shm,ucx", "^shm", "ucx,hier", "^cuda,nccl"],
    "TUNE": ["allreduce:4k-1m:ucx/ring=100; broadcast:shm=0"],
    "TIMEOUT": ["90", "90s", "90000ms", "1.5m"],
    "REPRODUCIBLE": ["y", "Yes", "on", "true", "1", "n", "no", "off", "false", "0"],
    "PROGRESS": ["caller", "thread"],
    "NET_DEVICES": ["lo"],
    "CUDA_STREAM_PRIORITY": ["high", "normal"],
    "CUDA_DIRECT": ["auto", "always", "never"],
    "LOG_LEVEL": ["error", "warn", "warning", "info", "debug"],
    "EVENT_LOG": ["events", "stderr"],
    "RECORDER_SIZE": ["0", "4K", "4 KiB", "1000000"],
    "DUMP_DIR": ["dumps"],
    "TRACE_DIR": ["traces"],
    "CONFIG_FILE": [str(RELEASE / "defaults.conf"), str(RELEASE / "tuned.conf")],
    "PLUGIN_PATH": [".:.."],
}
BY_HAND = {"RANK", "SIZE", "ROOT", "JOB_KEY", "HOST_ID"}
SUM = "perf", "allreduce", "-e", 8, "-i", 1


def defaults():
    return dict(re.findall(r'(?m)^TUTTI_(\w+)="(.*)"', (RELEASE / "defaults.conf").read_text()))


def reported(shell, **settings):
    return {one["name"]: one for one in shell.json("info", "--settings", **settings)}


def winners(shell, *layout, size=8, **settings):
    """For each collective, the algorithm that a call of that size takes on host memory."""
    found = {}
    for row in shell.json("info", "--scores", *layout, **settings)["rows"]:
        first, last = map(float, row["bytes"].split("-"))
        if row["memory"] == "host" and first <= size <= last and not row.get("compresses"):
            found.setdefault(row["collective"], row["algorithm"])
    return found


def test_every_setting_is_tried_here_and_keeps_its_default(shell):
    assert {*VALUES, *BY_HAND} == set(defaults())
    now = reported(shell)
    assert {name: now[name]["default"] for name in defaults()} == defaults()


@pytest.mark.parametrize("name", VALUES)
def test_a_job_runs_with_each_value(shell, name):
    for value in VALUES[name]:
        assert reported(shell, **{name: value})[name]["value"] == value
        done = shell.tutti(*SUM, "-n", 2, "--hosts", 2, **{name: value})
        assert "Wrong elements: 0" in done.stdout and "not a setting" not in done.stderr


def test_values_that_need_another_machine_are_read(shell):
    given = {"EVENT_LOG": "syslog", "NET_DEVICES": "eth1,mlx5_0:1", "ROOT": "[fd77::1]:7700"}
    now = reported(shell, **given)
    assert {name: now[name]["value"] for name in given} == given


def test_ranks_that_are_started_by_hand_meet(shell):
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        job = {"SIZE": 2, "ROOT": f"localhost:{held.getsockname()[1]}", "JOB_KEY": "a secret"}
        ranks = [
            shell.start("tutti", *SUM, "--json", RANK=rank, HOST_ID=rank, **job) for rank in (0, 1)
        ]
        outputs = [shell.finish(rank).stdout for rank in ranks]
    result = json.loads(outputs[0])
    assert (result["ranks"], result["machine"]["hosts"], result["wrong"]) == (2, 2, 0)


@pytest.mark.parametrize(
    "variable",
    [
        "TUTTI_JOB_ID",
        "SLURM_JOB_ID",
        "PBS_JOBID",
        "LSB_JOBID",
        "FLUX_JOB_ID",
        "TORCHELASTIC_RUN_ID",
    ],
)
def test_the_job_has_the_name_that_it_is_given(shell, variable):
    said = shell.tutti(*SUM, env={variable: "4711"}, EVENT_LOG="stderr").stderr
    assert '"job_id": "4711"' in said


def test_reproducible_means_the_serial_order(shell):
    def algorithm(value):
        options = "-n", 3, "--rounds", 1
        result = shell.json(*SUM, *options, REPRODUCIBLE=value, TUNE="allreduce:shm/ring")
        return result["results"][0]["algorithm"]

    assert algorithm("n") == "shm/ring" != algorithm("y")


@pytest.mark.parametrize("rule", [rule for rule in ALGORITHMS if rule not in GPU_ALGORITHMS])
def test_a_rule_chooses_each_algorithm_for_each_of_its_collectives(shell, rule):
    collectives, algorithm = rule.split(":")
    layout = ("-n", 2) if algorithm.startswith("shm/") else ("-n", 4, "--hosts", 2)
    chosen = winners(shell, *layout, TUNE=rule)
    assert {chosen[name].split("@")[0] for name in collectives.split(",")} == {algorithm}


@pytest.mark.parametrize("library", ["cuda", "nccl"])
def test_rules_may_name_each_algorithm_for_gpus(shell, library):
    if library not in shell.json("info")["built"].split():
        pytest.skip(f"the build has no {library} team library")
    pairs = [rule.split(":") for rule in GPU_ALGORITHMS if f":{library}/" in rule]
    rules = [f"{one}:cuda:{name}" for collectives, name in pairs for one in collectives.split(",")]
    shell.tutti("info", "--scores", TUNE=";".join(rules))
    refusal = shell.tutti("info", "--scores", TUNE=f"{library}/unheard_of", status=1).stderr
    assert f"{library} has no algorithm" in refusal


@pytest.mark.parametrize(
    ("rule", "applies"),
    [
        ("allreduce,reduce:4k-1m:host:ranks=2-:hosts=1:shm/ring=1000", True),
        ("8k-:shm/ring; -4k:shm/direct", True),
        ("8 KiB:ranks=-2:shm/ring", True),
        ("4k-inf:shm/direct; allreduce:shm/ring", True),
        ("shm/ring; shm/ring=0", False),
        ("ranks=3-:shm/ring; hosts=2:shm/ring; cuda:shm/ring; -4k:shm/ring", False),
    ],
)
def test_each_part_of_a_rule_means_what_it_meant(shell, rule, applies):
    assert (winners(shell, "-n", 2, size=8192, TUNE=rule)["allreduce"] == "shm/ring") == applies


def test_algorithms_keep_their_radix(shell):
    wanted = {"barrier": "dissemination", "allreduce": "recursive_doubling"}
    wanted |= dict.fromkeys(("broadcast", "reduce", "gather", "scatter"), "knomial")
    wanted |= dict.fromkeys(("alltoall", "alltoallv"), "pairwise")
    wanted = {collective: f"shm/{name}@4" for collective, name in wanted.items()}
    chosen = winners(shell, "-n", 5, TUNE=";".join(map(":".join, wanted.items())))
    assert wanted.items() <= chosen.items()


def test_a_file_of_its_tune_command_chooses_what_it_chose(shell):
    for size, algorithm in [(4095, "shm/inline"), (4096, "shm/ring")]:
        chosen = winners(shell, "-n", 2, size=size, CONFIG_FILE=RELEASE / "tuned.conf")
        assert chosen["allreduce"] == algorithm
