"""What the extension needs to know of the array libraries. None is imported before it is needed."""

import importlib
import sys
from typing import Any

from tutti._cuda import current_stream, stream_handle

DLPACK_VERSION = 1, 1
DLPACK_CUDA_DEVICES = 2, 13  # device and managed memory
DLPACK_DEFAULT_STREAM = 1


def numpy_array_type(last_known_version: int) -> object:
    """numpy.ndarray, or None if NumPy has not been imported or is too new."""
    numpy = sys.modules.get("numpy")
    major = str(getattr(numpy, "__version__", "")).partition(".")[0]
    if major.isdigit() and int(major) <= last_known_version:
        return getattr(numpy, "ndarray", None)
    return None


def is_swapped(dtype: Any) -> bool:
    if dtype.fields:
        return any(is_swapped(field[0].base) for field in dtype.fields.values())
    return not dtype.isnative


def describe_dtype(dtype: Any) -> tuple[str, int, bool, bool]:
    """Its name, its size, whether it holds pointers, and whether its bytes are swapped."""
    return dtype.name, dtype.itemsize, dtype.hasobject, is_swapped(dtype)


def numpy_dtype(given: object) -> Any:
    """NumPy knows the names of the narrow floats once ml_dtypes is imported."""
    if isinstance(given, str) and given.startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")
    return importlib.import_module("numpy").dtype(given)


def export(array: Any, stream: object) -> tuple[object, object, bool, bool, bool]:
    """Asks for a DLPack capsule, and has the array's pending work ordered before the stream.

    Returns the capsule, the stream (by default the current one, and None for host memory), whether
    the array is one of JAX's, whether its type allows assignment, and whether it is PyTorch's.
    """
    if getattr(array, "is_neg", bool)():
        raise BufferError("it is negated lazily, which DLPack cannot say; call resolve_neg()")
    handle = None
    if array.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES:
        stream = current_stream(array) if stream is None else stream
        handle = stream_handle(stream, "export") or DLPACK_DEFAULT_STREAM
    else:
        stream = None
    try:
        capsule = array.__dlpack__(stream=handle, max_version=DLPACK_VERSION, copy=False)
    except TypeError:  # a library from before DLPack 1
        capsule = array.__dlpack__(stream=handle)
    is_of_jax = isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))
    is_of_torch = isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
    return capsule, stream, is_of_jax, hasattr(type(array), "__setitem__"), is_of_torch
