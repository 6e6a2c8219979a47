"""Reading and writing journals. An attempt writes only while it holds its job."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, and_, case, delete, func, null, select, true, update

from litestar_queues.jobs.journal import Entry
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.steps import STEPS_ON_RECORD, StepPage, StepRecord
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, param, statement, types_of
from litestar_queues.store.db.tables import jobs, signals, steps
from litestar_queues.store.jobs import job_rows

_FIELDS = Entry.__struct_fields__
COLUMNS = [steps.c[name] for name in _FIELDS]
# The rest are the store's own.
_WRITTEN = [name for name in _FIELDS if name not in ("finished_at", "is_outdated", "undo_state", "children_ended")]
_written_fields = attrgetter(*_WRITTEN)
# All that differs between steps that complete at their first try, as most do. Sending only that saves a fifth of the
# time of a batch of 50.
_OF_RESULT = ("number", "name", "arguments", "follows", "result", "started_at")
_result_fields = attrgetter(*_OF_RESULT)
_PLAIN_RESULT = {"kind": constant("step"), "state": constant("completed"), "tries": constant(0)}


class NotHeld(Exception):
    """The attempt may do nothing more: its job was cancelled, or is no longer its own."""


class Write(NamedTuple):
    job: JobRow
    entry: Entry

    @property
    def size(self) -> int:
        return len(self.entry.arguments) + len(self.entry.result or "")


async def latest(db: Connection, job_id: int, limit: int) -> StepPage:
    found = await _select_latest(db, job=job_id, limit=limit)
    total = len(found) if len(found) < limit else (await _count(db, job=job_id))[0]
    return StepPage([StepRecord.of(each) for each in reversed(found)], total)


async def get_job(db: Connection, job_id: int) -> tuple[JobRow, int, StepPage] | None:
    """Return a job, the time, and the job's latest steps. One that has none takes a single statement."""
    for *columns, now, has_steps in await _select_job(db, job=job_id):
        return JobRow(*columns), now, await latest(db, job_id, STEPS_ON_RECORD) if has_steps else StepPage([], 0)
    return None


async def get(db: Connection, job_id: int, number: int) -> Entry | None:
    return next(iter(await _select_one(db, job=job_id, number=number)), None)


async def save(db: Connection, writes: Sequence[Write]) -> list[bool]:
    """Store entries, and say of each whether it was: not if its job has moved on, or it had already completed."""
    are_plain = all(
        each.kind == "step" and each.state == "completed" and not (each.tries or each.undo) for _, each in writes
    )
    if are_plain and len(writes) == 1:  # Without a batch's lists it takes 105 µs on PostgreSQL, and not 145.
        job, entry = writes[0]
        given = dict(zip(_OF_RESULT, _result_fields(entry), strict=True))
        return [bool(await _upsert_one(db, job_id=job.id, fence=job.fence, **given))]
    fields = _result_fields if are_plain else _written_fields
    rows = {(job.id, entry.number): (job.id, job.fence, *fields(entry)) for job, entry in writes}
    in_lock_order = [rows[key] for key in sorted(rows)]
    stored = set(await _upsert(db, are_plain, rows=in_lock_order))
    return [(job.id, entry.number) in stored for job, entry in writes]


async def hold(db: Connection, job: JobRow) -> None:
    """Lock an attempt's job, after the root of its tree. A job that is in no tree becomes the root of one."""
    stored = await job_rows.get_states(db, [job.id, job.root_id or job.id], lock=True)
    if not any((each.id, each.fence, each.cancelled_at) == (job.id, job.fence, None) for each in stored):
        raise NotHeld
    if stored[-1].root_id is None:
        await _make_root(db, job=job.id)


async def save_unless_cancelled(db: Connection, write: Write) -> None:
    """Store an entry that must not follow a cancel: the start of a step with an undo, or the failure of children."""
    await hold(db, write.job)
    await save(db, [write])


async def void(db: Connection, rows: list[tuple[int, int]]) -> None:
    """Have entries tried afresh, given the job's id and the number of each."""
    for job_id, number in await _select_completed(db, rows=rows):  # A map that returned its errors.
        await mark_outdated(db, job=job_id, after=number)
    await _void(db, rows=rows)


async def remove(db: Connection, job_ids: list[int]) -> None:
    """Remove the journals and signals of jobs."""
    await remove_from(db, steps, ids=job_ids)
    await remove_from(db, signals, ids=job_ids)


