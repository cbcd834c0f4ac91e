"""Times Tutti and its peers in interleaved rounds, and prints the ratios. Start it with run.sh.

A machine's speed drifts, so all contenders stay started and take turns at each size, and only times
from the same round are compared. The ratio to a peer is the median over the rounds of its time
divided by Tutti's. The ratio at a size is the least of those: the one to the fastest peer there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

COLLECTIVES = "allreduce broadcast reduce allgather reduce_scatter alltoall gather scatter barrier"
SHARED_FROM = 16 * 1024
TUTTI, SHARED, ENQUEUED, STAGED = OURS = "Tutti", "tutti_alloc", "enqueued", "staged"
WITH_UCC = ["--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100"]
HERE = Path(__file__).resolve().parent

Times = dict[int, float]
Round = dict[str, Times]


@dataclass
class Contender:
    name: str
    command: list[str]
    buffers: str = "plain"


def openmpi_launcher(peers: Path, ranks: int) -> list[str]:
    command = [f"{peers}/openmpi/bin/mpirun", "--allow-run-as-root", "-n", str(ranks)]
    if ranks <= len(os.sched_getaffinity(0)):
        return command
    return [*command, "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]


def on_one_host(work: Path, peers: Path, ranks: int) -> list[Contender]:
    tutti = [f"{work}/prefix/bin/tutti", "run", "-n", str(ranks), f"{work}/timer-tutti"]
    crowded = ranks > len(os.sched_getaffinity(0))
    openmpi = openmpi_launcher(peers, ranks) + ([] if crowded else ["--bind-to", "core"])
    openmpi += ["--mca", "btl", "self,sm"]
    contenders = [
        Contender(TUTTI, tutti),
        Contender(SHARED, tutti, buffers="shared"),
        Contender("Open MPI", [*openmpi, f"{work}/timer-openmpi"]),
        Contender("OMPI + UCC", [*openmpi, *WITH_UCC, f"{work}/timer-openmpi"]),
    ]
    # MPICH has no switch to yield its core, and takes milliseconds a call when it must share one.
    if not crowded:
        mpich = [f"{peers}/mpich/bin/mpiexec", "-n", str(ranks), "-bind-to", "core"]
        contenders.append(Contender("MPICH", [*mpich, f"{work}/timer-mpich"]))
    return contenders


def between_hosts(work: Path, peers: Path, ranks: int, hosts: int) -> list[Contender]:
    """One mpirun starts all contenders, so that they are placed and bound alike."""
    slots = ",".join(f"h{host}:{ranks // hosts}" for host in range(hosts))
    agent = ["--mca", "plm_rsh_agent", str(HERE.parent / "enter_host.sh"), "--host", slots]
    agent += ["--mca", "btl_tcp_if_include", "10.77.0.0/24"]
    mpirun = [*openmpi_launcher(peers, ranks), *agent, "--bind-to", "none"]
    if "--oversubscribe" in mpirun:
        mpirun, pinned = mpirun[:-2], []
    else:
        pinned = ["sh", "-c", 'exec taskset -c "$PMIX_RANK" "$@"', "sh"]
    timer = [*pinned, f"{work}/timer-openmpi"]
    # UCX's own segments are too small for TCP; these are the size that Tutti gives it.
    segments = ["-x", "UCX_TCP_TX_SEG_SIZE=512k", "-x", "UCX_TCP_RX_SEG_SIZE=512k"]
    over_ucx = ["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any"]
    over_ucx += ["--mca", "pml_ucx_devices", "any", "-x", "UCX_NET_DEVICES=eth0"]
    over_ucx += ["-x", "UCX_TLS=" + ("tcp,self" if ranks == hosts else "tcp,sysv,self"), *segments]
    gloo = [f"{peers}/torch/bin/python", str(HERE / "timer_torch.py"), "gloo"]
    return [
        Contender(TUTTI, [*mpirun, *pinned, f"{work}/timer-tutti"]),
        Contender("Open MPI", [*mpirun, "--mca", "pml", "ob1", *timer]),
        Contender("OMPI + UCC", [*mpirun, *over_ucx, *WITH_UCC, *timer]),
        Contender(
            "Gloo",
            [*mpirun, "-x", "GLOO_SOCKET_IFNAME=eth0", "-x", "TORCH_CPP_LOG_LEVEL=ERROR", *gloo],
        ),
    ]


def on_one_gpu(work: Path, peers: Path, ranks: int, python: str, way: str) -> list[Contender]:
    tutti = [f"{work}/prefix/bin/tutti", "run", "-n", str(ranks), f"{work}/timer-cuda-tutti"]
    mpirun = [*openmpi_launcher(peers, ranks), "--mca", "btl", "self,sm"]
    aware = [
        "--mca",
        "opal_cuda_support",
        "1",
        "--mca",
        "pml",
        "ucx",
        "--mca",
        "pml_ucx_tls",
        "any",
    ]
    aware += ["--mca", "pml_ucx_devices", "any", "-x", "UCX_TLS=self,sm,cuda_copy,cuda_ipc"]
    torch = [*mpirun, "--bind-to", "none", "-x", "GLOO_SOCKET_IFNAME=lo"]
    torch += ["-x", "NCCL_SOCKET_IFNAME=lo", python, str(HERE / "timer_torch.py")]
    return [
        Contender(TUTTI, tutti, way),
        Contender(SHARED, tutti, f"{way},shared"),
        Contender(ENQUEUED, tutti, f"{way},enqueued"),
        Contender(STAGED, tutti, f"{way},staged"),
        Contender("Open MPI", [*mpirun, *aware, f"{work}/timer-cuda-openmpi"], way),
        Contender("OMPI + UCC", [*mpirun, *aware, *WITH_UCC, f"{work}/timer-cuda-openmpi"], way),
        Contender("Gloo", [*torch, "gloo"], way),
        Contender("NCCL", [*torch, "cpu:gloo,cuda:nccl"], way),
    ]


def bytes_between_hosts() -> int:
    ports = json.loads(subprocess.check_output(["ip", "-s", "-j", "link"]))
    return sum(port["stats64"]["rx"]["bytes"] for port in ports if "master" in port)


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
    parser.add_argument("--gpu", choices=["back-to-back", "kernel-between"], help="allreduce there")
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
    if arguments.ranks < 2 or arguments.rounds < 1 or arguments.largest < 8:
        parser.error("it takes at least 2 ranks, 1 round and 8 bytes")
    if arguments.hosts < 1 or arguments.ranks % arguments.hosts:
        parser.error("the hosts must divide the ranks evenly")
    return arguments


def enter_network(hosts: int) -> None:
    """Starts this program again beside the hosts, unless it is there already."""
    if not Path("/run/netns/h0").exists():
        script = f'"{HERE.parent}/network.sh" {hosts} && exec "$@"'
        os.execvp(
            "unshare", ["unshare", "-nm", "sh", "-c", script, "sh", sys.executable, *sys.argv]
        )


def main() -> None:
    arguments = parse_arguments()
    wanted = arguments.collective or ["allreduce"]
    if arguments.gpu:
        way = f"cuda,{arguments.gpu}"
        contenders = on_one_gpu(
            arguments.work, arguments.peers, arguments.ranks, arguments.python, way
        )
    elif arguments.hosts > 1:
        enter_network(arguments.hosts)
        contenders = between_hosts(
            arguments.work, arguments.peers, arguments.ranks, arguments.hosts
        )
    else:
        contenders = on_one_host(arguments.work, arguments.peers, arguments.ranks)
    if arguments.against:
        *launcher, timer = contenders[0].command
        contenders = contenders[:1] + [
            Contender(setting, [*launcher, "env", *setting.split(), timer])
            for setting in arguments.against
        ]
    contenders = [one for one in contenders if one.name not in arguments.without]
    folder = tempfile.TemporaryDirectory()
    jobs = [Job(one, arguments.ranks, arguments.largest, folder.name) for one in contenders]
    everything: dict[str, list[float]] = {}
    saved = {}
    for collective in COLLECTIVES.split() if "all" in wanted else wanted:
        largest = 8 if collective == "barrier" else arguments.largest
        sizes = [1 << bits for bits in range(3, largest.bit_length())]
        sizes = [size for size in sizes if size >= arguments.smallest] or sizes[-1:]
        saved[collective] = measure(jobs, collective, sizes, arguments.rounds)
        for name, values in report(collective, saved[collective], sizes).items():
            everything.setdefault(name, []).extend(values)
    for job in jobs:
        job.close()
    folder.cleanup()
    if len(saved) > 1:
        print("\nAll collectives")
        summarise(everything)
    if arguments.save:
        result = {"format": "tutti-bench", "version": "1.0", "microseconds": saved}
        arguments.save.write_text(json.dumps(result, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
