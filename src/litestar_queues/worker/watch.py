"""Keeping running attempts and the store in step: progress goes out, cancellations and takeovers come in."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from litestar_queues.observability.logs import fields_of
from litestar_queues.store import holdings
from litestar_queues.store.database import Database
from litestar_queues.store.endings import Verdict
from litestar_queues.worker.attempt import Attempt
from litestar_queues.worker.runner import Runner

logger = logging.getLogger(__name__)


def stop_unwanted(runner: Runner, attempts: Iterable[Attempt], stored: Mapping[tuple[int, int], bool]) -> None:
    """Stop attempts whose jobs were cancelled or taken away. ``stored`` is what ``holdings.held_by`` found."""
    for attempt in list(attempts):
        job = attempt.job
        if stored.get((job.id, job.fence)):
            runner.stop(attempt, Verdict.CANCELLED)
        elif (job.id, job.fence) not in stored and not attempt.stop_reason:
            message = "Job %d of %r was taken from this worker, which stops it."
            logger.warning(message, job.id, job.task_name, extra=fields_of(job))
            runner.stop(attempt, Verdict.LOST)


async def save_progress(database: Database, reporting: Sequence[Attempt]) -> None:
    reports = [(each.job.id, each.job.fence, each.progress or "") for each in reporting]
    await database.write_each(holdings.save_progress, reports)
    for attempt, (_, _, saved) in zip(reporting, reports, strict=True):
        attempt.saved_progress = saved
