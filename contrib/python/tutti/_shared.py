"""The methods of Team that make NumPy and CuPy arrays on shared buffers."""

import importlib
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from tutti._arrays import numpy_dtype
from tutti._errors import ArgumentError

if TYPE_CHECKING:
    from tutti._C import Team

Shape = SupportsIndex | Iterable[SupportsIndex]
Device = Literal["cpu", "cuda"]


def empty(self: "Team", shape: Shape, dtype: Any = float, *, device: Device = "cpu") -> Any:
    """An array in memory that the host's other ranks can read, which saves large calls a copy.

    It is NumPy's, or with device="cuda" CuPy's, on the current device. Allocating is local. The
    memory lasts as long as any view of it or call on it, whatever becomes of the team.
    """
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    dtype = numpy_dtype(dtype)
    if any(length < 0 for length in lengths):
        raise ArgumentError(f"empty: the shape {lengths} has a negative length")
    if dtype.hasobject or dtype.itemsize == 0:
        raise ArgumentError(f"empty: a shared array cannot hold {dtype}")
    buffer = self.alloc(math.prod(lengths) * dtype.itemsize, device=device)
    if device == "cpu":
        return importlib.import_module("numpy").ndarray(lengths, dtype, buffer)
    cupy = importlib.import_module("cupy")
    address, _ = buffer.__cuda_array_interface__["data"]
    memory = cupy.cuda.UnownedMemory(address, buffer.nbytes, owner=buffer)
    return cupy.ndarray(lengths, dtype, cupy.cuda.MemoryPointer(memory, 0))


def zeros(self: "Team", shape: Shape, dtype: Any = float, *, device: Device = "cpu") -> Any:
    """The same as empty, filled with zeros."""
    array = empty(self, shape, dtype, device=device)
    array.reshape(-1).view("uint8").fill(0)
    return array
