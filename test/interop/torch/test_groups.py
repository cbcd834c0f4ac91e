"""Groups, and how they fail."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_tutti
from jobs import job, launch, needs_gpu, on_both

pytestmark = pytest.mark.filterwarnings("ignore")
TOOLS = Path(sys.executable).parent
OWN_KERNELS = ("cuda/one_shot", "cuda/two_shot")


def total(value, group=None, device="cpu"):
    dist.all_reduce(tensor := torch.tensor([value], device=device), group=group)
    return tensor.item()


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
    dist.group.WORLD._get_backend(torch.device("cuda")).dump(f"{me.folder}/own{me.rank}.json")
    return json.loads((me.folder / f"own{me.rank}.json").read_text())["entries"][-1]["algorithm"]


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


@job(3)
def test_timeouts_name_the_missing_rank(me):
    quick, lowered = dist.new_group(timeout=timedelta(seconds=2)), dist.new_group()
    lowered.set_timeout(timedelta(seconds=0.3))
    quick.monitored_barrier(timedelta(seconds=30))
    calls = [lambda: total(1, quick), lambda: total(1, lowered)]
    calls += [lambda: dist.group.WORLD.monitored_barrier(timedelta(seconds=0.3))]
    for call in calls if me.rank < 2 else []:
        with pytest.raises(dist.DistBackendError, match=r"timed out.*rank 2"):
            call()
    me.meet()


@job(3, codes=[0, -9, 0])
def test_survivors_shrink_the_group(me):
    total(1)
    me.meet()
    if me.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 \(host .*was lost"):
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    time.sleep(1.3)  # the watchdog would have struck by now
    group = dist.shrink_group([1])
    assert (group.size(), total(me.rank, group), total(1, dist.new_group())) == (2, 2, 2)


@job(2)
def test_an_abort_reaches_a_waiting_future(me):
    if me.rank == 1:
        me.meet()
        return dist.group.WORLD.abort()
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    me.meet()
    with pytest.raises(RuntimeError, match=r"rank 1 .* aborted"):
        future.wait()


@pytest.mark.parametrize("async_op", [False, True])
@job(2)
def test_a_wait_releases_the_gil_and_answers_ctrl_c(me, async_op):
    if me.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1), async_op=async_op).wait()
        dist.group.WORLD.abort()
    me.meet()


@on_both
@pytest.mark.parametrize("on_failure", ["exit", "raise"])
def test_a_failure_that_nobody_waits_for_ends_the_process(tmp_path, device, on_failure):
    def body(me):
        me.join(pg_options=torch_tutti.Options(on_failure=on_failure))
        total(1, device=device)
        dist.all_reduce(torch.ones(1 + me.rank, device=device), async_op=True)
        time.sleep(2 if on_failure == "raise" else 30)
        with pytest.raises(dist.DistBackendError, match="different calls"):
            total(1, device=device)

    codes, logs = launch(body, 2, tmp_path, joins=False)
    assert codes == [int(on_failure == "exit")] * 2, logs
    assert all(("different calls" in log) == (on_failure == "exit") for log in logs), logs
    assert len(list(tmp_path.glob("dumps/*.json"))) == 2


def test_both_tools_find_two_ranks_that_went_out_of_step(tmp_path):
    def body(me):
        os.environ["TORCH_TUTTI_STACKS"] = "1"
        me.join()
        group = dist.new_group([0, 1, 2], group_desc="shards")
        total(1, group)
        me.meet()
        # Rank 0 comes last, since a rank that already knows of a failure records no call.
        if me.rank == 0:
            me.meet()
        with pytest.raises(dist.DistBackendError, match="different calls"):
            work = dist.all_reduce(torch.ones(7 if me.rank else 5), group=group, async_op=True)
            if me.rank:
                me.meet()
            work.wait()
        dist.group.WORLD._get_backend(torch.device("cpu")).dump(f"{tmp_path}/own{me.rank}.json")

    codes, logs = launch(body, 3, tmp_path, joins=False)
    assert codes == [0] * 3, logs
    dumps = sorted(tmp_path.glob("own*.json"))
    groups = json.loads(dumps[0].read_text())["pg_config"].values()
    assert {(g["name"], g["desc"], *g["ranks"]) for g in groups} >= {("1", "shards", 0, 1, 2)}
    command = [TOOLS / "tutti", "diagnose", *dumps, "--json", "--export-torch", tmp_path / "torch"]
    finding = json.loads(subprocess.run(command, capture_output=True).stdout)["jobs"][0][
        "findings"
    ][0]
    assert (finding["kind"], finding["team"], finding["ranks"]) == ("mismatch", "1", [0])
    assert "test_groups.py:" in finding["text"]
    exported = pickle.loads((tmp_path / "torch/trace_0").read_bytes())
    assert exported["entries"][-1]["frames"][0]["name"] == "body"
    tracer = shutil.which("torchfrtrace", path=f"{TOOLS}:{sys.base_prefix}/bin")
    command = [tracer, tmp_path / "torch", "--prefix", "trace_"]
    said = subprocess.run(command, capture_output=True, text=True)
    assert (
        "SIZE_OR_SYNTAX_MISMATCH" in said.stdout + said.stderr
        and "shards" in said.stdout + said.stderr
    )
