"""What stands between one job and its start."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, func, select

from litestar_queues.store.db.statements import Dialect, as_filter, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import count_running_in, has_id, has_status, next_in
from litestar_queues.store.jobs.limit_waits import rate_frees_at
from litestar_queues.store.processes.recovery import is_lost


class Wait(NamedTuple):
    is_lost: bool
    is_dispatched: bool
    rate_frees_at: int | None
    running_in_partition: int
    first_in_partition: int | None


def is_dispatched() -> ColumnElement[bool]:
    return as_filter(and_(jobs.c.dispatch_fence == jobs.c.fence, jobs.c.dispatch_name.is_not(None)))


@statement(Wait)
def get(sql: Dialect, *, ids: list[int]) -> Any:
    other, key = jobs.alias("other"), jobs.c.partition_key
    of_partition = count_running_in(other, key), next_in(sql, other, key)
    return select(is_lost(sql), is_dispatched(), rate_frees_at(), *of_partition).where(has_id(sql))


@statement(tuple[str, int])
def count_by_worker(sql: Dialect) -> Any:
    return select(jobs.c.worker_id, func.count()).where(has_status("running")).group_by(jobs.c.worker_id)
