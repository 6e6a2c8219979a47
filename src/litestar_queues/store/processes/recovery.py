"""When a job counts as lost, and what becomes of it.

A worker whose lease has lapsed loses its jobs once it is known to be dead. Otherwise it is stalled, and keeps them up
to the ``stall_limit``: a late recovery does less harm than a second run. After an outage nothing is taken until
every worker has had the time to renew: see ``Grace``.

A kill from outside looks the same as one that a job caused, so a job is blamed only after many. By then it is
quarantined: a worker runs one such job at a time, beside its ordinary work.
"""

import asyncio
import time
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, case, exists, func, select, update

from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.database import Connection, DirectDatabase
from litestar_queues.store.db.statements import Dialect, as_filter, constant, statement
from litestar_queues.store.db.tables import jobs, processes
from litestar_queues.store.jobs.job_rows import WITHOUT_CONTENT, has_status
from litestar_queues.store.processes.signs_of_life import has_ended_here, is_current, read_epoch
from litestar_queues.times import SECOND

_QUARANTINED_AFTER = 5
_FAILED_IN_ANY_COMPANY_AFTER = 12


class Lapse(NamedTuple):
    """A worker that holds jobs and has not renewed its lease."""

    worker_id: str
    lapsed_for: int
    """Negative if the lease was written while the clock was far ahead."""
    server_age: int
    lock_epoch: str | None
    """``None`` if the worker has given up its jobs, or left no record."""
    identity: str | None


class Grace:
    """The times at which a process recovers nothing, since what made leases lapse may have been an outage.

    Its heartbeat keeps it informed.
    """

    def __init__(self, lease: float) -> None:
        self._lease = lease
        self._opened_at = time.monotonic()
        self._until = 0.0
        self._is_renewing = False
        # On the wall clock, as leases are: the monotonic one stands still while a machine sleeps.
        self._last_renewal = 0.0

    @property
    def is_over(self) -> bool:
        """Whether a lapsed lease means a silent owner."""
        return time.monotonic() >= self._until and not (self._is_renewing and self._has_missed_renewals)

    @property
    def left_of_startup(self) -> float:
        """How long until this process is half a lease old: the store may have come back only just before it began."""
        return self._opened_at + self._lease / 2 - time.monotonic()

    def note_worker_start(self) -> None:
        """The store may have just come back from an outage that this process did not see."""
        self._extend(self._lease / 2)

    def note_failure(self) -> None:
        self._extend(self._lease)

    def note_renewal(self, *, had_failed: bool) -> None:
        """After a failure, or a gap such as a machine's sleep, others may have missed renewals for the same cause."""
        if had_failed or self._has_missed_renewals:
            self._extend(self._lease)
        self._last_renewal = time.time()

    def expect_renewals(self, are_due: bool) -> None:
        if are_due and not self._is_renewing:
            self._last_renewal = time.time()
        self._is_renewing = are_due

    async def wait_for_renewals(self, server_age: int, *, in_cloud: bool) -> None:
        """The store may have come back only just now, so owners get their time to renew.

        A server that sleeps between calls is always that young, so this waits and does not leave the jobs to a later
        run. An instance in the cloud is often new, and cannot afford to wait for that reason as well.
        """
        wait = self._lease - server_age / SECOND
        await asyncio.sleep(wait if in_cloud else max(wait, self.left_of_startup))

    @property
    def _has_missed_renewals(self) -> bool:
        return abs(time.time() - self._last_renewal) >= self._lease / 2

    def _extend(self, seconds: float) -> None:
        self._until = max(self._until, time.monotonic() + seconds)


def is_lost(sql: Dialect) -> ColumnElement[bool]:
    """Matches running jobs whose lease has ended. ``find_lost`` decides whether they are taken."""
    owner = processes.alias("owner")
    return and_(
        has_status("running"),
        ~is_current(sql, jobs.c.lease_until),
        ~exists().where(owner.c.id == jobs.c.worker_id, is_current(sql, owner.c.lease_until)),
    )


