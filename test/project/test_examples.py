"""The C programs in examples, built against an installed Tutti."""

import os
import platform
import re

import pytest


def test_the_smallest_program_runs_alone_and_as_a_job(shell):
    program = shell.compile("examples/allreduce.c", "allreduce")
    assert shell.run(program).stdout == "rank 0: the sum is 1\n"
    lines = shell.tutti("run", "-n", 3, program).stdout.splitlines()
    assert sorted(lines) == [f"rank {rank}: the sum is 3" for rank in range(3)]


def test_the_example_loop_survives_a_kill(shell):
    program = shell.compile("examples/survive.c", "survive")
    lines = shell.tutti(
        "run", "-n", 4, "--grace", "1m", program, status=128 + 9
    ).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("step 0: 4 ranks", "step 5: 3 ranks")


@pytest.mark.parametrize("hosts", [1, 3])
def test_the_elastic_example_gets_the_same_weights_through_kills(shell, hosts):
    program = shell.compile("examples/elastic.c", "elastic")
    weights = shell.run(program).stdout.split(": ")[1]
    assert list(map(float, weights.split())) == pytest.approx([1, 2, 3, 4], abs=1e-3)
    done = shell.tutti("run", "-n", 3, "--hosts", hosts, "--respawn", 4, program, 10, 20, 20, 40)
    lines = sorted(done.stdout.splitlines(keepends=True))
    assert lines == [f"rank {rank} of 3: {weights}" for rank in (4, 5, 6)]


@pytest.mark.parametrize("flags", ["-O0", "-Ofast"])
def test_the_split_matrix_product_has_the_same_bits_on_any_number_of_ranks(shell, flags):
    native = ["-march=native"] if platform.machine() == "x86_64" else []  # for fused multiply-add
    program = shell.compile("examples/tensor_parallel.c", "product", flags, *native)

    def hashes(*arguments):
        return [shell.tutti("run", "-n", n, program, *arguments).stdout for n in (1, 2, 4, 8)]

    (same,) = set(hashes())
    assert re.fullmatch(r"the product's bits hash to [0-9a-f]{16}\n", same)
    assert shell.tutti("run", "-n", 4, "--hosts", 2, program, COMPRESSION="int8").stdout == same
    one, two, four, eight = hashes("serial")
    assert one == two == same and len({same, four, eight}) == 3
    assert "needs 1, 2, 4 or 8 ranks" in shell.tutti("run", "-n", 3, program, status=2).stderr


def test_the_example_team_library_wins_by_its_score(shell):
    shell.compile("examples/team_lib.c", "tutti_example.so", "-shared", "-fPIC")

    def winner(**settings):
        return shell.json("perf", "barrier", "-n", 3, "-i", 50, **settings)["results"][0][
            "algorithm"
        ]

    assert winner(PLUGIN_PATH=".") == "example/counters"
    assert winner(PLUGIN_PATH=".", TUNE="example=1") == winner() == "shm/inline"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can have another real user")
def test_modules_are_looked_for_as_the_effective_user(shell):
    shell.folder.chmod(0o700)
    shell.compile("examples/team_lib.c", "tutti_example.so", "-shared", "-fPIC")
    *python, body = shell.program("barrier()")
    become = "import os; os.setresuid(65534, 0, 0)\n"
    settings = {"PLUGIN_PATH": shell.folder, "TRACE_DIR": shell.folder, "TEAM_LIBS": "shm,example"}
    shell.tutti("run", "-n", 2, *python, become + body, **settings)
    (trace,) = shell.folder.glob("*.trace.json")
    assert '"library": "example"' in trace.read_text()
