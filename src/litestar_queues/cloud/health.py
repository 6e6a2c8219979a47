"""Finding the queues whose due jobs the cloud does not start."""

from typing import Any, NamedTuple

from sqlalchemy import case, func, select

from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.limit_waits import rate_frees_at
from litestar_queues.store.queries.health import due_jobs, sample
from litestar_queues.store.queries.waits import is_dispatched


class LateQueue(NamedTuple):
    name: str
    due_at: int
    lacks_dispatch: int

    @property
    def cause(self) -> str:
        if self.lacks_dispatch:
            return "were not dispatched. Run `litestar queues run-maintenance`, and check that something calls it."
        return "were dispatched but never started. Look in Google Cloud for a paused queue or failed calls."


async def find_stuck(db: Connection, due_before: int) -> list[LateQueue]:
    """Return the queues with late jobs, except those whose backlog is dispatched and moving."""
    late = await _select_late(db, due_before=due_before)
    moving = await _select_moving(db, since=due_before) if late else []
    return [queue for queue in late if queue.lacks_dispatch or queue.name not in moving]


@statement(LateQueue)
def _select_late(sql: Dialect, *, due_before: int) -> Any:
    job = jobs.c
    # A blocked job is owed nothing until its rate has room. A promoted one is only as late as its dispatch.
    owed_since = case(
        (job.status == constant(BLOCKED), rate_frees_at()),
        (job.limit_key.is_not(None), func.coalesce(job.dispatch_check_at, job.scheduled_at)),
        else_=job.scheduled_at,
    )
    queue, due, since, sent = due_jobs(
        sql, job.queue, job.scheduled_at, owed_since.label("since"), is_dispatched().label("sent")
    ).c
    return select(queue, func.min(due), func.count().filter(~sent)).where(since <= due_before).group_by(queue)


@statement(str)
def _select_moving(sql: Dialect, *, since: int) -> Any:
    """The queues in which a job is running, or has run since a time."""
    lately = select(jobs.c.queue).where(jobs.c.finished_at >= since).order_by(jobs.c.finished_at.desc())
    ended = (lately.where(has_status(ending)) for ending in ("completed", "failed"))
    return select(sample(select(jobs.c.queue).where(has_status("running")), *ended)).distinct()
