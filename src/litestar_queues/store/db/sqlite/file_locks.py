"""Linux's open file description locks, on files that SQLite has open too.

Closing any descriptor of a file drops all the process's POSIX locks on it, which are the kind that SQLite takes.
These outlast that, and they conflict with POSIX locks, even those of the same process.
"""

import errno
import mmap
import os
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")
# SQLite locks nothing from here on.
FREE_BYTES = 1 << 40

_in_use: set["LockFile"] = set()
_idle: set["LockFile"] = set()
# A lock lives as long as any copy of its descriptor, so a forked child must know of every one, and close it.
_no_fork = threading.Lock()


def has_lasting_locks(folder: Path) -> bool:
    if sys.platform != "linux":
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    except OSError as error:
        return error.errno != errno.EINVAL
    finally:
        os.close(descriptor)
    return True


class LockFile:
    """A descriptor to lock bytes through. A lock that cannot be had at once raises ``BlockingIOError``."""

    def __init__(self, name: str) -> None:
        self.descriptor = os.open(name, os.O_RDWR if os.access(name, os.W_OK) else os.O_RDONLY)
        self._status = os.fstat(self.descriptor)
        self._mapped: mmap.mmap | None = None

    @classmethod
    def open(cls, name: str) -> "LockFile":
        status = Path(name).stat()
        with _no_fork:
            file = next((each for each in _idle if os.path.samestat(each._status, status)), None) or cls(name)
            _idle.discard(file)
            _in_use.add(file)
        return file

    def map(self, length: int) -> mmap.mmap:
        with _no_fork:
            self._mapped = self._mapped or mmap.mmap(self.descriptor, length, access=mmap.ACCESS_READ)
        return self._mapped

    def take(self, start: int, length: int = 1) -> None:
        self._set(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, start, length)

    def share(self, start: int, length: int = 1) -> None:
        self._set(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, start, length)

    def share_as_process(self, start: int, length: int = 1) -> None:
        """Take a POSIX lock, which replaces whatever SQLite holds on these bytes."""
        self._set(fcntl.F_SETLK, fcntl.F_RDLCK, start, length)

    def unlock(self, start: int = 0, length: int = 0) -> None:
        self._set(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, start, length)

    def find_lock(self, start: int) -> int | None:
        """Return where somebody's lock begins, from ``start`` on."""
        kind, _, found, *_ = _FLOCK.unpack(self._set(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, 0))
        return None if kind == fcntl.F_UNLCK else int(found)

    def release(self) -> None:
        """Unlock everything. Descriptors are closed only once nobody has a lock that closing might drop."""
        self.unlock()
        with _no_fork:
            _in_use.remove(self)
            _idle.add(self)
            for file in list(_idle):
                with suppress(OSError):
                    file.take(0, FREE_BYTES)
                    _idle.remove(file)
                    file._close()

    def _set(self, command: int, kind: int, start: int, length: int) -> bytes:
        return fcntl.fcntl(self.descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def _close(self) -> None:
        if self._mapped:
            self._mapped.close()
        os.close(self.descriptor)


def _disown() -> None:
    for files in (_in_use, _idle):
        while files:
            files.pop()._close()
    _no_fork.release()


if sys.platform != "win32":
    os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_disown)
