"""Counting jobs. Every count by status, task or queue is a sum over what ``by_lane`` returns.

With no cap, a count is exact and true of one moment. With one, it costs the same however many jobs there are, and a
number that reached the cap is an ``AtLeast``.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, Text, case, func, null, select, union_all

from litestar_queues.jobs.reports import AtLeast, QueueStatistics, Statistics
from litestar_queues.jobs.states import ACTIVE, BLOCKED, JobStatus, shown_status
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import commands, lanes
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.lanes import Lane
from litestar_queues.store.processes import registry
from litestar_queues.times import to_datetime

_COUNTED_IN_ALL = 30_000
"""Under a cap, the lanes also share this total."""


class LaneCount(NamedTuple):
    lane: Lane
    number: int
    oldest_due: int | None


async def by_lane(
    db: Connection, match: Mapping[str, Any], statuses: tuple[str, ...], cap: int | None, *, dated: bool = False
) -> list[LaneCount]:
    """Count the jobs that users see with these statuses, in the lanes of ``match``'s task and queue.

    ``dated`` asks for the oldest due time of pending jobs. Under a cap, every lane is also listed with 0.
    """
    if cap is None:
        names = {name: match[name] for name in ("task_name", "queue") if name in match}
        exact = await _count_exactly(db, statuses, dated, *names, **names)
        return [each for each in exact if each.number and each.lane.fits(match)]
    heads = await lanes.find_all(db, by_priority=dated)
    wanted = [lane for lane in heads if lane.shown_status in statuses and lane.fits(match)]
    counted = [LaneCount(lane, 0, due) for lane, due in heads.items()] + await count_lanes(db, wanted, cap)
    outside = await _count_outside_lanes(db, cap=cap)
    if sum(each.number for each in outside if each.lane.is_pending) == cap:  # Any scheduled lane may hold more.
        scheduled = (lane for lane in heads if lane.status == JobStatus.SCHEDULED)
        outside += [LaneCount(lane._replace(status="pending"), AtLeast(0), None) for lane in scheduled]
    return [each for each in counted + outside if each.lane.fits(match)]


async def count_lanes(db: Connection, some: list[Lane], cap: int = _COUNTED_IN_ALL) -> list[LaneCount]:
    counted: dict[Lane, LaneCount] = {}
    share = 0
    for _ in range(2):  # Most lanes are short, which leaves more for the long ones in a second round.
        earlier, share = share, min(cap, _COUNTED_IN_ALL // max(len(some), 1) // 10 * 10 or 10)
        for pending in {lane.is_pending for lane in some if share > earlier}:
            rows = [lane for lane in some if lane.is_pending is pending]
            for each in await _count_given(db, pending, rows=rows, cap=share + 1):
                counted[each.lane] = each._replace(number=AtLeast(share)) if each.number > share else each
        some = [lane for lane in some if isinstance(counted[lane].number, AtLeast)]
    return list(counted.values())


async def by_status(db: Connection, match: Mapping[str, Any], cap: int | None) -> dict[str, int]:
    """Count the jobs of each status. Of a filter, this heeds ``status``, ``task_name`` and ``queue``."""
    statuses = (match["status"],) if "status" in match else tuple(JobStatus)
    return _totals(await by_lane(db, match, statuses, cap), statuses)


async def by_queue(db: Connection, cap: int | None) -> list[QueueStatistics]:
    return await _queues(db, await by_lane(db, {}, ACTIVE, cap, dated=True))


async def statistics(db: Connection) -> Statistics:
    counted = await by_lane(db, {}, tuple(JobStatus), None, dated=True)
    queues = await _queues(db, [each for each in counted if each.lane.shown_status in ACTIVE])
    workers = [worker for worker, _ in await registry.live_workers(db)]
    return Statistics(**_totals(counted, JobStatus), queues=queues, workers=workers)


def _totals(counted: list[LaneCount], statuses: Iterable[str]) -> dict[str, int]:
    return {
        str(status): sum(each.number for each in counted if each.lane.shown_status == status) for status in statuses
    }


async def _queues(db: Connection, counted: list[LaneCount]) -> list[QueueStatistics]:
    """Return the queues that were counted or are paused, in order of name."""
    by_name: dict[str, list[LaneCount]] = {name: [] for name in await commands.get_paused(db)}
    paused, queues = set(by_name), []
    for each in counted:
        by_name.setdefault(each.lane.queue, []).append(each)
    for name, own in sorted(by_name.items()):
        due = [time for lane, _, time in own if time is not None and lane.shown_status == JobStatus.PENDING]
        oldest = to_datetime(min(due)) if due else None
        queues.append(QueueStatistics(name=name, **_totals(own, ACTIVE), oldest_due=oldest, paused=name in paused))
    return queues


def _lane_count(status: str, task_name: str, queue: str, number: int, oldest_due: int | None) -> LaneCount:
    return LaneCount(Lane(status, task_name, queue), number, oldest_due)


def _in_lanes(sql: Dialect, some: FromClause, pending: bool, cap: int | None, dated: bool) -> Any:
    """A row of ``LaneCount`` for each lane of a table."""
    in_lane = lanes.last_in_lane(sql, some, pending)
    if not pending:
        in_lane = in_lane.where(~lanes.is_newly_due(sql))
    in_lane = in_lane.with_only_columns(jobs.c.scheduled_at)
    counted = (in_lane.order_by(None) if cap is None else in_lane.limit(cap)).subquery()
    number = select(func.count()).select_from(counted).scalar_subquery()
    is_due = some.c.status.in_(_stored_as([JobStatus.PENDING]))
    oldest = case((is_due, select(func.min(counted.c.scheduled_at)).scalar_subquery())) if dated else null()
    return select(some.c.status, some.c.task_name, some.c.queue, number, oldest)


def _outside_lanes(sql: Dialect, cap: int | None) -> dict[str, Any]:
    """Rows of ``LaneCount`` for the running jobs and for the newly due, by the status that they are shown with."""
    some = select(jobs.c.task_name, jobs.c.queue, jobs.c.scheduled_at)
    due = some.where(lanes.is_newly_due(sql))

    def grouped(status: str, chosen: Any) -> Any:
        task_name, queue, due_at = chosen.subquery().c
        return select(constant(status), task_name, queue, func.count(), func.min(due_at)).group_by(task_name, queue)

    return {
        "running": grouped("running", some.where(has_status("running"))),
        "pending": grouped("pending", due if cap is None else due.order_by(jobs.c.scheduled_at).limit(cap)),
    }


def _stored_as(statuses: Sequence[str]) -> list[ColumnElement[Any]]:
    return [constant(str(each)) for each in (*JobStatus, BLOCKED) if shown_status(each, is_due=False) in statuses]


@statement(_lane_count)
def _count_exactly(sql: Dialect, /, statuses: tuple[str, ...], dated: bool, *names: str, **match: str) -> Any:
    parts = [part for status, part in _outside_lanes(sql, None).items() if status in statuses]
    for pending in (True, False) if JobStatus.PENDING in statuses else (False,):
        found = lanes.all_lanes(sql, pending).subquery()
        wanted = [found.c.status.in_(_stored_as(statuses)), *(found.c[name] == param(name, Text) for name in names)]
        parts.append(_in_lanes(sql, found, pending, None, dated).where(*map(as_filter, wanted)))
    return union_all(*parts)


@statement(_lane_count)
def _count_given(sql: Dialect, pending: bool, *, rows: list[Lane], cap: int) -> Any:
    # The heads of a pending lane show its oldest due time. A blocked lane is not in order of time.
    return _in_lanes(sql, lanes.given_lanes(sql), pending, cap, dated=not pending)


@statement(_lane_count)
def _count_outside_lanes(sql: Dialect, *, cap: int) -> Any:
    return union_all(*_outside_lanes(sql, cap).values())
