"""Finds the distances that a machine has shown, among the times of a cache line between two cores.

Virtual cores move between sharing a cache and not, so the probes form one cluster or several, with
strays between them. Only ratios of times are used here, and so nothing belongs to one machine.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from math import inf, sqrt
from statistics import median

# Two probes at one distance differ by less than this factor: 42 to 67 ns within a Zen 5's cache.
SPREAD = 1.6
# A probe belongs to the nearest cluster within this factor, and clusters are further apart.
GAP = 2
# A cluster with a smaller share of the probes is taken for strays.
MIN_SHARE = 0.02
NAMES = {1: [""], 2: ["near", "far"], 3: ["near", "middle", "far"]}


@dataclass(frozen=True)
class Distance:
    nanoseconds: float
    name: str
    least: float
    most: float

    def __str__(self) -> str:
        return f"{self.name} {self.nanoseconds:.0f} ns".strip()

    def holds(self, probes: list[float]) -> bool:
        return bool(probes) and all(self.least <= probe < self.most for probe in probes)


def are_alike(one: float, other: float, spread: float = SPREAD) -> bool:
    return max(one, other) <= spread * min(one, other)


def densest(ordered: list[float]) -> float:
    """The median of the most probes that are all alike."""
    ends = [bisect_right(ordered, probe * SPREAD) for probe in ordered]
    start = max(range(len(ordered)), key=lambda index: ends[index] - index)
    return median(ordered[start : ends[start]])


def find_distances(probes: Iterable[float]) -> list[Distance]:
    """From the nearest to the farthest. No probe belongs to two of them."""
    left = sorted(probes)
    least, middles = MIN_SHARE * len(left), []
    while left:
        middle = densest(left)
        if sum(are_alike(middle, probe) for probe in left) >= least:
            middles.append(middle)
        left = [probe for probe in left if not are_alike(middle, probe, GAP)]
    names = NAMES.get(len(middles), [""] * len(middles))
    middles.sort()
    borders = [0, *(sqrt(near * far) for near, far in pairwise(middles)), inf]
    return [
        Distance(middle, name, max(middle / GAP, low), min(middle * GAP, high))
        for middle, name, (low, high) in zip(middles, names, pairwise(borders), strict=False)
    ]
