"""Taking due jobs, by priority and then by due time.

Usually one statement takes the first jobs in that order. When the way is blocked by jobs that this worker cannot
take, or limits apply, the claim goes *by lane* instead: one look at each pair of task and queue that has jobs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, FromClause, Select, Text, and_, func, or_, select, update

from litestar_queues.records import JobRow
from litestar_queues.store.admission import Gate, admit
from litestar_queues.store.database import Connection
from litestar_queues.store.endings import Outcome
from litestar_queues.store.job_rows import COLUMNS, has_status, to_jobs
from litestar_queues.store.lanes import pinned
from litestar_queues.store.statements import Dialect, as_filter, constant, in_namespace, param, statement
from litestar_queues.store.tables import jobs, paused_queues
from litestar_queues.tasks.options import Limits

_CLAIMED_COLUMNS = COLUMNS[: JobRow.__struct_fields__.index("status")]
_PROMOTED_AT_ONCE = 5000
_SURVEYED = 1000
_CANDIDATES, _LONG_LANES = 2000, 3


@dataclass(frozen=True)
class Claimant:
    """Who claims: the tasks it knows with their limits, the queues it serves (``None`` for all), and its lease."""

    id: str
    tasks: Mapping[str, Limits]
    queues: Sequence[str] | None
    lease: int

    @cached_property
    def limited(self) -> dict[str, Limits]:
        return {name: each for name, each in self.tasks.items() if each.restrict_starts}

    @cached_property
    def params(self) -> dict[str, Any]:
        names = {"tasks": list(self.tasks), "limited": list(self.limited), "queues": list(self.queues or ())}
        return {"worker": self.id, "lease": self.lease, "queue_count": len(self.queues or ()), **names}


class Demand(NamedTuple):
    most: int
    """How many jobs to take."""
    free_slots: int
    """How many of those would start at once. Jobs of limited tasks are not taken ahead."""
    by_lane: bool = False
    promote: bool = False
    """Whether some scheduled job has fallen due."""


@dataclass
class Claim:
    jobs: list[JobRow] = field(default_factory=list)
    refused: list[Outcome] = field(default_factory=list)
    """Jobs that were taken but must not run: expired, dropped or skipped. Their outcomes are still to be stored."""
    more: bool = False
    """Whether another claim right away is likely to find jobs."""
    rate_frees_in: int | None = None


class Outlook(NamedTuple):
    has_work: bool
    by_lane: bool
    next_due_in: int | None


async def claim(db: Connection, claimant: Claimant, demand: Demand) -> Claim:
    """Take jobs. A claim by lane needs a transaction."""
    if demand.promote:
        await db.fetch(_promote)
    if demand.by_lane:
        taken = await _claim_by_lane(db, claimant, demand)
    else:
        rows = to_jobs(await db.fetch(_take_in_order, count=demand.most, **claimant.params))
        taken = Claim(rows, more=len(rows) == demand.most)
    taken.jobs.sort(key=_rank)
    taken.jobs, refused = await admit(db, taken.jobs)
    taken.refused += refused
    return taken


async def claim_job(db: Connection, claimant: Claimant, job_id: int, except_queues: Sequence[str]) -> Claim:
    """Take one named job if it is due, in one statement. A limited task's job is left where it is."""
    params = claimant.params | {"id": job_id, "except_queues": list(except_queues)}
    return Claim(*await admit(db, to_jobs(await db.fetch(_take_named, **params))))


async def claim_job_within_limits(db: Connection, claimant: Claimant, job: JobRow) -> Claim:
    """Take one named job if it is due and its task's limits allow. This needs a transaction."""
    gate = await _lock_gate(db, claimant, job.task_name)
    params = claimant.params | {"id": job.id, "except_queues": [], "limited": []}
    rows = await db.fetch(_take_named, **params) if gate.is_open(job.task_name) else []
    running, dropped = gate.split([each for each in to_jobs(rows) if gate.lets_through(each.id, each.task_name)])
    await gate.save(db)
    running, refused = await admit(db, running)
    return Claim(running, dropped + refused, rate_frees_in=gate.rate_frees_in)


async def ask_limits(db: Connection, claimant: Claimant, task_name: str) -> tuple[bool, int | None]:
    """Return whether a job of this task would be taken now, and how soon a spent rate frees up."""
    gate = await _lock_gate(db, claimant, task_name)
    return gate.is_open(task_name), gate.rate_frees_in


async def _lock_gate(db: Connection, claimant: Claimant, task_name: str) -> Gate:
    await db.fetch(_promote)  # Puts every due job in its lane, where the next in line is looked for.
    await db.lock("lanes")
    return await Gate.lock(db, {task_name: claimant.tasks[task_name]})


