"""Whether a due job may start: its task's limits, its expiry, and its schedule's rule for missed slots."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

from sqlalchemy import func, select

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming import limits
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, old_statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.jobs.transitions import Outcome, OutcomeKind
from litestar_queues.store.schedules import missed_slots

EXPIRY_REASON = "The job did not start before it expired."
_MOVED = ("id", "fence", "scheduled_for", "scheduled_at", "expires_at")


class Gate:
    """The room that limited tasks have left, during one claim that holds the lock named "lanes"."""

    def __init__(self, tasks: Mapping[str, Limits], running: dict[str, int], windows: dict[str, limits.Window]) -> None:
        self._tasks = tasks
        self._running = running
        self._windows = windows
        self._dropped: set[int] = set()

    @classmethod
    async def lock(cls, db: Connection, tasks: Mapping[str, Limits]) -> Self:
        is_capped = any(each.max_concurrent for each in tasks.values())
        running = dict(map(tuple, await db.fetch(_count_running))) if is_capped else {}
        rates = {name: each.rate_limit for name, each in tasks.items() if each.rate_limit}
        return cls(tasks, running, await limits.lock_windows(db, "starts", rates))

    def rehearsal(self) -> Self:
        """Return a copy to choose jobs with. A chosen job may yet slip away, and must then have spent nothing."""
        return type(self)(self._tasks, dict(self._running), {name: copy(each) for name, each in self._windows.items()})

    def is_open(self, task_name: str) -> bool:
        """Whether a job of this task would be taken, if only to be dropped."""
        task = self._tasks.get(task_name)
        if task is None:
            return True
        if task.max_concurrent and self._running.get(task_name, 0) >= task.max_concurrent:
            return False
        return task.rate_limit is None or task.on_excess == "drop" or self._windows[task_name].room > 0

    def lets_through(self, job_id: int, task_name: str) -> bool:
        if not self.is_open(task_name):
            return False
        if task_name in self._windows and not self._windows[task_name].spend():
            self._dropped.add(job_id)
        else:
            self._running[task_name] = self._running.get(task_name, 0) + 1
        return True

    def split(self, taken: list[JobRow]) -> tuple[list[JobRow], list[Outcome]]:
        """Return the jobs to run, and the outcomes of those to drop."""
        if not self._dropped:
            return taken, []
        dropped = [
            Outcome(
                job,
                OutcomeKind.CANCELLED,
                error=f"Dropped: over the rate limit of {self._tasks[job.task_name].rate_limit}.",
            )
            for job in taken
            if job.id in self._dropped
        ]
        return [job for job in taken if job.id not in self._dropped], dropped

    @property
    def rate_frees_in(self) -> int | None:
        return min((window.frees_in for window in self._windows.values() if window.room <= 0), default=None)

    async def save(self, db: Connection) -> None:
        await limits.save_windows(db, "starts", self._windows)


async def admit(db: Connection, claimed: list[JobRow]) -> tuple[list[JobRow], list[Outcome]]:
    """Return the claimed jobs that may run, and the outcomes of the rest. A missed occurrence moves to its new slot."""
    refused: dict[int, Outcome] = {}
    timed = [job for job in claimed if job.key is not None or job.expires_at is not None]
    if not timed:
        return claimed, []
    now, moved = max(job.started_at or 0 for job in timed), []
    for job in await missed_slots.catch_up(db, [job for job in timed if job.is_occurrence], now):
        if (job.scheduled_for or 0) > now:
            refused[job.id] = Outcome(job, OutcomeKind.SKIP)
        else:
            moved.append(job)
    for job in timed:
        if job.expires_at is not None and job.expires_at <= now:
            refused[job.id] = Outcome(job, OutcomeKind.EXPIRED, error=EXPIRY_REASON)
    if moved:
        await db.fetch(_move, rows=[[getattr(job, name) for name in _MOVED] for job in moved])
    return [job for job in claimed if job.id not in refused] if refused else claimed, list(refused.values())


@old_statement
def _count_running(sql: Dialect) -> Any:
    return select(jobs.c.task_name, func.count()).where(has_status("running")).group_by(jobs.c.task_name)


@old_statement
def _move(sql: Dialect) -> Any:
    return sql.update_rows(jobs, _MOVED[:2], _MOVED[2:])
