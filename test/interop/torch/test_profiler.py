"""Calls in both of PyTorch's profilers."""

import time

import pytest
import torch
import torch.distributed as dist
from jobs import job, needs_gpu, on_both
from torch.profiler import ProfilerActivity

pytestmark = pytest.mark.filterwarnings("ignore")


def profilers(device):
    for with_cuda in (False, True)[: 1 + (device == "cuda")]:
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA][: 1 + with_cuda]
        yield lambda a=activities: torch.profiler.profile(activities=a, record_shapes=True)
        yield lambda c=with_cuda: torch.autograd.profiler.profile(
            use_device="cuda" if c else None, record_shapes=True
        )


def events_of(profile):
    events = profile.events() if hasattr(profile, "events") else profile.function_events
    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    return sorted((e for e in on_host if "tutti:" in e.name), key=lambda e: e.time_range.start)


def finish(work, device):
    if work:
        work.wait()
    if device == "cuda":
        dist.barrier()


@on_both
@job(2)
def test_each_call_appears_once_with_its_shape_hundreds_of_times(me, device):
    small, large = torch.ones(2, 3, device=device), torch.ones(4, 3, device=device)
    calls = [
        ("all_reduce", [2, 3], dist.all_reduce, [small]),
        ("broadcast", [2, 3], dist.broadcast, [small, 0]),
        ("reduce", [2, 3], dist.reduce, [small, 0]),
        ("all_gather", [2, 3], dist.all_gather_into_tensor, [large, small]),
        ("reduce_scatter", [4, 3], dist.reduce_scatter_tensor, [small, large]),
        ("all_to_all", [4, 3], dist.all_to_all_single, [large * 1, large]),
    ]
    kinds = list(profilers(device))
    for round_ in range(300):
        name, shape, function, arguments = calls[round_ // 8 % len(calls)]
        with kinds[round_ // 2 % len(kinds)]() as profile:
            finish(function(*arguments, async_op=round_ % 2 == 1), device)
        seen = [(e.name, e.input_shapes) for e in events_of(profile) if "barrier" not in e.name]
        assert seen == [(f"tutti:{name}", [shape])], round_


@on_both
@job(2)
def test_an_event_lasts_as_long_as_its_call(me, device):
    dist.all_reduce(tensor := torch.ones(1, device=device))
    for kind in profilers(device):
        for async_op in (False, True):
            with kind() as profile:
                me.meet()
                time.sleep(0.4 * me.rank)
                start = time.monotonic()
                work = dist.all_reduce(tensor, async_op=async_op)
                while work and not work.is_completed():
                    time.sleep(0.001)
                finish(None, device)
                waited = time.monotonic() - start
                time.sleep(0.1)
                finish(work, device)
            lasted = events_of(profile)[0].time_range.elapsed_us() / 1e6
            me.store.set(f"start/{me.meetings}/{me.rank}", str(start))
            lead = float(me.store.get(f"start/{me.meetings}/1")) - start
            assert lead / 2 <= lasted <= waited + 0.05


@needs_gpu
@job(2)
def test_waiting_for_a_late_rank_does_not_fill_the_trace(me):
    dist.all_reduce(tensor := torch.ones(1, device="cuda"))
    with torch.profiler.profile() as profile:
        me.meet()
        time.sleep(0.4 * me.rank)
        dist.all_reduce(tensor)
        finish(None, "cuda")
    assert len(profile.events()) < 200
