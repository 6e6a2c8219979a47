"""Lines: the jobs that wait under one ``limit_key``, and how they are promoted.

A job that finds no room is *blocked*, which takes it out of the index that claims read. Only a claim knows the limits,
so only a claim decides. Everything else *promotes*: it makes the first blocked jobs pending, to be checked when they
are claimed. So a promotion too many does no harm.

A promotion never waits for a job that another transaction has locked, since that one may be waiting for ours. It leaves
a *reminder*, and the line is promoted again a moment later.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal
from uuid import uuid4

import msgspec
from sqlalchemy import (
    Boolean,
    ColumnElement,
    FromClause,
    Select,
    Text,
    and_,
    case,
    delete,
    false,
    literal_column,
    or_,
    select,
    update,
)

from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import IN_LINE, jobs, rate_windows
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.job_rows import finds_any, has_status, in_order, in_play, rank
from litestar_queues.times import micros

RATES_FREE_AT = (
    select(rate_windows.c.frees_at)
    .where(in_namespace(rate_windows), rate_windows.c.frees_at.is_not(None))
    .order_by(rate_windows.c.frees_at)
)
REMIND_IN = 0.1
_IS_REMINDER = rate_windows.c.kind.like(constant("reminder%"))


class InLine(msgspec.Struct, gc=False):
    """A due job that waits under a limit."""

    id: int
    key: str
    queue: str
    status: str
    priority: int
    scheduled_at: int
    has_stand_in: bool
    """Whether a job like it in its partition is pending. That one's claim will see to the line."""
    is_locked: bool | None
    has_later_queue: bool


Lines = dict[tuple[str, str], list[InLine]]
"""Jobs in order, by limit and queue. Each queue has a line of its own, since one may be paused or have no worker."""
Wanted = Literal["all", "promotable", "blocked"]
"""The second leaves out jobs that have a stand-in. The third also passes over those that are already pending."""


def is_in_line(table: FromClause, key: Any) -> ColumnElement[bool]:
    """Matches the due jobs that wait under a limit."""
    return and_(_is_in_a_line(table), table.c.limit_key == key)


async def first_jobs(
    db: Connection, counts: Mapping[str, int], wanted: Wanted = "all", unattended: Container[str] = ()
) -> Lines:
    """Return so many jobs of each limit's lines. The ``unattended`` partitions are known to have no pending job.

    A task's line passes over locked jobs, so that one caller's open transaction cannot hold up the whole task.
    """
    lines = await _read(db, counts, wanted, unattended, skips_locked=False)
    if locked := [job for line in lines.values() for job in line if job.is_locked]:
        await remind(db, {job.key for job in locked if job.status == BLOCKED})
        again = {job.key: counts[job.key] for job in locked}
        lines = {name: line for name, line in lines.items() if name[0] not in again}
        lines |= await _read(db, again, wanted, unattended, skips_locked=True)
    return lines


async def promote(db: Connection, lines: Lines, counts: Mapping[str, int]) -> bool:
    """See that so many at the head of each line are pending, and say whether any was promoted."""
    heads = (job for (key, _), line in lines.items() for job in line[: counts.get(key, 0)])
    return await _promote(db, {job.id: job.key for job in heads if job.status == BLOCKED and not job.has_stand_in})


async def promote_out_of_line(db: Connection, ids: list[int]) -> bool:
    """Promote jobs that their partitions hold, wherever they stand in line, and say whether any was."""
    return bool(ids) and await _promote(db, dict(await _select_held(db, ids=ids)))


async def promote_first(db: Connection, keys: Iterable[str]) -> None:
    counts = dict.fromkeys(keys, 1)
    await promote(db, await first_jobs(db, counts, "promotable"), counts)


async def promote_rated(db: Connection, *, within: int = 0) -> None:
    """Promote a job of each line whose rate has room again, or whose reminder is due."""
    due = await _take_due(db, within=within)
    if reminded := [key for key, kind in due if kind != "starts"]:
        await _delete_reminders(db, keys=reminded)
    await promote_first(db, (key for key, _ in due))


async def remind(db: Connection, keys: set[str]) -> None:
    if keys:  # Its kind makes each reminder a new row, which no other transaction can have locked.
        await _insert_reminders(db, keys=list(keys), kind=f"reminder {uuid4().hex}")


async def _read(
    db: Connection, counts: Mapping[str, int], wanted: Wanted, unattended: Container[str], *, skips_locked: bool
) -> Lines:
    lines: Lines = defaultdict(list)
    for count in set(counts.values()):
        past_queue = {key: "" for key in counts if counts[key] == count}
        while past_queue:
            rows = [(key, queue, key not in unattended) for key, queue in past_queue.items()]
            last_queue: dict[str, InLine] = {}
            first = await _select_first(db, wanted, skips_locked, count == 1, rows=rows, count=count)
            for job in first if count == 1 else sorted(first, key=lambda job: (job.queue, rank(job))):
                lines[job.key, job.queue].append(job)
                last_queue[job.key] = job
            past_queue = {key: job.queue for key, job in last_queue.items() if job.has_later_queue}
    return lines


async def _promote(db: Connection, keys_by_id: Mapping[int, str]) -> bool:
    promoted = await transitions.unblock(db, list(keys_by_id))
    if len(promoted) < len(keys_by_id):
        await remind(db, {keys_by_id[job_id] for job_id in keys_by_id.keys() - promoted})
    return bool(promoted)


