"""Repairs that keep the queue's promises when processes die or rows go missing."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import msgspec

from litestar_queues import validation
from litestar_queues.cloud.repair import Repair
from litestar_queues.errors import StoreError
from litestar_queues.jobs.outcomes import Outcome
from litestar_queues.jobs.rows import JobRow
from litestar_queues.observability.logs import log_job
from litestar_queues.service import QueueService
from litestar_queues.store.claiming import deadlocks, lines, rates
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs import clock_repair, retention, transitions
from litestar_queues.store.processes import recovery, registry
from litestar_queues.store.queries import chores, rollups
from litestar_queues.store.schedules import completed_slots
from litestar_queues.store.workflows import entries
from litestar_queues.times import Duration, micros

logger = logging.getLogger(__name__)

PHASES = ("schedules", "stale", "expired", "dispatch", "retention")
_BATCH = 1000


class PhaseSummary(msgspec.Struct):
    """What one phase did.

    Attributes:
        changed: How many schedules or jobs it repaired, ended or removed.
        finished: ``False`` if it failed, or ran out of time and left the rest to the next run.
        errors: What went wrong, or could not be repaired.
    """

    changed: int = 0
    finished: bool = False
    errors: list[str] = []
    seconds: float = 0

    def add(self, other: "PhaseSummary") -> None:
        self.changed, self.finished = self.changed + other.changed, self.finished and other.finished
        self.errors, self.seconds = self.errors + other.errors, round(self.seconds + other.seconds, 4)


class QueueMaintenanceService:
    """Runs the phases of maintenance. It is safe to run from many processes at once.

    Args:
        service: An open service.
        time_budget: When this is spent, each remaining phase does one batch and no more.
        declare: Whether the ``schedules`` phase stores this code's declared schedules before it repairs.
    """

    def __init__(self, service: QueueService, *, time_budget: Duration = 20, declare: bool = True) -> None:
        self._service = service
        self._time_budget = validation.seconds(time_budget, "time_budget")
        self._declare = declare
        self._promoted_up_to = ""
        self._is_first_pass = True

    async def run(self, phases: Iterable[str] | None = None) -> dict[str, PhaseSummary]:
        """Run the given phases, or all, and return a summary of each. One that fails does not stop the rest."""
        named = PHASES if phases is None else [phases] if isinstance(phases, str) else phases
        wanted = {validation.choice(phase, "A phase", PHASES) for phase in named}
        deadline = time.monotonic() + self._time_budget
        summaries = {phase: await self._run_phase(phase, deadline) for phase in PHASES if phase in wanted}
        if self._service.dispatcher and "schedules" in wanted and "dispatch" not in wanted:
            # An occurrence that nothing will deliver is as good as missing.
            summaries["schedules"].add(await self._run_phase("dispatch", deadline))
        return summaries

    async def _run_phase(self, phase: str, deadline: float) -> PhaseSummary:
        summary, started = PhaseSummary(), time.monotonic()
        do_batch: Callable[..., Awaitable[bool]] = getattr(self, f"_{phase}")
        if phase == "dispatch":  # Its batches share one repair, which knows how far they have got.
            do_batch = partial(do_batch, Repair(self._service.dispatcher) if self._service.dispatcher else None)
        schedule_sync = self._service.store.schedule_sync
        try:
            if phase == "schedules" and self._declare:
                declared = await schedule_sync.declare(schedule_sync.maintenance_policy)
                summary.changed, summary.errors = declared.settled, declared.problems
            while (more := await do_batch(summary)) and time.monotonic() < deadline:
                pass
            summary.finished = not more and not (phase == "dispatch" and summary.errors)
        except Exception as error:
            summary.errors.append(str(error))
            logger.error(
                "The %s phase of maintenance failed: %s", phase, error, exc_info=not isinstance(error, StoreError)
            )
        summary.seconds = round(time.monotonic() - started, 4)
        return summary

    # Each phase does one batch, and says whether there may be more.

    async def _schedules(self, summary: PhaseSummary) -> bool:
        if not any(await self._service.store.database.read(chores.any_for_schedules)):
            return False
        repaired, problems, more = await self._service.store.schedule_sync.repair()
        summary.changed += repaired
        summary.errors += problems
        return more

    async def _stale(self, summary: PhaseSummary) -> bool:
        store = self._service.store
        await store.direct.end_frozen_transactions()
        if not any(await store.database.read(chores.any_for_stale)):
            return False
        stall_limit, in_cloud = micros(self._service.config.worker.longest_stall), bool(self._service.dispatcher)
        lost = await recovery.find_lost(store.direct, store.heartbeat.grace, stall_limit, in_cloud=in_cloud)
        for job in await self._apply(lost, summary):
            if job.started_at:
                fate = job.error if job.finished_at else "It will run again."
                log_job(logger.warning, job, "lost its worker. %s", fate)
        await store.database.write_each(registry.forget_departed)
        if ahead := await store.database.read(clock_repair.find_ahead, limit=_BATCH):
            summary.changed += await store.change(lambda db: clock_repair.rewind(db, ahead))
        keys = await store.database.read(lines.select_keys, after=self._promoted_up_to, most=_BATCH)
        if keys and await self._break_deadlocks(keys, summary):
            return True  # The same lines may have more.
        if keys:  # This repairs a missed promotion or a raised limit.
            await store.change(lambda db: lines.promote_first(db, keys))
        self._promoted_up_to = keys[-1] if len(keys) == _BATCH else ""
        # New code may have raised a limit, so the first pass covers every line at once. Later ones do a batch a run.
        self._is_first_pass &= bool(self._promoted_up_to)
        return self._is_first_pass or len(ahead) == _BATCH

    async def _break_deadlocks(self, keys: list[str], summary: PhaseSummary) -> bool:
        tasks = {name: each.limits for name, each in self._service.tasks.by_name.items()}
        failures = await self._service.store.database.read(deadlocks.find, tasks, keys)
        for job in await self._apply(failures, summary):
            log_job(logger.error, job, "failed. %s", job.error)
        return bool(failures)

    async def _expired(self, summary: PhaseSummary) -> bool:
        expired = await self._service.store.database.read(retention.find_expired, _BATCH)
        await self._apply(expired, summary)
        return len(expired) == _BATCH

    async def _dispatch(self, repair: Repair | None, summary: PhaseSummary) -> bool:
        if repair is None:
            return False
        more = await repair.run_batch()
        summary.changed, summary.errors = repair.sent.count, list(repair.sent.errors)
        return more

    async def _retention(self, summary: PhaseSummary) -> bool:
        kept = {ending: micros(each) for ending, each in self._service.config.retention.in_seconds().items()}
        database = self._service.store.database
        await self._service.store.direct.forget_statistics()
        if not any(await database.read(chores.any_for_retention, *kept, **kept)):
            return False
        tallied = await rollups.roll_up(database)  # A job must be counted before it is removed.
        if tallied.is_full and tallied.rows:
            return True

        async def remove(db: Connection) -> int:
            if jobs := await retention.remove_old(db, kept, _BATCH, tallied.end):
                await entries.remove(db, [job.id for job in jobs])
                await completed_slots.note(db, jobs)
            return len(jobs)

        removed = await database.write(remove)
        summary.changed += removed
        return max(removed, await database.write_each(rates.remove_idle, _BATCH)) >= _BATCH

    async def _apply(self, outcomes: list[Outcome], summary: PhaseSummary) -> list[JobRow]:
        settled = (
            await self._service.store.change(lambda db: transitions.apply_outcomes(db, outcomes)) if outcomes else []
        )
        summary.changed += len(settled)
        return settled
