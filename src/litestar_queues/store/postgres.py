"""Operations on PostgreSQL, over asyncpg connections that the app's own pool cannot starve."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Self, TypeAlias, TypeVar

import asyncpg
from sqlalchemy import Connection as CoreConnection
from sqlalchemy import NullPool, func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine

from litestar_queues.blocking import on_loop
from litestar_queues.errors import StoreBusyError, StoreError
from litestar_queues.store.database import Access, Connection, Database, Rows, Scope, Work
from litestar_queues.store.dialects import POSTGRES, WAKE_CHANNEL
from litestar_queues.store.statements import Compiled

T = TypeVar("T")
Connect: TypeAlias = Callable[..., Awaitable[Any]]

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
_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
_LOST_REPLIES = (TimeoutError, ConnectionResetError, asyncpg.ConnectionDoesNotExistError)

# A process that freezes in mid-transaction must not keep its locks. READ COMMITTED overrides a server's default.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'"
_BEGINNINGS = {Access.TRANSACTION: _BEGIN, Access.IMPATIENT: f"{_BEGIN}; SET LOCAL lock_timeout = '100ms'"}
# A queue's table changes faster than its statistics. Each statement has an index made for it, so leave no other choice.
_GENERAL_SETTINGS = (
    "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off; "
    "SET enable_sort = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off; "
    "SET default_transaction_isolation = 'read committed'"
)
_REPORT_SETTINGS = "SET plan_cache_mode = force_custom_plan; SET jit = off"


class _PostgresConnection(Connection):
    dialect = POSTGRES

    def __init__(self, scope: Scope, raw: Any, timeout: float) -> None:
        super().__init__(scope)
        self.raw = raw
        self.idle_since = 0.0
        self._timeout = timeout
        self._request: tuple[float, Sequence[object]] | None = None
        self._is_watched = self._has_timed_out = False

    def execute(self, compiled: Compiled, params: dict[str, Any]) -> Coroutine[Any, Any, Rows]:
        args = tuple(map(params.__getitem__, compiled.names))
        return self.answer(self.raw.fetch(compiled.sql, *args), args)

    async def has_table(self, name: str) -> bool:
        return bool(await self.answer(self.raw.fetchval("SELECT to_regclass($1) IS NOT NULL", name)))

    async def answer(self, request: Awaitable[T], args: Sequence[object] = ()) -> T:
        """Await a request. A server that stays silent is hung up on: asking it to cancel would hang too."""
        self._request = time.monotonic(), args
        if not self._is_watched:
            self._watch()
        try:
            return await request
        except _FAILURES:
            if self._has_timed_out:
                raise TimeoutError(f"no answer within {self._time_allowed(args):.0f} seconds") from None
            raise
        finally:
            self._request = None

    def _time_allowed(self, args: Sequence[object]) -> float:
        rows = max((len(each) for each in args if type(each) is list), default=0)
        return self._timeout + rows / _SLOWEST_ROWS_PER_SECOND

    def _watch(self) -> None:
        """Check on the request in flight each second, which is cheaper than a timer for each."""
        self._is_watched = self._request is not None
        if self._request is None:
            return
        asked_at, args = self._request
        if time.monotonic() - asked_at >= self._time_allowed(args):
            self._has_timed_out = True
            self.raw.terminate()
        else:
            asyncio.get_running_loop().call_later(1, self._watch)


class _Pool:
    def __init__(self, settings: str, timeout: float, lock_timeout: float | None = None) -> None:
        self.settings = f"{settings}; SET lock_timeout = '{lock_timeout or timeout + _LOCK_WAIT_PAST_TIMEOUT}s'"
        self.timeout = timeout
        self.slots = asyncio.Semaphore(_POOL_SIZE)
        self.idle: list[_PostgresConnection] = []
        self.timed_out_at = 0.0

    def take(self, now: float) -> _PostgresConnection | None:
        while self.idle:
            connection = self.idle.pop()
            if not connection.raw.is_closed() and now - connection.idle_since < _LONGEST_IDLE:
                return connection
            connection.raw.terminate()
        return None

    def clear(self) -> None:
        while self.idle:
            self.idle.pop().raw.terminate()


class PostgresDatabase(Database):
    def __init__(self, label: str, scope: Scope, connect: Connect, lock_timeout: float | None = None) -> None:
        super().__init__(label, scope)
        self._connect = connect
        self._general = _Pool(_GENERAL_SETTINGS, _STATEMENT_TIMEOUT, lock_timeout)
        self._reports = _Pool(_REPORT_SETTINGS, _REPORT_TIMEOUT)
        self._behind_pooler: bool | None = None
        self._listening: asyncio.Task[None] | None = None
        self._closed = False

    def twin(self) -> Self:
        return type(self)(self.label, self.scope, self._connect, _RENEWAL_LOCK_TIMEOUT)

    def expect_more(self) -> None:
        """Notifications are pushed, so there is no pace to change."""

    async def run(self, work: Work[T], access: Access) -> T:
        if asyncio.get_running_loop() is not self.loop:
            return await on_loop(self.loop, self.run(work, access))
        pool = self._reports if access is Access.REPORT else self._general
        tries_left, asked_at = _DEADLOCK_TRIES, time.monotonic()
        while True:
            try:
                async with pool.slots:
                    # Or each call in line would wait out the timeouts of all those before it.
                    if pool.timed_out_at - asked_at > pool.timeout:
                        raise self._failure(TimeoutError())
                    return await self._run_once(pool, work, _BEGINNINGS.get(access))
            except asyncpg.LockNotAvailableError:
                raise StoreBusyError("Another open transaction holds a lock that this call needs.") from None
            except asyncpg.TransactionRollbackError as error:
                if not (tries_left := tries_left - 1):
                    raise self._failure(error) from None
            except _FAILURES as error:
                # Whatever broke this connection has probably broken the others.
                pool.clear()
                if isinstance(error, TimeoutError):
                    pool.timed_out_at = time.monotonic()
                raise self._failure(error) from None

    async def _run_once(self, pool: _Pool, work: Work[T], begin: str | None) -> T:
        connection = pool.take(self.loop.time()) or await self._open(pool)
        raw = connection.raw
        try:
            if begin:
                await connection.answer(raw.execute(begin))
            result = await work(connection)
            if begin:
                await connection.answer(raw.execute("COMMIT"))
        except BaseException:
            raw.terminate()  # The server rolls back.
            raise
        connection.idle_since = self.loop.time()
        pool.idle.append(connection)
        if self._closed:
            pool.clear()
        return result

    async def _open(self, pool: _Pool) -> _PostgresConnection:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            raw = await self._open_raw()
            if not self._behind_pooler:
                await raw.execute(pool.settings)
        return _PostgresConnection(self.scope, raw, pool.timeout)

    async def _open_raw(self) -> Any:
        """Connect. Behind a pooler such as PgBouncer, no prepared statement or setting outlives a transaction."""
        raw = await self._connect(prepare=not self._behind_pooler)
        if self._behind_pooler is None:
            is_direct = await raw.execute(f"SELECT WHERE pg_backend_pid() = {raw.get_server_pid():d}") == "SELECT 1"
            if not is_direct:
                raw.terminate()
                raw = await self._connect(prepare=False)
            self._behind_pooler = not is_direct
        return raw

    def _failure(self, error: BaseException) -> StoreError:
        # Only the first line: the server's detail can quote a row.
        cause = str(error).partition("\n")[0] or "no answer in time"
        if isinstance(error, asyncpg.InternalClientError):  # Its own words name a state of the protocol.
            cause = "the connection was cut"
        is_in_doubt = isinstance(error, _LOST_REPLIES)
        verdict = "did not answer, so a write may have been stored or not" if is_in_doubt else "did not do the work"
        return StoreError(
            f"{self.label} {verdict}: {cause} ({type(error).__name__}). "
            "Check that it is running and that the URL is right."
        )

    def listen(self, listener: Callable[[], None]) -> None:
        super().listen(listener)
        self._listening = self._listening or self.loop.create_task(self._keep_listening())

    async def _keep_listening(self) -> None:
        while True:
            try:
                await self._listen_until_cut()
            except _FAILURES as error:
                logger.debug("Not listening for wake-ups; polling carries on: %s", self._failure(error))
            await asyncio.sleep(1)

    async def _listen_until_cut(self) -> None:
        cut = asyncio.Event()
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            raw = await self._open_raw()
        connection = _PostgresConnection(self.scope, raw, _STATEMENT_TIMEOUT)
        try:
            raw.add_termination_listener(lambda _: cut.set())
            await connection.answer(raw.add_listener(WAKE_CHANNEL, self._on_notification))
            self.wake()
            while not cut.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LISTENER_CHECK_INTERVAL):
                        await cut.wait()
                await connection.answer(raw.execute("SELECT"))
        finally:
            raw.terminate()

    def _on_notification(self, raw: object, pid: int, channel: str, namespace: str) -> None:
        if namespace == self.scope.namespace:
            self.wake()

    async def migrate(self, upgrade: Callable[[CoreConnection], None]) -> None:
        async def in_transaction() -> None:
            engine = create_async_engine(
                "postgresql+asyncpg://",
                async_creator=self._open_raw,
                poolclass=NullPool,
                isolation_level="READ COMMITTED",
            )
            async with engine.begin() as connection:
                await connection.execute(select(func.pg_advisory_xact_lock(func.hashtext(WAKE_CHANNEL))))
                await connection.run_sync(upgrade)

        try:
            await asyncio.to_thread(lambda: asyncio.run(in_transaction()))
        except (DBAPIError, *_FAILURES) as error:
            raise self._failure(getattr(error, "orig", error)) from None

    async def close(self) -> None:
        self._closed = True
        if self._listening:
            self._listening.cancel()
            await asyncio.wait([self._listening])
        self._general.clear()
        self._reports.clear()
