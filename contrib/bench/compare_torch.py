"""Times Tutti beside Gloo from Python. Start it as `tutti run -n 2 python compare_torch.py`.

Both backends live in the same processes, and take turns in every round. A ratio is the median over
the rounds of Gloo's time divided by Tutti's.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[], object]
SECONDS_PER_TURN = 0.03


def allreduce(size: int, device: str) -> Callable[[Any], Step]:
    tensor = torch.zeros(size // 4, device=device)
    return lambda group: lambda: dist.all_reduce(tensor, group=group)


def ddp_step(device: str) -> Callable[[Any], Step]:
    """A perceptron of 8.4 million parameters, on 16 samples for each rank."""

    def prepare(group: Any) -> Step:
        layers = [m for _ in range(8) for m in (nn.Linear(1024, 1024), nn.ReLU())]
        model = DistributedDataParallel(
            nn.Sequential(*layers).to(device), process_group=group, gradient_as_bucket_view=True
        )
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        batch = torch.randn(16, 1024, device=device)

        def step() -> None:
            optimizer.zero_grad(set_to_none=False)
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    return prepare


def decoding_step(device: str) -> Callable[[Any], Step]:
    """One token through the matrices of 12 layers of width 768, each cut over the ranks."""
    widths = [w // dist.get_world_size() for w in (768, 3072)] * 12
    blocks = [
        (torch.randn(768, w, device=device) / 28, torch.randn(w, 768, device=device) / 55)
        for w in widths
    ]

    def step(group: Any) -> None:
        state = torch.ones(1, 768, device=device)
        for up, down in blocks:
            part = (state @ up).relu() @ down
            dist.all_reduce(part, group=group)
            state = torch.rms_norm(state + part, [768])

    return lambda group: lambda: step(group)


def seconds_per_step(step: Step, repeats: int, device: str) -> float:
    step()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    slowest = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def cases(device: str) -> Iterator[tuple[str, Callable[[Any], Step]]]:
    for size in (8, 128, *(1 << shift for shift in range(10, 27, 2))):
        yield f"all_reduce, {size} B", allreduce(size, device)
    yield "DDP step", ddp_step(device)
    yield "decoding step", decoding_step(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rank, size = int(os.environ["TUTTI_RANK"]), int(os.environ["TUTTI_SIZE"])
    store = f"file://{tempfile.gettempdir()}/tutti-compare-{os.getppid()}"
    dist.init_process_group("tutti", store, rank=rank, world_size=size)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    if rank == 0:
        print(f"PyTorch {torch.__version__}, {size} ranks, {arguments.device}")
        print(f"{'':24}{'Tutti us':>12}{'Gloo us':>12}{'ratio':>8}")
    for name, prepare in cases(arguments.device):
        steps = [prepare(group) for group in groups]
        first = [seconds_per_step(step, 2, arguments.device) for step in steps]
        repeats = [max(2, min(2000, int(SECONDS_PER_TURN / seconds))) for seconds in first]
        rounds = [
            [seconds_per_step(*turn, arguments.device) for turn in zip(steps, repeats, strict=True)]
            for _ in range(arguments.rounds)
        ]
        ours, theirs = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
        ratio = statistics.median(gloo / tutti for tutti, gloo in rounds)
        if rank == 0:
            print(f"{name:24}{ours:12.1f}{theirs:12.1f}{ratio:8.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
