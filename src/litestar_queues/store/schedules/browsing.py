"""Looking through schedules by several filters at once, and through one schedule's past slots."""

from typing import Any

from sqlalchemy import func, select, true

from litestar_queues.jobs.schedule_reports import Run, ScheduleState
from litestar_queues.jobs.states import shown_status
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, in_namespace, statement
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.schedules import listing
from litestar_queues.store.schedules.schedule_rows import EXISTS
from litestar_queues.times import to_datetime, to_datetime_or_none

_PAGE = 1000


async def find_names(
    db: Connection, *, text: str, prefix: str, task_name: str, state: ScheduleState | None, after: str, limit: int
) -> list[str]:
    """Return up to ``limit`` names past ``after``. ``text`` is part of the name or of the task's, in any case."""
    found: list[str] = []
    text = text.casefold()  # Both databases fold only ASCII in names.
    while len(found) < limit:
        page = await _select_page(db, state, bool(task_name), prefix=prefix, task_name=task_name, after=after)
        names = [name for name, task in page if text in name.casefold() or text in task.casefold()]
        if names and state and state not in listing.STATES_IN_ROW:
            names = [each.name for each in await listing.describe(db, names) if each.state is state]
        found += names
        if len(page) < _PAGE:
            break
        after, _ = page[-1]
    return found[:limit]


async def latest_runs(db: Connection, name: str, limit: int) -> list[Run]:
    """Return a schedule's newest jobs, without their errors."""
    return await _select_runs(db, name=name, limit=limit)


@statement(tuple[str, str])
def _select_page(
    sql: Dialect, state: ScheduleState | None, by_task: bool, *, prefix: str, task_name: str, after: str
) -> Any:
    name, task = schedules.c.name, schedules.c.task_name
    has_prefix = (name >= prefix) & (func.substr(name, 1, func.length(prefix)) == prefix)
    page = select(name, task).where(EXISTS, name > after, has_prefix, task == task_name if by_task else true())
    return page.where(listing.STATES_IN_ROW.get(state, true()) if state else true()).order_by(name).limit(_PAGE)


def _run(job_id: int, status: str, slot: int, started_at: int | None, finished_at: int | None) -> Run:
    times = to_datetime(slot), to_datetime_or_none(started_at), to_datetime_or_none(finished_at)
    return Run(job_id, shown_status(status, is_due=True), *times, None)


@statement(_run)
def _select_runs(sql: Dialect, *, name: str, limit: int) -> Any:
    job = jobs.c
    runs = select(job.id, job.status, func.coalesce(job.scheduled_for, job.created_at), job.started_at, job.finished_at)
    its_own = runs.where(in_namespace(jobs), sql.pinned(job.schedule_name, name))
    return its_own.order_by(job.schedule_name.desc(), job.id.desc()).limit(limit)
