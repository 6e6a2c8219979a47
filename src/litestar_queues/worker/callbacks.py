"""What to do when a caller names one job: run it if it is due, and otherwise see that someone comes back for it."""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING

from litestar_queues.cloud import dispatches
from litestar_queues.cloud.dispatches import Sighting
from litestar_queues.cloud.platform import EXECUTION_OVERHEAD
from litestar_queues.formatting import in_words
from litestar_queues.jobs.retries import DEFAULT_TIMEOUT
from litestar_queues.jobs.rows import JobRow
from litestar_queues.service import QueueService
from litestar_queues.store.claiming import named_claims
from litestar_queues.store.claiming.requests import Claim, WorkerSpec
from litestar_queues.store.jobs.transitions import OutcomeKind
from litestar_queues.times import SECOND
from litestar_queues.worker.maintenance import QueueMaintenanceService
from litestar_queues.worker.single_jobs import SingleJobRunner

if TYPE_CHECKING:
    from litestar import Litestar

_SHORTEST_WAIT, _LONGEST_WAIT = SECOND, 600 * SECOND
_IMPORTED_AT = time.monotonic()


class CallbackHandler:
    """Answers deliveries, in a web process or, with ``as_execution``, in an execution of a Cloud Run Job."""

    def __init__(self, service: QueueService, app: "Litestar | None", *, as_execution: bool = False) -> None:
        self._service = service
        self._database = service.store.database
        self._dispatcher = service.dispatcher
        self._platform = platform = service.dispatcher.platform if service.dispatcher else None
        self._as_execution = as_execution
        timeout = platform.default_timeout(as_execution=as_execution) if platform else DEFAULT_TIMEOUT
        self._runner = SingleJobRunner(service, app, timeout)
        self._open: set[asyncio.Task[bool]] = set()
        self._context = copy_context()

    async def deliver(self, job_id: int) -> bool:
        """Return once the job has been seen to. ``False`` means that what must follow is not arranged: call again."""
        # A task of its own, so that a caller who goes away does not leave the job half done.
        delivery = asyncio.create_task(self._deliver(job_id), context=self._context.copy())
        self._open.add(delivery)
        delivery.add_done_callback(self._open.discard)
        return await asyncio.shield(delivery)

    async def close(self, grace: float = 0) -> None:
        """Take no more jobs, give running ones the grace, and hand the rest back at no cost."""
        await self._runner.drain(self._open, grace, self._overrun() or OutcomeKind.RELEASED)

    def _overrun(self) -> TimeoutError | None:
        """Cloud Run ends an execution that is out of time with the same signal as any other, so its age must tell."""
        for job in self._runner.jobs if self._as_execution else ():
            options = self._service.tasks.by_name[job.task_name].template.options
            limit = self._platform.execution_timeout(options, job.options) if self._platform else math.inf
            if time.monotonic() - _IMPORTED_AT >= limit - EXECUTION_OVERHEAD:
                return TimeoutError(f"its Cloud Run execution ran past its time limit of {in_words(limit)}")
        return None

    async def _deliver(self, job_id: int) -> bool:
        async with self._runner.claimant() as claimant:
            elsewhere = self._queues_run_elsewhere()
            if self._runner.has_room and elsewhere is not None:
                claim = await self._database.write_each(named_claims.claim_job, claimant, job_id, elsewhere)
                if claim.jobs or claim.refused:
                    return await self._runner.run(claim, claimant)
            seen = await self._database.read(dispatches.look_at, job_id, claimant.lease)
            if seen and seen.is_lost:
                await QueueMaintenanceService(self._service).run(["stale"])
                seen = await self._database.read(dispatches.look_at, job_id, claimant.lease)
            return seen is None or await self._see_to(seen, claimant)

    async def _see_to(self, seen: Sighting, claimant: WorkerSpec) -> bool:
        job = seen.job
        if job.finished_at:
            # The delivery that ended it may have died before it could dispatch the next occurrence.
            key = job.key if job.is_occurrence and self._dispatcher else None
            return not key or await self._send(await self._database.read(dispatches.find_owed_holder, key))
        if job.status == "running":
            # Its holder may have died, and this may be its last delivery. Executions are left to maintenance.
            return self._runs_as_execution(job) or await self._send([job.id], claimant.lease)
        if job.scheduled_at > seen.now:
            return await self._send([job.id], _SHORTEST_WAIT)
        if seen.is_paused:
            return True  # Resuming the queue dispatches it.
        if self._runs_as_execution(job) and not self._as_execution:
            return await self._start_execution(seen, claimant)
        if job.task_name not in claimant.tasks or not self._runner.has_room:
            return await self._send([job.id], _patience(seen))
        claim = await self._database.write(named_claims.claim_job_within_limits, claimant, job)
        if claim.jobs or claim.refused:
            return await self._run_in_turn(claim, job, claimant)
        return await self._hold(seen, claim.rate_frees_in)

    async def _run_in_turn(self, claim: Claim, job: JobRow, claimant: WorkerSpec) -> bool:
        """Held jobs come back ever more rarely, so one that starts or frees a slot calls the next in line."""
        limits = claimant.limited.get(job.task_name)
        if limits:
            await self._call_next_in_line(job)
        is_arranged = await self._runner.run(claim, claimant)
        if limits and limits.max_concurrent:
            await self._call_next_in_line(job)
        return is_arranged

    async def _call_next_in_line(self, job: JobRow) -> None:
        if self._dispatcher:
            await self._dispatcher.send_next_in_line(job)

    async def _start_execution(self, seen: Sighting, claimant: WorkerSpec) -> bool:
        job = seen.job
        if seen.has_execution:
            return True
        if job.task_name in claimant.limited:
            is_open, rate_frees_in = await self._database.write(named_claims.ask_limits, claimant, job.task_name)
            if not is_open:
                return await self._hold(seen, rate_frees_in)
        return await self._send([job.id], start=True)

    async def _hold(self, seen: Sighting, rate_frees_in: int | None) -> bool:
        wait = _patience(seen)
        if rate_frees_in and await self._database.read(dispatches.find_next_in_line, seen.job) == [seen.job.id]:
            wait = rate_frees_in
        return await self._send([seen.job.id], wait)

    async def _send(self, ids: list[int], delay: int = 0, *, start: bool = False) -> bool:
        if not self._dispatcher:
            return True
        return not (await self._dispatcher.send(ids, afresh=True, delay=delay, start=start)).errors

    def _runs_as_execution(self, job: JobRow) -> bool:
        return self._platform is not None and self._platform.runs_as_execution(job.queue)

    def _queues_run_elsewhere(self) -> Sequence[str] | None:
        """The queues whose jobs this process passes on to an execution, or ``None`` for all."""
        if self._as_execution or not (self._platform and self._platform.jobs):
            return ()
        return self._platform.jobs.queues if self._platform.tasks else None


def _patience(seen: Sighting) -> int:
    """Half as long as the job has waited so far, spread out so that a crowd does not return at once."""
    waited = seen.now - seen.job.scheduled_at
    wait = min(max(waited / 2, _SHORTEST_WAIT), _LONGEST_WAIT) * random.uniform(1, 1.25)
    return round(wait)
