"""``max_concurrent`` and ``rate_limit``, across all workers.

A limit has a key, which is its task's name, and a row that serves as its lock. A running job with that ``limit_key``
holds a place, so places are counted and can never be released twice. A job that finds no room is *blocked*, which takes
it out of the index that claims read.

Only a claim knows the limit, so only a claim decides. Everything else *promotes*: it makes the first blocked jobs
pending, to be checked when they are claimed. An ending promotes one for each place that it frees, a rate one when it
has room again, and a claim as many as there is room left for. All of that happens under the limit's lock, so no job is
blocked just as the last holder ends.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    FromClause,
    Text,
    and_,
    func,
    literal_column,
    select,
    update,
)

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED, JobStatus
from litestar_queues.store.claiming.rates import Window, lock_windows, save_windows
from litestar_queues.store.claiming.requests import Claim
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, in_namespace, statement
from litestar_queues.store.db.tables import IN_LINE, jobs, rate_windows
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import get_states, has_status, in_order, rank

_MOST_PROMOTED, _MOST_BLOCKED = 1000, 5000

RATES_FREE_AT = (
    select(rate_windows.c.frees_at)
    .where(in_namespace(rate_windows), rate_windows.c.frees_at.is_not(None))
    .order_by(rate_windows.c.frees_at)
)


@dataclass
class Limiter:
    """One limit, while its lock is held."""

    limits: Limits
    window: Window
    running: int

    @property
    def places(self) -> int:
        return self.limits.max_concurrent - self.running if self.limits.max_concurrent else _MOST_PROMOTED

    @property
    def starts(self) -> int:
        return self.window.room(self.limits.rate_limit) if self.limits.rate_limit else _MOST_PROMOTED

    def drops(self, job: JobRow) -> bool:
        return self.limits.drops_excess and not job.was_admitted and self.places > 0 and self.starts <= 0

    @property
    def room(self) -> int:
        return min(self.places, self.starts, _MOST_PROMOTED)

    def start(self) -> None:
        self.running += 1
        if self.limits.rate_limit:
            self.window.spend(self.limits.rate_limit)

    def await_rate(self, *, has_blocked: bool) -> int | None:
        """Note when a spent rate has room again. Return how soon that is, unless it was noted already."""
        window, rate, noted = self.window, self.limits.rate_limit, self.window.frees_at
        is_awaited = rate and self.starts <= 0 and (has_blocked or noted or not self.limits.drops_excess)
        window.frees_at = window.next_room(rate) if rate and is_awaited else None
        return window.frees_at - window.now if window.frees_at and window.frees_at != noted else None


class _InLine(NamedTuple):
    """A due job that waits under a limit."""

    id: int
    key: str
    queue: str
    status: str
    priority: int
    scheduled_at: int


_Lines = dict[tuple[str, str], list[_InLine]]
"""Jobs in order, by limit and queue. Each queue has a line of its own, since one may be paused or have no worker."""


class FreedPlaces(transitions.Follower):
    """Promotes a job for each one of a limit that has stopped running or left the line."""

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        freed = Counter(job.limit_key for job in jobs if job.limit_key)
        windows = await lock_windows(self.db, "starts", freed)
        counts = {key: count for key, count in freed.items() if windows[key].frees_at is None}
        await _promote(self.db, await _lock_lines(self.db, counts, only_blocked=True), counts)


async def admit(db: Connection, tasks: Mapping[str, Limits], taken: list[JobRow], claim: Claim) -> None:
    """Take out of a claim those of these jobs that find no room. They are blocked, or refused as dropped."""
    limiters = await _lock(db, tasks, taken)
    lines = await _lock_lines(db, {key: each.room for key, each in limiters.items() if each.room > 0})
    refused, blocked = {each.job.id for each in claim.refused}, []
    for job in (job for job in taken if job.id not in refused):
        limiter, line = limiters[job.task_name], lines.get((job.task_name, job.queue), [])
        if limiter.room > bisect(line, rank(job), key=rank):  # Those that were in line before it go first.
            limiter.start()
        elif limiter.drops(job):
            reason = f"Dropped: over the rate limit of {limiter.limits.rate_limit}."
            claim.refused.append(Outcome(job, OutcomeKind.CANCELLED, error=reason))
        else:
            blocked.append(job)
    gone = {job.id for job in blocked} | {each.job.id for each in claim.refused}
    claim.jobs = [job for job in claim.jobs if job.id not in gone]
    claim.rate_frees_in = await _block(db, limiters, blocked)
    claim.more = await _promote(db, lines, {key: each.room for key, each in limiters.items()})


async def block_unless_room(db: Connection, limits: Limits, job: JobRow) -> Claim | None:
    """Block a waiting job that would find no room, and return the empty claim that it would have got."""
    if [each.fence for each in await get_states(db, [job.id], lock=True)] != [job.fence]:
        return Claim()
    limiters = await _lock(db, {job.task_name: limits}, [job])
    if limiters[job.task_name].room > 0 or limiters[job.task_name].drops(job):
        return None
    return Claim(rate_frees_in=await _block(db, limiters, [job]))


async def promote_rated(db: Connection, *, within: int = 0) -> None:
    """Promote a job of each rate that has room again."""
    await _promote_first(db, await _take_freed_rates(db, within=within))


async def promote_all(db: Connection, after: str, most: int) -> list[str]:
    """Promote a job of each limit past a key, which repairs a missed promotion or a raised limit. Return the keys."""
    keys = await _select_keys(db, after=after, most=most)
    await _promote_first(db, await lock_windows(db, "starts", keys))
    return keys


def is_in_line(table: FromClause, key: Any) -> ColumnElement[bool]:
    """Matches the due jobs that wait under a limit."""
    return and_(in_namespace(table), table.c.limit_key == key, table.c.status.op("IN")(literal_column(IN_LINE)))


async def _lock(db: Connection, tasks: Mapping[str, Limits], asking: list[JobRow]) -> dict[str, Limiter]:
    windows = await lock_windows(db, "starts", {job.task_name for job in asking})
    running = Counter(dict(await _count_running(db, rows=[(key,) for key in windows])))
    running.subtract(job.task_name for job in asking if job.status == JobStatus.RUNNING)
    return {key: Limiter(tasks[key], window, running[key]) for key, window in windows.items()}


async def _block(db: Connection, limiters: Mapping[str, Limiter], blocked: list[JobRow]) -> int | None:
    """Block jobs, with those that would only follow them, and save the rates. Return how soon a spent one frees."""
    full = {job.task_name for job in blocked}
    if blocked:
        alike = [(key,) for key in full if limiters[key].room <= 0 and not limiters[key].limits.drops_excess]
        behind = await _lock_pending(db, rows=alike) if alike else []
        await transitions.block(db, [job.id for job in blocked] + behind)
    rated = {key: each for key, each in limiters.items() if each.limits.rate_limit or each.window.frees_at}
    waits = [each.await_rate(has_blocked=key in full) for key, each in rated.items()]
    await save_windows(db, "starts", (each.window for each in rated.values()))
    return min(filter(None, waits), default=None)


async def _lock_lines(db: Connection, counts: Mapping[str, int], *, only_blocked: bool = False) -> _Lines:
    """Return the first jobs of each limit's lines."""
    lines: _Lines = defaultdict(list)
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


