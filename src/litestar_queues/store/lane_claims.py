"""Claiming by lane, which keeps to limits and passes over blocked jobs without reading them."""

from collections import Counter
from typing import Any

from sqlalchemy import BigInteger, Text, and_, select

from litestar_queues.store.admission import Gate
from litestar_queues.store.claimant import Claim, Claimant, Demand, is_served, rank, take
from litestar_queues.store.database import Connection
from litestar_queues.store.job_rows import has_status, to_jobs
from litestar_queues.store.lanes import in_lane, in_order, pending_heads
from litestar_queues.store.statements import Dialect, as_filter, param, statement
from litestar_queues.store.tables import jobs

_CANDIDATES, _LONG_LANES = 2000, 3


async def claim_by_lane(db: Connection, claimant: Claimant, demand: Demand) -> Claim:
    await db.lock("lanes")
    lanes = [tuple(lane) for lane in await db.fetch(_select_lanes, **claimant.params)]
    gate = await Gate.lock(db, {name: claimant.limited[name] for name, _ in lanes if name in claimant.limited})
    open_lanes = [lane for lane in lanes if gate.is_open(lane[0])]
    lanes = open_lanes[: demand.most]
    candidates, last_known = await _read_lanes(db, lanes, demand.most, claimant) if lanes else ([], set())

    chosen: list[int] = []
    more, trial = False, gate.rehearsal()
    for *_, job_id, task_name, _ in candidates:
        if task_name in claimant.limited and len(chosen) >= demand.free_slots and trial.is_open(task_name):
            more = True
            break
        if trial.lets_through(job_id, task_name):
            chosen.append(job_id)
        # Past the last candidate of a lane, the order is no longer known.
        if more := len(chosen) == demand.most or (job_id in last_known and trial.is_open(task_name)):
            break
    taken = to_jobs(await db.fetch(_take_by_id, ids=chosen, **claimant.params)) if chosen else []
    for job in sorted(taken, key=rank):
        gate.lets_through(job.id, job.task_name)
    await gate.save(db)
    running, dropped = gate.split(taken)
    return Claim(running, dropped, more or len(open_lanes) > len(lanes), gate.rate_frees_in)


async def _read_lanes(
    db: Connection, lanes: list[tuple[Any, ...]], most: int, claimant: Claimant
) -> tuple[list[tuple[Any, ...]], set[int]]:
    """Return the first jobs of lanes in order, and the last one read of each lane that may hold more.

    Lanes share a budget of rows. Those that run out first get a second, or many short lanes would ration a long one.
    """

    async def read(wanted: list[tuple[Any, ...]]) -> tuple[list[tuple[Any, ...]], dict[tuple[Any, ...], int]]:
        depth = min(most, -(-_CANDIDATES // len(wanted)))
        rows = sorted(map(tuple, await db.fetch(_select_candidates, rows=wanted, depth=depth)))
        seen: Counter[tuple[Any, ...]] = Counter()
        last = {}
        for row in rows:
            seen[lane := row[3:]] += 1
            if seen[lane] == depth:
                last[lane] = row[2]
        return rows, last

    rows, last = await read(lanes)
    long_lanes = [lane for lane in last if lane[0] not in claimant.limited][:_LONG_LANES]
    if long_lanes and len(lanes) > len(long_lanes) and len(lanes) * most > _CANDIDATES:
        deeper, last_of_long = await read(long_lanes)
        rows = sorted([row for row in rows if row[3:] not in long_lanes] + deeper)
        last = {lane: job_id for lane, job_id in last.items() if lane not in long_lanes} | last_of_long
    return rows, set(last.values())


@statement
def _select_lanes(sql: Dialect) -> Any:
    is_head = sql.among(jobs.c.id, pending_heads(sql))
    return select(jobs.c.task_name, jobs.c.queue).where(is_head, is_served(sql, jobs)).order_by(*in_order(jobs))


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
