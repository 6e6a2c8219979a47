"""Finding the newest jobs that match a filter, without reading all the jobs that do not.

A common kind of job is found among the newest few thousand. For a rare kind, the search goes on by lane,
unless the filter has an index of its own.
Filters on text are only narrowed here, because SQL cannot tell what is masked. ``service.finder`` has the last word.
Among 200,000 jobs, each shortcut in ``_search_lanes`` makes its kind of search two to fifty times quicker.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ColumnElement,
    Select,
    Text,
    and_,
    cast,
    func,
    literal,
    literal_column,
    or_,
    select,
    true,
    union,
    union_all,
)

from litestar_queues.jobs.causes import ANY
from litestar_queues.jobs.partitions import MARK
from litestar_queues.jobs.reports import AtLeast
from litestar_queues.jobs.states import ACTIVE, ENDINGS, QUEUED, JobStatus
from litestar_queues.jobs.text_matches import id_in, value_in
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import lanes
from litestar_queues.store.jobs.job_rows import has_id, has_status, holds_key, is_active_occurrence, key_of
from litestar_queues.store.jobs.lanes import Lane
from litestar_queues.store.queries import counts

_NEAR = 2000
_FEW = 10_000
"""Up to this many jobs are quicker to look up one by one than to find by a scan."""
_SEARCHED_AT_ONCE = 25_000
_SAMPLE = 100
_DEEP = 0.4
"""The share of all jobs past which a walk from the newest takes longer than a pass over the whole index."""
_ENDED = {"finished_since", "finished_until"}


class Shape(NamedTuple):
    """What decides a filter's SQL. The filter's values are passed beside it, by name."""

    status: str | None
    names: tuple[str, ...]

    @classmethod
    def of(cls, match: Mapping[str, Any]) -> "Shape":
        return cls(match.get("status"), tuple(name for name in match if name not in ("status", "search_id")))


def narrowing(checked: Mapping[str, Any]) -> dict[str, Any]:
    """Return a filter for SQL that lets through every job that this one matches."""
    match = {name: value for name, value in checked.items() if name not in ("search", "cause", "error")}
    if start := max((checked.get(name, "").partition(ANY)[0] for name in ("error", "cause")), key=len):
        match["error"] = start
    if search := checked.get("search"):
        # Only ASCII has letter case in both databases, and JSON escapes some of that.
        parts = re.split(r'[^ -~]+|["\\%_]', value_in(search))
        match |= {"search": "%".join(["", *parts, ""]), "search_id": id_in(search) or 0}
    return match


async def next_ids(db: Connection, match: dict[str, Any], before: int, limit: int) -> tuple[list[int], int]:
    """Return some of the newest matches below ``before``, and where to go on: 0 if nothing is left."""
    if "search" in match and "key" not in match:  # No index helps, so this takes one stretch of jobs at a time.
        shape = Shape.of(match)
        edge = max(await _select_edge(db, shape, before=before, near=_SEARCHED_AT_ONCE, **match), default=0)
        ids = await _scan(db, shape, before=before, edge=edge, limit=limit, **match)
    else:
        ids, edge = await newest_ids(db, match, before, limit), 0
    return ids, ids[-1] if len(ids) == limit else edge


async def newest_ids(db: Connection, match: dict[str, Any], before: int, limit: int) -> list[int]:
    """Return the ids, below ``before``, of the newest matching jobs."""
    shape = Shape.of(match)
    index, oldest = own_index(shape), 0
    if index in ("key", "running") or (index and not await _select_past_few(db, shape, index, **match)):
        return await _select_by_index(db, shape, index, before=before, limit=limit, **match)
    if "schedule_name" in match:
        return await _scan(db, shape, before=before, edge=0, limit=limit, **match)
    found: list[int] = []

    async def scan_near(before: int) -> int:
        """Return where to go on, or 0 if there is no need."""
        edge = max(await _select_edge(db, shape, before=before, near=_NEAR + limit, **match), default=0)
        found.extend(await _scan(db, shape, before=before, edge=edge, limit=limit - len(found), **match))
        return edge if len(found) < limit else 0

    before = await scan_near(before)
    if before and index:  # It holds too many to look each one up, but it tells where they lie.
        [(oldest, newest)] = await _select_extent(db, shape, index, before=before, **match)
        before = newest and await scan_near(newest + 1)
    if before > oldest:
        found += sorted(await _search_lanes(db, match, oldest, before, limit - len(found)), reverse=True)
    return found[:limit]


def own_index(shape: Shape) -> str | None:
    """The index that holds all of a filter's matches and little else."""
    if "key" in shape.names:
        return "key"
    if shape.status == JobStatus.RUNNING:
        return "running"
    return next((name for name in ("parent", "partition") if name in shape.names), None)


