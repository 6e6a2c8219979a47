"""Keeping *rivals* apart: the active jobs of one task and key. Each starts when the one before it has ended.

A claim that is no transaction leaves jobs with rivals alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import select

from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import BEHIND_JOB, JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.claiming import lines
from litestar_queues.store.claiming.requests import Claim
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.keys import Identity, identity_of
from litestar_queues.times import micros

_LOOK_AGAIN_IN = micros(0.05)
_SHOWN = select(jobs.c.id, jobs.c.task_name, jobs.c.key, jobs.c.key_slot, jobs.c.status)


class _Rival(NamedTuple):
    id: int
    task_name: str
    key: str
    slot: int
    status: str


class FreedKeys(transitions.Follower):
    """Promotes the rival that waits behind a job that has changed."""

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        await self.make_way(jobs)

    async def make_way(self, jobs: Sequence[JobRow]) -> None:
        keyed = [f"{BEHIND_JOB}{job.id}" for job in jobs if job.key and not job.is_occurrence]
        await lines.promote_first(self.db, keyed)


async def hold_back(db: Connection, claim: Claim) -> dict[int, str]:
    """Take out of a claim the jobs that must wait for a rival. Return the keys to block them under, by id."""
    keyed = {job.id: job for job in claim.jobs if job.key and not job.is_occurrence}
    if not keyed:
        return {}
    active: defaultdict[Identity, list[_Rival]] = defaultdict(list)
    for each in await _select_active(db, keys=[job.key or "" for job in keyed.values()]):
        active[each.task_name, each.key].append(each)
    contested = [each.id for rivals in active.values() if len(rivals) > 1 for each in rivals]
    # With the lock, a rival's ending comes after our commit and sees the blocked job.
    locked = {each.id: each for each in await _share(db, ids=contested)} if contested else {}
    behind, unsure = {}, set()
    for job in (keyed[job_id] for job_id in contested if job_id in keyed):
        rivals = [locked.get(each.id) for each in active[identity_of(job)] if each.id != job.id]
        for rival in filter(None, rivals):
            if rival.slot < locked[job.id].slot or (rival.status == JobStatus.RUNNING and rival.id not in keyed):
                behind[job.id] = f"{BEHIND_JOB}{rival.id}"
        if job.id not in behind and None in rivals:
            unsure.add(job.id)
            claim.refused.append(Outcome(job, OutcomeKind.RELEASED, delay=_LOOK_AGAIN_IN))
    claim.jobs = [job for job in claim.jobs if job.id not in behind and job.id not in unsure]
    return behind


@statement(_Rival)
def _select_active(sql: Dialect, *, keys: list[str]) -> Any:
    return _SHOWN.where(job_rows.has_key(sql))


@statement(_Rival)
def _share(sql: Dialect, *, ids: list[int]) -> Any:
    active = _SHOWN.where(job_rows.has_id(sql), as_filter(jobs.c.finished_at.is_(None)))
    return active.with_for_update(read=True, skip_locked=True)
