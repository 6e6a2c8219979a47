"""An app's own engine on the queue's file: its writes can be rolled back, its lock lasts, and its jobs reach the disk.

SQLAlchemy has no event for the moment after a commit or a rollback, so this wraps the engine's own dialect.
"""

import asyncio
import os
import re
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection, Dialect

from litestar_queues.store.db.sqlite.begins import begin_if_needed, outlast_savepoints
from litestar_queues.store.db.sqlite.file_locks import (
    ENGINE_LOCK,
    LAST_COMMIT,
    WRITE_LOCK,
    LockFile,
    needs_guard,
)
from litestar_queues.store.db.sqlite.files import SHM, WAL

if sys.platform == "darwin":
    import fcntl

_WRITE = re.compile(r"\s*(INSERT|UPDATE|DELETE|REPLACE|CREATE|ALTER|DROP|BEGIN\s+(IMMEDIATE|EXCLUSIVE))", re.IGNORECASE)

_PRAGMA = re.compile(r"\s*PRAGMA", re.IGNORECASE)
EXECUTES = ("do_execute", "do_executemany", "do_execute_no_params")
# Values of `PRAGMA synchronous`.
_NORMAL, _FULL = 1, 2
# Keys in the `info` of a connection.
_SYNCS_COMMITS, _MUST_BE_DURABLE = "litestar_queues.syncs_commits", "litestar_queues.must_be_durable"

_guarded: WeakSet[Dialect] = WeakSet()


def guard_engine(dialect: Dialect, path: Path) -> None:
    """From now on, guard the transactions of the engine that has this dialect. A second call does nothing."""
    if dialect in _guarded:
        return
    _guarded.add(dialect)

    def wrap(wrapper: Callable[..., None], *names: str) -> None:
        for name in names:
            setattr(dialect, name, partial(wrapper, getattr(dialect, name)))

    wrap(_roll_back_first, "do_terminate")
    if path.parent.is_dir() and needs_guard(path.parent):
        locks = _WriteLocks(f"{path}{SHM}")
        wrap(locks.execute, *EXECUTES)
        wrap(locks.commit, "do_commit")
        wrap(locks.end, "do_rollback", "do_close", "do_terminate")
    wrap(partial(_commit_or_roll_back, dialect), "do_commit")
    wrap(_execute_with_settings, *EXECUTES)
    wrap(_execute_in_transaction, *EXECUTES)
    wrap(partial(_commit_durably, f"{path}{WAL}", dialect.is_async), "do_commit")


def guard_commit(connection: Connection) -> None:
    """Have a guarded engine's transaction last until its commit, and that reach the disk before it returns."""
    connection.info[_MUST_BE_DURABLE] = True
    if connection.in_nested_transaction() and _SYNCS_COMMITS not in connection.info:  # It began before the guard.
        outlast_savepoints(connection)


def _execute_in_transaction(
    execute: Callable[..., None], cursor: Any, statement: str, *args: Any, **kwargs: Any
) -> None:
    begin_if_needed(cursor, statement, _context(args, kwargs))
    execute(cursor, statement, *args, **kwargs)


def _execute_with_settings(
    execute: Callable[..., None], cursor: Any, statement: str, *args: Any, **kwargs: Any
) -> None:
    pooled = _context(args, kwargs).root_connection.connection
    # Inside a transaction SQLite refuses to change `synchronous`, and takes `fullfsync` without applying it.
    if _SYNCS_COMMITS not in pooled.info and not pooled.driver_connection.in_transaction:
        pooled.info[_SYNCS_COMMITS] = _apply_settings(pooled) >= _FULL
    execute(cursor, statement, *args, **kwargs)
    if _PRAGMA.match(statement):
        pooled.info.pop(_SYNCS_COMMITS, None)


def _apply_settings(pooled: Any) -> int:
    """Make checkpoints durable, since any of them may move jobs out of the WAL. Return the level of ``synchronous``."""
    with closing(pooled.cursor()) as cursor:
        cursor.execute("PRAGMA fullfsync = ON")
        cursor.execute("PRAGMA synchronous")
        level = int(cursor.fetchone()[0])
        if level < _NORMAL:
            cursor.execute("PRAGMA synchronous = NORMAL")
    return level


