"""Asking Google for a callback: reserve a number in the job's row, call Google, and record what came of it.

Each commit that leaves a job pending or scheduled is followed by a dispatch for the job's due time, in ``_make``,
unless the job is due in a paused queue. One whose job still waits at its ``check_time`` is asked after by maintenance,
and made again if it is gone.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar, cast

from litestar_queues.cloud import dispatches, shortcuts
from litestar_queues.cloud.cloud_run import CloudRunJobs
from litestar_queues.cloud.cloud_tasks import CloudTasks
from litestar_queues.cloud.dispatches import Made, Reserved
from litestar_queues.cloud.google import CONCURRENT_CALLS, GoogleError
from litestar_queues.cloud.messages import MAINTENANCE_PATH, RUN_PATH, MaintenanceMessage, RunMessage
from litestar_queues.cloud.platform import Platform
from litestar_queues.errors import StoreError
from litestar_queues.formatting import printable
from litestar_queues.jobs.outcomes import OutcomeBatch
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs.outbox import Outbox
from litestar_queues.store.store import Store
from litestar_queues.tasks.registry import TaskRegistry
from litestar_queues.times import SECOND, micros, to_datetime

logger = logging.getLogger(__name__)

T = TypeVar("T")

BATCH = 500
# Cloud Tasks takes times up to 30 days off and keeps a task for 31. A later job is reached in hops.
_LONGEST_HOP = 28 * 86_400 * SECOND
_LONGEST_BETWEEN_CHECKS = 3600 * SECOND
# Google refuses a purged task's name for up to a day, so its replacement takes the next of these suffixes.
_NAME_SUFFIXES = [(), (1,), (2,), (3,), (4,)]


@dataclass
class Sent:
    """How many dispatches were made, and why others were not."""

    count: int = 0
    errors: list[str] = field(default_factory=list)

    def add(self, other: "Sent") -> None:
        self.count += other.count
        self.errors = list(dict.fromkeys(self.errors + other.errors))


class Dispatcher:
    def __init__(self, store: Store, platform: Platform, tasks: TaskRegistry) -> None:
        self.platform = platform
        self.database = store.database
        self.cloud_tasks = CloudTasks(platform.tasks) if platform.tasks else None
        self.cloud_run = CloudRunJobs(platform.jobs) if platform.jobs else None
        self._installation = store.schema.installation
        self._tasks = tasks
        self._outbox = cast(Outbox, store.outbox)
        self._outbox.send = lambda ids: self._after_commit(self.send(ids))

    async def close(self) -> None:
        for client in (self.cloud_tasks, self.cloud_run):
            if client:
                await client.api.close()

    async def store_by_shortcut(self, batch: OutcomeBatch) -> bool:
        """Store a lone outcome and dispatch what it leaves, if a shortcut can. Say whether one did."""
        if batch.successes or len(batch.others) != 1:
            return False
        reserved = await self.database.write_each(shortcuts.store, batch.others[0])
        if reserved and not await self._after_commit(self._send_batch(reserved, 0, False)):
            self._outbox.failed_sends += 1
        return bool(reserved)

    async def _after_commit(self, sending: Awaitable[Sent]) -> bool:
        """Dispatch jobs that have just been committed. Nothing may fail that commit's caller now."""
        try:
            return not (await sending).errors
        except Exception as error:
            unexpected = not isinstance(error, StoreError)
            logger.error(
                "Jobs are stored but not dispatched; maintenance will see to it. %s", error, exc_info=unexpected
            )
            return False

    async def send(self, ids: list[int], *, afresh: bool = False, delay: int = 0, start: bool = False) -> Sent:
        """Dispatch jobs, for their due times.

        Args:
            ids: The jobs.
            afresh: Do so even where a dispatch seems to stand, because it is known to have been delivered.
            delay: The least time until the delivery.
            start: Start executions now, where a Cloud Task would otherwise go first.
        """
        sent = Sent()
        for first in range(0, len(ids), BATCH):
            reserved = await self.database.write_each(dispatches.reserve, afresh, ids=ids[first : first + BATCH])
            batch = await self._send_batch(reserved, delay, start) if reserved else Sent()
            sent.add(batch)
            if batch.errors and not batch.count:
                break
        return sent

    def check_time(self, name: str, expected_at: int, scheduled_at: int) -> int:
        """When to ask after a dispatch whose job still waits. The longer a job has waited, the rarer the asking."""
        grace = 0.0
        if self.platform.jobs and dispatches.is_execution(name):
            grace = self.platform.jobs.start_grace_seconds
        elif self.platform.tasks:
            grace = self.platform.tasks.delivery_grace_seconds
        return expected_at + max(micros(grace), min(expected_at - scheduled_at, _LONGEST_BETWEEN_CHECKS))

    async def arm_maintenance(self) -> list[str]:
        """Have Cloud Tasks call for maintenance at the next two multiples of its interval. Return any errors.

        A task is named after its time, so it comes once however many processes arm it. The second time keeps the chain
        going if a task is lost, or comes so early that its own time is still the next one.
        """
        client = self.cloud_tasks
        if not client or client.config.maintenance_interval_seconds is None:
            return []
        interval = micros(client.config.maintenance_interval_seconds)
        current = await self.database.read(Connection.now) // interval
        times = {(current + ahead) * interval for ahead in (1, 2)}

        async def arm(at: int) -> None:
            identity = (self._installation, self.database.scope.namespace, "maintenance", at)
            for suffix in _NAME_SUFFIXES:
                name = client.task_name(None, *identity, *suffix)
                if await client.create(name, MAINTENANCE_PATH, MaintenanceMessage(chained=True), to_datetime(at)):
                    return
                try:
                    if await client.is_alive(name):
                        return
                except GoogleError:  # Asking takes the viewer role. Without it, the next armed time mends a loss.
                    return

        errors = list(dict.fromkeys(await for_each(times, arm)))
        for error in errors:
            logger.warning("Cloud Tasks was not asked to trigger the next maintenance. %s", error)
        return errors

    async def _send_batch(self, reserved: list[Reserved], delay: int, start: bool) -> Sent:
        made = {job.id: Made(job.id, job.number, None, job.now) for job in reserved}

        async def send_one(job: Reserved) -> None:
            made[job.id] = await self._make(job, delay, start)

        # Each Cloud Tasks queue by itself, so that one which is broken does not hold up the others.
        by_destination = defaultdict(list)
        for job in reserved:
            by_destination[self.cloud_tasks and self.cloud_tasks.queue_path(job.queue)].append(job)
        errors = await asyncio.gather(*(for_each(group, send_one) for group in by_destination.values()))
        await self.database.write_each(dispatches.record, rows=list(made.values()))
        sent = Sent(sum(each.name is not None for each in made.values()), list(dict.fromkeys(chain(*errors))))
        for error in sent.errors:
            logger.warning("Jobs are stored but not dispatched; they will be tried again. %s", error)
        return sent

    async def _make(self, job: Reserved, delay: int, start: bool) -> Made:
        at = max(job.scheduled_at, job.now + delay)
        if self.cloud_tasks and not start:
            at = min(at, job.now + _LONGEST_HOP)
            # If a delivery came early, Google's clock is ahead of the database's. This machine runs on Google's
            # clock, so it can measure by how much.
            lead = max(0, time.time_ns() // 1000 - job.now) if delay else 0
            name = self.cloud_tasks.task_name(job.queue, self._installation, job.id, job.created_at, job.number)
            await self.cloud_tasks.create(name, RUN_PATH, RunMessage(job.id), to_datetime(at + lead))
        elif self.cloud_run and at <= job.now:
            task = self._tasks.find(job.task_name)
            timeout = self.platform.execution_timeout(task.template.options if task else None, job.options)
            name = await self.cloud_run.start(job.id, timeout)
        else:  # An execution cannot be given a start time, so maintenance starts it.
            return Made(job.id, job.number, None, at)
        return Made(job.id, job.number, name, self.check_time(name, at, job.scheduled_at))


async def for_each(items: Iterable[T], call: Callable[[T], Awaitable[None]]) -> list[str]:
    """Call Google for each item, several at a time, and return the errors.

    Each failure stops one of the callers. So a stray one costs little, and an outage ends the work after one round.
    """
    remaining, errors = list(items), []
    callers, shared = min(len(remaining), CONCURRENT_CALLS), iter(remaining)

    async def caller() -> None:
        try:
            for item in shared:
                await call(item)
        except GoogleError as error:
            errors.append(printable(str(error)))

    await asyncio.gather(*(caller() for _ in range(callers)))
    return errors
