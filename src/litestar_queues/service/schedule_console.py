"""What the dashboard's schedule pages read and change. A form may be stale or be sent twice, and acts once."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from litestar_queues import validation
from litestar_queues.encoding.masking import MASK
from litestar_queues.errors import ConfigurationError, PayloadError, UnknownTaskError
from litestar_queues.jobs.results import TaskResult
from litestar_queues.jobs.schedule_reports import Run, ScheduleView
from litestar_queues.schedules.config import ScheduleConfig, timetable_of
from litestar_queues.schedules.preview import PlannedRun, plan
from litestar_queues.schedules.stored import stored_config, timing_text
from litestar_queues.service.core import ServiceCore
from litestar_queues.store.queries import schedule_views
from litestar_queues.store.schedules import catalog, extra_runs, listing
from litestar_queues.store.schedules.schedule_rows import ScheduleRow
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.typed_arguments import call_of, with_changes
from litestar_queues.times import to_datetime


class NameTakenError(ConfigurationError):
    """A new schedule cannot have this name."""


class StaleEditError(ConfigurationError):
    """The schedule's timing has changed since the form was opened."""


class Backfilled(NamedTuple):
    """The slots' jobs, how many slots got one, and how many had one that is active or has completed."""

    jobs: list[TaskResult[Any]]
    queued: int
    skipped: int


def revision_of(config: ScheduleConfig) -> str:
    """Return a digest of a timing. Arguments play no part, so it gives no secret away."""
    return hashlib.sha256(timing_text(config).encode()).hexdigest()[:16]


class ScheduleConsole:
    def __init__(self, service: ServiceCore, resolve: Callable[[str], Task[..., Any]]) -> None:
        self._service = service
        self._store = service.store
        self._resolve = resolve

    async def find(
        self, *, search: str = "", prefix: str = "", task: str = "", state: str = "", after: str, limit: int, runs: int
    ) -> list[ScheduleView]:
        """Return the schedules that match, in order of name, past ``after``."""
        wanted = listing.Search.checked(text=search, prefix=prefix, task=task or None, state=state or None, after=after)
        names = await self._store.database.report(listing.find_names, wanted, limit)
        return await self._store.database.report(schedule_views.view, names, runs)

    async def latest_runs(self, name: str, limit: int) -> list[Run]:
        return await self._store.database.report(schedule_views.latest_runs, name, limit)

    async def arguments(self, name: str) -> Any:
        """Return a schedule's arguments, masked as those of its jobs are."""
        schedule = await self._store.database.report(catalog.read, name)
        job = TaskResult[Any](self._service, 0, schedule.job_template, schedule.payload)
        return job.record.to_dict()["arguments"]

    async def preview(self, name: str | None, config: ScheduleConfig, count: int) -> list[PlannedRun]:
        """Return the runs that would follow if this schedule, or a new one, were saved now with this timing."""
        schedule, now = await self._store.database.report(catalog.rehearse, name, timing_text(config))
        if schedule.is_finished:
            return []
        is_delayed = timetable_of(config).first_from(now + 1, schedule.slot) < schedule.slot
        after, slot = to_datetime(schedule.slot - 1 if is_delayed else now), to_datetime(schedule.slot)
        return plan(config, after, count=count, through=slot, runs_done=schedule.run_count or 0)

    async def create(self, name: str, task_name: str, timing: Mapping[str, Any], arguments: Sequence[str]) -> None:
        """Store a new schedule. Creating the same one again changes nothing."""
        task = self._resolve(task_name)
        if self._service.tasks.declared_schedule(name):
            raise NameTakenError(str(catalog.name_is_declared(name)))
        args, kwargs = call_of(task, _unmasked(arguments))
        definition = task.define_schedule(name, {**timing, "args": args, "kwargs": kwargs})
        if not await self._store.change(lambda db: catalog.create(db, definition, task.options_text)):
            raise NameTakenError(f"A schedule is already named {name!r}. Choose another name, or edit that one.")

    async def edit(self, name: str, revision: str, timing: Mapping[str, Any], arguments: Sequence[str]) -> None:
        """Change a schedule's timing, and the arguments that are named. Its other arguments and its options stay."""

        def change(schedule: ScheduleRow) -> tuple[str, str]:
            config = ScheduleConfig(task_name=schedule.task_name, **timing)
            if revision_of(stored := stored_config(schedule.timing)) not in (revision, revision_of(config)):
                raise StaleEditError(
                    f"The schedule was changed after this form was opened, to: {stored.describe()}. "
                    "Save again to replace that."
                )
            if not arguments:
                return timing_text(config), schedule.payload
            if not (task := self._service.tasks.find(schedule.task_name)):
                raise UnknownTaskError(f"This process lacks {schedule.task_name!r}, so it cannot check arguments.")
            return timing_text(config), with_changes(task, schedule.payload, _unmasked(arguments))

        await self._store.change(lambda db: catalog.edit(db, name, change))

    async def trigger(self, name: str, request: str) -> None:
        """Run a schedule's job once more, and only once for each ``request``."""
        checked = validation.name(request, "request")
        await self._store.change(lambda db: extra_runs.trigger(db, name, checked))

    async def backfill(
        self, name: str, start: datetime, end: datetime, asked_at: datetime | None = None, *, rerun: bool
    ) -> Backfilled:
        """Backfill a span. Slots that have been backfilled since ``asked_at`` count as queued, and get no more."""
        span, service = extra_runs.backfill_span(start, end), self._service
        since = validation.to_timestamp(asked_at, "asked_at") if asked_at else validation.MAX_BIG_INTEGER
        answers = await self._store.change(lambda db: extra_runs.backfill(db, name, *span, rerun=rerun, asked_at=since))
        found = list(filter(None, answers))
        jobs = [TaskResult[Any](service, job.id, service.record_of(job, now), created=new) for job, now, new in found]
        queued = sum(each.created or each.job.created_at >= since for each in found)
        return Backfilled(jobs, queued, len(answers) - queued)


def _unmasked(arguments: Sequence[str]) -> Sequence[str]:
    if any(MASK in each for each in arguments):
        raise PayloadError(f"{MASK} stands for a hidden value. Type the value itself, or leave out one that stays.")
    return arguments
