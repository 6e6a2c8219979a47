"""What the service reports of schedules, queues and workers."""

from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from litestar_queues.jobs.states import JobStatus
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


class Count(msgspec.Struct, frozen=True):
    """A number of jobs. If ``capped``, counting stopped there and there may be more."""

    number: int = 0
    capped: bool = False

    def __add__(self, other: "Count") -> "Count":
        return Count(self.number + other.number, self.capped or other.capped)

    def __str__(self) -> str:
        return f"{self.number:,}{'+' if self.capped else ''}"


class QueueDepth(msgspec.Struct, kw_only=True):
    """Like ``QueueStatistics``, with counts that may be capped."""

    name: str
    pending: Count = Count()
    scheduled: Count = Count()
    running: Count = Count()
    oldest_due: datetime | None = None
    paused: bool = False


class FailureGroup(NamedTuple):
    """Failed jobs of one task whose errors begin with ``cause``."""

    task_name: str
    cause: str
    size: int
    latest_error: str
    latest_at: datetime


class Period(msgspec.Struct):
    """The jobs that ended in a span of time. A wait runs from due time to the start of the last attempt, in ms."""

    start: datetime
    completed: int = 0
    failed: int = 0
    total_wait: int = 0
    longest_wait: int = 0

    def add(self, completed: int, failed: int, total_wait: int, longest_wait: int) -> None:
        self.completed += completed
        self.failed += failed
        self.total_wait += total_wait
        self.longest_wait = max(self.longest_wait, longest_wait)


class Activity(NamedTuple):
    """Periods, oldest first. With ``counted_until``, the jobs that ended later than that are not in them yet."""

    periods: list[Period]
    counted_until: datetime | None


class Run(NamedTuple):
    """A job of a schedule. ``slot`` is the time that it stands for."""

    id: int
    status: JobStatus
    slot: datetime
    started_at: datetime | None
    finished_at: datetime | None
    error: str | None


class ScheduleView(NamedTuple):
    """A schedule with the runs for its latest slots, newest first, and its active occurrence."""

    info: ScheduleInfo
    runs: list[Run]
    occurrence_id: int | None
    is_running: bool

    @property
    def last_finished(self) -> Run | None:
        return next((run for run in self.runs if run.finished_at), None)
