"""Times Tutti and its peers in interleaved rounds, and prints the ratios. Start it with run.sh.

A ratio is the fastest peer's time over Tutti's. On one host there are two ways of timing: each call
after a barrier, or calls back to back with the root going round. The time of a cache line between
the cores is taken around each timing, and only timings at the same distance are compared.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

from contenders import (
    HERE,
    MPIS,
    TUTTI,
    Contender,
    beside_the_floor,
    between_hosts,
    on_a_fast_wire,
    on_one_gpu,
    on_one_host,
    tutti_with,
    under_mpi,
)
from points import COLLECTIVES, Point, points_of, size_list, size_of
from report import report
from results import PLAIN_WAY, WAYS, save
from turns import measure, measure_start_up


def has_ways(arguments: argparse.Namespace) -> bool:
    return not (arguments.gpu or arguments.hosts > 1 or arguments.fast_wire or arguments.start_up)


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
    links = parser.add_mutually_exclusive_group()
    links.add_argument("--rate", default="", help="of each host's link: 1gbit, say")
    links.add_argument("--two-links", default="", metavar="RATE", help="of 400mbit each, say")
    parser.add_argument("--gpu", choices=["back-to-back", "kernel-between"], help="allreduce there")
    parser.add_argument(
        "--mpi",
        nargs="?",
        const="openmpi",
        choices=MPIS,
        help="one program of that MPI (default: openmpi), with and without Tutti",
    )
    parser.add_argument("--fast-wire", action="store_true", help="UCX's shared memory, for RDMA")
    parser.add_argument("--floor", action="store_true", help="beside a bare allreduce of 2 ranks")
    parser.add_argument("--start-up", action="store_true", help="time joining and leaving a job")
    parser.add_argument("--factor", type=float, default=2, help="between sizes (default 2)")
    parser.add_argument("--sizes", type=size_list, help="in place of a sweep: 8,96,200000,4M, say")
    parser.add_argument("--way", action="append", choices=WAYS, help="on one host; default: both")
    parser.add_argument("--every-peer", action="store_true", help="not only the fastest's time")
    parser.add_argument("--python", default="python3", help="for --gpu: one with PyTorch for CUDA")
    parser.add_argument("--without", action="append", default=[], help="a peer to leave out")
    parser.add_argument(
        "--against",
        action="append",
        metavar="TUTTI_X=V",
        help="in place of the peers: Tutti with that in its environment; may be repeated",
    )
    parser.add_argument("--with-peers", action="store_true", help="keep them under --against")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="for more timings at a distance that has few; default: half as long as the rounds",
    )
    parser.add_argument("--smallest", type=size_of, default=8, help="bytes (default 8)")
    parser.add_argument("--largest", type=size_of, default=64 << 20, help="bytes (default 64 MiB)")
    parser.add_argument("--save", type=Path, help="write every timing to this JSON file")
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")
    if any("=" not in word for words in arguments.against or [] for word in words.split()):
        parser.error("--against takes settings of the form NAME=VALUE")
    if arguments.floor and arguments.ranks != 2:
        parser.error("--floor takes 2 ranks")
    if not 0 <= (arguments.patience or 0) < 1e6:
        parser.error("the patience is a number of seconds")
    if arguments.factor < 1.01:
        parser.error("the factor must be at least 1.01")
    if arguments.hosts < 1 or arguments.ranks % arguments.hosts:
        parser.error("the hosts must divide the ranks evenly")
    if (arguments.rate or arguments.two_links) and arguments.hosts == 1:
        parser.error("--rate and --two-links need --hosts")
    if arguments.way and not has_ways(arguments):
        parser.error("--way is not for --hosts, --fast-wire, --gpu or --start-up")
    if arguments.floor and set(arguments.collective or []) - {"allreduce", "barrier"}:
        parser.error("the floor has only allreduce and barrier")
    if arguments.save and not arguments.save.parent.is_dir():
        parser.error(f"--save: there is no folder {arguments.save.parent}")
    return arguments


def enter_network(hosts: int, *links: str) -> None:
    """Starts this program again beside the hosts, unless it is there already."""
    if not Path("/run/netns/h0").exists():
        script = f'"{HERE.parent}/network.sh" {hosts} {shlex.join(links)} && exec "$@"'
        os.execvp(
            "unshare", ["unshare", "-nm", "sh", "-c", script, "sh", sys.executable, *sys.argv]
        )


def choose_contenders(arguments: argparse.Namespace) -> list[Contender]:
    if arguments.gpu:
        way = f"cuda,{arguments.gpu}"
        contenders = on_one_gpu(
            arguments.work, arguments.peers, arguments.ranks, arguments.python, way
        )
    elif arguments.hosts > 1:
        links = [arguments.rate, "one-link"] if arguments.rate else [arguments.two_links]
        enter_network(arguments.hosts, *links)
        contenders = between_hosts(
            arguments.work, arguments.peers, arguments.ranks, arguments.hosts
        )
    elif arguments.mpi and not (arguments.floor or arguments.fast_wire):
        contenders = under_mpi(
            arguments.work, arguments.peers, arguments.ranks, MPIS[arguments.mpi]
        )
    else:
        layout = beside_the_floor if arguments.floor else on_one_host
        layout = on_a_fast_wire if arguments.fast_wire else layout
        contenders = layout(arguments.work, arguments.peers, arguments.ranks)
    if arguments.against:
        tutti, settings = contenders[0], dict.fromkeys(arguments.against)
        kept = contenders if arguments.with_peers else [tutti]
        contenders = [*kept, *(tutti_with(tutti, one, one.split()) for one in settings)]
    optional = [one.name for one in contenders if one.name != TUTTI]
    if unknown := set(arguments.without) - set(optional):
        sys.exit(f"--without {unknown.pop()}: this layout has {'; '.join(optional)}")
    return [one for one in contenders if one.name not in arguments.without]


def choose_points(arguments: argparse.Namespace) -> list[Point]:
    sweep, size = [], min(arguments.smallest, arguments.largest)
    while size < arguments.largest:
        sweep.append(size)
        size = max(int(size * arguments.factor) // 4 * 4, size + 4)
    sizes = arguments.sizes or [*sweep, arguments.largest]
    return points_of(arguments.collective or ["allreduce"], sizes)


def main() -> None:
    arguments = parse_arguments()
    contenders = choose_contenders(arguments)
    if arguments.start_up:
        results = measure_start_up(contenders, arguments.rounds)
    else:
        ways = (arguments.way or WAYS) if has_ways(arguments) else [PLAIN_WAY]
        names = [contender.name for contender in contenders]
        plan = {(way, point): names for point in choose_points(arguments) for way in ways}
        results = measure(contenders, arguments.ranks, plan, arguments.rounds, arguments.patience)
    if arguments.save:
        save(results, arguments.save)
    usual = MPIS[arguments.mpi].usual if arguments.mpi else []
    report(results, arguments.every_peer or not has_ways(arguments), usual)


if __name__ == "__main__":
    main()
