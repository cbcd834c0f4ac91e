"""What the reproducible orders cost and what compression gains, as docs/performance.md shows it.

It needs root, and takes about 15 minutes. Start it with `run.sh sums`. Each run is saved in the
folder, and one that is there already is not repeated.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from contenders import HERE, TUTTI
from points import SIZES_TO_16M, Point
from results import Results, Series, load
from table import print_table

ORDERS = {"serial": "TUTTI_REPRODUCIBLE=y", "tree": "TUTTI_REPRODUCIBLE=tree"}
# On one host the same algorithm runs in every order, and two jobs differ by more than that.
CONTROL = {"the default again": "TUTTI_REPRODUCIBLE=n"}
FORMATS = {name: f"TUTTI_COMPRESSION={name}" for name in ("bfloat16", "int8", "mxfp8")}
REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")
LARGEST = Point("allreduce", 64 << 20)


def on_slow_links(hosts: int, width: int) -> list[str]:
    return ["--hosts", str(hosts), "-n", str(hosts * width), "--rate", "1gbit"]


def against(settings: dict[str, str]) -> list[str]:
    return [word for setting in settings.values() for word in ("--against", setting)]


IN_ORDER = [*against(ORDERS), *(word for name in REDUCTIONS for word in ("-c", name))]
FROM_1M = ["--sizes", "1M,4M,16M", "--rounds", "3"]
ON_ONE_HOST = [*against(CONTROL), "--way", "back-to-back", "--sizes", SIZES_TO_16M]
ON_ONE_HOST += ["--rounds", "21", "--patience", "0"]
ORDER_RUNS = {
    "2 hosts of 4": [*IN_ORDER, *on_slow_links(2, 4), *FROM_1M],
    "4 hosts of 2": [*IN_ORDER, *on_slow_links(4, 2), *FROM_1M],
    "1 host of 2": [*IN_ORDER, "-n", "2", *ON_ONE_HOST],
    "1 host of 8": [*IN_ORDER, "-n", "8", *ON_ONE_HOST],
}
COMPRESSED = [*against(FORMATS), "--with-peers", "--sizes", "64M", "--rounds", "3"]
COMPRESSION_RUNS = {
    "2 hosts of 1": [*COMPRESSED, *on_slow_links(2, 1)],
    "2 hosts of 4": [*COMPRESSED, *on_slow_links(2, 4)],
    "4 hosts of 1": [*COMPRESSED, *on_slow_links(4, 1)],
}


def results_of(options: list[str], path: Path) -> Results:
    command = [sys.executable, f"{HERE}/compare.py", *options, "--save", str(path)]
    if not path.exists() and subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"{path.stem} could not be measured")
    return load(path)


def cost_cell(series: Series, collective: str, setting: str) -> str:
    points = [point for point in series.times if point.collective == collective]
    costs = [
        series.ratio_to(point, TUTTI, setting)
        for point in points
        if series.has_enough(point, TUTTI, setting)
    ]
    return f"{geometric_mean(costs):.2f}, {max(costs):.2f}" if costs else "-"


def order_rows(layout: str, results: Results) -> list[list[str]]:
    series = results.best_series("allreduce", None, None)
    return [
        [layout, order, *(cost_cell(series, name, setting) for name in REDUCTIONS)]
        for order, setting in (ORDERS | CONTROL).items()
        if setting in series.contenders
    ]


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
        rows += order_rows(layout, results_of(options + places, folder / f"orders, {layout}.json"))
    print_table(["layout", "order", *REDUCTIONS], rows)

    rows = [
        compression_row(layout, results_of(options + places, folder / f"formats, {layout}.json"))
        for layout, options in COMPRESSION_RUNS.items()
    ]
    print_table(["layout", "fastest peer", "exact", *FORMATS], rows)


if __name__ == "__main__":
    main()
