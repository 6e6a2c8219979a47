"""Runs of a schedule beside its occurrence: a trigger, and a backfill of past slots.

Both hold the schedule's lock. Every ending of one of its jobs takes that too, so what they read stays true.
"""

from datetime import datetime
from typing import Any

from sqlalchemy import select

from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.rows import JobRow, NewJob
from litestar_queues.jobs.states import JobStatus
from litestar_queues.schedules.stored import stored_timetable
from litestar_queues.schedules.wall_clock import bound
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import enqueue, job_rows
from litestar_queues.store.jobs.keys import Answer, KeyedJob, insert_keyed
from litestar_queues.store.schedules import completed_slots, missed_slots, schedule_rows
from litestar_queues.store.schedules.catalog import require
from litestar_queues.store.schedules.schedule_rows import ScheduleRow
from litestar_queues.store.schedules.slot_jobs import BACKFILL_PREFIX, select_for_slots
from litestar_queues.times import to_datetime

MAX_BACKFILL = 10_000


async def trigger(db: Connection, name: str, request: str | None = None) -> list[tuple[JobRow, int]]:
    """Store an extra run and return it, unless this request has made one."""
    schedule, key = await require(db, name), request and f"trigger:{name}:{request}"
    if key and any(await _select_is_used(db, key=key)):
        return []
    ids, _ = await enqueue.insert_mixed(db, [NewJob(schedule.job_template, schedule.payload, key, name)])
    return await job_rows.get_jobs(db, ids)


def backfill_span(start: datetime, end: datetime) -> tuple[int, int]:
    first, last = bound(start, "start"), bound(end, "end")
    if last < first:
        raise ConfigurationError(f"A backfill's end ({end}) must not be before its start ({start}).")
    return first, last


async def backfill(
    db: Connection, name: str, start: int, end: int, *, rerun: bool, asked_at: int
) -> list[Answer | None]:
    """Return a job for each past slot from ``start`` to ``end``, or ``None`` where its completed job was removed.

    A slot keeps a job that is active, or that has completed unless ``rerun`` is set. It also keeps one that was made
    from ``asked_at`` on, however that ended, so that a form which is sent twice acts once.
    """
    schedule, now = await require(db, name), await db.now()
    slots = _past_slots(schedule, start, min(end, now), now)
    await job_rows.get_occurrences(db, [name], lock=True)  # A claim could move it meanwhile.
    answers = {
        job.scheduled_for: Answer(job, now, created=False)
        for job in await select_for_slots(db, name=name, task_name=schedule.task_name, start=start, end=end)
        if not job.finished_at or job.created_at >= asked_at or (job.status == JobStatus.COMPLETED and not rerun)
        if not missed_slots.will_move(job, now)
    }
    gaps = [slot for slot in slots if slot not in answers]
    if not rerun:  # Retention does not take the lock. This is read after the jobs, so one of the two has each slot.
        gaps = await _never_completed(db, schedule, gaps)
    # It means to pass over these, but a change of its definition could make it owe them again.
    if schedule.enabled and (overtaken := [slot for slot in gaps if slot >= schedule.slot]):
        schedule.note_ran_early(overtaken, stored_timetable(schedule.timing), schedule.slot)
        await schedule_rows.write(db, [schedule])
    template, payload = schedule.job_template, schedule.payload
    new = [NewJob(template, payload, f"{BACKFILL_PREFIX}{name}:{slot}", name, slot) for slot in gaps]
    answers |= {each.job.scheduled_for: each for each in await insert_keyed(db, list(map(KeyedJob, new)))}
    return list(map(answers.get, slots))


async def _never_completed(db: Connection, schedule: ScheduleRow, slots: list[int]) -> list[int]:
    known = await completed_slots.read(db, schedule.name, schedule.task_name)
    gaps = sorted(set(slots) - known.among(slots))
    if unknown := [to_datetime(slot).isoformat() for slot in gaps if known.has_forgotten(slot)]:
        raise ConfigurationError(
            f"{schedule.name!r} no longer knows which of its slots from {unknown[0]} to {unknown[-1]} have completed. "
            "Leave those out, or run them all with rerun=True (--rerun, or the box in the dashboard)."
        )
    return gaps


def _past_slots(schedule: ScheduleRow, start: int, end: int, now: int) -> list[int]:
    timetable, slots = stored_timetable(schedule.timing), list[int]()
    if schedule.enabled:  # Later slots belong to the schedule itself, which would run them again.
        passes_over = schedule.slot <= now and timetable.catch_up != "all"
        end = min(end, (timetable.newest_due(schedule.slot, now) if passes_over else schedule.slot) - 1)
    slot = timetable.first_from(start, schedule.known_slot)
    while slot <= end:
        if len(slots) == MAX_BACKFILL:
            raise ConfigurationError(
                f"That backfill of {schedule.name!r} has more than {MAX_BACKFILL:,} runs. "
                f"End it before {to_datetime(slot).isoformat()} and do the rest in another."
            )
        slots.append(slot)
        slot = timetable.after(slot)
    return slots


@statement(bool)
def _select_is_used(sql: Dialect, *, key: str) -> Any:
    keyed, ended = select(jobs.c.id).where(in_namespace(jobs), job_rows.key_of(jobs) == key), jobs.c.finished_at
    return select(keyed.where(job_rows.holds_key(jobs)).exists() | keyed.where(ended.is_not(None)).exists())
