"""Claiming by lane, which keeps to limits and passes over blocked jobs without reading them."""

from collections import Counter
from operator import itemgetter
from typing import Any, TypeAlias

from sqlalchemy import BigInteger, Text, and_, select

from litestar_queues.store.admission import Gate
from litestar_queues.store.claimant import Claim, Claimant, Demand, in_served_queue, rank, take
from litestar_queues.store.database import Connection
from litestar_queues.store.job_rows import has_status, to_jobs
from litestar_queues.store.lanes import in_lane, in_order, pending_heads
from litestar_queues.store.statements import Dialect, as_filter, param, statement
from litestar_queues.store.tables import jobs

_CANDIDATES, _LONG_LANES = 2000, 3

_Lane: TypeAlias = tuple[str, str]
_Candidate: TypeAlias = tuple[int, int, int, str, str]
"""A job's rank, which ends with its id, and then its lane."""
_lane_of = itemgetter(3, 4)


async def claim_by_lane(db: Connection, claimant: Claimant, demand: Demand) -> Claim:
    await db.lock("lanes")
    served = await db.fetch(_select_lanes, **claimant.queue_params)
    lanes = [(name, queue) for name, queue in served if name in claimant.tasks]
    gate = await Gate.lock(db, {name: claimant.limited[name] for name, _ in lanes if name in claimant.limited})
    open_lanes = [lane for lane in lanes if gate.is_open(lane[0])]
    lanes = open_lanes[: demand.most]
    candidates, last_known = await _read_lanes(db, lanes, demand.most, claimant) if lanes else ([], set())
    chosen, more = _choose(candidates, last_known, gate.rehearsal(), claimant, demand)
    taken = to_jobs(await db.fetch(_take_by_id, ids=chosen, worker=claimant.id, lease=claimant.lease)) if chosen else []
    for job in sorted((job for job in taken if job.task_name in claimant.limited), key=rank):
        gate.lets_through(job.id, job.task_name)
    await gate.save(db)
    running, dropped = gate.split(taken)
    return Claim(running, dropped, more or len(open_lanes) > len(lanes), gate.rate_frees_in)


def _choose(
    candidates: list[_Candidate], last_known: set[int], trial: Gate, claimant: Claimant, demand: Demand
) -> tuple[list[int], bool]:
    """Return the ids to take, and whether more could follow."""
    chosen: list[int] = []
    limited = claimant.limited
    for _, _, job_id, task_name, _ in candidates:
        if task_name not in limited:
            chosen.append(job_id)
        elif len(chosen) >= demand.free_slots and trial.is_open(task_name):
            return chosen, True
        elif trial.lets_through(job_id, task_name):
            chosen.append(job_id)
        # Past the last candidate of a lane, the order is no longer known.
        if len(chosen) == demand.most or (job_id in last_known and trial.is_open(task_name)):
            return chosen, True
    return chosen, False


async def _read_lanes(
    db: Connection, lanes: list[_Lane], most: int, claimant: Claimant
) -> tuple[list[_Candidate], set[int]]:
    """Return the first jobs of lanes in order, and the last one read of each lane that may hold more.

    Lanes share a budget of rows. Those that run out first get a second, or many short lanes would ration a long one.
    """

    async def read(wanted: list[_Lane]) -> tuple[list[_Candidate], dict[_Lane, int]]:
        depth = min(most, -(-_CANDIDATES // len(wanted)))
        rows: list[Any] = sorted(map(tuple, await db.fetch(_select_candidates, rows=wanted, depth=depth)))
        lane_of_each = list(map(_lane_of, rows))
        last, sizes = dict(zip(lane_of_each, rows, strict=True)), Counter(lane_of_each)
        return rows, {_lane_of(row): row[2] for row in sorted(last.values()) if sizes[_lane_of(row)] == depth}

    rows, last = await read(lanes)
    long_lanes = [lane for lane in last if lane[0] not in claimant.limited][:_LONG_LANES]
    if long_lanes and len(lanes) > len(long_lanes) and len(lanes) * most > _CANDIDATES:
        deeper, last_of_long = await read(long_lanes)
        rows = sorted([row for row in rows if _lane_of(row) not in long_lanes] + deeper)
        last = {lane: job_id for lane, job_id in last.items() if lane not in long_lanes} | last_of_long
    return rows, set(last.values())


@statement
def _select_lanes(sql: Dialect) -> Any:
    is_head = sql.among(jobs.c.id, pending_heads(sql))
    return select(jobs.c.task_name, jobs.c.queue).where(is_head, in_served_queue(sql, jobs)).order_by(*in_order(jobs))


@statement
def _select_candidates(sql: Dialect) -> Any:
    lanes = sql.rows(task_name=Text, queue=Text)
    first = in_lane(sql, lanes.c.task_name, lanes.c.queue).limit(param("depth")).correlate(lanes)
    candidates = select(-jobs.c.priority, jobs.c.scheduled_at, jobs.c.id, jobs.c.task_name, jobs.c.queue)
    return candidates.select_from(lanes.join(jobs, sql.among(jobs.c.id, first)))


@statement
def _take_by_id(sql: Dialect) -> Any:
    chosen = jobs.alias("chosen")
    still_due = and_(sql.among(chosen.c.id, sql.values("ids", BigInteger)), as_filter(has_status("pending", chosen)))
    return take(sql, select(chosen.c.id).where(still_due).with_for_update(skip_locked=True))
