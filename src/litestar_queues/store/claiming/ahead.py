"""The jobs that must run before another can end: those ahead of it under its key or in its order, and its children."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from sqlalchemy import BigInteger, case, select

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.rows import BEHIND_JOB
from litestar_queues.store.claiming.requests import WorkerSpec
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows

K = TypeVar("K")

_MOST_CHILDREN, _MOST_JOBS = 20, 5000


class Waits(msgspec.Struct, gc=False):
    """What one active job waits for."""

    waiting_for: str | None
    is_child: bool
    ahead: list[int] = []
    children: list[int] = []


async def with_those_ahead(db: Connection, worker: WorkerSpec, groups: Mapping[K, list[int]]) -> dict[K, list[int]]:
    """Add to each group of ids the jobs that they wait for, and those that these wait for in turn."""
    waits = await find_waits(db, worker.tasks, {job_id for ids in groups.values() for job_id in ids})
    return {key: _reached(ids, waits) for key, ids in groups.items()}


async def find_waits(db: Connection, tasks: Mapping[str, Limits], ids: set[int]) -> dict[int, Waits]:
    """Return the waits of these jobs, and of those that they wait for."""
    waits: dict[int, Waits] = {}
    new, seen = ids, set(ids)
    while new:
        found = {}
        for job_id, task_name, limit_key, next_id, waiting_for, is_child in await _select_waits(db, ids=list(new)):
            found[job_id], limits = Waits(waiting_for, is_child), tasks.get(task_name)
            if next_id and next_id != job_id and limits and limits.partition and limits.partition.ordered:
                found[job_id].ahead.append(next_id)
            if limit_key and limit_key.startswith(BEHIND_JOB):
                found[job_id].ahead.append(int(limit_key.removeprefix(BEHIND_JOB)))
        suspended = [(job_id,) for job_id, each in found.items() if each.waiting_for]
        for job_id, child_id in await _select_children(db, rows=suspended) if suspended else ():
            found[job_id].children.append(child_id)
        waits |= found
        further = {job_id for each in found.values() for job_id in each.ahead + each.children}
        new = further - seen if len(seen) < _MOST_JOBS else set()
        seen |= new
    return waits


def _reached(ids: list[int], waits: Mapping[int, Waits]) -> list[int]:
    reached, left = set(ids), list(ids)
    while left:
        if each := waits.get(left.pop()):
            further = {*each.ahead, *each.children} - reached
            reached |= further
            left += further
    return list(reached)


@statement(tuple[int, str, str | None, int | None, str | None, bool])
def _select_waits(sql: Dialect, *, ids: list[int]) -> Any:
    job = jobs.c
    next_id = case((job.partition_key.is_not(None), job_rows.next_in(sql, jobs.alias("other"), job.partition_key)))
    shown = select(job.id, job.task_name, job.limit_key, next_id, job.waiting_for, job.parent_step.is_not(None))
    return shown.where(job_rows.has_id(sql), as_filter(job.finished_at.is_(None)))


@statement(tuple[int, int])
def _select_children(sql: Dialect, *, rows: list[tuple[int]]) -> Any:
    """Undo jobs are among them."""
    given, child = sql.rows(id=BigInteger), jobs.alias("child")
    own = select(child.c.id).where(in_namespace(child), child.c.parent_id == given.c.id)
    active = own.where(as_filter(child.c.finished_at.is_(None))).limit(constant(_MOST_CHILDREN))
    return job_rows.for_each(sql, given, active, select(given.c.id, jobs.c.id))
