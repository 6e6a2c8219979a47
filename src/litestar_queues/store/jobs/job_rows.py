"""Reading and locking jobs, and the conditions that pick them."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, FromClause, Select, Text, and_, case, func, or_, select

from litestar_queues.jobs.journal import FOR_UNDOS
from litestar_queues.jobs.options import OCCURRENCE_PREFIX
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs


def key_of(table: FromClause) -> ColumnElement[str]:
    """A job's key, from whichever column has it."""
    return func.coalesce(table.c.task_key, table.c.key)


COLUMNS = [key_of(jobs).label(name) if name == "key" else jobs.c[name] for name in JobRow.__struct_fields__]
CLAIMED = COLUMNS[: JobRow.__struct_fields__.index("status")]
WITHOUT_CONTENT = [
    {"payload": constant(""), "metadata": case((jobs.c.schedule_name.is_not(None), each))}.get(each.name, each)
    for each in COLUMNS
]
"""What a change of state needs. Arguments can be large, and one change may reach thousands of jobs."""


def packed(sql: Dialect, columns: Sequence[ColumnElement[Any]]) -> list[ColumnElement[Any]]:
    """The payload stays apart, since it can be large and would have to be escaped."""
    payload, *rest = columns
    return [payload, *sql.packed(*rest)]


def has_status(status: str, table: FromClause = jobs) -> ColumnElement[bool]:
    return and_(in_namespace(table), table.c.status == constant(str(status)))


def in_order(table: FromClause) -> tuple[ColumnElement[Any], ...]:
    """The order in which the jobs of one queue are claimed."""
    return table.c.priority.desc(), table.c.scheduled_at, table.c.id


def rank(job: Any) -> tuple[int, int, int]:
    """The same order, for sorting."""
    return -job.priority, job.scheduled_at, job.id


def holds_key(table: FromClause) -> ColumnElement[bool]:
    """Matches the active jobs that have a key, but for occurrences. Those have an index of their own."""
    start = func.substr(key_of(table), constant(1), constant(len(OCCURRENCE_PREFIX)))
    return and_(key_of(table).is_not(None), table.c.finished_at.is_(None), start != constant(OCCURRENCE_PREFIX))


def is_active_occurrence(is_named: ColumnElement[bool]) -> ColumnElement[bool]:
    """Matches an active occurrence, given a condition on the column ``key``."""
    return and_(in_namespace(jobs), is_named, jobs.c.key.is_not(None), jobs.c.finished_at.is_(None))


def has_key(sql: Dialect) -> ColumnElement[bool]:
    """Matches the active jobs, of any task, with one of the parameter ``keys``."""
    return and_(in_namespace(jobs), sql.among(key_of(jobs), sql.unnested("keys", Text)), holds_key(jobs))


def is_active_with(table: FromClause, key: Any, task_name: Any) -> ColumnElement[bool]:
    return and_(key_of(table) == key, as_filter(table.c.task_name == task_name), in_namespace(table), holds_key(table))


def shares_key(key: Any, task_name: Any, *, besides: Any = None) -> ColumnElement[bool]:
    """Whether an active job of this task has this key."""
    rival = jobs.alias("rival")
    found = select(rival.c.id).where(is_active_with(rival, key, task_name))
    found = found if besides is None else found.where(rival.c.id != besides)
    return finds_any(found.correlate_except(rival))


def finds_any(query: Select[Any]) -> ColumnElement[bool]:
    """As a scalar, it is looked up for each row. PostgreSQL may answer an EXISTS by hashing a whole index."""
    return query.limit(1).scalar_subquery().is_not(None)


def has_no_rival(table: FromClause) -> ColumnElement[bool]:
    return or_(~holds_key(table), ~shares_key(key_of(table), table.c.task_name, besides=table.c.id))


def in_play(table: FromClause, partition_key: Any, status: str, up_to: str | None = None) -> ColumnElement[bool]:
    """Matches a partition's jobs of a status, or of a range of them, that are in the index ``in_play``."""
    job = table.c
    is_indexed = and_(
        job.partition_key.is_not(None),
        job.partition_key != func.coalesce(job.limit_key, constant("")),
        job.status != constant("scheduled"),
        or_(job.status != constant("running"), job.limit_key.is_not(None)),
        job.finished_at.is_(None),
    )
    # As a range, the status cannot lead the planner to an index of all pending or running jobs.
    is_status = job.status.between(constant(status), constant((up_to or status) + " "))
    return and_(in_namespace(table), job.partition_key == partition_key, is_status, is_indexed)


