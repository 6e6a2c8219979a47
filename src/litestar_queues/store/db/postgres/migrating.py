"""Running a migration so that it cannot hold up the queue for long, whatever becomes of its process or its network."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from sqlalchemy import Connection, NullPool
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine

from litestar_queues.blocking import on_loop
from litestar_queues.errors import StoreError
from litestar_queues.store.db.dialects import WAKE_CHANNEL
from litestar_queues.store.db.postgres.connector import ADVISORY_LOCKS, Connector, ending_silent_sessions, holds
from litestar_queues.store.db.postgres.errors import FAILURES, is_contention, work_failure
from litestar_queues.store.db.postgres.timeouts import KEEPALIVES, Watchdog, within

logger = logging.getLogger(__name__)

# All who need a table wait behind a migration that waits for it. Autovacuum gives way only after a second.
_LOCK_TIMEOUT = 2
_PAUSE = 1.0
_CHECK_INTERVAL = 1.5
_WAITS_PER_WARNING = 10

# One process migrates at a time: the one that holds this advisory lock.
_TURN = f"hashtext('{WAKE_CHANNEL}')"
_IN_LINE = f"FROM {ADVISORY_LOCKS} WHERE key = {_TURN}"
# A migration on an app's loop waits here: waiting for Alembic's turn would block the loop that the other one needs.
_migrating_on_a_loop = threading.Lock()


class Migration:
    """One transaction, begun again whenever it meets a lock or loses its connection without a word.

    A statement may rightly take minutes, so it has no time limit. A second connection asks the server about it.

    Args:
        timeout: For connecting and for short statements. A process that keeps the server waiting for twice as long in
            the middle of a migration loses its session, and so its locks.
    """

    def __init__(self, connector: Connector, upgrade: Callable[[Connection], None], timeout: float) -> None:
        self._connector = connector
        self._upgrade = upgrade
        self._timeout = timeout
        self._longest_silence = 2 * timeout

    async def run(self) -> None:
        source, waits = self._connector.source, count()
        while True:
            try:
                if source.app_loop is None:
                    is_done = await asyncio.to_thread(lambda: asyncio.run(self._try()))
                else:
                    is_done = await on_loop(source.app_loop, self._try_in_turn())
                if is_done:
                    return
            except (DBAPIError, *FAILURES) as error:
                cause = error.orig.__cause__ or error.orig if isinstance(error, DBAPIError) and error.orig else error
                if not is_contention(cause):
                    raise work_failure(source.label, cause) from None
                if next(waits) % _WAITS_PER_WARNING == 1:
                    logger.warning(
                        "The migration waits for another transaction, such as a backup or another process's "
                        "migration, to let go of the queue's tables. pg_stat_activity lists the open ones."
                    )
            await asyncio.sleep(_PAUSE)

    async def _try_in_turn(self) -> bool:
        while not _migrating_on_a_loop.acquire(blocking=False):
            await asyncio.sleep(0.01)
        try:
            return await self._try()
        finally:
            _migrating_on_a_loop.release()

    async def _try(self) -> bool:
        """Return False if the connection went silent. The migration may have been committed all the same."""
        raw = await self._connector.open(self._timeout)
        watchdog, watching = Watchdog(raw.terminate), None

        async def connect() -> Any:
            return raw

        # Statements have no names, so that none outlives the transaction on a pooler's connection.
        connect_args = {
            "async_creator_fn": connect,
            "prepared_statement_name_func": lambda: "",
            "prepared_statement_cache_size": 0,
        }
        engine = create_async_engine(
            "postgresql+asyncpg://", connect_args=connect_args, poolclass=NullPool, isolation_level="READ COMMITTED"
        )
        limits = {"lock_timeout": _LOCK_TIMEOUT, "idle_in_transaction_session_timeout": self._longest_silence}
        settings = {name: f"{seconds}s" for name, seconds in limits.items()} | KEEPALIVES
        limit = ", ".join(f"set_config('{name}', '{to}', true)" for name, to in settings.items())
        try:
            watchdog.start(self._timeout)
            async with engine.begin() as connection:
                await connection.exec_driver_sql(self._connector.apply_settings(local=True))
                pid = (await connection.exec_driver_sql(f"SELECT pg_backend_pid(), {limit}")).scalar_one()
                watchdog.stop()
                watching = asyncio.create_task(self._hang_up_once_lost(raw, pid))
                await connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_TURN})")
                await connection.run_sync(self._upgrade)
        except (DBAPIError, *FAILURES):
            if watchdog.has_fired or (watching and watching.done()):
                return False
            raise
        finally:
            watchdog.stop()
            raw.terminate()
            if watching:
                watching.cancel()
        return True

    async def _hang_up_once_lost(self, raw: Any, pid: int) -> None:
        with suppress(TimeoutError):
            await asyncio.sleep(_CHECK_INTERVAL)
            while await self._may_be_alive(pid):
                await asyncio.sleep(_CHECK_INTERVAL)
        raw.terminate()

    async def _may_be_alive(self, pid: int) -> bool:
        """Also end a migration whose client is silent. The server's own timeout misses one that is in mid-statement."""
        end_silent = ending_silent_sessions(f"pid IN (SELECT pid {_IN_LINE} AND granted)", self._longest_silence)
        try:
            other = await self._connector.open(self._timeout)
        except StoreError:
            return True  # The server may have no connection to spare.
        try:
            await within(self._timeout, other.execute(end_silent))
            return await within(self._timeout, holds(other, f"EXISTS (SELECT {_IN_LINE} AND pid = {pid})"))
        except FAILURES:
            return True  # Nor may a pooler.
        finally:
            other.terminate()
