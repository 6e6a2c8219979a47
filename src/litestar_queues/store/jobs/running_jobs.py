"""What a worker holds: the store's side of the jobs that it is running."""

from typing import Any, NamedTuple

from sqlalchemy import Text, select

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows


class Held(NamedTuple):
    is_cancelled: bool
    is_paused: bool
    now: int


async def held_by(db: Connection, worker_id: str) -> dict[tuple[int, int], Held]:
    """Return how each of a worker's jobs stands, by id and fence."""
    return {(job_id, fence): Held(*rest) for job_id, fence, *rest in await db.fetch(_select_held, worker=worker_id)}


async def get_held(db: Connection, held: set[tuple[int, int]]) -> list[JobRow]:
    found = await job_rows.lock_jobs(db, [job_id for job_id, _ in held])
    return [job for job in found if (job.id, job.fence) in held]


async def save_progress(db: Connection, reports: list[tuple[int, int, str | None]]) -> None:
    """Store the progress of attempts, and with it the fact that they have started."""
    await db.fetch(_save_progress, rows=reports)


@old_statement
def _select_held(sql: Dialect) -> Any:
    shown = select(jobs.c.id, jobs.c.fence, jobs.c.cancelled_at.is_not(None), job_rows.is_paused(jobs), sql.now)
    return shown.where(job_rows.has_status("running"), jobs.c.worker_id == param("worker", Text))


@old_statement
def _save_progress(sql: Dialect) -> Any:
    return sql.update_rows(jobs, ("id", "fence"), ["progress"]).values(prefetched=None)
