"""Child jobs: starting them, counting them, and reading what became of them."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import BigInteger, and_, cast, func, select, update

from litestar_queues.errors import WorkflowError
from litestar_queues.jobs.journal import MAX_DEPTH, Lineage
from litestar_queues.jobs.records import Progress
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import RETRIABLE
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, steps
from litestar_queues.store.jobs import commands, job_rows
from litestar_queues.store.workflows import entries, waking

# A statement over all of a large map would run into the timeout of a statement.
_CHANGED_AT_ONCE = 5000


class Child(NamedTuple):
    id: int
    payload: str
    status: str
    result: str | None
    error: str | None


async def start(
    db: Connection, write: entries.Write, insert: Callable[[Connection, Lineage], Awaitable[object]]
) -> bool:
    """Store children with the entry that says they exist. For a void entry, retry those that did not complete.

    Return ``False``, and change nothing, while one that was cancelled is still stopping.
    """
    job, entry = write
    await entries.hold(db, job)
    stored = await entries.get(db, job.id, entry.number)
    if stored and stored.state != "void":  # The answer to this very call was lost.
        return True
    if stored and await _select_one_active(db, True, job=job.id, step=entry.number):
        return False
    if job.is_child and len(await lineage(db, job=job.id)) > MAX_DEPTH:
        raise WorkflowError(f"Children may be nested {MAX_DEPTH} deep. Use a loop, or enqueue a job of its own.")
    await entries.save(db, [write])
    if stored is None:
        await insert(db, Lineage(job.id, entry.number, job.root_id or job.id))
        await _note_progress(db, [job.id])
    else:
        await _in_parts(db, commands.retry, await _select_unsuccessful(db, job=job.id, step=entry.number))
    return True


async def if_all_ended(db: Connection, job_id: int, number: int) -> list[Child] | None:
    """Return the children of one entry, oldest first, unless one is active."""
    if await _select_one_active(db, False, job=job_id, step=number):
        return None
    found = await read(db, job_id, number)
    return found if {each.status for each in found} <= {"completed", *RETRIABLE} else None


async def read(db: Connection, job_id: int, number: int) -> list[Child]:
    return sorted(await _select_children(db, job=job_id, step=number))


async def count(db: Connection, children: Sequence[JobRow], change: int) -> None:
    """Count children as ended, or with -1 as active again, and wake the parents that have all they wait for."""
    by_entry = Counter(await _select_entries(db, ids=[each.id for each in children]))
    parents = await job_rows.get_states(db, sorted({job_id for job_id, _ in by_entry}), lock=True)
    if parents:
        await _add_ended(db, rows=[(*entry, change * number) for entry, number in by_entry.items()])
        progress = await _note_progress(db, [each.id for each in parents])
        for parent in parents:
            parent.progress = progress.get(parent.id, parent.progress)
        await waking.wake_ready(db, parents)


async def cancel_active(db: Connection, parent_ids: list[int]) -> None:
    """Cancel the active children of jobs. A parent that is retried retries them."""
    if ids := sorted(await select_active(db, rows=[(each,) for each in parent_ids])):
        await _void_open_calls(db, ids=parent_ids)
        await _in_parts(db, commands.cancel, ids)


async def _note_progress(db: Connection, ids: list[int]) -> dict[int, str]:
    sums = await _sum_children(db, ids=ids)
    if rows := [(job_id, msgspec.json.encode(Progress(done, total)).decode()) for job_id, done, total in sums]:
        await _write_progress(db, rows=rows)
    return dict(rows)


async def _in_parts(
    db: Connection, change: Callable[[Connection, list[int]], Awaitable[object]], ids: list[int]
) -> None:
    for first in range(0, len(ids), _CHANGED_AT_ONCE):
        await change(db, ids[first : first + _CHANGED_AT_ONCE])


@statement(Child)
def _select_children(sql: Dialect, *, job: int, step: int) -> Any:
    return select(*jobs.c[Child._fields]).where(waking.is_child_of(job, step))


@statement(int)
def _select_one_active(sql: Dialect, is_stopping: bool, *, job: int, step: int) -> Any:
    active = select(jobs.c.id).where(waking.is_child_of(job, step), jobs.c.finished_at.is_(None)).limit(1)
    return active.where(as_filter(jobs.c.cancelled_at.is_not(None))) if is_stopping else active


@statement(int)
def _select_unsuccessful(sql: Dialect, *, job: int, step: int) -> Any:
    is_retriable = jobs.c.status.in_([constant(each.value) for each in RETRIABLE])
    return select(jobs.c.id).where(waking.is_child_of(job, step), as_filter(is_retriable))


@statement(int)
def select_active(sql: Dialect, *, rows: list[tuple[int]]) -> Any:
    given, child = sql.rows(id=BigInteger), jobs.alias("child")
    is_active = and_(child.c.parent_step.is_not(None), child.c.finished_at.is_(None))
    found = select(child.c.id).where(in_namespace(child), child.c.parent_id == given.c.id, as_filter(is_active))
    return job_rows.for_each(sql, given, found, select(jobs.c.id))


@statement(int)
def select_left_to_replay(sql: Dialect, *, ids: list[int]) -> Any:
    """The children that their workflow is about to retry itself, after the steps that have to come first."""
    root = jobs.alias("root")
    is_its_entry = and_(steps.c.job_id == jobs.c.parent_id, steps.c.number == jobs.c.parent_step)
    state = select(steps.c.state).where(is_its_entry).scalar_subquery()
    root_ended_at = select(root.c.finished_at).where(root.c.id == jobs.c.root_id).scalar_subquery()
    return select(jobs.c.id).where(job_rows.has_id(sql), state == constant("void"), root_ended_at.is_(None))


@statement(tuple[int, int])
def _select_entries(sql: Dialect, *, ids: list[int]) -> Any:
    return select(jobs.c.parent_id, jobs.c.parent_step).where(job_rows.has_id(sql))


@statement(tuple[int, str | None])
def lineage(sql: Dialect, *, job: int) -> Any:
    """The id and the partition of a job, and of each job above it in its tree."""
    chain = select(cast(job, BigInteger).label("id")).cte("chain", recursive=True)
    parent = select(jobs.c.parent_id).where(sql.looked_up(jobs.c.id, chain.c.id), jobs.c.parent_step.is_not(None))
    chain, member = chain.union_all(parent), jobs.alias("member")
    return select(chain.c.id, select(member.c.partition_key).where(member.c.id == chain.c.id).scalar_subquery())


@statement()
def _add_ended(sql: Dialect, *, rows: list[tuple[int, int, int]]) -> Any:
    given = sql.rows(job_id=BigInteger, number=BigInteger, change=BigInteger)
    ended = func.coalesce(steps.c.children_ended, constant(0)) + given.c.change
    return update(steps).where(entries.is_given(sql, given)).values(children_ended=ended)


@statement(tuple[int, int, int])
def _sum_children(sql: Dialect, *, ids: list[int]) -> Any:
    sums = (
        cast(func.coalesce(func.sum(each), constant(0)), BigInteger) for each in steps.c["children_ended", "children"]
    )
    return select(steps.c.job_id, *sums).where(sql.among(steps.c.job_id, sql.values(ids))).group_by(steps.c.job_id)


@statement()
def _write_progress(sql: Dialect, *, rows: list[tuple[int, str]]) -> Any:
    return sql.update_rows(jobs, ["id"], ["progress"])


@statement()
def _void_open_calls(sql: Dialect, *, ids: list[int]) -> Any:
    is_open_call = and_(steps.c.kind == constant("call"), steps.c.state == constant("open"))
    return update(steps).where(sql.among(steps.c.job_id, sql.values(ids)), is_open_call).values(state=constant("void"))
