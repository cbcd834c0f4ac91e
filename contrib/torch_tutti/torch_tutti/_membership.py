"""Going on without the ranks that were lost, and taking in new ones."""

from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_tutti import _groups
from torch_tutti._backend import _C, Options, backend_for, ending, prepare
from torch_tutti._choice import NO_STORE

DEFAULT_TIMEOUT: timedelta = dist.default_pg_timeout


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """The group's ranks that this process knows to be gone. Another rank may know of more."""
    return list(backend_for(group).lost_ranks())


def agree(
    flag: object, group: dist.ProcessGroup | None = None, timeout: timedelta | None = None
) -> bool:
    """Whether every member gave a true flag in time. All get one answer, on a failed group too.

    With a true flag, the call first waits for this rank's CUDA collectives on the group. If the
    rank has made CUDA calls and the group has failed, its flag counts as false.
    """
    return bool(backend_for(group).agree(bool(flag), timeout))


def shrink(
    group: dist.ProcessGroup | None = None,
    exclude: Iterable[int] = (),
    timeout: timedelta | None = None,
) -> dist.ProcessGroup:
    """Replaces the group with one of its survivors, in their order, and returns that.

    Left out are the group's ranks in `exclude`, those that are gone, and those that do not call in
    time. Replacing the default group gives the ranks new numbers, and destroys all other groups.
    """
    backend = backend_for(group)
    group = group or dist.group.WORLD
    if group not in dist.distributed_c10d._world.pg_map:
        raise ValueError("this group is destroyed, or torch.distributed does not know of it")
    return _groups.replace_shrunk(group, backend.survivors(list(exclude), timeout))


def ticket() -> str:
    """A secret with which new processes can `join`, for as long as this rank is in the job."""
    return str(backend_for(None).ticket())


def grow(
    least: int = 1, most: int | None = None, timeout: timedelta | None = None
) -> dist.ProcessGroup | None:
    """Replaces the default group with one of its members and then newcomers, and returns that.

    It waits for `least` newcomers and admits up to `most`, by default all that are waiting. All
    other groups are destroyed. With too few by the timeout, it changes nothing and returns None.
    """
    backend = backend_for(None).grow(least, 2**31 - 1 if most is None else most, timeout)
    return _groups.replace_default(backend, has_newcomers=True) if backend else None


def join(
    ticket: str | None = None,
    *,
    timeout: timedelta = DEFAULT_TIMEOUT,
    pg_options: Options | None = None,
    device_id: torch.device | int | None = None,
) -> dist.ProcessGroup:
    """In place of init_process_group: makes the default group without PyTorch's rendezvous.

    With a ticket, here or in TUTTI_TICKET, it waits until a `grow` admits this process. Without
    one, it joins the job that `tutti run`, mpirun or srun has started.
    """
    if dist.is_initialized():
        raise ValueError("there already is a default process group")
    device = None if device_id is None else torch.device(device_id)
    if device and (device.type != "cuda" or device.index is None):
        raise ValueError(f"device_id must be a CUDA device with an index, and is {device}")
    if not device and torch.cuda.is_initialized():
        context = torch.device("cuda", torch.cuda.current_device())
    else:
        context = device
    backend = _C.Backend.join(ticket, prepare(pg_options, "0", timeout), context)
    return _groups.make_default(backend, "tutti", NO_STORE, device)


def create_group(
    store: dist.Store,
    rank: int,
    size: int,
    *,
    timeout: timedelta = DEFAULT_TIMEOUT,
    pg_options: Options | None = None,
    name: str = "standalone",
) -> dist.ProcessGroup:
    """A group that stands apart from the default one, for libraries that keep their own groups.

    Its ranks meet through `store`, which may have served earlier groups. End it with its
    `shutdown` or `abort`.
    """
    backend = _C.Backend(store, rank, size, prepare(pg_options, name, timeout))
    ending.standalone_groups.add(group := _groups.wrap(backend, store, name, "undefined"))
    return group
