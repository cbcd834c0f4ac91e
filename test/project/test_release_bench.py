"""The options that contrib/bench/run.sh had in release 0.1.0. Nothing is timed here."""

import re
import shlex
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[2] / "contrib/bench"
sys.path.insert(0, str(BENCH))

import compare  # noqa: E402

COLLECTIVES = "allreduce broadcast reduce allgather reduce_scatter alltoall gather scatter barrier"


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        *((f"-c {name}", "collective", [name]) for name in COLLECTIVES.split()),
        ("--collective all", "collective", ["all"]),
        ("-n 8 --start-up", "start_up", True),
        ("--ranks 4 --hosts 2", "hosts", 2),
        ("--gpu back-to-back", "gpu", "back-to-back"),
        ("--gpu kernel-between --python mine", "python", "mine"),
        ("--mpi --rounds 3", "mpi", "openmpi"),
        ("--floor --factor 8", "floor", True),
        ("--without MPICH --without 'OMPI + UCC'", "without", ["MPICH", "OMPI + UCC"]),
        ("--against TUTTI_TUNE=shm/ring", "against", ["TUTTI_TUNE=shm/ring"]),
        ("--smallest 16 --largest 4096 --save a.json", "largest", 4096),
    ],
)
def test_a_comparison_takes_its_options(monkeypatch, line, name, value):
    monkeypatch.setattr(sys, "argv", ["run.sh", "--work", ".", "--peers", ".", *shlex.split(line)])
    assert getattr(compare.parse_arguments(), name) == value


# These scripts import matplotlib or PyTorch, so they are read and not run.
@pytest.mark.parametrize(
    ("command", "script", "options"),
    [
        ("table", "table.py", "folder"),
        ("plot", "plot.py", "results -o --output -c --collective --title"),
        ("torch", "compare_torch.py", "--device --rounds"),
    ],
)
def test_the_other_commands_declare_their_options(command, script, options):
    assert f"run.sh {command} " in (BENCH / "run.sh").read_text()
    declared = re.findall(r'add_argument\(\s*((?:"[\w-]+",\s*)+)', (BENCH / script).read_text())
    assert set(options.split()) <= set(re.findall(r"[\w-]+", " ".join(declared)))
