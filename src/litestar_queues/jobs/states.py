"""The statuses of a job, and what is true of each."""

from enum import StrEnum


class JobStatus(StrEnum):
    """Where a job stands. Each member equals its string."""

    PENDING = "pending"
    SCHEDULED = "scheduled"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def is_ending(self) -> bool:
        return self in ENDINGS


ENDINGS = (JobStatus.COMPLETED, JobStatus.FAILED, JobStatus.CANCELLED, JobStatus.EXPIRED)
ACTIVE = tuple(each for each in JobStatus if each not in ENDINGS)
RETRIABLE = (JobStatus.FAILED, JobStatus.CANCELLED, JobStatus.EXPIRED)

BLOCKED = "blocked"
"""How a due job is stored while it waits on a limit. Users see it as pending."""
QUEUED = (JobStatus.PENDING, JobStatus.SCHEDULED, BLOCKED)
"""The stored statuses of a job that starts once it is due."""


def shown_status(stored: str, *, is_due: bool) -> JobStatus:
    """Return the status that users see. A scheduled job is pending once it is due, before any worker has noticed."""
    return JobStatus.PENDING if stored == BLOCKED or (stored == JobStatus.SCHEDULED and is_due) else JobStatus(stored)
