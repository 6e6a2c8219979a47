"""What has been asked of Google for each job.

A dispatch stands for the job at one fence. Every change to a job raises its fence, so the very transaction that
makes a job wait also marks it as needing a dispatch, whichever process wrote it and whatever happens next.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Text,
    and_,
    case,
    func,
    or_,
    select,
    union_all,
    update,
)

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import COLUMNS, has_id, has_status, is_paused
from litestar_queues.store.jobs.lanes import in_lane
from litestar_queues.store.processes.registry import is_lost
from litestar_queues.times import SECOND

# For this long, a reserved dispatch is taken to be on its way and is left alone.
_UNDER_WAY = 30 * SECOND


class Reserved(NamedTuple):
    """A job whose next dispatch is ours to make."""

    id: int
    number: int
    task_name: str
    queue: str
    options: str | None
    created_at: int
    scheduled_at: int
    now: int


class Made(NamedTuple):
    """What came of a reservation. Without a name, nothing was made and maintenance tries at ``check_at``."""

    id: int
    number: int
    name: str | None
    check_at: int


class Dispatch(NamedTuple):
    """A waiting job's current dispatch, if it has one."""

    id: int
    number: int
    name: str | None
    scheduled_at: int
    now: int


class Sighting(NamedTuple):
    """Why a delivery could not simply take its job."""

    job: JobRow
    now: int
    is_paused: bool
    is_lost: bool
    has_execution: bool


def is_execution(name: str | None) -> bool:
    """Whether a dispatch's name is that of a Cloud Run execution, as opposed to a Cloud Task."""
    return (name or "").split("/")[-2:-1] == ["executions"]


async def reserve(db: Connection, ids: list[int], *, afresh: bool) -> list[Reserved]:
    """Take the next dispatch number of those jobs that are owed a dispatch, or with ``afresh`` of all active ones."""
    return [Reserved(*row) for row in await db.fetch(_reserve.variant(afresh), ids=ids)]


async def record(db: Connection, made: Sequence[Made]) -> None:
    await db.fetch(_record, rows=made)


async def find_doubtful(db: Connection, limit: int) -> list[Dispatch]:
    """Return waiting jobs with no dispatch or an overdue one. Those looked at longest ago come first."""
    return [Dispatch(*row) for row in await db.fetch(_select_doubtful, limit=limit)]


async def find_upcoming(db: Connection, skip: int, limit: int) -> list[Dispatch]:
    """Return the jobs that fall due next."""
    return [Dispatch(*row) for row in await db.fetch(_select_upcoming, skip=skip, limit=limit)]


async def find_owed_holder(db: Connection, key: str) -> list[int]:
    """Return the active job with this key, unless its dispatch is known to have been made."""
    return [job_id for (job_id,) in await db.fetch(_select_owed_holder, key=key)]


async def find_next_in_line(db: Connection, job: JobRow) -> list[int]:
    """Return the due job of the same task and queue that should start first, if there is one."""
    return [job_id for (job_id,) in await db.fetch(_select_next_in_line, task_name=job.task_name, queue=job.queue)]


async def look_at(db: Connection, job_id: int, lease: int) -> Sighting | None:
    for *row, now, paused, lost, name in await db.fetch(_select_sighting, ids=[job_id], lease=lease):
        return Sighting(JobRow(*row), now, bool(paused), bool(lost), is_execution(name))
    return None


def _is_parked(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    return and_(table.c.scheduled_at <= sql.now, is_paused(table))


def _is_doubtful(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    return or_(table.c.dispatch_fence.is_distinct_from(table.c.fence), table.c.dispatch_check_at <= sql.now)


def _waiting(*conditions: ColumnElement[bool], columns: Sequence[Any]) -> FromClause:
    """One branch for each status, so that each reads its own partial index."""
    wanted = as_filter(and_(*conditions))
    return union_all(
        *(select(*columns).where(has_status(each), wanted) for each in ("pending", "scheduled"))
    ).subquery()


_CURRENT_NAME = case((jobs.c.dispatch_fence == jobs.c.fence, jobs.c.dispatch_name)).label("name")
_DISPATCH = (jobs.c.id, jobs.c.dispatch_number, _CURRENT_NAME, jobs.c.scheduled_at)


@old_statement
def _reserve(sql: Dialect, afresh: bool) -> Any:
    job = jobs.alias("job")
    conditions = [in_namespace(job), job.c.finished_at.is_(None)]
    conditions += [or_(job.c.status == constant("running"), ~_is_parked(sql, job))]
    if not afresh:
        conditions += [job.c.status != constant("running"), _is_doubtful(sql, job)]
    chosen = select(job.c.id).where(sql.among(job.c.id, sql.values("ids", BigInteger)), as_filter(and_(*conditions)))
    return (
        update(jobs)
        .where(sql.among(jobs.c.id, chosen.order_by(job.c.id).with_for_update()))
        .values(
            dispatch_number=func.coalesce(jobs.c.dispatch_number, constant(0)) + constant(1),
            dispatch_fence=jobs.c.fence,
            dispatch_name=None,
            dispatch_check_at=sql.now + constant(_UNDER_WAY),
        )
        .returning(jobs.c.id, jobs.c.dispatch_number, *(jobs.c[name] for name in Reserved._fields[2:-1]), sql.now)
    )


@old_statement
def _record(sql: Dialect) -> Any:
    return sql.update_rows(jobs, ("id", "dispatch_number"), ("dispatch_name", "dispatch_check_at"))


@old_statement
def _select_doubtful(sql: Dialect) -> Any:
    found = _waiting(_is_doubtful(sql, jobs), ~_is_parked(sql, jobs), columns=(*_DISPATCH, jobs.c.dispatch_check_at))
    *dispatch, check_at = found.c
    return select(*dispatch, sql.now).order_by(check_at.nulls_first(), found.c.scheduled_at).limit(param("limit"))


@old_statement
def _select_upcoming(sql: Dialect) -> Any:
    upcoming = select(*_DISPATCH, sql.now).where(has_status("scheduled"), jobs.c.scheduled_at > sql.now)
    return upcoming.order_by(jobs.c.scheduled_at).offset(param("skip")).limit(param("limit"))


@old_statement
def _select_owed_holder(sql: Dialect) -> Any:
    holds = and_(in_namespace(jobs), jobs.c.key == param("key", Text), jobs.c.finished_at.is_(None))
    return select(jobs.c.id).where(
        holds, as_filter(and_(_CURRENT_NAME.is_(None), jobs.c.status != constant("running")))
    )


@old_statement
def _select_next_in_line(sql: Dialect) -> Any:
    return in_lane(sql, param("task_name", Text), param("queue", Text)).limit(1)


@old_statement
def _select_sighting(sql: Dialect) -> Any:
    return select(*COLUMNS, sql.now, is_paused(jobs), is_lost(sql), _CURRENT_NAME).where(has_id(sql))
