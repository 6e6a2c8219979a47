"""The calls on schedules."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeVar, Unpack

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from litestar_queues import validation
from litestar_queues.cloud.repair import Repair
from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.options import check_options, options_text
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.results import TaskResult
from litestar_queues.jobs.schedule_reports import ScheduleInfo, ScheduleState
from litestar_queues.service.core import ServiceCore
from litestar_queues.service.schedule_console import ScheduleConsole
from litestar_queues.store.db.database import Operation
from litestar_queues.store.schedules import catalog, extra_runs, listing
from litestar_queues.store.schedules.precedence import OverridePolicy
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.schedules import ScheduleOptions

R = TypeVar("R")


class ScheduleCalls(ServiceCore):
    @property
    def schedule_console(self) -> ScheduleConsole:
        """What the dashboard's schedule pages read and change."""
        return ScheduleConsole(self, self._resolve)

    async def initialize_schedules(self) -> list[QueuedTaskRecord]:
        """Store the declared schedules, and return the active occurrence of each that is enabled."""
        return await self._declare(None)

    async def declare_at_start(self) -> list[QueuedTaskRecord]:
        """Store the options of the tasks and the queue, and the declared schedules unless the config says not to."""
        return await self._declare(None, with_schedules=self.config.initialize_schedules)

    async def reassert_schedules(self) -> list[QueuedTaskRecord]:
        """Do as ``initialize_schedules`` does, and also give every stored schedule back a missing occurrence.

        Under a cloud back end it counts as a maintenance run, and makes lost dispatches again.
        """
        records = await self._declare(self.store.schedule_sync.maintenance_policy)
        while (await self.store.schedule_sync.repair()).has_more:
            pass
        if self.dispatcher:
            await Repair(self.dispatcher, thorough=True).run()
        return records

    async def sync_schedules(self) -> list[QueuedTaskRecord]:
        """Impose this code's declared schedules now, even over newer ones."""
        return await self._declare(OverridePolicy.IMPOSED)

    async def register_schedule(
        self,
        name: str,
        task: Task[..., Any] | str,
        *,
        session: AsyncSession | Session | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        """Create a schedule, or change the one of this name. Its jobs follow the task, but for ``task.using(...)``."""
        return (await self.register_schedules(task, {name: options}, session=session))[0]

    async def register_schedules(
        self,
        task: Task[..., Any] | str,
        schedules: Mapping[str, ScheduleOptions],
        *,
        session: AsyncSession | Session | None = None,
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
            if self.tasks.declared_schedule(definition.name):
                raise catalog.name_is_declared(definition.name)
        if not definitions:
            return []
        options = task.options_text, options_text(task.overrides)
        return await self.store.change(lambda db: catalog.register(db, definitions, *options), session or task.session)

    async def list_schedules(
        self,
        *,
        prefix: str | None = None,
        task: Task[..., Any] | str | None = None,
        state: ScheduleState | str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[ScheduleInfo]:
        """Return the schedules that match, in order of name: all, or up to ``limit`` with names after ``after``."""
        task_name = task.name if isinstance(task, Task) else task
        wanted = listing.Search.checked(prefix=prefix, task=task_name, state=state, after=after)
        most = validation.MAX_BIG_INTEGER if limit is None else validation.integer(limit, "limit", 1)
        return await self.store.database.report(listing.find, wanted, most)

    async def get_schedule(self, name: str) -> ScheduleInfo | None:
        found = await self.store.database.read(listing.describe, [_schedule_name(name)])
        return found[0] if found else None

    async def pause_schedule(self, name: str, *, session: AsyncSession | Session | None = None) -> bool:
        """Stop a schedule until it is resumed. A running occurrence finishes. Return ``False`` for an unknown name."""
        return await self._on_schedule(catalog.pause, name, session)

    async def resume_schedule(self, name: str, *, session: AsyncSession | Session | None = None) -> bool:
        """Go on from the next future slot. Return ``False`` for an unknown name."""
        return await self._on_schedule(catalog.resume, name, session)

    async def delete_schedule(self, name: str, *, session: AsyncSession | Session | None = None) -> bool:
        """Delete a schedule and cancel its waiting occurrence. Return ``False`` for an unknown name."""
        return await self._on_schedule(catalog.remove, name, session)

    async def trigger_schedule(self, name: str) -> TaskResult[Any]:
        """Run a schedule's job once more, now, beside its occurrence."""
        [(job, now)] = await self._on_schedule(extra_runs.trigger, name)
        return TaskResult(self, job.id, self.record_of(job, now))

    async def backfill_schedule(
        self, name: str, start: datetime, end: datetime, *, rerun: bool = False
    ) -> list[TaskResult[Any]]:
        """Return a job for each past slot from ``start`` to ``end``, both included.

        A slot whose job is active or has completed keeps that one, with ``created`` false. If retention has removed
        the completed job, the slot is left out. With ``rerun``, the completed ones run again.
        """
        if not isinstance(rerun, bool):
            raise ConfigurationError(f"rerun must be True or False, not {type(rerun).__name__}.")
        return (await self.schedule_console.backfill(_schedule_name(name), start, end, rerun=rerun)).jobs

    async def _declare(self, policy: OverridePolicy | None, *, with_schedules: bool = True) -> list[QueuedTaskRecord]:
        found = await self.store.schedule_sync.declare(policy, with_jobs=True, with_schedules=with_schedules)
        return [self.record_of(row, found.now) for row in found.occurrences]

    async def _on_schedule(self, operation: "Operation[[str], R]", name: str, session: object = None) -> R:
        checked = _schedule_name(name)
        return await self.store.change(lambda db: operation(db, checked), session)


def _schedule_name(name: object) -> str:
    return validation.name(name, "A schedule's name")