async def _search_lanes(db: Connection, match: dict[str, Any], oldest: int, before: int, limit: int) -> set[int]:
    """Return matching ids, among which are the newest. None is below ``oldest``."""
    shape, given = Shape.of(match), match | {"before": before, "limit": limit}
    statuses = {shape.status} if shape.status else set(JobStatus)
    if match.keys() & _ENDED:
        statuses.intersection_update(ENDINGS)
    found = set(await _select_by_index(db, shape, "running", **given) if "running" in statuses else ())
    if statuses & {JobStatus.WAITING, JobStatus.PENDING}:
        found.update(await _select_suspended(db, shape, **given))
    # A lane is not in order of time. Where few jobs lie on the right side of a time, another index finds them sooner.
    by_time = ["due"] if shape.status == "pending" else []
    by_time += statuses.intersection(ENDINGS) if match.keys() & {"since", *_ENDED} else ()
    for index in by_time:
        if not await _select_past_few(db, shape, index, **match):
            found.update(await _select_by_index(db, shape, index, **given))
            statuses.discard(index)
        elif index == "due":
            statuses.add(JobStatus.SCHEDULED)

    every = await lanes.find_all(db)
    wanted = [lane for lane in every if lane.shown_status in statuses and lane.fits(match)]
    pending, history = [lane for lane in wanted if lane.is_pending], [lane for lane in wanted if not lane.is_pending]
    # Where a lane's index lacks a filter's column, each job must be looked up. For many, a plain scan is quicker.
    # So it is for a long list, of which each lane would give its own full share.
    needs_rows = limit > _FEW or match.keys() - {"since", "until", *Lane._fields}
    span, wants_all = _span_of_creation(match), len(wanted) == len(every)
    any_is_long = await _is_any_long(db, wanted if needs_rows or (span and not wants_all) else [])
    if span and (wants_all or (any_is_long and all(lane.fits(match) for lane in every))):
        oldest, given["before"] = await _narrow_by_time(db, span, wanted, oldest, before)
        if len(near := await _scan(db, shape, edge=given["before"] - _NEAR, **given)) == limit:
            return found.union(near)
    elif any_is_long and "finished_until" in match:
        newest = await _read_lanes(db, Shape.of(span), history, 0, given | span | {"limit": 1})
        given["before"] = max(newest, default=0) + 1
    if (any_is_long and needs_rows) or given["before"] - oldest < _FEW:
        return found.union(await _scan(db, shape, edge=oldest, **given))

    found.update(await _read_lanes(db, shape, history, 0, given), await _read_lanes(db, shape, pending, 0, given))
    if pending and len(found) >= limit:
        # Pending lanes are not in order of id, so newer jobs may lie deeper. Read the ids between, or the whole lanes.
        edge, [(first, _)] = sorted(found)[-limit], await select_id_range(db)
        if given["before"] - edge < 1.5 * (edge - first) and await _is_any_long(db, pending):
            return set(await _scan(db, shape, edge=edge, **given)) | found
        found.update(await _read_lanes(db, shape, pending, edge, given))
    return found


def _span_of_creation(match: Mapping[str, Any]) -> dict[str, int]:
    """The part of a filter that the lanes' indexes can test. A job ends after it is created."""
    span = {"until": match["finished_until"]} if "finished_until" in match else {}
    return span | {name: match[name] for name in ("since", "until") if name in match}


