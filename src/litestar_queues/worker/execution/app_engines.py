"""What a job asks of an app's engine, since no caller is there to try again. The app's requests pay for none of it.

A pooled connection is pinged, because all of them die when the database restarts. On SQLite a transaction waits for the
write lock while others keep committing, because ten jobs at a time can outlast the driver's five seconds.
"""

import sqlite3
from contextlib import closing
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakSet

from sqlalchemy import Dialect, Engine, event
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.pool import ConnectionPoolEntry

from litestar_queues.store.db.location import LOCK_TIMEOUT
from litestar_queues.store.db.sqlite.engines import EXECUTES
from litestar_queues.tasks.context import active_job

_IS_NEW = "litestar_queues.is_new"
_prepared: WeakSet[Engine] = WeakSet()


def prepare_for_jobs(engine: Engine) -> None:
    if engine in _prepared:
        return
    _prepared.add(engine)
    if engine.name == "sqlite":
        for name in EXECUTES:
            event.listen(engine, name, partial(_execute_patiently, name))
    else:
        event.listen(engine, "connect", _note_new)
        event.listen(engine, "checkout", partial(_ping, engine.dialect), insert=True)  # The app's hooks may use it.


def _note_new(connection: object, entry: ConnectionPoolEntry) -> None:
    """A new connection is alive, and may be in a transaction that the app's hooks began, where a ping can fail."""
    entry.info[_IS_NEW] = True


def _ping(dialect: Dialect, connection: Any, entry: ConnectionPoolEntry, proxy: object) -> None:
    if entry.info.pop(_IS_NEW, False) or not active_job.get(None):
        return
    try:
        if dialect.driver == "asyncpg":  # The dialect's own ping takes three round trips, and a quarter of a quick job.
            connection.run_async(lambda driver: driver.execute("SELECT 1"))
        else:
            dialect.do_ping(connection)
    except Exception as error:
        raise DisconnectionError(type(error).__name__) from error  # The pool then connects anew.


def _execute_patiently(method: str, *args: Any) -> bool:
    """Run a job's statement that may begin a transaction, and say that it has been run. It has nothing to lose yet."""
    context = args[-1]
    pooled = context.root_connection.connection
    if not active_job.get(None) or pooled.driver_connection.in_transaction:
        return False
    version, give_up_at = None, monotonic() + LOCK_TIMEOUT
    while True:
        try:
            getattr(context.dialect, method)(*args)
            return True
        except sqlite3.OperationalError as error:
            if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                raise
            pooled.rollback()
            earlier, version = version, _data_version(pooled)
            if earlier not in (None, version):
                give_up_at = monotonic() + LOCK_TIMEOUT
            if monotonic() >= give_up_at:
                raise


def _data_version(pooled: Any) -> int:
    """It changes with each commit of another connection."""
    with closing(pooled.cursor()) as cursor:
        cursor.execute("PRAGMA data_version")
        return int(cursor.fetchone()[0])
