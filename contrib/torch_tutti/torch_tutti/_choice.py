"""Decides which groups get Tutti: those that ask for it, and those in TORCH_TUTTI_REPLACE."""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

REPLACEABLE = ("gloo", "nccl")
# The store of a default group that some member has joined without PyTorch's rendezvous.
NO_STORE = dist.HashStore()


def replaced_backends() -> set[str]:
    value = os.environ.get("TORCH_TUTTI_REPLACE", "")
    names = set(re.findall(r"[^\s,'\"]+", value.lower()))
    if unknown := names.difference(REPLACEABLE):
        raise ValueError(
            f"TORCH_TUTTI_REPLACE is {value!r}, but Tutti cannot replace {min(unknown)!r}; "
            "expected gloo, nccl or gloo,nccl"
        )
    return names


def served_devices() -> list[str]:
    """ShardedTensor picks a device from these, so it must be one that this machine has."""
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@functools.cache
def _announce() -> None:
    names = " and ".join(sorted(replaced_backends()))
    sys.stderr.write(f"[torch_tutti] Tutti stands in for {names}, as TORCH_TUTTI_REPLACE asks.\n")


def _refuse_without_store(backends: set[str]) -> None:
    """They would wait in silence at a store that no other process has."""
    if not dist.is_initialized() or c10d._get_default_store() is not NO_STORE:
        return
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        problem = "TORCH_DISTRIBUTED_DEBUG=DETAIL needs one"
    elif others := backends.intersection(REPLACEABLE):
        problem = f"{min(others)} needs one; TORCH_TUTTI_REPLACE={min(others)} gives it to Tutti"
    else:
        return
    raise ValueError(f"The ranks share no store after torch_tutti.join or grow, and {problem}.")


def make_chosen_group(make_group: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """`make_group` is PyTorch's, and returns a group and its store."""
    call = inspect.signature(make_group).bind(*arguments, **keywords)
    asked, replaced = call.arguments["backend"], replaced_backends()
    if not replaced and "tutti" not in asked.lower():
        _refuse_without_store(set(re.split("[:,]", asked.lower())))
        return make_group(*arguments, **keywords)
    config = dist.BackendConfig(asked)
    wanted = config.get_device_backend_map()
    chosen = {
        device: "tutti" if name in replaced and device in ("cpu", "cuda") else name
        for device, name in wanted.items()
    }
    _refuse_without_store(set(chosen.values()))
    if "tutti" not in chosen.values():
        return make_group(*arguments, **keywords)

    dist.Backend.backend_capability["tutti"] = served_devices()
    if chosen != wanted:
        _announce()
        pairs = ",".join(f"{device}:{name}" for device, name in chosen.items())
        call.arguments["backend"] = dist.Backend(pairs if ":" in asked else "tutti")
    group, store = make_group(*call.args, **call.kwargs)
    if not isinstance(group, dist.ProcessGroup):  # this rank is no member
        return group, store
    if set(chosen.values()) == {"tutti"}:  # up to 2.13, "cpu:tutti" gets no default by itself
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    backend = importlib.import_module("torch_tutti._backend").backend_of(group)
    backend.stand_in_for(min(wanted[device] for device in chosen if chosen[device] == "tutti"))
    # Programs check for the name that they asked for. But to PyTorch, "nccl" promises a GPU.
    if chosen != wanted and (asked != "nccl" or torch.cuda.is_available()):
        c10d._world.pg_map[group] = (asked, c10d._world.pg_map[group][1])
        c10d._world.pg_backend_config[group] = str(config)
    return group, store
