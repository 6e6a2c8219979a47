"""Renewing leases on a thread and a connection of their own, so that no blocked loop or full pool ends one."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from litestar_queues.blocking import LoopThread
from litestar_queues.errors import StoreError
from litestar_queues.store import processes
from litestar_queues.store.database import Database
from litestar_queues.store.processes import Member, Renewal
from litestar_queues.values import micros

logger = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 4
_RETRY_INTERVAL = 0.5
_FAREWELL_TIMEOUT = 1.0


class Presence:
    """Keeps this process's members alive in the store. ``observers`` hear of each renewal, on the database's loop."""

    def __init__(self, database: Database, lease: float) -> None:
        self.observers: list[Callable[[Renewal], None]] = []
        self._database = database
        self._lease = lease
        self._interval = lease / _RENEWALS_PER_LEASE
        self._members: dict[str, Member] = {}
        self._thread: LoopThread | None = None
        self._opened_at = time.monotonic()
        self._doubt_until = 0.0
        # On the wall clock, as leases are: the monotonic one stands still while a machine sleeps.
        self._last_contact = 0.0
        # Held while writing, so that no late renewal brings back a member that has left.
        self._writing = asyncio.Lock()

    @property
    def is_steady(self) -> bool:
        """Whether a lapsed lease means a dead owner. After an outage it does not, for one full lease."""
        return time.monotonic() >= self._doubt_until and not (self._members and self._is_out_of_touch)

    @property
    def _is_out_of_touch(self) -> bool:
        return time.time() - self._last_contact >= 2 * self._interval

    async def let_owners_renew(self) -> None:
        """Wait until this process is half a lease old: the store may have come back only just before it began."""
        await asyncio.sleep(self._opened_at + self._lease / 2 - time.monotonic())

    def doubt(self, seconds: float) -> None:
        self._doubt_until = max(self._doubt_until, time.monotonic() + seconds)

    def keep(self, member: Member) -> None:
        """Renew a member from now on. The first renewal stores it if ``announce`` has not."""
        if not self._members:
            self._last_contact = time.time()
        self._members = self._members | {member.id: member}
        if self._thread is None:
            self._thread = LoopThread("litestar-queues-leases")
            self._thread.submit(self._keep_renewing())

    async def announce(self, member: Member) -> None:
        """Store a member now, and keep it."""
        if self._members.get(member.id) != member:
            await self._database.write_each(processes.announce, [member], micros(self._lease))
            self.keep(member)

    def drop(self, member_id: str) -> None:
        """Let a member's lease run out."""
        self._members = {key: each for key, each in self._members.items() if key != member_id}

    async def leave(self, *member_ids: str) -> None:
        """End members' leases now. If the store is out of reach, they end by themselves."""
        for member_id in member_ids:
            self.drop(member_id)
        if self._thread and member_ids:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_FAREWELL_TIMEOUT):
                    await asyncio.wrap_future(self._thread.submit(self._await_write()))
                    await self._database.write_each(processes.leave, list(member_ids))

    async def close(self) -> None:
        await self.leave(*self._members)
        if self._thread:
            self._thread.stop()

    async def _await_write(self) -> None:
        async with self._writing:
            pass

    async def _keep_renewing(self) -> None:
        twin = self._database.twin()
        try:
            pause = self._interval
            while True:
                await asyncio.sleep(pause)
                # A try that ran out of time is followed at once: others wait only so long after an outage.
                retry_at = time.monotonic() + min(self._interval, _RETRY_INTERVAL)
                async with self._writing:
                    pause = self._interval if await self._renew(twin) else retry_at - time.monotonic()
        finally:
            if twin is not self._database:
                await twin.close()

    async def _renew(self, twin: Database) -> bool:
        members, lease = self._members, micros(self._lease)
        if not members:
            return True
        try:
            async with asyncio.timeout(max(self._interval, 1)):
                renewal = await twin.write_each(processes.renew, list(members), lease)
                if absent := [each for each in members.values() if each.id not in renewal.renewed]:
                    await twin.write_each(processes.announce, absent, lease)
        except Exception as error:
            if time.monotonic() >= self._doubt_until:
                logger.warning("Leases cannot be renewed; trying again. %s", str(error) or "No answer in time.")
            self.doubt(self._lease)
            return False
        if self._is_out_of_touch:
            self.doubt(self._lease)
        self._last_contact = time.time()
        for observer in list(self.observers):
            with suppress(RuntimeError):  # The loop has closed.
                self._database.loop.call_soon_threadsafe(observer, renewal)
        return True
