"""The live processes of a namespace. One row carries the lease of all the jobs that a worker holds."""

from typing import Any, Literal, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, and_, case, delete, exists, func, select, update

from litestar_queues.jobs.reports import WorkerInfo
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, or_replacing, statement
from litestar_queues.store.db.tables import processes
from litestar_queues.store.processes.recovery import is_lost
from litestar_queues.store.processes.signs_of_life import horizon, is_current, own_identity
from litestar_queues.times import SECOND, to_datetime
from litestar_queues.validation import MAX_BIG_INTEGER

_Role = Literal["worker", "problem", "declares"]
_FORGOTTEN_AFTER = 600 * SECOND
# A worker that has not said goodbye may be stalled, or idle between callbacks, and its row says how to tell.
_SILENT_FORGOTTEN_AFTER = 86_400 * SECOND


class WorkerProfile(msgspec.Struct):
    host: str
    pid: int
    queues: list[str] | None
    concurrency: int
    tasks: list[str]


class ProcessRecord(NamedTuple):
    """A worker, or a process that declares schedules: their fingerprints by task name."""

    id: str
    worker: WorkerProfile | None = None
    declares: dict[str, str] | None = None
    claims: bool = False
    """Whether it claims jobs, and so needs a life lock."""


class Renewal(NamedTuple):
    renewed: set[str]
    has_lost_jobs: bool
    declarers: tuple[int, int]
    """A digest that changes whenever a process that declares comes or goes."""
    epoch: str | None


def is_live(sql: Dialect, role: _Role) -> ColumnElement[bool]:
    """Matches the processes whose lease holds, and that have something in this column."""
    return and_(in_namespace(processes), is_current(sql, processes.c.lease_until), processes.c[role].is_not(None))


async def register(db: Connection, records: list[ProcessRecord], lease: int) -> None:
    def as_json(part: object) -> str | None:
        return None if part is None else msgspec.json.encode(part).decode()

    rows = [(each.id, as_json(each.worker), as_json(each.declares), own_identity()) for each in records]
    await _upsert(db, rows=rows, lease=lease)


async def renew(
    db: Connection, ids: list[str], lease: int, problem: str | None, lock_epoch: str | None = None
) -> Renewal:
    rows = await _renew(db, ids=ids, lease=lease, problem=problem, lock_epoch=lock_epoch)
    _, has_lost_jobs, declarers, newest_start, epoch = rows[0] if rows else (None, False, 0, 0, None)
    return Renewal({process_id for process_id, *_ in rows}, bool(has_lost_jobs), (declarers, newest_start), epoch)


async def live_workers(db: Connection) -> list[tuple[WorkerInfo, list[str]]]:
    """Return each live worker with the names of its tasks."""
    found = []
    for worker_id, started_at, stored in await _select_live(db, "worker"):
        fields = msgspec.structs.asdict(msgspec.json.decode(stored, type=WorkerProfile))
        tasks = fields.pop("tasks")
        found.append((WorkerInfo(id=worker_id, started_at=to_datetime(started_at), **fields), tasks))
    return found


async def live_problems(db: Connection) -> list[tuple[str, str]]:
    return [(process_id, problem) for process_id, _, problem in await _select_live(db, "problem")]


async def live_declarations(db: Connection, started_by: int = MAX_BIG_INTEGER) -> set[tuple[str, str]]:
    """Return the pairs of task name and fingerprint that some live process declares."""
    distinct = await _select_declarations(db, started_by=started_by)
    return {pair for stored in distinct for pair in msgspec.json.decode(stored).items()}


@statement()
def _upsert(sql: Dialect, *, rows: list[tuple[str, str | None, str | None, str | None]], lease: int) -> Any:
    times = {"started_at": sql.now, "lease_until": sql.now + lease}
    insert = sql.insert_rows(processes, ("id", "worker", "declares", "identity"), **times)
    return or_replacing(insert, "lease_until", "worker", "declares")


@statement(tuple[str, bool, int, int, str])
def _renew(sql: Dialect, *, ids: list[str], lease: int, problem: str | None, lock_epoch: str | None) -> Any:
    other = processes.alias("other")
    declarers = select().select_from(other).where(in_namespace(other), other.c.declares.is_not(None))
    return (
        update(processes)
        .where(sql.among(processes.c.id, sql.values(ids)))
        .values(lease_until=sql.now + lease, problem=problem, lock_epoch=lock_epoch)
        .values(back_at=case((is_current(sql, processes.c.lease_until), processes.c.back_at), else_=sql.now))
        .returning(
            processes.c.id,
            exists().where(is_lost(sql)),
            declarers.add_columns(func.count()).where(is_current(sql, other.c.lease_until)).scalar_subquery(),
            declarers.add_columns(func.max(other.c.started_at)).scalar_subquery(),
            sql.epoch,
        )
    )


@statement()
def deregister(sql: Dialect, *, ids: list[str]) -> Any:
    """End leases now. The rows stay a while, so that others notice even a process that came and went at once."""
    is_named = sql.among(processes.c.id, sql.values(ids))
    return update(processes).where(is_named).values(lease_until=sql.now - constant(1), lock_epoch=None)


@statement()
def forget_departed(sql: Dialect) -> Any:
    """A lease beyond the horizon goes too, or it would hold again when the clock caught up with it."""
    has_left = processes.c.lock_epoch.is_(None)
    kept_for = case((has_left, constant(_FORGOTTEN_AFTER)), else_=constant(_SILENT_FORGOTTEN_AFTER))
    is_recent = processes.c.lease_until.between(sql.now - kept_for, horizon(sql))
    return delete(processes).where(in_namespace(processes), ~is_recent)


@statement(str)
def _select_declarations(sql: Dialect, *, started_by: int) -> Any:
    return select(processes.c.declares).where(is_live(sql, "declares"), processes.c.started_at <= started_by).distinct()


@statement(tuple[str, int, str])
def _select_live(sql: Dialect, role: _Role, /) -> Any:
    return select(processes.c.id, processes.c.started_at, processes.c[role]).where(is_live(sql, role))
