"""Operations inside a caller's own SQLAlchemy transaction."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from inspect import iscoroutinefunction
from math import ceil
from pathlib import Path
from sqlite3 import SQLITE_BUSY
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Connection as CoreConnection
from sqlalchemy import Engine, false, func, inspect, select, update
from sqlalchemy.exc import OperationalError, StatementError
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from litestar_queues.errors import ConfigurationError, StoreBusyError
from litestar_queues.store.db.database import Connection, Database, Rows, Scope, Work, run_to_end
from litestar_queues.store.db.dialects import POSTGRES, SQLITE
from litestar_queues.store.db.migrations import read_schema
from litestar_queues.store.db.session_connections import commit_all_but, connections_of
from litestar_queues.store.db.sqlite.engines import guard_commit, guard_engine
from litestar_queues.store.db.statements import PARAMETER_PREFIX, Compiled, Dialect, statement
from litestar_queues.store.db.tables import jobs, meta, metadata

T = TypeVar("T")

_DIALECTS = {"postgresql": POSTGRES, "sqlite": SQLITE}
_NO_PRIVILEGE, _CONCURRENT_UPDATE = "42501", "40001"
_DEADLOCK, _LOCK_TIMEOUT = "40P01", "55P03"
_EMPTY_WRITE = update(meta).where(false()).values(version=meta.c.version)
_NO_SCHEMA_MAP = {"schema_translate_map": None}
TRANSACTION_ID = select(func.txid_current_if_assigned())
"""PostgreSQL gives a transaction an id at its first write."""


class _SessionConnection(Connection):
    def __init__(self, scope: Scope, connection: CoreConnection, schema: str | None) -> None:
        super().__init__(scope)
        self._schema = schema
        # Neither a tenant's search path nor an app's own map of schemas applies to the queue's tables.
        self._options = {"schema_translate_map": schema and {None: schema}}
        self.dialect = _DIALECTS[connection.dialect.name]
        self._connection = connection

    async def execute(self, compiled: Compiled, params: dict[str, Any]) -> Rows:
        given = {PARAMETER_PREFIX + name: params[name] for name in compiled.names if name not in compiled.defaults}
        try:
            result = self._connection.execute(compiled.core, given, execution_options=self._options)
        except StatementError as error:
            error.hide_parameters = True
            if self._schema and _has_state(error, _NO_PRIVILEGE):
                raise self._missing_grants(self._schema) from error
            if _has_state(error, _DEADLOCK):
                raise StoreBusyError(
                    "This transaction and another each held a key or a row that the other needed, so PostgreSQL ended "
                    "this one. Roll it back and run it again. To prevent that, have all transactions enqueue their "
                    "keys in the same order, such as sorted."
                ) from error
            raise
        return result.all() if result.returns_rows else []

    async def has_table(self, name: str) -> bool:
        return inspect(self._connection).has_table(name, self._schema)

    def _missing_grants(self, schema: str) -> ConfigurationError:
        schema = self._connection.dialect.identifier_preparer.quote_schema(schema)
        tables = ", ".join(f"{schema}.{name}" for name in metadata.tables)
        return ConfigurationError(
            "This session's role has no right to use the queue's tables. Roll back, and enqueue before SET ROLE or "
            "after RESET ROLE. Or, unless a public API uses the role, as Supabase's does 'authenticated', "
            "have the tables' owner run this with the role's name: "
            f"GRANT USAGE ON SCHEMA {schema} TO <role>; "
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO <role>; "
            f"GRANT USAGE ON SEQUENCE {schema}.{jobs.name}_id_seq TO <role>;"
        )


class CannotJoin(Exception):
    """A session's role or isolation level keeps it from the queue's rows. Its transaction is as it was."""


class Writer(NamedTuple):
    """A task's session, and that of its connections which has written to the queue's database."""

    session: AsyncSession | Session
    connection: CoreConnection


class Sessions:
    """Runs operations in sessions, once it is sure that a session is on the queue's database."""

    def __init__(self, database: Database, is_sqlite: bool) -> None:
        self._database = database
        self._kind = "sqlite" if is_sqlite else "postgresql"
        self._identity: tuple[str, str] | None = None
        self._schema: str | None = None
        self._is_ours: WeakKeyDictionary[Engine, bool] = WeakKeyDictionary()

    async def run(self, session: object, work: Work[T]) -> T:
        return await self._call(session, partial(self._run, work=work))

    def may_share_database(self, session: AsyncSession | Session) -> bool:
        """Whether a session is on the queue's database, as far as can be told without asking."""
        bind = sync_side_of(session).bind
        return bind is None or self._may_be_ours(bind.engine)

    async def has_writes(self, session: AsyncSession | Session) -> bool:
        return await self.find_writer([session]) is not None

    async def find_writer(self, sessions: Sequence[AsyncSession | Session]) -> Writer | None:
        """Flush a task's sessions, and return the last that has written to the queue's database."""
        found = None
        for session in sessions:
            if session.in_transaction() and (connection := await self._call(session, self._find_written)):
                found = Writer(session, connection)
        return found

    async def commit_others(self, sessions: Sequence[AsyncSession | Session], last: Writer | None) -> None:
        """Commit all but one transaction. That one ends the work, so nothing may be left to fail after it."""
        for session in sessions:
            if last is None or session is not last.session:
                await call_on(session.commit)
            elif len(connections_of(own := sync_side_of(session))) > 1 and not own.twophase:
                await self._call(session, partial(commit_all_but, last=last.connection))

    async def run_last(self, writer: Writer, work: Work[T], timeout: float) -> T:
        """Do the last work before a commit. If none comes within ``timeout`` seconds, the server rolls back."""
        run = partial(self._run_last, timeout=timeout) if self._schema else self._run
        return await self._call(writer.session, partial(run, work=work, core=writer.connection))

    async def _call(self, session: object, call: Callable[[Session], T]) -> T:
        if isinstance(session, async_scoped_session | scoped_session):
            session = session()
        if not isinstance(session, AsyncSession | Session):
            raise ConfigurationError(f"session must be a SQLAlchemy session, not a {type(session).__name__}.")
        if self._identity is None:
            [self._schema] = await self._database.read(_schema_of_tables)
            self._identity = await self._database.read(_identify)
        if isinstance(session, AsyncSession):
            return await session.run_sync(call)
        return await asyncio.to_thread(call, session)

    def _run(self, session: Session, work: Work[T], core: CoreConnection | None = None) -> T:
        try:
            return self._run_on(session, core or _writing_connection(session), work)
        except OperationalError as error:
            if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF != SQLITE_BUSY:
                raise
            raise StoreBusyError(
                f"Another writer kept {self._database.label} from this transaction. Roll it back and run it again. "
                "If that is frequent, keep the other transactions short, or raise the engine's timeout."
            ) from error

    def _run_on(self, session: Session, core: CoreConnection, work: Work[T]) -> T:
        if not self._is_on_our_database(core):
            is_private = self._database.is_private
            remedy = "a SQLite file or PostgreSQL that both use" if is_private else "the session's engine or config"
            raise ConfigurationError(
                f"This session is on another database than the queue, which is in {self._database.label}. "
                f"Give QueueConfig(queue_backend=) {remedy}, or leave session= out."
            )
        if not self._schema:
            guard_commit(core)
            # SQLite's driver begins only at a write, and until then what an operation has read could change.
            if not _has_begun(core):
                core.execute(_EMPTY_WRITE, execution_options=_NO_SCHEMA_MAP)
        return run_to_end(self._database.in_session(session, work)(self._wrap(core)))

    def _run_last(self, session: Session, work: Work[T], core: CoreConnection, timeout: float) -> T:
        # A frozen process would otherwise keep its job's row locked, and so keep the job from being recovered.
        core.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {ceil(timeout * 1000)}")
        core.exec_driver_sql("SAVEPOINT litestar_queues")  # The commit releases it, which saves a round trip.
        try:
            return self._run(session, work, core)
        except ConfigurationError as error:
            obstacle = str(error)
        except StatementError as error:
            if _has_state(error, _LOCK_TIMEOUT):
                raise StoreBusyError("Another open transaction holds a lock that this call needs.") from error
            if not is_serialization_failure(error):
                raise
            obstacle = "Use PostgreSQL's default isolation level, READ COMMITTED."
        core.exec_driver_sql("ROLLBACK TO SAVEPOINT litestar_queues")
        raise CannotJoin(obstacle)

    def _find_written(self, session: Session) -> CoreConnection | None:
        session.flush()
        return next(filter(self._has_writes, connections_of(session)), None)

    def _has_writes(self, core: CoreConnection) -> bool:
        if not self._may_be_ours(core.engine):
            return False
        if not self._schema:
            return _has_begun(core) and self._is_on_our_database(core) and _can_write(core)
        if core.scalar(TRANSACTION_ID) is None:
            return False
        try:
            with nullcontext() if core.engine in self._is_ours else core.begin_nested():
                return self._is_on_our_database(core)
        except ConfigurationError:  # The tables are there, and `run_last` reports the missing right.
            return True

    def _is_on_our_database(self, core: CoreConnection) -> bool:
        if core.engine not in self._is_ours:
            is_ours = self._may_be_ours(core.engine) and run_to_end(_identify(self._wrap(core))) == self._identity
            self._is_ours[core.engine] = is_ours
            if is_ours and self._identity and not self._schema:
                guard_engine(core.dialect, Path(self._identity[1]))
        return self._is_ours[core.engine]

    def _may_be_ours(self, engine: Engine) -> bool:
        return self._is_ours.get(engine, engine.name == self._kind)

    def _wrap(self, core: CoreConnection) -> Connection:
        return _SessionConnection(self._database.scope, core, self._schema)


