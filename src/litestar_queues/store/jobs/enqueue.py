"""Storing new jobs."""

from collections.abc import Mapping, Sequence, Sized
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Boolean, Integer, Text, case, func, select, true

from litestar_queues.jobs.journal import Lineage
from litestar_queues.jobs.options import JobTemplate, Limits
from litestar_queues.jobs.rows import JobRow, NewJob
from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.db.database import TEXT_PER_STATEMENT, Connection
from litestar_queues.store.db.statements import ColumnType, Dialect, constant, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import COLUMNS, shares_key
from litestar_queues.store.jobs.transitions import note_queued

_TEMPLATE: dict[str, ColumnType] = dict(
    zip(
        JobTemplate._fields,
        (Text, Text, Integer, Text, BigInteger, BigInteger, Text, BigInteger, BigInteger, Text),
        strict=True,
    )
)
_ALWAYS = true()
_GIVEN = {name: param(name, kind) for name, kind in _TEMPLATE.items()}
_LINEAGE = {name: param(name) for name in Lineage._fields}
_REST: dict[str, ColumnType] = dict(zip(NewJob._fields[1:], (Text, Text, Text, BigInteger, Text), strict=True))


async def insert_one(
    db: Connection, template: JobTemplate, payload: str, partition_key: str | None = None
) -> tuple[int, int]:
    """Store a job that has no key. Return its id and the time."""
    is_timed, fields = _spread(template)
    fields = fields | {"partition_key": partition_key} if partition_key else fields
    [(job_id, now, _)] = await _insert_one(db, is_timed, bool(partition_key), payload=payload, **fields)
    note_queued(db, (job_id,))
    return job_id, now


async def insert_alike(
    db: Connection,
    template: JobTemplate,
    payloads: list[str],
    limits: Limits | None = None,
    partition_keys: Sequence[str | None] = (),
    lineage: Lineage | None = None,
) -> tuple[list[int], list[int]]:
    """Store jobs that differ only in their arguments. Return their ids, in order, and the time of each.

    Of jobs that will wait on a limit, only the first is put where claims look. Its claim sees to the rest.
    """
    if len(payloads) == 1 and not lineage:
        job_id, now = await insert_one(db, template, payloads[0], *partition_keys)
        return [job_id], [now]
    is_timed, fields = _spread(template)
    fields = fields | lineage._asdict() if lineage else fields
    limit_keys = _lines_of(template, len(payloads), limits, partition_keys)
    is_blocked = (place > 0 and key is not None for place, key in enumerate(limit_keys))
    rows = list(zip(payloads, partition_keys or repeat(None), limit_keys, is_blocked, strict=False))
    ids, times = list[int](), list[int]()
    for part in _in_statements(payloads, 0, len(payloads)):
        if rows:
            returned = await _insert_in_lines(db, is_timed, bool(lineage), rows=rows[part], **fields)
        else:
            returned = await _insert_alike(db, is_timed, bool(lineage), payloads=payloads[part], **fields)
        stored, now = await _ids_and_time(db, returned, range(part.start, part.stop))
        ids += stored
        times += repeat(now, len(stored))
    return ids, times


def is_one_statement(payloads: Sequence[str]) -> bool:
    """Whether ``insert_alike`` can do without a transaction."""
    return sum(map(len, payloads)) <= TEXT_PER_STATEMENT


async def insert_mixed(db: Connection, new: Sequence[NewJob]) -> tuple[list[int], int]:
    """Store any jobs whose keys are known to be free. Return their ids, in order, and the time."""
    return await _ids_and_time(db, await _insert_mixed(db, rows=_flatten(new)), new)


async def insert_follow_ups(db: Connection, new: Sequence[tuple[JobTemplate, str | None, int]]) -> list[int]:
    """Store jobs, given the template, payload and parent's id of each. With no payload, it has its parent's."""
    rows: list[tuple[object, ...]] = [(*template, payload, parent_id) for template, payload, parent_id in new]
    return (await _ids_and_time(db, await _insert_follow_ups(db, rows=rows), new))[0]


async def insert_keyed(
    db: Connection, new: Sequence[tuple[NewJob, int, int | None]], *, are_first: bool
) -> list[JobRow]:
    """Store jobs, given the slot in its key and the ``max_wait`` of each. Return those whose slots were free.

    Those that are to be the first are stored only if no active job has their key.
    """
    return await _insert_keyed(db, are_first, rows=[(*job.template, *job[1:], *rest) for job, *rest in new])


@lru_cache(maxsize=16)
def _spread(template: JobTemplate) -> tuple[bool, dict[str, Any]]:
    return bool(template.delay) or template.run_at is not None or template.expires is not None, template._asdict()