def is_active_in_a_partition(table: FromClause) -> ColumnElement[bool]:
    """Matches the active jobs that have a partition."""
    return and_(in_namespace(table), table.c.partition_key.is_not(None), table.c.finished_at.is_(None))


def oldest_in(sql: Dialect, table: FromClause, partition_key: Any) -> Select[Any]:
    """The ids of a partition's active jobs, oldest first."""
    own = select(table.c.id).where(is_active_in_a_partition(table), sql.pinned(table.c.partition_key, partition_key))
    return own.order_by(table.c.partition_key, table.c.id)


def next_in(sql: Dialect, table: FromClause, partition_key: Any) -> ColumnElement[int]:
    """The id of the job whose turn it is in an ordered partition: a workflow that has begun, or else the oldest.

    One that waits for its undos lets others pass, since those may be in line behind it.
    """
    job = table.c
    is_active = func.coalesce(job.finished_at, constant(0)) == constant(0)
    has_begun = and_(in_namespace(table), job.root_id.is_not(None), job.was_admitted.is_not(None), is_active)
    # Of a sum, so that no planner walks all the jobs by id.
    begun = select(func.min(job.id + constant(0))).where(has_begun, job.partition_key == partition_key)
    oldest = oldest_in(sql, table, partition_key).where(job.waiting_for.is_distinct_from(constant(FOR_UNDOS))).limit(1)
    found = (each.correlate_except(table) for each in (begun, oldest))
    return func.coalesce(*(each.scalar_subquery() for each in found))


def is_retrying(table: FromClause) -> ColumnElement[bool]:
    """Matches the jobs whose last attempt failed, and which will be tried again or are being tried now."""
    job = table.c
    return and_(
        in_namespace(table), job.retry_count > constant(0), job.finished_at.is_(None), job.waiting_for.is_(None)
    )


def runs_in(table: FromClause, partition_key: Any) -> ColumnElement[bool]:
    """Matches a partition's running jobs, but for those in play, which run under their task's limit too."""
    return and_(has_status("running", table), table.c.limit_key.is_(None), table.c.partition_key == partition_key)


def count_running_in(table: FromClause, partition_key: Any, *only: ColumnElement[bool]) -> ColumnElement[int]:
    alone, limited = (
        select(func.count()).select_from(table).where(each, *only).correlate_except(table).scalar_subquery()
        for each in (runs_in(table, partition_key), in_play(table, partition_key, "running"))
    )
    return alone + limited


def has_id(sql: Dialect) -> ColumnElement[bool]:
    """Matches the parameter ``ids``, by the primary key alone."""
    return and_(sql.among(jobs.c.id, sql.unnested("ids", BigInteger)), as_filter(in_namespace(jobs)))


def for_each(sql: Dialect, given: FromClause, ids: Select[Any], shown: Select[Any]) -> Select[Any]:
    """Show the jobs that ``ids`` finds for each row of ``given``."""
    # With an inner join, SQLite scans the jobs first if it was last analysed while they were few.
    found = given.outerjoin(jobs, sql.among(jobs.c.id, ids.correlate(given)))
    return shown.select_from(found).where(as_filter(jobs.c.id.is_not(None)))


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


async def get_occurrences(db: Connection, schedule_names: Iterable[str], *, lock: bool = False) -> list[JobRow]:
    return await _select_occurrences(db, lock, keys=[OCCURRENCE_PREFIX + name for name in schedule_names])


@statement(job_and_time)
def _select_by_id(sql: Dialect, *, ids: list[int]) -> Any:
    return select(*COLUMNS, sql.now).where(has_id(sql))


@statement(tuple[int, int | None])
def _select_finished_at(sql: Dialect, *, ids: list[int]) -> Any:
    return select(jobs.c.id, jobs.c.finished_at).where(has_id(sql))


@statement(JobRow)
def _select_states(sql: Dialect, lock: bool, *, ids: list[int]) -> Any:
    query = select(*packed(sql, WITHOUT_CONTENT)).where(has_id(sql)).order_by(jobs.c.id)
    return query.with_for_update() if lock else query


@statement(JobRow)
def get_active(sql: Dialect, *, keys: list[str]) -> Any:
    return select(*COLUMNS).where(has_key(sql))


@statement(JobRow)
def _select_occurrences(sql: Dialect, lock: bool, *, keys: list[str]) -> Any:
    query = select(*packed(sql, COLUMNS)).where(is_active_occurrence(sql.among(jobs.c.key, sql.values(keys))))
    return query.with_for_update() if lock else query
