"""Python's stacks under PyTorch: where each call came from, and where a missing rank is now."""

import _thread
import inspect
import json
import queue
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_tutti
from jobs import job
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def place_of(function, words):
    lines, first = inspect.getsourcelines(function)
    (number,) = [first + index for index, line in enumerate(lines) if words in line]
    return f"{__file__}:{number}: {function.__name__}"


def leading_lines(me):
    """Of the calls so far that have a stack."""
    path = me.folder / f"dump{me.rank}.json"
    dist.group.WORLD._get_backend(torch.device("cpu")).dump(str(path))
    entries = json.loads(path.read_text())["entries"]
    return [entry["stack"].split("\n")[0] for entry in entries if "stack" in entry]


def use_everything():
    dist.all_reduce(torch.ones(1))
    functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()
    replica = DistributedDataParallel(torch.nn.Linear(2, 2))
    replica(torch.ones(2)).sum().backward()
    shard = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    loss = shard(torch.ones(2)).sum()
    loss.backward()


@job(joins=False)
def test_a_recorded_stack_leads_with_the_users_line(me):
    me.join(pg_options=torch_tutti.Options(record_stacks=True))
    use_everything()
    calls = "dist.all_r", "functional.", "= Distributed", "replica(", "= shard(", "loss.backward"
    assert list(dict.fromkeys(leading_lines(me))) == [place_of(use_everything, c) for c in calls]


def wait_for_autograd(hook):
    (weight := torch.ones(1, requires_grad=True)).register_hook(hook)
    weight.sum().backward()


@job(size=1, joins=False)
def test_a_call_from_autograds_own_thread_leads_with_the_backward_pass(me):
    """The hook, which is no Python function, waits while a thread like a device's makes the call."""
    me.join(pg_options=torch_tutti.Options(record_stacks=True))
    main, results = threading.get_ident(), queue.SimpleQueue()

    def call_during_backward():
        while sys._current_frames()[main].f_code.co_name != "_engine_run_backward":
            time.sleep(0.01)
        _thread.start_new_thread(dist.all_reduce, (torch.ones(1),))
        while not leading_lines(me):
            time.sleep(0.01)
        results.put(None)

    threading.Thread(target=call_during_backward).start()
    wait_for_autograd(results.get)
    assert leading_lines(me) == [place_of(wait_for_autograd, ".backward()")]


class Stuck(torch.utils.data.IterableDataset):
    def __init__(self, store):
        self.store = store

    def __iter__(self):
        self.store.set("stuck", ""), self.store.wait(["timed out"])
        yield 1


@job()
def test_a_timeout_shows_the_line_that_the_missing_rank_is_stuck_in(me):
    group = dist.new_group()
    if me.rank == 1:
        list(torch.utils.data.DataLoader(Stuck(me.store)))
        return
    me.store.wait(["stuck"])
    group.set_timeout(timedelta(seconds=0.3))
    with pytest.raises(dist.DistError) as raised:
        dist.barrier(group)
    me.store.set("timed out", "")
    line = place_of(Stuck.__iter__, "store.wait")
    assert f"Rank 1 is outside Tutti, now at {line}, from " in str(raised.value)
