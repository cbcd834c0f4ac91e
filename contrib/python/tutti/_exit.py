"""Leaving the jobs of a worker of multiprocessing.

A forked one ends with os._exit, which its peers would take for a crash.
"""

import functools
import importlib
import os
import sys
import threading

from tutti import _C

AFTER_THE_OTHER_FINALIZERS = -1000


def leave() -> None:
    # Up to Python 3.12 the finalizers run before the wait for threads, which may still make calls.
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    finally:
        _C.leave()


@functools.cache
def register_once(process: int) -> None:
    util = importlib.import_module("multiprocessing.util")
    util.Finalize(None, leave, exitpriority=AFTER_THE_OTHER_FINALIZERS)


def leave_when_worker_ends() -> None:
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process() and module.get_start_method(allow_none=True) != "spawn":
        register_once(os.getpid())
