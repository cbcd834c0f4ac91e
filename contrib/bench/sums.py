"""What the reproducible orders cost and what compression gains, as docs/performance.md shows it.

It needs root, and takes about 10 minutes. Start it with `run.sh sums`. Each run between hosts is
saved in the folder, and one that is there already is not repeated.
"""

import argparse
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from contenders import TUTTI
from points import SIZES_TO_16M, Point, size_list
from results import Results
from table import compared, print_table

ORDERS = {"serial": "TUTTI_REPRODUCIBLE=y", "tree": "TUTTI_REPRODUCIBLE=tree"}
FORMATS = {name: f"TUTTI_COMPRESSION={name}" for name in ("bfloat16", "int8", "mxfp8")}
REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")
LARGEST = Point("allreduce", 64 << 20)

# For an order and a collective, its time over the default's at each size.
Costs = dict[tuple[str, str], list[float]]


def on_slow_links(hosts: int, width: int) -> list[str]:
    return ["--hosts", str(hosts), "-n", str(hosts * width), "--rate", "1gbit"]


def against(settings: dict[str, str]) -> list[str]:
    return [word for setting in settings.values() for word in ("--against", setting)]


IN_ORDER = [*against(ORDERS), *(word for name in REDUCTIONS for word in ("-c", name))]
FROM_1M = ["--sizes", "1M,4M,16M", "--rounds", "3"]
ORDER_RUNS = {
    "2 hosts of 4": [*IN_ORDER, *on_slow_links(2, 4), *FROM_1M],
    "4 hosts of 2": [*IN_ORDER, *on_slow_links(4, 2), *FROM_1M],
}
COMPRESSED = [*against(FORMATS), "--with-peers", "--sizes", "64M", "--rounds", "3"]
COMPRESSION_RUNS = {
    "2 hosts of 1": [*COMPRESSED, *on_slow_links(2, 1)],
    "2 hosts of 4": [*COMPRESSED, *on_slow_links(2, 4)],
    "4 hosts of 1": [*COMPRESSED, *on_slow_links(4, 1)],
}


def order_rows(layout: str, costs: Costs) -> list[list[str]]:
    def cell(ratios: list[float]) -> str:
        return f"{geometric_mean(ratios):.2f}, {max(ratios):.2f}"

    return [[layout, order, *(cell(costs[order, name]) for name in REDUCTIONS)] for order in ORDERS]


def costs_between_hosts(results: Results) -> Costs:
    [series] = results.series()
    costs: Costs = defaultdict(list)
    for point in series.times:
        for order, setting in ORDERS.items():
            costs[order, point.collective].append(series.ratio_to(point, TUTTI, setting))
    return costs


def costs_on_one_host(work: str, ranks: int) -> Costs:
    command = [f"{work}/prefix/bin/tutti", "run", "-n", str(ranks), f"{work}/orders"]
    output = subprocess.check_output([*command, *map(str, size_list(SIZES_TO_16M))], text=True)
    costs: Costs = defaultdict(list)
    for collective, _, *ratios in map(str.split, output.splitlines()):
        for order, ratio in zip(ORDERS, ratios, strict=True):
            costs[order, collective].append(float(ratio))
    return costs


def compression_row(layout: str, results: Results) -> list[str]:
    [series] = results.series()
    series = series.against([name for name in series.peers if name not in FORMATS.values()])
    peer = series.fastest_peer(LARGEST, TUTTI)
    milliseconds = (series.median(LARGEST, peer) or 0) / 1e3
    gains = (series.ratio_to(LARGEST, name, peer) for name in (TUTTI, *FORMATS.values()))
    return [layout, f"{peer}, {milliseconds:.0f} ms", *(f"{gain:.2f}" for gain in gains)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh sums", description=__doc__)
    parser.add_argument("--work", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--peers", required=True, help=argparse.SUPPRESS)
    parser.add_argument("folder", nargs="?", type=Path, help="default: build-bench/sums")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(arguments.work) / "sums"
    folder.mkdir(parents=True, exist_ok=True)
    places = ["--work", arguments.work, "--peers", arguments.peers]

    rows = []
    for layout, options in ORDER_RUNS.items():
        results = compared(folder / f"orders, {layout}.json", options + places)
        rows += order_rows(layout, costs_between_hosts(results))
    for ranks in (2, 4, 8):
        rows += order_rows(f"1 host of {ranks}", costs_on_one_host(arguments.work, ranks))
    print_table(["layout", "order", *REDUCTIONS], rows)

    rows = [
        compression_row(layout, compared(folder / f"formats, {layout}.json", options + places))
        for layout, options in COMPRESSION_RUNS.items()
    ]
    print_table(["layout", "fastest peer", "exact", *FORMATS], rows)


if __name__ == "__main__":
    main()
