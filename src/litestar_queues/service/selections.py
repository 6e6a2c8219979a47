"""The calls that pick jobs first and change them later, so that someone can confirm in between.

A change reaches only the jobs that were picked, and judges each under its lock. Making it twice does no more than once.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, Unpack

from litestar_queues import validation
from litestar_queues.errors import StoreRefusedError
from litestar_queues.jobs.filters import JobFilter
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.selections import Changes, Selection
from litestar_queues.jobs.states import QUEUED, RETRIABLE, JobStatus
from litestar_queues.service.core import ServiceCore
from litestar_queues.service.finder import JobFinder
from litestar_queues.store.claiming.prefetching import outlast_claims
from litestar_queues.store.db.database import Connection, Work
from litestar_queues.store.jobs import commands, job_rows, transitions
from litestar_queues.times import to_datetime

T = TypeVar("T")

_KEY_RACES = 4
_CHANGED_AT_ONCE = 500

OnProgress = Callable[[int], object] | None
_Fates = dict[int, str | None]
"""The field of ``Changes`` that counts each job. ``None`` is for a job that the change never concerned."""


class SelectionCalls(ServiceCore):
    async def select_jobs(self, *, limit: int | None = None, **match: Unpack[JobFilter]) -> Selection:
        """Pick the jobs that match now, or the newest ``limit`` of them."""
        finder = JobFinder(self, match)
        most = validation.MAX_BIG_INTEGER if limit is None else validation.integer(limit, "limit", 1)
        ids, next_before = await finder.find(most)
        now = to_datetime(await self.store.database.read(Connection.now))
        return Selection(ids, now, finder.match.get("status"), is_whole=next_before is None)

    async def cancel_selected(self, selection: Selection, *, on_progress: OnProgress = None) -> Changes:
        """Cancel the selected jobs. One picked as pending or scheduled that has since started is left to run."""
        since = validation.to_timestamp(selection.made_at, "made_at")

        def fate_of(job: JobRow) -> str | None:
            if job.finished_at is None:
                if job.status != JobStatus.RUNNING:
                    return "changed"
                return "started" if selection.status in QUEUED else "stopping"
            if job.finished_at <= since and (selection.status is None or selection.status == job.status):
                return None
            return "already" if job.status == JobStatus.CANCELLED else "ended"

        async def cancel(db: Connection, locked: list[JobRow]) -> _Fates:
            fates = {job.id: fate_of(job) for job in locked}
            if ids := [job_id for job_id, fate in fates.items() if fate in ("changed", "stopping")]:
                await commands.cancel(db, ids)
            return fates

        fates = await self._change_each(selection, cancel, on_progress)
        if running := [job_id for job_id, fate in fates.items() if fate == "stopping"]:
            await outlast_claims()
            for job in await self.store.database.read(job_rows.get_states, running):
                if job.finished_at:
                    fates[job.id] = "changed" if job.status == JobStatus.CANCELLED else "ended"
        return _counted(fates)

    async def retry_selected(self, selection: Selection, *, on_progress: OnProgress = None) -> Changes:
        """Retry the selected jobs that have failed, been cancelled or expired, unless they have been retried since."""
        since, selected = validation.to_timestamp(selection.made_at, "made_at"), set(selection.ids)

        async def retry(db: Connection, locked: list[JobRow]) -> _Fates:
            fates: _Fates = {job.id: "already" if selection.status in RETRIABLE else None for job in locked}
            ended = [job for job in locked if job.status in RETRIABLE and (job.finished_at or 0) <= since]
            fates |= {job.id: "outdated" for job in ended}
            left = await _below_retriable(db, ended, selected)
            fates |= dict.fromkeys(left, "left_to_parent")
            if ids := [job.id for job in await transitions.retriable_among(db, ended) if job.id not in left]:
                active = {job.id for job in await commands.retry(db, ids)}
                fates |= {job_id: "changed" if job_id in active else "key_taken" for job_id in ids}
            return fates

        return _counted(await self._change_each(selection, retry, on_progress))

    async def _change(self, work: Work[T]) -> T:
        # An enqueue may take a key just as its old job is revived. The next try sees it.
        for _ in range(_KEY_RACES):
            with suppress(StoreRefusedError):
                return await self.store.change(work)
        return await self.store.change(work)

    async def _change_each(
        self,
        selection: Selection,
        change: Callable[[Connection, list[JobRow]], Awaitable[_Fates]],
        on_progress: OnProgress,
    ) -> _Fates:
        async def change_batch(db: Connection) -> _Fates:
            return await change(db, await transitions.lock(db, batch))

        fates: _Fates = dict.fromkeys(selection.ids, "gone")
        for start in range(0, len(selection.ids), _CHANGED_AT_ONCE):
            batch = selection.ids[start : start + _CHANGED_AT_ONCE]
            fates |= await self._change(change_batch)
            if on_progress:
                on_progress(len(batch))
        return fates


async def _below_retriable(db: Connection, jobs: list[JobRow], selected: set[int]) -> set[int]:
    """Return the children of selected workflows that will be retried. Those run them again, in the right order."""
    above = {job.id: {job.parent_id or 0, job.root_id or 0} & selected for job in jobs if job.is_child}
    workflows = await job_rows.get_states(db, list(set().union(*above.values()))) if above else []
    retriable = {each.id for each in workflows if each.status in RETRIABLE}
    return {job_id for job_id, ids in above.items() if ids & retriable}


def _counted(fates: _Fates) -> Changes:
    return Changes(**Counter(filter(None, fates.values())))
