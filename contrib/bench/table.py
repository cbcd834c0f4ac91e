"""Measures Tutti on one host, and prints the tables of docs/performance.md.

Start it with `run.sh table`. The single results stay in FOLDER, and one that is there already is
not measured again. It takes about 12 minutes on two cores.
"""

import argparse
import json
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from contenders import HERE, MPIS, SHARED, TUTTI
from forced import SEARCH, TRIAL, print_verdicts
from points import SIZES, SIZES_TO_4M, Point, size_name
from results import Results, Series, load

EVERY = ["-c", "all", "--sizes"]
RUNS = {
    "one-host": [*EVERY, SIZES, "--rounds", "7", "--patience", "330"],
    "crowded": ["-n", "8", "--without", SHARED, *EVERY, SIZES_TO_4M, "--rounds", "5"],
    "mpi": ["--mpi", "openmpi", *EVERY, SIZES_TO_4M, "--rounds", "7", "--patience", "120"],
    "mpich": ["--mpi", "mpich", *EVERY, SIZES_TO_4M, "--rounds", "7", "--patience", "120"],
    "intelmpi": ["--mpi", "intelmpi", *EVERY, SIZES_TO_4M, "--rounds", "7", "--patience", "120"],
    "floor": ["--floor", "--sizes", "8,96,1K,16K,200000,4M", "--rounds", "75"],
    "start-up": ["--start-up", "-n", "8", "--rounds", "3"],
}
# The runs that each part of the output rests on.
PARTS = {
    "one-host": ["one-host"],
    "crowded": ["crowded"],
    "mpi": ["mpi", "mpich", *(["intelmpi"] if platform.machine() == "x86_64" else [])],
    "floor": ["floor"],
    "forced": [SEARCH, TRIAL],
    "others": ["start-up"],
}
# A title, the run, Tutti's contender, and the peers that count if not all do.
LAYOUTS: list[tuple[str, str, str, list[str]]] = [
    ("2 ranks, one host", "one-host", TUTTI, []),
    ("the same, `tutti_alloc`, from 16 KiB", "one-host", SHARED, []),
    ("8 ranks on 2 cores", "crowded", TUTTI, []),
    ("under Open MPI, 2 ranks", "mpi", TUTTI, MPIS["openmpi"].usual),
    ("the same, against every set-up of Open MPI", "mpi", TUTTI, []),
    ("under MPICH, 2 ranks", "mpich", TUTTI, MPIS["mpich"].usual),
    ("under Intel MPI, 2 ranks", "intelmpi", TUTTI, MPIS["intelmpi"].usual),
    ("the same, against every set-up of Intel MPI", "intelmpi", TUTTI, []),
]


def print_table(heads: list[str], rows: Iterable[list[str]]) -> None:
    print("\n| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |")


def setting_cells(series: Series) -> list[str]:
    return [series.way, str(series.distance or "not recorded")]


def summary_cells(series: Series, name: str) -> list[str]:
    ratios = series.ratios(name)
    compared = f"{len(ratios)} of {len(series.points_of(name))}"
    if not ratios:
        return ["", "", "", compared]
    worst = min(ratios, key=lambda point: ratios[point])
    won = sum(round(ratio, 2) >= 1 for ratio in ratios.values())
    mean = geometric_mean(ratios.values())
    return [f"{mean:.2f}", f"{ratios[worst]:.2f}, {worst}", str(won), compared]


def describe_losses(series: Series, name: str) -> str:
    lost: dict[str, list[str]] = {}
    for point, ratio in series.ratios(name).items():
        if round(ratio, 2) < 1:
            loss = f"{size_name(point.size)} {ratio:.2f} ({series.fastest_peer(point, name)})"
            lost.setdefault(point.collective, []).append(loss)
    return "; ".join(f"{collective} {', '.join(losses)}" for collective, losses in lost.items())


def print_layouts(runs: dict[str, Results]) -> None:
    summaries, losses = [], []
    for title, run, name, peers in LAYOUTS:
        for whole in runs[run].series() if run in runs else []:
            series = whole.against(peers)
            summaries.append([title, *setting_cells(series), *summary_cells(series, name)])
            if lost := describe_losses(series, name):
                losses.append([title, *setting_cells(series), lost])
    heads = ["layout", "way", "distance"]
    if summaries:
        print_table([*heads, "geometric mean", "least", "points won", "compared"], summaries)
    if losses:
        print_table([*heads, "where a peer wins"], losses)


