"""The calls that list, count and report."""

from typing import Unpack

from litestar_queues import validation
from litestar_queues.jobs.filters import JobFilter
from litestar_queues.jobs.records import JobPage
from litestar_queues.jobs.reports import FailureGroup, PartitionStatistics, Reason, Statistics, TaskStatistics
from litestar_queues.observability import reasons, task_statistics
from litestar_queues.observability.insights import COUNT_CAP
from litestar_queues.service.core import ServiceCore
from litestar_queues.service.finder import SEARCH_SECONDS, JobFinder
from litestar_queues.store.queries import counts, matching, partitions

_FAILURES_GROUPED = 2000

_LARGEST_PAGE = 10_000


class QueryCalls(ServiceCore):
    async def list_jobs(
        self, *, limit: int = 100, before: int | str | None = None, **match: Unpack[JobFilter]
    ) -> JobPage:
        """Return one page of matching jobs, newest first.

        With ``search`` it answers within about a second. The page may then be short, or empty, and still have a
        ``next_before``, which is how far back it looked.
        """
        return await JobFinder(self, match).page(validation.integer(limit, "limit", 1, _LARGEST_PAGE), before)

    async def count_jobs(self, **match: Unpack[JobFilter]) -> int:
        return await JobFinder(self, match).count()

    async def failure_groups(self, **match: Unpack[JobFilter]) -> list[FailureGroup]:
        """Group the newest 2,000 matching failures by task and cause, largest group first."""
        finder = JobFinder(self, {**match, "status": "failed"})
        ids, next_before = await finder.find(_FAILURES_GROUPED, seconds=SEARCH_SECONDS / 8)
        return await self.store.database.report(matching.group_failures, ids, has_more=next_before is not None)

    async def explain_job(self, job_id: int | str) -> list[Reason]:
        """Return why a job is not running. There is no reason for one that runs, has ended or does not exist."""
        in_cloud = bool(self.config.cloud)
        return await self.store.database.read(reasons.explain, validation.job_id(job_id), self.tasks, in_cloud)

    async def explain_schedule(self, name: str) -> list[Reason]:
        """Return why a schedule is not running now: its own state, or what its next job waits for."""
        schedule = await self.insights.schedule(name, runs=0)
        own = reasons.of_schedule(schedule)
        return own or await self.explain_job(schedule.occurrence_id or 0)

    async def get_statistics(self) -> Statistics:
        return await self.store.database.report(counts.statistics)

    async def busiest_partitions(self, limit: int = 20) -> list[PartitionStatistics]:
        """Return the partitions with the most active jobs. A count of 10,000 may stand for more."""
        return await self.store.database.report(
            partitions.busiest, validation.integer(limit, "limit", 1, 1000), COUNT_CAP
        )

    async def get_task_statistics(self) -> list[TaskStatistics]:
        """Return each task's backlog and limits, and how its jobs of the last hour ended, in order of name."""
        return await self.store.database.report(task_statistics.collect, self.tasks)
