"""Claiming within limits, and past jobs that cannot be taken: read candidates, choose among them, and take those."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, and_, select

from litestar_queues.store.claiming import candidates
from litestar_queues.store.claiming.candidates import Candidate
from litestar_queues.store.claiming.requests import Claim, ClaimRequest, Route, WorkerSpec, rank, take
from litestar_queues.store.claiming.start_checks import Gate
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, old_statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status, to_jobs

_HEAD = 200


class _Choice(NamedTuple):
    ids: list[int]
    more: bool
    gate: Gate


async def claim_through_gate(db: Connection, claimant: WorkerSpec, demand: ClaimRequest) -> Claim:
    await db.lock("lanes")
    at_head = await _choose_at_head(db, claimant, demand) if demand.route is Route.GATED else None
    ids, more, gate = at_head or await _choose_by_lane(db, claimant, demand)
    params = {"worker": claimant.id, "lease": claimant.lease, "prefetch": demand.is_prefetch}
    taken = to_jobs(await db.fetch(_take_by_id, ids=ids, **params)) if ids else []
    for job in sorted((job for job in taken if job.task_name in claimant.limited), key=rank):
        gate.lets_through(job.id, job.task_name)
    await gate.save(db)
    return Claim(*gate.split(taken), more and len(taken) == len(ids), gate.rate_frees_in)


async def _choose_at_head(db: Connection, claimant: WorkerSpec, demand: ClaimRequest) -> _Choice | None:
    """Choose among the first jobs in order, unless too few of those can be taken."""
    found, is_all = await candidates.at_head(db, claimant, _HEAD)
    choice = _choose(found, set(), await _lock_gate(db, claimant, (each[3] for each in found)), claimant, demand)
    if choice.more or is_all:
        return choice
    return choice._replace(more=True) if len(choice.ids) >= _HEAD // 2 else None


async def _choose_by_lane(db: Connection, claimant: WorkerSpec, demand: ClaimRequest) -> _Choice:
    lanes = await candidates.served_lanes(db, claimant)
    gate = await _lock_gate(db, claimant, (task_name for task_name, _ in lanes))
    open_lanes = [lane for lane in lanes if gate.is_open(lane[0])]
    choice = _choose(*await candidates.in_lanes(db, claimant, open_lanes, demand.most), gate, claimant, demand)
    return choice._replace(more=choice.more or len(open_lanes) > demand.most)


async def _lock_gate(db: Connection, claimant: WorkerSpec, task_names: Iterable[str]) -> Gate:
    return await Gate.lock(db, {name: claimant.limited[name] for name in task_names if name in claimant.limited})


def _choose(
    found: list[Candidate], last_known: set[int], gate: Gate, claimant: WorkerSpec, demand: ClaimRequest
) -> _Choice:
    ids: list[int] = []
    limited, trial = claimant.limited, gate.rehearsal()
    for _, _, job_id, task_name, _ in found:
        if task_name not in limited:
            ids.append(job_id)
        elif len(ids) >= demand.free_slots and trial.is_open(task_name):
            return _Choice(ids, True, gate)
        elif trial.lets_through(job_id, task_name):
            ids.append(job_id)
        # Past the last candidate of a lane, the order is no longer known.
        if len(ids) == demand.most or (job_id in last_known and trial.is_open(task_name)):
            return _Choice(ids, True, gate)
    return _Choice(ids, False, gate)


@old_statement
def _take_by_id(sql: Dialect) -> Any:
    chosen = jobs.alias("chosen")
    still_due = and_(sql.among(chosen.c.id, sql.values("ids", BigInteger)), as_filter(has_status("pending", chosen)))
    return take(sql, select(chosen.c.id).where(still_due).with_for_update(skip_locked=True))
