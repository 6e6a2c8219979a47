"""The statements that make jobs a worker's, each from another place in the order. ``claims`` chooses between them."""

from typing import Any, Unpack

from sqlalchemy import (
    Boolean,
    ColumnElement,
    FromClause,
    Integer,
    Select,
    Text,
    and_,
    case,
    false,
    func,
    not_,
    or_,
    select,
    tuple_,
    update,
)

from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.claiming import lines, long_turns, turns
from litestar_queues.store.claiming.prefetching import is_prefetchable
from litestar_queues.store.claiming.queue_head import pending_in_order
from litestar_queues.store.claiming.requests import WorkerParams, is_among, is_served
from litestar_queues.store.db.statements import Dialect, as_filter, constant, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import CLAIMED, finds_any, has_no_rival, has_status, in_order, packed
from litestar_queues.store.jobs.lanes import due_by_time, in_lane

_PREFETCH = param("prefetch", Boolean)


class How(WorkerParams):
    prefetch: bool
    is_atomic: bool


def _take(sql: Dialect, is_chosen: ColumnElement[bool], prefetch: Any) -> Any:
    # A rate counts starts, so its jobs are claimed only when they can start.
    may_take = or_(not_(prefetch), and_(is_prefetchable(), ~is_among(sql, jobs, "rated")))
    may_take &= or_(param("is_atomic", Boolean), has_no_rival(jobs))
    is_limited = or_(is_among(sql, jobs, "limited"), jobs.c.limit_key == jobs.c.task_name)
    changes = transitions.starting(sql, prefetch) | {"limit_key": case((is_limited, jobs.c.task_name))}
    return update(jobs).where(is_chosen, may_take).values(changes).returning(*packed(sql, CLAIMED))


def _take_some(sql: Dialect, job: FromClause, in_order: Select[Any], count: int) -> Any:
    """Take the first of these jobs that nobody else is changing."""
    first = in_order.with_only_columns(sql.address(job)).limit(count).with_for_update(skip_locked=True)
    return _take(sql, sql.among(sql.address(jobs), first), _PREFETCH)


def _first_served(sql: Dialect, job: FromClause) -> Select[Any]:
    return select(job.c.id).where(has_status("pending", job), is_served(sql, job)).order_by(*turns.in_turns(job))


@statement(JobRow)
def from_start(sql: Dialect, *, count: int, **how: Unpack[How]) -> Any:
    job = jobs.alias("job")
    return _take_some(sql, job, _first_served(sql, job), count)


@statement(JobRow)
def from_scheduled(sql: Dialect, *, count: int, **how: Unpack[How]) -> Any:
    """They are in order by due time alone if no job is pending, and all that are due have one priority and flow."""
    job, most = jobs.alias("job"), constant(transitions.PROMOTED_AT_ONCE)
    seen = due_by_time(sql, jobs).with_only_columns(jobs.c.priority, turns.flow_of(jobs)).limit(most).subquery()
    are_alike = select(and_(func.count() < most, *(func.min(each) == func.max(each) for each in seen.c)))
    has_pending = finds_any(pending_in_order().with_only_columns(jobs.c.id).correlate(None))
    is_in_order = case((has_pending, false()), else_=are_alike.scalar_subquery())
    return _take_some(sql, job, due_by_time(sql, job).where(is_in_order, is_served(sql, job)).order_by(job.c.id), count)


@statement(JobRow)
def newer(sql: Dialect, *, after_id: int, count: int, **how: Unpack[How]) -> Any:
    job = jobs.alias("job")
    new = select(job.c.id).where(job.c.id > after_id, as_filter(has_status("pending", job)), is_served(sql, job))
    return _take_some(sql, job, new.order_by(*turns.in_turns(job)), count)


@statement(JobRow)
def from_bookmark(sql: Dialect, *, priority: int, flow: str, due: int, id: int, count: int, **how: Unpack[How]) -> Any:
    job = jobs.alias("job")
    in_flow = _first_served(sql, job).where(job.c.priority == priority, turns.flow_of(job) == flow)
    return _take_some(sql, job, in_flow.where(tuple_(job.c.scheduled_at, job.c.id) >= tuple_(due, id)), count)


@statement(JobRow)
def from_flows(sql: Dialect, is_past: bool, *, priority: int, flow: str, count: int, **how: Unpack[How]) -> Any:
    """Take from one priority's flows past this one, or up to it."""
    job = jobs.alias("job")
    first = _first_served(sql, job).where(job.c.priority == priority)
    first = first.where(turns.flow_of(job) > flow if is_past else turns.flow_of(job) <= flow)
    return _take_some(sql, job, first, count)


