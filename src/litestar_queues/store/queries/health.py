"""What a health check reads. Nothing here looks at more than a few thousand jobs, however many there are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Text, and_, func, or_, select, union_all

from litestar_queues.jobs.options import Limits
from litestar_queues.store.claiming.rates import Window
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, old_statement, param
from litestar_queues.store.db.tables import jobs, processes, rate_windows, schedules
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.lanes import pending_heads
from litestar_queues.store.processes.registry import is_lost
from litestar_queues.store.schedules.occurrences import EXISTS, with_occurrences

_SAMPLE = 1000
_ENABLED = and_(EXISTS, ~schedules.c.paused)


class DueLane(NamedTuple):
    """The due jobs of one task in one queue, as the first of them show it."""

    task_name: str
    queue: str
    due_at: int
    undispatched_since: int | None
    """The earliest due time of those for which no dispatch stands."""
    check_at: int
    """When maintenance should have asked after their dispatches."""


async def find_lanes(db: Connection, lease: int) -> list[DueLane]:
    """Return the lanes that have work for a worker: due jobs, or jobs whose worker is lost. The oldest come first."""
    return [DueLane(*row) for row in await db.fetch(_select_lanes, lease=lease)]


async def find_moving_queues(db: Connection, since: int) -> set[str]:
    """Return the queues in which a job is running, or has run since a time."""
    return {queue for (queue,) in await db.fetch(_select_moving, since=since)}


async def find_held_tasks(db: Connection, limits: Mapping[str, Limits], now: int) -> list[str]:
    """Return the tasks whose jobs may be waiting on a limit. Of a task that ``limits`` lacks, any limit is possible."""
    running = [name for (name,) in await db.fetch(_select_running_tasks)]
    held = [name for name in running if name not in limits or limits[name].max_concurrent]
    for name, spent in await db.fetch(_select_windows):
        if name not in limits or (
            (rate := limits[name].rate_limit)
            and Window(name, msgspec.json.decode(spent), None, now).room(rate) < rate.amount
        ):
            held.append(name)
    return held


async def find_timings(db: Connection) -> list[str]:
    """Return the distinct timings of the enabled schedules."""
    return [timing for (timing,) in await db.fetch(_select_timings)]


async def find_with_timings(db: Connection, timings: list[str], limit: int) -> list[tuple[str, str]]:
    return [(name, timing) for name, timing in await db.fetch(_select_with_timings, timings=timings, limit=limit)]


async def find_orphaned(db: Connection, known_tasks: list[str], limit: int) -> list[tuple[str, str]]:
    """Return the names and tasks of enabled schedules whose tasks are not among those given."""
    return [(name, task) for name, task in await db.fetch(_select_orphaned, tasks=known_tasks, limit=limit)]


async def find_failing(db: Connection, streak: int, limit: int) -> list[tuple[str, int]]:
    return [(name, count) for name, count in await db.fetch(_select_failing, streak=streak, limit=limit)]


async def find_flipping(db: Connection, flips: int, since: int, limit: int) -> list[tuple[str, int]]:
    """Return the declared schedules that have lately gone back and forth between definitions, and how often."""
    return [(name, count) for name, count in await db.fetch(_select_flipping, flips=flips, since=since, limit=limit)]


async def find_disputed(db: Connection, started_before: int, limit: int) -> list[str]:
    """Return the declared schedules on which live processes, all started before a time, disagree."""
    seen: dict[str, str] = {}
    disputed = set()
    for (declares,) in await db.fetch(_select_declares, before=started_before):
        for name, fingerprint in msgspec.json.decode(declares).items():
            if seen.setdefault(name, fingerprint) != fingerprint:
                disputed.add(name)
    rows = await db.fetch(_select_declared, names=sorted(disputed), limit=limit) if disputed else ()
    return [name for (name,) in rows]


async def find_overdue(
    db: Connection, before: int, tasks: list[str], except_queues: list[str], lease: int, limit: int
) -> list[tuple[str, int, str | None]]:
    """Return name, due time and queue of these tasks' late schedules. One that lost its occurrence has no queue."""
    params = {"before": before, "tasks": tasks, "except_queues": except_queues, "lease": lease, "limit": limit}
    return [(name, due, queue) for name, due, queue in await db.fetch(_select_overdue, **params)]


