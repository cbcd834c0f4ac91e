"""Keeps the contenders started, and lets them take turns, since a machine's speed drifts."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from contenders import SHARED, Contender
from distances import are_alike
from points import Point
from results import PLAIN_WAY, Results, Timing, processor_name

ATTEMPTS = 4

# The contenders to time, for each way and point.
Plan = dict[tuple[str, Point], list[str]]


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


def take_rounds(jobs: list[Job], plan: Plan, count: int) -> list[Timing]:
    """Each round visits every point, so that a point meets whatever distances the run meets."""
    job_named = {job.name: job for job in jobs}
    timings = []
    for number in range(count):
        for turn, ((way, point), names) in enumerate(plan.items()):
            show_progress(f"round {number + 1} of {count}: {point}")
            first = (number + turn) % len(names)
            for name in names[first:] + names[:first]:
                timings.append(job_named[name].time(way, point, number))
    return timings


def fill_gaps(jobs: list[Job], results: Results, seconds: float) -> None:
    """Adds timings at whichever distance the cores have, until each has half as many as rounds."""
    job_named = {job.name: job for job in jobs}
    turns = dict.fromkeys(((one.way, one.point, one.contender) for one in results.timings), 0)
    counts = {distance: dict(turns) for distance in results.distances()}

    def count(timing: Timing) -> None:
        for distance, there in counts.items():
            there[timing.way, timing.point, timing.contender] += distance.holds(timing.distance_ns)

    for timing in results.timings:
        count(timing)
    wanted, end = (results.rounds + 1) // 2, time.monotonic() + seconds
    number = results.rounds
    places = list({turn[:2] for turn in turns})
    position = dict(zip(places, random.sample(range(len(places)), len(places)), strict=True))

    def urgency(item: tuple[tuple[str, Point, str], int]) -> tuple[bool, bool, int, int]:
        """One point after another gets enough, in a random order that favours no size."""
        turn, have = item
        return have >= wanted, have >= results.enough, position[turn[:2]], have

    probes: list[float] = []
    while time.monotonic() < end and any(min(one.values()) < wanted for one in counts.values()):
        show_progress(f"filling gaps for up to {end - time.monotonic():.0f} s")
        here = next((counts[distance] for distance in counts if distance.holds(probes[-1:])), {})
        if min(here.values(), default=wanted) >= wanted:
            probes = jobs[0].take_turn(results.timings[0].way, Point("barrier", 8))[1:]
            continue
        way, point, name = min(here.items(), key=urgency)[0]
        timing = job_named[name].time(way, point, number)
        results.timings.append(timing)
        count(timing)
        probes, number = timing.distance_ns, number + 1


def measure(
    contenders: list[Contender], ranks: int, plan: Plan, rounds: int, patience: float | None = None
) -> Results:
    """The patience is the seconds for filling gaps, by default half as many as the rounds take."""
    with started(contenders, ranks, max(point.size for _, point in plan)) as jobs:
        start = time.monotonic()
        results = Results(processor_name(), rounds, take_rounds(jobs, plan, rounds))
        fill_gaps(jobs, results, (time.monotonic() - start) / 2 if patience is None else patience)
    show_progress("")
    return results


def measure_start_up(contenders: list[Contender], rounds: int) -> Results:
    def slowest_rank(contender: Contender) -> float:
        output = subprocess.check_output(contender.command, text=True)
        return max(float(line.split()[1]) for line in output.splitlines() if line[:5] == "time ")

    timings = [
        Timing(PLAIN_WAY, "start-up", 0, contender.name, number, slowest_rank(contender))
        for number in range(rounds)
        for contender in contenders
        if contender.name != SHARED
    ]
    return Results(processor_name(), rounds, timings)
