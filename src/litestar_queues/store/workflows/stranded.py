"""Workflows that nothing will wake, as when a child's row was changed or removed by hand."""

from typing import Any

from sqlalchemy import select

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.workflows import waking

_SAMPLE = 1000


async def find(db: Connection) -> list[JobRow]:
    """Of the oldest suspended jobs, return those that still wait for what has already happened."""
    waiting = await _select_oldest(db)
    ready = await waking.find_ready(db, waiting)
    fences = {job.id: job.fence for job in waiting if job.id in ready}
    # The commit that ended a wait between those two reads has woken its job too.
    return [job for job in await job_rows.get_states(db, list(fences)) if job.fence == fences[job.id]] if ready else []


@statement(JobRow)
def _select_oldest(sql: Dialect) -> Any:
    job = jobs.alias("job")
    suspended = select(job.c.id).where(in_namespace(job), job.c.waiting_for.is_not(None))
    is_among = sql.among(jobs.c.id, suspended.order_by(job.c.id).limit(_SAMPLE))
    return select(*job_rows.WITHOUT_CONTENT).where(is_among, as_filter(jobs.c.status == constant("waiting")))
