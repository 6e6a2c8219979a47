"""What ended in each minute. Jobs are tallied after the fact, in batches, so that running one costs nothing more."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, case, cast, delete, func, select, true, union_all

from litestar_queues.store.db.database import Connection, Database, Rows
from litestar_queues.store.db.statements import (
    NAMESPACE,
    Dialect,
    constant,
    in_namespace,
    old_statement,
    param,
    types_of,
)
from litestar_queues.store.db.tables import jobs, tallies
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.times import SECOND

MINUTE = 60 * SECOND
KEPT = 8 * 24 * 60 * MINUTE
_BATCH = 10_000
# A job's ending bears the time of its statement, and is seen only once that commits.
_SETTLED_AFTER = 30 * SECOND
_ENDINGS = ("completed", "failed")
_SUMS = ("completed", "failed", "total_wait")
_FIELDS = ("minute", *_SUMS, "longest_wait")


class Batch(NamedTuple):
    """Rows of ``_FIELDS`` for the jobs that ended after ``start`` and up to ``end``. ``is_full`` if more follow."""

    start: int
    end: int
    is_full: bool
    rows: Rows


async def tally_batch(database: Database) -> Batch:
    """Tally the next jobs whose endings have settled. It is safe to run from many processes at once."""
    batch = await database.report(_read_batch, _SETTLED_AFTER)
    if batch.rows:
        await database.write(_save, batch)
    return batch


async def read(db: Connection, since: int, step: int) -> tuple[Rows, Batch]:
    """Return the tallies since a time, summed by ``step``, and a batch of the jobs that are not in them yet."""
    while True:
        batch = await _read_batch(db, 0)
        rows = await db.fetch(_select_summed, since=since, step=step)
        if await _is_next(db, batch):
            return rows, batch


async def _read_batch(db: Connection, margin: int) -> Batch:
    now = await db.now()
    start = max(await _tallied_until(db), now - KEPT)
    ends = [end for (end,) in await db.fetch(_select_batch_ends, start=start) if end < now - margin]
    end = max(start, min(ends, default=now - margin))
    return Batch(start, end, bool(ends), await db.fetch(_select_untallied, start=start, end=end))


async def _tallied_until(db: Connection) -> int:
    return max((until for (until,) in await db.fetch(_select_tallied_until)), default=0)


async def _is_next(db: Connection, batch: Batch) -> bool:
    """Whether no other process has tallied any of a batch since it was read."""
    return await _tallied_until(db) <= batch.start


async def _save(db: Connection, batch: Batch) -> None:
    await db.lock("tallies")
    if await _is_next(db, batch):
        await db.fetch(_add, rows=list(map(tuple, batch.rows)), end=batch.end)
        await db.fetch(_forget)


def _ended_after_start(ending: str) -> Any:
    return has_status(ending) & (jobs.c.finished_at > param("start"))


def _sum(column: Any) -> Any:
    return cast(func.sum(column), BigInteger)


@old_statement
def _select_tallied_until(sql: Dialect) -> Any:
    return select(tallies.c.tallied_until).where(in_namespace(tallies)).order_by(tallies.c.minute.desc()).limit(1)


@old_statement
def _select_batch_ends(sql: Dialect) -> Any:
    times = (select(jobs.c.finished_at).where(_ended_after_start(ending)) for ending in _ENDINGS)
    return union_all(*(select(each.order_by(jobs.c.finished_at).offset(_BATCH).limit(1).subquery()) for each in times))


@old_statement
def _select_untallied(sql: Dialect) -> Any:
    minute = jobs.c.finished_at - jobs.c.finished_at % constant(MINUTE)
    wait = case((jobs.c.started_at > jobs.c.scheduled_at, jobs.c.started_at - jobs.c.scheduled_at), else_=constant(0))
    wait_in_ms = wait.op("/")(constant(1000))

    def tally(ending: str) -> Any:
        counts = [func.count() if each == ending else constant(0) for each in _ENDINGS]
        ended = select(minute, *counts, _sum(wait_in_ms), func.max(wait_in_ms))
        return ended.where(_ended_after_start(ending), jobs.c.finished_at <= param("end")).group_by(minute)

    return union_all(*map(tally, _ENDINGS))


@old_statement
def _select_summed(sql: Dialect) -> Any:
    tally = tallies.c
    summed = select(func.min(tally.minute), *(_sum(tally[name]) for name in _SUMS), func.max(tally.longest_wait))
    return summed.where(in_namespace(tallies), tally.minute >= param("since")).group_by(
        tally.minute.op("/")(param("step"))
    )


@old_statement
def _add(sql: Dialect) -> Any:
    given = sql.rows(**types_of(tallies, _FIELDS)).c
    sums = [_sum(given[name]) for name in _SUMS]
    rows = select(NAMESPACE, given.minute, *sums, func.max(given.longest_wait), param("end")).where(true())
    insert = sql.insert(tallies).from_select(["namespace", *_FIELDS, "tallied_until"], rows.group_by(given.minute))
    old, new = tallies.c, insert.excluded
    longest = case((new.longest_wait > old.longest_wait, new.longest_wait), else_=old.longest_wait)
    changes = {name: old[name] + new[name] for name in _SUMS}
    changes |= {"longest_wait": longest, "tallied_until": new.tallied_until}
    return insert.on_conflict_do_update(index_elements=["namespace", "minute"], set_=changes)


@old_statement
def _forget(sql: Dialect) -> Any:
    return delete(tallies).where(in_namespace(tallies), tallies.c.minute < sql.now - constant(KEPT + MINUTE))
