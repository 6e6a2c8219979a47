"""The one owner of held jobs, for workers, cloud callbacks and ``QueueTester``."""

import asyncio
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from litestar_queues.jobs.options import DEFAULT_TIMEOUT
from litestar_queues.jobs.outcomes import Outcome, OutcomeBatch, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.observability.logs import log_job
from litestar_queues.service import QueueService
from litestar_queues.store.claiming import lines, running_jobs
from litestar_queues.store.claiming.prefetching import START_WINDOW, Held, StartPermit, may_start_late
from litestar_queues.store.claiming.requests import Claim, Placer, WorkerSpec
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.processes.recovery import is_quarantined
from litestar_queues.times import micros
from litestar_queues.worker.completer import Completer, json_in_ascii
from litestar_queues.worker.execution.runner import Runner
from litestar_queues.worker.pace import Pace
from litestar_queues.worker.places import SharedPlaces
from litestar_queues.worker.workflows.slots import LentSlots

if TYPE_CHECKING:
    from litestar import Litestar

logger = logging.getLogger(__name__)

_PROGRESS_INTERVAL = 0.25


class _Batch(NamedTuple):
    jobs: deque[JobRow]
    permit: StartPermit


class ActiveJobs:
    """Holds jobs from their claim until their outcomes are stored. A job is in one of four states:

    - *prefetched*: it waits for a slot or for a place in its cap, and is released if its permit runs out first;
    - *late*: it has a slot but no permit, and waits for ``tend`` to ask the store whether it may still start;
    - *running*: the runner has its attempt;
    - *ended*: the completer has its outcome.

    All of it runs on the service's loop. Whoever claims calls ``add``, and then ``tend`` each time ``on_change`` says
    that there is something to store or to check, or room for more.
    """

    def __init__(
        self,
        service: QueueService,
        app: "Litestar | None",
        worker_id: str,
        queues: Sequence[str] | None,
        concurrency: int,
        on_change: Callable[[], None],
        on_stored: Callable[[OutcomeBatch], None] | None = None,
        default_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.worker = WorkerSpec(worker_id, {}, queues, micros(service.store.lease))
        self.runner = Runner(service, app, self._on_outcome, on_change, default_timeout, self._on_late)
        self._lent = LentSlots(lambda: self._room, self._refill_soon)
        self.runner.lent_slots = self._lent if concurrency > 1 else None  # With one slot, jobs follow each other.
        self.completer = Completer(service.store, self._note_stored)
        self.released_at = 0.0
        """When it last released or delayed jobs. Those of a claim that was under way then would overtake them."""
        self.pace = Pace()
        self.places = SharedPlaces()
        self.borrowed: dict[int, object] = {}
        """The ids of jobs that run in the slot of an attempt that waits for them, each with that attempt."""
        self._service = service
        self._database = service.store.database
        self._tasks: object = None
        self._concurrency = concurrency
        self._on_change = on_change
        self._on_stored = on_stored or (lambda _: on_change())
        self._being_released: set[tuple[int, int]] = set()
        self._loop = asyncio.get_running_loop()
        self._batches: deque[_Batch] = deque()
        self._late: list[JobRow] = []
        self._quarantined: JobRow | None = None
        self._checking = asyncio.Lock()
        self._is_refilling = False
        self._progress_at = 0.0

    def follow_tasks(self) -> bool:
        """Bring ``worker`` up to date with the service's tasks, which grow as more are imported. Say if they had."""
        tasks = self._service.tasks.by_name
        if tasks is self._tasks:
            return False
        placers = {
            name: Placer(task.selector, task.signature.decode)
            for name, task in tasks.items()
            if task.partition and task.selector
        }
        self.worker = replace(self.worker, tasks={name: task.limits for name, task in tasks.items()}, placers=placers)
        self._tasks = tasks
        return True

    @property
    def free(self) -> int:
        return 0 if self._batches or self._late else max(self._room, 0)

    @property
    def _room(self) -> int:
        return self._concurrency + len(self.borrowed) - len(self.runner.attempts)

    @property
    def wanted(self) -> int:
        """How many jobs to claim now. Released jobs come first, so a claim waits until they are back in the store."""
        if self._late or self._being_released or self.completer.is_behind:
            return 0
        prefetched = sum(len(batch.jobs) for batch in self._batches)
        return self.pace.wanted(self.free, prefetched and prefetched + sum(map(len, self.places.waiting.values())))

    @property
    def is_idle(self) -> bool:
        return not (self.completer.size or self.runner.attempts or self._batches or self._late or self.places.waiting)

    @property
    def tend_at(self) -> float:
        """When ``tend`` next has something to do."""
        if self._has_outcomes_to_send or self._late:
            return 0.0
        return self._progress_at if any(each.is_unsaved for each in self.runner.attempts) else math.inf

    @property
    def _has_outcomes_to_send(self) -> bool:
        """While prefetched jobs run, the completer gathers their outcomes and sends them by itself."""
        return bool(self.completer.unsent.size) and not (self._batches or self.completer.is_behind)

    def by_queue(self) -> Counter[str]:
        """Count the jobs that run or are about to."""
        return Counter(job.queue for job in self._to_run())

    def _to_run(self) -> Iterator[JobRow]:
        """The jobs that have not ended, but for those that wait for a place."""
        yield from self._late
        yield from (job for batch in self._batches for job in batch.jobs)
        yield from (each.job for each in self.runner.attempts)

    def borrow(self, claim: Claim, lender: object, asked_at: float, *, may_start: bool) -> None:
        """Take on a claim for the slot of an attempt that waits for it."""
        if claim.jobs:
            self._release_prefetched()  # The slot is for no other job.
        self.borrowed |= {job.id: lender for job in claim.jobs}
        self.add(claim, asked_at, may_start=may_start)

    def held(self) -> set[tuple[int, int]]:
        """Return the id and fence of each job."""
        jobs = [*self._to_run(), *(job for line in self.places.waiting.values() for job, _ in line)]
        return {(job.id, job.fence) for job in jobs} | self.completer.held()

    def add(
        self, claim: Claim, asked_at: float | None = None, *, is_prefetch: bool = False, may_start: bool = True
    ) -> None:
        """Take on a claim. With ``asked_at``, when it was sent, its jobs start only within the start window."""
        for outcome in claim.refused:
            self._end(outcome)
            self._on_change()
        jobs = claim.jobs
        self.places.note_claim(claim)
        if not may_start:
            return self._release(*jobs)
        if not is_prefetch and any(map(is_quarantined, jobs)):
            jobs = self._quarantine(jobs)
        if asked_at and monotonic() > asked_at + START_WINDOW / 2:  # The store is far away or slow.
            self._late += jobs
        elif jobs:
            permit = StartPermit(asked_at or monotonic(), jobs[0].started_at or 0, from_first_use=asked_at is None)
            self._start(jobs, permit, is_prefetch=is_prefetch)
        return None

    async def tend(self, *, send: bool = True, check: bool = False, in_doubt: bool = False) -> None:
        """Store outcomes and progress, and see to the late jobs.

        Args:
            send: ``False`` leaves the outcomes to go with the next claim.
            check: Also look for jobs that were cancelled or taken away.
            in_doubt: A claim's answer may have been lost, so also release the jobs that are ours but unknown.
        """
        if (send or self._late) and self._has_outcomes_to_send:
            await self.completer.send(self.completer.write)
        if self._late or (check and (self.runner.attempts or in_doubt)):
            async with self._checking:
                await self._check(in_doubt)
        if monotonic() >= self._progress_at and (unsaved := [each for each in self.runner.attempts if each.is_unsaved]):
            self._progress_at = monotonic() + _PROGRESS_INTERVAL
            reports = {each: each.progress for each in unsaved}
            rows = [(each.job.id, each.job.fence, json_in_ascii(text)) for each, text in reports.items()]
            rows.sort()  # Steps lock their jobs in this order. In another, the two could deadlock.
            await self._database.write_each(running_jobs.save_progress, rows=rows)
            # A prefetch leaves the next job of a partition to the ending, and these have not ended at once.
            if slow := {key for each in unsaved if not each.is_start_saved and (key := each.job.partition_key)}:
                await self._service.store.change(lambda db: lines.promote_first(db, slow))
            for attempt, text in reports.items():
                attempt.saved_progress, attempt.is_start_saved = text, True

    def release_unstarted(self) -> None:
        late, self._late = self._late, []
        self._release(*late)
        self._release_prefetched()

    async def _check(self, in_doubt: bool) -> None:
        database, asked_at = self._database, monotonic()
        attempts, late, known = list(self.runner.attempts), self._late.copy(), self.held() if in_doubt else set()
        ids = None if in_doubt else [job.id for job in (*late, *(each.job for each in attempts))]
        stored = await database.read(running_jobs.held_by, self.worker.id, ids)
        for attempt in self.runner.attempts.intersection(attempts):
            job = attempt.job
            if (held := stored.get((job.id, job.fence))) and held.is_cancelled:
                self.runner.stop(attempt, OutcomeKind.CANCELLED)
            elif held is None and not attempt.stop_reason:
                log_job(logger.warning, job, "was taken from this worker, which stops it.")
                self.runner.stop(attempt, OutcomeKind.LOST)
        if late and self._late[: len(late)] == late:  # Unless any was released meanwhile.
            del self._late[: len(late)]
            self._start_late(late, stored, asked_at)
        if in_doubt and (unknown := stored.keys() - known):
            found = await database.read(job_rows.get_states, [job_id for job_id, _ in unknown])
            self._release(*(job for job in found if (job.id, job.fence) in unknown))

    def _start_late(self, late: list[JobRow], stored: dict[tuple[int, int], Held], asked_at: float) -> None:
        allowed, now = [], 0
        for job in late:
            held = stored.get((job.id, job.fence))
            if held is None or not may_start_late(job, held):
                self._release(job)
            else:
                allowed.append(job)
                now = held.now
        if allowed:
            self._start(allowed, StartPermit(asked_at, now, from_first_use=True), is_prefetch=True)

    def _quarantine(self, claimed: list[JobRow]) -> list[JobRow]:
        """Take on one quarantined job, put off those that would blur the blame for a kill, and return the rest."""
        newcomer = None if self._quarantined else next(filter(is_quarantined, claimed))
        rest = []
        for job in claimed:
            if job is newcomer:
                self._quarantined = job
                self._late.append(job)  # It may kill the worker at once, so the releases must be stored first.
                self._on_change()
            elif is_quarantined(job) or (newcomer and job.lost_count):
                self._release(job, delay=self.worker.lease)
            else:
                rest.append(job)
        return rest

    def _start(self, jobs: list[JobRow], permit: StartPermit, *, is_prefetch: bool) -> None:
        if jobs := self.places.hold_back(jobs, permit, self._to_run()):
            self._batches.append(_Batch(deque(jobs), permit))
        self._refill()
        if is_prefetch:
            self._loop.call_later(START_WINDOW, self._close_window, permit)

    def _refill(self) -> None:
        self._is_refilling = False
        # Waiting for sync tasks' threads frees the GIL anyway, and a pause as well would cost them a quarter.
        if not self._batches or self._service.tasks.by_name[self._batches[0].jobs[0].task_name].is_async:
            self._database.share_gil()
        while self._batches:
            jobs, permit = self._batches[0]
            if (room := self._room) <= 0:
                if not (self._lent.lenders and self._lent.has_room_for(jobs[0].task_name)):
                    return
                room = 1
            self.runner.start([jobs.popleft() for _ in range(min(room, len(jobs)))], permit)
            if not jobs:
                self._batches.popleft()

    def _close_window(self, permit: StartPermit) -> None:
        """Release what has not started, and have the store told of the starts of jobs that still run."""
        if any(batch.permit is permit for batch in self._batches):
            self._release_prefetched()
        self._release(*self.places.give_up(overdue=permit))
        for attempt in self.runner.attempts:
            if attempt.permit is permit:
                attempt.is_start_saved = False
                self._on_change()

    def _release_prefetched(self) -> None:
        self.pace.forget()
        self._release(*self.places.give_up())
        if self._batches:
            self._release_later_claims(self._batches[0].jobs[0])
        while self._batches:
            self._release(*self._batches.pop().jobs)

    def _release_later_claims(self, delayed: JobRow) -> None:
        """The jobs of a later claim, late themselves or still on their way, would overtake this one."""
        self.released_at, claimed_at = monotonic(), delayed.started_at or 0
        later = [job for job in self._late if (job.started_at or 0) > claimed_at]
        self._late = [job for job in self._late if (job.started_at or 0) <= claimed_at]
        self._release(*later)

    def _release(self, *unstarted: JobRow, delay: int = 0) -> None:
        for job in unstarted:
            self.places.forget(job)
            self._end(Outcome(job, OutcomeKind.RELEASED, delay=delay))
            self._being_released.add((job.id, job.fence))
            self.released_at = monotonic()
            self._on_change()

    def _note_stored(self, batch: OutcomeBatch) -> None:
        if self._being_released:
            self._being_released.difference_update(batch.held())
        self._on_stored(batch)

    def _on_late(self, job: JobRow) -> None:
        self._release_later_claims(job)
        self._late.append(job)
        self._lent.pass_on()
        self._release_prefetched()
        self._on_change()

    def _on_outcome(self, outcome: Outcome) -> None:
        self._end(outcome)
        self.pace.note_ending()
        job = outcome.job
        if (job.limit_key or job.partition_key) and (placed := self.places.pass_on(job)):
            self._prefetch(*placed)
        if self._lent.returning:
            self._lent.pass_on()
        if not self._batches:
            self._on_change()
        elif not self._is_refilling:
            self._refill_soon()

    def _prefetch(self, job: JobRow, permit: StartPermit) -> None:
        """Put a job that has got its place with the others of its claim, ahead of those of later claims."""
        for batch in self._batches:
            if batch.permit is permit:
                return batch.jobs.append(job)
        return self._batches.appendleft(_Batch(deque([job]), permit))

    def _refill_soon(self) -> bool:
        """Say whether any job is prefetched."""
        if self._batches and not self._is_refilling:
            self._is_refilling = True
            self._loop.call_soon(self._refill)
        return bool(self._batches)

    def _end(self, outcome: Outcome) -> None:
        self.completer.add(outcome)
        if self.borrowed:
            self.borrowed.pop(outcome.job.id, None)
        if outcome.job is self._quarantined:
            self._quarantined = None
