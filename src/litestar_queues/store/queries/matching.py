"""The number of jobs that match a filter, and failures by cause."""

from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Text, and_, func, select, union_all

from litestar_queues.encoding.masking import masked
from litestar_queues.jobs.causes import cause_of
from litestar_queues.jobs.reports import AtLeast, FailureGroup
from litestar_queues.jobs.states import BLOCKED, ENDINGS, JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import lanes
from litestar_queues.store.jobs.job_rows import has_id
from litestar_queues.store.queries import search
from litestar_queues.store.queries.search import Shape
from litestar_queues.times import to_datetime

_LONGEST_ERROR = 2000
_IN_NO_HISTORY = [constant("pending"), constant("running")]


class StoredError(NamedTuple):
    finished_at: int
    id: int
    task_name: str
    error: str


async def count(db: Connection, match: dict[str, Any], cap: int | None = None) -> int:
    """A cap saves time only where the filter has an index of its own."""
    number = sum(await _count(db, Shape.of(match), cap is not None, cap=(cap or 0) + 1, **match))
    return AtLeast(cap) if cap is not None and number > cap else number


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


def _parts(sql: Dialect, shape: Shape) -> list[ColumnElement[bool]]:
    """Split a filter into parts that an index can count without a look at the rows."""
    if index := search.own_index(shape):
        rest = shape._replace(names=tuple(name for name in shape.names if name != index))
        rest_matches = [as_filter(search.matches(sql, rest))] if any(rest) else []
        return [and_(each, *rest_matches) for each in search.in_index(sql, shape, index)]
    if not set(shape.names) <= {"task_name", "queue", "since", "until"}:
        return [search.matches(sql, shape) & in_namespace(jobs)]
    stored_as = lanes.is_stored_as
    if shape.status is None:
        # The index has the status before the task.
        by_status = map(stored_as, ("scheduled", BLOCKED, *ENDINGS))
        parts = [*by_status] if "task_name" in shape.names else [in_namespace(jobs) & lanes.is_in_history()]
        is_suspended = in_namespace(jobs) & jobs.c.waiting_for.is_not(None) & jobs.c.status.not_in(_IN_NO_HISTORY)
        parts += [stored_as("pending"), stored_as("running"), is_suspended]
    elif shape.status == JobStatus.PENDING:
        parts = [stored_as("pending"), stored_as(BLOCKED), lanes.is_newly_due(sql)]
    elif shape.status == JobStatus.SCHEDULED:
        parts = [stored_as("scheduled") & as_filter(jobs.c.scheduled_at > sql.now)]
    elif shape.status in ENDINGS and shape.names:
        parts = [stored_as(shape.status)]
    else:
        parts = [lanes.is_shown_as(sql, shape.status)]
    return [each & search.matches(sql, shape._replace(status=None)) for each in parts]


@statement(int)
def _count(sql: Dialect, /, shape: Shape, is_capped: bool, *, cap: int, **match: object) -> Any:
    """One statement, so that a job which moves from one part to another is counted once."""
    parts = [select(constant(1)).select_from(jobs).where(each) for each in _parts(sql, shape)]
    return union_all(
        *(select(func.count()).select_from((each.limit(cap) if is_capped else each).subquery()) for each in parts)
    )


@statement(StoredError)
def get_errors(sql: Dialect, *, ids: list[int]) -> Any:
    error = func.substr(func.coalesce(jobs.c.error, constant("")), constant(1), constant(_LONGEST_ERROR), type_=Text)
    return select(func.coalesce(jobs.c.finished_at, sql.now), jobs.c.id, jobs.c.task_name, error).where(has_id(sql))
