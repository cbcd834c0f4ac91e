"""Times an allreduce of a NumPy array with `import tutti`, beside mpi4py on each MPI.

Run it with a Python that has tutti, numpy and mpi4py. All contenders stay started and take turns.
A few heats try every form of mpi4py's call on every MPI, and the fastest go on. A ratio is the
fastest peer's median time over Tutti's, at the same distance between the cores.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from contenders import HERE, TUTTI, Contender, intel_peers, mpich_peers, open_mpi_peers
from points import Point, size_of
from results import PLAIN_WAY, Results, Series, processor_name
from turns import Job, show_progress, started

RANKS = 2
PLACES = "in-place", "out"
# A bare array; a prepared (MPI.buffer, count, type); and Start and Wait on Allreduce_init.
STYLES = "array", "prepared", "persistent"
HEATS = 9
FINALISTS = 4  # of the blocking forms, and of the persistent ones
LIBRARIES = {"openmpi": "libmpi.so.40", "mpich": "libmpi.so.12", "intelmpi": "libmpi.so.12"}


@dataclass(frozen=True)
class Entry:
    job: Job
    form: str

    @property
    def name(self) -> str:
        return f"{self.job.name}, {self.form}"

    @property
    def kind(self) -> str:
        return "persistent" if self.form.endswith("persistent") else "blocking"


def contenders(peers: Path, probe: str) -> list[Contender]:
    """The peers' command lines are those for the timer in C, whose name tells the MPI."""
    timer = [sys.executable, str(HERE / "timer_numpy.py")]
    launcher = [sys.executable, "-m", "tutti", "run", "-n", str(RANKS)]
    found = [Contender(TUTTI, [*launcher, *timer, "tutti"], probe)]
    for family in open_mpi_peers, mpich_peers, intel_peers:
        for peer in family(HERE, peers, RANKS):
            *launcher, program = peer.command
            mpi = program.rpartition("-")[2]
            library = f"MPI4PY_LIBMPI={peers / mpi / 'lib' / LIBRARIES[mpi]}"
            found.append(Contender(peer.name, [*launcher, "env", library, *timer, "mpi4py"], probe))
    return found


def take_rounds(entries: list[Entry], point: Point, rounds: int) -> Results:
    timings = []
    for number in range(rounds):
        show_progress(f"round {number + 1} of {rounds}")
        first = number % len(entries)
        for entry in entries[first:] + entries[:first]:
            timing = entry.job.time(entry.form, point, number)
            timings.append(replace(timing, way=PLAIN_WAY, contender=entry.name))
    show_progress("")
    return Results(processor_name(), rounds, timings)


def finalists(entries: list[Entry], point: Point) -> list[Entry]:
    """By their best times at the usual distance, since noise only adds."""
    heats = take_rounds(entries, point, HEATS).best_series(point.collective, None, None)
    ordered = sorted(
        entries, key=lambda one: min(heats.times[point][one.name].values(), default=inf)
    )
    return [
        entry
        for kind in ("blocking", "persistent")
        for entry in [one for one in ordered if one.kind == kind][:FINALISTS]
    ]


def report(series: Series, point: Point, ours: list[Entry], theirs: list[Entry]) -> None:
    print(f"\n{series.distance or 'distance not recorded'}")
    for entry in ours + theirs:
        if microseconds := series.median(point, entry.name):
            turns = len(series.times[point][entry.name])
            print(f"  {entry.name:40}{microseconds:9.3f} us in {turns} turns")
    if not series.has_enough(point, *series.contenders):
        print("  too few turns for a ratio")
        return
    for entry in ours:
        for kind in "blocking", "persistent":
            peers = (peer.name for peer in theirs if peer.kind == kind)
            ratio, peer = min((series.ratio_to(point, entry.name, peer), peer) for peer in peers)
            print(f"  {entry.name:16} {ratio:5.2f} times as fast as {peer}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder of the MPIs")
    parser.add_argument("--size", type=size_of, default=8, help="in bytes (default: 8)")
    parser.add_argument("--rounds", type=int, default=251)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    point = Point("allreduce", arguments.size)
    with tempfile.TemporaryDirectory() as folder:
        probe = f"{folder}/probe.so"
        flags = "-O3", "-D_GNU_SOURCE", "-pthread", "-shared", "-fPIC"
        subprocess.run(["cc", *flags, str(HERE / "probe.c"), "-o", probe], check=True)
        with started(contenders(arguments.peers, probe), RANKS, point.size) as (tutti, *peers):
            forms = [f"{place}/{style}" for place in PLACES for style in STYLES]
            theirs = finalists([Entry(job, form) for job in peers for form in forms], point)
            ours = [Entry(tutti, place) for place in PLACES]
            results = take_rounds(ours + theirs, point, arguments.rounds)
    print(f"{point}, {RANKS} ranks, Python {sys.version.split()[0]}, {results.processor}")
    for series in results.series():
        report(series, point, ours, theirs)


if __name__ == "__main__":
    main()
