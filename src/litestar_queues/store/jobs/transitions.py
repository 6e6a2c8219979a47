"""How attempts and jobs end. An occurrence's successor is written in the same transaction as its ending."""

from collections.abc import Container, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from litestar_queues.jobs.options import Rate
from litestar_queues.jobs.records import Failure
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming import limits
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, old_statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.schedules import occurrences
from litestar_queues.times import micros, to_datetime

_FAILURES_KEPT = 50
# A job that does not fit its task waits for other code. These waits add up to a day, which outlasts a deploy.
_UNFIT_TRIES, _FIRST_UNFIT_WAIT, _LONGEST_UNFIT_WAIT = 305, 0.25, 300


class OutcomeKind(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    RETRY = "retry"
    RELEASED = "hand_back"
    """The job waits again, at no cost."""
    LOST = "lost"
    """The job waits again because its worker vanished, at no cost in retries."""
    UNFIT = "unfit"
    """The job's arguments do not fit this worker's code, so it waits for other code, at no cost."""
    SKIP = "skip"
    """The occurrence waits for the later slot that the outcome's ``job`` names."""


class Outcome(msgspec.Struct, gc=False):
    """What becomes of a job. It holds only while the stored job still has the fence that ``job`` has."""

    job: JobRow
    kind: OutcomeKind
    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    progress: str | None = None
    delay: int = 0
    retry_budget: Rate | None = None
    was_started: bool = False
    """Whether a job that is handed back or lost had begun, and so can no longer expire."""

    @property
    def is_plain_success(self) -> bool:
        """Whether it can be stored without a look at the job's row."""
        return self.kind is OutcomeKind.COMPLETED and self.progress is None


class OutcomeBatch(NamedTuple):
    """Outcomes, sorted by the work that storing them takes."""

    successes: list[tuple[int, int, str | None]]
    """Id, fence and result of plain jobs that simply completed. One statement stores them, with no transaction."""
    others: list[Outcome]

    def add(self, outcome: Outcome) -> None:
        job = outcome.job
        if outcome.is_plain_success and not job.is_occurrence:
            self.successes.append((job.id, job.fence, outcome.result))
        else:
            self.others.append(outcome)

    def extend(self, other: "OutcomeBatch") -> None:
        self.successes.extend(other.successes)
        self.others.extend(other.others)

    def halves(self) -> tuple["OutcomeBatch", "OutcomeBatch"]:
        if self.successes and self.others:
            return OutcomeBatch(self.successes, []), OutcomeBatch([], self.others)
        half = self.size // 2
        return OutcomeBatch(self.successes[:half], self.others[:half]), OutcomeBatch(
            self.successes[half:], self.others[half:]
        )

    def held(self) -> set[tuple[int, int]]:
        """Return the id and fence of each job."""
        return {success[:2] for success in self.successes} | {(each.job.id, each.job.fence) for each in self.others}

    @property
    def size(self) -> int:
        return len(self.successes) + len(self.others)


async def store_outcomes(db: Connection, endings: OutcomeBatch) -> None:
    """Store outcomes. With ``others`` among them, this needs a transaction."""
    if endings.others:
        await settle(db, endings.others)
    if endings.successes:
        await db.fetch(_complete, rows=endings.successes)


async def settle(db: Connection, outcomes: Sequence[Outcome]) -> list[JobRow]:
    """Apply outcomes, and return the jobs that they reached as those now stand."""
    names = {each.job.schedule_name for each in outcomes if each.job.is_occurrence and each.job.schedule_name}
    schedules = {each.name: each for each in await occurrences.lock_schedules(db, names)}
    reached, now = list[JobRow](), 0
    if successes := [each for each in outcomes if each.is_plain_success]:
        reached, now = await _store_successes(db, successes)
    if rest := [each for each in outcomes if not each.is_plain_success]:
        rewritten, now = await _store_verdicts(db, rest, schedules)
        reached += rewritten

    of_schedules = [
        (schedules[name], job) for job in reached if job.is_occurrence and (name := job.schedule_name) in schedules
    ]
    for schedule, job in of_schedules:
        if job.finished_at:
            schedule.note_ending(job)
    still_active = [job for _, job in of_schedules if not job.finished_at]
    await occurrences.align(db, [schedule for schedule, _ in of_schedules], still_active, now)
    return reached


async def _store_successes(db: Connection, outcomes: list[Outcome]) -> tuple[list[JobRow], int]:
    """Return the jobs that were reached, and the time if there are any."""
    rows = await db.fetch(_complete_and_tell, rows=[(each.job.id, each.job.fence, each.result) for each in outcomes])
    by_fence = {(each.job.id, each.job.fence + 1): each.job for each in outcomes}
    completed = [
        msgspec.structs.replace(by_fence[job_id, fence], fence=fence, status="completed", finished_at=now)
        for job_id, fence, now, _ in rows
    ]
    return completed, rows[0][2] if rows else 0


async def _store_verdicts(
    db: Connection, outcomes: list[Outcome], schedules: Container[str]
) -> tuple[list[JobRow], int]:
    """Return the jobs that were reached, and the time."""
    by_fence = {(each.job.id, each.job.fence): each for each in outcomes}
    locked = await job_rows.lock_jobs(db, [each.job.id for each in outcomes])
    reached = [job for job in locked if (job.id, job.fence) in by_fence and job.finished_at is None]
    budgets = {each.job.task_name: each.retry_budget for each in outcomes if each.retry_budget}
    windows = await limits.lock_windows(db, "retries", budgets)
    now = await db.now()
    for job in reached:
        is_unwanted = bool(job.cancelled_at) or (job.is_occurrence and job.schedule_name not in schedules)
        _apply(job, _overrule(job, by_fence[job.id, job.fence], is_unwanted, windows.get(job.task_name)), now)
    await job_rows.rewrite(db, reached)
    await limits.save_windows(db, "retries", windows)
    return reached, now


def _overrule(job: JobRow, outcome: Outcome, is_unwanted: bool, budget: limits.Window | None) -> Outcome:
    """End a job that would wait again, if it was cancelled, its schedule deleted, or its tries are used up."""
    if outcome.kind in (OutcomeKind.COMPLETED, OutcomeKind.FAILED, OutcomeKind.EXPIRED, OutcomeKind.CANCELLED):
        return outcome
    if is_unwanted:
        return msgspec.structs.replace(outcome, kind=OutcomeKind.CANCELLED)
    if outcome.kind is OutcomeKind.UNFIT and (job.unfit_count or 0) >= _UNFIT_TRIES:
        return msgspec.structs.replace(outcome, kind=OutcomeKind.FAILED, error=f"{outcome.error} (for a whole day)")
    if outcome.kind is OutcomeKind.RETRY and budget and not budget.spend():
        error = f"{outcome.error} (not retried: the retry budget of {outcome.retry_budget} is spent)"
        return msgspec.structs.replace(outcome, kind=OutcomeKind.FAILED, error=error)
    return outcome


def _apply(job: JobRow, outcome: Outcome, now: int) -> None:
    verdict = outcome.kind
    job.worker_id = job.prefetched = None
    job.progress = outcome.progress or job.progress
    if outcome.error and verdict in (OutcomeKind.FAILED, OutcomeKind.RETRY, OutcomeKind.LOST):
        _add_failure(job, Failure(job.retry_count + 1, to_datetime(now), outcome.error, outcome.traceback))
    match verdict:
        case OutcomeKind.RETRY:
            job.retry_count += 1
            job.scheduled_at, job.expires_at, job.error = now + outcome.delay, None, outcome.error
            job.lost_count, job.unfit_count = 0, None
        case OutcomeKind.LOST if outcome.was_started:
            job.lost_count += 1
            job.expires_at = None
        case OutcomeKind.LOST:
            job.lost_count, job.started_at = job.lost_count or 1, None
        case OutcomeKind.UNFIT:
            wait = min(_FIRST_UNFIT_WAIT * 1.5 ** (job.unfit_count or 0), _LONGEST_UNFIT_WAIT)
            job.scheduled_at, job.started_at, job.error = now + micros(wait), None, outcome.error
            job.unfit_count = (job.unfit_count or 0) + 1
        case OutcomeKind.SKIP:
            moved = outcome.job
            job.scheduled_for, job.scheduled_at, job.expires_at = (
                moved.scheduled_for,
                moved.scheduled_at,
                moved.expires_at,
            )
            job.started_at = None
        case OutcomeKind.RELEASED:
            job.started_at, job.expires_at = None, None if outcome.was_started else job.expires_at
            job.scheduled_at = now + outcome.delay if outcome.delay else job.scheduled_at
        case _:
            job.status, job.finished_at, job.result, job.error = verdict.value, now, outcome.result, outcome.error
            job.started_at = None if verdict is OutcomeKind.EXPIRED else job.started_at
            return
    job.status = "scheduled" if job.scheduled_at > now else "pending"


def _add_failure(job: JobRow, failure: Failure) -> None:
    earlier = []
    with suppress(msgspec.DecodeError):  # A row that was edited by hand must not hold up the others.
        earlier = msgspec.json.decode(job.failures or "[]", type=list[msgspec.Raw])
    job.failures = msgspec.json.encode([*earlier, failure][-_FAILURES_KEPT:]).decode()


@old_statement
def _complete(sql: Dialect) -> Any:
    return _completion(sql)


@old_statement
def _complete_and_tell(sql: Dialect) -> Any:
    return _completion(sql).returning(jobs.c.id, jobs.c.fence, jobs.c.finished_at, sql.wake)


def _completion(sql: Dialect) -> Any:
    return sql.update_rows(jobs, ("id", "fence"), ["result"]).values(
        status=constant("completed"), fence=jobs.c.fence + constant(1), finished_at=sql.now, error=None, worker_id=None
    )