def is_given(sql: Dialect, given: Any) -> ColumnElement[bool]:
    """Matches the entries that rows name by ``job_id`` and ``number``."""
    return and_(sql.looked_up(steps.c.job_id, given.c.job_id), sql.looked_up(steps.c.number, given.c.number))


@statement(Entry)
def load(sql: Dialect, *, job: int) -> Any:
    """A job's journal, in order."""
    return select(*COLUMNS).where(steps.c.job_id == job).order_by(steps.c.number)


@statement(Entry)
def _select_latest(sql: Dialect, *, job: int, limit: int) -> Any:
    shown = (constant("") if each.name in ("arguments", "result") else each for each in COLUMNS)
    return select(*shown).where(steps.c.job_id == job).order_by(steps.c.number.desc()).limit(limit)


@statement(tuple[Any, ...])
def _select_job(sql: Dialect, *, job: int) -> Any:
    has_steps = select(steps.c.number).where(steps.c.job_id == job).exists()
    return select(*job_rows.COLUMNS, sql.now, has_steps).where(jobs.c.id == job, as_filter(in_namespace(jobs)))


@statement(int)
def _count(sql: Dialect, *, job: int) -> Any:
    return select(func.count()).where(steps.c.job_id == job)


@statement(Entry)
def _select_one(sql: Dialect, *, job: int, number: int) -> Any:
    return select(*COLUMNS).where(steps.c.job_id == job, steps.c.number == number)


@statement(tuple[int, int])
def _upsert(sql: Dialect, are_plain: bool, *, rows: list[tuple[object, ...]]) -> Any:
    given = sql.rows(job_id=BigInteger, fence=BigInteger, **types_of(steps, _OF_RESULT if are_plain else _WRITTEN))
    return _upsert_of(sql, _PLAIN_RESULT | dict(given.c.items()))


@statement(tuple[int, int])
def _upsert_one(sql: Dialect, /, *, job_id: int, fence: int, **fields: object) -> Any:
    given = {name: param(name, kind) for name, kind in types_of(steps, _OF_RESULT).items()}
    return _upsert_of(sql, _PLAIN_RESULT | given | {"job_id": job_id, "fence": fence})


def _upsert_of(sql: Dialect, given: dict[str, Any]) -> Any:
    # The lock makes a recovery wait for this commit, or this statement see the recovery's fence.
    fence = select(jobs.c.fence).where(jobs.c.id == given["job_id"]).with_for_update(read=True).scalar_subquery()
    finished_at = case((given["state"] == constant("open"), null()), else_=sql.now)
    values = {name: value for name, value in given.items() if name != "fence"} | {"finished_at": finished_at}
    insert = sql.insert_select(steps, values, fence == given["fence"])
    changes = {name: insert.excluded[name] for name in (*_WRITTEN[1:], "finished_at")} | {"is_outdated": null()}
    # A commit whose answer was lost may have stored a result, which no later error replaces.
    may_change = (steps.c.state != constant("completed")) | (insert.excluded.state == constant("completed"))
    upsert = insert.on_conflict_do_update(index_elements=steps.primary_key, set_=changes, where=may_change)
    return upsert.returning(steps.c.job_id, steps.c.number)


@statement()
def _make_root(sql: Dialect, *, job: int) -> Any:
    return update(jobs).where(jobs.c.id == job).values(root_id=jobs.c.id)


@statement(tuple[int, int])
def _select_completed(sql: Dialect, *, rows: list[tuple[int, int]]) -> Any:
    is_named = is_given(sql, sql.rows(job_id=BigInteger, number=BigInteger))
    return select(steps.c.job_id, steps.c.number).where(is_named, steps.c.state == constant("completed"))


@statement()
def _void(sql: Dialect, *, rows: list[tuple[int, int]]) -> Any:
    may_have_failed = (steps.c.state == constant("failed")) | (steps.c.kind == constant("call"))
    is_named = is_given(sql, sql.rows(job_id=BigInteger, number=BigInteger))
    return update(steps).where(is_named, may_have_failed).values(state=constant("void"))


@statement()
def mark_outdated(sql: Dialect, *, job: int, after: int) -> Any:
    later = update(steps).where(steps.c.job_id == job, steps.c.number > after, steps.c.is_outdated.is_(None))
    return later.values(is_outdated=true())


@statement()
def remove_from(sql: Dialect, table: Any, *, ids: list[int]) -> Any:
    return delete(table).where(sql.among(table.c.job_id, sql.values(ids)))
