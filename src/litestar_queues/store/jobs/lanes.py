"""Lanes: the jobs of one stored status, task and queue, which lie side by side in an index.

A search hops from each lane to the next and then looks only into those that it wants, so its cost follows the number
of lanes and not the number of jobs. Pending jobs are in the index ``lanes``. The history, which is the index ``filed``,
has the scheduled, blocked and finished ones. Running jobs are few, and are in neither. Suspended workflows
have the index ``suspended``.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, Select, Text, and_, func, select
from sqlalchemy.sql.expression import literal_column

from litestar_queues.jobs.states import BLOCKED, ENDINGS, JobStatus, shown_status
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import UNFILED, jobs
from litestar_queues.store.jobs.job_rows import has_status, in_order

_PENDING_LANE = ("task_name", "queue")


class Lane(NamedTuple):
    status: str
    task_name: str
    queue: str

    @property
    def is_pending(self) -> bool:
        """Whether it is in the index of pending jobs, and not in the history."""
        return self.status == JobStatus.PENDING

    @property
    def shown_status(self) -> JobStatus:
        """What users see of its jobs, apart from the newly due."""
        return shown_status(self.status, is_due=False)

    def fits(self, match: Mapping[str, Any]) -> bool:
        return (self.task_name, self.queue) == (match.get("task_name", self.task_name), match.get("queue", self.queue))


def is_stored_as(status: str) -> ColumnElement[bool]:
    """Matches a stored status, in terms that let the index of its lanes answer."""
    in_history = status not in (JobStatus.PENDING, JobStatus.RUNNING)
    return and_(jobs.c.status == constant(str(status)), _is_indexed(jobs, False) if in_history else in_namespace(jobs))


def is_in_history(table: FromClause = jobs) -> ColumnElement[bool]:
    """Matches the jobs of all namespaces that the index ``filed`` has."""
    return table.c.status.concat(constant("")).bool_op("NOT IN")(literal_column(UNFILED)) & table.c.waiting_for.is_(
        None
    )


def is_newly_due(sql: Dialect, table: FromClause = jobs) -> ColumnElement[bool]:
    """Matches the scheduled jobs that are due, which no worker has made pending yet."""
    return and_(has_status("scheduled", table), table.c.scheduled_at <= sql.now)


def due_by_time(sql: Dialect, table: FromClause) -> Select[Any]:
    """The ids of the newly due jobs, earliest first."""
    return select(table.c.id).where(is_newly_due(sql, table)).order_by(table.c.scheduled_at)


def is_suspended(sql: Dialect) -> ColumnElement[bool]:
    """Matches the workflows that wait, but not those whose time has come."""
    goes_on_waiting = (jobs.c.status == constant("waiting")) | (jobs.c.scheduled_at > sql.now)
    return and_(in_namespace(jobs), jobs.c.waiting_for.is_not(None), as_filter(goes_on_waiting))


def is_shown_as(sql: Dialect, status: str) -> ColumnElement[bool]:
    """``states.shown_status`` as a condition."""
    if status == JobStatus.PENDING:
        return is_stored_as(status) | is_stored_as(BLOCKED) | is_newly_due(sql)
    if status == JobStatus.SCHEDULED:
        return has_status(status) & (jobs.c.scheduled_at > sql.now) & jobs.c.waiting_for.is_(None)
    if status == JobStatus.WAITING:
        return is_suspended(sql)
    return has_status(status) & jobs.c.finished_at.is_not(None) if status in ENDINGS else has_status(status)


async def find_all(db: Connection, *, by_priority: bool = False) -> dict[Lane, int]:
    """Return each lane with the due time of its first job, or the earliest of the first jobs of its priorities."""
    found = await _select_heads(db, True, *_PENDING_LANE, *["priority"] * by_priority)
    found += await _select_heads(db, False, *Lane._fields)
    return dict(sorted(found, key=lambda head: -head[1]))


def given_lanes(sql: Dialect) -> FromClause:
    """The parameter ``rows``, a list of lanes, as a table."""
    return sql.rows(status=Text, task_name=Text, queue=Text)


def last_in_lane(sql: Dialect, lanes: FromClause, pending: bool) -> Select[Any]:
    """The ids in the enclosing query's lane, from its end. In the history that is newest first."""
    job = jobs.c
    order = (job.priority, job.scheduled_at.desc(), job.id.desc()) if pending else (job.id.desc(),)
    is_in_lane = _same(sql, jobs, lanes, _PENDING_LANE if pending else Lane._fields)
    return (
        select(job.id)
        .where(_is_indexed(jobs, pending), *is_in_lane)
        .order_by(job.queue.desc(), *order)
        .correlate(lanes)
    )


