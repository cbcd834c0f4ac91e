import re


def test_only_versioned_tutti_symbols_are_exported(shell):
    lines = shell.run("nm", "-D", "--defined-only", shell.prefix / "lib/libtutti.so").stdout
    names = [line.split()[2] for line in lines.splitlines() if line.split()[1] != "A"]
    assert [name for name in names if not re.fullmatch(r"tutti_\w+@@TUTTI_\S+", name)] == []
    header = re.sub(r"(?s)/\*.*?\*/", "", (shell.prefix / "include/tutti.h").read_text())
    declared = set(re.findall(r"(?m)^(?!typedef|template)\w[\w *]*?\b(tutti_\w+)\(", header))
    assert len(declared) > 40 and declared <= {name.split("@")[0] for name in names}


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


def test_the_example_team_library_wins_by_its_score(shell):
    shell.compile("examples/team_lib.c", "tutti_example.so", "-shared", "-fPIC")

    def winner(**settings):
        return shell.json("perf", "barrier", "-n", 3, "-i", 50, **settings)["results"][0][
            "algorithm"
        ]

    assert winner(PLUGIN_PATH=".") == "example/counters"
    assert winner(PLUGIN_PATH=".", TUNE="example=1") == winner() == "shm/inline"


def test_a_team_library_of_another_abi_is_skipped_with_the_reason(shell):
    shell.compile("test/plugins/faulty.c", "tutti_faulty.so", "-shared", "-fPIC", "-DABI=99")
    assert "ABI 99" in shell.tutti("perf", "broadcast", "-n", 2, "-e", 8, PLUGIN_PATH=".").stderr
    assert "ABI 99" in shell.tutti("info", PLUGIN_PATH=".").stdout
