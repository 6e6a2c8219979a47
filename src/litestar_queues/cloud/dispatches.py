"""What has been asked of Google for each job.

A dispatch stands for the job at one fence. Every change to a job raises its fence, so the very transaction that
queues a job also marks it as needing a dispatch, whichever process wrote it and whatever happens next.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, and_, case, func, null, or_, select, union_all, update

from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.claiming.pauses import is_due_in_pause, is_paused
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import WITHOUT_CONTENT, has_id, has_status
from litestar_queues.store.processes.recovery import is_lost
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
    """A queued job's current dispatch, if it has one."""

    id: int
    number: int
    name: str | None
    scheduled_at: int
    now: int


class Sighting(NamedTuple):
    """Why a callback could not simply take its job."""

    job: JobRow
    now: int
    is_paused: bool
    is_lost: bool
    dispatch_name: str | None


def is_execution(name: str | None) -> bool:
    """Whether a dispatch's name is that of a Cloud Run execution, as opposed to a Cloud Task."""
    return (name or "").split("/")[-2:-1] == ["executions"]


def _is_owed(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    return or_(table.c.dispatch_fence.is_distinct_from(table.c.fence), table.c.dispatch_check_at <= sql.now)


_CURRENT_NAME = case((jobs.c.dispatch_fence == jobs.c.fence, jobs.c.dispatch_name)).label("name")
_DISPATCH = (jobs.c.id, jobs.c.dispatch_number, _CURRENT_NAME, jobs.c.scheduled_at)


def reserving(sql: Dialect, last_number: ColumnElement[int], fence: ColumnElement[int]) -> dict[str, Any]:
    """What a reservation changes."""
    return {
        "dispatch_number": func.coalesce(last_number, constant(0)) + constant(1),
        "dispatch_fence": fence,
        "dispatch_name": null(),
        "dispatch_check_at": sql.now + constant(_UNDER_WAY),
    }


def reserved(sql: Dialect) -> list[Any]:
    """The columns of a ``Reserved``."""
    return [jobs.c.id, jobs.c.dispatch_number, *(jobs.c[name] for name in Reserved._fields[2:-1]), sql.now]


@statement(Reserved)
def reserve(sql: Dialect, afresh: bool, *, ids: list[int]) -> Any:
    """Take the next dispatch number of those jobs that are owed a dispatch, or with ``afresh`` of all active ones."""
    job = jobs.alias("job")
    conditions = [in_namespace(job), job.c.finished_at.is_(None)]
    conditions += [or_(job.c.status == constant("running"), ~is_due_in_pause(sql, job))]
    if not afresh:
        conditions += [
            job.c.status.not_in([constant(each) for each in ("running", "waiting", BLOCKED)]),
            _is_owed(sql, job),
        ]
    chosen = select(job.c.id).where(sql.among(job.c.id, sql.values(ids)), as_filter(and_(*conditions)))
    owed = update(jobs).where(sql.among(jobs.c.id, chosen.order_by(job.c.id).with_for_update()))
    return owed.values(reserving(sql, jobs.c.dispatch_number, jobs.c.fence)).returning(*reserved(sql))


@statement()
def record(sql: Dialect, *, rows: Sequence[Made]) -> Any:
    return sql.update_rows(jobs, ("id", "dispatch_number"), ("dispatch_name", "dispatch_check_at"))


@statement(Dispatch)
def find_overdue(sql: Dialect, *, limit: int) -> Any:
    """Queued jobs with no dispatch or an overdue one. Those looked at longest ago come first."""
    is_overdue = as_filter(and_(_is_owed(sql, jobs), ~is_due_in_pause(sql, jobs)))
    shown = select(*_DISPATCH, jobs.c.dispatch_check_at)
    # One branch for each status, so that each reads its own partial index.
    found = union_all(*(shown.where(has_status(each), is_overdue) for each in ("pending", "scheduled"))).subquery()
    *dispatch, check_at = found.c
    return select(*dispatch, sql.now).order_by(check_at.nulls_first(), found.c.scheduled_at).limit(limit)


@statement(Dispatch)
def find_upcoming(sql: Dialect, *, skip: int, limit: int) -> Any:
    upcoming = select(*_DISPATCH, sql.now).where(has_status("scheduled"), jobs.c.scheduled_at > sql.now)
    return upcoming.order_by(jobs.c.scheduled_at).offset(skip).limit(limit)


@statement(int)
def find_owed_holder(sql: Dialect, *, key: str) -> Any:
    """The active job with this key, unless its dispatch is known to have been made."""
    holds = and_(in_namespace(jobs), jobs.c.key == key, jobs.c.finished_at.is_(None))
    return select(jobs.c.id).where(
        holds, as_filter(and_(_CURRENT_NAME.is_(None), jobs.c.status != constant("running")))
    )


@statement(lambda *row: Sighting(JobRow(*row[:-4]), *row[-4:]))
def look_at(sql: Dialect, *, ids: list[int]) -> Any:
    return select(*WITHOUT_CONTENT, sql.now, is_paused(jobs), is_lost(sql), _CURRENT_NAME).where(has_id(sql))
