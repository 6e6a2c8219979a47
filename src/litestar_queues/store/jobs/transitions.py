"""Every change of a stored job's state, and the one place where other things attach to it.

A change raises the job's fence, so that a write by whoever held the job before matches nothing. What must commit
together with a change is a ``Follower``, listed in ``store.store``. Jobs that simply complete, with nothing to follow,
take one statement for the whole batch.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from time import monotonic
from typing import Any

import msgspec
from sqlalchemy import BigInteger, ColumnElement, Text, case, func, null, select, true, update

from litestar_queues.jobs.outcomes import CANCEL_REASON, Outcome, OutcomeBatch, OutcomeKind, unfit_wait
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED, RETRIABLE
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows, lanes
from litestar_queues.tasks import retries

_UNCHANGING = {"task_name", "created_at", "payload", "metadata", "schedule_name", "parent_id", "context", "key"}
_CHANGING = [name for name in JobRow.__struct_fields__ if name not in _UNCHANGING]
_changing_fields = attrgetter(*_CHANGING)
_RETRIED = ("id", "fence", "status", "scheduled_at", "retry_count", "error", "failures")
_retried_fields = attrgetter(*_RETRIED)
_NEXT_FENCE = {"fence": jobs.c.fence + constant(1)}
_DUE = func.coalesce(jobs.c.due_at, jobs.c.scheduled_at)
PROMOTED_AT_ONCE = 5000


class Follower:
    """Something that commits together with a change of jobs. One is made for each change."""

    def __init__(self, db: Connection) -> None:
        self.db = db

    async def prepare(self, jobs: Sequence[JobRow]) -> None:
        """Take the locks that come before those of the jobs."""

    async def overrule(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Return the outcomes to apply in place of these, in the same order. Their jobs are locked."""
        return outcomes

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        """Write what follows from the jobs as they now stand."""

    async def follow_cancel(self, running: Sequence[JobRow]) -> None:
        """Write what follows from running jobs having been told to stop."""

    async def bar_retries(self, ended: Sequence[JobRow]) -> set[int]:
        """Return the ids of those of the locked jobs that must not run again."""
        return set()

    async def follow_retry(self, jobs: Sequence[JobRow]) -> None:
        """Write what follows from ended jobs being active again, beside what ``follow`` does."""

    async def make_way(self, were: Sequence[JobRow], jobs: Sequence[JobRow]) -> None:
        """Let others have the places that replaced jobs had. A caller's transaction may be open: take no lock."""


async def store_outcomes(db: Connection, batch: OutcomeBatch) -> None:
    """With ``others`` in the batch, this needs a transaction."""
    if batch.others:
        await apply_outcomes(db, batch.others)
    if batch.successes:
        await _complete_unfollowed(db, batch.successes)


async def apply_outcomes(db: Connection, outcomes: Sequence[Outcome]) -> list[JobRow]:
    """Return the jobs that the outcomes reached, as those now stand."""
    followers = await _prepared(db, [each.job for each in outcomes])
    known, by_fence = [], {}
    for each in outcomes:
        if each.is_known_success:
            known.append(each)
        else:
            by_fence[each.job.id, each.job.fence] = each
    changed = await _complete_known(db, known)
    now = changed[0].finished_at if changed else 0
    if by_fence and (plain := retries.plain_among(by_fence.values())):
        asked_at, now = monotonic(), await db.now()
        for job in await _retry_known(db, retries.waiting_since_failure(plain, now, asked_at)):
            changed.append(job)
            del by_fence[job.id, job.fence - 1]
    if by_fence:
        locked = await job_rows.get_states(db, [job_id for job_id, _ in by_fence], lock=True)
        reached = [job for job in locked if (job.id, job.fence) in by_fence and job.finished_at is None]
        decided = [_unless_hopeless(job, by_fence[job.id, job.fence]) for job in reached]
        for follower in followers:
            decided = await follower.overrule(decided)
        now = await db.now()
        for job, outcome in zip(reached, decided, strict=True):
            outcome.apply_to(job, now)
        changed += await _write(db, reached)
    for follower in followers if changed else ():
        await follower.follow(changed, now or 0)
    return changed


async def lock(db: Connection, ids: list[int]) -> list[JobRow]:
    """Lock jobs, after whatever their change will need, and return them without their arguments."""
    await _prepared(db, await job_rows.get_states(db, ids))
    return await job_rows.get_states(db, ids, lock=True)


async def rewrite(db: Connection, locked: Sequence[JobRow], now: int) -> None:
    """Store what the caller has changed in locked jobs. It answers for the followers that need ``prepare``."""
    if await _write(db, locked):
        for follower in _followers(db):
            await follower.follow(locked, now)


async def retriable_among(db: Connection, locked: Sequence[JobRow]) -> list[JobRow]:
    ended = [job for job in locked if job.status in RETRIABLE]
    barred = {job_id for follower in _followers(db) for job_id in await follower.bar_retries(ended)}
    return [job for job in ended if job.id not in barred]


