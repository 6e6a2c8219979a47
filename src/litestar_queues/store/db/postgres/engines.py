"""Connections to PostgreSQL that are made as an app's own engine makes them, but outside its pool."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.pool import PoolProxiedConnection

from litestar_queues.blocking import on_loop
from litestar_queues.errors import ConfigurationError
from litestar_queues.store.db.postgres.errors import FAILURES
from litestar_queues.store.db.postgres.libpq import LibpqSource
from litestar_queues.store.db.postgres.sources import Source
from litestar_queues.store.db.urls import describe

T = TypeVar("T")

# What an engine's hooks have set, with the role last. Formats are the driver's business, and a pooler sets them too.
_SESSION_SETTINGS = """
SELECT name, current_setting(name) FROM (
    SELECT name, 1 FROM pg_settings WHERE source = 'session' AND lower(name) NOT IN
        ('client_encoding', 'datestyle', 'intervalstyle', 'timezone', 'standard_conforming_strings', 'application_name')
    UNION ALL SELECT 'session_authorization', 2 FROM pg_stat_activity
        WHERE pid = pg_backend_pid() AND usename <> session_user
    UNION ALL SELECT 'role', 3 WHERE current_setting('role') <> 'none'
) AS changed (name, place) ORDER BY place
"""

_arguments_seen: ContextVar[list[dict[str, Any]]] = ContextVar("arguments_seen")


def source_of(engine: AsyncEngine) -> Source:
    if engine.dialect.driver == "asyncpg":
        return _AsyncpgEngine(engine)
    if engine.dialect.driver == "psycopg":
        return _PsycopgEngine(engine)
    raise ConfigurationError(
        f"queue_backend: the settings of a {engine.dialect.driver} engine cannot be read. "
        "Give an asyncpg or psycopg engine, or a URL."
    )


class _AsyncpgEngine(Source):
    """The engine makes each connection, so all its arguments and hooks apply."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.label = describe(engine.url)
        self.hosts = [self._connect]
        self.app_loop = asyncio.get_running_loop()
        self._engine = engine
        if not event.contains(engine.sync_engine, "do_connect", _note_arguments):
            event.listen(engine.sync_engine, "do_connect", _note_arguments)

    async def _connect(self) -> Any:
        seen: list[dict[str, Any]] = []
        token = _arguments_seen.set(seen)
        try:
            raw = await _with_connection(self._engine, _detach)
        except BaseException as error:
            if asyncio.get_running_loop() is not self.app_loop and not _is_plain(seen):
                self.needs_app_loop |= isinstance(error, _EngineError | asyncio.CancelledError)
            raise
        finally:
            _arguments_seen.reset(token)
        self.prefers_app_loop = not _is_plain(seen)
        return raw


def _note_arguments(dialect: object, record: object, args: object, arguments: dict[str, Any]) -> None:
    """The engine's last ``do_connect`` hook. It is not reached if a creator or another hook makes the connection."""
    _arguments_seen.get([]).append(arguments)


def _is_plain(seen: list[dict[str, Any]]) -> bool:
    """Whether the engine got as far as a call of asyncpg that awaits none of the app's code."""
    return bool(seen) and "async_creator_fn" not in seen[0] and not inspect.iscoroutinefunction(seen[0].get("password"))


def _detach(pooled: PoolProxiedConnection) -> Any:
    raw = pooled.driver_connection
    pooled.detach()
    return raw


class _PsycopgEngine(Source):
    """The engine connects first, and asyncpg follows with the parameters and settings that it ended up with."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.label = describe(engine.url)
        self.hosts = [self._connect]
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._latest: LibpqSource | None = None

    async def _connect(self) -> Any:
        # A lease must not wait for the app's loop, which a task may be blocking, unless its password has expired.
        if self._latest and asyncio.get_running_loop() is not self._loop:
            with suppress(*FAILURES):
                return await self._latest.hosts[0]()
        parameters, self.settings = await on_loop(self._loop, _with_connection(self._engine, _read_psycopg))
        if address := parameters.pop("hostaddr", None):
            parameters["host"] = await _name_or_address(parameters["host"], address)
        self._latest = LibpqSource(self.label, parameters, "the engine")
        return await self._latest.hosts[0]()


def _read_psycopg(pooled: PoolProxiedConnection) -> tuple[dict[str, str], dict[str, str]]:
    try:
        cursor = pooled.cursor()
        cursor.execute(_SESSION_SETTINGS)
        settings = {_text(name): _text(value) for name, value in cursor.fetchall()}
        pooled.rollback()
        raw: Any = pooled.driver_connection
        parameters = {
            _text(each.keyword): _text(each.val)
            for each in raw.pgconn.info
            # A default is kept only where a variable could otherwise take its place.
            if each.val and (each.val != each.compiled or each.keyword in (b"sslmode", b"channel_binding"))
        }
        parameters |= {"host": raw.info.host, "port": str(raw.info.port), "password": raw.info.password}
    finally:
        pooled.detach()
        pooled.close()
    # libpq has read these files already.
    parameters.pop("service", None)
    parameters.pop("servicefile", None)
    return parameters, settings


async def _name_or_address(name: str, address: str) -> str:
    """asyncpg takes only one. Certificates and proxies go by the name, so keep it if it leads to the same server."""
    with suppress(OSError):
        if address in {found[4][0] for found in await asyncio.get_running_loop().getaddrinfo(name, None)}:
            return name
    return address


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


class _EngineError(ConnectionError):
    """The app's own code failed while it was connecting."""


async def _with_connection(engine: AsyncEngine, use: Callable[[PoolProxiedConnection], T]) -> T:
    def connect(unused: object) -> T:
        pooled = engine.pool.recreate().connect()
        pooled.commit()  # Keeps what the engine's connect hooks have set.
        return use(pooled)

    try:
        # A session with no engine is SQLAlchemy's public way to run blocking code that awaits a driver.
        return await AsyncSession().run_sync(connect)
    except FAILURES:
        raise
    except Exception as error:
        if isinstance(error.__cause__, FAILURES):  # SQLAlchemy wraps asyncpg's errors.
            raise error.__cause__ from None
        raise _EngineError(f"the engine could not connect: {type(error).__name__}: {error}") from None
