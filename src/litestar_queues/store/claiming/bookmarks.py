"""Claiming from where the last claim stopped, while a long transaction is open on PostgreSQL.

Until it ends, each job that has been claimed leaves a dead index entry at the head of its flow. Claims then begin at a
bookmark in each flow, and find newer jobs by their ids. Only a *sweep* passes all the dead entries. It sets the
bookmarks afresh, and so finds whatever has become pending behind them, or in a flow that has none.
"""

from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any, Unpack

from sqlalchemy import func, select

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming.requests import WorkerParams, WorkerSpec, is_served
from litestar_queues.store.claiming.turns import OCCURRENCES, flow_of_job
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.lanes import pending_heads

# Sweeps take one part in this many of the worker's time.
_SWEEP_SPACING = 20
_MOST_HEADS = 1000
# Enqueues that overlap commit out of the order of their ids.
_IDS_IN_FLIGHT = 200

Flow = tuple[int, str]
"""A priority, and a flow in it."""
Position = tuple[int, int]
"""A due time and an id."""


class Bookmarks:
    """One worker's. While they are in use, a pending job that they do not lead to waits for the next sweep."""

    def __init__(self) -> None:
        self.is_in_use = False
        self.positions: dict[Flow, Position] = {}
        self.after_id = 0
        self.sweep_at = 0.0
        self._horizon: list[str] = []
        self._last_sweep_took = 0.0

    async def sweep(self, db: Connection, worker: WorkerSpec) -> None:
        """Come into use, or stay so, if one transaction has been open since the last call."""
        before, self._horizon = self._horizon, await _select_horizon(db)
        self.is_in_use, self.positions = False, {}
        if not before or before != self._horizon:
            return
        began = monotonic()
        [self.after_id] = await _select_last_id(db)
        self.is_in_use = True  # Outcomes that are stored meanwhile leave their bookmarks.
        heads = await _select_heads(db, **worker.params)
        for priority, queue, due, job_id, is_ours in heads:
            for flow in (queue, OCCURRENCES) if is_ours else ():  # A lane mixes the jobs of both.
                self.put((priority, flow), (due, job_id))
        self.is_in_use = len(heads) < _MOST_HEADS
        # One slow sweep may be chance.
        took, before_that = monotonic() - began, self._last_sweep_took
        self.sweep_at, self._last_sweep_took = monotonic() + _SWEEP_SPACING * min(took, before_that), took

    def in_turn(self, turns: Mapping[int, str]) -> list[Flow]:
        """Return the flows that have bookmarks, in the order of claims."""
        return sorted(self.positions, key=lambda at: (-at[0], at[0] in turns and at[1] <= turns[at[0]], at[1]))

    def put(self, flow: Flow, position: Position) -> None:
        """Have the next claim in this flow begin here, or earlier."""
        self.positions[flow] = min(position, self.positions.get(flow, position))

    def go_back_to(self, held: Iterable[JobRow]) -> None:
        """Have claims see whatever is pending in these jobs' places, or after them."""
        for job in held if self.is_in_use else ():
            self.put(flow_of_job(job), (job.scheduled_at, job.id))

    def note_caught_up(self, taken: Iterable[JobRow]) -> None:
        """Note a claim that has left nothing behind."""
        self.after_id = max([self.after_id, *(job.id - _IDS_IN_FLIGHT for job in taken)])


@statement(str)
def _select_horizon(sql: Dialect) -> Any:
    return sql.horizon


@statement(int)
def _select_last_id(sql: Dialect) -> Any:
    return select(func.coalesce(func.max(jobs.c.id), constant(0)))


@statement(tuple[int, str, int, int, bool])
def _select_heads(sql: Dialect, **worker: Unpack[WorkerParams]) -> Any:
    heads = pending_heads(sql, by_priority=True).limit(constant(_MOST_HEADS))
    shown = select(jobs.c.priority, jobs.c.queue, jobs.c.scheduled_at, jobs.c.id, is_served(sql, jobs))
    return shown.where(sql.among(jobs.c.id, heads))
