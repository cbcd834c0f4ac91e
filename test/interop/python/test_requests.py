"""Calls that go on after they return: requests, callbacks, observers and threads."""

import gc
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta

import numpy as np
import pytest
import tutti
from ranks import eventually, in_threads, job


@job(2)
def test_a_request_ends_only_when_the_peer_has_called(world):
    side, x = world.split(0), np.ones(3)
    if world.rank == 0:
        request = world.allreduce(x, blocking=False)
        assert not request.test() and not request.wait_for(0.15)
        side.barrier()
        assert request.wait_for(60) and request.test() and request.wait() is x
    else:
        side.barrier()
        with world.allreduce(x, blocking=False):
            pass
    assert x.tolist() == [2] * 3
    requests = [world.allreduce(np.array(i), blocking=False) for i in range(100)]
    assert tutti.wait_all(requests) == list(range(0, 200, 2))


@job(2)
def test_a_dropped_request_keeps_its_arrays_and_its_team_until_it_ends(world):
    team = world.split(0)
    if world.rank == 0:
        x, buffer = np.arange(500_000), bytearray(4)
        alive = weakref.ref(x), weakref.ref(team)
        team.send(x, 1, blocking=False)
        team.recv(buffer, 1, blocking=False)
        del x, team
        gc.collect()
        assert all(reference() is not None for reference in alive)
        with pytest.raises(BufferError):
            buffer.clear()
        world.barrier()
        eventually(lambda: world.progress() or all(reference() is None for reference in alive))
        assert buffer == b"done"
        buffer.clear()
    else:
        world.barrier()
        team.recv(x := np.empty(500_000, int), 0)
        team.send(b"done", 0)
        assert (x == np.arange(500_000)).all()
    world.barrier()


def test_a_dropped_request_on_a_dropped_job_ends_in_calls_on_others(alone):
    for call in alone.progress, tutti.init:
        world = tutti.init()
        world.barrier(blocking=False)
        world = weakref.ref(world)
        eventually(lambda: (call(), world())[1] is None)  # noqa: B023


@job(3)
def test_persistent_requests_run_many_times_alone_or_in_a_batch(world):
    rank, size = world.rank, world.size
    x, total, got, ends = np.zeros(100_000), np.zeros(100_000), np.zeros(100_000), []
    summing = world.allreduce(x, out=total, persistent=True, on_done=ends.append)
    ring = [world.send(x, (rank + 1) % size, persistent=True), world.recv(got, persistent=True)]
    with pytest.raises(tutti.ArgumentError, match="has not been started"):
        summing.wait()
    for step in range(5):
        x[:] = step + rank
        tutti.start(ring, timeout=60)
        assert summing.start().wait() is total and (total == 3 * step + 3).all()
        assert tutti.wait_all(ring) == [None, (rank - 1) % size]
        assert (got == step + (rank - 1) % size).all()
    assert ends == [summing] * 5
    references = sys.getrefcount(summing)
    for batch, error, text in [
        ([summing, summing], tutti.ArgumentError, "listed twice"),
        ([summing, world.barrier(blocking=False)], tutti.ArgumentError, "1 is not persistent"),
        ([None], TypeError, "must be a tutti.Request"),
    ]:
        with pytest.raises(error, match=text):
            tutti.start(batch)
    assert sys.getrefcount(summing) == references
    world.barrier()


@job(2)
def test_wait_all_raises_an_ops_exception_only_when_all_have_ended(world):
    team = world.split(0)
    world.barrier()
    failing = team.allreduce(np.ones(1), lambda x, _: x * (1 / world.rank), blocking=False)
    if world.rank == 0:
        late = world.recv(x := bytearray(1), blocking=False)
        with pytest.raises(ZeroDivisionError):
            tutti.wait_all([failing, late])
        assert x == b"!"
    else:
        eventually(lambda: world.progress() or team.error)
        time.sleep(0.1)
        world.send(b"!", 0)
    world.barrier()


@job(1)
def test_a_signal_handlers_exception_ends_wait_all(world):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    requests = [world.recv(bytearray(1), blocking=False) for _ in range(2)]
    with pytest.raises(ZeroDivisionError):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        tutti.wait_all(requests)
    assert not any(request.test() for request in requests)


def test_a_persistent_request_refuses_an_array_that_has_been_resized(alone):
    x, out = np.ones(4), np.zeros(4)
    requests = [alone.barrier(persistent=True), alone.allreduce(x, out=out, persistent=True)]
    out.resize(1 << 20, refcheck=False)
    with pytest.raises(tutti.ArgumentError, match="out of request 1 has moved"):
        tutti.start(requests)


def test_a_request_in_a_cycle_is_collected(alone):
    class Step:
        def __init__(self):
            self.request = alone.allreduce(np.ones(1), persistent=True, on_done=self.done)

        def done(self, request):
            self.result = request.wait()

    step = Step()
    step.request.start().wait()
    assert step.result == 1
    step = weakref.ref(step)
    gc.collect()
    assert step() is None


