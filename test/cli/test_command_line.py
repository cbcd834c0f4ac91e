"""What every subcommand does about wrong options, and about outputs that cannot be written."""

import os
import re
import signal

import pytest

DUMPS = "test/data/dumps-1.0"
TUNE = "tune", "-c", "barrier", "-e", 8
# For each subcommand: words that may come first, one of its flags, and an option with a value.
COMMANDS = {
    "run": (("-n", 1), "no-bind", "ranks"),
    "perf": (("barrier", "--json"), "in-place", "ranks"),
    "info": (("--algorithms",), "json", "memory"),
    "diagnose": (("dumps",), "json", "job"),
    "tune": (("-o", "-x"), "json", "output"),
    "plan": (("allreduce", "-n2"), "json", "hosts"),
}


def complaint(shell, *arguments, status=2):
    done = shell.tutti(*arguments, status=status)
    assert done.stdout == ""
    return done.stderr.split("\n")[0].split(": ", 1)[1]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_option_is_named_as_it_was_typed(shell, command):
    first, flag, valued = COMMANDS[command]
    typo = flag[:-2] + flag[-1] + flag[-2]
    cases = {
        f"-{flag}": f"unknown option -{flag}; the nearest is --{flag}",
        f"-{valued}=2": f"unknown option -{valued}; the nearest is --{valued}",
        f"--{typo}=3": f"unknown option --{typo}; the nearest is --{flag}",
        "-x": "unknown option -x",
        "-xy": "unknown option -xy",
        "-hx": "unknown option -hx",
        "-é": "unknown option -é",
        "--unheard-of": "unknown option --unheard-of",
        "--=1": "unknown option --=1",
        f"--{valued}": f"--{valued} needs a value",
        f"--{flag}=1": f"--{flag} takes no value",
        "--help=1": "--help takes no value",
    }
    for before in ((), first):
        assert {word: complaint(shell, command, *before, word) for word in cases} == cases
    for word in ("--help", "-h"):
        assert shell.tutti(command, *first, word).stdout.startswith(f"Usage: tutti {command}")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("diagnose --j x", "--j is ambiguous: it could be --job or --json"),
        ("run --r=1 true", "--r is ambiguous: it could be --ranks or --respawn"),
        ("perf barrier --ro 1", "--ro is ambiguous: it could be --rounds or --root"),
        ("perf barrier -n", "-n needs a value"),
        ("--json info", "unknown option --json; a command's options follow its name"),
    ],
)
def test_other_slips_are_explained(shell, arguments, said):
    assert complaint(shell, *arguments.split()) == said


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_exactly_the_options_that_the_command_takes(shell, source, command):
    (path,) = source.glob(f"src/tools/**/{command}.c")
    taken = re.findall(r'\{"([\w-]+)", \w+_argument', path.read_text())
    explained = re.findall(r"(?m)^  (?:-\w,|   ) --([\w-]+)", shell.tutti(command, "--help").stdout)
    assert taken and sorted(explained) == sorted(taken)


def test_prefixes_joined_values_and_a_program_s_own_options_work(shell):
    assert shell.tutti("run", "--no-b", "-n1", "echo", "-ranks", "-h").stdout == "-ranks -h\n"


@pytest.mark.parametrize("command", [(*TUNE, "-o"), (*TUNE, "-n", 2, "-o")], ids=["alone", "-n"])
def test_tune_checks_its_file_before_it_measures(shell, command):
    (shell.folder / "folder").mkdir()
    (shell.folder / "file").touch()
    (shell.folder / "link").symlink_to("/proc/self/fd/1")
    os.mkfifo(shell.folder / "pipe")
    causes = {
        "folder": "it is a folder",
        "absent/": "folder does not exist",
        "absent/tuned.conf": "folder does not exist",
        "file/tuned.conf": "not a folder",
        "pipe": "not a regular file",
        "link": "not a regular file",
        "x" * 256: "too long",
    }
    for path, cause in causes.items():
        said = complaint(shell, *command, path, status=1)
        assert said.startswith(f"cannot write {path} (from -o): ") and cause in said
    assert complaint(shell, *command, "") == "-o takes a path, not an empty name"


def test_diagnose_checks_its_folder_before_it_reads(shell, source):
    command = "diagnose", source / DUMPS, "--export-torch"
    (shell.folder / "file").touch()
    (shell.folder / "dangling").symlink_to("absent")
    for path in ("file", "file/a/b", "dangling", "x" * 256, "x/" * 3000):
        assert complaint(shell, *command, path, status=1).startswith(f"cannot write {path[:99]}")
    assert "not an empty name" in complaint(shell, *command, "")
    shell.tutti("diagnose", "file", "--export-torch", "a/b", status=1)
    assert sorted(os.listdir(shell.folder)) == ["dangling", "file"]
    shell.tutti(*command, "a/b/", status=1)
    assert sorted(os.listdir(shell.folder / "a/b")) == ["minority", "trace_0", "trace_1"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [("mount -o remount,ro disk", "Read-only"), ("head -c 4096 /dev/zero >disk/all", "No space")],
)
def test_a_read_only_or_full_disk_is_found_beforehand(shell, source, spoil, cause):
    if shell.run("unshare", "-m", "true", status=None).returncode != 0:
        pytest.skip("mounting needs root")
    script = f'mkdir -p disk; mount -t tmpfs -o size=4k none disk; {spoil}; exec tutti "$@"'
    for command in ((*TUNE, "-o"), ("diagnose", source / DUMPS, "--export-torch")):
        done = shell.run("unshare", "-m", "sh", "-ec", script, "-", *command, "disk/new", status=1)
        assert done.stdout == "" and done.stderr.count("\n") == 1 and cause in done.stderr


def test_an_existing_file_is_replaced_only_by_a_whole_result(shell):
    (shell.folder / "out").mkdir()
    path = shell.folder / "out" / ("x" * 255)
    path.write_text("earlier")
    shell.tutti(*TUNE, "-n", 2, "-o", path, TUNE="nonsense:", status=1)
    tuning = shell.start("tutti", "tune", "-n", 2, "-o", path)
    assert any("s left" in line for line in tuning.stderr)
    os.killpg(tuning.pid, signal.SIGKILL)
    shell.finish(tuning, -signal.SIGKILL)
    assert path.read_text() == "earlier"
    shell.tutti(*TUNE, "-t", "10ms", "-o", path)
    assert path.read_text().startswith("# tutti-settings") and os.listdir(path.parent) == [
        path.name
    ]


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-", ">/dev/full"])
def test_output_that_cannot_be_written_is_a_failure(shell, source, redirection):
    result = source / "test/data/result-1.1.json"
    commands = [(command, "--help") for command in (*COMMANDS, "mpirun")] + [
        ("--version",),
        ("info", "--settings"),
        ("info", "--scores", "-n", 2),
        ("plan", "allreduce", "-n", 64),
        ("perf", "barrier", "-i", 1),
        ("perf", "barrier", "-i", 1, "-n", 2, "--json"),
        ("perf", "--compare", result, result),
        ("diagnose", source / DUMPS),
        (*TUNE, "-t", "10ms", "-o", "tuned.conf", "--json"),
    ]
    for command in commands:
        script = f'exec tutti "$@" {redirection}'
        said = shell.run("sh", "-c", script, "-", *command, TRACE_DIR="traces", status=1).stderr
        assert "cannot write the output" in said or "2>&-" in redirection
    traces = [path.read_text() for path in shell.folder.glob("traces/*")]
    assert traces and all(text[:2] + text[-3:] in ("", "[\n\n]\n") for text in traces)
