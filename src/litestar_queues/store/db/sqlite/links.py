"""One connection to SQLite, with the care that its reads, writes and checkpoints need.

Before 3.51.3, a checkpoint that overlaps another connection's commit can corrupt the file
(https://sqlite.org/wal.html#walresetbug). So automatic checkpoints are off, and ours run with writers locked out.
"""

import os
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from litestar_queues.errors import StoreError
from litestar_queues.store.db.database import Connection, Rows, Scope
from litestar_queues.store.db.dialects import SQLITE
from litestar_queues.store.db.sqlite import stray_opens
from litestar_queues.store.db.sqlite.file_locks import (
    FREE_BYTES,
    LAST_COMMIT,
    WRITE_LOCK,
    LockFile,
    locks_can_be_dropped,
    needs_guard,
    size_if_locked,
)
from litestar_queues.store.db.sqlite.files import MAIN, PARTS, SHM, WAL, SqliteFiles
from litestar_queues.store.db.sqlite.write_turns import TURN_LOCK, WAITING_LOCK, WriteTurns
from litestar_queues.store.db.statements import Compiled

T = TypeVar("T")

# A checkpoint writes a page once, however many commits changed it. At SQLite's 4 MB, a backlog of many tasks drains
# a tenth slower. The file is cut back to this when it starts again.
_FULL_WAL = 8 * 1024 * 1024
# A commit that makes the file longer takes twice as long to sync, so it grows in steps, ahead of the commits.
_WAL_STEP = 256 * 1024
_SETTINGS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "temp_store = MEMORY",
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {_FULL_WAL}",
)

# Places in the database and in its WAL index, which all versions share: https://sqlite.org/walformat.html
_FORMAT_BYTE, _WAL_FORMAT = 18, b"\x02"
_SHARED_LOCK = (0x40000002, 510)
_CHECKPOINT_LOCK, _BACKFILL_LOCK, _IN_USE_LOCK = 121, 123, 128
_SALT, _BACKFILLED, _BACKFILL_BEGUN = slice(32, 40), slice(96, 100), slice(128, 132)
_INDEX_HEADER = 136
# Enough of the database to hold its tables' root pages.
_SAMPLE = 256 * 1024


def open_link(scope: Scope, files: SqliteFiles | None) -> "Link":
    if files is None:
        return Link(scope, ":memory:")
    files.check()
    with suppress(FileExistsError):
        files.path.touch(mode=0o600, exist_ok=False)
    if needs_guard(files.path.parent):
        return GuardedLink(scope, files)
    link = FileLink(scope, files)
    if locks_can_be_dropped():
        stray_opens.refuse(link, [files.names[MAIN], files.names[SHM]])
    return link


def _connect(path: Path | str) -> sqlite3.Connection:
    raw = sqlite3.connect(path, timeout=0, isolation_level=None, cached_statements=512)
    # On macOS, a plain fsync leaves data in the drive's cache. This covers checkpoints too.
    raw.execute("PRAGMA fullfsync = ON")
    return raw


class Link(Connection):
    """All that a database in memory needs. ``BlockingIOError`` means, as SQLite's "busy" does, to try again."""

    dialect = SQLITE

    def __init__(self, scope: Scope, path: Path | str) -> None:
        super().__init__(scope)
        self.raw = _connect(path)
        try:
            for setting in (*_SETTINGS, "schema_version"):  # The first read opens the WAL.
                self.raw.execute(f"PRAGMA {setting}").fetchall()
        except sqlite3.Error:
            self.raw.close()
            raise

    async def execute(self, compiled: Compiled, params: dict[str, Any]) -> Rows:
        return self.raw.execute(compiled.sql, [params[name] for name in compiled.names]).fetchall()

    async def has_table(self, name: str) -> bool:
        return bool(self.raw.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall())

    def read(self, call: Callable[[], T], *, is_long: bool) -> T:
        return call()

    def write(self, call: Callable[[], T]) -> T:
        with self.raw:
            self.raw.execute("BEGIN IMMEDIATE")
            return call()

    def data_version(self) -> int:
        """A number that changes when another connection commits."""
        return int(self.raw.execute("PRAGMA data_version").fetchone()[0])

    def tidy(self) -> None:
        """Do what a write has left until its caller has the answer. This must follow each write."""

    def close(self) -> None:
        self.raw.close()


