"""The next occurrence. Unless it is paused or finished, a schedule has exactly one active job.

When that job ends, ``Successors`` notes the ending on the schedule and calls ``align`` in the same commit. ``align``
stores the job for the next slot, which ``_next_occurrence`` takes from the schedule's ``Timetable``. A change to a
schedule goes through ``save``, and so through ``align`` too.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, FromClause, and_, func, select

from litestar_queues.jobs.options import OCCURRENCE_PREFIX
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow, NewJob
from litestar_queues.jobs.states import ENDINGS, JobStatus
from litestar_queues.schedules.recurrence import NEVER
from litestar_queues.schedules.stored import stored_timetable
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.jobs import enqueue, job_rows, transitions
from litestar_queues.store.schedules import schedule_rows, slot_jobs
from litestar_queues.store.schedules.schedule_rows import NEEDS_OCCURRENCE, UNREADABLE, ScheduleRow, read_spans

logger = logging.getLogger(__name__)

WITHDRAWN = "The schedule was"
"""How the error of an occurrence begins that its own schedule cancelled."""

ADVANCING = ("slot", "ended_slot", "last_run", "last_status", "failure_streak", "displaced", "written_at", "run_count")
"""The columns of a schedule that the ending of one of its jobs changes."""

# As a range of keys, so that an index finds all active occurrences.
IS_OCCURRENCE = and_(
    in_namespace(jobs),
    jobs.c.key > constant(OCCURRENCE_PREFIX),
    jobs.c.key < constant(OCCURRENCE_PREFIX[:-1] + chr(ord(OCCURRENCE_PREFIX[-1]) + 1)),
    jobs.c.finished_at.is_(None),
)


class Successors(transitions.Follower):
    """Writes a schedule's next occurrence in the commit that ends the one before."""

    _locked: Mapping[str | None, ScheduleRow] = {}

    async def prepare(self, jobs: Sequence[JobRow]) -> None:
        names = {job.schedule_name for job in jobs if job.schedule_name}
        self._locked = {each.name: each for each in await schedule_rows.lock(self.db, names)}

    async def overrule(self, outcomes: list[Outcome]) -> list[Outcome]:
        def has_no_schedule(job: JobRow) -> bool:
            return job.is_occurrence and job.schedule_name not in self._locked

        return [
            each.turned_into(OutcomeKind.CANCELLED) if has_no_schedule(each.job) and not each.kind.is_ending else each
            for each in outcomes
        ]

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        own = [job for job in jobs if job.schedule_name in self._locked]
        extras = sorted((job for job in own if not job.is_occurrence), key=lambda job: job.started_at or 0)
        if noted := {job.schedule_name for job in extras if _note_extra_run(self._locked[job.schedule_name], job)}:
            await schedule_rows.write(self.db, [self._locked[name] for name in noted], ADVANCING)
        occurrences = [job for job in own if job.is_occurrence]
        for job in occurrences:
            if job.finished_at:
                _note_ending(self._locked[job.schedule_name], job)
        still_active = [job for job in occurrences if not job.finished_at]
        await align(self.db, [self._locked[job.schedule_name] for job in occurrences], still_active, now)

    async def bar_retries(self, ended: Sequence[JobRow]) -> set[int]:
        if not (of_slots := [job for job in ended if job.schedule_name and job.scheduled_for]):
            return set()
        now = await self.db.now()
        withdrawn = (job for job in of_slots if job.status == "cancelled" and (job.error or "").startswith(WITHDRAWN))
        still_to_come = {job.id for job in withdrawn if (job.scheduled_for or 0) > now}
        return still_to_come | await slot_jobs.find_repeats(self.db, of_slots)


def with_occurrences(sql: Dialect) -> FromClause:
    """Schedules, each beside its active job if it has one."""
    found = jobs.alias("found")
    return schedules.outerjoin(
        jobs, sql.among(jobs.c.id, select(found.c.id).where(is_its_occurrence(found)).correlate(schedules))
    )


