"""What a worker holds: the store's side of the jobs that it is running."""

from typing import Any

from sqlalchemy import Text, select

from litestar_queues.records import JobRow
from litestar_queues.store import job_rows
from litestar_queues.store.database import Connection
from litestar_queues.store.statements import Dialect, param, statement
from litestar_queues.store.tables import jobs


async def held_by(db: Connection, worker_id: str) -> dict[tuple[int, int], bool]:
    """Return whether each of a worker's jobs, by id and fence, has been cancelled."""
    rows = await db.fetch(_select_held, worker=worker_id)
    return {(job_id, fence): cancelled_at is not None for job_id, fence, cancelled_at in rows}


async def get_held(db: Connection, held: set[tuple[int, int]]) -> list[JobRow]:
    found = await job_rows.get_jobs(db, [job_id for job_id, _ in held])
    return [job for job, _ in found if (job.id, job.fence) in held]


async def save_progress(db: Connection, reports: list[tuple[int, int, str]]) -> None:
    await db.fetch(_save_progress, rows=reports)


@statement
def _select_held(sql: Dialect) -> Any:
    is_held = jobs.c.worker_id == param("worker", Text)
    return select(jobs.c.id, jobs.c.fence, jobs.c.cancelled_at).where(job_rows.has_status("running"), is_held)


@statement
def _save_progress(sql: Dialect) -> Any:
    return sql.update_rows(jobs, ("id", "fence"), ["progress"])
