"""What becomes of an occurrence that is still waiting when its schedule's next slot is due.

It moves to the newest slot that is due. With ``catch_up="skip"`` it runs as that slot only if its queue was being
served then: waiting one's turn is not missing a slot, but an outage or a paused queue is.
"""

from typing import Any

import msgspec
from sqlalchemy import and_, func, or_, select

from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.schedules.recurrence import NEVER
from litestar_queues.schedules.stored import stored_timetable, timing_in
from litestar_queues.schedules.timetable import Timetable
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, statement
from litestar_queues.store.db.tables import jobs, processes, schedules
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import COLUMNS, has_status
from litestar_queues.store.processes import registry
from litestar_queues.store.processes.recovery import is_lost
from litestar_queues.store.processes.registry import WorkerProfile
from litestar_queues.store.schedules.occurrences import IS_OCCURRENCE
from litestar_queues.store.schedules.schedule_rows import UNREADABLE, is_named, read_spans
from litestar_queues.times import SECOND

# The pause between two jobs of a queue that is being served.
_BETWEEN_JOBS = SECOND
_SAMPLE = 1000


async def catch_up(db: Connection, occurrences: list[JobRow], now: int, *, was_paused: bool = False) -> list[JobRow]:
    """Move those occurrences whose slot was missed, and return them. Storing the move is left to the caller."""
    late = [(job, timetable) for job in occurrences if (timetable := _timetable_if_missed(job, now))]
    if was_paused:  # The others keep their place in line, and move when they are claimed.
        late = [(job, timetable) for job, timetable in late if timetable.catch_up == "skip"]
    if not late:
        return []
    ran_early = dict(await _select_ran_early(db, names=[job.schedule_name or "" for job, _ in late]))
    is_in_question = not was_paused and any(timetable.catch_up == "skip" for _, timetable in late)
    workers = await _select_workers(db) if is_in_question else []
    for job, timetable in late:
        slot = timetable.newest_due(job.scheduled_for or job.scheduled_at, now)
        if timetable.catch_up == "skip" and (was_paused or not await _was_served(db, job, slot, workers)):
            slot = timetable.after(slot)
        slot = timetable.first_not_run(slot, read_spans(ran_early.get(job.schedule_name or "")))
        if slot == NEVER:  # Storing that ends the occurrence, and finishes its schedule.
            job.scheduled_for, job.expires_at = NEVER, None
            continue
        due = timetable.due_time(slot) if slot > now else slot
        job.expires_at = job.expires_at and job.expires_at + due - job.scheduled_at
        job.scheduled_for, job.scheduled_at = slot, due
    return [job for job, _ in late]


async def after_pause(db: Connection, queue: str) -> None:
    """Move on the occurrences that skip the slots which passed while their queue was paused."""
    if moved := await catch_up(db, await _select_due(db, queue=queue), await db.now(), was_paused=True):
        await transitions.apply_outcomes(db, [Outcome(job, OutcomeKind.SKIP) for job in moved])


def will_move(job: JobRow, now: int) -> bool:
    """Whether a job is a queued occurrence that will never run as the slot which it now has."""
    is_queued = job.is_occurrence and not job.finished_at and job.status != "running"
    return is_queued and _timetable_if_missed(job, now) is not None


def _timetable_if_missed(job: JobRow, now: int) -> Timetable | None:
    if job.retry_count or job.lost_count or job.root_id:
        return None
    slot = job.scheduled_for or job.scheduled_at
    try:
        timetable = stored_timetable(timing_in(job.metadata))
        # Lateness that jitter caused never makes a slot count as missed.
        return timetable if timetable.caught_up(slot, now, lateness_allowed=job.scheduled_at - slot) != slot else None
    except UNREADABLE:
        return None  # Run it as it stands. Its ending reports the problem.


async def _was_served(db: Connection, job: JobRow, slot: int, workers: list[tuple[int, WorkerProfile]]) -> bool:
    if db.scope.tasks_on_call:  # A cloud back end has no workers, so only the queue's other jobs can tell.
        return any(await _select_was_busy(db, queue=job.queue, slot=slot))
    return any(
        since <= slot and job.task_name in worker.tasks and (worker.queues is None or job.queue in worker.queues)
        for since, worker in workers
    )


@statement(tuple[str, str | None])
def _select_ran_early(sql: Dialect, *, names: list[str]) -> Any:
    return select(schedules.c.name, schedules.c.ran_early).where(is_named(sql, names))


@statement(lambda since, profile: (int(since), msgspec.json.decode(profile, type=WorkerProfile)))
def _select_workers(sql: Dialect) -> Any:
    process = processes.c
    is_live = registry.is_live(sql, "worker")
    return select(func.coalesce(process.back_at, process.started_at), process.worker).where(is_live)


@statement(bool)
def _select_was_busy(sql: Dialect, *, queue: str, slot: int) -> Any:
    def has_one_from_before(candidates: Any) -> Any:
        job = candidates.limit(_SAMPLE).subquery().c
        return select(job.queue).where(job.queue == queue, job.started_at <= slot).exists()

    shown = select(jobs.c.queue, jobs.c.started_at)
    since = jobs.c.finished_at >= slot - constant(_BETWEEN_JOBS)
    ended = [shown.where(has_status(each), since).order_by(jobs.c.finished_at) for each in ("completed", "failed")]
    running = shown.where(has_status("running"), ~is_lost(sql))
    return select(or_(*map(has_one_from_before, [*ended, running])))


@statement(JobRow)
def _select_due(sql: Dialect, *, queue: str) -> Any:
    job = jobs.c
    is_due = and_(job.queue == queue, job.status != constant("running"), job.scheduled_at <= sql.now)
    return select(*COLUMNS).where(IS_OCCURRENCE, as_filter(is_due))