class FileLink(Link):
    """Answers only from, and acknowledges only what is in, the files that the path names."""

    def __init__(self, scope: Scope, files: SqliteFiles) -> None:
        super().__init__(scope, files.path)
        self._files = files
        self._is_wal_full = False
        files.remember()

    def read(self, call: Callable[[], T], *, is_long: bool) -> T:
        self._check(*PARTS)
        return call()

    def write(self, call: Callable[[], T]) -> T:
        # Under another index, others may be writing where this connection would.
        self._check(SHM)
        result = super().write(call)
        self._is_wal_full = self._check(MAIN, WAL)[1].st_size > _FULL_WAL
        return result

    def tidy(self) -> None:
        if self._is_wal_full:
            self._is_wal_full = False
            with suppress(sqlite3.Error, OSError, StoreError):  # The next write tries again, or reports the damage.
                self._checkpoint_without_writers()

    def close(self) -> None:
        with suppress(StoreError, OSError):
            self._check(*PARTS)
        super().close()
        stray_opens.allow(self)

    def _check(self, *parts: str) -> list[os.stat_result]:
        try:
            return self._files.check(parts)
        except StoreError:
            # This saves a deleted WAL's jobs, and keeps an old WAL from being applied to a new database.
            if self._files.is_wal_stranded:
                self._empty_wal()
            raise

    def _checkpoint_without_writers(self) -> None:
        with closing(_connect(self._files.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            self._checkpoint("PASSIVE")

    def _empty_wal(self) -> None:
        self._checkpoint("TRUNCATE")

    def _checkpoint(self, mode: str) -> None:
        with suppress(sqlite3.Error):  # What is committed is safe in the WAL, and the next write tries again.
            self.raw.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()


class GuardedLink(FileLink):
    """Doubles SQLite's locks with ones that last when a task, such as a backup, opens and closes the files."""

    def __init__(self, scope: Scope, files: SqliteFiles) -> None:
        with ExitStack() as undo:
            self._main = LockFile.open(files.names[MAIN])
            undo.callback(self._main.release)
            # Keeps a process that closes from taking itself for the last, and deleting the WAL.
            self._main.share(*_SHARED_LOCK)
            _refuse_mixed_files(files, self._main)
            if os.pread(self._main.descriptor, 1, _FORMAT_BYTE) != _WAL_FORMAT:
                self._main.unlock()
                with closing(_connect(files.path)) as raw:
                    raw.execute("PRAGMA journal_mode = WAL").fetchall()
                self._main.share(*_SHARED_LOCK)
            with suppress(FileExistsError):
                Path(files.names[SHM]).touch(mode=0o600, exist_ok=False)  # SQLite gives it the database's mode.
            self._index = LockFile.open(files.names[SHM])
            undo.callback(self._index.release)
            _join_index(self._index)
            super().__init__(scope, files)
            undo.callback(self.raw.close)
            self._index.share(_IN_USE_LOCK)
            self._index.unlock(TURN_LOCK, 1)
            self._header = self._index.map(_INDEX_HEADER)
            self._wal = LockFile.open(files.names[WAL])
            undo.callback(self._wal.release)
            self._badge = _badge(files)
            for file in (self._main, self._index, self._wal):
                file.share(self._badge)
            undo.pop_all()
        self._turns = WriteTurns(self._index)
        self._seen: tuple[bytes, int, tuple[int, int]] = (b"", 0, (0, 0))
        self._version = (b"", 0)

    def read(self, call: Callable[[], T], *, is_long: bool) -> T:
        """If SQLite's lock is dropped, a checkpoint can change pages under a read. Notice one, or keep it out."""
        self._check(*PARTS)
        if not is_long:
            before = self._checkpoint_state()
            try:
                result = call()
            except Exception:
                if self._checkpoint_state() == before:
                    raise
            else:
                if self._checkpoint_state() == before:
                    return result
        self._index.share(_BACKFILL_LOCK)
        try:
            return call()
        finally:
            self._index.unlock(_BACKFILL_LOCK, 1)

    def write(self, call: Callable[[], T]) -> T:
        self._check(SHM)
        try:
            with self.raw:
                self._begin()
                self._turns.note_served()
                state = self._checkpoint_state()
                result = call()
            self._notice_overwrite(state, *self._check(MAIN))
            size = self._check_wal()
            self._is_wal_full = size > _FULL_WAL
            if size % _WAL_STEP and not self._is_wal_full:
                with suppress(OSError):  # Zeros are no frames, so SQLite takes them for the end.
                    os.pwrite(self._wal.descriptor, bytes(-size % _WAL_STEP), size)
        finally:
            if not self._is_wal_full:  # Or the turn lasts through the checkpoint.
                self._turns.end()
        return result

    def data_version(self) -> int:
        # Asking SQLite at each look would cost an idle worker 0.4% of a core.
        if (last_commit := self._header[LAST_COMMIT]) != self._version[0]:
            self._version = (last_commit, super().data_version())
        return self._version[1]

    def close(self) -> None:
        with suppress(StoreError, OSError):
            self._check(*PARTS)
        # The last to close writes its WAL into the database. With damaged files, our lock stays to prevent that.
        if not self._files.damage:
            with suppress(BlockingIOError):
                self._main.share_as_process(*_SHARED_LOCK)
                self._index.share_as_process(_IN_USE_LOCK)
            self._index.unlock()
            self._main.unlock()
        self.raw.close()
        for file in (self._wal, self._index, self._main):
            file.release()

    def _begin(self) -> None:
        """Begin a transaction that keeps out all other writers and checkpoints, whatever becomes of SQLite's lock."""
        self._turns.take()
        last_commit = self._header[LAST_COMMIT]
        try:
            self.raw.execute("BEGIN IMMEDIATE")
            # SQLite's writers need the byte to themselves, so a shared lock bars them too, and ours can join that.
            self._index.share_as_process(WRITE_LOCK)
            self._index.share(WAITING_LOCK, 4)
        finally:
            if self._header[LAST_COMMIT] != last_commit:  # Another program may have slipped in.
                raise BlockingIOError

    def _check_wal(self) -> int:
        """Know the WAL by our badge, and return its size.

        After a ``stat``, Linux 6.13 and later store a file's times at its next write, which adds 40 µs to each commit.
        """
        return size_if_locked(self._files.names[WAL], self._badge) or self._check(WAL)[0].st_size

    def _checkpoint_without_writers(self) -> None:
        try:
            self._index.unlock(_CHECKPOINT_LOCK, 1)
            self._checkpoint("PASSIVE")
            self._notice_overwrite(self._checkpoint_state(), os.fstat(self._main.descriptor))
        finally:
            self._turns.end()

    def _empty_wal(self) -> None:
        self._turns.end()
        super()._empty_wal()

    def _checkpoint_state(self) -> bytes:
        header = self._header
        return header[_BACKFILLED] + header[_BACKFILL_BEGUN] + header[_SALT]

    def _notice_overwrite(self, state: bytes, main: os.stat_result) -> None:
        """Only checkpoints write to the database, so a change without one is a copy over it."""
        seen_state, seen_time, seen_sample = self._seen
        sample = seen_sample
        if main.st_mtime_ns != seen_time or state != seen_state:
            sample = (main.st_size, zlib.crc32(os.pread(self._main.descriptor, _SAMPLE, 0)))
            is_settled = state[:4] == state[4:8]
            if sample != seen_sample and state == seen_state == self._checkpoint_state() and is_settled:
                raise self._files.damaged(MAIN, "overwritten")
        self._seen = (state, main.st_mtime_ns, sample)


def _join_index(index: LockFile) -> None:
    """Keep a process that opens later from taking itself for the first, and emptying the index under us.

    This comes before SQLite opens it, so SQLite never takes itself for the first either, and that part falls to us.
    """
    try:
        index.take(_IN_USE_LOCK)
    except BlockingIOError:
        pass
    except OSError:  # A connection that can only read must not vouch for an index that it cannot mend.
        return
    else:
        # What a crash left cannot be trusted. With no header, SQLite builds the index again, and no writer may overlap.
        index.take(TURN_LOCK)
        if os.fstat(index.descriptor).st_size:
            os.pwrite(index.descriptor, bytes(_INDEX_HEADER), 0)
    index.share(_IN_USE_LOCK)


def _badge(files: SqliteFiles) -> int:
    """Return the byte that a connection locks to tell others which three files it has open."""
    return FREE_BYTES + zlib.crc32(repr([(found := files.find(part)) and found.st_ino for part in PARTS]).encode())


def _refuse_mixed_files(files: SqliteFiles, main: LockFile) -> None:
    badges = {main.find_lock(FREE_BYTES)}
    with suppress(FileNotFoundError):
        index = LockFile.open(files.names[SHM])
        badges.add(index.find_lock(FREE_BYTES))
        index.release()
    if badges - {None, _badge(files)}:
        raise StoreError(
            f"Another process has {files.path} open, but not the same three files: it, its {WAL} or its {SHM} was "
            "deleted or replaced, or they are mounted apart. Stop that process first, and share the whole folder."
        )
