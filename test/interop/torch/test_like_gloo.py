"""What programs do with Gloo beyond the plain calls: threads, stray messages, uneven arguments."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import Rank, job, needs_gpu, on_both, same, total

pytestmark = pytest.mark.filterwarnings("ignore")


@on_both
@job(2)
def test_a_blocking_call_beside_other_threads_batches(me, device):
    def exchange(tag):
        for step in range(200):
            sent, got = torch.full((2,), step, device=device), torch.full((2,), -1, device=device)
            batch = [dist.P2POp(dist.isend, sent, 1 - me.rank, tag=tag)]
            batch += [dist.P2POp(dist.irecv, got, 1 - me.rank, tag=tag)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            same(got, sent)

    total(1, device=device)
    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(exchange, tag) for tag in range(2 if device == "cpu" else 1)]
        while total(int(all(thread.done() for thread in threads))) < 2:
            assert total(1) == 2
        assert [thread.result() for thread in threads]


@job(2)
def test_each_message_of_a_batch_has_its_own_work(me):
    first, second = torch.zeros(1), torch.zeros(1)
    if me.rank == 0:
        early, late = dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, t, 1) for t in (first, second)]
        )
        assert early.wait() and first == 1 and not late.is_completed()
        me.meet()
        assert late.wait() and second == 2
        return
    dist.send(first + 1, 0)
    me.meet()
    dist.send(second + 2, 0)


@job(2)
def test_a_batch_that_is_refused_leaves_the_next_call_alone(me):
    with pytest.raises(dist.DistBackendError, match="tag"):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1), 1 - me.rank, tag=-1)])
    assert total(1) == 2


@job(2)
def test_a_receive_is_timed_from_its_wait(me):
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    if me.rank == 1:
        time.sleep(1)
        dist.send(torch.ones(1), 0)
        me.meet()
        return me.meet()
    early, never = dist.irecv(got := torch.zeros(1), 1), dist.irecv(torch.zeros(1), 1, tag=1)
    me.meet()
    while not early.is_completed():
        time.sleep(0.01)
    assert early.wait() and got == 1
    with pytest.raises(dist.DistBackendError, match=r"recv.*timed out"):
        never.wait()
    me.meet()


@on_both
@job(3)
def test_receives_may_stay_unmatched_to_the_end(me, device):
    if device == "cuda":  # a pair's first message waits to connect
        if me.rank < 2:
            (dist.send if me.rank else dist.recv)(torch.ones(1, device=device), 1 - me.rank)
        listening = me.rank or dist.irecv(torch.zeros(1, device=device), 1)
        me.meet()
        dist.destroy_process_group()
        return time.sleep(0.3)
    listening = [dist.irecv(torch.zeros(1), (me.rank - 1) % 3, tag=9), dist.irecv(torch.zeros(1))]
    dist.barrier()
    if me.rank < 2:
        time.sleep(1.2)  # rank 2 has left, and the others go on
        (dist.send if me.rank else dist.recv)(value := torch.tensor([me.rank]), 1 - me.rank, tag=1)
        assert value == 1
    dist.destroy_process_group()
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        listening[0].wait()


@job(2)
def test_a_thread_may_be_listening_to_the_end(me):
    if me.rank == 0:
        listener = ThreadPoolExecutor().submit(dist.recv, torch.zeros(1))
        time.sleep(0.2)
    value = torch.tensor([7 - me.rank])
    if me.rank == 0:
        dist.send(value, 1)
        dist.destroy_process_group()
        assert "destroyed" in str(listener.exception())
    me.meet()
    time.sleep(0.2)
    assert me.rank == 0 or (dist.recv(value, 0), value) == (0, 7)


@job(2)
def test_futures_of_receives_take_no_threads(me):
    if me.rank == 0:
        before = len(os.listdir("/proc/self/task"))
        futures = [dist.irecv(torch.zeros(1), 1).get_future() for _ in range(50)]
        time.sleep(0.2)
        assert len(os.listdir("/proc/self/task")) < before + 5
    me.meet()
    for step in range(50):
        dist.send(torch.tensor([step + 0.0]), 0) if me.rank else same(
            futures[step].wait(), [torch.tensor([step + 0.0])]
        )


def test_a_forked_worker_that_returns_has_not_crashed(tmp_path):
    def work(rank):
        Rank(rank, 2, tmp_path).join()
        time.sleep(0.5 * rank)
        dist.broadcast(value := torch.tensor([7 - rank]), 0)
        assert value == 7

    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=[rank]) for rank in range(2)]
    assert [worker.start() for worker in workers] == [worker.join(60) for worker in workers]
    assert [worker.exitcode for worker in workers] == [0, 0]


@on_both
@job(2)
def test_a_send_that_nobody_waits_for_arrives(me, device):
    if me.rank == 0:
        return dist.isend(torch.ones(3_000_000, device=device), 1)
    time.sleep(0.5)
    dist.recv(got := torch.zeros(3_000_000, device=device), 0)
    assert got.eq(1).all()


@job(2)
def test_a_send_that_nobody_receives_holds_nothing_up_once_its_peer_has_left(me):
    work = me.rank or dist.isend(torch.ones(3_000_000), 1)
    dist.barrier()
    began = time.monotonic()
    dist.destroy_process_group()
    assert work and time.monotonic() - began < 8


@on_both
@job(3)
def test_splits_may_be_given_on_some_ranks_only(me, device):
    rows = [[1, 1, 1], [1, 2, 0], [1, 3, 1]]  # what each rank sends to each
    sent, expected = rows[me.rank], [row[me.rank] for row in rows]
    output = torch.zeros(sum(expected), device=device)
    splits = (expected, sent) if me.rank else ()
    dist.all_to_all_single(output, torch.full((sum(sent),), me.rank + 0.0, device=device), *splits)
    assert output.tolist() == [rank for rank in range(3) for _ in range(expected[rank])]


@on_both
@job(2)
def test_calls_leave_pytorchs_registry_when_they_are_waited_for(me, device):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        for async_op in (False, True):
            work = dist.all_reduce(tensor := torch.ones(9, device=device), async_op=async_op)
            assert torch._C._distributed_c10d._get_work_registry_size() == async_op
            assert not async_op or work.wait()
            assert torch._C._distributed_c10d._get_work_registry_size() == 0
            assert functional.wait_tensor(tensor).sum() == 18


@job(2)
def test_threads_may_each_have_a_group(me):
    groups = [dist.new_group() for _ in range(3)]
    together = threading.Barrier(3)

    def count(group):
        together.wait()
        return sum(total(step, group) for step in range(100))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, groups)) == [9900] * 3


@needs_gpu
@job(2)
def test_no_two_receives_wait_on_one_stream_though_pytorchs_pool_has_only_32(me):
    groups = [dist.new_group(timeout=timedelta(seconds=20)) for _ in range(34)]
    tensors = [torch.full((4,), float(me.rank), device="cuda") for _ in groups]
    post = dist.isend if me.rank else dist.irecv
    for group, tensor in zip(groups, tensors, strict=True):  # each takes its stream
        post(tensor.clone(), 1 - me.rank, group).wait()
    assert tensors[0].sum().item() == 4 * me.rank
    works = {i: None if me.rank else post(tensors[i], 1, groups[i]) for i in (0, 1, 32, 33)}
    for i in reversed(works):
        (works[i] or post(tensors[i], 0, groups[i])).wait()
        assert tensors[i].sum().item() == 4
        me.meet()