def _same(sql: Dialect, table: FromClause, other: FromClause, names: Sequence[str]) -> list[ColumnElement[bool]]:
    return [
        sql.pinned(table.c[name], other.c[name]) if name == "queue" else table.c[name] == other.c[name]
        for name in names
    ]


def _is_indexed(table: FromClause, pending: bool) -> ColumnElement[bool]:
    return has_status("pending", table) if pending else in_namespace(table) & is_in_history(table)


def in_lane(sql: Dialect, job: FromClause, task_name: Any, queue: Any) -> Select[Any]:
    """The ids of one pending lane's jobs, in order."""
    is_in_lane = and_(has_status("pending", job), job.c.task_name == task_name, sql.pinned(job.c.queue, queue))
    return select(job.c.id).where(is_in_lane).order_by(job.c.queue, *in_order(job))


def pending_heads(sql: Dialect, *, by_priority: bool = False) -> Select[Any]:
    return _heads(sql, True, (*_PENDING_LANE, *["priority"] * by_priority))


def pending_tails(sql: Dialect) -> Select[Any]:
    """Cheaper than the heads: until PostgreSQL vacuums, every job that was taken from a lane lies before its head."""
    return _heads(sql, True, _PENDING_LANE, backwards=True)


def blocked_heads(sql: Dialect) -> Select[Any]:
    return _heads(sql, False, _PENDING_LANE, only=BLOCKED)


def sizes(sql: Dialect, status: str) -> Select[Any]:
    """The task, queue, number of jobs and first job's due time of each lane, or of each priority in a pending lane."""
    pending, first = status == JobStatus.PENDING, jobs.alias("first")
    names = (*_PENDING_LANE, *["priority"] * pending)
    number = select(func.count()).where(is_stored_as(status), *_same(sql, jobs, first, names)).correlate(first)
    counted = select(first.c.task_name, first.c.queue, number.scalar_subquery(), first.c.scheduled_at)
    return counted.where(sql.among(first.c.id, _heads(sql, pending, names, only="" if pending else status)))


def _heads(
    sql: Dialect, pending: bool, names: Sequence[str], *, backwards: bool = False, only: str = ""
) -> Select[Any]:
    """The id of the first job in each run of equal ``names`` in the index, found by hopping over what lies between."""
    head, other = jobs.alias("head"), jobs.alias("other")
    job = other.c
    order: list[Any] = [job[name].desc() if backwards else job[name] for name in names]
    if pending and not backwards:
        order = [job.task_name, job.queue, *in_order(other)]

    def first(*conditions: ColumnElement[bool]) -> Any:
        found = select(job.id).where(_is_indexed(other, pending), *conditions).correlate(head)
        if only:
            found = found.where(job.status == constant(only))
        return found.order_by(*order).limit(1).scalar_subquery()

    def is_past(name: str) -> ColumnElement[bool]:
        return job[name] < head.c[name] if backwards or name == "priority" else job[name] > head.c[name]

    hops = [first(*_same(sql, other, head, names[:place]), is_past(name)) for place, name in enumerate(names)]
    heads = select(first().label("id")).cte(f"{only}heads", recursive=True)
    heads = heads.union_all(select(func.coalesce(*reversed(hops))).where(sql.looked_up(head.c.id, heads.c.id)))
    return select(heads.c.id)


@statement(lambda status, task_name, queue, due: (Lane(status, task_name, queue), int(due)))
def _select_heads(sql: Dialect, pending: bool, *names: str) -> Any:
    shown = select(jobs.c.status, jobs.c.task_name, jobs.c.queue, jobs.c.scheduled_at)
    return shown.where(sql.among(jobs.c.id, _heads(sql, pending, names)), as_filter(in_namespace(jobs)))
