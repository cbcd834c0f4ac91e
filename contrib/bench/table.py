"""Measures every target on the processor, and prints the table of docs/performance.md.

Start it with `run.sh table`. The single results stay in FOLDER, and one that is there already is
not measured again. It takes about 6 minutes on two cores.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from contenders import HERE, SHARED, TUTTI
from results import Point, load, size_name

EVERY = ["-c", "all", "--factor", "4", "--rounds"]
LAYOUTS = {
    "one-host": ["-c", "all", "--rounds", "11"],
    "crowded": ["-n", "8", "--without", SHARED, *EVERY, "3"],
    "mpi": ["--mpi", *EVERY, "9"],
    "reproducible": ["--against", "TUTTI_REPRODUCIBLE=y", "--factor", "4", "--rounds", "15"],
    "floor": ["--floor", "--factor", "8", "--rounds", "15"],
    "start-up": ["--start-up", "-n", "8"],
}
ROWS = [
    ("2 ranks, one host", "one-host", TUTTI),
    ("the same, `tutti_alloc`, from 16 KiB", "one-host", SHARED),
    ("8 ranks on 2 cores", "crowded", TUTTI),
    ("under Open MPI, 2 ranks", "mpi", TUTTI),
]


def ratios_of(path: Path, name: str = TUTTI) -> dict[Point, float]:
    return max((series.ratios(name) for series in load(path).series()), key=len)


def print_layouts(folder: Path) -> None:
    print("| layout | all collectives | allreduce | least | points won |\n|---|---|---|---|---|")
    losses = []
    for title, layout, name in ROWS:
        ratios = ratios_of(folder / f"{layout}.json", name)
        allreduce = geometric_mean(v for (c, _), v in ratios.items() if c == "allreduce")
        lost = {point: value for point, value in ratios.items() if round(value, 2) < 1}
        figures = (geometric_mean(ratios.values()), allreduce, min(ratios.values()))
        cells = " | ".join(f"{figure:.2f}" for figure in figures)
        print(f"| {title} | {cells} | {len(ratios) - len(lost)} of {len(ratios)} |")
        for collective in dict.fromkeys(c for c, _ in lost):
            sizes = [f"{size_name(s)} {v:.2f}" for (c, s), v in lost.items() if c == collective]
            losses.append(f"| {title} | {collective} | {', '.join(sizes)} |")
    print("\n| layout | collective | where a peer wins |\n|---|---|---|", *losses, sep="\n")


def print_floor(folder: Path) -> None:
    rounds = json.loads((folder / "floor.json").read_text())["microseconds"]["allreduce"]
    sizes = list(rounds[0]["bare"])
    print("\n| allreduce |", " | ".join(size_name(int(size)) for size in sizes), "|")
    print("|---" * (len(sizes) + 1) + "|")
    times = (f"{median(one['bare'][size] for one in rounds):,.2f}" for size in sizes)
    print("| the floor, µs |", " | ".join(times), "|")
    for name, title in ((TUTTI, "ordinary buffers"), (SHARED, "`tutti_alloc`")):
        series = load(folder / "floor.json").series()[0]
        ratios = (series.ratio(point, name) for point in series.times)
        cells = (f"{1 / ratio:.2f}" if ratio else "" for ratio in ratios)
        print(f"| {title}, over the floor |", " | ".join(cells), "|")


def print_others(folder: Path, tutti: str) -> None:
    def run(name: str, *arguments: str) -> Any:
        if not (path := folder / f"{name}.json").exists():
            path.write_bytes(subprocess.check_output([tutti, *arguments, "--json"]))
        return json.loads(path.read_text())

    print("\n| measure | result |\n|---|---|")
    for kind in ("float32", "bfloat16", "float16"):
        rows = run(kind, "perf", "fold", "-d", kind, "-e", "256M")["results"]
        rates = ", ".join(f"{row['ratio']:.2f}" for row in rows)
        print(
            f"| {kind} reduction of 2, 4 and 8 sources, over memcpy's bytes per second | {rates} |"
        )
    cost = geometric_mean(ratios_of(folder / "reproducible.json").values())
    print(f"| time with `TUTTI_REPRODUCIBLE`, over the default | {cost:.2f} |")
    rounds = json.loads((folder / "start-up.json").read_text())["microseconds"]["start-up"]
    times = [f"{name} {median(r[name]['0'] for r in rounds) / 1e3:.0f} ms" for name in rounds[0]]
    print(f"| start-up and tear-down, 8 ranks | {', '.join(times)} |")
    sweep = run("sweep", "perf", "allreduce", "-n", "2", "-f", "1.25")
    compare = ["perf", "--compare", *[f"{folder}/sweep.json"] * 2]
    dips = [size_name(one["bytes"]) for one in run("dips", *compare)["findings"]]
    print(
        f"| dips among {len(sweep['results'])} sizes of allreduce | {', '.join(dips) or 'none'} |"
    )
    rules = run("tune", "tune", "-n", "2", "-o", f"{folder}/tuned.conf")["rules"]
    gains = [f"`{rule['rule']}` {rule['gain']:.2f}" for rule in rules]
    print(f"| where a forced algorithm beats the default | {', '.join(gains) or 'nowhere'} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh table", description=__doc__)
    parser.add_argument("--work", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--peers", required=True, help=argparse.SUPPRESS)
    parser.add_argument("folder", nargs="?", type=Path, help="default: build-bench/results")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(arguments.work) / "results"
    folder.mkdir(parents=True, exist_ok=True)
    compare = [sys.executable, HERE / "compare.py", "--work", arguments.work]
    compare += ["--peers", arguments.peers]
    for layout, options in LAYOUTS.items():
        if not (path := folder / f"{layout}.json").exists():
            subprocess.run([*compare, *options, "--save", path], stdout=sys.stderr, check=True)
    print_layouts(folder)
    print_floor(folder)
    print_others(folder, f"{arguments.work}/prefix/bin/tutti")


if __name__ == "__main__":
    main()
