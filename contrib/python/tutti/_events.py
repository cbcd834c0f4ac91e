"""What an observer sees of a call."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

from tutti import _C
from tutti._errors import Error, class_of

Stage = Literal["posted", "started", "ended"]
STAGES: tuple[Stage, ...] = "posted", "started", "ended"


class Event(NamedTuple):
    """One stage of a call.

    `id` is the same at all its stages. `sequence` is a collective's number on its team, and 0 for
    a message. `error` is the class of the exception if the call has failed, and else None.
    """

    stage: Stage
    error: type[Error] | None
    id: int
    sequence: int
    team_name: str
    collective: str
    label: str
    library: str
    algorithm: str
    src_bytes: int
    dst_bytes: int
    blocking: bool


class Observation:
    """The result of Team.observe. The end of a `with` on it removes the observer."""

    def __init__(self, team: _C.Team, job: object, observer: Callable[[Event], object]) -> None:
        self._team, self._job, self._observer = team, job, observer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if team := _C.find_team(self._job) if self._team.destroyed else self._team:
            team.unobserve(self._observer)


def tell(observer: Callable[[Event], object], stage: int, status: int, *fields: Any) -> None:
    observer(Event._make((STAGES[stage], class_of(status), *fields[:-1], bool(fields[-1]))))
