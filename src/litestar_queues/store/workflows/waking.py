"""When a waiting job goes on.

Whatever can end a wait locks the job and then calls ``wake_ready``, and so does the suspension itself. So whichever
of the two commits last sees the other, and no wake-up falls between them.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import BigInteger, ColumnElement, Text, and_, case, select

from litestar_queues.jobs.journal import Wait
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, signals, steps
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import finds_any

decode_waits = msgspec.json.Decoder(list[Wait]).decode


def waits_of(job: JobRow) -> list[Wait]:
    return decode_waits(job.waiting_for) if job.waiting_for else []


async def wake_ready(db: Connection, locked: Sequence[JobRow]) -> None:
    """Make those of the jobs pending that have a wait which is over. Time wakes a job as it does any scheduled one."""
    if ready := await find_ready(db, locked):
        woken, now = [job for job in locked if job.id in ready], await db.now()
        for job in woken:
            job.scheduled_at, job.waiting_for = min(job.scheduled_at, now), None
            job.wait(now)
        await transitions.rewrite(db, woken, now)


async def find_ready(db: Connection, suspended: Sequence[JobRow]) -> set[int]:
    rows = [
        (job.id, wait.kind, wait.name, wait.step)
        for job in suspended
        for wait in waits_of(job)
        if wait.kind in ("signal", "children", "undo")
    ]
    return set(await _select_ready(db, rows=rows) if rows else ())


def is_child_of(job: Any, step: Any) -> ColumnElement[bool]:
    return and_(in_namespace(jobs), jobs.c.parent_id == job, jobs.c.parent_step == step)


@statement(int)
def _select_ready(sql: Dialect, *, rows: Sequence[tuple[int, str, str | None, int]]) -> Any:
    wait = sql.rows(job_id=BigInteger, kind=Text, name=Text, step=BigInteger).c
    one = select(constant(1))
    has_signal = finds_any(one.where(signals.c.job_id == wait.job_id, signals.c.name == wait.name))
    has_active_child = finds_any(one.where(is_child_of(wait.job_id, wait.step), jobs.c.finished_at.is_(None)))
    is_undoing = finds_any(one.where(steps.c.job_id == wait.job_id, steps.c.undo_state == constant("running")))
    is_over = {constant("signal"): has_signal, constant("children"): ~has_active_child, constant("undo"): ~is_undoing}
    return select(wait.job_id).where(case(is_over, value=wait.kind))
