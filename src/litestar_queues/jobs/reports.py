"""What the service reports of queues and workers."""

from datetime import datetime
from typing import NamedTuple

import msgspec

from litestar_queues.jobs.states import JobStatus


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
    waiting: int = 0
    oldest_due: datetime | None = None
    paused: bool = False


class Statistics(msgspec.Struct, frozen=True, kw_only=True):
    """How many jobs have each status, with the queues and the live workers."""

    pending: int
    scheduled: int
    running: int
    waiting: int
    completed: int
    failed: int
    cancelled: int
    expired: int
    queues: list[QueueStatistics]
    workers: list[WorkerInfo]

    @property
    def total(self) -> int:
        return sum(getattr(self, status) for status in JobStatus)


class AtLeast(int):
    """A count that stopped at a cap. A sum that includes one is one too, and it is written with a "+"."""

    def __add__(self, other: int) -> "AtLeast":
        return AtLeast(int(self) + int(other))

    __radd__ = __add__

    def __format__(self, spec: str) -> str:
        return f"{int(self):{spec}}+"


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
