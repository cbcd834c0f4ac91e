"""Joining a job."""

import operator
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial

from tutti import _C, _cuda, _exit
from tutti._errors import AbortedError, ArgumentError
from tutti._settings import Value, lines_of

Allgather = Callable[[bytes], bytes | Iterable[bytes]]
Gather = Callable[[bytes], bytes]
SIGNAL_SECONDS = 0.1


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    root: str | None = None,
    allgather: Allgather | None = None,
    ticket: str | None = None,
    timeout: float | str | timedelta | None = None,
    settings: Mapping[str, Value | None] | str | None = None,
    stacks: bool = False,
) -> _C.Team:
    """Joins a job, and returns the team of all its ranks.

    Without arguments the ranks meet as their launcher says, and without a launcher the job is this
    caller alone. Otherwise give `rank` and `size`, and one of:

      root       "host:port", where rank 0 waits for the others
      allgather  a function that takes this rank's bytes and returns every rank's, as does mpi4py's
                 comm.allgather; it runs on the calling thread, several times
      ticket     from tutti.ticket()

    A team's ticket needs no rank: the call waits for a grow, and returns the grown team.

    `settings` has names without TUTTI_, or is the text of a settings file. `root` and `timeout` are
    short for those settings, and so are `rank` and `size` with `root`; the environment wins over
    them. With `stacks`, dumps show the Python stack of each call.
    """
    if (rank is None) != (size is None):
        raise ArgumentError("init: rank and size go only together")
    if sum(way is not None for way in (root, allgather, ticket)) > 1:
        raise ArgumentError("init: give only one of root, allgather and ticket")
    if allgather is not None and not callable(allgather):
        raise TypeError(f"init: allgather must be a function, not {type(allgather).__name__}")
    if allgather is not None and size is None:
        raise ArgumentError("init: allgather needs rank and size")
    if not isinstance(ticket, str | None):
        raise TypeError(f"init: ticket must be a string, not {type(ticket).__name__}")
    if not isinstance(settings, Mapping | str | None):
        raise TypeError(f"init: settings must be a dict or a string, not {type(settings).__name__}")
    if rank is not None and size is not None:
        rank, size = operator.index(rank), operator.index(size)
        if not 0 <= rank < size < 1 << 31:
            raise ArgumentError(f"init: there is no rank {rank} in a job of size {size}")

    text = f"{settings}\n" if isinstance(settings, str) else lines_of(settings or {})
    text += lines_of({"ROOT": root, "TIMEOUT": timeout})
    if allgather is None and ticket is None:
        text += lines_of({"RANK": rank, "SIZE": size})

    def join(gather: Gather | None) -> _C.Team:
        return _C.join(text, rank or 0, size or 0, gather, ticket, stacks)

    _exit.leave_when_worker_ends()
    _C.advance_dropped()
    gather = None if allgather is None else partial(gather_bytes, allgather)
    is_main = threading.current_thread() is threading.main_thread()
    world = Joiner(join, gather).run() if is_main else join(gather)
    world._show_stacks()
    return world


def gather_bytes(allgather: Allgather, mine: bytes) -> bytes:
    result = allgather(mine)
    return bytes(result) if isinstance(result, bytes | bytearray | memoryview) else b"".join(result)


class Joiner:
    """Runs tutti_init, which no signal ends, on a thread of its own while the main thread waits.

    The caller's allgather comes back to the main thread, where its library may insist on running.
    After Ctrl-C the other thread is left to its timeout, and destroys a team that comes late.
    """

    def __init__(self, join: Callable[[Gather | None], _C.Team], gather: Gather | None) -> None:
        self.join, self.gather = join, gather
        # Bytes to gather, the team, or what went wrong.
        self.to_caller: queue.SimpleQueue[bytes | _C.Team | BaseException] = queue.SimpleQueue()
        # The gathered bytes, or None if there will be none.
        self.to_joiner: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.is_abandoned = False

    def relay(self, mine: bytes) -> bytes:
        self.to_caller.put(mine)
        gathered = self.to_joiner.get()
        if gathered is None:
            raise AbortedError("init: the caller has given up")
        return gathered

    def work(self, adopt_context: Callable[[], object]) -> None:
        try:
            adopt_context()
            self.to_caller.put(self.join(self.gather and self.relay))
        except BaseException as error:
            self.to_caller.put(error)
        if self.is_abandoned:
            self.discard()

    def discard(self) -> None:
        with suppress(queue.Empty):
            while True:
                if isinstance(message := self.to_caller.get_nowait(), _C.Team):
                    message.destroy()

    def receive(self) -> bytes | _C.Team | BaseException:
        """A signal that another thread has caught does not end a wait."""
        while True:
            with suppress(queue.Empty):
                return self.to_caller.get(timeout=SIGNAL_SECONDS)

    def run(self) -> _C.Team:
        thread = threading.Thread(
            target=self.work, args=[_cuda.capture_context()], name="tutti-init", daemon=True
        )
        try:
            thread.start()
            while isinstance(message := self.receive(), bytes):
                assert self.gather
                self.to_joiner.put(self.gather(message))
            thread.join()
        except BaseException:
            self.is_abandoned = True
            self.to_joiner.put(None)
            self.discard()
            raise
        if isinstance(message, BaseException):
            raise message
        return message
