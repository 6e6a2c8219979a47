"""What a health check reads. Nothing here looks at more than a few thousand jobs, however many there are."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Subquery, and_, func, or_, select, union_all

from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.lanes import blocked_heads, is_newly_due, pending_heads
from litestar_queues.store.jobs.limit_waits import status_under_limit
from litestar_queues.store.processes.recovery import is_lost
from litestar_queues.store.queries.rollups import total
from litestar_queues.store.schedules.occurrences import with_occurrences
from litestar_queues.store.schedules.schedule_rows import NEEDS_OCCURRENCE

_SAMPLE = 1000
# Retired ones too, since two versions may disagree on whether there is a schedule at all.
_DECLARED = and_(in_namespace(schedules), schedules.c.declared)


class ScheduleGroup(NamedTuple):
    """Schedules with one problem. ``name`` is the first one's. Each statement says what ``figure`` means."""

    shared: str
    size: int
    name: str
    figure: int


def sample(*sources: Any) -> Subquery:
    """The first rows of each source."""
    return union_all(*(select(each.limit(_SAMPLE).subquery()) for each in sources)).subquery()


def due_jobs(sql: Dialect, *columns: Any) -> Subquery:
    """A sample of the jobs that are due: the first of each pending or blocked lane, the newly due, and the lost."""
    some = select(*columns)
    heads = (some.where(sql.among(jobs.c.id, each(sql).limit(_SAMPLE))) for each in (pending_heads, blocked_heads))
    return sample(*heads, some.where(is_newly_due(sql)).order_by(jobs.c.scheduled_at), some.where(is_lost(sql)))


@statement(tuple[str, str])
def find_work(sql: Dialect) -> Any:
    """The pairs of task and queue that need a worker, oldest first. A blocked job needs one too, in its turn."""
    task_name, queue, due = due_jobs(sql, jobs.c.task_name, jobs.c.queue, jobs.c.scheduled_at).c
    return select(task_name, queue).group_by(task_name, queue).order_by(func.min(due))


@statement(tuple[str, str, int])
def find_backlogs(sql: Dialect, *, before: int) -> Any:
    """The queue, task and due time of each lane whose first job has long waited only for a worker, oldest first."""
    job = jobs.c
    some = select(job.queue, job.task_name, job.scheduled_at, job.limit_key, job.schedule_name)
    heads = some.where(sql.among(job.id, pending_heads(sql, by_priority=True).limit(_SAMPLE)))
    due = sample(heads, some.where(is_newly_due(sql)).order_by(job.scheduled_at)).c
    late = select(due.queue, due.task_name, func.min(due.scheduled_at)).where(due.scheduled_at <= before)
    late = late.where(due.limit_key.is_(None), due.schedule_name.is_(None))
    return late.group_by(due.queue, due.task_name).order_by(func.min(due.scheduled_at))


@statement(int)
def find_a_failure(sql: Dialect, *, since: int) -> Any:
    failed = select(jobs.c.id).where(has_status("failed"), jobs.c.finished_at >= since)
    return failed.order_by(jobs.c.finished_at).limit(1)


def _grouped_by(shared: Any, figure: Any, *conditions: ColumnElement[bool]) -> Any:
    found = select(shared, func.count(), func.min(schedules.c.name), figure)
    return found.where(NEEDS_OCCURRENCE, *conditions).group_by(shared)


@statement(ScheduleGroup)
def find_timings(sql: Dialect) -> Any:
    return _grouped_by(schedules.c.timing, constant(0))


@statement(ScheduleGroup)
def find_orphaned(sql: Dialect, *, known_tasks: list[str]) -> Any:
    return _grouped_by(schedules.c.task_name, constant(0), schedules.c.task_name.not_in(sql.values(known_tasks)))


@statement(ScheduleGroup)
def find_failing(sql: Dialect, *, streak: int) -> Any:
    """By task, with the sum of their failures in a row."""
    return _grouped_by(schedules.c.task_name, total(schedules.c.failure_streak), schedules.c.failure_streak >= streak)


@statement(tuple[str, int])
def find_flipping(sql: Dialect, *, flips: int, since: int, limit: int) -> Any:
    """The declared schedules that have lately gone back and forth between definitions, and how often."""
    is_flipping = and_(_DECLARED, schedules.c.flips >= flips, schedules.c.flipped_at > since)
    # In no order: matches are rare, and a plain scan is far quicker than one through the key.
    return select(schedules.c.name, schedules.c.flips).where(is_flipping).limit(limit)


@statement(str)
def find_declared(sql: Dialect, *, names: list[str], limit: int) -> Any:
    return select(schedules.c.name).where(_DECLARED, sql.among(schedules.c.name, sql.values(names))).limit(limit)


@statement(ScheduleGroup)
def find_overdue(
    sql: Dialect, *, before: int, tasks: list[str], except_queues: list[str], except_timings: list[str], full: list[str]
) -> Any:
    """By queue, with the earliest due time. The queue is empty for those that have lost their occurrence."""
    excused = [constant(each) for each in ("running", "waiting", BLOCKED)]
    should_start = or_(status_under_limit(sql).not_in(excused), is_lost(sql))
    is_late = and_(jobs.c.scheduled_at <= before, jobs.c.queue.not_in(sql.values(except_queues)))
    return _grouped_by(
        func.coalesce(jobs.c.queue, constant("")),
        func.min(func.coalesce(jobs.c.scheduled_at, schedules.c.slot)),
        schedules.c.slot <= before,
        schedules.c.timing.not_in(sql.values(except_timings)),
        as_filter(schedules.c.task_name.in_(sql.values(tasks))),
        or_(jobs.c.id.is_(None), and_(or_(is_late, jobs.c.unfit_count > constant(0)), should_start)),
    ).select_from(with_occurrences(sql))
