"""Partitions: their limits, their order and their turns.

A partition's backlog is blocked, in a line under the partition's key. Only its next job is pending, and that one joins
the back of the order, which is what makes partitions take turns. Each claim of a partition's job blocks its other
pending jobs and promotes the next, and so does each ending. Both hold a lock that is no row, so an idle partition
leaves nothing behind.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack
from zlib import crc32

from sqlalchemy import Text, and_, func, null, select

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED, JobStatus
from litestar_queues.store.claiming import lines
from litestar_queues.store.claiming.limits import MOST_BLOCKED, Limiter
from litestar_queues.store.claiming.rates import Window, lock_windows
from litestar_queues.store.claiming.requests import WorkerParams, WorkerSpec, is_served
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import NAMESPACE, Dialect, as_filter, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.job_rows import in_play

# Partitions share their locks, because PostgreSQL sets aside room for this many in each transaction.
_LOCKS = 64


@dataclass
class Gate:
    """One partition, while its lock is held."""

    limiter: Limiter
    first_id: int | None
    """Of an ordered partition: its oldest active job."""
    waits_on_task: bool = False
    """Whether one of its jobs is in its task's line. One is enough: more would be more turns."""


class FreedPartitions(transitions.Follower):
    """Promotes a job for each one of a partition that has stopped running or waiting."""

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        if freed := Counter(job.partition_key for job in jobs if job.partition_key):
            await _lock(self.db, freed)
            await lines.promote(self.db, await lines.lock_lines(self.db, freed), freed)

    async def make_way(self, jobs: Sequence[JobRow]) -> None:
        await lines.promote_first(self.db, {job.partition_key for job in jobs if job.partition_key})


async def place(db: Connection, worker: WorkerSpec, taken: list[JobRow]) -> None:
    """Give a partition to jobs that were stored without one, or by code that had another group."""
    moved, left = [], set()
    for job in taken:
        placer = worker.placers.get(job.task_name)
        is_doubtful = placer and (job.is_occurrence or not placer.fits(job.partition_key))
        if placer and is_doubtful and (key := placer.key_of(job.payload)) != job.partition_key:
            left.add(job.partition_key or "")
            moved.append((job.id, key))
            job.partition_key = key
    if moved:
        await _place(db, rows=moved)
        await lines.promote_first(db, left - {""})


async def lock(db: Connection, worker: WorkerSpec, asking: list[JobRow]) -> dict[str, Gate]:
    """Return the partitions of these jobs. The jobs themselves do not count as running."""
    tasks = {job.partition_key: worker.tasks[job.task_name] for job in asking if job.partition_key}
    if not tasks:
        return {}
    limits = {key: each.partition or Limits() for key, each in tasks.items()}
    await _lock(db, limits)
    windows = await lock_windows(db, "starts", [key for key, each in limits.items() if each.rate_limit])
    ours = Counter(job.partition_key for job in asking if job.status == JobStatus.RUNNING)
    is_ordered = any(each.ordered for each in limits.values())
    has_task_limit = any(each.restrict_starts for each in tasks.values())
    gates = {}
    for key, running, first_id, waits in await _look(db, is_ordered, has_task_limit, rows=[(key,) for key in limits]):
        limiter = Limiter(limits[key], windows.get(key) or Window(key, [], None, 0), running - ours[key])
        gates[key] = Gate(limiter, first_id if limits[key].ordered else None, waits is not None)
    return gates


async def block_pending(db: Connection, worker: WorkerSpec, gates: Mapping[str, Gate]) -> None:
    """Send partitions' pending jobs to their lines. Those that this worker could not take are left to another."""
    if gates:
        served = worker.narrowed_to(worker.placers).params
        pending = await _lock_pending(db, rows=[(key,) for key in gates], **served)
        await transitions.block(db, {job_id: key for job_id, key, _ in pending})
        for _, key, limit_key in pending:
            # It may be the one that was seen in its task's line, promoted since. Then none is left there.
            gates[key].waits_on_task &= limit_key is None


async def _lock(db: Connection, keys: Iterable[str]) -> None:
    locks = {crc32(key.encode()) % _LOCKS for key in keys}
    await _take_locks(db, locks=[f"partitions {each} " for each in sorted(locks)])


@statement()
def _take_locks(sql: Dialect, *, locks: list[str]) -> Any:
    names = sql.values(locks).subquery()
    return select(sql.lock(names.c.value.concat(NAMESPACE))).select_from(names)


@statement()
def _place(sql: Dialect, *, rows: list[tuple[int, str]]) -> Any:
    return sql.update_rows(jobs, ["id"], ["partition_key"])


@statement(tuple[str, int, int | None, int | None])
def _look(sql: Dialect, is_ordered: bool, has_task_limit: bool, *, rows: list[tuple[str]]) -> Any:
    key, job = sql.rows(key=Text).c.key, jobs.c
    running = select(func.count()).where(in_play(jobs, key, "running")).scalar_subquery()
    is_active = and_(in_namespace(jobs), job.partition_key.is_not(None), job.finished_at.is_(None))
    active = select(job.id).where(is_active, sql.pinned(job.partition_key, key)).order_by(job.partition_key, job.id)
    waiting = select(job.id).where(in_play(jobs, key, BLOCKED), as_filter(job.limit_key == job.task_name))
    first_id = active.limit(1).scalar_subquery() if is_ordered else null()
    return select(key, running, first_id, waiting.limit(1).scalar_subquery() if has_task_limit else null())


@statement(tuple[int, str, str | None])
def _lock_pending(sql: Dialect, *, rows: list[tuple[str]], **worker: Unpack[WorkerParams]) -> Any:
    given, job = sql.rows(key=Text), jobs.alias("job")
    pending = select(job.c.id).where(in_play(job, given.c.key, "pending"), is_served(sql, job))
    first = pending.limit(MOST_BLOCKED).with_for_update(skip_locked=True)
    return job_rows.for_each(sql, given, first, select(jobs.c.id, given.c.key, jobs.c.limit_key))
