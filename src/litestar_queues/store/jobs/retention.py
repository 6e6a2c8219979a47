"""Maintenance in the store: finding expired jobs, and removing old ones. Each call handles one batch."""

from typing import Any, NamedTuple

from sqlalchemy import and_, case, delete, select, union_all

from litestar_queues.jobs.outcomes import EXPIRY_REASON, Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import WITHOUT_CONTENT


class Removed(NamedTuple):
    id: int
    task_name: str
    schedule_name: str | None
    completed_slot: int | None


async def find_expired(db: Connection, limit: int) -> list[Outcome]:
    return [Outcome(job, OutcomeKind.EXPIRED, error=EXPIRY_REASON) for job in await _select_expired(db, limit=limit)]


async def remove_old(db: Connection, retention: dict[str, int], limit: int, ended_by: int) -> list[Removed]:
    """Remove finished jobs that have been kept long enough: up to ``limit`` of each ending, and of those with a TTL.

    A child is kept as long as its parent, which may yet read its result or retry it.
    """
    return await delete_old(db, *retention, limit=limit, ended_by=ended_by, **retention)


@statement(JobRow)
def _select_expired(sql: Dialect, *, limit: int) -> Any:
    is_overdue = and_(in_namespace(jobs), jobs.c.expires_at <= sql.now, jobs.c.finished_at.is_(None))
    is_not_running = as_filter(jobs.c.status != constant("running"))
    return select(*WITHOUT_CONTENT).where(is_overdue, is_not_running).order_by(jobs.c.expires_at).limit(limit)


@statement(Removed)
def delete_old(sql: Dialect, /, *endings: str, limit: int, ended_by: int, **kept_for: int) -> Any:
    old = jobs.alias("old")
    own_end = old.c.finished_at + old.c.result_ttl
    kinds = [(own_end, and_(old.c.result_ttl.is_not(None), own_end <= sql.now))]
    for ending in endings:
        is_old = and_(old.c.status == constant(ending), old.c.finished_at <= sql.now - param(ending))
        kinds.append((old.c.finished_at, and_(is_old, old.c.result_ttl.is_(None))))
    finished = select(old.c.id).where(in_namespace(old), old.c.finished_at.is_not(None))
    child = jobs.alias("child")
    is_needed = select(child.c.id).where(in_namespace(child), child.c.parent_id == old.c.id)
    is_needed = is_needed.where(child.c.parent_id.is_not(None), child.c.finished_at.is_(None))
    finished = finished.where(as_filter(old.c.finished_at <= ended_by), as_filter(~is_needed.exists()))
    parent = jobs.alias("parent")
    its_parent = select(parent.c.id).where(parent.c.id == old.c.parent_id).scalar_subquery()
    finished = finished.where(as_filter(old.c.parent_step.is_(None) | its_parent.is_(None)))
    batches = [
        finished.where(is_old).order_by(order).limit(limit).with_for_update(skip_locked=True).subquery()
        for order, is_old in kinds
    ]
    ids = union_all(*(select(batch.c.id) for batch in batches)).subquery()
    completed_slot = case((jobs.c.status == constant("completed"), jobs.c.scheduled_for))
    removal = delete(jobs).where(sql.among(jobs.c.id, select(ids.c.id)))
    return removal.returning(jobs.c.id, jobs.c.task_name, jobs.c.schedule_name, completed_slot)
