"""What becomes of the groups that are still there when the process ends."""

import atexit
import multiprocessing.util
import os
import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed import distributed_c10d as c10d


class _Token:
    """`atexit` drops its arguments after the last handler, which may still make calls."""


class Ending:
    def __init__(self, backend_of: Callable[[Any], Any], stop_threads: Callable[[], None]) -> None:
        self.standalone_groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self._backend_of, self._stop_threads = backend_of, stop_threads
        self._process = 0

    def arm(self) -> None:
        """Called for each new group. A forked child needs handlers of its own."""
        if self._process == os.getpid():
            return
        self._process = os.getpid()
        token = _Token()
        self._watch = weakref.ref(token, lambda _: self._finish())
        atexit.register(id, token)
        # Such a worker ends with os._exit, which its peers would take for a crash.
        if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
            multiprocessing.util.Finalize(None, self._leave, exitpriority=-1000)

    def _flushed_backends(self) -> list[Any]:
        groups = [*c10d._world.pg_map, *self.standalone_groups]
        backends = list(filter(None, map(self._backend_of, groups)))
        for backend in backends:
            backend.flush_sends()
        return backends

    def _leave(self) -> None:
        backends = self._flushed_backends()
        self._stop_threads()
        for backend in backends:
            backend.leave()

    def _finish(self) -> None:
        if self._process != os.getpid():
            return
        try:
            self._flushed_backends()
        finally:
            self._stop_threads()
