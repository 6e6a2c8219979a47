"""Opening connections to PostgreSQL, and finding out whether a pooler stands before it."""

import asyncio
import os
import time
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from litestar_queues.store.db.postgres.errors import FAILURES, connection_failure
from litestar_queues.store.db.postgres.sources import Source
from litestar_queues.store.db.postgres.timeouts import within

# How long a server's process may take to end after its client has left.
_EXIT_CHECKS = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4)
ADVISORY_LOCKS = (
    "(SELECT classid::bigint << 32 | objid::bigint AS key, pid, granted FROM pg_locks WHERE locktype = 'advisory' "
    "AND objsubid = 1 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) AS locks"
)


class Connector:
    """Shared by a database and its heartbeat connection."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.is_behind_pooler: bool | None = None
        self._hosts = list(source.hosts)
        self._overrides: dict[str, str] = {}
        self._sockets: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()

    @property
    def settings(self) -> dict[str, str]:
        return {**self.source.settings, **self._overrides}

    @property
    def only_loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that all connections must be on, if there is one.

        While a task blocks that loop, only a life lock keeps a lease. A pooler allows none, so there we try others.
        """
        source = self.source
        is_bound = source.needs_app_loop or (source.prefers_app_loop and not self.is_behind_pooler)
        return source.app_loop if is_bound else None

    async def open(self, timeout: float) -> Any:
        """Return an asyncpg connection. Behind a pooler, it leaves nothing on the server between transactions."""
        try:
            if self.is_behind_pooler is None:
                raw = await self._open_and_probe(timeout)
            else:
                raw = await self._open_any_host(timeout)
        except TimeoutError:
            raise
        except FAILURES as error:  # Whatever the server said, it was not about a statement.
            raise connection_failure(self.source.label, error) from None
        if self.is_behind_pooler:
            # An app's engine chooses asyncpg's arguments, and asyncpg has no public way to change them afterwards.
            raw._stmt_cache_enabled = False
            raw._stmt_cache.clear()
        return raw

    def apply_settings(self, *, local: bool) -> str:
        """SQL that sets the settings, for the transaction or for the session."""
        calls = (f"set_config({_quoted(name)}, {_quoted(to)}, {local})" for name, to in self.settings.items())
        return f"SELECT {', '.join(calls)}"

    def disown(self) -> None:
        """Let go of a parent's sockets. Their numbers stay taken, so whatever closes them later harms nothing."""
        with open(os.devnull, "r+b") as nothing:
            for descriptor, inode in list(self._sockets.values()):
                with suppress(OSError):
                    if os.fstat(descriptor).st_ino == inode:
                        os.dup2(nothing.fileno(), descriptor, inheritable=False)

    async def _open_any_host(self, timeout: float) -> Any:
        hosts = self._hosts
        for place, connect in enumerate(hosts):
            try:
                raw = await within(timeout, connect())
                break
            except FAILURES:
                if place == len(hosts) - 1:
                    raise
        self._hosts = hosts[place:] + hosts[:place]
        # asyncpg has no public way to the socket, and closing the connection in a child would disturb the parent.
        if hasattr(os, "fork") and (socket := raw._transport.get_extra_info("socket")):
            self._sockets[raw] = socket.fileno(), os.fstat(socket.fileno()).st_ino
        return raw

    async def _open_and_probe(self, timeout: float) -> Any:
        """Tell a pooler from a direct server, with simple queries that leave nothing behind.

        A pooler invents the process id that it announces, but so does a proxy such as Neon's. The difference is that
        behind a proxy the server's process starts with its client, stays with it, and ends with it.
        """
        began = time.monotonic()
        raw = await self._open_any_host(timeout)
        try:
            # With this off, a commit returns before it is on disk. Any session may turn it back on.
            is_off = await within(timeout, holds(raw, "current_setting('synchronous_commit') = 'off'"))
            if is_off or self.settings.get("synchronous_commit") == "off":
                self._overrides["synchronous_commit"] = "local"
            if await within(timeout, holds(raw, f"pg_backend_pid() = {raw.get_server_pid():d}")):
                self.is_behind_pooler = False
            elif pid := await within(timeout, _own_process(raw, began)):
                first, raw = raw, await self._open_any_host(timeout)
                first.terminate()
                self.is_behind_pooler = not await within(timeout, _sees_exit(raw, pid))
            else:
                self.is_behind_pooler = True
        except BaseException:
            raw.terminate()
            raise
        return raw


async def holds(raw: Any, condition: str) -> bool:
    return bool(await raw.execute(f"SELECT WHERE {condition}") == "SELECT 1")


def ending_silent_sessions(which: str, seconds: float) -> str:
    """SQL that ends those of some sessions whose client has kept the server waiting for so long."""
    return (
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() "
        f"AND wait_event = 'ClientRead' AND state_change < now() - interval '{seconds} s' AND {which}"
    )


async def _own_process(raw: Any, began: float) -> int | None:
    """The id of the server's process, unless it is older than this connection or changes between transactions."""
    printed = bytearray()

    async def collect(data: bytes) -> None:
        printed.extend(data)

    await raw.copy_from_query("SELECT pg_backend_pid()", output=collect)
    pid = int(printed)
    is_older = f"backend_start < now() - interval '{time.monotonic() - began + 1:f} seconds'"
    is_own = f"pg_backend_pid() = {pid} AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {pid} AND {is_older})"
    return pid if await holds(raw, is_own) else None


async def _sees_exit(raw: Any, pid: int) -> bool:
    for pause in _EXIT_CHECKS:
        await asyncio.sleep(pause)
        if await holds(raw, f"pg_backend_pid() = {pid}"):
            return False
        if await holds(raw, f"NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {pid})"):
            return True
    return False


def _quoted(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
