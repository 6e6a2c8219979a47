"""Single enqueues, which share their commits when they come at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from litestar_queues.errors import StoreBusyError
from litestar_queues.jobs.rows import NewJob
from litestar_queues.store.db.database import Access, Connection, Database
from litestar_queues.store.db.group_commit import GroupCommit
from litestar_queues.store.db.sqlite.database import SqliteDatabase
from litestar_queues.store.jobs import enqueue
from litestar_queues.store.jobs.keys import Answer, KeyedJob, insert_keyed
from litestar_queues.store.jobs.outbox import Outbox

T = TypeVar("T")
J = TypeVar("J", bound=NewJob | KeyedJob)
Insert = Callable[[J], Awaitable[T]]

_KEY_TIMEOUT = 30.0


class EnqueueBatcher:
    """Keyed jobs are committed apart from others, because a key can be held by somebody's open transaction."""

    def __init__(self, database: Database, outbox: Outbox | None) -> None:
        self._database = database
        self._outbox = outbox
        self._plain: GroupCommit[NewJob, tuple[int, int]] = GroupCommit(
            database, lambda new: database.write_each(_insert_plain, new), database.wake
        )
        self._keyed: GroupCommit[KeyedJob, Answer] = GroupCommit(
            database, lambda new: database.run(lambda db: insert_keyed(db, new), Access.SHORT_LOCK_WAIT), database.wake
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
        if (outbox := self._outbox) is None:
            return insert
        return lambda job: outbox.store_and_send(lambda: insert(job), id_of)


async def _insert_plain(db: Connection, new: Sequence[NewJob]) -> list[tuple[int, int]]:
    template = new[0].template
    if len(new) == 1:
        return [await enqueue.insert_one(db, template, new[0].payload, new[0].partition_key)]
    if all(job.template is template for job in new):
        partitions = [job.partition_key for job in new] if new[0].partition_key else ()
        ids, times = await enqueue.insert_alike(db, template, [job.payload for job in new], None, partitions)
        return list(zip(ids, times, strict=True))
    ids, now = await enqueue.insert_mixed(db, new)
    return [(job_id, now) for job_id in ids]
