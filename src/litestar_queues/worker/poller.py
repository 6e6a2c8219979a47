"""A worker's traffic with the store: outcomes out and jobs in, in one exchange, and a look around now and then."""

import asyncio
import logging
import math
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from litestar_queues import values
from litestar_queues.errors import StoreError
from litestar_queues.service import QueueService
from litestar_queues.store import claims, holdings
from litestar_queues.store.claimant import Claim, Claimant, Demand, Route
from litestar_queues.store.database import Access, Connection
from litestar_queues.store.endings import Endings, store_endings
from litestar_queues.store.processes import Member, WorkerProfile
from litestar_queues.values import SECOND
from litestar_queues.worker import watch
from litestar_queues.worker.active_jobs import Slots
from litestar_queues.worker.attempt import Attempt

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


class Pump:
    def __init__(self, service: QueueService, app: "Litestar | None", worker_id: str, profile: WorkerProfile) -> None:
        self._signal = asyncio.Event()
        self.slots = Slots(service, app, profile.concurrency, self._signal.set)
        self._service = service
        self._store = service.store
        self._profile = profile
        self._claimant = Claimant(worker_id, {}, profile.queues, values.micros(self._store.lease))
        self._tasks: object = None
        self._poll_interval = values.seconds(service.config.worker.poll_interval, "poll_interval")
        self._is_claiming = True
        self._route = Route.DIRECT
        self._has_work = self._has_backlog = False
        self._claim_at = self._survey_at = self._progress_at = 0.0
        self._surveyed_at = self._doubt_until = 0.0
        self._promote_at = 0.0

    async def announce(self) -> None:
        """Tell the store who this worker is and which tasks it knows, which grow if more are imported."""
        tasks = self._service.tasks.by_name
        profile = msgspec.structs.replace(self._profile, tasks=list(tasks))
        await self._store.presence.announce(Member(self._claimant.id, profile))
        self._claimant = replace(self._claimant, tasks={name: task.limits for name, task in tasks.items()})
        self._tasks = tasks

    def wake(self) -> None:
        self._claim_at = 0.0
        if self.slots.runner.attempts:  # The news may be a cancellation.
            self._survey_soon()
        self._signal.set()

    def stop_claiming(self) -> None:
        self._is_claiming = False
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
                self._doubt_until = monotonic() + _DOUBT_SECONDS
                self._claim_at, self._survey_at, self._has_backlog = 0.0, 0.0, False
                self.slots.forget_pace()  # The claim may have failed because it was too large.
                await asyncio.sleep(pause := min(2 * pause or 0.05, _LONGEST_ERROR_PAUSE))
                continue
            if pause:
                logger.info("The store answers again.")
                pause = 0.0
            wait = self._next_step_at() - monotonic()
            if self.slots.is_idle and (not self._is_claiming or (burst and wait > 0 and not self._has_work)):
                return
            if wait > 0:
                timer = asyncio.get_running_loop().call_later(wait, self._signal.set)
                await self._signal.wait()
                timer.cancel()

    def _next_step_at(self) -> float:
        outcomes = self.slots.outcomes
        if outcomes.unsent.size and not (self.slots.unstarted or outcomes.is_sending):
            return 0.0
        claim_at = min(self._claim_at, self._promote_at) if self._is_claiming and self.slots.wanted else math.inf
        return min(claim_at, self._survey_at, self._progress_at if self._unsaved_progress() else math.inf)

    async def _step(self) -> None:
        if not self._is_claiming:
            self.slots.hand_back_all_unstarted()
        elif self._tasks is not self._service.tasks.by_name:
            await self.announce()
        if self.slots.wanted or not self.slots.unstarted:
            await self._exchange()
        self.slots.start_suspect()
        if monotonic() >= self._survey_at:
            await self._survey()
        if monotonic() >= self._progress_at and (reporting := self._unsaved_progress()):
            await self._save_progress(reporting)

    def _demand(self, endings: Endings) -> Demand | None:
        now = monotonic()
        # An ending can free a limit's slot, or leave a retry or an occurrence that is due at once.
        may_have_freed = endings.others or (endings.size and self._route is not Route.DIRECT)
        is_worthwhile = may_have_freed or now >= min(self._claim_at, self._promote_at)
        if not (is_worthwhile and self._is_claiming and self.slots.wanted):
            return None
        return Demand(self.slots.wanted, self.slots.free, self._route, promote=now >= self._promote_at)

    async def _exchange(self) -> None:
        outcomes = self.slots.outcomes
        demand = self._demand(outcomes.unsent)
        if demand is None:
            if outcomes.unsent.size:
                await outcomes.send(self._trade)
            return
        self._claim_at = math.inf
        if demand.most == demand.free_slots or not self._has_backlog:
            await self._take(await outcomes.send(partial(self._trade, demand=demand)), demand)
            return
        # While quick jobs pour in, outcomes go in large batches beside the claims, and the database does both at once.
        if outcomes.fill_a_batch:
            await outcomes.send_aside(self._trade)
        await self._take(await self._trade(Endings([], []), demand), demand)

    async def _trade(self, endings: Endings, demand: Demand | None = None) -> Claim:
        async def trade(db: Connection) -> Claim:
            await store_endings(db, endings)
            return await claims.claim(db, self._claimant, demand) if demand else Claim()

        is_atomic = endings.others or (demand and demand.route is not Route.DIRECT)
        claim = await self._store.database.run(trade, Access.TRANSACTION if is_atomic else Access.STATEMENTS)
        if endings.size:
            self._store.waiters.nudge()
        if endings.others:  # A retry or an occurrence may be due before anything else is.
            self._survey_at = 0.0
        return claim

    async def _take(self, claim: Claim, demand: Demand) -> None:
        now = monotonic()
        self.slots.outcomes.unsent.others.extend(claim.refused)
        self._has_backlog = claim.more
        if demand.promote:
            self._promote_at, self._surveyed_at = math.inf, now
        if claim.more:
            self._claim_at = 0.0
            self._survey_soon()
        else:
            frees_in = math.inf if claim.rate_frees_in is None else claim.rate_frees_in / SECOND
            self._claim_at, self._survey_at = min(self._claim_at, now + frees_in), 0.0
        if not self._is_claiming:
            for job in claim.jobs:
                self.slots.hand_back(job)
            return
        self.slots.fill(claim.jobs, is_all_wanted=len(claim.jobs) == demand.most)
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
        if self.slots.runner.attempts or now < self._doubt_until:
            await self._compare_holdings()

    async def _compare_holdings(self) -> None:
        """Stop attempts whose jobs were cancelled or taken away, and hand back jobs whose claim never arrived."""
        database, runner = self._store.database, self.slots.runner
        stored = await database.read(holdings.held_by, self._claimant.id)
        watch.stop_unwanted(runner, runner.attempts, stored)
        if monotonic() < self._doubt_until and (unknown := stored.keys() - self.slots.held()):
            for job in await database.read(holdings.get_held, unknown):
                self.slots.hand_back(job)

    def _unsaved_progress(self) -> list[Attempt]:
        return [each for each in self.slots.runner.attempts if each.progress != each.saved_progress]

    async def _save_progress(self, reporting: list[Attempt]) -> None:
        self._progress_at = monotonic() + _PROGRESS_INTERVAL
        await watch.save_progress(self._store.database, reporting)