def _is_in_a_line(table: FromClause) -> ColumnElement[bool]:
    return and_(in_namespace(table), table.c.status.bool_op("IN")(literal_column(IN_LINE)))


def _unless_locked(ids: Select[Any]) -> Select[Any]:
    """A job that has absorbed a request in an open transaction does not count as locked. Only claims wait for that."""
    return ids.with_for_update(skip_locked=True, key_share=True)


def _has_stand_in() -> ColumnElement[bool]:
    other = jobs.alias("other")
    is_alike = and_(other.c.queue == jobs.c.queue, other.c.task_name == jobs.c.task_name)
    return finds_any(select(other.c.id).where(in_play(other, jobs.c.partition_key, "pending"), as_filter(is_alike)))


@statement(InLine)
def _select_first(
    sql: Dialect, wanted: Wanted, skips_locked: bool, is_one: bool, *, rows: list[tuple[str, str, bool]], count: int
) -> Any:
    given = sql.rows(key=Text, past_queue=Text, may_be_attended=Boolean)
    job, same, later = (jobs.alias(name) for name in ("job", "same", "later"))
    in_line = select(job.c.id).where(is_in_line(job, given.c.key), job.c.queue > given.c.past_queue)
    in_line = in_line.where(as_filter(has_status(BLOCKED, job))) if wanted == "blocked" else in_line
    first = in_line.order_by(job.c.queue, *in_order(job)).limit(count)
    first = _unless_locked(first) if skips_locked else first

    locked = _unless_locked(select(same.c.id).where(same.c.id == jobs.c.id)).scalar_subquery()
    is_locked = case((jobs.c.limit_key == jobs.c.task_name, locked.is_(None)))
    may_have_stand_in = and_(given.c.may_be_attended, jobs.c.limit_key == jobs.c.partition_key)
    has_stand_in = case((may_have_stand_in, _has_stand_in()), else_=false())
    later_queue = select(later.c.queue).where(is_in_line(later, jobs.c.limit_key), later.c.queue > jobs.c.queue)
    has_later_queue = finds_any(later_queue.order_by(later.c.queue))
    columns = jobs.c["id", "limit_key", "queue", "status", "priority", "scheduled_at"]
    shown = select(*columns, has_stand_in, is_locked, has_later_queue)
    if wanted != "all":  # Most lines have a stand-in, and then need no row.
        shown = shown.where(as_filter(or_(~has_stand_in, has_later_queue)))
    if is_one:
        found = given.outerjoin(jobs, sql.looked_up(jobs.c.id, first.correlate(given).scalar_subquery()))
        return shown.select_from(found).where(as_filter(jobs.c.id.is_not(None)))
    return job_rows.for_each(sql, given, first, shown)


@statement(tuple[int, str])
def _select_held(sql: Dialect, *, ids: list[int]) -> Any:
    is_held = and_(has_status(BLOCKED), jobs.c.limit_key == jobs.c.partition_key, ~_has_stand_in())
    return select(jobs.c.id, jobs.c.limit_key).where(job_rows.has_id(sql), as_filter(is_held))


@statement()
def _insert_reminders(sql: Dialect, *, keys: list[str], kind: str) -> Any:
    key, due = sql.values(keys).subquery().c.value, sql.now + constant(micros(REMIND_IN))
    reminders = {"task_name": key, "kind": kind, "spent": constant("[]"), "frees_at": due}
    return sql.waking(sql.insert_select(rate_windows, reminders))


@statement(int)
def find_reminder(sql: Dialect) -> Any:
    is_soon = rate_windows.c.frees_at <= sql.now + constant(micros(REMIND_IN))
    return RATES_FREE_AT.where(is_soon, as_filter(_IS_REMINDER)).limit(1)


@statement()
def _delete_reminders(sql: Dialect, *, keys: list[str]) -> Any:
    window = rate_windows.c
    is_taken = and_(in_namespace(rate_windows), _IS_REMINDER, window.frees_at.is_(None))
    return delete(rate_windows).where(sql.among(window.task_name, sql.values(keys)), as_filter(is_taken))


@statement(tuple[str, str])
def _take_due(sql: Dialect, *, within: int) -> Any:
    window, due = rate_windows.c, rate_windows.alias("due")
    keys = select(due.c.task_name).where(in_namespace(due), due.c.frees_at <= sql.now + within)
    # In the order in which claims lock them.
    locked = keys.order_by(due.c.task_name.concat(constant(""))).with_for_update()
    is_due = as_filter(and_(in_namespace(rate_windows), window.frees_at <= sql.now + within))
    taken = update(rate_windows).where(sql.among(window.task_name, locked), is_due)
    return taken.values(frees_at=None).returning(window.task_name, window.kind)


@statement(str)
def select_keys(sql: Dialect, *, after: str, most: int) -> Any:
    """The keys under which jobs wait, found by hopping from each to the next."""

    def first_past(key: Any) -> Any:
        later = select(jobs.c.limit_key).where(_is_in_a_line(jobs), jobs.c.limit_key > key)
        return later.order_by(jobs.c.limit_key).limit(1).scalar_subquery()

    keys = select(first_past(after).label("key")).cte("keys", recursive=True)
    keys = keys.union_all(select(first_past(keys.c.key)).where(keys.c.key.is_not(None)))
    return select(keys.c.key).where(keys.c.key.is_not(None)).limit(most)
