"""One more call, message, buffer or team costs the same, however many others are pending."""

import re
import shutil
from pathlib import Path

import pytest

PROGRAM = Path(__file__).resolve().parents[2] / "contrib/bench/costs.c"
CASES = re.findall(r'(?m)^    \{"([a-z-]+)", ', PROGRAM.read_text())
FEW, STEPS = 1000, 200
CALLGRIND = "valgrind", "--tool=callgrind", "--instr-atstart=no", "--collect-atstart=no"


@pytest.mark.skipif(not shutil.which("valgrind"), reason="there is no valgrind")
@pytest.mark.parametrize("case", CASES)
def test_one_more_takes_at_most_twice_the_instructions_among_many(shell, case):
    program = shell.compile(PROGRAM, "costs", "-O1", "-pthread")
    sizes = dict(line.split() for line in shell.run(program).stdout.splitlines())
    assert list(sizes) == CASES
    many = int(sizes[case])
    done = shell.run(*CALLGRIND, "--callgrind-out-file=count", program, case, STEPS, FEW, many)

    counts, dumps = {}, {}
    for dump in shell.folder.glob("count.*"):
        text = dump.read_text()
        row, pending = re.search(r"Trigger: Client Request: (\S+) (\d+)", text).groups()
        counts[row, int(pending)] = int(re.search(r"(?m)^totals: (\d+)", text)[1]) // STEPS
        dumps[row, int(pending)] = dump
    rows = {line.split()[0] for line in done.stdout.splitlines()}
    assert case in rows
    for row in sorted(rows):
        print(f"{row}: {counts[row, FEW]} and {counts[row, many]} instructions")
        assert counts[row, FEW] > 100
        if counts[row, many] > 2 * counts[row, FEW]:
            profile = shell.run("callgrind_annotate", "--auto=no", dumps[row, many]).stdout
            pytest.fail(f"{row}: {counts}\n{profile[:4000]}")
