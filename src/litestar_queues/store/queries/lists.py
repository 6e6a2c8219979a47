"""The jobs that match a filter: a page of them, their number, and their failures by cause."""

import re
from collections import defaultdict
from typing import Any

from sqlalchemy import Text, func, select

from litestar_queues.jobs.reports import AtLeast, FailureGroup
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import get_jobs, has_id
from litestar_queues.store.jobs.lanes import Lane
from litestar_queues.store.queries import counts, search
from litestar_queues.times import to_datetime
from litestar_queues.validation import MAX_BIG_INTEGER

MAX_PAGE = 10_000
FAILURES_GROUPED = 1000
_LONGEST_ERROR = 300
# A cause is the exception's class. Where that says nothing, as with Fail, it is the words up to the first number.
_AFTER_CAUSE = re.compile(r"(?<=:)(?<!^Fail:) | \d|[\x00-\x1f\x7f-\x9f]")


async def list_jobs(db: Connection, match: dict[str, Any], before: int, limit: int) -> list[tuple[JobRow, int]]:
    found = await get_jobs(db, await search.newest_ids(db, match, before, limit))
    return sorted(found, key=lambda each: -each[0].id)


async def count(db: Connection, match: dict[str, Any], cap: int | None = None) -> int:
    if cap is None:
        return (await _count(db, search.Shape.of(match), **match))[0]
    if "status" in match and match.keys() <= set(Lane._fields):
        return (await counts.by_status(db, match, cap))[match["status"]]
    number = len(await search.newest_ids(db, match, MAX_BIG_INTEGER, cap + 1))
    return AtLeast(cap) if number > cap else number


async def failure_groups(db: Connection, match: dict[str, Any]) -> list[FailureGroup]:
    """Group the newest failed jobs by task and kind of error, largest group first."""
    ids = await search.newest_ids(db, match | {"status": "failed"}, MAX_BIG_INTEGER, FAILURES_GROUPED)
    groups = defaultdict(list)
    for finished_at, task_name, error in sorted(await _select_errors(db, ids=ids), reverse=True):
        groups[task_name, _AFTER_CAUSE.split(error, maxsplit=1)[0].strip()].append((error, finished_at))
    found = [FailureGroup(*key, len(each), each[0][0], to_datetime(each[0][1])) for key, each in groups.items()]
    return sorted(found, key=lambda group: -group.size)


@statement(int)
def _count(sql: Dialect, /, shape: search.Shape, **match: object) -> Any:
    return select(func.count()).select_from(jobs).where(in_namespace(jobs), search.matches(sql, shape))


@statement(tuple[int, str, str])
def _select_errors(sql: Dialect, *, ids: list[int]) -> Any:
    error = func.substr(func.coalesce(jobs.c.error, constant("")), constant(1), constant(_LONGEST_ERROR), type_=Text)
    return select(func.coalesce(jobs.c.finished_at, sql.now), jobs.c.task_name, error).where(has_id(sql))
