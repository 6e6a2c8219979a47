"""What type checkers see of ``Task.map``.

A ``ParamSpec`` cannot stand for a tuple. A ``TypeVarTuple`` can, but mypy solves one in ``self`` before it sees the
call, and then demands every parameter that has a default. So each number of parameters is spelt out.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Literal, Protocol, TypeAlias, TypeVar, cast, overload

if TYPE_CHECKING:
    from litestar_queues.tasks.exceptions import ChildFailed

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
T = TypeVar("T")
R = TypeVar("R", covariant=True)
Call = TypeVar("Call", contravariant=True)

_Calls: TypeAlias = Iterable[T | list[Any]]
_UpToTwo: TypeAlias = tuple[A] | tuple[A, B]
_UpToThree: TypeAlias = _UpToTwo[A, B] | tuple[A, B, C]
_AnyNumber: TypeAlias = _UpToThree[A, B, C] | tuple[A, B, C, D, *tuple[Any, ...]]


class BoundMap(Protocol[Call, R]):  # type: ignore[misc]  # Each call makes a new list, so R can be covariant.
    @overload
    async def __call__(
        self: "BoundMap[Call, Awaitable[T]]", calls: _Calls[Call], *, return_exceptions: Literal[False] = ...
    ) -> list[T]: ...
    @overload
    async def __call__(
        self: "BoundMap[Call, Awaitable[T]]", calls: _Calls[Call], *, return_exceptions: bool
    ) -> "list[T | ChildFailed]": ...
    @overload
    async def __call__(self, calls: _Calls[Call], *, return_exceptions: Literal[False] = ...) -> list[R]: ...
    @overload
    async def __call__(self, calls: _Calls[Call], *, return_exceptions: bool) -> "list[R | ChildFailed]": ...


class Map(Protocol):
    @overload
    def __get__(
        self, task: Callable[Concatenate[A, B, C, D, ...], T], owner: Any
    ) -> BoundMap[_AnyNumber[A, B, C, D], T]: ...
    @overload
    def __get__(self, task: Callable[[A, B, C], T], owner: Any) -> BoundMap[_UpToThree[A, B, C], T]: ...
    @overload
    def __get__(self, task: Callable[[A, B], T], owner: Any) -> BoundMap[_UpToTwo[A, B], T]: ...
    @overload
    def __get__(self, task: Callable[[A], T], owner: Any) -> BoundMap[tuple[A], T]: ...
    @overload
    def __get__(self, task: Callable[[], T], owner: Any) -> BoundMap[tuple[()], T]: ...
    @overload
    def __get__(self, task: object, owner: Any) -> BoundMap[tuple[Any, ...], Any]: ...


def checked(method: Callable[..., Any]) -> Map:
    return cast("Map", method)
