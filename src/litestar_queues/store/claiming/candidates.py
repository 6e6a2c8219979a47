"""The pending jobs that a gated claim chooses from: the first in order, or the first of each lane."""

from collections import Counter
from operator import itemgetter
from typing import Any, TypeAlias

from sqlalchemy import Text, select

from litestar_queues.store.claiming.requests import WorkerSpec, in_served_queue
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status, in_order
from litestar_queues.store.jobs.lanes import in_lane, pending_tails

TaskAndQueue: TypeAlias = tuple[str, str]
Candidate: TypeAlias = tuple[int, int, int, str, str]
"""A job's rank, which ends with its id, and then its task and queue."""

_BUDGET, _LONG_LANES = 2000, 3
_lane_of = itemgetter(3, 4)


async def at_head(db: Connection, claimant: WorkerSpec, depth: int) -> tuple[list[Candidate], bool]:
    """Return those of the first jobs that the claimant serves, in order, and whether no job lies beyond."""
    rows: Any = await db.fetch(_select_head, depth=depth, **claimant.queue_params)
    return sorted(row[:5] for row in rows if row[5] and row[3] in claimant.tasks), len(rows) < depth


async def served_lanes(db: Connection, claimant: WorkerSpec) -> list[TaskAndQueue]:
    lanes = await db.fetch(_select_lanes, **claimant.queue_params)
    return [(task_name, queue) for task_name, queue in lanes if task_name in claimant.tasks]


async def in_lanes(
    db: Connection, claimant: WorkerSpec, lanes: list[TaskAndQueue], most: int
) -> tuple[list[Candidate], set[int]]:
    """Return the first jobs of lanes in order, and the last one read of each lane that may hold more.

    Lanes share a budget of rows. Those that run out first get a second, or many short lanes would ration a long one.
    """
    if len(lanes) > most:
        lanes = list(map(_lane_of, await _read(db, lanes, 1)))[:most]
    rows, last = await _share_budget(db, lanes, most) if lanes else ([], {})
    long_lanes = [lane for lane in last if lane[0] not in claimant.limited][:_LONG_LANES]
    if long_lanes and len(lanes) > len(long_lanes) and len(lanes) * most > _BUDGET:
        deeper, last_of_long = await _share_budget(db, long_lanes, most)
        rows = sorted([row for row in rows if _lane_of(row) not in long_lanes] + deeper)
        last = {lane: job_id for lane, job_id in last.items() if lane not in long_lanes} | last_of_long
    return rows, set(last.values())


async def _share_budget(
    db: Connection, lanes: list[TaskAndQueue], most: int
) -> tuple[list[Candidate], dict[TaskAndQueue, int]]:
    depth = min(most, -(-_BUDGET // len(lanes)))
    rows = await _read(db, lanes, depth)
    lane_of_each = list(map(_lane_of, rows))
    last, sizes = dict(zip(lane_of_each, rows, strict=True)), Counter(lane_of_each)
    return rows, {_lane_of(row): row[2] for row in sorted(last.values()) if sizes[_lane_of(row)] == depth}


async def _read(db: Connection, lanes: list[TaskAndQueue], depth: int) -> list[Candidate]:
    rows: list[Any] = sorted(map(tuple, await db.fetch(_select_in_lanes, rows=lanes, depth=depth)))
    return rows


_CANDIDATES = select(-jobs.c.priority, jobs.c.scheduled_at, jobs.c.id, jobs.c.task_name, jobs.c.queue)


@old_statement
def _select_head(sql: Dialect) -> Any:
    first = _CANDIDATES.where(has_status("pending")).order_by(*in_order(jobs)).limit(param("depth"))
    return first.add_columns(in_served_queue(sql, jobs))


@old_statement
def _select_lanes(sql: Dialect) -> Any:
    is_tail = sql.among(jobs.c.id, pending_tails(sql))
    return select(jobs.c.task_name, jobs.c.queue).where(is_tail, in_served_queue(sql, jobs))


@old_statement
def _select_in_lanes(sql: Dialect) -> Any:
    lanes = sql.rows(task_name=Text, queue=Text)
    first = in_lane(sql, lanes.c.task_name, lanes.c.queue).limit(param("depth")).correlate(lanes)
    return _CANDIDATES.select_from(lanes.join(jobs, sql.among(jobs.c.id, first)))
