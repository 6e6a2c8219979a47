"""The worker's main loop: store finished jobs' outcomes, claim more, and poll when no wake-up comes."""

import asyncio
import logging
import math
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from litestar_queues.errors import StoreError
from litestar_queues.service import QueueService
from litestar_queues.store.claiming import claims
from litestar_queues.store.claiming.requests import Claim, ClaimRequest, Route, WorkerSpec
from litestar_queues.store.db.database import Access, Connection
from litestar_queues.store.jobs.transitions import OutcomeBatch, store_outcomes
from litestar_queues.store.processes.registry import ProcessRecord, WorkerProfile
from litestar_queues.times import SECOND, micros
from litestar_queues.worker import watch
from litestar_queues.worker.active_jobs import ActiveJobs
from litestar_queues.worker.execution.attempt import Attempt

if TYPE_CHECKING:
    from litestar import Litestar

logger = logging.getLogger(__name__)

_BUSY_SURVEY_INTERVAL = 0.1
_PROGRESS_INTERVAL = 0.25
# Jobs that show but cannot be taken are being claimed by another worker.
_CONTENDED_PAUSE = 0.02
_LONGEST_ERROR_PAUSE = 1.0
# A claim whose answer was lost may commit well after we gave up on it.
_DOUBT_SECONDS = 60.0


