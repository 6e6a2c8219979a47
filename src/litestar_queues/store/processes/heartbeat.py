"""The heartbeat: renewing leases on its own thread and connection, so that no blocked loop or full pool ends one."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from litestar_queues.blocking import LoopThread
from litestar_queues.errors import StoreBusyError, StoreError
from litestar_queues.formatting import printable
from litestar_queues.store.db.database import DirectDatabase
from litestar_queues.store.processes import registry
from litestar_queues.store.processes.recovery import Grace
from litestar_queues.store.processes.registry import ProcessRecord, Renewal
from litestar_queues.store.processes.signs_of_life import LONGEST_LEASE, NO_LOCK, read_epoch
from litestar_queues.times import micros

logger = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 4
_RETRY_INTERVAL = 0.5
_DEREGISTER_TIMEOUT = 1.0
_LONGEST_PROBLEM = 500


class Heartbeat:
    """Renews the leases of this process's ``ProcessRecord``s, four times in each lease.

    A record is *kept* from ``keep`` or ``register`` until ``drop`` or ``deregister``. A worker's record *may claim*
    once a renewal has taken its life lock, or has stored that a pooler allows none.

    The heartbeat is in one of three states:

    - Healthy: the last renewal worked. Workers claim, and the jobs of other processes may be recovered.
    - Failing: the heartbeat connection could not renew. Nothing is claimed. It tries again twice a second, and
      meanwhile renews through the ordinary connections, so that running jobs keep their leases.
    - In its ``grace``, as after a failure: workers claim, but nothing is recovered.

    Workers, ``ScheduleSync`` and maintenance call the public methods on the database's loop. Renewals run on the
    heartbeat's thread, which starts with the first record. That thread reads ``_records`` with no lock, so the
    dictionary is replaced and never changed.

    Attributes:
        observers: Called on the database's loop after each renewal.
        problems: What keeps this process from making progress, by its source. Each renewal stores it, for health.
        least_lease: Lengthens the leases, for a process that is about to be suspended.
    """

    def __init__(self, database: DirectDatabase, lease: float) -> None:
        self.observers: list[Callable[[Renewal], None]] = []
        self.problems: dict[object, str] = {}
        self.least_lease = 0.0
        self._database = database
        self._lease = min(lease, LONGEST_LEASE)
        self.grace = Grace(self._lease)
        self._interval = self._lease / _RENEWALS_PER_LEASE
        self._records: dict[str, ProcessRecord] = {}
        self._has_life_lock: dict[str, bool] = {}
        self._epoch: str | None = None
        self._thread: LoopThread | None = None
        self._connection: DirectDatabase | None = None
        # Held while writing, so that no late renewal brings back a record that was deregistered.
        self._writing = asyncio.Lock()
        self._life_lock_cut = asyncio.Event()

    def may_claim(self, record_id: str) -> bool:
        """Whether a record's jobs would stay its own."""
        return record_id in self._has_life_lock and self not in self.problems

    def keep(self, record: ProcessRecord) -> None:
        """Renew a record from now on. The first renewal stores it if ``register`` has not."""
        self.grace.expect_renewals(True)
        self._records = self._records | {record.id: record}
        if self._thread is None:
            self._thread = LoopThread("litestar-queues-leases")
            self._thread.submit(self._keep_renewing())

    async def register(self, record: ProcessRecord) -> None:
        """Store a record now, and keep it."""
        if self._records.get(record.id) != record:
            await self._database.write_each(registry.register, [record], micros(self._lease))
            self.keep(record)

    async def renew_now(self) -> None:
        # A renewal goes on if its caller is cancelled, and so keeps `_writing` until it is stored.
        await asyncio.shield(self._on_thread(self._beat()))

    def drop(self, record_id: str) -> None:
        """Stop renewing a record for the time being."""
        self._records = {key: each for key, each in self._records.items() if key != record_id}
        self.grace.expect_renewals(bool(self._records))

    async def deregister(self, *record_ids: str, time_to_spare: float = 0) -> None:
        """End records' leases now, waiting a second or ``time_to_spare``. Failing that, they end by themselves."""
        for record_id in record_ids:
            self.drop(record_id)
        if self._thread and record_ids:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(max(_DEREGISTER_TIMEOUT, 0 if self in self.problems else time_to_spare)):
                    await asyncio.shield(self._on_thread(self._release_life_locks(record_ids)))
                    await self._database.write_each(registry.deregister, ids=list(record_ids))

    async def close(self) -> None:
        await self.deregister(*self._records.keys() | self._has_life_lock.keys())
        if self._thread:
            self._thread.stop()

    def _on_thread(self, work: Coroutine[Any, Any, object]) -> "asyncio.Future[object]":
        assert self._thread
        return asyncio.wrap_future(self._thread.submit(work))

    async def _release_life_locks(self, record_ids: tuple[str, ...]) -> None:
        async with self._writing:
            for record_id in record_ids:
                if self._has_life_lock.pop(record_id, False) and self._connection:
                    with suppress(StoreError):  # The connection is gone, and the lock with it.
                        await self._connection.release_life_lock(record_id)

    async def _keep_renewing(self) -> None:
        self._connection = connection = self._database.for_heartbeat()
        try:
            while True:
                await self._pause()
                await self._beat()
        finally:
            if connection is not self._database:
                await connection.close()

    async def _pause(self) -> None:
        """Wait for the next renewal. A cut life lock is retaken at once, before a task can take the GIL and keep it."""
        if self in self.problems:
            await asyncio.sleep(min(self._interval, _RETRY_INTERVAL))
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await self._life_lock_cut.wait()
        if self._life_lock_cut.is_set() and not self._records:
            self._has_life_lock.clear()  # No renewal is due, so the next claim must ask for one.
        self._life_lock_cut.clear()

    def _note_cut(self) -> None:
        assert self._thread
        with suppress(RuntimeError):  # The loop has closed.
            self._thread.loop.call_soon_threadsafe(self._life_lock_cut.set)

    async def _beat(self) -> None:
        """Renew once. A slow renewal is never given up, since its connection holds the life locks."""
        async with self._writing:
            if not (self._records and self._connection):
                return
            renewing = asyncio.create_task(self._lock_and_renew(self._connection))
            # If this wait is cancelled, as when a worker stops, nobody is left to read the renewal's error.
            renewing.add_done_callback(lambda done: done.cancelled() or done.exception())
            while not (await asyncio.wait([renewing], timeout=max(self._interval, 1)))[0]:
                await self._fall_back("No answer in time.")
            try:
                renewal = renewing.result()
            except StoreBusyError as error:
                self._note_failure(str(error))
            except Exception as error:
                await self._fall_back(str(error))
            else:
                self._note_success(renewal)

    async def _lock_and_renew(self, connection: DirectDatabase) -> Renewal:
        """The epoch must predate the locks, so that it changes for any later cut. A renewal reads it for the next."""
        epoch = self._epoch or await connection.read(read_epoch)
        renewal = await self._lock_and_renew_in(epoch, connection)
        if renewal.epoch not in (epoch, None):
            renewal = await self._lock_and_renew_in(renewal.epoch, connection)
        self._epoch = renewal.epoch
        return renewal

    async def _lock_and_renew_in(self, epoch: str | None, connection: DirectDatabase) -> Renewal:
        claimers = [record.id for record in self._records.values() if record.claims]
        has_lock = {each: await connection.hold_life_lock(each, self._note_cut) for each in claimers}
        problems = [each for source, each in self.problems.copy().items() if source is not self]
        lock_epoch = epoch if all(has_lock.values()) else NO_LOCK
        renewal = await self._renew(connection, problems, lock_epoch if claimers else None)
        self._has_life_lock |= has_lock
        for record_id in self._has_life_lock:  # The renewal may have had to connect again.
            await connection.hold_life_lock(record_id, self._note_cut)
        return renewal

    async def _renew(self, database: DirectDatabase, problems: list[str], epoch: str | None) -> Renewal:
        records, lease = self._records, micros(min(max(self._lease, self.least_lease), LONGEST_LEASE))
        # In ASCII, since the problem may be that the database refuses other characters.
        problem = printable(" ".join(problems))[:_LONGEST_PROBLEM].encode("ascii", "backslashreplace").decode()
        renewal = await database.write_each(registry.renew, list(records), lease, problem or None, epoch)
        if absent := [each for each in records.values() if each.id not in renewal.renewed]:
            await database.write_each(registry.register, absent, lease)
            await database.write_each(registry.renew, [each.id for each in absent], lease, problem or None, epoch)
        return renewal

    async def _fall_back(self, cause: str) -> None:
        """Keep the running jobs through the connections that claimed them, which may still work."""
        self._note_failure(cause)
        with suppress(StoreError, TimeoutError, RuntimeError):
            async with asyncio.timeout(max(self._interval, 1)):
                await self._renew(self._database, list(self.problems.copy().values()), NO_LOCK)

    def _note_failure(self, cause: str) -> None:
        if self not in self.problems:
            logger.warning("Leases cannot be renewed, so no job is claimed; trying again. %s", cause)
        self.problems[self] = f"It cannot renew its lease on a connection of its own, so it claims nothing. {cause}"
        self.grace.note_failure()

    def _note_success(self, renewal: Renewal) -> None:
        self.grace.note_renewal(had_failed=bool(self.problems.pop(self, None)))
        for observer in list(self.observers):
            with suppress(RuntimeError):  # The loop has closed.
                self._database.loop.call_soon_threadsafe(observer, renewal)
