"""Counts and summaries that stop at a cap, so that they cost the same however many jobs there are."""

import re
from collections import defaultdict
from typing import Any

from sqlalchemy import Text, func, select

from litestar_queues.jobs.reports import Count, FailureGroup, QueueDepth
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, old_statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import commands, lanes
from litestar_queues.store.jobs.job_rows import has_id, has_status
from litestar_queues.store.jobs.lanes import Lane
from litestar_queues.store.queries import search
from litestar_queues.times import to_datetime
from litestar_queues.validation import MAX_BIG_INTEGER

MOST_COUNTED = 10_000
FAILURES_GROUPED = 1000
_LONGEST_ERROR = 300
# A cause is the exception's class. Where that says nothing, as with Fail, it is the words up to the first number.
_AFTER_CAUSE = re.compile(r"(?<=:)(?<!^Fail:) | \d|[\x00-\x1f\x7f-\x9f]")


async def queue_depths(db: Connection) -> list[QueueDepth]:
    """Return every queue that has a job or is paused, in order of name."""
    oldest, filed = await lanes.find_oldest_pending(db), await lanes.find_filed(db)
    paused = await commands.get_paused(db)
    waiting = list({lane for lane, _ in oldest}) + [lane for lane in filed if lane.status == "scheduled"]
    counts, oldest_due = await _count(db, waiting, {})
    names = {lane.queue for lane in filed} | {lane.queue for lane, _ in counts} | paused
    queues = {name: QueueDepth(name=name, paused=name in paused) for name in sorted(names)}
    for lane, count in counts:
        setattr(queues[lane.queue], lane.status, getattr(queues[lane.queue], lane.status) + count)
    for lane, due in sorted(oldest + oldest_due, key=lambda each: -each[1]):
        queues[lane.queue].oldest_due = to_datetime(due)
    return list(queues.values())


async def status_counts(db: Connection, match: dict[str, Any]) -> dict[JobStatus, Count]:
    """Count the jobs of each status. Of a filter, this heeds ``task_name`` and ``queue``."""
    found = await lanes.find_all(db)
    totals = dict.fromkeys(JobStatus, Count())
    for lane, count in (await _count(db, found, match))[0]:
        totals[JobStatus(lane.status)] += count
    return totals


async def count(db: Connection, match: dict[str, Any]) -> Count:
    if "status" in match and match.keys() <= set(Lane._fields):
        return (await status_counts(db, match))[match["status"]]
    ids = await search.newest_ids(db, match, MAX_BIG_INTEGER, MOST_COUNTED + 1)
    return Count(min(len(ids), MOST_COUNTED), len(ids) > MOST_COUNTED)


async def failure_groups(db: Connection, match: dict[str, Any]) -> list[FailureGroup]:
    """Group the newest failed jobs by task and kind of error, largest group first."""
    ids = await search.newest_ids(db, match | {"status": "failed"}, MAX_BIG_INTEGER, FAILURES_GROUPED)
    groups = defaultdict(list)
    for finished_at, task_name, error in sorted(map(tuple, await db.fetch(_select_errors, ids=ids)), reverse=True):
        groups[task_name, _AFTER_CAUSE.split(error, maxsplit=1)[0].strip()].append((error, finished_at))
    found = [FailureGroup(*key, len(each), each[0][0], to_datetime(each[0][1])) for key, each in groups.items()]
    return sorted(found, key=lambda group: -group.size)


async def _count(
    db: Connection, candidates: list[Lane], match: dict[str, Any]
) -> tuple[list[tuple[Lane, Count]], list[tuple[Lane, int]]]:
    """Count these lanes, and the running and the newly due jobs. For the newly due, also give the earliest due time."""
    counts = await lanes.count(db, [lane for lane in candidates if lane.fits(match)], MOST_COUNTED)
    counted = list(counts.items())
    counted += [(Lane("running", *lane), Count(number)) for *lane, number in await db.fetch(_count_running)]
    due = [(Lane("pending", task, queue), number, at) for task, queue, number, at in await db.fetch(_count_due)]
    counted += [(lane, Count(number)) for lane, number, _ in due]
    if sum(number for _, number, _ in due) == MOST_COUNTED:
        counted += [(lane._replace(status="pending"), Count(0, True)) for lane in counts if lane.status == "scheduled"]
    return [each for each in counted if each[0].fits(match)], [(lane, at) for lane, _, at in due]


@old_statement
def _count_running(sql: Dialect) -> Any:
    lane = (jobs.c.task_name, jobs.c.queue)
    return select(*lane, func.count()).where(has_status("running")).group_by(*lane)


@old_statement
def _count_due(sql: Dialect) -> Any:
    due = select(jobs.c.task_name, jobs.c.queue, jobs.c.scheduled_at).where(search.shown_as(sql, "pending")[1])
    job = due.order_by(jobs.c.scheduled_at).limit(MOST_COUNTED).subquery().c
    return select(job.task_name, job.queue, func.count(), func.min(job.scheduled_at)).group_by(job.task_name, job.queue)


@old_statement
def _select_errors(sql: Dialect) -> Any:
    error = func.substr(func.coalesce(jobs.c.error, constant("")), constant(1), constant(_LONGEST_ERROR), type_=Text)
    return select(func.coalesce(jobs.c.finished_at, sql.now), jobs.c.task_name, error).where(has_id(sql))
