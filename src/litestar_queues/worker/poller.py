"""The worker's main loop: store finished jobs' outcomes, claim more, and poll when no wake-up comes."""

import asyncio
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from litestar_queues.errors import StoreError
from litestar_queues.jobs.outcomes import OutcomeBatch
from litestar_queues.service import QueueService
from litestar_queues.store.claiming import claims, handover, lines, queue_head
from litestar_queues.store.claiming.bookmarks import Bookmarks
from litestar_queues.store.claiming.requests import Claim, ClaimRequest, WorkerSpec
from litestar_queues.store.db.database import Access, Connection
from litestar_queues.store.jobs.transitions import store_outcomes
from litestar_queues.store.processes.registry import ProcessRecord, WorkerProfile
from litestar_queues.times import SECOND
from litestar_queues.worker.active_jobs import ActiveJobs
from litestar_queues.worker.lending import Lending

if TYPE_CHECKING:
    from litestar import Litestar

logger = logging.getLogger(__name__)

_BUSY_PEEK_INTERVAL = 0.1
# Peeks at a bloated head take one part in this many of the worker's time.
_BLOATED_PEEK_SPACING = 10
# Jobs that show but cannot be taken are being claimed by another worker.
_CONTENDED_PAUSE = 0.02
# A claim that skips the promotion reads all the jobs that are due. After the first, only large ones are worth that.
_FEWEST_UNPROMOTED = 100
_LONGEST_ERROR_PAUSE = 1.0
# A claim whose answer was lost may commit well after we gave up on it.
_IN_DOUBT_FOR = 60.0


