"""Operations on PostgreSQL, over asyncpg connections that the app's own pool cannot starve."""

import asyncio
import hashlib
import logging
import time
from bisect import insort
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from operator import attrgetter
from typing import Any, Self, TypeVar
from weakref import WeakSet

import asyncpg
from sqlalchemy import Connection as CoreConnection

from litestar_queues.blocking import on_loop
from litestar_queues.errors import StoreError, StoreRefusedError
from litestar_queues.store.db.database import Access, Connection, DirectDatabase, Rows, Scope
from litestar_queues.store.db.dialects import POSTGRES, WAKE_CHANNEL
from litestar_queues.store.db.postgres.connector import ADVISORY_LOCKS, Connector, ending_silent_sessions
from litestar_queues.store.db.postgres.errors import FAILURES, connection_failure, spares_connection, work_failure
from litestar_queues.store.db.postgres.migrating import Migration
from litestar_queues.store.db.postgres.timeouts import KEEPALIVES, Watchdog
from litestar_queues.store.db.statements import Compiled

T = TypeVar("T")

logger = logging.getLogger(__name__)

_POOL_SIZE = 4
_CONNECT_TIMEOUT = 10.0
_STATEMENT_TIMEOUT = 10.0
_REPORT_TIMEOUT = 60.0
# A server that waits for a lock does not notice a hang-up. Unless it gives up too, each retry takes one more session.
_LOCK_WAIT_PAST_TIMEOUT = 5.0
_RENEWAL_LOCK_TIMEOUT = 0.9
# Large writes get longer, at a pace that any working database beats.
_SLOWEST_ROWS_PER_SECOND = 2000
# Firewalls and Cloud Run drop idle connections without a word.
_LONGEST_IDLE = 60.0
_LISTENER_CHECK_INTERVAL = 60.0
_DEADLOCK_TRIES = 5
_seniority = attrgetter("seniority")

# A process that freezes in mid-transaction must not keep its locks. READ COMMITTED overrides a server's default.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'"
_BEGINNINGS = {Access.TRANSACTION: _BEGIN, Access.SHORT_LOCK_WAIT: f"{_BEGIN}; SET LOCAL lock_timeout = '100ms'"}
# A queue's table changes faster than its statistics, and each statement has an index made for it. Allowed to scan or
# sort, a worker reads all of a backlog of 10,000 jobs. What is forbidden looks so costly that JIT would then set in and
# make a worker's start several times slower. Planning once takes a job's round trip from 3.6 ms to 3.1.
_GENERAL_SETTINGS = (
    "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_sort = off; SET jit = off; "
    "SET default_transaction_isolation = 'read committed'"
)
# A plan that was kept from when the table was small makes the busiest partitions read all of it.
# At the default cost of a page, a count of a million jobs reads the table and not an index, and takes twice as long.
# Parallel workers cost so much to start that, on a server with other work, a count takes half as long again.
_REPORT_SETTINGS = (
    "SET jit = off; SET plan_cache_mode = force_custom_plan; SET random_page_cost = 1.1; "
    "SET max_parallel_workers_per_gather = 0"
)
# The server ends the session of a machine that has vanished within ten seconds, and never ends it for being idle.
_LIFE_LOCK_SETTINGS = (
    "SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES ('tcp_keepalives_idle', '4'), "
    "('tcp_keepalives_interval', '2'), ('tcp_keepalives_count', '3'), ('tcp_user_timeout', '10000'), "
    "('idle_session_timeout', '0')) AS ours (name, wanted) USING (name)"
)
_HELD_LIFE_LOCKS = f"SELECT key FROM {ADVISORY_LOCKS} WHERE granted"
# The driver prepares a statement in one round trip and runs it in the next. Between them the session counts as active,
# so the server's timeout for idle transactions misses a client that froze there.
_IS_FROZEN = (
    "usename = current_user AND state = 'active' AND xact_start < query_start "
    "AND query ~ '^(SELECT|INSERT|UPDATE|DELETE|WITH).*litestar_queues'"
)


class _PostgresConnection(Connection):
    dialect = POSTGRES

    def __init__(self, scope: Scope, raw: Any, timeout: float) -> None:
        super().__init__(scope)
        self.raw = raw
        self.idle_since = time.monotonic()
        self.seniority = -self.idle_since
        self.life_locks: set[str] = set()
        self._timeout = timeout
        self._watchdog = Watchdog(raw.terminate)

    def execute(self, compiled: Compiled, params: dict[str, Any]) -> Coroutine[Any, Any, Rows]:
        args = [params[name] for name in compiled.names]
        rows = max([len(each) for each in args if type(each) is list], default=0)
        return self.answer(self.raw.fetch(compiled.sql, *args), rows)

    async def has_table(self, name: str) -> bool:
        return bool(await self.answer(self.raw.fetchval("SELECT to_regclass($1) IS NOT NULL", name)))

    def send(self, sql: str) -> Awaitable[object]:
        return self.answer(self.raw.execute(sql))

    async def answer(self, request: Awaitable[T], rows: int = 0) -> T:
        """Await a request. A server that stays silent is hung up on: asking it to cancel would hang too."""
        timeout = self._timeout + rows / _SLOWEST_ROWS_PER_SECOND
        self._watchdog.start(timeout)
        try:
            return await request
        except FAILURES:
            if self._watchdog.has_fired:
                raise TimeoutError(f"no answer within {timeout:.0f} seconds") from None
            raise
        finally:
            self._watchdog.stop()

    async def recover(self, error: BaseException) -> None:
        """After an operation has raised, roll back. A connection that is not fit to serve again is closed."""
        is_fit = False
        try:
            with suppress(*FAILURES):
                if spares_connection(error) and not self.raw.is_closed():
                    # A statement that the driver gave up half-way stays open on the server until the next one.
                    await self.send("ROLLBACK" if self.raw.is_in_transaction() else "SELECT")
                    is_fit = True
        finally:
            if not is_fit:
                self.raw.terminate()


