"""The claims: "the next N" and "this id"."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from sqlalchemy import (
    Boolean,
    ColumnElement,
    FromClause,
    Integer,
    Select,
    Text,
    and_,
    case,
    false,
    func,
    not_,
    or_,
    select,
    tuple_,
    update,
)

from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import BLOCKED
from litestar_queues.store.claiming import candidates, lines, long_turns, turns
from litestar_queues.store.claiming.bookmarks import Bookmarks
from litestar_queues.store.claiming.prefetching import is_prefetchable
from litestar_queues.store.claiming.queue_head import IN_THE_WAY, QueueHead, params_for_head, pending_in_order
from litestar_queues.store.claiming.requests import (
    Claim,
    ClaimRequest,
    WorkerParams,
    WorkerSpec,
    in_served_queue,
    is_among,
    is_served,
)
from litestar_queues.store.claiming.start_checks import check_starts
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, param, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import CLAIMED, finds_any, has_no_rival, has_status, in_order, packed, rank
from litestar_queues.store.jobs.lanes import due_by_time, in_lane

_MOST_FLOWS = 100
_PREFETCH = param("prefetch", Boolean)


class _How(WorkerParams):
    prefetch: bool
    is_atomic: bool


class _Ahead(NamedTuple):
    """The worker's highest priority, and the first jobs in the flows whose turn is still to come in it."""

    priority: int
    head: QueueHead


async def claim_next(
    db: Connection, worker: WorkerSpec, request: ClaimRequest, bookmarks: Bookmarks | None = None
) -> Claim:
    """Take the next jobs. If the worker has tasks with limits, this needs a transaction."""
    due = await _take_unpromoted(db, worker, request) if request.may_skip_promotion and not bookmarks else []
    if due:
        taken, more = due, len(due) == request.most
    else:
        if request.promote:
            await transitions.promote_due(db)
        taken, more = await (_take_with_lines if request.sharing else _take_pending)(db, worker, request, bookmarks)
    claim = await check_starts(db, worker, taken, request, is_atomic=request.is_atomic)
    claim.more |= more
    claim.has_skipped_promotion = bool(due)
    return claim


async def claim_by_id(
    db: Connection, worker: WorkerSpec, job_id: int, except_queues: Sequence[str] = (), *, is_atomic: bool = True
) -> Claim:
    """Take one job if it is due. If the worker has tasks with limits, this needs a transaction."""
    taken = await _take_named(db, id=job_id, except_queues=list(except_queues), is_atomic=is_atomic, **worker.params)
    return await check_starts(db, worker, taken, is_atomic=is_atomic)


async def find_due(db: Connection, worker: WorkerSpec, ids: list[int]) -> list[int]:
    """Return those of the jobs that ``claim_awaited`` could take."""
    return await _select_awaited(db, ids=ids, **worker.params)


async def claim_awaited(db: Connection, worker: WorkerSpec, ids: list[int]) -> Claim:
    """Take one of the jobs that a task waits for, even from the middle of a line. This needs a transaction."""
    taken = await _take_awaited(db, ids=ids, is_atomic=True, **worker.params)
    return await check_starts(db, worker, taken, is_atomic=True, jumps_line=True)


async def _take_unpromoted(db: Connection, worker: WorkerSpec, request: ClaimRequest) -> list[JobRow]:
    """Take scheduled jobs that are due, if promoting them first would give the same ones.

    That spares each a write. Of 1,000 that fall due at once on PostgreSQL, the last starts after 33 ms and not 48.
    """
    how = _how(request, await params_for_head(db, worker, request.most + IN_THE_WAY, "scheduled"))
    taken = await _take_scheduled(db, count=request.most, **how)
    turns.note(request.turns, taken)
    return sorted(taken, key=rank)


async def _take_pending(
    db: Connection, worker: WorkerSpec, request: ClaimRequest, bookmarks: Bookmarks | None
) -> tuple[list[JobRow], bool]:
    """Return the jobs and whether there may be more."""
    if bookmarks:
        return await _take_from_bookmarks(db, worker, request, bookmarks)
    found = None if request.by_lane else await _take_in_turn(db, worker, request)
    return found or await _take_by_lane(db, worker, request)


