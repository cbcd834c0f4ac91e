"""Times costs.c with few and with many others pending, and prints a Markdown table."""

import argparse
import statistics
import subprocess
from collections import defaultdict

FEW = 1000


def output(*command: object) -> list[list[str]]:
    text = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True)
    return [line.split() for line in text.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh costs", description=__doc__)
    parser.add_argument("--program", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each size, taken in turn")
    parser.add_argument("words", nargs="*", help="only the cases whose names have all of these")
    options = parser.parse_args()

    print(f"| one more | many | with {FEW:,} pending | with many | ratio |")
    print("|---|--:|--:|--:|--:|")
    for case, many in output(options.program):
        if not all(word in case for word in options.words):
            continue
        times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        steps = int(many) // 5
        for size in [FEW, many] * options.rounds:
            for row, pending, nanoseconds in output(options.program, case, steps, size):
                times[row][pending].append(float(nanoseconds) / 1000)
        for row, by_size in times.items():
            low, high = (statistics.median(by_size[size]) for size in (str(FEW), many))
            cells = f"`{row}`", f"{int(many):,}", f"{low:.2f} us", f"{high:.2f} us"
            print("|", " | ".join(cells), f"| {high / low:.2f} |", flush=True)


if __name__ == "__main__":
    main()