def _life_lock_key(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{WAKE_CHANNEL}:{name}".encode(), digest_size=8).digest()) >> 1


async def _learn_array_types(raw: Any) -> None:
    """asyncpg turns JIT off and on again to look a type up. In a transaction, both happen in one server session."""
    kinds = ("bigint", "integer", "smallint", "boolean", "float8", "varchar", "bytea")
    await raw.execute("BEGIN")
    await raw.fetch("SELECT " + ", ".join(f"NULL::{kind}[]" for kind in kinds))
    await raw.execute("ROLLBACK")


class _Pool:
    """A round trip takes 24 µs through this and 34 through asyncpg's pool, which adds 4% to an enqueue."""

    def __init__(self, size: int, settings: str, timeout: float, lock_timeout: float | None = None) -> None:
        self.settings = f"{settings}; SET lock_timeout = '{lock_timeout or timeout + _LOCK_WAIT_PAST_TIMEOUT}s'"
        self.settings += "".join(f"; SET {name} = {to}" for name, to in KEEPALIVES.items())
        self.timeout = timeout
        self.free = asyncio.Semaphore(size)
        self.idle: list[_PostgresConnection] = []
        self.timed_out_at = 0.0

    def take(self) -> _PostgresConnection | None:
        while self.idle:
            connection = self.idle.pop()
            is_wanted = connection.life_locks or time.monotonic() - connection.idle_since < _LONGEST_IDLE
            if is_wanted and not connection.raw.is_closed():
                return connection
            connection.raw.terminate()
        return None

    def give_back(self, connection: _PostgresConnection) -> None:
        """The oldest is taken first. It has the most plans, and making one takes up to 7 ms."""
        connection.idle_since = time.monotonic()
        insort(self.idle, connection, key=_seniority)

    def clear(self) -> None:
        while self.idle:
            self.idle.pop().raw.terminate()


class PostgresDatabase(DirectDatabase):
    needs_gil = False

    def __init__(self, scope: Scope, connector: Connector, *, is_for_heartbeat: bool = False) -> None:
        super().__init__(connector.source.label, scope)
        self._connector = connector
        self._source = connector.source
        size, lock_timeout = (1, _RENEWAL_LOCK_TIMEOUT) if is_for_heartbeat else (_POOL_SIZE, None)
        self._general = _Pool(size, _GENERAL_SETTINGS, _STATEMENT_TIMEOUT, lock_timeout)
        self._reports = _Pool(_POOL_SIZE, _REPORT_SETTINGS, _REPORT_TIMEOUT)
        self._for_heartbeats: WeakSet[PostgresDatabase] = WeakSet()
        self._listening: asyncio.Task[None] | None = None

    def for_heartbeat(self) -> Self:
        self._for_heartbeats.add(database := type(self)(self.scope, self._connector, is_for_heartbeat=True))
        return database

    def disown(self) -> None:
        super().disown()
        self._connector.disown()

    async def hold_life_lock(self, name: str, on_cut: Callable[[], None] | None = None) -> bool:
        """Hold a session's advisory lock on the heartbeat connection. Behind a pooler no session is ours to hold it."""

        async def hold(db: _PostgresConnection) -> bool:
            if not (self._connector.is_behind_pooler or name in db.life_locks):
                # Shared, so that a former session of ours which the server has yet to end is not in the way.
                await db.send(f"{_LIFE_LOCK_SETTINGS}; SELECT pg_advisory_lock_shared({_life_lock_key(name)})")
                if on_cut and not db.life_locks:
                    db.raw.add_termination_listener(lambda _: on_cut())
                db.life_locks.add(name)
            return name in db.life_locks

        return await self.run(hold, Access.READ)

    async def release_life_lock(self, name: str) -> None:
        async def release(db: _PostgresConnection) -> None:
            if name in db.life_locks:
                await db.send(f"SELECT pg_advisory_unlock_shared({_life_lock_key(name)})")
                db.life_locks.remove(name)

        if self._connector.is_behind_pooler is False:
            await self.run(release, Access.READ)

    async def held_life_locks(self, names: Collection[str]) -> set[str]:
        keys = {key for (key,) in await self.run(lambda db: db.answer(db.raw.fetch(_HELD_LIFE_LOCKS)), Access.READ)}
        return {name for name in names if _life_lock_key(name) in keys}

    async def end_frozen_transactions(self) -> None:
        with suppress(StoreRefusedError):  # The role may not be allowed to.
            await self.run(lambda db: db.send(ending_silent_sessions(_IS_FROZEN, _STATEMENT_TIMEOUT)), Access.READ)

    async def run(self, work: Callable[[_PostgresConnection], Awaitable[T]], access: Access) -> T:
        own_loop = self.loop
        if asyncio.get_running_loop() is not (loop := self._connector.only_loop or own_loop):
            return await on_loop(loop, self.run(work, access))
        pool = self._reports if access is Access.REPORT else self._general
        tries_left, asked_at = _DEADLOCK_TRIES, time.monotonic()
        while True:
            try:
                async with pool.free:
                    # Or each call in line would wait out the timeouts of all those before it.
                    if pool.timed_out_at - asked_at > pool.timeout:
                        raise connection_failure(self.label, TimeoutError())
                    return await self._run_once(pool, work, _BEGINNINGS.get(access))
            except (StoreError, *FAILURES) as error:
                if (self._connector.only_loop or loop) is not loop:  # Connecting has just failed for want of it.
                    break
                if isinstance(error, StoreError):
                    raise
                if isinstance(error, asyncpg.TransactionRollbackError) and (tries_left := tries_left - 1):
                    continue
                if not spares_connection(error):
                    pool.clear()  # Whatever broke this connection has probably broken the others.
                if isinstance(error, TimeoutError):
                    pool.timed_out_at = time.monotonic()
                raise work_failure(self.label, error) from None
        return await self.run(work, access)

    async def _run_once(self, pool: _Pool, work: Callable[[_PostgresConnection], Awaitable[T]], begin: str | None) -> T:
        connection = pool.take() or await self._open(pool)
        if self._connector.is_behind_pooler and self._connector.settings:
            begin = f"{begin or _BEGIN}; {self._connector.apply_settings(local=True)}"
        try:
            if begin:
                await connection.send(begin)
            result = await work(connection)
            if begin:
                await connection.send("COMMIT")
        except BaseException as error:
            await connection.recover(error)
            raise
        finally:
            pool.give_back(connection)
            if self._closed:
                pool.clear()
        return result

    async def _open(self, pool: _Pool) -> _PostgresConnection:
        connection = _PostgresConnection(self.scope, await self._connector.open(_CONNECT_TIMEOUT), pool.timeout)
        raw = connection.raw
        try:
            if self._connector.is_behind_pooler:
                await connection.answer(_learn_array_types(raw))
            else:
                await connection.send(f"{self._connector.apply_settings(local=False)}; {pool.settings}")
        except BaseException:
            raw.terminate()
            raise
        return connection

    def listen(self, listener: Callable[[], None]) -> None:
        super().listen(listener)
        self._listening = self._listening or self.loop.create_task(self._keep_listening())

    async def _keep_listening(self) -> None:
        # Through a pooler, LISTEN would stay on a connection that others get next, and we would hear nothing.
        while not self._connector.is_behind_pooler:
            try:
                await self._listen_until_cut()
            except (StoreError, *FAILURES) as error:
                logger.debug("Not listening for wake-ups; polling carries on: %s", error)
            await asyncio.sleep(1)

    async def _listen_until_cut(self) -> None:
        cut = asyncio.Event()
        raw = await self._connector.open(_CONNECT_TIMEOUT)
        connection = _PostgresConnection(self.scope, raw, _STATEMENT_TIMEOUT)
        try:
            if self._connector.is_behind_pooler:
                return
            raw.add_termination_listener(lambda _: cut.set())
            await connection.answer(raw.add_listener(WAKE_CHANNEL, self._on_notification))
            self.wake()
            while not cut.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LISTENER_CHECK_INTERVAL):
                        await cut.wait()
                await connection.send("SELECT")
        finally:
            raw.terminate()

    def _on_notification(self, raw: object, pid: int, channel: str, namespace: str) -> None:
        if namespace == self.scope.namespace:
            self.wake()

    async def migrate(self, upgrade: Callable[[CoreConnection], None]) -> None:
        await Migration(self._connector, upgrade, _STATEMENT_TIMEOUT).run()

    async def close(self) -> None:
        self._closed = True
        if self._listening:
            self._listening.cancel()
            await asyncio.wait([self._listening])
        if (loop := self._connector.only_loop) is None:
            self._close_connections()
        elif loop is asyncio.get_running_loop():
            for database in (
                self,
                *self._for_heartbeats,
            ):  # This loop may be gone by the time the heartbeat closes its own.
                database._close_connections()
        else:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._close_connections)

    def _close_connections(self) -> None:
        self._closed = True
        self._general.clear()
        self._reports.clear()
