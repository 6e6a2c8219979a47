"""Storing new jobs."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Integer, Text, and_, case, func, select, true

from litestar_queues.jobs.options import JobTemplate, Limits
from litestar_queues.jobs.rows import JobRow, NewJob
from litestar_queues.store.db.database import TEXT_PER_STATEMENT, Connection, Rows
from litestar_queues.store.db.statements import NAMESPACE, ColumnType, Dialect, constant, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import COLUMNS, get_active

_TEMPLATE: dict[str, ColumnType] = dict(
    zip(
        JobTemplate._fields,
        (Text, Text, Integer, Text, BigInteger, BigInteger, Text, BigInteger, BigInteger),
        strict=True,
    )
)
_REST: dict[str, ColumnType] = dict(zip(NewJob._fields[1:], (Text, Text, Text, BigInteger), strict=True))


async def insert_alike(
    db: Connection, template: JobTemplate, payloads: list[str], limits: Limits | None = None
) -> tuple[list[int], int]:
    """Store jobs that differ only in their arguments. Return their ids, in order, and the time."""
    is_timed, fields = _spread(template)
    if len(payloads) == 1:
        [(job_id, now, _)] = await db.fetch(_insert_one.variant(is_timed), payload=payloads[0], **fields)
        return _left_waiting(db, [job_id]), now
    if is_large(payloads):
        half = len(payloads) // 2
        first, now = await insert_alike(db, template, payloads[:half])
        return first + (await insert_alike(db, template, payloads[half:]))[0], now
    returned = await db.fetch(_insert_alike.variant(is_timed), payloads=payloads, **fields)
    return await _ids_and_time(db, returned, len(payloads))


@lru_cache(maxsize=16)
def _spread(template: JobTemplate) -> tuple[bool, dict[str, Any]]:
    return bool(template.delay) or template.run_at is not None or template.expires is not None, template._asdict()


def is_one_statement(payloads: Sequence[str], limits: Limits) -> bool:
    return not is_large(payloads)


def is_large(payloads: Sequence[str]) -> bool:
    """Whether these take more than one statement, and so need a transaction."""
    return sum(map(len, payloads)) > TEXT_PER_STATEMENT


async def insert_mixed(db: Connection, new: Sequence[NewJob]) -> tuple[list[int], int]:
    """Store any jobs whose keys are known to be free. Return their ids, in order, and the time."""
    return await _ids_and_time(db, await db.fetch(_insert_mixed.variant(False), rows=_flatten(new)), len(new))


async def insert_keyed(db: Connection, new: Sequence[NewJob]) -> list[tuple[JobRow, int]]:
    """For each job, return the active one with its key, storing it if there is none, and the time."""
    wanted: dict[str | None, NewJob] = {}
    for job in new:
        wanted.setdefault(job.key, job)
    found: dict[str | None, tuple[JobRow, int]] = {}
    # The holder of a key can end between the two statements, which frees the key for another round.
    while missing := [job for key, job in wanted.items() if key not in found]:
        for *row, _ in await db.fetch(_insert_mixed.variant(True), rows=_flatten(missing)):
            stored = JobRow(*row)
            found[stored.key] = stored, stored.created_at
        if taken := [job.key for job in missing if job.key and job.key not in found]:
            now = await db.now()
            found.update({job.key: (job, now) for job in await get_active(db, taken)})
    _left_waiting(db, [job.id for job, _ in found.values()])
    return [found[job.key] for job in new]


def _flatten(new: Sequence[NewJob]) -> list[tuple[Any, ...]]:
    return [job.template + job[1:] for job in new]


async def _ids_and_time(db: Connection, returned: Rows, count: int) -> tuple[list[int], int]:
    if returned:
        ids, now = [job_id for row in returned for job_id in row[0]], returned[0][1]
    else:
        [(joined, now)] = await db.fetch(_select_just_inserted, count=count)
        ids = list(map(int, joined.split(",")))
    # Ids rise in the order of insertion, whichever order they come back in.
    return _left_waiting(db, sorted(ids)), now


def _left_waiting(db: Connection, ids: list[int]) -> list[int]:
    if db.left_waiting is not None:
        db.left_waiting += ids
    return ids


def _insert(sql: Dialect, given: Mapping[str, ColumnElement[Any]], is_timed: bool = True) -> Any:
    columns = {name: value for name, value in given.items() if name in jobs.c}
    columns |= {"namespace": NAMESPACE, "status": constant("pending"), "created_at": sql.now, "scheduled_at": sql.now}
    if is_timed:
        due = func.coalesce(given["run_at"], sql.now + given["delay"])
        status = case((due > sql.now, constant("scheduled")), else_=constant("pending"))
        columns |= {"status": status, "scheduled_at": due, "expires_at": due + given["expires"]}
    # Without a WHERE, SQLite would read ON CONFLICT as part of a join.
    return sql.insert(jobs).from_select(list(columns), select(*columns.values()).where(true()), include_defaults=False)


def _insert_from_template(sql: Dialect, payload: ColumnElement[str], is_timed: bool) -> Any:
    given = {name: param(name, kind) for name, kind in _TEMPLATE.items()} | {"payload": payload}
    return _insert(sql, given, is_timed)


@old_statement
def _select_just_inserted(sql: Dialect) -> Any:
    """For SQLite, where no other writer comes between the rows of one insert."""
    ours = select(jobs.c.id, jobs.c.created_at).where(jobs.c.id <= func.last_insert_rowid())
    job = ours.order_by(jobs.c.id.desc()).limit(param("count")).subquery().c
    return select(sql.comma_separated(job.id), func.max(job.created_at))


@old_statement
def _insert_one(sql: Dialect, is_timed: bool) -> Any:
    return _insert_from_template(sql, param("payload", Text), is_timed).returning(
        jobs.c.id, jobs.c.created_at, sql.wake
    )


@old_statement
def _insert_alike(sql: Dialect, is_timed: bool) -> Any:
    return sql.returning_ids(_insert_from_template(sql, sql.values("payloads", Text).subquery().c.value, is_timed))


@old_statement
def _insert_mixed(sql: Dialect, keys_may_be_taken: bool) -> Any:
    insert = _insert(sql, dict(sql.rows(**_TEMPLATE, **_REST).c.items()))
    if not keys_may_be_taken:
        return sql.returning_ids(insert)
    is_active = and_(jobs.c.key.is_not(None), jobs.c.finished_at.is_(None))
    unless_taken = insert.on_conflict_do_nothing(index_elements=["namespace", "key"], index_where=is_active)
    return unless_taken.returning(*COLUMNS, sql.wake)