async def revive(db: Connection, locked: Sequence[JobRow], now: int) -> None:
    """Store ended jobs that the caller has made active again. Their keys now belong to their tasks."""
    if rows := [(job.id, None, job.key) for job in locked if job.key or job.schedule_name]:
        await _write_keys(db, rows=rows)
    await rewrite(db, locked, now)
    for follower in _followers(db):
        await follower.follow_retry(locked)


async def mark_cancelled(db: Connection, running: Sequence[JobRow]) -> None:
    """Tell the workers of locked jobs to stop them. They still hold the jobs, so the fence stays."""
    await _mark_cancelled(db, ids=[job.id for job in running])
    for follower in _followers(db):
        await follower.follow_cancel(running)


async def replace(db: Connection, were: Sequence[JobRow], locked: Sequence[JobRow]) -> None:
    """Store waiting jobs that have been given new arguments and a new time."""
    await _write(db, locked)
    await _write_content(db, rows=[(job.id, job.payload, job.metadata, job.context) for job in locked])
    for follower in _followers(db):
        await follower.make_way(were, locked)


async def promote_due(db: Connection) -> None:
    """Make the scheduled jobs that have fallen due pending. To users nothing changes, so neither does the fence."""
    await _promote_due(db)


async def block(db: Connection, limit_keys: Mapping[int, str]) -> None:
    """Set locked jobs aside, by id, until the limit with that key has room."""
    if limit_keys:
        await _block(db, rows=list(limit_keys.items()))


async def unblock(db: Connection, ids: list[int]) -> list[int]:
    """Make blocked jobs pending, and return those that were. It passes over any that another transaction has locked."""
    promoted = await _unblock(db, ids=ids) if ids else []
    note_queued(db, promoted)
    return promoted


def note_queued(db: Connection, ids: Sequence[int]) -> None:
    """Tell the outbox, if there is one, of jobs that are new or wait afresh."""
    if db.left_queued is not None:
        db.left_queued += ids


def completing(sql: Dialect) -> dict[str, Any]:
    """What a success changes, beside the result."""
    return {
        "status": constant("completed"),
        "finished_at": sql.now,
        "scheduled_at": _DUE,
        "error": null(),
        "worker_id": null(),
        **_NEXT_FENCE,
    }


def starting(sql: Dialect, prefetch: ColumnElement[bool]) -> dict[str, Any]:
    """What a claim changes, given the parameters ``worker`` and ``lease``."""
    owner = {"worker_id": param("worker", Text), "lease_until": sql.now + param("lease"), "waiting_for": null()}
    return {"status": constant("running"), "started_at": sql.now, "prefetched": prefetch, **owner, **_NEXT_FENCE}


def _followers(db: Connection) -> list[Follower]:
    return [make(db) for make in db.scope.followers]


async def _prepared(db: Connection, jobs: Sequence[JobRow]) -> list[Follower]:
    followers = _followers(db)
    for follower in followers:
        await follower.prepare(jobs)
    return followers


def _unless_hopeless(job: JobRow, outcome: Outcome) -> Outcome:
    """End a job that would wait again, if it was cancelled meanwhile or has never fitted its task."""
    if job.cancelled_at and not outcome.kind.is_ending:
        return msgspec.structs.replace(outcome, kind=OutcomeKind.CANCELLED, error=outcome.error or CANCEL_REASON)
    if outcome.kind is OutcomeKind.UNFIT and unfit_wait(job.unfit_count or 0) is None:
        return outcome.turned_into(OutcomeKind.FAILED, "for a whole day")
    return outcome


async def _complete_known(db: Connection, successes: list[Outcome]) -> list[JobRow]:
    """Store successes whose jobs the worker has in hand, which spares reading them. Return those to be followed.

    Of the jobs that shared a cap's places, one promotes the line for all. The next claim sees to the rest of it.
    """
    by_fence, rows, unfollowed, caps = {}, [], [], set()
    for each in successes:
        job = each.job
        if job.prefetched and not (job.key or job.schedule_name or job.root_id or job.parent_id):
            if (cap := job.partition_key or job.limit_key) in caps:
                unfollowed.append((job.id, job.fence, each.result))
                continue
            caps.add(cap)
        by_fence[job.id, job.fence + 1] = job
        rows.append((job.id, job.fence, each.result))
    if unfollowed:
        await _complete_unfollowed(db, unfollowed)
    return [
        msgspec.structs.replace(
            by_fence[job_id, fence], fence=fence, status="completed", finished_at=now, cancelled_at=at
        )
        for job_id, fence, now, at in (await _complete(db, True, rows=rows) if rows else ())
    ]