@statement(JobRow)
def from_each_flow(sql: Dialect, *, rows: list[tuple[int, str]], count: int, **how: Unpack[How]) -> Any:
    given, job, found = sql.rows(priority=Integer, flow=Text), jobs.alias("job"), jobs.alias("found")
    # Given an equality on an expression, SQLite sorts the whole flow.
    is_in_flow = and_(job.c.priority == given.c.priority, turns.flow_of(job).between(given.c.flow, given.c.flow))
    first = select(job.c.id).where(has_status("pending", job), is_in_flow).order_by(*turns.in_turns(job)).limit(count)
    each = select(found.c.id).select_from(given.outerjoin(found, sql.among(found.c.id, first.correlate(given))))
    free = jobs.alias("free")
    is_ours = and_(as_filter(has_status("pending", free)), is_served(sql, free))
    unlocked = select(sql.address(free)).where(sql.among(free.c.id, each), is_ours).with_for_update(skip_locked=True)
    return _take(sql, sql.among(sql.address(jobs), unlocked), _PREFETCH)


@statement(JobRow)
def by_ids(sql: Dialect, *, ids: list[int], **how: Unpack[How]) -> Any:
    job = jobs.alias("job")
    still_due = select(job.c.id).where(sql.among(job.c.id, sql.values(ids)), as_filter(has_status("pending", job)))
    return _take(sql, sql.among(jobs.c.id, still_due.with_for_update(skip_locked=True)), _PREFETCH)


@statement(JobRow)
def from_lane(sql: Dialect, *, task: str, queue: str, count: int, **how: Unpack[How]) -> Any:
    job = jobs.alias("job")
    return _take_some(sql, job, in_lane(sql, job, task, queue), count)


@statement(JobRow)
def from_lines(sql: Dialect, *, rows: list[long_turns.Line], count: int, **how: Unpack[How]) -> Any:
    given = sql.rows(key=Text, queue=Text, task_name=Text, priority=Integer)
    job = jobs.alias("job")
    in_line = select(sql.address(job).label("address"), job.c.task_name, job.c.priority).correlate(given)
    in_line = in_line.where(lines.is_in_line(job, given.c.key), sql.pinned(job.c.queue, given.c.queue))
    first = in_line.order_by(job.c.queue, *in_order(job)).limit(count).with_for_update(skip_locked=True).subquery().c
    alike = select(first.address).where(first.task_name == given.c.task_name, first.priority >= given.c.priority)
    return _take(sql, sql.among(sql.address(jobs), sql.gathered(given, jobs, alike)), _PREFETCH)


def _is_due(sql: Dialect, job: FromClause, *statuses: str) -> ColumnElement[bool]:
    is_waiting = or_(*(has_status(each, job) for each in ("pending", "scheduled", *statuses)))
    return and_(is_waiting, job.c.scheduled_at <= sql.now, is_served(sql, job))


@statement(JobRow)
def by_id(sql: Dialect, *, id: int, except_queues: list[str], is_atomic: bool, **worker: Unpack[WorkerParams]) -> Any:
    job = jobs.alias("job")
    is_ours = and_(_is_due(sql, job), job.c.queue.not_in(sql.values(except_queues)))
    # It waits for a lock: a callback often arrives while its own dispatch is being recorded.
    named = select(job.c.id).where(job.c.id == id, as_filter(is_ours)).with_for_update()
    return _take(sql, sql.among(jobs.c.id, named), false())


def _awaited(sql: Dialect, job: FromClause, ids: list[int]) -> Select[Any]:
    return select(job.c.id).where(sql.among(job.c.id, sql.values(ids)), as_filter(_is_due(sql, job, BLOCKED)))


@statement(int)
def find_awaited(sql: Dialect, *, ids: list[int], **worker: Unpack[WorkerParams]) -> Any:
    return _awaited(sql, jobs, ids)


@statement(JobRow)
def one_awaited(sql: Dialect, *, ids: list[int], is_atomic: bool, **worker: Unpack[WorkerParams]) -> Any:
    job = jobs.alias("job")
    first = _awaited(sql, job, ids).order_by(job.c.status == constant(BLOCKED), job.c.id).limit(1)
    return _take(sql, sql.among(jobs.c.id, first.with_for_update(skip_locked=True)), false())
