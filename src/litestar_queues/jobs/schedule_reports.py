"""What the service reports of schedules."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

import msgspec

from litestar_queues.jobs.states import JobStatus
from litestar_queues.schedules.config import ScheduleConfig
from litestar_queues.schedules.preview import PlannedRun, plan

OVERDUE_AFTER = 300.0


class ScheduleState(StrEnum):
    """A schedule is in the first of these that applies. Each member equals its string."""

    FINISHED = "finished"
    """It has no slot left."""
    PAUSED = "paused"
    UNREADABLE = "unreadable"
    """This process cannot follow its definition."""
    ORPHANED = "orphaned"
    """No live worker knows its task."""
    OVERDUE = "overdue"
    """It was due more than five minutes ago and has not started."""
    FAILING = "failing"
    """Its latest run failed or expired."""
    ACTIVE = "active"


class ScheduleInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A stored schedule.

    Attributes:
        state: The word that the command line, the dashboard and health use for it.
        enabled: ``False`` while it is paused.
        declared: Whether ``@task`` declares it, as opposed to ``register_schedule``.
        last_run: When the latest finished run started, be it an occurrence or a run by hand; ``None`` before the first.
        next_run: When the active occurrence is, or was, due; ``None`` while paused and once finished.
        slot: One of its latest slots, from which those of an interval follow.
        run_count: How many occurrences have run since it was first given ``max_runs``; ``None`` if it never was.
        orphaned: Whether no live worker knows its task.
        problem: Why this machine cannot follow its definition, such as an unknown zone.
    """

    name: str
    task_name: str
    state: ScheduleState
    cron: str | tuple[str, ...] | None
    interval: timedelta | None
    rrule: str | None
    timezone: str
    queue: str
    enabled: bool
    declared: bool
    last_run: datetime | None
    last_status: JobStatus | None
    next_run: datetime | None
    slot: datetime
    run_count: int | None
    orphaned: bool
    config: ScheduleConfig | None
    problem: str | None

    def plan(self, after: datetime, *, count: int, until: datetime | None = None) -> list[PlannedRun]:
        """Return up to ``count`` coming runs, with the excluded days among them. A pause plays no part."""
        if self.config is None or self.state is ScheduleState.FINISHED:
            return []
        return plan(self.config, after, count=count, until=until, through=self.slot, runs_done=self.run_count or 0)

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

    def is_overdue(self, now: datetime) -> bool:
        """Whether its run is late, also where its state names the cause instead."""
        due = self.info.next_run
        return due is not None and not self.is_running and (now - due).total_seconds() > OVERDUE_AFTER