def _commit_or_roll_back(dialect: Dialect, commit: Callable[[Any], None], pooled: Any) -> None:
    """When a deferred key fails a commit, SQLite keeps the transaction open, and the pool would hand it on."""
    try:
        commit(pooled)
    except sqlite3.Error:
        dialect.do_rollback(pooled)
        raise


def _commit_durably(wal_name: str, is_async: bool, commit: Callable[[Any], None], pooled: Any) -> None:
    """An app that chose ``synchronous = NORMAL`` keeps its speed in the transactions that the queue has no part in."""
    commit(pooled)
    if pooled.info.pop(_MUST_BE_DURABLE, False) and not pooled.info.get(_SYNCS_COMMITS):
        if is_async:
            pooled.dbapi_connection.run_async(lambda _: asyncio.to_thread(_sync, wal_name))
        else:
            _sync(wal_name)


def _sync(wal_name: str) -> None:
    with open(wal_name, "r+b", buffering=0) as wal:  # SQLite has no lock on this file, so closing it drops none.
        os.fsync(wal)
        if sys.platform == "darwin":
            with suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(wal, fcntl.F_FULLFSYNC)


def _context(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kwargs.get("context") or args[-1]


def _roll_back_first(terminate: Callable[[Any], None], connection: Any) -> None:
    """SQLAlchemy 2.0 leaves the cursor of a cancelled statement open, and SQLite then keeps its lock past the close."""
    try:
        with suppress(Exception):
            connection.rollback()
    finally:
        terminate(connection)


class _WriteLocks:
    """Doubles SQLite's write lock with a lasting one, from a transaction's first write to its end."""

    def __init__(self, index_name: str) -> None:
        self._index_name = index_name
        self._held: dict[object, LockFile] = {}

    def execute(self, execute: Callable[..., None], cursor: Any, statement: str, *args: Any, **kwargs: Any) -> None:
        run, context = partial(execute, cursor, statement, *args, **kwargs), _context(args, kwargs)
        pooled = context.root_connection.connection
        if pooled.dbapi_connection not in self._held and (context.is_crud or _WRITE.match(statement)):
            self._write_first(run, pooled)
        else:
            run()
        if not pooled.driver_connection.in_transaction:
            self._release(pooled)

    def commit(self, commit: Callable[[Any], None], connection: Any) -> None:
        commit(connection)  # If it fails, the transaction may still be open, and a rollback follows.
        self._release(connection)

    def end(self, end: Callable[[Any], None], connection: Any) -> None:
        try:
            end(connection)
        finally:
            self._release(connection)

    def _write_first(self, run: Callable[[], None], pooled: Any) -> None:
        try:
            index = LockFile.open(self._index_name)
        except FileNotFoundError:  # Nobody has the file open in WAL mode, so the queue is not using it.
            return run()
        canary, is_locked = index.place_canary(), False
        try:
            last_commit = _last_commit(index)
            run()
            is_locked = pooled.driver_connection.in_transaction and _double_lock(index, canary, last_commit)
        except BlockingIOError:
            pooled.dbapi_connection.rollback()
            raise sqlite3.OperationalError(
                "database is locked: other code in this process opened and closed the database's files during this "
                "statement, and another writer got in. Nothing was written. Run the transaction again."
            ) from None
        finally:
            index.unlock_as_process(canary)
            if is_locked:
                self._held[pooled.dbapi_connection] = index
            else:
                index.release()
        return None

    def _release(self, connection: Any) -> None:
        if index := self._held.pop(getattr(connection, "dbapi_connection", connection), None):
            index.release()


def _double_lock(index: LockFile, canary: int, last_commit: bytes) -> bool:
    """Say whether the statement took the write lock. Raise ``BlockingIOError`` if another writer may have had it."""
    latest = _last_commit(index)
    if index.is_locked_by_process(WRITE_LOCK):
        last_commit = latest
        index.share_as_process(WRITE_LOCK)
    elif index.is_locked_by_process(canary):
        return False  # It wrote to a temporary or an attached database.
    index.take(ENGINE_LOCK)
    index.share(WRITE_LOCK)
    if _last_commit(index) != last_commit:
        raise BlockingIOError
    return True


def _last_commit(index: LockFile) -> bytes:
    return os.pread(index.descriptor, LAST_COMMIT.stop, 0)
