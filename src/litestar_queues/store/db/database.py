"""What an operation runs on."""

import asyncio
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import chain
from operator import length_hint
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar
from weakref import WeakSet

import msgspec
from sqlalchemy import select

from litestar_queues.blocking import is_running_on
from litestar_queues.errors import StoreError
from litestar_queues.store.db.statements import NAMESPACE, Compiled, Dialect, Variant, statement

if TYPE_CHECKING:
    from sqlalchemy import Connection as CoreConnection
    from sqlalchemy.orm import Session

P = ParamSpec("P")
T = TypeVar("T")
Rows: TypeAlias = Sequence[Sequence[Any]]
Operation: TypeAlias = Callable[Concatenate["Connection", P], Coroutine[Any, Any, T]]
Work: TypeAlias = Callable[["Connection"], Coroutine[Any, Any, T]]

# Both databases refuse a parameter near a gigabyte, and slow down long before.
TEXT_PER_STATEMENT = 8 * 1024 * 1024
_decode = msgspec.json.Decoder().decode


def text_size(rows: Rows) -> int:
    return sum(map(length_hint, chain.from_iterable(rows)))


@dataclass
class Scope:
    """What every statement of one service is given. Tests move the clock by raising the offset."""

    namespace: str
    clock_offset: int = 0
    tasks_on_call: Collection[str] = ()
    """Under a cloud back end, this code's tasks: they run with no worker alive."""
    followers: Sequence[Callable[["Connection"], Any]] = ()
    """Make what commits together with each change of a job's state. See ``store.jobs.transitions``."""


class Access(IntEnum):
    READ = auto()
    REPORT = auto()
    """A read that may take long, and so has connections of its own."""
    STATEMENTS = auto()
    """Writes that need not commit together."""
    TRANSACTION = auto()
    SHORT_LOCK_WAIT = auto()
    """A transaction that gives up quickly on a row that another has locked."""


class Connection(ABC):
    dialect: Dialect
    left_queued: list[int] | None = None
    """Under a cloud back end, each write adds the jobs that it leaves waiting, to be dispatched after the commit."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def fetch(self, query: Variant, params: dict[str, Any]) -> Coroutine[Any, Any, Rows]:
        """Run a statement. The parameter ``rows`` is a batch, which goes in parts if it holds much text."""
        if "rows" in params and len(rows := params["rows"]) > 1 and text_size(rows) > TEXT_PER_STATEMENT:
            return self._fetch_in_halves(query, params)
        params["namespace"] = self.scope.namespace
        self.dialect.bind(params, self.scope.clock_offset)
        compiled = query.compile(self.dialect)
        params.update(compiled.defaults)
        return self._fetch_packed(compiled, params) if compiled.is_packed else self.execute(compiled, params)

    async def _fetch_packed(self, compiled: Compiled, params: dict[str, Any]) -> Rows:
        return [(*row[:-1], *_decode(row[-1])) for row in await self.execute(compiled, params)]

    async def _fetch_in_halves(self, query: Variant, params: dict[str, Any]) -> Rows:
        half = len(rows := params["rows"]) // 2
        first = await self.fetch(query, params | {"rows": rows[:half]})
        return [*first, *await self.fetch(query, params | {"rows": rows[half:]})]

    async def now(self) -> int:
        return (await _read_clock(self))[0]

    async def lock(self, name: str) -> None:
        """Keep out the namespace's other transactions that ask for this name."""
        await _take_lock(self, name=name)

    @abstractmethod
    async def execute(self, compiled: Compiled, params: dict[str, Any]) -> Rows: ...

    @abstractmethod
    async def has_table(self, name: str) -> bool: ...


@statement(int)
def _read_clock(sql: Dialect) -> Any:
    return select(sql.now)


@statement()
def _take_lock(sql: Dialect, *, name: str) -> Any:
    return select(sql.lock(NAMESPACE + ":" + name))


