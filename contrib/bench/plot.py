"""Plots saved results as curves of latency and bandwidth.

It takes files from `tutti perf --json`, one curve each, and from `run.sh --save`, one curve for
each contender, in one way of timing and at one distance between the cores.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from distances import NAMES
from matplotlib.figure import Figure
from results import WAYS, load


def curves_of(path: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, dict[int, float]]]:
    saved = json.loads(path.read_text())
    if saved["version"].split(".")[0] != "1":
        raise ValueError("its format is not version 1")
    if saved["format"] == "tutti-perf":
        name = f"{path.stem}: {saved['collective']}, {saved['ranks']} ranks"
        yield name, {row["bytes"]: row["time_us"] for row in saved["results"]}
        return
    series = load(path).best_series(arguments.collective, arguments.way, arguments.distance)
    for name in series.contenders:
        if times := series.curve(arguments.collective, name):
            yield name, times


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh plot", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("-o", "--output", required=True, help="a .png, .svg or .pdf file")
    parser.add_argument("-c", "--collective", default="allreduce", help="for those of run.sh")
    parser.add_argument("--way", choices=WAYS, help="default: the first in the file")
    parser.add_argument("--distance", choices=NAMES[3], help="default: that of the most timings")
    parser.add_argument("--title", default="")
    arguments = parser.parse_args()
    figure = Figure(figsize=(11, 4), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    for path in arguments.results:
        try:
            curves = list(curves_of(path, arguments))
        except (OSError, ValueError, LookupError, TypeError) as error:
            sys.exit(f"{path} is not a result with {arguments.collective}: {error!r}")
        for name, times in curves:
            latency.plot(list(times), list(times.values()), ".-", label=name.replace("$", r"\$"))
            bandwidth.plot(list(times), [size / us / 1e3 for size, us in times.items()], ".-")
    for axes, label in ((latency, "microseconds"), (bandwidth, "GB/s")):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="bytes", ylabel=label)
        axes.grid(alpha=0.3)
    latency.set_yscale("log")
    latency.legend()
    figure.suptitle(arguments.title, parse_math=False)
    figure.savefig(arguments.output, dpi=90)


if __name__ == "__main__":
    main()