def print_floor(floor: Results) -> None:
    points = list(dict.fromkeys(timing.point for timing in floor.timings))
    rows = []
    for series in floor.series():
        times = (series.median(point, "bare") for point in points)
        cells = [f"{time:,.2f}" if time else "" for time in times]
        rows.append([*setting_cells(series), "the floor, µs", *cells])
        for name, title in ((TUTTI, "ordinary buffers"), (SHARED, "`tutti_alloc`")):
            ratios = (series.ratio(point, name) for point in points)
            cells = [f"{1 / ratio:.2f}" if ratio else "" for ratio in ratios]
            rows.append(["", "", f"{title}, over the floor", *cells])
    print_table(["way", "distance", "allreduce", *(size_name(one.size) for one in points)], rows)


def print_others(runs: dict[str, Results], folder: Path, tutti: str) -> None:
    def run(name: str, *arguments: str) -> Any:
        if not (path := folder / f"{name}.json").exists():
            path.write_bytes(subprocess.check_output([tutti, *arguments, "--json"]))
        return json.loads(path.read_text())

    rows = []
    for kind in ("float32", "bfloat16", "float16"):
        folds = run(kind, "perf", "fold", "-d", kind, "-e", "256M")["results"]
        title = f"{kind} reduction of 2, 4 and 8 sources, over memcpy's bytes per second"
        rows.append([title, ", ".join(f"{fold['ratio']:.2f}" for fold in folds)])
    [start_up] = runs["start-up"].series()
    medians = {name: start_up.median(Point("start-up", 0), name) for name in start_up.contenders}
    times = [f"{name} {time / 1e3:.0f} ms" for name, time in medians.items() if time]
    rows.append(["start-up and tear-down, 8 ranks", ", ".join(times)])
    sweep = run("sweep", "perf", "allreduce", "-n", "2", "-f", "1.25")
    compare = ["perf", "--compare", *[f"{folder}/sweep.json"] * 2]
    dips = ", ".join(size_name(one["bytes"]) for one in run("dips", *compare)["findings"])
    rows.append([f"dips among {len(sweep['results'])} sizes of allreduce", dips or "none"])
    print_table(["measure", "result"], rows)


def measured(path: Path, command: list[str]) -> Results:
    """Runs the script that saves these results, unless they are there already."""
    script = [sys.executable, *command]
    if not path.exists() and subprocess.run(script, stdout=sys.stderr).returncode:
        sys.exit(f"{path.stem} could not be measured")
    try:
        return load(path)
    except (OSError, ValueError) as error:
        sys.exit(f"{path} is not a result: {error}. Remove it to measure again.")


def compared(path: Path, options: list[str]) -> Results:
    return measured(path, [f"{HERE}/compare.py", *options, "--save", str(path)])


def results_of(run: str, folder: Path, places: list[str]) -> Results:
    path = folder / f"{run}.json"
    if run in RUNS:
        return compared(path, RUNS[run] + places)
    return measured(path, [f"{HERE}/forced.py", "--save", str(folder), *places])


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh table", description=__doc__)
    parser.add_argument("--work", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--peers", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("folder", nargs="?", type=Path, help="default: build-bench/results")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(arguments.work) / "results"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {folder}: {error.strerror}")
    parts = arguments.only or PARTS
    places = ["--work", arguments.work, "--peers", arguments.peers]
    runs = {run: results_of(run, folder, places) for part in parts for run in PARTS[part]}
    print(f"Processor: {'; '.join(dict.fromkeys(one.processor for one in runs.values()))}")
    print_layouts(runs)
    if "floor" in parts:
        print_floor(runs["floor"])
    if "forced" in parts:
        print()
        print_verdicts(runs[SEARCH], runs[TRIAL])
    if "others" in parts:
        print_others(runs, folder, f"{arguments.work}/prefix/bin/tutti")


if __name__ == "__main__":
    main()
