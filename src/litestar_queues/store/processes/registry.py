"""The live processes of a namespace. One row carries the lease of all the jobs that a worker holds."""

from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Text, and_, case, delete, exists, func, select, true, update

from litestar_queues.jobs.reports import WorkerInfo
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import NAMESPACE, Dialect, constant, in_namespace, old_statement, param
from litestar_queues.store.db.tables import jobs, processes
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.times import SECOND, to_datetime

_FORGOTTEN_AFTER = 600 * SECOND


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
    sync_tasks: list[str] | None = None
    """Of a member that claims jobs. They are stored only where it can hold no life lock."""


class Renewal(NamedTuple):
    renewed: set[str]
    has_lost_jobs: bool
    declarers: tuple[int, int]
    """A digest that changes whenever a process that declares comes or goes."""


def is_lost(sql: Dialect) -> ColumnElement[bool]:
    """Matches running jobs whose lease has ended. ``recovery`` decides whether they are taken."""
    owner = processes.alias("owner")
    return and_(
        has_status("running"),
        jobs.c.lease_until < sql.now,
        ~exists().where(owner.c.id == jobs.c.worker_id, owner.c.lease_until >= sql.now),
    )


async def register(db: Connection, members: list[ProcessRecord], lease: int) -> None:
    def as_json(part: object) -> str | None:
        return None if part is None else msgspec.json.encode(part).decode()

    rows = [(each.id, as_json(each.worker), as_json(each.declares), as_json(each.sync_tasks)) for each in members]
    await db.fetch(_announce, rows=rows, lease=lease)


async def renew(db: Connection, ids: list[str], lease: int, problem: str | None) -> Renewal:
    rows = await db.fetch(_renew, ids=ids, lease=lease, problem=problem)
    _, has_lost_jobs, live, newest = rows[0] if rows else (None, False, 0, 0)
    return Renewal({row[0] for row in rows}, bool(has_lost_jobs), (live, newest))


async def deregister(db: Connection, ids: list[str]) -> None:
    """End leases now. The rows stay a while, so that others notice even a process that came and went at once."""
    await db.fetch(_leave, ids=ids)


async def forget_departed(db: Connection) -> None:
    await db.fetch(_forget)


async def live_workers(db: Connection) -> list[tuple[WorkerInfo, list[str]]]:
    """Return each live worker with the names of its tasks."""
    found = []
    for worker_id, started_at, stored in await db.fetch(_select_live.variant("worker")):
        fields = msgspec.structs.asdict(msgspec.json.decode(stored, type=WorkerProfile))
        tasks = fields.pop("tasks")
        found.append((WorkerInfo(id=worker_id, started_at=to_datetime(started_at), **fields), tasks))
    return found


async def live_problems(db: Connection) -> list[tuple[str, str]]:
    return [(process_id, problem) for process_id, _, problem in await db.fetch(_select_live.variant("problem"))]


async def live_declarations(db: Connection) -> set[tuple[str, str]]:
    """Return the pairs of task name and fingerprint that some live process declares."""
    distinct = {stored for _, _, stored in await db.fetch(_select_live.variant("declares"))}
    return {pair for stored in distinct for pair in msgspec.json.decode(stored).items()}


@old_statement
def _announce(sql: Dialect) -> Any:
    given = sql.rows(id=Text, worker=Text, declares=Text, sync_tasks=Text)
    rows = select(NAMESPACE, sql.now, sql.now + param("lease"), given).where(true())
    insert = sql.insert(processes).from_select(["namespace", "started_at", "lease_until", *given.c.keys()], rows)
    changes = {name: insert.excluded[name] for name in ("lease_until", "worker", "declares", "sync_tasks")}
    return insert.on_conflict_do_update(index_elements=["id"], set_=changes)


@old_statement
def _renew(sql: Dialect) -> Any:
    other = processes.alias("other")
    declarers = select().select_from(other).where(in_namespace(other), other.c.declares.is_not(None))
    return (
        update(processes)
        .where(sql.among(processes.c.id, sql.values("ids", Text)))
        .values(lease_until=sql.now + param("lease"), problem=param("problem", Text))
        .values(back_at=case((processes.c.lease_until < sql.now, sql.now), else_=processes.c.back_at))
        .returning(
            processes.c.id,
            exists().where(is_lost(sql)),
            declarers.add_columns(func.count()).where(other.c.lease_until >= sql.now).scalar_subquery(),
            declarers.add_columns(func.max(other.c.started_at)).scalar_subquery(),
        )
    )


@old_statement
def _leave(sql: Dialect) -> Any:
    is_named = sql.among(processes.c.id, sql.values("ids", Text))
    return update(processes).where(is_named).values(lease_until=sql.now - constant(1))


@old_statement
def _forget(sql: Dialect) -> Any:
    is_long_gone = processes.c.lease_until < sql.now - constant(_FORGOTTEN_AFTER)
    return delete(processes).where(in_namespace(processes), is_long_gone)


@old_statement
def _select_live(sql: Dialect, role: str) -> Any:
    is_live = and_(in_namespace(processes), processes.c.lease_until >= sql.now, processes.c[role].is_not(None))
    return select(processes.c.id, processes.c.started_at, processes.c[role]).where(is_live)
