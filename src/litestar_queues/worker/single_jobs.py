"""Holding jobs that were claimed one at a time, from the claim until the outcome is stored, with no loop between."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from litestar_queues.errors import StoreError, StoreRefusedError
from litestar_queues.jobs.rows import JobRow
from litestar_queues.service import QueueService
from litestar_queues.store.claiming.requests import Claim, WorkerSpec
from litestar_queues.store.db.database import Access
from litestar_queues.store.jobs import running_jobs
from litestar_queues.store.jobs.outbox import Outbox
from litestar_queues.store.jobs.transitions import Outcome, OutcomeBatch, OutcomeKind, store_outcomes
from litestar_queues.store.processes.recovery import is_quarantined
from litestar_queues.store.processes.registry import ProcessRecord
from litestar_queues.times import micros
from litestar_queues.worker import watch
from litestar_queues.worker.completer import in_ascii
from litestar_queues.worker.execution.runner import Runner

if TYPE_CHECKING:
    from litestar import Litestar

logger = logging.getLogger(__name__)

_WATCH_INTERVAL = 1.0
_KEEP_TRYING_TO_STORE = 60.0
_TIME_TO_STOP, _TIME_TO_STORE = 0.5, 2.5


class SingleJobRunner:
    def __init__(self, service: QueueService, app: "Litestar | None", default_timeout: float) -> None:
        self._service = service
        self._store = service.store
        self._runner = Runner(service, app, self._on_outcome, lambda: None, default_timeout)
        self._outcomes: dict[tuple[int, int], asyncio.Future[Outcome]] = {}
        self._claimant = WorkerSpec(uuid4().hex, {}, None, micros(service.store.lease))
        self._tasks: object = None
        self._users: Counter[str] = Counter()
        self._has_quarantined = self._is_draining = False

    @property
    def has_room(self) -> bool:
        return not self._is_draining

    @asynccontextmanager
    async def claimant(self) -> AsyncIterator[WorkerSpec]:
        """Who to claim as. Its lease is renewed for as long as someone is inside this block."""
        if self._tasks is not (tasks := self._service.tasks.by_name):
            self._claimant = replace(self._claimant, tasks={name: task.limits for name, task in tasks.items()})
            self._tasks, self._sync_tasks = tasks, [name for name, task in tasks.items() if not task.is_async]
        claimant, heartbeat = self._claimant, self._store.heartbeat
        self._users[claimant.id] += 1
        heartbeat.keep(ProcessRecord(claimant.id, sync_tasks=self._sync_tasks))
        try:
            if not heartbeat.may_claim(claimant.id):
                await heartbeat.renew_now()
                if not heartbeat.may_claim(claimant.id):
                    raise StoreError(f"No job is claimed. {heartbeat.problems.get(heartbeat)}")
            yield claimant
        except BaseException:
            # A job may be left running under this id with nobody on it, so the id is retired.
            self._claimant = replace(self._claimant, id=uuid4().hex)
            raise
        finally:
            self._users -= Counter([claimant.id])
            if claimant.id not in self._users:
                heartbeat.drop(claimant.id)
                if claimant.id != self._claimant.id:
                    await heartbeat.deregister(claimant.id)

    async def run(self, claim: Claim, claimant: WorkerSpec) -> bool:
        """Run a claim's job and store its outcome. Say whether whatever that left waiting was dispatched."""
        endings = OutcomeBatch([], claim.refused)
        for job in claim.jobs:
            endings.add(
                await self._attempt_in_quarantine(job, claimant)
                if is_quarantined(job)
                else await self._attempt(job, claimant)
            )
        give_up_at, pause = time.monotonic() + _KEEP_TRYING_TO_STORE, 0.0
        while True:
            try:
                return await self._store_endings(endings)
            except StoreError as error:
                if time.monotonic() >= give_up_at:
                    raise
                if isinstance(error, StoreRefusedError):
                    endings = in_ascii(endings)
                if not pause:
                    logger.error("An outcome is not stored yet; trying again. %s", error)
                await asyncio.sleep(pause := min(2 * pause or 0.05, 1))

    @property
    def jobs(self) -> list[JobRow]:
        return [attempt.job for attempt in self._runner.attempts]

    async def drain(
        self, deliveries: Collection["asyncio.Task[Any]"], grace: float, reason: OutcomeKind | TimeoutError
    ) -> None:
        async def wait(seconds: float) -> None:
            if deliveries:
                await asyncio.wait(deliveries, timeout=seconds)

        self._is_draining = True
        await wait(grace)
        await self._runner.release_all(lambda: wait(_TIME_TO_STOP), reason)
        await wait(_TIME_TO_STORE)
        for delivery in list(deliveries):
            delivery.cancel()

    async def _attempt_in_quarantine(self, job: JobRow, claimant: WorkerSpec) -> Outcome:
        if self._has_quarantined:
            return Outcome(job, OutcomeKind.RELEASED, delay=claimant.lease)
        self._has_quarantined = True
        try:
            return await self._attempt(job, claimant)
        finally:
            self._has_quarantined = False

    async def _attempt(self, job: JobRow, claimant: WorkerSpec) -> Outcome:
        if self._is_draining:
            return Outcome(job, OutcomeKind.RELEASED)
        outcome = self._outcomes[job.id, job.fence] = asyncio.Future[Outcome]()
        self._runner.start([job])
        while not (await asyncio.wait([outcome], timeout=_WATCH_INTERVAL))[0]:
            with suppress(StoreError):  # The attempt goes on, and the next look may succeed.
                await self._watch(job, claimant)
        return outcome.result()

    async def _watch(self, job: JobRow, claimant: WorkerSpec) -> None:
        stored = await self._store.database.read(running_jobs.held_by, claimant.id)
        attempts = [each for each in self._runner.attempts if each.job is job]
        watch.stop_unwanted(self._runner, attempts, stored)
        if reporting := [each for each in attempts if each.progress != each.saved_progress]:
            await watch.save_progress(self._store.database, reporting)

    def _on_outcome(self, outcome: Outcome) -> None:
        self._outcomes.pop((outcome.job.id, outcome.job.fence)).set_result(outcome)

    async def _store_endings(self, endings: OutcomeBatch) -> bool:
        database, is_sent = self._store.database, True
        access = Access.TRANSACTION if endings.others else Access.STATEMENTS
        if isinstance(database, Outbox):
            _, is_sent = await database.run_and_send(lambda db: store_outcomes(db, endings), access)
        else:
            await database.run(lambda db: store_outcomes(db, endings), access)
        database.wake()
        self._store.waiters.nudge()
        return is_sent
