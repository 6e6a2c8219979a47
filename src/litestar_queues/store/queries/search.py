"""Finding the newest jobs that match a filter, without reading all the jobs that do not.

A common kind of job is found among the newest few thousand. For a rare kind, the search goes on by lane.
Among 200,000 jobs, each shortcut in ``_search_lanes`` makes its kind of search two to fifty times quicker.
"""

from collections.abc import Mapping
from heapq import nlargest
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Text, and_, cast, func, literal_column, or_, select, true, union

from litestar_queues.jobs.reports import AtLeast
from litestar_queues.jobs.states import ENDINGS, QUEUED, JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import lanes
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.lanes import Lane
from litestar_queues.store.queries import counts

_NEAR = 2000


class Shape(NamedTuple):
    """What decides a filter's SQL. The filter's values are passed beside it, by name."""

    status: str | None
    names: tuple[str, ...]

    @classmethod
    def of(cls, match: Mapping[str, Any]) -> "Shape":
        return cls(match.get("status"), tuple(name for name in match if name != "status"))


async def newest_ids(db: Connection, match: dict[str, Any], before: int, limit: int) -> list[int]:
    """Return the ids, below ``before``, of the newest matching jobs."""
    shape = Shape.of(match)
    if "key" in match:
        return await _select_by_index(db, shape, "key", before=before, limit=limit, **match)
    edge = max(await _select_edge(db, shape, before=before, near=_NEAR + limit, **match), default=0)
    found = await _scan(db, shape, before=before, edge=edge, limit=limit, **match)
    if edge and len(found) < limit:
        found += nlargest(limit - len(found), await _search_lanes(db, match, edge, limit))
    return found


async def _search_lanes(db: Connection, match: dict[str, Any], before: int, limit: int) -> set[int]:
    """Return matching ids, among which are the newest."""
    shape, given = Shape.of(match), match | {"before": before, "limit": limit}
    statuses = {shape.status} if shape.status else set(JobStatus)
    found = set(await _select_by_index(db, shape, "running", **given) if "running" in statuses else ())
    if statuses & {JobStatus.WAITING, JobStatus.PENDING}:
        found.update(await _select_suspended(db, shape, **given))
    # A lane is not in order of time. Where few jobs lie on the right side of a time, another index finds them sooner.
    by_time = ["due"] if shape.status == "pending" else []
    by_time += statuses.intersection(ENDINGS) if "since" in match else ()
    for index in by_time:
        if not await _select_past_few(db, index, **match):
            found.update(await _select_by_index(db, shape, index, **given))
            statuses.discard(index)
        elif index == "due":
            statuses.add(JobStatus.SCHEDULED)

    wanted = [lane for lane in await lanes.find_all(db) if lane.shown_status in statuses and lane.fits(match)]
    pending, history = [lane for lane in wanted if lane.is_pending], [lane for lane in wanted if not lane.is_pending]
    # Where a lane's index lacks a filter's column, each job must be looked up. For many, a plain scan is quicker.
    needs_time, needs_row = match.keys() & {"since", "until"}, match.keys() & {"error", "schedule_name"}
    if await _hold_many(db, wanted if needs_row else pending if needs_time else []):
        return set(await _scan(db, shape, edge=0, **given))

    async def read(some: list[Lane], edge: int = 0) -> None:
        if some:
            for ids in await _select_in_lanes(db, shape, some[0].is_pending, edge > 0, rows=some, edge=edge, **given):
                found.update(map(int, ids.split(",")) if ids else ())

    await read(history)
    await read(pending)
    if pending and len(found) >= limit:
        # Pending lanes are not in order of id, so newer jobs may lie deeper. Read the ids between, or the whole lanes.
        edge, [oldest] = nlargest(limit, found)[-1], await _select_oldest(db)
        if before - edge < 1.5 * (edge - oldest) and await _hold_many(db, pending):
            return set(await _scan(db, shape, edge=edge, **given)) | found
        await read(pending, edge)
    return found


async def _hold_many(db: Connection, some: list[Lane]) -> bool:
    return any(isinstance(each.number, AtLeast) for each in await counts.count_lanes(db, some))


def matches(sql: Dialect, shape: Shape) -> ColumnElement[bool]:
    error = param("error", Text)
    special = {
        "since": jobs.c.created_at >= param("since"),
        "until": jobs.c.created_at <= param("until"),
        "key": or_(*_with_key()),
        "error": func.substr(jobs.c.error, constant(1), func.length(error)) == error,
    }
    conditions = (special[name] if name in special else jobs.c[name] == param(name, Text) for name in shape.names)
    return and_(lanes.is_shown_as(sql, shape.status) if shape.status else true(), *conditions)


