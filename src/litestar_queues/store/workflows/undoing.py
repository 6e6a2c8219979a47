"""Undoing the steps of a job that failed or was cancelled: one job at a time, newest step first.

The ending of each undo job starts the next, whatever that ending is. A step whose undo did not complete stands.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import BigInteger, and_, null, select, update

from litestar_queues.jobs.journal import Entry
from litestar_queues.jobs.options import JobTemplate
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import RETRIABLE
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.store.db.tables import jobs, steps
from litestar_queues.store.jobs import enqueue, job_rows
from litestar_queues.store.workflows import entries, waking


async def begin(db: Connection, ended: Sequence[JobRow]) -> None:
    has_undos = set(await _mark_due(db, ids=[job.id for job in ended]))
    for job in ended:
        if job.id in has_undos:
            await _start_next(db, job)


async def go_on(db: Connection, ended: Sequence[JobRow]) -> None:
    """Note the endings of those jobs that undo a step."""
    by_id = {job.id: job for job in ended}
    for job_id, number, undo_id in await select_undone_by(db, rows=[(job.parent_id, job.id) for job in ended]):
        owners = await job_rows.get_states(db, [job_id], lock=True)
        if by_id[undo_id].status == "completed":
            await _mark_undone(db, job=job_id, number=number)
            await entries.mark_outdated(db, job=job_id, after=0)
        else:
            await _set_state(db, job=job_id, number=number, state="failed", undo_id=undo_id)
        for owner in owners:
            await _start_next(db, owner)
        await waking.wake_ready(db, owners)


async def resume(db: Connection, retried: Sequence[JobRow]) -> None:
    """Note that undo jobs run again, so that a replay waits for them."""
    for job_id, number, undo_id in await select_undone_by(db, rows=[(job.parent_id, job.id) for job in retried]):
        await _set_state(db, job=job_id, number=number, state="running", undo_id=undo_id)


async def find_outdated(db: Connection, ended: Sequence[JobRow]) -> set[int]:
    """Return those of the jobs that were to undo a step, but whose workflow has run again since."""
    by_id, undos, latest = {job.id: job for job in ended}, set(), set()
    owners = await job_rows.get_states(db, [job.parent_id or 0 for job in ended])
    still_failed = {each.id for each in owners if each.status in RETRIABLE}
    for job_id, undo, undo_id in await _select_alike(db, rows=[(job.parent_id, job.id) for job in ended]):
        if _template_of(undo).task_name == by_id[job_id].task_name:
            undos.add(job_id)
            if undo_id == job_id and by_id[job_id].parent_id in still_failed:
                latest.add(job_id)
    return undos - latest


def _template_of(undo: str | None) -> JobTemplate:
    return msgspec.json.decode(undo or "", type=JobTemplate)


async def _start_next(db: Connection, job: JobRow) -> None:
    if await _select_newest(db, "running", job=job.id):
        return
    for entry in await _select_newest(db, "due", job=job.id):
        template = _template_of(entry.undo)._replace(context=job.context)
        [undo_id] = await enqueue.insert_follow_ups(db, [(template, entry.arguments, job.id)])
        await _set_state(db, job=job.id, number=entry.number, state="running", undo_id=undo_id)


def _change(job: int, number: int) -> Any:
    return update(steps).where(steps.c.job_id == job, steps.c.number == number)


@statement(int)
def _mark_due(sql: Dialect, *, ids: list[int]) -> Any:
    stands = and_(steps.c.state != constant("undone"), steps.c.undo_state.is_distinct_from(constant("running")))
    due = update(steps).where(sql.among(steps.c.job_id, sql.values(ids)), steps.c.undo.is_not(None), stands)
    return due.values(undo_state=constant("due")).returning(steps.c.job_id)


@statement(Entry)
def _select_newest(sql: Dialect, state: str, *, job: int) -> Any:
    found = select(*entries.COLUMNS).where(steps.c.job_id == job, steps.c.undo_state == constant(state))
    return found.order_by(steps.c.number.desc()).limit(1)


@statement(tuple[int, int, int])
def select_undone_by(sql: Dialect, *, rows: list[tuple[int | None, int]]) -> Any:
    given = sql.rows(job_id=BigInteger, undo_id=BigInteger)
    is_its = and_(sql.looked_up(steps.c.job_id, given.c.job_id), steps.c.undo_id == given.c.undo_id)
    return select(steps.c.job_id, steps.c.number, steps.c.undo_id).where(is_its)


@statement(tuple[int, str, int | None])
def _select_alike(sql: Dialect, *, rows: list[tuple[int | None, int]]) -> Any:
    """The steps with an undo that have a follow-up's arguments. A step names only the latest of its undo jobs."""
    given = sql.rows(job_id=BigInteger, id=BigInteger)
    payload = select(jobs.c.payload).where(jobs.c.id == given.c.id).scalar_subquery()
    found = select(given.c.id, steps.c.undo, steps.c.undo_id).where(sql.looked_up(steps.c.job_id, given.c.job_id))
    return found.where(steps.c.undo.is_not(None), steps.c.arguments == payload)


@statement()
def _set_state(sql: Dialect, *, job: int, number: int, state: str, undo_id: int) -> Any:
    return _change(job, number).values(undo_state=state, undo_id=undo_id)


@statement()
def _mark_undone(sql: Dialect, *, job: int, number: int) -> Any:
    return _change(job, number).values(state=constant("undone"), undo_state=null())
