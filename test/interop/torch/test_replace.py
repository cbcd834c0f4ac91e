"""TORCH_TUTTI_REPLACE."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import HAS_GPU, job, launch, needs_gpu, total

pytestmark = pytest.mark.filterwarnings("ignore")


def is_tuttis(group, device="cpu"):
    return (group or dist.group.WORLD)._get_backend(torch.device(device)).name() == "tutti"


@pytest.mark.parametrize("asked", [None, "gloo", "GLOO", "nccl", "cpu:gloo", "cpu:gloo,cuda:nccl"])
def test_whoever_asks_gets_tutti_and_is_told_once(tmp_path, asked):
    def body(me):
        os.environ["TORCH_TUTTI_REPLACE"] = "gloo,nccl"
        me.join(asked)
        name = "tutti" if asked == "nccl" and not HAS_GPU else (asked or "undefined").lower()
        assert dist.get_backend() == name
        for group in (None, dist.new_group(), dist.new_group(backend="gloo")):
            assert is_tuttis(group) and total(1, group) == 2
        dist.monitored_barrier(group)
        dist.all_gather_object(ranks := [None, None], me.rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([[2.0 * me.rank]])).backward()
        assert ranks == [0, 1] and model.module.weight.grad.item() == 1

    codes, logs = launch(body, 2, tmp_path, joins=False)
    assert codes == [0, 0], logs
    assert [log.count("Tutti stands in for gloo and nccl") for log in logs] == [1, 1]


@needs_gpu
@pytest.mark.parametrize("bound", [False, True])
@job(4, joins=False)
def test_a_script_for_nccl_runs_with_its_options_and_a_mesh(me, bound):
    os.environ |= {"TORCH_TUTTI_REPLACE": "nccl", "LOCAL_RANK": "0"}
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    me.join("nccl", pg_options=options, device_id=torch.device("cuda:0") if bound else None)
    mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2))
    for group in (mesh.get_group(0), mesh.get_group(1)):
        assert dist.get_backend(group) == "nccl" and is_tuttis(group, "cuda")
        assert total(1, group, "cuda") == 2
    dist.barrier()


@pytest.mark.parametrize(
    ("value", "replaces"),
    [("", False), ("nccl", False), (" Gloo , NCCL\r\n", True), ('"gloo"', True), ("gloo,", True)],
)
@job(1, joins=False)
def test_only_what_is_listed_is_replaced(me, value, replaces):
    os.environ |= {"TORCH_TUTTI_REPLACE": value, "GLOO_SOCKET_IFNAME": "lo"}
    me.join("gloo")
    assert is_tuttis(None) == replaces


@job(1, joins=False)
def test_a_name_that_it_cannot_replace_is_refused(me):
    os.environ["TORCH_TUTTI_REPLACE"] = "gloo,ncl"
    with pytest.raises(ValueError, match=r"TORCH_TUTTI_REPLACE.*'ncl'"):
        me.join("gloo")


@job(2, joins=False)
def test_a_monitored_barrier_counts_from_rank_0_as_gloos_does(me):
    os.environ["TORCH_TUTTI_REPLACE"] = "gloo"
    me.join("gloo")
    if me.rank == 0:
        me.store.wait(["about to"])
        time.sleep(0.5)
    me.store.set("about to", "")
    dist.monitored_barrier(timeout=timedelta(seconds=0.1 if me.rank else 60))
    assert total(1) == 2