def call_on(method: Callable[[], Any]) -> Awaitable[Any]:
    """Call a method of a session, async or sync, without blocking the loop."""
    return method() if iscoroutinefunction(method) else asyncio.to_thread(method)


def sync_side_of(session: AsyncSession | Session) -> Session:
    return session.sync_session if isinstance(session, AsyncSession) else session


def is_serialization_failure(error: StatementError) -> bool:
    return _has_state(error, _CONCURRENT_UPDATE)


def _writing_connection(session: Session) -> CoreConnection:
    """A session that routes reads to replicas goes by the kind of statement."""
    return session.connection(bind_arguments={"clause": _EMPTY_WRITE})


def _has_begun(sqlite: CoreConnection) -> bool:
    return bool(getattr(sqlite.connection.driver_connection, "in_transaction", True))


def _can_write(sqlite: CoreConnection) -> bool:
    """A transaction that has written holds the lock. One that has only read may be too old to get it."""
    with suppress(OperationalError):
        sqlite.execute(_EMPTY_WRITE, execution_options=_NO_SCHEMA_MAP)
        return True
    return False


def _has_state(error: StatementError, state: str) -> bool:
    return state in (getattr(error.orig, name, None) for name in ("sqlstate", "pgcode"))


async def _identify(db: Connection) -> tuple[str, str] | None:
    """Return what tells a database from all others. A copy has the same installation, but another name."""
    schema = await read_schema(db)
    return schema and (schema.installation, (await _database_name(db))[0])


@statement(str)
def _database_name(sql: Dialect) -> Any:
    return sql.database_name


@statement(str)
def _schema_of_tables(sql: Dialect) -> Any:
    return sql.schema_of(meta)
