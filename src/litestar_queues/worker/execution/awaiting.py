"""What an attempt's asyncio tasks await: each other, or the world outside.

Before Python 3.14, asyncio tells neither which tasks a task has started nor what it awaits. Both show in what its
coroutines refer to: their variables, their open ``with`` blocks and the future at the end of their chain.
"""

import asyncio
import gc
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future as ThreadFuture
from types import AsyncGeneratorType, CellType, CoroutineType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any, TypeAlias

Branch: TypeAlias = asyncio.Task[Any]

_FRAME_AND_AWAITED: dict[type, tuple[str, str]] = {
    CoroutineType: ("cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
}
_LIBRARIES = ("asyncio.", "anyio.")
_HOLDERS = (list, tuple, set, frozenset, dict, CellType, MethodType, GeneratorType, asyncio.Future)
_HOLDERS_BY_NAME = ("FutureIter", "TaskGroup", "_AsCompletedIterator")
_LOCKS = (
    "Lock",
    "Semaphore",
    "CapacityLimiter",
    "Event",
    "Condition",
    "Barrier",
    "Queue",
    "ObjectReceiveStream",
    "ObjectSendStream",
)
# Enough for a list of gathers in a closure.
_DEEPEST = 8


def is_any_busy(known: Iterable[Branch], resting: Collection[object]) -> bool:
    """Whether one of these tasks, or of those that they hold, can go on though the resting ones do not."""
    shared, wanted = set[int](), list[set[int]]()
    for branch, chain, future, held in _walk(known):
        if any(map(_awaits_thread, held)):
            return True
        if branch in resting or _joins_tasks(branch, chain, future):
            shared.update(id(each) for each in held if _is_lock(each))
        elif locks := _awaited_locks(chain, future):
            wanted.append(locks)
        else:
            return True
    # A lock, event or queue that no waiting branch has is in the hands of other code, such as an HTTP client.
    return any(map(shared.isdisjoint, wanted))


def threads_awaited_by(known: Iterable[Branch]) -> list[ThreadFuture[Any]]:
    """Return the calls in threads that these tasks, or those that they hold, await. No cancel stops such a call."""
    callbacks = (each for *_, held in _walk(known) for each in held if _awaits_thread(each))
    values = gc.get_referents(*(cell for each in callbacks for cell in each.__closure__ or ()))
    return [each for each in values if issubclass(type(each), ThreadFuture)]


def _walk(known: Iterable[Branch]) -> Iterator[tuple[Branch, list[Any], "asyncio.Future[Any] | None", list[Any]]]:
    """Yield these tasks and those that they hold, each with its chain, its future and what it holds."""
    left = list(known)
    seen = set(left)
    while left:
        if not (branch := left.pop()).done():
            chain, future = _chain_of(branch)
            held = _held_by(chain)
            yield branch, chain, future, held
            others = _tasks(held) - seen
            seen |= others
            left += others


def _chain_of(branch: Branch) -> tuple[list[Any], "asyncio.Future[Any] | None"]:
    """Return a task's coroutines, outermost first, and its future unless the task is ready to run."""
    chain: list[Any] = []
    link: Any = branch.get_coro()
    while link is not None and not asyncio.isfuture(link):
        if names := _FRAME_AND_AWAITED.get(type(link)):
            chain.append(link)
            link = getattr(link, names[1])
        else:  # The iterator that `await` makes of a future or of an async generator.
            link = next(filter(_is_link, gc.get_referents(link)), None)
    return chain, None if link is None or link.done() else link


def _is_link(value: object) -> bool:
    kind = type(value)
    return kind in _FRAME_AND_AWAITED or issubclass(kind, asyncio.Future) or kind.__name__.endswith("asend")


def _joins_tasks(branch: Branch, chain: list[Any], future: "asyncio.Future[Any] | None") -> bool:
    if future is None or isinstance(future, asyncio.Task):
        return future is not None
    frames = _library_frames(chain)
    # `as_completed` reads a queue that its tasks fill.
    if [each.f_globals["__name__"] for each in frames[:2]] == ["asyncio.queues", "asyncio.tasks"]:
        return True
    return bool(_tasks(_held_by([future, *chain[len(chain) - len(frames) :]])) - {branch})


def _awaited_locks(chain: list[Any], future: object) -> set[int]:
    owners = (frame.f_locals.get("self") for frame in _library_frames(chain))
    return {id(each) for each in owners if future and _is_lock(each)}


def _library_frames(chain: list[Any]) -> list[FrameType]:
    """Return the frames of asyncio and anyio in which a chain ends, innermost first."""
    frames = []
    for link in reversed(chain):
        frame = getattr(link, _FRAME_AND_AWAITED[type(link)][0])
        if not (frame and frame.f_globals.get("__name__", "").startswith(_LIBRARIES)):
            break
        frames.append(frame)
    return frames


def _held_by(holders: list[Any]) -> list[Any]:
    """Look into containers and groups of tasks, but not into other objects: a client's own tasks are no branches."""
    found: dict[int, Any] = {}
    for _ in range(_DEEPEST):
        new = {id(each): each for each in filter(gc.is_tracked, gc.get_referents(*holders)) if id(each) not in found}
        found |= new
        holders = []
        for each in new.values():
            kind = type(each)
            if kind is FunctionType and each.__module__ == "asyncio.tasks":  # The callback of a `shield`.
                holders += each.__closure__ or ()
            elif not issubclass(kind, asyncio.Task) and (
                issubclass(kind, _HOLDERS) or kind.__name__ in _HOLDERS_BY_NAME
            ):
                holders.append(each)
        if not holders:
            break
    return list(found.values())


def _tasks(held: list[Any]) -> set[Branch]:
    return {each for each in held if issubclass(type(each), asyncio.Task) and not each.done()}


def _awaits_thread(value: object) -> bool:
    """A future of ``run_in_executor`` or ``wrap_future`` has such a callback until it is done."""
    return type(value) is FunctionType and value.__module__ == "asyncio.futures"


def _is_lock(value: object) -> bool:
    return type(value).__name__.endswith(_LOCKS)
