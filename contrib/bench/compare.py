"""Times Tutti and its peers in interleaved rounds, and prints the ratios. Start it with run.sh.

A machine's speed drifts, so all contenders stay started and take turns at each size, and only times
from the same round are compared. The ratio to a peer is the median over the rounds of its time
divided by Tutti's. The ratio at a size is the least of those: the one to the fastest peer there.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

from contenders import (
    HERE,
    OURS,
    SHARED,
    TUTTI,
    Contender,
    beside_the_floor,
    between_hosts,
    on_a_fast_wire,
    on_one_gpu,
    on_one_host,
    under_open_mpi,
)

COLLECTIVES = "allreduce broadcast reduce allgather reduce_scatter alltoall gather scatter barrier"
SHARED_FROM = 16 * 1024
ATTEMPTS = 4

Times = dict[int, float]
Round = dict[str, Times]


def bytes_between_hosts() -> int:
    ports = json.loads(subprocess.check_output(["ip", "-s", "-j", "link"]))
    return sum(port["stats64"]["rx"]["bytes"] for port in ports if "master" in port)


def stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


class Job:
    """A contender's ranks, which sleep between its turns."""

    def __init__(self, contender: Contender, ranks: int, largest: int, folder: str) -> None:
        self.name = contender.name
        self.crosses = "--host" in contender.command
        prefix = f"{folder}/{id(self)}-"
        self.pipes = []
        for rank in range(ranks):
            os.mkfifo(f"{prefix}{rank}")
            self.pipes.append(os.open(f"{prefix}{rank}", os.O_RDWR))
        command = [*contender.command, contender.buffers, str(largest), prefix]
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
        self.time("barrier", 8)

    def time(self, collective: str, size: int) -> float:
        """A turn is taken again if the hypervisor stole more than 5% of the cores' time."""
        for _ in range(ATTEMPTS):
            start, stolen = time.monotonic(), stolen_seconds()
            result = self.take_turn(collective, size)
            if stolen_seconds() - stolen <= (time.monotonic() - start) * (os.cpu_count() or 1) / 20:
                break
        return result

    def take_turn(self, collective: str, size: int) -> float:
        checks_bytes = self.crosses and size >= 1 << 20
        before = bytes_between_hosts() if checks_bytes else 0
        for pipe in self.pipes:
            os.write(pipe, f"{collective} {size}\n".encode())
        answer = next(
            (line for line in self.process.stdout or () if line.startswith("time ")), None
        )
        if not answer:
            sys.exit(f"{self.name} failed in {collective} of {size} bytes")
        if checks_bytes and bytes_between_hosts() - before < size:
            sys.exit(f"{self.name} did not send its data over the network")
        return float(answer.split()[1])

    def close(self) -> None:
        for pipe in self.pipes:
            os.close(pipe)
        self.process.communicate()


def measure(jobs: list[Job], collective: str, sizes: list[int], count: int) -> list[Round]:
    rounds: list[Round] = []
    for number in range(count):
        print(f"{collective}: round {number + 1} of {count}", end="\r", file=sys.stderr)
        rounds.append({job.name: {} for job in jobs})
        for turn, size in enumerate(sizes):
            first = (number + turn) % len(jobs)
            for job in jobs[first:] + jobs[:first]:
                rounds[-1][job.name][size] = job.time(collective, size)
    print(file=sys.stderr)
    return rounds


def ratio(rounds: list[Round], name: str, size: int) -> float:
    peers = [peer for peer in rounds[0] if peer not in OURS]
    return min(median(one[peer][size] / one[name][size] for one in rounds) for peer in peers)


def report(collective: str, rounds: list[Round], sizes: list[int]) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {name: [] for name in OURS if name in rounds[0]}
    print(f"\n{collective}: median microseconds, and the fastest peer's time over Tutti's")
    heads = [*rounds[0], *(f"x {name}" for name in ratios)]
    print(f"{'bytes':>9}" + "".join(f"{head[-13:]:>14}" for head in heads))
    for size in sizes:
        row = [median(one[name][size] for one in rounds) for name in rounds[0]]
        for name, values in ratios.items():
            row.append(ratio(rounds, name, size))
            if name != SHARED or size >= SHARED_FROM:
                values.append(row[-1])
        print(f"{size:>9}" + "".join(f"{value:>14.2f}" for value in row))
    summarise(ratios)
    return ratios


