"""The calls that change jobs and queues."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from litestar_queues import validation
from litestar_queues.errors import StoreRefusedError
from litestar_queues.jobs.filters import JobFilter, check_filter
from litestar_queues.jobs.results import TaskResult
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.service.core import ServiceCore
from litestar_queues.store.claiming import pauses
from litestar_queues.store.claiming.prefetching import outlast_claims
from litestar_queues.store.db.database import Connection, Operation
from litestar_queues.store.jobs import commands, job_rows
from litestar_queues.store.processes import registry
from litestar_queues.store.queries import search

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

T = TypeVar("T")

_KEY_RACES = 4
_CHANGED_AT_ONCE = 500
_CANCEL_WAIT = 2.0


class CommandCalls(ServiceCore):
    async def cancel_job(self, job_id: int | str, *, session: "AsyncSession | Session | None" = None) -> bool:
        """Cancel a job, and say whether that held: not if it had ended, or ended by itself meanwhile.

        A running job ends once its attempt has stopped, which this waits for up to two seconds. With ``session``
        nothing happens before the commit, so it does not wait, and says whether the job was active.
        """
        ids = [validation.job_id(job_id)]
        cancelled = await self.store.change(lambda db: commands.cancel(db, ids), session)
        if session is None and cancelled and cancelled[0].finished_at is None:
            with suppress(TimeoutError):
                ended = await asyncio.wait_for(self.wait_for_job(job_id), _CANCEL_WAIT)
                return ended is None or ended.status == "cancelled"
        return bool(cancelled)

    async def retry_job(self, job_id: int | str) -> TaskResult[Any] | None:
        """Run a failed, cancelled or expired job again, with all its retries. Return ``None`` for any other."""
        ids = [validation.job_id(job_id)]
        retried = await self._change(commands.retry, ids)
        job = await self.get_job(retried[0].id) if retried else None
        return TaskResult(self, job.id, job, created=False) if job else None

    async def cancel_jobs(
        self, *, on_progress: Callable[[int], object] | None = None, **match: Unpack[JobFilter]
    ) -> int:
        """Cancel the matching active jobs, and return how many. ``on_progress`` gets the size of each batch."""
        running: list[int] = []

        async def cancel(db: Connection, ids: list[int]) -> list[JobRow]:
            cancelled = await commands.cancel(db, ids)
            running.extend(job.id for job in cancelled if job.finished_at is None)
            return cancelled

        count = await self._change_matching(cancel, match, on_progress)
        if not running:
            return count
        await outlast_claims()
        now_stand = await self.store.database.read(job_rows.get_states, running)
        return count - sum(job.status in (JobStatus.COMPLETED, JobStatus.FAILED) for job in now_stand)

    async def retry_jobs(
        self, *, on_progress: Callable[[int], object] | None = None, **match: Unpack[JobFilter]
    ) -> int:
        """Retry the matching failed, cancelled and expired jobs, and return how many."""
        return await self._change_matching(commands.retry, match, on_progress)

    async def pause_queue(self, queue: str) -> bool:
        """Keep workers from starting this queue's jobs. Return ``False`` if it was already paused."""
        name = validation.name(queue, "queue")
        has_changed = await self.store.change(lambda db: pauses.pause(db, name))
        if await self.store.database.read(registry.live_workers):
            await outlast_claims()
        return has_changed

    async def resume_queue(self, queue: str) -> bool:
        """Let workers start this queue's jobs again. Return ``False`` if it was not paused."""
        name = validation.name(queue, "queue")
        return await self.store.change(lambda db: pauses.resume(db, name))

    async def _change(self, operation: "Operation[[list[int]], Sequence[T]]", ids: list[int]) -> Sequence[T]:
        # An enqueue may take a key just as its old job is revived. The next try sees it.
        for _ in range(_KEY_RACES):
            with suppress(StoreRefusedError):
                return await self.store.change(lambda db: operation(db, ids))
        return await self.store.change(lambda db: operation(db, ids))

    async def _change_matching(
        self,
        operation: "Operation[[list[int]], Sequence[object]]",
        match: JobFilter,
        on_progress: Callable[[int], object] | None,
    ) -> int:
        checked, before, changed = check_filter(match), validation.MAX_BIG_INTEGER, 0
        while ids := await self.store.database.report(search.newest_ids, checked, before, _CHANGED_AT_ONCE):
            changed += len(await self._change(operation, ids))
            before = ids[-1]
            if on_progress:
                on_progress(len(ids))
        return changed
