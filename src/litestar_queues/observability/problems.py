"""What a health check reports."""

from enum import StrEnum

import msgspec


class ProblemKind(StrEnum):
    """What is wrong, gravest first. Each member equals its string."""

    STORE_UNREACHABLE = "store_unreachable"
    NO_WORKER = "no_worker"
    WORKER_STUCK = "worker_stuck"
    WORKER_LOST = "worker_lost"
    DISPATCH_STUCK = "dispatch_stuck"
    WORKFLOW_STRANDED = "workflow_stranded"
    TASK_FAILING = "task_failing"
    QUEUE_BACKLOG = "queue_backlog"
    SCHEDULE_UNREADABLE = "schedule_unreadable"
    SCHEDULE_ORPHANED = "schedule_orphaned"
    SCHEDULE_OVERDUE = "schedule_overdue"
    SCHEDULE_FAILING = "schedule_failing"
    SCHEDULE_DISPUTED = "schedule_disputed"


class Problem(msgspec.Struct, frozen=True):
    """One cause of trouble.

    Attributes:
        subject: The queue, task, worker or schedule. It is ``None`` for the store, and where the cause affects several.
        jobs: A filter for ``list_jobs`` that finds the jobs concerned.
        schedules: Likewise for ``list_schedules``, where several schedules share the cause.
    """

    kind: ProblemKind
    subject: str | None
    message: str
    jobs: dict[str, str] | None = None
    schedules: dict[str, str] | None = None


class HealthReport(msgspec.Struct, frozen=True):
    """At most 20 problems of each kind, gravest first. ``truncated`` says whether there are more."""

    healthy: bool
    problems: list[Problem]
    truncated: bool = False
