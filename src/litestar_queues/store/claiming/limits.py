"""A task's ``max_concurrent`` and ``rate_limit``, across all workers.

The limit's key is the task's name, and its rate's row serves as its lock. A running job with that ``limit_key`` holds a
place, so places are counted and can never be released twice. Claims and endings both take the lock, so no job is
blocked just as the last holder ends.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Text, func, select

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.claiming import lines
from litestar_queues.store.claiming.rates import Window, lock_windows
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.job_rows import has_status

_MOST_PROMOTED, MOST_BLOCKED = 1000, 5000


@dataclass
class Limiter:
    """One limit, while its lock is held."""

    limits: Limits
    window: Window
    running: int

    @property
    def places(self) -> int:
        return self.limits.max_concurrent - self.running if self.limits.max_concurrent else _MOST_PROMOTED

    @property
    def starts(self) -> int:
        return self.window.room(self.limits.rate_limit) if self.limits.rate_limit else _MOST_PROMOTED

    def drops(self, job: JobRow) -> bool:
        return self.limits.drops_excess and not job.was_admitted and self.places > 0 and self.starts <= 0

    @property
    def room(self) -> int:
        return min(self.places, self.starts, _MOST_PROMOTED)

    def start(self) -> None:
        self.running += 1
        if self.limits.rate_limit:
            self.window.spend(self.limits.rate_limit)

    def await_rate(self, *, has_blocked: bool) -> int | None:
        """Note when a spent rate has room again. Return how soon that is, unless it was noted already."""
        window, rate, noted = self.window, self.limits.rate_limit, self.window.frees_at
        is_awaited = rate and self.starts <= 0 and (has_blocked or noted or not self.limits.drops_excess)
        window.frees_at = window.next_room(rate) if rate and is_awaited else None
        return window.frees_at - window.now if window.frees_at and window.frees_at != noted else None


class FreedPlaces(transitions.Follower):
    """Promotes a job for each one of a task's limit that has stopped running or left the line."""

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        freed = Counter(job.task_name for job in jobs if job.limit_key == job.task_name)
        windows = await lock_windows(self.db, "starts", freed)
        counts = {key: count for key, count in freed.items() if windows[key].frees_at is None}
        await lines.promote(self.db, await lines.lock_lines(self.db, counts, only_blocked=True), counts)

    async def make_way(self, jobs: Sequence[JobRow]) -> None:
        await lines.promote_first(self.db, {job.task_name for job in jobs if job.limit_key == job.task_name})


async def lock(db: Connection, tasks: Mapping[str, Limits], asking: list[JobRow]) -> dict[str, Limiter]:
    """Return the limits of these jobs' tasks. The jobs themselves do not count as running."""
    windows = await lock_windows(db, "starts", {job.task_name for job in asking})
    running = Counter(dict(await _count_running(db, rows=[(key,) for key in windows]) if windows else ()))
    running.subtract(job.task_name for job in asking if job.status == JobStatus.RUNNING)
    return {key: Limiter(tasks[key], window, running[key]) for key, window in windows.items()}


async def lock_pending(db: Connection, task_names: Collection[str]) -> dict[int, str]:
    """Return the first pending jobs of these tasks, by id, each with the key of its limit."""
    return dict(await _lock_pending(db, rows=[(name,) for name in task_names]) if task_names else ())


@statement(tuple[str, int])
def _count_running(sql: Dialect, *, rows: list[tuple[str]]) -> Any:
    key = sql.rows(key=Text).c.key
    return select(key, select(func.count()).where(has_status("running"), jobs.c.limit_key == key).scalar_subquery())


@statement(tuple[int, str])
def _lock_pending(sql: Dialect, *, rows: list[tuple[str]]) -> Any:
    given, job = sql.rows(task_name=Text), jobs.alias("job")
    pending = select(job.c.id).where(has_status("pending", job), job.c.task_name == given.c.task_name)
    first = pending.order_by(job.c.queue).limit(MOST_BLOCKED).with_for_update(skip_locked=True)
    return job_rows.for_each(sql, given, first, select(jobs.c.id, given.c.task_name))
