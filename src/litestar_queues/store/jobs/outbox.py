"""A database that, after each commit, has the jobs which that commit left queued dispatched."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import event
from sqlalchemy.exc import MissingGreenlet
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import await_only

from litestar_queues.blocking import is_running_on, on_loop
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Access, Connection, Database, Work
from litestar_queues.store.jobs.transitions import Follower, note_queued

T = TypeVar("T")
Send = Callable[[list[int]], Coroutine[Any, Any, bool]]


class Dispatches(Follower):
    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        note_queued(self.db, [job.id for job in jobs if job.finished_at is None])


class Outbox(Database):
    """Wraps the real database under a cloud back end, so that local jobs never pass through here.

    ``send`` must not raise, and says whether all went well. What it misses shows in the rows, and is repaired.
    """

    send: Send
    failed_sends = 0

    def __init__(self, inner: Database) -> None:
        super().__init__(inner.label, inner.scope)
        self._inner = inner
        self.needs_gil = inner.needs_gil
        self._sending: set[asyncio.Task[Any]] = set()

    async def run(self, work: Work[T], access: Access) -> T:
        result, queued = await self._inner.run(lambda db: _noting(work, db), access)
        if queued:
            await self._send_or_count(queued)
        return result

    async def _send_or_count(self, queued: list[int]) -> None:
        if not await on_loop(self.loop, self.send(queued)):
            self.failed_sends += 1

    async def store_and_send(self, store: Callable[[], Awaitable[T]], id_of: Callable[[T], int]) -> T:
        """Store one job directly, and dispatch it. A caller that is cancelled leaves no stored job undispatched."""

        async def both() -> T:
            stored = await store()
            await self.send([id_of(stored)])
            return stored

        async def shielded() -> T:
            return await asyncio.shield(self._start(both()))

        return await on_loop(self.loop, shielded())

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that closing waits for."""
        self._sending.add(started := self.loop.create_task(work))
        started.add_done_callback(self._sending.discard)
        return started

    def in_session(self, session: Session, work: Work[T]) -> Work[T]:
        async def until_commit(db: Connection) -> T:
            result, queued = await _noting(work, db)
            self._uncommitted(session).extend(queued)
            return result

        return until_commit

    def _uncommitted(self, session: Session) -> list[int]:
        """The jobs to send when this session commits. Sending one that a savepoint took back finds no row."""
        if self not in session.info:
            queued = session.info[self] = []

            @event.listens_for(session, "after_commit")
            def send(session: Session) -> None:
                if queued and not session.in_nested_transaction():
                    self._send_from_blocking_code(queued.copy())

            @event.listens_for(session, "after_transaction_end")
            def forget(session: Session, transaction: SessionTransaction) -> None:
                if transaction.parent is None:
                    queued.clear()

        uncommitted: list[int] = session.info[self]
        return uncommitted

    def _send_from_blocking_code(self, queued: list[int]) -> None:
        if not self.loop.is_running():
            return None
        with suppress(MissingGreenlet):  # Only an AsyncSession's commit can await.
            return await_only(self._send_or_count(queued))
        if is_running_on(self.loop):  # A blocking commit on our own loop cannot wait for that loop.
            self._start(self._send_or_count(queued))
        else:
            asyncio.run_coroutine_threadsafe(self._send_or_count(queued), self.loop).result()
        return None

    def listen(self, listener: Callable[[], None]) -> None:
        self._inner.listen(listener)

    def unlisten(self, listener: Callable[[], None]) -> None:
        self._inner.unlisten(listener)

    def wake(self) -> None:
        self._inner.wake()

    def expect_more(self) -> None:
        self._inner.expect_more()

    async def close(self) -> None:
        await asyncio.gather(*self._sending, return_exceptions=True)
        await self._inner.close()


async def _noting(work: Work[T], db: Connection) -> tuple[T, list[int]]:
    queued = db.left_queued = []
    try:
        return await work(db), queued
    finally:
        db.left_queued = None
