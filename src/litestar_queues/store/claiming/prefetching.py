"""What makes it safe to claim jobs ahead of free slots.

A claim is leave to start its jobs within ``START_WINDOW``, and no later. So a pause or a cancel that waits that long
after its commit has outlasted every claim that did not see it. A job that misses its window is released. If it already
has a slot, it is looked up again first, and kept if it ``may_start_late``.
"""

import asyncio
from time import monotonic
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_, func

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.statements import constant
from litestar_queues.store.db.tables import jobs
from litestar_queues.times import micros

START_WINDOW = 0.1
MOST_PREFETCHED = 1000
_LARGEST_PREFETCHED = 16_000
# For a sync task's thread to get going.
_MARGIN = 0.05
_CONTENT = ("payload", "metadata", "failures")


class Held(NamedTuple):
    """How a claimed job stands in the store."""

    id: int
    fence: int
    is_cancelled: bool
    is_paused: bool
    now: int


def is_prefetchable() -> ColumnElement[bool]:
    """Large jobs would fill the memory. A job lost before may kill its worker, so its start must be on record."""
    size = sum((func.coalesce(func.length(jobs.c[name]), constant(0)) for name in _CONTENT), constant(0))
    return and_(jobs.c.lost_count == constant(0), size <= constant(_LARGEST_PREFETCHED))


def could_be_prefetched(job: JobRow) -> bool:
    return not job.lost_count and sum(len(getattr(job, name) or "") for name in _CONTENT) <= _LARGEST_PREFETCHED


async def outlast_claims() -> None:
    await asyncio.sleep(START_WINDOW + _MARGIN)


def may_start_late(job: JobRow, stored: Held) -> bool:
    return not (stored.is_cancelled or stored.is_paused or (job.expires_at and job.expires_at <= stored.now))


class StartPermit:
    """Leave to start jobs, from a look at the store that was asked for at ``asked_at`` and read the clock ``now``.

    A permit ``from_first_use`` runs from its first start, so that even a starved process gets somewhere.
    """

    def __init__(self, asked_at: float, now: int, *, from_first_use: bool = False) -> None:
        self.until = None if from_first_use else asked_at + START_WINDOW
        self._asked_at = asked_at
        self._now = now

    def allows(self, job: JobRow) -> bool:
        at = monotonic()
        if self.until is None:
            self.until = at + START_WINDOW
        return at <= self.until and (job.expires_at is None or job.expires_at > self._now + micros(at - self._asked_at))
