"""An exception class for each status of the library."""

import builtins
from typing import ClassVar


class Error(Exception):
    """Any error of Tutti's. `status` is its tutti_status_t."""

    __module__ = "tutti"
    status: ClassVar[int]

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "tutti"


class ArgumentError(Error, ValueError):
    """An argument was refused. Nothing has been sent, and the team is as usable as before."""

    status = -1


class UnsupportedError(Error, NotImplementedError):
    """The call has no meaning or no implementation here. The team is as usable as before."""

    status = -2


class ConfigError(Error):
    """A setting or a ticket is wrong, or differs between the ranks."""

    status = -3


class NoMemoryError(Error, MemoryError):
    """Memory has run out."""

    status = -4


class SystemCallError(Error, OSError):
    """The operating system, the network or CUDA has failed."""

    status = -5


class TeamError(Error):
    """The team has failed on all its ranks. It can still agree and shrink.

    If agree or shrink raises this, the team is as it was before that call.
    """


class TimeoutError(TeamError, builtins.TimeoutError):
    """A call or the start-up has taken longer than its timeout."""

    status = -6


class MismatchError(TeamError):
    """The ranks have made different calls."""

    status = -7


class PeerLostError(TeamError):
    """A rank has died, been cut off, or left the team."""

    status = -8


class AbortedError(TeamError):
    """A rank has aborted the team, or this one was left out of a shrink."""

    status = -9


def class_of(status: int) -> type[Error] | None:
    """None for a status that is no error."""
    classes = (*Error.__subclasses__(), *TeamError.__subclasses__())
    return (
        next((c for c in classes if vars(c).get("status") == status), Error) if status < 0 else None
    )