def is_its_occurrence(job: FromClause) -> ColumnElement[bool]:
    has_its_key = job.c.key == constant(OCCURRENCE_PREFIX).concat(schedules.c.name)
    return and_(in_namespace(job), has_its_key, job.c.finished_at.is_(None))


def is_under_way(occurrence: JobRow) -> bool:
    """It runs, or is a workflow that has begun. No change to its schedule touches it."""
    return occurrence.status == "running" or bool(occurrence.root_id)


async def save(db: Connection, locked: Sequence[ScheduleRow], now: int) -> list[str]:
    """Store changed schedules, and bring their occurrences into line. Return what stood in the way."""
    if not locked:
        return []
    await schedule_rows.write(db, locked)
    active = await job_rows.get_occurrences(db, [each.name for each in locked], lock=True)
    return await align(db, locked, active, now)


async def align(db: Connection, locked: Sequence[ScheduleRow], active: Iterable[JobRow], now: int) -> list[str]:
    """Cancel, update or create occurrences until each schedule has the one it should. One under way is left alone."""
    occurrences = {job.schedule_name: job for job in active}
    changed: list[JobRow] = []
    new: list[NewJob] = []
    problems: list[str] = []
    for schedule in locked:
        job = occurrences.get(schedule.name)
        schedule.note_time(now)
        try:
            if job and not is_under_way(job) and _revise(job, schedule, now):
                changed.append(job)
            is_vacant = schedule.needs_occurrence and (job is None or job.finished_at)
            if is_vacant and (following := _next_occurrence(schedule, now)):
                new.append(following)
        except UNREADABLE as error:
            problems.append(f"The schedule {schedule.name!r} cannot go on here: {error}")
            logger.error("%s", problems[-1])
    await transitions.rewrite(db, changed, now)
    if revised := [(job.id, job.payload) for job in changed if not job.finished_at]:
        await _write_payloads(db, rows=revised)
    await schedule_rows.write(db, locked, ADVANCING)
    if new:
        await enqueue.insert_mixed(db, new)
    return problems


def successor_of(ended: JobRow, schedule: ScheduleRow, now: int) -> NewJob | None:
    """What ``Successors`` makes of one ending, for a caller that stores the job and ``ADVANCING`` itself."""
    _note_ending(schedule, ended)
    schedule.note_time(now)
    return _next_occurrence(schedule, now) if schedule.needs_occurrence else None


async def leave_out_of_count(db: Connection, new: Mapping[str, ScheduleRow]) -> None:
    """A deleted schedule's job may still run under a new one's name. Its ending brings the count up to 0."""
    if counted := [name for name, each in new.items() if each.run_count == 0]:
        for job in await job_rows.get_occurrences(db, counted):
            new[job.schedule_name or ""].run_count = -1


async def repair(db: Connection, names: list[str]) -> list[str]:
    return await save(db, await schedule_rows.lock(db, names), await db.now())


def _revise(job: JobRow, schedule: ScheduleRow, now: int) -> bool:
    """Change a waiting occurrence as its schedule demands, and say whether it changed."""
    if job.status in ENDINGS:  # Someone set the status with SQL, and left the rest undone.
        job.finished_at = now
        _note_ending(schedule, job)
        return True
    if job.scheduled_for == NEVER:  # It was to skip its missed slots, and none follows them.
        job.scheduled_for = min(schedule.slot, job.scheduled_at)
        job.end(JobStatus.CANCELLED, now, f"{WITHDRAWN} at its end, and its last slots were missed.")
        if job.metadata == schedule.job_template.metadata:
            schedule.slot = NEVER
        return True
    if not schedule.enabled or job.metadata != schedule.job_template.metadata:
        reason = "changed" if schedule.enabled else "paused" if schedule.exists else "removed"
        job.end(JobStatus.CANCELLED, now, f"{WITHDRAWN} {reason}.")
        if job.started_at and (not schedule.enabled or schedule.slot > (job.scheduled_for or 0)):
            _count_run(schedule)  # It was waiting for a retry, and nothing will run its slot again.
        return True
    if job.retry_count or job.lost_count:
        return False
    before, template = msgspec.structs.astuple(job), schedule.job_template
    job.payload, job.queue, job.priority = schedule.payload, template.queue, template.priority
    job.options, job.result_ttl = template.options, template.result_ttl
    job.expires_at = None if template.expires is None else job.scheduled_at + template.expires
    return msgspec.structs.astuple(job) != before


