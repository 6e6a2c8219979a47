"""The invariant: an enabled schedule has exactly one active job, made from its stored definition."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, FromClause, Text, and_, func, select

from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.options import OCCURRENCE_PREFIX, JobTemplate
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow, NewJob
from litestar_queues.jobs.states import ENDINGS, JobStatus
from litestar_queues.schedules.config import Timetable
from litestar_queues.schedules.spent import first_unspent
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, old_statement, param
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.jobs import enqueue, job_rows, transitions
from litestar_queues.tasks.schedules import ScheduleDefinition

logger = logging.getLogger(__name__)

RETIRED = ""
WITHDRAWN = "The schedule was"
"""How the error of an occurrence begins that its own schedule cancelled."""


class ScheduleRow(msgspec.Struct, gc=False):
    name: str
    task_name: str
    timing: str
    template: str
    payload: str
    fingerprint: str
    declared: bool
    slot: int
    paused: bool = False
    deleted: bool = False
    spent_slot: int | None = None
    last_run: int | None = None
    last_status: str | None = None
    outvoted: int = 0
    failure_streak: int = 0
    overrides: str | None = None
    follows: str | None = None
    displaced: str | None = None
    flips: int | None = None
    flipped_at: int | None = None
    written_at: int | None = None
    spent_early: str | None = None

    @property
    def exists(self) -> bool:
        return not self.deleted and self.fingerprint != RETIRED

    @property
    def enabled(self) -> bool:
        return self.exists and not self.paused

    @property
    def job_template(self) -> JobTemplate:
        return _job_template(self.template, self.timing)

    def is_defined_as(self, definition: ScheduleDefinition | None) -> bool:
        if definition is None or self.fingerprint == RETIRED:
            return definition is None and self.fingerprint == RETIRED
        return self.fingerprint == definition.fingerprint or definition.matches(
            self.timing, self.template, self.payload
        )

    def note_time(self, time: int) -> None:
        self.written_at = max(self.written_at or 0, time)

    def note_ending(self, occurrence: JobRow) -> None:
        self.spent_slot, self.displaced = occurrence.scheduled_for, None
        if occurrence.started_at:
            self.note_time(occurrence.scheduled_for or 0)  # It started, so the clock has shown its slot.
        if occurrence.started_at or occurrence.status == "expired":
            self.last_run, self.last_status = occurrence.started_at or occurrence.scheduled_at, occurrence.status
        if occurrence.status != "cancelled":
            self.failure_streak = 0 if occurrence.status == "completed" else self.failure_streak + 1


FIELDS = ScheduleRow.__struct_fields__
COLUMNS = [schedules.c[name] for name in FIELDS]
_ADVANCING = ("name", "slot", "spent_slot", "last_run", "last_status", "failure_streak", "displaced", "written_at")

EXISTS = and_(in_namespace(schedules), ~schedules.c.deleted, schedules.c.fingerprint != constant(RETIRED))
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
        names = {job.schedule_name for job in jobs if job.is_occurrence and job.schedule_name}
        self._locked = {each.name: each for each in await lock_schedules(self.db, names)}

    async def overrule(self, outcomes: list[Outcome]) -> list[Outcome]:
        def has_no_schedule(job: JobRow) -> bool:
            return job.is_occurrence and job.schedule_name not in self._locked

        return [
            each.turned_into(OutcomeKind.CANCELLED) if has_no_schedule(each.job) and not each.kind.is_ending else each
            for each in outcomes
        ]

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        occurrences = [job for job in jobs if job.is_occurrence and job.schedule_name in self._locked]
        for job in occurrences:
            if job.finished_at:
                self._locked[job.schedule_name].note_ending(job)
        still_active = [job for job in occurrences if not job.finished_at]
        await align(self.db, [self._locked[job.schedule_name] for job in occurrences], still_active, now)


def with_occurrences(sql: Dialect) -> FromClause:
    """Schedules, each beside its active job if it has one."""
    found = jobs.alias("found")
    return schedules.outerjoin(
        jobs, sql.among(jobs.c.id, select(found.c.id).where(is_its_occurrence(found)).correlate(schedules))
    )


def is_its_occurrence(job: FromClause) -> ColumnElement[bool]:
    has_its_key = job.c.key == constant(OCCURRENCE_PREFIX).concat(schedules.c.name)
    return and_(in_namespace(job), has_its_key, job.c.finished_at.is_(None))


async def lock_schedules(db: Connection, names: Iterable[str]) -> list[ScheduleRow]:
    wanted = list(names)
    return [ScheduleRow(*row) for row in await db.fetch(_lock, names=wanted)] if wanted else []


async def save(db: Connection, locked: Sequence[ScheduleRow], now: int) -> list[str]:
    """Store changed schedules, and bring their occurrences into line. Return what stood in the way."""
    if not locked:
        return []
    await _write(db, locked, FIELDS)
    active = await job_rows.get_active(db, [OCCURRENCE_PREFIX + each.name for each in locked], lock=True)
    return await align(db, locked, active, now)


async def align(db: Connection, locked: Sequence[ScheduleRow], active: Iterable[JobRow], now: int) -> list[str]:
    """Cancel, update or create occurrences until each schedule has the one it should. A running one is left alone."""
    occurrences = {job.schedule_name: job for job in active}
    changed: list[JobRow] = []
    new: list[NewJob] = []
    problems: list[str] = []
    for schedule in locked:
        job = occurrences.get(schedule.name)
        schedule.note_time(now)
        try:
            if job and job.status != "running" and _revise(job, schedule, now):
                changed.append(job)
            if schedule.enabled and (job is None or job.finished_at):
                new.append(_next_occurrence(schedule, now))
        except (ConfigurationError, msgspec.DecodeError) as error:
            problems.append(f"The schedule {schedule.name!r} cannot go on here: {error}")
            logger.error("%s", problems[-1])
    await transitions.rewrite(db, changed, now)
    if revised := [(job.id, job.payload) for job in changed if not job.finished_at]:
        await db.fetch(_write_payloads, rows=revised)
    if locked:
        await _write(db, locked, _ADVANCING)
    if new:
        await enqueue.insert_mixed(db, new)
    return problems


async def find_vacant(db: Connection, after: str, limit: int) -> list[str]:
    """Return the names, past ``after``, of enabled schedules that have lost their occurrence."""
    return [name for (name,) in await db.fetch(_select_vacant, after=after, limit=limit)]


async def repair(db: Connection, names: list[str]) -> list[str]:
    return await save(db, await lock_schedules(db, names), await db.now())


def _revise(job: JobRow, schedule: ScheduleRow, now: int) -> bool:
    """Change a waiting occurrence as its schedule demands, and say whether it changed."""
    if job.status in ENDINGS:  # Someone set the status with SQL, and left the rest undone.
        job.finished_at = now
        schedule.note_ending(job)
        return True
    if not schedule.enabled or job.metadata != schedule.job_template.metadata:
        reason = "changed" if schedule.enabled else "paused" if schedule.exists else "removed"
        job.end(JobStatus.CANCELLED, now, f"{WITHDRAWN} {reason}.")
        return True
    if job.retry_count or job.lost_count:
        return False
    before, template = msgspec.structs.astuple(job), schedule.job_template
    job.payload, job.queue, job.priority = schedule.payload, template.queue, template.priority
    job.options, job.result_ttl = template.options, template.result_ttl
    job.expires_at = None if template.expires is None else job.scheduled_at + template.expires
    return msgspec.structs.astuple(job) != before


def _next_occurrence(schedule: ScheduleRow, now: int) -> NewJob:
    grid = Timetable.stored(schedule.timing)
    slot = schedule.slot
    if schedule.spent_slot is not None and schedule.spent_slot >= slot:
        slot = grid.after(schedule.spent_slot)
    schedule.slot = slot = first_unspent(schedule.spent_early, grid.caught_up(slot, now), grid)
    template = schedule.job_template._replace(run_at=grid.due_time(slot))
    return NewJob(template, schedule.payload, OCCURRENCE_PREFIX + schedule.name, schedule.name, slot)


@lru_cache(maxsize=4096)
def _job_template(stored: str, timing: str) -> JobTemplate:
    template = msgspec.json.decode(stored, type=JobTemplate)
    metadata = msgspec.json.decode(template.metadata or "{}") | {"schedule": msgspec.Raw(timing.encode())}
    return template._replace(metadata=msgspec.json.encode(metadata).decode())


async def _write(db: Connection, changed: Sequence[ScheduleRow], fields: tuple[str, ...]) -> None:
    await db.fetch(_update.variant(fields), rows=[[getattr(each, name) for name in fields] for each in changed])


@old_statement
def _lock(sql: Dialect) -> Any:
    named = sql.among(schedules.c.name, sql.values("names", Text))
    return select(*COLUMNS).where(in_namespace(schedules), named).order_by(schedules.c.name).with_for_update()


@old_statement
def _update(sql: Dialect, fields: tuple[str, ...]) -> Any:
    return sql.update_rows(schedules, fields[:1], fields[1:])


@old_statement
def _write_payloads(sql: Dialect) -> Any:
    return sql.update_rows(jobs, ["id"], ["payload"])


@old_statement
def _select_vacant(sql: Dialect) -> Any:
    """One pass over each of two indexes, which is several times quicker than a look-up per schedule."""
    enabled = select(schedules.c.name).where(EXISTS, ~schedules.c.paused, schedules.c.name > param("after", Text))
    name = func.substr(jobs.c.key, constant(len(OCCURRENCE_PREFIX) + 1))
    occupied = select(name).where(IS_OCCURRENCE)
    status = select(jobs.c.status).where(is_its_occurrence(jobs)).scalar_subquery()
    ended_by_hand = enabled.where(schedules.c.slot <= sql.now, status.in_([constant(each.value) for each in ENDINGS]))
    vacant = select(enabled.except_(occupied).subquery()).union(ended_by_hand).subquery()
    return select(vacant.c.name).order_by(vacant.c.name).limit(param("limit"))
