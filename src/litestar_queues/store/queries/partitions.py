"""The busiest partitions, at a cost that does not grow with the number of partitions or of their jobs.

Up to ``_COUNTED`` jobs, all are counted. Beyond that, jobs at even steps through the table show which partitions are
large, and only those are counted.
"""

from collections import Counter
from typing import Any

from sqlalchemy import Text, func, select

from litestar_queues.jobs.partitions import value_and_group
from litestar_queues.jobs.reports import AtLeast, PartitionStatistics
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_id, has_status, is_active_in_a_partition, oldest_in
from litestar_queues.store.queries.search import select_id_range

_COUNTED = 20_000
_SAMPLED = 4000


async def busiest(db: Connection, limit: int, cap: int) -> list[PartitionStatistics]:
    """Return the partitions with the most active jobs, largest first."""
    first = await _count_first(db, limit=limit + 1)
    sizes = {key: size for key, size, _ in first}
    sampled: Counter[str] = Counter()
    if first and first[0][2] == _COUNTED:
        [(oldest, newest)] = await select_id_range(db)
        sampled.update(await _select_keys(db, ids=list(range(newest, oldest, -((newest - oldest) // _SAMPLED or 1)))))
        keys = sizes.keys() | dict(sampled.most_common(limit))
        counted = await _count_given(db, rows=[(key,) for key in keys], cap=cap + 1)
        sizes = {key: AtLeast(cap) if size > cap else size for key, size in counted}
    running = Counter(dict(await _count_running(db))) if sizes else Counter()
    found = []
    for key in sorted(sizes, key=lambda key: (-sizes[key], -sampled[key], key))[:limit]:
        queued = sizes[key] if isinstance(sizes[key], AtLeast) else max(sizes[key] - running[key], 0)
        found.append(PartitionStatistics(*value_and_group(key), queued=queued, running=running[key]))
    return found


@statement(tuple[str, int, int])
def _count_first(sql: Dialect, *, limit: int) -> Any:
    """The largest partitions among the first jobs of the index, each with the number of jobs that were read."""
    first = select(jobs.c.partition_key).where(is_active_in_a_partition(jobs)).order_by(jobs.c.partition_key)
    key = first.limit(constant(_COUNTED)).subquery().c.partition_key
    sizes = select(key, func.count(), func.sum(func.count()).over()).group_by(key)
    return sizes.order_by(func.count().desc(), key).limit(limit)


@statement(str)
def _select_keys(sql: Dialect, *, ids: list[int]) -> Any:
    return select(jobs.c.partition_key).where(has_id(sql), as_filter(is_active_in_a_partition(jobs)))


@statement(tuple[str, int])
def _count_given(sql: Dialect, *, rows: list[tuple[str]], cap: int) -> Any:
    given = sql.rows(key=Text)
    some = oldest_in(sql, jobs, given.c.key).limit(cap).correlate(given).subquery()
    return select(given.c.key, select(func.count()).select_from(some).scalar_subquery())


@statement(tuple[str, int])
def _count_running(sql: Dialect) -> Any:
    # The empty string keeps planners from walking the index of partitions for its order.
    key = jobs.c.partition_key.concat(constant(""))
    return select(key, func.count()).where(has_status("running"), as_filter(key.is_not(None))).group_by(key)
