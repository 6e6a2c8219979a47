"""``QueueService``: everything that an app or a script asks of the queue."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

import msgspec

from litestar_queues import validation
from litestar_queues.blocking import Blocking, on_loop
from litestar_queues.cloud.dispatcher import Dispatcher
from litestar_queues.cloud.platform import Platform
from litestar_queues.cloud.repair import Repair
from litestar_queues.config.monitoring import AttemptHook
from litestar_queues.config.queue import QueueConfig
from litestar_queues.errors import ConfigurationError, QueueError
from litestar_queues.jobs.options import check_options, options_text
from litestar_queues.jobs.records import JobPage, JobRow, NewJob, QueuedTaskRecord
from litestar_queues.jobs.reports import ScheduleInfo, Statistics
from litestar_queues.jobs.results import TaskResult, TaskResults
from litestar_queues.observability.health import OVERDUE_AFTER, HealthReport, check_health
from litestar_queues.observability.insights import Insights
from litestar_queues.store.claiming.prefetching import outlast_claims
from litestar_queues.store.db.database import Access, Connection, Operation
from litestar_queues.store.jobs import commands, enqueue, job_rows
from litestar_queues.store.processes import registry
from litestar_queues.store.queries import lists, search
from litestar_queues.store.queries.lists import JobFilter
from litestar_queues.store.schedules import catalog, missed_slots, task_options
from litestar_queues.store.schedules.precedence import Standing
from litestar_queues.store.store import Store
from litestar_queues.tasks.context import open_services
from litestar_queues.tasks.definition import ScheduleOptions, Task
from litestar_queues.tasks.registry import TaskRegistry

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

    from litestar_queues.observability.metrics import Metrics

R = TypeVar("R")

_CHANGED_AT_ONCE = 500
_CANCEL_WAIT = 2.0
_OPTIONS_REREAD_AFTER = 1.0


class QueueService:
    """The queue, as an async context manager. Opening it starts no worker and declares no schedule."""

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
        self.hooks: list[AttemptHook] = [*self.config.hooks]
        if self.config.tracing:
            from litestar_queues.observability.tracing import Tracing

            tracing = Tracing(self.config.tracing)
            self.hooks.insert(0, tracing.around_attempt)
            # Wrapped here, so that an untraced enqueue has not even a check to make.
            for name in ("enqueue", "enqueue_many"):
                setattr(self, name, tracing.traced(getattr(self, name), lambda task: self.tasks.resolve(task)))

    async def __aenter__(self) -> Self:
        if self._store:
            raise QueueError("This queue service is already open. Make another for a second use at the same time.")
        self.tasks = TaskRegistry(self.config.tasks)
        if self._platform:
            self._platform.check(self.tasks.by_name.values())
        self._store = await Store.open(self.config, self.tasks)
        if self._platform:
            self.dispatcher = Dispatcher(self._store, self._platform, self.tasks)
        if self.config.metrics:
            from litestar_queues.observability.metrics import Metrics

            self._metrics = Metrics(self.config.metrics, self._store.database, self.tasks.by_name, self.health)
            self.hooks.append(self._metrics.around_attempt)
        open_services.append(self)
        return self

    async def __aexit__(self, *error: object) -> None:
        metrics, self._metrics = self._metrics, None
        if metrics:
            self.hooks.remove(metrics.around_attempt)
            metrics.close()
        store, self._store = self._store, None
        if store:
            open_services.remove(self)
            try:
                await store.declarer.leave()
            finally:
                await store.close()
            if self.dispatcher:
                await self.dispatcher.close()

    @property
    def sync(self) -> Blocking:
        """The same calls for blocking code. A script opens the service with ``with service.sync as queue:``."""
        return Blocking(self, lambda: self.loop)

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

    # Jobs

    @overload
    async def enqueue(self, task: Task[..., Awaitable[R]], /, *args: Any, **kwargs: Any) -> TaskResult[R]: ...
    @overload
    async def enqueue(self, task: Task[..., R], /, *args: Any, **kwargs: Any) -> TaskResult[R]: ...
    @overload
    async def enqueue(self, task: str, /, *args: Any, **kwargs: Any) -> TaskResult[Any]: ...
    async def enqueue(self, task: Task[..., Any] | str, /, *args: Any, **kwargs: Any) -> TaskResult[Any]:
        """Store a job. On return it is on disk, or part of the transaction of ``using(session=)``."""
        task = self._resolve(task)
        if task.is_stand_in:
            task = await self._with_stored_options(task)
        job = NewJob(task.template, task.signature.encode(args, kwargs), task.key)
        if task.session is not None:
            return (await self._insert_all(task, [job.payload], task.session))[0]
        if job.key is not None:
            return self._result_of(*await self.store.commits.insert_keyed(job))
        job_id, now = await self.store.commits.insert(job)
        return TaskResult(self, job_id, job.template, job.payload, now)

    async def enqueue_many(
        self,
        task: Task[..., Any] | str,
        calls: Iterable[Sequence[Any]],
        *,
        session: "AsyncSession | Session | None" = None,
    ) -> Sequence[TaskResult[Any]]:
        """Store a job for each tuple of arguments: all of them, or none."""
        task = self._resolve(task)
        if task.is_stand_in:
            task = await self._with_stored_options(task)
        payloads = task.signature.encode_many(calls)
        if task.key is not None and len(payloads) > 1:
            raise ConfigurationError(
                "One key allows one job, so enqueue_many cannot take key=. Enqueue each by itself."
            )
        return await self._insert_all(task, payloads, session or task.session) if payloads else []

    async def get_job(self, job_id: int | str) -> QueuedTaskRecord | None:
        found = await self.store.database.read(job_rows.get_jobs, [validation.job_id(job_id)])
        return self.record_of(*found[0]) if found else None

    async def wait_for_job(self, job_id: int | str) -> QueuedTaskRecord | None:
        """Return a job once it has ended, or ``None`` if there is no such job."""
        ended = await on_loop(self.loop, self.store.waiters.wait(validation.job_id(job_id)))
        return ended and self.record_of(*ended)

    async def list_jobs(
        self, *, limit: int = 100, before: int | str | None = None, **match: Unpack[JobFilter]
    ) -> JobPage:
        """Return one page of matching jobs, newest first."""
        limit = validation.integer(limit, "limit", 1, lists.MAX_PAGE)
        below = validation.MAX_BIG_INTEGER if before is None else validation.job_id(before)
        checked = lists.check_filter(match)
        found = await self.store.database.report(lists.list_jobs, checked, below, limit + 1)
        records = [self.record_of(*each) for each in found[:limit]]
        # A job can move on between being found and being read.
        still_matching = [each for each in records if each.status == checked.get("status", each.status)]
        return JobPage(still_matching, records[-1].id if len(found) > limit else None)

    async def count_jobs(self, **match: Unpack[JobFilter]) -> int:
        return await self.store.database.report(lists.count_jobs, lists.check_filter(match))

    async def cancel_job(self, job_id: int | str) -> bool:
        """Cancel a job, and say whether that held: not if it had ended, or ended by itself meanwhile.

        A running job ends once its attempt has stopped, which this waits for up to two seconds.
        """
        ids = [validation.job_id(job_id)]
        cancelled = await self.store.change(lambda db: commands.cancel(db, ids))
        if cancelled and cancelled[0].finished_at is None:
            with suppress(TimeoutError):
                ended = await asyncio.wait_for(self.wait_for_job(job_id), _CANCEL_WAIT)
                return ended is None or ended.status == "cancelled"
        return bool(cancelled)

    async def retry_job(self, job_id: int | str) -> TaskResult[Any] | None:
        """Run a failed, cancelled or expired job again, with all its retries. Return ``None`` for any other."""
        ids = [validation.job_id(job_id)]
        retried = await self.store.change(lambda db: commands.retry(db, ids))
        job = await self.get_job(retried[0][0].id) if retried else None
        return TaskResult(self, job.id, job) if job else None

    async def cancel_jobs(
        self, *, on_progress: Callable[[int], object] | None = None, **match: Unpack[JobFilter]
    ) -> int:
        """Cancel the matching active jobs, and return how many. ``on_progress`` gets the size of each batch."""
        running: list[int] = []

        async def cancel(db: Connection, ids: list[int]) -> list[JobRow]:
            cancelled = await commands.cancel(db, ids)
            running.extend(job.id for job in cancelled if job.finished_at is None)
            return cancelled

        count = await self._change_matching(cancel, match, on_progress)
        return count - await commands.count_uncancelled(self.store.database, running)

    async def retry_jobs(
        self, *, on_progress: Callable[[int], object] | None = None, **match: Unpack[JobFilter]
    ) -> int:
        """Retry the matching failed, cancelled and expired jobs, and return how many."""
        return await self._change_matching(commands.retry, match, on_progress)

    # Queues

    async def pause_queue(self, queue: str) -> bool:
        """Keep workers from starting this queue's jobs. Return ``False`` if it was already paused."""
        name = validation.name(queue, "queue")
        has_changed = await self.store.change(lambda db: commands.set_paused(db, name, True))
        if await self.store.database.read(registry.live_workers):
            await outlast_claims()
        return has_changed

    async def resume_queue(self, queue: str) -> bool:
        """Let workers start this queue's jobs again. Return ``False`` if it was not paused."""
        name = validation.name(queue, "queue")

        async def resume(db: Connection) -> bool:
            if was_paused := await commands.set_paused(db, name, False):
                await missed_slots.after_pause(db, name)
            return was_paused

        return await self.store.change(resume)

    async def get_statistics(self) -> Statistics:
        return await self.store.database.report(lists.statistics)

    async def health(self, *, overdue_after: validation.Duration = OVERDUE_AFTER) -> HealthReport:
        """Report what needs attention. A store that cannot be reached is a problem in the report, not an error."""
        patience = validation.seconds(overdue_after, "overdue_after")
        return await check_health(self.store, self.tasks, overdue_after=patience, in_cloud=bool(self.config.cloud))

    # Schedules

    async def initialize_schedules(self) -> list[QueuedTaskRecord]:
        """Store the declared schedules, and return the active occurrence of each that is enabled."""
        return await self._declare(None)

    async def reassert_schedules(self) -> list[QueuedTaskRecord]:
        """Do as ``initialize_schedules`` does, and also give every stored schedule back a missing occurrence.

        Under a cloud back end it counts as a maintenance run, and makes lost dispatches again.
        """
        records = await self._declare(self.store.declarer.standing_in_maintenance)
        while (await self.store.declarer.repair())[2]:
            pass
        if self.dispatcher:
            await Repair(self.dispatcher, thorough=True).run()
        return records

    async def sync_schedules(self) -> list[QueuedTaskRecord]:
        """Impose this code's declared schedules now, even over newer ones."""
        return await self._declare(Standing.IMPOSED)

    async def register_schedule(
        self,
        name: str,
        task: Task[..., Any] | str,
        *,
        session: "AsyncSession | Session | None" = None,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        """Create a schedule, or change the one of this name. Its jobs follow the task, but for ``task.using(...)``."""
        return (await self.register_schedules(task, {name: options}, session=session))[0]

    async def register_schedules(
        self,
        task: Task[..., Any] | str,
        schedules: Mapping[str, ScheduleOptions],
        *,
        session: "AsyncSession | Session | None" = None,
    ) -> list[ScheduleInfo]:
        """Register many schedules of one task, by name, in one transaction."""
        task = self._resolve(task)
        if task.key is not None or task.template.delay or task.template.run_at is not None:
            raise ConfigurationError("A schedule sets its jobs' key and time. Leave key=, delay= and run_at= out.")
        definitions = [
            task.define_schedule(_schedule_name(name), check_options(options, ScheduleOptions.__optional_keys__))
            for name, options in schedules.items()
        ]
        for definition in definitions:
            if (namesake := self.tasks.by_name.get(definition.name)) and namesake.schedule:
                raise catalog.name_is_declared(definition.name)
        if not definitions:
            return []
        options = task.options_text, options_text(task.overrides)
        return await self.store.change(lambda db: catalog.register(db, definitions, *options), session or task.session)

    async def list_schedules(self, *, after: str | None = None, limit: int | None = None) -> list[ScheduleInfo]:
        """Return the schedules in order of name: all, or up to ``limit`` whose names come after ``after``."""
        start = _schedule_name(after) if after else ""
        most = None if limit is None else validation.integer(limit, "limit", 1)
        return await self.store.database.report(catalog.describe, after=start, limit=most)

    async def get_schedule(self, name: str) -> ScheduleInfo | None:
        found = await self.store.database.read(catalog.describe, names=[_schedule_name(name)])
        return found[0] if found else None

    async def pause_schedule(self, name: str) -> bool:
        """Stop a schedule until it is resumed. A running occurrence finishes. Return ``False`` for an unknown name."""
        return await self._on_schedule(catalog.pause, name)

    async def resume_schedule(self, name: str) -> bool:
        """Go on from the next future slot. Return ``False`` for an unknown name."""
        return await self._on_schedule(catalog.resume, name)

    async def delete_schedule(self, name: str) -> bool:
        """Delete a schedule and cancel its waiting occurrence. Return ``False`` for an unknown name."""
        return await self._on_schedule(catalog.remove, name)

    async def trigger_schedule(self, name: str) -> TaskResult[Any]:
        """Run a schedule's job once more, now, beside its occurrence."""
        return self._result_of(*await self._on_schedule(catalog.trigger, name))

    async def backfill_schedule(self, name: str, start: datetime, end: datetime) -> list[TaskResult[Any]]:
        """Run a schedule's job for each of its past slots from ``start`` to ``end``, both included."""
        first, last = validation.to_timestamp(start, "start"), validation.to_timestamp(end, "end")
        if last < first:
            raise ConfigurationError(f"A backfill's end ({end}) must not be before its start ({start}).")
        stored = await self._on_schedule(lambda db, name: catalog.backfill(db, name, first, last), name)
        return [self._result_of(*each) for each in stored]

    def _resolve(self, task: Task[..., Any] | str) -> Task[..., Any]:
        """Return the task to enqueue, if the execution back end can run it."""
        task = self.tasks.resolve(task)
        if self._platform:
            self._platform.check([task])
        return task

    async def _with_stored_options(self, task: Task[..., Any]) -> Task[..., Any]:
        """Give a task that this process knows only by name the options that its own code stored."""
        read_at, options = self._stored_options.get(task.name, (0.0, None))
        if options is None or time.monotonic() - read_at > _OPTIONS_REREAD_AFTER:
            stored = await self.store.database.read(task_options.get, task.name)
            if stored is None:
                return task.with_template(task_options.lacking_options(task.template, task.overrides))
            options = msgspec.json.decode(stored)
            self._stored_options[task.name] = time.monotonic(), options
        return task.with_template(task.template.with_options(options | task.overrides))

    def _result_of(self, row: JobRow, now: int) -> TaskResult[Any]:
        return TaskResult(self, row.id, self.record_of(row, now))

    async def _insert_all(
        self, task: Task[..., Any], payloads: list[str], session: object
    ) -> Sequence[TaskResult[Any]]:
        template = task.template
        if task.key is not None:
            keyed = [NewJob(template, payloads[0], task.key)]
            return [self._result_of(*(await self.store.change(lambda db: enqueue.insert_keyed(db, keyed), session))[0])]
        access = Access.TRANSACTION if enqueue.is_large(payloads) else Access.STATEMENTS
        ids, now = await self.store.change(lambda db: enqueue.insert_alike(db, template, payloads), session, access)
        return TaskResults.deferred(
            lambda: map(partial(TaskResult, self), ids, repeat(template), payloads, repeat(now))
        )

    async def _change_matching(
        self,
        operation: "Operation[[list[int]], Sequence[object]]",
        match: JobFilter,
        on_progress: Callable[[int], object] | None,
    ) -> int:
        checked, before, changed = lists.check_filter(match), validation.MAX_BIG_INTEGER, 0
        while ids := await self.store.database.report(search.newest_ids, checked, before, _CHANGED_AT_ONCE):
            changed += len(await self.store.change(lambda db: operation(db, ids)))
            before = ids[-1]
            if on_progress:
                on_progress(len(ids))
        return changed

    async def _declare(self, standing: Standing | None) -> list[QueuedTaskRecord]:
        found = await self.store.declarer.declare(standing)
        return [self.record_of(row, found.now) for row in found.occurrences]

    async def _on_schedule(self, operation: "Operation[[str], R]", name: str) -> R:
        checked = _schedule_name(name)
        return await self.store.change(lambda db: operation(db, checked))


def _schedule_name(name: object) -> str:
    return validation.name(name, "A schedule's name")