def _next_occurrence(schedule: ScheduleRow, now: int) -> NewJob | None:
    """Move a schedule to its next slot and return the job for that, or finish it. Missed slots go by ``catch_up``."""
    timetable = stored_timetable(schedule.timing)
    slot, schedule.run_count = schedule.slot, schedule.runs_made
    if schedule.ended_slot is not None and schedule.ended_slot >= slot:
        slot = timetable.after(schedule.ended_slot)
    if timetable.max_runs and (schedule.run_count or 0) >= timetable.max_runs:
        slot = NEVER
    schedule.slot = slot = timetable.first_not_run(timetable.caught_up(slot, now), read_spans(schedule.ran_early))
    if slot == NEVER:
        return None
    template = schedule.job_template._replace(run_at=timetable.due_time(slot))
    return NewJob(template, schedule.payload, OCCURRENCE_PREFIX + schedule.name, schedule.name, slot)


def _note_ending(schedule: ScheduleRow, occurrence: JobRow) -> None:
    schedule.ended_slot, schedule.displaced = occurrence.scheduled_for, None
    if occurrence.started_at:
        _count_run(schedule)
        schedule.note_time(occurrence.scheduled_for or 0)  # It started, so the clock has shown its slot.
    if occurrence.started_at or occurrence.status == "expired":
        schedule.last_run, schedule.last_status = occurrence.started_at or occurrence.scheduled_at, occurrence.status
    if occurrence.status != "cancelled":
        schedule.failure_streak = 0 if occurrence.status == "completed" else schedule.failure_streak + 1


def _note_extra_run(schedule: ScheduleRow, job: JobRow) -> bool:
    """A run or a retry by hand is the last run too, but one for an older slot is not. Say whether it counted."""
    is_past = job.scheduled_for is not None and job.scheduled_for != schedule.ended_slot
    if is_past or job.status not in ("completed", "failed"):
        return False
    schedule.last_run, schedule.last_status = job.started_at or job.finished_at, job.status
    schedule.failure_streak = 0 if job.status == "completed" else schedule.failure_streak + 1
    return True


def _count_run(schedule: ScheduleRow) -> None:
    if schedule.run_count is not None:
        schedule.run_count += 1


@statement()
def _write_payloads(sql: Dialect, *, rows: list[tuple[int, str]]) -> Any:
    return sql.update_rows(jobs, ["id"], ["payload"])


@statement(str)
def find_vacant(sql: Dialect, *, after: str, limit: int) -> Any:
    """The names, past ``after``, of enabled schedules that have lost their occurrence."""
    # For 10,000 schedules on PostgreSQL, a pass over each of two indexes takes 17 ms, and a look-up for each takes 25.
    enabled = select(schedules.c.name).where(NEEDS_OCCURRENCE, schedules.c.name > after)
    name = func.substr(jobs.c.key, constant(len(OCCURRENCE_PREFIX) + 1))
    occupied = select(name).where(IS_OCCURRENCE)
    status = select(jobs.c.status).where(is_its_occurrence(jobs)).scalar_subquery()
    ended_by_hand = enabled.where(schedules.c.slot <= sql.now, status.in_([constant(each.value) for each in ENDINGS]))
    vacant = select(enabled.except_(occupied).subquery()).union(ended_by_hand).subquery()
    return select(vacant.c.name).order_by(vacant.c.name).limit(limit)
