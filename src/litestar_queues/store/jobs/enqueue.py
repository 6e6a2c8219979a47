"""Storing new jobs."""

from collections.abc import Mapping, Sequence, Sized
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Integer, Text, and_, case, func, select, true

from litestar_queues.jobs.options import JobTemplate, Limits
from litestar_queues.jobs.rows import JobRow, NewJob
from litestar_queues.jobs.states import BLOCKED, JobStatus
from litestar_queues.store.db.database import TEXT_PER_STATEMENT, Connection
from litestar_queues.store.db.statements import NAMESPACE, ColumnType, Dialect, constant, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import COLUMNS, get_active
from litestar_queues.store.jobs.transitions import note_waiting

_TEMPLATE: dict[str, ColumnType] = dict(
    zip(
        JobTemplate._fields,
        (Text, Text, Integer, Text, BigInteger, BigInteger, Text, BigInteger, BigInteger, Text),
        strict=True,
    )
)
_GIVEN = {name: param(name, kind) for name, kind in _TEMPLATE.items()}
_REST: dict[str, ColumnType] = dict(zip(NewJob._fields[1:], (Text, Text, Text, BigInteger), strict=True))


async def insert_alike(
    db: Connection, template: JobTemplate, payloads: list[str], limits: Limits | None = None
) -> tuple[list[int], int]:
    """Store jobs that differ only in their arguments. Return their ids, in order, and the time."""
    is_timed, fields = _spread(template)
    if len(payloads) == 1:
        [(job_id, now, _)] = await _insert_one(db, is_timed, payload=payloads[0], **fields)
        note_waiting(db, (job_id,))
        return [job_id], now
    # Of jobs that will wait on a limit, only the first is put where claims look. Its claim sees to the rest.
    parts = [(JobStatus.PENDING.value, payloads)]
    if limits and limits.defer_starts:
        parts = [(JobStatus.PENDING.value, payloads[:1]), (BLOCKED, payloads[1:])]
    stored = [
        await _ids_and_time(
            db, await _insert_alike(db, is_timed, status, len(parts) > 1, payloads=each, **fields), each
        )
        for status, part in parts
        for each in _in_statements(part)
    ]
    return list(chain.from_iterable(ids for ids, _ in stored)), stored[0][1]


def is_one_statement(payloads: Sequence[str], limits: Limits) -> bool:
    """Whether ``insert_alike`` can do without a transaction."""
    return not limits.defer_starts and sum(map(len, payloads)) <= TEXT_PER_STATEMENT


async def insert_mixed(db: Connection, new: Sequence[NewJob]) -> tuple[list[int], int]:
    """Store any jobs whose keys are known to be free. Return their ids, in order, and the time."""
    return await _ids_and_time(db, await _insert_mixed(db, rows=_flatten(new)), new)


async def insert_follow_ups(db: Connection, new: Sequence[tuple[JobTemplate, str | None, int]]) -> None:
    """Store jobs, given the template, payload and parent's id of each. With no payload, it has its parent's."""
    rows: list[tuple[object, ...]] = [(*template, payload, parent_id) for template, payload, parent_id in new]
    await _ids_and_time(db, await _insert_follow_ups(db, rows=rows), new)


async def insert_keyed(db: Connection, new: Sequence[NewJob]) -> list[tuple[JobRow, int]]:
    """For each job, return the active one with its key, storing it if there is none, and the time."""
    wanted: dict[str | None, NewJob] = {}
    for job in new:
        wanted.setdefault(job.key, job)
    found: dict[str | None, tuple[JobRow, int]] = {}
    # The holder of a key can end between the two statements, which frees the key for another round.
    while missing := [job for key, job in wanted.items() if key not in found]:
        found |= {job.key: (job, job.created_at) for job in await _insert_unless_taken(db, rows=_flatten(missing))}
        if taken := [job.key for job in missing if job.key and job.key not in found]:
            now = await db.now()
            found |= {job.key: (job, now) for job in await get_active(db, taken)}
    note_waiting(db, [job.id for job, _ in found.values()])
    return [found[job.key] for job in new]


