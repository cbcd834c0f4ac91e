"""The built-in ops, and Python functions as ops."""

import enum
import importlib
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tutti._arrays import numpy_dtype
from tutti._errors import AbortedError, ArgumentError, UnsupportedError


class Op(enum.StrEnum):
    """A built-in op. Calls also take its name in lower case."""

    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    SCALED_SUM = "scaled_sum"
    LAND = "land"
    LOR = "lor"
    LXOR = "lxor"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


@dataclass(frozen=True)
class Reducer:
    """An associative op of your own, for host memory. A bare function stands for Reducer(function).

    function(left, right) gets read-only NumPy arrays of shape (n, *shape), with any n, and returns
    the n results. `left` stands for the lower ranks, unless the op is commutative. The function
    must not call Tutti, and an exception from it aborts the team.
    """

    function: Callable[[Any, Any], Any]
    _: KW_ONLY
    commutative: bool = False
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Reducer: {self.function!r} is not a function")
        if not isinstance(self.shape, tuple) or not all(length > 0 for length in self.shape):
            raise ArgumentError(f"Reducer: shape is {self.shape}, not a tuple of positive lengths")

    def __call__(self, left: Any, right: Any) -> Any:
        return self.function(left, right)


def cast(result: Any, dtype: Any) -> Any:
    """NumPy would pair the fields of records by their positions."""
    if result.dtype == dtype or not (dtype.names and result.dtype.names):
        return result.astype(dtype, casting="same_kind", copy=False)
    if set(result.dtype.names) != set(dtype.names):
        raise TypeError(f"the fields {result.dtype.names} are not {dtype.names}")
    records = importlib.import_module("numpy").zeros(result.shape, dtype)
    for name in dtype.names:
        if result.dtype[name].shape != dtype[name].shape:
            raise TypeError(f"the field {name!r} has another shape")
        records[name] = cast(result[name], dtype[name].base)
    return records


def layout_of(dtype: Any) -> object:
    """Prints alike for dtypes whose bytes mean the same, under any version of NumPy."""
    if dtype.subdtype:
        return layout_of(dtype.base), dtype.shape
    if dtype.names:
        return [(name, dtype.fields[name][1], layout_of(dtype[name])) for name in dtype.names]
    return dtype.name


def bind(
    call: str, op: Callable[[Any, Any], Any], element: object
) -> tuple[Callable[[bytes, bytes], bytes], int, int, bool]:
    """The op as a function of bytes, an operand's size, the dtype's checksum, and commutativity.

    The operands are copies, since the function or a traceback may keep them.
    """
    numpy = importlib.import_module("numpy")
    reducer = op if isinstance(op, Reducer) else Reducer(op)
    try:
        dtype = numpy_dtype(element)
    except (TypeError, ValueError, SyntaxError):
        raise UnsupportedError(f"{call}: x holds {element}, which NumPy does not know") from None
    if dtype.itemsize == 0:
        raise ArgumentError(f"{call}: x holds {dtype}, which has no bytes to reduce")

    function = reducer.function
    for builtin, ufunc in (sum, numpy.add), (min, numpy.minimum), (max, numpy.maximum):
        function = ufunc if function is builtin else function

    def apply(left: bytes, right: bytes) -> bytes:
        operands = [
            numpy.frombuffer(one, dtype).reshape(-1, *reducer.shape) for one in (left, right)
        ]
        result = numpy.asarray(function(*operands))
        if result.shape != operands[0].shape:
            raise AbortedError(
                f"{call}: op returned the shape {result.shape} for operands of {operands[0].shape}"
            )
        try:
            return bytes(cast(result, dtype).tobytes())
        except TypeError as error:
            raise AbortedError(f"{call}: op returned {result.dtype} for {dtype}: {error}") from None

    checksum = 1 + int.from_bytes(ascii(layout_of(dtype)).encode(), "big") % (2**30 - 35)  # a prime
    return apply, dtype.itemsize * math.prod(reducer.shape), checksum, reducer.commutative
