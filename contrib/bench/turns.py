"""Keeps the contenders started, and lets them take turns, since a machine's speed drifts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from contenders import SHARED, Contender
from distances import are_alike
from results import PLAIN_WAY, Point, Results, Timing

ATTEMPTS = 4


def bytes_between_hosts() -> int:
    ports = json.loads(subprocess.check_output(["ip", "-s", "-j", "link"]))
    return sum(port["stats64"]["rx"]["bytes"] for port in ports if "master" in port)


def stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


class Job:
    """A contender's ranks, which sleep between its turns."""

    def __init__(self, contender: Contender, ranks: int, largest: int, folder: str) -> None:
        self.name = contender.name
        self.crosses = "--host" in contender.command
        prefix = f"{folder}/{id(self)}-"
        self.pipes = []
        for rank in range(ranks):
            os.mkfifo(f"{prefix}{rank}")
            self.pipes.append(os.open(f"{prefix}{rank}", os.O_RDWR))
        command = [*contender.command, contender.buffers, str(largest), prefix]
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )

    def time(self, way: str, point: Point, number: int) -> Timing:
        """A turn is taken again if the cores moved, or the hypervisor stole 5% of their time."""
        for _ in range(ATTEMPTS):
            start, stolen = time.monotonic(), stolen_seconds()
            microseconds, *probes = self.take_turn(way, point)
            bearable = (time.monotonic() - start) * (os.cpu_count() or 1) / 20
            if stolen_seconds() - stolen <= bearable and (not probes or are_alike(*probes)):
                break
        return Timing(way, *point, self.name, number, microseconds, probes if all(probes) else [])

    def take_turn(self, way: str, point: Point) -> list[float]:
        checks_bytes = self.crosses and point.size >= 1 << 20
        before = bytes_between_hosts() if checks_bytes else 0
        order = f"{point.collective} {point.size}" + ("" if way == PLAIN_WAY else f" {way}")
        for pipe in self.pipes:
            os.write(pipe, f"{order}\n".encode())
        answer = next(
            (line for line in self.process.stdout or () if line.startswith("time ")), None
        )
        if not answer:
            sys.exit(f"{self.name} failed in {point.collective} of {point.size} bytes")
        if checks_bytes and bytes_between_hosts() - before < point.size:
            sys.exit(f"{self.name} did not send its data over the network")
        return [float(word) for word in answer.split()[1:]]

    def close(self) -> None:
        for pipe in self.pipes:
            os.close(pipe)
        self.process.communicate()


@contextmanager
def started(contenders: list[Contender], ranks: int, largest: int) -> Iterator[list[Job]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        jobs = []
        for contender in contenders:
            jobs.append(stack.enter_context(closing(Job(contender, ranks, largest, folder))))
            jobs[-1].take_turn(PLAIN_WAY, Point("barrier", 8))
        yield jobs


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"{text}\033[K", end="\r", file=sys.stderr)


def take_rounds(jobs: list[Job], ways: list[str], points: list[Point], count: int) -> list[Timing]:
    """Each round visits every point, so that a point meets whatever distances the run meets."""
    timings = []
    for number in range(count):
        for turn, point in enumerate(points):
            show_progress(f"round {number + 1} of {count}: {point}")
            first = (number + turn) % len(jobs)
            for way in ways:
                timings += [job.time(way, point, number) for job in jobs[first:] + jobs[:first]]
    show_progress("")
    return timings


def fill_gaps(jobs: list[Job], results: Results, seconds: float) -> None:
    """Adds timings at whichever distance the cores have, until each has half as many as rounds."""
    job_named = {job.name: job for job in jobs}
    counts = {
        distance: {
            (series.way, point, name): len(times[name])
            for series in (results.series_at(way, distance) for way in results.ways)
            for point, times in series.times.items()
            for name in job_named
        }
        for distance in results.distances()
    }
    wanted, end = (results.rounds + 1) // 2, time.monotonic() + seconds
    number = results.rounds
    probes: list[float] = []
    while time.monotonic() < end and any(min(one.values()) < wanted for one in counts.values()):
        show_progress(f"filling gaps for up to {end - time.monotonic():.0f} s")
        here = next((counts[one] for one in counts if probes and one.holds(probes[-1:])), {})
        if min(here.values(), default=wanted) >= wanted:
            probes = jobs[0].take_turn(results.ways[0], Point("barrier", 8))[1:]
            continue
        way, point, name = min(here, key=here.__getitem__)
        results.timings.append(job_named[name].time(way, point, number))
        probes, number = results.timings[-1].distance_ns, number + 1
        for distance in counts:
            counts[distance][way, point, name] += distance.holds(probes)
    show_progress("")


def time_start_up(contenders: list[Contender], count: int) -> list[Timing]:
    def slowest_rank(contender: Contender) -> float:
        output = subprocess.check_output(contender.command, text=True)
        return max(float(line.split()[1]) for line in output.splitlines() if line[:5] == "time ")

    return [
        Timing(PLAIN_WAY, "start-up", 0, contender.name, number, slowest_rank(contender))
        for number in range(count)
        for contender in contenders
        if contender.name != SHARED
    ]
