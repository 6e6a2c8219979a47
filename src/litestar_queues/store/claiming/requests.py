"""Who claims, what it asks for, and what it gets."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypedDict

from sqlalchemy import Boolean, ColumnElement, FromClause, Text, and_, or_

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.outcomes import Outcome
from litestar_queues.jobs.partitions import MARK, Selector
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming.pauses import is_paused
from litestar_queues.store.db.statements import Dialect, as_filter, param


class WorkerParams(TypedDict):
    """A worker as statements see it."""

    worker: str
    lease: int
    tasks: list[str]
    limited: list[str]
    rated: list[str]
    queues: list[str]
    serves_all: bool


class Placer(NamedTuple):
    """Finds the partition of a task's job at its claim."""

    selector: Selector
    decode: Callable[[str], tuple[Sequence[Any], Mapping[str, Any]]]

    def fits(self, key: str | None) -> bool:
        return key is not None and key.endswith(MARK + self.selector.group)

    def key_of(self, payload: str) -> str:
        try:
            return self.selector.key_of(*self.decode(payload))
        except Exception:  # The attempt reports arguments that do not fit. Such jobs share a partition.
            return self.selector.key_for("")


@dataclass(frozen=True)
class WorkerSpec:
    """The tasks that a worker knows with their limits, the queues that it serves (``None`` for all), and its lease."""

    id: str
    tasks: Mapping[str, Limits]
    queues: Sequence[str] | None
    lease: int
    placers: Mapping[str, Placer] = field(default_factory=dict)

    @cached_property
    def params(self) -> WorkerParams:
        return WorkerParams(
            worker=self.id,
            lease=self.lease,
            tasks=list(self.tasks),
            limited=[name for name, each in self.tasks.items() if each.restrict_starts],
            rated=[name for name, each in self.tasks.items() if (each.partition or each).rate_limit or each.rate_limit],
            queues=list(self.queues or ()),
            serves_all=self.queues is None,
        )

    @cached_property
    def without_limits(self) -> Self:
        """The same worker, with only those tasks whose claims need no transaction."""
        return self.narrowed_to(self.tasks.keys() - self.params["limited"] - self.placers.keys())

    @cached_property
    def only_capped(self) -> frozenset[str]:
        """The tasks whose jobs are each under one limit, with no rate and no order."""

        def is_only_capped(task: Limits) -> bool:
            if task.partition:
                return not (task.restrict_starts or task.partition.rate_limit or task.partition.ordered)
            return task.restrict_starts and not task.rate_limit

        return frozenset(name for name, each in self.tasks.items() if is_only_capped(each))

    @property
    def has_limits(self) -> bool:
        return bool(self.params["limited"] or self.placers)

    def narrowed_to(self, task_names: Iterable[str]) -> Self:
        return replace(self, tasks={name: self.tasks[name] for name in task_names if name in self.tasks})


class ClaimRequest(NamedTuple):
    """How many jobs to take, and how many of those would start at once."""

    most: int
    free_slots: int
    turns: dict[int, str]
    """The flow that had the last turn in each priority, which the claim updates."""
    by_lane: bool = False
    """Whether many jobs that this worker cannot take lie at the head of the order."""
    promote: bool = False
    """Whether a scheduled job has fallen due."""
    room: Mapping[str, int] | None = None
    """How many more jobs the worker takes from each queue, if its queues have caps."""
    is_atomic: bool = True
    """Whether the claim is one transaction."""
    after_id: int | None = None
    """Look only at newer jobs than this one. See ``QueueHead.is_bloated``."""
    sharing: Collection[str] = ()
    """The tasks of which it may take more jobs than their caps have places. See ``worker.places``."""
    untried: Collection[str] = ()
    """Tasks that the worker has yet to run. Their jobs may share places too, if none is running."""
    calm_for: int = 0
    """While partitions take turns: for how long no scheduled job has fallen due. See ``long_turns``."""
    may_skip_promotion: bool = False
    """Whether to try for the jobs that have fallen due while they are still scheduled."""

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
    rates_free_in: Collection[int] = ()
    """For each rate that this claim is the first to find spent: how soon someone must come back."""
    places: Mapping[int, int] = field(default_factory=dict)
    """For the id of each job that shares places: how many jobs under its cap the worker may run at once."""
    has_line: bool = False
    """Whether more jobs wait under the cap of one of these, which a prefetch could take."""
    has_turns: bool = False
    """Whether any job came from a partition's backlog."""
    has_skipped_promotion: bool = False


def is_served(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    """Given ``WorkerParams``, matches the jobs that the worker may take."""
    return and_(is_among(sql, table, "tasks"), in_served_queue(sql, table))


def in_served_queue(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    is_named = or_(param("serves_all", Boolean), table.c.queue.in_(sql.unnested("queues", Text)))
    return as_filter(and_(is_named, ~is_paused(table)))


def is_among(sql: Dialect, table: FromClause, tasks: Literal["tasks", "limited", "rated"]) -> ColumnElement[bool]:
    return as_filter(table.c.task_name.in_(sql.unnested(tasks, Text)))
