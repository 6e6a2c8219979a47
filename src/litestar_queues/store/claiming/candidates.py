"""Choosing jobs lane by lane, when many that a worker cannot take lie at the head of the order."""

from bisect import bisect
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from itertools import count
from typing import Any, NamedTuple, Unpack

from sqlalchemy import Text, select

from litestar_queues.store.claiming.requests import WorkerParams, WorkerSpec, in_served_queue
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import for_each
from litestar_queues.store.jobs.lanes import in_lane, pending_tails

_BUDGET, _LONG_LANES = 2000, 3
PendingLane = tuple[str, str]
"""A lane's task and queue."""


class Candidate(NamedTuple):
    """These sort in the order of claims."""

    negated_priority: int
    has_had_turn: bool
    queue: str
    scheduled_at: int
    id: int
    task_name: str

    @property
    def lane(self) -> PendingLane:
        return self.task_name, self.queue


async def find_lanes(db: Connection, worker: WorkerSpec) -> list[PendingLane]:
    return [lane for lane in await _select_lanes(db, **worker.params) if lane[0] in worker.tasks]


async def choose(
    db: Connection, lanes: list[PendingLane], most: int, turns: Mapping[int, str], room: Mapping[str, int] | None
) -> tuple[list[Candidate], bool]:
    """Return the next jobs of these lanes, and whether there may be more."""

    async def first_of(lanes: list[PendingLane], depth: int) -> list[Candidate]:
        return sorted(
            Candidate(-priority, queue <= turns.get(priority, ""), queue, due, job_id, task_name)
            for priority, queue, due, job_id, task_name in await _select_first(db, rows=lanes, depth=depth)
        )

    has_more_lanes = len(lanes) > most
    if has_more_lanes:
        lanes = [each.lane for each in (await first_of(lanes, 1))[:most]]
    found, last_known = await _read(first_of, lanes, most)
    # Lanes share a budget of rows. Those that run out first get a second, or many short lanes would ration a long one.
    if last_known and len(lanes) * most > _BUDGET:
        long_lanes = [each.lane for each in last_known[:_LONG_LANES]]
        deeper, last_of_long = await _read(first_of, long_lanes, most)
        found = sorted([each for each in found if each.lane not in long_lanes] + deeper)
        last_known = sorted(last_known[_LONG_LANES:] + last_of_long)
    # Past the last candidate of a lane that holds more, the order is not known.
    chosen = found[: min(most, bisect(found, last_known[0]) if last_known else most)]
    if room:
        places = {queue: count() for queue in room}
        chosen = [each for each in chosen if next(places[each.queue]) < room[each.queue]]
    return chosen, has_more_lanes or bool(last_known) or len(found) > len(chosen)


async def _read(
    first_of: Callable[[list[PendingLane], int], Awaitable[list[Candidate]]], lanes: list[PendingLane], most: int
) -> tuple[list[Candidate], list[Candidate]]:
    """Return the first jobs of lanes, and the last one read of each lane that may hold more. Both are in order."""
    if not lanes:
        return [], []
    depth = min(most, -(-_BUDGET // len(lanes)))
    found = await first_of(lanes, depth)
    lane_of_each = [each.lane for each in found]
    last, sizes = dict(zip(lane_of_each, found, strict=True)), Counter(lane_of_each)
    return found, sorted(each for lane, each in last.items() if sizes[lane] == depth)


@statement(tuple[str, str])
def _select_lanes(sql: Dialect, **worker: Unpack[WorkerParams]) -> Any:
    is_tail = sql.among(jobs.c.id, pending_tails(sql))
    return select(jobs.c.task_name, jobs.c.queue).where(is_tail, in_served_queue(sql, jobs))


@statement(tuple[int, str, int, int, str])
def _select_first(sql: Dialect, *, rows: list[PendingLane], depth: int) -> Any:
    lanes = sql.rows(task_name=Text, queue=Text)
    first = in_lane(sql, jobs.alias("other"), lanes.c.task_name, lanes.c.queue).limit(depth)
    shown = select(jobs.c.priority, jobs.c.queue, jobs.c.scheduled_at, jobs.c.id, jobs.c.task_name)
    return for_each(sql, lanes, first, shown)
