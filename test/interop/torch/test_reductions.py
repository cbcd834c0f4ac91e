"""Reproducible orders and compression, for a group and for the calls in a block."""

import copy
import importlib.util
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_tutti
from jobs import die, job, on_both, recorded_calls, same, total
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_tutti import Options, reductions, set_reductions

pytestmark = pytest.mark.filterwarnings("ignore")
COUNT = 1 << 16


def join_as_host(me, ranks_per_host=1, **choice):
    os.environ["TUTTI_HOST_ID"] = str(me.rank // ranks_per_host)
    me.join(pg_options=Options(**choice))


def noise(rank):
    return torch.randn(COUNT, generator=torch.Generator().manual_seed(rank))


def summed(group=None, device="cpu"):
    dist.all_reduce(tensor := noise(dist.get_rank(group)).to(device), group=group)
    return tensor.cpu()


def is_compressed(group=None):
    """An exact sum in any order is far closer than any format."""
    error = (summed(group) - sum(map(noise, range(dist.get_world_size(group))))).abs().max()
    assert error < 1
    return bool(error > 1e-4)


def algorithms(me, label):
    return [call["algorithm"] for call in recorded_calls(me) if call.get("label") == label]


@on_both
@job(4, joins=False)
def test_either_order_for_a_group_or_a_block(me, device):
    a, b, c, d = map(noise, range(4))
    serial, tree = a + b + c + d, (a + b) + (c + d)
    assert not torch.equal(serial, tree)
    join_as_host(me, 2 if device == "cpu" else 4, reproducible=True)
    same(summed(None, device), serial)
    same(summed(dist.new_group(), device), serial)
    same(summed(dist.new_group(pg_options=Options(reproducible="tree")), device), tree)
    with reductions(reproducible="tree"):
        same(summed(None, device), tree)
        with reductions(reproducible=False):
            same(summed(None, device), serial)
    set_reductions(reproducible="tree")
    same(summed(None, device), tree)
    with reductions(reproducible=True):
        same(summed(None, device), serial)


@job(2, joins=False)
def test_a_groups_compression_is_inherited_changed_and_overridden(me):
    os.environ["TUTTI_COMPRESSION"] = "mxfp8"
    join_as_host(me)
    exact = dist.new_group(pg_options=Options(compression="none"))
    assert is_compressed() and not is_compressed(exact)
    results = set()
    for name in "bfloat16", "mxfp8", "int8":
        set_reductions(compression=name)
        with reductions(compression=name):
            same(summed(exact), expected := summed())
        same(summed(dist.new_group()), expected)
        results.add(expected.numpy().tobytes())
    assert len(results) == 3 and not is_compressed(exact)
    with reductions(compression="none"):
        assert not is_compressed()
    set_reductions(reproducible=True)
    assert not is_compressed()
    set_reductions(reproducible=False)
    same(summed(), expected)


@on_both
@job(2)
def test_a_factor_on_any_device_rounds_no_product(me, device):
    factors = [torch.tensor([0.3 + rank], dtype=torch.bfloat16) for rank in range(2)]
    parts = [noise(rank).bfloat16() for rank in range(2)]
    x = parts[me.rank].clone().to(device)
    with reductions(reproducible=True):
        dist.all_reduce(x, dist._make_nccl_premul_sum(factors[me.rank].to(device)))
    products = [part.float() * factor.float() for part, factor in zip(parts, factors, strict=True)]
    same(x.cpu(), (products[0] + products[1]).bfloat16())


@job(2, joins=False)
def test_every_kind_of_reduction_follows_the_block(me):
    join_as_host(me)
    world, half = dist.group.WORLD, torch.empty(COUNT // 2)
    with reductions(compression="int8"), torch_tutti.label("in"):
        dist.reduce(noise(0), 0)
        dist.reduce_scatter_tensor(half, noise(0), dist.ReduceOp.AVG)
        dist.reduce_scatter(half, list(noise(0).chunk(2)))
        dist.reduce_scatter(torch.empty(COUNT + me.rank), [noise(0), torch.ones(COUNT + 1)])
        dist.all_reduce(noise(0).bfloat16(), dist._make_nccl_premul_sum(0.5))
        with dist._coalescing_manager():
            dist.all_reduce(noise(0)), dist.all_reduce(noise(1))
        work = dist.all_reduce(noise(0), async_op=True)
        lazy = functional.all_reduce(noise(0), "sum", world)
        with ThreadPoolExecutor() as pool:
            assert not pool.submit(is_compressed).result()
    work.wait(), lazy.wait()
    assert [name.endswith("/compressed") for name in algorithms(me, "in")] == [True] * 8
    assert not is_compressed()


@job(2, joins=False)
def test_a_block_leaves_alone_what_cannot_be_compressed(me):
    os.environ["TUTTI_REPRODUCIBLE"] = "y"
    join_as_host(me)
    with reductions(compression="int8"):
        assert not is_compressed()
        set_reductions(reproducible=False)
        assert is_compressed()
        with reductions(reproducible="tree"):
            assert not is_compressed()
        dist.barrier()
        dist.broadcast(tensor := noise(me.rank), 0)
        same(tensor, noise(0))
        dist.all_reduce(tensor := noise(me.rank), dist.ReduceOp.MAX, async_op=True).wait()
        same(tensor, noise(0).maximum(noise(1)))
        dist.all_reduce(tensor := noise(me.rank).double())
        same(tensor, noise(0).double() + noise(1).double())
        assert total(1) == 2
        with pytest.raises(dist.DistBackendError, match="band"):
            dist.all_reduce(noise(0), dist.ReduceOp.BAND)
        assert is_compressed()


@job(2, joins=False)
def test_a_futures_callback_follows_the_block_in_any_thread(me):
    def callback(_):
        return threading.current_thread() is threading.main_thread(), is_compressed()

    join_as_host(me)
    with reductions(compression="int8"):
        if me.rank == 1:
            me.meet()
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if me.rank == 1:
            future.wait()
        future = future.then(callback)
    if me.rank == 0:
        me.meet()
    assert future.wait() == (me.rank == 1, True)
    assert not is_compressed()


@job(2, joins=False)
def test_a_block_holds_in_compiled_code(me):
    @torch.compile(backend="eager")
    def compiled(tensor):
        with reductions(compression="int8"):
            return functional.all_reduce(tensor * 1, "sum", dist.group.WORLD) * 1

    join_as_host(me, compression="int8")
    expected = summed()
    set_reductions(compression="none")
    for _ in range(2):
        same(compiled(noise(me.rank)), expected)
    assert not is_compressed()


@pytest.mark.parametrize("scope", ["group", "block"])
@job(2, joins=False)
def test_ddp_and_fsdp_compress_their_gradients(me, scope):
    def gradient(model, rank):
        model(noise(rank).view(-1, 256)).square().mean().backward()
        return next(model.parameters()).grad

    join_as_host(me, compression="int8" if scope == "group" else None)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256))
    exact = sum(gradient(copy.deepcopy(model), rank) for rank in range(2)) / 2
    ddp = DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)
    fsdp = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with reductions(compression="int8" if scope == "block" else None):
        results = gradient(ddp, me.rank), gradient(fsdp, me.rank).full_tensor()
    for result in results:
        assert 1e-4 < (result - exact).norm() / exact.norm() < 2e-2


