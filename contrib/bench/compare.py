"""Times Tutti and its peers in interleaved rounds, and prints the ratios. Start it with run.sh.

A machine's speed drifts, so only times from the same round are compared. The ratio at a size is the
median over the rounds of the fastest peer's time divided by Tutti's.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

COLLECTIVES = "allreduce broadcast reduce allgather reduce_scatter alltoall gather scatter barrier"
SHARED_FROM = 16 * 1024
TUTTI, SHARED = "Tutti", "tutti_alloc"

Times = dict[int, float]
Round = dict[str, Times]


@dataclass
class Contender:
    name: str
    command: list[str]
    buffers: str = "plain"
    environment: dict[str, str] = field(default_factory=dict)


def on_one_host(work: Path, peers: Path, ranks: int) -> list[Contender]:
    tutti = [f"{work}/prefix/bin/tutti", "run", "-n", str(ranks), f"{work}/timer-tutti"]
    openmpi = [f"{peers}/openmpi/bin/mpirun", "--allow-run-as-root", "-n", str(ranks)]
    mpich = [f"{peers}/mpich/bin/mpiexec", "-n", str(ranks)]
    crowded = ranks > len(os.sched_getaffinity(0))
    if crowded:
        openmpi += ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    else:
        openmpi += ["--bind-to", "core"]
    ucc = ["--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100"]
    contenders = [
        Contender(TUTTI, tutti),
        Contender(SHARED, tutti, buffers="shared"),
        Contender("Open MPI", [*openmpi, f"{work}/timer-openmpi"]),
        Contender("OMPI + UCC", [*openmpi, *ucc, f"{work}/timer-openmpi"]),
    ]
    # This MPICH never yields its core, and takes milliseconds a call when it must share one.
    if not crowded:
        contenders.append(Contender("MPICH", [*mpich, "-bind-to", "core", f"{work}/timer-mpich"]))
    return contenders


def run(contender: Contender, collective: str, sizes: list[int]) -> Times:
    command = [*contender.command, collective, contender.buffers, *map(str, sizes)]
    environment = os.environ | contender.environment
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    rows = [line.split() for line in done.stdout.splitlines()]
    times = {int(row[0]): float(row[1]) for row in rows if len(row) == 2 and row[0].isdigit()}
    if done.returncode != 0 or sorted(times) != sizes:
        sys.exit(f"{contender.name} failed:\n{' '.join(command)}\n{done.stdout}{done.stderr}")
    return times


def measure(contenders: list[Contender], collective: str, sizes: list[int], count: int) -> list[Round]:
    rounds = []
    for number in range(count):
        print(f"{collective}: round {number + 1} of {count}", end="\r", file=sys.stderr)
        first = number % len(contenders)
        order = contenders[first:] + contenders[:first]
        rounds.append({one.name: run(one, collective, sizes) for one in order})
    print(file=sys.stderr)
    return rounds


def ratio(rounds: list[Round], name: str, size: int) -> float:
    peers = [peer for peer in rounds[0] if peer not in (TUTTI, SHARED)]
    return median(min(one[peer][size] for peer in peers) / one[name][size] for one in rounds)


def report(collective: str, rounds: list[Round], sizes: list[int]) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {name: [] for name in (TUTTI, SHARED) if name in rounds[0]}
    print(f"\n{collective}: median microseconds, and the fastest peer's time over Tutti's")
    heads = [*rounds[0], *(f"x {name}" for name in ratios)]
    print(f"{'bytes':>9}" + "".join(f"{head:>14}" for head in heads))
    for size in sizes:
        row = [median(one[name][size] for one in rounds) for name in rounds[0]]
        for name, values in ratios.items():
            row.append(ratio(rounds, name, size))
            if name == TUTTI or size >= SHARED_FROM:
                values.append(row[-1])
        print(f"{size:>9}" + "".join(f"{value:>14.2f}" for value in row))
    summarise(ratios)
    return ratios


def summarise(ratios: dict[str, list[float]]) -> None:
    titles = {TUTTI: "ordinary buffers", SHARED: "tutti_alloc buffers from 16 KiB"}
    for name, values in ratios.items():
        if values:
            mean, least = geometric_mean(values), min(values)
            print(f"  {titles[name]}: geometric mean {mean:.2f}x, least {least:.2f}x")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--peers", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("-c", "--collective", action="append", choices=[*COLLECTIVES.split(), "all"], help="default: allreduce")
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--largest", type=int, default=64 << 20, help="bytes (default 64 MiB)")
    parser.add_argument("--save", type=Path, help="write every round's times to this JSON file")
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.rounds < 1 or arguments.largest < 8:
        parser.error("it takes at least 2 ranks, 1 round and 8 bytes")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    wanted = arguments.collective or ["allreduce"]
    contenders = on_one_host(arguments.work, arguments.peers, arguments.ranks)
    everything: dict[str, list[float]] = {}
    saved = {}
    for collective in COLLECTIVES.split() if "all" in wanted else wanted:
        largest = 8 if collective == "barrier" else arguments.largest
        sizes = [1 << bits for bits in range(3, largest.bit_length())]
        saved[collective] = measure(contenders, collective, sizes, arguments.rounds)
        for name, values in report(collective, saved[collective], sizes).items():
            everything.setdefault(name, []).extend(values)
    if len(saved) > 1:
        print("\nAll collectives")
        summarise(everything)
    if arguments.save:
        result = {"format": "tutti-bench", "version": "1.0", "microseconds": saved}
        arguments.save.write_text(json.dumps(result, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
