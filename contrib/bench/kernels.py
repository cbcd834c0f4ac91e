"""Times Tutti's kernels beside NCCL's, with threads as ranks on one GPU. Start it with run.sh.

  kernels  NCCL's time over Tutti's: cudaMalloc buffers against plain NCCL, and tutti_alloc
           buffers against NCCL's symmetric windows
  types    the time of a float32 sum over that of as many bytes of bfloat16, or of an average
  orders   the time of a sum in the serial or the tree order over that in the default order
  added    the microseconds that Tutti adds to a call that it passes to NCCL

Each call follows a one-thread kernel. The two contenders of a point take turns in one process, and
its figure is the median over the rounds. A size is that of the larger buffer.
"""

import argparse
import os
import queue
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from statistics import geometric_mean, median

KIB, MIB = 1 << 10, 1 << 20
COLLECTIVES = ["allreduce", "allgather", "reduce_scatter", "alltoall"]
SIZES = [KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB]
WAYS = {"eager": "without a graph", "graph": "in a graph"}
BUFFERS = {"cudaMalloc": "plain", "tutti_alloc": "registered"}
START_UP_SECONDS = 30
# Kernels of all ranks must fit on the GPU together. Tutti keeps to the same limits by itself.
MAX_BLOCKS, MAX_BLOCKS_OF_ALL = 32, 128
ENVIRONMENT = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


@dataclass
class Table:
    title: str
    baseline: str
    setting: str
    ranks: list[int]
    ways: list[str]
    collectives: list[str]
    buffers: list[str]
    sizes: list[int]
    formats: list[str] = field(default_factory=lambda: ["float32,sum"])
    subtracts: bool = False
    varies_order: bool = False  # each format ends in an order, which the baseline lacks
    rounds: int = 11

    def compare(self, base: float, own: float) -> float:
        if self.subtracts:
            return own - base
        return own / base if self.varies_order else base / own


TABLES = {
    "kernels": Table(
        title="NCCL's time over Tutti's",
        baseline="nccl",
        setting="TEAM_LIBS=^nccl",
        ranks=[2, 4, 8],
        ways=[*WAYS],
        collectives=COLLECTIVES,
        buffers=[*BUFFERS],
        sizes=SIZES,
    ),
    "types": Table(
        title="A float32 sum's time over that of other types and ops",
        baseline="tutti",
        setting="TEAM_LIBS=^nccl",
        ranks=[2, 8],
        ways=["graph"],
        collectives=["allreduce", "reduce_scatter"],
        buffers=[*BUFFERS],
        sizes=SIZES,
        formats=["bfloat16,sum", "bfloat16,avg", "float32,avg"],
        rounds=5,
    ),
    "orders": Table(
        title="The time of a reproducible order over the default's",
        baseline="tutti",
        setting="TEAM_LIBS=^nccl",
        ranks=[2, 4, 8],
        ways=["graph"],
        collectives=["allreduce", "reduce_scatter"],
        buffers=[*BUFFERS],
        sizes=SIZES,
        formats=[",".join(pair) for pair in product(["float32", "bfloat16"], ["serial", "tree"])],
        varies_order=True,
    ),
    "added": Table(
        title="Microseconds that Tutti adds to NCCL",
        baseline="nccl",
        setting="TUNE=nccl",
        ranks=[2, 8],
        ways=[*WAYS],
        collectives=COLLECTIVES,
        buffers=["cudaMalloc"],
        sizes=SIZES[:2],
        subtracts=True,
        rounds=41,  # the difference is small beside the noise of threads that launch at once
    ),
}


@dataclass(frozen=True)
class Row:
    way: str
    ranks: int
    collective: str
    buffers: str
    format: str


Figures = dict[Row, dict[int, float]]


class TimerError(Exception):
    pass


