"""The two claims, "the next N" and "this id", and the peek that tells a worker when to make one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from sqlalchemy import (
    Select,
    and_,
    case,
    false,
    func,
    not_,
    or_,
    select,
    union_all,
    update,
)

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming import candidates, limits
from litestar_queues.store.claiming.prefetching import is_prefetchable
from litestar_queues.store.claiming.requests import Claim, ClaimRequest, WorkerParams, WorkerSpec, is_among, is_served
from litestar_queues.store.claiming.start_checks import check_starts
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import CLAIMED, has_status, in_order

_PEEKED, _IN_THE_WAY = 1000, 500


class QueueHead(NamedTuple):
    """The first pending jobs, as one worker sees them."""

    seen: int
    served: int
    next_due_in: int | None

    @property
    def is_obstructed(self) -> bool:
        return self.seen - self.served >= _IN_THE_WAY


async def claim_next(db: Connection, worker: WorkerSpec, request: ClaimRequest) -> Claim:
    """Take the first jobs in order. If the worker has tasks with limits, this needs a transaction."""
    if request.promote:
        await transitions.promote_due(db)
        await limits.promote_rated(db)
    if request.by_lane:
        ids, more = await candidates.choose(db, worker, request.most)
        taken = await _take_chosen(db, ids=ids, prefetch=request.is_prefetch, **worker.params) if ids else []
        more = more and len(taken) == len(ids)
    else:
        params = await _params_for_head(db, worker, request.most + _IN_THE_WAY)
        taken = await _take_first(db, count=request.most, prefetch=request.is_prefetch, **params)
        more = len(taken) == request.most
    claim = await check_starts(db, worker, taken)
    claim.more |= more
    return claim


async def claim_by_id(db: Connection, worker: WorkerSpec, job_id: int, except_queues: Sequence[str] = ()) -> Claim:
    """Take one job if it is due. If the worker has tasks with limits, this needs a transaction."""
    taken = await _take_named(db, id=job_id, except_queues=list(except_queues), **worker.params)
    return await check_starts(db, worker, taken)


async def peek(db: Connection, worker: WorkerSpec) -> QueueHead:
    return (await _peek(db, **await _params_for_head(db, worker, _PEEKED)))[0]


async def _params_for_head(db: Connection, worker: WorkerSpec, depth: int) -> WorkerParams:
    """A statement pays for each task that it names. Past a point, it is cheaper to ask which ones are in question."""
    if len(worker.tasks) > 2 * depth:
        worker = worker.narrowed_to(await _select_first_tasks(db, depth=depth))
    return worker.params


def _head() -> Select[Any]:
    return select(jobs.c.task_name, jobs.c.queue).where(has_status("pending")).order_by(*in_order(jobs))


def _take(sql: Dialect, ids: Select[Any], prefetch: Any) -> Any:
    # A rate counts starts, so its jobs are claimed only when they can start.
    may_take = or_(not_(prefetch), and_(is_prefetchable(), ~is_among(sql, jobs, "rated")))
    limit_key = case((is_among(sql, jobs, "limited"), jobs.c.task_name), else_=jobs.c.limit_key)
    changes = transitions.starting(sql, prefetch) | {"limit_key": limit_key}
    return update(jobs).where(sql.among(jobs.c.id, ids), may_take).values(changes).returning(*CLAIMED)


@statement(JobRow)
def _take_first(sql: Dialect, *, count: int, prefetch: bool, **worker: Unpack[WorkerParams]) -> Any:
    job = jobs.alias("job")
    first = select(job.c.id).where(has_status("pending", job), is_served(sql, job)).order_by(*in_order(job))
    return _take(sql, first.limit(count).with_for_update(skip_locked=True), prefetch)


@statement(JobRow)
def _take_chosen(sql: Dialect, *, ids: list[int], prefetch: bool, **worker: Unpack[WorkerParams]) -> Any:
    job = jobs.alias("job")
    still_due = select(job.c.id).where(sql.among(job.c.id, sql.values(ids)), as_filter(has_status("pending", job)))
    return _take(sql, still_due.with_for_update(skip_locked=True), prefetch)


@statement(JobRow)
def _take_named(sql: Dialect, *, id: int, except_queues: list[str], **worker: Unpack[WorkerParams]) -> Any:
    job = jobs.alias("job")
    is_due = and_(or_(has_status("pending", job), has_status("scheduled", job)), job.c.scheduled_at <= sql.now)
    is_ours = and_(is_served(sql, job), job.c.queue.not_in(sql.values(except_queues)))
    # It waits for a lock: a callback often arrives while its own dispatch is being recorded.
    return _take(sql, select(job.c.id).where(job.c.id == id, as_filter(is_due & is_ours)).with_for_update(), false())


@statement(str)
def _select_first_tasks(sql: Dialect, *, depth: int) -> Any:
    return _head().limit(depth)


@statement(QueueHead)
def _peek(sql: Dialect, **worker: Unpack[WorkerParams]) -> Any:
    seen = _head().limit(_PEEKED).subquery()
    next_job = select(jobs.c.scheduled_at.label("at")).where(has_status("scheduled")).order_by(jobs.c.scheduled_at)
    times = union_all(*(select(each.limit(1).subquery()) for each in (next_job, limits.RATES_FREE_AT))).subquery()
    next_due_in = select(func.min(times.c.at)).scalar_subquery() - sql.now
    return select(func.count(), func.count().filter(is_served(sql, seen)), next_due_in).select_from(seen)
