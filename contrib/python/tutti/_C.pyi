# The types of the extension module that is built from contrib/python/csrc.
#
# Each call has two overloads: the first blocks, and the second takes what asks for a Request. The
# first refuses those keywords, though a type checker cannot see that they exclude each other.
# mypy: disable-error-code="overload-overlap, overload-cannot-match"

import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import (
    Any,
    Generic,
    Literal,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    final,
    overload,
)

from tutti._errors import Error
from tutti._events import Event, Observation
from tutti._ops import Op
from tutti._settings import Compression, Order
from tutti._shared import Device, Shape

class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...

class _DLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, Any]: ...

_Array: TypeAlias = _Buffer | _DLPack
_Integers: TypeAlias = Iterable[SupportsIndex]
_OpName: TypeAlias = Literal[
    "sum", "prod", "min", "max", "avg", "scaled_sum", "land", "lor", "lxor", "band", "bor", "bxor"
]
_Op: TypeAlias = Op | _OpName | Callable[[Any, Any], Any]
_Result_co = TypeVar("_Result_co", covariant=True)

class _Membership(TypedDict, total=False):
    timeout: float | timedelta | None
    label: str | None

class _Data(_Membership, total=False):
    stream: object
    enqueue: bool

class _Reduction(_Data, total=False):
    reproducible: Order | None
    compression: Compression | None
    scale: float | None

class _Request(TypedDict, total=False):
    blocking: bool
    on_done: Callable[[Request[Any]], object] | None

class _Persistent(_Request, total=False):
    persistent: bool

class _MembershipRequest(_Membership, _Request): ...
class _DataRequest(_Data, _Persistent): ...
class _ReductionRequest(_Reduction, _Persistent): ...

class _MessageRequest(_DataRequest, total=False):
    open_ended: bool