@job(2, settings={"progress": "thread"})
def test_callbacks_chain_calls_while_the_caller_is_elsewhere(world):
    x, finished, threads = np.ones(1), threading.Event(), set()

    def again(request):
        threads.add(threading.get_ident())
        if request.wait()[0] < 1 << 40:
            world.allreduce(x, on_done=again)
        else:
            finished.set()

    world.allreduce(x, on_done=again)
    assert finished.wait(60) and x[0] == 1 << 40 and threads - {threading.get_ident()}
    world.barrier()


def test_a_callback_sees_the_failure_and_its_own_exception_is_printed(alone, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda details: seen.append(details.exc_value))
    request = alone.recv(bytearray(1), on_done=tutti.Request.wait, label="inbox")
    alone.abort("enough")
    with pytest.raises(tutti.AbortedError, match=r"inbox.*enough"):
        request.wait()
    assert [type(error) for error in seen] == [tutti.AbortedError]


def test_a_timeout_may_be_a_timedelta(alone):
    brief = timedelta(milliseconds=10)
    assert not alone.recv(bytearray(1), blocking=False).wait_for(brief)
    with pytest.raises(tutti.TimeoutError):
        alone.split(0).recv(bytearray(1), timeout=brief)
    with pytest.raises(tutti.TimeoutError):
        alone.split(0).recv(bytearray(1), persistent=True).start(timeout=brief).wait()
    with pytest.raises(tutti.ArgumentError, match="above 0"):
        alone.barrier(timeout=-brief)


def test_an_open_ended_receive_outlasts_the_timeout(alone):
    request = alone.recv(x := bytearray(1), 0, open_ended=True, timeout=0.05)
    unwanted = alone.split(0).recv(bytearray(1), 0, blocking=False, timeout=0.2)
    with pytest.raises(tutti.TimeoutError):
        unwanted.wait()
    alone.send(b"!", 0)
    assert request.wait() == 0 and x == b"!"


@job(2)
def test_an_observer_sees_each_stage_until_it_is_removed(world):
    events = []
    with world.split(0, label="pair") as team:
        with world.observe(events.append):
            team.allreduce(np.ones(3), label="loß")
        library, algorithm = team.last_algorithm().split("/")
        team.barrier()
    assert [event.stage for event in events] == ["posted", "started", "ended"]
    assert events[2] == tutti.Event(
        "ended", None, events[0].id, 2, "pair", "allreduce", "loß", library, algorithm, 24, 24, True
    )
    with pytest.raises(tutti.ArgumentError, match="is not an observer"):
        world.unobserve(events.append)
    world.barrier()


def test_a_call_from_an_observer_is_refused_and_leaves_the_team_usable(alone):
    def observer(event):
        with pytest.raises(tutti.ArgumentError, match="cannot call Tutti"):
            alone.barrier()
        stages.append(event.stage)

    stages = []
    with alone.observe(observer):
        alone.barrier()
    assert len(stages) == 3 and alone.error is None


def test_a_with_removes_the_observer_of_a_team_that_it_has_destroyed(alone):
    team, events = alone.split(0), []
    with team.observe(events.append):
        team.destroy()
    alone.barrier()
    assert not events
    with alone.observe(events.append):
        alone.destroy()


def test_an_observer_outlives_its_team_and_may_drop_another(alone):
    errors, doomed = [], [alone.split(0), alone.barrier(persistent=True)]
    with alone.split(0) as team:
        team.observe(lambda event: (errors.append(event.error), doomed.clear()))
    gc.collect()
    request = alone.recv(bytearray(1), blocking=False)
    alone.abort()
    with pytest.raises(tutti.AbortedError):
        request.wait()
    assert errors[-1] is tutti.AbortedError and not doomed


@job(2, settings={"progress": "thread"})
def test_threads_share_a_job_with_reducers_observers_and_callbacks(world):
    teams, events, ends = [world.split(0) for _ in range(4)], [], []
    world.observe(events.append)
    sys.setswitchinterval(1e-5)

    def work(index):
        team = teams[index]
        for step in range(40):
            team.allreduce(np.ones(5), on_done=ends.append)
            assert team.allreduce(np.array([step, index]), np.add).tolist() == [2 * step, 2 * index]
        team.barrier()

    in_threads(4, work)
    eventually(lambda: len(ends) == 160)
    assert all(request.wait().tolist() == [2] * 5 for request in ends) and len(events) > 900


def test_destroying_a_team_ends_the_call_that_another_thread_is_in(alone):
    posted = threading.Event()
    alone.observe(lambda event: posted.set())

    def work(index):
        if index == 0:
            with pytest.raises(tutti.AbortedError):
                alone.recv(bytearray(1))
        else:
            posted.wait()
            alone.destroy()

    in_threads(2, work)
    assert alone.destroyed
