"""A PyTorch program that knows nothing of Tutti. Every rank works out by itself what one process
would get, and compares. Its argument is `eager` or `lazy`, for when PyTorch makes communicators."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)
GPU = torch.device("cuda", 0)
STEPS = 4


def whole_numbers(rank, count, dtype=torch.float32):
    """From 1 to 3, so that every order of adding or multiplying gives the same bits."""
    generator = torch.Generator().manual_seed(1000 * count + rank)
    return torch.randint(1, 4, (count,), generator=generator).to(GPU, dtype)


def stacked(count, dtype=torch.float32):
    return torch.stack([whole_numbers(rank, count, dtype) for rank in RANKS])


def same(got, expected):
    assert_close(got, expected.to(got.dtype), rtol=0, atol=0)


def reductions():
    ops = dist.ReduceOp
    serial = {ops.SUM: torch.sum, ops.PRODUCT: torch.prod, ops.MIN: torch.amin, ops.MAX: torch.amax}
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    for dtype in torch.int8, torch.uint8, torch.int32, torch.int64, *floats:
        inputs = stacked(1001, dtype)
        for op, reduce in (serial | ({ops.AVG: torch.mean} if dtype in floats else {})).items():
            x = inputs[RANK].clone()
            dist.all_reduce(x, op)
            same(x, reduce(inputs.double(), 0))

    inputs = stacked(SIZE * 1_000_003)
    x = inputs[RANK].clone()
    dist.all_reduce(x, async_op=True).wait()
    same(x, inputs.sum(0))
    x = inputs[RANK].clone()
    dist.reduce(x, 1)
    same(x, inputs.sum(0) if RANK == 1 else inputs[RANK])
    block = torch.empty(1_000_003, device=GPU)
    dist.reduce_scatter_tensor(block, inputs[RANK])
    same(block, inputs.sum(0).chunk(SIZE)[RANK])
    factors = torch.arange(1.0, SIZE + 1, device=GPU)
    for factor in RANK + 1.0, factors[RANK : RANK + 1]:
        x = inputs[RANK].clone()
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        same(x, (factors[:, None] * inputs).sum(0))


def movements():
    inputs = stacked(SIZE * 777)
    own, blocks = inputs[RANK], inputs.view(SIZE, SIZE, -1)
    x = own.clone()
    dist.broadcast(x, 1)
    same(x, inputs[1])
    gathered = torch.zeros_like(inputs)
    dist.all_gather_into_tensor(gathered, own)
    same(gathered, inputs)
    gathered.zero_()
    dist.gather(own, list(gathered) if RANK == 1 else None, 1)
    same(gathered, inputs * (RANK == 1))
    block = torch.empty(777, device=GPU)
    dist.scatter(block, list(blocks[1]) if RANK == 1 else None, 1)
    same(block, blocks[1, RANK])
    dist.all_to_all_single(x, own)
    same(x, blocks[:, RANK].flatten())

    uneven = [torch.empty(rank + 1, device=GPU) for rank in RANKS]
    dist.all_gather(uneven, own[: RANK + 1])
    same(torch.cat(uneven), torch.cat([inputs[rank, : rank + 1] for rank in RANKS]))
    counts = [(RANK + peer) % 3 * 100 for peer in RANKS]  # some are 0
    x = torch.empty(sum(counts), device=GPU)
    sent = torch.cat([blocks[RANK, peer, : counts[peer]] for peer in RANKS])
    dist.all_to_all_single(x, sent, counts, counts)
    same(x, torch.cat([blocks[peer, RANK, : counts[peer]] for peer in RANKS]))

    objects = [None] * SIZE
    dist.all_gather_object(objects, "x" * RANK)
    assert objects == ["x" * rank for rank in RANKS]
    dist.barrier(device_ids=[GPU.index])


def messages():
    inputs = stacked(300_001)
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    x = torch.empty_like(inputs[0])
    ring = [dist.P2POp(dist.irecv, x, before), dist.P2POp(dist.isend, inputs[RANK], after)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(x, inputs[before])
    if RANK % 2:
        dist.send(inputs[RANK], RANK - 1)
    else:
        dist.recv(x, RANK + 1)
        same(x, inputs[RANK + 1])


def subgroups():
    inputs = stacked(55)
    groups = [dist.new_group(list(RANKS[first::2])) for first in (0, 1)]
    x = inputs[RANK].clone()
    dist.all_reduce(x, group=groups[RANK % 2])
    same(x, inputs[RANK % 2 :: 2].sum(0))


def make_model():
    torch.manual_seed(0)
    layers = nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 7)
    return nn.Sequential(*layers).to(GPU)


def train(model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        batch = torch.randn(SIZE * 8, 71, generator=torch.Generator().manual_seed(step))
        x, y = share(batch).to(GPU).split([64, 7], 1)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def training():
    alone, replicated, sharded = make_model(), make_model(), make_model()
    untrained = copy.deepcopy(alone)
    train(alone, lambda batch: batch)
    assert (alone[0].weight - untrained[0].weight).abs().max() > 1e-3
    train(nn.parallel.DistributedDataParallel(replicated), lambda batch: batch.chunk(SIZE)[RANK])
    assert_close(list(replicated.parameters()), list(alone.parameters()))
    for part in *sharded[::2], sharded:
        fully_shard(part)
    train(sharded, lambda batch: batch.chunk(SIZE)[RANK])
    assert_close([one.full_tensor() for one in sharded.parameters()], list(alone.parameters()))


def graph():
    inputs = stacked(4096)
    x, gathered = torch.empty_like(inputs[0]), torch.empty_like(inputs)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        total = 2 * x
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, total + x)
    for replay in range(STEPS):
        x.copy_(inputs[RANK] + replay)
        captured.replay()
        same(gathered, 2 * (inputs + replay).sum(0) + inputs + replay)


torch.cuda.set_device(GPU)
dist.init_process_group("nccl", device_id=GPU if sys.argv[1] == "eager" else None)
for part in reductions, movements, messages, subgroups, training, graph:
    part()
    os.write(1, f"{part.__name__} matched on rank {RANK}\n".encode())
dist.destroy_process_group()