async def _take_with_lines(
    db: Connection, worker: WorkerSpec, request: ClaimRequest, bookmarks: Bookmarks | None
) -> tuple[list[JobRow], bool]:
    """Take pending jobs, each with as many of its line as ``long_turns`` allows."""
    taken, room, last_turns = list[JobRow](), request.most, request.turns.copy()
    per_turn = long_turns.JOBS_IN_A_TURN if request.calm_for else 1
    while True:
        part = request._replace(most=max(room // per_turn, 1), free_slots=0, turns=last_turns.copy())
        pending, more = await _take_pending(db, worker, part, bookmarks)
        request.turns.update(part.turns)
        found, room = list[JobRow](), room - len(pending)
        if room and (rows := await long_turns.find_lines(db, request, pending, is_last=not more)):
            count = min(long_turns.JOBS_IN_A_TURN - 1 if more else long_turns.MOST_OF_A_LINE, room // len(rows))
            found = await _take_from_lines(db, rows=rows, count=count, **_how(request, worker.params))
        taken += pending + sorted(found, key=rank)
        room -= len(found)
        if not more or room <= request.most // long_turns.JOBS_IN_A_TURN:
            return taken, more
        per_turn = 1 + len(found) // len(pending)


async def _take_in_turn(db: Connection, worker: WorkerSpec, request: ClaimRequest) -> tuple[list[JobRow], bool] | None:
    """Return the jobs and whether there may be more, or ``None`` if many that the worker cannot take are in the way."""
    if request.after_id is not None:
        new = await _take_after(db, after_id=request.after_id, count=request.most, **_how(request, worker.params))
        return sorted(new, key=rank), len(new) == request.most
    last, taken, depth, how = request.turns, [], request.most + IN_THE_WAY, _how(request, worker.params)
    at_head = await params_for_head(db, worker, depth)
    flows = await _select_flows(db, depth=depth, **at_head) if last and request.is_prefetch else []
    if 1 < len(flows) <= min(_MOST_FLOWS, request.most):
        chosen = turns.give(last, [(priority, flow) for priority, flow, is_ours in flows if is_ours])
        share = request.most // len(chosen)
        taken = sorted(await _take_of_each_flow(db, rows=chosen, count=share, **how), key=rank)
        if len(taken) == share * len(chosen):
            return taken, True
    if last and len(flows) != 1:
        [ahead] = await _look_ahead(db, rows=list(last.items()), depth=depth, **worker.params)
        if ahead.head.is_obstructed:
            return (taken, True) if taken else None
        if ahead.head.served:
            flow, count = last[ahead.priority], request.most - len(taken)
            in_turn = await _take_flows(db, True, priority=ahead.priority, flow=flow, count=count, **how)
            turns.note(last, in_turn)
            taken += sorted(in_turn, key=rank)
    if len(taken) < request.most:
        how = _how(request, await params_for_head(db, worker, depth) if taken else at_head)
        from_start = await _take_first(db, count=request.most - len(taken), **how)
        turns.note(last, from_start)
        taken += sorted(from_start, key=rank)
    return taken, len(taken) == request.most


async def _take_from_bookmarks(
    db: Connection, worker: WorkerSpec, request: ClaimRequest, bookmarks: Bookmarks
) -> tuple[list[JobRow], bool]:
    taken, how = list[JobRow](), _how(request, worker.params)
    for priority, flow in bookmarks.in_turn(request.turns):
        (due, first_id), count = bookmarks.positions.pop((priority, flow)), request.most - len(taken)
        found = await _take_from(db, priority=priority, flow=flow, due=due, id=first_id, count=count, **how)
        turns.note(request.turns, found)
        taken += sorted(found, key=rank)
        if len(found) == count:
            bookmarks.go_back_to(taken[-1:])
            return taken, True
        if request.is_prefetch or not request.is_atomic:  # It may have passed jobs over: see ``_take``.
            bookmarks.put((priority, flow), (due, first_id))
    new = await _take_after(db, after_id=bookmarks.after_id, count=request.most - len(taken), **how)
    turns.note(request.turns, new)
    taken += sorted(new, key=rank)
    if more := len(taken) == request.most:
        bookmarks.go_back_to(new)
    elif not request.is_prefetch:
        bookmarks.note_caught_up(taken)
    return taken, more


async def _take_by_lane(db: Connection, worker: WorkerSpec, request: ClaimRequest) -> tuple[list[JobRow], bool]:
    last, how = request.turns, _how(request, worker.params)
    lanes = await candidates.find_lanes(db, worker)
    is_one_lane = len(lanes) == 1 and not request.room  # There is then no order to work out.
    chosen, more = await candidates.choose(db, lanes, 1 if is_one_lane else request.most, last, request.room)
    if not chosen:
        return [], False
    if chosen[0].has_had_turn:  # The round is over, and the next begins with the schedules, whose jobs lanes mix in.
        priority, count = -chosen[0].negated_priority, 1 if request.room else request.most
        if due := await _take_flows(db, False, priority=priority, flow=turns.OCCURRENCES, count=count, **how):
            turns.note(last, due)
            return sorted(due, key=rank), True
    if is_one_lane:
        taken = await _take_from_lane(db, task=chosen[0].task_name, queue=chosen[0].queue, count=request.most, **how)
        last.update((job.priority, job.queue) for job in taken)
        return sorted(taken, key=rank), len(taken) == request.most
    taken = await _take_chosen(db, ids=[each.id for each in chosen], **how)
    last.update((-each.negated_priority, each.queue) for each in chosen)
    return sorted(taken, key=rank), more and len(taken) == len(chosen)


def _how(request: ClaimRequest, worker: WorkerParams) -> _How:
    return {"prefetch": request.is_prefetch, "is_atomic": request.is_atomic, **worker}


async def warm_up(db: Connection, worker: WorkerSpec) -> None:
    """Compile and plan the statements that only a backlog needs. Left until then, each makes those jobs 10 ms later."""
    await _select_flows(db, depth=0, **worker.params)
    await _look_ahead(db, rows=[(0, turns.OCCURRENCES)], depth=0, **worker.params)


async def warm_up_for_scheduled(db: Connection, worker: WorkerSpec) -> None:
    """The same for jobs that are about to fall due. It is a write that changes nothing."""
    await _take_scheduled(db, count=0, prefetch=False, is_atomic=False, **worker.narrowed_to(()).params)


def _take(sql: Dialect, is_chosen: ColumnElement[bool], prefetch: Any) -> Any:
    # A rate counts starts, so its jobs are claimed only when they can start.
    may_take = or_(not_(prefetch), and_(is_prefetchable(), ~is_among(sql, jobs, "rated")))
    may_take &= or_(param("is_atomic", Boolean), has_no_rival(jobs))
    is_limited = or_(is_among(sql, jobs, "limited"), jobs.c.limit_key == jobs.c.task_name)
    changes = transitions.starting(sql, prefetch) | {"limit_key": case((is_limited, jobs.c.task_name))}
    return update(jobs).where(is_chosen, may_take).values(changes).returning(*packed(sql, CLAIMED))


def _take_some(sql: Dialect, job: FromClause, in_order: Select[Any], count: int) -> Any:
    """Take the first of these jobs that nobody else is changing."""
    first = in_order.with_only_columns(sql.address(job)).limit(count).with_for_update(skip_locked=True)
    return _take(sql, sql.among(sql.address(jobs), first), _PREFETCH)


def _first_served(sql: Dialect, job: FromClause) -> Select[Any]:
    return select(job.c.id).where(has_status("pending", job), is_served(sql, job)).order_by(*turns.in_turns(job))


def _first_served_within(sql: Dialect, depth: int) -> Select[Any]:
    """The priority and flow of the worker's first job, unless it lies deeper. Passing 100,000 others takes 15 ms."""
    head = pending_in_order().add_columns(jobs.c.priority, turns.flow_of(jobs).label("flow")).limit(depth).subquery()
    return select(head.c.priority, head.c.flow).where(is_served(sql, head)).limit(1)


@statement(JobRow)
def _take_first(sql: Dialect, *, count: int, **how: Unpack[_How]) -> Any:
    job = jobs.alias("job")
    return _take_some(sql, job, _first_served(sql, job), count)


@statement(JobRow)
def _take_scheduled(sql: Dialect, *, count: int, **how: Unpack[_How]) -> Any:
    """They are in order by due time alone if no job is pending, and all that are due have one priority and flow."""
    job, most = jobs.alias("job"), constant(transitions.PROMOTED_AT_ONCE)
    seen = due_by_time(sql, jobs).with_only_columns(jobs.c.priority, turns.flow_of(jobs)).limit(most).subquery()
    are_alike = select(and_(func.count() < most, *(func.min(each) == func.max(each) for each in seen.c)))
    has_pending = finds_any(pending_in_order().with_only_columns(jobs.c.id).correlate(None))
    is_in_order = case((has_pending, false()), else_=are_alike.scalar_subquery())
    return _take_some(sql, job, due_by_time(sql, job).where(is_in_order, is_served(sql, job)).order_by(job.c.id), count)


@statement(JobRow)
def _take_after(sql: Dialect, *, after_id: int, count: int, **how: Unpack[_How]) -> Any:
    job = jobs.alias("job")
    new = select(job.c.id).where(job.c.id > after_id, as_filter(has_status("pending", job)), is_served(sql, job))
    return _take_some(sql, job, new.order_by(*turns.in_turns(job)), count)


@statement(JobRow)
def _take_from(sql: Dialect, *, priority: int, flow: str, due: int, id: int, count: int, **how: Unpack[_How]) -> Any:
    job = jobs.alias("job")
    in_flow = _first_served(sql, job).where(job.c.priority == priority, turns.flow_of(job) == flow)
    return _take_some(sql, job, in_flow.where(tuple_(job.c.scheduled_at, job.c.id) >= tuple_(due, id)), count)


@statement(JobRow)
def _take_flows(sql: Dialect, is_past: bool, *, priority: int, flow: str, count: int, **how: Unpack[_How]) -> Any:
    """Take from one priority's flows past this one, or up to it."""
    job = jobs.alias("job")
    first = _first_served(sql, job).where(job.c.priority == priority)
    first = first.where(turns.flow_of(job) > flow if is_past else turns.flow_of(job) <= flow)
    return _take_some(sql, job, first, count)


@statement(tuple[int, str, bool])
def _select_flows(sql: Dialect, *, depth: int, **worker: Unpack[WorkerParams]) -> Any:
    """The worker's highest priority with each flow, found by hopping, and whether the worker may take from it."""
    job, flows = jobs.alias("job"), select(_first_served_within(sql, depth).subquery()).cte("flows", recursive=True)
    is_past = and_(has_status("pending", job), job.c.priority == flows.c.priority, turns.flow_of(job) > flows.c.flow)
    later = select(turns.flow_of(job)).where(is_past).order_by(*turns.in_turns(job)).limit(1).scalar_subquery()
    flows = flows.union_all(select(flows.c.priority, later).where(flows.c.flow.is_not(None)))
    found = select(flows.c.priority, flows.c.flow.label("queue")).where(flows.c.flow.is_not(None))
    some = found.limit(constant(_MOST_FLOWS + 1)).subquery()
    return select(some, or_(some.c.queue == constant(turns.OCCURRENCES), in_served_queue(sql, some)))


@statement(JobRow)
def _take_of_each_flow(sql: Dialect, *, rows: list[tuple[int, str]], count: int, **how: Unpack[_How]) -> Any:
    given, job, found = sql.rows(priority=Integer, flow=Text), jobs.alias("job"), jobs.alias("found")
    # Given an equality on an expression, SQLite sorts the whole flow.
    is_in_flow = and_(job.c.priority == given.c.priority, turns.flow_of(job).between(given.c.flow, given.c.flow))
    first = select(job.c.id).where(has_status("pending", job), is_in_flow).order_by(*turns.in_turns(job)).limit(count)
    each = select(found.c.id).select_from(given.outerjoin(found, sql.among(found.c.id, first.correlate(given))))
    free = jobs.alias("free")
    is_ours = and_(as_filter(has_status("pending", free)), is_served(sql, free))
    unlocked = select(sql.address(free)).where(sql.among(free.c.id, each), is_ours).with_for_update(skip_locked=True)
    return _take(sql, sql.among(sql.address(jobs), unlocked), _PREFETCH)


@statement(JobRow)
def _take_chosen(sql: Dialect, *, ids: list[int], **how: Unpack[_How]) -> Any:
    job = jobs.alias("job")
    still_due = select(job.c.id).where(sql.among(job.c.id, sql.values(ids)), as_filter(has_status("pending", job)))
    return _take(sql, sql.among(jobs.c.id, still_due.with_for_update(skip_locked=True)), _PREFETCH)


@statement(JobRow)
def _take_from_lane(sql: Dialect, *, task: str, queue: str, count: int, **how: Unpack[_How]) -> Any:
    job = jobs.alias("job")
    return _take_some(sql, job, in_lane(sql, job, task, queue), count)


@statement(JobRow)
def _take_from_lines(sql: Dialect, *, rows: list[long_turns.Line], count: int, **how: Unpack[_How]) -> Any:
    given = sql.rows(key=Text, queue=Text, task_name=Text, priority=Integer)
    job = jobs.alias("job")
    in_line = select(sql.address(job).label("address"), job.c.task_name, job.c.priority).correlate(given)
    in_line = in_line.where(lines.is_in_line(job, given.c.key), sql.pinned(job.c.queue, given.c.queue))
    first = in_line.order_by(job.c.queue, *in_order(job)).limit(count).with_for_update(skip_locked=True).subquery().c
    alike = select(first.address).where(first.task_name == given.c.task_name, first.priority >= given.c.priority)
    return _take(sql, sql.among(sql.address(jobs), sql.gathered(given, jobs, alike)), _PREFETCH)


def _is_due(sql: Dialect, job: FromClause, *statuses: str) -> ColumnElement[bool]:
    is_waiting = or_(*(has_status(each, job) for each in ("pending", "scheduled", *statuses)))
    return and_(is_waiting, job.c.scheduled_at <= sql.now, is_served(sql, job))


@statement(JobRow)
def _take_named(
    sql: Dialect, *, id: int, except_queues: list[str], is_atomic: bool, **worker: Unpack[WorkerParams]
) -> Any:
    job = jobs.alias("job")
    is_ours = and_(_is_due(sql, job), job.c.queue.not_in(sql.values(except_queues)))
    # It waits for a lock: a callback often arrives while its own dispatch is being recorded.
    named = select(job.c.id).where(job.c.id == id, as_filter(is_ours)).with_for_update()
    return _take(sql, sql.among(jobs.c.id, named), false())


def _awaited(sql: Dialect, job: FromClause, ids: list[int]) -> Select[Any]:
    return select(job.c.id).where(sql.among(job.c.id, sql.values(ids)), as_filter(_is_due(sql, job, BLOCKED)))


@statement(int)
def _select_awaited(sql: Dialect, *, ids: list[int], **worker: Unpack[WorkerParams]) -> Any:
    return _awaited(sql, jobs, ids)


@statement(JobRow)
def _take_awaited(sql: Dialect, *, ids: list[int], is_atomic: bool, **worker: Unpack[WorkerParams]) -> Any:
    job = jobs.alias("job")
    first = _awaited(sql, job, ids).order_by(job.c.status == constant(BLOCKED), job.c.id).limit(1)
    return _take(sql, sql.among(jobs.c.id, first.with_for_update(skip_locked=True)), false())


@statement(lambda priority, seen, served: _Ahead(priority or 0, QueueHead(seen, served)))
def _look_ahead(sql: Dialect, *, rows: list[tuple[int, str]], depth: int, **worker: Unpack[WorkerParams]) -> Any:
    """If the worker can take none of the first ``depth`` jobs, those are what it has seen."""
    top = select(_first_served_within(sql, depth).cte("top").c.priority).scalar_subquery()
    last = sql.rows(priority=Integer, flow=Text)
    flow = select(last.c.flow).where(last.c.priority == top).scalar_subquery()
    seen = pending_in_order().where(jobs.c.priority == top, turns.flow_of(jobs) > flow).limit(depth).subquery()
    in_the_way = select(func.count()).select_from(pending_in_order().limit(depth).subquery()).scalar_subquery()
    number_seen = case((top.is_(None), in_the_way), else_=func.count())
    return select(top, number_seen, func.count().filter(is_served(sql, seen))).select_from(seen)
