"""Enqueueing under a key: not twice at once, and no request is lost.

An active job of the task that has the key *absorbs* a request. One that cannot serve it, because it is being cancelled,
is past its expiry, made the request itself, or has begun with older arguments than a debounced request, has a new job
stored *behind* it, with the next ``key_slot``. ``store.claiming.rivals`` keeps the two from running together.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

from sqlalchemy import Text, and_, select

from litestar_queues.jobs.options import Debounce
from litestar_queues.jobs.rows import JobRow, NewJob
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import enqueue, job_rows, transitions

Identity = tuple[str, str | None]
"""A task's name and a key. Keys of different tasks never meet."""


class KeyedJob(NamedTuple):
    """A request for a job with a key."""

    job: NewJob
    debounce: Debounce | None = None
    made_by: int | None = None
    """The id of the job that makes it."""

    @property
    def identity(self) -> Identity:
        return self.job.template.task_name, self.job.key

    @property
    def size(self) -> int:
        return self.job.size


class Answer(NamedTuple):
    """The job that will serve a request."""

    job: JobRow
    now: int
    created: bool


def identity_of(job: JobRow) -> Identity:
    return job.task_name, job.key


async def insert_keyed(db: Connection, requests: Sequence[KeyedJob], *, in_session: bool = False) -> list[Answer]:
    """Answer each request. This needs a transaction.

    A queued job that absorbs a request ``in_session`` stays locked, so it cannot start before the caller commits.
    """
    wanted: dict[Identity, KeyedJob] = {}
    for each in requests:
        if each.debounce or each.identity not in wanted:
            wanted[each.identity] = each
    makers = {(each.identity, each.made_by) for each in requests}
    answers: dict[Identity, Answer] = {}
    # Between two statements a job can start, end or appear. Its key then goes another round.
    while missing := [each for identity, each in wanted.items() if identity not in answers]:
        answers |= await _insert(db, [(each, 0) for each in missing], are_first=True)
        if taken := [each for each in missing if each.identity not in answers]:
            answers |= await _join(db, taken, makers, in_session)
    transitions.note_queued(db, [each.job.id for each in answers.values()])
    in_order = []
    for each in requests:
        in_order.append(answer := answers[each.identity])
        answers[each.identity] = answer._replace(created=False)
    return in_order


async def _join(
    db: Connection, requests: list[KeyedJob], makers: set[tuple[Identity, int | None]], in_session: bool
) -> dict[Identity, Answer]:
    locked: set[int] = set()
    for is_debounced in (True, False) if in_session else (True,):
        if rows := [each.identity for each in requests if bool(each.debounce) == is_debounced]:
            locked.update(await _lock_unless_running(db, is_debounced, rows=rows))
    active: defaultdict[Identity, list[JobRow]] = defaultdict(list)
    for job in await job_rows.get_active(db, keys=[each.job.key or "" for each in requests]):
        active[identity_of(job)].append(job)
    now = await db.now()
    answers, behind, were, renewed = {}, [], [], []
    for request in (each for each in requests if each.identity in active):
        last = max(active[request.identity], key=lambda job: job.key_slot)
        # A workflow that waits is in the middle of its run, and its journal goes with its arguments.
        if last.status == JobStatus.RUNNING or (request.debounce and last.root_id):
            if request.debounce or last.cancelled_at or (request.identity, last.id) in makers:
                behind.append((request, last.key_slot + 1))
                continue
        elif not request.debounce and last.expires_at is not None and last.expires_at <= now:
            behind.append((request, last.key_slot + 1))
            continue
        elif (request.debounce or in_session) and last.id not in locked:
            continue
        elif request.debounce:
            were.append(copy(last))
            renewed.append(_renewed(last, request.job, request.debounce, now))
        answers[request.identity] = Answer(last, now, created=False)
    if renewed:
        await transitions.replace(db, were, renewed)
    return answers | (await _insert(db, behind, are_first=False) if behind else {})


async def _insert(db: Connection, slots: list[tuple[KeyedJob, int]], *, are_first: bool) -> dict[Identity, Answer]:
    rows = [(each.job, slot, each.debounce.max_wait if each.debounce else None) for each, slot in slots]
    new = await enqueue.insert_keyed(db, rows, are_first=are_first)
    return {identity_of(job): Answer(job, job.created_at, created=True) for job in new}


def _renewed(job: JobRow, new: NewJob, debounce: Debounce, now: int) -> JobRow:
    """Give a queued job the latest request. One that waited for a retry begins afresh, with all its retries."""
    template = new.template
    job.due_by = now + debounce.max_wait if job.started_at else job.due_by or job.created_at + debounce.max_wait
    job.scheduled_at = min(now + debounce.quiet, job.due_by)
    job.expires_at = None if template.expires is None else max(job.scheduled_at, now) + template.expires
    job.payload, job.partition_key, job.metadata = new.payload, new.partition_key, template.metadata
    job.queue, job.priority, job.options = template.queue, template.priority, template.options
    job.result_ttl, job.context = template.result_ttl, template.context
    job.started_at = job.error = job.progress = job.unfit_count = job.limit_key = job.due_at = None
    job.retry_count = job.lost_count = 0
    job.wait(now)
    return job


@statement(int)
def _lock_unless_running(sql: Dialect, to_change: bool, *, rows: list[Identity]) -> Any:
    given, job, locked = sql.rows(task_name=Text, key=Text), jobs.alias("job"), jobs.alias("locked")
    has_it = select(job.c.id).where(job_rows.is_active_with(job, given.c.key, given.c.task_name))
    is_idle = and_(locked.c.status != constant("running"), locked.c.finished_at.is_(None))
    found = job_rows.for_each(sql, given, has_it, select(jobs.c.id))
    idle = select(locked.c.id).where(sql.among(locked.c.id, found), as_filter(is_idle)).order_by(locked.c.id)
    return idle.with_for_update(read=not to_change, key_share=not to_change)
