"""Lanes: the jobs of one status, task and queue, which lie side by side in an index.

A search hops from each lane to the next and then looks only into those that it wants, so its cost follows the number
of lanes and not the number of jobs. Pending jobs are in the index ``lanes``; scheduled and finished ones in ``filed``.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, Select, Text, and_, func, select
from sqlalchemy.sql.expression import literal_column

from litestar_queues.jobs.reports import Count
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, old_statement, param
from litestar_queues.store.db.tables import UNFILED, jobs
from litestar_queues.store.jobs.job_rows import has_status, in_order

COUNTED_IN_ALL = 30_000


class Lane(NamedTuple):
    status: str
    task_name: str
    queue: str

    def fits(self, match: Mapping[str, Any]) -> bool:
        return (self.task_name, self.queue) == (match.get("task_name", self.task_name), match.get("queue", self.queue))


async def find_pending(db: Connection) -> list[Lane]:
    return [Lane(*row[:3]) for row in await db.fetch(_select_heads.variant(True, "task_name", "queue"))]


async def find_filed(db: Connection) -> list[Lane]:
    return [Lane(*row[:3]) for row in await db.fetch(_select_heads.variant(False, "status", "task_name", "queue"))]


async def find_all(db: Connection) -> list[Lane]:
    return await find_pending(db) + await find_filed(db)


async def find_oldest_pending(db: Connection) -> list[tuple[Lane, int]]:
    """Return each pending lane, once for each priority in it, with the earliest due time there."""
    heads = await db.fetch(_select_heads.variant(True, "task_name", "queue", "priority"))
    return [(Lane(*lane), due) for *lane, due in heads]


async def count(db: Connection, lanes: list[Lane], most: int = COUNTED_IN_ALL) -> dict[Lane, Count]:
    """Count each lane's jobs, up to a share of a fixed total. A scheduled job that is due does not count."""
    counts: dict[Lane, Count] = {}
    cap = 0
    for _ in range(2):  # Most lanes are short, which leaves more for the long ones in a second round.
        earlier_cap, cap = cap, min(most, COUNTED_IN_ALL // max(len(lanes), 1) // 10 * 10 or 10)
        for pending in (True, False) if cap > earlier_cap else ():
            if rows := [tuple(lane) for lane in lanes if (lane.status == "pending") is pending]:
                for *lane, number in await db.fetch(_count.variant(pending), rows=rows, limit=cap + 1):
                    counts[Lane(*lane)] = Count(min(number, cap), number > cap)
        lanes = [lane for lane in lanes if counts[lane].capped]
    return counts


def given_lanes(sql: Dialect) -> FromClause:
    """The parameter ``rows``, a list of lanes, as a table."""
    return sql.rows(status=Text, task_name=Text, queue=Text)


def last_in_lane(sql: Dialect, lanes: FromClause, pending: bool) -> Select[Any]:
    """The ids in the enclosing query's lane, from its end. In a filed lane that is newest first."""
    job = jobs.c
    columns = ("task_name", "queue") if pending else ("status", "task_name", "queue")
    order = (job.priority, job.scheduled_at.desc(), job.id.desc()) if pending else (job.id.desc(),)
    ids = select(job.id).where(_is_indexed(jobs, pending), *_same(sql, jobs, lanes, columns))
    return ids.order_by(job.queue.desc(), *order).correlate(lanes)


def _same(sql: Dialect, table: FromClause, other: FromClause, names: Sequence[str]) -> list[ColumnElement[bool]]:
    return [
        sql.pinned(table.c[name], other.c[name]) if name == "queue" else table.c[name] == other.c[name]
        for name in names
    ]


def _is_indexed(table: FromClause, pending: bool) -> ColumnElement[bool]:
    if pending:
        return has_status("pending", table)
    return and_(in_namespace(table), table.c.status.concat(constant("")).op("NOT IN")(literal_column(UNFILED)))


@old_statement
def _count(sql: Dialect, pending: bool) -> Any:
    given = given_lanes(sql)
    ids = last_in_lane(sql, given, pending)
    if not pending:
        ids = ids.where((jobs.c.status != constant("scheduled")) | (jobs.c.scheduled_at > sql.now))
    return select(given, select(func.count()).select_from(ids.limit(param("limit")).subquery()).scalar_subquery())


def in_lane(sql: Dialect, task_name: ColumnElement[str], queue: ColumnElement[str]) -> Select[Any]:
    """The ids of one pending lane's jobs, in order."""
    other = jobs.alias("other")
    is_in_lane = and_(has_status("pending", other), other.c.task_name == task_name, sql.pinned(other.c.queue, queue))
    return select(other.c.id).where(is_in_lane).order_by(other.c.queue, *in_order(other))


def pending_heads(sql: Dialect) -> Select[Any]:
    return _heads(sql, True, ("task_name", "queue"))


def pending_tails(sql: Dialect) -> Select[Any]:
    """Cheaper than the heads: until PostgreSQL vacuums, every job that was taken from a lane lies before its head."""
    return _heads(sql, True, ("task_name", "queue"), backwards=True)


def _heads(sql: Dialect, pending: bool, names: Sequence[str], *, backwards: bool = False) -> Select[Any]:
    """The id of the first job in each run of equal ``names`` in the index, found by hopping over what lies between."""
    head, other = jobs.alias("head"), jobs.alias("other")
    job = other.c
    order: list[Any] = [job[name].desc() if backwards else job[name] for name in names]
    if pending and not backwards:
        order = [job.task_name, job.queue, *in_order(other)]

    def first(*conditions: ColumnElement[bool]) -> Any:
        found = select(job.id).where(_is_indexed(other, pending), *conditions).correlate(head)
        return found.order_by(*order).limit(1).scalar_subquery()

    def is_past(name: str) -> ColumnElement[bool]:
        return job[name] < head.c[name] if backwards or name == "priority" else job[name] > head.c[name]

    hops = [first(*_same(sql, other, head, names[:place]), is_past(name)) for place, name in enumerate(names)]
    heads = select(first().label("id")).cte("heads", recursive=True)
    heads = heads.union_all(select(func.coalesce(*reversed(hops))).where(sql.looked_up(head.c.id, heads.c.id)))
    return select(heads.c.id)


@old_statement
def _select_heads(sql: Dialect, pending: bool, *names: str) -> Any:
    shown = select(jobs.c.status, jobs.c.task_name, jobs.c.queue, jobs.c.scheduled_at)
    return shown.where(sql.among(jobs.c.id, _heads(sql, pending, names)), as_filter(in_namespace(jobs)))
