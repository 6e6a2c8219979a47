"""What an operator does to jobs: cancel and retry."""

from litestar_queues.jobs.outcomes import CANCEL_REASON, Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.keys import identity_of


async def cancel(db: Connection, ids: list[int]) -> list[JobRow]:
    """Cancel active jobs and return them. A running one is only marked: it ends when its attempt has stopped."""
    active = [job for job in await transitions.lock(db, ids) if job.finished_at is None]
    running = [job for job in active if job.status == JobStatus.RUNNING]
    if running:
        await transitions.mark_cancelled(db, running)
    rest = [job for job in active if job.status != JobStatus.RUNNING]
    outcomes = [Outcome(job, OutcomeKind.CANCELLED, error=CANCEL_REASON) for job in rest]
    return running + await transitions.apply_outcomes(db, outcomes)


async def retry(db: Connection, ids: list[int]) -> list[JobRow]:
    """Make unsuccessful jobs due now with all their retries. Where another job has since taken the key, return that."""
    ended = await transitions.retriable_among(db, await transitions.lock(db, ids))
    ended.reverse()  # Of those that share a key, the newest gets it.
    for job in ended:
        if job.is_occurrence:
            job.key = None  # It runs as an extra job, beside the schedule's own.
    keys = [job.key for job in ended if job.key]
    holders = {identity_of(job): job for job in await job_rows.get_active(db, keys=keys)} if keys else {}
    answers = [holders.setdefault(identity_of(job), job) if job.key else job for job in ended]
    revived = [job for job, answer in zip(ended, answers, strict=True) if answer is job]
    now = await db.now()
    for job in revived:
        job.scheduled_at, job.retry_count, job.lost_count, job.unfit_count, job.was_admitted = now, 0, 0, None, None
        job.started_at = job.finished_at = job.expires_at = job.cancelled_at = job.error = job.progress = None
        job.key_slot, job.due_at, job.due_by, job.limit_key = 0, None, job.due_by and 0, None
        job.wait(now)
    await transitions.revive(db, revived, now)
    return answers