@old_statement
def _select_lanes(sql: Dialect) -> Any:
    is_dispatched = and_(jobs.c.dispatch_fence == jobs.c.fence, jobs.c.dispatch_name.is_not(None))
    check_at = func.coalesce(jobs.c.dispatch_check_at, jobs.c.scheduled_at).label("check_at")
    shown = select(
        jobs.c.task_name, jobs.c.queue, jobs.c.scheduled_at, as_filter(is_dispatched).label("sent"), check_at
    )
    samples = [
        shown.where(sql.among(jobs.c.id, pending_heads(sql).limit(_SAMPLE))),
        # Only a worker makes a due job pending.
        shown.where(has_status("scheduled"), jobs.c.scheduled_at <= sql.now).order_by(jobs.c.scheduled_at),
        shown.where(is_lost(sql)),
    ]
    job = union_all(*(select(each.limit(_SAMPLE).subquery()) for each in samples)).subquery().c
    due_at = func.min(job.scheduled_at)
    lanes = select(job.task_name, job.queue, due_at, due_at.filter(~job.sent), func.min(job.check_at))
    return lanes.group_by(job.task_name, job.queue).order_by(due_at)


@old_statement
def _select_moving(sql: Dialect) -> Any:
    def lately(ending: str) -> Any:
        ended = select(jobs.c.queue).where(has_status(ending), jobs.c.finished_at >= param("since"))
        return ended.order_by(jobs.c.finished_at.desc())

    samples = [select(jobs.c.queue).where(has_status("running")), lately("completed"), lately("failed")]
    return select(union_all(*(select(each.limit(_SAMPLE).subquery()) for each in samples)).subquery()).distinct()


@old_statement
def _select_running_tasks(sql: Dialect) -> Any:
    return select(jobs.c.task_name).where(has_status("running"), jobs.c.worker_id.is_not(None)).distinct()


@old_statement
def _select_windows(sql: Dialect) -> Any:
    window = rate_windows.c
    return select(window.task_name, window.spent).where(in_namespace(rate_windows), window.kind == constant("starts"))


def _enabled(condition: ColumnElement[bool], *columns: Any) -> Any:
    # In no order: matches are rare, and a plain scan is far quicker than one through the key.
    return select(schedules.c.name, *columns).where(_ENABLED, condition).limit(param("limit"))


@old_statement
def _select_timings(sql: Dialect) -> Any:
    return select(schedules.c.timing).where(_ENABLED).distinct()


@old_statement
def _select_with_timings(sql: Dialect) -> Any:
    return _enabled(as_filter(schedules.c.timing.in_(sql.values("timings", Text))), schedules.c.timing)


@old_statement
def _select_orphaned(sql: Dialect) -> Any:
    return _enabled(schedules.c.task_name.not_in(sql.values("tasks", Text)), schedules.c.task_name)


@old_statement
def _select_failing(sql: Dialect) -> Any:
    return _enabled(schedules.c.failure_streak >= param("streak"), schedules.c.failure_streak)


def _declared(*conditions: ColumnElement[bool]) -> Any:
    """Retired ones too: that one version has no schedule may be the disagreement."""
    is_declared = and_(in_namespace(schedules), schedules.c.declared)
    return select(schedules.c.name).where(is_declared, *conditions).limit(param("limit"))


@old_statement
def _select_declared(sql: Dialect) -> Any:
    return _declared(sql.among(schedules.c.name, sql.values("names", Text)))


@old_statement
def _select_flipping(sql: Dialect) -> Any:
    flips = schedules.c.flips
    return _declared(flips >= param("flips"), schedules.c.flipped_at > param("since")).add_columns(flips)


@old_statement
def _select_declares(sql: Dialect) -> Any:
    process = processes.c
    is_live = and_(in_namespace(processes), process.lease_until >= sql.now, process.declares.is_not(None))
    return select(process.declares).where(is_live, process.started_at <= param("before")).distinct()


@old_statement
def _select_overdue(sql: Dialect) -> Any:
    is_waiting = or_(jobs.c.status != constant("running"), is_lost(sql))
    is_late = and_(jobs.c.scheduled_at <= param("before"), jobs.c.queue.not_in(sql.values("except_queues", Text)))
    is_late = or_(is_late, jobs.c.unfit_count > constant(0))
    has_stalled = and_(
        schedules.c.slot <= param("before"),
        as_filter(schedules.c.task_name.in_(sql.values("tasks", Text))),
        or_(jobs.c.id.is_(None), and_(is_late, is_waiting)),
    )
    due = func.coalesce(jobs.c.scheduled_at, schedules.c.slot)
    return _enabled(has_stalled, due, jobs.c.queue).select_from(with_occurrences(sql))
