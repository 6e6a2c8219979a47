"""The claims: "the next N" and "this id"."""

from collections.abc import Sequence

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming import candidates, flows, long_turns, take, turns
from litestar_queues.store.claiming.bookmarks import Bookmarks
from litestar_queues.store.claiming.queue_head import IN_THE_WAY, params_for_head
from litestar_queues.store.claiming.requests import Claim, ClaimRequest, WorkerParams, WorkerSpec
from litestar_queues.store.claiming.start_checks import check_starts
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs import transitions
from litestar_queues.store.jobs.job_rows import rank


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
    taken = await take.by_id(db, id=job_id, except_queues=list(except_queues), is_atomic=is_atomic, **worker.params)
    return await check_starts(db, worker, taken, is_atomic=is_atomic)


async def find_due(db: Connection, worker: WorkerSpec, ids: list[int]) -> list[int]:
    """Return those of the jobs that ``claim_awaited`` could take."""
    return await take.find_awaited(db, ids=ids, **worker.params)


async def claim_awaited(db: Connection, worker: WorkerSpec, ids: list[int]) -> Claim:
    """Take one of the jobs that a task waits for, even from the middle of a line. This needs a transaction."""
    taken = await take.one_awaited(db, ids=ids, is_atomic=True, **worker.params)
    return await check_starts(db, worker, taken, is_atomic=True, jumps_line=True)


async def _take_unpromoted(db: Connection, worker: WorkerSpec, request: ClaimRequest) -> list[JobRow]:
    """Take scheduled jobs that are due, if promoting them first would give the same ones.

    That spares each a write. Of 1,000 that fall due at once on PostgreSQL, the last starts after 33 ms and not 48.
    """
    how = _how(request, await params_for_head(db, worker, request.most + IN_THE_WAY, "scheduled"))
    taken = await take.from_scheduled(db, count=request.most, **how)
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
            found = await take.from_lines(db, rows=rows, count=count, **_how(request, worker.params))
        taken += pending + sorted(found, key=rank)
        room -= len(found)
        if not more or room <= request.most // long_turns.JOBS_IN_A_TURN:
            return taken, more
        per_turn = 1 + len(found) // len(pending)


async def _take_in_turn(db: Connection, worker: WorkerSpec, request: ClaimRequest) -> tuple[list[JobRow], bool] | None:
    """Return the jobs and whether there may be more, or ``None`` if many that the worker cannot take are in the way."""
    if request.after_id is not None:
        new = await take.newer(db, after_id=request.after_id, count=request.most, **_how(request, worker.params))
        return sorted(new, key=rank), len(new) == request.most
    last, taken, depth, how = request.turns, [], request.most + IN_THE_WAY, _how(request, worker.params)
    at_head = await params_for_head(db, worker, depth)
    found = await flows.find(db, depth=depth, **at_head) if last and request.is_prefetch else []
    if 1 < len(found) <= min(flows.MOST_FOUND, request.most):
        chosen = turns.give(last, [(priority, flow) for priority, flow, is_ours in found if is_ours])
        share = request.most // len(chosen)
        taken = sorted(await take.from_each_flow(db, rows=chosen, count=share, **how), key=rank)
        if len(taken) == share * len(chosen):
            return taken, True
    if last and len(found) != 1:
        [ahead] = await flows.look_ahead(db, rows=list(last.items()), depth=depth, **worker.params)
        if ahead.head.is_obstructed:
            return (taken, True) if taken else None
        if ahead.head.served:
            flow, count = last[ahead.priority], request.most - len(taken)
            in_turn = await take.from_flows(db, True, priority=ahead.priority, flow=flow, count=count, **how)
            turns.note(last, in_turn)
            taken += sorted(in_turn, key=rank)
    if len(taken) < request.most:
        how = _how(request, await params_for_head(db, worker, depth) if taken else at_head)
        first = await take.from_start(db, count=request.most - len(taken), **how)
        turns.note(last, first)
        taken += sorted(first, key=rank)
    return taken, len(taken) == request.most


async def _take_from_bookmarks(
    db: Connection, worker: WorkerSpec, request: ClaimRequest, bookmarks: Bookmarks
) -> tuple[list[JobRow], bool]:
    taken, how = list[JobRow](), _how(request, worker.params)
    for priority, flow in bookmarks.in_turn(request.turns):
        (due, first_id), count = bookmarks.positions.pop((priority, flow)), request.most - len(taken)
        found = await take.from_bookmark(db, priority=priority, flow=flow, due=due, id=first_id, count=count, **how)
        turns.note(request.turns, found)
        taken += sorted(found, key=rank)
        if len(found) == count:
            bookmarks.go_back_to(taken[-1:])
            return taken, True
        if request.is_prefetch or not request.is_atomic:  # It may have passed jobs over: see ``take``.
            bookmarks.put((priority, flow), (due, first_id))
    new = await take.newer(db, after_id=bookmarks.after_id, count=request.most - len(taken), **how)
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
        if due := await take.from_flows(db, False, priority=priority, flow=turns.OCCURRENCES, count=count, **how):
            turns.note(last, due)
            return sorted(due, key=rank), True
    if is_one_lane:
        taken = await take.from_lane(db, task=chosen[0].task_name, queue=chosen[0].queue, count=request.most, **how)
        last.update((job.priority, job.queue) for job in taken)
        return sorted(taken, key=rank), len(taken) == request.most
    taken = await take.by_ids(db, ids=[each.id for each in chosen], **how)
    last.update((-each.negated_priority, each.queue) for each in chosen)
    return sorted(taken, key=rank), more and len(taken) == len(chosen)


def _how(request: ClaimRequest, worker: WorkerParams) -> take.How:
    return {"prefetch": request.is_prefetch, "is_atomic": request.is_atomic, **worker}


async def warm_up(db: Connection, worker: WorkerSpec) -> None:
    """Compile and plan the statements that only a backlog needs. Left until then, each makes those jobs 10 ms later."""
    await flows.find(db, depth=0, **worker.params)
    await flows.look_ahead(db, rows=[(0, turns.OCCURRENCES)], depth=0, **worker.params)


async def warm_up_for_scheduled(db: Connection, worker: WorkerSpec) -> None:
    """The same for jobs that are about to fall due. It is a write that changes nothing."""
    await take.from_scheduled(db, count=0, prefetch=False, is_atomic=False, **worker.narrowed_to(()).params)