@job(4, joins=False, codes=[0, 0, -9, 0])
def test_the_choice_outlasts_shrink_and_grow(me):
    if me.rank == 3:
        os.environ["TUTTI_HOST_ID"] = "3"
        torch_tutti.join(me.store.get("ticket").decode(), pg_options=Options(compression="int8"))
    else:
        me.size = 3
        join_as_host(me)
        set_reductions(compression="int8")
        me.meet()
        if me.rank == 2:
            die()
        assert is_compressed(torch_tutti.shrink())
        assert is_compressed(dist.new_group())
        if me.rank == 0:
            me.store.set("ticket", torch_tutti.ticket())
        torch_tutti.grow()
    assert dist.get_world_size() == 3 and is_compressed()


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="it needs PyTorch 2.14")
@job(2, joins=False)
def test_the_choice_outlasts_reconfigure(me):
    os.environ["TUTTI_HOST_ID"] = str(me.rank)
    me.join(enable_reconfigure=True)
    set_reductions(compression="int8")
    me.store.set(f"handle{me.rank}", dist._get_reconfigure_handle())
    for uuid in 1, 2:
        dist._reconfigure(uuid, [me.store.get(f"handle{rank}").decode() for rank in (0, 1)]).wait()
        assert is_compressed()


@pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="it needs torchft")
@job(2, joins=False)
def test_torchft_compresses_in_each_quorum(me):
    from torch_tutti.torchft import ProcessGroupTutti

    os.environ["TUTTI_HOST_ID"] = str(me.rank)
    group = ProcessGroupTutti(compression="int8")
    for quorum in range(2):
        made = group._create_pg(dist.PrefixStore(str(quorum), me.store), me.rank, 2)
        made.allreduce([tensor := noise(me.rank)]).wait()
        assert 1e-4 < (tensor - noise(0) - noise(1)).abs().max() < 0.1
        made.shutdown()


@job(2, joins=False)
def test_ranks_that_differ_get_an_error(me):
    join_as_host(me, compression="int8" if me.rank else "none")
    with pytest.raises(dist.DistBackendError, match="compressed to int8"):
        summed()


@job(1)
def test_a_bad_choice_is_named(me):
    for choice, words in (
        ({"reproducible": "serial"}, "reproducible is 'serial'; expected"),
        ({"compression": "int4"}, "compression is 'int4'; expected"),
        ({"compression": torch.int8}, "compression is torch.int8; expected"),
        ({"reproducible": "tree", "compression": "int8"}, "'int8' cannot give .*'tree'"),
    ):
        for make in Options, set_reductions, lambda **given: reductions(**given).__enter__():
            with pytest.raises(ValueError, match=words):
                make(**choice)
    options = Options(reproducible="tree")
    assert (options.reproducible, options.compression) == ("tree", None)
    options.reproducible, options.compression = False, "mxfp8"
    with pytest.raises(ValueError, match="int4"):
        options.compression = "int4"
    assert (copy.copy(options).reproducible, options.compression) == (False, "mxfp8")
    with pytest.raises(ValueError, match="not a group of Tutti's"):
        set_reductions(dist.new_group(backend="gloo"), compression="int8")
