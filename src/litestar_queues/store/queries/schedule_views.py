"""Schedules as an operator sees them, each with its latest runs."""

from collections import defaultdict
from heapq import nlargest
from typing import Any

from sqlalchemy import Text, func, null, select

from litestar_queues.encoding.masking import masked
from litestar_queues.jobs.options import OCCURRENCE_PREFIX
from litestar_queues.jobs.schedule_reports import Run, ScheduleView
from litestar_queues.jobs.states import shown_status
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.schedules import listing
from litestar_queues.times import to_datetime, to_datetime_or_none

_LONGEST_ERROR = 300


async def view(db: Connection, names: list[str], runs: int) -> list[ScheduleView]:
    if not names:
        return []
    now = to_datetime(await db.now())
    latest: defaultdict[str, dict[int, Run]] = defaultdict(dict)
    # Occurrences are read apart, or one large backfill would hide them.
    for occurrences in (True, False):
        for name, run in await _select_runs(db, occurrences, True, rows=[(name,) for name in names], limit=runs + 1):
            if run.slot <= now:
                latest[name][run.id] = run
    views = await listing.view(db, names)
    for each in views:
        newest = nlargest(runs, latest[each.info.name].values(), key=lambda run: (run.slot, run.id))
        each.runs.extend(run._replace(error=masked(run.error)[:_LONGEST_ERROR]) if run.error else run for run in newest)
    return views


async def latest_runs(db: Connection, name: str, limit: int) -> list[Run]:
    """Return a schedule's newest jobs, without their errors."""
    return sorted((run for _, run in await _select_runs(db, False, False, rows=[(name,)], limit=limit)), reverse=True)


def _run_of(name: str, job_id: int, status: str, slot: int, *times_and_error: Any) -> tuple[str, Run]:
    started_at, finished_at, error = times_and_error
    times = to_datetime(slot), to_datetime_or_none(started_at), to_datetime_or_none(finished_at)
    return name, Run(job_id, shown_status(status, is_due=True), *times, error)


@statement(_run_of)
def _select_runs(sql: Dialect, occurrences: bool, with_errors: bool, *, rows: list[tuple[str]], limit: int) -> Any:
    given, other = sql.rows(name=Text), jobs.alias("other")
    its_own = select(other.c.id).where(in_namespace(other), sql.pinned(other.c.schedule_name, given.c.name))
    if occurrences:
        its_own = its_own.where(as_filter(other.c.key == constant(OCCURRENCE_PREFIX).concat(given.c.name)))
    newest = its_own.order_by(other.c.schedule_name.desc(), other.c.id.desc()).limit(limit).correlate(given)
    job = jobs.c
    slot, error = func.coalesce(job.scheduled_for, job.created_at), job.error if with_errors else null()
    runs = select(job.schedule_name, job.id, job.status, slot, job.started_at, job.finished_at, error)
    return runs.select_from(given.join(jobs, sql.among(job.id, newest)))
