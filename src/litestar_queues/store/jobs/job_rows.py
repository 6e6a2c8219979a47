"""Reading and rewriting whole jobs."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, FromClause, Text, and_, case, select

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection, Rows
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, old_statement
from litestar_queues.store.db.tables import jobs, paused_queues

COLUMNS = [jobs.c[name] for name in JobRow.__struct_fields__]
WITHOUT_CONTENT = [
    {"payload": constant(""), "metadata": case((jobs.c.schedule_name.is_not(None), each))}.get(each.name, each)
    for each in COLUMNS
]
"""What a change of state needs. Arguments can be large, and one change may reach thousands of jobs."""
_UNCHANGING = {"task_name", "created_at", "payload", "metadata", "schedule_name"}
_CHANGING = [name for name in JobRow.__struct_fields__ if name not in _UNCHANGING]
_changing_fields = attrgetter(*_CHANGING)


def has_status(status: str, table: FromClause = jobs) -> ColumnElement[bool]:
    return and_(in_namespace(table), table.c.status == constant(str(status)))


def in_order(table: FromClause) -> tuple[ColumnElement[Any], ...]:
    """The order in which jobs are claimed."""
    return table.c.priority.desc(), table.c.scheduled_at, table.c.id


def is_paused(table: FromClause) -> ColumnElement[bool]:
    return table.c.queue.in_(select(paused_queues.c.queue).where(in_namespace(paused_queues)))


def has_id(sql: Dialect) -> ColumnElement[bool]:
    """Matches the parameter ``ids``, by the primary key alone."""
    return and_(sql.among(jobs.c.id, sql.values("ids", BigInteger)), as_filter(in_namespace(jobs)))


def to_jobs(rows: Rows) -> list[JobRow]:
    return [JobRow(*row) for row in rows]


async def get_jobs(db: Connection, ids: list[int]) -> list[tuple[JobRow, int]]:
    """Return jobs, each with the time at which it was read."""
    return [(JobRow(*row), now) for *row, now in await db.fetch(_select_by_id, ids=ids)]


async def get_ended(db: Connection, ids: list[int]) -> tuple[list[tuple[JobRow, int]], set[int]]:
    """Return those of the jobs that have ended, and the ids of those that are still active."""
    finished_at = dict(map(tuple, await db.fetch(_select_finished_at, ids=ids)))
    ended = [job_id for job_id, time in finished_at.items() if time is not None]
    return await get_jobs(db, ended) if ended else [], finished_at.keys() - ended


async def get_schedule_names(db: Connection, ids: list[int]) -> set[str]:
    return {name for (name,) in await db.fetch(_select_schedule_names, ids=ids) if name}


async def lock_jobs(db: Connection, ids: list[int]) -> list[JobRow]:
    """Lock jobs, and return them without their arguments."""
    return to_jobs(await db.fetch(_lock_by_id, ids=ids))


async def get_active(db: Connection, keys: list[str], *, lock: bool = False) -> list[JobRow]:
    return to_jobs(await db.fetch(_select_active.variant(lock), keys=keys))


async def rewrite(db: Connection, locked: Sequence[JobRow]) -> None:
    """Store what has been changed in locked jobs, and fence off whoever held them before."""
    for job in locked:
        job.fence += 1
    if locked:
        await db.fetch(_rewrite, rows=list(map(_changing_fields, locked)))
    if db.left_waiting is not None:
        db.left_waiting += [job.id for job in locked if job.finished_at is None]


@old_statement
def _select_by_id(sql: Dialect) -> Any:
    return select(*COLUMNS, sql.now).where(has_id(sql))


@old_statement
def _select_finished_at(sql: Dialect) -> Any:
    return select(jobs.c.id, jobs.c.finished_at).where(has_id(sql))


@old_statement
def _select_schedule_names(sql: Dialect) -> Any:
    return select(jobs.c.schedule_name).where(has_id(sql))


@old_statement
def _lock_by_id(sql: Dialect) -> Any:
    return select(*WITHOUT_CONTENT).where(has_id(sql)).order_by(jobs.c.id).with_for_update()


@old_statement
def _select_active(sql: Dialect, lock: bool) -> Any:
    has_key = sql.among(jobs.c.key, sql.values("keys", Text))
    query = select(*COLUMNS).where(in_namespace(jobs), has_key, jobs.c.key.is_not(None), jobs.c.finished_at.is_(None))
    return query.with_for_update() if lock else query


@old_statement
def _rewrite(sql: Dialect) -> Any:
    return sql.update_rows(jobs, _CHANGING[:1], _CHANGING[1:]).returning(sql.wake)
