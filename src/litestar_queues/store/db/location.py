"""From ``queue_backend``, in any of its forms, to a database."""

import os
from contextlib import suppress
from pathlib import Path

from sqlalchemy import URL, Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from litestar_queues.config.app_folder import file_of_app
from litestar_queues.config.queue import QueueBackend
from litestar_queues.errors import ConfigurationError
from litestar_queues.store.db.database import DirectDatabase, Scope
from litestar_queues.store.db.postgres.sources import Source
from litestar_queues.store.db.sqlite.database import SqliteDatabase
from litestar_queues.store.db.sqlite.engines import guard_engine
from litestar_queues.store.db.urls import parse_url

URL_VARIABLE = "LITESTAR_QUEUES_DATABASE_URL"
_DEFAULT_FILE = "litestar-queues.db"
_PLATFORMS_WITHOUT_A_LASTING_DISK = {
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
    "CLOUD_RUN_WORKER_POOL": "Cloud Run",
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
    "ECS_CONTAINER_METADATA_URI": "ECS",
    "ECS_CONTAINER_METADATA_URI_V4": "ECS",
    "AWS_LAMBDA_FUNCTION_NAME": "Lambda",
    "DYNO": "Heroku",
}
LOCK_TIMEOUT = 15.0
# In the app's own file, the likeliest holder of the lock is the caller, who should hear of it soon.
_SHARED_FILE_LOCK_TIMEOUT = 4.0


def open_database(backend: QueueBackend, scope: Scope) -> DirectDatabase:
    """Return the database that ``backend`` names. Nothing connects until it is used."""
    if backend is None:
        backend = os.environ.get(URL_VARIABLE, "").strip() or _default_file()
    engine = getattr(backend, "get_engine", lambda: backend)()
    lock_timeout = _SHARED_FILE_LOCK_TIMEOUT if isinstance(engine, AsyncEngine) else LOCK_TIMEOUT
    target = _find(engine)
    if isinstance(target, Source):
        # Spares SQLite's users the import of asyncpg.
        from litestar_queues.store.db.postgres.connector import Connector
        from litestar_queues.store.db.postgres.database import PostgresDatabase

        return PostgresDatabase(scope, Connector(target))
    path = target and target.expanduser().resolve()
    if path and isinstance(engine, AsyncEngine):
        guard_engine(engine.dialect, path)
    return SqliteDatabase(scope, path, lock_timeout)


def guard_if_shared(engine: Engine, database: DirectDatabase) -> None:
    """Guard an app's engine before its first statement, if its URL names the queue's file."""
    if isinstance(database, SqliteDatabase) and engine.name == "sqlite":
        with suppress(ConfigurationError):  # The queue could not have been given that URL.
            if isinstance(path := _find(engine.url), Path) and path.resolve() == database.path:
                guard_engine(engine.dialect, path.resolve())


def _find(backend: object) -> Source | Path | None:
    """Return a PostgreSQL database, a SQLite file, or ``None`` for SQLite in memory."""
    if isinstance(backend, AsyncEngine):
        if backend.dialect.name == "postgresql":
            from litestar_queues.store.db.postgres.engines import source_of

            return source_of(backend)
        backend = backend.url
    if isinstance(backend, URL):
        backend = backend.render_as_string(hide_password=False)
    if not isinstance(backend, str | Path):
        raise ConfigurationError(
            "queue_backend must be 'memory', a database URL, an AsyncEngine or a SQLAlchemyAsyncConfig, "
            f"not a {type(backend).__name__}."
        )
    return parse_url(backend) if isinstance(backend, str) else backend


def _default_file() -> Path:
    for variable, platform in _PLATFORMS_WITHOUT_A_LASTING_DISK.items():
        if os.environ.get(variable):
            raise ConfigurationError(
                f"On {platform} (${variable} is set) the default SQLite file would vanish with the instance, and its "
                f"jobs with it. Set ${URL_VARIABLE} or queue_backend= to PostgreSQL, or to a file on a lasting volume."
            )
    return file_of_app(_DEFAULT_FILE)
