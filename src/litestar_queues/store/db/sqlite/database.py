"""Operations on SQLite. Each runs whole on the connection's own thread: one hop, however many statements."""

import asyncio
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar

from sqlalchemy import Connection as CoreConnection
from sqlalchemy import StaticPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from litestar_queues.errors import StoreBusyError, StoreError, StoreRefusedError
from litestar_queues.store.db.database import Access, DirectDatabase, Scope, Work, run_to_end
from litestar_queues.store.db.sqlite import statistics
from litestar_queues.store.db.sqlite.files import SqliteFiles
from litestar_queues.store.db.sqlite.life_locks import LifeLocks
from litestar_queues.store.db.sqlite.links import Link, open_link

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")

_OLDEST_SQLITE = (3, 35)
_READS = (Access.READ, Access.REPORT)
# Other processes' commits are looked for at a pace that slackens with the time since a job last arrived.
# Always at the slowest, a job would start after 15 ms and not 1.7. At the quickest, idling would take 9% of a core.
_QUICKEST_WATCH, _SLOWEST_WATCH, _WATCH_PER_IDLE_SECOND = 0.0002, 0.025, 0.02
_GIL_SHARE, _GIL_SHARE_INTERVAL = 0.00005, 0.0003
_REFUSALS = (sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_FULL, sqlite3.SQLITE_MISMATCH)
# SQLite keeps one record of each file's locks for the whole process. A forked child's copy claims locks that it lacks.
_open_in_parent: set[Path] = set()


