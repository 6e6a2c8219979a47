"""What becomes of a job when an attempt ends, or when it will have none."""

from enum import StrEnum
from typing import Any, NamedTuple, Self

import msgspec

from litestar_queues.jobs.journal import FOR_UNDOS
from litestar_queues.jobs.options import Rate
from litestar_queues.jobs.records import AS_THE_NEXT, Failure
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.times import micros, to_datetime

CANCEL_REASON = "Cancelled on request."
EXPIRY_REASON = "The job did not start before it expired."
_EXPIRY_AFTER_LOSS = "The job expired after its worker was lost. It may have begun there."
_FAILURES_KEPT = 50


class OutcomeKind(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    RETRY = "retry"
    SNOOZED = "snoozed"
    """The task asked to run again later, which costs nothing."""
    SUSPENDED = "suspended"
    """The workflow can only wait, which costs nothing."""
    RELEASED = "released"
    """The job waits again, at no cost."""
    LOST = "lost"
    """The job waits again because its worker vanished, at no cost in retries."""
    UNFIT = "unfit"
    """The job's arguments do not fit this worker's code, so it waits for other code, at no cost."""
    SKIP = "skip"
    """The occurrence waits for the later slot that the outcome's ``job`` names."""

    @property
    def is_ending(self) -> bool:
        return self in _ENDINGS


# Jobs are tested for these by the thousand, and Python 3.11 is slow to look up a member.
_COMPLETED, _RETRY = OutcomeKind.COMPLETED, OutcomeKind.RETRY
_ENDINGS = frozenset(each for each in OutcomeKind if each.name in JobStatus.__members__)
_FAILURES = frozenset((OutcomeKind.FAILED, OutcomeKind.RETRY, OutcomeKind.LOST))
_read_failures = msgspec.json.Decoder(list[msgspec.Raw]).decode
_read_failure = msgspec.json.Decoder(Failure).decode


class Outcome(msgspec.Struct, gc=False):
    """It holds only while the stored job still has the fence that ``job`` has."""

    job: JobRow
    kind: OutcomeKind
    result: str | None = None
    error: str | None = None
    traceback: str | None = None
    progress: str | None = None
    delay: int = 0
    retry_budget: Rate | None = None
    was_started: bool = False
    """Whether a job that is released or lost is known to have begun, and so can no longer expire."""
    waiting_for: str | None = None
    """The waits of a suspended job, as JSON."""
    wake_at: int | None = None
    failed_steps: tuple[int, ...] = ()
    """The numbers of the journal's entries whose errors failed the attempt."""
    failed_at: float | None = None
    """By ``time.monotonic``. See ``tasks.retries``."""

    @property
    def is_known_success(self) -> bool:
        """Whether it can be stored without a look at the job's row."""
        return self.kind is _COMPLETED and self.progress is None

    @property
    def is_plain_success(self) -> bool:
        """Whether, on top of that, it is nothing to any workflow."""
        return self.kind is _COMPLETED and not (self.progress or self.job.root_id or self.job.parent_id)

    def turned_into(self, kind: OutcomeKind, why: str = "") -> Self:
        return msgspec.structs.replace(self, kind=kind, error=f"{self.error} ({why})" if why else self.error)

    def apply_to(self, job: JobRow, now: int) -> None:
        """Change the stored job, which is locked."""
        kind = self.kind
        job.scheduled_at = job.due
        job.worker_id = job.prefetched = job.due_at = job.waiting_for = None
        job.progress = self.progress or job.progress
        if self.error and kind in _FAILURES:
            _add_failure(job, Failure(job.retry_count + 1, to_datetime(now), self.error, self.traceback))
        if kind is _RETRY:
            job.retry_count, job.error = job.retry_count + 1, self.error
            _wait_after_attempt(job, now + self.delay, now)
        elif kind.is_ending:
            job.end(JobStatus(kind.value), now, self.error)
            job.result = self.result
            if self.job.started_at is None:
                job.started_at = None
            if kind is OutcomeKind.EXPIRED:
                job.started_at, job.error = None, _EXPIRY_AFTER_LOSS if job.lost_count else self.error
        elif kind is OutcomeKind.SNOOZED:
            _wait_after_attempt(job, now + self.delay, now)
        elif kind is OutcomeKind.SUSPENDED:
            self._suspend(job, now)
        else:
            if self.was_started:
                job.expires_at = None
            if kind is OutcomeKind.LOST and (self.was_started or self.error):
                job.lost_count += 1
            else:
                self._put_back(job, now)
            job.was_admitted = kind is not OutcomeKind.SKIP
            job.wait(now)

    def _suspend(self, job: JobRow, now: int) -> None:
        """A wait with an end is stored as scheduled, so that it falls due and is dispatched like any other job."""
        job.root_id = job.root_id or job.id
        _wait_after_attempt(job, self.wake_at or now, now)
        if self.waiting_for == FOR_UNDOS:
            job.was_admitted = None
        if self.wake_at is None:
            job.status = JobStatus.WAITING.value
        if job.status != JobStatus.PENDING:
            job.waiting_for = self.waiting_for

    def _put_back(self, job: JobRow, now: int) -> None:
        """Leave no trace of an attempt."""
        job.started_at = None
        match self.kind:
            case OutcomeKind.LOST:
                job.lost_count = job.lost_count or 1
            case OutcomeKind.UNFIT:
                job.scheduled_at, job.error = now + micros(unfit_wait(job.unfit_count or 0) or 0), self.error
                job.unfit_count, job.expires_at = (job.unfit_count or 0) + 1, self.job.expires_at
            case OutcomeKind.SKIP:
                job.scheduled_for, job.scheduled_at = self.job.scheduled_for, self.job.scheduled_at
                job.expires_at, job.partition_key = self.job.expires_at, None  # It must not hold up an ordered one.
            case _ if self.delay:
                job.scheduled_at = now + self.delay


class OutcomeBatch(NamedTuple):
    """Outcomes, sorted by the work that storing them takes."""

    successes: list[tuple[int, int, str | None]]
    """Id, fence and result of jobs that simply completed, with nothing to follow. They need no transaction."""
    others: list[Outcome]

    def add(self, outcome: Outcome) -> None:
        job = outcome.job
        if not job.has_followers and outcome.is_plain_success:
            self.successes.append((job.id, job.fence, outcome.result))
        else:
            self.others.append(outcome)

    def extend(self, other: "OutcomeBatch") -> None:
        self.successes.extend(other.successes)
        self.others.extend(other.others)

    def halves(self) -> tuple["OutcomeBatch", "OutcomeBatch"]:
        if self.successes and self.others:
            return OutcomeBatch(self.successes, []), OutcomeBatch([], self.others)
        at = self.size // 2
        return OutcomeBatch(self.successes[:at], self.others[:at]), OutcomeBatch(self.successes[at:], self.others[at:])

    def held(self) -> set[tuple[int, int]]:
        """Return the id and fence of each job."""
        return {success[:2] for success in self.successes} | {(each.job.id, each.job.fence) for each in self.others}

    @property
    def size(self) -> int:
        return len(self.successes) + len(self.others)


def unfit_wait(times_unfit: int) -> float | None:
    """Return how long a job that does not fit its task waits for other code, or ``None`` once that makes a day."""
    return min(0.25 * 1.5**times_unfit, 300) if times_unfit < 305 else None


def _wait_after_attempt(job: JobRow, until: int, now: int) -> None:
    """The attempt ended in good order, so the job can no longer expire, and is neither lost nor unfit."""
    job.scheduled_at, job.expires_at, job.lost_count, job.unfit_count, job.was_admitted = until, None, 0, None, True
    job.wait(now)


def _add_failure(job: JobRow, failure: Failure) -> None:
    try:
        earlier: list[Any] = _read_failures(job.failures or "[]")
        if earlier and failure.traceback and (last := _read_failure(earlier[-1])).traceback == failure.traceback:
            earlier[-1] = msgspec.structs.replace(last, traceback=AS_THE_NEXT)
    except msgspec.DecodeError:  # A row that was edited by hand must not hold up the others.
        earlier = []
    job.failures = msgspec.json.encode([*earlier, failure][-_FAILURES_KEPT:]).decode()