async def _complete_unfollowed(db: Connection, successes: list[tuple[int, int, str | None]]) -> None:
    """Mostly all are first attempts that return nothing. A list of ids is then enough, and takes a third less time."""
    ids, fences, results = zip(*successes, strict=True)
    if len({*fences}) == len({*results}) == 1:
        await _complete_alike(db, ids=list(ids), fence=fences[0], result=results[0])
    else:
        await _complete(db, False, rows=successes)


async def _retry_known(db: Connection, retried: list[JobRow]) -> list[JobRow]:
    """Store retries whose jobs the worker has in hand, and return those jobs. It leaves out any that were cancelled."""
    waiting = {(job.id, job.fence + 1): job for job in retried}
    stored = [waiting[each] for each in await _retry(db, rows=sorted(map(_retried_fields, waiting.values())))]
    for job in stored:
        job.fence += 1
    return stored


async def _write(db: Connection, locked: Sequence[JobRow]) -> Sequence[JobRow]:
    for job in locked:
        job.fence += 1
    if locked:
        await _rewrite(db, rows=list(map(_changing_fields, locked)))
    return locked


@statement(tuple[int, int, int, int | None])
def _complete(sql: Dialect, tells: bool, *, rows: list[tuple[int, int, str | None]]) -> Any:
    completion = sql.update_rows(jobs, ("id", "fence"), ["result"]).values(completing(sql))
    return completion.returning(*jobs.c["id", "fence", "finished_at", "cancelled_at"]) if tells else completion


@statement()
def _complete_alike(sql: Dialect, *, ids: list[int], fence: int, result: str | None) -> Any:
    is_held = sql.among(jobs.c.id, sql.values(ids)) & (jobs.c.fence == fence)
    return update(jobs).where(is_held).values(result=result, **completing(sql))


@statement(lambda job_id, fence, *_: (job_id, fence))
def _retry(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    cleared = dict.fromkeys(("worker_id", "prefetched", "due_at", "expires_at", "unfit_count"), null())
    retry = sql.update_rows(jobs, _RETRIED[:2], _RETRIED[2:]).where(jobs.c.cancelled_at.is_(None))
    retry = retry.values(lost_count=constant(0), was_admitted=true(), **cleared, **_NEXT_FENCE)
    return sql.waking(retry.returning(jobs.c.id, jobs.c.fence))


@statement()
def _rewrite(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    return sql.waking(sql.update_rows(jobs, _CHANGING[:1], _CHANGING[1:]))


@statement()
def _promote_due(sql: Dialect) -> Any:
    later = jobs.alias("later")
    due = lanes.due_by_time(sql, later).with_only_columns(sql.address(later))
    batch = due.limit(PROMOTED_AT_ONCE).with_for_update(skip_locked=True)
    promotion = update(jobs).where(sql.among(sql.address(jobs), batch))
    return sql.waking(promotion.values(status=constant("pending"), waiting_for=null()))


@statement()
def _mark_cancelled(sql: Dialect, *, ids: list[int]) -> Any:
    return sql.waking(update(jobs).where(job_rows.has_id(sql)).values(cancelled_at=sql.now))


@statement()
def _write_keys(sql: Dialect, *, rows: list[tuple[int, None, str | None]]) -> Any:
    return sql.update_rows(jobs, ["id"], ["key", "task_key"])


@statement()
def _write_content(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    return sql.update_rows(jobs, ["id"], ["payload", "metadata", "context"])


@statement()
def _block(sql: Dialect, *, rows: list[tuple[int, str]]) -> Any:
    given = sql.rows(id=BigInteger, limit_key=Text)
    # A partition's own line goes by due time. In its task's line a job keeps its turn.
    loses_turn = jobs.c.partition_key == given.c.limit_key
    times = {
        "scheduled_at": case((loses_turn, _DUE), else_=jobs.c.scheduled_at),
        "due_at": case((loses_turn, null()), else_=jobs.c.due_at),
    }
    unclaimed = dict.fromkeys(("worker_id", "started_at", "prefetched", "waiting_for"))
    blocked = {"status": constant(BLOCKED), "limit_key": given.c.limit_key, **times, **unclaimed, **_NEXT_FENCE}
    return update(jobs).where(sql.looked_up(jobs.c.id, given.c.id)).values(blocked)


@statement(int)
def _unblock(sql: Dialect, *, ids: list[int]) -> Any:
    job = jobs.alias("job")
    blocked = select(job.c.id).where(sql.among(job.c.id, sql.values(ids)), as_filter(job.c.status == constant(BLOCKED)))
    # A job that leaves its partition's line joins the back of the order.
    gets_turn = jobs.c.limit_key == jobs.c.partition_key
    turn = {"limit_key": null(), "scheduled_at": sql.now, "due_at": _DUE}
    changes = {name: case((gets_turn, value), else_=jobs.c[name]) for name, value in turn.items()}
    promotion = update(jobs).where(sql.among(jobs.c.id, blocked.with_for_update(skip_locked=True, key_share=True)))
    return sql.waking(promotion.values(status=constant("pending"), **changes, **_NEXT_FENCE).returning(jobs.c.id))
