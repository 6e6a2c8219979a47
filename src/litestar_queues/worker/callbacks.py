"""What to do when a caller names one job: run it if it is due, and otherwise see that someone comes back for it."""

import asyncio
import math
import random
import signal
import time
from collections.abc import Sequence
from contextvars import copy_context

from litestar import Litestar

from litestar_queues.cloud import dispatches
from litestar_queues.cloud.dispatches import Sighting
from litestar_queues.cloud.platform import EXECUTION_OVERHEAD
from litestar_queues.formatting import in_words
from litestar_queues.jobs.options import DEFAULT_TIMEOUT
from litestar_queues.jobs.outcomes import OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED, JobStatus
from litestar_queues.service import QueueService
from litestar_queues.store.claiming import limits, lines
from litestar_queues.store.claiming.claims import claim_by_id
from litestar_queues.store.claiming.requests import Claim, WorkerSpec
from litestar_queues.times import SECOND
from litestar_queues.worker.active_jobs import ActiveJobs
from litestar_queues.worker.maintenance import QueueMaintenanceService
from litestar_queues.worker.single_jobs import SingleJobRunner

_SHORTEST_WAIT, _LONGEST_WAIT = SECOND, 600 * SECOND
_MOST_REMINDERS = 10
# Cloud Run kills a container 10 s after SIGTERM, and releasing a job takes a call to Google.
_LONGEST_GRACE = 5.0
_IMPORTED_AT = time.monotonic()


class CallbackHandler:
    """Answers callbacks, in a web process or, with ``as_execution``, in an execution of a Cloud Run Job."""

    def __init__(self, service: QueueService, app: Litestar | None, *, as_execution: bool = False) -> None:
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

    async def execute(self, job_id: int, stopping: asyncio.Event) -> bool:
        """Deliver an execution's one job, unless told to stop first. ``False`` means that it was left running."""
        config, loop = self._service.config.worker, asyncio.get_running_loop()
        # Cloud Run sends these around moving a task to another machine. It goes on there, with its connections cut.
        loop.add_signal_handler(signal.SIGTSTP, self._hold_lease, config.longest_stall)
        loop.add_signal_handler(signal.SIGCONT, self._hold_lease, 0)
        delivery = asyncio.create_task(self.deliver(job_id))
        delivery.add_done_callback(lambda _: stopping.set())
        await asyncio.sleep(0)  # The delivery is now open, so closing waits for it.
        await stopping.wait()
        await self.close(min(config.shutdown_grace, _LONGEST_GRACE))
        await asyncio.wait([delivery])
        if delivery.cancelled():
            return False
        delivery.result()
        return True

    async def close(self, grace: float = 0) -> None:
        """Take no more jobs, give running ones the grace, and release the rest at no cost."""
        await self._runner.drain(self._open, grace, self._overrun() or OutcomeKind.RELEASED)

    def _hold_lease(self, seconds: float) -> None:
        heartbeat = self._service.store.heartbeat
        heartbeat.least_lease = seconds
        self._renewing = asyncio.create_task(heartbeat.renew_now())

    def _overrun(self) -> TimeoutError | None:
        """Cloud Run ends an execution that is out of time with the same signal as any other, so its age must tell."""
        for job in self._runner.jobs if self._as_execution else ():
            options = self._service.tasks.by_name[job.task_name].template.options
            limit = self._platform.execution_timeout(options, job.options) if self._platform else math.inf
            if time.monotonic() - _IMPORTED_AT >= limit - EXECUTION_OVERHEAD:
                return TimeoutError(f"its Cloud Run execution ran past its time limit of {in_words(limit)}")
        return None

    async def _deliver(self, job_id: int) -> bool:
        failed_before = self._failed_sends
        async with self._runner.claiming() as active:
            elsewhere = self._queues_run_elsewhere()
            if not self._runner.is_draining and elsewhere is not None:
                claim = await self._database.write_each(
                    claim_by_id, active.worker.without_limits, job_id, elsewhere, is_atomic=False
                )
                if claim.jobs or claim.refused:
                    await self._runner.run(active, claim)
                    return self._failed_sends == failed_before
            seen = await self._database.read(dispatches.look_at, ids=[job_id])
            if seen and seen[0].is_lost:
                await QueueMaintenanceService(self._service).run(["stale"])
                seen = await self._database.read(dispatches.look_at, ids=[job_id])
            return not seen or (await self._see_to(seen[0], active) and self._failed_sends == failed_before)

    @property
    def _failed_sends(self) -> int:
        outbox = self._service.store.outbox
        return outbox.failed_sends if outbox else 0

    async def _see_to(self, seen: Sighting, active: ActiveJobs) -> bool:
        job, worker = seen.job, active.worker
        if job.limit_key or job.partition_key:
            # This callback may be the timer of its rate, on a clock that differs a little.
            await self._database.write(lines.promote_rated, within=2 * SECOND)
        if job.finished_at:
            # The callback that ended it may have died before it could dispatch the next occurrence.
            key = job.key if job.is_occurrence and self._dispatcher else None
            return not key or await self._send(await self._database.read(dispatches.find_owed_holder, key=key))
        if job.status == JobStatus.RUNNING:
            # Its holder may have died, and this may be its last callback. Executions are left to maintenance.
            return self._runs_as_execution(job) or await self._send([job.id], worker.lease)
        if job.status == JobStatus.WAITING:
            return True  # Whatever wakes it dispatches it.
        if job.scheduled_at > seen.now:
            return await self._send([job.id], _SHORTEST_WAIT)
        if seen.is_paused or job.status == BLOCKED:
            return True  # Resuming the queue, or promoting the job, dispatches it.
        if self._runs_as_execution(job) and not self._as_execution:
            return dispatches.is_execution(seen.dispatch_name) or await self._start_execution(job, worker)
        if job.task_name not in worker.tasks or self._runner.is_draining:
            return await self._send([job.id], _backoff(seen))
        claim = await self._database.write(claim_by_id, worker, job.id)
        is_timed = await self._set_rate_timer(job, claim)
        await self._runner.run(active, claim)
        if job.task_name not in worker.without_limits.tasks:
            await self._follow_reminders()
        return is_timed

    async def _follow_reminders(self) -> None:
        """No worker polls here, so a callback stays a moment for a promotion that met a locked job."""
        for _ in range(_MOST_REMINDERS):
            if not await self._database.read(lines.find_reminder):
                return
            await asyncio.sleep(lines.REMIND_IN)
            await self._database.write(lines.promote_rated)

    async def _start_execution(self, job: JobRow, worker: WorkerSpec) -> bool:
        """An execution is costly, so none is started for a job that its limits would hold."""
        of_task = worker.tasks.get(job.task_name)
        held = None
        if of_task and (of_task.restrict_starts or job.partition_key):
            held = await self._database.write(limits.block_unless_room, worker, job)
        if held:
            return await self._set_rate_timer(job, held)
        return await self._send([job.id], start=True)

    async def _set_rate_timer(self, job: JobRow, claim: Claim) -> bool:
        return all([await self._send([job.id], wait) for wait in sorted(claim.rates_free_in)])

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


def _backoff(seen: Sighting) -> int:
    """Half as long as the job has waited so far, spread out so that a crowd does not return at once."""
    waited = seen.now - seen.job.scheduled_at
    wait = min(max(waited / 2, _SHORTEST_WAIT), _LONGEST_WAIT) * random.uniform(1, 1.25)
    return round(wait)
