"""Claiming the one job that a delivery names."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Text, and_, or_, select

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming.requests import Claim, WorkerSpec, is_limited, is_served, promote, take
from litestar_queues.store.claiming.start_checks import Gate, admit
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status, to_jobs


async def claim_job(db: Connection, claimant: WorkerSpec, job_id: int, except_queues: Sequence[str]) -> Claim:
    """Take one named job if it is due, in one statement. A limited task's job is left where it is."""
    params = claimant.params | {"id": job_id, "except_queues": list(except_queues)}
    return Claim(*await admit(db, to_jobs(await db.fetch(_take_named, **params))))


async def claim_job_within_limits(db: Connection, claimant: WorkerSpec, job: JobRow) -> Claim:
    """Take one named job if it is due and its task's limits allow. This needs a transaction."""
    gate = await _lock_gate(db, claimant, job.task_name)
    params = claimant.params | {"id": job.id, "except_queues": [], "limited": []}
    rows = await db.fetch(_take_named, **params) if gate.is_open(job.task_name) else []
    running, dropped = gate.split([each for each in to_jobs(rows) if gate.lets_through(each.id, each.task_name)])
    await gate.save(db)
    running, refused = await admit(db, running)
    return Claim(running, dropped + refused, rate_frees_in=gate.rate_frees_in)


async def ask_limits(db: Connection, claimant: WorkerSpec, task_name: str) -> tuple[bool, int | None]:
    """Return whether a job of this task would be taken now, and how soon a spent rate frees up."""
    gate = await _lock_gate(db, claimant, task_name)
    return gate.is_open(task_name), gate.rate_frees_in


async def _lock_gate(db: Connection, claimant: WorkerSpec, task_name: str) -> Gate:
    await db.fetch(promote)  # Puts every due job in its lane, where the next in line is looked for.
    await db.lock("lanes")
    return await Gate.lock(db, {task_name: claimant.tasks[task_name]})


@old_statement
def _take_named(sql: Dialect) -> Any:
    job = jobs.alias("job")
    is_due = and_(or_(has_status("pending", job), has_status("scheduled", job)), job.c.scheduled_at <= sql.now)
    is_ours = and_(is_served(sql, job), ~is_limited(sql, job), job.c.queue.not_in(sql.values("except_queues", Text)))
    # It waits for a lock: a delivery often arrives while its own dispatch is being recorded.
    return take(sql, select(job.c.id).where(job.c.id == param("id"), as_filter(is_due & is_ours)).with_for_update())