async def _promote(db: Connection, lines: _Lines, counts: Mapping[str, int]) -> bool:
    """See that so many at the head of each line are pending, and say whether any was promoted."""
    heads = (job for (key, _), line in lines.items() for job in line[: max(counts[key], 0)])
    if promoted := [job.id for job in heads if job.status == BLOCKED]:
        await transitions.unblock(db, promoted)
    return bool(promoted)


async def _promote_first(db: Connection, keys: Iterable[str]) -> None:
    counts = dict.fromkeys(keys, 1)
    await _promote(db, await _lock_lines(db, counts), counts)


@statement(tuple[str, int])
def _count_running(sql: Dialect, *, rows: list[tuple[str]]) -> Any:
    key = sql.rows(key=Text).c.key
    return select(key, select(func.count()).where(has_status("running"), jobs.c.limit_key == key).scalar_subquery())


@statement(int)
def _lock_pending(sql: Dialect, *, rows: list[tuple[str]]) -> Any:
    given, job = sql.rows(task_name=Text), jobs.alias("job")
    pending = select(job.c.id).where(has_status("pending", job), job.c.task_name == given.c.task_name)
    first = pending.order_by(job.c.queue).limit(_MOST_BLOCKED).with_for_update(skip_locked=True).correlate(given)
    return select(jobs.c.id).select_from(given.join(jobs, sql.among(jobs.c.id, first)))


@statement(_InLine)
def _lock_first_in_line(sql: Dialect, only_blocked: bool, *, rows: list[tuple[str, str]], count: int) -> Any:
    given, job = sql.rows(key=Text, past_queue=Text), jobs.alias("job")
    in_line = select(job.c.id).where(is_in_line(job, given.c.key), job.c.queue > given.c.past_queue)
    in_line = in_line.where(as_filter(has_status(BLOCKED, job))) if only_blocked else in_line
    first = in_line.order_by(job.c.queue, *in_order(job)).limit(count).with_for_update(skip_locked=True)
    shown = select(jobs.c.id, given.c.key, jobs.c.queue, jobs.c.status, jobs.c.priority, jobs.c.scheduled_at)
    return shown.select_from(given.join(jobs, sql.among(jobs.c.id, first.correlate(given))))


@statement(str)
def _take_freed_rates(sql: Dialect, *, within: int) -> Any:
    window = rate_windows.c
    freed = update(rate_windows).where(in_namespace(rate_windows), window.frees_at <= sql.now + within)
    return freed.values(frees_at=None).returning(window.task_name)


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