class Poller:
    def __init__(self, service: QueueService, app: "Litestar | None", worker_id: str, profile: WorkerProfile) -> None:
        self._signal = asyncio.Event()
        self.active = ActiveJobs(service, app, profile.concurrency, self._signal.set, self._on_stored)
        self._service = service
        self._store = service.store
        self._profile = profile
        self._claimant = WorkerSpec(worker_id, {}, profile.queues, micros(self._store.lease))
        self._tasks: object = None
        self._poll_interval = service.config.worker.poll_interval
        self._is_claiming = True
        self._route = Route.DIRECT
        self._has_work = self._has_backlog = False
        self._claim_at = self._survey_at = self._progress_at = 0.0
        self._surveyed_at = self._grace_until = 0.0
        self._promote_at = 0.0
        self._claimed_with: OutcomeBatch | None = None

    async def announce(self) -> None:
        """Tell the store who this worker is and which tasks it knows, which grow if more are imported."""
        tasks = self._service.tasks.by_name
        profile = msgspec.structs.replace(self._profile, tasks=list(tasks))
        sync_tasks = [name for name, task in tasks.items() if not task.is_async]
        await self._store.heartbeat.register(ProcessRecord(self._claimant.id, profile, sync_tasks=sync_tasks))
        self._claimant = replace(self._claimant, tasks={name: task.limits for name, task in tasks.items()})
        self._tasks = tasks

    def wake(self) -> None:
        self._claim_at = 0.0
        if self.active.runner.attempts:  # The news may be a cancellation.
            self._survey_soon()
        self._signal.set()

    def notice(self) -> None:
        """Look again at whether there is anything to do."""
        self._signal.set()

    def close(self) -> None:
        self.active.completer.close()
        self._store.heartbeat.problems.pop(self, None)

    def stop_claiming(self) -> None:
        self._is_claiming = False
        self.active.release_unstarted()
        self._signal.set()

    async def run(self, *, burst: bool) -> None:
        """Work until stopped, or in a burst until nothing is due, and all outcomes are stored. Errors are outlasted."""
        pause = 0.0
        while True:
            self._signal.clear()
            try:
                await self._step()
            except Exception as error:
                if not pause:
                    logger.error("The worker will keep trying. %s", error, exc_info=not isinstance(error, StoreError))
                self._store.heartbeat.problems[self] = f"It cannot claim jobs. {error}"
                self._grace_until = monotonic() + _DOUBT_SECONDS
                self._claim_at, self._survey_at, self._has_backlog = 0.0, 0.0, False
                self.active.forget_pace()  # The claim may have failed because it was too large.
                await asyncio.sleep(pause := min(2 * pause or 0.05, _LONGEST_ERROR_PAUSE))
                continue
            if pause:
                logger.info("The store answers again.")
                self._store.heartbeat.problems.pop(self, None)
                pause = 0.0
            wait = self._next_step_at() - monotonic()
            if self.active.is_idle and (not self._is_claiming or (burst and wait > 0 and self._has_run_dry)):
                return
            if wait > 0:
                timer = asyncio.get_running_loop().call_later(wait, self._signal.set)
                await self._signal.wait()
                timer.cancel()

    @property
    def _wanted(self) -> int:
        return self.active.wanted if self._is_claiming and self._store.heartbeat.may_claim(self._claimant.id) else 0

    @property
    def _has_run_dry(self) -> bool:
        return not self._has_work and self._store.heartbeat.may_claim(self._claimant.id)

    @property
    def _has_outcomes_to_send(self) -> bool:
        """While prefetched jobs run, the completer gathers their outcomes and sends them by itself."""
        completer = self.active.completer
        return bool(completer.unsent.size) and not (self.active.prefetched or completer.is_behind)

    def _next_step_at(self) -> float:
        if self._has_outcomes_to_send or self.active.late:
            return 0.0
        claim_at = min(self._claim_at, self._promote_at) if self._wanted else math.inf
        return min(claim_at, self._survey_at, self._progress_at if self._unsaved() else math.inf)

    async def _step(self) -> None:
        if not self._is_claiming:
            self.active.release_unstarted()
        elif self._tasks is not self._service.tasks.by_name:
            await self.announce()
        await self._exchange()
        if self.active.late:
            await self._send_outcomes()
            await self._check()
        if monotonic() >= self._survey_at:
            await self._survey()
        if monotonic() >= self._progress_at and (unsaved := self._unsaved()):
            self._progress_at = monotonic() + _PROGRESS_INTERVAL
            await watch.save_progress(self._store.database, unsaved)

    def _demand(self, endings: OutcomeBatch) -> ClaimRequest | None:
        now, wanted = monotonic(), self._wanted
        if not (wanted and (self._may_free_jobs(endings) or now >= min(self._claim_at, self._promote_at))):
            return None
        return ClaimRequest(wanted, self.active.free, self._route, promote=now >= self._promote_at)

    def _may_free_jobs(self, endings: OutcomeBatch) -> bool:
        """An ending can free a place in a limit, or leave a retry or an occurrence that is due at once."""
        return bool(endings.others or (endings.size and self._route is not Route.DIRECT))

    async def _exchange(self) -> None:
        completer = self.active.completer
        demand = self._demand(completer.unsent)
        if demand is None:
            await self._send_outcomes()
            return
        self._claim_at, asked_at = math.inf, monotonic()
        if demand.is_prefetch and self._has_backlog:
            # The completer sends the outcomes beside this claim, and the database does both at once.
            claim = await self._complete_and_claim(OutcomeBatch([], []), demand)
        else:
            claim = await completer.send(partial(self._complete_and_claim, demand=demand))
        await self._take(claim, demand, asked_at)

    async def _send_outcomes(self) -> None:
        if self._has_outcomes_to_send:
            await self.active.completer.send(self.active.completer.write)

    async def _complete_and_claim(self, endings: OutcomeBatch, demand: ClaimRequest) -> Claim:
        async def complete_and_claim(db: Connection) -> Claim:
            await store_outcomes(db, endings)
            return await claims.claim(db, self._claimant, demand)

        self._claimed_with = endings
        is_atomic = endings.others or demand.route is not Route.DIRECT
        return await self._store.database.run(
            complete_and_claim, Access.TRANSACTION if is_atomic else Access.STATEMENTS
        )

    def _on_stored(self, endings: OutcomeBatch) -> None:
        if endings.others:  # A retry or an occurrence may be due before anything else is.
            self._survey_at = 0.0
        if endings is not self._claimed_with and self._may_free_jobs(endings):
            self._claim_at = 0.0
        self._signal.set()

    async def _take(self, claim: Claim, demand: ClaimRequest, asked_at: float) -> None:
        now = monotonic()
        for outcome in claim.refused:
            self.active.completer.add(outcome)
        self._has_backlog = claim.more
        if demand.promote:
            self._promote_at, self._surveyed_at = math.inf, now
        if claim.more or demand.is_prefetch:  # A prefetch leaves out the jobs that need a free slot.
            self._claim_at = 0.0
            self._survey_soon()
        else:
            frees_in = math.inf if claim.rate_frees_in is None else claim.rate_frees_in / SECOND
            self._claim_at, self._survey_at = min(self._claim_at, now + frees_in), 0.0
        if not self._is_claiming:
            for job in claim.jobs:
                self.active.release(job)
            return
        is_all_wanted = len(claim.jobs) + len(claim.refused) == demand.most or (claim.more and bool(claim.jobs))
        self.active.fill(claim.jobs, asked_at, is_prefetch=demand.is_prefetch, is_all_wanted=is_all_wanted)
        if claim.jobs:
            self._store.database.expect_more()
            await asyncio.sleep(0)  # The jobs start before anything else is done.

    def _survey_soon(self) -> None:
        self._survey_at = min(self._survey_at, self._surveyed_at + _BUSY_SURVEY_INTERVAL)

    async def _survey(self) -> None:
        self._surveyed_at = monotonic()
        self._survey_at = self._surveyed_at + self._poll_interval
        outlook = await self._store.database.read(claims.survey, self._claimant)
        now = monotonic()
        if outlook.route is not Route.DIRECT:
            self._claim_at = min(self._claim_at, 0.0 if self._route is Route.DIRECT else now + self._poll_interval)
        if outlook.has_work:
            self._claim_at = min(self._claim_at, now + _CONTENDED_PAUSE)
        self._route, self._has_work = outlook.route, outlook.has_work
        self._promote_at = math.inf if outlook.next_due_in is None else now + outlook.next_due_in / SECOND
        if self.active.runner.attempts or now < self._grace_until:
            await self._check()

    async def _check(self) -> None:
        await self.active.check(self._claimant.id, in_doubt=monotonic() < self._grace_until)

    def _unsaved(self) -> list[Attempt]:
        return [each for each in self.active.runner.attempts if each.is_unsaved]
