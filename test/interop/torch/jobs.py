"""Runs a test's body in every rank of a job. Ranks are forked, so PyTorch is imported only once."""

import functools
import inspect
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

HAS_GPU = Path("/dev/nvidiactl").exists()  # asking CUDA would spoil forking
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


class Rank:
    def __init__(self, rank, size, folder):
        self.rank, self.size, self.folder = rank, size, Path(folder)
        self.store = dist.FileStore(f"{folder}/store", -1)
        self.meetings = 0

    def join(self, backend="tutti", timeout=60, **keywords):
        keywords |= {"rank": self.rank, "world_size": self.size, "store": self.store}
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **keywords)

    def meet(self):
        """A barrier without Tutti."""
        self.meetings += 1
        self.store.set(f"met/{self.meetings}/{self.rank}", "")
        self.store.wait([f"met/{self.meetings}/{rank}" for rank in range(self.size)])


def run_rank(body, rank, size, folder, joins):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    os.environ["TUTTI_DUMP_DIR"] = f"{folder}/dumps"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        me = Rank(rank, size, folder)
        if joins:
            me.join()
        body(me)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        os._exit(99)
    os._exit(0)


def launch(body, size, folder, joins=True, seconds=150):
    """Returns the ranks' exit codes, and their output."""
    pids = [os.fork() or run_rank(body, rank, size, folder, joins) for rank in range(size)]
    codes = {}
    deadline = time.monotonic() + seconds
    while len(codes) < size:
        for pid in set(pids) - set(codes):
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                codes[pid] = os.waitstatus_to_exitcode(status)
                deadline = min(deadline, time.monotonic() + 3) if codes[pid] == 99 else deadline
        time.sleep(0.005)
    logs = [Path(f"{folder}/{rank}.log").read_text(errors="replace") for rank in range(size)]
    return [codes[pid] for pid in pids], logs


def job(size=2, joins=True, codes=None):
    """The test gets `me` as a keyword."""

    def decorate(test):
        @functools.wraps(test)
        def run(**keywords):
            with tempfile.TemporaryDirectory() as folder:
                got, logs = launch(lambda me: test(me=me, **keywords), size, folder, joins)
            if got != (codes or [0] * size):
                pytest.fail(f"exit codes {got}\n" + "\n--\n".join(logs), pytrace=False)

        signature = inspect.signature(test)
        others = [p for p in signature.parameters.values() if p.name != "me"]
        run.__signature__ = signature.replace(parameters=others)
        return run

    return decorate


def total(value, group=None, device="cpu"):
    dist.all_reduce(tensor := torch.tensor([value], device=device), group=group)
    return tensor.item()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until(condition):
    while not condition():
        time.sleep(0.005)


def recorded_calls(me):
    """This rank's flight recorder."""
    path = me.folder / f"own{me.rank}.json"
    dist.group.WORLD._get_backend(dist.group.WORLD._device_types[0]).dump(str(path))
    return json.loads(path.read_text())["entries"]


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=False)
