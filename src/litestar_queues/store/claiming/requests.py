"""Who claims, what it asks for, and what it gets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self, TypedDict

from sqlalchemy import (
    Boolean,
    ColumnElement,
    FromClause,
    Text,
    and_,
    or_,
)

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.outcomes import Outcome
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.statements import Dialect, as_filter, param
from litestar_queues.store.jobs.job_rows import is_paused


class WorkerParams(TypedDict):
    """A worker as statements see it."""

    worker: str
    lease: int
    tasks: list[str]
    limited: list[str]
    rated: list[str]
    queues: list[str]
    serves_all: bool


@dataclass(frozen=True)
class WorkerSpec:
    """The tasks that a worker knows with their limits, the queues that it serves (``None`` for all), and its lease."""

    id: str
    tasks: Mapping[str, Limits]
    queues: Sequence[str] | None
    lease: int

    @cached_property
    def params(self) -> WorkerParams:
        return WorkerParams(
            worker=self.id,
            lease=self.lease,
            tasks=list(self.tasks),
            limited=[name for name, each in self.tasks.items() if each.restrict_starts],
            rated=[name for name, each in self.tasks.items() if each.rate_limit],
            queues=list(self.queues or ()),
            serves_all=self.queues is None,
        )

    @cached_property
    def without_limits(self) -> Self:
        """The same worker, with only those tasks whose claims need no transaction."""
        return self.narrowed_to(self.tasks.keys() - self.params["limited"])

    def narrowed_to(self, task_names: Iterable[str]) -> Self:
        return replace(self, tasks={name: self.tasks[name] for name in task_names if name in self.tasks})


class ClaimRequest(NamedTuple):
    """How many jobs to take, and how many of those would start at once."""

    most: int
    free_slots: int
    by_lane: bool = False
    """Whether many jobs that this worker cannot take lie at the head of the order."""
    promote: bool = False
    """Whether a scheduled job has fallen due, or a rate has room again."""

    @property
    def is_prefetch(self) -> bool:
        return self.most > self.free_slots


@dataclass
class Claim:
    jobs: list[JobRow] = field(default_factory=list)
    refused: list[Outcome] = field(default_factory=list)
    """Jobs that were taken but must not run: expired, dropped or skipped. Their outcomes are still to be stored."""
    more: bool = False
    """Whether another claim right away is likely to find jobs."""
    rate_frees_in: int | None = None
    """Set if this claim is the first to find a rate spent, so that someone must come back then."""


def is_served(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    """Given ``WorkerParams``, matches the jobs that the worker may take."""
    return and_(is_among(sql, table, "tasks"), in_served_queue(sql, table))


def in_served_queue(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    is_named = or_(param("serves_all", Boolean), table.c.queue.in_(sql.unnested("queues", Text)))
    return as_filter(and_(is_named, ~is_paused(table)))


def is_among(sql: Dialect, table: FromClause, tasks: Literal["tasks", "limited", "rated"]) -> ColumnElement[bool]:
    return as_filter(table.c.task_name.in_(sql.unnested(tasks, Text)))