def is_quarantined(job: JobRow) -> bool:
    return job.lost_count >= _QUARANTINED_AFTER


async def find_lost(database: DirectDatabase, grace: Grace, stall_limit: int, *, in_cloud: bool) -> list[Outcome]:
    """Return what becomes of the jobs of those workers that are gone, or have stalled for too long."""
    lapses = await database.read(find_lapses)
    if lapses and grace.is_over:
        await grace.wait_for_renewals(lapses[0].server_age, in_cloud=in_cloud)
        lapses = await database.read(find_lapses)
    if not (lapses and grace.is_over):
        return []
    locked = await database.held_life_locks([each.worker_id for each in lapses])
    epoch = await database.read(read_epoch)
    lost: list[Outcome] = []
    for lapse in lapses:
        if lapse.lapsed_for < 0:  # When it lapsed is unknown, so the stall limit counts from now.
            await database.write(_end_leases_ahead, lapse.worker_id)
        is_dead = lapse.worker_id not in locked and (
            lapse.lock_epoch in (None, epoch) or has_ended_here(lapse.identity)
        )
        if is_dead or lapse.lapsed_for >= stall_limit:
            lost += _blame(await database.read(_select_lapsed_jobs, worker=lapse.worker_id))
    return lost


async def _end_leases_ahead(db: Connection, worker_id: str) -> None:
    await _end_job_leases(db, worker=worker_id)
    await _end_process_lease(db, worker=worker_id)


def _blame(held: list[JobRow]) -> list[Outcome]:
    lost_before = sum(job.lost_count > 0 for job in held)
    quarantined = sum(map(is_quarantined, held))

    def outcome(job: JobRow) -> Outcome:
        if job.prefetched:
            return Outcome(job, OutcomeKind.LOST)
        losses = job.lost_count + 1
        if is_quarantined(job) and (lost_before == 1 or (quarantined == 1 and losses >= _FAILED_IN_ANY_COMPANY_AFTER)):
            return Outcome(job, OutcomeKind.FAILED, error=f"The job killed its worker, or lost it, {losses} times.")
        # A claim does not prove a start. If the worker had reported one, the job has no expiry left to keep.
        return Outcome(job, OutcomeKind.LOST, error="The worker was lost.")

    return list(map(outcome, held))


@statement(Lapse)
def find_lapses(sql: Dialect) -> Any:
    """A worker's jobs are lost together, when the last lease ends. One found by itself would take all the blame."""
    held = select(jobs.c.worker_id, func.max(jobs.c.lease_until).label("lease_until")).where(has_status("running"))
    current_leases = func.count().filter(is_current(sql, jobs.c.lease_until))
    claims = held.group_by(jobs.c.worker_id).having(current_leases == constant(0)).subquery()
    renewed = func.coalesce(processes.c.lease_until, claims.c.lease_until)
    lease_until = case((renewed > claims.c.lease_until, renewed), else_=claims.c.lease_until)
    signs = processes.c["lock_epoch", "identity"]
    lapses = select(claims.c.worker_id, sql.now - lease_until, sql.now - sql.up_since, *signs)
    return lapses.outerjoin_from(claims, processes, processes.c.id == claims.c.worker_id).where(
        ~is_current(sql, renewed)
    )


@statement()
def _end_job_leases(sql: Dialect, *, worker: str) -> Any:
    return (
        update(jobs)
        .where(is_lost(sql), as_filter(jobs.c.worker_id == worker))
        .values(lease_until=sql.now - constant(1))
    )


@statement()
def _end_process_lease(sql: Dialect, *, worker: str) -> Any:
    has_lapsed = ~is_current(sql, processes.c.lease_until)
    return update(processes).where(processes.c.id == worker, has_lapsed).values(lease_until=sql.now - constant(1))


@statement(JobRow)
def _select_lapsed_jobs(sql: Dialect, *, worker: str) -> Any:
    return select(*WITHOUT_CONTENT).where(is_lost(sql), as_filter(jobs.c.worker_id == worker))
