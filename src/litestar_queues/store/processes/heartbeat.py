"""Renewing leases on a thread and a connection of their own, so that no blocked loop or full pool ends one."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from litestar_queues.blocking import LoopThread
from litestar_queues.errors import StoreBusyError, StoreError
from litestar_queues.formatting import printable
from litestar_queues.store.db.database import Database
from litestar_queues.store.processes import registry
from litestar_queues.store.processes.registry import ProcessRecord, Renewal
from litestar_queues.times import micros

logger = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 4
_RETRY_INTERVAL = 0.5
_FAREWELL_TIMEOUT = 1.0
_LONGEST_PROBLEM = 500


class Heartbeat:
    """Keeps this process's members alive in the store.

    Call it on the database's loop, where ``observers`` also hear of each renewal.

    Attributes:
        problems: What keeps this process from making progress, by its source. Each renewal stores it, for health.
        least_lease: Lengthens the leases, for a process that is about to be suspended.
    """

    def __init__(self, database: Database, lease: float) -> None:
        self.observers: list[Callable[[Renewal], None]] = []
        self.problems: dict[object, str] = {}
        self.least_lease = 0.0
        self._database = database
        self._lease = lease
        self._interval = lease / _RENEWALS_PER_LEASE
        self._members: dict[str, ProcessRecord] = {}
        self._has_life_lock: dict[str, bool] = {}
        self._thread: LoopThread | None = None
        self._twin: Database | None = None
        self._opened_at = time.monotonic()
        self._grace_until = 0.0
        # On the wall clock, as leases are: the monotonic one stands still while a machine sleeps.
        self._last_contact = 0.0
        # Held while writing, so that no late renewal brings back a member that has left.
        self._writing = asyncio.Lock()

    @property
    def may_recover(self) -> bool:
        """Whether a lapsed lease means a silent owner. After an outage it does not, for one full lease."""
        return time.monotonic() >= self._grace_until and not (self._members and self._is_out_of_touch)

    @property
    def _is_out_of_touch(self) -> bool:
        return time.time() - self._last_contact >= 2 * self._interval

    @property
    def time_to_settle(self) -> float:
        """How long until this process is half a lease old: the store may have come back only just before it began."""
        return self._opened_at + self._lease / 2 - time.monotonic()

    def may_claim(self, member_id: str) -> bool:
        """Whether a member's jobs would stay its own."""
        return member_id in self._has_life_lock and self not in self.problems

    def start_recovery_grace(self, seconds: float) -> None:
        self._grace_until = max(self._grace_until, time.monotonic() + seconds)

    def keep(self, member: ProcessRecord) -> None:
        """Renew a member from now on. The first renewal stores it if ``register`` has not."""
        if not self._members:
            self._last_contact = time.time()
        self._members = self._members | {member.id: member}
        if self._thread is None:
            self._thread = LoopThread("litestar-queues-leases")
            self._thread.submit(self._keep_renewing())

    async def register(self, member: ProcessRecord) -> None:
        """Store a member now, and keep it."""
        if self._members.get(member.id) != member:
            await self._database.write_each(registry.register, [self._as_stored(member)], micros(self._lease))
            self.keep(member)

    async def renew_now(self) -> None:
        await self._on_thread(self._beat())

    def drop(self, member_id: str) -> None:
        """Stop renewing a member for the time being."""
        self._members = {key: each for key, each in self._members.items() if key != member_id}

    async def deregister(self, *member_ids: str) -> None:
        """End members' leases now. If the store is out of reach, they end by themselves."""
        for member_id in member_ids:
            self.drop(member_id)
        if self._thread and member_ids:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_FAREWELL_TIMEOUT):
                    await asyncio.shield(self._on_thread(self._release_life_locks(member_ids)))
                    await self._database.write_each(registry.deregister, list(member_ids))

    async def close(self) -> None:
        await self.deregister(*self._members.keys() | self._has_life_lock.keys())
        if self._thread:
            self._thread.stop()

    def _as_stored(self, member: ProcessRecord) -> ProcessRecord:
        return member._replace(sync_tasks=None) if self._has_life_lock.get(member.id, True) else member

    def _on_thread(self, work: Coroutine[Any, Any, object]) -> "asyncio.Future[object]":
        assert self._thread
        return asyncio.wrap_future(self._thread.submit(work))

    async def _release_life_locks(self, member_ids: tuple[str, ...]) -> None:
        async with self._writing:
            for member_id in member_ids:
                if self._has_life_lock.pop(member_id, False) and self._twin:
                    with suppress(StoreError):  # The connection is gone, and the lock with it.
                        await self._twin.release_life_lock(member_id)

    async def _keep_renewing(self) -> None:
        self._twin = twin = self._database.for_heartbeat()
        try:
            while True:
                await asyncio.sleep(min(self._interval, _RETRY_INTERVAL) if self in self.problems else self._interval)
                await self._beat()
        finally:
            if twin is not self._database:
                await twin.close()

    async def _beat(self) -> None:
        """Renew once. A slow renewal is never given up, since its connection holds the life locks."""
        async with self._writing:
            if not (self._members and self._twin):
                return
            renewing = asyncio.create_task(self._lock_and_renew(self._twin))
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

    async def _lock_and_renew(self, twin: Database) -> Renewal:
        for member in self._members.values():
            if member.sync_tasks is not None:
                has_lock = await twin.hold_life_lock(member.id)
                if not has_lock and member.id not in self._has_life_lock:
                    await twin.write_each(registry.register, [member], micros(self._lease))
                self._has_life_lock[member.id] = has_lock
        renewal = await self._renew(twin, [each for source, each in self.problems.copy().items() if source is not self])
        for member_id in self._has_life_lock:  # The renewal may have had to connect again.
            await twin.hold_life_lock(member_id)
        return renewal

    async def _renew(self, database: Database, problems: list[str]) -> Renewal:
        members, lease = self._members, micros(max(self._lease, self.least_lease))
        # In ASCII, since the problem may be that the database refuses other characters.
        problem = printable(" ".join(problems))[:_LONGEST_PROBLEM].encode("ascii", "backslashreplace").decode()
        renewal = await database.write_each(registry.renew, list(members), lease, problem or None)
        if absent := [self._as_stored(each) for each in members.values() if each.id not in renewal.renewed]:
            await database.write_each(registry.register, absent, lease)
        return renewal

    async def _fall_back(self, cause: str) -> None:
        """Keep the running jobs through the connections that claimed them, which may still work."""
        self._note_failure(cause)
        with suppress(StoreError, TimeoutError, RuntimeError):
            async with asyncio.timeout(max(self._interval, 1)):
                await self._renew(self._database, list(self.problems.copy().values()))

    def _note_failure(self, cause: str) -> None:
        if self not in self.problems:
            logger.warning("Leases cannot be renewed, so no job is claimed; trying again. %s", cause)
        self.problems[self] = f"It cannot renew its lease on a connection of its own, so it claims nothing. {cause}"
        self.start_recovery_grace(self._lease)

    def _note_success(self, renewal: Renewal) -> None:
        if self.problems.pop(self, None) or self._is_out_of_touch:
            self.start_recovery_grace(self._lease)
        self._last_contact = time.time()
        for observer in list(self.observers):
            with suppress(RuntimeError):  # The loop has closed.
                self._database.loop.call_soon_threadsafe(observer, renewal)
