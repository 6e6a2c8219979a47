"""A job as it is stored."""

from typing import NamedTuple

import msgspec

from litestar_queues.jobs.options import OCCURRENCE_PREFIX, JobTemplate
from litestar_queues.jobs.states import JobStatus


class NewJob(NamedTuple):
    """A job that is ready to be stored."""

    template: JobTemplate
    payload: str
    key: str | None = None
    schedule_name: str | None = None
    scheduled_for: int | None = None


class JobRow(msgspec.Struct, gc=False, array_like=True):
    """A job's columns, with times in microseconds and JSON as text. A claim reads those up to ``status``."""

    id: int
    fence: int
    task_name: str
    queue: str
    priority: int
    payload: str
    options: str | None
    created_at: int
    scheduled_at: int
    started_at: int | None = None
    retry_count: int = 0
    lost_count: int = 0
    key: str | None = None
    metadata: str | None = None
    expires_at: int | None = None
    schedule_name: str | None = None
    scheduled_for: int | None = None
    failures: str | None = None
    limit_key: str | None = None
    was_admitted: bool | None = None
    parent_id: int | None = None
    context: str | None = None
    status: str = "running"
    finished_at: int | None = None
    result: str | None = None
    error: str | None = None
    progress: str | None = None
    worker_id: str | None = None
    cancelled_at: int | None = None
    result_ttl: int | None = None
    prefetched: bool | None = None
    unfit_count: int | None = None

    @property
    def is_occurrence(self) -> bool:
        return self.key is not None and self.key.startswith(OCCURRENCE_PREFIX)

    @property
    def has_followers(self) -> bool:
        """Whether something must commit with its ending."""
        return self.limit_key is not None or self.is_occurrence

    def end(self, status: JobStatus, now: int, error: str | None = None) -> None:
        self.status, self.finished_at, self.error = status.value, now, error

    def wait(self, now: int) -> None:
        """Have it wait for ``scheduled_at``."""
        self.status = (JobStatus.SCHEDULED if self.scheduled_at > now else JobStatus.PENDING).value
