"""Loads the compiled backend, and makes groups and shared tensors with it."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torch_tutti import _patches
from torch_tutti._exit import Ending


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
            f"torch_tutti does not load: {error} (If that names a symbol of PyTorch's, it was "
            f"built for another build of {torch.__version__} than this one.)"
        ) from error


_C = _load()
Options: Any = _C.Options
empty_cache = _C.empty_cache


def _mem_allocator(_: Any) -> Any:
    names = ("torch_tutti_allocate", "torch_tutti_release")
    return torch.cuda.memory.CUDAPluggableAllocator(_C.__file__, *names).allocator()


_C.Backend.mem_allocator = property(_mem_allocator, doc="For torch.cuda.MemPool.")


def backend_of(group: Any, device: torch.device | str | None = None) -> Any:
    """Tutti's backend in that group, for that kind of device or for any; else None."""
    for served in group._device_types if isinstance(group, dist.ProcessGroup) else []:
        if device is None or served.type == torch.device(device).type:
            backend = group._get_backend(served)
            if isinstance(backend := getattr(backend, "wrapped_pg", backend), _C.Backend):
                return backend
    return None


def backend_for(group: dist.ProcessGroup | None) -> Any:
    """The same for a group that the user has named, or for the default one; else ValueError."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"expected a process group that this rank is in, and got {group!r}")
    backend = backend_of(group or dist.distributed_c10d._get_default_group())
    if not backend:
        raise ValueError('this is not a group of Tutti\'s; make it with the backend "tutti"')
    return backend


def prepare(given: Any, name: str, timeout: timedelta, inherits: bool = False) -> Any:
    """Readies the process for a new group, and returns that group's options."""
    ending.arm()
    if not torch.cuda.is_available():
        # DDP then takes its buckets from the backend. CUDA tensors are read in place without that.
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    if not isinstance(given, Options):  # scripts written for NCCL pass its options
        high_priority = getattr(given, "is_high_priority_stream", False)
        given = Options(high_priority, on_failure="auto" if inherits else None)
    return given.for_group(name, timeout)


def create(group: Any, options: Any) -> Any:
    """A group that is part of a default group of Tutti's shares its connections and memory."""
    connects = not getattr(group, "enable_reconfigure", False)
    parent = backend_of(dist.group.WORLD) if group.global_ranks_in_group and connects else None
    options = prepare(options, group.group_id, group.timeout, inherits=bool(parent))
    if parent and parent.is_connected():
        return parent.new_group(group.global_ranks_in_group, options)
    return _C.Backend(group.store, group.group_rank, group.group_size, options, connects)


ending = Ending(backend_of, _C.before_exit)
_patches.apply(backend_of)


@contextlib.contextmanager
def label(text: str) -> Iterator[None]:
    """Names this thread's calls, and those of its backward passes, in errors, dumps and traces."""
    if not isinstance(text, str):
        raise TypeError(f"a label is a str, and this is {type(text).__name__}")
    if "\0" in text:
        raise ValueError("a label cannot hold a zero")
    if torch.compiler.is_compiling():  # a compiled graph has no place for it
        yield
        return
    outer = _C.swap_label(text.encode(errors="backslashreplace"))
    try:
        yield
    finally:
        _C.swap_label(outer)


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> torch.Tensor:
    """Like torch.empty, but in shared memory, which the host's other ranks read without a copy."""
    like = torch.empty(*size, dtype=dtype, device="meta")
    where = torch.get_default_device() if device is None else torch.device(device)
    return _C.empty(like.shape, like.dtype, where)
