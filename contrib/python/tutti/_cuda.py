"""CUDA's streams and contexts, as the array libraries show them."""

import os
import sys
from collections.abc import Callable
from typing import Any

from tutti._errors import ArgumentError


def stream_handle(stream: Any, call: str) -> int:
    """Takes a cudaStream_t as an integer, or a stream of CuPy, PyTorch or __cuda_stream__."""
    if hasattr(stream, "__cuda_stream__"):
        found = stream.__cuda_stream__
        handle = (found() if callable(found) else found)[1]
    else:
        handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", stream))
    if not isinstance(handle, int) or isinstance(handle, bool):
        raise TypeError(
            f"{call}: stream must be a CUDA stream or its handle, not {type(stream).__name__}"
        )
    if not 0 <= handle < 1 << 64:
        raise ArgumentError(f"{call}: stream is {handle}, which is no handle of a stream")
    return handle


def current_stream(array: Any) -> object:
    """The stream on which the array's library would put its next work, or else the default one."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy and isinstance(array, cupy.ndarray):
        return cupy.cuda.get_current_stream(array.device.id)
    if torch and isinstance(array, torch.Tensor):
        return torch.cuda.current_stream(array.device)
    return 0


def capture_context() -> Callable[[], object]:
    """Returns a function that gives another thread this one's CUDA context, and so its device."""
    try:
        import ctypes

        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except (ImportError, OSError):
        return lambda: None
    context = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))  # it fails if CUDA has not been used
    return lambda: context and driver.cuCtxSetCurrent(context)
