"""What ended in each minute, and what each task's jobs did in the last hour.

Jobs are rolled up afterwards, in batches, so that running one costs nothing more.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Table, case, cast, delete, func, select, true, union_all

from litestar_queues.store.db.database import Connection, Database
from litestar_queues.store.db.statements import NAMESPACE, Dialect, constant, in_namespace, statement, types_of
from litestar_queues.store.db.tables import jobs, tallies, task_tallies
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.times import SECOND

MINUTE = 60 * SECOND
KEPT = 8 * 24 * 60 * MINUTE
TASK_PERIOD, TASK_KEPT = 5 * MINUTE, 60 * MINUTE
_BATCH = 10_000
# A job's ending bears the time of its statement, and is seen only once that commits.
_SETTLED_AFTER = 30 * SECOND
_ENDINGS = ("completed", "failed")
_SUMS = (*_ENDINGS, "total_wait", "total_time")


class Rollup(NamedTuple):
    minute: int
    completed: int
    failed: int
    total_wait: int
    longest_wait: int


class TaskRollup(NamedTuple):
    """The jobs whose run times, cut to their first digit, are ``bucket``."""

    period: int
    task_name: str
    bucket: int
    completed: int
    failed: int
    total_time: int


class Batch(NamedTuple):
    """The jobs that ended after ``start`` and up to ``end``. ``is_full`` if more follow."""

    start: int
    end: int
    is_full: bool
    rows: list[Rollup]


async def roll_up(database: Database) -> Batch:
    """Roll up the next jobs whose endings have settled. It is safe to run from many processes at once."""
    # A batch is bounded. As a report it would be planned by the statistics, which when stale lead to a full scan.
    batch = await database.read(_read_batch, _SETTLED_AFTER)
    if batch.rows:
        by_task = await database.read(_select_ended_by_task, start=batch.start, end=batch.end)
        await database.write(_save, batch, by_task)
    return batch


async def read(db: Connection, since: int, step: int) -> tuple[list[Rollup], Batch]:
    """Return the rollups since a time, summed by ``step``, and a batch of the jobs that are not in them yet."""
    while True:
        batch = await _read_batch(db, 0)
        rows = await _select_summed(db, since=since, step=step)
        if await _is_next(db, batch):
            return rows, batch


async def read_by_task(db: Connection, since: int) -> tuple[list[TaskRollup], int]:
    """Return what ended from the period that holds a time until now, and how long a span that covers.

    Where rolling up lags, the span has a gap, so that it still reaches the present.
    """
    now, since = await db.now(), since - since % TASK_PERIOD
    while True:
        until = await _select_rolled_up_until(db)
        stored = await _select_summed_by_task(db, since=since)
        if until == await _select_rolled_up_until(db):
            break
    gap_start = max([since, *until])
    gap_end = max([gap_start, *await _select_batch_ends(db, True, start=gap_start, end=now)])
    return stored + await _select_ended_by_task(db, start=gap_end, end=now), now - since - (gap_end - gap_start)


def next_to_roll_up(sql: Dialect) -> list[Any]:
    """For each ending, a query of the first job that ``roll_up`` would take."""
    until, oldest = _select_rolled_up_until.build(sql).scalar_subquery(), sql.now - constant(KEPT)
    start, ended = case((until > oldest, until), else_=oldest), jobs.c.finished_at
    first = select(ended).where(ended > start, ended <= sql.now - constant(_SETTLED_AFTER)).order_by(ended).limit(1)
    return [first.where(has_status(ending)) for ending in _ENDINGS]


async def _read_batch(db: Connection, margin: int) -> Batch:
    now = await db.now()
    start = max([*await _select_rolled_up_until(db), now - KEPT])
    ends = await _select_batch_ends(db, False, start=start, end=now - margin)
    end = max(start, min(ends, default=now - margin))
    return Batch(start, end, bool(ends), await _select_ended(db, start=start, end=end))


async def _is_next(db: Connection, batch: Batch) -> bool:
    """Whether no other process has rolled up any of a batch since it was read."""
    return all(until <= batch.start for until in await _select_rolled_up_until(db))


async def _save(db: Connection, batch: Batch, by_task: list[TaskRollup]) -> None:
    await db.lock("tallies")
    if await _is_next(db, batch):
        await _add(db, rows=batch.rows, end=batch.end)
        await _forget(db, tallies, "minute", KEPT + MINUTE)
        if by_task:
            await _add_by_task(db, rows=by_task)
        await _forget(db, task_tallies, "period", TASK_KEPT + TASK_PERIOD)


@statement(int)
def _select_rolled_up_until(sql: Dialect) -> Any:
    return select(tallies.c.tallied_until).where(in_namespace(tallies)).order_by(tallies.c.minute.desc()).limit(1)


@statement(int)
def _select_batch_ends(sql: Dialect, from_newest: bool, *, start: int, end: int) -> Any:
    order = jobs.c.finished_at.desc() if from_newest else jobs.c.finished_at
    between = select(jobs.c.finished_at).where(jobs.c.finished_at > start, jobs.c.finished_at < end)
    times = (between.where(has_status(ending)) for ending in _ENDINGS)
    return union_all(*(select(each.order_by(order).offset(_BATCH).limit(1).subquery()) for each in times))


def total(column: Any) -> Any:
    return cast(func.sum(column), BigInteger)


def _ended(start: int, end: int, keys: Sequence[Any], *figures: Any) -> Any:
    """For each group of the jobs that ended in a span: its keys, how many completed and failed, and the figures."""

    def of(ending: str) -> Any:
        counts = [func.count() if each == ending else constant(0) for each in _ENDINGS]
        ended = select(*keys, *counts, *figures).where(has_status(ending))
        return ended.where(jobs.c.finished_at > start, jobs.c.finished_at <= end).group_by(*keys)

    return union_all(*map(of, _ENDINGS))


def _time_between(earlier: Any, later: Any) -> Any:
    return case((later > earlier, later - earlier), else_=constant(0))


@statement(Rollup)
def _select_ended(sql: Dialect, *, start: int, end: int) -> Any:
    minute = jobs.c.finished_at - jobs.c.finished_at % constant(MINUTE)
    due = func.coalesce(jobs.c.due_at, jobs.c.scheduled_at)
    wait_in_ms = _time_between(due, jobs.c.started_at).op("/")(constant(1000))
    return _ended(start, end, [minute], total(wait_in_ms), func.max(wait_in_ms))


@statement(TaskRollup)
def _select_ended_by_task(sql: Dialect, *, start: int, end: int) -> Any:
    period = jobs.c.finished_at - jobs.c.finished_at % constant(TASK_PERIOD)
    took = _time_between(jobs.c.started_at, jobs.c.finished_at)
    sizes = [(took < constant(10 ** (power + 1)), took - took % constant(10**power)) for power in range(3, 11)]
    return _ended(start, end, [period, jobs.c.task_name, case(*sizes, else_=constant(10**11))], total(took))


def _merged(columns: Any, names: Sequence[str]) -> list[Any]:
    """The figures of several rollups as those of one. Any that is not a sum takes its greatest value."""
    return [total(columns[name]) if name in _SUMS else func.max(columns[name]) for name in names]


@statement(Rollup)
def _select_summed(sql: Dialect, *, since: int, step: int) -> Any:
    row = tallies.c
    summed = select(func.min(row.minute), *_merged(row, Rollup._fields[1:]))
    return summed.where(in_namespace(tallies), row.minute >= since).group_by(row.minute.op("/")(step))


@statement(TaskRollup)
def _select_summed_by_task(sql: Dialect, *, since: int) -> Any:
    row = task_tallies.c
    summed = select(func.min(row.period), row.task_name, row.bucket, *_merged(row, TaskRollup._fields[3:]))
    return summed.where(in_namespace(task_tallies), row.period >= since).group_by(row.task_name, row.bucket)


def _adding(sql: Dialect, table: Table, fields: Sequence[str], **also_set: Any) -> Any:
    """Merge the parameter ``rows``, whose keys come first, with what a table has under those keys."""
    given = sql.rows(**types_of(table, fields)).c
    keys = [given[name] for name in fields if table.c[name].primary_key]
    figures = fields[len(keys) :]
    # Without a WHERE, SQLite may take the ON of an upsert for that of a join.
    merged = select(NAMESPACE, *keys, *_merged(given, figures), *also_set.values()).where(true()).group_by(*keys)
    insert = sql.insert(table).from_select(["namespace", *fields, *also_set], merged)
    changes = {name: insert.excluded[name] for name in also_set}
    for name in figures:
        old, new = table.c[name], insert.excluded[name]
        changes[name] = old + new if name in _SUMS else case((new > old, new), else_=old)
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)


@statement()
def _add(sql: Dialect, *, rows: list[Rollup], end: int) -> Any:
    return _adding(sql, tallies, Rollup._fields, tallied_until=end)


@statement()
def _add_by_task(sql: Dialect, *, rows: list[TaskRollup]) -> Any:
    return _adding(sql, task_tallies, TaskRollup._fields)


@statement()
def _forget(sql: Dialect, table: Table, time_column: str, kept: int) -> Any:
    return delete(table).where(in_namespace(table), table.c[time_column] < sql.now - constant(kept))
