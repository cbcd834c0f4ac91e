"""Bash completion, in an interactive bash that finds it where `make install` has put it."""

import re
import shlex
from pathlib import Path

import pytest

BASH_COMPLETION = Path("/usr/share/bash-completion/bash_completion")
pytestmark = pytest.mark.skipif(not BASH_COMPLETION.exists(), reason="it needs bash-completion")

SET_UP = rf"""
source {BASH_COMPLETION}
bind '"\C-t": insert-completions'
bind -x '"\C-p": printf "%s\n" "$READLINE_LINE" >>lines; READLINE_LINE='
"""


@pytest.fixture
def typed(shell):
    """Types each string of keys into bash, and returns what the line then holds."""

    def type_lines(*keys):
        (shell.folder / "lines").unlink(missing_ok=True)
        (shell.folder / "keys").write_text(SET_UP + "".join(f"{one}\x10\n" for one in keys))
        places = {"XDG_DATA_DIRS": f"{shell.prefix}/share", "HOME": str(shell.folder)}
        places |= {"INPUTRC": "/dev/null", "TERM": "dumb"}
        done = shell.run("sh", "-c", "exec bash --norc -i <keys", env=places)
        assert not re.search(r"(?m)bash: (?!cannot set terminal|no job control)", done.stderr)
        return (shell.folder / "lines").read_text().splitlines()

    return type_lines


@pytest.fixture
def offered(typed):
    """Returns all that bash offers for the last word of a line."""

    def complete(line):
        (result,) = typed(f"{line}\x14")
        return set() if result == line else set(result[len(re.sub(r"[^ =]*$", "", line)) :].split())

    return complete


def commands(shell):
    return re.findall(r"(?m)^  (\w+)  ", shell.tutti("--help").stdout)


def test_the_commands_are_those_of_the_program(shell, source, offered):
    known = set(re.findall(r'\{"(\w+)", "', (source / "src/tools/main.c").read_text()))
    assert len(known) > 6 and offered("tutti ") == known | {"--help", "--version"}


def test_each_command_offers_the_options_that_it_takes(shell, source, offered):
    for command in commands(shell):
        tools = source / "src/tools"
        code = "".join(path.read_text() for path in tools.glob(f"**/{command}.c"))
        taken = re.findall(r'\{\s*"([\w-]+)",\s+\w+_argument,\s+NULL,\s+([^}]+)\}', code)
        assert taken or command in ("mpirun", "nccl"), command
        found = offered(f"tutti {command} -")
        for name, letter in taken:
            assert {f"--{name}", "-" + letter.strip("'")} & found, (command, name)
        unknown = {word for word in found if word[1] == "-"} - {f"--{name}" for name, _ in taken}
        assert unknown == {"--help"}, command


def test_an_option_that_takes_a_value_is_never_followed_by_options(shell, offered, typed):
    for command in set(commands(shell)) - {"mpirun", "nccl"}:
        options = sorted(offered(f"tutti {command} -") - {"--help", "--compare"})
        lines = typed(*(f"tutti {command} {option} --hel\t" for option in options))
        for option, line in zip(options, lines, strict=True):
            # The unknown option stops the command before it works, unless it is taken for the value.
            said = shell.tutti(command, option, "--unheard-of", "--unknown", status=2).stderr
            is_flag = "unknown option --unheard-of" in said
            assert line.endswith("--help ") == is_flag, line


def test_the_collectives_are_those_that_each_command_takes(shell, offered):
    header = (shell.prefix / "include/tutti_team_lib.h").read_text()
    (body,) = re.findall(r"enum \w* ?\{([^}]*TUTTI_BARRIER[^}]*)\}", header)
    names = {name.lower() for name in re.findall(r"TUTTI_(\w+)", body)} | {"sendrecv", "fold"}
    # Each of these lines is refused for another reason if the collective is right.
    for before, after in [("perf", "-b 2 -e 1"), ("plan", "none -n 2"), ("tune -c", "")]:
        said = {n: shell.tutti(*f"{before} {n} {after}".split(), status=2).stderr for n in names}
        taken = {name for name in names if "is not a collective" not in said[name]}
        assert len(taken) > 10 and offered(f"tutti {before} ") == taken


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("perf allreduce -d float", "float8_e4m3 float8_e5m2 float16 float32 float64"),
        ("perf --type=b", "bfloat16 bool"),
        ("perf --op m", "min max"),
        ("perf --memory ", "host shared cuda cuda-shared"),
        ("perf --compression ", "none bfloat16 int8 mxfp8"),
        ("perf --reproducible=", "serial tree"),
        ("perf --reproducible allg", "allgather allgatherv"),
        ("perf -n 2 --type=int8 --json sca", "scan scatter scatterv"),
        ("perf -b ", ""),
        ("perf --json=", ""),
        ("tune --memory ", "host cuda"),
        ("info --memory ", "host cuda"),
        ("plan --link ", "network shm"),
        ("plan -n 4 alltoall ", "pairwise bruck"),
        ("plan nonsense ", ""),
        ("run -n ", ""),
        ("nonsense ", ""),
    ],
)
def test_values_are_offered_where_they_can_be_listed(offered, line, values):
    assert offered(f"tutti {line}") == set(values.split())


def test_files_and_the_program_to_run_are_completed(shell, typed):
    (shell.folder / "some dumps").mkdir()
    (shell.folder / "some.json").touch()
    (shell.folder / "application").touch(mode=0o755)
    (shell.folder / "own").symlink_to(shell.prefix / "bin")
    cases = {
        "tutti diagnose some.": "json ",
        "tutti diagnose --export-torch so": r"me\ dumps/",
        "tutti tune -o some.": "json ",
        "tutti tune --output=some.": "json ",
        "tutti perf --compare some.json some.": "json ",
        "tutti run -n 2 ./appl": "ication ",
        "tutti run --grace=1s --no-bind -n2 ./application --ranks some.": "json ",
        "tutti run --grace=1s -n 2 tutti perf allr": "educe ",
        "tutti nccl tutti pl": "an ",
        "tutti mpirun --host a:2 -x A=b -n 2 ./appl": "ication ",
        "tutti mpirun --host a:2 -x A=b -n 2 tutti perf allr": "educe ",
        "tutti mpirun --hostfile some.": "json ",
        "~/own/tutti pe": "rf ",
    }
    assert typed(*(f"{line}\t" for line in cases)) == [a + b for a, b in cases.items()]


def test_completing_runs_nothing_that_was_typed(shell, typed):
    danger = "$(touch ran)"
    words = [danger, shlex.quote(danger), "`touch${IFS}ran`", "--a[$(touch${IFS}ran)]"]
    starts = ["", "perf ", "perf --type ", "plan ", "run ", "mpirun ", "diagnose --job "]
    typed(
        *(f"tutti {start}{word}{end}\t" for start in starts for word in words for end in ("", " "))
    )
    typed("tutti tune -o tuned.conf -n 2 --hosts \t", "tutti run -n 1 --grace \t touch ran")
    assert {path.name for path in shell.folder.iterdir()} <= {"keys", "lines", ".bash_history"}