class Poller:
    """Each turn does what has fallen due of three things: a claim, a peek at the queue, and tending the held jobs."""

    def __init__(
        self,
        service: QueueService,
        app: "Litestar | None",
        worker_id: str,
        profile: WorkerProfile,
        caps: Mapping[str, int],
    ) -> None:
        self._changed = asyncio.Event()
        self.notice = self._changed.set
        self.active = ActiveJobs(
            service, app, worker_id, profile.queues, profile.concurrency, self.notice, self._on_stored
        )
        self._store = service.store
        self._profile = profile
        self._caps = caps
        self._turns: dict[int, str] = {}
        self._lending = Lending(service.store, self.active, always=bool(caps))
        self._promoted_at = 0.0
        self._poll_interval = service.config.worker.poll_interval
        self._head = queue_head.QueueHead()
        self._bookmarks = Bookmarks()
        self._last_peek_took = 0
        self._is_claiming, self._is_warm, self._has_seen_scheduled = True, False, False
        self._is_registered = self._has_backlog = self._has_skipped_promotion = self._is_burst = False
        self._claim_at = self._promote_at = self._peek_at = self._peeked_at = self._in_doubt_until = 0.0
        self._claimed_with: OutcomeBatch | None = None

    async def register(self) -> None:
        """Tell the store who this worker is and which tasks it knows, if that is news."""
        if self.active.follow_tasks() or not self._is_registered:
            self._is_registered, worker = False, self.active.worker
            profile = msgspec.structs.replace(self._profile, tasks=list(worker.tasks))
            await self._store.heartbeat.register(ProcessRecord(worker.id, profile, claims=True))
            self._is_registered = True

    def wake(self) -> None:
        self._claim_at = 0.0
        self._lending.look_soon()
        if self.active.runner.attempts:  # The news may be a cancellation.
            self._peek_soon()
        self.notice()

    def stop_claiming(self) -> None:
        self._is_claiming = False
        self.active.release_unstarted()
        self.notice()

    def close(self) -> None:
        self.active.completer.close()
        self._store.heartbeat.problems.pop(self, None)

    async def run(self, *, burst: bool) -> None:
        """Work until stopped, or in a burst until nothing is due, and all outcomes are stored. Errors are outlasted."""
        pause, self._is_burst = 0.0, burst
        while True:
            self._changed.clear()
            try:
                await self._turn()
            except Exception as error:
                if not pause:
                    logger.error("The worker will keep trying. %s", error, exc_info=not isinstance(error, StoreError))
                self._store.heartbeat.problems[self] = f"It cannot claim jobs. {error}"
                self._in_doubt_until = monotonic() + _IN_DOUBT_FOR
                self._claim_at, self._peek_at, self._has_backlog = 0.0, 0.0, False
                self._bookmarks = Bookmarks()  # They may have passed jobs whose claim was rolled back.
                self.active.pace.forget()  # The claim may have failed because it was too large.
                await asyncio.sleep(pause := min(2 * pause or 0.05, _LONGEST_ERROR_PAUSE))
                continue
            if pause:
                logger.info("The store answers again.")
                self._store.heartbeat.problems.pop(self, None)
                pause = 0.0
            claim_at = min(self._claim_at, self._promote_at) if self._wanted else math.inf
            lend_at = self._lending.look_at if self._may_claim else math.inf
            wait = min(claim_at, lend_at, self._peek_at, self.active.tend_at) - monotonic()
            has_run_dry = wait > 0 and self._may_claim and not self._head.served
            if self.active.is_idle and (not self._is_claiming or (burst and has_run_dry)):
                return
            if wait > 0:
                timer = asyncio.get_running_loop().call_later(wait, self.notice)
                await self._changed.wait()
                timer.cancel()

    @property
    def _may_claim(self) -> bool:
        return self._is_claiming and self._store.heartbeat.may_claim(self.active.worker.id)

    @property
    def _wanted(self) -> int:
        wanted = self.active.wanted if self._may_claim else 0
        return min(wanted, self.active.free, sum(self._room().values())) if self._caps else wanted

    def _room(self) -> dict[str, int]:
        """How many more jobs of each capped queue may start. Those that are full are left out."""
        held = self.active.by_queue()
        return {queue: cap - held[queue] for queue, cap in self._caps.items() if cap > held[queue]}

    @property
    def _worker(self) -> WorkerSpec:
        return replace(self.active.worker, queues=list(self._room())) if self._caps else self.active.worker

    async def _turn(self) -> None:
        if self._is_claiming:
            await self.register()
        else:
            self.active.release_unstarted()
        has_claimed = await self._claim()
        if monotonic() >= self._lending.look_at and self._may_claim:
            await self._lending.lend(lambda: self._is_claiming)
        if has_peeked := monotonic() >= self._peek_at:
            await self._peek()
        await self.active.tend(send=not has_claimed, check=has_peeked, in_doubt=monotonic() < self._in_doubt_until)

    async def _claim(self) -> bool:
        completer, wanted, asked_at = self.active.completer, self._wanted, monotonic()
        promote = asked_at >= self._promote_at
        is_due = promote or asked_at >= self._claim_at or bool(self._caps and completer.unsent.size)
        # An ending can free a place in a limit, or leave a retry or an occurrence that is due at once.
        if not (wanted and (is_due or completer.unsent.others)):
            return False
        claim_at, self._claim_at = self._claim_at, math.inf
        by_lane, is_crowded = self._head.is_obstructed or bool(self._caps), self._has_backlog or self._head.seen > 0
        if not (is_crowded or by_lane):
            self._turns.clear()  # With no backlog, a claim need not look whose turn it is.
        request = ClaimRequest(
            wanted,
            self.active.free,
            self._turns,
            by_lane,
            promote,
            self._room() if self._caps else None,
            # What a plain claim has left behind may be a job that waits for the holder of its key.
            is_atomic=by_lane or self.active.worker.has_limits or (is_crowded and not self._has_backlog),
            after_id=None if promote or self._has_backlog or not self._head.is_bloated else self._head.last_id,
        )
        request = self.active.places.allow(request, self.active.worker)
        if promote and self._promoted_at and not (by_lane or request.sharing):
            goes_on = self._has_skipped_promotion and wanted >= _FEWEST_UNPROMOTED
            request = request._replace(may_skip_promotion=goes_on or not is_crowded)
        # A handover keeps the slot, so whatever else is due must have another.
        may_hand_over = not is_due or self.active.free > 1
        if hands_over := may_hand_over and handover.can_hand_over(self.active.worker, completer.unsent):
            self._claim_at = claim_at
            claim = await completer.send(partial(self._hand_over, request))
        elif request.is_prefetch and self._has_backlog:
            # The completer sends the outcomes beside this claim, and the database does both at once.
            claim = await self._complete_and_claim(request, OutcomeBatch([], []))
        else:
            claim = await completer.send(partial(self._complete_and_claim, request))
        self.active.pace.note_claim(claim, request)
        may_start = self._is_claiming and self.active.released_at <= asked_at
        self.active.add(claim, asked_at, is_prefetch=request.is_prefetch, may_start=may_start)
        if claim.jobs:
            self._store.database.expect_more()
            if not (hands_over and is_due):  # Or a quick job would be handed over again, ahead of the due claim.
                await asyncio.sleep(0)  # The jobs start before anything else is done.
        return True

    async def _hand_over(self, request: ClaimRequest, batch: OutcomeBatch) -> Claim:
        self._claimed_with = batch
        claim = await self._store.database.write_each(handover.hand_over, self.active.worker, batch.others[0])
        if claim is None:
            self._claim_at = math.inf
        return claim or await self._complete_and_claim(request, batch)

    async def _complete_and_claim(self, request: ClaimRequest, batch: OutcomeBatch) -> Claim:
        database, worker, self._claimed_with = self._store.database, self.active.worker, batch
        if request.room:
            worker = replace(worker, queues=list(request.room))
        if request.promote:
            await database.write_each(lines.promote_rated)
        self._bookmarks.go_back_to(each.job for each in batch.others)
        # A promoted job may lie anywhere. With a backlog, it can wait for the next sweep.
        bookmarks = (
            self._bookmarks if self._bookmarks.is_in_use and (self._has_backlog or not request.promote) else None
        )
        if any(each.job.limit_key or each.job.partition_key for each in batch.others):
            # Both take the locks of limits, each in its own order, so in one transaction they could deadlock.
            await self.active.completer.write(batch)
            batch = OutcomeBatch([], [])

        async def complete_and_claim(db: Connection) -> Claim:
            await store_outcomes(db, batch)
            return await claims.claim_next(db, worker, request, bookmarks)

        request = request._replace(is_atomic=True) if batch.others else request
        claim = await database.run(complete_and_claim, Access.TRANSACTION if request.is_atomic else Access.STATEMENTS)
        self._has_backlog, self._has_skipped_promotion = claim.more, claim.has_skipped_promotion
        if claim.more and not bookmarks:
            self._bookmarks.go_back_to(claim.jobs)
        if claim.has_skipped_promotion and (claim.more or request.is_prefetch):
            self._peeked_at = monotonic()  # It may have left jobs that are due, so the next claim sees to those.
        elif request.promote:
            self._promote_at = math.inf
            self._peeked_at = self._promoted_at = monotonic()
        if claim.more or request.is_prefetch:  # A prefetch leaves out the jobs that need a free slot.
            self._claim_at = 0.0
            self._peek_soon()
        else:
            self._peek_soon(0)
        return claim

    def _on_stored(self, batch: OutcomeBatch) -> None:
        if (batch.others or self._caps) and batch is not self._claimed_with:
            self._claim_at = 0.0
            self._bookmarks.go_back_to(each.job for each in batch.others)
        self._lending.look_soon()
        if any(not each.is_plain_success or each.job.is_occurrence for each in batch.others):
            # A retry or an occurrence may be due before anything else is.
            self._peek_at = min(self._peek_at, self._peeked_at + _BUSY_PEEK_INTERVAL) if self._has_backlog else 0.0
        self.notice()

    def _peek_soon(self, interval: float = _BUSY_PEEK_INTERVAL) -> None:
        if self._head.is_bloated and not self._is_burst:
            interval = max(interval, self._head.took / SECOND * _BLOATED_PEEK_SPACING)
        self._peek_at = min(self._peek_at, self._peeked_at + interval)

    async def _read_head(self, db: Connection) -> queue_head.QueueHead:
        bookmarks, worker = self._bookmarks, self._worker
        is_due = monotonic() >= bookmarks.sweep_at
        if not bookmarks.is_in_use:
            head = await queue_head.peek(db, worker)
            if head.is_slow and is_due and not self._caps:
                await bookmarks.sweep(db, worker)
            if not bookmarks.is_in_use:
                return head
        elif is_due or (self._is_burst and not self._has_backlog):  # A burst must not end with a job left behind.
            await bookmarks.sweep(db, worker)
        else:
            self._peek_at = min(self._peek_at, bookmarks.sweep_at)
        return await (
            queue_head.peek_by_bookmarks(db, worker, bookmarks) if bookmarks.is_in_use else queue_head.peek(db, worker)
        )

    async def _peek(self) -> None:
        self._peeked_at = monotonic()
        self._peek_at = self._peeked_at + self._poll_interval
        head, now = await self._store.database.read(self._read_head), monotonic()
        self.active.places.note_peek(head.next_job_in)
        if head.is_obstructed:  # Whatever lies behind the obstacle does not show.
            self._claim_at = min(self._claim_at, now + self._poll_interval if self._head.is_obstructed else 0.0)
        if head.served:
            self._claim_at = min(self._claim_at, now + _CONTENDED_PAUSE)
        # One slow peek may be chance.
        self._head, self._last_peek_took = head._replace(took=min(head.took, self._last_peek_took)), head.took
        if self._promoted_at:  # The first claim always promotes.
            self._promote_at = math.inf if head.next_due_in is None else now + head.next_due_in / SECOND
        if self._promote_at < self._promoted_at - _CONTENDED_PAUSE:
            # The last promotion passed that job over, so an open transaction may hold it.
            self._promote_at = self._promoted_at + _CONTENDED_PAUSE
        if not (head.served or self._is_burst):
            await self._warm_up(head)

    async def _warm_up(self, head: queue_head.QueueHead) -> None:
        """Use the first moment with no job to claim."""
        if not self._is_warm:
            self._is_warm = True
            await self._store.database.read(claims.warm_up, self._worker)
        if head.next_job_in is not None and not (self._has_seen_scheduled or head.seen):
            self._has_seen_scheduled = True
            await self._store.database.write_each(claims.warm_up_for_scheduled, self._worker)