@final
class Request(Generic[_Result_co]):
    def wait(self) -> _Result_co: ...
    def wait_for(self, seconds: float | timedelta, /) -> bool: ...
    def test(self) -> bool: ...
    def start(
        self,
        *,
        timeout: float | timedelta | None = None,
        stream: object = None,
        enqueue: bool = False,
    ) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class SharedBuffer:
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> Device: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Team:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def world_ranks(self) -> list[int]: ...
    @property
    def error(self) -> Error | None: ...
    @property
    def destroyed(self) -> bool: ...
    @overload
    def barrier(self, *, blocking: Literal[True] = True, **how: Unpack[_Data]) -> None: ...
    @overload
    def barrier(self, **how: Unpack[_DataRequest]) -> Request[None]: ...
    @overload
    def broadcast(
        self, x: _Array, root: int = 0, *, blocking: Literal[True] = True, **how: Unpack[_Data]
    ) -> Any: ...
    @overload
    def broadcast(self, x: _Array, root: int = 0, **how: Unpack[_DataRequest]) -> Request[Any]: ...
    @overload
    def allreduce(
        self,
        x: _Array,
        op: _Op = "sum",
        *,
        out: _Array | None = None,
        blocking: Literal[True] = True,
        **how: Unpack[_Reduction],
    ) -> Any: ...
    @overload
    def allreduce(
        self,
        x: _Array,
        op: _Op = "sum",
        *,
        out: _Array | None = None,
        **how: Unpack[_ReductionRequest],
    ) -> Request[Any]: ...
    @overload
    def reduce(
        self,
        x: _Array,
        op: _Op = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        blocking: Literal[True] = True,
        **how: Unpack[_Reduction],
    ) -> Any: ...
    @overload
    def reduce(
        self,
        x: _Array,
        op: _Op = "sum",
        root: int = 0,
        *,
        out: _Array | None = None,
        **how: Unpack[_ReductionRequest],
    ) -> Request[Any]: ...
    @overload
    def scan(
        self,
        x: _Array,
        op: _Op = "sum",
        *,
        out: _Array | None = None,
        blocking: Literal[True] = True,
        **how: Unpack[_Reduction],
    ) -> Any: ...
    @overload
    def scan(
        self,
        x: _Array,
        op: _Op = "sum",
        *,
        out: _Array | None = None,
        **how: Unpack[_ReductionRequest],
    ) -> Request[Any]: ...
    @overload
    def exscan(
        self,
        x: _Array,
        op: _Op = "sum",
        *,
        out: _Array | None = None,
        blocking: Literal[True] = True,
        **how: Unpack[_Reduction],
    ) -> Any: ...
    @overload
    def exscan(
        self,
        x: _Array,
        op: _Op = "sum",
        *,
        out: _Array | None = None,
        **how: Unpack[_ReductionRequest],
    ) -> Request[Any]: ...
    @overload
    def reduce_scatter(
        self,
        x: _Array,
        op: _Op = "sum",
        *,
        out: _Array,
        blocking: Literal[True] = True,
        **how: Unpack[_Reduction],
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self, x: _Array, op: _Op = "sum", *, out: _Array, **how: Unpack[_ReductionRequest]
    ) -> Request[Any]: ...
    @overload
    def allgather(
        self, x: _Array, out: _Array, *, blocking: Literal[True] = True, **how: Unpack[_Data]
    ) -> Any: ...
    @overload
    def allgather(self, x: _Array, out: _Array, **how: Unpack[_DataRequest]) -> Request[Any]: ...
    @overload
    def alltoall(
        self,
        x: _Array,
        out: _Array | None = None,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> Any: ...
    @overload
    def alltoall(
        self, x: _Array, out: _Array | None = None, **how: Unpack[_DataRequest]
    ) -> Request[Any]: ...
    @overload
    def gather(
        self,
        x: _Array,
        out: _Array | None = None,
        root: int = 0,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> Any: ...
    @overload
    def gather(
        self, x: _Array, out: _Array | None = None, root: int = 0, **how: Unpack[_DataRequest]
    ) -> Request[Any]: ...
    @overload
    def scatter(
        self,
        x: _Array | None = None,
        out: _Array | None = None,
        root: int = 0,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: _Array | None = None,
        out: _Array | None = None,
        root: int = 0,
        **how: Unpack[_DataRequest],
    ) -> Request[Any]: ...
    @overload
    def reduce_scatterv(
        self,
        x: _Array,
        counts: _Integers,
        op: _Op = "sum",
        *,
        out: _Array,
        blocking: Literal[True] = True,
        **how: Unpack[_Reduction],
    ) -> Any: ...
    @overload
    def reduce_scatterv(
        self,
        x: _Array,
        counts: _Integers,
        op: _Op = "sum",
        *,
        out: _Array,
        **how: Unpack[_ReductionRequest],
    ) -> Request[Any]: ...
    @overload
    def allgatherv(
        self,
        x: _Array,
        out: _Array,
        counts: _Integers,
        offsets: _Integers | None = None,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> Any: ...
    @overload
    def allgatherv(
        self,
        x: _Array,
        out: _Array,
        counts: _Integers,
        offsets: _Integers | None = None,
        **how: Unpack[_DataRequest],
    ) -> Request[Any]: ...
    @overload
    def alltoallv(
        self,
        x: _Array,
        out: _Array,
        counts: _Integers,
        out_counts: _Integers,
        offsets: _Integers | None = None,
        out_offsets: _Integers | None = None,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> Any: ...
    @overload
    def alltoallv(
        self,
        x: _Array,
        out: _Array,
        counts: _Integers,
        out_counts: _Integers,
        offsets: _Integers | None = None,
        out_offsets: _Integers | None = None,
        **how: Unpack[_DataRequest],
    ) -> Request[Any]: ...
    @overload
    def gatherv(
        self,
        x: _Array,
        out: _Array | None = None,
        counts: _Integers | None = None,
        offsets: _Integers | None = None,
        root: int = 0,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> Any: ...
    @overload
    def gatherv(
        self,
        x: _Array,
        out: _Array | None = None,
        counts: _Integers | None = None,
        offsets: _Integers | None = None,
        root: int = 0,
        **how: Unpack[_DataRequest],
    ) -> Request[Any]: ...
    @overload
    def scatterv(
        self,
        x: _Array | None = None,
        out: _Array | None = None,
        counts: _Integers | None = None,
        offsets: _Integers | None = None,
        root: int = 0,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> Any: ...
    @overload
    def scatterv(
        self,
        x: _Array | None = None,
        out: _Array | None = None,
        counts: _Integers | None = None,
        offsets: _Integers | None = None,
        root: int = 0,
        **how: Unpack[_DataRequest],
    ) -> Request[Any]: ...
    @overload
    def send(
        self,
        x: _Array,
        peer: int,
        tag: int = 0,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> None: ...
    @overload
    def send(
        self, x: _Array, peer: int, tag: int = 0, **how: Unpack[_MessageRequest]
    ) -> Request[None]: ...
    @overload
    def recv(
        self,
        x: _Array,
        peer: int | None = None,
        tag: int = 0,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Data],
    ) -> int: ...
    @overload
    def recv(
        self, x: _Array, peer: int | None = None, tag: int = 0, **how: Unpack[_MessageRequest]
    ) -> Request[int]: ...
    @overload
    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Membership],
    ) -> Team | None: ...
    @overload
    def split(
        self, color: int | None, key: int = 0, **how: Unpack[_MembershipRequest]
    ) -> Request[Team | None]: ...
    @overload
    def create(
        self, ranks: _Integers, *, blocking: Literal[True] = True, **how: Unpack[_Membership]
    ) -> Team: ...
    @overload
    def create(self, ranks: _Integers, **how: Unpack[_MembershipRequest]) -> Request[Team]: ...
    @overload
    def shrink(
        self, exclude: _Integers = (), *, blocking: Literal[True] = True, **how: Unpack[_Membership]
    ) -> Team: ...
    @overload
    def shrink(
        self, exclude: _Integers = (), **how: Unpack[_MembershipRequest]
    ) -> Request[Team]: ...
    @overload
    def grow(
        self,
        least: int = 1,
        most: int | None = None,
        *,
        blocking: Literal[True] = True,
        **how: Unpack[_Membership],
    ) -> Team | None: ...
    @overload
    def grow(
        self, least: int = 1, most: int | None = None, **how: Unpack[_MembershipRequest]
    ) -> Request[Team | None]: ...
    @overload
    def agree(
        self, flag: object, *, blocking: Literal[True] = True, **how: Unpack[_Membership]
    ) -> bool: ...
    @overload
    def agree(self, flag: object, **how: Unpack[_MembershipRequest]) -> Request[bool]: ...
    def lost(self) -> list[int]: ...
    def ticket(self) -> str: ...
    def abort(self, reason: str | None = None) -> None: ...
    def check(self) -> None: ...
    def destroy(self) -> None: ...
    def set(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | str | timedelta | None = None,
        cuda_stream_priority: Literal["high", "normal"] | None = None,
        reproducible: Order | None = None,
        compression: Compression | None = None,
    ) -> None: ...
    def alloc(self, nbytes: int, *, device: Device = "cpu") -> SharedBuffer: ...
    def empty(self, shape: Shape, dtype: Any = ..., *, device: Device = "cpu") -> Any: ...
    def zeros(self, shape: Shape, dtype: Any = ..., *, device: Device = "cpu") -> Any: ...
    def progress(self) -> None: ...
    def last_algorithm(self) -> str: ...
    def dump(self, path: str | bytes | os.PathLike[str] | None = None) -> None: ...
    def observe(self, observer: Callable[[Event], object], /) -> Observation: ...
    def unobserve(self, observer: Callable[[Event], object], /) -> None: ...
    def _set(self, key: str, value: str, /) -> None: ...
    def _show_stacks(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

def join(
    settings: str,
    rank: int,
    size: int,
    allgather: Callable[[bytes], bytes] | None,
    ticket: str | None,
    stacks: bool,
    /,
) -> Team: ...
def start(
    requests: Iterable[Request[Any]],
    *,
    timeout: float | timedelta | None = None,
    stream: object = None,
    enqueue: bool = False,
) -> None: ...
def ticket() -> str: ...
def version() -> str: ...
def leave() -> None: ...
def find_team(job: object, /) -> Team | None: ...
def advance_dropped() -> None: ...
