"""A paused queue. Once ``pause`` has returned, none of its jobs starts until it is resumed.

Every claim passes over the jobs that ``is_paused`` matches. They can still be enqueued, fall due and expire, and those
that have started go on. Those that a worker has prefetched go back to the queue: see ``prefetching``.
"""

from typing import Any

from sqlalchemy import ColumnElement, FromClause, and_, delete, select, union_all, update

from litestar_queues.store.claiming.prefetching import outlast_claims
from litestar_queues.store.db.database import Connection, Database
from litestar_queues.store.db.statements import NAMESPACE, Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import jobs, paused_queues
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import has_status
from litestar_queues.store.processes import registry
from litestar_queues.store.schedules import missed_slots


def is_paused(table: FromClause) -> ColumnElement[bool]:
    return table.c.queue.in_(select(paused_queues.c.queue).where(in_namespace(paused_queues)))


def is_due_in_pause(sql: Dialect, table: FromClause) -> ColumnElement[bool]:
    """Matches the jobs for which no cloud callback is asked. One for a later time may find the queue resumed."""
    return and_(table.c.scheduled_at <= sql.now, is_paused(table))


async def pause(database: Database, queue: str) -> bool:
    """Say whether that changed anything, once no claim from before the pause may start a job any more."""
    has_changed = bool(await database.write(_insert, queue=queue))
    database.wake()
    if await database.read(registry.live_workers):
        await outlast_claims()
    return has_changed


async def resume(db: Connection, queue: str) -> bool:
    """Say whether that changed anything."""
    if was_paused := bool(await _delete(db, queue=queue)):
        await missed_slots.after_pause(db, queue)
        if db.left_queued is not None:  # What the outbox sent for these jobs came to nothing.
            transitions.note_queued(db, await _touch_due(db, queue=queue))
    return was_paused


async def get_paused(db: Connection) -> set[str]:
    return set(await _select(db))


@statement(str)
def _insert(sql: Dialect, *, queue: str) -> Any:
    insert = sql.insert(paused_queues).values(namespace=NAMESPACE, queue=queue)
    return insert.on_conflict_do_nothing().returning(paused_queues.c.queue)


@statement(str)
def _delete(sql: Dialect, *, queue: str) -> Any:
    named = delete(paused_queues).where(in_namespace(paused_queues), paused_queues.c.queue == queue)
    return sql.waking(named.returning(paused_queues.c.queue))


@statement(str)
def _select(sql: Dialect) -> Any:
    return select(paused_queues.c.queue).where(in_namespace(paused_queues))


@statement(int)
def _touch_due(sql: Dialect, *, queue: str) -> Any:
    is_due = as_filter(and_(jobs.c.queue == queue, jobs.c.scheduled_at <= sql.now))
    due = union_all(*(select(jobs.c.id).where(has_status(each), is_due) for each in ("pending", "scheduled")))
    touch = update(jobs).where(sql.among(jobs.c.id, select(due.subquery())))
    return touch.values(fence=jobs.c.fence + constant(1)).returning(jobs.c.id)
