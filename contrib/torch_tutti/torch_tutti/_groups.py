"""Puts a backend that is already connected into a process group, and into PyTorch's tables."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_tutti import _backend
from torch_tutti._choice import NO_STORE, served_devices

CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def wrap(backend: Any, store: Any, name: str, description: str, device: Any = None) -> Any:
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(CUSTOM)
    if device:
        group.bound_device_id = device
    for kind in served_devices():
        group._register_backend(torch.device(kind), CUSTOM, backend)
    group._set_group_name(name)
    group._set_group_desc(description)
    return group


def _enter(group: Any, backend_name: str, store: Any, global_ranks: list[int]) -> Any:
    world, name = c10d._world, group.group_name
    world.pg_map[group] = (backend_name, store)
    world.pg_names[group] = name
    world.pg_backend_config[group] = str(dist.BackendConfig(backend_name))
    world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(global_ranks)}
    world.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        world.tags_to_pg.setdefault(tag, []).append(group)
    c10d._register_process_group(name, group)
    return group


def make_default(backend: Any, backend_name: str, store: Any, device: Any) -> Any:
    """As after init_process_group, so that all members give later groups the same names."""
    dist.Backend.backend_capability["tutti"] = served_devices()
    name = c10d._process_group_name([], use_hashed_name=False)
    group = wrap(backend, store, name, "default_pg", device)
    c10d._update_default_pg(group)
    return _enter(group, backend_name, store, list(range(backend.size())))


def _backend_name(group: Any) -> str:
    """Tutti serves every device of a successor, even if the group shared them with another."""
    is_all_ours = all(_backend.backend_of(group, device) for device in group._device_types)
    return str(dist.get_backend(group)) if is_all_ours else "tutti"


def replace_default(backend: Any, has_newcomers: bool) -> Any:
    """All other groups end, since their global ranks no longer hold."""
    old = dist.group.WORLD
    name, device, store = _backend_name(old), old.bound_device_id, c10d._get_default_store()
    for group in list(c10d._world.pg_map):
        if ours := _backend.backend_of(group):
            ours.shutdown() if has_newcomers else ours.leave()
    c10d._abort_process_group()
    if has_newcomers:  # which cannot know what it has stood in for
        backend.stand_in_for(name := "tutti")
    # Later groups get names that the store has seen before.
    store = NO_STORE if has_newcomers or store is NO_STORE else dist.PrefixStore("shrunk", store)
    return make_default(backend, name, store, device)


def replace_shrunk(old: Any, backend: Any) -> Any:
    """Ranks that nobody excluded may be gone too, so `backend` says who the members are."""
    if old is dist.group.WORLD:
        return replace_default(backend, has_newcomers=False)
    ours = _backend.backend_of(old)
    global_rank_of = dict(zip(ours.job_ranks(), dist.get_process_group_ranks(old), strict=True))
    name, store = _backend_name(old), dist.PrefixStore("shrunk", c10d._world.pg_map[old][1])
    # Only members know of it, so it must not take a number from the count of groups.
    group = wrap(backend, store, f"{old.group_name}:shrunk", old.group_desc, old.bound_device_id)
    ours.leave()
    c10d._abort_process_group(old)
    return _enter(group, name, store, [global_rank_of[rank] for rank in backend.job_ranks()])


def renumber(handle: str, uuid: int) -> None:
    """After a reconfigure. If it is of the default group, the others' ranks no longer hold."""
    world, default = c10d._world, dist.group.WORLD
    backend = _backend.backend_of(default)
    if (
        not backend
        or not backend.supports_reconfigure
        or backend.get_reconfigure_handle() != handle
    ):
        return
    for group in [group for group in world.pg_map if group is not default]:
        if ours := _backend.backend_of(group):
            ours.leave()
        c10d._abort_process_group(group)
    # Later groups get names that the store has seen before, and that new members give them too.
    world.group_count, store = 1, dist.PrefixStore(str(uuid), default.get_group_store())
    world.pg_map[default] = (world.pg_map[default][0], store)
    world.pg_group_ranks[default] = {rank: rank for rank in range(default.size())}
    c10d._update_default_pg(default)