class Database(ABC):
    """Runs operations, from any event loop. Failures are raised as ``StoreError``."""

    is_private = False
    """Whether no other process or connection can reach it, as with SQLite in memory."""
    needs_gil = True
    """Whether its work stops while this process runs other Python code."""

    def __init__(self, label: str, scope: Scope) -> None:
        self.label = label
        self.scope = scope
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        self.last_arrival = -math.inf
        self._listeners: list[Callable[[], None]] = []
        self._closed = False
        _databases.add(self)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The loop that it was opened on. In a forked child that loop never runs, so asking for it raises."""
        if self._loop is None:
            raise StoreError(
                f"{self.label} was opened before this process was forked, and its connections belong to the parent. "
                "Enqueue from the parent, or start the child with multiprocessing's 'spawn' and open a service there."
            )
        return self._loop

    def disown(self) -> None:
        """In a forked child, let go of what belongs to the parent, without disturbing the parent's use of it."""
        self._loop = None

    def read(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return self.run(lambda db: operation(db, *args, **kwargs), Access.READ)

    def report(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return self.run(lambda db: operation(db, *args, **kwargs), Access.REPORT)

    def write(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        """Run an operation in one transaction."""
        return self.run(lambda db: operation(db, *args, **kwargs), Access.TRANSACTION)

    def write_each(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        """Run an operation whose statements may commit one by one, which saves two round trips (60 µs on loopback)."""
        return self.run(lambda db: operation(db, *args, **kwargs), Access.STATEMENTS)

    def in_session(self, session: "Session", work: Work[T]) -> Work[T]:
        """Return work as it should run in a caller's own transaction."""
        return work

    def listen(self, listener: Callable[[], None]) -> None:
        """Call ``listener`` on this database's loop whenever there may be something new to do."""
        self._listeners.append(listener)

    def unlisten(self, listener: Callable[[], None]) -> None:
        self._listeners.remove(listener)

    def wake(self) -> None:
        """Tell this process's listeners, from any thread."""
        if not self._listeners:
            return
        if not is_running_on(self.loop):
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self.wake)
            return
        for listener in self._listeners:
            listener()

    def expect_more(self) -> None:
        """Note that jobs are arriving, so that it pays to watch closely where no notification is pushed."""
        self.last_arrival = time.monotonic()

    def share_gil(self) -> None:  # noqa: B027
        """Called by a loop that has been busy for a while, this lets work on another thread get on."""

    @abstractmethod
    async def run(self, work: Work[T], access: Access) -> T: ...

    @abstractmethod
    async def close(self) -> None: ...


class DirectDatabase(Database):
    """One that has the connections, with no outbox in front of it. It also offers what is no operation on tables."""

    @abstractmethod
    def for_heartbeat(self) -> Self:
        """Return a database for renewing leases on the running loop, which shares no connection with this one."""

    @abstractmethod
    async def hold_life_lock(self, name: str, on_cut: Callable[[], None] | None = None) -> bool:
        """Hold a lock that ends with this process, and so shows it alive without the GIL. Say whether that can be.

        ``on_cut`` is called, on any thread, if the lock ends with its connection.
        """

    @abstractmethod
    async def release_life_lock(self, name: str) -> None: ...

    @abstractmethod
    async def held_life_locks(self, names: Collection[str]) -> set[str]:
        """Return those of the names whose locks some live process holds."""

    async def end_frozen_transactions(self) -> None:
        """Free the locks of processes that have gone silent in mid-transaction, where the database allows it."""

    async def forget_statistics(self) -> None:
        """Remove the planner's statistics of our tables, where the database does not keep them up to date."""

    @abstractmethod
    async def migrate(self, upgrade: Callable[["CoreConnection"], None]) -> None:
        """Call ``upgrade`` in a transaction that no other migration overlaps."""


_databases: WeakSet[Database] = WeakSet()


def _disown_all() -> None:
    for database in list(_databases):
        database.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Run an operation on a blocking connection, where it never has cause to suspend."""
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("An operation awaited something other than its connection.")