def _lines_of(
    template: JobTemplate, count: int, limits: Limits | None, partition_keys: Sequence[str | None]
) -> list[str | None]:
    """Return the ``limit_key`` of each job of a batch, or nothing if no limit holds them."""
    if partition_keys:
        first = dict(zip(reversed(partition_keys), reversed(range(count)), strict=True))
        is_later = template.delay or template.run_at is not None
        return [None if is_later or first[key] == place else key for place, key in enumerate(partition_keys)]
    return [template.task_name] * count if limits and limits.defer_starts else []


def _in_statements(payloads: list[str], start: int, stop: int) -> list[slice]:
    if stop - start == 1 or is_one_statement(payloads[start:stop]):
        return [slice(start, stop)]
    half = (start + stop) // 2
    return _in_statements(payloads, start, half) + _in_statements(payloads, half, stop)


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
        [(last, now)] = await _select_just_inserted(db)
        ids = list(range(last + 1 - len(new), last + 1))
    ids.sort()  # They rise in the order of insertion, whichever order they come back in.
    note_queued(db, ids)
    return ids, now


def inserting(sql: Dialect, columns: Mapping[str, Any], *, only: Any) -> Any:
    """An INSERT of the job whose fields, and whose template's, are the parameters."""
    return _insert(sql, {**_GIVEN, **{name: param(name, kind) for name, kind in _REST.items()}, **columns}, only=only)


def _insert(sql: Dialect, given: Mapping[str, Any], is_timed: bool = True, only: Any = _ALWAYS, now: Any = None) -> Any:
    now = sql.now if now is None else now
    columns = {name: value for name, value in given.items() if name in jobs.c}
    status = constant("pending")
    if "is_blocked" in given:
        status = case((given["is_blocked"], constant(BLOCKED)), else_=status)
    columns |= {"status": status, "created_at": now, "scheduled_at": now}
    if is_timed:
        due = func.coalesce(given["run_at"], now + given["delay"])
        status = case((due > now, constant("scheduled")), else_=status)
        columns |= {"status": status, "scheduled_at": due, "expires_at": due + given["expires"]}
    return sql.insert_select(jobs, columns, only)


@statement(tuple[int, int])
def _select_just_inserted(sql: Dialect) -> Any:
    """For SQLite, where no other writer comes between the rows of one insert, and each takes the next id."""
    return select(jobs.c.id, jobs.c.created_at).where(jobs.c.id == func.last_insert_rowid())


@statement(tuple[int, int, object])
def _insert_one(sql: Dialect, /, is_timed: bool, has_partition: bool, *, payload: str, **template: object) -> Any:
    given = _GIVEN | {"payload": payload} | ({"partition_key": param("partition_key", Text)} if has_partition else {})
    insert = _insert(sql, given, is_timed, now=sql.now_for_one_row)
    return insert.returning(jobs.c.id, jobs.c.created_at, sql.wake_for_one_row)


@statement(_Inserted)
def _insert_alike(
    sql: Dialect, /, is_timed: bool, are_children: bool, *, payloads: list[str], **template: object
) -> Any:
    given = _GIVEN | {"payload": sql.values(payloads).subquery().c.value}
    return sql.returning_ids(_insert(sql, given | (_LINEAGE if are_children else {}), is_timed))


@statement(_Inserted)
def _insert_in_lines(
    sql: Dialect,
    /,
    is_timed: bool,
    are_children: bool,
    *,
    rows: list[tuple[str, str | None, str | None, bool]],
    **template: object,
) -> Any:
    given = dict(sql.rows(payload=Text, partition_key=Text, limit_key=Text, is_blocked=Boolean).c.items())
    return sql.returning_ids(_insert(sql, _GIVEN | given | (_LINEAGE if are_children else {}), is_timed))


@statement(_Inserted)
def _insert_mixed(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    return sql.returning_ids(_insert(sql, dict(sql.rows(**_TEMPLATE, **_REST).c.items())))


@statement(_Inserted)
def _insert_follow_ups(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    given, parent = dict(sql.rows(**_TEMPLATE, payload=Text, parent_id=BigInteger).c.items()), jobs.alias("parent")
    inherited = select(parent.c.payload).where(parent.c.id == given["parent_id"]).scalar_subquery()
    return sql.returning_ids(_insert(sql, given | {"payload": func.coalesce(given["payload"], inherited)}))


@statement(lambda *row: JobRow(*row[: len(COLUMNS)]))
def _insert_keyed(sql: Dialect, is_first: bool, *, rows: list[tuple[object, ...]]) -> Any:
    given: dict[str, Any] = dict(sql.rows(**_TEMPLATE, **_REST, key_slot=Integer, max_wait=BigInteger).c.items())
    max_wait = given.pop("max_wait")
    given["due_by"] = max_wait * constant(0) if is_first else sql.now + max_wait
    given["task_key"] = given.pop("key")
    insert = _insert(sql, given, only=~shares_key(given["task_key"], given["task_name"]) if is_first else _ALWAYS)
    return sql.waking(insert.on_conflict_do_nothing().returning(*COLUMNS))