async def survey(db: Connection, claimant: Claimant) -> Outlook:
    """Look at the head of the order, and at when the next scheduled job falls due."""
    [(seen, served, limited, next_due_in)] = await db.fetch(_survey, **claimant.params)
    return Outlook(served > limited, limited > 0 or seen - served >= _SURVEYED // 2, next_due_in)


async def _claim_by_lane(db: Connection, claimant: Claimant, demand: Demand) -> Claim:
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
    for job in sorted(taken, key=_rank):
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


def _rank(job: JobRow) -> tuple[int, int, int]:
    return -job.priority, job.scheduled_at, job.id


def _in_order(table: FromClause) -> tuple[ColumnElement[Any], ...]:
    return table.c.priority.desc(), table.c.scheduled_at, table.c.id


def _is_served(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    return as_filter(
        and_(
            table.c.task_name.in_(sql.values("tasks", Text)),
            or_(param("queue_count") == constant(0), table.c.queue.in_(sql.values("queues", Text))),
            table.c.queue.not_in(select(paused_queues.c.queue).where(in_namespace(paused_queues))),
        )
    )


def _is_limited(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    return as_filter(table.c.task_name.in_(sql.values("limited", Text)))


def _take(sql: Dialect, ids: Select[Any]) -> Any:
    return (
        update(jobs)
        .where(sql.among(jobs.c.id, ids))
        .values(
            status=constant("running"),
            fence=jobs.c.fence + constant(1),
            worker_id=param("worker", Text),
            started_at=sql.now,
            lease_until=sql.now + param("lease"),
        )
        .returning(*_CLAIMED_COLUMNS)
    )


@statement
def _take_in_order(sql: Dialect) -> Any:
    ready = jobs.alias("ready")
    first = select(ready.c.id).where(has_status("pending", ready), _is_served(sql, ready)).order_by(*_in_order(ready))
    # A limited job keeps its place but is not taken: the short claim that results leads to one by lane.
    return _take(sql, first.limit(param("count")).with_for_update(skip_locked=True)).where(~_is_limited(sql, jobs))


@statement
def _take_by_id(sql: Dialect) -> Any:
    chosen = jobs.alias("chosen")
    still_due = and_(sql.among(chosen.c.id, sql.values("ids", BigInteger)), as_filter(has_status("pending", chosen)))
    return _take(sql, select(chosen.c.id).where(still_due).with_for_update(skip_locked=True))


@statement
def _take_named(sql: Dialect) -> Any:
    job = jobs.alias("job")
    is_due = and_(or_(has_status("pending", job), has_status("scheduled", job)), job.c.scheduled_at <= sql.now)
    is_ours = and_(_is_served(sql, job), ~_is_limited(sql, job), job.c.queue.not_in(sql.values("except_queues", Text)))
    # It waits for a lock: a delivery often arrives while its own dispatch is being recorded.
    return _take(sql, select(job.c.id).where(job.c.id == param("id"), as_filter(is_due & is_ours)).with_for_update())


@statement
def _promote(sql: Dialect) -> Any:
    later = jobs.alias("later")
    due = select(later.c.id).where(has_status("scheduled", later), later.c.scheduled_at <= sql.now)
    batch = due.order_by(later.c.scheduled_at).limit(_PROMOTED_AT_ONCE).with_for_update(skip_locked=True)
    return update(jobs).where(sql.among(jobs.c.id, batch)).values(status=constant("pending")).returning(sql.wake)


@statement
def _survey(sql: Dialect) -> Any:
    head = select(jobs.c.task_name, jobs.c.queue).where(has_status("pending")).order_by(*_in_order(jobs))
    seen = head.limit(_SURVEYED).subquery()
    next_due = select(jobs.c.scheduled_at).where(has_status("scheduled")).order_by(jobs.c.scheduled_at).limit(1)
    served = _is_served(sql, seen)
    return select(
        func.count(),
        func.count().filter(served),
        func.count().filter(served, _is_limited(sql, seen)),
        next_due.scalar_subquery() - sql.now,
    ).select_from(seen)


def lane_heads(sql: Dialect) -> Select[Any]:
    """Hop through the index from the head of one lane to the next, whatever lies between."""
    head, other = jobs.alias("head"), jobs.alias("other")

    def first(*conditions: ColumnElement[bool]) -> Any:
        pending = select(other.c.id).where(has_status("pending", other), *conditions).correlate(head)
        return pending.order_by(other.c.task_name, other.c.queue, *_in_order(other)).limit(1).scalar_subquery()

    heads = select(first().label("id")).cte("heads", recursive=True)
    next_queue = first(other.c.task_name == head.c.task_name, other.c.queue > head.c.queue)
    next_task = first(other.c.task_name > head.c.task_name)
    heads = heads.union_all(select(func.coalesce(next_queue, next_task)).where(sql.looked_up(head.c.id, heads.c.id)))
    return select(heads.c.id)


@statement
def _select_lanes(sql: Dialect) -> Any:
    is_head = sql.among(jobs.c.id, lane_heads(sql))
    return select(jobs.c.task_name, jobs.c.queue).where(is_head, _is_served(sql, jobs)).order_by(*_in_order(jobs))


def in_lane(sql: Dialect, task_name: ColumnElement[str], queue: ColumnElement[str]) -> Select[Any]:
    """The ids of one lane's jobs, in order."""
    other = jobs.alias("other")
    is_in_lane = and_(has_status("pending", other), other.c.task_name == task_name, pinned(sql, other.c.queue, queue))
    return select(other.c.id).where(is_in_lane).order_by(other.c.queue, *_in_order(other))


@statement
def _select_candidates(sql: Dialect) -> Any:
    lanes = sql.rows(task_name=Text, queue=Text)
    first = in_lane(sql, lanes.c.task_name, lanes.c.queue).limit(param("depth")).correlate(lanes)
    candidates = select(-jobs.c.priority, jobs.c.scheduled_at, jobs.c.id, jobs.c.task_name, jobs.c.queue)
    return candidates.select_from(lanes.join(jobs, sql.among(jobs.c.id, first)))
