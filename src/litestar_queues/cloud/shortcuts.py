"""Storing a callback's two commonest outcomes, a plain retry and a completed occurrence, with no transaction.

Each takes one read, and one write that also reserves the next dispatch. With the claim and the record of that dispatch,
a callback then makes 4 round trips, and not 8 or 9. The write matches nothing if what was read has changed, and the
outcome then goes the usual way, through ``transitions``.
"""

from contextlib import suppress
from operator import attrgetter
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Text, and_, cast, exists, literal_column, select, update

from litestar_queues.cloud import dispatches
from litestar_queues.cloud.dispatches import Reserved
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, schedules
from litestar_queues.store.jobs import enqueue, transitions
from litestar_queues.store.schedules import occurrences, schedule_rows
from litestar_queues.store.schedules.schedule_rows import UNREADABLE, ScheduleRow

# PostgreSQL gives a row a new one with each write.
_VERSION: ColumnElement[str] = cast(literal_column("xmin"), Text)


async def store(db: Connection, outcome: Outcome) -> list[Reserved]:
    """Return the job that is now to be dispatched, or nothing if the outcome has not been stored."""
    job = outcome.job
    if job.limit_key or job.partition_key or job.root_id or job.parent_id:
        return []
    if job.is_occurrence and outcome.is_known_success:
        return await _complete_occurrence(db, outcome)
    if outcome.kind is OutcomeKind.RETRY and not (job.has_followers or outcome.retry_budget or outcome.failed_steps):
        return await _retry(db, outcome)
    return []


async def _retry(db: Connection, outcome: Outcome) -> list[Reserved]:
    for seen in await dispatches.look_at(db, ids=[outcome.job.id]):
        if not (seen.is_paused or seen.job.root_id):
            outcome.apply_to(job := replace(seen.job), seen.now)
            changed = [name for name in JobRow.__struct_fields__ if getattr(job, name) != getattr(seen.job, name)]
            return await _rewrite(db, *changed, rows=[(job.id, outcome.job.fence, *(getattr(job, n) for n in changed))])
    return []


async def _complete_occurrence(db: Connection, outcome: Outcome) -> list[Reserved]:
    job = outcome.job
    for schedule, version, now in await _select_schedule(db, names=[job.schedule_name or ""]):
        with suppress(*UNREADABLE):
            ended = replace(job, status=JobStatus.COMPLETED.value, finished_at=now)
            if following := occurrences.successor_of(ended, schedule, now):
                advanced = attrgetter("name", *occurrences.ADVANCING)(schedule)
                new = following._asdict() | following.template._asdict()
                return await _advance(
                    db, rows=[advanced], id=job.id, fence=job.fence, result=outcome.result, version=version, **new
                )
    return []


@statement(Reserved)
def _rewrite(sql: Dialect, *changed: str, rows: list[tuple[object, ...]]) -> Any:
    fence = jobs.c.fence + constant(1)
    # A cancel of a running job leaves its fence as it is.
    is_wanted = as_filter(and_(jobs.c.cancelled_at.is_(None), jobs.c.finished_at.is_(None)))
    retry = sql.update_rows(jobs, ("id", "fence"), changed).where(is_wanted)
    reserving = dispatches.reserving(sql, jobs.c.dispatch_number, fence)
    return retry.values(fence=fence, **reserving).returning(*dispatches.reserved(sql))


@statement(lambda *row: (ScheduleRow(*row[:-2]), str(row[-2]), int(row[-1])))
def _select_schedule(sql: Dialect, *, names: list[str]) -> Any:
    return select(*schedule_rows.COLUMNS, _VERSION, sql.now).where(schedule_rows.is_named(sql, names))


@statement(Reserved)
def _advance(
    sql: Dialect,
    /,
    *,
    rows: list[tuple[object, ...]],
    id: int,
    fence: int,
    result: str | None,
    version: str,
    schedule_name: str,
    **new: object,
) -> Any:
    """Each part waits for the one before it, so the schedule is locked before its job, and the key is free in time."""
    is_as_read = and_(
        in_namespace(schedules), schedules.c.name == schedule_name, as_filter(_VERSION.bool_op("=")(version))
    )
    locked = select(schedules.c.name).where(is_as_read).with_for_update().cte("locked")
    completion = update(jobs).where(jobs.c.id == id, jobs.c.fence == fence, exists(select(locked)))
    ended = completion.values(result=result, **transitions.completing(sql)).returning(jobs.c.id).cte("ended")
    has_ended = exists(select(ended))
    advanced = sql.update_rows(schedules, ["name"], occurrences.ADVANCING).where(has_ended).cte("advanced")
    first_dispatch = dispatches.reserving(sql, constant(0), constant(0))
    return enqueue.inserting(sql, first_dispatch, only=has_ended).add_cte(advanced).returning(*dispatches.reserved(sql))
