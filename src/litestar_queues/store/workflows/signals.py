"""Signals: each waits in its job's inbox until a receive moves it into the journal."""

from typing import Any

import msgspec
from sqlalchemy import delete, func, insert, select

from litestar_queues.encoding.codec import Codec
from litestar_queues.errors import PayloadError, WorkflowError
from litestar_queues.jobs.journal import MAX_UNREAD_SIGNALS, Entry
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, statement
from litestar_queues.store.db.tables import signals
from litestar_queues.store.jobs import transitions
from litestar_queues.store.workflows import entries, waking
from litestar_queues.times import micros
from litestar_queues.validation import MAX_BIG_INTEGER

SIMPLE_TYPES = {each.__name__: each for each in (bool, int, float, str)}
"""The types that a sender can check a signal against with none of the workflow's code."""


async def send(db: Connection, job_id: int, name: str, value: str) -> bool:
    """Store a signal and wake its job. Return ``False`` if the job has ended, or there is none."""
    active = [job for job in await transitions.lock(db, [job_id]) if job.finished_at is None]
    if not active:
        return False
    wait = next((each for each in waking.waits_of(active[0]) if each.kind == "signal" and each.name == name), None)
    if wait and wait.expects:
        Codec.of(SIMPLE_TYPES[wait.expects], f"The signal {name!r}").decode(value)
    [(unread, last)] = await _count_unread(db, job=job_id)
    if unread >= MAX_UNREAD_SIGNALS:
        raise WorkflowError(
            f"Job {job_id} has {unread:,} unread signals, which is the limit. Send more once it has received some."
        )
    await _insert(db, job=job_id, name=name, number=(last or 0) + 1, value=value)
    await waking.wake_ready(db, active)
    return True


async def receive(db: Connection, write: entries.Write, timeout: float | None, codec: Codec) -> Entry:
    """Give a receive the oldest signal that came in time, or else its timeout if that is due. Return its entry."""
    job, entry = write.job, msgspec.structs.replace(write.entry)
    await entries.hold(db, job)
    stored = await entries.get(db, job.id, entry.number)
    if stored and stored.state in ("completed", "failed"):  # The answer to this very call was lost.
        return stored
    now = await db.now()
    is_open = stored is not None and stored.state == "open"
    entry.due_at = stored.due_at if stored and is_open else None if timeout is None else now + micros(timeout)
    if values := await _take_oldest(db, job=job.id, name=entry.name, by=entry.due_at or MAX_BIG_INTEGER):
        entry.state, entry.result = "completed", values[0]
        try:
            codec.decode(values[0])
        except PayloadError as error:
            entry.state, entry.error = "failed", str(error)
    elif entry.due_at is not None and entry.due_at <= now:
        entry.state, entry.error = "failed", "No signal came in time."
    elif is_open:
        return entry
    await entries.save(db, [entries.Write(job, entry)])
    return entry


@statement(tuple[int, int | None])
def _count_unread(sql: Dialect, *, job: int) -> Any:
    return select(func.count(), func.max(signals.c.number)).where(signals.c.job_id == job)


@statement()
def _insert(sql: Dialect, *, job: int, name: str, number: int, value: str) -> Any:
    return insert(signals).values(job_id=job, name=name, number=number, value=value, sent_at=sql.now)


@statement(str)
def _take_oldest(sql: Dialect, *, job: int, name: str, by: int) -> Any:
    other = signals.alias("other")
    oldest = select(func.min(other.c.number)).where(other.c.job_id == job, other.c.name == name).scalar_subquery()
    is_oldest = (signals.c.job_id == job) & (signals.c.name == name) & (signals.c.number == oldest)
    return delete(signals).where(is_oldest, signals.c.sent_at <= by).returning(signals.c.value)
