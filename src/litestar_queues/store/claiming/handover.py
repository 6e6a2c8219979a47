"""Passing a place in ``max_concurrent`` straight from a job that has completed to the next in line.

The number of running jobs stays the same, so this needs no lock and no count: it is one statement and one commit.
"""

from typing import Any

from sqlalchemy import (
    and_,
    case,
    false,
    or_,
    select,
    union_all,
    update,
)

from litestar_queues.jobs.outcomes import Outcome, OutcomeBatch
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming.lines import is_in_line
from litestar_queues.store.claiming.requests import Claim, WorkerSpec
from litestar_queues.store.claiming.start_checks import check_times
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import CLAIMED, has_no_rival, in_order, is_paused


def can_hand_over(worker: WorkerSpec, batch: OutcomeBatch) -> bool:
    if batch.successes or len(batch.others) != 1:
        return False
    outcome, limits = batch.others[0], worker.tasks[batch.others[0].job.task_name]
    is_only_capped = limits.max_concurrent is not None and limits.rate_limit is None and limits.partition is None
    return is_only_capped and outcome.is_plain_success and not (outcome.job.key or outcome.job.partition_key)


async def hand_over(db: Connection, worker: WorkerSpec, success: Outcome) -> Claim | None:
    """Store a success and claim the next job. If no job is plainly next, do neither and return ``None``."""
    job = success.job
    changed = await _swap(
        db,
        id=job.id,
        fence=job.fence,
        key=job.task_name,
        queue=job.queue,
        result=success.result,
        worker=worker.id,
        lease=worker.lease,
    )
    return await check_times(db, [each for each in changed if each.id != job.id]) if changed else None


@statement(JobRow)
def _swap(
    sql: Dialect, *, id: int, fence: int, key: str, queue: str, result: str | None, worker: str, lease: int
) -> Any:
    holder, job, other = jobs.alias("holder"), jobs.alias("job"), jobs.alias("other")
    still_holds = select(holder.c.id).where(holder.c.id == id, holder.c.fence == fence).with_for_update()
    elsewhere = [
        select(other.c.id).where(is_in_line(other, key), side).exists()
        for side in (other.c.queue < queue, other.c.queue > queue)
    ]
    in_line = select(job.c.id).where(is_in_line(job, key), job.c.queue == queue, ~or_(*elsewhere, is_paused(job)))
    in_line = in_line.where(has_no_rival(job), as_filter(job.c.partition_key.is_(None)))
    first = in_line.order_by(*in_order(job)).limit(1).with_for_update(skip_locked=True)
    pair = select(still_holds.scalar_subquery().label("old"), first.scalar_subquery().label("new")).cte("pair")
    whole = and_(pair.c.old.is_not(None), pair.c.new.is_not(None))
    both = union_all(select(pair.c.old).where(whole), select(pair.c.new).where(whole)).subquery()
    old, new = transitions.completing(sql) | {"result": result}, transitions.starting(sql, false())
    changes = {
        name: case((jobs.c.id == id, old.get(name, jobs.c[name])), else_=new.get(name, jobs.c[name]))
        for name in old | new
    }
    return update(jobs).where(sql.among(jobs.c.id, select(both))).values(changes).returning(*CLAIMED)
