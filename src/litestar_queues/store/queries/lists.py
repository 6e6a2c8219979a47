"""The number of jobs that match a filter, and failures by cause."""

from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import Text, func, select

from litestar_queues.encoding.masking import masked
from litestar_queues.jobs.causes import cause_of
from litestar_queues.jobs.reports import AtLeast, FailureGroup
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_id
from litestar_queues.store.queries import search
from litestar_queues.times import to_datetime

MAX_PAGE = 10_000
_LONGEST_ERROR = 2000


class StoredError(NamedTuple):
    finished_at: int
    id: int
    task_name: str
    error: str


async def count(db: Connection, match: dict[str, Any]) -> int:
    return (await _count(db, search.Shape.of(match), **match))[0]


async def group_failures(db: Connection, ids: list[int], *, has_more: bool) -> list[FailureGroup]:
    """Group failed jobs by task and cause, largest group first."""
    groups = defaultdict(list)
    for each in sorted(await get_errors(db, ids=ids), reverse=True):
        groups[each.task_name, cause_of(each.error)].append(each)
    size = AtLeast if has_more else int
    found = [
        FailureGroup(*key, size(len(own)), masked(own[0].error), to_datetime(own[0].finished_at))
        for key, own in groups.items()
    ]
    return sorted(found, key=lambda group: -group.size)


@statement(int)
def _count(sql: Dialect, /, shape: search.Shape, **match: object) -> Any:
    return select(func.count()).select_from(jobs).where(in_namespace(jobs), search.matches(sql, shape))


@statement(StoredError)
def get_errors(sql: Dialect, *, ids: list[int]) -> Any:
    error = func.substr(func.coalesce(jobs.c.error, constant("")), constant(1), constant(_LONGEST_ERROR), type_=Text)
    return select(func.coalesce(jobs.c.finished_at, sql.now), jobs.c.id, jobs.c.task_name, error).where(has_id(sql))
