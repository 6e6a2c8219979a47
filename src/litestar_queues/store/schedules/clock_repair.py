"""Bringing schedules back to their slots after the clock was ahead and has been put right.

A schedule notes the latest time at which it was written. Only a clock that has gone back leaves that in the future, so
a far first run or a long wait for a retry is never taken for one.
"""

import logging
from collections import defaultdict
from contextlib import suppress
from typing import Any

from sqlalchemy import and_, or_, select

from litestar_queues.jobs.options import OCCURRENCE_PREFIX
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.schedules.stored import stored_timetable
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.clock_repair import TOLERANCE
from litestar_queues.store.schedules import occurrences, schedule_rows
from litestar_queues.store.schedules.occurrences import WITHDRAWN
from litestar_queues.store.schedules.schedule_rows import UNREADABLE, ScheduleRow

logger = logging.getLogger(__name__)


async def rewind(db: Connection, names: list[str]) -> int:
    """Move schedules back to their next real slot, and return how many. One that is running waits for its ending."""
    locked, now = await schedule_rows.lock(db, names), await db.now()
    active = {job.schedule_name: job for job in await job_rows.get_occurrences(db, names, lock=True)}
    ran_early = defaultdict(list)
    for name, slot in await _select_ran_early(db, names=names):
        ran_early[name].append(slot)
    rewound, changed = [], []
    for schedule in locked:
        job, ahead_by = active.get(schedule.name), max(schedule.written_at or 0, schedule.last_run or 0) - now
        if ahead_by <= TOLERANCE or (job and job.status == "running"):
            continue
        if job and (job.retry_count or job.lost_count):
            # It keeps its slot and the length of its wait. If that slot is still to come, its ending brings us back.
            job.scheduled_at = max(now, job.scheduled_at - ahead_by)
            changed.append(job)
        else:
            with suppress(*UNREADABLE):  # Saving reports a schedule that cannot be read.
                if _move_back(schedule, job, ran_early[schedule.name], now) and job:
                    job.end(JobStatus.CANCELLED, now, f"{WITHDRAWN} ahead of the clock.")
                    changed.append(job)
        schedule.written_at, schedule.last_run = now, schedule.last_run and min(schedule.last_run, now)
        rewound.append(schedule)
    await transitions.rewrite(db, changed, now)
    await occurrences.save(db, rewound, now)
    if rewound:
        logger.warning("The clock has gone back. Schedules that were ahead of it and now follow it: %d.", len(rewound))
    return len(rewound)


def _move_back(schedule: ScheduleRow, job: JobRow | None, ran_early: list[int], now: int) -> bool:
    timetable, has_run = stored_timetable(schedule.timing), schedule.ended_slot is not None
    if has_run and timetable.catch_up == "all":
        return False  # Every slot before its own has run.
    if schedule.ended_slot and schedule.last_status != "expired":
        ran_early = [*ran_early, schedule.ended_slot]  # Retention may have removed the job.
    schedule.note_ran_early(ran_early, timetable, min(now + 1, schedule.slot))
    slot = timetable.first_from(now + 1, schedule.known_slot) if has_run else timetable.first(now)
    if slot >= ((job and job.scheduled_for) or schedule.slot):
        return False
    schedule.slot, schedule.ended_slot, schedule.displaced = slot, None, None
    return True


@statement(str)
def find_ahead(sql: Dialect, *, limit: int) -> Any:
    """The names of schedules that were written at a time which has not come yet."""
    soon = sql.now + constant(TOLERANCE)
    is_ahead = or_(schedules.c.written_at > soon, schedules.c.last_run > soon)
    return select(schedules.c.name).where(in_namespace(schedules), is_ahead).limit(limit)


@statement(tuple[str, int])
def _select_ran_early(sql: Dialect, *, names: list[str]) -> Any:
    """The slots still to come whose occurrences have run, or were cancelled on request."""
    job = jobs.c
    was_skipped = and_(job.status == constant("cancelled"), ~job.error.startswith(constant(WITHDRAWN)))
    is_done = and_(job.finished_at.is_not(None), or_(job.started_at.is_not(None), was_skipped))
    is_occurrence = job.key == constant(OCCURRENCE_PREFIX).concat(job.schedule_name)
    return select(job.schedule_name, job.scheduled_for).where(
        in_namespace(jobs),
        sql.among(job.schedule_name, sql.values(names)),
        as_filter(and_(is_occurrence, is_done, job.scheduled_for > sql.now)),
    )
