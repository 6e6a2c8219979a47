"""Stored schedules as users read them, each with the one word for its state."""

from datetime import timedelta
from typing import Any, NamedTuple, Self

from sqlalchemy import func, select, true

from litestar_queues import validation
from litestar_queues.jobs.schedule_reports import OVERDUE_AFTER, ScheduleInfo, ScheduleState, ScheduleView
from litestar_queues.jobs.states import JobStatus
from litestar_queues.schedules.stored import outline, stored_config
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.jobs.limit_waits import find_full, status_under_limit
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

_STATES_IN_ROW = {
    ScheduleState.FINISHED: IS_FINISHED,
    ScheduleState.PAUSED: schedules.c.paused & ~IS_FINISHED,
    ScheduleState.FAILING: (schedules.c.failure_streak > constant(0)) & ~IS_FINISHED,
}
"""What the row alone can tell. The other states depend on the workers, the job, or the process that asks."""

_PAGE = 1000


class Search(NamedTuple):
    """What is empty matches all. ``text`` is part of the schedule's name or of its task's, in any letter case."""

    text: str
    prefix: str
    task: str
    state: ScheduleState | None
    after: str

    @classmethod
    def checked(
        cls, *, text: str = "", prefix: str | None, task: str | None, state: str | None, after: str | None
    ) -> Self:
        return cls(
            validation.name(text, "The search text") if text else "",
            validation.name(prefix, "prefix") if prefix else "",
            "" if task is None else validation.name(task, "task"),
            None if state is None else ScheduleState(validation.choice(state, "state", map(str, ScheduleState))),
            validation.name(after, "after") if after else "",
        )


class _Found(NamedTuple):
    schedule: ScheduleRow
    job_id: int | None
    due: int | None
    job_status: str | None
    now: int


async def describe(db: Connection, names: list[str]) -> list[ScheduleInfo]:
    """Return the schedules of these names, in order of name."""
    return [each.info for each in await view(db, names)]


async def view(db: Connection, names: list[str]) -> list[ScheduleView]:
    """Return the same, each with its active occurrence and no runs."""
    found = await _select_named(db, names=names, full=[])
    # Most occurrences are not due, and then no limit is looked at.
    if any(each.job_status == JobStatus.PENDING for each in found) and (full := await find_full(db)):
        found = await _select_named(db, names=names, full=full)
    known = {name for _, tasks in await registry.live_workers(db) for name in tasks} if found else set()
    known.update(db.scope.tasks_on_call)
    return [ScheduleView(_info(each, known), [], each.job_id, each.job_status == JobStatus.RUNNING) for each in found]


async def find(db: Connection, wanted: Search, limit: int) -> list[ScheduleInfo]:
    """Return up to ``limit`` schedules in order of name."""
    return await describe(db, await find_names(db, wanted, limit, is_exact=True))


async def find_names(db: Connection, wanted: Search, limit: int, *, is_exact: bool = False) -> list[str]:
    """Unless it ``is_exact``, a search for failing schedules also finds those whose state is, say, paused."""
    found: list[str] = []
    state, after, text = wanted.state, wanted.after, wanted.text.casefold()  # Both databases fold only ASCII.
    while len(found) < limit:
        page = await _select_page(db, state, bool(wanted.task), prefix=wanted.prefix, task=wanted.task, after=after)
        names = [name for name, task in page if text in name.casefold() or text in task.casefold()]
        if names and state and (is_exact or state not in _STATES_IN_ROW):
            names = [each.name for each in await describe(db, names) if each.state is state]
        found += names
        if len(page) < _PAGE:
            break
        after, _ = page[-1]
    return found[:limit]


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
        run_count=schedule.runs_made,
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


def _found(job_id: int | None, due: int | None, job_status: str | None, now: int, *columns: Any) -> _Found:
    return _Found(ScheduleRow(*columns), job_id, due, job_status, now)


@statement(_found)
def _select_named(sql: Dialect, *, names: list[str], full: list[str]) -> Any:
    found = select(jobs.c.id, jobs.c.scheduled_at, status_under_limit(sql), sql.now, *COLUMNS)
    return found.select_from(with_occurrences(sql)).where(EXISTS, is_named(sql, names)).order_by(schedules.c.name)


@statement(tuple[str, str])
def _select_page(
    sql: Dialect, state: ScheduleState | None, by_task: bool, *, prefix: str, task: str, after: str
) -> Any:
    name, its_task = schedules.c.name, schedules.c.task_name
    has_prefix = (name >= prefix) & (func.substr(name, 1, func.length(prefix)) == prefix)
    page = select(name, its_task).where(EXISTS, name > after, has_prefix, its_task == task if by_task else true())
    return page.where(_STATES_IN_ROW.get(state, true()) if state else true()).order_by(name).limit(_PAGE)
