"""Whether a worker is silent, as its lease tells, and whether it is then known to be dead.

One that is not may only be stalled, as by a task that holds the GIL.

A life lock that is gone proves a death, unless the server may have ended the session that held it. So with each renewal
a worker stores the *epoch* in which it holds its lock, and the server's epoch changes whenever it ends sessions.
Where the lock proves nothing, a process on the same machine can still look the worker up.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, select

from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.times import SECOND

LONGEST_LEASE = 3600
"""In seconds. No process renews its lease for longer, so one that ends later still was written by a wrong clock."""
_CLOCK_TOLERANCE = 60

NO_LOCK = ""
"""The epoch of a worker that holds no life lock. It is never the server's."""

_PROC = Path("/proc")
# Among the fields of /proc/PID/stat that follow the command's name.
_STATE, _START_TIME = 0, 19


def is_current(sql: Dialect, lease_until: ColumnElement[int]) -> ColumnElement[bool]:
    """Whether a lease holds. One that was written while the clock was far ahead has lapsed."""
    return lease_until.between(sql.now, horizon(sql))


def horizon(sql: Dialect) -> ColumnElement[int]:
    return sql.now + constant((LONGEST_LEASE + _CLOCK_TOLERANCE) * SECOND)


async def read_epoch(db: Connection) -> str:
    return (await _select_epoch(db))[0]


def own_identity() -> str | None:
    """Return what tells this process from all others, on any machine and at any time. Only Linux gives it."""
    with suppress(OSError):
        return _identity_of((_PROC / "self").readlink().name)
    return None


def has_ended_here(identity: str | None) -> bool:
    """Whether a process ran on this machine, and no longer does."""
    with suppress(OSError):
        if identity and identity.startswith(f"{_machine()} "):
            return _identity_of(identity.split()[-2]) != identity
    return False


def _machine() -> str:
    """Containers share a boot, and each numbers its own processes."""
    return f"{(_PROC / 'sys/kernel/random/boot_id').read_text().strip()} {(_PROC / 'self/ns/pid').readlink()}"


def _identity_of(pid: str) -> str | None:
    try:
        fields = (_PROC / pid / "stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[_STATE] == "Z" else f"{_machine()} {pid} {fields[_START_TIME]}"


@statement(str)
def _select_epoch(sql: Dialect) -> Any:
    return select(sql.epoch)
