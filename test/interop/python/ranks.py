"""Runs a test's body on every rank of a real job. As a program it is one of those ranks."""

import ast
import contextlib
import functools
import importlib
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import tutti

SOURCE = Path(__file__).resolve().parents[3]
FINISHED = "the rank has finished\n"


def python(*arguments, status=0):
    """In the test's own folder. No process outlives it."""
    command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=180)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status, f"status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(command, status, out, err)


def launch(size, *arguments, options=(), status=0):
    rank = sys.executable, "-X", "faulthandler", *arguments
    return python("-m", "tutti", "run", "-n", size, "--no-bind", *options, *rank, status=status)


def script(size, text, **keywords):
    return launch(size, "-c", textwrap.dedent(text), **keywords)


def job(size, dying=0, hosts=1, **init):
    """The test's first parameter is the world, and any others are pytest's."""

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            arguments = body.__module__, body.__name__, repr(init), repr(parameters)
            done = launch(size, __file__, *arguments, options=["--hosts", hosts])
            assert done.stdout.count(FINISHED) == size - dying, done.stdout + done.stderr
            assert "Exception ignored" not in done.stderr, done.stderr

        test.__signature__ = inspect.Signature([*inspect.signature(body).parameters.values()][1:])
        return test

    return decorate


def die():
    """To its peers a crash, but not to the launcher."""
    os._exit(0)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def in_threads(count, body):
    """Returns body(i) of each thread, or raises the first exception."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(body, range(count)))


def is_interrupted(call):
    """Sends Ctrl-C from a thread that can run only once the call has released the GIL."""
    go = threading.Event()

    def press():
        go.wait()
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    threading.Thread(target=press).start()
    try:
        go.set()
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setswitchinterval(interval)
    return False


def main(module, name, init, parameters):
    body = getattr(importlib.import_module(module), name).__wrapped__
    world = tutti.init(**ast.literal_eval(init))
    body(world, **ast.literal_eval(parameters))
    os.write(1, FINISHED.encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
