"""Tutti as a backend of torch.distributed: `dist.init_process_group("tutti")`.

`import torch` runs this file, so nothing here may fail or take time. The rest loads on first use.
"""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_tutti._backend import Options, empty, empty_cache, label
    from torch_tutti._membership import agree, create_group, grow, join, lost_ranks, shrink, ticket
    from torch_tutti._reductions import reductions, set_reductions

__all__ = [
    "Options",
    "agree",
    "create_group",
    "empty",
    "empty_cache",
    "grow",
    "join",
    "label",
    "lost_ranks",
    "reductions",
    "register",
    "set_reductions",
    "shrink",
    "ticket",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'torch_tutti' has no attribute '{name}'")
    for module in ("_backend", "_reductions", "_membership"):
        if hasattr(home := importlib.import_module(f"torch_tutti.{module}"), name):
            break
    return globals().setdefault(name, getattr(home, name))


def _create(group: Any, options: Any) -> Any:
    return importlib.import_module("torch_tutti._backend").create(group, options)


def _choosing(make_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function through which PyTorch makes every group."""

    @functools.wraps(make_group)
    def choose(*arguments: Any, **keywords: Any) -> Any:
        choice = importlib.import_module("torch_tutti._choice")
        return choice.make_chosen_group(make_group, *arguments, **keywords)

    return choose


class _Plugins(dict[str, Any]):
    """Up to 2.13, a group such as "cpu:gloo" gets no default backend if keys() has a plug-in."""

    def keys(self) -> Any:
        return [name for name in self if name != "TUTTI"]


def register() -> None:
    """Makes the name "tutti" known. PyTorch calls this by itself."""
    try:
        import torch
        import torch.distributed as dist

        if not dist.is_available() or "TUTTI" in dist.Backend._plugins:
            return
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])
        if list(dist.Backend._plugins) == ["TUTTI"] and torch.__version__.startswith(
            ("2.11.", "2.12.", "2.13.")
        ):
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        c10d = dist.distributed_c10d
        c10d._new_process_group_helper = _choosing(c10d._new_process_group_helper)
    except Exception as error:
        importlib.import_module("logging").getLogger(__name__).warning(
            "torch_tutti cannot register with this PyTorch: %s", error
        )
