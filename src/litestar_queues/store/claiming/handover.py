"""Passing a place in the cap of a task or a partition straight from a job that has completed to the next in line.

The number of running jobs stays the same, so this needs no lock: it is one statement and one commit.
"""

from typing import Any

from sqlalchemy import and_, case, false, func, or_, select, union_all, update

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.outcomes import Outcome, OutcomeBatch
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.claiming.lines import is_in_line
from litestar_queues.store.claiming.pauses import is_paused
from litestar_queues.store.claiming.requests import Claim, WorkerSpec
from litestar_queues.store.claiming.start_checks import check_times
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import (
    CLAIMED,
    count_running_in,
    has_no_rival,
    has_status,
    in_order,
    in_play,
    oldest_in,
    packed,
)


def can_hand_over(worker: WorkerSpec, batch: OutcomeBatch) -> bool:
    if batch.successes or len(batch.others) != 1:
        return False
    outcome, limits = batch.others[0], worker.tasks[batch.others[0].job.task_name]
    if limits.partition:
        is_only_capped = _is_only_capped(limits.partition) and not (limits.restrict_starts or outcome.job.limit_key)
    else:
        is_only_capped = _is_only_capped(limits) and not outcome.job.partition_key
    return is_only_capped and outcome.is_plain_success and not outcome.job.key


def _is_only_capped(limits: Limits) -> bool:
    return limits.max_concurrent is not None and limits.rate_limit is None


async def hand_over(db: Connection, worker: WorkerSpec, success: Outcome) -> Claim | None:
    """Store a success and claim the next job. If no job is plainly next, do neither and return ``None``."""
    job = success.job
    limits = worker.tasks[job.task_name]
    partition = limits.partition
    changed = await _swap(
        db,
        bool(partition),
        bool(partition and partition.ordered),
        cap=(partition or limits).max_concurrent or 0,
        id=job.id,
        fence=job.fence,
        key=job.partition_key or job.task_name,
        task_name=job.task_name,
        queue=job.queue,
        result=success.result,
        worker=worker.id,
        lease=worker.lease,
    )
    return await check_times(db, [each for each in changed if each.id != job.id]) if changed else None


@statement(JobRow)
def _swap(
    sql: Dialect,
    is_partition: bool,
    is_ordered: bool,
    *,
    cap: int,
    id: int,
    fence: int,
    key: str,
    task_name: str,
    queue: str,
    result: str | None,
    worker: str,
    lease: int,
) -> Any:
    holder, job, other, aside = (jobs.alias(name) for name in ("holder", "job", "other", "aside"))
    still_holds = select(holder.c.id).where(holder.c.id == id, holder.c.fence == fence).with_for_update()
    elsewhere = [
        select(aside.c.id).where(is_in_line(aside, key), side).exists()
        for side in (aside.c.queue < queue, aside.c.queue > queue)
    ]
    if is_ordered:
        head = oldest_in(sql, other, key).where(other.c.id != id)
    else:
        in_line = select(other.c.id).where(is_in_line(other, key), other.c.queue == queue, ~or_(*elsewhere))
        # A partition's job that has been given its turn is ahead of the line.
        promoted = select(aside.c.id).where(in_play(aside, key, "pending")).limit(1).scalar_subquery()
        # While jobs share places, the one that has ended may have had none of its own.
        of_task = select(func.count()).where(has_status("running", aside), aside.c.limit_key == key)
        running = count_running_in(aside, key) if is_partition else of_task.scalar_subquery()
        head = in_line.where(promoted.is_(None), running <= cap).order_by(*in_order(other))
    is_queued = and_(job.c.limit_key == key, job.c.status.in_([constant("pending"), constant(BLOCKED)]))
    is_alike = and_(job.c.task_name == task_name, job.c.queue == queue, func.coalesce(job.c.partition_key, key) == key)
    may_start = as_filter(and_(is_queued, is_alike, ~is_paused(job), has_no_rival(job)))
    first = select(job.c.id).where(job.c.id == head.limit(1).scalar_subquery(), may_start)
    first = first.with_for_update(skip_locked=True)
    pair = select(still_holds.scalar_subquery().label("old"), first.scalar_subquery().label("new")).cte("pair")
    whole = and_(pair.c.old.is_not(None), pair.c.new.is_not(None))
    both = union_all(select(pair.c.old).where(whole), select(pair.c.new).where(whole)).subquery()
    old, new = transitions.completing(sql) | {"result": result}, transitions.starting(sql, false())
    new["limit_key"] = func.nullif(jobs.c.limit_key, jobs.c.partition_key)
    changes = {
        name: case((jobs.c.id == id, old.get(name, jobs.c[name])), else_=new.get(name, jobs.c[name]))
        for name in old | new
    }
    return update(jobs).where(sql.among(jobs.c.id, select(both))).values(changes).returning(*packed(sql, CLAIMED))
