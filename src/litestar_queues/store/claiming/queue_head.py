"""The head of the order, and the peek at it that tells a worker when to claim."""

from typing import Any, Literal, NamedTuple, Unpack

from sqlalchemy import Select, func, select, union_all

from litestar_queues.store.claiming import lines, turns
from litestar_queues.store.claiming.bookmarks import Bookmarks
from litestar_queues.store.claiming.requests import WorkerParams, WorkerSpec, is_served
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.lanes import due_by_time
from litestar_queues.times import micros

IN_THE_WAY = 500
"""How many jobs that a worker cannot take obstruct the head."""
_PEEKED = 1000
_SLOW_PEEK = micros(0.002)
_Status = Literal["pending", "scheduled"]


class QueueHead(NamedTuple):
    """The first pending jobs, as one worker sees them."""

    seen: int = 0
    served: int = 0
    next_due_in: int | None = None
    last_id: int | None = None
    took: int = 0
    next_job_in: int | None = None
    """As ``next_due_in``, but without rates and reminders."""

    @property
    def is_slow(self) -> bool:
        return self.took > _SLOW_PEEK

    @property
    def is_bloated(self) -> bool:
        """Whether it took long to find nothing.

        Until it vacuums, PostgreSQL keeps an index entry for each job that has been claimed, and all of them lie at the
        head of the order. Newer jobs can still be found quickly, by their ids. See also ``bookmarks``.
        """
        return self.is_slow and not self.served and not self.is_obstructed

    @property
    def is_obstructed(self) -> bool:
        return self.seen - self.served >= IN_THE_WAY


async def peek(db: Connection, worker: WorkerSpec) -> QueueHead:
    return (await _peek(db, _PEEKED, **await params_for_head(db, worker, _PEEKED)))[0]


async def peek_by_bookmarks(db: Connection, worker: WorkerSpec, bookmarks: Bookmarks) -> QueueHead:
    """Read only when jobs fall due. Each bookmark counts as a pending job."""
    [head] = await _peek(db, 0, **worker.narrowed_to(()).params)
    return head._replace(seen=len(bookmarks.positions), served=len(bookmarks.positions))


async def params_for_head(db: Connection, worker: WorkerSpec, depth: int, status: _Status = "pending") -> WorkerParams:
    """A statement pays for each task that it names. Past a point, it is cheaper to ask which ones are in question.

    With 10,000 tasks, a job's round trip on PostgreSQL then takes 3.5 ms and not 29.
    """
    if len(worker.tasks) > 2 * depth:
        worker = worker.narrowed_to(await _select_first_tasks(db, status, depth=depth))
    return worker.params


def pending_in_order() -> Select[Any]:
    return select(jobs.c.task_name, jobs.c.queue).where(has_status("pending")).order_by(*turns.in_turns(jobs))


@statement(str)
def _select_first_tasks(sql: Dialect, status: _Status, /, *, depth: int) -> Any:
    first = pending_in_order() if status == "pending" else due_by_time(sql, jobs).order_by(jobs.c.id)
    return first.with_only_columns(jobs.c.task_name).limit(depth)


@statement(QueueHead)
def _peek(sql: Dialect, depth: int, /, **worker: Unpack[WorkerParams]) -> Any:
    seen = pending_in_order().limit(depth).subquery()
    next_job = select(jobs.c.scheduled_at.label("at")).where(has_status("scheduled")).order_by(jobs.c.scheduled_at)
    times = union_all(*(select(each.limit(1).subquery()) for each in (next_job, lines.RATES_FREE_AT))).subquery()
    next_due_in = select(func.min(times.c.at)).scalar_subquery() - sql.now
    served, last_id = func.count().filter(is_served(sql, seen)), select(func.max(jobs.c.id)).scalar_subquery()
    next_job_in = next_job.limit(1).scalar_subquery() - sql.now
    return select(func.count(), served, next_due_in, last_id, sql.elapsed, next_job_in).select_from(seen)
