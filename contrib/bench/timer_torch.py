"""timer.c for a backend of torch.distributed, started by mpirun: BACKEND WAY LARGEST ORDERS.

With "cuda" in WAY it is timer_cuda.cu instead.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

SECONDS_PER_SIZE = 0.02
ROOTED = ("broadcast", "reduce", "gather", "scatter")


def prepare(collective: str, size: int) -> tuple[torch.Tensor, torch.Tensor, Callable[[], object]]:
    """The input, the output and the call."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    block = max(size // 4 // ranks, 1)
    vector = torch.empty(max(size // 4, 1))
    one, every, other = torch.empty(block), torch.empty(block * ranks), torch.empty(block * ranks)
    parts = list(every.chunk(ranks)) if rank == 0 else None
    return {
        "allreduce": (vector, vector, lambda: dist.all_reduce(vector)),
        "broadcast": (vector, vector, lambda: dist.broadcast(vector, 0)),
        "reduce": (vector, vector, lambda: dist.reduce(vector, 0)),
        "allgather": (one, every, lambda: dist.all_gather_into_tensor(every, one)),
        "reduce_scatter": (every, one, lambda: dist.reduce_scatter_tensor(one, every)),
        "alltoall": (every, other, lambda: dist.all_to_all_single(other, every)),
        "gather": (one, every, lambda: dist.gather(one, parts, 0)),
        "scatter": (every, one, lambda: dist.scatter(one, parts, 0)),
        "barrier": (one, one, dist.barrier),
    }[collective]


def largest(value: float) -> float:
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return float(tensor)


def measure(collective: str, size: int) -> float:
    source, result, call = prepare(collective, size)

    def time_call() -> float:
        source.fill_(1)
        if collective in ROOTED:
            dist.barrier()
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        result.sum()
        return seconds

    time_call()
    calls = 4 + int(SECONDS_PER_SIZE / largest(time_call()))
    return largest(sum(time_call() for _ in range(calls)) / calls)


def measure_on_gpu(size: int, between: bool) -> float:
    vector = torch.zeros(size // 4, device="cuda")

    def time_calls(calls: int) -> float:
        torch.cuda.synchronize()
        largest(0)
        start = time.perf_counter()
        for _ in range(calls):
            if between:
                vector[:1].fill_(0)
            dist.all_reduce(vector)
        torch.cuda.synchronize()
        return largest((time.perf_counter() - start) / calls)

    time_calls(1)
    return time_calls(2 + int(SECONDS_PER_SIZE / time_calls(1)))


def main() -> None:
    backend, way, _, pipes = sys.argv[1:]
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # the newer names are not in PyTorch 2.11
    store = f"file://{pipes}store"
    dist.init_process_group(backend, store, rank=rank, world_size=ranks)
    with open(f"{pipes}{rank}", encoding="ascii") as orders:
        for collective, size in map(str.split, orders):
            if "cuda" in way:
                seconds = measure_on_gpu(int(size), "kernel" in way)
            else:
                seconds = measure(collective, int(size))
            if rank == 0:
                print("time", seconds * 1e6, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
