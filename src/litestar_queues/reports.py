"""What the service reports of schedules, queues and workers."""

from datetime import datetime, timedelta

import msgspec

from litestar_queues.records import JobStatus
from litestar_queues.schedules.config import ScheduleConfig


class ScheduleInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A stored schedule.

    Attributes:
        enabled: ``False`` while it is paused.
        declared: Whether ``@task`` declares it, as opposed to ``register_schedule``.
        last_run: When the latest finished occurrence started; ``None`` before the first.
        next_run: When the active occurrence is, or was, due; ``None`` while paused.
        orphaned: Whether no live worker knows its task.
        problem: Why this machine cannot follow its definition, such as an unknown zone.
    """

    name: str
    task_name: str
    cron: str | None
    interval: timedelta | None
    timezone: str
    queue: str
    enabled: bool
    declared: bool
    last_run: datetime | None
    last_status: JobStatus | None
    next_run: datetime | None
    orphaned: bool
    config: ScheduleConfig | None
    problem: str | None

    def describe(self) -> str:
        """Say in plain words when it runs."""
        return self.config.describe() if self.config else f"Cannot run here: {self.problem}"


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A live worker. ``queues`` is ``None`` when it serves all."""

    id: str
    host: str
    pid: int
    queues: list[str] | None
    concurrency: int
    started_at: datetime


class QueueStatistics(msgspec.Struct, kw_only=True):
    """The active jobs of one queue. ``oldest_due`` is the due time of the job that has waited longest."""

    name: str
    pending: int = 0
    scheduled: int = 0
    running: int = 0
    oldest_due: datetime | None = None
    paused: bool = False


class Statistics(msgspec.Struct, frozen=True, kw_only=True):
    """How many jobs have each status, with the queues and the live workers."""

    pending: int
    scheduled: int
    running: int
    completed: int
    failed: int
    cancelled: int
    expired: int
    queues: list[QueueStatistics]
    workers: list[WorkerInfo]

    @property
    def total(self) -> int:
        return sum(getattr(self, status) for status in JobStatus)
