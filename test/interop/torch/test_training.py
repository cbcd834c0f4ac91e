"""PyTorch's ways to spread a model each give what one process computes."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from jobs import job, on_both
from test_calls import is_shared
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.filterwarnings("ignore")


def make_model(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(device)


def batches(device="cpu"):
    return torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(1)).to(device)


def train(model, share=(0, 1), optimizer=None, device="cpu"):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in batches(device):
        optimizer.zero_grad()
        model(batch.chunk(share[1])[share[0]]).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def check(model, device="cpu", tolerance=1e-5):
    alone = train(make_model(device), device=device)
    torch.testing.assert_close(weights(model), weights(alone), atol=tolerance, rtol=0)


@on_both
@job(2)
def test_ddp_with_hooks_under_the_profiler(me, device):
    power = powerSGD_hook.PowerSGDState(None, 16, start_powerSGD_iter=2, min_compression_rate=0)
    for state, hook, tolerance in (
        (None, None, 1e-5),
        (None, default_hooks.allreduce_hook, 1e-5),
        (None, default_hooks.fp16_compress_hook, 1e-3),
        (power, powerSGD_hook.powerSGD_hook, 1e-3),
    ):
        if state and device == "cpu" and torch.cuda.is_available():
            continue  # PyTorch's hook would ask CUDA to synchronise the CPU
        model = DistributedDataParallel(
            make_model(device), gradient_as_bucket_view=True, find_unused_parameters=not hook
        )
        if hook:
            model.register_comm_hook(state, hook)
        with torch.profiler.profile() as profile:
            train(model, (me.rank, 2), device=device)
        check(model, device, tolerance)
        assert any(event.name == "tutti:all_reduce" for event in profile.events())
    assert torch.cuda.is_available() or is_shared(next(model.parameters()).grad)


@pytest.mark.parametrize("hooked", [False, True])
@job(2)
def test_ddp_accumulates_without_syncing_and_with_sparse_gradients(me, hooked):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Embedding(9, 8, sparse=not hooked), make_model())
    model = DistributedDataParallel(copy.deepcopy(alone), gradient_as_bucket_view=hooked)
    if hooked:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    tokens = torch.tensor([[[0, 1], [1, 2]], [[5, 5], [8, 1]]])
    with model.no_sync():
        model(tokens[0, me.rank]).sum().backward()
    model(tokens[1, me.rank]).sum().backward()
    (alone(tokens).sum() / 2).backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


@on_both
@job(2)
def test_fsdp2_under_the_profiler(me, device):
    for shared in (False, True):
        model = make_model(device)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=init_device_mesh(device, (2,)))
            module.set_allocate_memory_from_process_group_for_comm(shared)
        with torch.profiler.profile() as profile:
            train(model, (me.rank, 2), device=device)
        check(model, device)
        assert any(event.name == "tutti:reduce_scatter" for event in profile.events())


@job(4)
def test_tensor_parallelism_on_a_mesh_and_its_checkpoint(me):
    def spread():
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return fully_shard(parallelize_module(make_model(), mesh["tp"], plan), mesh=mesh["dp"])

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    check(model := train(spread(), (mesh.get_local_rank("dp"), 2)))
    checkpoint.save(model.state_dict(), checkpoint_id=me.folder / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=me.folder / "later").result()
    for restored, name in ((spread(), "now"), (make_model(), "later")):
        checkpoint.load(restored.state_dict(), checkpoint_id=me.folder / name)
        check(restored)


@job(2)
def test_a_pipeline(me):
    def loss(output, _):
        return output.square().mean()

    alone, part = make_model(), (make_model()[:2], make_model()[2:])[me.rank]
    schedule = Schedule1F1B(PipelineStage(part, me.rank, 2, torch.device("cpu")), 4, loss)
    batch = batches()[0]
    schedule.step(target=batch) if me.rank else schedule.step(batch)
    loss(alone(batch), None).backward()
    for ours, theirs in zip(part.parameters(), alone[2 * me.rank].parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@job(2)
def test_zero(me):
    model = DistributedDataParallel(make_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    check(train(model, (me.rank, 2), optimizer))
    optimizer.consolidate_state_dict()
    assert me.rank or len(optimizer.state_dict()["state"]) == 4


@job(2)
def test_compiled_code(me):
    def block(x):
        summed = functional.all_reduce(x.sin(), "sum", dist.group.WORLD)
        return functional.all_gather_tensor(summed * x, 0, dist.group.WORLD) + 1

    x = batches()[:2]
    got = torch.compile(block, backend="aot_eager", fullgraph=True)(x[me.rank])
    torch.testing.assert_close(got, (x.sin().sum(0) * x).flatten(0, 1) + 1)
    model = DistributedDataParallel(make_model())
    check(train(torch.compile(model, backend="aot_eager"), (me.rank, 2)))
