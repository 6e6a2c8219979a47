"""Keeping *rivals* apart: the active jobs of one task and key. Each starts when the one before it has ended.

A debounced job does not wait out the retries of the one before it. It has the later request, so it ends that one.

A claim that is no transaction leaves jobs with rivals alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import and_, select

from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import BEHIND_JOB, JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.claiming import lines
from litestar_queues.store.claiming.requests import Claim
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.keys import Identity, identity_of
from litestar_queues.times import micros

_LOOK_AGAIN_IN = micros(0.05)
_SHOWN = select(
    jobs.c.id,
    jobs.c.task_name,
    job_rows.key_of(jobs),
    *jobs.c["key_slot", "status", "root_id"],
    jobs.c.due_by.is_not(None),
)


class _Rival(NamedTuple):
    id: int
    task_name: str
    key: str
    slot: int
    status: str
    root_id: int | None
    is_debounced: bool


class FreedKeys(transitions.Follower):
    """Promotes the rival that waits behind a job that has changed."""

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        await self.make_way(jobs, jobs)

    async def bar_retries(self, ended: Sequence[JobRow]) -> set[int]:
        """A debounced job's arguments must not run after later ones."""
        debounced = [job.id for job in ended if job.due_by is not None]
        return set(await _select_overtaken(self.db, ids=debounced) if debounced else ())

    async def make_way(self, were: Sequence[JobRow], jobs: Sequence[JobRow]) -> None:
        keyed = [f"{BEHIND_JOB}{job.id}" for job in jobs if job.key and not job.is_occurrence]
        await lines.promote_first(self.db, keyed)


class HeldBack(NamedTuple):
    """The jobs that a claim has left for their keys' sake, by id."""

    behind: dict[int, str]
    """Each with the key of the line in which it waits."""
    outdated: dict[int, int]
    """Each with the id of the debounced job that replaces it."""

    async def store(self, db: Connection, claim: Claim) -> None:
        """This comes last in a claim, since limits may change the fences of outdated jobs."""
        await transitions.block(db, {job_id: key for job_id, key in self.behind.items() if job_id not in self.outdated})
        for job in await job_rows.get_states(db, list(self.outdated)) if self.outdated else ():
            reason = f"Replaced by job {self.outdated[job.id]}, which has a later request for its key."
            claim.refused.append(Outcome(job, OutcomeKind.CANCELLED, error=reason))


async def hold_back(db: Connection, claim: Claim) -> HeldBack | None:
    """Take out of a claim the jobs that must wait for a rival, and those that a rival replaces."""
    keyed = {job.id: job for job in claim.jobs if job.key and not job.is_occurrence}
    if not keyed:
        return None
    active: defaultdict[Identity, list[_Rival]] = defaultdict(list)
    for each in await _select_active(db, keys=[job.key or "" for job in keyed.values()]):
        active[each.task_name, each.key].append(each)
    contested = [each.id for rivals in active.values() if len(rivals) > 1 for each in rivals]
    # With the lock, a rival's ending comes after our commit and sees the blocked job.
    locked = {each.id: each for each in await _share(db, ids=contested)} if contested else {}
    behind, unsure, outdated = {}, set(), {}
    for job in (keyed[job_id] for job_id in contested if job_id in keyed):
        ours, rivals = locked[job.id], [locked.get(each.id) for each in active[identity_of(job)] if each.id != job.id]
        for rival in filter(None, rivals):
            runs = rival.status == JobStatus.RUNNING and rival.id not in keyed
            if runs or rival.slot < ours.slot:
                behind[job.id] = f"{BEHIND_JOB}{rival.id}"
                # A workflow is in the middle of its run even while it waits.
                if ours.is_debounced and not (runs or rival.root_id):
                    outdated[rival.id] = job.id
        if job.id not in behind and None in rivals:
            unsure.add(job.id)
    unsure -= outdated.keys()
    claim.refused += [Outcome(keyed[job_id], OutcomeKind.RELEASED, delay=_LOOK_AGAIN_IN) for job_id in unsure]
    held_back = {*behind, *unsure, *outdated}
    claim.jobs = [job for job in claim.jobs if job.id not in held_back]
    return HeldBack(behind, outdated)


@statement(_Rival)
def _select_active(sql: Dialect, *, keys: list[str]) -> Any:
    return _SHOWN.where(job_rows.has_key(sql))


@statement(_Rival)
def _share(sql: Dialect, *, ids: list[int]) -> Any:
    active = _SHOWN.where(job_rows.has_id(sql), as_filter(jobs.c.finished_at.is_(None)))
    return active.with_for_update(read=True, skip_locked=True)


@statement(int)
def _select_overtaken(sql: Dialect, *, ids: list[int]) -> Any:
    later = jobs.alias("later")
    has_its_key = and_(
        in_namespace(later), job_rows.key_of(later) == job_rows.key_of(jobs), later.c.finished_at.is_not(None)
    )
    has_run = and_(later.c.task_name == jobs.c.task_name, later.c.id > jobs.c.id, later.c.started_at.is_not(None))
    found = select(later.c.id).where(has_its_key, as_filter(has_run)).correlate(jobs)
    return select(jobs.c.id).where(job_rows.has_id(sql), job_rows.finds_any(found))
