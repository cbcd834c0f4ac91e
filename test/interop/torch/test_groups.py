"""Groups, and how their ranks meet."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_tutti
from jobs import HAS_GPU, job, needs_gpu, on_both, recorded_calls, run_rank, same, total, until
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

pytestmark = pytest.mark.filterwarnings("ignore")
OWN_KERNELS = ("cuda/one_shot", "cuda/two_shot")


def threads_named(name):
    return sum(path.read_text().strip() == name for path in Path("/proc/self/task").glob("*/comm"))


@on_both
@job(4)
def test_groups_share_one_context(me, device):
    for ranks in ([0], [0, 3], [1, 2], [3, 1, 0], [0, 3]):
        group = dist.new_group(ranks)
        if me.rank in ranks:
            assert total(2**me.rank, group, device) == sum(2**rank for rank in ranks)
    assert threads_named("tutti-monitor") == 1
    assert dist.get_backend() == "tutti"


@job(4)
def test_a_group_is_split(me):
    for ranks in ([0, 1] if me.rank < 2 else [2, 3], [1, 2]):
        group = dist.group.WORLD.split_group(ranks, group_name=f"of{ranks}")
        if me.rank in ranks:
            assert total(2**me.rank, group) == sum(2**rank for rank in ranks)
        assert (group is None) == (me.rank not in ranks)
    assert total(1) == 4


@needs_gpu
@job(3, joins=False)
def test_a_bound_device_makes_groups_by_splitting(me):
    me.join(device_id=torch.device("cuda:0"))
    for group in (dist.split_group(split_ranks=[[0, 2]]), dist.new_group([0, 2])):
        assert me.rank == 1 or total(2**me.rank, group, "cuda") == 5
    dist.barrier()


def last_algorithm(me):
    """Of the job's last call, which may be on any group."""
    return recorded_calls(me)[-1]["algorithm"]


def pretend_to_have_own_gpu(me):
    """Only ranks whose GPUs are known to Tutti count as separate, and so get its own kernels."""
    os.environ |= {"TUTTI_GPU_ID": str(me.rank), "TUTTI_TEAM_LIBS": "^nccl"}


def expect_own_kernels(me, group):
    tensor = torch.full([100], me.rank + 1, device="cuda")
    (dist.recv if me.rank else dist.send)(tensor, 1 - me.rank, group)
    assert tensor.sum().item() == 100
    assert last_algorithm(me) in OWN_KERNELS
    assert total(1, group, "cuda") == 2
    assert last_algorithm(me) in OWN_KERNELS


@needs_gpu
@job(2, joins=False)
def test_a_bound_device_is_known_to_every_group_without_set_device(me):
    pretend_to_have_own_gpu(me)
    me.join(device_id=torch.device("cuda:0"))
    with ThreadPoolExecutor(1) as other_thread:
        made_elsewhere = other_thread.submit(dist.new_group).result()
    for group in (None, dist.split_group(split_ranks=[[0, 1]]), made_elsewhere):
        expect_own_kernels(me, group)


@needs_gpu
@job(2, joins=False)
def test_a_device_may_be_bound_to_a_later_group_alone(me):
    pretend_to_have_own_gpu(me)
    me.join()
    expect_own_kernels(me, dist.new_group(device_id=torch.device("cuda:0")))


@needs_gpu
@job(2, joins=False)
def test_the_first_collective_tells_the_device_from_any_thread(me):
    pretend_to_have_own_gpu(me)
    me.join()
    tensor = torch.ones(100, device="cuda")
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(dist.all_reduce, tensor).result()
    assert tensor.sum().item() == 200
    assert last_algorithm(me) in OWN_KERNELS


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", "cpu:tutti", "cpu:tutti,cuda:gloo"])
@job(3, joins=False)
def test_it_lives_beside_other_backends(me, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    me.join(backend)
    group = dist.new_group([0, 2], backend="tutti")
    assert total(1) == 3 and (me.rank == 1 or total(1, group) == 2)


@needs_gpu
@job(1, joins=False)
def test_nccl_may_take_the_cuda_tensors(me):
    me.join("cpu:tutti,cuda:nccl")
    assert total(1) == total(1, device="cuda") == 1


@job(2, joins=False)
def test_a_job_starts_again_on_the_same_store(me):
    for end in (dist.destroy_process_group, dist.distributed_c10d._abort_process_group) * 2:
        me.join()
        assert total(1, dist.new_group()) == 2
        me.meet()
        end()
        assert threads_named("tutti-progress") == 0


@job(2, joins=False)
def test_a_rank_that_never_joins_is_named(me):
    me.store.set_timeout(timedelta(seconds=1))
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1 did not join"):
            me.join(timeout=1)


@pytest.mark.parametrize("first_attempt", ["0", "1", "2", "01", "02", "12", "012"])
def test_a_job_starts_on_the_store_of_one_that_was_killed_while_it_met(tmp_path, first_attempt):
    def start(rank):
        return os.fork() or run_rank(lambda me: same(total(1), 3), rank, 3, tmp_path, joins=True)

    def linger(rank):
        return os.fork() or run_rank(lambda me: time.sleep(60), rank, 3, tmp_path, joins=True)

    killed = [linger(int(rank)) for rank in first_attempt]
    time.sleep(0.3)
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    pids = [start(2), start(1)]
    time.sleep(0.1)  # so that they see the old attempt first
    pids.append(start(0))
    statuses = [os.waitpid(pid, 0)[1] for pid in pids]
    assert statuses == [0] * 3, [log.read_text() for log in tmp_path.glob("*.log")]


@job(3, joins=False)
def test_a_store_serves_groups_of_any_size_in_turn(me):
    for size in (2, 3, 1, 3):
        me.meet()
        time.sleep(0.1 * (me.rank == 0))
        if me.rank < size:
            # Nothing keeps the group, and its call ends all the same.
            work = torch_tutti.create_group(me.store, me.rank, size).allreduce(x := torch.ones(1))
            assert work.wait() and x == size


@job(2, joins=False)
def test_ddp_trains_on_a_group_for_the_cpu_alone(me):
    me.join("cpu:tutti")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[2.0 * me.rank]])).backward()
    assert model.module.weight.grad.item() == 1


@pytest.mark.skipif(HAS_GPU, reason="it is about machines without a GPU")
@job(2)
def test_sharded_tensors_stay_on_the_cpu(me):
    spread = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 4)
    spread.gather(0, whole := torch.zeros(4, 4) if me.rank == 0 else None)
    assert me.rank or whole.sum() == 16
    assert sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 4, 4).device.type == "cpu"


@job(2, joins=False)
def test_calls_advance_when_the_environment_switches_the_progress_thread_off(me):
    os.environ["TUTTI_PROGRESS"] = "caller"
    me.join()
    tensor = torch.ones(1 << 20)
    dist.all_reduce(tensor, async_op=True).get_future().wait()
    until(dist.all_reduce(tensor, async_op=True).is_completed)
    assert tensor.eq(4).all() and threads_named("tutti-progress") == 0
