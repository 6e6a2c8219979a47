"""What an operator does to jobs and queues: cancel, retry, pause and resume."""

from typing import Any

from sqlalchemy import Text, delete, select, union_all, update

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming.prefetching import outlast_claims
from litestar_queues.store.db.database import Connection, Database
from litestar_queues.store.db.statements import (
    NAMESPACE,
    Dialect,
    as_filter,
    constant,
    in_namespace,
    old_statement,
    param,
)
from litestar_queues.store.db.tables import jobs, paused_queues
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.transitions import Outcome, OutcomeKind
from litestar_queues.store.schedules import occurrences

CANCEL_REASON = "Cancelled on request."
_RETRIABLE = ("failed", "cancelled", "expired")


async def cancel(db: Connection, ids: list[int]) -> list[JobRow]:
    """Cancel active jobs and return them. A running one is only marked: it ends when its attempt has stopped."""
    await occurrences.lock_schedules(db, await job_rows.get_schedule_names(db, ids))
    active = [job for job in await job_rows.lock_jobs(db, ids) if job.finished_at is None]
    running = [job for job in active if job.status == "running"]
    if running:
        await db.fetch(_mark_cancelled, ids=[job.id for job in running])
    waiting = [Outcome(job, OutcomeKind.CANCELLED, error=CANCEL_REASON) for job in active if job.status != "running"]
    return running + await transitions.settle(db, waiting)


async def count_uncancelled(database: Database, running: list[int]) -> int:
    """Wait until none of these cancelled jobs can start any more, and count those that ended by themselves."""
    if not running:
        return 0
    await outlast_claims()
    return len(await database.read(lambda db: db.fetch(_select_not_cancelled, ids=running)))


async def retry(db: Connection, ids: list[int]) -> list[tuple[JobRow, int]]:
    """Make unsuccessful jobs due now with all their retries. Where another job has since taken the key, return that."""
    ended = [job for job in await job_rows.lock_jobs(db, ids) if job.status in _RETRIABLE]
    for job in ended:
        if job.is_occurrence:
            job.key = None  # It runs as an extra job, beside the schedule's own.
    keys = [job.key for job in ended if job.key]
    holders = {job.key: job for job in await job_rows.get_active(db, keys)} if keys else {}
    answers = [holders.setdefault(job.key, job) if job.key else job for job in ended]
    revived = [job for job, answer in zip(ended, answers, strict=True) if answer is job]
    now = await db.now()
    for job in revived:
        job.status, job.scheduled_at, job.retry_count, job.lost_count = "pending", now, 0, 0
        job.started_at = job.finished_at = job.expires_at = job.cancelled_at = job.error = job.progress = None
        job.unfit_count = None
    await job_rows.rewrite(db, revived)
    return [(job, now) for job in answers]


async def set_paused(db: Connection, queue: str, paused: bool) -> bool:
    """Pause or resume a queue, and say whether that changed anything."""
    changed = bool(await db.fetch(_pause if paused else _resume, queue=queue))
    if changed and not paused:
        if db.left_waiting is not None:  # Their deliveries came to nothing while the queue was paused.
            db.left_waiting += [job_id for (job_id,) in await db.fetch(_touch_due, queue=queue)]
    return changed


async def get_paused(db: Connection) -> set[str]:
    return {queue for (queue,) in await db.fetch(_select_paused)}


@old_statement
def _mark_cancelled(sql: Dialect) -> Any:
    return update(jobs).where(job_rows.has_id(sql)).values(cancelled_at=sql.now).returning(sql.wake)


@old_statement
def _select_not_cancelled(sql: Dialect) -> Any:
    ended = as_filter(jobs.c.finished_at.is_not(None) & (jobs.c.status != constant("cancelled")))
    return select(jobs.c.id).where(job_rows.has_id(sql), ended)


@old_statement
def _touch_due(sql: Dialect) -> Any:
    is_due = as_filter((jobs.c.queue == param("queue", Text)) & (jobs.c.scheduled_at <= sql.now))
    due = union_all(*(select(jobs.c.id).where(job_rows.has_status(each), is_due) for each in ("pending", "scheduled")))
    touch = update(jobs).where(sql.among(jobs.c.id, select(due.subquery())))
    return touch.values(fence=jobs.c.fence + constant(1)).returning(jobs.c.id)


@old_statement
def _pause(sql: Dialect) -> Any:
    insert = sql.insert(paused_queues).values(namespace=NAMESPACE, queue=param("queue", Text))
    return insert.on_conflict_do_nothing().returning(paused_queues.c.queue)


@old_statement
def _resume(sql: Dialect) -> Any:
    is_named = paused_queues.c.queue == param("queue", Text)
    return delete(paused_queues).where(in_namespace(paused_queues), is_named).returning(sql.wake)


@old_statement
def _select_paused(sql: Dialect) -> Any:
    return select(paused_queues.c.queue).where(in_namespace(paused_queues))
