"""Keeping running attempts and the store in step: progress goes out, cancellations and takeovers come in."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from litestar_queues.observability.logs import fields_of
from litestar_queues.store.db.database import Database
from litestar_queues.store.jobs import running_jobs
from litestar_queues.store.jobs.transitions import OutcomeKind
from litestar_queues.worker.completer import json_in_ascii
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.execution.runner import Runner

logger = logging.getLogger(__name__)


def stop_unwanted(
    runner: Runner, attempts: Iterable[Attempt], stored: Mapping[tuple[int, int], running_jobs.Held]
) -> None:
    """Stop attempts whose jobs were cancelled or taken away. ``stored`` is what ``running_jobs.held_by`` found."""
    for attempt in list(attempts):
        job = attempt.job
        held = stored.get((job.id, job.fence))
        if held and held.is_cancelled:
            runner.stop(attempt, OutcomeKind.CANCELLED)
        elif held is None and not attempt.stop_reason:
            message = "Job %d of %r was taken from this worker, which stops it."
            logger.warning(message, job.id, job.task_name, extra=fields_of(job))
            runner.stop(attempt, OutcomeKind.LOST)


async def save_progress(database: Database, reporting: Sequence[Attempt]) -> None:
    reports = [(each.job.id, each.job.fence, each.progress) for each in reporting]
    await database.write_each(
        running_jobs.save_progress, [(job, fence, json_in_ascii(text)) for job, fence, text in reports]
    )
    for attempt, (_, _, saved) in zip(reporting, reports, strict=True):
        attempt.saved_progress, attempt.is_start_saved = saved, True