def _as_filter(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Like ``as_filter``, whose ``IS 1`` makes SQLite work out every term for every row."""
    return condition.self_group().is_(literal_column("true"))


def _with_key() -> list[ColumnElement[bool]]:
    """Active and finished jobs each have an index of keys."""
    has_key = and_(in_namespace(jobs), jobs.c.key == param("key", Text))
    return [and_(has_key, jobs.c.finished_at.is_(None)), and_(has_key, jobs.c.finished_at.is_not(None))]


def _by_time(sql: Dialect, index: str) -> Any:
    """The newly due jobs, or those with an ending after ``since``, as any job has that was created after it."""
    if index == "due":
        return select(jobs.c.id).where(lanes.is_newly_due(sql)).order_by(jobs.c.scheduled_at).correlate(None)
    ended = select(jobs.c.id).where(has_status(index), jobs.c.finished_at >= param("since"))
    return ended.order_by(jobs.c.finished_at).correlate(None)


def _newest_first(sql: Dialect, shape: Shape, before: int) -> Any:
    ids = select(jobs.c.id).where(jobs.c.id < before)
    if "schedule_name" in shape.names:
        name = jobs.c.schedule_name
        ids = ids.where(in_namespace(jobs), sql.pinned(name, param("schedule_name", Text))).order_by(name.desc())
    return ids.order_by(jobs.c.id.desc())


# The sum keeps planners from walking the primary key to get this order.
_SORTED_NEWEST_FIRST = (jobs.c.id + constant(0)).desc()


@statement(int)
def _select_edge(sql: Dialect, /, shape: Shape, *, before: int, near: int, **match: object) -> Any:
    return _newest_first(sql, shape, before).offset(near).limit(1)


@statement(int)
def _select_oldest(sql: Dialect) -> Any:
    return select(func.coalesce(func.min(jobs.c.id), constant(0)))


@statement(int)
def _scan(sql: Dialect, /, shape: Shape, *, before: int, edge: int, limit: int, **match: object) -> Any:
    is_match = and_(_as_filter(matches(sql, shape)), as_filter(in_namespace(jobs)))
    return _newest_first(sql, shape, before).where(jobs.c.id >= edge, is_match).limit(limit)


@statement(int)
def _select_suspended(sql: Dialect, /, shape: Shape, *, before: int, limit: int, **match: object) -> Any:
    ids = select(jobs.c.id).where(in_namespace(jobs), jobs.c.waiting_for.is_not(None), jobs.c.id < before)
    return ids.where(_as_filter(matches(sql, shape))).order_by(jobs.c.id.desc()).limit(limit)


@statement(int)
def _select_past_few(sql: Dialect, /, index: str, **match: object) -> Any:
    return _by_time(sql, index).with_only_columns(constant(1)).offset(_NEAR).limit(1)


@statement(int)
def _select_by_index(sql: Dialect, /, shape: Shape, index: str, *, before: int, limit: int, **match: object) -> Any:
    """The newest matches among the few jobs that an index picks."""
    if index in ("key", "running"):
        ways = _with_key() if index == "key" else [has_status(index)]
    else:  # The limit tells PostgreSQL, which cannot guess it, that these are few.
        ways = [sql.among(jobs.c.id, _by_time(sql, index).limit(_NEAR))]
    ids = select(jobs.c.id).where(as_filter(and_(matches(sql, shape), jobs.c.id < before)))
    found = union(
        *(select(ids.where(way).order_by(_SORTED_NEWEST_FIRST).limit(limit).subquery()) for way in ways)
    ).subquery()
    return select(found).order_by(found.c.id.desc()).limit(limit)


@statement(str)
def _select_in_lanes(
    sql: Dialect,
    /,
    shape: Shape,
    pending: bool,
    by_id: bool,
    *,
    rows: list[Lane],
    before: int,
    edge: int,
    limit: int,
    **match: object,
) -> Any:
    """The last matches of each lane as one text, because SQLite has no lateral join."""
    given = lanes.given_lanes(sql)
    # A lane settles its task and queue, and its status too unless some of its jobs may be newly due.
    status = shape.status if shape.status in QUEUED and not pending else None
    unsettled = Shape(status, tuple(name for name in shape.names if name not in Lane._fields))
    ids = lanes.last_in_lane(sql, given, pending).where(_as_filter(matches(sql, unsettled)), jobs.c.id < before)
    if by_id:
        ids = ids.where(jobs.c.id > edge).order_by(None).order_by(_SORTED_NEWEST_FIRST)
    joined = sql.comma_separated(cast(ids.limit(limit).subquery().c.id, Text))
    return select(select(joined).scalar_subquery()).select_from(given)
