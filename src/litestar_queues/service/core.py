"""The life of a service, and what all its calls share."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Self, cast

from litestar_queues import validation
from litestar_queues.blocking import on_loop
from litestar_queues.cloud.dispatcher import Dispatcher
from litestar_queues.cloud.platform import Platform
from litestar_queues.config.monitoring import AttemptHook
from litestar_queues.config.queue import QueueConfig
from litestar_queues.errors import ConfigurationError, QueueError
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.results import not_in_store
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.schedule_reports import OVERDUE_AFTER
from litestar_queues.observability.health import check_health
from litestar_queues.observability.insights import Insights
from litestar_queues.observability.problems import HealthReport
from litestar_queues.service.blocking import BlockingService
from litestar_queues.store.store import Store
from litestar_queues.store.workflows import entries
from litestar_queues.tasks.context import Enqueuer, active_job, open_services
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.follow_ups import check_takes_job_id
from litestar_queues.tasks.registry import TaskRegistry
from litestar_queues.times import Duration

if TYPE_CHECKING:
    from litestar_queues.observability.metrics import Metrics


class ServiceCore:
    """Opens and closes the store, the dispatcher and the metrics."""

    def __init__(self, config: QueueConfig | None = None) -> None:
        self.config = QueueConfig() if config is None else config
        if not isinstance(self.config, QueueConfig):
            raise ConfigurationError(f"config must be a QueueConfig, not a {type(config).__name__}.")
        self.tasks = TaskRegistry(())
        self.dispatcher: Dispatcher | None = None
        self._platform = self.config.cloud and Platform(self.config.cloud)
        self._store: Store | None = None
        self._metrics: Metrics | None = None
        self._stored_options: dict[str, tuple[float, dict[str, Any]]] = {}
        self.on_close: set[Callable[[], None]] = set()
        self.hooks: list[AttemptHook] = [*self.config.hooks]
        self.trace_step: Callable[[str], AbstractContextManager[object]] = nullcontext
        self.carry_trace: Callable[[Task[..., Any]], Task[..., Any]] = lambda task: task
        self.replays_steps = False
        """Set by ``QueueTester``: whether a workflow starts again from the top after each step."""
        if self.config.tracing:
            from litestar_queues.observability.tracing import Tracing, carrying_the_trace

            tracing = Tracing(self.config.tracing)
            self.hooks.insert(0, tracing.around_attempt)
            self.trace_step, self.carry_trace = tracing.around_step, carrying_the_trace
            # Wrapped here, so that an untraced enqueue has not even a check to make.
            for name in ("enqueue", "enqueue_many"):
                setattr(self, name, tracing.traced(getattr(self, name), lambda task: self.tasks.resolve(task)))

    async def __aenter__(self) -> Self:
        if self._store:
            raise QueueError("This queue service is already open. Make another for a second use at the same time.")
        self.tasks = _tasks_of(self.config)
        if self._platform:
            self._platform.check(self.tasks.by_name.values())
        self._store = await Store.open(self.config, self.tasks)
        open_services.append(cast("Enqueuer", self))
        try:
            if self._platform:
                self.dispatcher = Dispatcher(self._store, self._platform, self.tasks)
            if self.config.metrics:
                from litestar_queues.observability.metrics import Metrics

                self._metrics = Metrics(self.config.metrics, self._store.database, self.tasks.by_name, self.health)
                self.hooks.append(self._metrics.around_attempt)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        while self.on_close:
            self.on_close.pop()()
        metrics, self._metrics = self._metrics, None
        if metrics:
            self.hooks.remove(metrics.around_attempt)
            metrics.close()
        store, self._store = self._store, None
        if store:
            open_services.remove(cast("Enqueuer", self))
            try:
                await store.schedule_sync.leave()
            finally:
                await store.close()
            if self.dispatcher:
                await self.dispatcher.close()

    @property
    def sync(self) -> BlockingService:
        """The same calls for blocking code. A script opens the service with ``with service.sync as queue:``."""
        return BlockingService(self, lambda: self.loop)

    @property
    def is_open(self) -> bool:
        return self._store is not None

    @property
    def store(self) -> Store:
        if self._store is None:
            raise QueueError("The queue service is not open. Use it in the running app, or in `async with service:`.")
        return self._store

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self.store.database.loop

    @property
    def insights(self) -> Insights:
        """The dashboard's reads, whose cost does not grow with the store."""
        return Insights(self.store.database)

    def record_of(self, row: JobRow, now: int) -> QueuedTaskRecord:
        return QueuedTaskRecord(row, now, self.tasks.find(row.task_name))

    def _resolve(self, task: Task[..., Any] | str) -> Task[..., Any]:
        """Return the task to enqueue, if the execution back end can run it."""
        task = self.tasks.resolve(task)
        if self._platform:
            self._platform.check([task])
        return task

    async def get_job(self, job_id: int | str) -> QueuedTaskRecord | None:
        """Return a job with its latest steps, or ``None`` if there is no such job."""
        if not (found := await self.store.database.read(entries.get_job, validation.job_id(job_id))):
            return None
        row, now, steps = found
        return QueuedTaskRecord(row, now, self.tasks.find(row.task_name), steps)

    async def wait_for_job(self, job_id: int | str) -> QueuedTaskRecord | None:
        """Return a job once it has ended, or ``None`` if there is no such job."""
        ended = await on_loop(self.loop, self.store.awaited.wait(validation.job_id(job_id), active_job.get(None)))
        return ended and self.record_of(*ended)

    async def watch_job(self, job_id: int | str) -> AsyncGenerator[QueuedTaskRecord, None]:
        """Yield a job now, and whenever its status or progress changes, until it ends. Quick changes may merge."""
        store, job_id = self.store, validation.job_id(job_id)
        with store.watchers.watch(job_id) as watch, store.awaited.noted(job_id, active_job.get(None)):
            while found := await watch.next():
                yield self.record_of(found.row, found.now)
                if found.status.is_ending:
                    return
        raise not_in_store(watch.job_id)

    async def health(self, *, overdue_after: Duration = OVERDUE_AFTER) -> HealthReport:
        """Report what needs attention. A store that cannot be reached is a problem in the report, not an error."""
        overdue_after = validation.seconds(overdue_after, "overdue_after")
        return await check_health(self.store, overdue_after=overdue_after, in_cloud=bool(self.config.cloud))


def _tasks_of(config: QueueConfig) -> TaskRegistry:
    """Return the listed tasks together with those that follow their failures, which workers must run too."""
    tasks = TaskRegistry(config.tasks)
    if config.on_failure:
        check_takes_job_id(config.on_failure)
    named = [config.on_failure, *(each.on_failure for each in tasks.by_name.values())]
    follow_ups = []
    for each in named:
        while each:
            follow_ups.append(each := tasks.resolve(each))
            each = each.on_failure
    return TaskRegistry([*config.tasks, *follow_ups]) if follow_ups and config.tasks is not None else tasks