def summarise(ratios: dict[str, list[float]]) -> None:
    titles = {TUTTI: "ordinary buffers", SHARED: "tutti_alloc buffers from 16 KiB"}
    for name, values in ratios.items():
        if values:
            mean, least = geometric_mean(values), min(values)
            print(f"  {titles.get(name, name)}: geometric mean {mean:.2f}x, least {least:.2f}x")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--peers", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "-c",
        "--collective",
        action="append",
        choices=[*COLLECTIVES.split(), "all"],
        help="default: allreduce",
    )
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--hosts", type=int, default=1, help="network namespaces; needs root")
    parser.add_argument("--two-links", default="", metavar="RATE", help="of 400mbit each, say")
    parser.add_argument("--gpu", choices=["back-to-back", "kernel-between"], help="allreduce there")
    parser.add_argument("--mpi", action="store_true", help="Tutti as Open MPI's UCC")
    parser.add_argument("--fast-wire", action="store_true", help="UCX's shared memory, for RDMA")
    parser.add_argument("--floor", action="store_true", help="beside a bare allreduce of 2 ranks")
    parser.add_argument("--start-up", action="store_true", help="time joining and leaving a job")
    parser.add_argument("--factor", type=float, default=2, help="between sizes (default 2)")
    parser.add_argument("--python", default="python3", help="for --gpu: one with PyTorch for CUDA")
    parser.add_argument("--without", action="append", default=[], help="a peer to leave out")
    parser.add_argument(
        "--against",
        action="append",
        metavar="TUTTI_X=V",
        help="in place of the peers: Tutti with that in its environment; may be repeated",
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--smallest", type=int, default=8, help="bytes (default 8)")
    parser.add_argument("--largest", type=int, default=64 << 20, help="bytes (default 64 MiB)")
    parser.add_argument("--save", type=Path, help="write every round's times to this JSON file")
    arguments = parser.parse_args()
    if (
        arguments.ranks < 2
        or arguments.rounds < 1
        or min(arguments.largest, arguments.smallest) < 8
    ):
        parser.error("it takes at least 2 ranks, 1 round and 8 bytes")
    if arguments.floor and arguments.ranks != 2:
        parser.error("--floor takes 2 ranks")
    if arguments.factor < 1.01:
        parser.error("the factor must be at least 1.01")
    if arguments.hosts < 1 or arguments.ranks % arguments.hosts:
        parser.error("the hosts must divide the ranks evenly")
    return arguments


def enter_network(hosts: int, rate: str = "") -> None:
    """Starts this program again beside the hosts, unless it is there already."""
    if not Path("/run/netns/h0").exists():
        script = f'"{HERE.parent}/network.sh" {hosts} {shlex.quote(rate)} && exec "$@"'
        os.execvp(
            "unshare", ["unshare", "-nm", "sh", "-c", script, "sh", sys.executable, *sys.argv]
        )


def time_start_up(contenders: list[Contender], count: int) -> list[Round]:
    def slowest_rank(contender: Contender) -> float:
        output = subprocess.check_output(contender.command, text=True)
        return max(float(line.split()[1]) for line in output.splitlines() if line[:5] == "time ")

    plain = [one for one in contenders if one.name != SHARED]
    return [{one.name: {0: slowest_rank(one)} for one in plain} for _ in range(count)]


def time_collectives(
    contenders: list[Contender], arguments: argparse.Namespace
) -> dict[str, list[Round]]:
    wanted = arguments.collective or ["allreduce"]
    sweep, size = [], min(arguments.smallest, arguments.largest)
    while size < arguments.largest:
        sweep.append(size)
        size = max(int(size * arguments.factor) // 4 * 4, size + 4)
    sweep.append(arguments.largest)
    everything: dict[str, list[float]] = {}
    saved = {}
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Job(one, arguments.ranks, arguments.largest, folder) for one in contenders]
        for collective in COLLECTIVES.split() if "all" in wanted else wanted:
            sizes = [8] if collective == "barrier" else sweep
            saved[collective] = measure(jobs, collective, sizes, arguments.rounds)
            for name, values in report(collective, saved[collective], sizes).items():
                everything.setdefault(name, []).extend(values)
        for job in jobs:
            job.close()
    if len(saved) > 1:
        print("\nAll collectives")
        summarise(everything)
    return saved


def main() -> None:
    arguments = parse_arguments()
    if arguments.gpu:
        way = f"cuda,{arguments.gpu}"
        contenders = on_one_gpu(
            arguments.work, arguments.peers, arguments.ranks, arguments.python, way
        )
    elif arguments.hosts > 1:
        enter_network(arguments.hosts, arguments.two_links)
        contenders = between_hosts(
            arguments.work, arguments.peers, arguments.ranks, arguments.hosts
        )
    else:
        layout = under_open_mpi if arguments.mpi else on_one_host
        layout = beside_the_floor if arguments.floor else layout
        layout = on_a_fast_wire if arguments.fast_wire else layout
        contenders = layout(arguments.work, arguments.peers, arguments.ranks)
    if arguments.against:
        *launcher, timer = contenders[0].command
        contenders = contenders[:1] + [
            Contender(setting, [*launcher, "env", *setting.split(), timer])
            for setting in arguments.against
        ]
    contenders = [one for one in contenders if one.name not in arguments.without]
    if arguments.start_up:
        saved = {"start-up": time_start_up(contenders, arguments.rounds)}
        report("start-up", saved["start-up"], [0])
    else:
        saved = time_collectives(contenders, arguments)
    if arguments.save:
        result = {"format": "tutti-bench", "version": "1.0", "microseconds": saved}
        arguments.save.write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main()
