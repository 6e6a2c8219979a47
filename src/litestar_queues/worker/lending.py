"""An attempt that waits for a job lends its slot to that job and to those ahead of it.

So waiting attempts cannot fill a worker for good. Any other job might only wait in its turn.
"""

import math
from collections.abc import Callable
from itertools import chain
from time import monotonic

from litestar_queues.store.claiming import ahead, claims
from litestar_queues.store.store import Store
from litestar_queues.worker.active_jobs import ActiveJobs

_INTERVAL = 0.25
_MOST_AWAITED = 1000


class Lending:
    """Lends only while the worker has no free slot, or ``always`` if a free one may be of no use to a job's queue."""

    def __init__(self, store: Store, active: ActiveJobs, *, always: bool) -> None:
        self._database = store.database
        self._awaited_by = store.awaited.awaited_by
        self._active = active
        self._always = always
        self._look_at = 0.0

    @property
    def look_at(self) -> float:
        """When ``lend`` next has something to do."""
        return self._look_at if self._awaited_by and self._lenders() else math.inf

    def look_soon(self) -> None:
        self._look_at = 0.0

    async def lend(self, may_start: Callable[[], bool]) -> None:
        self._look_at = monotonic() + _INTERVAL
        worker = self._active.worker
        awaited = {each: self._awaited_by[each][:_MOST_AWAITED] for each in self._lenders()}
        awaited = await self._database.read(ahead.with_those_ahead, worker, awaited)
        due = set(await self._database.read(claims.find_due, worker, [*chain(*awaited.values())]))
        for lender, ids in awaited.items():
            if due.intersection(ids):
                asked_at = monotonic()
                claim = await self._database.write(claims.claim_awaited, worker, ids)
                self._active.borrow(claim, lender, asked_at, may_start=may_start())

    def _lenders(self) -> list[object]:
        active = self._active
        if active.free and not self._always:
            return []
        lent = set(active.borrowed.values())
        return [each for each in self._awaited_by if each in active.runner.attempts and each not in lent]