class Timer:
    """A process of timer_threads.cu. NCCL reads its limit of blocks once, so it has one size."""

    def __init__(self, table: Table, ranks: int, arguments: argparse.Namespace) -> None:
        blocks = min(MAX_BLOCKS, MAX_BLOCKS_OF_ALL // ranks)
        settings = "\n".join([table.setting, f"TIMEOUT={arguments.timeout}", *arguments.set])
        self.process = subprocess.Popen(
            [arguments.program, str(ranks), str(max(table.sizes)), settings],
            env={**ENVIRONMENT, "NCCL_MAX_CTAS": str(blocks), **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        # Later than Tutti's own timeout, whose message says more.
        self.patience = arguments.timeout + 2
        self.has_answered = False
        self.lines: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        for line in self.process.stdout or ():
            if line.startswith(("ready ", "time ")):
                self.lines.put(line)
            else:
                print(line, end="", file=sys.stderr)
        self.lines.put("")

    def answer(self) -> list[str]:
        try:
            line = self.lines.get(timeout=self.patience if self.has_answered else START_UP_SECONDS)
        except queue.Empty:
            raise TimerError("it hangs") from None
        if not line:
            raise TimerError(f"it ended with status {self.process.wait()}")
        return line.split()[1:]

    def time(self, order: str, contenders: list[str]) -> list[tuple[str, list[float]]]:
        """Each contender's algorithm, and its microseconds in each round."""
        print(order, *contenders, file=self.process.stdin, flush=True)
        answers = [self.answer() for _ in contenders]
        self.has_answered = True
        return [(words[0], [float(word) for word in words[1:]]) for words in answers]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def size_name(size: int) -> str:
    for unit, name in (MIB, "MiB"), (KIB, "KiB"):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def measure_point(timer: Timer, table: Table, row: Row, size: int, only: str | None) -> float:
    """Prints a line, and returns the point's figure: with one contender, its time."""
    buffers = BUFFERS[row.buffers]
    contenders = [f"{table.baseline},{buffers}", f"tutti,{buffers},{row.format}"]
    if table.varies_order:
        contenders[0] = contenders[1].rpartition(",")[0]
    contenders = [one for one in contenders if one.startswith(only or "")]
    calls = 50 if size <= 16 * MIB else 10
    answers = timer.time(f"{row.way} {row.collective} {size} {calls} {table.rounds}", contenders)
    line = f"{row.way} {row.ranks:2} {row.collective:14} {row.buffers:11} {row.format:15}"
    line += f" {size_name(size):>8}"
    line += "".join(f" {median(times):9.2f} {algorithm:13}" for algorithm, times in answers)
    figure = median(answers[0][1])
    if len(answers) == 2:
        pairs = zip(answers[0][1], answers[1][1], strict=True)
        figure = median(table.compare(base, own) for base, own in pairs)
        line += f" {figure:+6.2f}" if table.subtracts else f" {figure:6.2f}x"
    print(line, flush=True)
    return figure


def measure_rows(table: Table, rows: list[Row], arguments: argparse.Namespace) -> Figures:
    """After a failure, a new process goes on with the next row."""
    figures: Figures = {row: {} for row in rows}
    remaining = iter(rows)
    for _ in range(arguments.restarts + 1):
        timer = Timer(table, rows[0].ranks, arguments)
        try:
            print(f"# {rows[0].ranks} ranks on", *timer.answer(), flush=True)
            for row in remaining:
                for size in table.sizes:
                    figures[row][size] = measure_point(timer, table, row, size, arguments.only)
            break
        except TimerError as error:
            print(f"# the timer FAILED: {error}", flush=True)
        finally:
            timer.close()
    return figures


def measure(table: Table, arguments: argparse.Namespace) -> Figures:
    figures: Figures = {}
    for ranks in table.ranks:
        # Eager calls come first, since NCCL's cost more once one has been captured.
        ways = [way for way in WAYS if way in table.ways]
        rows = product(ways, [ranks], table.collectives, table.buffers, table.formats)
        figures |= measure_rows(table, [Row(*row) for row in rows], arguments)
    return figures


def print_table(table: Table, figures: Figures, title: str) -> None:
    for way in table.ways:
        print(f"\n{title}, {WAYS[way]}:\n")
        heads = ["ranks", "collective", "buffers", *map(size_name, table.sizes)]
        print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
        for row, values in figures.items():
            if row.way == way:
                variant = f", {row.format.replace(',', ' ')}" if len(table.formats) > 1 else ""
                cells = [str(row.ranks), row.collective + variant, f"`{row.buffers}`"]
                cells += [f"{values[size]:.2f}" if size in values else "" for size in table.sizes]
                print("| " + " | ".join(cells) + " |")


def summarise(table: Table, figures: Figures) -> None:
    print(f"\n{table.title}:")
    rows = sorted(figures, key=lambda row: (row.way, row.format))
    for (way, variant), group in groupby(rows, key=lambda row: (row.way, row.format)):
        points = [
            (figure, f"{row.collective}, {row.ranks} ranks, {size_name(size)}, {row.buffers}")
            for row in group
            for size, figure in figures[row].items()
        ]
        if not points:
            continue
        values = [figure for figure, _ in points]
        if table.subtracts:
            result = "median {:+.2f}, most {:+.2f} ({})".format(median(values), *max(points))
        else:
            mean = geometric_mean(values)
            word, (worst, where) = (
                ("most", max(points)) if table.varies_order else ("least", min(points))
            )
            result = f"geometric mean {mean:.2f}, {word} {worst:.2f} ({where})"
        print(f"  {WAYS[way]}, {variant.replace(',', ' ')}, {len(points)} points: {result}")


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([km]?)", text.lower())
    if not match or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 512, 16k or 4m")
    return int(match[1]) * {"": 1, "k": KIB, "m": MIB}[match[2]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run.sh kernels",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--program", required=True, help=argparse.SUPPRESS)
    parser.add_argument("-t", "--tables", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("-n", "--ranks", nargs="+", type=int, choices=range(2, 17), metavar="N")
    parser.add_argument("-c", "--collectives", nargs="+", choices=COLLECTIVES)
    parser.add_argument("-s", "--sizes", nargs="+", type=parse_size, help="such as 1k 4m")
    parser.add_argument("-w", "--ways", nargs="+", choices=WAYS)
    parser.add_argument("-b", "--buffers", nargs="+", choices=BUFFERS)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--only", choices=["tutti", "nccl"], help="time that library alone")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=V", help="a setting for Tutti"
    )
    parser.add_argument("--timeout", type=float, default=8, help="seconds for a point (default 8)")
    parser.add_argument("--restarts", type=int, default=1, help="after failures (default 1)")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("it takes at least 1 round")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    chosen = {
        name: value
        for name in ("ranks", "collectives", "sizes", "ways", "buffers", "rounds")
        if (value := getattr(arguments, name))
    }
    results = []
    for name in arguments.tables:
        table = replace(TABLES[name], **chosen)
        if arguments.only in (None, "tutti", table.baseline):
            is_alone = arguments.only and table.baseline != "tutti"
            title = f"Microseconds of {arguments.only} in {name}" if is_alone else table.title
            print(f"\n# {title}", flush=True)
            results.append((table, measure(table, arguments), title))
    for table, figures, title in results:
        print_table(table, figures, title)
    for table, figures, title in results:
        if title == table.title:
            summarise(table, figures)
    missing = sum(len(one.sizes) - len(row) for one, rows, _ in results for row in rows.values())
    if missing:
        sys.exit(f"{missing} points are missing")


if __name__ == "__main__":
    main()