async def _narrow_by_time(
    db: Connection, span: dict[str, int], some: list[Lane], oldest: int, before: int
) -> tuple[int, int]:
    """Return closer bounds on the ids of these lanes' jobs that were created in a span of time.

    Ids mostly rise with time, so a sample shows how deep those jobs lie. Only a pass over the newer ones proves it,
    because commits overlap and clocks are put back. If they are many, an aggregate beats a walk from the newest.
    """
    shape, [(first, last)] = Shape.of(span), await select_id_range(db)
    sample = list(range(first, before, max((before - first) // _SAMPLE, 1)))
    edge = max(await _select_among(db, shape, ids=sample, **span), default=0)
    if not some or before - max(edge, first, oldest) < (last - first) * _DEEP:
        return oldest, before
    statuses = tuple(sorted({lane.status for lane in some}))
    [(low, high)] = await _select_extent_in_time(db, shape, statuses, edge=edge, before=before, **span)
    return oldest if edge else max(oldest, low), max(high, edge) + 1


async def _scan(db: Connection, shape: Shape, **given: Any) -> list[int]:
    return sorted(_ids_in(await _select_scanned(db, shape, **given)), reverse=True)


async def _read_lanes(db: Connection, shape: Shape, some: list[Lane], edge: int, given: dict[str, Any]) -> list[int]:
    if not some:
        return []
    return _ids_in(await _select_in_lanes(db, shape, some[0].is_pending, edge > 0, rows=some, edge=edge, **given))


def _ids_in(texts: list[str]) -> list[int]:
    return msgspec.json.decode(f"[{','.join(filter(None, texts))}]", type=list[int])


async def _is_any_long(db: Connection, some: list[Lane]) -> bool:
    return any(isinstance(each.number, AtLeast) for each in await counts.count_lanes(db, some))


def matches(sql: Dialect, shape: Shape) -> ColumnElement[bool]:
    error, texts = param("error", Text), (jobs.c.payload, key_of(jobs), jobs.c.error)
    special = {
        "since": jobs.c.created_at >= param("since"),
        "until": jobs.c.created_at <= param("until"),
        "finished_since": jobs.c.finished_at >= param("finished_since"),
        "finished_until": jobs.c.finished_at <= param("finished_until"),
        "search": or_(jobs.c.id == param("search_id"), *(each.ilike(param("search", Text)) for each in texts)),
        "parent": jobs.c.parent_id == param("parent"),
        "partition": _in_partition(),
        "key": key_of(jobs) == param("key", Text),
        "error": func.substr(jobs.c.error, constant(1), func.length(error)) == error,
    }
    conditions = (special[name] if name in special else jobs.c[name] == param(name, Text) for name in shape.names)
    return and_(lanes.is_shown_as(sql, shape.status) if shape.status else true(), *conditions)


def _as_filter(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Like ``as_filter``, whose ``IS 1`` makes SQLite work out every term for every row."""
    return condition.self_group().is_(literal_column("true"))


def in_index(sql: Dialect, shape: Shape, index: str) -> list[ColumnElement[bool]]:
    """Conditions that each pick a stretch of one index. Between them they hold every match, and none twice."""
    if index == "running":
        return [has_status("running")]
    own = and_(in_namespace(jobs), matches(sql, Shape(None, (index,))))
    if index == "parent":
        return [own]
    # Active and finished jobs each have an index of keys, and one of partitions.
    active, finished = [and_(own, jobs.c.finished_at.is_(None))], [and_(own, jobs.c.finished_at.is_not(None))]
    if index == "key":
        is_occurrence = as_filter(~holds_key(jobs)) & (jobs.c.key == param("key", Text))
        active = [own & holds_key(jobs), is_active_occurrence(is_occurrence)]
    return active if shape.status in ACTIVE else finished if shape.status else active + finished


def _in_partition() -> ColumnElement[bool]:
    """A value's keys, one for each group, lie side by side."""
    start = param("partition", Text)
    first, past = (literal(MARK).concat(start).concat(literal(end)) for end in (MARK, chr(ord(MARK) + 1)))
    return and_(jobs.c.partition_key >= first, jobs.c.partition_key < past)


def _by_time(sql: Dialect, shape: Shape, index: str) -> Any:
    """The newly due jobs, or those that ended in the time asked for. A job ends after it is created."""
    if index == "due":
        return lanes.due_by_time(sql, jobs).correlate(None)
    bounds = [jobs.c.finished_at >= param(name) for name in ("since", "finished_since") if name in shape.names]
    bounds += [jobs.c.finished_at <= param("finished_until")] if "finished_until" in shape.names else []
    ended = select(jobs.c.id).where(has_status(index), *bounds)
    return ended.order_by(jobs.c.finished_at).correlate(None)


def _newest_first(sql: Dialect, shape: Shape, before: int) -> Any:
    ids = select(jobs.c.id).where(jobs.c.id < before)
    if "schedule_name" in shape.names:
        name = jobs.c.schedule_name
        ids = ids.where(in_namespace(jobs), sql.pinned(name, param("schedule_name", Text))).order_by(name.desc())
    return ids.order_by(jobs.c.id.desc())


# The sum keeps planners from walking the primary key to get an order, or the lowest and the highest.
_UNINDEXED_ID = jobs.c.id + constant(0)


@statement(int)
def _select_edge(sql: Dialect, /, shape: Shape, *, before: int, near: int, **match: object) -> Any:
    return _newest_first(sql, shape, before).offset(near).limit(1)


@statement(tuple[int, int])
def select_id_range(sql: Dialect) -> Any:
    return select(*(func.coalesce(select(end(jobs.c.id)).scalar_subquery(), 0) for end in (func.min, func.max)))


def _as_text(sql: Dialect, ids: Select[Any]) -> Select[Any]:
    """For ``_ids_in``. Python reads a long text ten times faster than as many rows."""
    return select(sql.joined(cast(ids.subquery().c.id, Text), ","))


@statement(int)
def _select_among(sql: Dialect, /, shape: Shape, *, ids: list[int], **match: object) -> Any:
    return select(jobs.c.id).where(has_id(sql), as_filter(matches(sql, shape)))


@statement(str)
def _select_scanned(sql: Dialect, /, shape: Shape, *, before: int, edge: int, limit: int, **match: object) -> Any:
    is_match = and_(_as_filter(matches(sql, shape)), as_filter(in_namespace(jobs)))
    return _as_text(sql, _newest_first(sql, shape, before).where(jobs.c.id >= edge, is_match).limit(limit))


@statement(int)
def _select_suspended(sql: Dialect, /, shape: Shape, *, before: int, limit: int, **match: object) -> Any:
    ids = select(jobs.c.id).where(in_namespace(jobs), jobs.c.waiting_for.is_not(None), jobs.c.id < before)
    return ids.where(_as_filter(matches(sql, shape))).order_by(jobs.c.id.desc()).limit(limit)


@statement(int)
def _select_past_few(sql: Dialect, /, shape: Shape, index: str, **match: object) -> Any:
    if index != own_index(shape):
        return _by_time(sql, shape, index).with_only_columns(constant(1)).offset(_NEAR).limit(1)
    held = (select(constant(1)).select_from(jobs).where(each) for each in in_index(sql, shape, index))
    return union_all(*held).offset(_FEW).limit(1)


def _extent(parts: list[ColumnElement[bool]], before: int) -> Any:
    """The lowest and the highest id, or zeros."""
    ends = select(func.min(_UNINDEXED_ID).label("oldest"), func.max(_UNINDEXED_ID).label("newest"))
    found = union_all(*(ends.where(each, before > _UNINDEXED_ID) for each in parts)).subquery().c
    return select(*(func.coalesce(each, constant(0)) for each in (func.min(found.oldest), func.max(found.newest))))


@statement(tuple[int, int])
def _select_extent(sql: Dialect, /, shape: Shape, index: str, *, before: int, **match: object) -> Any:
    return _extent(in_index(sql, shape, index), before)


@statement(tuple[int, int])
def _select_extent_in_time(
    sql: Dialect, /, shape: Shape, statuses: tuple[str, ...], *, edge: int, before: int, **match: object
) -> Any:
    is_wanted = _as_filter(jobs.c.status.in_([constant(each) for each in statuses]))
    # As a bound on the index, the namespace would be compared for every job, and not just for those in the span.
    is_match = and_(matches(sql, shape), *map(_as_filter, (jobs.c.id >= edge, in_namespace(jobs))))
    parts = [lanes.is_in_history() & is_wanted] + [lanes.is_stored_as("pending")] * ("pending" in statuses)
    return _extent([is_match & each for each in parts], before)


@statement(int)
def _select_by_index(sql: Dialect, /, shape: Shape, index: str, *, before: int, limit: int, **match: object) -> Any:
    """The newest matches among the few jobs that an index picks."""
    if index in ("running", own_index(shape)):
        ways = in_index(sql, shape, index)
    else:  # The limit tells PostgreSQL, which cannot guess it, that these are few.
        ways = [sql.among(jobs.c.id, _by_time(sql, shape, index).limit(_NEAR))]
    ids = select(jobs.c.id).where(as_filter(and_(matches(sql, shape), jobs.c.id < before)))
    newest = ids.order_by(_UNINDEXED_ID.desc()).limit(limit)
    found = union(*(select(newest.where(way).subquery()) for way in ways)).subquery()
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
    # A lane's index has the time of creation, and PostgreSQL tests that several times faster inside the index.
    indexed = Shape(None, tuple(name for name in shape.names if name in ("since", "until")))
    unsettled = Shape(status, tuple(name for name in shape.names if name not in (*Lane._fields, *indexed.names)))
    ids = lanes.last_in_lane(sql, given, pending)
    ids = ids.where(matches(sql, indexed), _as_filter(matches(sql, unsettled)), jobs.c.id < before)
    if by_id:
        ids = ids.where(jobs.c.id > edge).order_by(None).order_by(_UNINDEXED_ID.desc())
    return select(_as_text(sql, ids.limit(limit)).scalar_subquery()).select_from(given)
