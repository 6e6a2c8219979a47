"""Maintenance in the store: finding expired jobs, and removing old ones. Each call handles one batch."""

from typing import Any

from sqlalchemy import and_, delete, select, union_all

from litestar_queues.store.claiming.start_checks import EXPIRY_REASON
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import WITHOUT_CONTENT, to_jobs
from litestar_queues.store.jobs.transitions import Outcome, OutcomeKind


async def find_expired(db: Connection, limit: int) -> list[Outcome]:
    expired = to_jobs(await db.fetch(_select_expired, limit=limit))
    return [Outcome(job, OutcomeKind.EXPIRED, error=EXPIRY_REASON) for job in expired]


async def remove_old(db: Connection, retention: dict[str, int], limit: int, ended_by: int) -> int:
    """Remove finished jobs that have been kept long enough: up to ``limit`` of each ending, and of those with a TTL."""
    return len(await db.fetch(_remove_old.variant(*retention), limit=limit, ended_by=ended_by, **retention))


@old_statement
def _select_expired(sql: Dialect) -> Any:
    is_overdue = and_(in_namespace(jobs), jobs.c.expires_at <= sql.now, jobs.c.finished_at.is_(None))
    is_waiting = as_filter(jobs.c.status != constant("running"))
    return select(*WITHOUT_CONTENT).where(is_overdue, is_waiting).order_by(jobs.c.expires_at).limit(param("limit"))


@old_statement
def _remove_old(sql: Dialect, *endings: str) -> Any:
    old = jobs.alias("old")
    own_end = old.c.finished_at + old.c.result_ttl
    kinds = [(own_end, and_(old.c.result_ttl.is_not(None), own_end <= sql.now))] + [
        (
            old.c.finished_at,
            and_(
                old.c.status == constant(ending),
                old.c.finished_at <= sql.now - param(ending),
                old.c.result_ttl.is_(None),
            ),
        )
        for ending in endings
    ]
    finished = select(old.c.id).where(in_namespace(old), old.c.finished_at.is_not(None))
    finished = finished.where(as_filter(old.c.finished_at <= param("ended_by")))
    batches = [
        finished.where(is_old).order_by(order).limit(param("limit")).with_for_update(skip_locked=True).subquery()
        for order, is_old in kinds
    ]
    ids = union_all(*(select(batch.c.id) for batch in batches)).subquery()
    return delete(jobs).where(sql.among(jobs.c.id, select(ids.c.id))).returning(jobs.c.id)
