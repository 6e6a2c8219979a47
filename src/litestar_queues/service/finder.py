"""Finding the jobs that match a filter. The store narrows them down, and their text is judged here, as it is shown."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from litestar_queues.jobs.filters import OF_FAILURES, check_filter
from litestar_queues.jobs.records import JobPage
from litestar_queues.jobs.reports import AtLeast
from litestar_queues.jobs.text_matches import fits_error, is_found
from litestar_queues.service.core import ServiceCore
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.queries import matching, search
from litestar_queues.validation import MAX_BIG_INTEGER, job_id

SEARCH_SECONDS = 0.75
_JUDGED_AT_ONCE = {"search": 200, "error": 2000, "cause": 2000}
_MOST_JUDGED = 1000
_FOUND_AT_ONCE = 200_000


class Found(NamedTuple):
    """Ids, newest first. Unless ``next_before`` is ``None``, more may lie below that id."""

    ids: list[int]
    next_before: int | None

    def cut_to(self, limit: int) -> "Found":
        return Found(self.ids[:limit], self.ids[limit - 1]) if len(self.ids) > limit else self


class JobFinder:
    def __init__(self, service: ServiceCore, match: Mapping[str, Any]) -> None:
        self.match = check_filter(match)
        self._service = service
        self._database = service.store.database
        self._narrowing = search.narrowing(self.match)
        self._counted: Found | None = None
        self._judged_at_once = min((size for name, size in _JUDGED_AT_ONCE.items() if name in self.match), default=0)

    async def page(self, limit: int, before: int | str | None) -> JobPage:
        """Return one page. The first is taken from the jobs that ``count_up_to`` has found, if those are enough."""
        found = self._counted
        if before is not None or found is None or (found.next_before and len(found.ids) <= limit):
            below = MAX_BIG_INTEGER if before is None else job_id(before)
            found = await self.find(limit, before=below, seconds=SEARCH_SECONDS)
        ids, next_before = found.cut_to(limit)
        records = (self._service.record_of(*each) for each in await self._database.report(job_rows.get_jobs, ids))
        # A job can move on between being found and being read.
        still_matching = (each for each in records if each.status == self.match.get("status", each.status))
        return JobPage(sorted(still_matching, key=lambda job: -job.id), next_before)

    async def find(self, limit: int, *, before: int = MAX_BIG_INTEGER, seconds: float = math.inf) -> Found:
        """Return up to ``limit`` matches. A search gives up after ``seconds``, and other filters never do."""
        deadline = time.monotonic() + (seconds if "search" in self.match else math.inf)
        # A schedule has its own index. Reports are planned by the statistics, which when stale lead to a full scan.
        read = self._database.read if "schedule_name" in self.match else self._database.report
        found: list[int] = []
        size = limit + 1
        while True:
            size = min(size, self._judged_at_once or _FOUND_AT_ONCE)
            ids, before = await read(search.next_ids, self._narrowing, before, size)
            found += await self._judge(ids)
            if len(found) > limit or not before or time.monotonic() > deadline:
                return Found(found, before or None).cut_to(limit)
            size *= 4  # Many are being turned down.

    async def count(self) -> int:
        if self._judged_at_once:
            return len((await self.find(MAX_BIG_INTEGER)).ids)
        return await self._database.report(matching.count, self._narrowing)

    async def count_up_to(self, cap: int, *, seconds: float) -> int:
        """Return the number of matches, as an ``AtLeast`` if counting stopped early."""
        if not self._judged_at_once and search.own_index(search.Shape.of(self.match)):
            return await self._database.report(matching.count, self._narrowing, cap)
        most = min(cap, _MOST_JUDGED) if self._judged_at_once else cap
        ids, next_before = self._counted = await self.find(most, seconds=seconds)
        return AtLeast(len(ids)) if next_before else len(ids)

    async def _judge(self, ids: list[int]) -> list[int]:
        if ids and self.match.keys() & OF_FAILURES:
            errors = await self._database.report(matching.get_errors, ids=ids)
            ids = [each.id for each in errors if fits_error(each.error, self.match)]
        if ids and "search" in self.match:
            records = (self._service.record_of(*each) for each in await self._database.report(job_rows.get_jobs, ids))
            ids = [each.id for each in records if is_found(each.to_dict(), self.match["search"])]
        return sorted(ids, reverse=True)
