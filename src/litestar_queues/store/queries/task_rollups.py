"""What each task's jobs did in the last hour. ``rollups`` stores these together with its own."""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, case, cast, delete, func, select, true, union_all

from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import NAMESPACE, Dialect, constant, in_namespace, statement, types_of
from litestar_queues.store.db.tables import jobs, task_tallies
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.times import SECOND

PERIOD = 300 * SECOND
KEPT = 3600 * SECOND
ENDINGS = ("completed", "failed")
_SUMS = (*ENDINGS, "total_time")


class TaskRollup(NamedTuple):
    """The jobs whose run times, cut to their first digit, are ``bucket``."""

    period: int
    task_name: str
    bucket: int
    completed: int
    failed: int
    total_time: int


async def save(db: Connection, rows: list[TaskRollup]) -> None:
    if rows:
        await _add(db, rows=rows)
    await _forget(db)


def total(column: Any) -> Any:
    return cast(func.sum(column), BigInteger)


@statement(TaskRollup)
def select_ended(sql: Dialect, *, start: int, end: int) -> Any:
    job = jobs.c
    period = job.finished_at - job.finished_at % constant(PERIOD)
    took = case((job.finished_at > job.started_at, job.finished_at - job.started_at), else_=constant(0))
    sizes = [(took < constant(10 ** (power + 1)), took - took % constant(10**power)) for power in range(3, 11)]
    bucket = case(*sizes, else_=constant(10**11))

    def by_bucket(ending: str) -> Any:
        counts = [func.count() if each == ending else constant(0) for each in ENDINGS]
        ended = select(period, job.task_name, bucket, *counts, total(took))
        ended = ended.where(has_status(ending), job.finished_at > start, job.finished_at <= end)
        return ended.group_by(period, job.task_name, bucket)

    return union_all(*map(by_bucket, ENDINGS))


@statement(TaskRollup)
def select_stored(sql: Dialect, *, since: int) -> Any:
    row = task_tallies.c
    summed = select(func.min(row.period), row.task_name, row.bucket, *(total(row[name]) for name in _SUMS))
    return summed.where(in_namespace(task_tallies), row.period >= since).group_by(row.task_name, row.bucket)


@statement()
def _add(sql: Dialect, *, rows: list[TaskRollup]) -> Any:
    given = sql.rows(**types_of(task_tallies, TaskRollup._fields)).c
    key = (given.period, given.task_name, given.bucket)
    summed = select(NAMESPACE, *key, *(total(given[name]) for name in _SUMS)).where(true()).group_by(*key)
    insert = sql.insert(task_tallies).from_select(["namespace", *TaskRollup._fields], summed)
    changes = {name: task_tallies.c[name] + insert.excluded[name] for name in _SUMS}
    return insert.on_conflict_do_update(index_elements=task_tallies.primary_key, set_=changes)


@statement()
def _forget(sql: Dialect) -> Any:
    is_old = task_tallies.c.period < sql.now - constant(KEPT + PERIOD)
    return delete(task_tallies).where(in_namespace(task_tallies), is_old)
