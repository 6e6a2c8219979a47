"""What the service reports of schedules."""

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
