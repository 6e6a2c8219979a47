"""Running jobs that are claimed one at a time, with no poller: for cloud callbacks and ``QueueTester``."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any
from uuid import uuid4

from litestar import Litestar

from litestar_queues.errors import StoreError
from litestar_queues.jobs.outcomes import OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.service import QueueService
from litestar_queues.store.claiming.requests import Claim
from litestar_queues.store.processes.registry import ProcessRecord
from litestar_queues.validation import MAX_INTEGER
from litestar_queues.worker.active_jobs import ActiveJobs

_CHECK_INTERVAL = 1.0
_KEEP_TRYING_TO_STORE = 60.0
_TIME_TO_STOP, _TIME_TO_STORE = 0.5, 2.5


class SingleJobRunner:
    def __init__(self, service: QueueService, app: Litestar | None, default_timeout: float) -> None:
        self.is_draining = False
        self._heartbeat = service.store.heartbeat
        self._watching: set[asyncio.Event] = set()
        self._callers: Counter[ActiveJobs] = Counter()
        self._service = service
        self._app = app
        self._default_timeout = default_timeout
        self._active = self._make_active()

    @property
    def jobs(self) -> list[JobRow]:
        return [attempt.job for active in self._callers for attempt in active.runner.attempts]

    @asynccontextmanager
    async def claiming(self) -> AsyncIterator[ActiveJobs]:
        """Give the holder to claim for. Its lease is renewed for as long as someone is inside this block."""
        active, heartbeat = self._active, self._heartbeat
        active.follow_tasks()
        self._callers[active] += 1
        heartbeat.keep(ProcessRecord(active.worker.id, claims=True))
        try:
            if not heartbeat.may_claim(active.worker.id):
                await heartbeat.renew_now()
            if not heartbeat.may_claim(active.worker.id):
                raise StoreError(f"No job is claimed. {heartbeat.problems.get(heartbeat)}")
            yield active
        except BaseException:
            # A job may be left running under this holder with nobody on it, so the holder is retired.
            self._active = self._make_active() if active is self._active else self._active
            raise
        finally:
            self._callers -= Counter([active])
            if active not in self._callers:
                heartbeat.drop(active.worker.id)
                if active is not self._active:
                    active.completer.close()
                    await heartbeat.deregister(active.worker.id)

    async def run(self, active: ActiveJobs, claim: Claim) -> None:
        """Return once the claim's outcome is stored."""
        ours = {(job.id, job.fence) for job in (*claim.jobs, *(each.job for each in claim.refused))}
        active.add(claim, may_start=not self.is_draining)
        self._watching.add(changed := asyncio.Event())
        checked_at = ran_at = monotonic()
        try:
            while ours & active.held():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_INTERVAL):
                        await changed.wait()
                changed.clear()
                is_time = monotonic() - checked_at >= _CHECK_INTERVAL
                with suppress(StoreError):  # The attempt goes on, and the completer keeps trying.
                    await active.tend(check=is_time)
                checked_at = monotonic() if is_time else checked_at
                if not ours & active.completer.held():
                    ran_at = monotonic()
                elif monotonic() - ran_at > _KEEP_TRYING_TO_STORE:
                    raise StoreError("A job's outcome could not be stored, so the job will run again.")
        finally:
            self._watching.remove(changed)

    async def drain(
        self, callers: Collection["asyncio.Task[Any]"], grace: float, reason: OutcomeKind | TimeoutError
    ) -> None:
        async def wait(seconds: float) -> None:
            if callers:
                await asyncio.wait(callers, timeout=seconds)

        self.is_draining = True
        await wait(grace)
        await asyncio.gather(*(each.runner.release_all(lambda: wait(_TIME_TO_STOP), reason) for each in self._callers))
        await wait(_TIME_TO_STORE)
        for caller in list(callers):
            caller.cancel()

    def _make_active(self) -> ActiveJobs:
        service, timeout = self._service, self._default_timeout
        active = ActiveJobs(
            service, self._app, uuid4().hex, None, MAX_INTEGER, self._on_change, default_timeout=timeout
        )
        if service.dispatcher:
            active.completer.shortcut = service.dispatcher.store_by_shortcut
        return active

    def _on_change(self) -> None:
        for changed in self._watching:
            changed.set()
