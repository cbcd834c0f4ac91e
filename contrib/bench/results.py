"""Timings, the file that stores them, and the ratios that follow from them.

Only timings taken in the same way and at the same distance between the cores are compared. The
ratio to a peer is then its median time over Tutti's. Where no distance is recorded, it is the
median over the rounds of the two times' ratio. The ratio at a point is the least over the peers.
"""

import json
import platform
from collections import defaultdict
from dataclasses import asdict, dataclass, field, fields, replace
from math import inf
from pathlib import Path
from statistics import median

from contenders import OURS, SHARED
from distances import Distance, find_distances
from points import Point

WAYS = ("after-barrier", "back-to-back")
# What the network and the GPU are timed in, and all files of version 1.0.
PLAIN_WAY = "plain"
SHARED_FROM = 16 * 1024
ENOUGH_TIMINGS = 3


@dataclass
class Timing:
    way: str
    collective: str
    bytes: int
    contender: str
    round: int
    microseconds: float
    distance_ns: list[float] = field(default_factory=list)

    @property
    def point(self) -> Point:
        return Point(self.collective, self.bytes)


@dataclass
class Series:
    """The timings of one way at one distance: by point, contender and round."""

    way: str
    distance: Distance | None
    contenders: list[str]
    times: dict[Point, dict[str, dict[int, float]]]
    enough: int

    def __str__(self) -> str:
        return f"{self.way}, {self.distance}" if self.distance else self.way

    @property
    def peers(self) -> list[str]:
        return [name for name in self.contenders if name not in OURS]

    def against(self, peers: list[str]) -> "Series":
        """With only these peers, unless none of them was timed."""
        if not set(peers) & set(self.peers):
            return self
        return replace(self, contenders=[one for one in self.contenders if one in (*OURS, *peers)])

    def has_enough(self, point: Point, *names: str) -> bool:
        return all(len(self.times[point][name]) >= self.enough for name in names)

    def median(self, point: Point, name: str) -> float | None:
        times = self.times[point][name]
        return median(times.values()) if times else None

    def curve(self, collective: str, name: str) -> dict[int, float]:
        points = (point for point in self.times if point.collective == collective)
        return {point.size: time for point in points if (time := self.median(point, name))}

    def count(self, collective: str) -> int:
        points = (point for point in self.times if point.collective == collective)
        return sum(len(times) for point in points for times in self.times[point].values())

    def ratio_to(self, point: Point, name: str, peer: str) -> float:
        ours, theirs = self.times[point][name], self.times[point][peer]
        if self.distance:
            return median(theirs.values()) / median(ours.values())
        return median(theirs[number] / ours[number] for number in ours if number in theirs)

    def fastest_peer(self, point: Point, name: str) -> str:
        return min(self.peers, key=lambda peer: self.ratio_to(point, name, peer))

    def ratio(self, point: Point, name: str) -> float | None:
        """None if any peer has too few timings, since that one might be the fastest."""
        if not self.peers or not self.has_enough(point, name, *self.peers):
            return None
        return self.ratio_to(point, name, self.fastest_peer(point, name))

    def points_of(self, name: str) -> list[Point]:
        return [point for point in self.times if name != SHARED or point.size >= SHARED_FROM]

    def ratios(self, name: str) -> dict[Point, float]:
        ratios = {point: self.ratio(point, name) for point in self.points_of(name)}
        return {point: ratio for point, ratio in ratios.items() if ratio}


@dataclass
class Results:
    processor: str
    rounds: int
    timings: list[Timing]

    @property
    def ways(self) -> list[str]:
        return list(dict.fromkeys(timing.way for timing in self.timings))

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(timing.contender for timing in self.timings))

    @property
    def enough(self) -> int:
        """The timings that a ratio needs. A run of few rounds is a quick look, and needs fewer."""
        return min(ENOUGH_TIMINGS, (self.rounds + 1) // 2)

    def distances(self) -> list[Distance]:
        return find_distances(probe for timing in self.timings for probe in timing.distance_ns)

    def series(self) -> list[Series]:
        distances: list[Distance | None] = [*self.distances()] or [None]
        return [self.series_at(way, distance) for way in self.ways for distance in distances]

    def best_series(self, collective: str, way: str | None, distance: str | None) -> Series:
        """Of those that match, the one with the most timings of the collective."""
        matching = [
            series
            for series in self.series()
            if series.way == (way or self.ways[0]) and series.count(collective)
            if not distance or (series.distance and series.distance.name == distance)
        ]
        if not matching:
            raise ValueError(f"no timings match among {'; '.join(map(str, self.series()))}")
        return max(matching, key=lambda series: series.count(collective))

    def series_at(self, way: str, distance: Distance | None) -> Series:
        times: dict[Point, dict[str, dict[int, float]]] = {}
        for timing in self.timings:
            if timing.way == way:
                at_point = times.setdefault(timing.point, defaultdict(dict))
                if not distance or distance.holds(timing.distance_ns):
                    at_point[timing.contender][timing.round] = timing.microseconds
        return Series(way, distance, self.contenders, times, self.enough)


def processor_name() -> str:
    """With the family and the model, since a hypervisor may give many generations one name."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    name = facts.get("model name", platform.machine())
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    details = ", ".join(f"{key.split()[-1]} {facts[key]}" for key in keys if key in facts)
    return f"{name} ({details})" if details else name


def save(results: Results, path: Path) -> None:
    as_rounds: dict[str, list[dict[str, dict[int, float]]]]
    as_rounds = defaultdict(lambda: [defaultdict(dict) for _ in range(results.rounds)])
    for one in results.timings:
        if one.way == results.timings[0].way and one.round < results.rounds:
            as_rounds[one.collective][one.round][one.contender][one.bytes] = one.microseconds
    saved = {
        "format": "tutti-bench",
        "version": "1.1",
        "processor": results.processor,
        "ways": results.ways,
        "distances_ns": [distance.nanoseconds for distance in results.distances()],
        "microseconds": as_rounds,
        "timings": [asdict(timing) for timing in results.timings],
    }
    path.write_text(json.dumps(saved), encoding="utf-8")


def load(path: Path) -> Results:
    """Raises OSError or ValueError."""
    saved = json.loads(path.read_text(encoding="utf-8"))
    try:
        if saved["format"] != "tutti-bench" or saved["version"].split(".")[0] != "1":
            raise ValueError("its format is not version 1 of tutti-bench")
        rounds = max(map(len, saved["microseconds"].values()), default=0)
        if "timings" in saved:
            known = [one.name for one in fields(Timing)]
            timings = [Timing(*(timing[name] for name in known)) for timing in saved["timings"]]
        else:
            timings = [
                Timing(PLAIN_WAY, collective, int(size), contender, number, microseconds)
                for collective, of_collective in saved["microseconds"].items()
                for number, of_round in enumerate(of_collective)
                for contender, times in of_round.items()
                for size, microseconds in times.items()
            ]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"a field is missing or of the wrong type: {error}") from error
    figures = (figure for one in timings for figure in (one.microseconds, *one.distance_ns))
    if not all(isinstance(figure, int | float) and 0 < figure < inf for figure in figures):
        raise ValueError("a time is not a positive number")
    return Results(saved.get("processor", "not recorded"), rounds, timings)
