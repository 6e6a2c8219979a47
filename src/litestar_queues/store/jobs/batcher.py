"""Group commit: concurrent enqueues share one write. None waits on a timer or returns before its job is on disk."""

import asyncio
import time
from bisect import bisect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from itertools import accumulate
from typing import Generic, TypeVar

from litestar_queues.errors import StoreBusyError, StoreRefusedError
from litestar_queues.jobs.rows import NewJob
from litestar_queues.store.db.database import TEXT_PER_STATEMENT, Access, Connection, Database
from litestar_queues.store.db.sqlite.database import SqliteDatabase
from litestar_queues.store.jobs import enqueue
from litestar_queues.store.jobs.keys import Answer, KeyedJob, insert_keyed
from litestar_queues.store.jobs.outbox import Outbox

T = TypeVar("T")
J = TypeVar("J", bound=NewJob | KeyedJob)
Insert = Callable[[J], Awaitable[T]]

_MOST_JOBS = 2000
_KEY_TIMEOUT = 30.0


class _GroupCommit(Generic[J, T]):
    """Jobs that wait while the write before theirs is under way, and then go together."""

    def __init__(self, database: Database, write: Callable[[Sequence[J]], Awaitable[Sequence[T]]]) -> None:
        self._database = database
        self._write = write
        self._waiting: list[tuple[J, asyncio.Future[T]]] = []
        self._is_busy = self._last_was_shared = False
        self.writing: asyncio.Task[None] | None = None

    async def join(self, job: J) -> T:
        loop = self._database.loop
        if asyncio.get_running_loop() is not loop:
            return await self.alone(job)
        if self._is_busy or self._last_was_shared:
            stored: asyncio.Future[T] = loop.create_future()
            self._waiting.append((job, stored))
            if not self._is_busy:
                self._start_next_write()
            return await stored
        # Callers that come one at a time write for themselves, which spares them a task: 15 µs of an enqueue's 260.
        self._is_busy = True
        try:
            return await self.alone(job)
        finally:
            self._start_next_write()

    async def alone(self, job: J) -> T:
        [stored] = await self._write([job])
        self._database.wake()
        return stored

    def _start_next_write(self) -> None:
        self._is_busy = bool(self._waiting)
        self.writing = self._database.loop.create_task(self._write_all(), context=Context()) if self._waiting else None

    async def _write_all(self) -> None:
        try:
            while self._waiting:
                await self._write_batch(self._next_batch())
        finally:
            self.writing, self._is_busy = None, False

    async def _write_batch(self, batch: list[tuple[J, "asyncio.Future[T]"]]) -> None:
        try:
            results = await self._write([job for job, _ in batch])
        except Exception as error:
            if isinstance(error, StoreRefusedError) and (half := len(batch) // 2):
                # Nothing was stored, and one job's values may be the cause. Halving finds it.
                await self._write_batch(batch[:half])
                await self._write_batch(batch[half:])
                return
            for _, stored in batch:
                if not stored.cancelled():
                    stored.set_exception(error)
            return
        for (_, stored), result in zip(batch, results, strict=True):
            if not stored.cancelled():
                stored.set_result(result)
        self._database.wake()

    def _next_batch(self) -> list[tuple[J, "asyncio.Future[T]"]]:
        """Take as many as one statement stores."""
        sizes = accumulate(job.size for job, _ in self._waiting[:_MOST_JOBS])
        count = bisect(list(sizes), TEXT_PER_STATEMENT // 2) or 1
        batch, self._waiting = self._waiting[:count], self._waiting[count:]
        self._last_was_shared = count > 1
        return batch


class EnqueueBatcher:
    """Keyed jobs are committed apart from others, because a key can be held by somebody's open transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database
        real = database.inner if isinstance(database, Outbox) else database
        self._plain: _GroupCommit[NewJob, tuple[int, int]] = _GroupCommit(
            real, lambda new: real.write_each(_insert_plain, new)
        )
        self._keyed: _GroupCommit[KeyedJob, Answer] = _GroupCommit(
            real, lambda new: real.run(lambda db: insert_keyed(db, new), Access.SHORT_LOCK_WAIT)
        )
        self._retrying = asyncio.Semaphore(2)
        self.insert = self._with_dispatch(self._plain.join, lambda stored: stored[0])
        self._join_keyed = self._with_dispatch(self._keyed.join, lambda stored: stored.job.id)
        self._retry_keyed = self._with_dispatch(self._insert_contended, lambda stored: stored.job.id)

    async def insert_keyed(self, job: KeyedJob) -> Answer:
        try:
            return await self._join_keyed(job)
        except StoreBusyError:
            if isinstance(self._database, SqliteDatabase):
                raise  # The whole file is locked, so going alone would not help.
        deadline = time.monotonic() + _KEY_TIMEOUT
        while time.monotonic() < deadline:
            try:
                return await self._retry_keyed(job)
            except StoreBusyError:
                continue
        raise StoreBusyError(
            f"An open transaction has held the key {job.job.key!r} for {_KEY_TIMEOUT:g} seconds. "
            "If it is the caller's own, enqueue with session= or commit first."
        )

    async def finish(self) -> None:
        await asyncio.gather(*(line.writing for line in (self._plain, self._keyed) if line.writing))

    async def _insert_contended(self, job: KeyedJob) -> Answer:
        async with self._retrying:
            return await self._keyed.alone(job)

    def _with_dispatch(self, insert: Insert[J, T], id_of: Callable[[T], int]) -> Insert[J, T]:
        """Under a cloud back end each job is dispatched after its commit, so a slow call holds up no other."""
        outbox = self._database
        if not isinstance(outbox, Outbox):
            return insert
        return lambda job: outbox.store_and_send(lambda: insert(job), id_of)


async def _insert_plain(db: Connection, new: Sequence[NewJob]) -> list[tuple[int, int]]:
    template = new[0].template
    if len(new) == 1 or all(job.template is template for job in new):
        partitions = [job.partition_key for job in new] if new[0].partition_key else ()
        ids, now = await enqueue.insert_alike(db, template, [job.payload for job in new], None, partitions)
    else:
        ids, now = await enqueue.insert_mixed(db, new)
    return [(job_id, now) for job_id in ids]
