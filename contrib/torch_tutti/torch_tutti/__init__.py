"""Tutti as a backend of torch.distributed: `dist.init_process_group("tutti")`.

`import torch` runs this file, so nothing here may fail or take time. The rest loads on first use.
"""

import importlib
from typing import Any

__all__ = ["Options", "empty", "empty_cache", "register"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'torch_tutti' has no attribute '{name}'")
    return getattr(importlib.import_module("torch_tutti._backend"), name)


def _create(group: Any, options: Any) -> Any:
    return importlib.import_module("torch_tutti._backend").create(group, options)


class _Plugins(dict[str, Any]):
    """Up to 2.13, a group such as "cpu:gloo" gets no default backend if keys() has a plug-in."""

    def keys(self) -> Any:
        return [name for name in self if name != "TUTTI"]


def register() -> None:
    """Makes the name "tutti" known. PyTorch calls this by itself."""
    try:
        import torch
        import torch.distributed as dist

        if not dist.is_available():
            return
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])
        if list(dist.Backend._plugins) == ["TUTTI"] and torch.__version__.startswith(
            ("2.11.", "2.12.", "2.13.")
        ):
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:
        importlib.import_module("logging").getLogger(__name__).warning(
            "torch_tutti cannot register with this PyTorch: %s", error
        )
