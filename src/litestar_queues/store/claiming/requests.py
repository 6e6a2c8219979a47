"""What all ways of claiming share: who claims, which jobs it may have, and the write that takes them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self

from sqlalchemy import Boolean, ColumnElement, FromClause, Select, Text, and_, or_, select, update

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming.prefetching import is_prefetchable
from litestar_queues.store.db.statements import Dialect, as_filter, constant, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import COLUMNS, has_status, is_paused
from litestar_queues.store.jobs.transitions import Outcome

_CLAIMED_COLUMNS = COLUMNS[: JobRow.__struct_fields__.index("status")]
_PROMOTED_AT_ONCE = 5000


@dataclass(frozen=True)
class WorkerSpec:
    """Who claims: the tasks it knows with their limits, the queues it serves (``None`` for all), and its lease."""

    id: str
    tasks: Mapping[str, Limits]
    queues: Sequence[str] | None
    lease: int

    @cached_property
    def limited(self) -> dict[str, Limits]:
        return {name: each for name, each in self.tasks.items() if each.restrict_starts}

    @cached_property
    def queue_params(self) -> dict[str, Any]:
        return {"queues": list(self.queues or ()), "queue_count": len(self.queues or ())}

    @cached_property
    def params(self) -> dict[str, Any]:
        names = {"tasks": list(self.tasks), "limited": list(self.limited)}
        return {"worker": self.id, "lease": self.lease, "prefetch": False, **names, **self.queue_params}

    def narrowed_to(self, task_names: Iterable[str]) -> Self:
        return replace(self, tasks={name: self.tasks[name] for name in task_names if name in self.tasks})


class Route(Enum):
    """How a claim finds its jobs. All but the direct one need a transaction."""

    DIRECT = auto()
    """One statement takes the first jobs in order."""
    GATED = auto()
    """Limits apply, so the first jobs are read and chosen from."""
    BY_LANE = auto()
    """The way is blocked by many jobs that cannot be taken, so each task and queue gets a look of its own."""


class ClaimRequest(NamedTuple):
    most: int
    """How many jobs to take."""
    free_slots: int
    """How many of those would start at once. Jobs of limited tasks are not taken ahead."""
    route: Route = Route.DIRECT
    promote: bool = False
    """Whether some scheduled job has fallen due."""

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


def rank(job: JobRow) -> tuple[int, int, int]:
    return -job.priority, job.scheduled_at, job.id


def is_served(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    return and_(as_filter(table.c.task_name.in_(sql.values("tasks", Text))), in_served_queue(sql, table))


def in_served_queue(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    is_named = or_(param("queue_count") == constant(0), table.c.queue.in_(sql.values("queues", Text)))
    return as_filter(and_(is_named, ~is_paused(table)))


def is_limited(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    return as_filter(table.c.task_name.in_(sql.values("limited", Text)))


def take(sql: Dialect, ids: Select[Any]) -> Any:
    return (
        update(jobs)
        .where(sql.among(jobs.c.id, ids), or_(~param("prefetch", Boolean), is_prefetchable()))
        .values(
            status=constant("running"),
            fence=jobs.c.fence + constant(1),
            worker_id=param("worker", Text),
            started_at=sql.now,
            lease_until=sql.now + param("lease"),
            prefetched=param("prefetch", Boolean),
        )
        .returning(*_CLAIMED_COLUMNS)
    )


@old_statement
def promote(sql: Dialect) -> Any:
    later = jobs.alias("later")
    due = select(later.c.id).where(has_status("scheduled", later), later.c.scheduled_at <= sql.now)
    batch = due.order_by(later.c.scheduled_at).limit(_PROMOTED_AT_ONCE).with_for_update(skip_locked=True)
    return update(jobs).where(sql.among(jobs.c.id, batch)).values(status=constant("pending")).returning(sql.wake)
