"""A job as it is stored."""

from typing import NamedTuple

import msgspec

from litestar_queues.jobs.options import OCCURRENCE_PREFIX, JobTemplate
from litestar_queues.jobs.states import JobStatus

BEHIND_JOB = "\x1e"
"""With an id after it, the ``limit_key`` of a job that waits for the holder of its key."""


class NewJob(NamedTuple):
    """A job that is ready to be stored."""

    template: JobTemplate
    payload: str
    key: str | None = None
    schedule_name: str | None = None
    scheduled_for: int | None = None
    partition_key: str | None = None

    @property
    def size(self) -> int:
        return len(self.payload) + len(self.template.metadata or "")


class JobRow(msgspec.Struct, gc=False, array_like=True):
    """A job's columns, with times in microseconds and JSON as text. A claim reads those up to ``status``."""

    payload: str
    id: int
    fence: int
    task_name: str
    queue: str
    priority: int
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
    partition_key: str | None = None
    due_at: int | None = None
    root_id: int | None = None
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
    key_slot: int = 0
    due_by: int | None = None
    waiting_for: str | None = None

    @property
    def is_occurrence(self) -> bool:
        return self.key is not None and self.key.startswith(OCCURRENCE_PREFIX)

    @property
    def has_followers(self) -> bool:
        """Whether something must commit with its ending, for a limit, a key, a partition or a schedule."""
        return bool(self.limit_key or self.key or self.partition_key or self.schedule_name)

    @property
    def is_child(self) -> bool:
        """Whether a workflow called it. A job that follows a failure has a parent too, but is in no tree of its."""
        return self.root_id is not None and self.root_id != self.id

    @property
    def due(self) -> int:
        """When it fell due, even if it has since been given a later turn."""
        return self.due_at or self.scheduled_at

    def end(self, status: JobStatus, now: int, error: str | None = None) -> None:
        self.status, self.finished_at, self.error = status.value, now, error

    def wait(self, now: int) -> None:
        """Have it wait for ``scheduled_at``."""
        self.status = "scheduled" if self.scheduled_at > now else "pending"
