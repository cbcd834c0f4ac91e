"""Times an allreduce of a NumPy array for compare_numpy.py: LIBRARY PROBE LARGEST ORDERS.

The library is `tutti` or `mpi4py`, and an order names the form of the call. Each form has a loop of
its own, so that nothing but the call is timed.
"""

import ctypes
import importlib
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

numpy = importlib.import_module("numpy")

SECONDS_PER_TURN = 0.01
Loop = Callable[[Iterable[None]], None]


class Tutti:
    def __init__(self) -> None:
        self.world = importlib.import_module("tutti").init()
        self.rank, self.size = self.world.rank, self.world.size

    def largest(self, value: float) -> float:
        return float(self.world.allreduce(numpy.array(value), "max"))

    def loop(self, form: str, x: Any, out: Any) -> Loop:
        world = self.world

        def in_place(calls: Iterable[None]) -> None:
            for _ in calls:
                world.allreduce(x)

        def with_out(calls: Iterable[None]) -> None:
            for _ in calls:
                world.allreduce(x, out=out)

        return in_place if form.startswith("in-place") else with_out


class Mpi4py:
    """Without threads, and with all that can be done before the loop done there."""

    def __init__(self) -> None:
        importlib.import_module("mpi4py").rc(thread_level="single")
        self.mpi = importlib.import_module("mpi4py.MPI")
        self.world = self.mpi.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size

    def largest(self, value: float) -> float:
        return float(self.world.allreduce(value, self.mpi.MAX))

    def loop(self, form: str, x: Any, out: Any) -> Loop:
        place, _, style = form.partition("/")
        if style != "array":
            x, out = ((self.mpi.buffer(one), one.size, self.mpi.FLOAT) for one in (x, out))
        src, dst = (self.mpi.IN_PLACE, x) if place == "in-place" else (x, out)
        allreduce = self.world.Allreduce

        def blocking(calls: Iterable[None]) -> None:
            for _ in calls:
                allreduce(src, dst)

        if style != "persistent":
            return blocking
        request = self.world.Allreduce_init(src, dst)
        start, wait = request.Start, request.Wait

        def persistent(calls: Iterable[None]) -> None:
            for _ in calls:
                start()
                wait()

        weakref.finalize(persistent, request.Free)
        return persistent


def measure(library: Tutti | Mpi4py, form: str, size: int) -> float:
    """The slowest rank's seconds for a call."""
    x, out = numpy.ones(size // 4, "float32"), numpy.zeros(size // 4, "float32")
    loop = library.loop(form, x, out)
    loop([None])
    if not ((x if form.startswith("in-place") else out) == library.size).all():
        sys.exit(f"the sum is wrong in the form {form}")
    x.fill(0)

    def time_calls(calls: int) -> float:
        library.largest(0)
        start = time.perf_counter()
        loop(repeat(None, calls))
        return library.largest((time.perf_counter() - start) / calls)

    return time_calls(10 + int(SECONDS_PER_TURN / min(time_calls(100) for _ in range(3))))


def main() -> None:
    name, probe_path, _, pipes = sys.argv[1:]
    library = Tutti() if name == "tutti" else Mpi4py()
    if library.size == 1:
        sys.exit("each rank is a job by itself: the launcher is of another MPI than the library")
    probe = ctypes.CDLL(probe_path)
    probe.probe_seconds.restype = ctypes.c_double
    probe.probe_open(pipes.encode(), library.rank, library.size)
    library.largest(0)
    with open(f"{pipes}{library.rank}", encoding="ascii") as orders:
        for _, size, *form in map(str.split, orders):
            before = probe.probe_seconds()
            seconds = measure(library, form[0] if form else "in-place/array", int(size))
            after = probe.probe_seconds()
            if library.rank == 0:
                print("time", seconds * 1e6, before * 1e9, after * 1e9, flush=True)


if __name__ == "__main__":
    main()
