"""In an ordered partition, an undo goes ahead of the job whose turn it is if that job would wait for it."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import and_, select

from litestar_queues.jobs.journal import FOR_UNDOS
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, steps
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.workflows import children, undoing


async def is_awaited_by(db: Connection, job: JobRow, other_id: int) -> bool:
    """Whether a job is an undo, or part of one, for a step of the other job or of one below that."""
    for top in await job_rows.get_states(db, [job.root_id or 0]) if job.is_child else [job]:
        if top.parent_id and await undoing.select_undone_by(db, rows=[(top.parent_id, top.id)]):
            if other_id in dict(await children.lineage(db, job=top.parent_id)):
                return True
            for owner in await job_rows.get_states(db, [top.parent_id]):
                return await is_awaited_by(db, owner, other_id)
    return False


async def first_of_part(db: Connection, awaited: JobRow) -> int:
    """Return the oldest of a job and its siblings in its partition. The next is promoted, or it would stay in line."""
    if not awaited.is_child:
        return awaited.id
    oldest = await _select_first_children(db, job=awaited.parent_id or 0, partition=awaited.partition_key or "")
    await transitions.unblock(db, oldest)
    return min(oldest, default=awaited.id)


async def promote_awaited(db: Connection, suspended: Sequence[JobRow]) -> None:
    """An undo may be in line behind a job above the one that now waits for it. Its claim lets it go first."""
    for job in suspended:
        if job.waiting_for == FOR_UNDOS and await _is_below_a_partition(db, job):
            ids = await _select_running_undos(db, job=job.id)
            while ids:
                await transitions.unblock(db, ids)
                ids = await children.select_active(db, rows=[(each,) for each in ids])


async def _is_below_a_partition(db: Connection, job: JobRow) -> bool:
    return any(partition for each, partition in await children.lineage(db, job=job.id) if each != job.id)


@statement(int)
def _select_first_children(sql: Dialect, *, job: int, partition: str) -> Any:
    is_alike = as_filter(and_(jobs.c.partition_key == partition, jobs.c.finished_at.is_(None)))
    own = select(jobs.c.id).where(in_namespace(jobs), jobs.c.parent_id == job, is_alike)
    return own.order_by(jobs.c.id + constant(0)).limit(constant(2))


@statement(int)
def _select_running_undos(sql: Dialect, *, job: int) -> Any:
    return select(steps.c.undo_id).where(steps.c.job_id == job, steps.c.undo_state == constant("running"))