class _ConnectionThread:
    """Owns one connection and runs calls on it in turn. Between calls it can watch for others' commits.

    A call takes 15 µs to go there and back, and 24 with a ``ThreadPoolExecutor``.
    """

    def __init__(self, connect: Callable[[], Link]) -> None:
        self.watcher: DirectDatabase | None = None
        self.is_busy = False
        self._connect = connect
        self._connection: Link | None = None
        self._data_version: int | None = None
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="litestar-queues-sqlite", daemon=True).start()

    @property
    def connection(self) -> Link:
        self._connection = self._connection or self._connect()
        return self._connection

    def submit(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((call, answer))
        self.is_busy = True
        return answer

    async def close(self) -> None:
        closed = self.submit(lambda: self._connection.close() if self._connection else None)
        self._calls.put(None)
        await closed

    def _serve(self) -> None:
        while True:
            watcher, pace = self.watcher, None
            if watcher:
                idle_for = time.monotonic() - watcher.last_arrival
                pace = min(_SLOWEST_WATCH, max(_QUICKEST_WATCH, idle_for * _WATCH_PER_IDLE_SECOND))
            try:
                request = self._calls.get(timeout=pace)
            except Empty:
                self._watch()
                continue
            if request is None:
                return
            self._answer(*request)
            if self._connection:
                self._connection.tidy()
            self.is_busy = not self._calls.empty()

    def _answer(self, call: Callable[[], Any], answer: "asyncio.Future[Any]") -> None:
        if answer.cancelled():
            return
        try:
            deliver, value = answer.set_result, call()
        except Exception as error:
            deliver, value = answer.set_exception, error
        with suppress(RuntimeError):  # The caller's loop has closed.
            answer.get_loop().call_soon_threadsafe(lambda: answer.cancelled() or deliver(value))

    def _watch(self) -> None:
        with suppress(sqlite3.Error, OSError, StoreError):
            version = self.connection.data_version()
            if version != self._data_version and (watcher := self.watcher):
                self._data_version = version
                watcher.wake()


class SqliteDatabase(DirectDatabase):
    """A SQLite file, or with no ``path`` a database in memory. It waits ``lock_timeout`` for the write lock."""

    def __init__(self, scope: Scope, path: Path | None, lock_timeout: float) -> None:
        label = f"SQLite at {path}" if path else "SQLite in memory"
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StoreError(f"This Python has SQLite {sqlite3.sqlite_version}. Use 3.35 or later, or PostgreSQL.")
        if path in _open_in_parent:
            raise StoreError(
                f"{label} was open when this process was forked, and SQLite cannot safely use it in the child. "
                "Start the child with multiprocessing's 'spawn', or fork before the service opens."
            )
        super().__init__(label, scope)
        self.path = path
        self.is_private = path is None
        self._lock_timeout = lock_timeout
        self._files = SqliteFiles(path) if path else None
        self._writer = _ConnectionThread(self._connect_writer)
        self._readers = {each: _ConnectionThread(self._connect) for each in _READS} if path else {}
        self._life_locks = LifeLocks(path)
        self._share_gil_at = 0.0

    def disown(self) -> None:
        super().disown()
        if self.path and not self._closed:
            _open_in_parent.add(self.path)

    async def hold_life_lock(self, name: str, on_cut: Callable[[], None] | None = None) -> bool:
        self._check_usable()
        try:
            return self._life_locks.hold(name)
        except OSError as error:
            raise StoreError(f"{self.label} could not lock a file beside it: {error}. Check its folder.") from None

    async def release_life_lock(self, name: str) -> None:
        _ = self.loop
        self._life_locks.release(name)

    async def held_life_locks(self, names: Collection[str]) -> set[str]:
        self._check_usable()
        return self._life_locks.held(names)

    async def forget_statistics(self) -> None:
        if await self.run(statistics.find, Access.READ):
            await self.run(statistics.forget, Access.TRANSACTION)

    def for_heartbeat(self) -> Self:
        _ = self.loop
        if not self.path:
            return self
        other = type(self)(self.scope, self.path, self._lock_timeout)
        other._files = self._files
        return other

    def in_session(self, session: "Session", work: Work[T]) -> Work[T]:
        self._check_files()
        if self not in session.info:
            session.info[self] = True
            event.listen(session, "before_commit", lambda session: self._check_files())
        return work

    def _check_files(self) -> None:
        if self._files and not self._closed:
            self._files.check()

    def listen(self, listener: Callable[[], None]) -> None:
        _ = self.loop
        super().listen(listener)
        if self.path:
            self._writer.watcher = self
            self._writer.submit(lambda: None)

    def unlisten(self, listener: Callable[[], None]) -> None:
        super().unlisten(listener)
        if not self._listeners:
            self._writer.watcher = None

    def share_gil(self) -> None:
        # A write needs the GIL a dozen times, and a busy loop would keep it waiting for 5 ms each time. With these
        # pauses the two work side by side, and a backlog of quick jobs drains 15% faster.
        if self._writer.is_busy and time.monotonic() > self._share_gil_at:
            time.sleep(_GIL_SHARE)
            self._share_gil_at = time.monotonic() + _GIL_SHARE_INTERVAL

    async def run(self, work: Callable[[Link], Coroutine[Any, Any, T]], access: Access) -> T:
        thread = self._readers.get(access, self._writer)

        def call() -> T:
            db = thread.connection
            if access in _READS:
                return db.read(lambda: run_to_end(work(db)), is_long=access is Access.REPORT)
            return db.write(lambda: run_to_end(work(db)))

        return await self._submit(thread, call)

    async def migrate(self, upgrade: Callable[[CoreConnection], None]) -> None:
        def call() -> None:
            link = self._writer.connection
            with create_engine("sqlite://", creator=lambda: link.raw, poolclass=StaticPool).begin() as connection:
                link.write(lambda: upgrade(connection))

        await self._submit(self._writer, call)

    async def close(self) -> None:
        if self._loop is None or self._closed:  # A forked child has none of the threads, and nothing of its own.
            return
        self._closed = True
        self._life_locks.release_all()
        for thread in (*self._readers.values(), self._writer):
            await thread.close()

    def _check_usable(self) -> None:
        _ = self.loop
        if self._closed:
            raise StoreError(f"{self.label} has been closed.")

    def _submit(self, thread: _ConnectionThread, call: Callable[[], T]) -> "asyncio.Future[T]":
        self._check_usable()
        deadline = time.monotonic() + self._lock_timeout
        return thread.submit(lambda: self._when_unlocked(call, deadline))

    def _when_unlocked(self, call: Callable[[], T], deadline: float) -> T:
        # SQLite's own wait backs off to 100 ms, so a busy writer can starve a lease's renewal. Ours are short.
        while True:
            try:
                return call()
            except BlockingIOError:
                pass
            except (sqlite3.Error, DBAPIError, OSError) as error:
                cause = getattr(error, "orig", error)
                code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
                if code != sqlite3.SQLITE_BUSY:
                    kind = StoreRefusedError if code in _REFUSALS else StoreError
                    raise kind(f"{self.label} did not do the work: {cause}. Check the file and its disk.") from None
            except (OverflowError, UnicodeEncodeError) as error:  # The driver's refusal of a value.
                raise StoreRefusedError(f"{self.label} cannot store a value: {type(error).__name__}.") from None
            if self._closed:
                raise StoreError(f"{self.label} was closed while another writer had it locked.")
            if time.monotonic() > deadline:
                raise StoreBusyError(
                    f"{self.label} stayed locked by another writer for {self._lock_timeout:g} seconds. If that is this "
                    "request's own transaction, commit it first, or join it with my_task.using(session=db_session)."
                )
            time.sleep(random.uniform(0.0001, 0.002))

    def _connect(self) -> Link:
        return open_link(self.scope, self._files)

    def _connect_writer(self) -> Link:
        link = self._connect()
        # A reader keeps SQLite's 2 MB. It loses its cache at each commit, so more would only take memory.
        link.raw.execute("PRAGMA cache_size = -8000")
        return link
