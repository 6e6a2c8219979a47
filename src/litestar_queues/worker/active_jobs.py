"""The jobs that a worker holds, from their claim until their outcomes are stored.

A job is prefetched (claimed, and waiting for a slot), late (its permit ran out, so it waits for a look at the store),
running, or ended with an outcome that the completer has yet to store. Everything here runs on the worker's loop.

While jobs are very quick, the round trip to the store is what limits a worker. So it then prefetches as many as it
gets through in a moment, and releases any that it has not started when their permit runs out.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from litestar_queues.jobs.rows import JobRow
from litestar_queues.service import QueueService
from litestar_queues.store.claiming.prefetching import MOST_PREFETCHED, START_WINDOW, StartPermit, could_be_prefetched
from litestar_queues.store.jobs import running_jobs
from litestar_queues.store.jobs.transitions import Outcome, OutcomeBatch, OutcomeKind
from litestar_queues.store.processes.recovery import is_quarantined
from litestar_queues.times import micros
from litestar_queues.worker import watch
from litestar_queues.worker.completer import Completer
from litestar_queues.worker.execution.runner import Runner

if TYPE_CHECKING:
    from litestar import Litestar

_PREFETCHED_SECONDS = 0.025


class _Batch(NamedTuple):
    jobs: deque[JobRow]
    permit: StartPermit


class ActiveJobs:
    """``on_change`` is called when there is something to store or to check, or room for more."""

    def __init__(
        self,
        service: QueueService,
        app: "Litestar | None",
        concurrency: int,
        on_change: Callable[[], None],
        on_stored: Callable[[OutcomeBatch], None],
    ) -> None:
        self.runner = Runner(service, app, self._on_outcome, on_change, on_late=self._on_late)
        self.completer = Completer(service.store, on_stored)
        self.late: list[JobRow] = []
        self._store = service.store
        self._batches: deque[_Batch] = deque()
        self._concurrency = concurrency
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._is_refilling = self._may_prefetch = False
        self._claimed_at = self._worked_for = 0.0
        self._finished_since_claim = self._next_batch = 0
        self._quarantined: JobRow | None = None

    @property
    def prefetched(self) -> int:
        return sum(len(batch.jobs) for batch in self._batches)

    @property
    def free(self) -> int:
        return 0 if self._batches or self.late else self._concurrency - len(self.runner.attempts)

    @property
    def wanted(self) -> int:
        """How many jobs to claim now."""
        if self.late or self.completer.is_behind:
            return 0
        if self._batches:  # At full pace, the next batch is claimed while this one runs.
            return self._next_batch if self.prefetched <= self._next_batch else 0
        free = self.free
        return max(free, self._fit_in_a_moment()) if 0 < free <= self._finished_since_claim else free

    def _fit_in_a_moment(self) -> int:
        finished = self._finished_since_claim if self._may_prefetch else 0
        return finished and min(MOST_PREFETCHED, 8 * finished, int(finished * _PREFETCHED_SECONDS / self._worked_for))

    @property
    def is_idle(self) -> bool:
        return not (self.completer.size or self.runner.attempts or self._batches or self.late)

    def fill(self, claimed: list[JobRow], asked_at: float, *, is_prefetch: bool, is_all_wanted: bool) -> None:
        at_full_pace = is_all_wanted and min(len(claimed), self._fit_in_a_moment()) >= MOST_PREFETCHED // 2
        self._next_batch = len(claimed) if at_full_pace else 0
        self._may_prefetch = is_all_wanted and (is_prefetch or all(map(could_be_prefetched, claimed)))
        if not is_prefetch and any(map(is_quarantined, claimed)):
            claimed = self._quarantine(claimed)
        if not claimed:
            return
        if monotonic() > asked_at + START_WINDOW / 2:  # The store is far away or slow.
            self.late += claimed
        else:
            self._add(claimed, StartPermit(asked_at, claimed[0].started_at or 0), is_prefetch=is_prefetch)

    def forget_pace(self) -> None:
        """Claim only for free slots, until jobs prove quick again."""
        self._finished_since_claim = self._next_batch = 0

    async def check(self, worker_id: str, *, in_doubt: bool) -> None:
        """Stop attempts whose jobs were cancelled or taken away, and start or release the late jobs.

        ``in_doubt`` means that a claim's answer may have been lost, so that there may be unknown jobs to release.
        """
        database, asked_at = self._store.database, monotonic()
        late, known = self.late.copy(), self._held() if in_doubt else set()
        stored = await database.read(running_jobs.held_by, worker_id)
        watch.stop_unwanted(self.runner, self.runner.attempts, stored)
        del self.late[: len(late)]
        allowed, now = [], 0
        for job in late:
            held = stored.get((job.id, job.fence))
            if held is None or held.is_cancelled or held.is_paused or (job.expires_at and job.expires_at <= held.now):
                self.release(job)
            else:
                allowed.append(job)
                now = held.now
        if allowed:
            self._add(allowed, StartPermit(asked_at, now, from_first_use=True), is_prefetch=True)
        if in_doubt and (unknown := stored.keys() - known):
            for job in await database.write_each(running_jobs.get_held, unknown):
                self.release(job)

    def release(self, job: JobRow, delay: int = 0) -> None:
        """Give back a job that has not started."""
        self._end(Outcome(job, OutcomeKind.RELEASED, delay=delay))
        self._on_change()

    def release_unstarted(self) -> None:
        while self.late:
            self.release(self.late.pop())
        while self._batches:
            for job in self._batches.pop().jobs:
                self.release(job)

    def _held(self) -> set[tuple[int, int]]:
        jobs = [*self.late, *(job for batch in self._batches for job in batch.jobs)]
        jobs += [each.job for each in self.runner.attempts]
        return {(job.id, job.fence) for job in jobs} | self.completer.held()

    def _quarantine(self, claimed: list[JobRow]) -> list[JobRow]:
        """Take on one quarantined job, put off those that would blur the blame for a kill, and return the rest."""
        newcomer = None if self._quarantined else next(filter(is_quarantined, claimed))
        rest = []
        for job in claimed:
            if job is newcomer:
                self._quarantined = job
                self.late.append(job)  # It may kill the worker at once, so the releases must be stored first.
            elif is_quarantined(job) or (newcomer and job.lost_count):
                self.release(job, micros(self._store.lease))
            else:
                rest.append(job)
        return rest

    def _add(self, jobs: list[JobRow], permit: StartPermit, *, is_prefetch: bool) -> None:
        self._claimed_at, self._finished_since_claim = monotonic(), 0
        self._batches.append(batch := _Batch(deque(jobs), permit))
        self._refill()
        if is_prefetch:
            self._loop.call_later(START_WINDOW, self._close_batch, batch)

    def _close_batch(self, batch: _Batch) -> None:
        """Release what has not started, and have the store told of the starts of jobs that still run."""
        if batch.jobs and any(each is batch for each in self._batches):
            self._batches = deque(each for each in self._batches if each is not batch)
            self.forget_pace()
            for job in batch.jobs:
                self.release(job)
        for attempt in self.runner.attempts:
            if attempt.permit is batch.permit:
                attempt.is_start_saved = False
                self._on_change()

    def _on_late(self, job: JobRow) -> None:
        self.forget_pace()
        self.late.append(job)
        while self._batches:
            for prefetched in self._batches.pop().jobs:
                self.release(prefetched)
        self._on_change()

    def _end(self, outcome: Outcome) -> None:
        self.completer.add(outcome)
        if outcome.job is self._quarantined:
            self._quarantined = None

    def _on_outcome(self, outcome: Outcome) -> None:
        self._end(outcome)
        self._finished_since_claim += 1
        self._worked_for = monotonic() - self._claimed_at
        if not self._batches:
            self._on_change()
        elif not self._is_refilling:
            self._is_refilling = True
            self._loop.call_soon(self._refill)

    def _refill(self) -> None:
        self._is_refilling = False
        while self._batches and (room := self._concurrency - len(self.runner.attempts)) > 0:
            jobs, permit = self._batches[0]
            self.runner.start([jobs.popleft() for _ in range(min(room, len(jobs)))], permit)
            if not jobs:
                self._batches.popleft()
