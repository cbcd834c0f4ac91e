"""Counts what an allreduce of 8 bytes between two ranks costs over UCX. Start it with run.sh.

Rank 0 runs under Callgrind and so comes last to each call, in which no time is spent waiting. The
figures are means, without the few costliest calls. The instructions above UCP are those outside
UCX's libraries, the C library's included.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from contenders import Contender, on_a_fast_wire

CALLS, USUAL_CALLS = 100, 94
UCX_LIBRARY = re.compile(r"/libuc[mpst](_\w+)?\.so")
OVER_TCP = ["UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "UCX_WARN_UNUSED_ENV_VARS=n"]


def own_costs(profile: str) -> tuple[Counter[str], int]:
    """The instructions of each object file, and the system calls of all."""
    instructions: Counter[str] = Counter()
    system_calls, current, is_callees = 0, "", False
    for line in profile.splitlines():
        if line.startswith("ob="):
            current = line[3:]
        elif line[:1].isdigit() and not is_callees:
            costs = [*map(int, line.split()[1:]), 0, 0]
            instructions[current] += costs[0]
            system_calls += costs[1]
        is_callees = line.startswith("calls=")
    return instructions, system_calls


def count(contender: Contender, settings: list[str], output: Path) -> str:
    callgrind = "valgrind -q --tool=callgrind --collect-systime=yes --separate-threads=yes"
    callgrind += " --zero-before=counted_call --dump-after=counted_call"
    callgrind += ' --compress-strings=no --compress-pos=no --callgrind-out-file="$0"'
    script = f'[ "${{TUTTI_RANK:-$PMIX_RANK}}" = 0 ] || exec "$@"; exec {callgrind} "$@"'
    *launcher, timer = contender.command
    ranks = ["env", *settings, "sh", "-fc", script, str(output), timer, "count", str(CALLS)]
    subprocess.run([*launcher, *ranks], check=True)
    calls = [own_costs(Path(f"{output}.{call + 1}-01").read_text()) for call in range(CALLS)]
    usual = sorted(calls, key=lambda costs: costs[0].total())[:USUAL_CALLS]
    instructions = sum((costs[0] for costs in usual), Counter[str]())
    system_calls = sum(costs[1] for costs in usual) / USUAL_CALLS
    within = sum(number for name, number in instructions.items() if UCX_LIBRARY.search(name))
    above = instructions.total() - within
    return f"{above / USUAL_CALLS:,.0f} | {within / USUAL_CALLS:,.0f} | {system_calls:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh counts", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--peers", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--keep", type=Path, help="a folder for Callgrind's profiles")
    arguments = parser.parse_args()
    print("| wire | library | instructions above UCP | within UCX | system calls |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for wire, settings in (("fast", []), ("TCP", OVER_TCP)):
            for contender in on_a_fast_wire(arguments.work, arguments.peers, 2):
                output = Path(arguments.keep or temporary) / f"{wire} {contender.name}"
                print(f"| {wire} | {contender.name} | {count(contender, settings, output)} |")


if __name__ == "__main__":
    main()
