"""Reading and locking jobs, and the conditions that pick them."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    and_,
    case,
    select,
)

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, paused_queues

COLUMNS = [jobs.c[name] for name in JobRow.__struct_fields__]
CLAIMED = COLUMNS[: JobRow.__struct_fields__.index("status")]
WITHOUT_CONTENT = [
    {"payload": constant(""), "metadata": case((jobs.c.schedule_name.is_not(None), each))}.get(each.name, each)
    for each in COLUMNS
]
"""What a change of state needs. Arguments can be large, and one change may reach thousands of jobs."""


def has_status(status: str, table: FromClause = jobs) -> ColumnElement[bool]:
    return and_(in_namespace(table), table.c.status == constant(str(status)))


def in_order(table: FromClause) -> tuple[ColumnElement[Any], ...]:
    """The order in which jobs are claimed."""
    return table.c.priority.desc(), table.c.scheduled_at, table.c.id


def rank(job: Any) -> tuple[int, int, int]:
    """The same order, for sorting."""
    return -job.priority, job.scheduled_at, job.id


def is_paused(table: FromClause) -> ColumnElement[bool]:
    return table.c.queue.in_(select(paused_queues.c.queue).where(in_namespace(paused_queues)))


def has_id(sql: Dialect) -> ColumnElement[bool]:
    """Matches the parameter ``ids``, by the primary key alone."""
    return and_(sql.among(jobs.c.id, sql.unnested("ids", BigInteger)), as_filter(in_namespace(jobs)))


def job_and_time(*row: Any) -> tuple[JobRow, int]:
    return JobRow(*row[:-1]), row[-1]


async def get_jobs(db: Connection, ids: list[int]) -> list[tuple[JobRow, int]]:
    """Return jobs, each with the time at which it was read."""
    return await _select_by_id(db, ids=ids)


async def get_ended(db: Connection, ids: list[int]) -> tuple[list[tuple[JobRow, int]], set[int]]:
    """Return those of the jobs that have ended, and the ids of those that are still active."""
    finished_at = dict(await _select_finished_at(db, ids=ids))
    ended = [job_id for job_id, time in finished_at.items() if time is not None]
    return await get_jobs(db, ended) if ended else [], finished_at.keys() - ended


async def get_states(db: Connection, ids: list[int], *, lock: bool = False) -> list[JobRow]:
    """Return jobs without their arguments."""
    return await _select_states(db, lock, ids=ids)


async def get_active(db: Connection, keys: list[str], *, lock: bool = False) -> list[JobRow]:
    return await _select_active(db, lock, keys=keys)


@statement(job_and_time)
def _select_by_id(sql: Dialect, *, ids: list[int]) -> Any:
    return select(*COLUMNS, sql.now).where(has_id(sql))


@statement(tuple[int, int | None])
def _select_finished_at(sql: Dialect, *, ids: list[int]) -> Any:
    return select(jobs.c.id, jobs.c.finished_at).where(has_id(sql))


@statement(JobRow)
def _select_states(sql: Dialect, lock: bool, *, ids: list[int]) -> Any:
    query = select(*WITHOUT_CONTENT).where(has_id(sql)).order_by(jobs.c.id)
    return query.with_for_update() if lock else query


@statement(JobRow)
def _select_active(sql: Dialect, lock: bool, *, keys: list[str]) -> Any:
    has_key = sql.among(jobs.c.key, sql.values(keys))
    query = select(*COLUMNS).where(in_namespace(jobs), has_key, jobs.c.key.is_not(None), jobs.c.finished_at.is_(None))
    return query.with_for_update() if lock else query
