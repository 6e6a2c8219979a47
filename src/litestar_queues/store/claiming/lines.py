"""Lines: the jobs that wait under one ``limit_key``, and how they are promoted.

A job that finds no room is *blocked*, which takes it out of the index that claims read. Only a claim knows the limits,
so only a claim decides. Everything else *promotes*: it makes the first blocked jobs pending, to be checked when they
are claimed. So a promotion too many does no harm, and needs no lock.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, FromClause, Text, and_, literal_column, select, update

from litestar_queues.jobs.partitions import MARK
from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import IN_LINE, jobs, rate_windows
from litestar_queues.store.jobs import job_rows, transitions
from litestar_queues.store.jobs.job_rows import has_status, in_order, rank

RATES_FREE_AT = (
    select(rate_windows.c.frees_at)
    .where(in_namespace(rate_windows), rate_windows.c.frees_at.is_not(None))
    .order_by(rate_windows.c.frees_at)
)


class InLine(NamedTuple):
    """A due job that waits under a limit."""

    id: int
    key: str
    queue: str
    status: str
    priority: int
    scheduled_at: int


Lines = dict[tuple[str, str], list[InLine]]
"""Jobs in order, by limit and queue. Each queue has a line of its own, since one may be paused or have no worker."""


def is_in_line(table: FromClause, key: Any) -> ColumnElement[bool]:
    """Matches the due jobs that wait under a limit."""
    return and_(in_namespace(table), table.c.limit_key == key, table.c.status.op("IN")(literal_column(IN_LINE)))


async def lock_lines(db: Connection, counts: Mapping[str, int], *, only_blocked: bool = False) -> Lines:
    """Return the first jobs of each limit's lines."""
    lines: Lines = defaultdict(list)
    for count in set(counts.values()):
        past_queue = {key: "" for key in counts if counts[key] == count}
        while past_queue:
            first = await _lock_first_in_line(db, only_blocked, rows=list(past_queue.items()), count=count)
            found = Counter(job.key for job in first)
            past_queue = {}
            for job in sorted(first, key=lambda job: (job.queue, rank(job))):
                lines[job.key, job.queue].append(job)
                if found[job.key] == count:
                    past_queue[job.key] = job.queue
    return lines


async def promote(db: Connection, lines: Lines, counts: Mapping[str, int]) -> bool:
    """See that so many at the head of each line are pending, and say whether any was promoted."""
    heads = [job for (key, _), line in lines.items() for job in line[: max(counts[key], 0)] if job.status == BLOCKED]
    if unblocked := [job.id for job in heads if not job.key.startswith(MARK)]:
        await transitions.unblock(db, unblocked)
    return await transitions.give_turn(db, [job.id for job in heads if job.key.startswith(MARK)]) or bool(unblocked)


async def promote_first(db: Connection, keys: Iterable[str]) -> None:
    counts = dict.fromkeys(keys, 1)
    await promote(db, await lock_lines(db, counts), counts)


async def promote_rated(db: Connection, *, within: int = 0) -> None:
    """Promote a job of each rate that has room again."""
    await promote_first(db, await _take_freed_rates(db, within=within))


async def promote_all(db: Connection, after: str, most: int) -> list[str]:
    """Promote a job of each line past a key, which repairs a missed promotion or a raised limit. Return the keys."""
    keys = await _select_keys(db, after=after, most=most)
    await promote_first(db, keys)
    return keys


@statement(InLine)
def _lock_first_in_line(sql: Dialect, only_blocked: bool, *, rows: list[tuple[str, str]], count: int) -> Any:
    given, job = sql.rows(key=Text, past_queue=Text), jobs.alias("job")
    in_line = select(job.c.id).where(is_in_line(job, given.c.key), job.c.queue > given.c.past_queue)
    in_line = in_line.where(as_filter(has_status(BLOCKED, job))) if only_blocked else in_line
    # This lock passes over no job that has absorbed a request in an open transaction. Only a claim must wait for that.
    first = in_line.order_by(job.c.queue, *in_order(job)).limit(count).with_for_update(skip_locked=True, key_share=True)
    shown = select(jobs.c.id, given.c.key, jobs.c.queue, jobs.c.status, jobs.c.priority, jobs.c.scheduled_at)
    return job_rows.for_each(sql, given, first, shown)


@statement(str)
def _take_freed_rates(sql: Dialect, *, within: int) -> Any:
    window, freed = rate_windows.c, rate_windows.alias("freed")
    keys = select(freed.c.task_name).where(in_namespace(freed), freed.c.frees_at <= sql.now + within)
    # In the order in which claims lock them.
    locked = keys.order_by(freed.c.task_name.concat(constant(""))).with_for_update()
    is_ours = as_filter(and_(in_namespace(rate_windows), window.frees_at.is_not(None)))
    taken = update(rate_windows).where(sql.among(window.task_name, locked), is_ours)
    return taken.values(frees_at=None).returning(window.task_name)


@statement(str)
def _select_keys(sql: Dialect, *, after: str, most: int) -> Any:
    """The keys under which jobs wait, found by hopping from each to the next."""

    def first_past(key: Any) -> Any:
        is_waiting = and_(in_namespace(jobs), jobs.c.status.op("IN")(literal_column(IN_LINE)))
        later = select(jobs.c.limit_key).where(is_waiting, jobs.c.limit_key > key)
        return later.order_by(jobs.c.limit_key).limit(1).scalar_subquery()

    keys = select(first_past(after).label("key")).cte("keys", recursive=True)
    keys = keys.union_all(select(first_past(keys.c.key)).where(keys.c.key.is_not(None)))
    return select(keys.c.key).where(keys.c.key.is_not(None)).limit(most)
