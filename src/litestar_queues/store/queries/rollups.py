"""What ended in each minute. Jobs are rolled up afterwards, in batches, so that running one costs nothing more."""

from typing import Any, NamedTuple

from sqlalchemy import case, delete, func, select, true, union_all

from litestar_queues.store.db.database import Connection, Database
from litestar_queues.store.db.statements import NAMESPACE, Dialect, constant, in_namespace, param, statement, types_of
from litestar_queues.store.db.tables import jobs, tallies
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.queries import task_rollups
from litestar_queues.store.queries.task_rollups import ENDINGS, TaskRollup, total
from litestar_queues.times import SECOND

MINUTE = 60 * SECOND
KEPT = 8 * 24 * 60 * MINUTE
_BATCH = 10_000
# A job's ending bears the time of its statement, and is seen only once that commits.
_SETTLED_AFTER = 30 * SECOND
_SUMS = ("completed", "failed", "total_wait")


class Rollup(NamedTuple):
    minute: int
    completed: int
    failed: int
    total_wait: int
    longest_wait: int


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
        by_task = await database.read(task_rollups.select_ended, start=batch.start, end=batch.end)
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
    now, since = await db.now(), since - since % task_rollups.PERIOD
    while True:
        until = await _select_rolled_up_until(db)
        stored = await task_rollups.select_stored(db, since=since)
        if until == await _select_rolled_up_until(db):
            break
    gap_start = max([since, *until])
    gap_end = max([gap_start, *await _select_batch_ends(db, True, start=gap_start, end=now)])
    return stored + await task_rollups.select_ended(db, start=gap_end, end=now), now - since - (gap_end - gap_start)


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
        await _forget(db)
        await task_rollups.save(db, by_task)


@statement(int)
def _select_rolled_up_until(sql: Dialect) -> Any:
    return select(tallies.c.tallied_until).where(in_namespace(tallies)).order_by(tallies.c.minute.desc()).limit(1)


@statement(int)
def _select_batch_ends(sql: Dialect, from_newest: bool, *, start: int, end: int) -> Any:
    order = jobs.c.finished_at.desc() if from_newest else jobs.c.finished_at
    between = select(jobs.c.finished_at).where(jobs.c.finished_at > start, jobs.c.finished_at < end)
    times = (between.where(has_status(ending)) for ending in ENDINGS)
    return union_all(*(select(each.order_by(order).offset(_BATCH).limit(1).subquery()) for each in times))


@statement(Rollup)
def _select_ended(sql: Dialect, *, start: int, end: int) -> Any:
    minute = jobs.c.finished_at - jobs.c.finished_at % constant(MINUTE)
    due = func.coalesce(jobs.c.due_at, jobs.c.scheduled_at)
    wait = case((jobs.c.started_at > due, jobs.c.started_at - due), else_=constant(0))
    wait_in_ms = wait.op("/")(constant(1000))

    def by_minute(ending: str) -> Any:
        counts = [func.count() if each == ending else constant(0) for each in ENDINGS]
        ended = select(minute, *counts, total(wait_in_ms), func.max(wait_in_ms))
        return ended.where(has_status(ending), jobs.c.finished_at > start, jobs.c.finished_at <= end).group_by(minute)

    return union_all(*map(by_minute, ENDINGS))


@statement(Rollup)
def _select_summed(sql: Dialect, *, since: int, step: int) -> Any:
    row = tallies.c
    summed = select(func.min(row.minute), *(total(row[name]) for name in _SUMS), func.max(row.longest_wait))
    return summed.where(in_namespace(tallies), row.minute >= since).group_by(row.minute.op("/")(step))


@statement()
def _add(sql: Dialect, *, rows: list[Rollup], end: int) -> Any:
    given = sql.rows(**types_of(tallies, Rollup._fields)).c
    sums = [total(given[name]) for name in _SUMS]
    summed = (
        select(NAMESPACE, given.minute, *sums, func.max(given.longest_wait), param("end"))
        .where(true())
        .group_by(given.minute)
    )
    insert = sql.insert(tallies).from_select(["namespace", *Rollup._fields, "tallied_until"], summed)
    old, new = tallies.c, insert.excluded
    longest = case((new.longest_wait > old.longest_wait, new.longest_wait), else_=old.longest_wait)
    changes = {name: old[name] + new[name] for name in _SUMS}
    changes |= {"longest_wait": longest, "tallied_until": new.tallied_until}
    return insert.on_conflict_do_update(index_elements=["namespace", "minute"], set_=changes)


@statement()
def _forget(sql: Dialect) -> Any:
    return delete(tallies).where(in_namespace(tallies), tallies.c.minute < sql.now - constant(KEPT + MINUTE))
