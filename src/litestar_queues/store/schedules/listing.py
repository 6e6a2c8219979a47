"""Stored schedules as users read them, each with the one word for its state."""

from datetime import timedelta
from typing import Any, NamedTuple

from sqlalchemy import Select, func, select, true

from litestar_queues.jobs.schedule_reports import OVERDUE_AFTER, ScheduleInfo, ScheduleState
from litestar_queues.jobs.states import JobStatus
from litestar_queues.schedules.stored import outline, stored_config
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.processes import registry
from litestar_queues.store.schedules.occurrences import with_occurrences
from litestar_queues.store.schedules.schedule_rows import (
    COLUMNS,
    EXISTS,
    IS_FINISHED,
    UNREADABLE,
    ScheduleRow,
    is_named,
)
from litestar_queues.times import micros, to_datetime, to_datetime_or_none

STATES_IN_ROW = {
    ScheduleState.FINISHED: IS_FINISHED,
    ScheduleState.PAUSED: schedules.c.paused & ~IS_FINISHED,
    ScheduleState.FAILING: (schedules.c.failure_streak > constant(0)) & ~IS_FINISHED,
}
"""What the row alone can tell. The other states depend on the workers, the job, or the process that asks."""

_PAGE = 1000


class _Found(NamedTuple):
    schedule: ScheduleRow
    due: int | None
    job_status: str | None
    now: int


async def describe(db: Connection, names: list[str]) -> list[ScheduleInfo]:
    """Return the schedules of these names, in order of name."""
    return await _infos(db, await _select_named(db, names=names))


async def find(
    db: Connection, *, prefix: str, task_name: str | None, state: ScheduleState | None, after: str, limit: int
) -> list[ScheduleInfo]:
    """Return up to ``limit`` schedules in order of name, past ``after``."""
    matching: list[ScheduleInfo] = []
    size = _PAGE if state else limit
    while len(matching) < limit:
        page = await _select_page(
            db, state, task_name is not None, prefix=prefix, task_name=task_name, after=after, limit=size
        )
        matching += [each for each in await _infos(db, page) if state in (None, each.state)]
        if len(page) < size:
            break
        after = page[-1].schedule.name
    return matching[:limit]


async def _infos(db: Connection, found: list[_Found]) -> list[ScheduleInfo]:
    known = {name for _, tasks in await registry.live_workers(db) for name in tasks} if found else set()
    known.update(db.scope.tasks_on_call)
    return [_info(each, known) for each in found]


def _info(found: _Found, known_tasks: set[str]) -> ScheduleInfo:
    schedule, config, problem, queue = found.schedule, None, None, ""
    try:
        queue = schedule.job_template.queue
        config = stored_config(schedule.timing)
    except UNREADABLE as error:
        problem = str(error)
    timing, is_orphaned = outline(schedule.timing), schedule.task_name not in known_tasks
    return ScheduleInfo(
        name=schedule.name,
        task_name=schedule.task_name,
        state=_state(found, is_readable=config is not None, is_orphaned=is_orphaned),
        cron=timing.cron,
        interval=timedelta(seconds=timing.interval) if timing.interval else None,
        rrule=timing.rrule,
        timezone=timing.timezone,
        queue=queue,
        enabled=schedule.enabled,
        declared=bool(schedule.declared),
        last_run=to_datetime_or_none(schedule.last_run),
        last_status=JobStatus(schedule.last_status) if schedule.last_status else None,
        next_run=to_datetime_or_none(found.due) if schedule.needs_occurrence else None,
        slot=to_datetime(schedule.known_slot),
        run_count=schedule.run_count,
        orphaned=is_orphaned,
        config=config,
        problem=problem,
    )


def _state(found: _Found, *, is_readable: bool, is_orphaned: bool) -> ScheduleState:
    schedule = found.schedule
    if schedule.is_finished:
        return ScheduleState.FINISHED
    if schedule.paused:
        return ScheduleState.PAUSED
    if not is_readable:
        return ScheduleState.UNREADABLE
    if is_orphaned:
        return ScheduleState.ORPHANED
    is_late = found.now - (found.due or schedule.slot) > micros(OVERDUE_AFTER)
    if is_late and found.job_status in (None, JobStatus.PENDING, JobStatus.SCHEDULED):
        return ScheduleState.OVERDUE
    return ScheduleState.FAILING if schedule.failure_streak else ScheduleState.ACTIVE


def _found(due: int | None, job_status: str | None, now: int, *columns: Any) -> _Found:
    return _Found(ScheduleRow(*columns), due, job_status, now)


def _all(sql: Dialect) -> Select[Any]:
    found = select(jobs.c.scheduled_at, jobs.c.status, sql.now, *COLUMNS).select_from(with_occurrences(sql))
    return found.where(EXISTS).order_by(schedules.c.name)


@statement(_found)
def _select_named(sql: Dialect, *, names: list[str]) -> Any:
    return _all(sql).where(is_named(sql, names))


@statement(_found)
def _select_page(
    sql: Dialect,
    state: ScheduleState | None,
    by_task: bool,
    *,
    prefix: str,
    task_name: str | None,
    after: str,
    limit: int,
) -> Any:
    name = schedules.c.name
    page = _all(sql).where(name > after, name >= prefix, func.substr(name, 1, func.length(prefix)) == prefix)
    page = page.where(schedules.c.task_name == task_name) if by_task else page
    return page.where(STATES_IN_ROW[state] if state in STATES_IN_ROW else true()).limit(limit)
