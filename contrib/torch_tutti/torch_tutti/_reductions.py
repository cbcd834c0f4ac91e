"""Reproducible orders and compression, for a group or for the calls in a block."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch.distributed as dist

from torch_tutti._backend import _C, backend_for

Order = bool | Literal["tree"]
Compression = Literal["none", "bfloat16", "int8", "mxfp8"]


def set_reductions(
    group: dist.ProcessGroup | None = None,
    *,
    reproducible: Order | None = None,
    compression: Compression | None = None,
) -> None:
    """Changes the group's later reductions, from any thread. None leaves a choice as it is.

    It sends nothing, and all ranks must call it between the same two reductions.
    """
    backend_for(group).set_arithmetic(_C.Arithmetic(reproducible, compression))


@contextlib.contextmanager
def reductions(
    *, reproducible: Order | None = None, compression: Compression | None = None
) -> Iterator[None]:
    """Sets the order and compression of this thread's reductions in a block, on any group.

    The backward passes that start in the block are included. None leaves a choice to the enclosing
    block, or to the group. A call that cannot be compressed stays exact.
    """
    outer = _C.enter_arithmetic(_C.Arithmetic(reproducible, compression))
    try:
        yield
    finally:
        _C.swap_arithmetic(outer)
