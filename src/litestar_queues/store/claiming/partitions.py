"""Putting claimed jobs into the partitions that the worker's code gives them. Their limits are in ``limits``."""

from operator import attrgetter
from typing import Any

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming import lines
from litestar_queues.store.claiming.requests import WorkerSpec
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, statement
from litestar_queues.store.db.tables import jobs

_key, _stored_place = attrgetter("key"), attrgetter("task_name", "partition_key")


async def place(db: Connection, worker: WorkerSpec, taken: list[JobRow]) -> None:
    """Give a partition to jobs that were stored without one, or by code that had another group."""
    moved, left, placers = [], set(), worker.placers
    stored = set(map(_stored_place, taken))
    unfit = {(name, key) for name, key in stored if name in placers and not placers[name].fits(key)}
    for job in taken if unfit else filter(_key, taken):
        placer = placers.get(job.task_name)
        if placer and (job.is_occurrence or _stored_place(job) in unfit):
            if (key := placer.key_of(job.payload)) == job.partition_key:
                continue
            left.add(job.partition_key or "")
            moved.append((job.id, key))
            job.partition_key = key
    if moved:
        await _place(db, rows=moved)
        await lines.promote_first(db, left - {""})


@statement()
def _place(sql: Dialect, *, rows: list[tuple[int, str]]) -> Any:
    return sql.update_rows(jobs, ["id"], ["partition_key"])
