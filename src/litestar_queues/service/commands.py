"""The calls that change jobs and queues."""

import asyncio
from contextlib import suppress
from typing import Any, Unpack

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from litestar_queues import validation
from litestar_queues.jobs.filters import JobFilter
from litestar_queues.jobs.results import TaskResult
from litestar_queues.service.selections import OnProgress, SelectionCalls
from litestar_queues.store.claiming import pauses
from litestar_queues.store.jobs import commands

_CANCEL_WAIT = 2.0


class CommandCalls(SelectionCalls):
    async def cancel_job(self, job_id: int | str, *, session: AsyncSession | Session | None = None) -> bool:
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
        """Run a failed, cancelled or expired job again, with all its retries. Return ``None`` for any other.

        An undo or a child is not retried once its workflow has been. Nor is a debounced job once a later request has
        run, or a schedule's job whose slot has another.
        """
        ids = [validation.job_id(job_id)]
        retried = await self._change(lambda db: commands.retry(db, ids))
        job = await self.get_job(retried[0].id) if retried else None
        return TaskResult(self, job.id, job, created=False) if job else None

    async def cancel_jobs(self, *, on_progress: OnProgress = None, **match: Unpack[JobFilter]) -> int:
        """Cancel the matching active jobs, and return how many. ``on_progress`` gets the size of each batch."""
        changes = await self.cancel_selected(await self.select_jobs(**match), on_progress=on_progress)
        return changes.changed + changes.stopping

    async def retry_jobs(self, *, on_progress: OnProgress = None, **match: Unpack[JobFilter]) -> int:
        """Retry the matching failed, cancelled and expired jobs, and return how many."""
        return (await self.retry_selected(await self.select_jobs(**match), on_progress=on_progress)).changed

    async def pause_queue(self, queue: str) -> bool:
        """Keep workers from starting this queue's jobs. Return ``False`` if it was already paused."""
        return await pauses.pause(self.store.database, validation.name(queue, "queue"))

    async def resume_queue(self, queue: str) -> bool:
        """Let workers start this queue's jobs again. Return ``False`` if it was not paused."""
        name = validation.name(queue, "queue")
        return await self.store.change(lambda db: pauses.resume(db, name))
