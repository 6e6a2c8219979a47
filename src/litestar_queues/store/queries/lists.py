"""Listing and counting jobs."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

from sqlalchemy import func, select, union_all

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief
from litestar_queues.jobs.reports import QueueStatistics, Statistics
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, old_statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import commands
from litestar_queues.store.jobs.job_rows import get_jobs
from litestar_queues.store.processes import registry
from litestar_queues.store.queries import search
from litestar_queues.times import to_datetime

MAX_PAGE = 10_000


class JobFilter(TypedDict, total=False):
    """Which jobs to match.

    ``since`` and ``until`` bound the time at which a job was created. ``error`` matches the failed jobs whose error
    begins with it.
    """

    task_name: str | None
    status: JobStatus | str | None
    queue: str | None
    key: str | None
    schedule_name: str | None
    error: str | None
    since: datetime | None
    until: datetime | None


def check_filter(given: Mapping[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, value in sorted(given.items()):
        if name not in JobFilter.__optional_keys__:
            known = ", ".join(JobFilter.__annotations__)
            raise ConfigurationError(f"Jobs cannot be filtered by {brief(name)}. The filters are {known}.")
        if value is None:
            continue
        if name == "status":
            checked[name] = validation.choice(value, name, map(str, JobStatus))
        elif name in ("since", "until"):
            checked[name] = validation.to_timestamp(value, name)
        else:
            checked[name] = validation.name(value, name, validation.MAX_KEY_LENGTH)
    if "error" in checked and checked.setdefault("status", "failed") != "failed":
        raise ConfigurationError("error= matches only failed jobs. Leave out status=, or make it 'failed'.")
    return checked


async def list_jobs(db: Connection, match: dict[str, Any], before: int, limit: int) -> list[tuple[JobRow, int]]:
    found = await get_jobs(db, await search.newest_ids(db, match, before, limit))
    return sorted(found, key=lambda each: -each[0].id)


async def count_jobs(db: Connection, match: dict[str, Any]) -> int:
    return int((await db.fetch(_count.variant(match.get("status"), *match), **match))[0][0])


async def statistics(db: Connection) -> Statistics:
    counts = dict.fromkeys(map(str, JobStatus), 0) | dict(map(tuple, await db.fetch(_count_endings)))
    queues = await queue_statistics(db)
    counts |= {status: sum(getattr(each, status) for each in queues) for status in ("pending", "scheduled", "running")}
    workers = [worker for worker, _ in await registry.live_workers(db)]
    return Statistics(**counts, queues=queues, workers=workers)


async def queue_statistics(db: Connection) -> list[QueueStatistics]:
    queues = {name: QueueStatistics(name=name, paused=True) for name in await commands.get_paused(db)}
    for status, name, count, earliest in await db.fetch(_count_active):
        queue = queues.setdefault(name, QueueStatistics(name=name))
        setattr(queue, status, getattr(queue, status) + count)
        if status == JobStatus.PENDING:
            due = to_datetime(earliest)
            queue.oldest_due = min(due, queue.oldest_due or due)
    return [queues[name] for name in sorted(queues)]


@old_statement
def _count(sql: Dialect, status: str | None, *names: str) -> Any:
    return select(func.count()).select_from(jobs).where(in_namespace(jobs), search.matches(sql, status, names))


@old_statement
def _count_endings(sql: Dialect) -> Any:
    finished = select(jobs.c.status, func.count()).where(in_namespace(jobs), jobs.c.finished_at.is_not(None))
    return finished.group_by(jobs.c.status)


@old_statement
def _count_active(sql: Dialect) -> Any:
    return union_all(
        *(
            select(constant(status), jobs.c.queue, func.count(), func.min(jobs.c.scheduled_at))
            .where(way)
            .group_by(jobs.c.queue)
            for status in ("pending", "scheduled", "running")
            for way in search.shown_as(sql, status)
        )
    )
