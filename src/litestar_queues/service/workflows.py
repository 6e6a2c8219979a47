"""The calls that signal workflows and show their steps."""

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from litestar_queues import validation
from litestar_queues.encoding.codec import SignalCodec
from litestar_queues.jobs.journal import MAX_ENTRIES
from litestar_queues.jobs.steps import STEPS_ON_RECORD, StepPage
from litestar_queues.service.core import ServiceCore
from litestar_queues.store.workflows import entries, signals


class WorkflowCalls(ServiceCore):
    async def send_signal(
        self, job_id: int | str, name: str, value: object = None, *, session: AsyncSession | Session | None = None
    ) -> bool:
        """Give a job a value for its ``receive``, now or later. Return ``False`` if it has ended, or there is none."""
        job, name = validation.job_id(job_id), validation.name(name, "A signal's name")
        text = SignalCodec.of(object, f"The signal {name!r}").encode(value)
        return await self.store.change(lambda db: signals.send(db, job, name, text), session)

    async def list_steps(self, job_id: int | str, *, limit: int = STEPS_ON_RECORD) -> StepPage:
        """Return the latest of a job's steps, waits and calls of children. A job that is no workflow has none."""
        job, limit = validation.job_id(job_id), validation.integer(limit, "limit", 1, MAX_ENTRIES)
        return await self.store.database.report(entries.latest, job, limit)
