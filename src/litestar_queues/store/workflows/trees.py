"""What commits with a change of a job that is in a tree: a workflow, its children, and theirs.

A child's ending reaches up and a cancel reaches down, so every change first locks the root of the tree. Changes within
one tree then follow each other: of the last two children to end, the second sees the first.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select

from litestar_queues.jobs.outcomes import Outcome
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import RETRIABLE
from litestar_queues.store.db.statements import Dialect, statement
from litestar_queues.store.db.tables import jobs, signals, steps
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.jobs.transitions import Follower
from litestar_queues.store.workflows import children, entries, undo_turns, undoing, waking


class Trees(Follower):
    async def prepare(self, jobs: Sequence[JobRow]) -> None:
        roots = {job.root_id for job in jobs if job.root_id}
        if followed := {job.parent_id or 0 for job in _follow_ups(jobs)}:
            roots.update(await _select_roots(self.db, ids=list(followed)))
        if roots:
            await _lock(self.db, ids=list(roots))

    async def overrule(self, outcomes: list[Outcome]) -> list[Outcome]:
        if failed := [(each.job.id, number) for each in outcomes for number in each.failed_steps]:
            await entries.void(self.db, failed)
        return outcomes

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        if suspended := [job for job in jobs if job.waiting_for]:
            await waking.wake_ready(self.db, suspended)
            await undo_turns.promote_awaited(self.db, suspended)
        ended = [job for job in jobs if job.finished_at and (job.root_id or job.parent_id)]
        if members := [job for job in ended if job.root_id]:
            # No job outlives its parent, so a cancel that follows the active jobs down misses none.
            await children.cancel_active(self.db, [job.id for job in members])
        if unsuccessful := [job for job in members if job.status in RETRIABLE]:
            await undoing.begin(self.db, unsuccessful)
        if ended_children := [job for job in members if job.is_child]:
            await children.count(self.db, ended_children, 1)
        if follow_ups := _follow_ups(ended):
            await undoing.go_on(self.db, follow_ups)

    async def follow_cancel(self, running: Sequence[JobRow]) -> None:
        if members := [job.id for job in running if job.root_id]:
            await children.cancel_active(self.db, members)

    async def bar_retries(self, ended: Sequence[JobRow]) -> set[int]:
        follow_ups, ids = _follow_ups(ended), [job.id for job in ended if job.is_child]
        outdated = await undoing.find_outdated(self.db, follow_ups) if follow_ups else set()
        return outdated.union(await children.select_left_to_replay(self.db, ids=ids) if ids else ())

    async def follow_retry(self, jobs: Sequence[JobRow]) -> None:
        if retried_children := [job for job in jobs if job.is_child]:
            await children.count(self.db, retried_children, -1)
        if follow_ups := _follow_ups(jobs):
            await undoing.resume(self.db, follow_ups)

    async def make_way(self, were: Sequence[JobRow], jobs: Sequence[JobRow]) -> None:
        """A job begins afresh when a debounced request gives it new arguments."""
        # One that was since blocked, released or retried by hand has a journal, though it shows no start.
        await entries.remove_from(self.db, steps, ids=[job.id for job in jobs])
        if begun := [job.id for job in were if job.started_at]:
            await entries.remove_from(self.db, signals, ids=begun)


def _follow_ups(jobs: Sequence[JobRow]) -> list[JobRow]:
    """Return those that may undo a step."""
    return [job for job in jobs if job.parent_id and not job.is_child]


@statement(int)
def _select_roots(sql: Dialect, *, ids: list[int]) -> Any:
    return select(jobs.c.root_id).where(job_rows.has_id(sql), jobs.c.root_id.is_not(None))


@statement()
def _lock(sql: Dialect, *, ids: list[int]) -> Any:
    return select(jobs.c.id).where(job_rows.has_id(sql)).order_by(jobs.c.id).with_for_update()
