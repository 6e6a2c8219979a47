"""The jobs that a worker holds, from their claim until their outcomes are stored.

While jobs are very quick, the round trip to the store is what limits a worker. So it then claims ahead of its free
slots, as many as it gets through in a moment, and hands back any that it has not started soon after.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from litestar_queues.records import JobRow
from litestar_queues.service import QueueService
from litestar_queues.store.endings import Outcome, Verdict
from litestar_queues.store.upkeep import is_suspect
from litestar_queues.worker.completer import Outcomes
from litestar_queues.worker.runner import Runner

if TYPE_CHECKING:
    from litestar import Litestar

_MOST_AHEAD = 1000
_AHEAD_SECONDS = 0.025
_HAND_BACK_AFTER = 0.1


class Slots:
    """``on_change`` is called when there is something to store, or room for more."""

    def __init__(
        self, service: QueueService, app: "Litestar | None", concurrency: int, on_change: Callable[[], None]
    ) -> None:
        self.runner = Runner(service, app, self._on_outcome, on_change)
        self.outcomes = Outcomes(on_change)
        self.unstarted: deque[JobRow] = deque()
        self._concurrency = concurrency
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._is_refilling = False
        self._hand_back_timer: asyncio.TimerHandle | None = None
        self._claimed_at = self._worked_for = 0.0
        self._finished_since_claim = self._next_batch = 0
        self._suspect: JobRow | None = None
        self._suspect_waits_until: float | None = None
        self._suspect_patience = service.store.lease

    @property
    def free(self) -> int:
        return 0 if self.unstarted or self._suspect else self._concurrency - len(self.runner.attempts)

    @property
    def wanted(self) -> int:
        """How many jobs to claim now."""
        if self.unstarted:  # At full pace, the next batch is claimed while this one runs.
            return self._next_batch if len(self.unstarted) <= self._next_batch and not self._suspect else 0
        free = self.free
        return max(free, self._fit_in_a_moment()) if 0 < free <= self._finished_since_claim else free

    def _fit_in_a_moment(self) -> int:
        finished = self._finished_since_claim
        return finished and min(_MOST_AHEAD, 8 * finished, int(finished * _AHEAD_SECONDS / self._worked_for))

    @property
    def is_idle(self) -> bool:
        return self.outcomes.are_stored and not (self.runner.attempts or self.unstarted or self._suspect)

    def fill(self, claimed: list[JobRow], *, is_all_wanted: bool) -> None:
        at_full_pace = is_all_wanted and min(len(claimed), self._fit_in_a_moment()) >= _MOST_AHEAD // 2
        self._next_batch = len(claimed) if at_full_pace else 0
        if not claimed:
            return
        self._claimed_at, self._finished_since_claim = perf_counter(), 0
        for job in claimed:
            if not (job.lost_count and is_suspect(job)):
                self.unstarted.append(job)
            elif self._suspect:
                self.hand_back(job)
            else:
                self._suspect, self._suspect_waits_until = job, self._loop.time() + self._suspect_patience
                self._loop.call_at(self._suspect_waits_until + 0.01, self._on_change)
        self._refill()
        if self._hand_back_timer:
            self._hand_back_timer.cancel()
        if self.unstarted:
            self._hand_back_timer = self._loop.call_later(_HAND_BACK_AFTER, self._hand_back_unstarted)

    def forget_pace(self) -> None:
        """Claim only for free slots, until jobs prove quick again."""
        self._finished_since_claim = self._next_batch = 0

    def start_suspect(self) -> None:
        """Start a job that may kill this worker, once nothing else would be lost with it or it has waited a lease."""
        if self._suspect is None or self._suspect_waits_until is None or self.unstarted or not self.outcomes.are_stored:
            return
        if not self.runner.attempts or self._loop.time() >= self._suspect_waits_until:
            self._suspect_waits_until = None
            self.runner.start([self._suspect])

    def held(self) -> set[tuple[int, int]]:
        """Return the id and fence of each job that this worker answers for."""
        jobs = [*self.unstarted, *(each.job for each in self.runner.attempts)]
        jobs += [self._suspect] if self._suspect else []
        return {(job.id, job.fence) for job in jobs} | self.outcomes.held()

    def hand_back(self, job: JobRow) -> None:
        self.outcomes.unsent.add(Outcome(job, Verdict.HAND_BACK))

    def hand_back_all_unstarted(self) -> None:
        if self._suspect and self._suspect_waits_until is not None:
            self.hand_back(self._suspect)
            self._suspect = None
        self._hand_back_unstarted()

    def _hand_back_unstarted(self) -> None:
        self.forget_pace()
        while self.unstarted:
            self.hand_back(self.unstarted.popleft())
            self._on_change()

    def _on_outcome(self, outcome: Outcome) -> None:
        self.outcomes.unsent.add(outcome)
        self._finished_since_claim += 1
        self._worked_for = perf_counter() - self._claimed_at
        if outcome.job is self._suspect:
            self._suspect = None
        if not self.unstarted:
            self._on_change()
        elif not self._is_refilling:
            self._is_refilling = True
            self._loop.call_soon(self._refill)

    def _refill(self) -> None:
        self._is_refilling = False
        room = min(len(self.unstarted), self._concurrency - len(self.runner.attempts))
        if room > 0:
            self.runner.start([self.unstarted.popleft() for _ in range(room)])
        if self._hand_back_timer and not self.unstarted:
            self._hand_back_timer.cancel()
            self._hand_back_timer = None
