"""Finding the newest jobs that match a filter, without reading all the jobs that do not.

A common kind of job is found among the newest few thousand. For a rare kind, the search goes on by lane.
"""

from heapq import nlargest
from typing import Any

from sqlalchemy import ColumnElement, Text, and_, cast, func, or_, select, true, union_all

from litestar_queues.records import ENDINGS, JobStatus
from litestar_queues.store import lanes
from litestar_queues.store.database import Connection
from litestar_queues.store.job_rows import has_status
from litestar_queues.store.lanes import Lane
from litestar_queues.store.statements import Dialect, as_filter, constant, in_namespace, param, statement
from litestar_queues.store.tables import jobs

_NEAR = 2000
_LANE_FILTERS = ("status", "task_name", "queue")


async def newest_ids(db: Connection, match: dict[str, Any], before: int, limit: int) -> list[int]:
    """Return the ids, below ``before``, of the newest matching jobs."""
    search = _Search(db, match, limit)
    if "key" in match:
        return nlargest(limit, await search.ids(_select_keyed, before))
    edges = await db.fetch(_select_edge.variant("schedule_name" in match), before=before, near=_NEAR + limit, **match)
    edge = edges[0][0] if edges else 0
    found = await search.ids(_select_near, before, edge=edge)
    if edge and len(found) < limit:
        found += nlargest(limit - len(found), await search.by_lane(edge))
    return found


class _Search:
    def __init__(self, db: Connection, match: dict[str, Any], limit: int) -> None:
        self._db = db
        self._match = match
        self._limit = limit
        self._status = match.get("status")

    async def ids(self, query: statement, before: int, **params: int) -> list[int]:
        variant = query.variant(self._status, *self._match)
        rows = await self._db.fetch(variant, before=before, limit=self._limit, **self._match, **params)
        return [job_id for (job_id,) in rows]

    async def by_lane(self, before: int) -> set[int]:
        """Return matching ids, among which are the newest."""
        found: set[int] = set()
        filed = {self._status} if self._status else {"scheduled", *ENDINGS}
        if self._status in (None, "running"):
            found.update(await self.ids(_select_running, before))
        if self._status == "pending":
            # Scheduled jobs that have fallen due count as pending. They are few, unless no worker is alive.
            if await self._db.fetch(_select_many_due):
                filed = {"scheduled"}
            else:
                found.update(await self.ids(_select_due, before))
        if filed - {"pending", "running"}:
            wanted = [lane for lane in await lanes.find_filed(self._db) if lane.status in filed]
            found.update(await self._in_lanes(wanted, before))
        if self._status in (None, "pending"):
            # These lanes are in order of due time. Their ends show how far back the page reaches at most.
            pending = await lanes.find_pending(self._db)
            found.update(await self._in_lanes(pending, before))
            if len(found) >= self._limit:
                found.update(await self._in_lanes(pending, before, above=nlargest(self._limit, found)[-1]))
        return found

    async def _in_lanes(self, candidates: list[Lane], before: int, above: int | None = None) -> list[int]:
        wanted = [tuple(lane) for lane in candidates if lane.fits(self._match)]
        if not wanted:
            return []
        names = [name for name in self._match if name not in _LANE_FILTERS]
        query = _select_in_lanes.variant(wanted[0][0] == "pending", above is not None, self._status, *names)
        rows = await self._db.fetch(query, rows=wanted, before=before, above=above, limit=self._limit, **self._match)
        return [int(job_id) for (ids,) in rows if ids for job_id in ids.split(",")]


def shown_as(sql: Dialect, status: str) -> list[ColumnElement[bool]]:
    """Return the ways in which a job can have a status, each of which one index answers."""
    is_due = jobs.c.scheduled_at <= sql.now
    if status == JobStatus.PENDING:
        return [has_status("pending"), and_(has_status("scheduled"), is_due)]
    if status == JobStatus.SCHEDULED:
        return [and_(has_status("scheduled"), ~is_due)]
    return [and_(has_status(status), jobs.c.finished_at.is_not(None)) if status in ENDINGS else has_status(status)]


