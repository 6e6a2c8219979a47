"""The calls that list, count and report."""

from typing import Unpack

from litestar_queues import validation
from litestar_queues.jobs.filters import JobFilter, check_filter
from litestar_queues.jobs.records import JobPage
from litestar_queues.jobs.reports import Statistics
from litestar_queues.service.core import ServiceCore
from litestar_queues.store.queries import counts, lists


class QueryCalls(ServiceCore):
    async def list_jobs(
        self, *, limit: int = 100, before: int | str | None = None, **match: Unpack[JobFilter]
    ) -> JobPage:
        """Return one page of matching jobs, newest first."""
        limit = validation.integer(limit, "limit", 1, lists.MAX_PAGE)
        below = validation.MAX_BIG_INTEGER if before is None else validation.job_id(before)
        checked = check_filter(match)
        found = await self.store.database.report(lists.list_jobs, checked, below, limit + 1)
        records = [self.record_of(*each) for each in found[:limit]]
        # A job can move on between being found and being read.
        still_matching = [each for each in records if each.status == checked.get("status", each.status)]
        return JobPage(still_matching, records[-1].id if len(found) > limit else None)

    async def count_jobs(self, **match: Unpack[JobFilter]) -> int:
        return await self.store.database.report(lists.count, check_filter(match))

    async def get_statistics(self) -> Statistics:
        return await self.store.database.report(counts.statistics)
