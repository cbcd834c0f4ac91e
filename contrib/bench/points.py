"""The points at which the contenders are timed: collectives and sizes, and their names."""

import argparse
import re
from typing import NamedTuple

COLLECTIVES = "allreduce broadcast reduce allgather reduce_scatter alltoall gather scatter barrier"
SIZES_TO_4M = "8,96,1K,4K,16K,64K,200000,1M,4M"
SIZES_TO_16M = f"{SIZES_TO_4M},16M"
SIZES = f"{SIZES_TO_16M},64M"
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Point(NamedTuple):
    collective: str
    size: int

    def __str__(self) -> str:
        if self.collective == "barrier":
            return self.collective
        return f"{self.collective} of {size_name(self.size)}"


def size_name(size: int) -> str:
    if size % 1000 == 0 and size % 1024 and size < 1_000_000:
        return f"{size // 1000} kB"
    for shift, unit in ((20, "MiB"), (10, "KiB")):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def size_of(word: str) -> int:
    match = re.fullmatch(r"([0-9]+)([KMG]?)", word)
    if not match or not 8 <= (size := int(match[1]) * UNITS[match[2]]) <= 4 << 30:
        raise argparse.ArgumentTypeError(f"'{word}' is not a size from 8 to 4G")
    return size


def size_list(text: str) -> list[int]:
    return sorted({size_of(word) for word in text.split(",")})


def points_of(collectives: list[str], sizes: list[int]) -> list[Point]:
    return [
        Point(collective, size)
        for collective in (
            COLLECTIVES.split() if "all" in collectives else dict.fromkeys(collectives)
        )
        for size in ([8] if collective == "barrier" else sizes)
    ]
