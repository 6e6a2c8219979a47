"""Finding the newest jobs that match a filter, without reading all the jobs that do not.

A common kind of job is found among the newest few thousand. For a rare kind, the search goes on by lane.
"""

from collections.abc import Collection
from heapq import nlargest
from typing import Any

from sqlalchemy import ColumnElement, Text, and_, cast, func, or_, select, true, union_all

from litestar_queues.jobs.states import ENDINGS, JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import lanes
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.lanes import Lane

_NEAR = 2000


async def newest_ids(db: Connection, match: dict[str, Any], before: int, limit: int) -> list[int]:
    """Return the ids, below ``before``, of the newest matching jobs."""
    search = _Search(db, match, limit)
    if "key" in match:
        return nlargest(limit, await search.ids(_select_keyed, before))
    edges = await db.fetch(_select_edge.variant("schedule_name" in match), before=before, near=_NEAR + limit, **match)
    edge = edges[0][0] if edges else 0
    found = await search.ids(_select_near, before, edge=edge)
    if edge and len(found) < limit:
        found += nlargest(limit - len(found), await search.past_the_near(edge))
    return found


class _Search:
    def __init__(self, db: Connection, match: dict[str, Any], limit: int) -> None:
        self._db = db
        self._match = match
        self._limit = limit
        self._status = match.get("status")

    async def ids(self, query: old_statement, before: int, status: str | None = None, **params: int) -> list[int]:
        variant = query.variant(status or self._status, *self._match)
        rows = await self._db.fetch(variant, before=before, limit=self._limit, **self._match, **params)
        return [job_id for (job_id,) in rows]

    async def past_the_near(self, before: int) -> Collection[int]:
        """Return matching ids, among which are the newest."""
        found, statuses = await self._outside_lanes(before)
        wanted = [lane for lane in await lanes.find_all(self._db) if lane.status in statuses and lane.fits(self._match)]
        pending = [lane for lane in wanted if lane.status == "pending"]
        filed = [lane for lane in wanted if lane.status != "pending"]
        # Where a lane's index lacks a filter's column, each job must be looked up. For many, a plain scan is quicker.
        by_time, by_row = self._match.keys() & {"since", "until"}, self._match.keys() & {"error", "schedule_name"}
        if await self._hold_many(wanted if by_row else pending if by_time else []):
            return await self.ids(_select_near, before, edge=0)

        found.update(await self._in_lanes(filed, before), await self._in_lanes(pending, before))
        if pending and len(found) >= self._limit:
            found.update(await self._missed_in(pending, before, nlargest(self._limit, found)[-1]))
        return found

    async def _outside_lanes(self, before: int) -> tuple[set[int], set[str]]:
        """Return the matches that other indexes find sooner, and the statuses whose lanes are left to search."""
        found: set[int] = set()
        statuses = {self._status} if self._status else set(JobStatus)
        if "running" in statuses:
            found.update(await self.ids(_select_running, before))
        if self._status == "pending":  # So is a scheduled job that has fallen due.
            if await self._db.fetch(_select_many_due):
                statuses.add("scheduled")
            else:
                found.update(await self.ids(_select_due, before))
        for ending in statuses.intersection(ENDINGS) if "since" in self._match else ():
            # A job that was created since a time also ended since then.
            if not await self._db.fetch(_select_many_ended.variant(ending), **self._match):
                found.update(await self.ids(_select_ended, before, ending))
                statuses.remove(ending)
        return found, statuses

    async def _missed_in(self, pending: list[Lane], before: int, edge: int) -> list[int]:
        """Pending lanes are not in order of id, so newer jobs may lie deeper. Read the lanes or the ids between."""
        [(oldest,)] = await self._db.fetch(_select_oldest)
        if before - edge < 1.5 * (edge - (oldest or 0)) and await self._hold_many(pending):
            return await self.ids(_select_near, before, edge=edge)
        return await self._in_lanes(pending, before, above=edge)

    async def _hold_many(self, some: list[Lane]) -> bool:
        return any(count.capped for count in (await lanes.count(self._db, some)).values())

    async def _in_lanes(self, some: list[Lane], before: int, above: int | None = None) -> list[int]:
        if not some:
            return []
        names = [name for name in self._match if name not in Lane._fields]
        query = _select_in_lanes.variant(some[0].status == "pending", above is not None, self._status, *names)
        params = {"rows": list(map(tuple, some)), "before": before, "above": above, "limit": self._limit}
        rows = await self._db.fetch(query, **params, **self._match)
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
        ids = ids.where(in_namespace(jobs), sql.pinned(name, param("schedule_name", Text))).order_by(name.desc())
    return ids.order_by(jobs.c.id.desc())


@old_statement
def _select_edge(sql: Dialect, of_schedule: bool) -> Any:
    return _newest_first(sql, of_schedule).offset(param("near")).limit(1)


@old_statement
def _select_oldest(sql: Dialect) -> Any:
    return select(func.min(jobs.c.id))


@old_statement
def _select_near(sql: Dialect, status: str | None, *names: str) -> Any:
    is_match = and_(as_filter(matches(sql, status, names)), as_filter(in_namespace(jobs)))
    near = _newest_first(sql, "schedule_name" in names).where(jobs.c.id >= param("edge"))
    return near.where(is_match).limit(param("limit"))


@old_statement
def _select_keyed(sql: Dialect, status: str | None, *names: str) -> Any:
    return union_all(*(select(_newest_by_index(sql, way, status, names).subquery()) for way in _with_key()))


@old_statement
def _select_running(sql: Dialect, status: str | None, *names: str) -> Any:
    return _newest_by_index(sql, has_status("running"), status, names)


def _due_in_order(sql: Dialect) -> Any:
    due = select(jobs.c.id).where(shown_as(sql, "pending")[1])
    return due.order_by(jobs.c.scheduled_at).correlate(None)


@old_statement
def _select_due(sql: Dialect, status: str | None, *names: str) -> Any:
    # The limit tells PostgreSQL, which cannot guess it, that these are few.
    return _newest_by_index(sql, sql.among(jobs.c.id, _due_in_order(sql).limit(_NEAR)), status, names)


@old_statement
def _select_many_due(sql: Dialect) -> Any:
    return _due_in_order(sql).offset(_NEAR).limit(1)


def _ended_since(ending: str) -> ColumnElement[bool]:
    return and_(has_status(ending), jobs.c.finished_at >= param("since"))


@old_statement
def _select_ended(sql: Dialect, ending: str, *names: str) -> Any:
    return _newest_by_index(sql, _ended_since(ending), ending, names)


@old_statement
def _select_many_ended(sql: Dialect, ending: str) -> Any:
    return select(jobs.c.finished_at).where(_ended_since(ending)).order_by(jobs.c.finished_at).offset(_NEAR).limit(1)


@old_statement
def _select_in_lanes(sql: Dialect, pending: bool, by_id: bool, status: str | None, *names: str) -> Any:
    given = lanes.given_lanes(sql)
    ids = lanes.last_in_lane(sql, given, pending).where(matches(sql, None, names), jobs.c.id < param("before"))
    if not pending and status in ("pending", "scheduled"):
        ids = ids.where(jobs.c.scheduled_at <= sql.now if status == "pending" else jobs.c.scheduled_at > sql.now)
    if by_id:
        ids = ids.where(jobs.c.id > param("above")).order_by(None).order_by((jobs.c.id + constant(0)).desc())
    page = ids.limit(param("limit")).subquery()
    joined = sql.comma_separated(cast(page.c.id, Text))
    return select(select(joined).scalar_subquery()).select_from(given)
