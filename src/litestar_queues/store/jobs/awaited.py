"""The jobs whose endings callers await. However many there are, one poll serves them all."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context

from litestar_queues.errors import StoreError
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Database
from litestar_queues.store.jobs import job_rows

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2

Ended = tuple[JobRow, int] | None


class AwaitedJobs:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._endings: defaultdict[int, set[asyncio.Future[Ended]]] = defaultdict(set)
        self.awaited_by: defaultdict[object, list[int]] = defaultdict(list)
        """The ids of the jobs that each attempt waits for."""
        self._nudged = asyncio.Event()
        self._polling: asyncio.Task[None] | None = None

    async def wait(self, job_id: int, attempt: object = None) -> Ended:
        """Return the job once it has ended, or ``None`` if it is not in the store."""
        ended: asyncio.Future[Ended] = self._database.loop.create_future()
        self._endings[job_id].add(ended)
        self.nudge()
        if self._polling is None or self._polling.done():
            self._polling = self._database.loop.create_task(self._poll(), context=Context())
        try:
            with self.noted(job_id, attempt):
                return await ended
        finally:
            self._endings[job_id].discard(ended)
            if not self._endings[job_id]:
                del self._endings[job_id]

    @contextmanager
    def noted(self, job_id: int, attempt: object) -> Iterator[None]:
        """Have the worker know, from any loop, that an attempt waits for a job."""
        if attempt is None:
            yield
            return
        call_soon = self._database.loop.call_soon_threadsafe
        call_soon(self._note, job_id, attempt)
        try:
            yield
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                call_soon(self._forget, job_id, attempt)

    def nudge(self, only: Iterable[int] | None = None) -> None:
        """Look now: this process has just ended some jobs, or ``only`` those with these ids."""
        if self._endings and (only is None or not self._endings.keys().isdisjoint(only)):
            self._database.loop.call_soon_threadsafe(self._nudged.set)

    def close(self) -> None:
        if self._polling:
            self._polling.cancel()
        for ended in (each for futures in self._endings.values() for each in futures if not each.done()):
            ended.set_exception(StoreError("The queue service was closed while a caller waited for a job."))

    def _note(self, job_id: int, attempt: object) -> None:
        self.awaited_by[attempt].append(job_id)
        self._database.wake()

    def _forget(self, job_id: int, attempt: object) -> None:
        self.awaited_by[attempt].remove(job_id)
        if not self.awaited_by[attempt]:
            del self.awaited_by[attempt]

    async def _poll(self) -> None:
        pause = _FIRST_PAUSE
        while ids := list(self._endings):
            pause = _FIRST_PAUSE if self._nudged.is_set() else min(pause * 1.5, _LONGEST_PAUSE)
            self._nudged.clear()
            with suppress(StoreError):  # A wait outlasts an outage; the caller's timeout bounds it.
                ended, active = await self._database.read(job_rows.get_ended, ids)
                found = {job.id: (job, now) for job, now in ended}
                for job_id in set(ids) - active:
                    for waiter in self._endings.get(job_id, ()):
                        if not waiter.done():
                            waiter.set_result(found.get(job_id))
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._nudged.wait()
