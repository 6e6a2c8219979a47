"""Reads for a screen that refreshes: each costs about the same however many jobs and schedules there are."""

from datetime import datetime, timedelta

from litestar_queues import validation
from litestar_queues.jobs.filters import check_filter
from litestar_queues.jobs.reports import Activity, Period, QueueStatistics, WorkerInfo
from litestar_queues.jobs.schedule_reports import ScheduleView
from litestar_queues.store.db.database import Connection, Database
from litestar_queues.store.jobs import lanes
from litestar_queues.store.processes import registry
from litestar_queues.store.queries import counts, rollups, schedule_views
from litestar_queues.store.schedules import catalog
from litestar_queues.times import micros, to_datetime

COUNT_CAP = 10_000


class Insights:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def now(self) -> datetime:
        """Read the database's clock, which is the one that decides what is due."""
        return to_datetime(await self._database.report(Connection.now))

    async def queues(self) -> list[QueueStatistics]:
        return await self._database.report(counts.by_queue, COUNT_CAP)

    async def names(self) -> dict[str, list[str]]:
        """Return the values of ``task_name`` and of ``queue`` among waiting and finished jobs."""
        found = await self._database.report(lanes.find_all)
        return {name: sorted({getattr(lane, name) for lane in found}) for name in ("task_name", "queue")}

    async def workers(self) -> list[WorkerInfo]:
        live = await self._database.report(registry.live_workers)
        return sorted((worker for worker, _ in live), key=lambda worker: worker.started_at)

    async def count_by_status(self, *, task_name: str | None, queue: str | None) -> dict[str, int]:
        match = check_filter({"task_name": task_name, "queue": queue})
        return await self._database.report(counts.by_status, match, COUNT_CAP)

    async def activity(self, step: timedelta, periods: int) -> Activity:
        """Return what ended in each of the latest periods. ``step`` is whole minutes; the last period is under way."""
        width, now = micros(step.total_seconds()), await self._database.report(Connection.now)
        since = now - now % width - (periods - 1) * width
        stored, latest = await self._database.report(rollups.read, since, width)
        if latest.is_full:
            await rollups.roll_up(self._database)
        found = [Period(to_datetime(since + place * width)) for place in range(periods)]
        for minute, *figures in (*stored, *latest.rows):
            if 0 <= (place := (minute - since) // width) < periods:
                found[place].add(*figures)
        return Activity(found, to_datetime(latest.end) if latest.is_full else None)

    async def schedule(self, name: str, *, runs: int) -> ScheduleView:
        """Return one schedule, or raise ``UnknownScheduleError``."""
        name = validation.name(name, "A schedule's name")
        for found in await self._database.report(schedule_views.view, [name], runs):
            return found
        raise await self._database.report(catalog.unknown_schedule, name)
