"""Whether a limit holds a job, as any process can tell from the store, whether or not it has the job's task."""

from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Text, and_, case, func, or_, select

from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, rate_windows, task_options
from litestar_queues.store.jobs.job_rows import has_status


def rate_frees_at() -> ColumnElement[int]:
    """When the spent rate that holds a job has room again."""
    window = rate_windows.c
    is_its_own = and_(
        in_namespace(rate_windows), window.task_name == jobs.c.limit_key, window.kind == constant("starts")
    )
    return select(func.min(window.frees_at)).where(is_its_own).scalar_subquery()


async def find_full(db: Connection) -> list[str]:
    """Return the tasks that run as many jobs as their stored ``max_concurrent`` allows."""
    return [
        name
        for name, running, options in await _count_running(db)
        if running >= msgspec.json.decode(options).get("max_concurrent", running + 1)
    ]


def status_under_limit(sql: Dialect) -> ColumnElement[str]:
    """A job's status, given the parameter ``full``, which ``find_full`` gives.

    Maintenance promotes a job to have it checked again. While its limit has no room, it counts as still blocked.
    """
    is_full = as_filter(jobs.c.limit_key.in_(sql.unnested("full", Text)))
    is_promoted = and_(jobs.c.status == constant("pending"), jobs.c.limit_key.is_not(None))
    is_held = and_(is_promoted, or_(is_full, rate_frees_at().is_not(None)))
    return case((is_held, constant(BLOCKED)), else_=jobs.c.status)


@statement(tuple[str, int, str])
def _count_running(sql: Dialect) -> Any:
    limited = select(jobs.c.limit_key, func.count()).where(has_status("running"), jobs.c.limit_key.is_not(None))
    name, running = limited.group_by(jobs.c.limit_key).subquery().c
    return select(name, running, task_options.c.options).where(
        in_namespace(task_options), task_options.c.task_name == name
    )
