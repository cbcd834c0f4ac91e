"""Loads the compiled backend, and makes groups and shared tensors with it."""

import atexit
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def _load() -> Any:
    built_for = (Path(__file__).parent / "tutti/torch-version").read_text()
    if built_for.split("+")[0] != torch.__version__.split("+")[0]:
        raise ImportError(
            f"torch_tutti was built for PyTorch {built_for}, and this is {torch.__version__}; "
            "build it again with pip install --force-reinstall --no-cache-dir."
        )
    try:
        return importlib.import_module("torch_tutti._C")
    except ImportError as error:
        raise ImportError(
            f"torch_tutti does not load: either this build of PyTorch {torch.__version__} is not "
            "the one that it was built for, so that it must be built again, or hwloc is missing."
        ) from error


_C = _load()
Options = _C.Options
empty_cache = _C.empty_cache
atexit.register(_C.before_exit)


def _mem_allocator(_: Any) -> Any:
    names = ("torch_tutti_allocate", "torch_tutti_release")
    return torch.cuda.memory.CUDAPluggableAllocator(_C.__file__, *names).allocator()


_C.Backend.mem_allocator = property(_mem_allocator, doc="For torch.cuda.MemPool.")


def _default_backend() -> Any:
    for device in dist.group.WORLD._device_types if dist.is_initialized() else []:
        backend = dist.group.WORLD._get_backend(device)
        if isinstance(backend := getattr(backend, "wrapped_pg", backend), _C.Backend):
            return backend
    return None


def create(group: Any, options: Any) -> Any:
    """A group that is part of a default group of Tutti's shares its connections and memory."""
    if not isinstance(options, Options):
        # Scripts written for NCCL pass its options.
        high_priority = getattr(options, "is_high_priority_stream", False)
        options = Options(is_high_priority_stream=high_priority)
    if not torch.cuda.is_available():
        # DDP then takes its buckets from the backend. CUDA tensors are read in place without that.
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    options = options.for_group(group.group_id, group.timeout)
    parent = _default_backend() if group.global_ranks_in_group else None
    if parent:
        return parent.new_group(group.global_ranks_in_group, options)
    return _C.Backend(group.store, group.group_rank, group.group_size, options)


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> torch.Tensor:
    """Like torch.empty, in memory that the host's other ranks read where it lies."""
    like = torch.empty(*size, dtype=dtype, device="meta")
    where = torch.get_default_device() if device is None else torch.device(device)
    return _C.empty(like.shape, like.dtype, where)
