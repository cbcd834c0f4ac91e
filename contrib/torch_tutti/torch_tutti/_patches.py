"""Mends the places where torch.distributed assumes Gloo or NCCL. Others' groups are left alone."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def _patch_shrinking(backend_of: Callable[..., Any]) -> None:
    """PyTorch would register the new backend as Gloo's type, which crashes DDP, and would take only
    the excluded ranks for gone."""
    original = c10d._finalize_shrunk_group

    def finalize(info: Any, excluded: Any, backend: Any, *others: Any) -> Any:
        if backend.name() != "tutti" or not backend_of(info["process_group"]):
            return original(info, excluded, backend, *others)
        groups = importlib.import_module("torch_tutti._groups")
        return groups.replace_shrunk(info["process_group"], backend)

    c10d._finalize_shrunk_group = finalize


def _patch_batches(backend_of: Callable[..., Any]) -> None:
    """While batch_isend_irecv has PyTorch's manager open, that swallows other threads' calls."""
    original = c10d._coalescing_manager

    @contextlib.contextmanager
    def batch_of(backend: Any, device: Any, async_ops: bool) -> Iterator[Any]:
        batch = c10d._CoalescingManager()
        backend.begin_batch(torch.device(device))
        try:
            yield batch
            batch.works = backend.end_batch()
        finally:
            backend.drop_batch()
        if not async_ops:
            batch.wait()

    def manager(group: Any = None, device: Any = None, async_ops: bool = False) -> Any:
        if backend := device and backend_of(group or c10d._get_default_group(), device):
            return batch_of(backend, device, async_ops)
        return original(group, device, async_ops)

    c10d._coalescing_manager = manager


def _patch_sharded_tensors(backend_of: Callable[..., Any]) -> None:
    """On a rank without a shard they ask for a CUDA device, unless this private name is "gloo"."""
    original = dist.ProcessGroup._get_backend_name

    def backend_name(group: Any) -> str:
        asked, _ = c10d._world.pg_map.get(group, (None, None))
        if backend_of(group) and (asked == "gloo" or not torch.cuda.is_available()):
            return "gloo"
        return str(original(group))

    dist.ProcessGroup._get_backend_name = backend_name


def apply(backend_of: Callable[..., Any]) -> None:
    """`backend_of` finds Tutti's backend in a group, for any device or for the one given."""
    for patch in (_patch_shrinking, _patch_batches, _patch_sharded_tensors):
        patch(backend_of)
