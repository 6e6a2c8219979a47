"""Operations inside a caller's own SQLAlchemy transaction."""

import asyncio
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import Connection as CoreConnection
from sqlalchemy import Engine, inspect
from sqlalchemy.exc import StatementError
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from litestar_queues.errors import ConfigurationError
from litestar_queues.store.db.database import Connection, Database, Rows, Scope, Work, run_to_end
from litestar_queues.store.db.dialects import POSTGRES, SQLITE
from litestar_queues.store.db.migrations import read_schema
from litestar_queues.store.db.sqlite.database import SqliteDatabase
from litestar_queues.store.db.statements import PARAMETER_PREFIX, Compiled, Dialect, statement
from litestar_queues.store.db.tables import jobs, meta, metadata

T = TypeVar("T")

_DIALECTS = {"postgresql": POSTGRES, "sqlite": SQLITE}
_NO_PRIVILEGE = "42501"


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
            if self._schema and _NO_PRIVILEGE in (getattr(error.orig, name, None) for name in ("sqlstate", "pgcode")):
                raise self._missing_grants(self._schema) from error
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


class Sessions:
    """Runs operations in sessions, once it is sure that a session is on the queue's database."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._identity: tuple[str, str] | None = None
        self._schema: str | None = None
        self._checked: WeakSet[Engine] = WeakSet()

    async def run(self, session: object, work: Work[T]) -> T:
        if isinstance(session, async_scoped_session | scoped_session):
            session = session()
        if not isinstance(session, AsyncSession | Session):
            raise ConfigurationError(f"session must be a SQLAlchemy session, not a {type(session).__name__}.")
        if self._identity is None:
            [self._schema] = await self._database.read(_schema_of_tables)
            self._identity = await self._database.read(_identify)
        if isinstance(session, AsyncSession):
            return await session.run_sync(self._run, work)
        return await asyncio.to_thread(self._run, session, work)

    def _run(self, session: Session, work: Work[T]) -> T:
        core = session.connection()
        is_same_kind = core.dialect.name == ("postgresql" if self._schema else "sqlite")
        connection = _SessionConnection(self._database.scope, core, self._schema) if is_same_kind else None
        if connection is None or (
            core.engine not in self._checked and run_to_end(_identify(connection)) != self._identity
        ):
            is_private = isinstance(self._database, SqliteDatabase) and self._database.path is None
            remedy = "a SQLite file or PostgreSQL that both use" if is_private else "the session's engine or config"
            raise ConfigurationError(
                f"This session is on another database than the queue, which is in {self._database.label}. "
                f"Give QueueConfig(queue_backend=) {remedy}, or leave session= out."
            )
        self._checked.add(core.engine)
        return run_to_end(self._database.in_session(session, work)(connection))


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
