"""Which flows have jobs for a worker, so that a claim can give each its turn. See ``turns``."""

from typing import Any, NamedTuple, Unpack

from sqlalchemy import Integer, Select, Text, and_, case, func, or_, select

from litestar_queues.store.claiming import turns
from litestar_queues.store.claiming.queue_head import QueueHead, pending_in_order
from litestar_queues.store.claiming.requests import WorkerParams, in_served_queue, is_served
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status

MOST_FOUND = 100


class _Ahead(NamedTuple):
    """The worker's highest priority, and the first jobs in the flows whose turn is still to come in it."""

    priority: int
    head: QueueHead


def _first_served_within(sql: Dialect, depth: int) -> Select[Any]:
    """The priority and flow of the worker's first job, unless it lies deeper. Passing 100,000 others takes 15 ms."""
    head = pending_in_order().add_columns(jobs.c.priority, turns.flow_of(jobs).label("flow")).limit(depth).subquery()
    return select(head.c.priority, head.c.flow).where(is_served(sql, head)).limit(1)


@statement(tuple[int, str, bool])
def find(sql: Dialect, *, depth: int, **worker: Unpack[WorkerParams]) -> Any:
    """The worker's highest priority with each flow, found by hopping, and whether the worker may take from it."""
    job, flows = jobs.alias("job"), select(_first_served_within(sql, depth).subquery()).cte("flows", recursive=True)
    is_past = and_(has_status("pending", job), job.c.priority == flows.c.priority, turns.flow_of(job) > flows.c.flow)
    later = select(turns.flow_of(job)).where(is_past).order_by(*turns.in_turns(job)).limit(1).scalar_subquery()
    flows = flows.union_all(select(flows.c.priority, later).where(flows.c.flow.is_not(None)))
    found = select(flows.c.priority, flows.c.flow.label("queue")).where(flows.c.flow.is_not(None))
    some = found.limit(constant(MOST_FOUND + 1)).subquery()
    return select(some, or_(some.c.queue == constant(turns.OCCURRENCES), in_served_queue(sql, some)))


@statement(lambda priority, seen, served: _Ahead(priority or 0, QueueHead(seen, served)))
def look_ahead(sql: Dialect, *, rows: list[tuple[int, str]], depth: int, **worker: Unpack[WorkerParams]) -> Any:
    """If the worker can take none of the first ``depth`` jobs, those are what it has seen."""
    top = select(_first_served_within(sql, depth).cte("top").c.priority).scalar_subquery()
    last = sql.rows(priority=Integer, flow=Text)
    flow = select(last.c.flow).where(last.c.priority == top).scalar_subquery()
    seen = pending_in_order().where(jobs.c.priority == top, turns.flow_of(jobs) > flow).limit(depth).subquery()
    in_the_way = select(func.count()).select_from(pending_in_order().limit(depth).subquery()).scalar_subquery()
    number_seen = case((top.is_(None), in_the_way), else_=func.count())
    return select(top, number_seen, func.count().filter(is_served(sql, seen))).select_from(seen)