@lru_cache(maxsize=16)
def _spread(template: JobTemplate) -> tuple[bool, dict[str, Any]]:
    return bool(template.delay) or template.run_at is not None or template.expires is not None, template._asdict()


def _in_statements(payloads: list[str]) -> list[list[str]]:
    if len(payloads) == 1 or sum(map(len, payloads)) <= TEXT_PER_STATEMENT:
        return [payloads]
    half = len(payloads) // 2
    return _in_statements(payloads[:half]) + _in_statements(payloads[half:])


def _flatten(new: Sequence[NewJob]) -> list[tuple[object, ...]]:
    return [job.template + job[1:] for job in new]


class _Inserted(NamedTuple):
    ids: list[int]
    now: int
    wake: object


async def _ids_and_time(db: Connection, returned: list[_Inserted], new: Sized) -> tuple[list[int], int]:
    if returned:
        ids, now = [job_id for part in returned for job_id in part.ids], returned[0].now
    else:
        [(joined, now)] = await _select_just_inserted(db, count=len(new))
        ids = list(map(int, joined.split(",")))
    ids.sort()  # They rise in the order of insertion, whichever order they come back in.
    note_waiting(db, ids)
    return ids, now


def _insert(sql: Dialect, given: Mapping[str, Any], is_timed: bool = True, due_status: str = "pending") -> Any:
    columns = {name: value for name, value in given.items() if name in jobs.c}
    columns |= {"namespace": NAMESPACE, "status": constant(due_status), "created_at": sql.now, "scheduled_at": sql.now}
    if is_timed:
        due = func.coalesce(given["run_at"], sql.now + given["delay"])
        status = case((due > sql.now, constant("scheduled")), else_=constant(due_status))
        columns |= {"status": status, "scheduled_at": due, "expires_at": due + given["expires"]}
    # Without a WHERE, SQLite would read ON CONFLICT as part of a join.
    return sql.insert(jobs).from_select(list(columns), select(*columns.values()).where(true()), include_defaults=False)


@statement(tuple[str, int])
def _select_just_inserted(sql: Dialect, *, count: int) -> Any:
    """For SQLite, where no other writer comes between the rows of one insert."""
    ours = select(jobs.c.id, jobs.c.created_at).where(jobs.c.id <= func.last_insert_rowid())
    job = ours.order_by(jobs.c.id.desc()).limit(count).subquery().c
    return select(sql.comma_separated(job.id), func.max(job.created_at))


@statement(tuple[int, int, object])
def _insert_one(sql: Dialect, /, is_timed: bool, *, payload: str, **template: object) -> Any:
    return _insert(sql, _GIVEN | {"payload": payload}, is_timed).returning(jobs.c.id, jobs.c.created_at, sql.wake)


@statement(_Inserted)
def _insert_alike(
    sql: Dialect, /, is_timed: bool, status: str, is_limited: bool, *, payloads: list[str], **template: object
) -> Any:
    given = _GIVEN | {"payload": sql.values(payloads).subquery().c.value}
    limit = {"limit_key": _GIVEN["task_name"]} if is_limited else {}
    return sql.returning_ids(_insert(sql, given | limit, is_timed, status))


@statement(_Inserted)
def _insert_mixed(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    return sql.returning_ids(_insert(sql, dict(sql.rows(**_TEMPLATE, **_REST).c.items())))


@statement(_Inserted)
def _insert_follow_ups(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    given, parent = dict(sql.rows(**_TEMPLATE, payload=Text, parent_id=BigInteger).c.items()), jobs.alias("parent")
    inherited = select(parent.c.payload).where(parent.c.id == given["parent_id"]).scalar_subquery()
    return sql.returning_ids(_insert(sql, given | {"payload": func.coalesce(given["payload"], inherited)}))


@statement(lambda *row: JobRow(*row[:-1]))
def _insert_unless_taken(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    insert = _insert(sql, dict(sql.rows(**_TEMPLATE, **_REST).c.items()))
    is_active = and_(jobs.c.key.is_not(None), jobs.c.finished_at.is_(None))
    unless_taken = insert.on_conflict_do_nothing(index_elements=["namespace", "key"], index_where=is_active)
    return unless_taken.returning(*COLUMNS, sql.wake)