def matches(sql: Dialect, status: str | None, names: tuple[str, ...]) -> ColumnElement[bool]:
    conditions: list[ColumnElement[bool]] = [true()]
    for name in names:
        if name == "status" and status:
            conditions.append(or_(*shown_as(sql, status)))
        elif name == "since":
            conditions.append(jobs.c.created_at >= param(name))
        elif name == "until":
            conditions.append(jobs.c.created_at <= param(name))
        elif name == "key":
            conditions.append(or_(*_with_key()))
        elif name == "error":
            start = param(name, Text)
            conditions.append(func.substr(jobs.c.error, constant(1), func.length(start)) == start)
        else:
            conditions.append(jobs.c[name] == param(name, Text))
    return and_(*conditions)


def _with_key() -> list[ColumnElement[bool]]:
    has_key = and_(in_namespace(jobs), jobs.c.key == param("key", Text))
    return [and_(has_key, jobs.c.finished_at.is_(None)), and_(has_key, jobs.c.finished_at.is_not(None))]


def _newest_by_index(sql: Dialect, indexed: ColumnElement[bool], status: str | None, names: tuple[str, ...]) -> Any:
    """The newest matches among the few jobs that an index picks. The sum keeps planners off the primary key."""
    is_match = as_filter(and_(matches(sql, status, names), jobs.c.id < param("before")))
    return select(jobs.c.id).where(indexed, is_match).order_by((jobs.c.id + constant(0)).desc()).limit(param("limit"))


def _newest_first(sql: Dialect, of_schedule: bool) -> Any:
    ids = select(jobs.c.id).where(jobs.c.id < param("before"))
    if of_schedule:
        name = jobs.c.schedule_name
        ids = ids.where(in_namespace(jobs), lanes.pinned(sql, name, param("schedule_name", Text))).order_by(name.desc())
    return ids.order_by(jobs.c.id.desc())


@statement
def _select_edge(sql: Dialect, of_schedule: bool) -> Any:
    return _newest_first(sql, of_schedule).offset(param("near")).limit(1)


@statement
def _select_near(sql: Dialect, status: str | None, *names: str) -> Any:
    is_match = as_filter(and_(in_namespace(jobs), matches(sql, status, names)))
    near = _newest_first(sql, "schedule_name" in names).where(jobs.c.id >= param("edge"))
    return near.where(is_match).limit(param("limit"))


@statement
def _select_keyed(sql: Dialect, status: str | None, *names: str) -> Any:
    return union_all(*(select(_newest_by_index(sql, way, status, names).subquery()) for way in _with_key()))


@statement
def _select_running(sql: Dialect, status: str | None, *names: str) -> Any:
    return _newest_by_index(sql, has_status("running"), status, names)


@statement
def _select_due(sql: Dialect, status: str | None, *names: str) -> Any:
    return _newest_by_index(sql, shown_as(sql, "pending")[1], status, names)


@statement
def _select_many_due(sql: Dialect) -> Any:
    due = select(jobs.c.scheduled_at).where(shown_as(sql, "pending")[1])
    return due.order_by(jobs.c.scheduled_at).offset(_NEAR).limit(1)


@statement
def _select_in_lanes(sql: Dialect, pending: bool, by_id: bool, status: str | None, *names: str) -> Any:
    given = lanes.given_lanes(sql)
    ids = lanes.last_in_lane(sql, given, pending).where(matches(sql, None, names), jobs.c.id < param("before"))
    if not pending and status in ("pending", "scheduled"):
        ids = ids.where(jobs.c.scheduled_at <= sql.now if status == "pending" else jobs.c.scheduled_at > sql.now)
    if by_id:
        ids = ids.where(jobs.c.id > param("above")).order_by(None).order_by((jobs.c.id + constant(0)).desc())
    page = ids.limit(param("limit")).subquery()
    return select(select(func.aggregate_strings(cast(page.c.id, Text), constant(","))).scalar_subquery()).select_from(
        given
    )
