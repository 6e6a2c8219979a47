"""Committing a task's writes together with its job's ending, so that they happen once."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from litestar_queues.errors import StoreError
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.observability.logs import fields_of, log_job
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.sessions import CannotJoin, Writer, call_on
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.store import Store
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.execution.outages import is_in_doubt

logger = logging.getLogger(__name__)


class Committer:
    """Commits the sessions of tasks that have returned.

    The outcome still goes to the completer. Once the ending is stored its fence is old, so that write changes nothing.

    Args:
        store: The queue's store.
        limit_wait: Starts the time after which an attempt that can no longer be interrupted is abandoned.
    """

    def __init__(self, store: Store, limit_wait: Callable[[Attempt], None]) -> None:
        self._store = store
        self._limit_wait = limit_wait
        self._warned: set[str] = set()

    async def commit(self, attempt: Attempt, sessions: Sequence[Any], result: str | None) -> None:
        """Commit all the sessions. One that wrote to the queue's database goes last, and carries the ending."""
        writer = await self._store.sessions.find_writer(sessions)
        attempt.check_in_time()
        await self._store.sessions.commit_others(sessions, writer)
        if writer is None:
            return
        attempt.check_in_time()
        # An attempt with a stop reason is neither interrupted in mid-commit nor taken for lost once its job has ended.
        earlier, attempt.stop_reason = attempt.stop_reason, OutcomeKind.RELEASED
        self._limit_wait(attempt)
        try:
            instead = await self._end(attempt, writer, result)
        except Exception as error:
            if not is_in_doubt(error):
                attempt.stop_reason = earlier
                raise
            instead = await self._settle_doubt(attempt.job, error)
        if instead:
            attempt.stop_reason = instead
            raise asyncio.CancelledError
        self._store.database.wake()

    async def _end(self, attempt: Attempt, writer: Writer, result: str | None) -> OutcomeKind | None:
        """Commit with the ending, or else return why the attempt's work must not count."""
        job = attempt.job
        outcome = Outcome(job, OutcomeKind.COMPLETED, result, progress=attempt.progress)
        try:
            instead = await self._store.sessions.run_last(writer, partial(_complete, outcome), self._store.lease)
        except CannotJoin as error:
            instead = _objection(await self._read(job), job.fence)
            if not instead and job.task_name not in self._warned:
                self._warned.add(job.task_name)
                message = "Jobs of %r cannot end in their own transaction, so a kill can repeat their writes. %s"
                logger.warning(message, job.task_name, error, extra=fields_of(job))
        if instead is None:
            await call_on(writer.session.commit)
        elif instead is OutcomeKind.LOST:
            log_job(logger.warning, job, "was taken from this worker, so its writes are rolled back.")
        return instead

    async def _settle_doubt(self, job: JobRow, error: Exception) -> OutcomeKind | None:
        """The writes and the ending are both stored or neither. If neither, the fence lets the job run again."""
        with suppress(StoreError):
            stored = await self._read(job)
            if stored and (stored.status, stored.fence) == (JobStatus.COMPLETED, job.fence + 1):
                return None
        message = "met a %s as it committed. It runs again unless that commit was stored."
        log_job(logger.warning, job, message, type(error).__name__)
        return OutcomeKind.LOST

    async def _read(self, job: JobRow) -> JobRow | None:
        return next(iter(await self._store.database.read(job_rows.get_states, [job.id])), None)


async def _complete(outcome: Outcome, db: Connection) -> OutcomeKind | None:
    ended = await transitions.apply_outcomes(db, [outcome])
    return _objection(ended[0] if ended else None, outcome.job.fence + 1)


def _objection(stored: JobRow | None, fence: int) -> OutcomeKind | None:
    if stored is None or stored.fence != fence:
        return OutcomeKind.LOST
    return OutcomeKind.CANCELLED if stored.cancelled_at else None
